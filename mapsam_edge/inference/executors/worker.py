"""Processes one sheet in a worker process, which loads the bundles once."""

import threading
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from mapsam_edge.inference.job import BatchJob, ModelFile
from mapsam_edge.inputs.discovery import DiscoveredSource
from mapsam_runtime.errors import BundleError
from mapsam_runtime.job.result import Result
from mapsam_runtime.job.source_job import segment_source
from mapsam_runtime.predictor import Predictor
from mapsam_runtime.results.result_index import ResultIndex
from mapsam_runtime.sheets.source import Source

_load_lock = threading.Lock()


class BackendConfig(NamedTuple):
    name: str
    precision: str
    thread_count: int | None


def process_sheet(
    run_id: str,
    job: BatchJob,
    backend: BackendConfig,
    sheet: DiscoveredSource,
    same_name_sources: Sequence[Source] = (),
) -> list[Result]:
    """`same_name_sources` are the run's sources with this file name; one may be a moved scan."""
    with _load_lock:
        predictors = _load_predictors(job.models, backend)
        result_index = _get_result_index(run_id, job.output_directory)
    result_index.sources_by_name[sheet.source.name] = list(same_name_sources)
    subdirectory = sheet.relative_directory
    return segment_source(
        predictors, sheet.source, result_index, subdirectory, job.options, lambda _: None
    )


@lru_cache(maxsize=1)
def _get_result_index(run_id: str, output_directory: Path) -> ResultIndex:
    return ResultIndex(output_directory)


@lru_cache(maxsize=1)
def _load_predictors(models: tuple[ModelFile, ...], backend: BackendConfig) -> list[Predictor]:
    predictors = [Predictor.open(model_file.path, *backend) for model_file in models]
    for model_file, predictor in zip(models, predictors, strict=True):
        if predictor.sha256 != model_file.sha256:
            raise BundleError(
                f"{model_file.path}: a worker reads a different bundle at this path; keep the "
                "bundle on shared storage, unmodified during a run."
            )
    return predictors
