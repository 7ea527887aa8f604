"""Fakes of the CUDA driver and TensorRT, with which the TensorRT backend runs without a GPU.

Device memory is host memory, and ONNX Runtime executes the engines' graphs. As on a GPU, copies
and launches are queued in a stream, and a CUDA graph replays the operations that it captured.
"""

import contextlib
import ctypes
import enum
import functools
import gc
import importlib.util
import json
import sys
import threading
from collections import Counter
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import onnx
import onnxruntime
import pytest

Status = enum.Enum(
    "Status",
    "CUDA_SUCCESS CUDA_ERROR_OUT_OF_MEMORY CUDA_ERROR_NO_DEVICE CUDA_ERROR_INVALID_CONTEXT",
)
SUCCESS = Status.CUDA_SUCCESS
_PRIMARY_CONTEXT = "primary context"
_SCRATCH_BYTES = 1000
_TENSORRT_ENUM = MagicMock(USER_MANAGED="user managed", DETAILED="detailed")


class FakeDeviceArray:
    """Exposes a NumPy array through `__cuda_array_interface__`."""

    def __init__(self, array):
        self.__cuda_array_interface__ = array.__array_interface__


def _require_context(method):
    """Makes a driver call return an error, as CUDA does, if its thread has no current context."""

    @functools.wraps(method)
    def call_in_context(self, *arguments):
        if not self._context_depths[threading.get_ident()]:
            return (Status.CUDA_ERROR_INVALID_CONTEXT,)
        return method(self, *arguments)

    return call_in_context


class FakeDriver:
    """Replaces `cuda.bindings.driver`. Tests inject faults and read counters through it."""

    CUresult = Status
    CUdevice_attribute = SimpleNamespace(
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR="major",
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR="minor",
    )
    CUstream_flags = SimpleNamespace(CU_STREAM_NON_BLOCKING=1)
    CUstreamCaptureMode = SimpleNamespace(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL=1)

    def __init__(self):
        self.init_status, self.compute_capability = SUCCESS, {"major": 8, "minor": 9}
        self.driver_version, self.max_allocation_bytes = 13000, 1 << 40
        self.should_corrupt_output = lambda plan, input_shape: False
        self.should_fail_build = lambda graph_name: False
        self.on_launch = lambda: None
        self.built_graphs, self.builder_configs, self.launched_shapes = [], [], []
        self.event_counts, self.unimplemented_names = Counter(), []
        self.allocations, self._freed_allocations = {}, []
        self._stream_queues, self._capture_queues, self._context_depths = {}, {}, Counter()

    def __getattr__(self, name):
        if not name.lower().startswith("cu"):
            raise AttributeError(name)
        self.unimplemented_names.append(name)  # A finaliser would discard the exception.
        pytest.fail(f"FakeDriver does not implement {name}")

    def cuInit(self, flags):
        return (self.init_status,)

    def cuDriverGetVersion(self):
        return SUCCESS, self.driver_version

    def cuDeviceGet(self, device_index):
        return SUCCESS, device_index

    def cuDeviceGetName(self, max_length, device):
        return SUCCESS, b"Fake GPU".ljust(max_length, b"\0")

    def cuDeviceGetAttribute(self, attribute, device):
        return SUCCESS, self.compute_capability[attribute]

    def cuDevicePrimaryCtxRetain(self, device):
        return SUCCESS, _PRIMARY_CONTEXT

    def cuCtxPushCurrent(self, context):
        assert context == _PRIMARY_CONTEXT
        self._context_depths[threading.get_ident()] += 1
        return (SUCCESS,)

    @_require_context
    def cuCtxPopCurrent(self):
        self._context_depths[threading.get_ident()] -= 1
        return SUCCESS, _PRIMARY_CONTEXT

    @_require_context
    def cuCtxSynchronize(self):
        for stream in list(self._stream_queues):
            self.cuStreamSynchronize(stream)
        return (SUCCESS,)

    @_require_context
    def cuMemAlloc(self, byte_count):
        if byte_count > self.max_allocation_bytes:
            return Status.CUDA_ERROR_OUT_OF_MEMORY, 0
        allocation = np.zeros(byte_count, np.uint8)
        self.allocations[allocation.ctypes.data] = allocation
        return SUCCESS, allocation.ctypes.data

    def cuMemHostAlloc(self, byte_count, flags):
        return self.cuMemAlloc(byte_count)

    def cuMemFree(self, pointer):
        # The memory stays allocated, so that a use after free cannot crash the test process.
        self._freed_allocations.append(self.allocations.pop(pointer))
        return (SUCCESS,)

    cuMemFreeHost = cuMemFree

    @_require_context
    def cuStreamCreate(self, flags):
        stream = len(self._stream_queues) + 1
        self._stream_queues[stream] = []
        return SUCCESS, stream

    def cuStreamDestroy(self, stream):
        self._stream_queues[stream].clear()
        return (SUCCESS,)

    def enqueue_operation(self, stream, operation):
        self._capture_queues.get(stream, self._stream_queues[stream]).append(operation)
        return (SUCCESS,)

    @_require_context
    def cuMemcpyAsync(self, target, source, byte_count, stream):
        return self.enqueue_operation(stream, lambda: ctypes.memmove(target, source, byte_count))

    @_require_context
    def cuStreamSynchronize(self, stream):
        while self._stream_queues[stream]:
            self._stream_queues[stream].pop(0)()
        return (SUCCESS,)

    @_require_context
    def cuStreamBeginCapture(self, stream, mode):
        self.event_counts["captures"] += 1
        self._capture_queues[stream] = []
        return (SUCCESS,)

    @_require_context
    def cuStreamEndCapture(self, stream):
        return SUCCESS, self._capture_queues.pop(stream)

    @_require_context
    def cuGraphInstantiate(self, graph, flags):
        return SUCCESS, list(graph)

    def cuGraphDestroy(self, graph):
        graph.clear()
        return (SUCCESS,)

    cuGraphExecDestroy = cuGraphDestroy

    @_require_context
    def cuGraphLaunch(self, executable_graph, stream):
        self.event_counts["replays"] += 1
        self._stream_queues[stream] += executable_graph
        return (SUCCESS,)


