"""`nawah compare` and the comparison of runs, on predictions whose truth is known."""

import re
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from nawah_lib.cli import main
from nawah_lib.experiments import requests, sweeps
from nawah_lib.pipeline.plan import prepare
from nawah_lib.pipeline.study import Run, compare_runs
from nawah_lib.runs.code import current_code
from nawah_lib.runs.csvfile import read_csv, write_csv
from nawah_lib.runs.fingerprint import fingerprint_file
from nawah_lib.runs.manifest import Manifest
from nawah_lib.stages.pretrain.settings import PretrainSettings

ROWS = 200


def finish(settings, right, leaked=0, first_row=0):
    """Leave a result whose fine-tunes get the first `right` rows right, one for each number."""
    rows = np.arange(ROWS)
    test = {"task": "007", "train_language": "ar", "test_language": "ar", "row": rows + first_row}
    test |= {"label": rows % 2, "leaked": rows < leaked}
    tables = [
        pd.DataFrame(test).assign(method=method, seed=seed, prediction=(rows + (rows >= count)) % 2)
        for method in ("tfidf", "probe", "finetune_untrained", "finetune")
        for seed, count in enumerate(right)
    ]
    outputs = {}
    for name in ("predictions.csv", "downstream.csv"):
        write_csv(settings.folder / name, pd.concat(tables))
        outputs[name] = fingerprint_file(settings.folder / name)
    metrics = {"parameters": 1, "steps": 1, "training_seconds": 1.0}
    result = Manifest(settings.folder, settings.stage, settings.recorded(), {}, outputs, metrics, 1)
    result = replace(result, code=[current_code()], made="2026-01-01T00:00:00+00:00")
    result.write(settings.folder)
    return result


def runs_of(folder, arms, **options):
    runs = []
    for arm, models in arms.items():
        for seed, right in enumerate(models):
            home = folder / f"{arm}{seed}"
            result = finish(PretrainSettings(run_dir=home), right, **options)
            runs.append(Run(arm, seed, home, result))
    return runs


def verdict_of(folder, arms, **options):
    return compare_runs(runs_of(folder, arms, **options), folder).verdict


def test_pretraining_seeds_that_disagree_outweigh_fine_tunes_that_agree(tmp_path):
    plain = [[100, 101, 99]] * 3
    steady, unsteady = [[140, 141, 139]] * 3, [[190] * 3, [90] * 3, [140] * 3]
    said = verdict_of(tmp_path, {"plain": plain, "steady": steady, "unsteady": unsteady})
    assert "steady: better than plain in fine-tune accuracy on 007, Arabic, +20.0 (" in said
    assert "unsteady: no difference from plain in fine-tune accuracy on 007, Arabic, +20.0" in said
    assert "3 pretraining seeds, and allow for 2 comparisons" in said


def test_more_arms_widen_each_interval(tmp_path):
    runs = runs_of(tmp_path, {"plain": [[100]], "a": [[105]], "b": [[105]], "c": [[105]]})
    two, four = (compare_runs(some, tmp_path).summary for some in (runs[:2], runs))
    margins = [
        one[one.in_verdict].eval("difference_high - difference").max() for one in (two, four)
    ]
    assert margins[1] / margins[0] == pytest.approx(2.414 / 1.972, rel=1e-3)  # Student's t


def test_rows_that_leak_are_left_out_above_a_tenth(tmp_path):
    arms = {"plain": [[0]] * 2, "by heart": [[40]] * 2}
    assert "better" in (few := verdict_of(tmp_path, arms, leaked=20)) and "10.0%" in few
    assert "no difference" in (many := verdict_of(tmp_path, arms, leaked=40)) and "160" in many
    assert not re.search("better|no difference", verdict_of(tmp_path, arms, leaked=ROWS))


def test_runs_of_other_rows_or_other_code_are_not_compared(tmp_path):
    [first], [second] = runs_of(tmp_path, {"a": [[9]]}), runs_of(tmp_path, {"b": [[190]]})
    assert len(compare_runs([first, second], tmp_path).summary)
    older = replace(second, result=replace(second.result, code=[{"library": "older"}]))
    [shifted] = runs_of(tmp_path, {"c": [[190]]}, first_row=1)
    for other, why in ((older, "versions of the library"), (shifted, "different rows")):
        study = compare_runs([first, other], tmp_path)
        assert study.summary.empty and why in study.verdict


