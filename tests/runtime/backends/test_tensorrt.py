"""The TensorRT backend end to end, on the fake GPU. These tests do not need TensorRT."""

import gc
import shutil

import numpy as np
import pytest

import mapsam_edge
from mapsam_edge import Segmenter
from mapsam_edge.inference.executors import local
from mapsam_runtime.bundle import Bundle
from mapsam_runtime.errors import BackendError, BackendErrorReason
from tests.fakes.cuda import FakeDeviceArray, FakeDriver, Status
from tests.helpers import (
    compute_iou,
    draw_sheet,
    get_statuses,
    read_mask,
    wait_until,
    write_raster,
    write_sheets,
)

STANDARD_GRAPHS = ["encoder.fp16", "prompts.fp16", "decoder.fp16"]
PLUGIN_GRAPHS = ["encoder.fp16", "prompts.fp16", "decoder.fp16-plugin"]


@pytest.fixture(autouse=True)
def _limit_batch_size(fake_gpu, request, monkeypatch):
    """Every start checks every batch size, and 32 tiles of a real network are slow on a CPU."""
    if "red_bundle" not in request.fixturenames:
        monkeypatch.setattr("mapsam_runtime.backends.tensorrt.get_max_batch_size", lambda model: 2)


@pytest.fixture
def plugin_bundle(tiny_bundle, tmp_path):
    """The kernel does not support the tiny network, so the plugin graph is a copy of FP16's."""
    bundle = Bundle.open(shutil.copytree(tiny_bundle, tmp_path / "plugin.mapsam"))
    decoder = bundle.stages[-1]
    decoder.graphs["fp16-plugin"] = "decoder.fp16-plugin.onnx"
    shutil.copy(*(bundle.get_graph_path(decoder, name) for name in ("fp16", "fp16-plugin")))
    return Bundle.write_manifest(bundle.path, bundle.model, bundle.stages, bundle.source).path


def draw_tiles(tile_count, tile_size=64):
    return np.stack([draw_sheet(tile_size, tile_size, seed)[0] for seed in range(tile_count)])


def assert_start_fails(bundle_path, expected_reason, backend="tensorrt", match=None):
    with pytest.raises(BackendError, match=match) as exc_info:
        Segmenter(bundle_path, backend)
    assert exc_info.value.reason is expected_reason


def test_fake_driver_fails_on_unimplemented_call():
    driver = FakeDriver()
    with pytest.raises(pytest.fail.Exception, match="cuEventCreate"):
        driver.cuEventCreate(0)
    assert driver.unimplemented_names == ["cuEventCreate"]


def test_segment_only_replays_full_batches(fake_gpu, red_bundle, red_segmenter, tmp_path):
    segmenter = Segmenter(red_bundle, "tensorrt")
    sheet = write_raster(tmp_path / "a.tif", draw_sheet(1100, 600)[0])  # 20 rows of 11 tiles
    initial_counts, fake_gpu.launched_shapes = fake_gpu.event_counts.copy(), []
    actual = read_mask(segmenter.segment(sheet, tmp_path / "gpu").mask)
    assert (fake_gpu.event_counts - initial_counts).keys() == {"replays"}
    assert [shape[0] for shape in fake_gpu.launched_shapes] == [32] * 7
    expected = read_mask(red_segmenter.segment(sheet, tmp_path / "cpu").mask)
    assert compute_iou(actual, expected) > 0.999


def test_infer_batches_tiles_across_sheets(fake_gpu, red_bundle, red_segmenter, tmp_path):
    segmenter, sheets = Segmenter(red_bundle, "tensorrt"), write_sheets(tmp_path / "in", 40, 64)
    pending_requests, fake_gpu.launched_shapes = segmenter.predictor._pending_requests, []
    # The first launch blocks until other sheets have submitted their tiles.
    fake_gpu.on_launch = lambda: wait_until(
        lambda: len(fake_gpu.launched_shapes) > 1 or len(pending_requests) >= 8
    )
    results = mapsam_edge.infer(segmenter, sheets, tmp_path / "out")
    assert get_statuses(results) == ["done"] * 40
    assert max(fake_gpu.launched_shapes)[0] >= 8
    actual = np.stack([read_mask(result.mask) for result in results])
    assert compute_iou(actual, red_segmenter.predict(draw_tiles(40)) > 0.5) > 0.999