@functools.cache
def _create_session(graph_path):
    standard_graph_path = graph_path.replace("fp16-plugin", "fp16")
    return onnxruntime.InferenceSession(standard_graph_path, None, ["CPUExecutionProvider"])


def _get_dtype(port):
    return np.dtype({"tensor(float)": "f4", "tensor(uint8)": "u1"}[port.type])


class FakeExecutionContext:
    def __init__(self, driver, engine, runtime_config):
        self._driver, self.engine, self._runtime_config = driver, engine, runtime_config
        self._shapes, self._pointers = {}, {}
        driver.event_counts["contexts"] += 1

    def set_input_shape(self, name, shape):
        min_shape, max_shape = self.engine.plan["profile"][name]
        self._shapes[name] = shape
        ranges = zip(min_shape, shape, max_shape, strict=True)
        return all(minimum <= size <= maximum for minimum, size, maximum in ranges)

    def get_tensor_shape(self, name):
        session = self.engine.session
        inputs = {
            port.name: np.zeros((1, *self._shapes[port.name][1:]), _get_dtype(port))
            for port in session.get_inputs()
        }
        batch_size = next(iter(self._shapes.values()))[0]
        self._shapes[name] = batch_size, *session.run([name], inputs)[0].shape[1:]
        return self._shapes[name]

    def set_tensor_address(self, name, device_pointer):
        self._pointers[name] = device_pointer
        return True

    def update_device_memory_size_for_shapes(self):
        return _SCRATCH_BYTES

    def set_device_memory(self, device_pointer, byte_count):
        assert byte_count >= _SCRATCH_BYTES

    def execute_async_v3(self, stream):
        self._driver.event_counts["launches"] += 1
        input_shape = next(iter(self._shapes.values()))
        if cache := getattr(self._runtime_config, "cache", None):
            self._driver.event_counts["compilations"] += str(input_shape) not in cache.shapes
            cache.shapes.add(str(input_shape))
        bindings = dict(self._shapes), dict(self._pointers)
        self._driver.enqueue_operation(stream, lambda: self._run_graph(bindings, input_shape))
        return True

    def _run_graph(self, bindings, input_shape):
        assert bindings == (self._shapes, self._pointers), "the bindings changed after the launch"
        session = self.engine.session
        inputs = {port.name: self._view_tensor(port) for port in session.get_inputs()}
        is_corrupt = self._driver.should_corrupt_output(self.engine.plan, input_shape)
        for port, output in zip(session.get_outputs(), session.run(None, inputs), strict=True):
            self._view_tensor(port)[...] = 200 if is_corrupt else output
        if "tiles" in self._shapes:
            self._driver.launched_shapes.append(input_shape[:3])
            self._driver.on_launch()

    def _view_tensor(self, port):
        shape, dtype = self._shapes[port.name], _get_dtype(port)
        byte_count = int(np.prod(shape)) * dtype.itemsize
        memory = (ctypes.c_byte * byte_count).from_address(self._pointers[port.name])
        return np.frombuffer(memory, dtype).reshape(shape)


