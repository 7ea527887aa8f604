import pytest


@pytest.fixture(scope="module")
def no_trainer():
    """In-process studios behave as if PyTorch were not installed, and start no trainer process."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("mapsam_edge.web.studio.session.find_spec", lambda name: None)
        yield
