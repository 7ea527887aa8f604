import json
import signal
import subprocess
import time

import pytest

from mapsam_edge.inference import watch
from tests.helpers import CLI_COMMAND, get_statuses, run_watch, wait_until, write_sheets


def test_watch_recovers_from_partial_copy_and_offline_share(red_segmenter, tmp_path, monkeypatch):
    monkeypatch.setattr(watch, "RETRY_SECONDS", 0.1)
    input_directory = tmp_path / "share"
    input_directory.mkdir()
    sheet_bytes = write_sheets(tmp_path, 1)[0].read_bytes()
    with run_watch(red_segmenter, input_directory, tmp_path / "out") as results:
        (input_directory / "a.tif").write_bytes(sheet_bytes[:5000])  # A stalled copy
        wait_until(lambda: results)
        (input_directory / "b.tif").write_bytes(sheet_bytes)
        wait_until(lambda: len(results) == 2)
        assert get_statuses(results) == ["failed", "done"]
        (input_directory / "a.tif").write_bytes(sheet_bytes)
        wait_until(lambda: len(results) == 3)
        offline_directory = input_directory.rename(tmp_path / "offline")
        time.sleep(0.3)
        (offline_directory / "c.tif").write_bytes(sheet_bytes)
        offline_directory.rename(input_directory)
        wait_until(lambda: get_statuses(results).count("done") == 3)
    assert get_statuses(results).count("failed") == 1
    assert not (tmp_path / "out" / ".failures").exists()


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_watch_command_exits_cleanly_on_signal(red_bundle, tmp_path, signal_number):
    write_sheets(tmp_path / "in", 40)
    command = [
        *CLI_COMMAND,
        "infer",
        "--engine",
        red_bundle,
        tmp_path / "in",
        "-o",
        tmp_path / "out",
    ]
    command += ["--watch", "--settle", "0.1", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert json.loads(process.stdout.readline())["status"] == "done"
        process.send_signal(signal_number)
        stdout, stderr = process.communicate()
    assert (process.returncode, stderr) == (0, b"") and b"failed" not in stdout
    assert not list((tmp_path / "out").glob(".*"))
