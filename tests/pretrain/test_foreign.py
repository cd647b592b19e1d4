"""Someone else's BERT: a Trainer's checkpoint, held-out loss, and the way to the reference."""

import json
import shutil

import numpy as np
import pytest
import torch
from transformers import AutoModelForMaskedLM, AutoTokenizer, Trainer, TrainingArguments

from nawah_lib import InputError, load_data, mask_tokens, run_pretraining
from nawah_lib.corpus.read import documents
from nawah_lib.corpus.sample import sample_corpora, sample_tasks
from nawah_lib.pretrain.data import Data, Vocabulary
from nawah_lib.pretrain.model import build_model
from nawah_lib.runs.csvfile import read_csv
from nawah_lib.tokenizer.folder import special_ids


@pytest.fixture
def checkpoint(tiny):
    """A real Trainer's checkpoint at step 4 of 9, with no tokenizer, where a run keeps its own."""
    data = load_data(tiny.replace(sampling="start"))
    arguments = TrainingArguments(
        tiny.folder / "checkpoints", max_steps=9, save_steps=4, use_cpu=True, report_to=[]
    )
    rows = [{"input_ids": row, "labels": row} for row in data.batch(0)]
    Trainer(build_model(data.vocabulary, 32, 2, 32, 0.1), arguments, train_dataset=rows).train()
    for later in ("checkpoint-8", "checkpoint-9"):
        shutil.rmtree(tiny.folder / "checkpoints" / later)
    return tiny.folder / "checkpoints/checkpoint-4"


def test_a_trainers_checkpoint_gives_its_weights_and_if_asked_its_place(
    tiny, checkpoint, capsys, monkeypatch
):
    tiny, seen, batch = tiny.replace(recipe="reference", sampling="start"), [], Data.batch

    def noting(data, step):
        if data.chunks_per_step == tiny.chunks_per_step:  # Not in the dry step
            seen.append(batch(data, step).tolist())
        return batch(data, step)

    monkeypatch.setattr(Data, "batch", noting)
    whole = run_pretraining(tiny).table("train")
    assert f"{checkpoint} is a checkpoint of transformers' Trainer" in capsys.readouterr().err
    stream = seen[-9:]

    start = tiny.replace(init_from=checkpoint, force=True, sampling="auto")
    weights = run_pretraining(start.replace(learning_rate=1e-12, max_steps=1)).model().state_dict()
    for name, tensor in AutoModelForMaskedLM.from_pretrained(checkpoint).state_dict().items():
        torch.testing.assert_close(weights[name], tensor)

    seen.clear()
    result = run_pretraining(start.replace(keep_step=True))
    assert "Resuming from step 4 of 9" in capsys.readouterr().out and seen == stream[4:]
    taken = result.table("train")[["step", "lr"]]
    assert taken.equals(whole[["step", "lr"]][4:].reset_index(drop=True))
    assert (
        result.metrics["tokens"] == 5 * 8 * 32 and "at its step 4" in result.metrics["lineage"][0]
    )
    assert result.table("heldout").step.unique().tolist() == [4, 9]
    assert result.fill("The <mask> sea").shape[0] == 5 and (checkpoint / "optimizer.pt").exists()

    shutil.rmtree(tiny.folder / "checkpoints/step-00000009")
    (tiny.folder / "manifest.json").unlink()
    again = run_pretraining(start.replace(keep_step=True, force=False))
    assert "from step 6" in capsys.readouterr().out
    assert again.table("train").loss.tolist() == result.table("train").loss.tolist()


def test_a_place_that_cannot_be_kept_is_refused(tiny, checkpoint, foreign_model, capsys):
    start = tiny.replace(init_from=checkpoint, keep_step=True)
    for changes, words in [
        ({"max_steps": 4}, "is at step 4 of 9"),
        ({"max_minutes": 1}, "needs max_steps"),
        ({"init_from": ""}, "needs a Trainer's checkpoint"),
        ({"init_from": foreign_model}, "no step can be read"),
    ]:
        with pytest.raises(InputError, match=words):
            run_pretraining(start.replace(**changes))
    run_pretraining(start.replace(max_steps=5))
    assert "planned 9 steps and this run has 5" in capsys.readouterr().err
    config = json.loads((checkpoint / "config.json").read_text()) | {"vocab_size": 30_000}
    (checkpoint / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="has no tokenizer, and 30,000 ids"):
        load_data(start)


def test_any_masked_models_held_out_loss_is_its_own_loss(foreign_model, nawah, tmp_path):
    texts = list(documents(sample_corpora()["en"]))[:6]
    (tmp_path / "text.txt").write_text("\n".join(texts), encoding="utf-8")
    command = ["evaluate", foreign_model, "--text", f"news={tmp_path}/text.txt", "--out", tmp_path]
    printed = nawah(*command, "--max-length", 48)
    (row,) = read_csv(tmp_path / "loss.csv").itertuples()
    assert str(round(row.loss, 3)) in printed and row.loss_low < row.loss
    assert not (tmp_path / "downstream.csv").exists()

    tokenizer = AutoTokenizer.from_pretrained(foreign_model)
    inner = tokenizer(texts, add_special_tokens=False).input_ids
    cls, sep, pad = tokenizer.cls_token_id, tokenizer.sep_token_id, tokenizer.pad_token_id
    windows = [[cls, *ids[at : at + 46], sep] for ids in inner for at in range(0, len(ids), 46)]
    ids = np.array([one + [pad] * (48 - len(one)) for one in windows])
    vocabulary = Vocabulary(len(tokenizer), special_ids(foreign_model))
    masked = mask_tokens(ids, 0.15, vocabulary, np.random.default_rng(1234))
    corrupted, labels = map(torch.from_numpy, masked)
    model = AutoModelForMaskedLM.from_pretrained(foreign_model)
    loss = model(corrupted, torch.from_numpy(ids != pad), labels=labels).loss.item()
    assert (row.loss, row.masked_tokens) == (pytest.approx(loss, abs=1e-5), (labels != -100).sum())
    assert "only its first" in nawah(*command, "--text-words", 10)
    assert "--epochs is for tasks" in nawah(*command, "--epochs", 2, status=1)


def test_held_out_loss_notices_trained_text_and_an_untrained_head(tiny, nawah, tmp_path):
    seen, fresh = sample_tasks()[2:]
    texts = ["--text", f"seen={seen}", f"fresh={fresh}", "--out", tmp_path, "--text-words", 500]
    printed = nawah("evaluate", run_pretraining(tiny).folder / "model", *texts)
    assert read_csv(tmp_path / "loss.csv").leaked_share.tolist() == [1, 0]
    assert "leaked_share" in printed
    alone = {"recipe": "embed", "recipe_options": {"masked_weight": 0}}
    taught = run_pretraining(tiny.replace(max_steps=1, force=True, **alone))
    assert "no trained masked" in nawah("evaluate", taught.folder / "model", *texts, status=1)


def test_a_bench_and_its_error_name_the_way_to_the_reference(nawah, tmp_path):
    bench = ["pretrain", "--run-dir", tmp_path, "--bench"]
    assert "--profile full" in nawah(*bench, 20, "--micro-batch", 16, "--grad-accum", 8, status=1)
    assert "--profile full" in nawah(*bench, 1, "--chunks-per-step", 1, "--seq-len", 16)
