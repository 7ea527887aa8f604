import shutil

import pytest

from tests.helpers import GEOTRANSFORM, draw_sheet, write_raster
from tests.web.studio.drivers import LINE_POINTS, POLYGON_RING, run_studio


@pytest.fixture(scope="module")
def project_template(no_trainer, tmp_path_factory):
    """A directory with `scans` (two sheets) and `project` (one completed region on each)."""
    root_directory = tmp_path_factory.mktemp("studio")
    georeferencing = {"crs": "EPSG:21781", "transform": GEOTRANSFORM}
    write_raster(root_directory / "scans/georeferenced.tif", draw_sheet()[0], **georeferencing)
    write_raster(root_directory / "scans/plain.tif", draw_sheet(seed=1)[0])
    with run_studio(
        root_directory / "scans", root_directory / "p!q"
    ) as client:  # "!" is special in pyogrio paths.
        client.add_feature("roads", "lines", line_width=6)
        client.add_feature("blocks", "polygons")
        for sheet_name in ("georeferenced", "plain"):
            region_route = client.add_region(client.find_sheet_route(sheet_name), (100, 100))
            client.add_geometry(region_route, "roads", LINE_POINTS)
            client.add_geometry(region_route, "blocks", POLYGON_RING)
            client.complete_region(region_route)
    (root_directory / "p!q").rename(root_directory / "project")
    return root_directory


@pytest.fixture
def project_scans(project_template, tmp_path):
    return shutil.copytree(project_template / "scans", tmp_path / "scans")


@pytest.fixture
def project_directory(project_template, project_scans, tmp_path):
    return shutil.copytree(project_template / "project", tmp_path / "project")
