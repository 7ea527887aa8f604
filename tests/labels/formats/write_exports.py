"""Writes exports.zip: the labels of one synthetic image, exported by each annotation tool.

Requires labelme, label-studio-sdk, datumaro (which writes CVAT's exports) and pycocotools,
on NumPy 1:

    python write_exports.py exports.zip
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import datumaro
import numpy as np
from label_studio_sdk.converter import Converter, brush
from labelme._label_file import write_label_file
from labelme.utils import img_arr_to_b64
from PIL import Image, ImageDraw
from pycocotools import mask as coco_masks

WIDTH, HEIGHT = 200, 120
ROAD_POINTS = [(10, 20), (180, 40), (170, 100), (90, 60), (20, 90)]
LAKE_MASK = np.hypot(*(np.mgrid[:HEIGHT, :WIDTH] - np.array([100, 95])[:, None, None])) < 17

output_directory = Path(tempfile.mkdtemp())
image = Image.new("RGB", (WIDTH, HEIGHT), (215, 205, 185))
road_mask = Image.new("1", image.size)
ImageDraw.Draw(image).polygon(ROAD_POINTS, (200, 50, 50))
ImageDraw.Draw(road_mask).polygon(ROAD_POINTS, 1)
road_mask.save(output_directory / "road.png")
Image.fromarray(LAKE_MASK).save(output_directory / "lake.png")


def save_image(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)
    return path


rows, columns = np.nonzero(LAKE_MASK)
corners = [[int(columns.min()), int(rows.min())], [int(columns.max()), int(rows.max())]]
encoded_crop = img_arr_to_b64(
    LAKE_MASK[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1] * np.uint8(1)
)
write_label_file(
    str(save_image(output_directory / "labelme/a.png").with_suffix(".json")),
    shapes=[
        {"label": "road", "points": ROAD_POINTS, "shape_type": "polygon"},
        {"label": "lake", "points": corners, "shape_type": "mask", "mask": encoded_crop},
    ],
    image_path="a.png",
    image_height=HEIGHT,
    image_width=WIDTH,
)

dataset_item = datumaro.DatasetItem(
    "a",
    subset="train",
    media=datumaro.Image.from_numpy(np.array(image)[..., ::-1].copy(), ext=".png"),
    annotations=[
        datumaro.Polygon(np.ravel(ROAD_POINTS).astype(float).tolist(), label=1, id=1, group=1),
        datumaro.Mask(LAKE_MASK, label=2, id=2, group=2),
    ],
)
dataset = datumaro.Dataset.from_iterable([dataset_item], categories=["background", "road", "lake"])
dataset.export(str(output_directory / "cvat-coco"), "coco_instances", save_media=True)
dataset.transform("polygons_to_masks")
dataset.export(
    str(output_directory / "cvat-voc"), "voc_segmentation", save_media=True, label_map="source"
)

rle_masks = [
    coco_masks.encode(np.asfortranarray(mask, np.uint8))
    for mask in (np.asarray(road_mask), LAKE_MASK)
]
coco_document = {
    "images": [{"id": 1, "file_name": "a.png", "width": WIDTH, "height": HEIGHT}],
    "categories": [{"id": 1, "name": "road"}, {"id": 2, "name": "lake"}],
    "annotations": [
        {
            "image_id": 1,
            "category_id": category_id,
            "segmentation": rle | {"counts": rle["counts"].decode()},
        }
        for category_id, rle in enumerate(rle_masks, 1)
    ],
}
save_image(output_directory / "pycocotools/a.png").with_name("labels.json").write_text(
    json.dumps(coco_document)
)

CONFIG_TEMPLATE = """<View><Image name="image" value="$image"/>
<{0} name="tag" toName="image"><Label value="road"/><Label value="lake"/></{0}></View>"""
base_result = {
    "from_name": "tag",
    "to_name": "image",
    "original_width": WIDTH,
    "original_height": HEIGHT,
}
brush_results = [
    base_result
    | {
        "type": "brushlabels",
        "value": {
            "format": "rle",
            "rle": brush.mask2rle(mask * np.uint8(255)),
            "brushlabels": [name],
        },
    }
    for name, mask in (("road", np.asarray(road_mask)), ("lake", LAKE_MASK))
]
percent_points = (100 * np.array(ROAD_POINTS) / (WIDTH, HEIGHT)).tolist()
polygon_result = base_result | {
    "type": "polygonlabels",
    "value": {"points": percent_points, "polygonlabels": ["road"]},
}
for export_name, tag, results, export_format in (
    ("label-studio-json", "BrushLabels", [polygon_result, brush_results[1]], "JSON"),
    ("label-studio-png", "BrushLabels", brush_results, "BRUSH_TO_PNG"),
    ("label-studio-coco", "PolygonLabels", [polygon_result], "COCO"),
):
    annotation = {"id": 1, "completed_by": 1, "result": results}
    task = {
        "id": 1,
        "data": {"image": "/data/upload/1/0a1b2c3d-a.png"},
        "annotations": [annotation],
    }
    tasks_path = Path(tempfile.mkdtemp(), "tasks.json")
    tasks_path.write_text(json.dumps([task]))
    save_image(output_directory / export_name / "images/a.png")
    export_directory = (
        output_directory / export_name / ("masks" if export_format == "BRUSH_TO_PNG" else "")
    )
    export_directory.mkdir(exist_ok=True)
    converter = Converter(
        CONFIG_TEMPLATE.format(tag), str(tasks_path.parent), download_resources=False
    )
    converter.convert(str(tasks_path), str(export_directory), export_format, is_dir=False)

shutil.make_archive(sys.argv[1].removesuffix(".zip"), "zip", output_directory)
