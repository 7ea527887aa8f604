"""A sheet has one stable location in the output directory, which no other sheet shares."""

import os
import shutil
from functools import partial

import pytest

from mapsam_edge import infer
from tests.helpers import (
    compute_iou,
    draw_sheet,
    get_statuses,
    list_files,
    read_mask,
    run_watch,
    wait_until,
    write_raster,
    write_sheets,
)


def write_scan(path, seed):
    return write_raster(path, draw_sheet(120, 120, seed)[0])


def is_mask_of_seed(mask_path, seed):
    return compute_iou(read_mask(mask_path), draw_sheet(120, 120, seed)[1]) > 0.85


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run_inference(red_segmenter, output_directory):
    return partial(infer, red_segmenter, output=output_directory)


def test_watch_keeps_results_of_each_scan_with_reused_name(
    red_segmenter, run_inference, output_directory, tmp_path
):
    input_directory, mask_paths = tmp_path / "watched", []
    input_directory.mkdir()
    for seeds in ([0, 1], [2]):  # `watch` is restarted between the two groups.
        with run_watch(red_segmenter, input_directory, output_directory) as results:
            for seed in seeds:
                results.clear()
                write_scan(tmp_path / "scan.tif", seed).replace(input_directory / "scan.tif")
                wait_until(lambda: "done" in get_statuses(results))
                mask_paths.append(results[-1].mask)
    (result,) = run_inference(input_directory)
    assert (result.status, result.mask) == ("skipped", mask_paths[-1])
    mask_paths.append(run_inference(write_scan(input_directory / "scan.tif", 3))[0].mask)
    assert all(is_mask_of_seed(path, seed) for seed, path in enumerate(mask_paths))


@pytest.mark.parametrize("initial_input", ["root", "one directory", "one sheet"])
def test_location_is_independent_of_other_inputs(
    red_segmenter, run_inference, output_directory, tmp_path, initial_input
):
    directories = [tmp_path / "scans" / name for name in ("box1", "box2")]
    sheet = write_scan(directories[0] / "a.tif", 0)
    write_scan(directories[1] / "a.tif", 1)
    inputs_by_name = {
        "root": tmp_path / "scans",
        "both directories": directories,
        "one directory": directories[0],
        "one sheet": sheet,
    }
    expected = run_inference(inputs_by_name[initial_input])[0].mask
    for inputs in inputs_by_name.values():
        result = run_inference(inputs)[0]
        assert (result.status, result.mask) == ("skipped", expected)
    assert red_segmenter.segment(write_scan(sheet, 2), output_directory).mask == expected
    assert is_mask_of_seed(expected, 2)
    assert (
        run_inference(write_scan(directories[0] / "new.tif", 3))[0].mask.parent == expected.parent
    )
    assert len(list(output_directory.rglob("*.mask.tif"))) == 3


def test_location_is_independent_of_missing_inputs(run_inference, output_directory, tmp_path):
    write_scan(tmp_path / "box1/a.tif", 0)
    result, missing_result = run_inference([tmp_path / "box1", tmp_path / "box2"])
    assert missing_result.status == "failed"
    assert result.mask == output_directory / "box1/a.tif.red.mask.tif"


@pytest.mark.parametrize("rescan_index", [0, 3])
def test_moved_and_rescanned_sheet_replaces_its_results(
    run_inference, output_directory, tmp_path, rescan_index
):
    input_directory, sheet_name = tmp_path / "0", f"box/{rescan_index}.tif"
    write_sheets(input_directory / "box", 4)
    run_inference(input_directory)
    expected_files = list_files(output_directory)
    for seed in (11, 12, 13):
        input_directory = input_directory.rename(tmp_path / str(seed))
        write_scan(input_directory / sheet_name, seed)
        assert get_statuses(run_inference(input_directory)).count("done") == 1
        assert list_files(output_directory) == expected_files
        assert is_mask_of_seed(output_directory / f"{sheet_name}.red.mask.tif", seed)


