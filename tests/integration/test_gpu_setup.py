"""The GPU extras, PyTorch device selection, and the GPU code's imports, all without a GPU."""

import re
import subprocess
import sys
import tomllib

import pytest
import torch
from packaging.requirements import Requirement

import mapsam_edge
from mapsam_edge.models import devices
from mapsam_runtime.errors import InputError
from tests.helpers import REPOSITORY_ROOT

PROJECT = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text("utf-8"))["project"]


def resolve_extra(extra_name, **environment):
    """Returns the requirements that `extra_name` adds, given the markers in `environment`."""
    requirements = []
    for requirement in map(Requirement, PROJECT["optional-dependencies"][extra_name]):
        if requirement.marker and not requirement.marker.evaluate(environment):
            continue
        if requirement.name == "mapsam-edge":
            for nested_extra in requirement.extras:
                requirements += resolve_extra(nested_extra, **environment)
        else:
            requirements.append(requirement)
    return requirements


def get_package_names(requirements):
    return [requirement.name for requirement in requirements]


def test_gpu_extras_require_only_packages_available_on_each_platform():
    jetson_requirements = resolve_extra("tensorrt", platform_release="6.8.12-tegra")
    assert get_package_names(jetson_requirements) == ["cuda-bindings"]
    assert jetson_requirements[0].specifier.contains("13.0")  # JetPack 7 has CUDA 13.
    desktop_requirements = resolve_extra("tensorrt", platform_release="6.8.0-40-generic")
    assert get_package_names(desktop_requirements) == ["cuda-bindings", "tensorrt"]
    for extra_name in ("tensorrt-cuda12", "tensorrt-rtx-cuda12"):
        bindings, library = resolve_extra(extra_name)
        assert library.name.endswith("-cu12") and not bindings.specifier.contains("13.0")
    assert resolve_extra("onnxruntime")[-1].extras == {"cuda", "cudnn"}
    macos_packages = get_package_names(
        resolve_extra("dev", sys_platform="darwin", python_version="3.14")
    )
    assert "onnxruntime" in macos_packages
    assert not re.search("cuda|tensorrt|gpu", " ".join(macos_packages))


def test_select_device_skips_or_rejects_unusable_gpu(monkeypatch):
    def raise_missing_kernel():
        raise RuntimeError("CUDA error: no kernel image is available")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(devices, "_run_gpu_probe", raise_missing_kernel)
    messages = []
    assert devices.select_device("auto", messages.append).type == "cpu"
    assert "no kernel image" in messages[0]
    with pytest.raises(InputError, match="--device cuda"):
        mapsam_edge.train("labels", "a.pt", device="cuda")
    monkeypatch.setattr(devices, "_run_gpu_probe", lambda: None)
    assert [devices.select_device(name, print).type for name in ("auto", "cpu")] == ["cuda", "cpu"]


def test_train_translates_gpu_out_of_memory_error(labelled_directory, tmp_path, monkeypatch):
    def raise_out_of_memory(*arguments, **options):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(torch.Tensor, "backward", raise_out_of_memory)
    with pytest.raises(InputError, match="--device cpu"):
        mapsam_edge.train(labelled_directory, tmp_path / "a.mapsam", steps=1)


def test_packed_gpu_benchmark_runs_on_cpu(tmp_path):
    """The benchmark must import neither the installed package nor an omitted library."""
    pack_directory = tmp_path / "pack"
    pack_command = [sys.executable, "-m", "benchmarks.pack_gpu", pack_directory, "--no-wheels"]
    subprocess.run(pack_command, cwd=REPOSITORY_ROOT, check=True)
    script = """
import runpy, sys
sys.meta_path[:] = [finder for finder in sys.meta_path if "ScikitBuild" not in repr(finder)]
sys.modules.update(dict.fromkeys(["openvino", "pyogrio", "pyproj", "matplotlib", "onnxscript"]))
namespace = runpy.run_module("benchmarks.gpu", run_name="__main__")
checkpoint_path = namespace["EXAMPLE_CHECKPOINT"]
print(checkpoint_path.parent.name, checkpoint_path.name, sep="/")
assert "pack" in sys.modules["mapsam_runtime"].__file__
"""
    command = [sys.executable, "-c", script, "--rehearse"]
    process = subprocess.run(command, cwd=pack_directory, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    for row_name in ("Kernel: ", "MapSAM, a sheet", "Thin, a sheet", "training step", "SAM's"):
        assert row_name in process.stdout
    assert (
        REPOSITORY_ROOT / process.stdout.splitlines()[-1]
    ).is_file()  # The checkpoint that --base loads


def test_torch_backend_imports_neither_rasterio_nor_openvino(tiny_checkpoint, tiny_base):
    script = """
import sys
sys.modules.update(rasterio=None, openvino=None)
import numpy as np, mapsam_edge
from mapsam_edge.models.torch_backend.backend import TorchBackend
from mapsam_runtime.backends.check import find_check_failure
segmenter = mapsam_edge.Segmenter(sys.argv[1], precision="fp32", base=sys.argv[2])
fp16_backend = TorchBackend(segmenter.predictor.backend._network, "fp16", on_gpu=False)
fp16_backend.load()
failure = find_check_failure(fp16_backend, fp16_backend.compute_check_tensors())
print(segmenter.predict(np.zeros((3, 64, 64, 3), np.uint8)).shape, failure)
"""
    command = [sys.executable, "-c", script, tiny_checkpoint, tiny_base]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.stdout == "(3, 64, 64) None\n", process.stderr
