"""Sweeps of a tiny model, trained in this process."""

import json
import re
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from nawah_lib import (
    InputError,
    Method,
    PretrainSettings,
    TokenizerSettings,
    build_tokenizer,
    mask_tokens,
    prepare,
    run_pretraining,
    sweep,
)
from nawah_lib.comparison import plot_comparison
from nawah_lib.corpus.sample import sample_tasks
from nawah_lib.experiments import requests
from nawah_lib.experiments.arms import checked_arms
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
def tiny(upstream, tmp_path, monkeypatch, no_drawing):
    # Drawing, and the dry step's masks, would take most of these tests' time.
    monkeypatch.setattr("nawah_lib.pretrain.identity._TEXT_TOKENS", 2**9)
    monkeypatch.setattr("nawah_lib.pretrain.identity._REPEATS", 1)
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


def test_identical_arms_have_no_effect_on_one_text_that_is_built_first(tmp_path):
    settings = PretrainSettings(run_dir=tmp_path, profile="smoke", device="cpu", **TINY)
    name = "<script>توأم</script>"
    study = sweep(settings, {"=baseline": {}, name: {}}, seeds=2)
    assert study.verdict.startswith("No: every arm ended with the same weights as =baseline.\n")
    assert f"{name}: your change had no effect" in study.verdict
    assert "2 seeds miss" in study.verdict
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
    assert "no effect" in page and "<script" not in page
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
    assert study.verdict.startswith("Yes: usual is better than still in held-out loss.\n")
    assert "usual: better than still in held-out loss, -" in study.verdict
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


