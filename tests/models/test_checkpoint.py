import os
import pickle
import shutil

import msgspec
import pytest
import torch

import mapsam_edge
from mapsam_edge.models import bundle_export
from mapsam_edge.models.checkpoint import load_checkpoint, restore_network
from mapsam_edge.models.pretrained import load_base
from mapsam_runtime.errors import InputError
from tests.helpers import REPOSITORY_ROOT

UPSTREAM_CHECKPOINT = REPOSITORY_ROOT / "examples" / "roads.pth"
BIAS_KEY = "prompts.heads.0.0.bias"


def assert_export_fails(path, tmp_path, expected_pattern, **options):
    with pytest.raises(InputError, match=expected_pattern) as exc_info:
        mapsam_edge.export(path, tmp_path / "out" / "x.mapsam", **options)
    assert "\n" not in str(exc_info.value)
    assert not list(tmp_path.glob("out/*"))


def test_export_rejects_missing_truncated_and_non_checkpoint_files(tmp_path):
    path = tmp_path / "checkpoint.pt"
    assert_export_fails(path, tmp_path, r"checkpoint\.pt.*No such file")
    path.write_bytes(UPSTREAM_CHECKPOINT.read_bytes()[:5_000_000])
    assert_export_fails(path, tmp_path, r"checkpoint\.pt.*truncated")
    torch.save({"fc.weight": torch.ones(2)}, path)
    assert_export_fails(path, tmp_path, r"checkpoint\.pt.*DoRA")
    torch.save([1, 2], path)
    assert_export_fails(path, tmp_path, r"checkpoint\.pt.*weights")


def test_load_checkpoint_never_executes_pickled_code(tmp_path):
    marker_path, path = tmp_path / "executed", tmp_path / "checkpoint.pt"

    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(marker_path),)

    path.write_bytes(pickle.dumps({"x": DirectoryCreator()}))
    assert_export_fails(path, tmp_path, r"checkpoint\.pt.*executable code")
    assert not marker_path.exists()


@pytest.mark.parametrize(
    ("corrupt_content", "expected_pattern"),
    [
        (lambda content: content["weights"].pop(BIAS_KEY), BIAS_KEY),
        (lambda content: content["weights"].update(extra_key=torch.ones(1)), "extra_key"),
        (lambda content: content["weights"][BIAS_KEY].fill_(torch.nan), f"{BIAS_KEY}.*NaN"),
        (lambda content: content.update(base_sha256="other"), "--base"),
        (lambda content: content.update(format_version=3), "format 3"),
        (lambda content: content.pop("forms"), "forms"),
        (lambda content: content["config"].update(tile_size="large"), "config.tile_size"),
    ],
)
def test_export_rejects_corrupt_checkpoint(
    tiny_checkpoint, tiny_base, tmp_path, corrupt_content, expected_pattern
):
    content, path = torch.load(tiny_checkpoint), tmp_path / "checkpoint.pt"
    corrupt_content(content)
    torch.save(content, path)
    assert_export_fails(path, tmp_path, expected_pattern, base=tiny_base)


def test_checkpoint_round_trips_with_stored_keys(tiny_checkpoint, tmp_path):
    expected, path = load_checkpoint(tiny_checkpoint), tmp_path / "copy.pt"
    expected.save(path)
    actual, content = load_checkpoint(path), torch.load(path)
    torch.testing.assert_close(actual.weights, expected.weights, rtol=0, atol=0)
    assert msgspec.structs.replace(actual, weights=expected.weights) == expected
    expected_keys = "format format_version config weights features base_sha256 ppi metres_per_pixel"
    assert content.keys() == {*expected_keys.split(), "samples", "training", "forms"}
    assert content["config"]["reduction"] == expected.config.downsample_factor


def test_export_rejects_wrong_base(tiny_base, tmp_path):
    assert_export_fails(UPSTREAM_CHECKPOINT, tmp_path, r"tiny_sam\.pth.*roads\.pth", base=tiny_base)
    assert_export_fails(UPSTREAM_CHECKPOINT, tmp_path, "SAM model", base=UPSTREAM_CHECKPOINT)


def test_export_names_base_option_when_download_fails(tmp_path, monkeypatch):
    def raise_connection_error(repository, filename):
        raise ConnectionError("offline\nsecond line")

    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *arguments: None)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", raise_connection_error)
    assert_export_fails(UPSTREAM_CHECKPOINT, tmp_path, "--base")


def test_export_reports_missing_calibration_tiles(
    tiny_checkpoint, tiny_base, tmp_path, monkeypatch
):
    monkeypatch.setenv("MAPSAM_EDGE_CACHE", str(tmp_path / "empty-cache"))
    monkeypatch.setattr(bundle_export, "write_bundle", lambda network, path, samples, *_: samples)
    messages, path = [], tmp_path / "x.mapsam"
    assert mapsam_edge.export(tiny_checkpoint, path, base=tiny_base, say=messages.append) is None
    (message,) = [message for message in messages if message.startswith("INT8:")]
    assert "cache" in message and "--samples" in message


@pytest.mark.parametrize(
    "config_text", ["img_size: 256\nrank: 4\n", "\ufeffIMG_SIZE :256 \r\n\r\n"]
)
def test_load_checkpoint_reads_input_size_from_config_txt(tmp_path, config_text):
    path, config_path = tmp_path / "checkpoint.pth", tmp_path / "config.txt"
    shutil.copy(UPSTREAM_CHECKPOINT, path)
    config_path.write_bytes(config_text.encode())
    assert load_checkpoint(path).config.input_size == 256
    assert load_checkpoint(path, input_size=384).config.input_size == 384
    config_path.write_bytes(config_text.encode("utf-16"))
    with pytest.raises(InputError, match=r"config\.txt.*UTF-8"):
        load_checkpoint(path)


@pytest.mark.real
def test_restore_network_accepts_any_rank_and_either_base_format(tmp_path):
    hub_base = load_base()
    torch.save(hub_base.weights, tmp_path / "meta.pth")
    meta_base = load_base(tmp_path / "meta.pth")
    assert meta_base.sha256 == hub_base.sha256
    content, path = torch.load(UPSTREAM_CHECKPOINT), tmp_path / "rank2.pth"
    for key, weight in content.items():
        if "lora_" in key:
            content[key] = weight[:, :2] if "lora_A" in key else weight[:2]
    torch.save(content, path)
    network = restore_network(path, load_checkpoint(path), meta_base)
    expected = content["image_encoder.blocks.3.attn.qkv.lora_B_v"]
    assert torch.equal(network.encoder.blocks[3].value.b, expected)
