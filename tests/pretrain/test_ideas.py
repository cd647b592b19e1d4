"""The ideas of docs/experiments.md, each run as a cell, reach the weights or the log."""

import random
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

import nbformat
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from nawah_lib import IGNORE, InputError, Method, bert, load_data, run_pretraining, train_step
from nawah_lib.pretrain import Checked
from nawah_lib.stages.pretrain.job import dry_step, make_job
from nawah_lib.training.checkpoints import check_storable
from nawah_lib.training.loop import train

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/experiments.md").read_text("utf-8")
CELLS = dict(re.findall(r"### ([^\n]+)\n(?:(?!###).)*?```python\n(.*?)```", PAGE, re.DOTALL))
ELECTRA = nbformat.read(ROOT / "notebooks/examples/electra.ipynb", 4)
IMPORTS = "\n".join(
    one.source.partition("if corpora:")[0] for one in ELECTRA.cells if "import " in one.source
)
CELLS["ELECTRA"] = next(one.source for one in ELECTRA.cells if "def electra" in one.source)


def method_of(idea):
    assert len(CELLS[idea].splitlines()) <= 20
    names = {"__name__": "__main__", "detection_weight": 50.0}
    exec(IMPORTS * (idea == "ELECTRA") + CELLS[idea], names)
    return names["method"]


@pytest.fixture
def settings(tiny):
    return tiny.replace(max_steps=6, micro_batch=4, precision="fp32", holdout_chunks=4)


def weights(result):
    return load_file(result.folder / "model/model.safetensors")


def job_for(settings, method=None):
    return make_job(settings, load_data(settings), settings.max_steps, method=method)


def table(job):
    return job.network.get_input_embeddings().weight.detach().clone()


def check_schedule(result, settings):
    expected = [min((step + 1) / 4, (4 / (step + 1)) ** 0.5) for step in range(6)]
    peak = result.metrics["learning_rate"]
    assert list(result.table("train").lr) == pytest.approx([peak * x for x in expected])
    # torch's own scheduler, on a job that is stepped by hand
    job = job_for(settings)
    schedulers = [
        torch.optim.lr_scheduler.LambdaLR(o, [*expected, 0].__getitem__) for o in job.optimizers
    ]
    for step in range(6):
        for batch in job.batches(step):
            job.backward(job.loss(batch))
        job.update(step)
        for scheduler in schedulers:
            scheduler.step()
    torch.testing.assert_close(result.model().get_input_embeddings().weight, table(job), **CLOSE)


def check_curriculum(result, settings):
    rarity = result.table("train").rarity
    assert rarity.is_monotonic_increasing and rarity.nunique() == 6
    train(usual := job_for(settings), label=None)
    assert (result.model().get_input_embeddings().weight - table(usual)).abs().mean() > 1e-4


def check_average(result, settings):
    job, average = job_for(settings), None
    job.model.train()
    for step in range(6):
        train_step(job, step)
        average = table(job) if average is None else 0.9 * average + 0.1 * table(job)
    saved = result.model().get_input_embeddings().weight
    torch.testing.assert_close(saved, average, **CLOSE)
    assert (saved - table(job)).abs().mean() > 1e-4


def check_entropy(result, settings):
    rows = result.table("eval")
    model = transformers.AutoModel.from_pretrained(
        result.folder / "model", attn_implementation="eager"
    )
    ids = torch.arange(5, 5 + 4 * 32).view(4, 32)
    shares = torch.stack(model(ids, output_attentions=True).attentions)
    expected = torch.distributions.Categorical(shares).entropy().mean().item()
    assert rows.attention_entropy.iloc[-1] == pytest.approx(expected, rel=1e-4)
    assert rows.attention_entropy.nunique() == rows.step.nunique() == 3


