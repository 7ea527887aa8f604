"""Strips absolute path prefixes from reports, so that they do not disclose local paths."""

import os
import re
from pathlib import Path

from mapsam_runtime.results.naming import to_valid_utf8
from mapsam_runtime.results.status import ResultsStatus


class PathShortener:
    def __init__(self, results_directory: Path, status: ResultsStatus) -> None:
        uris = [result.uri for result in status.failed + status.waiting]
        uris = [uri for uri in uris if not uri.endswith(".json")]  # Exclude corrupt record files.
        uris += [result.record.input.path for result in status.completed]
        directories_by_drive: dict[str, list[str]] = {}
        for directory in filter(os.path.isabs, {os.path.dirname(uri) for uri in uris}):
            directories_by_drive.setdefault(os.path.splitdrive(directory)[0], []).append(directory)
        roots = [str(results_directory), *map(os.path.commonpath, directories_by_drive.values())]
        prefixes = [re.escape(os.path.join(root, "")) for root in sorted(roots, key=len)[::-1]]
        self._root_pattern = re.compile(rf"(?<![^\s(])({'|'.join(prefixes)})")

    def shorten_paths(self, text: str) -> str:
        """Make the paths in `text` relative to the scans' root or the results directory."""
        return to_valid_utf8(self._root_pattern.sub("", text))
