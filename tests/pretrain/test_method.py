"""Whatever a user changes in the method reaches the weights, or is refused."""

import functools
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers.models.bert.modeling_bert import BertOutput

from nawah_lib import IGNORE, InputError, Method, bert, load_data, masked_loss, run_pretraining
from nawah_lib.evaluate.encoder import Backbone
from nawah_lib.pretrain.data import Vocabulary
from nawah_lib.pretrain.fused import agrees_with_forward
from nawah_lib.pretrain.recipes import FAST
from nawah_lib.stages.pretrain.job import make_job
from nawah_lib.training.loop import train

STOCK_FORWARD = BertOutput.forward


def every_third(tokens, rate, vocabulary, rng):
    picked = (np.arange(tokens.shape[1]) + rng.integers(3, size=(len(tokens), 1))) % 3 == 0
    return np.where(picked, vocabulary.specials.mask, tokens), np.where(picked, tokens, IGNORE)


def smoothed(model, batch):
    logits = model(input_ids=batch["input_ids"], position_ids=batch["position_ids"]).logits
    return torch.nn.functional.cross_entropy(
        logits.flatten(0, 1), batch["labels"].flatten(), label_smoothing=0.3
    )


class CountingSGD(torch.optim.Optimizer):
    """Keeps a plain number and a list of tensors for each parameter, and changes its group."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr, "damping": 1.0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["damping"] *= 0.9
            for p in (p for p in group["params"] if p.grad is not None):
                state = self.state[p]
                state["count"] = state.get("count", 0) + 1
                state["last"] = [*state.get("last", [])[-1:], p.grad.clone()]
                p -= group["lr"] * group["damping"] * sum(state["last"]) / state["count"] ** 0.5


def counting(model, recipe):
    return [CountingSGD(model.parameters(), 100 * recipe.learning_rate)]


def hooked(settings, vocabulary):
    model = bert(settings, vocabulary)
    model.bert.encoder.layer[0].output.dense.register_forward_hook(lambda _, __, out: 30 * out)
    return model


class Scaled(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.scale = inner, torch.nn.Parameter(torch.tensor([3.0]))
        self.unused = torch.nn.Parameter(torch.zeros(1))

    def forward(self, hidden):
        return self.scale * self.inner(hidden)


def wrapped(settings, vocabulary, build=bert):
    model = build(settings, vocabulary)
    attention = model.bert.encoder.layer[0].attention.self
    attention.query = Scaled(attention.query)
    return model


@functools.wraps(STOCK_FORWARD)
def patched_forward(self, hidden, residual):
    return STOCK_FORWARD(self, 20 * hidden, residual)


def other_class(name, settings, vocabulary, **changes):
    specials = vocabulary.specials
    config = transformers.AutoConfig.for_model(
        name,
        vocab_size=vocabulary.size,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=64,
        pad_token_id=specials.pad,
        bos_token_id=specials.bos,
        eos_token_id=specials.eos,
        cls_token_id=specials.bos,
        sep_token_id=specials.eos,
        **{"hidden_size": 32} | changes,
    )
    return transformers.AutoModelForMaskedLM.from_config(config)


CHANGES = {
    "mask": Method(mask=every_third),
    "loss": Method(loss=smoothed),
    "optimizers": Method(optimizers=counting),
    "hook": Method(model=hooked),
    "wrapped module": Method(model=wrapped),
    "patched forward": Method(),
}
EVERYTHING = Method(functools.partial(wrapped, build=hooked), every_third, smoothed, counting)


@pytest.fixture
def settings(tiny):
    return tiny.replace(precision="fp32", max_steps=4, eval_steps=4, micro_batch=2)


def weights(result):
    return load_file(result.folder / "model/model.safetensors")


def trained(settings, method=None):
    job = make_job(settings, load_data(settings), settings.max_steps, method=method)
    train(job, label=None)
    return job


def distance(first, second):
    """How far apart two jobs' word embeddings are, which every change here reaches."""
    tables = [job.network.get_input_embeddings().weight for job in (first, second)]
    return (tables[0] - tables[1]).abs().mean().item()