def check_electra(result, settings):
    log = result.table("train")
    np.testing.assert_allclose(log.loss, log.generator + 50 * log.discriminator, rtol=1e-5)
    assert log.discriminator.iloc[-1] < log.discriminator[0]
    loaded, report = transformers.AutoModelForPreTraining.from_pretrained(
        result.folder / "model", output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"]
    assert type(loaded) is type(result.model()) is transformers.ElectraForPreTraining
    assert result.metrics["parameters"] == loaded.num_parameters() and result.metrics["stock"]
    assert f"{loaded.num_parameters():,}" in (result.folder / "model/README.md").read_text()
    assert not result.has_masked_head and "neighbour_heads" in result.metrics["left_out"]


CLOSE = {"rtol": 1e-3, "atol": 1e-4}
CHECKS = {
    "A schedule": check_schedule,
    "A curriculum": check_curriculum,
    "An average of the weights": check_average,
    "Attention entropy": check_entropy,
    "ELECTRA": check_electra,
}


@pytest.mark.parametrize("idea", CHECKS)
def test_an_idea_counts_and_resumes_to_the_same_bits(idea, settings, interrupt):
    whole = run_pretraining(settings.replace(run_dir=f"{settings.run_dir}-whole"), method_of(idea))
    CHECKS[idea](whole, settings)
    interrupt(settings, method_of(idea))
    resumed = run_pretraining(settings, method_of(idea))
    torch.testing.assert_close(weights(resumed), weights(whole), rtol=0, atol=0)
    for name in ("train", "eval"):
        first, second = (
            one.table(name).drop(columns="seconds", errors="ignore") for one in (whole, resumed)
        )
        assert first.equals(second)


@pytest.mark.release
@pytest.mark.parametrize("idea", CHECKS)
def test_an_idea_counts_in_two_processes(idea, settings):
    settings = settings.replace(
        recipe_options={"muon_learning_rate": None} if idea != "ELECTRA" else {}
    )
    two = run_pretraining(
        settings.replace(run_dir=f"{settings.run_dir}-two", nproc=2), method_of(idea)
    )
    CHECKS[idea](two, settings)
    one = run_pretraining(settings, method_of(idea))
    torch.testing.assert_close(weights(two), weights(one), **CLOSE)
    for name, dropped in (("train", "seconds"), ("eval", ["language", "accuracy"])):
        np.testing.assert_allclose(*(r.table(name).drop(columns=dropped) for r in (one, two)), 1e-3)


def test_the_discriminator_is_what_is_scored(settings, scoring, monkeypatch):
    from nawah_lib.evaluate.encoder import Backbone

    seen, apply = [], Backbone.apply
    monkeypatch.setattr(Backbone, "apply", lambda b, f, *rest: seen.append(f) or apply(b, f, *rest))
    run_pretraining(settings.replace(max_steps=1, **scoring), method_of("ELECTRA"))
    assert seen and all("ElectraLayer" in repr(one) for one in seen)


def test_parameters_that_transformers_drops_are_not_counted(settings):
    method = replace(method_of("ELECTRA"), encoder=Method().encoder)
    result = run_pretraining(settings.replace(max_steps=1), method)
    loaded = transformers.AutoModelForMaskedLM.from_pretrained(result.folder / "model")
    assert result.metrics["parameters"] == loaded.num_parameters()
    assert result.metrics["trained_parameters"] > loaded.num_parameters()


def test_a_mask_and_a_loss_are_told_the_step(settings):
    def mask(tokens, rate, vocabulary, rng, step):
        return tokens, np.where(np.arange(tokens.shape[1]) <= step, tokens, IGNORE)

    def loss(model, batch, *, step):
        picked = (batch["labels"] != IGNORE).sum(1).float().mean()
        return {"loss": model(**batch).loss, "told": step, "picked": picked}

    rows = train(job_for(settings, Method(mask=mask, loss=loss)), label=None).rows()
    assert [(row["told"], row["picked"]) for row in rows] == [(n, n + 1) for n in range(6)]


def drawing(job, step):
    """Draw from each global generator, freeze a layer once, and count by keys of any kind."""
    job.network.bert.embeddings.dropout.p = float(torch.rand(())) * random.random()
    if step == 1:
        job.network.bert.encoder.layer[0].requires_grad_(False)
    key = ("seen", np.int64(step % 2))
    job.state[key] = job.state.get(key, 0) + np.random.rand()  # noqa: NPY002
    job.network(input_ids=torch.tensor([[5]]), output_hidden_states=True)  # It adds hooks.
    return train_step(job, step) | {"seen": job.state[key]}


def test_a_step_that_draws_and_freezes_resumes_to_the_same_bits(settings, interrupt):
    whole = train(job := job_for(settings, method := Method(step=drawing)), label=None)
    interrupt(settings, method)
    resumed = run_pretraining(settings, method)
    assert resumed.model().get_input_embeddings().weight.equal(table(job))
    assert list(resumed.table("train").seen) == pytest.approx([*whole.logged["seen"].values()])


def test_state_that_would_come_back_as_another_type_is_refused(settings):
    (job := job_for(settings)).state["seen"] = Counter()
    with pytest.raises(InputError, match="Counter at job.state/seen"):
        check_storable(job)


def test_the_dry_step_gives_a_step_the_runs_stream_and_all_gradients(settings):
    def arabic_first(job, step):
        stream = job.data.stream
        chunks = stream.by_language(stream.training)["ar"][: job.data.chunks_per_step]
        for batch in job.batches(step, stream.read(chunks)):
            job.backward(job.loss(batch))
        return {name: p.grad.norm() for name, p in job.model.named_parameters()}

    assert dry_step(settings.replace(num_layers=3), Method(step=arabic_first))["grad_norm"]


@pytest.mark.parametrize("part", ["layer.2.output.dense.weight", "word_embeddings.weight"])
def test_one_matrix_can_train_alone(settings, part):
    def model(settings, vocabulary):
        for name, parameter in (built := bert(settings, vocabulary)).named_parameters():
            parameter.requires_grad_(name.endswith(part))
        return built

    settings, method = settings.replace(num_layers=3, max_steps=1), Method(model=model)
    assert dry_step(settings, method)["grad_norm"]
    job = job_for(settings, method)
    before = {name: p.clone() for name, p in job.model.named_parameters()}
    train(job, label=None)
    (moved,) = [name for name, p in job.model.named_parameters() if not p.equal(before[name])]
    assert moved.endswith(part)


def test_an_attached_teacher_is_left_as_it_was_and_counts_for_no_training(settings, interrupt):
    vocabulary = load_data(settings).vocabulary
    teacher = bert(settings.replace(recipe="reference"), vocabulary).requires_grad_(False)

    def model(settings, vocabulary):
        (student := bert(settings, vocabulary)).teacher = teacher
        return student

    interrupt(settings, Method(model=model))
    metrics = run_pretraining(settings, Method(model=model)).metrics
    assert teacher.bert.embeddings.dropout.p == 0.1
    assert not metrics["left_out"] and "trained_parameters" not in metrics


def test_weights_that_a_model_copies_are_not_initialised_again(settings):
    train(trained := job_for(settings.replace(max_steps=2, recipe="reference")), label=None)

    def copied(settings, vocabulary):
        (model := bert(settings, vocabulary)).load_state_dict(trained.model.state_dict())
        return model

    start = job_for(settings, Method(model=copied)).model.state_dict()
    torch.testing.assert_close(start, trained.model.state_dict(), rtol=0, atol=0)


def adversarial(model, batch, **options):
    words = model.get_input_embeddings()(batch["input_ids"])
    loss = model(inputs_embeds=words, labels=batch["labels"]).loss
    (slope,) = torch.autograd.grad(3 * loss, words, retain_graph=True, **options)
    return loss + model(inputs_embeds=words + slope, labels=batch["labels"]).loss


def test_a_loss_can_be_differentiated_twice_over_a_retained_graph(settings):
    quick, plain = (job_for(settings, Method(loss=adversarial)) for _ in range(2))
    plain.quick.turn_off()
    for job in (quick, plain):
        job.step(0)
    gradients = ([p.grad for p in job.model.parameters()] for job in (quick, plain))
    torch.testing.assert_close(*gradients, **CLOSE)


def test_muon_can_be_turned_off_beside_optimisers_of_ones_own(settings):
    method = Method(optimizers=lambda model, recipe: [torch.optim.SGD(model.parameters(), 0.1)])
    off = settings.replace(recipe_options={"muon_learning_rate": None})  # As a sweep may
    assert len(job_for(off, method).optimizers) == 1


def with_hook(kind):
    def optimizers(model, recipe):
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        getattr(optimizer, kind)(lambda *_: optimizer.param_groups[0].update(lr=0.0))
        return [optimizer]

    return optimizers


def test_a_rate_that_a_hook_sets_in_time_counts_and_is_logged(settings):
    job = job_for(settings, Method(optimizers=with_hook("register_step_pre_hook")))
    before = table(job)
    assert {row["lr"] for row in train(job, label=None).rows()} == {0} and table(job).equal(before)


def with_scheduler(model, recipe):
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (step + 1))
    return [optimizer]


