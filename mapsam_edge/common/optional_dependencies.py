"""Errors that name the extra to install when an optional dependency is missing."""

from collections.abc import Iterator
from contextlib import contextmanager

from mapsam_runtime.errors import InputError


class MissingExtraError(InputError):
    """An optional dependency is not installed."""


@contextmanager
def require_extra(extra_name: str, operation: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{operation} requires {error.name}, which is not installed; in the mapsam-edge "
            f'directory, run pip install ".[{extra_name}]".'
        ) from error
