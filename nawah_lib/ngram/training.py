"""Train a memory's tables alongside a job of the shared loop."""

from pathlib import Path

import torch
from torch import Tensor

from nawah_lib.ngram.layer import NGramMemory
from nawah_lib.ngram.layout import check_room
from nawah_lib.ngram.store import HostStore, Lookup
from nawah_lib.training import world
from nawah_lib.training.job import Batch

TABLE_LEARNING_RATE_SCALE = 5.0  # Times the model's learning rate, as in Engram


class TableTrainer:
    """Gives a memory a host store, fetches each step's rows, and updates them after the step."""

    def __init__(
        self, memory: NGramMemory, device: torch.device, mapped_dir: Path | None = None
    ) -> None:
        if mapped_dir is None:
            check_room(memory.layout, copies=world.local_rank() + 1)
            if world.size() > 1:  # No process takes its share before all have looked.
                torch.distributed.barrier()
        self.memory = memory
        self.store = HostStore(
            memory.layout, memory.canonical, device=device, mapped_dir=mapped_dir
        )
        memory.use_tables(self.store)
        self._lookups: dict[int, Lookup] = {}

    def fetch(self, step: int, batches: list[Batch]) -> list[Batch]:
        """Fetch the rows for the `ids` of this process's micro-batches; return the batches.

        On a GPU the loop calls this a step ahead, while the previous update may be running.
        """
        mine = batches[world.rank() :: world.size()]
        rows = self.memory.address(torch.cat([batch["ids"] for batch in mine]))
        self._lookups[step] = self.store.gather(rows)
        start = 0
        for batch in mine:
            batch["ngram"] = (step, slice(start, start + len(batch["ids"])))
            start += len(batch["ids"])
        return batches

    def embeddings(self, batch: Batch) -> Tensor:
        """Return a batch's rows: with gradients if it came through `fetch`, else just read."""
        if "ngram" not in batch:
            return self.memory.read(self.memory.address(batch["ids"]))
        step, part = batch["ngram"]
        return self._lookups[step].embeddings(part)

    def update(self, step: int, learning_rate: float) -> None:
        """Apply a step's gradients, given the model's learning rate in that step."""
        self.store.update(self._lookups.pop(step), TABLE_LEARNING_RATE_SCALE * learning_rate)
