"""Writes one of each stored file, with non-default values, for backward compatibility tests.

Run it on the release commit. The first argument is a new directory, whose path the records store:

    python -m tests.released.freeze /tmp/archive tests/released/version-3.zip

Then copy the latest test_version_N.py for the new archive. Never regenerate an existing archive.
"""

import json
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import rasterio
import rasterio.features
import shapely
import tifffile
import torch
from affine import Affine
from PIL import Image
from rasterio.control import GroundControlPoint

import mapsam_edge
from mapsam_edge.labels.formats.studio import compute_perceptual_hash
from mapsam_edge.models.incremental_model import load_incremental_model, save_incremental_model
from mapsam_edge.models.mapsam.config import SamConfig
from mapsam_edge.models.pretrained import initialise_sam_weights
from mapsam_edge.models.thin_bundle import load_thin_network, write_thin_bundle
from mapsam_edge.project.label_store import LabelStore
from mapsam_edge.project.project import Feature
from mapsam_edge.project.review import set_review_status
from mapsam_edge.training.incremental import IncrementalTrainer
from mapsam_edge.training.prediction import create_sheet_predictor
from mapsam_edge.training.presets import Budget
from mapsam_edge.training.project_dataset import ProjectDatasetLoader
from mapsam_edge.web.studio.project_loader import link_results, open_project
from mapsam_runtime.bundle import Bundle
from mapsam_runtime.model import GeometryType
from mapsam_runtime.results.status import read_results_status
from mapsam_runtime.sheets.factory import open_sheet
from mapsam_runtime.sheets.source import Window
from tests.helpers import GEOTRANSFORM, draw_two_feature_sheet, write_raster

GEOREFERENCING = {"crs": "EPSG:21781", "transform": GEOTRANSFORM}
# The options of `infer` for each input. The archive stores them as runs.json.
INFER_OPTIONS = {
    "box 1": {"keep_earlier": True, "previews": False},
    "world.png": {
        "crs": "EPSG:21781",
        "ppi": 320.0,
        "overlap": 48,
        "vectors": ["lines", "polygons"],
        "vector_format": "geojson",
        "min_size": 5.0,
        "min_confidence": 0.25,
        "max_gap": 3.0,
        "max_neck": 2.0,
        "simplify": 1.5,
        "keep_frame": True,
        "probabilities": True,
    },
    "points.tif": {
        "transformation": "order1",
        "match_ground": True,
        "vectors": "auto",
        "previews": False,
    },
    "deep.tif": {"white_level": 4080.0, "scale": 1.5, "area": "areas/area.png", "previews": False},
    "pages.tif": {"previews": False},
}


def draw_pixels(seed, size=96):
    return draw_two_feature_sheet(seed, size, size)[0]


def quantise_weights(weights):
    """Round large convolution kernels to a few values, so that the archive compresses well."""
    return {
        name: (weight / weight.std()).round() * weight.std() + 0.0  # Adding 0.0 removes -0.0.
        if weight.ndim == 4 and weight.numel() > 3000
        else weight
        for name, weight in weights.items()
    }


def write_models(root, temporary_directory):
    label_directory = temporary_directory / "labels"
    for seed, split in enumerate(["train", "train", "train", "val"]):
        pixels, masks = draw_two_feature_sheet(seed)
        image_path = write_raster(
            label_directory / split / f"images/{seed}.tif", pixels, **GEOREFERENCING
        )
        with rasterio.open(image_path, "r+") as dataset:
            resolution = {"TIFFTAG_XRESOLUTION": 400, "TIFFTAG_YRESOLUTION": 400}
            dataset.update_tags(**resolution, TIFFTAG_RESOLUTIONUNIT=2)
        for feature, mask in masks.items():
            (label_directory / split / "masks" / feature).mkdir(parents=True, exist_ok=True)
            Image.fromarray(mask).save(label_directory / split / "masks" / feature / f"{seed}.png")
    torch.manual_seed(0)
    sam_config = SamConfig(16, 2, 2, 8, 2, (1,), grid_size=4, embedding_dim=32, decoder_mlp_dim=16)
    torch.save(initialise_sam_weights(sam_config), root / "base.pth")
    options = {"working_scale": 0.5, "seed": 3}
    checkpoint_path = mapsam_edge.train(
        label_directory,
        temporary_directory / "colours.pt",
        steps=200,
        base=root / "base.pth",
        tile_size=32,
        input_size=48,
        taps=(0, 1),
        rank=2,
        target_embedding=False,
        masked_attention="paper",
        keep_samples=True,
        **options,
    ).checkpoint
    shutil.copy(checkpoint_path, root)
    result = mapsam_edge.train(
        label_directory, temporary_directory / "colours.mapsam", steps=80, **options
    )
    bundle = Bundle.open(result.checkpoint)
    network = load_thin_network(bundle)
    network.load_state_dict(quantise_weights(network.state_dict()))
    tiles = np.stack([draw_pixels(seed, 448) for seed in range(12)])
    write_thin_bundle(
        network, bundle.model, bundle.source, root / "colours.mapsam", tiles, None, print
    )


