import numpy as np
import pytest

from mapsam_edge.models.cell_network import TILE_SIZES
from mapsam_edge.models.incremental_model import ModelMetadata, save_incremental_model
from mapsam_edge.models.thin_unet import ThinUNet
from mapsam_edge.web.studio.live_prediction import LiveModelLoader
from mapsam_edge.web.studio.sheet_view import SheetView
from mapsam_edge.web.studio.tile_cache import TILE_SHAPE, PyramidCache
from mapsam_runtime.model import GeometryStats, GeometryType, Model
from mapsam_runtime.sheets.factory import open_sheet
from tests.helpers import draw_sheet, write_raster


@pytest.mark.parametrize("downsample_factor", [1, 2])
def test_live_model_predicts_at_scan_resolution(tmp_path, downsample_factor):
    geometry_stats = (GeometryStats(GeometryType.POLYGONS, 100, 1e4, 100, 100, 5, 1),) * 2
    model = Model(("a", "b"), TILE_SIZES, None, None, downsample_factor, geometry_stats)
    loader = LiveModelLoader(tmp_path / "model")
    assert loader.load_model() is None
    metadata = ModelMetadata(model, "", 1, 1, False, {})
    save_incremental_model(tmp_path / "model", ThinUNet(2).state_dict(), metadata)
    live_model = loader.load_model()
    assert live_model.metadata == metadata and loader.load_model() is live_model
    assert live_model.predictor.predict(np.zeros((1, 96, 96, 3), np.uint8)).shape == (1, 2, 96, 96)

    sheet = open_sheet(write_raster(tmp_path / "a.tif", draw_sheet(96, 96)[0]))
    view = SheetView("id", sheet, PyramidCache())
    assert live_model.get_prediction(view, "unknown") is None
    for zoom_level in range(4):
        tile = live_model.get_prediction(view, "b").read_probabilities(zoom_level, 0, 0)
        assert tile.shape == TILE_SHAPE and not tile[96 >> zoom_level :].any()
