"""Masked-language-model training by any `Method`, as a job for the shared loop."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import embedding
from transformers import BertForMaskedLM, PreTrainedModel

from nawah_lib.pretrain import shortcut
from nawah_lib.pretrain.data import Data, Ids
from nawah_lib.pretrain.heldout import held_out_scores
from nawah_lib.pretrain.method import Method, as_batch
from nawah_lib.pretrain.model import (
    first_position,
    freeze_sinusoids,
    look_at_neighbours,
    output_bias,
    patches_of,
    start_at_unigrams,
    takes_neighbour_heads,
    takes_word_table,
)
from nawah_lib.pretrain.recipes import Phase, Recipe
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import write_json
from nawah_lib.training import world
from nawah_lib.training.blocked import IGNORE, blocked_cross_entropy
from nawah_lib.training.job import Batch, Job

_OWN = "Method's model"
_BATCH_KEYS = ("input_ids", "position_ids", "labels")
_LONG_CHUNK = 1024  # From so many tokens, masking each chunk apart costs next to nothing more.
_MASKS = "masks.json"  # In a checkpoint; without it, the masks are of version 1.
_FUSING_DEVICES = ("cuda",)  # On a CPU the loss in blocks, which stay in the cache, is faster.
_used: WeakSet[Any] = WeakSet()  # The models that a job has taken


class PretrainJob(Job):
    """Trains `network`, a new model from `method.model`, on a stream of chunks.

    The default model and loss take the short cut (`tuned`). Anything else runs through its own
    `forward`. `left_out` maps the parts of the recipe that cannot apply to the values used instead.
    """

    def __init__(
        self,
        network: Any,
        data: Data,
        recipe: Recipe,
        method: Method,
        steps: int,
        *,
        seed: int,
        micro_batch: int,
        device: torch.device,
        bf16: bool = False,
        compiled: bool = False,
        cuda_graphs: bool = True,
    ) -> None:
        _check_model(network, data)
        self.network, self.data, self.method, self.device = network, data, method, device
        self.micro_batch, self.bf16, self.compiled = micro_batch, bf16, compiled
        stock = not method.own.keys() & {"model", "loss"}
        stock = stock and isinstance(network, BertForMaskedLM) and not patches_of(network)
        self.tuned = stock and shortcut.agrees_with_forward(network)
        self.leaves_parameters_unused = not self.tuned
        # With many labels in a step, they alone cover most of the vocabulary.
        labels = recipe.mask_rate * data.chunks_per_step * data.stream.length
        self.can_sample = sampling = recipe.sampled_softmax_ids + labels < data.vocabulary.size / 2
        self.left_out = _left_out(recipe, network, sampling and not self.tuned)
        self.recipe = recipe = replace(recipe, **self.left_out)
        self.mask_version = recipe.mask_version or 1 + (data.stream.length >= _LONG_CHUNK)
        self._sampler = None
        if sampling and recipe.sampled_softmax_fraction:
            self._sampler = shortcut.VocabularySampler(data.frequencies, recipe.sampled_softmax_ids)
        if recipe.unigram_bias:
            start_at_unigrams(network, data.frequencies)
        if recipe.neighbour_heads:
            look_at_neighbours(network, recipe.sinusoids)
        model = self.build().to(device)
        optimizers = method.optimizers(model, recipe)
        _check_optimizers(model, optimizers)
        super().__init__(model, optimizers, steps, seed=seed)
        self._forward: Callable[..., Tensor] = shortcut.encode if self.tuned else method.loss
        self._whole_loss: Callable[..., Tensor] | None = None
        if compiled:
            dynamic = False if device.type == "cuda" else None
            self._forward = torch.compile(self._forward, dynamic=dynamic)
            plain = self.tuned and self._inherits("injector", "predictions") and not self._sampler
            if plain and device.type in _FUSING_DEVICES:
                self.graphed = cuda_graphs
                mode = "reduce-overhead" if cuda_graphs else None
                self._whole_loss = torch.compile(shortcut.summed_loss, dynamic=False, mode=mode)

    def build(self) -> nn.Module:
        """Return the module that holds all parameters to train. A subclass may add to it here."""
        return self.network

    def buffers(self) -> dict[str, Tensor]:
        frozen = {name: p for name, p in self.model.named_parameters() if not p.requires_grad}
        return {**dict(self.model.named_buffers()), **frozen}

    def phase(self, step: int) -> Phase:
        """Return what kind of step this is."""
        return self.recipe.phase_at(step, self.steps, self.data.stream.length)

    def rate(self, step: int) -> float:
        return self.recipe.rate_at(step, self.steps)

    def update(self, step: int) -> None:
        if step < int(self.recipe.frozen_sinusoids_fraction * self.steps):
            freeze_sinusoids(self.network, self.recipe.sinusoids)
        super().update(step)

    def _inherits(self, *methods: str) -> bool:
        """Tell whether nothing has replaced these methods, so that a quicker way may skip them."""
        return all(
            getattr(getattr(self, name), "__func__", None) is _METHODS[name] for name in methods
        )

    @property
    def ways(self) -> tuple[bool, ...]:
        """Which quicker ways this job takes. Processes that train together must agree on them."""
        return (
            self.tuned,
            self.mask_version > 1 and self._inherits("prepare"),
            self._inherits("evaluate"),
        )

    def _masked(self, step: int, tokens: Ids, rows: Iterable[int]) -> tuple[Ids, Ids]:
        """Mask some rows of a step, each from a generator of its own."""
        rate, vocabulary = self.phase(step).mask_rate, self.data.vocabulary
        parts = []
        for chunk, row in zip(tokens[:, None], rows, strict=True):
            rng = np.random.default_rng([self.seed, 1, step, row + 1])
            masked = self.method.mask(chunk, rate, vocabulary, rng)
            parts.append(_checked_mask(masked, chunk.shape, vocabulary.size))
        corrupted, labels = map(np.concatenate, zip(*parts, strict=True))
        return corrupted, labels

    def prepare(self, step: int) -> list[Batch]:
        phase, rng = self.phase(step), np.random.default_rng([self.seed, 1, step])
        tokens, vocabulary = self.data.batch(step), self.data.vocabulary
        if self.mask_version == 1:
            masked = self.method.mask(tokens, phase.mask_rate, vocabulary, rng)
            corrupted, labels = _checked_mask(masked, tokens.shape, vocabulary.size)
        else:
            corrupted, labels = self._masked(step, tokens, range(len(tokens)))
        common: Batch = {"weight": 1 / max(1, int((labels != IGNORE).sum()))}
        if phase.sampled and self._sampler:
            candidates, shifts, labels = self._sampler.draw(labels, rng)
            common |= {
                "candidates": torch.from_numpy(candidates),
                "shifts": torch.from_numpy(shifts),
            }
        return [batch | common for batch in self._micro_batches(phase, corrupted, labels)]

    def prepare_share(self, step: int) -> dict[int, Batch]:
        phase, size = self.phase(step), self.data.chunks_per_step
        whole = self.mask_version == 1 or (phase.sampled and self._sampler)
        if whole or world.size() == 1 or not self._inherits("prepare"):
            return super().prepare_share(step)
        places = world.share(size // self.micro_batch)
        rows = np.arange(size).reshape(-1, self.micro_batch)[places].ravel()
        tokens = self.data.stream.read(self.data.stream.chunks_of(step, size)[rows])
        batches = self._micro_batches(phase, *self._masked(step, self.data.checked(tokens), rows))
        return dict(zip(places, batches, strict=True))

    def complete(self, share: dict[int, Batch]) -> None:
        if "weight" not in share[min(share)]:  # It is one over the labels of all processes.
            own = sum(int((batch["labels"] != IGNORE).sum()) for batch in share.values())
            count = torch.full((), own, dtype=torch.float64, device=self.device)
            torch.distributed.all_reduce(count)
            for batch in share.values():
                batch["weight"] = count.clamp(min=1).reciprocal().float()

    def _micro_batches(self, phase: Phase, corrupted: Ids, labels: Ids) -> list[Batch]:
        common, length = {"pieces": phase.pieces}, corrupted.shape[1]
        shape = (-1, self.micro_batch * phase.pieces, length // phase.pieces)
        parts = zip(corrupted.reshape(shape), labels.reshape(shape), strict=True)
        if self.tuned:
            static_rate = phase.mask_rate if self.device.type == "cuda" or self.compiled else None
            return [self.make_batch(*part, static_rate) | common for part in parts]
        # The pieces of a chunk keep their positions in it.
        positions = first_position(self.network) + np.arange(length)
        positions = np.tile(positions, self.micro_batch).reshape(shape[1:])
        return [
            as_batch(ids, own, positions) | common | {"count": int((own != IGNORE).sum())}
            for ids, own in parts
        ]

    def autocast(self) -> AbstractContextManager[Any]:
        """Return the context in which training computes."""
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16)

    def loss(self, batch: Batch) -> Tensor:
        with self.autocast():
            total = self._tuned_sum(batch) if self.tuned else self._own_sum(batch)
        return total * batch["weight"]

    def _own_sum(self, batch: Batch) -> Tensor:
        if not batch["count"]:  # A mean over no labels is NaN; other processes still await ours.
            return 0 * next(iter(self.trainable.values())).sum()
        mean = self._forward(self.network, {name: batch[name] for name in _BATCH_KEYS})
        if not (isinstance(mean, Tensor) and mean.ndim == 0 and mean.requires_grad):
            raise InputError(
                "Method's loss must return one number as a tensor with a gradient, such as "
                f"model(**batch).loss, but it returned {_described(mean)}."
            )
        return mean.float() * batch["count"]

    def _tuned_sum(self, batch: Batch) -> Tensor:
        if self._whole_loss and self.network.training:
            arrays = (batch[name] for name in ("ids", "positions", "rows", "labels"))
            return self._whole_loss(self.network, *arrays, batch.get("pieces", 1))
        output = self.network.cls.predictions.decoder
        weight, bias = output.weight, output.bias
        if "candidates" in batch:
            weight = embedding(batch["candidates"], weight)
            bias = bias.index_select(0, batch["candidates"]) + batch["shifts"]
        return blocked_cross_entropy(self.predictions(batch), weight, bias, batch["labels"])

    def make_batch(self, corrupted: Ids, labels: Ids, static_rate: float | None = None) -> Batch:
        """Return a micro-batch for the short cut, for training or evaluation."""
        return shortcut.gather_labels(corrupted, labels, static_rate)

    def injector(self, batch: Batch) -> shortcut.Inject | None:
        """Return what the short cut adds to the layers' inputs for this batch, if anything."""
        return None

    def predictions(self, batch: Batch) -> Tensor:
        """Return, by the short cut, the states that the output layer reads at the labels."""
        encode = self._forward if self.network.training else shortcut.encode
        pieces, inject = batch.get("pieces", 1), self.injector(batch)
        hidden = encode(self.network, batch["ids"], batch["positions"], pieces, inject)
        return shortcut.head_inputs(self.network, hidden, batch["rows"])

    def logits(self, corrupted: Ids, labels: Ids) -> Tensor:
        """Return float32 logits at the labelled positions, in reading order."""
        if not self.tuned:
            logits = self.network(input_ids=torch.from_numpy(corrupted).to(self.device)).logits
            return logits[torch.from_numpy(labels != IGNORE).to(self.device)].float()
        batch = self.make_batch(corrupted, labels)
        moved = {k: v.to(self.device) if isinstance(v, Tensor) else v for k, v in batch.items()}
        return self.network.cls.predictions.decoder(self.predictions(moved))

    def evaluate(self) -> list[dict[str, Any]]:
        return held_out_scores(self.logits, self.data, self.device)

    def evaluate_together(self) -> list[dict[str, Any]]:
        if world.size() == 1 or not self._inherits("evaluate", "injector"):
            return super().evaluate_together()
        data = replace(self.data, leaked=world.broadcast(self.data.leaked))
        return held_out_scores(self.logits, data, self.device, together=True)

    def save_extra(self, folder: Path) -> None:
        if self.mask_version > 1:
            write_json(folder / _MASKS, {"mask_version": self.mask_version})

    def load_extra(self, folder: Path) -> None:
        if not (self.recipe.mask_version or (folder / _MASKS).exists()):
            self.mask_version = 1  # A run goes on with the masks that it began with.

    def out_of_memory_advice(self) -> str:
        each = self.data.chunks_per_step // world.size()
        smaller = [n for n in range(1, self.micro_batch // 2 + 1) if each % n == 0]
        if not smaller:
            return "micro_batch is already 1: lower seq_len, hidden_size or num_layers."
        return (
            f"Try micro_batch {smaller[-1]} with grad_accum {each // smaller[-1]}; "
            "the run goes on from its last checkpoint."
        )

    def export(self, folder: Path) -> None:
        """Save the model so that transformers loads it."""
        tied = self.network.all_tied_weights_keys
        known = {*tied, *tied.values()}
        # transformers refuses weights that are shared without its knowing, so those are copied.
        weights = {n: t if n in known else t.clone() for n, t in self.network.state_dict().items()}
        self.network.save_pretrained(folder, state_dict=weights)


_METHODS = dict(vars(PretrainJob))


def _left_out(recipe: Recipe, model: Any, loses_sampling: bool) -> dict[str, Any]:
    """Return the recipe's fields that cannot apply to a model, with the values that do."""
    used: dict[str, Any] = {}
    trained = bool(model.name_or_path)  # No initialiser may overwrite loaded weights.
    if trained or not takes_neighbour_heads(model):
        used |= {"neighbour_heads": False, "frozen_sinusoids_fraction": 0.0}
    if trained or output_bias(model) is None:
        used["unigram_bias"] = False
    if trained or not takes_word_table(model):
        used["word_table"] = False
    if loses_sampling:
        used["sampled_softmax_fraction"] = 0.0
    # The function that builds a model sets its dropout.
    used["dropout"] = max((m.p for m in model.modules() if isinstance(m, nn.Dropout)), default=0.0)
    return {name: value for name, value in used.items() if value != getattr(recipe, name)}


def _described(value: Any) -> str:
    shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
    return f"a {type(value).__name__}{shape}"


def _check_model(model: Any, data: Data) -> None:
    if not isinstance(model, PreTrainedModel) or model.get_output_embeddings() is None:
        raise InputError(
            "Method's model must return a transformers masked language model, such as "
            f"BertForMaskedLM(config), but it returned {_described(model)}."
        )
    if model in _used:
        raise InputError(
            "Method's model returned the same object again, which another run has changed. "
            "Build a new model at each call, and add your hooks to it there."
        )
    _used.add(model)
    longest = getattr(model.config, "max_position_embeddings", np.inf) - first_position(model)
    for name, has, needs in [
        ("vocab_size", model.config.vocab_size, data.vocabulary.size),
        ("max_position_embeddings", longest, data.stream.length),
    ]:
        if has < needs:
            remedy = "Lower seq_len." if model.name_or_path else f"Raise {name} in its config."
            raise InputError(
                f"{model.name_or_path or _OWN} has room for {has:,} where the run needs "
                f"{needs:,}. {remedy}"
            )
    # The embedding of the pad id gets no gradient, which would silence an ordinary token.
    padding = getattr(model.get_input_embeddings(), "padding_idx", None)
    if padding not in (None, *data.vocabulary.specials):
        raise InputError(
            f"Method's model takes the id {padding} for padding, but that is an ordinary token. "
            "Give its config pad_token_id=vocabulary.specials.pad."
        )


def _check_optimizers(model: nn.Module, optimizers: Any) -> None:
    listed = isinstance(optimizers, list | tuple) and len(optimizers) > 0
    if not (listed and all(isinstance(one, torch.optim.Optimizer) for one in optimizers)):
        raise InputError(
            "Method's optimizers must return a list of torch optimisers, such as "
            f"[torch.optim.AdamW(model.parameters())], but it returned {_described(optimizers)}."
        )
    held = {id(p) for one in optimizers for group in one.param_groups for p in group["params"]}
    if missed := [n for n, p in model.named_parameters() if p.requires_grad and id(p) not in held]:
        raise InputError(
            f"Method's optimizers leave out {len(missed)} parameters, such as {missed[0]}. "
            "Add them, or freeze them with requires_grad_(False)."
        )
    if held - set(map(id, model.parameters())):
        raise InputError(
            "Method's optimizers hold parameters that are not the model's, which would be neither "
            "saved nor shared between processes. Add them to the model in Method's model."
        )


def _checked_mask(masked: Any, shape: tuple[int, ...], size: int) -> tuple[Ids, Ids]:
    arrays = [np.asarray(one) for one in masked] if isinstance(masked, tuple | list) else []
    if len(arrays) != 2 or any(one.shape != shape or one.dtype.kind not in "iu" for one in arrays):
        raise InputError(
            f"Method's mask must return (corrupted, labels), two arrays of ids of shape {shape}, "
            f"but it returned {' and '.join(map(_described, arrays or [masked]))}."
        )
    corrupted, labels = (one.astype(np.int64, copy=False) for one in arrays)
    for name, ids in (("corrupted tokens", corrupted), ("labels", labels[labels != IGNORE])):
        if len(wrong := ids[(ids < 0) | (ids >= size)]):
            raise InputError(
                f"Method's mask put {wrong[0]} among the {name}, but ids run from 0 to {size - 1}. "
                f"The label of a token that is not to be guessed is IGNORE ({IGNORE})."
            )
    return corrupted, labels
