import os
import shutil

import pytest
import torch

from mapsam_export import bundle_writer
from mapsam_export.bundle_writer import ExportableNetwork, stage_bundle_directory, write_bundle
from mapsam_runtime.backends.cuda.prebuild import prebuild_engines
from mapsam_runtime.backends.cuda.targets import Target
from mapsam_runtime.bundle import Bundle
from mapsam_runtime.errors import BackendError, BackendErrorReason, InputError
from mapsam_runtime.model import Model, Stage, TileSizes
from tests.helpers import export_fake_bundle, list_files


@pytest.fixture
def bundle_path(red_bundle, tmp_path):
    return shutil.copytree(red_bundle, tmp_path / "copy.mapsam")


def assert_only_bundle_remains(path, expected_feature):
    assert Bundle.open(path).model.features == (expected_feature,)
    assert list(path.parent.iterdir()) == [path]


def test_interrupted_export_keeps_existing_bundle(bundle_path):
    with pytest.raises(KeyboardInterrupt), stage_bundle_directory(bundle_path) as staging_directory:
        (staging_directory / "incomplete").touch()
        raise KeyboardInterrupt
    assert_only_bundle_remains(bundle_path, "red")


def test_write_bundle_replaces_existing_bundle(bundle_path):
    export_fake_bundle(bundle_path, "other")
    assert_only_bundle_remains(bundle_path, "other")


def test_write_bundle_never_replaces_unlisted_files(bundle_path):
    notes_path = bundle_path / "notes.txt"
    notes_path.write_text("user content")
    for path in (bundle_path, notes_path, bundle_path.parent):
        with pytest.raises(InputError, match=" -o"):
            export_fake_bundle(path)
    assert notes_path.read_text() == "user content"


@pytest.mark.parametrize("completed_rename_count", [0, 1])
def test_export_recovers_from_killed_export(bundle_path, monkeypatch, completed_rename_count):
    class ProcessKilled(BaseException):
        pass

    snapshot_directory = bundle_path.parent.with_name(f"{bundle_path.parent.name}-snapshot")
    remaining_renames = list(range(completed_rename_count))

    def rename_or_snapshot(rename):
        """Copies the directory in the state that a kill before this rename would leave."""
        if not remaining_renames:
            # Windows cannot read the lock file while it is locked.
            ignore_lock = shutil.ignore_patterns("*.lock.*") if os.name == "nt" else None
            shutil.copytree(bundle_path.parent, snapshot_directory, ignore=ignore_lock)
            raise ProcessKilled
        remaining_renames.pop()
        rename()

    monkeypatch.setattr(bundle_writer, "retry_on_permission_error", rename_or_snapshot)
    with pytest.raises(ProcessKilled), stage_bundle_directory(bundle_path) as staging_directory:
        (staging_directory / "incomplete").touch()
    path = snapshot_directory / bundle_path.name
    assert path.exists() == (completed_rename_count == 0)
    assert any(name.endswith("incomplete") for name in list_files(snapshot_directory))
    with pytest.raises(KeyboardInterrupt), stage_bundle_directory(path):
        raise KeyboardInterrupt
    assert_only_bundle_remains(path, "red")


def test_write_bundle_rejects_graph_that_differs_from_pytorch(tmp_path):
    class ExportDependentNetwork(torch.nn.Module):
        def forward(self, tiles):
            return tiles[..., 0] / (200 if torch.compiler.is_exporting() else 255)

    network = ExportableNetwork(
        Model(("x",), TileSizes.from_fixed_size(32)),
        [Stage("scaling", ["tiles"], ["probabilities"])],
        {"fp32": lambda: {"scaling": ExportDependentNetwork()}},
        {},
    )
    with pytest.raises(BackendError, match="scaling") as exc_info:
        write_bundle(network, tmp_path / "x.mapsam", None, None, print)
    assert exc_info.value.reason is BackendErrorReason.CHECK_FAILED
    assert not list(tmp_path.iterdir())


def test_bundle_contains_no_local_paths(tiny_bundle, shared_directory):
    for path in [*tiny_bundle.glob("*.onnx"), tiny_bundle / "manifest.json"]:
        assert b"site-packages" not in path.read_bytes()
        assert str(shared_directory).encode() not in path.read_bytes()


@pytest.mark.parametrize(
    ("module_source", "expected_pattern"),
    [("import os; os.abort()", "exit status"), ("raise TypeError('no builder')", "^no builder$")],
)
def test_prebuild_engines_reports_subprocess_failure(
    bundle_path, tmp_path, monkeypatch, module_source, expected_pattern
):
    (tmp_path / "tensorrt.py").write_text(module_source)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    expected_files = list_files(bundle_path)
    with pytest.raises(BackendError, match=expected_pattern):
        prebuild_engines(Bundle.open(bundle_path), Target("tensorrt", 89))
    assert list_files(bundle_path) == expected_files


def test_engine_build_failure_is_fatal_only_for_requested_target(tmp_path, monkeypatch):
    def raise_build_error(bundle, target):
        Bundle.open(bundle.path)  # The subprocess needs a valid manifest.
        raise BackendError("no builder")

    monkeypatch.setattr(bundle_writer, "prebuild_engines", raise_build_error)
    messages, optional_target = [], Target("tensorrt", 89, is_optional=True)
    path = tmp_path / "optional.mapsam"
    export_fake_bundle(path, target=optional_target, log_message=messages.append)
    assert "no builder" in messages[-1]
    with pytest.raises(BackendError, match="--target"):
        export_fake_bundle(tmp_path / "required.mapsam", target=Target("tensorrt", 89))
    assert_only_bundle_remains(path, "red")


def test_write_bundle_lists_engines_in_manifest(tmp_path, monkeypatch):
    def write_fake_engine(bundle, target):
        engine_directory = bundle.path / "engines" / target.directory_name
        engine_directory.mkdir(parents=True)
        (engine_directory / "colour.engine").write_bytes(b"plan")

    monkeypatch.setattr(bundle_writer, "prebuild_engines", write_fake_engine)
    path = export_fake_bundle(tmp_path / "x.mapsam", target=Target("tensorrt-rtx", 89))
    assert "engines/tensorrt-rtx-sm89/colour.engine" in Bundle.open(path).files
