"""The notebooks of an earlier release run on today's library. `tests/stored` has its data."""

import shlex
import tarfile

import pytest

from tests.pipeline.conftest import ROOT

# Every notebook's cells, in one process so that torch is imported once
EVERY_NOTEBOOK = """
import json, pathlib, yaml
for path in sorted(pathlib.Path("notebooks").glob("0*.ipynb")):
    cells = json.loads(path.read_text())["cells"]
    first, *rest = ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    names = {"__name__": "__main__"}
    exec(first, names)
    names |= yaml.safe_load(pathlib.Path(f"params/smoke/{path.stem}.yaml").read_text())
    names["run_dir"] = "outputs/new"
    if path.stem == "04_pretrain":
        names |= {"seq_len": 64, "tasks": []}  # Room for the sentences that it fills in
    for cell in rest:
        exec(cell, names)
"""


@pytest.mark.release
def test_the_released_notebooks_build_every_stage(shell, tmp_path):
    with tarfile.open(ROOT / "tests/stored/962b4d0.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    shell(f"python -c {shlex.quote(EVERY_NOTEBOOK)}", tmp_path)
    notebooks = {path.stem for path in tmp_path.glob("notebooks/0*.ipynb")}
    built = {path.parent.name for path in tmp_path.glob("outputs/new/*/manifest.json")}
    assert len(notebooks) == 7 and built == notebooks