def test_thread_count_scales_with_cores_only_on_gpu(red_bundle, red_segmenter, monkeypatch):
    monkeypatch.setattr(local, "are_small_files", lambda sheets: False)
    monkeypatch.setattr("os.cpu_count", lambda: 16)
    assert local.select_thread_count([Segmenter(red_bundle, "tensorrt")], []) == 8
    assert local.select_thread_count([red_segmenter], []) == 3


def test_predict_replays_graphs_for_any_device_pointer(fake_gpu, red_bundle, red_segmenter):
    segmenter, tiles = Segmenter(red_bundle, "tensorrt"), draw_tiles(45)
    initial_counts = fake_gpu.event_counts.copy()
    for batch in (tiles[:8], tiles[3:11], tiles):
        actual = segmenter.predict(FakeDeviceArray(batch))
        np.testing.assert_allclose(actual, red_segmenter.predict(batch), atol=1e-4)
    assert (fake_gpu.event_counts - initial_counts).keys() == {"replays"}


def test_backend_frees_memory_when_collected(fake_gpu, red_bundle):
    segmenter = Segmenter(red_bundle, "tensorrt")
    assert fake_gpu.allocations
    del segmenter
    gc.collect()
    assert not fake_gpu.allocations


@pytest.mark.parametrize("batch_size", [1, 8, 32])
def test_check_covers_every_batch_size(fake_gpu, red_bundle, batch_size):
    fake_gpu.should_corrupt_output = lambda plan, input_shape: input_shape[0] == batch_size
    assert_start_fails(red_bundle, BackendErrorReason.CHECK_FAILED)


def test_out_of_memory_reduces_batch_size(fake_gpu, red_bundle, red_segmenter):
    fake_gpu.max_allocation_bytes, tiles = 8 * 64 * 64 * 4, draw_tiles(40)
    actual = Segmenter(red_bundle, "tensorrt").predict(tiles)
    np.testing.assert_allclose(actual, red_segmenter.predict(tiles), atol=1e-4)
    assert max(fake_gpu.launched_shapes)[0] == 8


def test_out_of_memory_failure_is_not_cached(fake_gpu, red_bundle):
    fake_gpu.max_allocation_bytes = 100
    assert_start_fails(red_bundle, BackendErrorReason.OUT_OF_MEMORY)
    fake_gpu.max_allocation_bytes = 1 << 40
    assert Segmenter(red_bundle, "tensorrt").backend == "tensorrt"


def test_engines_are_built_once_without_detailed_profiling(fake_gpu, plugin_bundle):
    for _ in range(2):
        Segmenter(plugin_bundle, "tensorrt")
    assert fake_gpu.built_graphs == PLUGIN_GRAPHS
    assert all(config.profiling_verbosity != "detailed" for config in fake_gpu.builder_configs)


@pytest.mark.parametrize("fault_hook", ["should_corrupt_output", "should_fail_build"])
def test_plugin_failure_rebuilds_only_the_decoder_once(fake_gpu, plugin_bundle, fault_hook):
    setattr(fake_gpu, fault_hook, lambda plan, *input_shape: "fp16-plugin" in str(plan))
    Segmenter(plugin_bundle, "tensorrt")
    expected_graphs = [*PLUGIN_GRAPHS, "decoder.fp16"]
    assert fake_gpu.built_graphs == expected_graphs
    fake_gpu.should_corrupt_output = lambda plan, input_shape: (
        "fp16-plugin" in plan["graph"] and pytest.fail("the plugin engine ran again")
    )
    Segmenter(plugin_bundle, "tensorrt")
    assert fake_gpu.built_graphs == expected_graphs


def test_cached_engine_that_fails_check_is_rebuilt(fake_gpu, tiny_bundle):
    Segmenter(tiny_bundle, "tensorrt-rtx")
    fake_gpu.should_corrupt_output = lambda plan, input_shape: plan["build_count"] == 1
    Segmenter(tiny_bundle, "tensorrt-rtx")
    assert fake_gpu.built_graphs == STANDARD_GRAPHS * 2