class FakeRuntimeCache:
    def __init__(self):
        self.shapes = set()

    def serialize(self):
        return json.dumps(sorted(self.shapes)).encode()

    def deserialize(self, content):
        self.shapes = set(json.loads(content))


class FakeEngine:
    def __init__(self, driver, serialised_plan):
        self._driver, self.plan = driver, json.loads(bytes(serialised_plan))
        self.session = _create_session(self.plan["graph"])

    def get_tensor_dtype(self, name):
        return next(_get_dtype(port) for port in self.session.get_outputs() if port.name == name)

    def create_runtime_config(self):
        config = SimpleNamespace(create_runtime_cache=FakeRuntimeCache)
        config.set_execution_context_allocation_strategy = lambda strategy: None
        config.set_runtime_cache = lambda cache: setattr(config, "cache", cache)
        return config

    def create_execution_context(self, runtime_config):
        return FakeExecutionContext(self._driver, self, runtime_config)


class FakeNetwork:
    """Serves as both the network definition and its ONNX parser."""

    def parse_from_file(self, path):
        inputs = []
        for value in onnx.load(path, load_external_data=False).graph.input:
            shape = [axis.dim_value or -1 for axis in value.type.tensor_type.shape.dim]
            inputs.append(SimpleNamespace(name=value.name, shape=shape))
        self.path, self.num_inputs, self.get_input = path, len(inputs), inputs.__getitem__
        return True


class FakeOptimisationProfile(dict):
    def set_shape(self, name, min_shape, optimal_shape, max_shape):
        self[name] = min_shape, max_shape


def create_tensorrt_module(driver, module_name):
    def build_plan(network, config):
        graph_name = Path(network.path).stem
        driver.built_graphs.append(graph_name)
        driver.builder_configs.append(config)
        (profile,) = config.add_optimization_profile.call_args.args
        plan = {"graph": network.path, "profile": profile, "build_count": len(driver.built_graphs)}
        return None if driver.should_fail_build(graph_name) else json.dumps(plan).encode()

    builder = SimpleNamespace(
        create_network=lambda flags: FakeNetwork(),
        create_builder_config=lambda: MagicMock(create_timing_cache=lambda content: None),
        create_optimization_profile=FakeOptimisationProfile,
        build_serialized_network=build_plan,
    )
    runtime = SimpleNamespace(deserialize_cuda_engine=functools.partial(FakeEngine, driver))
    module = ModuleType(module_name)
    vars(module).update(
        __version__="1",
        __spec__=ModuleSpec(module_name, None),
        BuilderFlag=_TENSORRT_ENUM,
        ComputeCapability=_TENSORRT_ENUM,
        DynamicShapesKernelSpecializationStrategy=_TENSORRT_ENUM,
        ExecutionContextAllocationStrategy=_TENSORRT_ENUM,
        NetworkDefinitionCreationFlag=_TENSORRT_ENUM,
        ProfilingVerbosity=_TENSORRT_ENUM,
        ILogger=object,
        Builder=lambda logger: builder,
        OnnxParser=lambda network, logger: network,
        Runtime=lambda logger: runtime,
        nptype=lambda dtype: dtype,
    )
    return module


@contextlib.contextmanager
def install_fake_gpu(monkeypatch):
    """Yields the `FakeDriver`. On exit, fails if a call that it does not implement was made."""
    driver, package = FakeDriver(), "mapsam_runtime.backends.cuda"
    if not importlib.util.find_spec("cuda"):
        monkeypatch.setitem(sys.modules, "cuda", ModuleType("cuda"))
        monkeypatch.setitem(sys.modules, "cuda.bindings", SimpleNamespace(driver=driver))
    driver_module = importlib.import_module(f"{package}.driver")
    for module in (driver_module, importlib.import_module(f"{package}.engine_stream")):
        monkeypatch.setattr(module, "driver", driver)
    for name in ("tensorrt", "tensorrt_rtx"):
        monkeypatch.setitem(sys.modules, name, create_tensorrt_module(driver, name))
    monkeypatch.setattr(f"{package}.kernel.get_load_error", lambda: None)
    monkeypatch.setattr(f"{package}.plugin.register_plugin", lambda trt: None)
    driver_module._retain_primary_context.cache_clear()
    gc.freeze()  # Excludes existing objects from the collection below, which would take a second.
    try:
        yield driver
    finally:
        gc.collect()  # Runs the remaining finalisers while the fake driver is installed.
        gc.unfreeze()
        driver_module._retain_primary_context.cache_clear()
    assert not driver.unimplemented_names
