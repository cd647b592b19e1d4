"""`nawah compare` and the comparison of runs, on predictions whose truth is known."""

import re
from dataclasses import replace
from inspect import signature

import mistune
import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup

from nawah_lib import InputError
from nawah_lib.cli import main
from nawah_lib.experiments import requests, sweeps
from nawah_lib.pipeline.study import Run, compare_runs
from nawah_lib.runs.code import current_code
from nawah_lib.runs.csvfile import write_csv
from nawah_lib.runs.fingerprint import fingerprint_file
from nawah_lib.runs.manifest import Manifest
from nawah_lib.stages.pretrain.settings import PretrainSettings

ROWS = 200


def finish(settings, right, leaked=0, first_row=0, layers=None):
    """Leave a result whose fine-tunes get the first `right` rows right, one for each number."""
    rows = np.arange(ROWS)
    test = {"task": "007", "train_language": "ar", "test_language": "ar", "row": rows + first_row}
    test |= {"label": rows % 2, "leaked": rows < leaked, "layers": layers}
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
    assert (
        "unsteady: inconclusive against plain in fine-tune accuracy on 007, Arabic, +20.0 (" in said
    )
    assert re.search(r"points. About \d+ seeds would settle", said)
    assert "3 pretraining seeds, and allow for 2 comparisons" in said


@pytest.mark.parametrize(("layers", "is_said"), [(None, False), (2, True)])
def test_fine_tunes_of_other_depths_are_one_more_difference(tmp_path, layers, is_said):
    runs = runs_of(tmp_path, {"plain": [[100]] * 2})
    runs += runs_of(tmp_path, {"other": [[140]] * 2}, layers=layers)
    assert ("set layers in task_options" in compare_runs(runs, tmp_path).verdict) is is_said


@pytest.mark.parametrize(
    ("arms", "answer"),
    [
        (
            {"a": [150, 151], "b": [160, 161], "c": [50, 51]},
            "Yes: a and b are better than plain in",
        ),
        ({"a": [50, 51]}, "No: a is worse than plain in fine-tune accuracy on 007, Arabic."),
        ({"a": [50, 51], "b": [101, 100]}, "Inconclusive: no alternative clearly beats plain."),
        ({"a": [190]}, "Inconclusive: one seed"),
    ],
)
def test_a_verdict_has_its_answer_then_its_terms_then_its_numbers(tmp_path, arms, answer):
    arms = {"plain": [100, 101][: len(arms["a"])], **arms}
    said = verdict_of(tmp_path, {arm: [[one] for one in own] for arm, own in arms.items()})
    first, terms, numbers, *_ = said.splitlines()
    assert first.startswith(answer) and terms.startswith("An arm is") and numbers.startswith("a: ")


def test_a_studys_table_is_short_and_fit_for_latex_and_markdown(tmp_path):
    name = "40% a_b & c | <i>$x$ *y*"
    runs = runs_of(tmp_path, {"plain": [[100], [102]], "mine": [[150], [152]]})
    runs[2:] = [replace(run, arm=name) for run in runs[2:]]
    study = compare_runs(runs, tmp_path)
    gap = 100 * study.summary[study.summary.in_verdict].iloc[1].filter(like="difference")
    measure = "Fine-tune accuracy on 007, Arabic (%)"
    rows = [
        [measure, "plain", "50.5", "", "baseline"],
        [measure, name, "75.5", "+25.0 ({1:+.1f} to {2:+.1f})".format(*gap), "better"],
    ]
    assert study.table().to_numpy().tolist() == rows
    page = BeautifulSoup(mistune.html(study.table().to_markdown()), "html.parser")
    assert [[cell.text for cell in row("td")] for row in page.select("tbody tr")] == rows
    latex = study.table().drop(columns="Finding").to_latex()
    assert r"40\% a\_b \& c" in latex and not re.search(r"(?<!\\)[%_$]", latex)
    assert {len(re.findall(r"(?<!\\)&", row)) for row in latex.split(r"\\")[:-1]} == {3}


