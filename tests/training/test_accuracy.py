import mapsam_edge


def test_default_model_exceeds_min_iou_on_real_roads(data_directory, tmp_path):
    path = tmp_path / "roads.mapsam"
    mapsam_edge.train(data_directory / "dufour-roads-10", path, feature="roads", steps=300)
    scores = mapsam_edge.evaluate(path, data_directory / "dufour-roads")
    assert scores["is_test"] is True and scores["images"] == 10
    assert scores["iou"] > 0.45  # Seeds 0 to 2 score from 0.49 to 0.52.
    assert scores["tolerant"]["f1"] > 0.75
