from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import BertForMaskedLM

from nawah_lib.pretrain import attention, train_step
from nawah_lib.pretrain.data import Vocabulary
from nawah_lib.pretrain.fused import VocabularySampler, gather_labels
from nawah_lib.pretrain.model import build_model
from nawah_lib.pretrain.recipes import FAST, REFERENCE
from nawah_lib.stages.pretrain.data import make_data, open_bins
from nawah_lib.stages.pretrain.job import make_job
from nawah_lib.training.loop import Stepper, train

EXACT = replace(FAST, sampled_softmax_fraction=0, short_sequence_fraction=0)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


def job_for(settings, recipe=EXACT, **changes):
    settings = settings.replace(**changes)
    return make_job(settings, make_data(settings, open_bins(settings)), 100, recipe)


def gradients(model):
    return torch.cat([p.grad.flatten().cpu() for p in model.parameters()])


def our_step(job):
    total = 0.0
    for batch in job.prepare(0):
        loss = job.loss(
            {k: v.to(job.device) if torch.is_tensor(v) else v for k, v in batch.items()}
        )
        loss.backward()
        total += loss.item()
    return total, gradients(job.model)


def stock_step(job):
    """The whole step in one call of transformers' own forward pass."""
    stock = BertForMaskedLM(job.network.config).eval()
    stock.load_state_dict(job.network.state_dict())
    batches = job.prepare(0)
    labels = []
    for batch in batches:
        at_positions = torch.full((batch["positions"].numel(),), -100)
        at_positions[batch["rows"]] = batch["labels"]
        blank = torch.full_like(batch["ids"], -100)
        labels.append(blank.scatter(1, batch["positions"], at_positions.view(len(blank), -1)))
    ids = torch.cat([batch["ids"] for batch in batches])
    places = torch.arange(ids.numel()).view_as(ids) % job.data.stream.length
    loss = stock(ids, labels=torch.cat(labels), position_ids=places).loss
    loss.backward()
    return loss.item(), gradients(stock)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("recipe", [REFERENCE, EXACT, replace(EXACT, short_sequence_fraction=0.5)])
@pytest.mark.parametrize("micro_batch", [1, 4])
def test_loss_and_gradients_equal_stock_berts(tiny, recipe, micro_batch, device):
    shape = {"hidden_size": 128, "seq_len": 256, "chunks_per_step": 4, "micro_batch": micro_batch}
    job = job_for(tiny, recipe, precision="fp32", device=device, **shape)
    job.model.eval()
    torch.set_float32_matmul_precision("highest")
    (loss, ours), (expected, theirs) = our_step(job), stock_step(job)
    assert loss == pytest.approx(expected, rel=1e-5)
    torch.testing.assert_close(ours, theirs, atol=2e-6, rtol=1e-3)


@pytest.mark.parametrize("device", DEVICES)
def test_bfloat16_stays_close_to_stock_bert(tiny, device):
    job = job_for(tiny, precision="bf16", hidden_size=128, seq_len=64, device=device)
    (loss, ours), (expected, theirs) = our_step(job), stock_step(job)
    assert loss == pytest.approx(expected, rel=2e-3)
    assert (ours - theirs).norm() < 0.03 * theirs.norm()


def test_dropout_is_where_stock_bert_has_it(tiny, monkeypatch):
    job, seen = job_for(tiny, REFERENCE), []
    attend, drop = attention._torch_attention, torch._VF.dropout
    monkeypatch.setattr(attention, "_torch_attention", lambda *a: seen.append(a[3]) or attend(*a))
    monkeypatch.setattr(
        torch._VF, "dropout", lambda *a: seen.append(a[1] * a[2]) or drop(*a), False
    )
    job.model.train()
    job.loss(job.prepare(0)[0])
    assert seen == [0.1] * (1 + 3 * 2)


def test_the_reference_optimiser_is_transformers_own(tiny):
    from transformers.trainer_pt_utils import get_parameter_names

    job = job_for(tiny, REFERENCE)
    groups = [group for optimizer in job.optimizers for group in optimizer.param_groups]
    decayed = set(get_parameter_names(job.network, [torch.nn.LayerNorm], ["bias"]))
    decay = {id(p): group["weight_decay"] for group in groups for p in group["params"]}
    for name, parameter in job.network.named_parameters():
        assert decay[id(parameter)] == (0.1 if name in decayed else 0), name
    assert {(g["lr"], g["betas"], g["fused"]) for g in groups} == {(6e-4, (0.9, 0.95), True)}
    assert not job.bf16


