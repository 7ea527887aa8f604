"""Every check and timing that needs an NVIDIA GPU, in one run that prints one table.

    python -m benchmarks.gpu [--base sam_vit_b_01ec64.pth] [--profile]
    python -m benchmarks.gpu --rehearse

It requires nvcc and the files from `benchmarks.pack_gpu`, and no network: without --base the
weights are random. The exit status is 1 if a check or a target fails. --rehearse is a dry run on
the CPU, with a tiny SAM and no targets, that omits only the CUDA calls.
"""

import argparse
import sys
import tempfile
import traceback
from pathlib import Path

import numpy as np
import torch

REPOSITORY_ROOT = Path(__file__).parents[1]
# The benchmark runs without an installed package.
sys.path[:0] = [str(REPOSITORY_ROOT / "export"), str(REPOSITORY_ROOT / "runtime")]

from benchmarks import gpu_kernel
from benchmarks.baseline import build_reference_encoder, convert_to_images
from mapsam_edge.inference.diagnostics import measure_median_seconds
from mapsam_edge.labels.sample import Sample
from mapsam_edge.models.cell_network import TILE_SIZES
from mapsam_edge.models.checkpoint import build_network, load_checkpoint, restore_network
from mapsam_edge.models.devices import check_gpu
from mapsam_edge.models.mapsam.config import NetworkConfig, SamConfig
from mapsam_edge.models.pretrained import SamBase, initialise_sam_weights, load_base
from mapsam_edge.models.thin_unet import ThinUNet
from mapsam_edge.models.torch_backend.backend import TorchBackend
from mapsam_edge.models.torch_backend.streams import EagerStream, GraphStream
from mapsam_edge.training.network_trainers import MapSamTrainer, UNetTrainer
from mapsam_edge.training.presets import CONSISTENCY_WEIGHT, Budget, MapSamOptions, build_preset
from mapsam_export.synthetic_map import draw_map
from mapsam_runtime.arrays import pad_array
from mapsam_runtime.backends.check import find_check_failure
from mapsam_runtime.backends.selection import BackendSelection
from mapsam_runtime.backends.streams import StreamBackend, get_max_batch_size
from mapsam_runtime.errors import BackendError
from mapsam_runtime.model import INPUT_NAME, OUTPUT_NAME, Model, Stage, TileSizes
from mapsam_runtime.predictor import Predictor
from mapsam_runtime.sheets.orientation import Orientation
from mapsam_runtime.sheets.source import STRIP_HEIGHT, Strip
from mapsam_runtime.tiling.pipeline import TiledPrediction, predict_strips
from mapsam_runtime.tiling.scale import IDENTITY_SCALE

EXAMPLE_CHECKPOINT = REPOSITORY_ROOT / "examples/roads.pth"
TILE_GFLOP = 205
TINY_SAM = SamConfig(
    32, 12, 2, 16, 3, (2, 5, 8, 11), grid_size=10, embedding_dim=64, decoder_mlp_dim=64
)


class Options(argparse.Namespace):
    @property
    def device(self):
        return "cpu" if self.is_dry_run else "cuda"

    def get_pass_status(self, meets_target):
        return None if self.is_dry_run else meets_target

    def select_value(self, gpu_value, dry_run_value):
        return dry_run_value if self.is_dry_run else gpu_value

    def measure_seconds(self, function):
        def run_and_synchronise():
            function()
            if not self.is_dry_run:
                torch.cuda.synchronize()

        return measure_median_seconds(run_and_synchronise, self.select_value(5, 1))


class ThinBackend(StreamBackend):
    """The thin network's FP16 graph on PyTorch's streams, for a machine with no TensorRT."""

    name, precision, stages = "torch", "fp16", (Stage("network", [INPUT_NAME], [OUTPUT_NAME]),)

    def __init__(self, model, options):
        self._options = options
        self.configure_batches(model.tiles, options.select_value(get_max_batch_size(model), 2))

    def load(self):
        network = ThinUNet(1)
        network.fold_batch_norms()
        dtype = self._options.select_value(torch.float16, torch.float32)
        self._modules = {
            "network": network.to(self._options.device, dtype, memory_format=torch.channels_last)
        }
        self.create_streams()

    def create_streams(self):
        stream_class = EagerStream if self._options.is_dry_run else GraphStream
        self.streams = [stream_class(self._modules) for _ in range(2)]

    def synchronise_device(self):
        torch.cuda.synchronize()


