"""Pretraining by any `Method`, as a job for the shared loop."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding
from transformers import BertForMaskedLM

from nawah_lib.pretrain import checks, fused
from nawah_lib.pretrain.data import Data, Ids
from nawah_lib.pretrain.heldout import held_out_scores
from nawah_lib.pretrain.lesson import TextTargets, text_vectors
from nawah_lib.pretrain.memory import Memory
from nawah_lib.pretrain.method import Method, as_batch, train_step
from nawah_lib.pretrain.model import (
    first_position,
    freeze_sinusoids,
    look_at_neighbours,
    patches_of,
    start_at_unigrams,
)
from nawah_lib.pretrain.recipes import Phase, Recipe
from nawah_lib.pretrain.text_objective import TextObjective
from nawah_lib.runs.files import write_json
from nawah_lib.training import world
from nawah_lib.training.blocked import IGNORE, blocked_cross_entropy
from nawah_lib.training.job import Batch, Job, Share, map_tensors

_BATCH_KEYS = ("input_ids", "position_ids", "labels")
_LONG_CHUNK = 1024  # From so many tokens, masking each chunk apart costs next to nothing more.
_MASKS = "masks.json"  # In a checkpoint; without it, the masks are of version 1.
_FUSING_DEVICES = ("cuda",)  # On a CPU the loss in blocks, which stay in the cache, is faster.
_TEXT_GROUPS = 4  # The fewest micro-batches of short texts in a process's step


def mask_version(recipe: Recipe, length: int) -> int:
    """Return 1 if a new run masks a whole step at once, and 2 if it masks each chunk apart."""
    return recipe.mask_version or 1 + (length >= _LONG_CHUNK)


class PretrainJob(Job):
    """Trains `network`, a new model from `method.model`, on a stream of chunks.

    The default model and loss take the fused forward pass (`fused`). Anything else runs through
    its own `forward`. `left_out` maps the parts of the recipe that cannot apply to the values used
    instead. A `memory` is trained with the model, and so are the texts of `add_texts`.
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
        memory: Memory | None = None,
    ) -> None:
        checks.check_model(network, data)
        self.network, self.data, self.method, self.memory = network, data, method, memory
        self.micro_batch, self.bf16, self.compiled = micro_batch, bf16, compiled
        self.texts: TextObjective | None = None
        stock = not method.own.keys() & {"model", "loss"}
        stock = stock and isinstance(network, BertForMaskedLM) and not patches_of(network)
        self.fused = stock and fused.agrees_with_forward(network)
        self.leaves_parameters_unused = not self.fused
        # With many labels in a step, they alone cover most of the vocabulary.
        labels = recipe.mask_rate * data.chunks_per_step * data.stream.length
        self.can_sample = recipe.sampled_softmax_ids + labels < data.vocabulary.size / 2
        self.left_out = checks.left_out(recipe, network, self.can_sample and not self.fused)
        self.recipe = recipe = replace(recipe, **self.left_out)
        self.mask_version = mask_version(recipe, data.stream.length)
        self._sampler, self._frozen_sinusoids = None, False
        if self.can_sample and recipe.sampled_softmax_fraction:
            self._sampler = fused.VocabularySampler(data.frequencies, recipe.sampled_softmax_ids)
        if recipe.unigram_bias:
            start_at_unigrams(network, data.frequencies)
        if recipe.neighbour_heads:
            look_at_neighbours(network, recipe.sinusoids)
        if memory:
            memory.attach(network, data, device)
        optimizers = method.optimizers(network.to(device), recipe)
        checks.check_optimizers(network, optimizers)
        super().__init__(network, optimizers, steps, seed=seed)
        self._forward: Callable[..., Tensor] = fused.encode if self.fused else method.loss
        self._whole_loss: Callable[..., Tensor] | None = None
        if compiled:
            self._compile(cuda_graphs)

    def _compile(self, cuda_graphs: bool) -> None:
        dynamic = False if self.device.type == "cuda" else None
        self._forward = torch.compile(self._forward, dynamic=dynamic)
        fixed_shapes = self.fused and not (self.memory or self._sampler)
        if fixed_shapes and self.device.type in _FUSING_DEVICES:
            self.graphed, mode = cuda_graphs, "reduce-overhead" if cuda_graphs else None
            self._whole_loss = torch.compile(fused.summed_loss, dynamic=False, mode=mode)

    def add_texts(self, targets: TextTargets, align: bool = True) -> None:
        """Also train on short texts, from the first step. `TextObjective` explains `align`."""
        self.texts = TextObjective(self.network, self.data, self.recipe, targets, align)
        self.leaves_parameters_unused = True

    # The step

    def step(self, step: int) -> dict[str, Any]:
        numbers = train_step(self, step)
        if self.memory:
            self.memory.tables.update(step, self.recipe.learning_rate * self.multiplier)
        return numbers

    def rate(self, step: int) -> float:
        return self.recipe.rate_at(step, self.steps)

    def phase(self, step: int) -> Phase:
        """Return what kind of step this is."""
        return self.recipe.phase_at(step, self.steps, self.data.stream.length)

    def batches(self, step: int) -> Iterator[Batch]:
        self._frozen_sinusoids = step < int(self.recipe.frozen_sinusoids_fraction * self.steps)
        return super().batches(step)

    def backward(self, loss: Tensor) -> Tensor:
        loss = super().backward(loss)
        if self._frozen_sinusoids and not self.accumulating:
            freeze_sinusoids(self.network, self.recipe.sinusoids)
        return loss

    # Its micro-batches

    def prepare(self, step: int) -> list[Batch]:
        """Return the micro-batches of masked chunks, and after them those of short texts."""
        if not self.texts:
            return self._masked_batches(step)
        batches = self._masked_batches(step) if self.recipe.masked_weight else []
        groups = max(_TEXT_GROUPS * world.size(), self.data.chunks_per_step // self.micro_batch)
        return batches + self.texts.batches(step, self.seed, groups)

    def _masked_batches(self, step: int) -> list[Batch]:
        phase, rng = self.phase(step), np.random.default_rng([self.seed, 1, step])
        tokens = self.data.batch(step)
        if self.mask_version == 1:
            corrupted, labels = self._mask(tokens, phase, rng)
        else:
            corrupted, labels = self._mask_rows(step, tokens, range(len(tokens)))
        common: Batch = {"weight": 1 / max(1, int((labels != IGNORE).sum()))}
        if phase.sampled and self._sampler:
            candidates, shifts, labels = self._sampler.draw(labels, rng)
            common["candidates"], common["shifts"] = map(torch.from_numpy, (candidates, shifts))
        batches = [batch | common for batch in self._micro_batches(phase, corrupted, labels)]
        return self.memory.tables.fetch(step, batches) if self.memory else batches

    def _mask(self, tokens: Ids, phase: Phase, rng: np.random.Generator) -> tuple[Ids, Ids]:
        masked = self.method.mask(tokens, phase.mask_rate, self.data.vocabulary, rng)
        return checks.checked_mask(masked, tokens.shape, self.data.vocabulary.size)

    def _mask_rows(self, step: int, tokens: Ids, rows: Iterable[int]) -> tuple[Ids, Ids]:
        """Mask some rows of a step, each from a generator of its own."""
        phase = self.phase(step)
        parts = [
            self._mask(chunk, phase, np.random.default_rng([self.seed, 1, step, row + 1]))
            for chunk, row in zip(tokens[:, None], rows, strict=True)
        ]
        corrupted, labels = map(np.concatenate, zip(*parts, strict=True))
        return corrupted, labels

    def _micro_batches(self, phase: Phase, corrupted: Ids, labels: Ids) -> list[Batch]:
        length = corrupted.shape[1]
        shape = (-1, self.micro_batch * phase.pieces, length // phase.pieces)
        parts = zip(corrupted.reshape(shape), labels.reshape(shape), strict=True)
        if self.fused:
            rate = phase.mask_rate if self.device.type == "cuda" or self.compiled else None
            return [fused.gather_labels(*part, rate) | {"pieces": phase.pieces} for part in parts]
        # The pieces of a chunk keep their positions in it.
        positions = first_position(self.network) + np.arange(length)
        positions = np.tile(positions, self.micro_batch).reshape(shape[1:])
        batches = [as_batch(ids, own, positions) for ids, own in parts]
        return [
            batch | {"ids": batch["input_ids"], "count": int((batch["labels"] != IGNORE).sum())}
            for batch in batches
        ]

    @property
    def _divides_work(self) -> bool:
        """Whether each process may mask and score its own chunks, and pass over the others'."""
        return world.size() > 1 and type(self) is PretrainJob and not (self.texts or self.memory)

    def prepare_share(self, step: int) -> Share:
        phase, size = self.phase(step), self.data.chunks_per_step
        if not self._divides_work or self.mask_version == 1 or (phase.sampled and self._sampler):
            return super().prepare_share(step)
        places = world.share(size // self.micro_batch)
        rows = np.arange(size).reshape(-1, self.micro_batch)[places].ravel()
        tokens = self.data.stream.read(self.data.stream.chunks_of(step, size)[rows])
        masked = self._mask_rows(step, self.data.checked(tokens), rows)
        return dict(zip(places, self._micro_batches(phase, *masked), strict=True))

    def complete(self, share: Share) -> None:
        if "weight" not in share[min(share)]:  # It is one over the labels of all processes.
            own = sum(int((batch["labels"] != IGNORE).sum()) for batch in share.values())
            count = torch.full((), own, dtype=torch.float64, device=self.device)
            torch.distributed.all_reduce(count)
            for batch in share.values():
                batch["weight"] = count.clamp(min=1).reciprocal().float()

    # Their loss

    def loss(self, batch: Batch) -> Tensor:
        autocast = torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16)
        if "targets" in batch:
            with autocast:
                vectors = text_vectors(self.network, batch["input_ids"], batch["attention_mask"])
            mean = self.method.text_loss(vectors, batch["targets"], self.recipe)
            return self.recipe.text_weight * batch["weight"] * mean
        with autocast:
            total = self._fused_sum(batch) if self.fused else self._own_sum(batch)
        loss = total * batch["weight"]
        return self.recipe.masked_weight * loss if self.texts else loss

    def _own_sum(self, batch: Batch) -> Tensor:
        with self.memory.passing_rows(self.network, batch) if self.memory else nullcontext():
            if not batch["count"]:  # A mean over no labels is NaN; other processes await ours.
                return 0 * next(iter(self.trainable.values())).sum()
            mean = self._forward(self.network, {name: batch[name] for name in _BATCH_KEYS})
        checks.check_loss(mean)
        return mean.float() * batch["count"]

    def _fused_sum(self, batch: Batch) -> Tensor:
        if self._whole_loss and self.network.training:
            arrays = (batch[name] for name in ("ids", "positions", "rows", "labels"))
            return self._whole_loss(self.network, *arrays, batch["pieces"])
        output = self.network.cls.predictions.decoder
        weight, bias = output.weight, output.bias
        if "candidates" in batch:
            weight = embedding(batch["candidates"], weight)
            bias = bias.index_select(0, batch["candidates"]) + batch["shifts"]
        return blocked_cross_entropy(self.predictions(batch), weight, bias, batch["labels"])

    def predictions(self, batch: Batch) -> Tensor:
        """Return, by the fused pass, the states that the output layer reads at the labels."""
        encode = self._forward if self.network.training else fused.encode
        inject = self.memory.injector(batch) if self.memory else None
        given = batch["ids"], batch["positions"], batch.get("pieces", 1)
        return fused.head_inputs(self.network, encode(self.network, *given, inject), batch["rows"])

    # Evaluation

    def logits(self, corrupted: Ids, labels: Ids) -> Tensor:
        """Return float32 logits at the labelled positions, in reading order."""
        if not self.fused:
            logits = self.network(input_ids=torch.from_numpy(corrupted).to(self.device)).logits
            return logits[torch.from_numpy(labels != IGNORE).to(self.device)].float()
        batch = map_tensors(fused.gather_labels(corrupted, labels), lambda t: t.to(self.device))
        return self.network.cls.predictions.decoder(self.predictions(batch))

    def evaluate(self) -> list[dict[str, Any]]:
        rows = held_out_scores(self.logits, self.data, self.device)
        if not self.texts:
            return rows
        similarity = self.texts.similarity()
        return [row | {"similarity": similarity.get(row["language"])} for row in rows]

    def evaluate_together(self) -> list[dict[str, Any]]:
        if not self._divides_work:
            return super().evaluate_together()
        data = replace(self.data, leaked=world.broadcast(self.data.leaked))
        return held_out_scores(self.logits, data, self.device, together=True)

    # Saving

    def buffers(self) -> dict[str, Tensor]:
        frozen = {name: p for name, p in self.model.named_parameters() if not p.requires_grad}
        return {**dict(self.model.named_buffers()), **frozen}

    def save_extra(self, folder: Path) -> None:
        if self.mask_version > 1:
            write_json(folder / _MASKS, {"mask_version": self.mask_version})
        if self.memory:
            self.memory.tables.store.write(folder)

    def load_extra(self, folder: Path) -> None:
        if not (self.recipe.mask_version or (folder / _MASKS).exists()):
            self.mask_version = 1  # A run resumes with the masks that it began with.
        if self.memory:
            self.memory.tables.store.load(folder)

    def out_of_memory_advice(self) -> str:
        return (
            f"Lower micro_batch from {self.micro_batch}, with grad_accum 0, and the run resumes "
            "from its last checkpoint. Or else lower seq_len, hidden_size or num_layers."
        )
