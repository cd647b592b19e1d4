"""A result is kept, marked or replaced as a whole, and says no more than its evidence."""

import os
import signal
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from nawah_lib import InputError, Method, load_data, run_pretraining
from nawah_lib.pretrain import PretrainJob
from nawah_lib.pretrain.lesson import TextTargets
from nawah_lib.runs import code
from nawah_lib.runs.errors import Stopped
from nawah_lib.stages.pretrain.data import find_leaks
from nawah_lib.stages.pretrain.job import make_job
from nawah_lib.stages.pretrain.results import _change_in_loss, conclusion, plot_runs
from nawah_lib.tokenizer.folder import load_tokenizer
from nawah_lib.training.checkpoints import list_checkpoints

WEIGHTS = "model/model.safetensors"


def files(folder, *parts):
    found = (path for part in parts for path in [folder / part, *(folder / part).rglob("*")])
    return {path: path.read_bytes() for path in found if path.is_file()}


def stop(settings, monkeypatch, number=signal.SIGINT, method=None):
    """Send a signal in the middle of the fifth step."""
    prepare = PretrainJob.prepare

    def signalling(job, step):
        if step == 4:
            os.kill(os.getpid(), number)
        return prepare(job, step)

    with monkeypatch.context() as patch, pytest.raises(Stopped, match="step 5 of .*saved"):
        patch.setattr(PretrainJob, "prepare", signalling)
        run_pretraining(settings, method)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_the_run_resumes_to_the_same_weights(tiny, number, monkeypatch, capsys):
    handler = signal.getsignal(number)
    stop(tiny, monkeypatch, number)
    assert signal.getsignal(number) is handler
    resumed = run_pretraining(tiny)
    assert "Resuming from step 5 of 9" in capsys.readouterr().out
    whole = run_pretraining(tiny.replace(run_dir=f"{tiny.run_dir}-whole"))
    for name in (WEIGHTS, "eval.csv", "heldout.csv"):
        assert resumed.outputs[name] == whole.outputs[name]


def test_force_keeps_the_old_result_until_the_new_one_is_whole(tiny, monkeypatch):
    first = run_pretraining(tiny)
    kept = ("model", "checkpoints", "tensorboard", "train.csv", "eval.csv", "manifest.json")
    before = files(tiny.folder, *kept)
    assert run_pretraining(tiny) == first
    with pytest.raises(InputError, match="training stopped"):
        run_pretraining(tiny.replace(learning_rate=1e30, force=True))
    with pytest.raises(InputError, match="needs GPU"):
        run_pretraining(tiny.replace(device="cuda:99", force=True))
    other = tiny.replace(max_steps=7, force=True)
    stop(other, monkeypatch)
    assert files(tiny.folder, *kept) == before and run_pretraining(tiny) == first
    assert run_pretraining(other).metrics["steps"] == 7
    assert [path.name[-1] for path in list_checkpoints(tiny.folder / "checkpoints")] == ["7", "6"]
    (old,) = Path(tiny.run_dir, "set-aside").iterdir()
    assert [*files(old, *kept).values()] == [*before.values()]
    assert not (tiny.folder / "replacement").exists()
    with pytest.raises(InputError, match="no longer holds this run's model"):
        first.model()


def test_force_keeps_an_unfinished_run_until_the_new_one_is_whole(tiny, monkeypatch):
    stop(tiny, monkeypatch)
    before = files(tiny.folder, "checkpoints", "train.csv")
    with pytest.raises(InputError, match="training stopped"):
        run_pretraining(tiny.replace(learning_rate=1e30, force=True))
    assert files(tiny.folder, "checkpoints", "train.csv") == before


def test_a_damaged_model_is_set_aside_and_made_again_from_its_checkpoint(tiny, capsys):
    first = run_pretraining(tiny)
    (tiny.folder / WEIGHTS).write_bytes(b"short")
    assert run_pretraining(tiny).outputs[WEIGHTS] == first.outputs[WEIGHTS]
    assert f"step {tiny.max_steps} of {tiny.max_steps}" in capsys.readouterr().out
    assert (tiny.folder / "../set-aside/04_pretrain" / WEIGHTS).read_bytes() == b"short"


