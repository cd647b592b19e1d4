from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def shared():
    """The folder of real text and golden files, which lies beside the checkout if anywhere."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "golden").is_dir():
        pytest.skip("needs the real text and golden files in ../shared")
    return folder
