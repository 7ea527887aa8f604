"""Runs a job on a Dask cluster whose workers share the storage."""

import dataclasses
import logging
import uuid
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import distributed

from mapsam_edge.inference.executors.worker import BackendConfig, process_sheet
from mapsam_edge.inference.job import BatchJob, ModelFile, SheetResults
from mapsam_edge.inputs.discovery import DiscoveredSource
from mapsam_runtime.bundle import Bundle
from mapsam_runtime.errors import InputError, describe_cause
from mapsam_runtime.job.failed_results import build_failed_result
from mapsam_runtime.job.result import Result
from mapsam_runtime.options import SheetOptions

_MAX_PENDING_TASK_COUNT = 1000


def create_job(
    bundle_paths: Sequence[Path], output_directory: Path, options: SheetOptions
) -> BatchJob:
    bundles = [Bundle.open(path) for path in bundle_paths]
    models = tuple(ModelFile(bundle.path, bundle.sha256, bundle.model) for bundle in bundles)
    if options.area is not None:  # Workers have different working directories.
        options = dataclasses.replace(options, area=Path(options.area).absolute())
    return BatchJob(models, output_directory, options)


def connect_client(scheduler_uri: str) -> distributed.Client:
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    try:
        return distributed.Client(scheduler_uri, timeout=15, set_as_default=False)
    except (OSError, ValueError) as error:
        message = f"cannot connect to Dask ({describe_cause(error)}); check --scheduler."
        raise InputError(message, path=scheduler_uri) from error


def run_on_cluster(
    client: distributed.Client,
    job: BatchJob,
    backend: BackendConfig,
    sheets: Sequence[DiscoveredSource],
) -> SheetResults:
    """Yield each sheet's results on completion. Dask reschedules the tasks of a lost worker."""
    queued_sheets, run_id = iter(sheets), uuid.uuid4().hex
    pending_sheets: dict[distributed.Future[list[Result]], DiscoveredSource] = {}
    with client:
        completed_futures = distributed.as_completed(loop=client.loop)
        while True:
            for sheet in islice(queued_sheets, _MAX_PENDING_TASK_COUNT - len(pending_sheets)):
                future = client.submit(process_sheet, run_id, job, backend, sheet, pure=False)
                pending_sheets[future] = sheet
                completed_futures.add(future)
            if not pending_sheets:
                return
            future = next(completed_futures)
            sheet = pending_sheets.pop(future)
            try:
                results: list[Result] = future.result()
            except Exception as error:
                results = [
                    build_failed_result(sheet.source, feature, 1, error, job.output_directory)
                    for feature in job.features
                ]
            yield sheet, results
