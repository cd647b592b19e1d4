"""The worked experiments and the page of one's first run as they are written, at the smoke size."""

import re

import nbformat
import pytest

from nawah_lib.pipeline.kernel import execute_notebook
from nawah_lib.runs.csvfile import read_csv
from tests.pipeline.conftest import ROOT

EXAMPLES = sorted(ROOT.glob("notebooks/examples/*.ipynb"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("examples")


def check(run_dir, seeds):
    """The arm's own function must have reached its weights."""
    runs = read_csv(run_dir / "sweep/runs.csv")
    assert runs.state.tolist() == ["done"] * 2 * seeds
    assert runs["held-out loss"].nunique() == 2 * seeds


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_runs(path, folder):
    assert not any(cell.get("outputs") for cell in nbformat.read(path, as_version=4).cells)
    parameters = {"run_dir": str(folder / "run"), "profile": "smoke", "max_steps": 3, "seeds": 2}
    executed = execute_notebook(
        str(path), str(folder / path.name), parameters=parameters, cwd=folder, progress_bar=False
    )
    outputs = [output for cell in executed.cells for output in cell.get("outputs", ())]
    assert any("image/png" in output.get("data", ()) for output in outputs)
    assert any("2 pretraining seeds" in output.get("text", "") for output in outputs)
    check(folder / "run", 2)


def test_the_first_experiment_runs(tmp_path, monkeypatch, capsys):
    page = (ROOT / "docs/first-experiment.md").read_text("utf-8")
    code = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    monkeypatch.setenv("NAWAH_ROOT", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    exec(code.replace('"quick")', '"smoke").replace(max_steps=3)'), {})
    forms = re.findall(r"^\| `(pairs: .*?)`", page, re.MULTILINE)
    printed = capsys.readouterr().out
    assert len(forms) == 3 and sum(form in printed for form in forms) == 1
    check(tmp_path / "outputs/smoke", 3)
