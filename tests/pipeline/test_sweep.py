"""Sweeps of a tiny model, trained in this process."""

import re
import shutil
from dataclasses import replace
from functools import partial

import nbformat
import numpy as np
import pytest

from nawah_lib import (
    InputError,
    Method,
    PretrainSettings,
    bert,
    mask_tokens,
    prepare,
    run_pretraining,
    sweep,
)
from nawah_lib.corpus.sample import sample_tasks
from nawah_lib.pipeline.executed import write_executed
from nawah_lib.pipeline.kernel import NotebookError
from nawah_lib.pretrain.recipes import RECIPES
from nawah_lib.runs import code
from nawah_lib.runs.csvfile import read_csv, write_csv
from nawah_lib.runs.manifest import read_manifest
from nawah_lib.stages.pretrain import stage
from nawah_lib.stages.pretrain.data import load_data
from nawah_lib.training.loop import DivergedError

TINY = {"hidden_size": 16, "num_layers": 1, "seq_len": 32, "chunks_per_step": 4, "max_steps": 4}
TINY |= {"holdout_chunks": 16, "eval_steps": 4}
TWINS = {"baseline": {}, "twin": {}}


@pytest.fixture(scope="module")
def upstream(tmp_path_factory):
    settings = PretrainSettings(run_dir=tmp_path_factory.mktemp("upstream"), profile="smoke")
    prepare(settings)
    return settings.run_dir


@pytest.fixture
def tiny(upstream, tmp_path, monkeypatch):
    # Drawing would take most of these tests' time.
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
    monkeypatch.setattr("nawah_lib.pipeline.report.differences.curves", lambda *_: [])
    shutil.copytree(upstream, tmp_path / "run")
    return PretrainSettings(run_dir=tmp_path / "run", profile="smoke", device="cpu", **TINY)


@pytest.fixture
def trained(tmp_path):
    """Return the seeds of the runs that have trained since the last call."""
    seen = set()

    def since():
        files = tmp_path.glob("run/sweep/runs/*/seed-*/04_pretrain/train.csv")
        new = {(path, path.read_bytes()) for path in files} - seen  # It holds timings.
        seen.update(new)
        return sorted(int(path.parts[-3].removeprefix("seed-")) for path, _ in new)

    return since


def scaled(tokens, rate, vocabulary, rng, scale):
    return mask_tokens(tokens, scale * rate, vocabulary, rng)


def test_identical_arms_give_no_difference_on_one_text_that_is_built_first(tmp_path):
    settings = PretrainSettings(run_dir=tmp_path, profile="smoke", device="cpu", **TINY)
    name = "<script>توأم</script>"
    study = sweep(settings, {"=baseline": {}, name: {}}, seeds=2)
    assert study.verdict.startswith(f"{name}: no difference from =baseline in held-out loss")
    assert not re.search("better|worse", study.verdict)
    assert study.summary.difference.dropna().tolist() == [0, 0, 0]
    assert study.runs.seed.tolist() == [1234, 1235] * 2
    assert study.runs["held-out loss"].nunique() == 2 and study.runs.folder.nunique() == 4
    first, second = (result.table("heldout") for result in study.results[name])
    assert first.drop(columns="loss").equals(second.drop(columns="loss"))
    last = first[first.step == 4]
    expected = np.average(last.loss, weights=last.masked_tokens)
    assert study.runs["held-out loss"][0] == pytest.approx(expected)
    assert len(list(tmp_path.rglob("01_tokenizer"))) == 1 and not list(tmp_path.rglob("downs*"))
    assert read_csv(study.folder / "runs.csv").arm.tolist() == study.runs.arm.tolist()
    assert "\n'=baseline," in (study.folder / "summary.csv").read_text("utf-8")
    page = (study.folder / "comparison.html").read_text("utf-8")
    assert "no difference" in page and "<script" not in page
    assert not [
        one
        for one in study.folder.glob("*.*")
        if one.is_file()
        if bytes(tmp_path) in one.read_bytes()
    ]


