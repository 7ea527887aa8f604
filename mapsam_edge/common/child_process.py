"""Initialisation of spawned child processes."""

import multiprocessing
import os
import signal
import threading


def initialise_child_process() -> None:
    """Ignore SIGINT, which the parent handles, and exit when the parent process exits."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def exit_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
