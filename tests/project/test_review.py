import json

from msgspec.structs import replace

import mapsam_edge
from mapsam_edge.project.review import read_review, set_review_project, set_review_status
from mapsam_runtime.results.status import read_results_status
from tests.helpers import write_sheets


def test_review_status_round_trips_and_depends_on_mask_hash(red_segmenter, tmp_path):
    output_directory = tmp_path / "results"
    mapsam_edge.infer(red_segmenter, write_sheets(tmp_path / "scans", 1), output_directory)
    (result,) = read_results_status(output_directory).completed
    set_review_status(output_directory, result, "wrong")
    set_review_project(output_directory, "../scans.studio")
    stored_json = json.loads((output_directory / "review.json").read_text())
    assert stored_json["marks"][result.prefix]["verdict"] == "wrong"  # Stored keys

    review = read_review(output_directory)
    assert (review.project, review.get_status(result)) == ("../scans.studio", "wrong")
    review.entries[result.prefix] = replace(review.entries[result.prefix], mask_sha256="0" * 64)
    assert review.get_status(result) is None

    set_review_status(output_directory, result, None)
    assert read_review(output_directory).entries == {}