@pytest.mark.release
def test_a_true_effect_is_found_and_a_diverging_baseline_is_survived(tiny, trained):
    rates = {"wild": 1e9, "still": 1e-7, "usual": 2e-2}
    settings = tiny.replace(recipe="reference", max_steps=12, eval_steps=12, warmup_steps=0)
    arms = {name: {"learning_rate": rate} for name, rate in rates.items()}
    study = sweep(settings, arms, seeds=3)
    assert study.verdict.startswith("usual: better than still in held-out loss, -")
    assert "wild: diverged in 3 of 3 runs" in study.verdict
    assert study.runs.state.tolist() == ["diverged"] * 3 + ["done"] * 6
    means = study.runs.groupby("arm")["held-out loss"].mean()
    assert study.summary.difference[1] == pytest.approx(means["usual"] - means["still"])
    [line] = study.plot().axes[0].lines
    assert line.get_xydata() == pytest.approx(np.array([[1e-7, means.still], [2e-2, means.usual]]))
    assert len(trained()) == 9
    assert sweep(settings, arms, seeds=3).verdict == study.verdict and not trained()
    one = sweep(settings, arms, seeds=1).verdict
    assert "this one model has a lower" in one and "these models only" in one
    assert not re.search("better|worse", one)


@pytest.mark.release
def test_parts_of_the_recipe_that_one_arm_cannot_take_count_as_a_difference(tiny):
    def with_dropout(settings, vocabulary):
        return bert(settings.replace(recipe_options={"dropout": 0.2}), vocabulary)

    arms = {"baseline": {}, "mine": {"method": Method(model=with_dropout)}}
    verdict = sweep(tiny, arms, seeds=1).verdict
    assert "mine could not take the recipe's dropout" in verdict
    assert "set recipe_options to {'dropout': 0.2}" in verdict
    alike = tiny.replace(recipe_options={"dropout": 0.2})
    assert "could not take" not in sweep(alike, arms, seeds=1).verdict


@pytest.mark.release
def test_a_mask_rate_that_turns_the_sampled_softmax_off_counts_as_a_difference(tiny, monkeypatch):
    room = load_data(tiny).vocabulary.size // 2 - 40  # A step has 19 labels, or 64.
    monkeypatch.setitem(RECIPES, "fast", replace(RECIPES["fast"], sampled_softmax_ids=room))
    arms = {f"{rate:.0%}": {"recipe_options": {"mask_rate": rate}} for rate in (0.15, 0.5)}
    assert "softmax was sampled only in 15%:" in sweep(tiny, arms, seeds=1).verdict
    alike = tiny.replace(recipe_options={"sampled_softmax_fraction": 0})
    assert "softmax" not in sweep(alike, arms, seeds=1).verdict


def test_leaked_chunks_are_named_and_a_text_that_all_leaks_is_refused(tiny, trained, tmp_path):
    text = np.random.default_rng(0).integers(5, 1000, 6400).astype("<u2")
    for name, copied in (("half", 3200), ("all", 6400)):
        np.concatenate([text, text[:copied], text[:copied]]).tofile(tmp_path / f"{name}.bin")
    with pytest.raises(InputError, match="Every held-out chunk"):
        sweep(tiny.replace(bins=tmp_path / "all.bin"), TWINS, seeds=1)
    assert not trained()
    study = sweep(tiny.replace(bins=tmp_path / "half.bin"), TWINS, seeds=1)
    assert f"{16 - study.summary.rows[0]} of 16 held-out chunks" in study.verdict


