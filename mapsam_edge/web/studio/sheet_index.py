"""The sheets and results that the client may request, by sheet id and never by path."""

import hashlib
import threading
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from mapsam_edge.project.project import Project, make_relative_path, resolve_path
from mapsam_edge.reporting.ranking import rank_results
from mapsam_runtime.errors import InputError, SheetError
from mapsam_runtime.results.identity import has_content
from mapsam_runtime.results.naming import to_valid_utf8
from mapsam_runtime.results.status import CompletedResult, ResultsStatus, read_results_status
from mapsam_runtime.sheets.factory import create_source
from mapsam_runtime.sheets.source import FileSignature, ReadOptions, Sheet, Source, is_url


def compute_sheet_id(uri: str) -> str:
    return hashlib.blake2s(uri.encode(errors="surrogatepass"), digest_size=8).hexdigest()


def normalise_text(text: str) -> str:
    """Remove case and diacritics, so that the search "zurich" matches "Zürich"."""
    if (text := unicodedata.normalize("NFKD", text.casefold())).isascii():
        return text
    return "".join(character for character in text if not unicodedata.combining(character))


@dataclass(frozen=True)
class _CacheKey:
    """Compares equal while the source file is unmodified."""

    sheet_id: str
    page: int
    signature: FileSignature = field(hash=False)
    source: Source = field(compare=False)


class SheetIndex:
    """With `sources=None`, indexes the inputs of the project's results."""

    def __init__(self, project: Project, sources: Sequence[Source] | None) -> None:
        self._project, self._root, self._is_review = project, project.scan_root, sources is None
        self._sources = {compute_sheet_id(source.uri): source for source in sources or ()}
        self._status_lock = threading.Lock()
        self._status: ResultsStatus | None = None
        self._results: dict[tuple[str, int], dict[str, CompletedResult]] = {}
        self._open_cached_page = lru_cache(64)(self._open_page)

    @property
    def sources(self) -> list[Source]:
        return list(self._sources.values())

    def get_sheet_id(self, relative_path: str) -> str:
        return compute_sheet_id(resolve_path(self._root, relative_path))

    def get_display_name(self, uri: str) -> str:
        return to_valid_utf8(make_relative_path(uri, self._root))

    def open_sheet(self, sheet_id: str, page: int) -> Sheet:
        """Reopens the file if its signature has changed."""
        if (source := self._sources.get(sheet_id)) is None:
            raise InputError(f"No scan has id {sheet_id}; restore the scan, or rerun `infer`.")
        source = source if is_url(source.uri) else create_source(source.uri)
        return self._open_cached_page(_CacheKey(sheet_id, page, source.signature, source))

    def _open_page(self, key: _CacheKey) -> Sheet:
        source, read_options = key.source, ReadOptions()
        if self._is_review:  # A record can name any path, so the content must match its checksum.
            result = next(iter(self.get_results(key.sheet_id, key.page).values()), None)
            if result is None or not has_content(source, result.record.input):
                raise SheetError("the checksum has changed; run `infer` again.", path=source.uri)
            read_options = ReadOptions.from_settings(result.record.settings)
        if not 1 <= key.page <= source.page_count:
            raise SheetError(f"page {key.page} is not in 1-{source.page_count}.", path=source.uri)
        return source.open_page(key.page, read_options)

    def get_results_status(self, refresh: bool = False) -> ResultsStatus:
        """Return the status, with `completed` sorted by descending review priority."""
        with self._status_lock:
            if self._status is None or refresh:
                status = read_results_status(self._project.results_directory)
                status.completed[:] = rank_results(
                    [result for result in status.completed if not result.is_from_previous_scan]
                )
                results_by_page: dict[tuple[str, int], dict[str, CompletedResult]] = {}
                for result in status.completed:
                    scan, feature = result.record.input, result.files.name.feature
                    sheet_id = compute_sheet_id(scan.path)
                    results_by_page.setdefault((sheet_id, scan.page), {})[feature] = result
                    if self._is_review and sheet_id not in self._sources:
                        self._sources[sheet_id] = create_source(scan.path)
                self._status, self._results = status, results_by_page
            return self._status

    def get_results(self, sheet_id: str, page: int) -> dict[str, CompletedResult]:
        """Return the page's completed results, by feature name."""
        self.get_results_status()
        return self._results.get((sheet_id, page), {})