def test_the_reference_model_has_5993600_parameters():
    assert build_model(Vocabulary(32_000), 128, 8, 128, 0.1).num_parameters() == 5_993_600


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_step_with_no_masked_token_gives_no_nan(tiny, precision):
    job = job_for(tiny, replace(FAST, mask_rate=0.0, sampled_softmax_ids=50), precision=precision)
    with Stepper(job) as stepper:
        assert stepper.run(0) == 0
    assert all(parameter.isfinite().all() for parameter in job.model.parameters())


def test_masks_depend_on_the_place_in_the_stream_alone(tiny):
    def ids(step, **changes):
        return torch.cat([batch["ids"] for batch in job_for(tiny, **changes).prepare(step)])

    assert ids(3).equal(ids(3, micro_batch=2)) and not ids(3).equal(ids(3, seed=1))


def test_the_public_step_is_the_one_that_trains(tiny):
    """By hand and with no loop, it gives what `train` gives, and what plain torch does."""
    ours, looped, plain = (job_for(tiny, REFERENCE, precision="fp32") for _ in range(3))
    for job in (ours, looped, plain):
        job.steps, job.recipe = 3, replace(job.recipe, warmup_steps=0)
    losses = [train_step(ours, step)["loss"].item() for step in range(3)]
    assert losses == [row["loss"] for row in train(looped, label=None).rows()]
    for step, factor in enumerate([1, 0.75, 0.25]):  # Half a cosine
        for batch in plain.batches(step):
            plain.loss(batch).backward()
        assert torch.nn.utils.clip_grad_norm_(plain.model.parameters(), 1.0) > 1
        for group in plain.optimizers[0].param_groups:
            group["lr"] = 6e-4 * factor
        plain.optimizers[0].step()
    torch.testing.assert_close(ours.model.state_dict(), looped.model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(ours.model.state_dict(), plain.model.state_dict())


def test_new_heads_look_at_their_neighbours(tiny):
    model = job_for(tiny, hidden_size=128).network.eval()
    model.set_attn_implementation("eager")
    ids = torch.randint(5, 600, (1, 512), generator=torch.Generator().manual_seed(0))
    first = model(ids, output_attentions=True).attentions[0][0]
    assert first[0].diagonal(-1).mean() > 0.3 and first[1].diagonal(1).mean() > 0.3


def test_the_sinusoids_are_held_for_half_of_the_run_and_then_set_free(tiny):
    job = make_job(tiny, make_data(tiny, open_bins(tiny)), 6)
    embeddings, width = job.network.bert.embeddings, tiny.hidden_size // 4
    words, places = embeddings.word_embeddings.weight, embeddings.position_embeddings.weight
    start = places.detach().clone()
    with Stepper(job) as stepper:
        for step in range(job.steps):
            stepper.run(step)
            held = step < job.steps // 2
            assert torch.equal(places[:, :width], start[:, :width]) == held
            assert bool(words[:, :width].any()) != held and places[:, width:].any()


def test_the_sampled_softmax_estimates_the_full_sum():
    rng = np.random.default_rng(0)
    frequencies = 1 / np.arange(1, 3001)
    sampler, values = VocabularySampler(frequencies, 200), frequencies * rng.lognormal(size=3000)
    labels, sums = np.array([2999, -100, 7]), []
    for _ in range(400):
        candidates, shifts, places = sampler.draw(labels, rng)
        assert candidates[places[[0, 2]]].tolist() == [2999, 7] and places[1] == -100
        sums.append((values[candidates] * np.exp(shifts)).sum())
    assert np.mean(sums) == pytest.approx(values.sum(), rel=0.01)


def test_held_out_loss_is_stock_berts(tiny, monkeypatch):
    monkeypatch.setattr("nawah_lib.pretrain.heldout._bits_per_byte", lambda *_: None)
    job = job_for(tiny)
    job.model.eval()
    seen, logits = [], job.logits
    job.logits = lambda ids, labels: seen.append((ids, labels)) or logits(ids, labels)
    rows = job.evaluate()
    assert [row["language"] for row in rows] == ["ar", "en"] and rows == job.evaluate()
    for row, (ids, labels) in zip(rows, seen, strict=False):
        stock = job.network(torch.from_numpy(ids), labels=torch.from_numpy(labels))
        assert row["loss"] == pytest.approx(stock.loss.item(), rel=1e-5)
        assert row["masked_tokens"] == len(gather_labels(ids, labels)["labels"])


@needs_gpu
def test_a_compiled_cuda_step_never_waits_and_learns(tiny):
    job = job_for(tiny, device="cuda", compile=True, hidden_size=128)
    with Stepper(job) as stepper:
        for step in range(3):  # The graphs are warmed up, and then recorded.
            stepper.run(step)
        torch.cuda.set_sync_debug_mode("error")
        try:
            stepper.run(3)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    losses = [row[1] for row in train(job).steps]
    assert np.mean(losses[-10:]) < np.mean(losses[:10])
