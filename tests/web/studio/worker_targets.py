"""Entry points for `Worker`, in a module that a child process can import quickly."""

import os
import time


def report_all_fields(reporter, message):
    reporter.report_progress("Working", 0.5)
    reporter.add_messages(message, "")  # An empty message is discarded.
    reporter.add_log_lines("first", "second")


def raise_error(reporter):
    raise ValueError("invalid value")


def exit_process(reporter):
    os._exit(7)


def sleep_until_cancelled(reporter):
    reporter.report_progress("Sleeping", 0.1)
    time.sleep(600)
