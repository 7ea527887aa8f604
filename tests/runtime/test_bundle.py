import json
import shutil

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mapsam_runtime.bundle import Bundle
from mapsam_runtime.errors import BundleError
from mapsam_runtime.files import hash_json
from mapsam_runtime.model import GeometryStats, GeometryType, Model, Stage, TileSizes

MODEL = Model(
    ("roads",),
    TileSizes(32, 768, 32, 64),
    ppi=400,
    metres_per_pixel=2.5,
    downsample_factor=2,
    geometry_stats=(GeometryStats(GeometryType.LINES, 8.0, 900.0, 40.0, 10.0, 3.0, 1.5),),
)
STAGES = [Stage("network", ["tiles"], ["probabilities"], {"fp32": "a.onnx"}, True, ["x"], True)]


def test_write_manifest_reproduces_hash_of_format_2(tmp_path):
    (tmp_path / "a.onnx").write_bytes(b"graph")
    bundle = Bundle.write_manifest(tmp_path, MODEL, STAGES, {"network": "thin", "taps": (0, 2)})
    expected = "97db5c148c142ee13633f6ee40e3ebd43b7fbcdf7f6e44b6910a4a4c09f2695e"
    assert bundle.sha256 == expected
    assert Bundle.open(tmp_path).sha256 == expected


@settings(max_examples=20)
@given(
    ppi=st.none() | st.floats(1, 5000) | st.floats(1, 5000).map(np.float64),
    checkpoint_name=st.text() | st.just("caf\udce9.pt"),  # A file name need not be valid Unicode.
)
def test_manifest_round_trips(tmp_path_factory, ppi, checkpoint_name):
    model, source = msgspec.structs.replace(MODEL, ppi=ppi), {"checkpoint": checkpoint_name}
    expected = Bundle.write_manifest(tmp_path_factory.mktemp("bundle"), model, STAGES, source)
    assert Bundle.open(expected.path) == expected


def test_open_rejects_manifest_with_valid_hash_and_invalid_schema(red_bundle, tmp_path):
    path = shutil.copytree(red_bundle, tmp_path / "copy.mapsam") / "manifest.json"
    manifest = json.loads(path.read_text())
    manifest["model"]["tiles"] = "large"
    content = {key: manifest[key] for key in ("model", "stages", "source", "files")}
    path.write_text(json.dumps(manifest | {"sha256": hash_json(content)}))
    with pytest.raises(BundleError) as exc_info:
        Bundle.open(path.parent)
    assert exc_info.value.path == str(path)
