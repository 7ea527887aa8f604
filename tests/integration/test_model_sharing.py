"""A model contains no pixels of its training scans, unless `keep_samples` is set."""

import numpy as np
from PIL import Image

import mapsam_edge
from mapsam_edge.models.checkpoint import load_checkpoint
from mapsam_runtime.bundle import Bundle


def collect_pixel_runs(images):
    """Return every horizontal run of eight pixels."""
    return {
        row[start : start + 8].tobytes()
        for image in images
        for row in image
        for start in range(len(row) - 7)
    }


def test_model_stores_no_training_pixels(tiny_checkpoint, tiny_bundle, labelled_directory):
    assert load_checkpoint(tiny_checkpoint).samples is None
    bundle = Bundle.open(tiny_bundle)
    check_tensors = bundle.load_check_tensors()
    scans = [np.array(Image.open(path)) for path in (labelled_directory / "train").iterdir()]
    assert not collect_pixel_runs(check_tensors["tiles"]) & collect_pixel_runs(scans)
    assert (check_tensors["probabilities"] > 0.5).mean() > 0.01
    assert "held-out tiles" in bundle.source["int8"]


def test_export_without_cached_tiles_omits_int8(tiny_checkpoint, tiny_base, tmp_path, monkeypatch):
    monkeypatch.setenv("MAPSAM_EDGE_CACHE", str(tmp_path / "cache"))
    path, messages = tmp_path / "a.mapsam", []
    bundle = mapsam_edge.export(tiny_checkpoint, path, base=tiny_base, say=messages.append)
    assert not bundle.has_variant("int8") and any("--samples" in message for message in messages)
