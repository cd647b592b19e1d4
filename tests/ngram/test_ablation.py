import re
import shutil
import signal
import weakref
from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import ttest_rel

from nawah_lib import (
    BinsSettings,
    NGramSettings,
    TokenizerSettings,
    build_bins,
    build_tokenizer,
    load_data,
    ngram,
    run_ablation,
)
from nawah_lib.ablation import design, jobs, study
from nawah_lib.ablation.design import MEMORIES
from nawah_lib.ablation.jobs import dry_steps, make_job, step_seconds
from nawah_lib.ablation.text import StudyText
from nawah_lib.ablation.verdict import conclude, gains
from nawah_lib.bins.tokens import open_tokens
from nawah_lib.corpus.sample import sample_corpora
from nawah_lib.ngram import NGramLayout, load_memory_model, memory_of, ngram_row_indices, survey
from nawah_lib.ngram.files import TABLE_FILES
from nawah_lib.pretrain.data import ArrayTokens, ChunkStream
from nawah_lib.runs.csvfile import read_csv
from nawah_lib.runs.errors import InputError, Stopped
from nawah_lib.stages.ngram import plot_ablation, serve
from nawah_lib.training.job import Job
from nawah_lib.training.loop import Stepper, train


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ablation")
    build_tokenizer(TokenizerSettings(run_dir=folder, vocab_size=600))
    build_bins(BinsSettings(run_dir=folder))
    shape = {"hidden_size": 16, "seq_len": 16, "chunks_per_step": 4, "holdout_chunks": 8}
    memory = {"table_rows": 10, "embedding_dim": 2, "survey_tokens": 2000}
    return NGramSettings(run_dir=folder, max_steps=4, seeds=2, device="cpu", **shape, **memory)


@pytest.fixture(scope="module")
def text(settings):
    return StudyText(load_data(settings.pretraining(0)), settings.holdout_chunks)


def test_the_stage_resumes_and_gives_the_controls_the_memorys_time(settings, text, monkeypatch):
    seconds = {"none": [2.0], "one_row": [2.4], "full": [3.0]}
    monkeypatch.setattr(study, "step_seconds", lambda *_: seconds)
    started = []

    def train_until_killed(job, **options):
        started.append(job.steps)
        return 1 / 0 if len(started) == 7 else train(job, **options)

    monkeypatch.setattr(study, "train", train_until_killed)
    with pytest.raises(ZeroDivisionError):
        run_ablation(settings)
    manifest = run_ablation(settings)
    assert len(started) == 2 * 2 * 5 + 1
    table = read_csv(settings.folder / "ablation.csv")
    assert list(table.columns[:5]) == ["model", "memory", "seed", "loss", "seconds"]
    assert len(table) == 2 * 3 * 2 * 2
    losses = table.groupby("memory").loss.nunique()  # The full memory's runs serve both budgets.
    assert losses.to_dict() == {"none": 8, "one_row": 8, "full": 4}
    timed = table[table.budget == "time"]
    assert set(zip(timed.memory, timed.steps, strict=True)) == {
        ("none", 6),
        ("one_row", 5),
        ("full", 4),
    }
    assert (table[table.budget == "tokens"].tokens == 4 * 4 * 16).all()
    assert {*TABLE_FILES, "collisions.csv", "gates.png"} <= set(manifest.outputs)
    assert read_csv(settings.folder / "gates.csv").groupby(["model", "language"]).ngroups == 4
    # The reported loss is what transformers computes for the saved model.
    ids = torch.from_numpy(text.held_out)
    labels = ids.masked_fill(torch.isin(ids, torch.tensor([1, 2, 3])), -100)
    reported = table.query("model == 'causal' and memory == 'full' and seed == 1234").loss.iloc[0]
    loss = load_memory_model(settings.folder)(ids, labels=labels).loss.item()
    assert loss == pytest.approx(reported, abs=1e-5)
    assert float(serve(settings).split()[-1].rstrip(".")) < 1e-4


@pytest.fixture
def small(settings, tmp_path):
    """One model, one budget and one seed, in a folder of its own."""
    run = Path(settings.run_dir)
    return settings.replace(
        run_dir=tmp_path,
        bins={language: run / "02_bins" / language for language in ("ar", "en")},
        tokenizer_dir=run / "01_tokenizer/tokenizer",
        **{"models": "causal", "budgets": "tokens", "seeds": 1},
    )


