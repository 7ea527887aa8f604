"""Building FP16 engines from a bundle's ONNX graphs, with TensorRT 10.3 to 11 or TensorRT-RTX."""

import importlib
import json
import platform
from collections.abc import Callable
from functools import cache
from typing import Any

from mapsam_runtime.backends.cuda import kernel, plugin
from mapsam_runtime.backends.cuda.targets import TENSORRT_MODULES, Target, validate_driver_version
from mapsam_runtime.backends.streams import get_max_batch_size
from mapsam_runtime.bundle import Bundle
from mapsam_runtime.cache import get_cache_directory, read_cache, write_cache
from mapsam_runtime.errors import BackendError, OutOfGpuMemoryError, is_out_of_memory
from mapsam_runtime.model import Stage


@cache
def get_logger(trt: Any) -> Any:
    """Returns the singleton logger that `trt` requires; it is silent, and stores `last_error`."""

    class Logger(trt.ILogger):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.last_error = "no error was logged"

        def log(self, severity: Any, message: str) -> None:
            if severity in (trt.ILogger.ERROR, trt.ILogger.INTERNAL_ERROR):
                self.last_error = message

    return Logger()


class EngineBuilder:
    def __init__(self, bundle: Bundle, target: Target, use_plugin: bool = True) -> None:
        validate_driver_version(target.name)
        self.trt: Any = importlib.import_module(TENSORRT_MODULES[target.name])
        self.bundle, self.target = bundle, target
        # TensorRT-RTX's parser aborts the process on a custom node.
        is_supported = target.name == "tensorrt" and bundle.has_variant(plugin.VARIANT)
        self.uses_plugin = use_plugin and is_supported and kernel.get_load_error() is None
        if self.uses_plugin:
            plugin.register_plugin(self.trt)

    def copy_without_plugin(self) -> "EngineBuilder":
        """Returns a builder that uses the decoder graph with standard operators only."""
        return EngineBuilder(self.bundle, self.target, use_plugin=False)

    def call_with_plugin_fallback(self, function: Callable[["EngineBuilder"], None]) -> None:
        """Calls `function(self)`; if it fails with the plugin, retries without the plugin."""
        try:
            function(self)
        except BackendError as error:
            if not self.uses_plugin or isinstance(error, OutOfGpuMemoryError):
                raise
            function(self.copy_without_plugin())

    def uses_plugin_in(self, stage: Stage) -> bool:
        return self.uses_plugin and plugin.VARIANT in stage.graphs

    def get_compatibility_key(self, has_plugin: bool) -> str:
        """An engine runs only where this key matches. Bundles store it, so it must not change."""
        key = {"target": self.target.directory_name, "version": self.trt.__version__}
        system = f"{platform.system()} {platform.machine()}"
        return json.dumps(key | {"system": system, "plugin": has_plugin})

    def build_plan(self, stage: Stage, profiling_logger: Any = None) -> memoryview:
        """`profiling_logger` enables per-layer profiling, which slows the engine's launches."""
        trt, logger, name = self.trt, profiling_logger or get_logger(self.trt), self.target.name
        try:
            builder = trt.Builder(logger)
        except TypeError as error:  # The bindings raise this when the C++ factory returns null.
            message = f"{name} cannot start ({logger.last_error}); update the NVIDIA driver"
            raise BackendError(message) from error
        # A strongly typed network takes its precision from the graph, in every TensorRT version.
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(network, logger)
        variant = plugin.VARIANT if self.uses_plugin_in(stage) else "fp16"
        graph_path = self.bundle.get_graph_path(stage, variant)
        if not parser.parse_from_file(str(graph_path)):
            parser_error = parser.get_error(0) if parser.num_errors else logger.last_error
            raise BackendError(f"{name} cannot parse {graph_path.name} ({parser_error})")

        config = builder.create_builder_config()
        if profiling_logger:
            config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
        config.add_optimization_profile(self._create_profile(builder, network))
        timing_path = get_cache_directory(self.get_compatibility_key(False)) / "timing.cache"
        timing_cache = None
        if name == "tensorrt-rtx":  # TensorRT-RTX times no tactics, so it has no timing cache.
            config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # For stream capture
            config.num_compute_capabilities = 1
            capability = getattr(trt.ComputeCapability, f"SM{self.target.architecture}")
            config.set_compute_capability(capability, 0)
        else:
            timing_cache = config.create_timing_cache(read_cache(timing_path) or b"")
            if timing_cache is not None:
                config.set_timing_cache(timing_cache, False)
        plan = builder.build_serialized_network(network, config)
        if plan is None and is_out_of_memory(RuntimeError(logger.last_error)):
            raise OutOfGpuMemoryError
        if plan is None:
            raise BackendError(f"{name} cannot build the {stage.name} engine ({logger.last_error})")
        if timing_cache is not None and (timing_bytes := timing_cache.serialize()) is not None:
            write_cache(timing_path, memoryview(timing_bytes))
        return memoryview(plan)

    def _create_profile(self, builder: Any, network: Any) -> Any:
        tile_sizes, batch_size = self.bundle.model.tiles, get_max_batch_size(self.bundle.model)
        profile = builder.create_optimization_profile()
        for index in range(network.num_inputs):
            tensor = network.get_input(index)
            shape = tuple(tensor.shape)[1:]  # Negative for a dynamic axis
            min_shape = [1, *(tile_sizes.smallest if size < 0 else size for size in shape)]
            max_shape = [batch_size, *(tile_sizes.largest if size < 0 else size for size in shape)]
            profile.set_shape(tensor.name, min_shape, max_shape, max_shape)
        return profile
