"""The TensorRT and TensorRT-RTX backend."""

from pathlib import Path
from typing import Any

from mapsam_runtime.backends.cuda.builder import EngineBuilder, get_logger
from mapsam_runtime.backends.cuda.driver import find_gpu, synchronise_context, use_primary_context
from mapsam_runtime.backends.cuda.engine_stream import EngineStream
from mapsam_runtime.backends.cuda.store import EngineStore
from mapsam_runtime.backends.cuda.targets import RTX_ARCHITECTURES, Target
from mapsam_runtime.backends.streams import StreamBackend, get_max_batch_size
from mapsam_runtime.bundle import Bundle
from mapsam_runtime.cache import read_cache, write_cache
from mapsam_runtime.errors import BackendError, BackendErrorReason, OutOfGpuMemoryError
from mapsam_runtime.model import Stage


class TensorRtBackend(StreamBackend):
    def __init__(self, bundle: Bundle, name: str, precision: str, thread_count: int | None) -> None:
        self.name, self.precision, self.stages = name, precision, bundle.stages
        gpu = find_gpu()
        if name == "tensorrt-rtx" and gpu.architecture not in RTX_ARCHITECTURES:
            message = f"TensorRT-RTX does not support {gpu.name}"
            raise BackendError(message, BackendErrorReason.UNSUPPORTED_GPU)
        self._builder = EngineBuilder(bundle, Target(name, gpu.architecture))
        self._trt: Any = self._builder.trt
        self.version, self.device = self._trt.__version__, str(gpu)
        self._store = EngineStore(self._builder, self.device)
        if read_cache(self._store.plugin_failure_path):
            self._builder = self._builder.copy_without_plugin()
        self._started_with_plugin = self._builder.uses_plugin
        self.configure_batches(bundle.model.tiles, get_max_batch_size(bundle.model))
        self._engines: dict[str, Any] = {}
        self._runtime_caches: dict[str, Any] = {}
        self._runtime_configs: list[Any] = []  # Each must outlive its execution context.
        self._new_engine_paths: set[Path] = set()  # Engines that this instance has built

    def load(self) -> None:
        self._builder.call_with_plugin_fallback(self._load_engines)

    def rebuild(self) -> bool:
        """Falls back first to the graph without the plugin, then to newly built engines."""
        if self._builder.uses_plugin:
            self._load_engines(self._builder.copy_without_plugin())
        elif not all(map(self._is_new_engine, self.stages)):
            self._load_engines(self._builder, use_stored_plans=False)
        else:
            return False
        return True

    def on_check_passed(self) -> None:
        if self._started_with_plugin and not self._builder.uses_plugin:
            write_cache(self._store.plugin_failure_path, b"failed")
        for stage in self.stages:
            if (runtime_cache := self._runtime_caches.get(stage.name)) is not None:
                with use_primary_context():
                    kernels = runtime_cache.serialize()
                cache_path = self._store.get_path(stage, "kernels")
                if kernels is not None and read_cache(cache_path) != bytes(memoryview(kernels)):
                    write_cache(cache_path, memoryview(kernels))

    def create_streams(self) -> None:
        self.streams = []
        with use_primary_context():
            self.streams = [EngineStream(self._trt, self._create_context) for _ in range(2)]

    def synchronise_device(self) -> None:
        synchronise_context()

    def _is_new_engine(self, stage: Stage) -> bool:
        return self._store.get_path(stage, "engine") in self._new_engine_paths

    def _load_engines(self, builder: EngineBuilder, use_stored_plans: bool = True) -> None:
        self._builder, self._store = builder, EngineStore(builder, self.device)
        self.streams = []
        self._runtime_configs, self._runtime_caches, self._engines = [], {}, {}
        with use_primary_context():
            self._runtime = self._trt.Runtime(get_logger(self._trt))
            for stage in self.stages:
                self._engines[stage.name] = self._load_engine(stage, use_stored_plans)
        self.create_streams()

    def _load_engine(self, stage: Stage, use_stored_plans: bool) -> Any:
        runtime, logger = self._runtime, get_logger(self._trt)
        if use_stored_plans or self._is_new_engine(stage):
            for plan in self._store.read_plans(stage):
                if (engine := runtime.deserialize_cuda_engine(plan)) is not None:
                    return engine
        engine = runtime.deserialize_cuda_engine(self._store.build_plan(stage))
        self._new_engine_paths.add(self._store.get_path(stage, "engine"))
        if engine is None:
            raise BackendError(f"the {stage.name} engine failed to load ({logger.last_error})")
        return engine

    def _create_context(self, stage: Stage) -> Any:
        engine = self._engines[stage.name]
        strategy = self._trt.ExecutionContextAllocationStrategy.USER_MANAGED
        is_rtx = self.name == "tensorrt-rtx"
        context_option = self._create_runtime_config(stage, strategy) if is_rtx else strategy
        if (context := engine.create_execution_context(context_option)) is None:
            raise OutOfGpuMemoryError
        return context

    def _create_runtime_config(self, stage: Stage, strategy: Any) -> Any:
        """TensorRT-RTX compiles kernels at run time; a stage's contexts share one kernel cache."""
        engine = self._engines[stage.name]
        runtime_config = engine.create_runtime_config()
        self._runtime_configs.append(runtime_config)
        runtime_config.set_execution_context_allocation_strategy(strategy)
        # The default strategy starts with generic kernels, which a captured CUDA graph would keep.
        runtime_config.dynamic_shapes_kernel_specialization_strategy = (
            self._trt.DynamicShapesKernelSpecializationStrategy.EAGER
        )
        if stage.name not in self._runtime_caches:
            runtime_cache = self._runtime_caches[stage.name] = runtime_config.create_runtime_cache()
            cache_path = self._store.get_path(stage, "kernels")
            if not self._is_new_engine(stage) and (kernels := read_cache(cache_path)):
                runtime_cache.deserialize(kernels)  # Rejects kernels built for another driver.
        runtime_config.set_runtime_cache(self._runtime_caches[stage.name])
        return runtime_config
