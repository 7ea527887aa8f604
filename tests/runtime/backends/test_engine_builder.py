"""Tests with the real TensorRT-RTX, which builds engines without a GPU."""

import ast
import importlib
import inspect
import re
import shutil
import sys

import pytest

import mapsam_edge
from mapsam_runtime.backends.cuda.builder import EngineBuilder
from mapsam_runtime.backends.cuda.prebuild import prebuild_engines
from mapsam_runtime.backends.cuda.store import EngineStore
from mapsam_runtime.backends.cuda.targets import Target, select_target
from mapsam_runtime.bundle import Bundle
from mapsam_runtime.errors import BackendError, BackendErrorReason, InputError

if sys.platform == "darwin" or sys.version_info >= (3, 15):
    pytest.skip("platform: TensorRT-RTX has no wheel for this system", allow_module_level=True)

trt = importlib.import_module("tensorrt_rtx")
RTX_TARGET = Target("tensorrt-rtx", 89)


@pytest.fixture(scope="module")
def prebuilt_bundle(two_feature_bundle, tmp_path_factory):
    path = shutil.copytree(two_feature_bundle, tmp_path_factory.mktemp("prebuilt") / "two.mapsam")
    bundle = Bundle.open(path)
    prebuild_engines(bundle, RTX_TARGET)
    return Bundle.write_manifest(path, bundle.model, bundle.stages, bundle.source)


def test_store_never_yields_stale_or_truncated_plan(tiny_bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("MAPSAM_EDGE_CACHE", str(tmp_path))
    bundle = Bundle.open(tiny_bundle)
    stage, store = bundle.stages[1], EngineStore(EngineBuilder(bundle, RTX_TARGET), "GPU A")
    assert not list(store.read_plans(stage))
    expected = bytes(store.build_plan(stage))
    assert [bytes(plan) for plan in store.read_plans(stage)] == [expected]
    assert not list(EngineStore(store.builder, "GPU B").read_plans(stage))
    with monkeypatch.context() as version_patch:
        version_patch.setattr(trt, "__version__", "99")
        assert not list(EngineStore(store.builder, "GPU A").read_plans(stage))
    (plan_path,) = tmp_path.glob("*/*.engine")
    plan_path.write_bytes(plan_path.read_bytes()[:-100])
    assert not list(store.read_plans(stage))


def test_thin_network_builds_with_dynamic_tile_size(thin_bundle):
    bundle = Bundle.open(thin_bundle)
    assert len(EngineBuilder(bundle, RTX_TARGET).build_plan(bundle.stages[0])) > 500_000


def test_store_reads_prebuilt_plans_only_for_same_version(prebuilt_bundle, monkeypatch):
    store = EngineStore(EngineBuilder(prebuilt_bundle, RTX_TARGET), "GPU A")
    assert [stage.name for stage in prebuilt_bundle.stages] == ["encoder", "prompts", "decoder"]
    for stage in prebuilt_bundle.stages:
        path = prebuilt_bundle.path / "engines" / "tensorrt-rtx-sm89" / f"{stage.name}.engine"
        (plan,) = store.read_plans(stage)
        assert len(plan) and bytes(plan) == path.read_bytes()
    monkeypatch.setattr(trt, "__version__", "99")
    assert not list(store.read_plans(prebuilt_bundle.stages[0]))


def test_engine_path_selects_its_backend(no_gpu, prebuilt_bundle):
    path = prebuilt_bundle.path / "engines" / RTX_TARGET.directory_name / "encoder.engine"
    with pytest.raises(BackendError, match="tensorrt-rtx fp16") as exc_info:
        mapsam_edge.Segmenter(path)
    assert exc_info.value.reason is BackendErrorReason.NO_GPU


def test_select_target_without_gpu(no_gpu):
    assert select_target(None, None) is None
    assert select_target("tensorrt-rtx", None) == RTX_TARGET
    with pytest.raises(InputError, match="--arch"):
        select_target("tensorrt-rtx", 61)


def list_argument_count_ranges(function):
    """Returns (min, max) for each overload; pybind11 functions have only docstring signatures."""
    try:
        parameters = inspect.signature(function).parameters.values()
        required_count = sum(parameter.default is parameter.empty for parameter in parameters)
        return [(required_count, len(parameters))]
    except ValueError:
        count_ranges, pattern = [], rf"^(?:\d\. )?{function.__name__}\((self.*)\) ->"
        for signature in re.findall(pattern, function.__doc__, re.MULTILINE):
            max_count = len(re.findall(r"(?:^|, )(\w+): ", signature)) - 1
            count_ranges.append((max_count - signature.count(" = "), max_count))
        return count_ranges


@pytest.mark.parametrize(
    "module_name", ["cuda.builder", "cuda.engine_stream", "cuda.driver", "tensorrt"]
)
def test_calls_match_installed_bindings(module_name):
    module = importlib.import_module(f"mapsam_runtime.backends.{module_name}")
    bindings_by_variable = {
        "trt": trt,
        "self._trt": trt,
        "self.trt": trt,
        "driver": importlib.import_module("cuda.bindings.driver"),
        "builder": trt.Builder,
        "network": trt.INetworkDefinition,
        "parser": trt.OnnxParser,
        "config": trt.IBuilderConfig,
        "profile": trt.IOptimizationProfile,
        "timing_cache": trt.ITimingCache,
        "runtime_config": trt.IRuntimeConfig,
        "runtime_cache": trt.IRuntimeCache,
        "runtime": trt.Runtime,
        "engine": trt.ICudaEngine,
        "context": trt.IExecutionContext,
    }

    def resolve_binding(node):
        if ast.unparse(node) in bindings_by_variable:
            return bindings_by_variable[ast.unparse(node)]
        parent = resolve_binding(node.value) if isinstance(node, ast.Attribute) else None
        return None if parent is None else getattr(parent, node.attr)

    resolved_count = 0
    for node in ast.walk(ast.parse(inspect.getsource(module))):
        if isinstance(node, ast.Attribute):
            resolved_count += resolve_binding(node) is not None
        function = resolve_binding(node.func) if isinstance(node, ast.Call) else None
        if function and node.func.attr != "__init__":
            function = function.__init__ if inspect.isclass(function) else function
            count_ranges = list_argument_count_ranges(function)
            is_valid_call = any(
                minimum <= len(node.args) <= maximum for minimum, maximum in count_ranges
            )
            assert is_valid_call, ast.unparse(node)
    assert resolved_count
