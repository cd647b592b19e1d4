"""Masked training with an n-gram memory, whose tables stay on the host."""

from pathlib import Path

import torch
from torch import Tensor

from nawah_lib.ngram.addressing import canonical_token_ids
from nawah_lib.ngram.layer import MemoryConfig
from nawah_lib.ngram.model import attach_memory, write_memory_model
from nawah_lib.ngram.training import TableTrainer
from nawah_lib.pretrain.data import Data
from nawah_lib.pretrain.job import MaskedJob
from nawah_lib.pretrain.model import Inject
from nawah_lib.pretrain.recipes import Recipe
from nawah_lib.stages.pretrain.settings import PretrainSettings
from nawah_lib.tokenizer.folder import load_tokenizer
from nawah_lib.training.job import Batch


def memory_config(settings: PretrainSettings) -> MemoryConfig:
    """Return the memory that the settings describe."""
    return MemoryConfig(
        orders=tuple(settings.ngram_orders),
        heads_per_order=settings.ngram_heads_per_order,
        table_rows=settings.ngram_table_rows,
        embedding_dim=settings.ngram_embedding_dim,
        layer=min(1, settings.num_layers - 1),
        read_right=True,
    )


def canonical_ids(data: Data) -> Tensor:
    """Return the canonical ids of the data's tokenizer; generated ids have none, and stay apart."""
    if data.tokenizer_dir is None:
        return torch.arange(data.vocabulary.size)
    return canonical_token_ids(load_tokenizer(data.tokenizer_dir), data.vocabulary.size)


class MemoryJob(MaskedJob):
    """Trains `self.bert` with a memory. It hashes a batch's `ids`, which are the corrupted ones."""

    def __init__(
        self,
        settings: PretrainSettings,
        data: Data,
        steps: int,
        recipe: Recipe | None = None,
        config: MemoryConfig | None = None,
    ) -> None:
        self.config = config or memory_config(settings)
        super().__init__(settings, data, steps, recipe)

    def build(self) -> torch.nn.Module:
        self.memory = attach_memory(self.bert, self.config, canonical_ids(self.data))
        mapped_dir = self.settings.folder if self.settings.ngram_mapped else None
        self.tables = TableTrainer(self.memory, self.device, mapped_dir)
        return self.bert

    def prepare(self, step: int) -> list[Batch]:
        return self.tables.fetch(step, super().prepare(step))

    def injector(self, batch: Batch) -> Inject:
        memory, embeddings = self.memory, self.tables.embeddings(batch)

        def inject(layer: int, hidden: Tensor) -> Tensor:
            return memory(hidden, embeddings) if layer == memory.config.layer else hidden

        return inject

    def update(self, step: int) -> None:
        super().update(step)
        self.tables.update(step, self.recipe.rate * self.rate(step))

    def save_extra(self, folder: Path) -> None:
        self.tables.store.write(folder)

    def load_extra(self, folder: Path) -> None:
        self.tables.store.load(folder)

    def export(self, folder: Path) -> None:
        """Save the model so that `nawah_lib.ngram.load_memory_model` loads it."""
        assert self.data.tokenizer_dir, "a model of generated ids is never saved"
        write_memory_model(self.bert, load_tokenizer(self.data.tokenizer_dir), folder)
