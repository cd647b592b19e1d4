"""A small causal model, with or without a memory, as a job for the shared loop."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding
from transformers import PhiConfig, PhiForCausalLM

from nawah_lib.ngram.layer import MemoryConfig
from nawah_lib.ngram.model import attach_memory
from nawah_lib.ngram.training import TableTrainer
from nawah_lib.pretrain.data import Data, Ids
from nawah_lib.pretrain.memory import canonical_ids
from nawah_lib.pretrain.recipes import Recipe
from nawah_lib.pretrain.shortcut import VocabularySampler
from nawah_lib.stages.pretrain.settings import PretrainSettings
from nawah_lib.training.blocked import IGNORE, blocked_cross_entropy
from nawah_lib.training.devices import choose_device, has_bf16
from nawah_lib.training.job import Batch, Job
from nawah_lib.training.optimizers import Muon, adamw

CAUSAL = Recipe(
    learning_rate=0.012,
    muon_learning_rate=0.02,
    weight_decay=0.0,
    warmup_fraction=0.03,
    decay_fraction=0.6,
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
    ) -> None:
        self.settings, self.data, self.recipe = settings, data, recipe
        device = choose_device(settings.device)
        torch.manual_seed(settings.seed)
        self.decoder = model = _build_model(settings, data, device)
        self.tables = None
        if config:
            memory = attach_memory(model, replace(config, read_right=False), canonical_ids(data))
            self.tables = TableTrainer(memory, device)
        matrices = [p for p in model.model.layers.parameters() if p.ndim == 2]
        taken = set(map(id, matrices))
        rest = [p for p in model.parameters() if id(p) not in taken]
        optimizers = [
            adamw(rest, recipe.learning_rate, recipe.weight_decay),
            Muon(matrices, recipe.muon_learning_rate or recipe.learning_rate, recipe.weight_decay),
        ]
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
            hidden = self.decoder.model(batch["ids"], **rows).last_hidden_state.flatten(0, 1)
            total = blocked_cross_entropy(hidden, weight, bias, batch["labels"].flatten())
        return total * batch["weight"]

    def update(self, step: int) -> None:
        super().update(step)
        if self.tables:
            self.tables.update(step, self.recipe.learning_rate * self.rate(step))

    @torch.no_grad()
    def score(self, tokens: Ids) -> float:
        """Return the mean loss on [chunks, length], with the full softmax in float32."""
        head, labels, total = self.decoder.lm_head, self._labels(tokens), 0.0
        size = max(1, _SCORED_TOKENS // tokens.shape[1])
        parts = (torch.from_numpy(one).to(self.device).split(size) for one in (tokens, labels))
        for ids, truth in zip(*parts, strict=True):
            hidden = self.decoder.model(ids, use_cache=False).last_hidden_state.flatten(0, 1)
            total += blocked_cross_entropy(hidden, head.weight, head.bias, truth.flatten()).item()
        return total / max(1, int((labels != IGNORE).sum()))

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
    logs = np.log(data.frequencies)
    model.lm_head.bias.data.copy_(torch.from_numpy(logs - logs.mean()))
    return model.to(device)
