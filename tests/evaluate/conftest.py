import pytest


@pytest.fixture(scope="session")
def knowing(tmp_path_factory):
    """A tiny encoder that has learnt the toy task."""
    from tests.evaluate.toys import save_encoder

    return save_encoder(tmp_path_factory.mktemp("model"), knowing=True)


@pytest.fixture
def no_png(monkeypatch):
    """Rendering the figure is slow, and test_evaluate.py covers it."""
    monkeypatch.setattr("nawah_lib.evaluate.report.plot_downstream", lambda _: None)
    monkeypatch.setattr("nawah_lib.evaluate.report.save_figure", lambda _, path: path.touch())
