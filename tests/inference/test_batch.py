import errno
import json
import os
import resource
import signal
import subprocess
import time
from functools import partial
from pathlib import Path

import distributed
import numpy as np
import pytest

from mapsam_edge import infer
from mapsam_runtime.errors import AccessError, InputError, SheetError
from mapsam_runtime.files import hash_file
from mapsam_runtime.sheets import file_source
from mapsam_runtime.sheets.image_file import ImagePage
from tests.helpers import (
    CLI_COMMAND,
    compute_iou,
    draw_sheet,
    get_statuses,
    list_files,
    read_mask,
    run_cli,
    write_raster,
    write_sheets,
)


def hash_files(root_directory, glob_pattern="*"):
    relative_paths = (path for path in list_files(root_directory) if Path(path).match(glob_pattern))
    return {path: hash_file(root_directory / path) for path in relative_paths}


def test_infer_mirrors_directories_and_ignores_hidden_files_and_outputs(red_segmenter, tmp_path):
    pixels = draw_sheet(80, 80)[0]
    for path in ("a.tif", "a.TIFF", "box 1/a.tif", "._a.tif", "@eaDir/a.tif", ".hidden/a.tif"):
        write_raster(tmp_path / path, pixels)
    (tmp_path / "Thumbs.db").touch()
    (tmp_path / "box 1" / "loop").symlink_to(tmp_path)
    for output_directory in (tmp_path / "out", tmp_path, tmp_path):
        results = infer(red_segmenter, tmp_path, output_directory)
        actual = [result.mask.relative_to(output_directory).as_posix() for result in results]
        assert actual == ["a.TIFF.red.mask.tif", "a.tif.red.mask.tif", "box 1/a.tif.red.mask.tif"]


def test_sheets_with_same_name_get_separate_results(red_segmenter, tmp_path):
    paths = [
        write_raster(tmp_path / f"box{seed}/a.tif", draw_sheet(80, 80, seed)[0]) for seed in (0, 1)
    ]
    single_results = [red_segmenter.segment(path, tmp_path / "single") for path in paths]
    batch_results = infer(red_segmenter, paths, tmp_path / "batch")
    for actual, expected in zip(batch_results, single_results, strict=True):
        np.testing.assert_array_equal(read_mask(actual.mask), read_mask(expected.mask))
    rerun_results = [red_segmenter.segment(path, tmp_path / "single") for path in paths]
    assert get_statuses(rerun_results) == ["skipped"] * 2
    assert rerun_results[0].mask != rerun_results[1].mask


def test_infer_decodes_sheet_once_for_all_engines(
    red_segmenter, blue_bundle, tmp_path, monkeypatch
):
    (sheet_path,) = write_sheets(tmp_path, 1, 400)
    read_calls, read_strips = [], ImagePage.read_strips
    monkeypatch.setattr(
        ImagePage, "read_strips", lambda *args: read_calls.append(args) or read_strips(*args)
    )
    red_result, blue_result = infer([red_segmenter, blue_bundle], sheet_path, tmp_path / "out")
    pixels, red_mask = draw_sheet(400, 400)
    assert len(read_calls) == 1
    assert compute_iou(read_mask(red_result.mask), red_mask) > 0.85
    assert compute_iou(read_mask(blue_result.mask), pixels[..., 0] < 100) > 0.8


def test_infer_rejects_duplicate_feature_and_empty_engine_list(red_segmenter, tmp_path):
    sheet_paths = write_sheets(tmp_path, 1)
    with pytest.raises(InputError, match=r"'red'.*--feature"):
        infer([red_segmenter, red_segmenter.path], sheet_paths, tmp_path / "out")
    with pytest.raises(InputError, match="--engine"):
        infer([], sheet_paths, tmp_path / "out")


