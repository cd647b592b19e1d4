"""Tables that stay on the host while the model trains: lookups, updates and the three files."""

import os
import tempfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nawah_lib.ngram import files
from nawah_lib.ngram.addressing import canonical_map, integer_tensor
from nawah_lib.ngram.kernels import Floats, Indices, distinct_rows, update_rows
from nawah_lib.ngram.layout import NGramLayout, check_room
from nawah_lib.ngram.tensorfile import TensorFile, write_tensors
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import explain_disk_errors
from nawah_lib.runs.publish import publishing
from nawah_lib.training import world

_FETCHER = ThreadPoolExecutor(1, thread_name_prefix="ngram-fetch")  # Starts on first use
NEVER_APPLIED = (
    "The n-gram tables got gradients that were never applied, so they are not learning. Give "
    "transformers' Trainer callbacks=[TableCallback()], or in a loop of your own call "
    "memory.update(lr) after each step. To keep them as they are, set memory.trains_tables = False."
)
_ARRAYS = ("second_moment", "ema_lag", "last_step")
_HYPERPARAMETERS = ("beta", "eps", "ema_decay")


class Lookup:
    """The distinct rows of one step. However early it was made, it gives their current values."""

    def __init__(self, store: "HostStore", indices: Tensor, ahead: bool) -> None:
        self._store = store
        self._fetching = _FETCHER.submit(self._fetch, indices.clone()) if ahead else None
        if not ahead:
            self._fetch(indices)

    @property
    def rows(self) -> Indices:
        """The distinct rows, in order of first appearance. This waits until they are fetched."""
        if self._fetching is not None:
            self._fetching.result()
            self._fetching = None
        return self._rows

    def embeddings(self, part: slice = slice(None)) -> Tensor:
        """Return [batch, ..., tables * embedding_dim] for `part` of the batch, with gradients."""
        self._refresh(self.rows)
        places = self._places[part]
        if places.device.type == "cpu":  # Each device gets its fastest repeatable backward pass.
            rows = self._values.index_select(0, places.flatten()).unflatten(0, places.shape)
        else:
            rows = torch.nn.functional.embedding(places, self._values)
        if rows.requires_grad:
            rows.register_hook(lambda _: self._store.unapplied.update({self: None}))
        return rows.flatten(-2)

    def take_gradients(self) -> tuple[Indices, Floats]:
        """Return the distinct rows with their summed gradients, and clear those."""
        rows = self.rows
        found, self._values.grad = self._values.grad, None
        self._store.unapplied.pop(self, None)
        return rows, (torch.zeros_like(self._values) if found is None else found).cpu().numpy()

    def _fetch(self, indices: Tensor) -> None:
        store = self._store
        self._seen = (store.loads, store.step)  # Before reading: see `_refresh`
        self._rows, places = distinct_rows(indices.contiguous().view(-1).numpy())
        host = store.tables.take(self._rows, 0), places.reshape(indices.shape)
        values, self._places = _to_device(store.device, *host)
        self._values = values.requires_grad_()

    def _refresh(self, rows: Indices) -> None:
        """Read again the rows that were updated after the fetch began, half-written ones too."""
        store, (loads, step) = self._store, self._seen
        if (loads, step) != (store.loads, store.step):
            stale = np.flatnonzero((store.last_step[rows] > step) | (loads != store.loads))
            places, values = _to_device(store.device, stale, store.tables.take(rows[stale], 0))
            self._values.data.index_copy_(0, places, values)
            self._seen = (store.loads, store.step)