@pytest.fixture(autouse=True)
def _few_figures(request, monkeypatch):
    if "small" in request.fixturenames:
        monkeypatch.setattr("nawah_lib.stages.ngram.stage.save_figure", lambda *_: None)


@pytest.mark.parametrize(
    ("model", "number"), [("causal", signal.SIGTERM), ("masked", signal.SIGINT)]
)
def test_a_stopped_study_resumes_from_its_step(small, tmp_path, monkeypatch, capsys, model, number):
    small, state = small.replace(models=model), torch.get_rng_state()
    whole = run_ablation(small.replace(run_dir=tmp_path / "whole"))
    batches, steps = Job.batches, []

    def interrupted(job, step):
        steps.extend([step] * (job.steps == small.max_steps))  # Not the dry steps
        if steps[9:] == [step] == [1]:  # In the third run, which has the full memory
            signal.raise_signal(number)
        return batches(job, step)

    def gates_interrupted(*_):
        signal.raise_signal(number)

    monkeypatch.setattr(Job, "batches", interrupted)
    with pytest.raises(Stopped, match="step 2"):
        run_ablation(small)
    with pytest.raises(InputError, match="max_steps.*force"):
        run_ablation(small.replace(max_steps=5))
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setattr(study, "gate_values", gates_interrupted)  # Outside the training loop
        run_ablation(small)
    result = run_ablation(small)
    assert steps == [0, 1, 2, 3] * 3 and "from step 2" in capsys.readouterr().out
    for name in (*TABLE_FILES, "model.safetensors", "chunks.csv"):
        assert result.outputs[name] == whole.outputs[name]
    assert torch.equal(torch.get_rng_state(), state)


def test_other_code_or_another_recipe_is_refused_and_moved_bins_are_not(
    small, tmp_path, monkeypatch
):
    def scale_by_a_file(memory):
        memory.value.weight.data *= float(Path(name).read_text())

    (path := tmp_path / "scale.txt").write_text("1")
    name, own = str(path), {"scaled": {"edit": scale_by_a_file}}
    made = run_ablation(small, own).made
    patches = [
        (ngram.NGramMemory, "gate", lambda _, hidden, rows: torch.ones_like(hidden[..., :1])),
        (ngram.NGramMemory, "canonical_ids", lambda _, ids, mask=None: ids * 0),
        (design, "CAUSAL", replace(design.CAUSAL, decay_fraction=0.1)),
    ]
    for owner, attribute, value in patches:
        cause = "decay_fraction" if attribute == "CAUSAL" else "dry step"
        with monkeypatch.context() as patch, pytest.raises(InputError, match=f"{cause}.*force"):
            patch.setattr(owner, attribute, value)
            run_ablation(small, own)
    path.write_text("2")
    with pytest.raises(InputError, match="dry step.*scaled"):
        run_ablation(small, own)
    path.write_text("1")
    moved = shutil.copytree(Path(small.bins["ar"][0]).parent, tmp_path / "moved")
    assert run_ablation(small.replace(bins={n: moved / n for n in small.bins}), own).made == made


def test_the_dry_step_depends_on_no_seed_or_length_of_run(settings):
    other = settings.replace(seed=7, max_steps=900, chunks_per_step=16)
    first, second = (
        dry_steps(one.design(), load_data(one.pretraining(one.seed))) for one in (settings, other)
    )
    assert first == second and first["update_norm (masked, full)"] > 0


def test_valid_bins_are_inputs_and_judge_the_runs(small):
    result = run_ablation(
        small.replace(bins={"ar": small.bins["ar"]}, valid_bins={"en": small.bins["en"]})
    )
    assert list(result.inputs) == ["ar bins", "valid en bins", "tokenizer"]
    english = open_tokens(small.bins["en"]).read(0, 16).astype(np.int64)
    ids = torch.from_numpy(english)[None]
    labels = ids.masked_fill(torch.isin(ids, torch.tensor([1, 2, 3])), -100)
    first = result.table("chunks").query("memory == 'full' and chunk == 0").loss.item()
    loss = load_memory_model(result.folder)(ids, labels=labels).loss.item()
    assert loss == pytest.approx(first, abs=1e-5)