def test_infer_recomputes_only_stale_results(red_segmenter, tmp_path, monkeypatch):
    input_directory, output_directory = tmp_path / "in", tmp_path / "out"

    def rerun_infer(engine=red_segmenter, **options):
        return get_statuses(infer(engine, input_directory, output_directory, **options))

    sheet_paths = write_sheets(input_directory)
    results = infer(red_segmenter, input_directory, output_directory, vectors="lines")
    record = json.loads(results[0].record.read_text())
    assert record["input"]["sha256"] == hash_file(sheet_paths[0])
    assert record["bundle"]["sha256"] == red_segmenter.sha256
    assert record["results"]["mask.tif"] == hash_file(results[0].mask)
    # "examined" and "found" are the stored keys of the valid and foreground pixel counts.
    assert record["pixels"] == {"examined": 120 * 120, "found": read_mask(results[0].mask).sum()}

    os.utime(sheet_paths[0], (0, 0))
    write_raster(sheet_paths[1], draw_sheet(120, 120, 9)[0])
    assert rerun_infer(red_segmenter.path, backend="onnxruntime") == ["skipped", "done", "skipped"]
    assert results[0].vectors.exists() and not results[1].vectors.exists()
    input_directory = input_directory.rename(tmp_path / "moved")
    assert rerun_infer() == ["skipped"] * 3
    with monkeypatch.context() as patch:
        patch.setattr(file_source, "hash_file", lambda path: pytest.fail(f"hashed {path}"))
        assert rerun_infer() == ["skipped"] * 3

    results[0].mask.unlink()
    (input_directory / "2.tfw").write_text("2\n0\n0\n-2\n100\n900\n")
    assert rerun_infer() == ["done", "skipped", "done"]
    assert rerun_infer(overlap=20) == ["done"] * 3
    monkeypatch.setattr(red_segmenter.predictor, "sha256", "another bundle")
    assert rerun_infer(overlap=20) == ["done"] * 3


@pytest.mark.parametrize("output_name", ["mask", "vectors"])
def test_segment_replaces_edited_output_only_with_overwrite(red_segmenter, tmp_path, output_name):
    paths = write_sheets(tmp_path / "in", 1)[0], tmp_path / "out"
    result = red_segmenter.segment(*paths, vectors="polygons")
    edited_path = getattr(result, output_name)
    edited_content = edited_path.read_bytes() + b"user edits"
    edited_path.write_bytes(edited_content)
    assert red_segmenter.segment(*paths).status == "skipped"
    with pytest.raises(SheetError, match=f"{edited_path.name}.*--overwrite"):
        red_segmenter.segment(*paths, overlap=20)
    result.record.unlink()
    with pytest.raises(SheetError, match="--overwrite"):
        red_segmenter.segment(*paths, vectors="polygons")
    assert edited_path.read_bytes() == edited_content
    assert red_segmenter.segment(*paths, vectors="polygons", overwrite=True).status == "done"
    assert edited_path.read_bytes() != edited_content


def test_segment_keeps_edit_made_after_failed_rename(red_segmenter, tmp_path, monkeypatch):
    paths, original_replace = (write_sheets(tmp_path / "in", 1)[0], tmp_path / "out"), Path.replace
    vector_path = red_segmenter.segment(*paths, vectors="lines").vectors

    def fail_for_open_file(path, target):
        if target == vector_path:
            raise PermissionError(errno.EACCES, "in use")
        original_replace(path, target)

    with monkeypatch.context() as patch, pytest.raises(AccessError, match="in use"):
        patch.setattr(Path, "replace", fail_for_open_file)
        red_segmenter.segment(*paths, vectors="lines", overlap=20)
    vector_path.write_bytes(b"user edits")
    with pytest.raises(SheetError, match="--overwrite"):
        red_segmenter.segment(*paths, vectors="lines", overlap=20)
    assert vector_path.read_bytes() == b"user edits"


@pytest.mark.parametrize("rename_count", range(6))
def test_segment_recovers_from_failure_between_renames(
    red_segmenter, tmp_path, monkeypatch, rename_count
):
    (sheet_path,), output_directory = write_sheets(tmp_path / "in", 1), tmp_path / "out"
    red_segmenter.segment(sheet_path, output_directory)
    expected_files, original_replace = list_files(output_directory), Path.replace
    write_raster(sheet_path, draw_sheet(120, 120, 5)[0])
    allowed_renames = iter(range(rename_count))

    def replace_until_limit(path, target):
        next(allowed_renames)
        return original_replace(path, target)

    with monkeypatch.context() as patch, pytest.raises(SheetError, match="StopIteration"):
        patch.setattr(Path, "replace", replace_until_limit)
        red_segmenter.segment(sheet_path, output_directory)
    actual = red_segmenter.segment(sheet_path, output_directory)
    expected = red_segmenter.segment(sheet_path, tmp_path / "reference")
    assert list_files(output_directory) == expected_files
    assert hash_file(actual.mask) == hash_file(expected.mask)