def setting_the_rate(job, step):
    job.optimizers[0].param_groups[0]["lr"] = 0.1
    return train_step(job, step)


def own_backward(job, step):
    for batch in job.batches(step):
        job.loss(batch).backward()
    return {}


def hooking(job, step):
    with job.model.bert.encoder.layer[0].register_forward_hook(lambda *_: None):
        return train_step(job, step)


def with_frozen_layer(settings, vocabulary):
    (model := bert(settings, vocabulary)).bert.encoder.layer[0].requires_grad_(False)
    return model


def unfreezing(job, step):
    job.model.requires_grad_(True)
    return train_step(job, step)


def empty_later(tokens, rate, vocabulary, rng, step):
    return tokens, np.where(step < 2, tokens, IGNORE)


@pytest.mark.parametrize(
    ("functions", "message"),
    [
        ({"optimizers": with_scheduler}, "schedule="),
        ({"optimizers": with_hook("register_step_post_hook")}, "schedule="),
        ({"step": setting_the_rate}, "schedule="),
        ({"step": own_backward}, "job.backward"),
        ({"step": hooking}, "added a hook"),
        ({"model": with_frozen_layer, "step": unfreezing}, "layer.0.*trainable"),
        ({"loss": lambda m, b: adversarial(m, b, create_graph=True)}, "create_graph"),
        ({"step": lambda job, n: train_step(job, n)["loss"]}, "step must return a dict"),
        ({"step": lambda job, n: train_step(job, n) | {"lr": 1}}, "'lr'"),
        ({"step": lambda job, n: job.batches(n, job.data.batch(n)[:1])}, r"shape \(8, 32\)"),
        ({"schedule": lambda step, steps: None}, "schedule must return one number"),
        ({"schedule": lambda step, steps: 1 - step}, "gave -1 at step 2"),
        ({"schedule": lambda step: 1}, r"function of \(step, steps\)"),
        ({"evaluate": lambda model, step: {"all": torch.ones(2)}}, "evaluate must return a dict"),
        ({"evaluate": lambda model, step: {"loss": 1}}, "'loss'"),
        ({"encoder": lambda model: model.cls}, "encoder must return a transformers model"),
        ({"loss": lambda m, b: {"mine": m(**b).loss}}, "loss must return one number"),
        ({"mask": empty_later}, "picked no token"),
    ],
)
def test_what_could_not_count_or_be_logged_is_refused(settings, functions, message):
    with pytest.raises(InputError, match=message):
        train(job_for(settings, Method(**functions)), label=None, eval_steps=6)


def test_a_warm_up_beside_a_schedule_of_ones_own_is_refused(settings):
    with pytest.raises(InputError, match="warmup_steps"):
        job_for(settings.replace(warmup_steps=2), method_of("A schedule"))


def test_a_mask_that_picks_nothing_is_refused_before_the_run_as_in_a_cell(settings):
    method, data = Method(mask=lambda t, *_: (t, t * 0 + IGNORE)), load_data(settings)
    with pytest.raises(InputError, match="picked no token") as in_run:
        run_pretraining(settings, method)
    with pytest.raises(InputError) as in_cell:
        Checked(method).mask(data.batch(0), 0.3, data.vocabulary, np.random.default_rng(0))
    assert str(in_cell.value) == str(in_run.value) and not settings.folder.exists()