def test_runs_free_their_tables_and_are_kept_only_for_the_same_chunks(small, text, monkeypatch):
    tables = []

    def noting(job, **options):
        assert not any(earlier() is not None for earlier in tables)
        tables.append(weakref.ref(job.memory.store.tables) if job.memory else lambda: None)
        return train(job, **options)

    monkeypatch.setattr(study, "train", noting)
    for chunks, trained in [(8, 3), (8, 3), (6, 6)]:
        ablation = study.Ablation(small.design(), StudyText(text.base, chunks), small.folder)
        assert len(ablation.run()["chunks"]) == 3 * chunks and len(tables) == trained


def halve_the_output(memory):
    memory.register_forward_hook(lambda _, inputs, output: (inputs[0] + output) / 2)


def add_a_layer(memory):
    memory.value = torch.nn.Sequential(memory.value, torch.nn.Linear(16, 16))


def ruin(memory):
    memory.gate_weight.data.fill_(torch.nan)


@pytest.mark.parametrize("model", ["masked", "causal"])
def test_each_kind_of_change_in_an_arm_reaches_the_weights(settings, text, model):
    def trained(changes):
        arms = {} if changes is None else {"mine": changes}
        job = make_job(settings.design(arms), text.data(3), model, [*arms, "full"][0], 3, 3)
        train(job, label=None)
        return job.model.get_input_embeddings().weight

    def no_merging(memory):
        memory.canonical = torch.arange(len(memory.canonical))

    changes = [
        *({"orders": [2]}, {"table_rows": 500}, {"layer": 0}, {"rate_scale": 2}),
        *({"recipe_options": one} for one in ({"weight_decay": 0.5}, {"muon_learning_rate": None})),
        *({"edit": function} for function in (halve_the_output, add_a_layer, no_merging)),
    ]
    full = trained(None)
    assert torch.equal(trained({}), full)
    assert not [one for one in changes if torch.equal(trained(one), full)]
    with pytest.raises(InputError, match="returned a Linear"):
        trained({"edit": lambda memory: memory.key})


def test_own_arms_are_recorded_and_appear_in_the_tables_figure_and_verdict(small):
    small = small.replace(seeds=2, arms={"the $ame": {}})
    own = {"a/b": {"edit": add_a_layer, "orders": 2}, "ruined": {"edit": ruin}}
    result = run_ablation(small, arms=own)
    table, words = result.table("gains").set_index("control"), result.metrics["conclusion"]
    assert list(table.index) == ["none", "one_row", "the $ame", "a/b", "ruined"]
    assert table.gain["the $ame"] == 0 != table.gain["a/b"]
    assert table.gain.isna().tolist() == [False] * 4 + [True]
    assert "the $ame: your change had no effect" in words and words.count("no effect") == 1
    assert "rates were not tuned" in words and "ruined: diverged" in words
    assert result.metrics["arms"]["a/b"] == {"orders": [2], "edit": "add_a_layer"}
    labels = plot_ablation(result.table("chunks")).axes[0].get_xticklabels()
    assert [label.get_text() for label in labels[3:]] == [r"the \$ame", "a/b"]
    assert run_ablation(small, arms=own).made == result.made
    unset = small.replace(seeds=None, max_steps=None)
    assert run_ablation(unset, arms=own).made == result.made
    anew = unset.replace(force=True).completed()
    assert (anew.seeds, anew.max_steps) == (5, design.STEPS)
    for other in ({"edit": halve_the_output, "orders": 2}, {"edit": add_a_layer, "orders": 3}):
        with pytest.raises(InputError, match="arm a/b.*force"):
            run_ablation(small, arms=own | {"a/b": other})


