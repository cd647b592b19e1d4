import pytest


@pytest.fixture(scope="session")
def knowing(tmp_path_factory):
    """A tiny encoder that has learnt the toy task."""
    from tests.evaluate.toys import save_encoder

    return save_encoder(tmp_path_factory.mktemp("model"), knowing=True)


@pytest.fixture
def no_png(monkeypatch):
    from tests.evaluate.toys import skip_png

    skip_png(monkeypatch)
