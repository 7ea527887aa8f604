"""`infer`: batch inference on files, directories and IIIF documents."""

import os
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Unpack

from mapsam_edge.common.docstrings import document_keywords
from mapsam_edge.common.optional_dependencies import require_extra
from mapsam_edge.common.progress import ProgressCallback, ignore_progress
from mapsam_edge.inference.executors import local
from mapsam_edge.inference.executors.processes import run_in_processes, select_process_count
from mapsam_edge.inference.executors.worker import BackendConfig
from mapsam_edge.inference.segmenter import Engine, Segmenter, load_segmenter
from mapsam_edge.inputs import discovery
from mapsam_runtime.files import StrPath
from mapsam_runtime.job.result import Result
from mapsam_runtime.options import SheetKeywords, SheetOptions


@document_keywords(SheetKeywords)
def infer(
    engines: Engine | Sequence[Engine],
    inputs: StrPath | Sequence[StrPath],
    output: StrPath,
    *,
    scheduler: str | None = None,
    backend: str = "auto",
    precision: str = "auto",
    threads: int | None = None,
    processes: bool = False,
    on_result: Callable[[Result], None] = lambda result: None,
    on_left_out: discovery.ExclusionCallback = discovery.log_exclusion,
    progress: ProgressCallback = ignore_progress,
    **options: Unpack[SheetKeywords],
) -> list[Result]:
    """Segment every sheet with every engine, skipping results that are up to date.

    Args:
        engines: One or more bundles, or loaded `Segmenter`s.
        inputs: Scans, directories to search recursively, and URLs or files of IIIF documents.
        output: The output directory.
        scheduler: The URI of a Dask scheduler, whose workers then process the sheets.
        backend: As for `Segmenter`; applies to engines given as paths, and to Dask workers.
        precision: "auto", "fp32", "bf16", "fp16" or "int8"; applies like `backend`.
        threads: The number of CPU threads for the network; applies like `backend`.
        processes: Distribute many small files over a process pool, as the command does. The
            calling program then needs an `if __name__ == "__main__":` guard.
        on_result: Called with each result on completion.
        on_left_out: Called with the path of each excluded file that may be a scan, and the reason.
        progress: Called with a status message and the completed fraction of the run.

    Returns:
        A result for each page and feature. An invalid sheet gives a failed result, not an error.
    """
    output_directory, sheet_options = Path(output).absolute(), SheetOptions(**options)
    sheets, engines = discovery.find_sheets(inputs, on_left_out), to_engine_list(engines)
    backend_config, completed_count = BackendConfig(backend, precision, threads), 0

    def report_progress(sheet: discovery.DiscoveredSource, sheet_progress: float) -> None:
        status_message = f"{completed_count + 1}/{len(sheets)} {sheet.source.name}"
        progress(status_message, (completed_count + sheet_progress) / len(sheets))

    if scheduler is None:
        segmenters = [load_segmenter(engine, *backend_config) for engine in engines]
        job = local.create_job(segmenters, output_directory, sheet_options)
        if processes and (process_count := select_process_count(segmenters, sheets)) > 1:
            backend_config = BackendConfig(segmenters[0].backend, segmenters[0].precision, 1)
            result_stream = run_in_processes(job, backend_config, sheets, process_count)
        else:
            result_stream = local.run_in_threads(job, segmenters, sheets, report_progress)
    else:
        with require_extra("cluster", "--scheduler"):
            from mapsam_edge.inference.executors import cluster
        bundle_paths = [
            Path(engine.path if isinstance(engine, Segmenter) else engine) for engine in engines
        ]
        job = cluster.create_job(bundle_paths, output_directory, sheet_options)
        client = cluster.connect_client(scheduler)
        result_stream = cluster.run_on_cluster(client, job, backend_config, sheets)

    results = []
    with closing(job.track_run(sheets, result_stream)) as tracked_stream:
        for _, sheet_results in tracked_stream:
            completed_count += 1
            progress(f"{completed_count}/{len(sheets)}", completed_count / len(sheets))
            for result in sheet_results:
                on_result(result)
            results += sheet_results
    return results


def to_engine_list(engines: Engine | Sequence[Engine]) -> list[Engine]:
    return [engines] if isinstance(engines, Segmenter | str | os.PathLike) else list(engines)
