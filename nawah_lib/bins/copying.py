"""Write datasets as copies of ranges of others, in a way that can be resumed."""

import errno
import os
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nawah_lib.bins.cuts import SequenceRange
from nawah_lib.bins.index import MAGIC, bin_path, blocks, idx_path, write_fields
from nawah_lib.bins.tokens import Provenance
from nawah_lib.runs.display import Progress, say
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.fingerprint import fingerprint_file, fingerprint_value
from nawah_lib.runs.machine import cores, require_disk

MIB = 1 << 20
_STEP = 64 * MIB  # bytes between two looks at whether to stop
_MAX_THREADS = 4


@dataclass(frozen=True)
class PlannedDataset:
    """A dataset to write: parts of one token type, end to end."""

    name: str
    parts: Sequence[SequenceRange]
    tokenizer: str | None  # the fingerprint for its sidecar; None writes no sidecar
    stem: str = ""  # of the split that it is a shard of

    @property
    def dtype(self) -> np.dtype:
        return self.parts[0].index.dtype

    @property
    def nbytes(self) -> int:
        return sum(len(part.bytes) for part in self.parts)

    @property
    def suffixes(self) -> list[str]:
        """Its files, with the .idx last: once that is there, the dataset is whole."""
        return [".bin", ".idx"] if self.tokenizer is None else [".bin", ".json", ".idx"]

    def summary(self) -> dict[str, str | int]:
        """Return its row of `shards.csv`."""
        return {
            "shard": self.name,
            "sequences": sum(len(part.sequences) for part in self.parts),
            "documents": sum(part.documents for part in self.parts),
            "tokens": self.nbytes // self.dtype.itemsize,
            "bytes": self.nbytes,
        }


def partial_path(work: Path, name: str) -> Path:
    """Return where a file is kept until all are done, under a name that no reader takes."""
    return work / f"{name}.partial"


