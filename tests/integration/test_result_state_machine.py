"""No sequence of infer, edit, rescan, move, vectorise and kill loses or misattributes a result."""

import contextlib
import itertools
import os
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import pyogrio
import rasterio
import shapely
import tifffile
from hypothesis import settings, stateful
from hypothesis import strategies as st
from hypothesis.internal.conjecture import providers

import mapsam_edge
from mapsam_edge.inference.executors import local
from mapsam_runtime.errors import InputError
from mapsam_runtime.results.edits import EditedResultError
from tests.helpers import list_files, read_mask

SCAN_SIZE = 48
MAX_PAGE_IDS = 80  # The number of IDs that `encode_page_id` can represent
SHEET_NAMES = ["box1/a.tif", "box2/a.tif", "a.tif", "box1/b.tif", "box2/c.tif", "box2/d.tif"]

sheet_names = st.sampled_from(SHEET_NAMES)
page_counts = st.sampled_from([1, 1, 2, 3])
input_lists = st.lists(
    st.sampled_from([".", "box1", "box2", *SHEET_NAMES]), min_size=1, max_size=2, unique=True
)
infer_options = st.fixed_dictionaries(
    {
        "vectors": st.sampled_from([None, "polygons"]),
        "overlap": st.sampled_from([None, None, None, 20]),
    }
)


class SimulatedKill(BaseException):
    pass


