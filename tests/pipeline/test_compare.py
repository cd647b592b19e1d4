import pandas as pd
import pytest

from nawah_lib.cli import main
from nawah_lib.commands import experiments as compare
from nawah_lib.pipeline.alphas import comparison_table
from nawah_lib.pipeline.runner import plan_request
from nawah_lib.runs.csvfile import read_csv, write_csv


def scores(accuracy, low, high):
    rows = [
        {"task": "007", "train_language": "ar", "test_language": "ar", "method": method}
        | {f"{name}{end}": value for name in ("accuracy", "macro_f1") for end, value in ends}
        | {"test_examples": 80}
        for ends in [[("", accuracy), ("_low", low), ("_high", high)]]
        for method in ("tfidf", "probe", "finetune_untrained", "finetune")
    ]
    return pd.DataFrame(rows)


def test_the_difference_has_newcombes_interval():
    # Sides of 0.03 and 0.04 make 0.05, and of 0.05 and 0.12 make 0.13.
    table = comparison_table({0.0: scores(0.5, 0.38, 0.54), 1.0: scores(0.6, 0.57, 0.65)})
    assert table[["method", "alpha"]].values.tolist() == [
        [method, alpha] for method in ("probe", "finetune") for alpha in (0, 1)
    ]
    differences = table.filter(like="difference")
    assert differences.iloc[0].isna().all()
    assert differences.iloc[1].tolist() == pytest.approx([0.1, 0.05, 0.23])


def test_each_alpha_has_its_own_run_and_nothing_else_differs(tmp_path, monkeypatch, capsys):
    plans = []

    def run_notebooks(request):
        plans.append({step.stage: step.settings for step in plan_request(request)})
        accuracy = {0: 0.5, 0.5: 0.51, 1: 0.2}[plans[-1]["01_tokenizer"].alpha]
        table = scores(accuracy, accuracy - 0.1, accuracy + 0.1)
        write_csv(plans[-1]["04_pretrain"].folder / "downstream.csv", table)

    monkeypatch.setattr(compare, "run_notebooks", run_notebooks)
    options = ["--profile", "smoke", "--run-dir", str(tmp_path), "-p", "max_steps", "3"]
    assert main(["compare", "--alpha", "1", "0.5", *options]) == 0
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
    assert set(table.task) == {"007"}
    assert table.difference.dropna().tolist() == [0.01, -0.3, 0.01, -0.3]
    said = capsys.readouterr().out
    assert "α = 0.5 is clearly better than α = 0 in 0, clearly worse in 0" in said
    assert "α = 1 is clearly better than α = 0 in 0, clearly worse in 2" in said


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--alpha", "1.5"], "from 0 to 1"),
        (["--alpha", "0"], "above 0"),
        (["-p", "tasks", "[]"], "tasks is empty"),
        (["-p", "segmentation", "missing.tsv"], "missing.tsv"),
    ],
)
def test_a_comparison_that_must_fail_trains_nothing(
    tmp_path, monkeypatch, capsys, options, message
):
    monkeypatch.setattr(compare, "run_notebooks", None)
    assert main(["compare", "--profile", "smoke", "--run-dir", str(tmp_path), *options]) == 1
    assert message in capsys.readouterr().err
