"""A small causal model, with or without a memory, as a job for the shared loop."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding
from transformers import PhiConfig, PhiForCausalLM

from nawah_lib.pretrain.data import Data, Ids, Vocabulary
from nawah_lib.pretrain.fused import VocabularySampler
from nawah_lib.pretrain.memory import Memory
from nawah_lib.pretrain.model import start_at_unigrams
from nawah_lib.pretrain.recipes import Recipe
from nawah_lib.training.blocked import IGNORE, blocked_cross_entropy
from nawah_lib.training.job import Batch, Job
from nawah_lib.training.optimizers import Muon, adamw

_SCORED_TOKENS = 4096  # At a time


def build_decoder(vocabulary: Vocabulary, hidden: int, layers: int, length: int) -> Any:
    """Return a new stock `PhiForCausalLM`.

    Of the stock decoders, this one has both rotary positions and an output bias, which can start
    at the tokens' frequencies as BERT's does.
    """
    config = PhiConfig(
        vocab_size=vocabulary.size,
        hidden_size=hidden,
        intermediate_size=4 * hidden,
        num_hidden_layers=layers,
        num_attention_heads=max(1, hidden // 64),
        hidden_act="gelu",
        max_position_embeddings=max(2048, length),
        tie_word_embeddings=True,
        bos_token_id=vocabulary.specials.bos,
        eos_token_id=vocabulary.specials.eos,
        pad_token_id=vocabulary.specials.pad,
    )
    return PhiForCausalLM(config)


class CausalJob(Job):
    """Trains `network`, from `build_decoder`, to predict each next token but BOS, EOS and pad."""

    def __init__(
        self,
        network: Any,
        data: Data,
        recipe: Recipe,
        steps: int,
        *,
        seed: int,
        micro_batch: int,
        device: torch.device,
        bf16: bool = False,
        memory: Memory | None = None,
    ) -> None:
        self.network, self.data, self.recipe, self.memory = network, data, recipe, memory
        self.micro_batch, self.bf16 = micro_batch, bf16
        if device.type == "cpu" and data.stream.length <= 256:
            network.set_attn_implementation("eager")  # There flash attention is the slower.
        start_at_unigrams(network, data.frequencies)
        if memory:
            memory.attach(network, data, device)
        muon = recipe.muon_learning_rate
        matrices = [p for p in network.to(device).model.layers.parameters() if p.ndim == 2 and muon]
        taken = set(map(id, matrices))
        rest = [p for p in network.parameters() if id(p) not in taken]
        optimizers: list[Any] = [adamw(rest, recipe.learning_rate, recipe.weight_decay)]
        optimizers += [Muon(matrices, muon, recipe.weight_decay)] if muon else []
        super().__init__(network, optimizers, steps, seed=seed, clip=None)
        self._sampler = VocabularySampler(data.frequencies, recipe.sampled_softmax_ids)

    def rate(self, step: int) -> float:
        return self.recipe.rate_at(step, self.steps)

    def prepare(self, step: int) -> list[Batch]:
        tokens, rng = self.data.batch(step), np.random.default_rng([self.seed, 1, step])
        candidates, shifts, labels = self._sampler.draw(self._labels(tokens), rng)
        common: Batch = {
            "candidates": torch.from_numpy(candidates),
            "shifts": torch.from_numpy(shifts),
            "weight": 1 / max(1, int((labels != IGNORE).sum())),
        }
        parts = (torch.from_numpy(array).split(self.micro_batch) for array in (tokens, labels))
        batches = [{"ids": ids, "labels": one} | common for ids, one in zip(*parts, strict=True)]
        return self.memory.fetch(step, batches) if self.memory else batches

    def loss(self, batch: Batch) -> Tensor:
        head, candidates = self.network.lm_head, batch["candidates"]
        # A sparse gradient is added into the tied embedding's dense one, which saves a second.
        weight = embedding(candidates, head.weight, sparse=True)
        bias = head.bias.index_select(0, candidates) + batch["shifts"]
        rows = {"ngram_embeddings": self.memory.embeddings(batch)} if self.memory else {}
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16):
            hidden = self._hidden(batch["ids"], **rows)
            total = blocked_cross_entropy(hidden, weight, bias, batch["labels"].flatten())
        return total * batch["weight"]

    def update(self, step: int) -> None:
        super().update(step)
        if self.memory:
            self.memory.update(step, self.recipe.learning_rate * self.multiplier)

    def buffers(self) -> dict[str, Tensor]:
        return dict(self.model.named_buffers())

    def save_extra(self, folder: Path) -> None:
        if self.memory:
            self.memory.store.write(folder)

    def load_extra(self, folder: Path) -> None:
        if self.memory:
            self.memory.store.load(folder)

    @torch.no_grad()
    def score(self, tokens: Ids) -> dict[str, Any]:
        """Score [chunks, length] with the full softmax in float32, as `masked_score` does."""
        head, labels, sums = self.network.lm_head, self._labels(tokens), []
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
        return self.network.model(ids, use_cache=False, **rows).last_hidden_state.flatten(0, 1)

    def _labels(self, tokens: Ids) -> Ids:
        specials = self.data.vocabulary.specials
        labels = np.roll(tokens, -1, axis=1)
        labels[np.isin(labels, [specials.bos, specials.eos, specials.pad])] = IGNORE
        labels[:, -1] = IGNORE
        return labels
