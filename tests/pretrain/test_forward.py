"""A user's model or loss is quick, and gives what transformers' own forward pass gives."""

import copy
import shutil
from functools import partial

import pytest
import torch
from torch.nn.functional import cross_entropy

from nawah_lib import IGNORE, Method, bert, load_data, masked_logits, masked_loss
from nawah_lib.pretrain import PretrainJob, attention
from nawah_lib.pretrain.forward import QuickForward
from nawah_lib.stages.pretrain.job import make_job
from nawah_lib.training.loop import train
from tests.pretrain.test_method import hooked, other_class, smoothed

WIDE = {"hidden_size": 128, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def capped(settings, vocabulary):
    model = bert(settings, vocabulary)
    model.cls.register_forward_hook(lambda _, __, out: out - out.max() * model.training)
    return model


def batch_of(size):
    ids = torch.randint(5, size, (2, 64), generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids, "labels": torch.where(ids % 3 == 0, ids.roll(1), IGNORE)}


@pytest.mark.parametrize(
    ("build", "takes_head", "takes_attention"),
    [
        (hooked, True, True),
        (partial(other_class, "roberta", **WIDE), True, True),
        (partial(other_class, "roformer", **WIDE), True, True),
        (partial(other_class, "roformer", rotary_value=True, **WIDE), True, True),
        (partial(other_class, "modernbert", hidden_size=128, local_attention=8), True, True),
        (partial(other_class, "bert", is_decoder=True, **WIDE), True, False),
        (partial(other_class, "esm", **WIDE), False, False),  # It adds its bias after the layer.
        (capped, False, True),
    ],
)
def test_loss_gradients_and_logits_are_the_models_own(
    tiny, build, takes_head, takes_attention, monkeypatch
):
    model = build(tiny.replace(hidden_size=128), load_data(tiny).vocabulary).train()
    for parameter in model.parameters():  # Or attention is all but uniform.
        parameter.data += 0.05 * torch.randn_like(parameter)
    batch, kernel, calls = batch_of(600), attention._call, []
    monkeypatch.setattr(attention, "_call", lambda *given: calls.append(kernel(*given)))
    own = model(**batch)
    expected = torch.autograd.grad(own.loss, [*model.parameters()][:1])
    quick = QuickForward(model, True, None)
    with quick.running():
        ours, picked = model(**batch), masked_logits(model, batch)
    assert quick.serves(model) == takes_head
    assert bool(calls) == (takes_attention and attention.runs_native(torch.float32, 64, 64))
    close = partial(torch.testing.assert_close, rtol=1e-3, atol=1e-4)
    close((ours.loss, ours.logits, ours["logits"], ours[1]), (own.loss, *[own.logits] * 3))
    close(picked, own.logits[batch["labels"] != IGNORE])
    close(torch.autograd.grad(ours.loss, [*model.parameters()][:1]), expected)
    close(copy.deepcopy(model)(**batch).logits, own.logits)


@pytest.fixture
def large(tiny):
    """Generated ids of a vocabulary of 32,000, over which the softmax is sampled."""
    return tiny.replace(bench=1, bins={}, chunks_per_step=2, precision="fp32")


def first_step(settings, method=None):
    job = make_job(settings, load_data(settings), 10, method=method)
    loss = sum(job.backward(job.loss(batch)) for batch in job.batches(0))
    return job, loss, [p.grad for p in job.model.parameters()]


@pytest.mark.parametrize(
    "method",
    [Method(model=lambda *given: bert(*given)), Method(loss=lambda m, b: m(**b).loss)],
    ids=["model", "loss"],
)
def test_a_users_function_keeps_the_sampled_softmax(large, method):
    (_, *default), (job, *own) = first_step(large), first_step(large, method)
    assert not job.fused and not job.left_out and "candidates" in job.prepare(0)[0]
    torch.testing.assert_close(own, default, rtol=1e-3, atol=1e-6)


def shifted(model, batch):
    batch["labels"][batch["labels"] != IGNORE] = 31_999
    return masked_loss(model, batch)


def shifted_by_hand(model, batch):
    logits = model(**batch).logits
    assert logits.shape == (2, 32, 32_000)
    labels = torch.where(batch["labels"] != IGNORE, 31_999, IGNORE)
    return cross_entropy(logits.flatten(0, 1), labels.flatten())


def test_a_loss_that_reads_all_logits_or_changes_the_labels_gets_the_whole_softmax(large):
    (one, *changed), (other, *by_hand) = (
        first_step(large, Method(loss=f)) for f in (shifted, shifted_by_hand)
    )
    assert one.left_out == other.left_out == {"sampled_softmax_fraction": 0.0}
    torch.testing.assert_close(changed, by_hand, rtol=1e-3, atol=1e-6)


def test_a_run_that_began_with_all_logits_resumes_with_them(large, tmp_path):
    data, method = load_data(large), Method(model=hooked)

    def job(plain):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            given = hooked(large, data.vocabulary), data, large.chosen_recipe, method, 3
            return PretrainJob(
                *given, seed=0, micro_batch=2, device=torch.device("cpu"), plain=plain
            )

    train(whole := job(True), checkpoints=tmp_path, save_steps=1, label=None)
    shutil.rmtree(tmp_path / "step-00000003")
    train(resumed := job(False), checkpoints=tmp_path, label=None)
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
    assert resumed.left_out == whole.left_out == {"sampled_softmax_fraction": 0.0}


@pytest.mark.release
@pytest.mark.parametrize(
    "method", [Method(model=hooked), Method(loss=smoothed)], ids=["model", "loss"]
)
def test_a_compiled_run_builds_no_graph_after_its_first_step(tiny, method, monkeypatch):
    graphs, compile_ = [], torch.compile
    backend = lambda graph, _: graphs.append(graph) or graph  # noqa: E731
    monkeypatch.setattr(torch, "compile", partial(compile_, backend=backend))
    torch.compiler.reset()
    settings = tiny.replace(num_layers=1, precision="fp32")
    eager, compiled = (
        make_job(settings.replace(compile=on), load_data(tiny), 9, method=method)
        for on in (False, True)
    )
    counts = []
    for step in range(3):
        ours, expected = (job.step(step)["loss"].item() for job in (compiled, eager))
        assert ours == pytest.approx(expected, rel=1e-4)
        counts.append(len(graphs))
    assert counts[0] == counts[-1] > 0
