"""Helpers that write label files and load them as samples."""

import dataclasses

import numpy as np
import pyogrio
import shapely
from PIL import Image

from mapsam_edge.labels.features import LabelSet, assign_features
from mapsam_edge.labels.layouts import require_pairs
from mapsam_edge.labels.loader import read_labels, read_samples
from mapsam_edge.labels.options import LabelOptions
from mapsam_runtime.model import Model, TileSizes


def save_image(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path)
    return path


def save_geometries(path, geometries, crs, layer=None, **fields):
    columns = [np.array(values, object) for values in fields.values()]
    layer_options = {"geometry_type": geometries[0].geom_type, "crs": crs, "layer": layer}
    pyogrio.raw.write(path, shapely.to_wkb(geometries), columns, list(fields), **layer_options)
    return path


def write_dataset(directory, pixels, *masks, class_table=None):
    """Write images/N.png with `pixels` and masks/N.png for each of `masks`."""
    for index, mask in enumerate(masks):
        save_image(directory / f"images/{index}.png", pixels)
        save_image(directory / f"masks/{index}.png", mask)
    if class_table:
        (directory / "classes.txt").write_text(class_table, "utf-8")
    return directory


def load_multi_feature_samples(dataset, features, split="train", **kwargs):
    model, options = Model(tuple(features), TileSizes.from_fixed_size(64)), LabelOptions(**kwargs)
    sheets = read_labels(require_pairs(dataset, split, options.labels), options)
    sheets = assign_features([LabelSet(dataset.stem, sheets)], features, options)
    return read_samples(sheets, model, options)


def load_samples(dataset, feature="x", split="train", **kwargs):
    """Return single-feature samples whose `label` and `label_valid_mask` have the shape (H, W)."""
    return [
        dataclasses.replace(
            sample, label=sample.label[..., 0], label_valid_mask=sample.label_valid_mask[..., 0]
        )
        for sample in load_multi_feature_samples(dataset, [feature], split, **kwargs)
    ]


def load_foreground(dataset, feature="x", **kwargs):
    """Return the (H, W) foreground mask of a `dataset` that has exactly one image."""
    (sample,) = load_samples(dataset, feature, **kwargs)
    return sample.foreground