def roformer(settings, vocabulary, dropout=0.0):
    from transformers import RoFormerConfig, RoFormerForMaskedLM

    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    shape |= {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    shape |= {"vocab_size": vocabulary.size, "pad_token_id": vocabulary.specials.pad}
    return RoFormerForMaskedLM(RoFormerConfig(intermediate_size=64, **shape))


def recipes(study, part):
    return [own[0].metrics["recipe"][part] for own in study.results.values()]


def test_every_arm_gets_the_parts_of_the_recipe_that_all_can_take(tiny, trained):
    arms = {"BERT": {}, "rotary": {"method": Method(model=partial(roformer, dropout=0.2))}}
    arms["asks"] = {"recipe_options": {"neighbour_heads": True}}
    study = sweep(tiny, arms, seeds=1)
    assert recipes(study, "neighbour_heads") == [False, False, True] and len(trained()) == 3
    assert recipes(study, "unigram_bias") == [True] * 3
    assert "rotary cannot take the recipe's neighbour_heads, so it is off in BERT" in study.verdict
    assert "'dropout': 0.2" in study.verdict  # Its own model chose that.
    assert study.runs.method.tolist() == ["default", "model roformer", "default"]


@pytest.mark.release
def test_a_mask_rate_that_turns_the_sampled_softmax_off_does_so_for_all(tiny, monkeypatch):
    room = load_data(tiny).vocabulary.size // 2 - 40  # A step has 19 labels, or 64.
    monkeypatch.setitem(RECIPES, "fast", replace(RECIPES["fast"], sampled_softmax_ids=room))
    arms = {f"{rate:.0%}": {"recipe_options": {"mask_rate": rate}} for rate in (0.15, 0.5)}
    study = sweep(tiny, arms, seeds=1)
    assert not any(own[0].metrics["sampled_softmax"] for own in study.results.values())
    assert "off in 15%" in study.verdict and "differ in the recipe" not in study.verdict


@pytest.mark.release
def test_tokenizers_are_compared_on_the_same_documents_that_none_trained_on(tiny, trained):
    arms = {"large": {}, "small": {"vocab_size": 300}, "small twin": {"vocab_size": 300}}
    own = read_manifest(tiny.folder.with_name("01_tokenizer"))
    study = sweep(tiny, arms, seeds=1)
    assert set(study.summary.metric[study.summary.in_verdict]) == {"bits_per_byte"}
    assert study.runs.vocab_size.tolist() == [1024, 300, 300]
    assert "small twin: your change had no effect" in study.verdict
    tables = [read_csv(next(m.folder.parent.glob("bits-*.csv"))) for [m] in study.results.values()]
    assert tables[0].bytes.equals(tables[1].bytes) and not tables[0].bits.equals(tables[1].bits)
    expected = [table.bits.sum() / table.bytes.sum() for table in tables]
    assert study.runs.bits_per_byte.tolist() == pytest.approx(expected)

    parent = study.folder.with_name("tokenizers")
    held_out = next(parent.glob("held-out-*")).read_text().splitlines()
    assert len(homes := list(parent.glob("vocab_size=*"))) == 2 and len(held_out) == len(tables[0])
    for home in homes:
        data = load_data(tiny.replace(run_dir=home))
        bins = [one.read(0, len(one)).tolist() for one in data.stream.sources.values()]
        text = " ".join(data.tokenizer.decode_batch(bins))
        starts = [data.tokenizer.encode(json.loads(line)["text"]).ids[:20] for line in held_out]
        assert not [one for one in data.tokenizer.decode_batch(starts) if one in text]
    trained()
    assert sweep(tiny, arms, seeds=1).summary.equals(study.summary) and not trained()
    assert read_manifest(own.folder) == own


@pytest.mark.release
def test_a_second_run_dir_says_that_its_tokenizer_is_new_and_why_the_curves_do_not_meet(
    tiny, capsys
):
    build_tokenizer(TokenizerSettings(run_dir=f"{tiny.run_dir}-first", vocab_size=300))
    for name in ("first", "second"):
        prepare(settings := tiny.replace(run_dir=f"{tiny.run_dir}-{name}", tasks=[]))
        result = run_pretraining(settings)
    assert result.runs().run.nunique() == 1
    said = capsys.readouterr().out
    assert said.count("new tokenizer of 1,024") == 1
    assert "run-first, made with another tokenizer" in said


def test_leaked_chunks_are_named_and_a_text_that_all_leaks_is_refused(tiny, trained, tmp_path):
    tiny = tiny.replace(sampling="start")  # These ids have no documents to hold out.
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
    assert study.verdict.count("twin: your change had no effect") == 1
    assert "allow for 2 comparisons" in study.verdict
    assert study.results["twin"][0].settings["task_options"]["layers"] > 1000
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
        ({"vocab_size": 5}, "vocab_size"),
        ({"deduplicate": True}, "deduplicate decides the text"),
        ({"tokenizer_dir": "elsewhere"}, "give the arm `tokenizer`"),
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
            raise NotebookError(str(error), type(error).__name__) from None

    monkeypatch.setattr("nawah_lib.pipeline.kernel.execute", execute)
    options = [word for name, value in TINY.items() for word in ("-p", name, value)]
    return partial(nawah, "sweep", "--profile", "smoke", "--run-dir", tiny.run_dir, *options)


def test_the_command_varies_a_field_of_the_recipe_beside_a_trained_model(command, tiny):
    own = run_pretraining(tiny.replace(max_steps=1, tasks=[]))
    vary = ["--vary", "recipe_options.weight_decay", "[0.1, 0.1, 1e30]", "--seeds", 1]
    printed = command("04", *vary, "-p", "recipe_options", "{mask_rate: 0.4}")
    assert "weight_decay=0.1 again: your change had no effect" in printed
    assert "diverged in 1 of 1" in printed
    summary = read_csv(next(own.folder.parent.glob("sweep/weight_decay*/summary.csv")))
    assert {"arm", "metric", "mean", "difference", "difference_low", "difference_high"} < {*summary}
    result = read_manifest(next(own.folder.parent.glob("sweep/runs/*again*/*/04_pretrain")))
    assert result.settings["recipe_options"] == {"weight_decay": 0.1, "mask_rate": 0.4}
    assert own == read_manifest(own.folder) and "remembers" not in printed
    assert "would replace" in command("01", "04", *vary, "-p", "vocab_size", 500, status=1)


def test_the_paths_that_a_command_varies_start_at_the_current_folder(
    command, tmp_path, monkeypatch
):
    (here := tmp_path / "here").mkdir()
    monkeypatch.chdir(here)
    printed = command("04", "--vary", "pairs", "[[], [mine.csv]]", status=1)
    assert str(here / "mine.csv") in printed


@pytest.mark.release
def test_two_lists_make_a_grid_that_is_drawn_against_any_setting_or_size(
    command, tiny, monkeypatch
):
    studies = []
    monkeypatch.setattr(requests, "write_study", lambda study, *_, **__: studies.append(study))
    vary = [
        "--vary",
        "recipe_options.mask_rate",
        "[0.3, 0.2]",
        "--vary",
        "recipe",
        "[fast, reference]",
    ]
    command("04", *vary, "--seeds", 1)
    [study] = studies
    runs = study.runs
    assert runs[["mask_rate", "recipe"]].values.tolist() == [
        [rate, recipe] for rate in (0.3, 0.2) for recipe in ("fast", "reference")
    ]
    assert set(runs.tokens) == {4 * 4 * 32} and (runs.flops == 6 * runs.parameters * 512).all()
    lines = {line.get_label(): line.get_xydata() for line in study.plot().axes[0].lines}
    loss = runs["held-out loss"]
    assert lines["recipe=fast"] == pytest.approx(np.array([[0.2, loss[2]], [0.3, loss[0]]]))
    assert len(lines) == 2 == len(study.plot("recipe").axes[0].lines)
    for size in ("parameters", "tokens", "flops"):
        axes = study.plot(size).axes[0]
        assert axes.get_xlabel() == size and set(axes.lines[0].get_xdata()) == set(runs[size])
    with pytest.raises(InputError, match="'flops'"):
        study.plot("flop")


@pytest.mark.release
def test_a_model_in_the_notebook_levels_the_other_arms_once_it_has_run(command, tiny, monkeypatch):
    def execute(settings):
        run_pretraining(settings, Method(model=roformer) if settings.warmup_steps else None)

    monkeypatch.setattr("nawah_lib.pipeline.kernel.execute", execute)
    printed = command("04", "--vary", "warmup_steps", "[0, 1]", "--seeds", 1)
    assert "so it is off in warmup_steps=0" in printed and "differ in the recipe" not in printed
    made = map(read_manifest, tiny.folder.parent.glob("sweep/runs/warmup_steps=0-*/*/04_pretrain"))
    assert sorted(one.metrics["recipe"]["neighbour_heads"] for one in made) == [False, True]


@pytest.mark.release
def test_compare_is_a_sweep_of_alpha_on_bits_per_byte_and_tasks(command, tiny, nawah, tmp_path):
    texts = [f"{word} number {n}" for n in range(20) for word in ("river", "market")]
    write_csv(tmp_path / "007.csv", [{"text": text, "label": text[0]} for text in texts])
    compare = partial(nawah, "compare", *command.args[1:], "--seeds", 1)
    assert "bits_per_byte" in compare("-p", "tasks", "[]")
    latest = tiny.folder.with_name("compare") / "comparison.csv"
    bits = read_csv(latest)
    assert bits.alpha.tolist() == [0, 1] and bits.bits_per_byte.nunique() == 2
    said = compare(
        "-p", "tasks", tmp_path / "007.csv", "-p", "task_options", "{seeds: 1, epochs: 0}"
    )
    table = read_csv(latest, dtype={"task": str})
    assert table[["task", "method", "alpha"]].values.tolist() == [
        ["007", "probe", a] for a in (0, 1)
    ]
    assert table.bits_per_byte.equals(bits.bits_per_byte) and "probe accuracy" in said
    assert table.difference[1] == pytest.approx(table.accuracy[1] - table.accuracy[0], abs=1e-5)
    made = [read_manifest(one) for one in sorted(latest.parent.glob("tokenizers/*/01_tokenizer"))]
    assert [one.settings["alpha"] for one in made] == [0, 1]
    assert len(list(latest.parent.glob("*_vs_*/comparison.csv"))) == 2
    assert len(read_csv(latest.with_name("runs.csv"))) == 2
    assert len(plot_comparison(read_csv(latest.with_name("summary.csv"))).axes) == 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["05", "--vary", "seed", "[1, 2]"], "Only 04_pretrain"),
        (["04", "--vary", "learning_rate", "0.1"], "a list of two values"),
        (["04", *["--vary", "recipe", "[fast, embed]"] * 2], "given twice"),
        (["04", "--vary", "max_steps", "[1, 2]"], "both -p and --vary"),
        (["04", "--vary", "learning_rat", "[1, 2]"], "Did you mean 'learning_rate'"),
        (["04", "--vary", "task_options.seeds", "[1, 2]"], "recipe_options.FIELD"),
        (["04", "--vary", "learning_rate", "[0.1, -1]"], "learning_rate=-1"),
    ],
)
def test_the_command_refuses_a_mistake_in_one_message(command, trained, arguments, message):
    assert message in command(*arguments, status=1) and not trained()


