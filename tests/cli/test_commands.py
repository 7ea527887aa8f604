import json
import logging
import os
import pty
import re
import signal
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import distributed
import pytest
from click.testing import CliRunner

import mapsam_edge
from mapsam_edge.cli import console, main
from mapsam_runtime.backends.openvino import OpenVinoBackend
from mapsam_runtime.errors import BackendError, BackendErrorReason, InputError
from tests.helpers import CLI_COMMAND, draw_sheet, run_cli, write_raster


@pytest.fixture(autouse=True)
def _isolate_process_state(tmp_path, monkeypatch):
    """Run in `tmp_path`, and keep signal and logging handlers out of the test process."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    logger = logging.getLogger("mapsam_edge")
    monkeypatch.setattr(logger, "handlers", [])
    original_level = logger.level
    yield
    logger.setLevel(original_level)


@pytest.fixture
def infer_arguments(red_bundle, tmp_path):
    write_raster(tmp_path / "in/b.tif", draw_sheet()[0])
    return ["infer", "--engine", str(red_bundle), "in", "-o", "out"]


def invoke_cli(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def test_infer_writes_nothing_to_stderr_on_success(infer_arguments):
    process = run_cli(*infer_arguments, "--vectors", "lines")
    assert (process.returncode, process.stderr) == (0, "")
    assert process.stdout.endswith("1 done, 0 skipped, 0 failed\n")


def test_infer_continues_after_failed_sheet(infer_arguments, tmp_path):
    Path("in/a.jpg").write_text("not an image")
    result = invoke_cli(*infer_arguments, "--json", "--vectors", "polygons")
    failed_result, completed_result = map(json.loads, result.stdout.splitlines())
    assert result.exit_code == 1
    assert failed_result["status"] == "failed"
    assert "a.jpg" in failed_result["error"] and "TIFF" in failed_result["error"]
    assert completed_result["input"] == str(tmp_path / "in/b.tif")
    assert os.path.isfile(completed_result["mask"]) and os.path.isfile(completed_result["vectors"])


@pytest.mark.parametrize(
    ("arguments", "expected_pattern"),
    [
        (["-o", "in/b.tif/out", "in"], r"b\.tif.out"),
        (["-o", "out", "missing"], "missing"),
        (["-o", "out", "in", "--overlap", "60"], "--overlap.*32.*60"),
        (["-o", "out", "in", "--area", "missing.png"], r"missing\.png"),
        (["-o", "out", "in", "--backend", "unknown"], "unknown.*openvino"),
        (["-o", "out", "in", "--threads", "0"], "--threads.*0"),
        (["-o", "out", "in", "--watch", "--settle", "0"], "--settle.*0"),
    ],
)
def test_infer_exits_with_2_for_invalid_argument(infer_arguments, arguments, expected_pattern):
    result = invoke_cli(*infer_arguments[:3], *arguments)
    assert result.exit_code == 2 and result.stderr.count("\n") == 1
    assert re.search(expected_pattern, result.stderr)
    assert not Path("out").exists()


@pytest.mark.parametrize("arguments", [["--watch"], ["--base", "sam.pth"]])
def test_infer_rejects_option_that_conflicts_with_scheduler(
    infer_arguments, arguments, monkeypatch
):
    monkeypatch.setattr(distributed, "Client", lambda *_, **__: pytest.fail("connected"))
    result = invoke_cli(*infer_arguments, "--scheduler", "unused", *arguments)
    assert result.exit_code == 2 and arguments[0] in result.stderr


def test_infer_exits_with_2_if_scheduler_is_unreachable(infer_arguments, monkeypatch):
    monkeypatch.setattr(distributed, "Client", Mock(side_effect=OSError("timed out")))
    result = invoke_cli(*infer_arguments, "--scheduler", "unused")
    assert result.exit_code == 2 and "--scheduler" in result.stderr


@pytest.mark.parametrize(
    ("progress_fraction", "error", "expected_status"),
    [
        (0.0, InputError("Invalid labels."), 2),
        (1.0, InputError("The model failed the quality gate."), 1),
        (0.5, RuntimeError("A bug"), 1),
        (0.5, KeyboardInterrupt(), 130),
        (0.0, RuntimeError("A bug"), 2),
    ],
)
def test_exit_status_is_2_only_before_progress(
    monkeypatch, progress_fraction, error, expected_status
):
    def fail_training(progress, **kwargs):
        progress("Training", progress_fraction)
        raise error

    monkeypatch.setitem(vars(mapsam_edge), "train", fail_training)
    result = invoke_cli("train", "labels", "-o", "roads.mapsam")
    assert (result.exit_code, result.stderr.count("\n")) == (expected_status, 1)


def test_vectorise_exits_with_1_if_second_geometry_type_fails(infer_arguments):
    invoke_cli(*infer_arguments, "--vectors", "polygons")
    Path("out/b.tif.red.polygons.gpkg").write_bytes(b"user edits")
    arguments = ["vectorise", "out/b.tif.red.mask.tif", "--simplify", 3]
    assert invoke_cli(*arguments, "--vectors", "polygons").exit_code == 2
    assert invoke_cli(*arguments, "--vectors", "lines", "--vectors", "polygons").exit_code == 1
    assert Path("out/b.tif.red.lines.gpkg").exists()


def test_report_exits_with_1_if_tile_export_fails(infer_arguments):
    assert invoke_cli("report", "out").exit_code == 2
    invoke_cli(*infer_arguments)
    assert invoke_cli("report", "out", "--tiles", "in/b.tif/tiles").exit_code == 1
    assert Path("out/report.html").exists()


def test_evaluate_exits_with_1_if_plot_of_one_image_fails(red_bundle, labelled_directory):
    Path("file").touch()
    arguments = ["evaluate", "--engine", red_bundle, labelled_directory]
    assert invoke_cli(*arguments, "--tolerance", 0).exit_code == 2
    assert invoke_cli(*arguments, "-o", "file/plot.png").exit_code == 1


def test_merge_exits_with_2_if_no_sheet_is_georeferenced(infer_arguments):
    invoke_cli(*infer_arguments)
    result = invoke_cli("merge", "out", "-o", "red.gpkg", "--vectors", "lines")
    assert result.exit_code == 2 and "georeferencing" in result.stderr
    assert not Path("red.gpkg").exists()


def test_infer_shows_progress_bar_on_terminal(infer_arguments):
    controller_fd, terminal_fd = pty.openpty()
    try:
        stream_options = {"stdout": subprocess.DEVNULL, "stderr": terminal_fd}
        environment = os.environ | {"TERM": "xterm"}
        subprocess.run(
            [*CLI_COMMAND, *infer_arguments], **stream_options, env=environment, check=True
        )
        actual = os.read(controller_fd, 65536)
    finally:
        os.close(controller_fd)
        os.close(terminal_fd)
    assert b"left" in actual and b"100%" in actual


def test_infer_logs_progress_to_stdout_without_terminal(infer_arguments, monkeypatch):
    monkeypatch.setattr(console, "LOG_INTERVAL_SECONDS", 0)
    result = invoke_cli(*infer_arguments)
    assert re.search(r"\d% done.*1/1 b\.tif", result.stdout) and not result.stderr
    result = invoke_cli(*infer_arguments, "--json", "--overlap", 20)
    assert json.loads(result.stdout)["status"] == "done"


def test_inference_commands_need_no_pytorch_or_network(infer_arguments, labelled_directory):
    script = """