def test_a_corpus_that_comes_twice_gives_no_verdict(small, tmp_path, capsys):
    corpora = {language: tmp_path / f"{language}.jsonl" for language in ("ar", "en")}
    for language, (path,) in sample_corpora().items():
        corpora[language].write_bytes(Path(path).read_bytes() * 2)
    shutil.copytree(Path(small.tokenizer_dir).parent, tmp_path / "01_tokenizer")
    build_bins(BinsSettings(run_dir=tmp_path, corpora=corpora, deduplicate=False))
    result = run_ablation(small.replace(bins={}, seeds=3))
    answer, words = result.metrics["conclusion"].splitlines()
    assert answer.startswith("Inconclusive:")
    assert words.startswith("8 of 8 held-out chunks (100.0%)") and words.endswith("no verdict.")
    assert words in capsys.readouterr().err
    assert result.table("gains").empty and result.table("ablation").loss.isna().all()
    assert not [name for name in result.metrics["headline"] if "Gain" in name]
    assert "clean" in plot_ablation(result.table("chunks")).axes[0].texts[0].get_text()


@pytest.mark.parametrize(("leaked", "scored"), [(0, 20), (1, 19), (20, 0)])
def test_only_the_clean_chunks_of_valid_bins_are_scored(text, tmp_path, leaked, scored):
    sources = text.base.stream.sources
    ids = np.random.default_rng(0).integers(5, 600, 20 * 16).astype("<u2")
    ids[: 16 * leaked] = sources["en"].read(1001, 16 * leaked)
    ids.tofile(tmp_path / "valid.bin")
    valid = {"en": open_tokens(tmp_path / "valid.bin")}
    found = StudyText(text.base, 20, valid)
    assert np.array_equal(found.held_out.ravel(), ids[len(ids) - 16 * scored :])
    assert [remark.split(" held")[0] for remark in found.remarks] == [f"{leaked} of 20"][:leaked]


@pytest.mark.parametrize("model", ["masked", "causal"])
def test_the_arms_of_a_seed_differ_only_in_their_memory(settings, text, model):
    arms = {name: make_job(settings.design(), text.data(3), model, name, 3, 4) for name in MEMORIES}
    losses = [job.loss(job.prepare(1)[0]).item() for job in arms.values()]
    assert losses == pytest.approx([losses[0]] * 3, abs=1e-6)
    assert memory_of(arms["none"].model) is None
    assert set(memory_of(arms["one_row"].model).layout.table_rows) == {1}
    assert arms["one_row"].trainable.keys() == arms["full"].trainable.keys()
    assert [len(times) for times in step_seconds(arms, [0, 2]).values()] == [2, 2, 2]


def test_only_steps_that_were_read_ahead_are_timed(settings, text, monkeypatch):
    """On a clock that moves only when a step has to wait for its batches, no time passes."""
    waits = []

    class Counting(Stepper):
        def run(self, step):
            waits.append(step not in self._ahead)
            return super().run(step)

    monkeypatch.setattr(jobs, "Stepper", partial(Counting, read_ahead=True))
    monkeypatch.setattr(jobs.time, "perf_counter", lambda: sum(waits))
    job = make_job(settings.design(), text.data(3), "causal", "full", 3, 10)
    assert step_seconds({"full": job}, [0, 4, 9]) == {"full": [0, 0, 0]}
    assert any(waits)


