"""`Segmenter`: a loaded model that segments tiles and whole sheets."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from mapsam_edge.common.docstrings import document_keywords
from mapsam_edge.common.optional_dependencies import require_extra
from mapsam_runtime.arrays import Pixels, Probabilities
from mapsam_runtime.errors import InputError
from mapsam_runtime.files import StrPath
from mapsam_runtime.model import Model
from mapsam_runtime.options import SheetKeywords, SheetOptions
from mapsam_runtime.predictor import Predictor

if TYPE_CHECKING:
    from mapsam_runtime.job.result import Result
    from mapsam_runtime.results.result_index import ResultIndex

CHECKPOINT_SUFFIXES = (".pt", ".pth")


class Segmenter:
    """Segments one or more map features. An instance is reusable and thread-safe.

    Args:
        engine: A bundle, an engine file inside a bundle or, with PyTorch, a checkpoint.
        backend: "auto" selects the fastest backend that passes the check on this machine, and
            `passed_over` has each faster backend's error. A named backend has no fallback.
        precision: "auto", "fp32", "bf16", "fp16" or "int8".
        threads: The number of CPU threads for the network; by default all.
        base: For a checkpoint, a file of SAM weights to use instead of the download.
    """

    def __init__(
        self,
        engine: StrPath,
        backend: str = "auto",
        precision: str = "auto",
        threads: int | None = None,
        base: StrPath | None = None,
    ) -> None:
        if threads is not None and threads < 1:
            raise InputError(f"--threads is {threads}; pass 1 or more.")
        path = Path(engine).absolute()
        if not is_checkpoint(path):
            self.predictor = Predictor.open(path, backend, precision, threads)
        elif backend in ("auto", "torch"):
            with require_extra("export", f"Running the checkpoint {path}"):
                from mapsam_edge.models.torch_backend.backend import open_checkpoint
            base_path = None if base is None else Path(base)
            self.predictor = open_checkpoint(path, base_path, precision, threads)
        else:
            message = f"--backend {backend} runs only bundles; run `mapsam-edge export` first."
            raise InputError(message, path=path)
        self._result_index: ResultIndex | None = None

    @property
    def path(self) -> Path:
        return self.predictor.path

    @property
    def sha256(self) -> str:
        return self.predictor.sha256

    @property
    def model(self) -> Model:
        return self.predictor.model

    @property
    def features(self) -> list[str]:
        return list(self.model.features)

    @property
    def feature(self) -> str:
        """The first of `features`."""
        return self.model.features[0]

    @property
    def backend(self) -> str:
        return self.predictor.backend.name

    @property
    def precision(self) -> str:
        return self.predictor.backend.precision

    @property
    def device(self) -> str:
        return self.predictor.backend.device

    @property
    def passed_over(self) -> dict[str, str]:
        return {backend: str(error) for backend, error in self.predictor.skipped_backends.items()}

    def predict(self, tiles: Pixels) -> Probabilities:
        """Return each feature's probability at each pixel; above 0.5 is foreground.

        Args:
            tiles: uint8 RGB (N, H, W, 3), of a size that `model.tiles` allows. On a GPU backend,
                also any object with `__cuda_array_interface__`.

        Returns:
            float32 (N, H, W) for one feature, and (N, features, H, W) for more.
        """
        probabilities = self.predictor.predict(tiles)
        return probabilities[:, 0] if len(self.model.features) == 1 else probabilities

    @document_keywords(SheetKeywords)
    def segment(
        self,
        sheet: StrPath,
        output: StrPath,
        *,
        progress: Callable[[float], None] | None = None,
        **options: Unpack[SheetKeywords],
    ) -> "Result":
        """Write a sheet's results, unless they are up to date.

        Args:
            sheet: The scan, or a IIIF document, whose images are treated as pages.
            output: The output directory.
            progress: Called with the completed fraction, from 0 to 1.

        Returns:
            The first page's result, with those of the other pages in `further_pages`. If the model
            has multiple features, `further_features` holds such a result for each of the others.

        Raises:
            MapSamError: For the first page that failed, after all pages have been attempted.
        """
        # Imported here, so that `predict` loads no file format library.
        from mapsam_edge.inputs.discovery import resolve_sources
        from mapsam_runtime.job.failed_results import raise_if_failed
        from mapsam_runtime.job.source_job import segment_source
        from mapsam_runtime.results.result_index import ResultIndex

        sheet_options, output_directory = SheetOptions(**options), Path(output).absolute()
        sheet_options.validate_for_model(self.model)
        result_index = self._result_index
        if result_index is None or result_index.output_directory != output_directory:
            result_index = self._result_index = ResultIndex(output_directory)
        predictors, on_progress = [self.predictor], progress or (lambda _: None)
        results = []
        for source in resolve_sources(sheet):
            results += segment_source(
                predictors, source, result_index, "", sheet_options, on_progress
            )
        raise_if_failed(results)
        first_pages = []
        for feature in self.features:
            first_page, *other_pages = (result for result in results if result.feature == feature)
            first_page.further_pages.extend(other_pages)
            first_pages.append(first_page)
        first_pages[0].further_features.extend(first_pages[1:])
        return first_pages[0]


type Engine = Segmenter | StrPath


def is_checkpoint(path: Path) -> bool:
    return path.suffix.lower() in CHECKPOINT_SUFFIXES and not path.is_dir()


def load_segmenter(
    engine: Engine, backend: str = "auto", precision: str = "auto", threads: int | None = None
) -> Segmenter:
    if isinstance(engine, Segmenter):
        return engine
    return Segmenter(engine, backend, precision, threads)
