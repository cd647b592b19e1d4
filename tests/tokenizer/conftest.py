import pytest
from matplotlib.figure import Figure


@pytest.fixture
def no_figures(monkeypatch):
    """Save empty figures, since drawing takes most of a small stage's time."""
    monkeypatch.setattr(Figure, "savefig", lambda *_, **__: None)