def build_base(options):
    if options.base:
        return load_base(options.base)
    torch.manual_seed(0)
    config = options.select_value(SamConfig(), TINY_SAM)
    weights = initialise_sam_weights(config)
    for name in weights:
        if "rel_pos" in name or "pos_embed" in name:
            weights[name].normal_(std=0.05)
    return SamBase(Path("seeded"), weights, config, "")


def build_mapsam(options, base):
    if options.base:
        network = restore_network(EXAMPLE_CHECKPOINT, load_checkpoint(EXAMPLE_CHECKPOINT), base)
    else:
        config = NetworkConfig(input_size=options.select_value(512, 64))
        network = build_network(config, base).eval()
    network.encoder.merge_dora()
    return network


def draw_tiles(tile_count):
    tiles = np.stack([draw_map(224, 224, seed % 3, seed)[0] for seed in range(8)])
    return np.resize(tiles, (tile_count, 224, 224, 3))


def time_sheet(row_name, predictor, options):
    """Time tiling, inference and stitching, from strips in memory to uint8 probabilities."""
    shape = options.select_value((4800, 7000), (300, 500))
    pixels = pad_array(draw_map(224, 224, 2)[0], shape)
    strips = [
        Strip(pixels[top : top + STRIP_HEIGHT], None) for top in range(0, shape[0], STRIP_HEIGHT)
    ]

    def predict_sheet():
        consumers, overlap = {"roads": lambda strip: None}, predictor.model.tiles.overlap
        prediction = TiledPrediction(
            predictor, consumers, shape, Orientation(), IDENTITY_SCALE, overlap
        )
        predict_strips(strips, [prediction])

    sheet_seconds = options.measure_seconds(predict_sheet)
    return f"{row_name}, a sheet of {shape[1]} x {shape[0]}: seconds", sheet_seconds, None


@torch.no_grad()
def check_mapsam(options):
    base, on_gpu = build_base(options), not options.is_dry_run
    backend = TorchBackend(build_mapsam(options, base), "fp16", on_gpu, options.batch)
    backend.load()
    failure = find_check_failure(backend, backend.compute_check_tensors())
    yield "MapSAM: FP16 against FP32", failure or "passes", failure is None

    model = Model(("roads",), TileSizes.from_fixed_size(224))
    predictor = Predictor(Path("MapSAM"), "", model, {}, BackendSelection(backend, {}))
    predict, tiles = predictor.predict, draw_tiles(options.select_value(1024, 8))
    if on_gpu:
        is_equal = np.array_equal(predict(torch.from_numpy(tiles[:8]).cuda()), predict(tiles[:8]))
        yield "Device arrays give the same output as host arrays", is_equal, is_equal
    tile_rate = len(tiles) / options.measure_seconds(lambda: predict(tiles))
    meets_target = options.get_pass_status(tile_rate >= 2000)
    yield "MapSAM, host tiles to host probabilities: tiles/s", tile_rate, meets_target
    latency_seconds = options.measure_seconds(lambda: predict(tiles[:1]))
    yield "MapSAM, one tile: milliseconds", 1e3 * latency_seconds, None
    yield time_sheet("MapSAM", predictor, options)
    matrix_size = options.select_value(8192, 64)
    matrix = torch.randn(matrix_size, matrix_size, device=options.device).half()
    peak_flops = (
        2 * matrix_size**3 / gpu_kernel.measure_gpu_seconds(lambda: matrix @ matrix, options.device)
    )
    utilisation = tile_rate * TILE_GFLOP * 1e9 / peak_flops
    yield f"Fraction of the measured peak, {peak_flops / 1e12:.0f} TFLOP/s", utilisation, None
    if options.profile:
        with torch.profiler.profile() as profile:
            predict(tiles[:128])
        sort_key = options.select_value("self_cuda_time_total", "self_cpu_time_total")
        print(profile.key_averages().table(sort_by=sort_key, row_limit=30))
    speedup = tile_rate / (yield from time_baseline(options, base, tiles))
    meets_target = options.get_pass_status(speedup >= 2)
    yield "MapSAM: speedup over the compiled encoder", speedup, meets_target


