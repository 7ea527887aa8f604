"""`BatchJob`: the models, output directory and options that a run applies to every sheet."""

from collections.abc import Generator, Sequence
from concurrent.futures import Future, wait
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from mapsam_edge.inputs.discovery import DiscoveredSource, source_exists
from mapsam_runtime.errors import InputError
from mapsam_runtime.files import ensure_writable_directory
from mapsam_runtime.job.result import Result
from mapsam_runtime.model import Model
from mapsam_runtime.options import SheetOptions
from mapsam_runtime.results import unfinished_runs
from mapsam_runtime.results.failures import Failure, FailureStore
from mapsam_runtime.results.record import get_utc_now
from mapsam_runtime.results.unfinished_runs import PlannedFeature, PlannedRun

type SheetResults = Generator[tuple[DiscoveredSource, list[Result]], None, None]


@dataclass(frozen=True)
class ModelFile:
    path: Path
    sha256: str
    model: Model


@dataclass(frozen=True)
class BatchJob:
    models: tuple[ModelFile, ...]
    output_directory: Path
    options: SheetOptions

    def __post_init__(self) -> None:
        """Validate the models, options and output directory once, before any sheet is read."""
        if not self.models:
            raise InputError("The engine list is empty; pass a bundle with --engine.")
        path_by_feature: dict[str, Path] = {}
        for model_file in self.models:
            self.options.validate_for_model(model_file.model)
            for feature in model_file.model.features:
                if other_path := path_by_feature.get(feature.casefold()):
                    raise InputError(
                        f"{other_path} and {model_file.path} both predict {feature!r}, so their "
                        "results would have the same names; rebuild one with another --feature."
                    )
                path_by_feature[feature.casefold()] = model_file.path
        ensure_writable_directory(self.output_directory)

    @property
    def features(self) -> list[str]:
        return [feature for model_file in self.models for feature in model_file.model.features]

    def track_run(self, sheets: Sequence[DiscoveredSource], stream: SheetResults) -> SheetResults:
        """Yield from `stream`, and record the run's start, failures and end."""
        planned_features = {
            feature: PlannedFeature(file.sha256, self.options.build_settings(file.model))
            for file in self.models
            for feature in file.model.features
        }
        sheet_uris = [sheet.source.uri for sheet in sheets]
        planned_run = PlannedRun(get_utc_now(), planned_features, sheet_uris)
        unfinished_runs.record_run_start(self.output_directory, planned_run)
        failure_store, completed_count = FailureStore(self.output_directory), 0
        with closing(stream):
            for sheet, results in stream:
                for feature in planned_features:
                    page_results = (result for result in results if result.feature == feature)
                    errors = {result.page: result.error for result in page_results if result.error}
                    # The failure record of a nonexistent path would never be deleted.
                    if errors and source_exists(sheet.source.uri):
                        failure_store.write_failure(Failure(sheet.source.uri, feature, errors))
                completed_count += 1
                yield sheet, results
        if completed_count == len(sheets):
            unfinished_runs.record_run_end(self.output_directory, planned_run)


def wait_for_result[T](future: Future[T]) -> T:
    while not future.done():
        wait([future], timeout=0.2)  # On Windows, Ctrl-C cannot interrupt a wait with no timeout.
    return future.result()
