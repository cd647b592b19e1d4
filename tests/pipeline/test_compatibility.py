"""What the first release wrote keeps opening, and its notebooks and imports keep working."""

import importlib
import json
import shlex
import shutil
import subprocess
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from nawah_lib import PretrainSettings, run_pretraining
from nawah_lib._released import MOVED
from nawah_lib.pipeline.executed import run_status
from nawah_lib.pipeline.project import STAGES
from nawah_lib.runs import display
from tests.pipeline.conftest import ROOT

RELEASE = "8de3197"
TINY = {"hidden_size": 32, "num_layers": 2, "seq_len": 32, "max_steps": 6, "save_steps": 3}
# Every notebook's cells on the smoke profile, in one process so that torch is imported once
EVERY_NOTEBOOK = """
import json, pathlib, sys, yaml
for path in sorted(pathlib.Path(sys.argv[1]).glob("0*.ipynb")):
    cells = json.loads(path.read_text())["cells"]
    first, *rest = ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    names = {"__name__": "__main__"}
    exec(first, names)
    names |= yaml.safe_load(pathlib.Path(f"params/smoke/{path.stem}.yaml").read_text())
    for cell in rest:
        exec(cell, names)
"""
STOPPED_RUN = f"""
import shutil
from nawah_lib.pretrain.settings import PretrainSettings
from nawah_lib.studies.pretraining import run_pretraining
for name in ("01_tokenizer", "02_bins"):
    shutil.copytree(f"outputs/smoke/{{name}}", f"outputs/stopped/{{name}}")
folder = run_pretraining(PretrainSettings(run_dir="outputs/stopped", tasks=[], **{TINY})).folder
(folder / "model").rename("whole")
shutil.rmtree(folder / "checkpoints/step-00000006")
for name in ("manifest.json", "metrics.json", "fills.csv", "loss.png"):
    (folder / name).unlink()
"""


@pytest.fixture(scope="module")
def released(shell, tmp_path_factory):
    """A project in which the release has run every notebook, and left one run unfinished."""
    if subprocess.run(["git", "cat-file", "-e", RELEASE], cwd=ROOT).returncode:
        pytest.skip(f"needs the git history, with commit {RELEASE}")
    root = tmp_path_factory.mktemp("released")
    shell(
        f"git archive {RELEASE} nawah_lib notebooks params | tar -xC {shlex.quote(str(root))}", ROOT
    )
    check = "import nawah_lib; assert not hasattr(nawah_lib, 'Method')"
    shell(f"python -c {shlex.quote(check + EVERY_NOTEBOOK + STOPPED_RUN)} notebooks", root)
    shutil.rmtree(root / "nawah_lib")
    return root


@pytest.mark.release
def test_a_released_run_is_done_and_both_sets_of_notebooks_run_on_it(released, shell, monkeypatch):
    run = released / "outputs/smoke"
    before = [(run / stage / "manifest.json").read_bytes() for stage in STAGES]
    assert all(json.loads(manifest)["format_version"] == 1 for manifest in before)
    twice = f"{EVERY_NOTEBOOK}\nsys.argv[1] = {str(ROOT / 'notebooks')!r}\n{EVERY_NOTEBOOK}"
    shell(f"python -c {shlex.quote(twice)} notebooks", released)
    monkeypatch.chdir(released)
    assert [(one.state, one.reasons) for one in run_status(run)] == [("done", [])] * len(STAGES)
    assert [(run / stage / "manifest.json").read_bytes() for stage in STAGES] == before


@pytest.mark.release
def test_a_released_checkpoint_goes_on_to_the_releases_weights(released, capsys):
    settings = PretrainSettings(run_dir=released / "outputs/stopped", tasks=[], **TINY)
    result = run_pretraining(settings)
    assert "Going on from step 3 of 6" in capsys.readouterr().out and not result.mark()
    ours, theirs = (
        load_file(one / "model.safetensors")
        for one in (result.folder / "model", released / "whole")
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_every_released_path_imports_and_leads_to_modules_that_exist():
    for old, homes in MOVED.items():
        assert importlib.import_module(f"nawah_lib.{old}").__name__ == f"nawah_lib.{old}"
        for home in homes.split():
            assert importlib.import_module(f"nawah_lib.{home}").__file__


def test_a_patch_at_a_released_path_reaches_todays_module_and_can_be_undone():
    before = display.duration
    with mock.patch("nawah_lib.runs.progress.duration", len):
        assert display.duration is len
    assert display.duration is before