def time_baseline(options, base, tiles):
    def measure_rate(encoder, images):
        return len(images) / options.measure_seconds(lambda: encoder(images))

    input_size = options.select_value(512, 64)
    encoder = build_reference_encoder(base, input_size).to(options.device)
    images = convert_to_images(tiles[:64], input_size).to(options.device)
    yield "SAM's encoder, eager FP32: tiles/s", measure_rate(encoder, images[:16]), None
    compiled_encoder = torch.compile(encoder.half(), dynamic=False, disable=options.is_dry_run)
    baseline_rate, batch_size = max(
        (measure_rate(compiled_encoder, images[:tile_count].half()), tile_count)
        for tile_count in (8, 32, 64)
    )
    yield f"SAM's encoder, compiled FP16, batch {batch_size}: tiles/s", baseline_rate, None
    return baseline_rate


def check_thin_network(options):
    model = Model(("roads",), TILE_SIZES)
    backend = ThinBackend(model, options)
    backend.load()
    predictor = Predictor(Path("thin"), "", model, {}, BackendSelection(backend, {}))
    tiles = draw_tiles(options.select_value(1024, 4))
    tile_rate = len(tiles) / options.measure_seconds(lambda: predictor.predict(tiles))
    yield "Thin, host tiles to host probabilities: tiles/s", tile_rate, None
    yield time_sheet("Thin", predictor, options)


def check_training(options):
    pixels, road_mask = draw_map(448, 448, 3)
    label = road_mask[..., None] * np.uint8(255)
    samples = [Sample("synthetic", pixels, label, np.ones(label.shape, bool))]
    model, budget = Model(("roads",), TILE_SIZES), Budget(1000)
    thin_network = ThinUNet(1).to(options.device)
    preset = build_preset(MapSamOptions(input_size=options.select_value(None, 64)), None)
    mapsam_network = build_network(preset.network, build_base(options)).to(options.device)
    trainers = {
        "Thin": UNetTrainer(
            thin_network, model, samples, budget, 0, consistency_weight=CONSISTENCY_WEIGHT
        ),
        "MapSAM": MapSamTrainer(mapsam_network, model, samples, budget, 0, preset),
    }
    for name, trainer in trainers.items():
        step_seconds = options.measure_seconds(trainer.iterate_steps().__next__)
        yield f"{name}, a training step: seconds", step_seconds, None


def run_checks(options, build_directory):
    checks = [gpu_kernel.check_kernel, check_mapsam, check_thin_network, check_training]
    if not options.is_dry_run:
        gpu_kernel.build_kernel(build_directory)
        checks += [gpu_kernel.check_sanitizer, gpu_kernel.check_plugin]
    for check in checks:
        try:
            for row in check(options):
                print(*row, file=sys.stderr, flush=True)
                yield row
        except Exception as error:  # The remaining checks still run.
            traceback.print_exc()
            yield check.__name__, repr(error)[:80], False


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--base", type=Path)
    parser.add_argument("--batch", type=int)
    parser.add_argument("--profile", action="store_true")
    parser.add_argument("--rehearse", dest="is_dry_run", action="store_true")
    arguments = parser.parse_args(namespace=Options())
    arguments.batch = arguments.batch or arguments.select_value(32, 4)
    if not arguments.is_dry_run:
        try:
            check_gpu()
        except BackendError as error:
            sys.exit(f"The benchmark cannot run, as {error}; --rehearse needs no GPU.")
    with tempfile.TemporaryDirectory() as temporary_directory:
        result_rows = list(run_checks(arguments, Path(temporary_directory)))
    device_name = "Dry run" if arguments.is_dry_run else torch.cuda.get_device_name()
    print(f"| {device_name}, PyTorch {torch.__version__} | | |")
    for row_name, value, has_passed in result_rows:
        value_text = f"{value:.4g}" if isinstance(value, float) else value
        status = "" if has_passed is None else "ok" if has_passed else "FAILED"
        print(f"| {row_name} | {value_text} | {status} |")
    if any(has_passed is not None and not has_passed for *_, has_passed in result_rows):
        sys.exit(1)
