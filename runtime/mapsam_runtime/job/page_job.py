"""Runs the tasks of one page. The page is decoded once, and each task fails independently."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from mapsam_runtime.errors import SheetError
from mapsam_runtime.job.task import Task
from mapsam_runtime.job.vector_output import open_saved_mask
from mapsam_runtime.options import SheetOptions
from mapsam_runtime.predictor import Predictor
from mapsam_runtime.results.outputs import MASK, Dependency
from mapsam_runtime.results.overview import Overview
from mapsam_runtime.results.writer import ResultWriter
from mapsam_runtime.sheets.area_of_interest import AreaOfInterest, clip_strips
from mapsam_runtime.sheets.source import STRIP_HEIGHT, Sheet, Strip
from mapsam_runtime.tiling.pipeline import PredictedStrip, TiledPrediction, predict_strips
from mapsam_runtime.tiling.scale import Scale, select_scale

# Receives the progress fraction (0 to 1), and raises `CancelledError` to cancel the job.
type ProgressCallback = Callable[[float], None]

_MIN_BACKGROUND_HASH_BYTES = 1 << 20  # Smaller files are hashed on the calling thread.


class PageJob:
    """Must be used within `configure_gdal`, while the results of `tasks` are locked."""

    def __init__(self, sheet: Sheet, tasks: Sequence[Task], options: SheetOptions) -> None:
        self._sheet, self._tasks, self._options = sheet, tasks, options
        self._overview = Overview(sheet, has_image=options.previews)
        self._scales: dict[Task, Scale] = {}
        self._errors: dict[Task, Exception] = {}

    def run_tasks(self, on_progress: ProgressCallback) -> dict[Task, Exception]:
        """Return the exception of each task that failed."""
        start_time, sheet, options = time.monotonic(), self._sheet, self._options
        with ExitStack() as transactions:
            for task in self._tasks:
                with self._isolate_errors([task]):
                    task.validate_preconditions(sheet)
                    if task.plan.has_dependency(Dependency.PREDICTION):
                        self._scales[task] = select_scale(sheet, task.predictor.model, options)
                    transactions.enter_context(task.files.begin_transaction())

            prediction_tasks = [task for task in self._active_tasks if task in self._scales]
            if prediction_tasks:
                with self._isolate_errors(prediction_tasks):
                    self._run_prediction(prediction_tasks, on_progress)
            for task in self._active_tasks:
                with self._isolate_errors([task]):
                    needs_previews = task.plan.has_dependency(Dependency.SHEET_AND_MASK)
                    if needs_previews and task not in prediction_tasks:
                        self._redraw_previews(task)
                    task.record_staged_images()
                    task.stage_vectors(sheet)
                    if not sheet.source.is_unmodified():
                        detail = "the file changed while being read; retry once it is fully copied."
                        raise SheetError(detail, path=sheet)
                    task.commit(sheet, time.monotonic() - start_time)
        return self._errors

    def _run_prediction(self, tasks: list[Task], on_progress: ProgressCallback) -> None:
        sheet = self._sheet
        with ThreadPoolExecutor(1) as hash_executor, ExitStack() as stack:
            if sheet.source.signature.size > _MIN_BACKGROUND_HASH_BYTES:
                hash_executor.submit(lambda: sheet.source.sha256)  # Cached for the record
            writers = {task: stack.enter_context(self._open_writer(task)) for task in tasks}
            predictors = dict.fromkeys(task.predictor for task in tasks)
            predictions = [self._create_prediction(predictor, writers) for predictor in predictors]
            predict_strips(stack.enter_context(self._open_strips()), predictions, on_progress)
            for writer in writers.values():
                writer.save_files()
        for task, writer in writers.items():
            if MASK in task.plan.outputs:
                task.record_new_mask(sheet, self._scales[task], writer.statistics)

    def _create_prediction(
        self, predictor: Predictor, writers: dict[Task, ResultWriter]
    ) -> TiledPrediction:
        """`predictor` runs once for all of its features that have a writer."""
        tasks, sheet = [task for task in writers if task.predictor is predictor], self._sheet
        consumers = {task.files.name.feature: writers[task].write_strip for task in tasks}
        scale, overlap = self._scales[tasks[0]], tasks[0].settings.overlap
        return TiledPrediction(predictor, consumers, sheet.shape, sheet.orientation, scale, overlap)

    def _redraw_previews(self, task: Task) -> None:
        saved_mask, _ = open_saved_mask(task.files, task.record)
        with self._open_writer(task) as writer, self._open_strips() as strips:
            strip_pairs = zip(strips, saved_mask.read_strips(self._sheet), strict=True)
            for index, (strip, probabilities) in enumerate(strip_pairs):
                top, valid_mask = index * STRIP_HEIGHT, strip.valid_mask
                writer.write_strip(PredictedStrip(top, strip.pixels, valid_mask, probabilities))
            writer.save_files()

    def _open_writer(self, task: Task) -> closing[ResultWriter]:
        return closing(ResultWriter(task.files, self._overview, task.plan.outputs))

    @contextmanager
    def _open_strips(self) -> Iterator[Iterable[Strip]]:
        options, area = self._options, None
        if options.area:
            area = AreaOfInterest(Path(options.area), options.area_layer, options.own_frame)
        max_scale = max((max(scale.x, scale.y) for scale in self._scales.values()), default=1.0)
        with closing(self._sheet.read_strips(max_scale)) as strips:
            yield clip_strips(strips, self._sheet, area)

    @property
    def _active_tasks(self) -> list[Task]:
        return [task for task in self._tasks if task not in self._errors]

    @contextmanager
    def _isolate_errors(self, tasks: Sequence[Task]) -> Iterator[None]:
        try:
            yield
        except CancelledError:
            raise
        except Exception as error:  # Any error fails only `tasks`.
            self._errors |= dict.fromkeys(tasks, error)