def test_arms_that_start_from_a_model_are_listed_with_the_rates_that_they_had(tiny, tmp_path):
    start = stage.run_pretraining(tiny.replace(hidden_size=32, tasks=[])).folder / "model"
    shutil.move(start, tmp_path / "start")
    arms = {"usual": {}, "lower": {"recipe_options": {"learning_rate": 1e-4}}}
    study = sweep(tiny.replace(hidden_size=32, init_from=str(tmp_path / "start")), arms, seeds=1)
    assert study.runs.learning_rate.tolist() == [0.04 / 32, 1e-4]
    assert recipes(study, "muon_learning_rate") == pytest.approx([3 * 0.04 / 32] * 2)


def test_an_arms_steps_replace_the_sweeps_minutes(tiny):
    arms = checked_arms(tiny.replace(max_minutes=9), {"timed": {}, "short": {"max_steps": 2}}, True)
    assert [arm.settings.max_minutes for arm in arms] == [9, 0]


def test_an_arm_whose_own_parameter_could_reach_no_function_is_refused(tiny, trained):
    arms = {"baseline": {}, "hotter": {"temperature": 4.0}}
    with pytest.raises(InputError, match="'hotter': temperature would have no effect"):
        sweep(tiny.replace(user_parameters={"temperature": 2.0}), arms)
    assert not trained()