@pytest.mark.parametrize("change", CHANGES)
def test_each_kind_of_change_reaches_the_weights(settings, change, monkeypatch):
    # Where it can, Muon iterates in bfloat16, which would magnify the rounding.
    monkeypatch.setattr("nawah_lib.training.optimizers.has_bf16", lambda device: False)
    baseline = trained(settings)
    # The same mathematics through the model's own forward shows what mere rounding does.
    rounding = distance(baseline, trained(settings, Method(loss=lambda m, b: m(**b).loss)))
    if change == "patched forward":
        monkeypatch.setattr(BertOutput, "forward", patched_forward)
    changed = trained(settings, CHANGES[change])
    assert baseline.fused and changed.fused == (change in ("mask", "optimizers"))
    assert distance(baseline, changed) > max(1e-5, 1000 * rounding)


@pytest.mark.release
def test_two_processes_get_every_change_and_match_one(settings, monkeypatch, capsys):
    settings, method = settings.replace(recipe="reference", learning_rate=1e-3), EVERYTHING
    monkeypatch.setattr(BertOutput, "forward", patched_forward)
    one = run_pretraining(settings, method)
    assert "runs through its own forward" in capsys.readouterr().out and not one.metrics["stock"]
    two = run_pretraining(settings.replace(run_dir=f"{settings.run_dir}-two", nproc=2), method)
    torch.testing.assert_close(weights(two), weights(one), rtol=1e-3, atol=2e-5)
    np.testing.assert_allclose(two.table("train").loss, one.table("train").loss, rtol=1e-5)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, h, r: STOCK_FORWARD(self, 1.001 * h, r),
        lambda self, h, r: STOCK_FORWARD(self, h.detach(), r),
        lambda self, h, r: STOCK_FORWARD(self, h, r) + self.dense.bias,  # Zero at the start
        lambda self, h, r: STOCK_FORWARD(self, h * (1 + self.training), r),
    ],
    ids=["slight", "backward only", "nothing at first", "training only"],
)
def test_the_check_of_the_fused_pass_catches_a_quiet_patch(settings, forward, monkeypatch):
    model = bert(settings, Vocabulary(600))
    assert agrees_with_forward(model)
    monkeypatch.setattr(BertOutput, "forward", forward)
    assert not agrees_with_forward(model)


def test_at_32000_ids_a_loss_sees_true_labels_and_the_micro_batch_changes_nothing(settings):
    settings = settings.replace(bench=1, bins={}, seq_len=256, chunks_per_step=2, hidden_size=16)
    data, seen = load_data(settings), []
    assert "candidates" in make_job(settings, data, 10).prepare(0)[0]

    def uneven(tokens, rate, vocabulary, rng):
        picked = rng.random(tokens.shape) < [[0.02], [0.5]]
        return np.where(picked, vocabulary.specials.mask, tokens), np.where(picked, tokens, IGNORE)

    def spy(model, batch):
        seen.append(batch)
        return masked_loss(model, batch | {"labels": batch["labels"].clone()})

    def gradient(micro_batch, method, recipe=None):
        job = make_job(settings.replace(micro_batch=micro_batch), data, 10, recipe, method=method)
        for batch in job.prepare(0):
            job.loss(batch).backward()
        return torch.cat([p.grad.flatten() for p in job.model.parameters()]), job

    (whole, job), (halves, _) = (gradient(n, Method(mask=uneven, loss=spy)) for n in (2, 1))
    assert job.left_out == {"sampled_softmax_fraction": 0.0}
    del seen[0]  # The job tried the loss on two short chunks.
    torch.testing.assert_close(halves, whole, atol=1e-6, rtol=1e-4)
    exact, _ = gradient(1, Method(mask=uneven), replace(FAST, sampled_softmax_fraction=0))
    torch.testing.assert_close(exact, whole, atol=1e-6, rtol=1e-3)
    assert set(seen[0]) == {"input_ids", "position_ids", "labels"}
    labels = seen[0]["labels"].reshape(2, 256).numpy()
    assert (labels == data.batch(0))[labels != IGNORE].all() and labels.max() > 30_000
    assert seen[0]["position_ids"].flatten().tolist() == [*range(256)] * 2