def test_infer_writes_same_results_after_twenty_kills(red_segmenter, tmp_path):
    input_directory, output_directory = tmp_path / "in", tmp_path / "out"
    reference_directory = tmp_path / "reference"
    write_sheets(input_directory, 120, 200)
    input_hashes, rng = hash_files(input_directory), np.random.default_rng(0)
    infer(red_segmenter, input_directory, reference_directory)
    command = [
        *CLI_COMMAND,
        "infer",
        "--engine",
        red_segmenter.path,
        "--precision",
        "fp32",
        "--json",
    ]
    command += [input_directory, "-o", output_directory]
    for _ in range(20):
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            assert any(json.loads(line)["status"] == "done" for line in process.stdout)
            time.sleep(rng.uniform(0, 0.02))
            process.kill()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as concurrent_process:
        assert "failed" not in get_statuses(infer(red_segmenter, input_directory, output_directory))
    assert concurrent_process.returncode == 0
    expected = hash_files(reference_directory, "*.mask.tif")
    assert hash_files(output_directory, "*.mask.tif") == expected
    assert sorted(os.listdir(output_directory)) == sorted(os.listdir(reference_directory))
    assert hash_files(input_directory) == input_hashes


@pytest.mark.parametrize("change_type", ["delete", "append"])
def test_infer_fails_only_the_sheet_modified_during_run(red_segmenter, tmp_path, change_type):
    changed_path = write_sheets(tmp_path / "in", 2)[0]

    def change_sheet(status_message, progress_fraction):
        if changed_path.name in status_message and change_type == "delete":
            changed_path.unlink(missing_ok=True)
        elif changed_path.name in status_message:
            with changed_path.open("ab") as file:
                file.write(b"more")

    results = infer(red_segmenter, tmp_path / "in", tmp_path / "out", progress=change_sheet)
    assert get_statuses(results) == ["failed", "done"]
    expected_reason = os.strerror(errno.ENOENT) if change_type == "delete" else "while"
    assert str(changed_path) in results[0].error and expected_reason in results[0].error
    assert not list((tmp_path / "out").glob("*0.tif*"))


@pytest.fixture(params=[errno.ENOSPC, errno.EFBIG], ids=["small_disk", "file_size_limit"])
def limited_storage(request, tmp_path):
    """A directory with a 400 kB limit, the `run_cli` options that apply it, and the errno."""
    output_directory = tmp_path / "disk"
    output_directory.mkdir()
    if request.param == errno.EFBIG:
        set_size_limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (400_000, 400_000))
        yield output_directory, {"preexec_fn": set_size_limit}, request.param
        return
    mount_command = ["mount", "-t", "tmpfs", "-o", "size=400k", "tmpfs", output_directory]
    if subprocess.run(mount_command, capture_output=True).returncode:
        pytest.skip("platform: this user cannot mount a tmpfs")
    yield output_directory, {}, request.param
    subprocess.run(["umount", output_directory], check=True)


def test_infer_fails_only_the_sheets_that_exceed_storage(red_bundle, tmp_path, limited_storage):
    output_directory, process_options, error_number = limited_storage
    arguments = ["infer", "--engine", red_bundle, "-o", output_directory]
    noise = np.random.default_rng(0).integers(0, 256, (2500, 2500, 3), np.uint8)
    process = run_cli(*arguments, write_raster(tmp_path / "large.tif", noise), **process_options)
    assert process.returncode == 1 and os.strerror(error_number) in process.stdout
    assert "Traceback" not in process.stderr and not list(output_directory.glob("*large*"))
    assert run_cli(*arguments, *write_sheets(tmp_path, 1), **process_options).returncode == 0


def test_cluster_writes_same_masks_after_worker_is_killed(red_segmenter, tmp_path):
    sheet_paths = write_sheets(tmp_path / "in", 40, 300)
    infer(red_segmenter, sheet_paths, tmp_path / "reference")
    cluster_options = {"host": "127.0.0.1", "dashboard_address": None}
    cluster_options |= {"scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **cluster_options) as cluster:
        results = []

        def kill_worker_at_fifth_result(result):
            results.append(result)
            if len(results) == 5:
                os.kill(cluster.workers[0].pid, signal.SIGKILL)

        options = {"scheduler": cluster.scheduler_address, "on_result": kill_worker_at_fifth_result}
        infer(red_segmenter.path, sheet_paths, tmp_path / "out", precision="fp32", **options)
    assert len(results) == 40 and "failed" not in get_statuses(results)
    expected = hash_files(tmp_path / "reference", "*.mask.tif")
    assert hash_files(tmp_path / "out", "*.mask.tif") == expected
    assert list_files(tmp_path / "out") == list_files(tmp_path / "reference")