import json, sys
sys.modules.update(dict.fromkeys(["torch", "onnx", "onnxruntime", "cuda", "distributed"]))
def block_network(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto"):
        print("network", arguments, file=sys.__stderr__)
        raise OSError
sys.addaudithook(block_network)
from click.testing import CliRunner
from mapsam_edge.cli import main
results = [CliRunner().invoke(main, arguments) for arguments in json.loads(sys.argv[1])]
print(json.dumps([[result.stdout, result.stderr] for result in results]))
"""
    bundle_path = infer_arguments[2]
    commands_by_json_key = {
        "mask": [*infer_arguments, "--vectors", "lines", "--json"],
        "f1": ["evaluate", "--engine", bundle_path, str(labelled_directory), "--json"],
        "backends": ["info", bundle_path, "--json"],
        "tiles_per_second": ["bench", "--engine", bundle_path, "--json"],
    }
    commands = [
        *commands_by_json_key.values(),
        ["report", "out"],
        ["info", bundle_path],
        ["export", "c"],
    ]
    process = subprocess.run(
        [sys.executable, "-c", script, json.dumps(commands)], capture_output=True, text=True
    )
    assert (process.returncode, process.stderr) == (0, "")
    *json_outputs, report_output, info_output, export_output = json.loads(process.stdout)
    for key, (stdout, stderr) in zip(commands_by_json_key, json_outputs, strict=True):
        assert stderr == "" and json.loads(stdout)[key]
    assert report_output[0].startswith("1 done, 0 failed")
    assert "openvino fp32: works" in info_output[0]
    assert 'pip install ".[export]"' in export_output[1]


def test_cli_import_loads_no_large_library():
    script = "import sys, mapsam_edge.cli; print({'numpy', 'rich', 'msgspec'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script]) == b"set()\n"


def test_train_then_export_writes_bundle(labelled_directory, tmp_path):
    import torch

    from mapsam_edge.models.mapsam.config import SamConfig
    from mapsam_edge.models.pretrained import initialise_sam_weights

    torch.manual_seed(0)
    base_path = tmp_path / "base.pth"  # Two blocks export much faster than `tiny_base`'s twelve.
    sam_config = SamConfig(16, 2, 2, 8, 2, (1,), grid_size=4, embedding_dim=32, decoder_mlp_dim=16)
    torch.save(initialise_sam_weights(sam_config), base_path)
    network_arguments = ["--tile-size", 32, "--input-size", 32, "--taps", 1, "--base", base_path]
    arguments = [labelled_directory, "-o", "c.pt", "--steps", 2, "--samples", *network_arguments]
    train_process = run_cli("train", *arguments)
    assert (train_process.returncode, train_process.stderr) == (
        0,
        "",
    ) and "32 tiles" in train_process.stdout
    export_process = run_cli("export", "c.pt", "--base", base_path)
    assert (export_process.returncode, export_process.stderr) == (0, "")
    source = json.loads(Path("c.mapsam/manifest.json").read_text())["source"]
    assert (source["tile_size"], source["input_size"], source["taps"]) == (32, 32, [0])


def test_evaluate_prints_scores_and_writes_plot(red_bundle, labelled_directory):
    arguments = ["evaluate", "--engine", red_bundle, labelled_directory]
    expected_iou = json.loads(invoke_cli(*arguments, "--json").stdout)["iou"]
    result = invoke_cli(*arguments, "-o", "plot.png")
    assert result.exit_code == 0 and f"{expected_iou:10.3f}\n" in result.stdout
    assert Path("plot.png").exists() and Path("red-worst.png").exists()


def test_infer_writes_and_lists_both_geometry_types(infer_arguments):
    stdout = invoke_cli(*infer_arguments, "--vectors", "lines", "--vectors", "polygons").stdout
    assert len(list(Path("out").glob("*.gpkg"))) == 2
    assert re.search(r"b\.tif: red on \d.*%, \d+ lines, \d+ polygons\. Wrote .*lines\.gpkg", stdout)
    assert not re.search("NVIDIA|tensorrt|cuda", stdout)


@pytest.mark.parametrize(
    ("candidate", "reason", "is_candidate_printed"),
    [
        ("tensorrt fp16", BackendErrorReason.NO_GPU, False),
        ("onnxruntime-cuda fp16", BackendErrorReason.NOT_INSTALLED, False),
        ("tensorrt fp16", BackendErrorReason.DRIVER_TOO_OLD, True),
        ("tensorrt-rtx fp16", BackendErrorReason.CHECK_FAILED, True),
        ("openvino int8", BackendErrorReason.NOT_INSTALLED, True),
    ],
)
def test_print_backend_filters_by_reason_code(
    red_segmenter, monkeypatch, capsys, candidate, reason, is_candidate_printed
):
    skipped_backends = {candidate: BackendError("no NVIDIA GPU, or not installed", reason)}
    monkeypatch.setattr(red_segmenter.predictor, "skipped_backends", skipped_backends)
    console.print_backend(red_segmenter)
    assert (candidate in capsys.readouterr().out) == is_candidate_printed


def test_repeated_option_is_rejected(infer_arguments):
    result = invoke_cli(*infer_arguments, "--scale", 1, "--scale", 2)
    assert result.exit_code == 2 and "--scale" in result.stderr


def test_option_without_effect_prints_warning(infer_arguments):
    option_values = {"--settle": "1", "--vector-format": "geojson", "--base": "sam.pth"}
    result = invoke_cli(
        *infer_arguments, *(f"{flag}={value}" for flag, value in option_values.items())
    )
    assert result.exit_code == 0
    assert set(re.findall(r"^--[\w-]+", result.stdout, re.MULTILINE)) == set(option_values)


def test_threads_option_reaches_cluster_workers(infer_arguments, monkeypatch):
    thread_counts, original_load = [], OpenVinoBackend.load

    def record_load(backend):
        thread_counts.append(backend._thread_count)
        original_load(backend)

    monkeypatch.setattr(OpenVinoBackend, "load", record_load)
    cluster_options = {
        "host": "127.0.0.1",
        "protocol": "tcp://",
        "dashboard_address": "127.0.0.1:0",
    }
    with distributed.LocalCluster(n_workers=1, processes=False, **cluster_options) as cluster:
        arguments = ["--threads", 1, "--scheduler", cluster.scheduler_address]
        assert invoke_cli(*infer_arguments, *arguments).exit_code == 0
    assert thread_counts == [1]


def test_help_lists_commands_in_workflow_order_and_describes_every_option():
    help_text = invoke_cli("--help").stdout
    assert help_text.index("  train") < help_text.index("  export") < help_text.index("  infer")
    for command_name, command in main.commands.items():
        assert f"mapsam-edge {command_name} " in help_text
        options = [param for param in command.params if param.param_type_name == "option"]
        assert all(option.help and not option.help.startswith("[") for option in options), (
            command_name
        )
    main_section, research_section = invoke_cli("train", "--help").stdout.split("Research options")
    assert "--minutes" in main_section and "--rank" not in main_section
    assert "--rank" in research_section and "mapsam-edge train" in research_section


@pytest.mark.parametrize("is_bundle_missing", [False, True])
def test_verbose_option_prints_traceback(infer_arguments, is_bundle_missing):
    Path("in/a.tif").write_bytes(b"II*\0")
    if is_bundle_missing:
        infer_arguments[2] = "missing.mapsam"
    assert "Traceback" not in invoke_cli(*infer_arguments).stderr
    assert "Traceback" in invoke_cli(*infer_arguments, "--verbose").stderr
