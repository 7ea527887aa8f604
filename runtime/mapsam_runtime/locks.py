"""An inter-process file lock that is released when its process exits, and deletes its file."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mapsam_runtime.win32 import retry_on_permission_error


@contextmanager
def acquire_lock(path: Path, on_wait: Callable[[], None] = lambda: None) -> Iterator[None]:
    """`on_wait` is called repeatedly while another process holds the lock; it raises to abort."""
    from filelock import unlock_descriptor  # Slow to import, and most commands write nothing.

    descriptor = _open_locked_file(path, on_wait)
    try:
        yield
    finally:
        # POSIX must unlink the file while it is locked; Windows can only once it is closed.
        if os.name != "nt":
            path.unlink(missing_ok=True)
        unlock_descriptor(descriptor)
        os.close(descriptor)
        if os.name == "nt":
            with suppress(OSError):
                path.unlink()


def _open_locked_file(path: Path, on_wait: Callable[[], None]) -> int:
    from filelock import lock_descriptor

    while True:
        descriptor = retry_on_permission_error(lambda: os.open(path, os.O_RDWR | os.O_CREAT, 0o666))
        try:
            while not lock_descriptor(descriptor, blocking=False):
                on_wait()
                time.sleep(0.05)
            with suppress(FileNotFoundError, PermissionError):
                # The previous holder may have unlinked the file that `descriptor` refers to.
                if os.path.samestat(os.fstat(descriptor), path.stat()):
                    return descriptor
        except BaseException:
            os.close(descriptor)
            raise
        os.close(descriptor)