def test_only_what_is_new_or_changed_trains_and_each_sweep_keeps_its_summary(tiny, trained):
    def arms(scale):
        return {"baseline": {}, "mine": {"method": Method(mask=partial(scaled, scale=scale))}}

    first = sweep(tiny, arms(2), seeds=1)
    assert trained() == [1234] * 2 and "\nmine: not ranked" in first.verdict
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


def test_a_stopped_sweep_resumes_and_tells_apart_names_that_begin_alike(
    tiny, trained, monkeypatch, capsys
):
    def stopping(settings, method):
        if settings.num_layers == 2:
            raise KeyboardInterrupt
        return run_pretraining(settings, method)

    arms = {f"{'long ' * 9}{n}": {"num_layers": n} for n in (1, 2)}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(stage, "run_pretraining", stopping)
        sweep(tiny, arms, seeds=1)
    assert trained() == [1234]
    assert len(sweep(tiny, arms, seeds=1).runs) == 2 and trained() == [1234]
    assert "than before" not in capsys.readouterr().out


def test_only_the_same_value_is_called_the_same_again():
    arms = requests._arms({"init_from": ["../a/model", "../b/model", "../a/model"]})
    assert [*arms] == ["init_from=…/model", "init_from=…/model (2)", "init_from=…/model again"]
