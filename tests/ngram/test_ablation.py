from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import ttest_rel

from nawah_lib.ngram import NGramLayout, load_memory_model, memory_of, ngram_row_indices, survey
from nawah_lib.ngram.files import TABLE_FILES
from nawah_lib.runs.csvfile import read_csv
from nawah_lib.runs.errors import InputError
from nawah_lib.stages.bins.settings import BinsSettings
from nawah_lib.stages.bins.stage import build_bins
from nawah_lib.stages.ngram import ablation as arms
from nawah_lib.stages.ngram.ablation import StudyText
from nawah_lib.stages.ngram.results import MEMORIES, compare, conclude
from nawah_lib.stages.ngram.settings import NGramSettings
from nawah_lib.stages.ngram.stage import run_ablation
from nawah_lib.stages.pretrain.data import open_bins
from nawah_lib.stages.tokenizer.settings import TokenizerSettings
from nawah_lib.stages.tokenizer.stage import build_tokenizer
from nawah_lib.tokenizer.folder import load_tokenizer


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
    return StudyText(settings, open_bins(settings.pretraining(0)), {})


def test_the_stage_resumes_and_gives_the_controls_the_memorys_time(settings, text, monkeypatch):
    seconds = {"none": [2.0], "one_row": [2.4], "full": [3.0]}
    monkeypatch.setattr(arms, "step_seconds", lambda *_: seconds)
    started, train = [], arms.train

    def train_until_killed(job, label):
        started.append(job.steps)
        return 1 / 0 if len(started) == 7 else train(job, label=label)

    monkeypatch.setattr(arms, "train", train_until_killed)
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
    with pytest.raises(InputError, match="force"):
        run_ablation(settings.replace(max_steps=5))


@pytest.mark.parametrize("model", ["masked", "causal"])
def test_the_arms_of_a_seed_differ_only_in_their_memory(settings, text, model):
    jobs = {name: arms.make_job(settings, text.data(3), model, name, 3, 4) for name in MEMORIES}
    losses = [job.loss(job.prepare(1)[0]).item() for job in jobs.values()]
    assert losses == pytest.approx([losses[0]] * 3, abs=1e-6)
    assert memory_of(jobs["none"].model) is None
    assert set(memory_of(jobs["one_row"].model).layout.table_rows) == {1}
    assert jobs["one_row"].trainable.keys() == jobs["full"].trainable.keys()
    assert [len(times) for times in arms.step_seconds(jobs, [0, 2]).values()] == [2, 2, 2]


def test_held_out_text_is_whole_documents_that_are_never_trained_on(settings, text):
    for number, source in enumerate(text.training.values()):
        rest = source.tokens.read(len(source), len(source.tokens) - len(source))
        assert rest[0] == 1
        chunks = rest[: len(rest) // 16 * 16].reshape(-1, 16).tolist()
        assert all(chunk in chunks for chunk in text.held_out[4 * number :][:4].tolist())
    for language, count in text.data(0).stream.counts.items():
        assert count * 16 <= len(text.training[language])
    with pytest.raises(InputError, match="Lower holdout_chunks"):
        StudyText(settings.replace(holdout_chunks=10**6), open_bins(settings.pretraining(0)), {})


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
    tokenizer = load_tokenizer(text.base.tokenizer_dir)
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
    ("one_row", "full", "words"),
    [
        ([5.0, 5.2, 5.4], [4.9, 5.11, 5.3], "beats both controls, by at least 0.05"),
        ([4.92, 5.12, 5.32], [4.9, 5.101, 5.3], "but by less than 0.05"),
        ([4.9, 5.1, 5.31], [4.9, 5.11, 5.3], "a null result"),
        ([5.0, 5.2, 5.4], [4.7, 5.25, 5.3], "a null result"),
        ([5.2, 5.4, 5.6], [5.1, 5.31, 5.5], "worse than no memory."),
    ],
)
def test_the_conclusion_follows_the_numbers(one_row, full, words):
    none = [5.0, 5.2, 5.4]
    assert words in conclude(runs(none, one_row, full), 0.5)
    interval = compare(runs(none, one_row, full)).loc[0, ["low", "high"]].tolist()
    assert interval == pytest.approx(list(ttest_rel(none, full).confidence_interval()))


def test_the_conclusion_names_what_weakens_it():
    words = conclude(runs([5.0], [5.0], [4.0], control_seconds=7.0), 3)
    assert "one seed cannot" in words and "no fair comparison" in words and "by heart" in words


@pytest.mark.parametrize(
    "change", [{"orders": []}, {"orders": [2, 2]}, {"seeds": 0}, {"seeds": []}, {"models": "big"}]
)
def test_bad_parameters_are_refused_by_name(change):
    with pytest.raises(InputError, match=next(iter(change))):
        NGramSettings(**change)