def _to_device(device: torch.device, *arrays: Any) -> list[Tensor]:
    tensors = map(torch.from_numpy, arrays)
    if device.type != "cuda":
        return [tensor.to(device) for tensor in tensors]
    # On a stream of its own, the copy overlaps the step that is running.
    with torch.cuda.stream(stream := torch.cuda.Stream(device)):
        copies = [tensor.pin_memory().to(device, non_blocking=True) for tensor in tensors]
    stream.synchronize()
    for copy in copies:
        copy.record_stream(torch.cuda.default_stream(device))
    return copies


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
            raise InputError("beta and ema_decay must be from 0 to below 1, and eps above 0.")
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
        self.unapplied: dict[Lookup, None] = {}  # The lookups that hold gradients, in order
        self._saves: list[dict[str, str]] = []  # The stamps of the sets that it descends from

    def gather(self, rows: Any) -> Lookup:
        """Fetch each distinct one of `rows` [batch, ..., tables] once, for training."""
        return Lookup(self, self._checked(rows), ahead=False)

    def prefetch(self, rows: Any) -> Lookup:
        """Like `gather`, but in the background. Rows that change meanwhile are fetched again."""
        return Lookup(self, self._checked(rows), ahead=True)

    def update(self, lookup: Lookup | None, lr: float) -> None:
        """Take one step with the gradients that `lookup` has collected, or with None all lookups.

        Several processes average their gradients, as DistributedDataParallel does.
        """
        taken = [one.take_gradients() for one in ([lookup] if lookup else list(self.unapplied))]
        if not taken:
            raise InputError(
                "The n-gram tables have no gradients to apply. Get the rows with memory.fetch, "
                "and update after the backward pass."
            )
        rows, gradients = _summed(taken)
        if world.size() > 1:
            rows, gradients = _summed(world.gather((rows, gradients)))
            gradients /= world.size()
        state = (self.tables, self.second_moment, self.ema_lag, self.last_step)
        constants = (float(lr), self.beta, self.eps, self.ema_decay)
        update_rows(*state, rows, gradients, self.step + 1, *constants)
        self.step += 1  # Last, so that a fetch that overlaps the update counts as older than it

    def read(self, rows: Any) -> Tensor:
        """Return [..., embedding_dim] for `rows`, on the CPU and without gradients."""
        return torch.from_numpy(self.tables)[self._checked(rows)]

    def read_ema(self, rows: Any) -> Tensor:
        """Like `read`, from the moving average of the tables."""
        rows = self._checked(rows).numpy()
        shrink = np.float32(self.ema_decay ** (self.step - self.last_step[rows]))
        return torch.from_numpy(self.tables[rows] + np.expand_dims(shrink, -1) * self.ema_lag[rows])

    def save(self, folder: str | Path, *, force: bool = False) -> None:
        """Publish the three files as `folder`. If this is killed, `load` finds a complete set.

        An earlier save of this store, or what it loaded, is replaced. Other tables take `force`.
        """
        folder, protect = Path(folder), "other trained tables"
        files.finish_save(folder)
        with suppress(InputError):  # There may be no tables yet.
            if _stamp_of(TensorFile(folder / files.NGRAM_TABLES_FILE)) in self._saves:
                protect = ""
        # A copy of the three files has no record, nor has a save of the first release.
        ours = {path.name for path in folder.glob("[!.]*")} == {*files.TABLE_FILES}
        with publishing(folder, "ngram-tables", protect=protect, force=force, ours=ours) as partial:
            self.write(partial)

    def write(self, folder: Path) -> None:
        """Write the three files into a new folder that the caller publishes, as a checkpoint."""
        if self.unapplied and not self.step:
            raise InputError(NEVER_APPLIED)
        checksum = f"{zlib.crc32(self.tables.data):08x}"
        stamp = {"step": str(self.step), files.TABLES_CHECKSUM: checksum}
        *paths, optimizer = (folder / name for name in files.TABLE_FILES)
        layout, ema = self.layout, files.in_blocks(self.read_ema, self.layout)
        for path, rows in zip(paths, (self.tables, ema), strict=True):
            files.save_table_file(path, rows, layout, self.canonical, metadata=stamp, checksum=True)
        # The lag is stored as it stands: rebuilt from the EMA file, it would be rounded.
        arrays = {name: torch.from_numpy(getattr(self, name)) for name in _ARRAYS}
        constants = {name: repr(getattr(self, name)) for name in _HYPERPARAMETERS}
        write_tensors(optimizer, arrays, stamp | constants, checksum=True)
        self._saves.append(stamp)

    def load(self, folder: str | Path) -> None:
        """Resume exactly from the three files in `folder`, which are checked first."""
        files.finish_save(folder := Path(folder))
        tables, ema, state = (folder / name for name in files.TABLE_FILES)
        reader = files.TableReader(tables, self.layout, expected_canonical=self.canonical)
        optimizer, stamp = files.open_checked(state), _stamp_of(reader.file)
        if not stamp["step"] or not stamp == _stamp_of(TensorFile(ema)) == _stamp_of(optimizer):
            raise InputError(
                f"{folder}: the three n-gram files are not from one save of a host store. "
                "Restore a whole set, or begin anew from the tables alone with start_from."
            )
        for name in _HYPERPARAMETERS:
            if (saved := optimizer.metadata.get(name)) != repr(getattr(self, name)):
                raise InputError(f"{state} was trained with {name} {saved}. Give the store that.")
        # The update looks up each row's gap without checking it.
        integer_tensor(f"{state}: the steps", optimizer.read("last_step"), int(stamp["step"]) + 1)
        reader.file.copy_to("tables", torch.from_numpy(self.tables))
        for name in _ARRAYS:
            optimizer.copy_to(name, torch.from_numpy(getattr(self, name)))
        self.unapplied.clear()
        self.step, self._saves = int(stamp["step"]), [stamp]
        self.loads += 1

    def start_from(self, path: str | Path) -> None:
        """Take the tables of one table file, with a new optimiser and EMA."""
        tables = torch.from_numpy(self.tables)
        files.load_table_file(path, self.layout, out=tables, expected_canonical=self.canonical)
        for name in _ARRAYS:
            getattr(self, name).fill(0)
        self.step, self._saves = 0, []
        self.loads += 1

    def _checked(self, rows: Any) -> Tensor:
        return integer_tensor("Table rows", rows, len(self.tables)).cpu()


def _stamp_of(file: TensorFile) -> dict[str, str]:
    return {name: file.metadata.get(name, "") for name in ("step", files.TABLES_CHECKSUM)}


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


def _summed(parts: list[tuple[Indices, Floats]]) -> tuple[Indices, Floats]:
    """Return each distinct row of the parts once, with its gradients summed in their order."""
    if len(parts) == 1:
        return parts[0]
    rows, gradients = map(np.concatenate, zip(*parts, strict=True))
    distinct, places = distinct_rows(rows)
    sums = torch.zeros(len(distinct), gradients.shape[1], dtype=torch.float32)
    return distinct, sums.index_add_(0, *map(torch.from_numpy, (places, gradients))).numpy()
