"""Whole runs of a tiny MapSAM."""

import os
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import mapsam_edge
from mapsam_edge.models.checkpoint import load_checkpoint
from mapsam_edge.training import trainer
from mapsam_edge.training.config import TrainingConfig
from mapsam_edge.training.events import ValidationSource
from mapsam_edge.training.presets import MapSamOptions
from mapsam_edge.training.run import run_training
from mapsam_runtime.errors import InputError
from tests.helpers import draw_sheet


def test_trained_checkpoint_exports_to_accurate_bundle(
    tiny_checkpoint, tiny_bundle, labelled_directory, tmp_path
):
    scores = mapsam_edge.evaluate(tiny_bundle, labelled_directory, picture=tmp_path / "worst.png")
    assert scores["iou"] > 0.8
    assert scores["tolerant"]["f1"] > scores["f1"] > scores["iou"]
    for path in (tmp_path / "worst.png", f"{tiny_checkpoint}.png"):
        with Image.open(path) as image:
            assert image.width > 600
    checkpoint = load_checkpoint(tiny_checkpoint)
    assert (checkpoint.features, checkpoint.ppi) == (("blobs",), 400)
    assert set(checkpoint.training) == {"preset", "recipe", "seed", "steps", "learned_from"}
    assert not any(".mlp." in name for name in checkpoint.weights if name.startswith("encoder"))


def test_ablated_network_trains_and_exports(labelled_directory, tiny_options, tiny_base, tmp_path):
    ablations = {"rank": 0, "taps": [0], "masked_attention": "off", "target_embedding": False}
    path, options = tmp_path / "c.pt", tiny_options | ablations
    mapsam_edge.train(
        labelled_directory, path, steps=2, preset="paper", keep_samples=True, **options
    )
    assert load_checkpoint(path).samples.shape == (32, 64, 64, 3)
    bundle = mapsam_edge.export(path, tmp_path / "c.mapsam", base=tiny_base)
    tiles = draw_sheet(64, 64)[0][None]
    actual, expected = (
        mapsam_edge.Segmenter(engine, precision="fp32", base=tiny_base).predict(tiles)
        for engine in (bundle.path, path)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_seeded_run_is_reproducible_after_interruption(
    labelled_directory, tiny_base, tmp_path, monkeypatch
):
    config = TrainingConfig(
        output_path=tmp_path / "a.pt",
        data_paths=[labelled_directory],
        base_path=tiny_base,
        mapsam_options=MapSamOptions(tile_size=64, input_size=64, taps=(0, 2), rank=4),
        steps=8,
    )

    def train_weights(**changes):
        checkpoint = load_checkpoint(run_training(replace(config, **changes)).checkpoint)
        return torch.cat([weight.flatten() for weight in checkpoint.weights.values()])

    def interrupt_run(event):
        if event.step == 5:
            raise KeyboardInterrupt

    expected, events = train_weights(), []
    assert not torch.equal(train_weights(seed=1), expected)
    monkeypatch.setattr(trainer, "SAVE_INTERVAL_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        train_weights(on_progress=interrupt_run)
    for changes in ({"steps": 9}, {"mapsam_options": replace(config.mapsam_options, batch=2)}):
        with pytest.raises(InputError, match=r"a\.pt\.resume"):
            train_weights(**changes)
    assert torch.equal(train_weights(on_progress=events.append), expected)
    assert [event.step for event in events if event.step] == [5, 6, 7, 8]
    assert not list(tmp_path.glob("*.resume"))


def test_run_fine_tunes_checkpoint_without_validation_set(
    tiny_checkpoint, tiny_base, labelled_directory, tmp_path
):
    images, labels = labelled_directory / "train", labelled_directory / "annotation" / "train"
    options = {"labels": labels, "start_from": tiny_checkpoint, "base": tiny_base, "steps": 3}
    with pytest.raises(InputError, match=r"--from.*rank"):
        mapsam_edge.train(images, tmp_path / "c.pt", rank=8, **options)
    result = mapsam_edge.train(images, tmp_path / "c.pt", learning_rate=1e-4, **options)
    assert (result.validation_source, result.validation_iou) == (ValidationSource.NONE, None)
    segmenter = mapsam_edge.Segmenter(result.checkpoint, base=tiny_base)
    assert segmenter.feature == "blobs"
    assert mapsam_edge.evaluate(segmenter, labelled_directory)["iou"] > 0.75


def test_checkpoint_is_synced_before_resume_file_is_deleted(
    labelled_directory, tiny_options, tmp_path, monkeypatch
):
    synced_inodes = set()

    def record_sync(descriptor):
        if (tmp_path / "c.pt.resume").exists():
            synced_inodes.add(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(trainer, "SAVE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(os, "fsync", record_sync)
    result = mapsam_edge.train(labelled_directory, tmp_path / "c.pt", steps=1, **tiny_options)
    assert {result.checkpoint.stat().st_ino, tmp_path.stat().st_ino} <= synced_inodes