@pytest.fixture
def plans(monkeypatch):
    """Stand in for the notebooks, and list the settings of each plan's stages."""
    found = []

    def execute_plan(steps, _named):
        found.append({step.stage: step.settings for step in steps})
        alpha = re.findall(r"m\d{3}", steps[-1].settings.run_dir)[-1]
        finish(steps[-1].settings, [{"m000": 100, "m050": 102, "m100": 40}[alpha]])

    for module in (requests, sweeps):
        monkeypatch.setattr(module, "execute_plan", execute_plan)
    monkeypatch.setattr(
        "matplotlib.figure.Figure.savefig", lambda _, file, **__: file.write(b"PNG")
    )
    return found


def test_each_alpha_has_its_own_run_and_nothing_else_differs(tmp_path, plans, nawah):
    options = ["--profile", "smoke", "--run-dir", tmp_path, "-p", "max_steps", "3"]
    said = nawah("compare", "--alpha", "1", "0.5", *options)
    for plan, name in zip(plans, ["m000", "m050", "m100"], strict=True):
        assert list(plan) == ["01_tokenizer", "02_bins", "04_pretrain"]
        assert {settings.folder.parent for settings in plan.values()} == {
            tmp_path / "compare" / name
        }
        assert plan["04_pretrain"].max_steps == 3
        for stage, settings in plan.items():
            changes = settings.differences(plans[0][stage].recorded())
            assert all(change.startswith("alpha") for change in changes)
    table = read_csv(tmp_path / "compare" / "comparison.csv", dtype={"task": str})
    assert set(table.task) == {"007"} and set(table.test_examples) == {ROWS}
    assert table[["method", "alpha"]].values.tolist() == [
        [method, alpha] for method in ("probe", "finetune") for alpha in (0, 0.5, 1)
    ]
    assert table.accuracy.tolist() == table.macro_f1.tolist() == [0.5, 0.51, 0.2] * 2
    assert table.difference.dropna().tolist() == [0.01, -0.3, 0.01, -0.3]
    assert "α = 0.5: no difference from α = 0" in said
    assert "α = 1: this one model has a lower fine-tune accuracy" in said
    assert "these models only" in said and "worse" not in said
    assert (tmp_path / "compare/comparison.png").is_file()

    nawah("compare", "--alpha", "1", *options)
    kept = sorted(tmp_path.glob("compare/*_vs_*/comparison.csv"))
    assert [read_csv(path).alpha.nunique() for path in kept] == [3, 2]
    for path in tmp_path.glob("compare/m*/04_pretrain/manifest.json"):
        path.write_text(path.read_text().replace(current_code()["library"], "older"))
    assert "--force" in nawah("compare", "--alpha", "0.2", *options, status=1)


def test_more_seeds_share_their_alphas_bins_and_allow_a_claim(tmp_path, plans, nawah):
    prepare(PretrainSettings(run_dir=tmp_path / "compare/m000", profile="smoke"))
    shutil.copytree(tmp_path / "compare/m000", tmp_path / "compare/m100")
    said = nawah("compare", "--seeds", 2, "--profile", "smoke", "--run-dir", tmp_path)
    assert "α = 1: worse than α = 0" in said and "2 pretraining seeds" in said
    assert list(plans[3]) == ["04_pretrain"]
    last = plans[3]["04_pretrain"]
    assert (last.seed, last.holdout_seed) == (1235, 1234)
    assert last.bins["ar"] == [str(tmp_path / "compare/m100/02_bins/ar")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--alpha", "1.5"], "from 0 to 1"),
        (["--alpha", "0"], "above 0"),
        (["--seeds", "0"], "from 1 to 100"),
        (["-p", "tasks", "[]"], "tasks is empty"),
        (["-p", "segmentation", "missing.tsv"], "missing.tsv"),
    ],
)
def test_a_comparison_that_must_fail_trains_nothing(
    tmp_path, monkeypatch, capsys, options, message
):
    monkeypatch.setattr(requests, "execute_plan", None)
    assert main(["compare", "--profile", "smoke", "--run-dir", str(tmp_path), *options]) == 1
    assert message in capsys.readouterr().err