def write_scans(root):
    scan_directory = root / "scans"
    Image.fromarray(draw_pixels(2)).save(scan_directory / "world.png")
    (scan_directory / "world.pgw").write_text("2\n0\n0\n-2\n600301\n199999\n")
    control_points = [
        GroundControlPoint(row, column, 601_000 + 2 * column + row * column / 4000, 2e5 - 2 * row)
        for row in (0, 48, 96)
        for column in (0, 48, 96)
    ]
    write_raster(
        scan_directory / "points.tif", draw_pixels(3), gcps=control_points, crs="EPSG:21781"
    )
    profile = GEOREFERENCING | {"transform": GEOTRANSFORM @ Affine.translation(300, 0)}
    write_raster(
        scan_directory / "deep.tif", draw_pixels(4) * np.uint16(16), photometric="RGB", **profile
    )
    (scan_directory / "deep.tfw").write_text(
        "3\n0\n0\n-3\n700000\n100000\n"
    )  # Unused; causes a warning.
    for seed in (5, 6):
        tifffile.imwrite(
            scan_directory / "pages.tif", draw_pixels(seed), append=True, metadata=None
        )
    (scan_directory / "truncated.tif").write_bytes(b"II*\0")
    write_raster(scan_directory / "pending.tif", draw_pixels(7), **GEOREFERENCING)
    write_raster(
        scan_directory / "labelled.tif", draw_two_feature_sheet(8, 128, 256)[0], **GEOREFERENCING
    )
    area_mask = np.zeros((96, 96), bool)
    area_mask[8:90, 4:80] = True
    (root / "areas").mkdir()
    Image.fromarray(area_mask).save(root / "areas/area.png")


def write_results(root, segmenter):
    scan_directory, results_directory = root / "scans", root / "results"
    write_raster(root / "incoming/box 1/moved.tif", draw_pixels(1), **GEOREFERENCING)
    mapsam_edge.infer(segmenter, root / "incoming", results_directory, **INFER_OPTIONS["box 1"])
    (root / "incoming").rename(scan_directory)  # The next run records the previous path.
    write_scans(root)
    for file_name, options in INFER_OPTIONS.items():
        area_option = {"area": root / options["area"]} if "area" in options else {}
        mapsam_edge.infer(
            segmenter, scan_directory / file_name, results_directory, **options | area_option
        )
    (root / "runs.json").write_text(json.dumps(INFER_OPTIONS, indent=1))
    mask_path, other_sheet = (
        results_directory / "pages.tif.red.mask.tif",
        scan_directory / "box 1/moved.tif",
    )
    mapsam_edge.vectorise(mask_path, "polygons", sheet=other_sheet, vector_format="geojson")
    mapsam_edge.infer(segmenter, scan_directory / "truncated.tif", results_directory)

    def raise_interrupt(status_message, progress_fraction):
        raise KeyboardInterrupt

    options = {"scale": 2.0, "overlap": 32, "white_level": 250.0, "progress": raise_interrupt}
    options |= {"crs": "EPSG:2056", "transformation": "order2"}
    with suppress(KeyboardInterrupt):
        mapsam_edge.infer(segmenter, scan_directory / "pending.tif", results_directory, **options)

    link_results(open_project(results_directory, root / "review.studio")[0])
    completed_results = read_results_status(results_directory).completed
    for result, review_status in zip(completed_results[:2], ["good", "wrong"], strict=True):
        set_review_status(results_directory, result, review_status)
    report = mapsam_edge.report(results_directory)
    report.page.unlink()
    report.table.rename(root / "report.csv")