def encode_page_id(page_id):
    """Draw a red bar whose row and length encode `page_id`, so a result identifies its scan."""
    pixels = np.full((SCAN_SIZE, SCAN_SIZE, 3), 200, np.uint8)
    top = 4 + 4 * (page_id // 8)
    pixels[top : top + 6, 4 : 12 + 4 * (page_id % 8)] = (220, 20, 20)
    return pixels


def decode_page_id(top, right):
    """The fake network's prediction extends up to 1 px lower and 2 px further right."""
    return 8 * round((top - 4.5) / 4) + round((right - 13) / 4)


def read_mask_page_id(path):
    rows, columns = np.nonzero(read_mask(path)[:-2])  # `edit_mask` modifies only the last row.
    return decode_page_id(rows.min(), columns.max() + 1)


def read_vector_page_id(path):
    geometries = shapely.from_wkb(pyogrio.raw.read(path)[2])
    _, _, max_x, max_y = geometries[shapely.area(geometries).argmax()].bounds
    return decode_page_id(-max_y, max_x)


@dataclass
class SheetState:
    page_ids: list[int]
    mask_path: Path | None = None  # Of page 1, once `infer` has returned it
    edited_mask: bytes | None = None


class ResultStateMachine(stateful.RuleBasedStateMachine):
    def __init__(self, segmenter, root_directory):
        super().__init__()
        self.segmenter, self.root_directory = segmenter, root_directory
        self.scan_directory, self.output_directory = (
            root_directory / "scans",
            root_directory / "out",
        )
        self.sheets, self.page_id_count, self.sequence_numbers = {}, 0, itertools.count()

    def write_scan(self, sheet_name, page_count):
        sheet = self.sheets.setdefault(sheet_name, SheetState([]))
        sheet.page_ids = list(range(self.page_id_count, self.page_id_count + page_count))
        self.page_id_count += page_count
        path = self.scan_directory / sheet_name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        for page_id in sheet.page_ids:
            tifffile.imwrite(path, encode_page_id(page_id), append=True, metadata=None)

    def list_segmented_sheets(self):
        return [sheet for sheet in self.sheets.values() if sheet.mask_path]

    @stateful.initialize(
        initial_page_counts=st.tuples(*[page_counts] * len(SHEET_NAMES)),
        mutable_names=st.lists(sheet_names, min_size=2, max_size=2, unique=True),
    )
    def create_collection(self, initial_page_counts, mutable_names):
        self.mutable_names = mutable_names  # A move is detected only if most scans are unchanged.
        for sheet_name, page_count in zip(SHEET_NAMES, initial_page_counts, strict=True):
            self.write_scan(sheet_name, page_count)

    @stateful.precondition(lambda self: self.page_id_count + 3 <= MAX_PAGE_IDS)
    @stateful.rule(index=st.integers(0, 1), page_count=page_counts)
    def rescan_sheet(self, index, page_count):
        self.write_scan(self.mutable_names[index], page_count)

    @stateful.rule(input_names=input_lists, options=infer_options)
    def run_inference(self, input_names, options):
        paths = [self.scan_directory / sheet_name for sheet_name in input_names]
        for result in mapsam_edge.infer(self.segmenter, paths, self.output_directory, **options):
            sheet = self.sheets[result.input.relative_to(self.scan_directory).as_posix()]
            if result.error:
                assert isinstance(result.exception, EditedResultError), result.error
                assert sheet.edited_mask and not options.get("overwrite")
                continue
            expected = sheet.page_ids[result.page - 1]
            assert read_mask_page_id(result.mask) == expected
            if result.page == 1:
                assert sheet.mask_path in (None, result.mask)
                sheet.mask_path = result.mask
            if result.vectors:
                assert read_vector_page_id(result.vectors) == expected

    @stateful.rule(options=infer_options)
    def move_collection(self, options):
        self.run_inference(["."], options)
        self.scan_directory = self.scan_directory.rename(
            self.root_directory / f"moved{next(self.sequence_numbers)}"
        )

    @stateful.precondition(list_segmented_sheets)
    @stateful.rule(data=st.data(), column=st.integers(0, SCAN_SIZE - 1))
    def edit_mask(self, data, column):
        sheet = data.draw(st.sampled_from(self.list_segmented_sheets()))
        with rasterio.open(sheet.mask_path, "r+") as dataset:
            values = dataset.read(1)
            values[-1, column] = 255
            dataset.write(values, 1)
            dataset.update_tags(revision=next(self.sequence_numbers))
        sheet.edited_mask = sheet.mask_path.read_bytes()

    @stateful.precondition(list_segmented_sheets)
    @stateful.rule(data=st.data())
    def vectorise_mask(self, data):
        mask_path = data.draw(st.sampled_from(self.list_segmented_sheets())).mask_path
        try:
            vector_path = mapsam_edge.vectorise(mask_path, "polygons")
        except EditedResultError:
            pass
        except InputError as error:  # The vector file is up to date, or the scan has changed.
            is_existing_output = error.path.endswith(".polygons.gpkg")
            assert is_existing_output or Path(error.path).is_relative_to(self.scan_directory)
        else:
            assert read_vector_page_id(vector_path) == read_mask_page_id(mask_path)

    @stateful.rule(rename_count=st.integers(0, 11))
    def kill_inference(self, rename_count):
        """Abort `infer` after `rename_count` file renames."""
        rename_indices, original_replace = itertools.count(), Path.replace

        def replace_or_raise(path, target):
            if next(rename_indices) >= rename_count:
                raise SimulatedKill
            return original_replace(path, target)

        arguments = self.segmenter, self.scan_directory, self.output_directory
        with (
            mock.patch.object(Path, "replace", replace_or_raise),
            contextlib.suppress(SimulatedKill),
        ):
            mapsam_edge.infer(*arguments, vectors="polygons")

    @stateful.invariant()
    def check_edits_are_preserved(self):
        for sheet in self.sheets.values():
            assert sheet.edited_mask is None or sheet.mask_path.read_bytes() == sheet.edited_mask

    def teardown(self):
        """After any operation sequence, a run with `overwrite` leaves one result for each page."""
        if not self.sheets:
            return
        self.run_inference(["."], {"overwrite": True})
        expected = sorted(page_id for sheet in self.sheets.values() for page_id in sheet.page_ids)
        assert sorted(map(read_mask_page_id, self.output_directory.rglob("*.mask.tif"))) == expected
        for path in self.output_directory.rglob("*.gpkg"):
            mask_path = path.with_name(path.name.replace("polygons.gpkg", "mask.tif"))
            assert read_vector_page_id(path) == read_mask_page_id(mask_path)
        file_names = list_files(self.output_directory)
        assert not [name for name in file_names if "partial" in name or "lock" in name]
        report = mapsam_edge.report(self.output_directory)
        assert (report.done, report.failed, report.waiting) == (len(expected), 0, 0)


def test_results_stay_consistent_for_any_operation_sequence(
    red_segmenter, tmp_path_factory, monkeypatch
):
    # Hypothesis needs reproducible steps, but with concurrent sheets a kill point depends on
    # thread scheduling. It also draws constants from whichever modules other tests imported.
    monkeypatch.setattr(local, "select_thread_count", lambda *args: 1)
    monkeypatch.setattr(providers, "_get_local_constants", providers.Constants)
    example_count = int(os.environ.get("MAPSAM_EDGE_HISTORIES", 12))
    stateful.run_state_machine_as_test(
        lambda: ResultStateMachine(red_segmenter, tmp_path_factory.mktemp("sequence")),
        settings=settings(max_examples=example_count, stateful_step_count=24),
    )
