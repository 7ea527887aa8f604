import numpy as np
import pytest
import rasterio
import shapely

import mapsam_edge
from mapsam_runtime.errors import InputError
from tests.helpers import read_mask, write_sheets
from tests.labels.label_helpers import load_samples, save_geometries, save_image


def test_results_directory_yields_only_edited_results(red_segmenter, tmp_path):
    sheet_paths, output_directory = write_sheets(tmp_path / "scans", 3), tmp_path / "results"
    area_path = save_image(tmp_path / "area.png", np.arange(120)[:, None].repeat(120, 1) < 100)
    options = {"area": area_path, "vectors": "polygons"}
    results = mapsam_edge.infer(red_segmenter, sheet_paths, output_directory, **options)
    with pytest.raises(InputError) as exc_info:
        load_samples(output_directory)
    assert exc_info.value.path == str(output_directory)

    with rasterio.open(results[0].mask, "r+") as mask:
        mask.write(255 - mask.read(1), 1)
    results[2].vectors.unlink()
    save_geometries(results[2].vectors, [shapely.box(0, -50, 120, 0)], None)
    moved_directory = (tmp_path / "scans").rename(tmp_path / "moved")
    with pytest.raises(InputError, match=rf"{results[0].mask.name}: .*--labels"):
        load_samples(output_directory)

    raster_sample, vector_sample = load_samples(moved_directory, labels=output_directory)
    np.testing.assert_array_equal(raster_sample.foreground, read_mask(results[0].mask)[:100])
    assert vector_sample.name == "2.tif"
    assert vector_sample.foreground[:50].all() and not vector_sample.foreground[50:].any()