def write_partials(outputs: Sequence[PlannedDataset], work: Path) -> dict[str, str]:
    """Write every file of `outputs` into `work`, going on from what the same plan left there.

    Returns the digest of each .bin and .idx, by the name that it is to have.
    """
    kept = [file.stat() for file in work.iterdir()]
    if done := sum(stat.st_size for stat in kept):
        say(f"Going on from the {done:,} bytes that an earlier run copied.")
    sources = {part.index.prefix for output in outputs for part in output.parts}
    wanted = [path(prefix).stat() for prefix in sources for path in (bin_path, idx_path)]
    require_disk(work, _stored_bytes(wanted) - _stored_bytes(kept), "the copy")
    total = sum(output.nbytes for output in outputs)
    stop, lock = threading.Event(), threading.Lock()
    copied = min(done, total)
    digests: dict[str, str] = {}

    def write(output: PlannedDataset, suffix: str) -> None:
        nonlocal copied
        path = partial_path(work, output.name + suffix)
        if suffix == ".idx":
            _write_index(output, path)
        else:
            for count in _copy_tokens(output, path):
                with lock:
                    copied = min(copied + count, total)
                    progress.advance(copied // MIB - progress.done)
                if stop.is_set():
                    return
        digests[output.name + suffix] = fingerprint_file(path)  # while it is still in the cache

    with (
        Progress("Copying", total // MIB, "MiB", copied // MIB) as progress,
        ThreadPoolExecutor(min(cores(), _MAX_THREADS)) as pool,
    ):
        try:
            jobs = [
                pool.submit(write, one, suffix) for one in outputs for suffix in (".bin", ".idx")
            ]
            for job in as_completed(jobs):
                job.result()
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)
    _write_sidecars(outputs, work, digests)
    return dict(sorted(digests.items()))


def _write_sidecars(outputs: Sequence[PlannedDataset], work: Path, digests: dict[str, str]) -> None:
    splits = defaultdict(list)
    for output in outputs:
        splits[output.stem].append(digests[f"{output.name}.bin"])
    sets = {stem: (len(bins), fingerprint_value(bins)) for stem, bins in splits.items() if stem}
    for output in outputs:
        if output.tokenizer is not None:
            tokens, digest = output.nbytes // output.dtype.itemsize, digests[f"{output.name}.bin"]
            shards, split = sets.get(output.stem, (0, ""))
            record = Provenance(tokens, output.tokenizer, output.dtype.name, digest, shards, split)
            partial_path(work, f"{output.name}.json").write_text(record.to_json(), encoding="utf-8")


def _stored_bytes(files: Iterable[os.stat_result]) -> int:
    """Return the room that files take; the holes of a sparse one take none."""
    return sum(min(stat.st_size, stat.st_blocks * 512) for stat in files)


def _write_index(output: PlannedDataset, path: Path) -> None:
    if path.exists():
        with path.open("rb") as earlier:
            if earlier.read(len(MAGIC)) == MAGIC:  # the header is written last
                return
    parts = output.parts

    def per_sequence(field: str) -> Iterator[NDArray]:
        for part in parts:
            if column := getattr(part.index, field):
                yield from blocks(column, part.sequences.start, part.sequences.stop)

    def offsets() -> Iterator[NDArray]:
        end = 0
        for part in parts:
            shift = end - part.bytes.start
            for block in blocks(part.index.offsets, part.sequences.start, part.sequences.stop):
                yield np.add(block, shift, out=block)
            end += len(part.bytes)

    def boundaries() -> Iterator[NDArray]:
        end = 0
        yield np.array([0])
        for part in parts:
            for block in blocks(part.index.boundaries, part.inner.start, part.inner.stop):
                yield np.add(block, end - part.sequences.start, out=block)
            end += len(part.sequences)
            if not part.continued:
                yield np.array([end])

    with path.open("wb") as file:
        write_fields(
            file,
            output.dtype,
            lengths=per_sequence("lengths"),
            offsets=offsets(),
            boundaries=boundaries(),
            modes=per_sequence("modes"),
        )


def _copy_tokens(output: PlannedDataset, path: Path) -> Iterator[int]:
    """Copy the parts' bytes that `path` still lacks, and yield how many each step covered.

    The file only ever grows at its end, so its size says how far an earlier run came.
    """
    path.touch()
    with path.open("r+b", buffering=0) as target:
        done, end = path.stat().st_size, 0
        for part in output.parts:
            source_path, wanted = bin_path(part.index.prefix), part.bytes
            shift, end = wanted.start - end, end + len(wanted)
            with source_path.open("rb", buffering=0) as source:
                if os.fstat(source.fileno()).st_size != part.index.nbytes:
                    raise InputError(f"{source_path}: it changed during the copy. Run again.")
                while done < end:
                    count = _copy(source.fileno(), target.fileno(), done + shift, done, end - done)
                    if not count:
                        raise InputError(f"{source_path}: it got shorter meanwhile. Run again.")
                    done += count
                    yield count


def _copy(source: int, target: int, start: int, to: int, most: int) -> int:
    """Copy some of `most` bytes, inside the kernel where it can, and leave holes as holes."""
    hole, data = _hole_and_data(source, start)
    if hole:
        os.ftruncate(target, to + min(hole, most))
        return min(hole, most)
    most = min(most, data)
    try:
        if count := os.copy_file_range(source, target, min(most, _STEP), start, to):
            return count
    except (AttributeError, OSError):
        pass  # Not on this system or between these disks. A real fault comes up again below.
    return os.pwrite(target, os.pread(source, min(most, MIB), start), to)


def _hole_and_data(descriptor: int, start: int) -> tuple[int, int]:
    """Return the length of the hole at `start`, or else of the data there."""
    stat = os.fstat(descriptor)
    rest = max(stat.st_size - start, 0)
    if _stored_bytes([stat]) == stat.st_size:
        return 0, rest
    try:
        hole = os.lseek(descriptor, start, os.SEEK_DATA) - start
        return hole, os.lseek(descriptor, start, os.SEEK_HOLE) - start
    except OSError as error:  # ENXIO: no data from here on
        return (rest, 0) if error.errno == errno.ENXIO else (0, rest)
