"""A small causal model, with or without a memory, as a job for the shared loop."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding
from transformers import PhiConfig, PhiForCausalLM

from nawah_lib.ngram.layer import MemoryConfig, NGramMemory
from nawah_lib.ngram.model import attach_memory
from nawah_lib.ngram.training import TableTrainer
from nawah_lib.pretrain.data import Data, Ids
from nawah_lib.pretrain.memory import canonical_ids
from nawah_lib.pretrain.model import start_at_unigrams
from nawah_lib.pretrain.recipes import Recipe
from nawah_lib.pretrain.shortcut import VocabularySampler
from nawah_lib.stages.pretrain.settings import PretrainSettings
from nawah_lib.training.blocked import IGNORE, blocked_cross_entropy
from nawah_lib.training.devices import choose_device, has_bf16, seeded
from nawah_lib.training.job import Batch, Job
from nawah_lib.training.optimizers import Muon, adamw

CAUSAL = Recipe(
    learning_rate=0.012,
    muon_learning_rate=0.02,
    weight_decay=0.0,
    warmup_fraction=0.03,
    decay_fraction=0.6,
    sampled_softmax_fraction=1.0,
    sampled_softmax_ids=768,
)
_SCORED_TOKENS = 4096  # At a time


class CausalJob(Job):
    """Trains a stock `PhiForCausalLM` to predict each next token but BOS, EOS and pad.

    Of the stock decoders, this one has both rotary positions and an output bias, which can start
    at the tokens' frequencies as BERT's does.
    """

    def __init__(
        self,
        settings: PretrainSettings,
        data: Data,
        steps: int,
        recipe: Recipe = CAUSAL,
        config: MemoryConfig | None = None,
        edit: Callable[[NGramMemory], None] = lambda _: None,
    ) -> None:
        self.settings, self.data, self.recipe = settings, data, recipe
        device = choose_device(settings.device)
        self.tables = None
        with seeded(settings.seed):
            self.decoder = model = _build_model(settings, data, device)
            if config:
                config = replace(config, read_right=False)
                edit(memory := attach_memory(model, config, canonical_ids(data)))
                self.tables = TableTrainer(memory.to(device), device)
        muon = recipe.muon_learning_rate
        matrices = [p for p in model.model.layers.parameters() if p.ndim == 2 and muon]
        taken = set(map(id, matrices))
        rest = [p for p in model.parameters() if id(p) not in taken]
        optimizers: list[Any] = [adamw(rest, recipe.learning_rate, recipe.weight_decay)]
        optimizers += [Muon(matrices, muon, recipe.weight_decay)] if muon else []
        super().__init__(model, optimizers, steps, seed=settings.seed, clip=None)
        self._bf16 = has_bf16(device)
        self._sampler = VocabularySampler(data.frequencies, recipe.sampled_softmax_ids)

    def rate(self, step: int) -> float:
        return self.recipe.rate_at(step, self.steps)

    def prepare(self, step: int) -> list[Batch]:
        tokens = self.data.checked(self.data.stream.step(step, self.settings.chunks_per_step))
        rng = np.random.default_rng([self.seed, 1, step])
        candidates, shifts, labels = self._sampler.draw(self._labels(tokens), rng)
        common: Batch = {
            "candidates": torch.from_numpy(candidates),
            "shifts": torch.from_numpy(shifts),
            "weight": 1 / max(1, int((labels != IGNORE).sum())),
        }
        size = self.settings.micro_batch_size(1, 32_768 if self.device.type == "cuda" else 4096)
        parts = (torch.from_numpy(array).split(size) for array in (tokens, labels))
        batches = [{"ids": ids, "labels": one} | common for ids, one in zip(*parts, strict=True)]
        return self.tables.fetch(step, batches) if self.tables else batches

    def loss(self, batch: Batch) -> Tensor:
        head, candidates = self.decoder.lm_head, batch["candidates"]
        # A sparse gradient is added into the tied embedding's dense one, which saves a second.
        weight = embedding(candidates, head.weight, sparse=True)
        bias = head.bias.index_select(0, candidates) + batch["shifts"]
        rows = {"ngram_embeddings": self.tables.embeddings(batch)} if self.tables else {}
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self._bf16):
            hidden = self._hidden(batch["ids"], **rows)
            total = blocked_cross_entropy(hidden, weight, bias, batch["labels"].flatten())
        return total * batch["weight"]

    def update(self, step: int) -> None:
        super().update(step)
        if self.tables:
            self.tables.update(step, self.recipe.learning_rate * self.rate(step))

    def buffers(self) -> dict[str, Tensor]:
        return dict(self.model.named_buffers())

    def save_extra(self, folder: Path) -> None:
        if self.tables:
            self.tables.store.write(folder)

    def load_extra(self, folder: Path) -> None:
        if self.tables:
            self.tables.store.load(folder)

    @torch.no_grad()
    def score(self, tokens: Ids) -> dict[str, Any]:
        """Score [chunks, length] with the full softmax in float32, as `masked_score` does."""
        head, labels, sums = self.decoder.lm_head, self._labels(tokens), []
        size = max(1, _SCORED_TOKENS // tokens.shape[1])
        parts = (torch.from_numpy(one).to(self.device).split(size) for one in (tokens, labels))
        for ids, truths in zip(*parts, strict=True):
            for hidden, truth in zip(self._hidden(ids).split(ids.shape[1]), truths, strict=True):
                sums.append(blocked_cross_entropy(hidden, head.weight, head.bias, truth).item())
        counts = (labels != IGNORE).sum(1)
        return {
            "loss": sum(sums) / max(1, int(counts.sum())),
            "chunk_losses": (sums / counts.clip(1)).tolist(),
            "chunk_tokens": counts.tolist(),
        }

    def _hidden(self, ids: Tensor, **rows: Tensor) -> Tensor:
        return self.decoder.model(ids, use_cache=False, **rows).last_hidden_state.flatten(0, 1)

    def _labels(self, tokens: Ids) -> Ids:
        specials = self.data.vocabulary.specials
        labels = np.roll(tokens, -1, axis=1)
        labels[np.isin(labels, [specials.bos, specials.eos, specials.pad])] = IGNORE
        labels[:, -1] = IGNORE
        return labels


def _build_model(settings: PretrainSettings, data: Data, device: torch.device) -> Any:
    specials, hidden = data.vocabulary.specials, settings.hidden_size
    config = PhiConfig(
        vocab_size=data.vocabulary.size,
        hidden_size=hidden,
        intermediate_size=4 * hidden,
        num_hidden_layers=settings.num_layers,
        num_attention_heads=max(1, hidden // 64),
        hidden_act="gelu",
        max_position_embeddings=max(2048, settings.seq_len),
        tie_word_embeddings=True,
        bos_token_id=specials.bos,
        eos_token_id=specials.eos,
        pad_token_id=specials.pad,
    )
    model: Any = PhiForCausalLM(config)
    if device.type == "cpu" and settings.seq_len <= 256:
        model.set_attn_implementation("eager")  # There flash attention is the slower.
    start_at_unigrams(model, data.frequencies)
    return model.to(device)
