import os
import subprocess
import sys

import pytest

from tests.helpers import REPOSITORY_ROOT


@pytest.mark.parametrize(
    ("test_source", "expected_exit_code"),
    [
        ("def test_x(): pytest.skip('no GPU: none is installed')", pytest.ExitCode.OK),
        ("def test_x(): pytest.skip('chromium is missing')", pytest.ExitCode.TESTS_FAILED),
        ("pytest.importorskip('absent_library')", pytest.ExitCode.INTERRUPTED),
    ],
)
def test_skip_policy_fails_only_unlisted_skips(tmp_path, test_source, expected_exit_code):
    (tmp_path / "test_x.py").write_text(f"import pytest\n{test_source}\n")
    environment = os.environ | {"CI": "true", "PYTHONPATH": str(REPOSITORY_ROOT)}
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    command = [sys.executable, "-m", "pytest", "-p", "tests.skip_policy"]
    process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True)
    assert process.returncode == expected_exit_code, process.stdout
