"""Masked training with an n-gram memory, whose tables stay on the host."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nawah_lib.ngram.addressing import canonical_token_ids
from nawah_lib.ngram.layer import MemoryConfig
from nawah_lib.ngram.model import attach_memory, write_memory_model
from nawah_lib.ngram.training import TableTrainer
from nawah_lib.pretrain.data import Data
from nawah_lib.pretrain.job import PretrainJob
from nawah_lib.pretrain.shortcut import Inject
from nawah_lib.runs.errors import InputError
from nawah_lib.training.job import Batch


def canonical_ids(data: Data) -> Tensor:
    """Return the canonical ids of the data's tokenizer; generated ids have none, and stay apart."""
    if data.tokenizer_dir is None:
        return torch.arange(data.vocabulary.size)
    return canonical_token_ids(data.tokenizer, data.vocabulary.size)


class WithMemory(PretrainJob):
    """Trains a model with a memory. It hashes a batch's ids, which are the corrupted ones.

    Set `config`, and `mapped_dir` to keep the tables in a mapped file, before the job is built.
    """

    config: MemoryConfig
    mapped_dir: Path | None = None

    def build(self) -> torch.nn.Module:
        self.memory = attach_memory(self.network, self.config, canonical_ids(self.data))
        self.tables = TableTrainer(self.memory, self.device, self.mapped_dir)
        return self.network

    def prepare(self, step: int) -> list[Batch]:
        batches = super().prepare(step)
        if not self.tuned:
            batches = [batch | {"ids": batch["input_ids"]} for batch in batches]
        return self.tables.fetch(step, batches)

    def injector(self, batch: Batch) -> Inject:
        memory, embeddings = self.memory, self.tables.embeddings(batch)

        def inject(layer: int, hidden: Tensor) -> Tensor:
            return memory(hidden, embeddings) if layer == memory.config.layer else hidden

        return inject

    def loss(self, batch: Batch) -> Tensor:
        if self.tuned:
            return super().loss(batch)
        embeddings = self.tables.embeddings(batch)

        def pass_rows(_: Any, args: tuple, kwargs: dict[str, Any]) -> tuple:
            ids = args[0] if args else kwargs.get("input_ids")
            if ids is None or not torch.equal(ids, batch["ids"]):
                raise InputError(
                    "With ngram_memory, Method's loss must call the model on the batch's own "
                    "input_ids, whose rows were fetched. Change the ids in Method's mask instead."
                )
            return args, kwargs | {"ngram_embeddings": embeddings}

        base = self.network.base_model
        with base.register_forward_pre_hook(pass_rows, with_kwargs=True, prepend=True):
            return super().loss(batch)

    def update(self, step: int) -> None:
        super().update(step)
        self.tables.update(step, self.recipe.learning_rate * self.rate(step))

    def save_extra(self, folder: Path) -> None:
        super().save_extra(folder)
        self.tables.store.write(folder)

    def load_extra(self, folder: Path) -> None:
        super().load_extra(folder)
        self.tables.store.load(folder)

    def export(self, folder: Path) -> None:
        """Save the model so that `nawah_lib.ngram.load_memory_model` loads it."""
        write_memory_model(self.network, self.data.tokenizer, folder)
