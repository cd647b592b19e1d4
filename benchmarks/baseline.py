"""The baseline of all training benchmarks: the reference recipe in transformers' `Trainer`.

It computes in float32 on a CPU, and in bfloat16 on a GPU. It uses nothing from `nawah_lib`.
"""

import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import BertConfig, BertForMaskedLM, Trainer, TrainerCallback, TrainingArguments

BOS, EOS, PAD, MASK, VOCABULARY = 1, 2, 3, 4, 32_000
REFERENCE_RATE = 6e-4


class HeadAtMasks(BertForMaskedLM):
    """Stock BERT whose head runs only where there is a label."""

    def forward(self, input_ids: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        picked = labels != -100
        logits = self.cls(self.bert(input_ids).last_hidden_state[picked])
        return {"loss": torch.nn.functional.cross_entropy(logits, labels[picked])}


class _Steps(TrainerCallback):
    """Note when each step ends, and stop early if asked to."""

    def __init__(self, stop_after: int, on_step: Callable[[int], Any]) -> None:
        self.ends: list[float] = []
        self.stop_after, self.on_step = stop_after, on_step

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.ends.append(time.perf_counter())

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.ends.append(time.perf_counter())
        self.on_step(state.global_step)
        control.should_training_stop = state.global_step >= self.stop_after


def reference_order(bins: Sequence[Path], length: int, held_out: int = 2048) -> np.ndarray:
    """Return the training chunks of two raw bins, in equal shares and in the reference's order."""
    tokens = [np.fromfile(path, dtype="<u2") for path in bins]
    count = min(len(one) // length for one in tokens)
    chunks = np.concatenate([one[: count * length].reshape(count, length) for one in tokens])
    return chunks[np.random.default_rng(1234).permutation(len(chunks))[:-held_out]]


def _masked(chunk: np.ndarray, rate: float, rng: np.random.Generator) -> dict[str, torch.Tensor]:
    ids = chunk.astype(np.int64)
    picked = (rng.random(len(ids)) < rate) & ~np.isin(ids, (BOS, EOS, PAD))
    fate = rng.random(len(ids))
    replacement = np.where(fate < 0.8, MASK, rng.integers(5, VOCABULARY, len(ids)))
    return {
        "input_ids": torch.from_numpy(np.where(picked & (fate < 0.9), replacement, ids)),
        "labels": torch.from_numpy(np.where(picked, ids, -100)),
    }


class _Stream(torch.utils.data.IterableDataset):
    def __init__(self, chunks: np.ndarray, steps: int, batch: int) -> None:
        self.chunks, self.steps, self.batch = chunks, steps, batch

    def __iter__(self) -> Any:
        rng = np.random.default_rng(1234)
        for place in range(self.steps * self.batch):
            rate = 0.30 if place // self.batch < int(0.89 * self.steps) else 0.15
            yield _masked(self.chunks[place % len(self.chunks)], rate, rng)


def train_baseline(
    chunks: np.ndarray,
    steps: int,
    batch: int,
    rate: float = REFERENCE_RATE,
    stop_after: int | None = None,
    compiled: bool = False,
    on_gpu: bool = False,
    micro_batch: int = 0,
    dropout: float = 0.1,
    cpu_bf16: bool = False,
    on_step: Callable[[int], Any] = int,
    attention: str = "sdpa",
) -> tuple[BertForMaskedLM, np.ndarray]:
    """Train with a schedule of `steps`; return the model and the seconds that each step took."""
    torch.manual_seed(1234)
    config = BertConfig(
        vocab_size=VOCABULARY,
        hidden_dropout_prob=dropout,
        attention_probs_dropout_prob=dropout,
        hidden_size=128,
        num_hidden_layers=8,
        num_attention_heads=2,
        intermediate_size=512,
        max_position_embeddings=2048,
        pad_token_id=PAD,
        attn_implementation=attention,
    )
    model = HeadAtMasks(config)
    clock = _Steps(stop_after or steps, on_step)
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=micro_batch or batch,
            gradient_accumulation_steps=batch // (micro_batch or batch),
            optim="adamw_torch_fused",
            learning_rate=rate,
            warmup_steps=steps // 20,
            lr_scheduler_type="cosine",
            adam_beta2=0.95,
            weight_decay=0.1,
            max_grad_norm=1.0,
            torch_compile=compiled,
            use_cpu=not on_gpu,
            bf16=on_gpu or cpu_bf16,
            dataloader_num_workers=4 * on_gpu,
            seed=1234,
            logging_steps=50,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        stream = _Stream(chunks, steps, batch)
        Trainer(model, arguments, train_dataset=stream, callbacks=[clock]).train()
    return model, np.diff(clock.ends)
