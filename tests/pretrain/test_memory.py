import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from nawah_lib.ngram import load_memory_model
from nawah_lib.ngram.files import TABLE_FILES
from nawah_lib.pretrain.data import Data
from nawah_lib.pretrain.saved import save_model
from nawah_lib.stages.pretrain.data import make_data, open_bins
from nawah_lib.stages.pretrain.job import make_job
from nawah_lib.stages.pretrain.stage import run_pretraining
from nawah_lib.training.blocked import IGNORE
from nawah_lib.training.loop import train


@pytest.fixture
def settings(tiny):
    memory = {"ngram_heads_per_order": 1, "ngram_table_rows": 10, "ngram_embedding_dim": 4}
    return tiny.replace(ngram_memory=True, **memory)


def new_job(settings):
    return make_job(settings, make_data(settings, open_bins(settings)), settings.max_steps)


def saved(settings):
    names = ["model.safetensors", *TABLE_FILES]
    return {name: load_file(settings.folder / "model" / name) for name in names}


def test_no_masked_token_changes_a_training_prediction(settings, monkeypatch):
    job = new_job(settings)
    torch.from_numpy(job.memory.store.tables).normal_()
    torch.nn.init.normal_(job.memory.layer.convolution)
    tokens = job.data.stream.step(0, settings.chunks_per_step)

    def predict(text):
        monkeypatch.setattr(Data, "checked", lambda *_: text)
        (batch,) = job.prepare(0)
        return batch, job.predictions(batch)

    batch, predictions = predict(tokens)
    masked = (batch["ids"] == job.data.vocabulary.specials.mask).numpy()
    other_batch, other = predict(np.where(masked, 5 + (tokens + 7) % 500, tokens))
    assert masked.sum() > 20 and not torch.equal(other_batch["labels"], batch["labels"])
    assert torch.equal(other, predictions)
    job.memory.store.tables[:] = 0
    assert not torch.allclose(predict(tokens)[1], predictions, atol=1e-3)


def test_the_saved_model_predicts_as_the_trained_one(settings, tmp_path):
    job = new_job(settings)
    train(job, label=None)
    save_model(job, tmp_path / "model")
    ids = job.data.stream.step(0, 2)
    labels = np.where(np.arange(ids.shape[1]) % 3 == 0, ids, IGNORE)
    logits = load_memory_model(tmp_path / "model")(torch.from_numpy(ids)).logits
    with torch.no_grad():
        torch.testing.assert_close(logits[labels != IGNORE], job.logits(ids, labels))
    assert np.count_nonzero(job.memory.store.tables.any(1)) > 1000


def test_resuming_from_the_three_files_is_exact_also_in_mapped_files(settings, interrupt):
    whole = settings.replace(run_dir=f"{settings.run_dir}-whole")
    run_pretraining(whole)
    interrupt(settings)
    checkpoint = settings.folder / "checkpoints/step-00000003"
    assert {path.name for path in checkpoint.iterdir()} >= set(TABLE_FILES)
    run_pretraining(settings.replace(ngram_mapped=True))
    torch.testing.assert_close(saved(settings), saved(whole), rtol=0, atol=0)


@pytest.mark.release
def test_two_processes_equal_one(settings):
    one = settings.replace(recipe="reference", micro_batch=2)
    two = one.replace(run_dir=f"{one.run_dir}-two", nproc=2)
    run_pretraining(one)
    run_pretraining(two)
    torch.testing.assert_close(saved(two), saved(one), rtol=1e-3, atol=1e-4)
    # Adam hides the gradients' scale, but its second moment does not.
    moments = [saved(run)["ngram_optimizer.safetensors"]["second_moment"] for run in (one, two)]
    assert moments[0].sum() > 0
    torch.testing.assert_close(*moments, rtol=1e-3, atol=1e-4 * moments[0].mean().item())
