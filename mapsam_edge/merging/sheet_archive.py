"""A ZIP archive of per-sheet layers, for the sheets that cannot be merged."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import ZIP_DEFLATED, ZipFile

from mapsam_edge.common.progress import ProgressCallback
from mapsam_edge.merging import sheet_vectors
from mapsam_edge.merging.corrections import CorrectionIndex
from mapsam_runtime.files import atomic_write
from mapsam_runtime.results.naming import to_valid_utf8
from mapsam_runtime.results.status import CompletedResult


def write_sheet_archive(
    results_directory: Path,
    results: Sequence[CompletedResult],
    geometry_types: Mapping[str, str],
    path: Path,
    on_progress: ProgressCallback,
) -> list[str]:
    """Write one layer per result, aligned with its scan in QGIS. Return any warnings."""
    correction_index, warnings = CorrectionIndex(results_directory), []
    with atomic_write(path) as staged_path, ZipFile(staged_path, "w", ZIP_DEFLATED) as archive:
        for index, result in enumerate(results):
            on_progress(result.display_name, index / len(results))
            geometry_type = sheet_vectors.select_geometry_type([result], geometry_types)
            corrections = correction_index.find_corrections(result)
            source = sheet_vectors.select_vector_source(result, geometry_type, bool(corrections))
            warnings += [source.warning] if source.warning else []
            with TemporaryDirectory() as temporary_directory:
                layer_path = source.path or Path(temporary_directory, "layer.gpkg")
                if not source.path:
                    georeferencing = sheet_vectors.read_mask_georeferencing(result)
                    sheet_vectors.vectorise_result(
                        result, geometry_type, georeferencing, corrections, layer_path
                    )
                entry_name = f"{result.prefix}.{geometry_type}{layer_path.suffix}"
                archive.write(layer_path, to_valid_utf8(entry_name))
    return warnings