@pytest.mark.release
def test_named_tasks_score_the_finished_models_on_the_same_rows(tiny, trained, tmp_path):
    texts = [f"{word} number {n}" for n in range(20) for word in ("river", "market")]
    write_csv(tmp_path / "mine.csv", [{"text": text, "label": text[0]} for text in texts])
    sweep(tiny, TWINS, seeds=2)
    trained()
    options = {"seeds": 1, "epochs": 0}
    study = sweep(tiny.replace(tasks=tmp_path / "mine.csv", task_options=options), TWINS, seeds=2)
    assert not trained()
    assert "twin: no difference from baseline in probe accuracy on mine" in study.verdict
    assert "allow for 2 comparisons" in study.verdict
    scored = study.results["twin"][1].table("downstream").set_index("method").accuracy.probe
    assert study.runs["probe accuracy on mine"][3] == pytest.approx(scored)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seq_len": 16}, "seq_len decides the held-out text"),
        ({"share": 0.7}, "share decides the held-out text"),
        ({"holdout_chunks": 8}, "holdout_chunks decides"),
        ({"holdout_seed": 1}, "holdout_seed decides"),
        ({"seed": 1}, "seed decides the whole sweep"),
        ({"tasks": sample_tasks()}, "tasks decides"),
        ({"vocab_size": 500}, "vocab_size would change the tokenizer"),
        ({"num_layer": 2}, "Did you mean 'num_layers'"),
        ({"recipe_options": {"mask_rate": 7}}, "mask_rate"),
        ({"chunks_per_step": 10**5}, "a step takes 100,000"),
        ({"method": mask_tokens}, "Give a Method"),
        ({"method": Method(mask=lambda tokens, *_: tokens)}, "mask must return"),
        ({"method": Method(loss=lambda model, batch: 1.0)}, "loss must return"),
        (Method(), "a map of changes"),
    ],
)
def test_a_bad_last_arm_is_refused_before_any_run_trains(tiny, trained, changes, message):
    with pytest.raises(InputError, match=f"Arm 'bad': .*{message}"):
        sweep(tiny, {"baseline": {}, "bad": changes})
    assert not trained()


@pytest.mark.parametrize(
    ("changes", "arms", "seeds", "message"),
    [
        ({}, {"alone": {}}, 3, "two arms or more"),
        ({}, TWINS, 0, "from 1 to 100"),
        ({}, TWINS, 10**9, "from 1 to 100"),
        ({"bench": 2}, TWINS, 3, "bench is set"),
        ({"holdout_chunks": 0}, TWINS, 3, "Nothing could judge"),
    ],
)
def test_a_sweep_that_could_show_nothing_is_refused(tiny, changes, arms, seeds, message):
    with pytest.raises(InputError, match=message):
        sweep(tiny.replace(**changes), arms, seeds)


@pytest.fixture
def command(nawah, tiny, monkeypatch):
    """Run `nawah sweep`, with 04's entry in place of a kernel."""

    def execute(settings):
        try:
            run_pretraining(settings)
        except DivergedError as error:
            failure = nbformat.v4.new_output("error", ename="DivergedError", evalue=str(error))
            cells = [nbformat.v4.new_code_cell(outputs=[failure])]
            write_executed(settings.folder, "unfinished", nbformat.v4.new_notebook(cells=cells))
            raise NotebookError(str(error)) from None

    monkeypatch.setattr("nawah_lib.pipeline.kernel.execute", execute)
    options = [word for name, value in TINY.items() for word in ("-p", name, value)]
    return partial(nawah, "sweep", "--profile", "smoke", "--run-dir", tiny.run_dir, *options)


