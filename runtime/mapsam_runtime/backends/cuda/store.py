"""Storage of serialised engines (plans): in the bundle, or in this machine's cache."""

from collections.abc import Iterator
from pathlib import Path

from mapsam_runtime.backends.cuda import plugin
from mapsam_runtime.backends.cuda.builder import EngineBuilder
from mapsam_runtime.bundle import ENGINES_DIRECTORY
from mapsam_runtime.cache import get_cache_directory, read_cache, write_cache
from mapsam_runtime.model import Stage

_COMPATIBILITY_FILENAME = "built-with.json"


class EngineStore:
    def __init__(self, builder: EngineBuilder, device_name: str) -> None:
        self.builder, self._device_name = builder, device_name
        # This file exists once the plugin has failed on this GPU.
        self.plugin_failure_path = self._get_directory(has_plugin=True) / "failed"

    def read_plans(self, stage: Stage) -> Iterator[memoryview]:
        """Never yields a stale or corrupt plan: TensorRT may crash on it instead of raising."""
        if cached_plan := read_cache(self.get_path(stage, "engine")):
            yield memoryview(cached_plan)
        builder, prebuilt_directory = self.builder, _get_prebuilt_directory(self.builder)
        compatible_keys = [builder.get_compatibility_key(builder.uses_plugin)]
        if plugin.VARIANT not in stage.graphs:  # The plugin does not affect this stage.
            compatible_keys.append(builder.get_compatibility_key(not builder.uses_plugin))
        key_path = prebuilt_directory / _COMPATIBILITY_FILENAME
        if key_path.is_file() and key_path.read_text("utf-8") in compatible_keys:
            # `Bundle.open` has verified the plan's hash.
            yield memoryview((prebuilt_directory / f"{stage.name}.engine").read_bytes())

    def build_plan(self, stage: Stage) -> memoryview:
        plan = self.builder.build_plan(stage)
        write_cache(self.get_path(stage, "engine"), plan)
        return plan

    def get_path(self, stage: Stage, suffix: str) -> Path:
        return self._get_directory(self.builder.uses_plugin_in(stage)) / f"{stage.name}.{suffix}"

    def _get_directory(self, has_plugin: bool) -> Path:
        key = self.builder.get_compatibility_key(has_plugin)
        return get_cache_directory(self.builder.bundle.sha256, key, self._device_name)


def write_bundle_engines(builder: EngineBuilder) -> None:
    plans = {stage.name: builder.build_plan(stage) for stage in builder.bundle.stages}
    prebuilt_directory = _get_prebuilt_directory(builder)
    prebuilt_directory.mkdir(parents=True)
    for stage_name, plan in plans.items():
        (prebuilt_directory / f"{stage_name}.engine").write_bytes(plan)
    key = builder.get_compatibility_key(builder.uses_plugin)
    (prebuilt_directory / _COMPATIBILITY_FILENAME).write_text(key, encoding="utf-8")


def _get_prebuilt_directory(builder: EngineBuilder) -> Path:
    return builder.bundle.path / ENGINES_DIRECTORY / builder.target.directory_name
