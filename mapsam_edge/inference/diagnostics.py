"""`info` and `bench`: the contents of a bundle, and its backends and speed on this machine."""

import statistics
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from PIL import Image

from mapsam_edge.inference.segmenter import Engine, load_segmenter
from mapsam_export.synthetic_map import draw_check_tiles, draw_map
from mapsam_runtime.arrays import pad_array
from mapsam_runtime.backends.cuda.kernel import get_load_error
from mapsam_runtime.backends.selection import CANDIDATES, start_backend
from mapsam_runtime.bundle import ENGINES_DIRECTORY, Bundle
from mapsam_runtime.errors import BackendError
from mapsam_runtime.files import StrPath

_REFERENCE_SHEET_MEGAPIXELS = 33.6  # 7,000 x 4,800
_TARGET_SHEET_SECONDS = 5.0


def info(engine: StrPath) -> dict[str, Any]:
    """Describe a bundle. This loads and checks every backend, which can be slow.

    Args:
        engine: The bundle.
    """
    bundle = Bundle.open(engine)
    source, model_fields = dict(bundle.source), msgspec.to_builtins(bundle.model)
    if "learned_from" in source:  # The stored key of the training images' fingerprints
        source["training_images"] = len(source.pop("learned_from"))
    backends = {}
    for candidate in CANDIDATES:
        try:
            device = start_backend(bundle, candidate).device
            backends[str(candidate)] = {"works": True, "detail": device}
        except BackendError as error:
            backends[str(candidate)] = {"works": False, "detail": str(error)}
    engine_paths = [path for path in bundle.files if path.startswith(f"{ENGINES_DIRECTORY}/")]
    return {
        "path": str(bundle.path),
        "sha256": bundle.sha256,
        "feature": bundle.model.features[0],
        **model_fields,  # "forms" is the stored key of the geometry statistics.
        "features": list(bundle.model.features),
        "forms": dict(zip(bundle.model.features, model_fields["forms"], strict=False)),
        "source": source,
        "stages": {stage.name: list(stage.graphs) for stage in bundle.stages},
        "engines": sorted({path.split("/")[1] for path in engine_paths}),
        "backends": backends,
        "cuda_kernel": get_load_error() or "installed",
    }


def measure_median_seconds(function: Callable[[], object], repeat_count: int = 7) -> float:
    """Return the median duration of `repeat_count` calls, after one warm-up call."""
    function()
    return statistics.median(timeit.repeat(function, "gc.enable()", number=1, repeat=repeat_count))


def bench(engine: Engine) -> dict[str, Any]:
    """Time one tile, one batch, and a synthetic sheet from file to results.

    Args:
        engine: A bundle, or a loaded `Segmenter`.
    """
    segmenter = load_segmenter(engine)
    tile_sizes = segmenter.model.tiles
    tile_size = tile_sizes.default_size
    batch_size = segmenter.predictor.get_batch_size(tile_size, tile_size)
    tiles = np.resize(draw_check_tiles(tile_size), (batch_size, tile_size, tile_size, 3))
    latency = measure_median_seconds(lambda: segmenter.predict(tiles[:1]))
    seconds_per_tile = measure_median_seconds(lambda: segmenter.predict(tiles), 3) / batch_size

    # The sheet is a whole number of tiles wide, and takes about _TARGET_SHEET_SECONDS.
    stride = tile_sizes.largest - tile_sizes.overlap
    target_size = (_TARGET_SHEET_SECONDS / seconds_per_tile) ** 0.5 * tile_size
    tiles_per_side = max(2, min(6000 // stride, round(target_size / stride)))
    sheet_size = tiles_per_side * stride + tile_sizes.overlap
    pixels = pad_array(draw_map(448, 448, 2)[0][:sheet_size, :sheet_size], (sheet_size, sheet_size))
    with tempfile.TemporaryDirectory() as temp_root:
        warm_up_path, sheet_path = Path(temp_root, "warm-up.tif"), Path(temp_root, "sheet.tif")
        Image.fromarray(pixels[:tile_size, :tile_size]).save(warm_up_path)
        segmenter.segment(warm_up_path, temp_root)
        Image.fromarray(pixels).save(sheet_path)
        timer = timeit.Timer(lambda: segmenter.segment(sheet_path, temp_root), "gc.enable()")
        megapixels_per_second = sheet_size**2 / 1e6 / timer.timeit(1)
    return {
        "backend": segmenter.backend,
        "precision": segmenter.precision,
        "device": segmenter.device,
        "tile_size": tile_size,
        "seconds_for_one_tile": latency,
        "tiles_per_second": 1 / seconds_per_tile,
        "sheet_side": sheet_size,
        "sheet_megapixels_per_second": megapixels_per_second,
        "estimated_seconds_for_7000x4800": _REFERENCE_SHEET_MEGAPIXELS / megapixels_per_second,
    }
