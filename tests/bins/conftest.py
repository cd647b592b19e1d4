import pytest
from matplotlib.figure import Figure


@pytest.fixture(scope="module", autouse=True)
def no_figures():
    """Save empty figures, since drawing takes most of a small stage's time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Figure, "savefig", lambda *_, **__: None)
        yield
