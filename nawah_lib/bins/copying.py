"""Write datasets as copies of byte ranges of others."""

import errno
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from nawah_lib.bins.cuts import SequenceRange
from nawah_lib.bins.index import bin_path, blocks, idx_path, write_fields
from nawah_lib.bins.records import Provenance, provenance_path, write_provenance
from nawah_lib.runs.display import Progress
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.fingerprint import fingerprint_file, fingerprint_value
from nawah_lib.runs.machine import cores, require_disk
from nawah_lib.runs.publish import Digests

MIB = 1 << 20
_STEP = 64 * MIB  # Bytes between two checks for an interrupt
_MAX_THREADS = 4


@dataclass(frozen=True)
class PlannedDataset:
    """A dataset to write: parts of one token type, end to end."""

    name: str
    parts: Sequence[SequenceRange]
    tokenizer: str | None  # The fingerprint for its sidecar; None writes no sidecar.

    @property
    def dtype(self) -> np.dtype:
        return self.parts[0].index.dtype

    @property
    def nbytes(self) -> int:
        return sum(len(part.bytes) for part in self.parts)

    def counts(self) -> dict[str, int]:
        """Return its figures in `shards.csv`."""
        return {
            "sequences": sum(len(part.sequences) for part in self.parts),
            "documents": sum(part.documents for part in self.parts),
            "tokens": self.nbytes // self.dtype.itemsize,
            "bytes": self.nbytes,
        }

    def describe(self) -> str:
        """Return those figures as a phrase."""
        return ", ".join(f"{count:,} {name}" for name, count in self.counts().items())


def write_datasets(datasets: Sequence[PlannedDataset], work: Path, is_split: bool) -> Digests:
    """Write the datasets' files into `work`, and return each one's name -> digest.

    `work` must serve only this plan: a file that an earlier run finished there is kept.
    """
    sources = {part.index.prefix for dataset in datasets for part in dataset.parts}
    needed = sum(_stored(path(one).stat()) for one in sources for path in (bin_path, idx_path))
    kept = [file for one in datasets if (file := bin_path(work / one.name)).exists()]
    require_disk(work, needed - sum(_stored(file.stat()) for file in kept), "the copy")
    stop = threading.Event()
    progress = Progress("Copying", sum(dataset.nbytes for dataset in datasets), "bytes")

    def advance(count: int) -> None:
        if stop.is_set():
            raise CancelledError
        progress.advance(count)

    def write(dataset: PlannedDataset, suffix: str) -> str:
        path, note = work / f"{dataset.name}{suffix}", work / f"{dataset.name}{suffix}.digest"
        if not (note.exists() and path.exists() and note.read_text() == fingerprint_file(path)):
            with path.open("wb") as file:
                if suffix == ".bin":
                    _copy_tokens(dataset.parts, file.fileno(), advance)
                else:
                    _write_index(dataset, file)
            note.write_text(fingerprint_file(path))  # It is still in the page cache.
        return note.read_text()

    with progress, ThreadPoolExecutor(min(cores(), _MAX_THREADS)) as pool:
        try:
            files = product(datasets, (".bin", ".idx"))
            jobs = {one.name + suffix: pool.submit(write, one, suffix) for one, suffix in files}
            digests = {name: job.result() for name, job in jobs.items()}
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)
    bins = [digests[f"{one.name}.bin"] for one in datasets]
    split = (len(bins), fingerprint_value(bins)) if is_split else (0, "")
    for one, digest in zip(datasets, bins, strict=True):
        if one.tokenizer is not None:
            prefix, tokens = work / one.name, one.counts()["tokens"]
            sidecar = Provenance(tokens, one.tokenizer, one.dtype.name, digest, *split)
            write_provenance(prefix, sidecar)
            digests[f"{one.name}.json"] = fingerprint_file(provenance_path(prefix))
    return digests


def _stored(stat: os.stat_result) -> int:
    """Return the room that a file takes; the holes of a sparse one take none."""
    return min(stat.st_size, stat.st_blocks * 512)


def _write_index(dataset: PlannedDataset, file: BinaryIO) -> None:
    def per_sequence(field: str) -> Iterator[NDArray]:
        end = 0
        for part in dataset.parts:
            column, span = getattr(part.index, field), part.sequences
            shift = end - part.bytes.start if field == "offsets" else 0
            if column:
                yield from (block + shift for block in blocks(column, span.start, span.stop))
            end += len(part.bytes)

    def boundaries() -> Iterator[NDArray]:
        end = 0
        yield np.array([0])
        for part in dataset.parts:
            for block in blocks(part.index.boundaries, part.inner.start, part.inner.stop):
                yield block + (end - part.sequences.start)
            end += len(part.sequences)
            if not part.continued:
                yield np.array([end])

    sequences, documents, *_ = dataset.counts().values()
    lengths, offsets, modes = map(per_sequence, ("lengths", "offsets", "modes"))
    write_fields(file, dataset.dtype, sequences, documents, lengths, offsets, boundaries(), modes)


def _copy_tokens(
    parts: Sequence[SequenceRange], target: int, advance: Callable[[int], None]
) -> None:
    done = 0
    for part in parts:
        path, start, stop = bin_path(part.index.prefix), part.bytes.start, part.bytes.stop
        with path.open("rb", buffering=0) as source:
            while start < stop:
                if not (count := _copy(source.fileno(), target, start, done, stop - start)):
                    raise InputError(f"{path}: it got shorter during the copy. Run again.")
                start, done = start + count, done + count
                advance(count)


def _copy(source: int, target: int, start: int, to: int, most: int) -> int:
    """Copy some of `most` bytes, inside the kernel where it can, and leave holes as holes."""
    # Not every system or pair of disks has these calls. A real fault comes up again at the end.
    if _stored(stat := os.fstat(source)) < stat.st_size:
        try:
            hole = os.lseek(source, start, os.SEEK_DATA) - start
            most = min(most, hole or os.lseek(source, start, os.SEEK_HOLE) - start)
        except OSError as error:  # ENXIO: no data from here on
            hole = error.errno == errno.ENXIO and start + most <= stat.st_size
        if hole:
            os.ftruncate(target, to + most)
            return most
    with suppress(AttributeError, OSError):
        if count := os.copy_file_range(source, target, min(most, _STEP), start, to):
            return count
    return os.pwrite(target, os.pread(source, min(most, MIB), start), to)