def annotate_region(store, path, window, red_mask, is_proposed, **columns):
    """Add a region with the polygons of `red_mask` and one road, and set its stored `columns`."""
    sheet = open_sheet(path)
    region_id = store.add_region(sheet, window, is_proposed)
    page = store.sync_page(sheet)
    regions = store.read_snapshot().regions
    (region,) = (
        region for region in regions if (region.page.name, region.fid) == (page.name, region_id)
    )
    top, left, height, width = window
    mask = np.zeros(red_mask.shape, np.uint8)
    mask[top : top + height, left : left + width] = red_mask[
        top : top + height, left : left + width
    ]
    labels = [
        ("red", shapely.geometry.shape(polygon).simplify(1), None)
        for polygon, _ in rasterio.features.shapes(mask, mask)
    ]
    road = shapely.LineString([(left + 5, top + 10), (left + 70, top + 40)])
    store.apply_edit(page, [], [*labels, ("roads", road, None)])
    if columns:
        (strip,) = sheet.read_windows([window])
        columns["look"] = compute_perceptual_hash(strip.pixels)  # A stored column name
        store.update_region(region, **columns)


def write_project(root):
    project, _ = open_project(root / "scans", root / "scans.studio")
    store = LabelStore(project)
    store.set_feature(Feature("red", GeometryType.POLYGONS))
    store.set_feature(Feature("roads", GeometryType.LINES, 6.0))
    red_masks = {
        seed: draw_two_feature_sheet(seed, *shape)[1]["red"]
        for seed, shape in {8: (128, 256), 3: (96, 96), 5: (96, 96)}.items()
    }
    shifted_mask = np.roll(red_masks[8], 14, 1)  # Makes the stored recall and precision differ.
    base_columns = {"finished_for": "red, roads"}  # The keys are stored column names.
    train_columns = base_columns | {"held_back": False}
    validation_columns = base_columns | {"held_back": True}
    for file_name, window, red_mask, is_proposed, columns in [
        ("labelled.tif", (0, 0, 128, 128), red_masks[8], False, train_columns),
        ("labelled.tif", (16, 144, 96, 96), shifted_mask, True, validation_columns),
        ("points.tif", (0, 0, 96, 96), red_masks[3], True, {"finished_for": "red"}),
        ("pages.tif", (8, 8, 80, 80), red_masks[5], False, {}),
    ]:
        path = root / "scans" / file_name
        annotate_region(store, path, Window(*window), red_mask, is_proposed, **columns)
    dataset = ProjectDatasetLoader(project).load_dataset(store.read_snapshot())
    list(IncrementalTrainer(project).train_rounds(dataset, [Budget(60)]))
    network, metadata = load_incremental_model(project.incremental_model_path)
    weights = quantise_weights(network.state_dict())
    save_incremental_model(project.incremental_model_path, weights, metadata)


def write_predictions(root, segmenter):
    tiles = np.stack([draw_pixels(20, 64), draw_pixels(21, 64)])
    network, metadata = load_incremental_model(root / "scans.studio/model-so-far.safetensors")
    torch_segmenter = mapsam_edge.Segmenter(
        root / "colours.pt", "auto", "fp32", base=root / "base.pth"
    )
    np.savez_compressed(
        root / "predictions.npz",
        tiles=tiles,
        bundle=segmenter.predict(tiles),
        checkpoint=torch_segmenter.predict(tiles),
        incremental_model=create_sheet_predictor(network, metadata.model).predict(tiles),
    )


def freeze_release(root, archive_path):
    if archive_path.exists():
        sys.exit(f"{archive_path} exists; never regenerate the archive of a release.")
    root.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as temporary_directory:
        write_models(root, Path(temporary_directory))
    segmenter = mapsam_edge.Segmenter(root / "colours.mapsam", precision="fp32")
    write_results(root, segmenter)
    write_project(root)
    write_predictions(root, segmenter)
    shutil.make_archive(str(archive_path.with_suffix("")), "zip", root)


if __name__ == "__main__":
    freeze_release(Path(sys.argv[1]).absolute(), Path(sys.argv[2]))
