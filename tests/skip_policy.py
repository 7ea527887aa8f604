"""A pytest plugin: if the CI variable is set, a skip fails unless its reason is listed here."""

import os

import pytest

ALLOWED_REASON_PREFIXES = ("no GPU:", "unsupported CPU:", "platform:")


def fail_unlisted_skip(report):
    if report.skipped and os.environ.get("CI") and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if not reason.startswith(ALLOWED_REASON_PREFIXES):
            report.outcome, report.longrepr = "failed", f"Unlisted skip in CI: {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return fail_unlisted_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return fail_unlisted_skip((yield))
