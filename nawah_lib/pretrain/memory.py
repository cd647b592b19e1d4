"""A job's n-gram memory, whose tables stay on the host."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nawah_lib.ngram.addressing import canonical_token_ids
from nawah_lib.ngram.layer import TABLE_LEARNING_RATE_SCALE, NGramMemory
from nawah_lib.ngram.layout import MemoryConfig, check_room
from nawah_lib.ngram.model import attach_memory
from nawah_lib.ngram.store import HostStore, Lookup
from nawah_lib.pretrain.data import Data
from nawah_lib.pretrain.fused import Inject
from nawah_lib.runs.errors import InputError
from nawah_lib.training import world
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
        """Put the `layer` into a model, and make the `store` of its tables."""
        self.layer = layer = attach_memory(network, self.config, canonical_ids(data))
        if self.mapped_dir is None:
            check_room(layer.layout, copies=world.local_rank() + 1)
            if world.size() > 1:  # No process takes its share before all have looked.
                torch.distributed.barrier()
        self.store = HostStore(
            layer.layout, layer.canonical, device=device, mapped_dir=self.mapped_dir
        )
        layer.use_tables(self.store)
        layer.trains_tables = False  # Only the rows that `fetch` hands out get gradients.
        self._lookups: dict[int, Lookup] = {}
        if self.edit:
            self.edit(layer)

    def release(self) -> None:
        """Free the tables now. A job has reference cycles, so it would keep them for a while."""
        self.layer.tables, self._lookups = None, {}
        del self.store

    def fetch(self, step: int, batches: list[Batch]) -> list[Batch]:
        """Fetch the rows for the `ids` of this process's micro-batches; return the batches.

        On a GPU the loop calls this a step ahead, while the previous update may be running.
        """
        mine = batches[world.rank() :: world.size()]
        rows = self.layer.address(torch.cat([batch["ids"] for batch in mine]))
        if earlier := self._lookups.get(step):  # Left by a dry run
            earlier.take_gradients()
        self._lookups[step] = self.store.gather(rows)
        for batch, end in zip(mine, accumulate(len(one["ids"]) for one in mine), strict=True):
            batch["ngram"] = (step, slice(end - len(batch["ids"]), end))
        return batches

    def embeddings(self, batch: Batch) -> Tensor:
        """Return a batch's rows: with gradients if it came through `fetch`, else just read."""
        if "ngram" not in batch:
            return self.layer.read(self.layer.address(batch["ids"]))
        step, part = batch["ngram"]
        return self._lookups[step].embeddings(part)

    def update(self, step: int, learning_rate: float) -> None:
        """Apply a step's gradients, given the model's learning rate in that step."""
        self.store.update(self._lookups.pop(step), TABLE_LEARNING_RATE_SCALE * learning_rate)

    def injector(self, batch: Batch) -> Inject:
        """Return what adds a batch's rows in the fused forward pass."""
        embeddings = self.embeddings(batch)

        def inject(layer: int, hidden: Tensor) -> Tensor:
            return self.layer(hidden, embeddings) if layer == self.layer.config.layer else hidden

        return inject

    def passing_rows(self, network: Any, batch: Batch) -> AbstractContextManager[Any]:
        """Return a context in which the model's own forward pass gets a batch's rows."""
        embeddings = self.embeddings(batch)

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
