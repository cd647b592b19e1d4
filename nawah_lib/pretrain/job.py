"""Masked-language-model training as a job for the shared loop."""

import os
import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding

from nawah_lib.pretrain.data import Data
from nawah_lib.pretrain.heldout import held_out_scores
from nawah_lib.pretrain.masking import Ids, as_batch, mask_tokens
from nawah_lib.pretrain.model import (
    Inject,
    build_model,
    encode,
    hold_waves,
    look_at_neighbours,
    start_at_unigrams,
)
from nawah_lib.pretrain.recipes import Phase, Recipe, choose_recipe
from nawah_lib.pretrain.sampled import VocabularySampler
from nawah_lib.stages.pretrain.settings import PretrainSettings
from nawah_lib.training import world
from nawah_lib.training.blocked import IGNORE, blocked_cross_entropy
from nawah_lib.training.devices import choose_device, has_bf16
from nawah_lib.training.job import Batch, Job
from nawah_lib.training.optimizers import Muon, adamw

_MICRO_BATCH_TOKENS = {"cpu": 4096, "cuda": 32_768}
# A shorter run ends before it has won back the compile time.
_COMPILE_FROM_TOKENS, _COMPILE_FROM_MINUTES = 2 * 10**8, 10


class MaskedJob(Job):
    """Trains a stock `BertForMaskedLM`, which is `self.bert`, on a stream of chunks.

    A subclass adds to the model by overriding `build`, `make_batch` and `injector`.
    """

    def __init__(
        self, settings: PretrainSettings, data: Data, steps: int, recipe: Recipe | None = None
    ) -> None:
        self.settings, self.data = settings, data
        self.recipe = recipe = recipe or choose_recipe(settings)
        self.device = device = choose_device(settings.device, world.local_rank())
        self.micro_batch = settings.micro_batch_size(world.size(), _MICRO_BATCH_TOKENS[device.type])
        self.bf16 = settings.precision == "bf16" or (
            settings.precision == "auto"
            and (device.type == "cuda" or recipe.cpu_bf16)
            and has_bf16(device)
        )
        torch.manual_seed(settings.seed)
        self.bert = build_model(
            data.vocabulary,
            settings.hidden_size,
            settings.num_layers,
            settings.seq_len,
            recipe.dropout,
        )
        if recipe.unigram_bias:
            start_at_unigrams(self.bert, data.frequencies)
        if recipe.neighbour_heads:
            look_at_neighbours(self.bert)
        model = self.build().to(device)
        super().__init__(model, self._optimizers(model), steps, seed=settings.seed)
        self._sampler = None
        # With many labels in a step, they alone cover most of the vocabulary.
        labels = recipe.mask_rate * settings.chunks_per_step * settings.seq_len
        if recipe.sampled_share and recipe.sampled_ids + labels < data.vocabulary.size / 2:
            self._sampler = VocabularySampler(data.frequencies, recipe.sampled_ids)
        self.compiled = self._compiles()
        self._encode: Callable[..., Tensor] = encode
        if self.compiled:
            self._encode = torch.compile(encode, dynamic=False if device.type == "cuda" else None)

    def build(self) -> torch.nn.Module:
        """Return the module that holds all parameters to train."""
        return self.bert

    def _optimizers(self, model: torch.nn.Module) -> list[torch.optim.Optimizer]:
        recipe = self.recipe
        matrices = [
            p for p in self.bert.bert.encoder.parameters() if p.ndim == 2 and recipe.muon_rate
        ]
        embeddings = self.bert.bert.embeddings
        words, places = embeddings.word_embeddings.weight, embeddings.position_embeddings.weight
        taken = set(map(id, [words, places, *matrices]))
        rest = [p for p in model.parameters() if p.requires_grad and id(p) not in taken]
        optimizer = adamw(rest, recipe.rate, recipe.weight_decay)
        fading = 0.0 if recipe.neighbour_heads else recipe.weight_decay  # It would erase the waves.
        for table, boost, decay in [
            (words, recipe.word_boost, recipe.weight_decay),
            (places, 1.0, fading),
        ]:
            group = {"params": [table], "lr": boost * recipe.rate, "weight_decay": decay}
            optimizer.add_param_group(group)
        if not recipe.muon_rate:
            return [optimizer]
        return [optimizer, Muon(matrices, recipe.muon_rate, recipe.weight_decay)]

    def _compiles(self) -> bool:
        settings = self.settings
        if settings.compile != "auto":
            return settings.compile
        tokens = self.steps * settings.chunks_per_step * settings.seq_len
        long = tokens >= _COMPILE_FROM_TOKENS or settings.bench > 0
        if settings.max_minutes:
            long = settings.max_minutes >= _COMPILE_FROM_MINUTES
        compiler = shutil.which(os.environ.get("CC", "cc")) is not None
        return self.device.type == "cuda" and long and compiler

    def phase(self, step: int) -> Phase:
        """Return what kind of step this is."""
        return self.recipe.phase_at(step, self.steps, self.settings.seq_len)

    def rate(self, step: int) -> float:
        return self.recipe.rate_at(step, self.steps)

    def update(self, step: int) -> None:
        if step < int(self.recipe.held_share * self.steps):
            hold_waves(self.bert)
        super().update(step)

    def make_batch(self, corrupted: Ids, labels: Ids, static_rate: float | None = None) -> Batch:
        """Return a micro-batch, for training or evaluation."""
        return as_batch(corrupted, labels, static_rate)

    def prepare(self, step: int) -> list[Batch]:
        # The whole step is masked at once, so that neither the micro-batch nor the number of
        # processes can change a mask.
        phase, rng = self.phase(step), np.random.default_rng([self.seed, 1, step])
        tokens = self.data.checked(self.data.stream.step(step, self.settings.chunks_per_step))
        corrupted, labels = mask_tokens(tokens, phase.mask_rate, self.data.vocabulary, rng)
        common: Batch = {
            "pieces": phase.pieces,
            "weight": 1 / max(1, int((labels != IGNORE).sum())),
        }
        if phase.sampled and self._sampler:
            candidates, shifts, labels = self._sampler.draw(labels, rng)
            common |= {
                "candidates": torch.from_numpy(candidates),
                "shifts": torch.from_numpy(shifts),
            }
        shape = (-1, self.micro_batch * phase.pieces, tokens.shape[1] // phase.pieces)
        static_rate = phase.mask_rate if self.device.type == "cuda" or self.compiled else None
        parts = zip(corrupted.reshape(shape), labels.reshape(shape), strict=True)
        return [self.make_batch(*part, static_rate) | common for part in parts]

    def injector(self, batch: Batch) -> Inject | None:
        """Return what to add to the layers' inputs for this batch, if anything."""
        return None

    def predictions(self, batch: Batch) -> Tensor:
        """Return the states that the output layer reads, one for each of the batch's labels."""
        run = self._encode if self.bert.training else encode
        pieces = batch.get("pieces", 1)
        hidden = run(self.bert, batch["ids"], batch["positions"], pieces, self.injector(batch))
        return self.bert.cls.predictions.transform(
            hidden.flatten(0, 1).index_select(0, batch["rows"])
        )

    def autocast(self) -> AbstractContextManager[Any]:
        """Return the context in which training computes."""
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16)

    def loss(self, batch: Batch) -> Tensor:
        output = self.bert.cls.predictions.decoder
        weight, bias = output.weight, output.bias
        if "candidates" in batch:
            weight = embedding(batch["candidates"], weight)
            bias = bias.index_select(0, batch["candidates"]) + batch["shifts"]
        with self.autocast():
            total = blocked_cross_entropy(self.predictions(batch), weight, bias, batch["labels"])
        return total * batch["weight"]

    def logits(self, corrupted: Ids, labels: Ids) -> Tensor:
        """Return float32 logits at the labelled positions, in reading order."""
        batch = self.make_batch(corrupted, labels)
        moved = {k: v.to(self.device) if isinstance(v, Tensor) else v for k, v in batch.items()}
        return self.bert.cls.predictions.decoder(self.predictions(moved))

    def evaluate(self) -> list[dict[str, Any]]:
        return held_out_scores(self.logits, self.data)

    def out_of_memory_advice(self) -> str:
        each = self.settings.chunks_per_step // world.size()
        smaller = [n for n in range(1, self.micro_batch // 2 + 1) if each % n == 0]
        if not smaller:
            return "micro_batch is already 1: lower seq_len, hidden_size or num_layers."
        return (
            f"Try micro_batch {smaller[-1]} with grad_accum {each // smaller[-1]}; "
            "the run goes on from its last checkpoint."
        )

    def export(self, folder: Path) -> None:
        """Save the model so that transformers loads it."""
        self.bert.save_pretrained(folder)
