"""Checks an installed wheel. `.ci/install` runs this in an empty directory with the studio extra.

python check_install.py EXECUTABLE

EXECUTABLE is the `mapsam-edge` script of an installation without extras.
"""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pyogrio
import rasterio
import shapely

import mapsam_edge
from mapsam_edge.project.label_store import LabelStore, create_label_store
from mapsam_edge.project.project import Feature, Project, ProjectSettings
from mapsam_runtime.model import GeometryType
from mapsam_runtime.sheets.factory import open_sheet
from mapsam_runtime.sheets.source import Window

SHEET_SIZE = 256
BLOCKS = [shapely.box(30, 40, 110, 90), shapely.box(150, 120, 220, 230)]


def write_scan(path):
    pixels = np.random.default_rng(0).integers(200, 220, (3, SHEET_SIZE, SHEET_SIZE), np.uint8)
    for left, top, right, bottom in shapely.bounds(BLOCKS).astype(int):
        pixels[1:, top:bottom, left:right] = 40
    georeferencing = {"crs": "EPSG:2056", "transform": rasterio.Affine(2, 0, 2.6e6, 0, -2, 1.2e6)}
    path.parent.mkdir()
    with rasterio.open(
        path, "w", "GTiff", SHEET_SIZE, SHEET_SIZE, 3, dtype="uint8", **georeferencing
    ) as dataset:
        dataset.write(pixels)


def create_project(project_directory, scan_path):
    project_directory.mkdir()
    project = Project(project_directory)
    project.save_settings(ProjectSettings("../scans"))
    create_label_store(project)
    label_store, sheet = LabelStore(project), open_sheet(str(scan_path.resolve()))
    label_store.set_feature(Feature("blocks", GeometryType.POLYGONS))
    label_store.add_region(sheet, Window(0, 0, SHEET_SIZE, SHEET_SIZE), is_proposed=False)
    (region,) = label_store.read_snapshot().regions
    label_store.apply_edit(region.page, [], [("blocks", block, None) for block in BLOCKS])
    label_store.update_region(region, finished_for="blocks")  # A stored column name


if __name__ == "__main__":
    assert "site-packages" in mapsam_edge.__file__
    assert all(callable(getattr(mapsam_edge, name)) for name in mapsam_edge.__all__)
    write_scan(Path("scans/sheet.tif"))
    create_project(Path("project"), Path("scans/sheet.tif"))
    mapsam_edge.train("project", "blocks.mapsam", steps=60)
    for arguments in (
        "infer --engine blocks.mapsam scans -o results --vectors auto",
        "merge results -o blocks.gpkg",
        "report results",
    ):
        subprocess.run([sys.argv[1], *arguments.split()], check=True)
    polygons = shapely.from_wkb(pyogrio.raw.read("blocks.gpkg", layer="blocks")[2])
    actual_area, expected_area = shapely.area(polygons).sum(), 4 * shapely.area(BLOCKS).sum()
    assert abs(actual_area / expected_area - 1) < 0.1, (actual_area, expected_area)
    print(f"The installed wheel works on Python {sys.version.split()[0]}.")
