"""Tables that stay on the host while the model trains on its device."""

import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from nawah_lib.ngram import fileset
from nawah_lib.ngram.addressing import integer_tensor
from nawah_lib.ngram.files import canonical_map, load_table_file
from nawah_lib.ngram.kernels import Floats, Indices, distinct_rows, sum_rows, update_rows
from nawah_lib.ngram.layout import NGramLayout, check_room
from nawah_lib.ngram.lookup import Lookup
from nawah_lib.ngram.tensorfile import BLOCK_ROWS
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import explain_disk_errors

_FETCHER = ThreadPoolExecutor(1, thread_name_prefix="ngram-fetch")  # Starts on first use


class HostStore:
    """Trainable tables, all zero at first, whose step costs the same however many rows they have.

    The optimiser is Adam without momentum or decay. An untouched row then stands still, so
    updating only the touched ones equals dense `Adam(betas=(0, beta))`. The EMA is kept as its
    lag behind the tables, which only shrinks between two touches, so it is exact too.

    With `mapped_dir`, the arrays live in nameless files in that folder instead of in memory.
    Under `torch.distributed`, each process holds a copy, and all must call `update` together.
    """

    def __init__(
        self,
        layout: NGramLayout,
        canonical: Any,
        *,
        device: str | torch.device = "cpu",
        beta: float = 0.999,
        eps: float = 1e-10,
        ema_decay: float = 0.99,
        mapped_dir: str | Path | None = None,
    ) -> None:
        if not (0 <= beta < 1 and 0 <= ema_decay < 1 and eps > 0):
            raise InputError(
                f"beta ({beta}) and ema_decay ({ema_decay}) must be at least 0 and below 1, "
                f"and eps ({eps}) above 0."
            )
        self.layout, self.canonical = layout, canonical_map(canonical)
        self.device = torch.device(device)
        self.beta, self.eps, self.ema_decay = float(beta), float(eps), float(ema_decay)
        if mapped_dir is None:
            check_room(layout)
        shape = (layout.total_rows, layout.embedding_dim)
        self.tables, self.second_moment, self.ema_lag = (
            _zeros(shape, np.float32, mapped_dir) for _ in range(3)
        )
        self.last_step = _zeros(shape[:1], np.int32, mapped_dir)  # When each row last changed
        self.step = 0
        self.loads = 0  # A load changes every row, whatever `last_step` says

    def gather(self, rows: Any) -> Lookup:
        """Fetch each distinct one of `rows` [batch, ..., tables] once, for training."""
        return Lookup(self, self._checked(rows), None)

    def prefetch(self, rows: Any) -> Lookup:
        """Like `gather`, but in the background. Rows that change meanwhile are fetched again."""
        return Lookup(self, self._checked(rows), _FETCHER)

    def update(self, lookup: Lookup, lr: float) -> None:
        """Take one step with the gradients that `lookup` has collected.

        Several processes average their gradients, as DistributedDataParallel does.
        """
        rows, gradients = lookup.take_gradients()
        if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            rows, gradients = _average_over_processes(rows, gradients)
        state = (self.tables, self.second_moment, self.ema_lag, self.last_step)
        rates = (float(lr), self.beta, self.eps, self.ema_decay)
        update_rows(*state, rows, gradients.float().cpu().numpy(), self.step + 1, *rates)
        self.step += 1  # Last, so that a fetch that overlaps the update counts as older than it

    def read(self, rows: Any) -> Tensor:
        """Return [..., embedding_dim] for `rows`, on the CPU and without gradients."""
        return torch.from_numpy(self.tables)[self._checked(rows)]

    def read_ema(self, rows: Any) -> Tensor:
        """Like `read`, from the moving average of the tables."""
        return torch.from_numpy(self._ema(self._checked(rows).numpy()))

    def ema_blocks(self) -> Iterator[Tensor]:
        """Yield the whole moving average, in blocks of rows."""
        for start in range(0, len(self.tables), BLOCK_ROWS):
            yield torch.from_numpy(self._ema(slice(start, start + BLOCK_ROWS)))

    def save(self, folder: str | Path) -> None:
        """Write the three files. If this is killed, `load` finds the last complete set."""
        fileset.save_set(self, Path(folder))

    def load(self, folder: str | Path) -> None:
        """Go on exactly from the three files in `folder`."""
        self.loads += 1
        fileset.load_set(self, Path(folder))
        self.loads += 1

    def start_from(self, path: str | Path) -> None:
        """Take the tables of one table file, with a new optimiser and EMA."""
        self.loads += 1
        tables = torch.from_numpy(self.tables)
        load_table_file(path, self.layout, out=tables, expected_canonical=self.canonical)
        for array in (self.second_moment, self.ema_lag, self.last_step):
            array.fill(0)
        self.step = 0
        self.loads += 1

    def _checked(self, rows: Any) -> Tensor:
        return integer_tensor("Table rows", rows, len(self.tables)).cpu()

    def _ema(self, rows: Indices | slice) -> Floats:
        shrink = np.float32(self.ema_decay ** (self.step - self.last_step[rows]))
        return self.tables[rows] + np.expand_dims(shrink, -1) * self.ema_lag[rows]


def _zeros(shape: tuple[int, ...], dtype: type, mapped_dir: str | Path | None) -> Any:
    if mapped_dir is None:
        array: Any = np.empty(shape, dtype)
        array.fill(0)  # Takes the page faults now, instead of scattered over the first steps
        return array
    folder = Path(mapped_dir)
    with explain_disk_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            if hasattr(os, "posix_fallocate"):  # A disk that fills under a mapping is a crash
                size = int(np.prod(shape)) * np.dtype(dtype).itemsize
                os.posix_fallocate(file.fileno(), 0, size)
            return np.asarray(np.memmap(file, dtype, "w+", shape=shape))


def _average_over_processes(rows: Indices, gradients: Tensor) -> tuple[Indices, Tensor]:
    """Give every process the same rows and mean gradients, summed in the order of the ranks."""
    world, device = dist.get_world_size(), gradients.device

    def from_all(part: Tensor, counts: list[int]) -> Tensor:
        padded = part.new_zeros((max(counts), *part.shape[1:]))
        padded[: len(part)] = part
        parts = [torch.empty_like(padded) for _ in range(world)]
        dist.all_gather(parts, padded)
        return torch.cat([p[:count] for p, count in zip(parts, counts, strict=True)]).cpu()

    counts = from_all(torch.tensor([len(rows)], device=device), [1] * world).tolist()
    all_rows = from_all(torch.from_numpy(rows).to(device), counts)
    distinct, places = distinct_rows(all_rows.numpy())
    sums = sum_rows(from_all(gradients.float(), counts).numpy(), places, len(distinct))
    return distinct, torch.from_numpy(sums).div_(world)