def test_more_arms_widen_each_interval(tmp_path):
    runs = runs_of(tmp_path, {"plain": [[100]], "a": [[105]], "b": [[105]], "c": [[105]]})
    two, four = (compare_runs(some, tmp_path).summary for some in (runs[:2], runs))
    margins = [
        one[one.in_verdict].eval("difference_high - difference").max() for one in (two, four)
    ]
    assert margins[1] / margins[0] == pytest.approx(2.414 / 1.972, rel=1e-3)  # Student's t


def test_rows_that_leak_are_left_out(tmp_path):
    arms = {"plain": [[0]] * 2, "by heart": [[20]] * 2}
    assert "better" in verdict_of(tmp_path, arms)
    assert "inconclusive" in (some := verdict_of(tmp_path, arms, leaked=20)) and "180" in some
    assert not re.search("better|inconclusive", verdict_of(tmp_path, arms, leaked=ROWS))


def test_a_masked_loss_ranks_no_other_objective_and_a_task_does(tmp_path):
    def study_of(**changes):
        runs = runs_of(tmp_path, {"plain": [[100]] * 2, "mine": [[190]] * 2})
        for run in runs:
            loss = (5.0 if run.arm == "plain" else 6.0) + np.arange(9) / 9
            chunks = {"step": 1, "language": "ar", "chunk": range(9), "masked_tokens": 4}
            write_csv(run.result.folder / "heldout.csv", pd.DataFrame(chunks).assign(loss=loss))
        runs[2:] = [replace(run, result=replace(run.result, **changes)) for run in runs[2:]]
        summary = (study := compare_runs(runs, tmp_path)).summary
        return summary.finding[summary.in_verdict].dropna().tolist(), study.verdict

    found, verdict = study_of(functions={"model": {"f": "1"}})
    assert found == ["worse", "better"]
    assert re.match("Inconclusive: mine is better .*, but mine is worse", verdict)
    for part in ("mask", "loss"):
        found, verdict = study_of(functions={part: {"f": "1"}})
        assert found == ["not ranked", "better"] and "worse" not in verdict and "+1.000" in verdict


def test_runs_of_other_rows_or_other_code_are_not_compared(tmp_path):
    [first], [second] = runs_of(tmp_path, {"a": [[9]]}), runs_of(tmp_path, {"b": [[190]]})
    assert len(compare_runs([first, second], tmp_path).summary)
    older = replace(second, result=replace(second.result, code=[{"library": "older"}]))
    [shifted] = runs_of(tmp_path, {"c": [[190]]}, first_row=1)
    for other, why in ((older, "versions of the library"), (shifted, "different rows")):
        study = compare_runs([first, other], tmp_path)
        assert study.summary.empty and why in study.verdict


def test_five_seeds_are_the_default_everywhere(monkeypatch, tmp_path):
    asked = []

    def stop(_steps, _arms, seeds, *_):
        asked.append(seeds)
        raise InputError("Stopped.")

    monkeypatch.setattr(requests, "run_sweep", stop)
    for command in (["compare"], ["sweep", "04", "--vary", "num_layers", "[1, 2]"]):
        main([*command, "--profile", "smoke", "--run-dir", str(tmp_path)])
    assert [*asked, signature(sweeps.sweep).parameters["seeds"].default] == [5] * 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--alpha", "1.5"], "from 0 to 1"),
        (["--alpha", "0"], "above 0"),
        (["--seeds", "0"], "from 1 to 100"),
        (["-p", "init_from", "."], "init_from"),
        (["-p", "segmentation", "missing.tsv"], "missing.tsv"),
    ],
)
def test_a_comparison_that_must_fail_trains_nothing(
    tmp_path, monkeypatch, capsys, options, message
):
    monkeypatch.setattr(sweeps, "execute_plan", None)
    assert main(["compare", "--profile", "smoke", "--run-dir", str(tmp_path), *options]) == 1
    assert message in capsys.readouterr().err