def test_the_command_varies_a_field_of_the_recipe_beside_a_trained_model(command, tiny):
    own = run_pretraining(tiny.replace(max_steps=1, tasks=[]))
    vary = ["--vary", "recipe_options.weight_decay", "[0.1, 0.1, 1e30]", "--seeds", 1]
    printed = command("04", *vary, "-p", "recipe_options", "{mask_rate: 0.4}")
    assert "weight_decay=0.1 again: no difference from weight_decay=0.1" in printed
    assert "diverged in 1 of 1" in printed
    summary = read_csv(next(own.folder.parent.glob("sweep/weight_decay*/summary.csv")))
    assert {"arm", "metric", "mean", "difference", "difference_low", "difference_high"} < {*summary}
    result = read_manifest(next(own.folder.parent.glob("sweep/runs/*again*/*/04_pretrain")))
    assert result.settings["recipe_options"] == {"weight_decay": 0.1, "mask_rate": 0.4}
    assert own == read_manifest(own.folder) and "remembers" not in printed
    assert "would replace" in command("01", "04", *vary, "-p", "vocab_size", 500, status=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["05", "--vary", "seed", "[1, 2]"], "Only 04_pretrain"),
        (["04", "--vary", "learning_rate", "0.1"], "a list of two values"),
        (["04", "--vary", "max_steps", "[1, 2]"], "both -p and --vary"),
        (["04", "--vary", "learning_rat", "[1, 2]"], "Did you mean 'learning_rate'"),
        (["04", "--vary", "task_options.seeds", "[1, 2]"], "recipe_options.FIELD"),
        (["04", "--vary", "learning_rate", "[0.1, -1]"], "learning_rate=-1"),
    ],
)
def test_the_command_refuses_a_mistake_in_one_message(command, trained, arguments, message):
    assert message in command(*arguments, status=1) and not trained()


def test_an_arm_whose_own_parameter_could_reach_no_function_is_refused(tiny, trained):
    arms = {"baseline": {}, "hotter": {"temperature": 4.0}}
    with pytest.raises(InputError, match="'hotter': temperature would have no effect"):
        sweep(tiny.replace(user_parameters={"temperature": 2.0}), arms)
    assert not trained()


def test_only_what_is_new_or_changed_trains_and_each_sweep_keeps_its_summary(tiny, trained):
    def arms(scale):
        return {"baseline": {}, "mine": {"method": Method(mask=partial(scaled, scale=scale))}}

    first = sweep(tiny, arms(2), seeds=1)
    assert trained() == [1234] * 2 and "favours arms" in first.verdict
    assert first.folder.name.startswith("baseline_vs_mine")
    more = sweep(tiny, arms(2), seeds=2)
    assert trained() == [1235] * 2
    changed = sweep(tiny, arms(0.5), seeds=1)
    assert trained() == [1234] and changed.summary.difference[1] != first.summary.difference[1]
    for study in (first, more, changed):
        saved = read_csv(study.folder / "summary.csv")
        assert saved["mean"].tolist() == pytest.approx(study.summary["mean"].tolist())
    again = sweep(tiny, arms(2), seeds=1)
    assert again.folder == first.folder and again.summary.equals(first.summary) and not trained()


@pytest.mark.parametrize(
    "edit", ["recipe", pytest.param("class", marks=pytest.mark.release), "library"]
)
def test_identical_arms_never_mix_runs_from_before_and_after_an_edit(
    tiny, trained, monkeypatch, edit
):
    from transformers.models.bert.modeling_bert import BertOutput

    before = sweep(tiny, TWINS, seeds=1)
    trained()
    if edit == "recipe":
        monkeypatch.setitem(RECIPES, "fast", replace(RECIPES["fast"], mask_rate=0.6))
    elif edit == "class":
        monkeypatch.setattr(BertOutput, "forward", lambda self, states, _: self.dense(states))
    else:
        monkeypatch.setattr(code, "_library_source", lambda: "edited")
        monkeypatch.setattr(code, "_IMPORTED", "edited")
        kept = sweep(tiny, TWINS, seeds=1)  # All its runs are of one version.
        assert not trained() and "other code" in kept.verdict
    after = sweep(tiny, {"baseline": {}, "new twin": {}}, seeds=1)
    assert trained() == [1234] * 2 and set(after.summary.difference.dropna()) == {0}
    assert read_manifest(before.results["baseline"][0].folder) == before.results["baseline"][0]


def test_a_stopped_sweep_resumes(tiny, trained, monkeypatch):
    def stopping(settings, method):
        if "twin" in settings.run_dir:
            raise KeyboardInterrupt
        return run_pretraining(settings, method)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(stage, "run_pretraining", stopping)
        sweep(tiny, TWINS, seeds=1)
    assert trained() == [1234]
    assert len(sweep(tiny, TWINS, seeds=1).runs) == 2 and trained() == [1234]
