"""Train an adapter through a packed model, with the loop that all stages share."""

import time
from collections.abc import Sequence
from dataclasses import asdict
from functools import lru_cache
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from nawah_lib.onebit.adapter import new_adapter
from nawah_lib.onebit.data import Example, Examples
from nawah_lib.onebit.model import build_model
from nawah_lib.onebit.recompute import recompute_blocks, release_free_memory
from nawah_lib.onebit.standin import tiny_model
from nawah_lib.onebit.vocabulary import Vocabulary
from nawah_lib.training.blocked import IGNORE, block_rows, frozen_head_cross_entropy
from nawah_lib.training.job import Batch, Job
from nawah_lib.training.optimizers import adamw
from nawah_lib.training.schedules import warmup_hold_decay
from nawah_lib.verdicts import difference, mean_loss

LESS_MEMORY = "Lower micro_batch, seq_len or rank, or choose fewer targets or another device."


class FinetuneJob(Job):
    """Next-token loss on examples, each seen once in every pass, in an order set by the seed."""

    def __init__(
        self,
        model: Any,
        examples: Examples,
        steps: int,
        *,
        learning_rate: float = 2e-4,
        micro_batch: int = 2,
        grad_accum: int = 1,
        seed: int = 1234,
    ) -> None:
        pairs = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = adamw(pairs, learning_rate, weight_decay=0.0, betas=(0.9, 0.999))
        super().__init__(model, [optimizer], steps, seed=seed)
        self.decoder, self.head, self.examples = model.model, model.lm_head, examples
        if examples.has_chats:
            model.system_prompt, model.thinking = examples.system, examples.thinking
        self.micro_batch, self.grad_accum = micro_batch, grad_accum
        self.tf32 = self.head.precision != torch.float32
        self.held_out_losses: list[NDArray[np.float64]] = []  # Each sequence's, at each evaluation
        recompute_blocks(model)
        release_free_memory(model)

    def prepare(self, step: int) -> list[Batch]:
        size, pool = self.micro_batch * self.grad_accum, self.examples.train
        places = (divmod(place, len(pool)) for place in range(step * size, (step + 1) * size))
        return self._batches([pool[_order(self.seed, epoch, len(pool))[i]] for epoch, i in places])

    def _batches(self, examples: Sequence[Example]) -> list[Batch]:
        """Pad on the right, where a causal model needs no mask. Every token weighs the same."""
        total = sum(int(example.mask.sum()) for example in examples)
        batches = []
        for start in range(0, len(examples), self.micro_batch):
            part = examples[start : start + self.micro_batch]
            ids = np.zeros((len(part), max(len(example.ids) for example in part)), np.int64)
            labels = np.full_like(ids, IGNORE)
            for row, example in enumerate(part):
                ids[row, : len(example.ids)] = example.ids
                labels[row, : len(example.ids)] = np.where(example.mask, example.ids, IGNORE)
            inputs, wanted = torch.tensor(ids[:, :-1]), torch.tensor(labels[:, 1:]).flatten()
            places = (wanted != IGNORE).nonzero()[:, 0]
            batches.append({"ids": inputs, "places": places, "labels": wanted[places], "of": total})
        return batches

    def loss(self, batch: Batch) -> torch.Tensor:
        if self.head.lora_a is not None:
            return self._token_losses(batch).sum() / batch["of"]
        hidden, labels = self._hidden(batch), batch["labels"]
        return frozen_head_cross_entropy(hidden, self.head, labels, self._rows) / batch["of"]

    def _hidden(self, batch: Batch) -> torch.Tensor:
        return self.decoder(batch["ids"]).last_hidden_state.flatten(0, 1)[batch["places"]]

    @property
    def _rows(self) -> int:
        """The positions whose logits exist at once. More, if each pass decodes the whole head."""
        decodes = self.device.type == "cpu" and not self.head.uses_tables
        more = 4 if decodes and self.head.lora_a is None else 1
        return more * block_rows(self.head.shape[0], self.device)

    def _token_losses(self, batch: Batch) -> torch.Tensor:
        def losses(hidden: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
            return torch.nn.functional.cross_entropy(self.head(hidden), labels, reduction="none")

        hidden, labels = (one.split(self._rows) for one in (self._hidden(batch), batch["labels"]))
        blocks = zip(hidden, labels, strict=True)
        return torch.cat([checkpoint(losses, *block, use_reentrant=False) for block in blocks])

    def rate(self, step: int) -> float:
        return warmup_hold_decay(step, self.steps, min(100, self.steps // 20), 0.5)

    def evaluate(self) -> list[dict[str, Any]]:
        tokens = self._held_out_tokens()
        losses = np.concatenate([*map(self._score, self._batches(self.examples.held_out))])
        self.held_out_losses.append(np.add.reduceat(losses, np.cumsum(tokens) - tokens) / tokens)
        return [{"loss": float(losses.mean()), "tokens": len(losses)}]

    def _held_out_tokens(self) -> list[int]:
        return [int(example.mask.sum()) for example in self.examples.held_out]

    def held_out_metrics(self) -> dict[str, Any]:
        """Compare the last evaluation with the first, sequence by sequence."""
        first = last = change = None
        if tokens := self._held_out_tokens():
            if len(self.held_out_losses) < 2:  # The run resumed from its last step.
                self.evaluate()
            first, last = (mean_loss(self.held_out_losses[at], tokens) for at in (0, -1))
            change = difference(last, first) if len(tokens) > 1 else None
        return {
            "held_out_loss_before": first and first.mean,
            "held_out_loss_after": last and last.mean,
            "held_out_change": change and asdict(change),
            "held_out_sequences": len(tokens),
        }

    @torch.inference_mode()
    def _score(self, batch: Batch) -> NDArray[np.float64]:
        return self._token_losses(self.to_device(batch)).double().cpu().numpy()

    def expected_seconds(self, evaluations: int) -> float:
        """Estimate all steps, and so many passes over the held-out data, from one forward pass."""
        self._score(*self._batches([Example(np.zeros(8, np.int32))]))  # It loads the kernels.
        batch, started = self.prepare(0)[0], time.perf_counter()
        self._score(batch)
        per_token = (time.perf_counter() - started) / batch["ids"].numel()
        timed = range(min(self.steps, 200))  # Enough steps to know their mean size, with padding
        tokens = sum(one["ids"].numel() for step in timed for one in self.prepare(step))
        held_out = sum(len(example.ids) for example in self.examples.held_out)
        # A step is a forward pass, its recomputation, and a backward pass.
        return per_token * (3 * tokens * self.steps / len(timed) + evaluations * held_out)

    def out_of_memory_advice(self) -> str:
        return LESS_MEMORY


@lru_cache(maxsize=2)
def _order(seed: int, epoch: int, count: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, epoch]).permutation(count)


def dry_job(family: str) -> FinetuneJob:
    """Return a fixed small job on a tiny model of an architecture, for a dry step."""
    file = tiny_model(family)
    model = build_model(file, new_adapter(file, ["all"], rank=2, alpha=None, seed=0))
    pool = [Example(np.arange(size, dtype=np.int32) * 7, size // 3) for size in (9, 14)]
    job = FinetuneJob(model, Examples(pool, [], []), steps=1)
    job.clip = None  # Or the norm of any gradient would be 1.
    return job


def generate(model: Any, vocabulary: Vocabulary, ids: Sequence[int], new_tokens: int = 16) -> str:
    """Continue some ids greedily, so that only the model explains a difference."""
    return generate_each(model, vocabulary, [ids], new_tokens)[0]


@torch.inference_mode()
def generate_each(
    model: Any, vocabulary: Vocabulary, prompts: Sequence[Sequence[int]], new_tokens: int
) -> list[str]:
    """Do as `generate` does for each prompt."""
    # Two take little longer than one, but their padding needs a mask of their length squared.
    texts, size = [], 2 if all(len(ids) <= 512 for ids in prompts) else 1
    for first in range(0, len(prompts), size):
        rows = [torch.tensor(ids, device=model.device) for ids in prompts[first : first + size]]
        start = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left")
        whole = model.generate(
            start.clamp(min=0),
            attention_mask=(start >= 0).long(),
            max_new_tokens=new_tokens,
            do_sample=False,
            eos_token_id=vocabulary.stops,
            pad_token_id=vocabulary.eos,
        )
        for new in whole[:, start.shape[1] :].tolist():
            texts.append(vocabulary.decode([*takewhile(lambda x: x not in vocabulary.stops, new)]))
    return texts