@pytest.mark.parametrize("force", [False, True])
def test_under_other_code_a_run_resumes_marked_or_starts_again(tiny, force, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(code, "_IMPORTED", "earlier")
        stop(tiny, monkeypatch)
    result = run_pretraining(tiny.replace(force=force))
    assert ("Resuming from" in capsys.readouterr().out) != force
    assert ("made by other code" in result.mark()) != force


def test_a_second_learning_rate_joins_the_first_on_one_plot(tiny, capsys):
    run_pretraining(tiny.replace(run_dir=f"{tiny.run_dir}-beside", learning_rate=0.01))
    run_pretraining(tiny.replace(run_dir=f"{tiny.run_dir}-other-text", holdout_chunks=8))
    first = run_pretraining(tiny).table("eval")
    runs = run_pretraining(tiny.replace(learning_rate=0.001, force=True)).runs()
    labels = [f"learning_rate {rate}" for rate in (0.001, 0.002, 0.01)]
    assert [text.get_text() for text in plot_runs(runs).legends[0].texts] == labels
    assert runs[runs.run == labels[1]].loss.tolist() == first.loss.tolist()
    [why] = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Not on")]
    assert "-other-text" in why and "holdout_chunks" in why


def test_seeds_can_share_their_held_out_text(tiny):
    usual, same, other = (
        load_data(tiny.replace(**changes)).stream
        for changes in ({}, {"holdout_seed": 1234}, {"holdout_seed": 1234, "seed": 5})
    )
    assert np.array_equal(same.training, usual.training)
    assert np.array_equal(other.held_out, usual.held_out)
    assert sorted(other.trainable) == sorted(usual.trainable)
    assert not np.array_equal(other.training, usual.training)


def test_held_out_chunks_that_are_trained_on_are_left_out_of_the_score(tiny, tmp_path, capsys):
    arabic = np.fromfile(tiny.bins["ar"][0], "<u2")[:9001]  # The copy is at another alignment.
    np.tile(arabic, 3).tofile(tmp_path / "twice.bin")
    settings = tiny.replace(bins={**tiny.bins, "ar": tmp_path / "twice.bin"})
    result = run_pretraining(settings)
    stream = load_data(settings).stream
    english = stream.documents[stream.language_of(stream.held_out) == 1]
    assert set(result.table("heldout").chunk) == set(english) and 0 < len(english) < 16
    assert set(result.table("eval").language) == {"en"}
    words = f"{16 - len(english)} of 16 held-out chunks"
    assert words in capsys.readouterr().err and words in conclusion(result)


def test_leaked_chunks_are_left_out_of_the_similarity_too(tiny):
    data = load_data(settings := tiny.replace(recipe="embed"))
    leaked = frozenset(data.stream.by_language(data.stream.held_out)["ar"].tolist())
    job = make_job(settings, replace(data, leaked=leaked), 1)
    job.add_texts(TextTargets())
    assert leaked and list(job.texts.similarity()) == ["en"]


def test_held_out_chunks_of_short_documents_that_come_twice_leak(tiny, tmp_path):
    rng = np.random.default_rng(0)
    documents = rng.integers(5, 600, (800, 5))
    documents[:, 0], documents[:, -1] = 1, 2
    for copies, leaked in [(1, 0), (3, 16)]:
        rng.permutation(documents.repeat(copies, axis=0)).astype("<u2").tofile(tmp_path / "en.bin")
        settings = tiny.replace(bins={"en": tmp_path / "en.bin"})
        assert find_leaks(settings, load_data(settings)).count == leaked


def test_leaks_stand_in_the_headline_and_the_model_card(tiny, tmp_path, scoring):
    texts = pd.read_csv(tmp_path / "toy-test.csv").text.tolist()
    planted = load_tokenizer(tiny.tokenizer_dir).encode_batch([t.title() for t in texts[-5:]])
    english = np.fromfile(tiny.bins["en"][0], "<u2")[:9001]
    parts = [english, english[:4000], *(one.ids for one in planted)]
    np.concatenate(parts).astype("<u2").tofile(tmp_path / "en.bin")
    result = run_pretraining(tiny.replace(bins={"en": tmp_path / "en.bin"}, **scoring))
    settings = tiny.replace(bins={"en": tmp_path / "en.bin"})
    assert (leaked := find_leaks(settings, load_data(settings)).count)
    shares = {name: value for name, value in result.metrics["headline"].items() if "Share" in name}
    assert shares == {
        "Share of held-out text in training": pytest.approx(leaked / 16, abs=1e-3),
        "Share of test texts leaked: toy": 0.25,
    }
    card = (result.folder / "model/README.md").read_text("utf-8")
    assert f"{leaked} of 16 held-out chunks" in card and "5 of 20 test texts" in card


def test_each_chunks_loss_adds_up_to_the_held_out_loss(tiny):
    result = run_pretraining(tiny, Method(mask=lambda tokens, *_: (tokens, tokens)))
    chunks, whole = result.table("heldout"), result.table("eval").set_index(["step", "language"])
    assert set(chunks.step) == {0, 9} and not result.metrics["leaks"]
    for key, rows in chunks.groupby(["step", "language"]):
        mean = np.average(rows.loss, weights=rows.masked_tokens)
        assert mean == pytest.approx(whole.loss[key], abs=1e-5)
        assert rows.masked_tokens.mean() < 0.25 * tiny.seq_len  # Never the user's mask


@pytest.mark.parametrize(
    ("change", "noise", "words"),
    [(0.05, 1, "within chance"), (-1, 0.1, "fell from 7.22 to 6.22")],
)
def test_a_change_in_loss_is_a_finding_only_beyond_chance(change, noise, words):
    spread = noise * np.resize([1, -1], 20)
    losses = np.concatenate([np.full(20, 7.22), 7.22 + change + spread])
    chunks = pd.DataFrame({"step": np.repeat([0, 9], 20), "loss": losses, "masked_tokens": 5})
    assert words in _change_in_loss(chunks.groupby("step").mean(), chunks, 2)


@pytest.mark.parametrize("name", ["chunks_per_step", "micro_batch", "grad_accum", "seq_len"])
def test_an_absurd_size_is_refused_with_its_limit(tiny, name):
    with pytest.raises(InputError, match=f"{name} is 1000000000, but .* 1048576"):
        tiny.replace(**{name: 10**9})


def test_task_options_are_checked_with_the_plan(tiny):
    with pytest.raises(InputError, match="task_options: .*Did you mean 'epochs'"):
        tiny.replace(task_options={"epoch": 1}).check()


def test_num_heads_shapes_the_model_and_bits_per_byte_follow_the_loss(tiny):
    result = run_pretraining(tiny.replace(num_heads=2, recipe="reference", learning_rate=0.01))
    assert result.model().config.num_attention_heads == 2
    bits = result.table("eval").groupby("step").bits_per_byte.mean()
    assert 0 < bits.iloc[-1] < bits.iloc[0] < np.log2(600) * 1.1  # A token has a byte or more.
    with pytest.raises(InputError, match="num_heads"):
        tiny.replace(num_heads=3)