def test_a_micro_batch_with_no_label_gives_no_nan(settings):
    def first_row_only(tokens, rate, vocabulary, rng):
        return tokens, np.where(np.arange(len(tokens))[:, None] == 0, tokens, IGNORE)

    job = trained(settings, Method(mask=first_row_only, loss=smoothed))
    assert all(p.isfinite().all() for p in job.model.parameters())


class Centred(torch.nn.Module):
    """Subtracts a running mean, which is a buffer that training replaces."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, hidden):
        out = self.inner(hidden)
        if self.training:
            self.mean = 0.5 * self.mean + out.detach().abs().mean()
        return out - self.mean * torch.linspace(-9, 9, out.shape[-1])


def centred(settings, vocabulary):
    model = bert(settings, vocabulary)
    model.bert.encoder.layer[0].output.dense = Centred(model.bert.encoder.layer[0].output.dense)
    return model


def test_buffers_and_plain_optimiser_state_resume_to_the_same_bits(tiny, interrupt):
    interrupt(tiny, method := Method(model=centred, optimizers=counting))
    for other in (Method(), Method(model=centred), replace(method, mask=every_third)):
        with pytest.raises(InputError, match="function"):
            run_pretraining(tiny, other)
    resumed = run_pretraining(tiny, method)
    whole = run_pretraining(tiny.replace(run_dir=f"{tiny.run_dir}-whole"), method)
    torch.testing.assert_close(weights(resumed), weights(whole), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["modernbert", "roformer", "roberta"])
def test_another_class_trains_and_is_saved_as_itself(settings, name, capsys):
    method = Method(model=functools.partial(other_class, name))
    uniform = {"unigram_bias": False}  # From which a few steps learn more than batches differ
    result = run_pretraining(settings.replace(max_steps=12, recipe_options=uniform), method)
    losses = result.table("train").loss
    assert losses.iloc[-3:].mean() < losses.iloc[0] and result.metrics["stock"]
    loaded = transformers.AutoModelForMaskedLM.from_pretrained(result.folder / "model")
    assert loaded.config.model_type == name and type(result.model()) is type(loaded)
    assert ("neighbour_heads" in result.metrics["left_out"]) == (name != "roberta")
    assert ("neighbour_heads needs" in capsys.readouterr().out) == (name != "roberta")
    # Training uses the positions that the model gives itself when it is used.
    job = make_job(settings, load_data(settings), 1, method=method)
    batch = {key: job.prepare(0)[0][key] for key in ("input_ids", "position_ids", "labels")}
    expected = loaded(input_ids=batch["input_ids"], labels=batch["labels"]).loss
    torch.testing.assert_close(masked_loss(loaded, batch), expected)


def test_the_result_gives_the_model_as_it_was_trained(settings, capsys):
    result = run_pretraining(settings, EVERYTHING)
    assert "would load another model" in capsys.readouterr().err
    again = run_pretraining(settings, EVERYTHING)  # Reused, so only the files are left
    fills = result.table("fills").set_index("hidden").first_guess_probability
    guesses = again.fill("The city is one <mask> the oldest in the world.")
    assert guesses.probability[0] == pytest.approx(fills["of"], abs=1e-4) and len(guesses) == 5
    assert isinstance(again.model().bert.encoder.layer[0].attention.self.query, Scaled)
    with pytest.raises(InputError, match="no gap"):
        again.fill("Nothing is hidden.")
    with pytest.raises(InputError, match="function mask"):
        run_pretraining(settings, replace(EVERYTHING, mask=Method().mask))


@pytest.mark.parametrize("model", [wrapped, functools.partial(other_class, "modernbert")])
def test_a_users_model_is_scored_as_itself(settings, model, scoring, monkeypatch):
    seen, apply = [], Backbone.apply
    monkeypatch.setattr(Backbone, "apply", lambda b, f, *rest: seen.append(f) or apply(b, f, *rest))
    options = {"seeds": 2, "epochs": 0}
    settings = settings.replace(tasks=scoring["tasks"], task_options=options)
    result = run_pretraining(settings, Method(model=model))
    assert "probe" in set(result.table("downstream").method)
    layers = {type(module) for module in result.model().base_model.modules()}
    assert len(seen) > 2 and all(layers <= set(map(type, one.modules())) for one in seen)
    card = (result.folder / "model/README.md").read_text()
    assert ("loads with stock transformers" in card) == (model is not wrapped)


def test_a_memory_trains_under_a_users_loss_as_under_ours(settings):
    memory = {"ngram_heads_per_order": 1, "ngram_table_rows": 10, "ngram_embedding_dim": 4}
    settings = settings.replace(
        ngram_memory=True, recipe_options={"muon_learning_rate": None}, **memory
    )
    ours = trained(settings).memory.store.tables
    own = trained(settings, Method(loss=lambda m, b: m(**b).loss)).memory.store.tables
    assert np.abs(ours).mean() > 1e-4 and np.abs(own - ours).mean() < 0.02 * np.abs(ours).mean()


def test_a_bench_runs_the_method(settings):
    calls = []

    def spy(tokens, rate, vocabulary, rng):
        calls.append(vocabulary.word_starts[tokens].mean())
        return every_third(tokens, rate, vocabulary, rng)

    row = run_pretraining(settings.replace(bench=2), Method(mask=spy, loss=smoothed)).metrics
    assert row["forward"] == "own" and len(calls) >= 2 and 0 < calls[0] < 1


def test_loaded_weights_are_never_started_anew(settings, tmp_path):
    bert(settings, load_data(settings).vocabulary).save_pretrained(tmp_path / "start")
    load = functools.partial(transformers.BertForMaskedLM.from_pretrained, tmp_path / "start")
    job = make_job(settings, load_data(settings), 4, method=Method(model=lambda *_: load()))
    torch.testing.assert_close(job.network.state_dict(), load().state_dict(), rtol=0, atol=0)
    assert {"neighbour_heads", "unigram_bias"} <= job.left_out.keys()


def test_a_patch_that_only_long_texts_show_is_trained_through(settings, monkeypatch):
    def late(self, hidden, residual):
        return STOCK_FORWARD(self, hidden * (torch.arange(hidden.shape[1]) < 16)[:, None], residual)

    baseline = trained(settings)
    monkeypatch.setattr(BertOutput, "forward", late)
    assert not (job := trained(settings)).fused and distance(baseline, job) > 1e-6


def test_one_model_object_cannot_serve_two_runs(settings):
    model = bert(settings, load_data(settings).vocabulary)
    with pytest.raises(InputError, match="same object again"):
        run_pretraining(settings, Method(model=lambda *_: model))


def test_shared_layers_and_a_fixed_random_hook_come_back_as_trained(settings):
    def odd(settings, vocabulary):
        model = bert(settings, vocabulary)
        model.bert.embeddings.tables = torch.nn.ModuleList([torch.nn.Linear(2, 2)] * 2)
        model.bert.encoder.layer = torch.nn.ModuleList([model.bert.encoder.layer[0]] * 2)
        shift = torch.randn(settings.hidden_size)
        model.bert.embeddings.register_forward_hook(lambda _, __, out: out + shift)
        return model

    result = run_pretraining(settings, Method(model=odd))
    assert not result.metrics["stock"] and not result.metrics["left_out"]
    expected = result.table("fills").set_index("hidden").first_guess_probability["of"]
    guesses = result.fill("The city is one <mask> the oldest in the world.")
    assert guesses.probability[0] == pytest.approx(expected, abs=1e-4)


def fixed_rate(model, recipe):
    return [torch.optim.SGD(model.parameters(), 0.1)]


@pytest.mark.parametrize(
    ("functions", "changes", "message"),
    [
        ({"mask": lambda tokens: tokens}, {}, r"function of \(tokens, rate, vocabulary, rng\)"),
        ({"mask": lambda t, *_: t}, {}, r"must return \(corrupted, labels\)"),
        ({"mask": lambda t, *_: (t, t * 0 - 1)}, {}, "put -1 among the labels"),
        ({"loss": lambda m, b: m(**b).logits}, {}, "must return one number"),
        ({"loss": lambda m, b: m(**b).loss.item()}, {}, "returned a float"),
        ({"model": lambda s, v: bert(s, v).bert}, {}, "masked language model"),
        ({"model": lambda s, v: bert(s, Vocabulary(99))}, {}, "Raise vocab_size"),
        ({"optimizers": lambda m, r: fixed_rate(m, r)[0]}, {}, "must return a list"),
        ({"optimizers": lambda m, r: fixed_rate(m.bert, r)}, {}, "leave out 5 parameters"),
        ({"optimizers": fixed_rate}, {"learning_rate": 0.01}, "do not use it"),
        (
            {"model": functools.partial(other_class, "roformer")},
            {"recipe_options": {"neighbour_heads": True}},
            "would have no effect",
        ),
        ({"optimizers": counting}, {"recipe_options": {"weight_decay": 0}}, "do not use it"),
        ({}, {"recipe_options": {"sampled_softmax_ids": 9000}}, "no effect"),
        ({}, {"recipe_options": {"short_sequence_fraction": 0.5}}, "chunks of 32 stay whole"),
        ({}, {"recipe_options": {"mask_rat": 0.1}}, "Did you mean 'mask_rate'"),
        ({}, {"recipe_options": {"muon_rate": 0.1}}, "muon_learning_rate"),
        ({}, {"recipe_options": {"mask_rate": 40}}, "mask_rate is 40"),
        ({}, {"recipe_options": {"learning_rate": 0.1}, "learning_rate": 0.2}, "Give it once"),
        ({}, {"recipe_options": {"warmup_fraction": 0.1}, "warmup_steps": 2}, "no effect"),
    ],
)
def test_a_change_that_cannot_count_is_refused(settings, functions, changes, message):
    with pytest.raises(InputError, match=message):
        trained(settings.replace(**changes), Method(**functions))


@pytest.mark.parametrize(
    ("options", "first", "last"),
    [({}, 0.3, 0.15), ({"mask_rate": 0.05}, 0.05, 0.05), ({"final_mask_rate": 0.5}, 0.3, 0.5)],
)
def test_the_last_mask_rate_is_a_field_and_never_rises_by_itself(settings, options, first, last):
    settings = settings.replace(recipe_options=options, chunks_per_step=128, micro_batch=0)
    job = make_job(settings, load_data(settings), 100)
    rates = [sum(len(b["labels"]) for b in job.prepare(step)) / (128 * 32) for step in (0, 99)]
    assert rates == pytest.approx([first, last], abs=0.025)


def test_word_starts_follow_the_tokenizers_kind():
    specials = ("<pad>", "<s>", "</s>", "<unk>", "<mask>")
    for tokens in (("Ġun", "do", "Ġit"), ("▁un", "do", "▁it"), ("un", "##do", "it")):
        starts = Vocabulary(8, tokens=(*specials, *tokens)).word_starts
        assert starts.tolist() == [True] * 6 + [False, True]
