"""Converts exceptions to failed results, and back."""

import copy
import logging
from collections.abc import Sequence
from pathlib import Path

from mapsam_runtime.errors import AccessError, BackendError, to_user_error
from mapsam_runtime.job.result import Result, to_result_input
from mapsam_runtime.sheets.source import Source, format_page_name

logger = logging.getLogger("mapsam_edge")


def build_failed_result(
    source: Source, feature: str, page: int, error: Exception, output_directory: Path
) -> Result:
    page_name = format_page_name(source.uri, page)
    logger.debug("%s failed", page_name, exc_info=error)
    # The copy has no traceback, whose frames would keep the sheet's arrays in memory.
    error = copy.copy(to_user_error(error, page_name, output_directory))
    is_retryable = isinstance(error, AccessError | BackendError) or None
    return Result(
        to_result_input(source), feature, "failed", page, str(error), is_retryable, exception=error
    )


def raise_if_failed(results: Sequence[Result]) -> None:
    for result in results:
        if result.exception:
            raise result.exception