def test_renamed_directory_keeps_its_locations(run_inference, tmp_path):
    write_sheets(tmp_path / "in/box", 3)
    expected = [result.mask for result in run_inference(tmp_path / "in")]
    write_scan((tmp_path / "in/box").rename(tmp_path / "in/renamed") / "0.tif", 9)
    results = run_inference(tmp_path / "in")
    assert [result.mask for result in results] == expected
    assert get_statuses(results) == ["done", "skipped", "skipped"]


def test_new_batch_with_same_names_is_not_detected_as_move(run_inference, tmp_path):
    mask_paths = []
    for batch_index in (0, 1):
        input_directory = tmp_path / f"batch{batch_index}"
        for index in range(3):
            write_scan(input_directory / f"{index}.tif", 10 * batch_index + index)
        write_scan(input_directory / "target.tif", 99)  # An identical colour target in each batch
        mask_paths += [result.mask for result in run_inference(input_directory)[:3]]
        shutil.rmtree(input_directory)
    assert all(map(is_mask_of_seed, mask_paths, [0, 1, 2, 10, 11, 12]))


def test_nested_output_directory_is_not_modified(red_segmenter, output_directory, tmp_path):
    sheet = write_scan(tmp_path / "in/a.tif", 0)
    record_path = red_segmenter.segment(sheet, output_directory / "nested", overlap=20).record
    expected = record_path.read_bytes()
    assert red_segmenter.segment(sheet, output_directory).mask.parent == output_directory
    assert record_path.read_bytes() == expected


def test_scans_inside_output_directory_are_processed(run_inference, output_directory, tmp_path):
    write_scan(tmp_path / "a.tif", 0)
    write_scan(output_directory / "b.tif", 1)
    for status in ("done", "skipped"):
        results = run_inference(tmp_path)
        actual = [(result.input.name, result.status) for result in results]
        assert actual == [("a.tif", status), ("b.tif", status)]
    assert all(is_mask_of_seed(result.mask, seed) for seed, result in enumerate(results))


@pytest.mark.parametrize("new_name", ["box0", "box9"])
def test_infer_skips_directory_that_reuses_previous_name(run_inference, tmp_path, new_name):
    input_directory = tmp_path / "in"
    write_scan(input_directory / "box1/a.tif", 1)
    write_scan(input_directory / "box2/a.tif", 2)
    run_inference(input_directory)
    (input_directory / "box1").rename(input_directory / new_name)
    (input_directory / "box2").rename(input_directory / "box1")
    assert get_statuses(run_inference(input_directory)) == ["skipped"] * 2
    (input_directory / "box1").rename(input_directory / "z")
    write_scan(input_directory / "box1/a.tif", 3)  # A new scan at a recorded path
    assert sorted(get_statuses(run_inference(input_directory))) == ["done", "skipped", "skipped"]


def test_copy_with_other_georeferencing_gets_new_location(
    red_segmenter, output_directory, tmp_path
):
    sheets = [write_scan(tmp_path / name, 0) for name in ("b/a.tif", "a/a.tif")]
    sheets[0].with_suffix(".tfw").write_text("2 0 0 -2 100 900")
    assert len({red_segmenter.segment(sheet, output_directory).mask for sheet in sheets}) == 2


def test_keep_earlier_handles_corrupt_record_and_pending_sidecar(
    red_segmenter, output_directory, tmp_path
):
    sheet, world_file = tmp_path / "scan.tif", tmp_path / "scan.tfw"
    segment_sheet = partial(red_segmenter.segment, output=output_directory, keep_earlier=True)
    old_result = segment_sheet(write_scan(sheet, 0))
    old_result.record.write_text("{")
    world_file.write_text("2 0 0 -2 100 900")
    new_result = segment_sheet(write_scan(sheet, 1))
    assert is_mask_of_seed(old_result.mask, 0) and is_mask_of_seed(new_result.mask, 1)
    world_file.write_text("2 0 0 -2 5000 900")
    os.utime(world_file, (0, 0))
    assert segment_sheet(sheet).status == "skipped"
    assert segment_sheet(write_scan(sheet, 2)).status == "done"
