"""A job's n-gram memory, whose tables stay on the host."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nawah_lib.ngram.addressing import canonical_token_ids
from nawah_lib.ngram.layer import NGramMemory
from nawah_lib.ngram.layout import MemoryConfig
from nawah_lib.ngram.model import attach_memory
from nawah_lib.ngram.training import TableTrainer
from nawah_lib.pretrain.data import Data
from nawah_lib.pretrain.fused import Inject
from nawah_lib.runs.errors import InputError
from nawah_lib.training.job import Batch


def canonical_ids(data: Data) -> Tensor:
    """Return the canonical ids of the data's tokenizer; generated ids have none, and stay apart."""
    if data.tokenizer_dir is None:
        return torch.arange(data.vocabulary.size)
    return canonical_token_ids(data.tokenizer, data.vocabulary.size)


@dataclass
class Memory:
    """The memory of one job. It hashes a batch's `ids`, which are the corrupted ones."""

    config: MemoryConfig
    mapped_dir: Path | None = None  # Keeps the tables in a mapped file there
    edit: Callable[[NGramMemory], None] | None = None  # The optimisers train what it adds.

    def attach(self, network: Any, data: Data, device: torch.device) -> None:
        """Put the `layer` into a model, and make its `tables`."""
        self.layer = attach_memory(network, self.config, canonical_ids(data))
        self.tables = TableTrainer(self.layer, device, self.mapped_dir)
        if self.edit:
            self.edit(self.layer)

    def injector(self, batch: Batch) -> Inject:
        """Return what adds a batch's rows in the fused forward pass."""
        embeddings = self.tables.embeddings(batch)

        def inject(layer: int, hidden: Tensor) -> Tensor:
            return self.layer(hidden, embeddings) if layer == self.layer.config.layer else hidden

        return inject

    def passing_rows(self, network: Any, batch: Batch) -> AbstractContextManager[Any]:
        """Return a context in which the model's own forward pass gets a batch's rows."""
        embeddings = self.tables.embeddings(batch)

        def pass_rows(_: Any, args: tuple, kwargs: dict[str, Any]) -> tuple:
            ids = args[0] if args else kwargs.get("input_ids")
            if ids is None or not torch.equal(ids, batch["ids"]):
                raise InputError(
                    "With ngram_memory, Method's loss must call the model on the batch's own "
                    "input_ids, whose rows were fetched. Change the ids in Method's mask instead."
                )
            return args, kwargs | {"ngram_embeddings": embeddings}

        base = network.base_model
        return base.register_forward_pre_hook(pass_rows, with_kwargs=True, prepend=True)