def test_check_failure_is_cached_with_its_reason(fake_gpu, tiny_bundle, monkeypatch, tmp_path):
    monkeypatch.setattr("onnxruntime.get_available_providers", list)
    fake_gpu.should_corrupt_output = lambda plan, input_shape: "encoder" in plan["graph"]
    first_segmenter = Segmenter(tiny_bundle)
    build_count = len(fake_gpu.built_graphs)
    second_segmenter = Segmenter(tiny_bundle)
    assert first_segmenter.backend == second_segmenter.backend == "openvino"
    assert len(fake_gpu.built_graphs) == build_count
    for name in ("tensorrt fp16", "tensorrt-rtx fp16"):
        assert (
            second_segmenter.predictor.skipped_backends[name].reason
            is BackendErrorReason.CHECK_FAILED
        )
        message = second_segmenter.passed_over[name]
        assert message == first_segmenter.passed_over[name]
        assert "encoder" in message and str(tmp_path / "cache") in message


def test_tensorrt_rtx_caches_compiled_kernels(fake_gpu, red_bundle):
    Segmenter(red_bundle, "tensorrt-rtx")
    assert fake_gpu.event_counts["compilations"] == 3
    Segmenter(red_bundle, "tensorrt-rtx").predict(draw_tiles(41))
    assert fake_gpu.event_counts["compilations"] == 3


def test_old_driver_error_names_versions_and_extra(fake_gpu, red_bundle, monkeypatch):
    function_name = "mapsam_runtime.backends.cuda.targets.get_cuda_version"
    monkeypatch.setattr(function_name, lambda library: 13)
    fake_gpu.driver_version = 12040
    pattern = r"12\.4.*580.*tensorrt-rtx-cuda12"
    assert_start_fails(red_bundle, BackendErrorReason.DRIVER_TOO_OLD, "tensorrt-rtx", pattern)
    monkeypatch.setattr(function_name, lambda library: 12)
    assert Segmenter(red_bundle, "tensorrt").backend == "tensorrt"


def test_driver_without_device_reports_no_gpu(fake_gpu, red_bundle):
    fake_gpu.init_status = Status.CUDA_ERROR_NO_DEVICE
    assert_start_fails(red_bundle, BackendErrorReason.NO_GPU)


def test_tensorrt_rtx_rejects_unsupported_architecture(fake_gpu, red_bundle):
    fake_gpu.compute_capability = {"major": 9, "minor": 0}
    assert_start_fails(red_bundle, BackendErrorReason.UNSUPPORTED_GPU, "tensorrt-rtx")


def test_builder_creation_failure_is_not_reported_as_no_gpu(red_bundle, monkeypatch):
    monkeypatch.setattr("tensorrt.Builder", lambda: None)  # Raises TypeError, as the bindings do.
    assert_start_fails(red_bundle, BackendErrorReason.OTHER, match="NVIDIA driver")


def test_thin_network_runs_only_checked_shapes(fake_gpu, thin_bundle, tmp_path):
    segmenter = Segmenter(thin_bundle, "tensorrt")
    fp32_segmenter = Segmenter(thin_bundle, "openvino", "fp32")
    checked_shapes, initial_counts = set(fake_gpu.launched_shapes), fake_gpu.event_counts.copy()
    assert {shape[1:] for shape in checked_shapes} == {(224, 224), (768, 768)}
    for height, width in ((800, 900), (300, 700)):
        sheet = write_raster(tmp_path / f"{height}.tif", draw_sheet(height, width)[0])
        actual = segmenter.segment(sheet, tmp_path / "gpu")
        expected = fp32_segmenter.segment(sheet, tmp_path / "cpu")
        for pair in ((actual, expected), (*actual.further_features, *expected.further_features)):
            assert compute_iou(*(read_mask(result.mask) for result in pair)) > 0.97
    assert segmenter.predict(draw_tiles(3, 100)).shape == (3, 2, 100, 100)
    assert set(fake_gpu.launched_shapes) == checked_shapes
    assert (fake_gpu.event_counts - initial_counts).keys() == {"replays"}


def test_check_covers_largest_tile_size(fake_gpu, thin_bundle):
    fake_gpu.should_corrupt_output = lambda plan, input_shape: input_shape[1] == 768
    assert_start_fails(thin_bundle, BackendErrorReason.CHECK_FAILED, match="768")


def test_mapsam_with_two_features_matches_fp32(two_feature_bundle):
    tiles = draw_tiles(3)
    actual = Segmenter(two_feature_bundle, "tensorrt").predict(tiles)
    expected = Segmenter(two_feature_bundle, "openvino", "fp32").predict(tiles)
    assert np.abs(actual - expected).mean() < 0.01