def test_held_out_text_is_whole_documents_that_are_never_trained_on(text):
    for number, source in enumerate(text.training.values()):
        rest = source.tokens.read(len(source), len(source.tokens) - len(source))
        assert rest[0] == 1
        chunks = rest[: len(rest) // 16 * 16].reshape(-1, 16).tolist()
        assert all(chunk in chunks for chunk in text.held_out[4 * number :][:4].tolist())
    for language, count in text.data(0).stream.counts.items():
        assert count * 16 <= len(text.training[language])
    with pytest.raises(InputError, match="Lower holdout_chunks"):
        StudyText(text.base, 10**6)


def test_documents_that_have_no_bos_are_held_out_whole_too(text):
    ids = np.random.default_rng(0).integers(5, 600, (107, 37))
    ids[:, -1] = text.base.vocabulary.specials.eos
    base = replace(text.base, stream=ChunkStream({"ar": ArrayTokens(ids.ravel())}, 16))
    assert len(StudyText(base, 2).training["ar"]) % 37 == 0


def test_a_plentiful_language_is_read_throughout(text):
    sources = {"ar": ArrayTokens(np.full(800, 5)), "en": ArrayTokens(np.arange(8000) // 16 + 6)}
    base = replace(text.base, stream=ChunkStream(sources, 16))
    data = StudyText(base, 2).data(0)
    firsts = np.concatenate([data.batch(step)[:, 0] for step in range(100)])
    assert np.mean(firsts == 5) == pytest.approx(0.5, abs=0.02)
    assert firsts.max() > 450 and len(set(firsts)) > 190


def test_collisions_match_a_count_by_hand_and_an_ideal_hash():
    ids = np.random.default_rng(0).integers(5, 200, 6000)
    layout = NGramLayout.build([2, 3], 2, 1, 1, 1)
    table = survey.count_collisions(ids, [layout])
    padded, rows = [1, 1, *ids.tolist()], ngram_row_indices(ids, layout).tolist()
    bigrams = {tuple(padded[t + 1 : t + 3]): rows[t][:2] for t in range(len(ids))}

    def shared(keys):
        return sum(n for n in Counter(keys).values() if n > 1) / len(bigrams)

    assert table.ngrams[0] == len(bigrams)
    by_head = [shared(row[head] for row in bigrams.values()) for head in range(2)]
    assert table.collided[0] == pytest.approx(np.mean(by_head))
    assert table.collided_in_all_heads[0] == shared(map(tuple, bigrams.values()))
    np.testing.assert_allclose(table.collided, table.ideal, atol=0.02)


def test_merges_are_counted_in_each_languages_own_text(text):
    tokenizer = text.base.tokenizer
    lower, upper, other = map(tokenizer.token_to_id, "aAb")
    canonical = np.arange(600)
    canonical[lower] = upper
    samples = {"en": np.array([lower, lower, upper, other]), "ar": np.array([lower, other])}
    counts = survey.count_merges(samples, canonical)
    assert counts[["ids", "canonical_ids"]].to_numpy().tolist() == [[3, 2], [2, 2], [600, 599]]
    listed = survey.merged_tokens(samples, canonical, tokenizer)
    assert listed.to_numpy().tolist() == [["en", upper, "a | A", 1]]


def runs(none, one_row, full, control_seconds=10.0):
    return pd.DataFrame(
        {"model": "causal", "budget": "time", "memory": memory, "seed": seed, "loss": loss}
        | {"seconds": 10.0 if memory == "full" else control_seconds, "tokens": 1000}
        for memory, losses in zip(MEMORIES, (none, one_row, full), strict=True)
        for seed, loss in enumerate(losses)
    )


@pytest.mark.parametrize(
    ("one_row", "full", "answer"),
    [
        ([5.0, 5.2, 5.4], [4.9, 5.11, 5.3], "Yes"),
        ([4.9, 5.1, 5.31], [4.9, 5.11, 5.3], "Inconclusive"),
        ([5.0, 5.2, 5.4], [4.7, 5.25, 5.3], "Inconclusive"),
        ([5.2, 5.4, 5.6], [5.1, 5.31, 5.5], "No"),
    ],
)
def test_the_conclusion_follows_the_numbers(one_row, full, answer):
    none = [5.0, 5.2, 5.4]
    table = runs(none, one_row, full)
    assert conclude(table, table, 0.5).startswith(f"{answer}: ")
    expected = ttest_rel(none, full).confidence_interval(0.975)  # For two comparisons
    assert gains(table, table).loc[0, ["low", "high"]].tolist() == pytest.approx(list(expected))


def test_an_arm_that_diverged_with_one_seed_gets_no_gain():
    table, chunks = noisy_study(np.random.default_rng(0), seeds=3)
    found = gains(table, chunks.query("not (memory == 'one_row' and seed == 1)"))
    assert found.gain.isna().tolist() == (found.control == "one_row").tolist()


def noisy_study(rng, seeds, effect=0.0, chunks=16):
    """Two models and budgets, where each arm is lucky on some chunks, and each run on all."""
    keys = product(["masked", "causal"], ["tokens", "time"], MEMORIES)
    parts = []
    for key in keys:
        losses = rng.normal(5, 0.1, chunks) + rng.normal(0, 0.01, (seeds, 1))
        losses -= effect * (key[2] == "full")
        parts += [(*key, *place, loss, 1) for place, loss in np.ndenumerate(losses)]
    names = ["model", "budget", "memory", "seed"]
    scores = pd.DataFrame(parts, columns=[*names, "chunk", "loss", "tokens"])
    return scores.groupby(names, as_index=False).loss.mean().assign(seconds=1.0), scores


def test_the_intervals_count_the_chunks_the_seeds_and_their_own_number():
    table, chunks = noisy_study(np.random.default_rng(0), seeds=5)
    found = gains(table, chunks).set_index(["model", "budget", "control"])
    losses = chunks.query("model == 'causal' and budget == 'time'")
    margins = []
    for source in ("seed", "chunk"):
        means = losses.pivot_table("loss", source, "memory")
        low, high = ttest_rel(means["none"], means["full"]).confidence_interval(1 - 0.05 / 8)
        margins.append((high - low) / 2)
    row = found.loc["causal", "time", "none"]
    assert row.high - row.gain == pytest.approx(np.hypot(*margins))
    assert (gains(*noisy_study(np.random.default_rng(0), 5, effect=0.3)).low > 0).all()


def test_an_arm_may_have_no_effect_in_one_model_alone():
    table, chunks = noisy_study(np.random.default_rng(0), seeds=3)
    parts = []
    for part in (table.assign(tokens=1), chunks):
        own = part.query("memory == 'full' and budget == 'tokens'").assign(memory="mine")
        parts.append(pd.concat([part, own.assign(loss=own.loss + (own.model == "masked"))]))
    masked, causal = sorted(re.findall("mine: .*", conclude(*parts, 1)))
    assert "worse" in masked and "no effect" in causal and "causal" in causal


def test_the_conclusion_names_what_weakens_it():
    table = runs([5.0], [5.0], [4.0], control_seconds=7.0)
    words = conclude(table, table, 3)
    assert "One seed" in words and "0.70 times" in words and "memorise" in words
    assert words.startswith("Inconclusive: one seed")


@pytest.mark.parametrize(
    ("causal", "masked", "expected"),
    [
        (0.3, 0.3, r"Yes: .* in every case tried\."),
        (0.3, 0, r"Yes, in part: [^,]* causal [^,]*"),
        (0.3, -0.3, r"Yes, in part: .* causal .*, and it does worse .* masked .*"),
        (0, -0.3, r"Inconclusive: [^,]*, and it does worse .* masked .*"),
    ],
)
def test_the_answer_names_the_cases_in_which_the_memory_helps_or_hurts(causal, masked, expected):
    first, second = (noisy_study(np.random.default_rng(1), 5, one) for one in (causal, masked))
    mixed = [
        pd.concat([one[one.model == "causal"], other[other.model == "masked"]]).assign(tokens=1)
        for one, other in zip(first, second, strict=True)
    ]
    assert re.fullmatch(expected, conclude(*mixed, 1).splitlines()[0])


@pytest.mark.parametrize(
    "change", [{"orders": []}, {"orders": [2, 2]}, {"seeds": 0}, {"seeds": []}, {"models": "big"}]
)
def test_bad_parameters_are_refused_by_name(change):
    with pytest.raises(InputError, match=next(iter(change))):
        NGramSettings(**change)


@pytest.mark.parametrize(
    "name",
    ["chunks_per_step", "seq_len", "hidden_size", "num_layers", "embedding_dim", "max_steps"],
)
def test_a_size_of_a_billion_is_refused_with_its_limit(name):
    with pytest.raises(InputError, match=rf"{name} .*(equal|1) to \d+"):
        NGramSettings(**{name: 10**9})


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"arms": {"a": {"order": [2]}}}, "'a': Unknown parameter 'order'. Did you mean 'orders'"),
        ({"arms": {"full": {}}}, "name is taken"),
        ({"arms": {"a": {"layer": 2}}}, "num_layers is 2"),
        ({"arms": {"a": {"recipe_options": {"mask_rate": 0.4}}}}, "causal model has no mask_rate"),
        ({"arms": {"a": {"edit": print}}}, "Pass it to run_ablation"),
        ({"arms": {"a": {}}, "budgets": "time"}, "Add tokens to budgets"),
    ],
)
def test_an_arm_that_could_not_count_is_refused(change, cause):
    with pytest.raises(InputError, match=cause):
        NGramSettings(**change)
