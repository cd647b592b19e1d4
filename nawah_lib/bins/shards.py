"""Split a Megatron dataset into shards and merge datasets, by copies that can be resumed."""

import errno
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nawah_lib.bins.cuts import SequenceRange, SplitOptions, plan_shards
from nawah_lib.bins.index import MAGIC, Index, bin_path, blocks, idx_path, read_index, write_fields
from nawah_lib.bins.tokens import Provenance, is_provenance, provenance_path, read_provenance
from nawah_lib.runs.display import Progress, say
from nawah_lib.runs.errors import InputError, warn
from nawah_lib.runs.files import explain_disk_errors, folder_lock, remove
from nawah_lib.runs.fingerprint import fingerprint_value
from nawah_lib.runs.machine import GIB, cores, require_disk

MIB = 1 << 20
_STEP = 64 * MIB  # bytes between two looks at whether to stop
_MAX_THREADS = 4


@dataclass(frozen=True)
class PlannedDataset:
    """A dataset to write: parts of one token type, end to end."""

    name: str
    parts: Sequence[SequenceRange]
    tokenizer: str | None  # the fingerprint for its sidecar; None writes no sidecar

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


def partial_path(work: Path, name: str, suffix: str) -> Path:
    """Return where a file is kept until all are done, under a name that no reader takes."""
    return work / f"{name}{suffix}.partial"


def write_partials(outputs: Sequence[PlannedDataset], work: Path) -> None:
    """Write every file of `outputs` into `work`, going on from what the same plan left there."""
    kept = [piece.stat() for piece in work.iterdir()]
    if done := sum(stat.st_size for stat in kept):
        say(f"Going on from the {done:,} bytes that an earlier run copied.")
    sources = {part.index.prefix for output in outputs for part in output.parts}
    wanted = [path(prefix).stat() for prefix in sources for path in (bin_path, idx_path)]
    require_disk(work, _stored_bytes(wanted) - _stored_bytes(kept), "the copy")
    total = sum(output.nbytes for output in outputs)
    stop, lock = threading.Event(), threading.Lock()
    copied = min(done, total)

    def write(output: PlannedDataset, suffix: str) -> None:
        nonlocal copied
        path = partial_path(work, output.name, suffix)
        if suffix == ".idx":
            _write_index(output, path)
        elif suffix == ".json":
            tokens = output.nbytes // output.dtype.itemsize
            record = Provenance(tokens, output.tokenizer or "", output.dtype.name)
            path.write_text(record.to_json(), encoding="utf-8")
        else:
            for count in _copy_tokens(output, path):
                with lock:
                    copied = min(copied + count, total)
                    progress.advance(copied // MIB - progress.done)
                if stop.is_set():
                    return

    with (
        Progress("Copying", total // MIB, "MiB", copied // MIB) as progress,
        ThreadPoolExecutor(min(cores(), _MAX_THREADS)) as pool,
    ):
        try:
            jobs = [pool.submit(write, one, suffix) for one in outputs for suffix in one.suffixes]
            for job in as_completed(jobs):
                job.result()
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)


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


def require_modes(index: Index) -> None:
    """Refuse a dataset that was called multimodal and is not."""
    if index.sequences and not index.modes:
        raise InputError(
            f"{idx_path(index.prefix)}: modes: multimodal was asked for, but the file has no "
            "modes. Leave multimodal off, or check that the file is not cut."
        )


def plan_split(
    index: Index, name: str, options: SplitOptions, cuts: Sequence[int] | None = None
) -> list[PlannedDataset]:
    """Return the shards `name_000`, `name_001`, ... of a dataset, without writing them."""
    if options.multimodal:
        require_modes(index)
    elif index.modes:
        warn(f"{index.prefix} is multimodal: its modes are carried, though that was not asked.")
    source = read_provenance(index.prefix)
    parts = plan_shards(
        index,
        max_bytes=int(min(options.max_split_size_gb * GIB, index.nbytes)),
        num_splits=options.num_splits,
        by_documents=options.split_by_documents,
        balance=options.balance,
        cuts=cuts,
    )
    tokenizer = source.tokenizer if source else None
    return [
        PlannedDataset(f"{name}_{place:03d}", [part], tokenizer) for place, part in enumerate(parts)
    ]


def split_dataset(prefix: Path, folder: Path, options: SplitOptions) -> list[PlannedDataset]:
    """Write the shards of `prefix` into `folder`, in place of earlier ones of the same name."""
    index, name = read_index(prefix), options.output_prefix or "split"
    shards = plan_split(index, name, options)
    _publish(shards, [index], folder, name, lambda: _earlier_shards(folder, name))
    return shards


def _earlier_shards(folder: Path, name: str) -> list[str]:
    pattern = re.compile(rf"{re.escape(name)}_([0-9]{{3}}|[1-9][0-9]{{3,}})\.(bin|idx|json)")
    matches = (pattern.fullmatch(file.name) for file in folder.iterdir())
    numbers = {int(match[1]) for match in matches if match}
    # `data_2024` is a shard only if the numbers run up to it.
    last = 999
    while last in numbers and last + 1 in numbers:
        last += 1
    return [f"{name}_{number:03d}" for number in sorted(numbers) if number <= last]


def merge_datasets(
    prefixes: Sequence[Path], target: Path, *, multimodal: bool = False
) -> PlannedDataset:
    """Write the datasets, in order, as the one dataset `target`."""
    indexes = [read_index(prefix) for prefix in prefixes]
    if not any(index.nbytes for index in indexes):
        raise InputError(f"{prefixes[0]}: no dataset given holds a token. Check the inputs.")
    first = next(index for index in indexes if index.nbytes)
    for index in indexes:
        if multimodal:
            require_modes(index)
        if index.dtype != first.dtype:
            raise InputError(
                f"{idx_path(index.prefix)}: token type: {index.dtype.name}, but {first.prefix} "
                f"has {first.dtype.name}. Merge datasets of one type."
            )
        if index.sequences and bool(index.modes) != bool(first.modes):
            has, lacks = (index, first) if index.modes else (first, index)
            raise InputError(
                f"{idx_path(lacks.prefix)}: modes: it has none, but {has.prefix} is multimodal. "
                "Merge datasets that all have modes, or all have none."
            )
    parts = [SequenceRange.whole(index) for index in indexes if index.documents]
    merged = PlannedDataset(target.name, parts, _common_tokenizer(prefixes))
    _publish([merged], indexes, target.parent, target.name, lambda: [target.name])
    return merged


def _common_tokenizer(prefixes: Sequence[Path]) -> str | None:
    records = {prefix: read_provenance(prefix) for prefix in prefixes}
    makers = {one.tokenizer: prefix for prefix, one in records.items() if one and one.tokenizer}
    if len(makers) > 1:
        one, other, *_ = makers.values()
        raise InputError(
            f"{one} and {other} were made by different tokenizers, so their ids mean different "
            "things. Encode both with one tokenizer."
        )
    unknown = [prefix for prefix, one in records.items() if not (one and one.tokenizer)]
    if makers and unknown:
        warn(f"{unknown[0]} does not record its tokenizer, so the merged dataset records none.")
    return next(iter(makers)) if not unknown else None


def _publish(
    outputs: Sequence[PlannedDataset],
    inputs: Sequence[Index],
    folder: Path,
    name: str,
    earlier: Callable[[], list[str]],
) -> None:
    """Write `outputs` beside the datasets that `earlier` names, and only then swap them."""
    paths = (bin_path, idx_path, provenance_path)
    sources = [path(index.prefix) for index in inputs for path in paths]
    with folder_lock(folder), explain_disk_errors(folder):
        # The first shard goes first and comes last, so a set that has it is a whole set.
        names = earlier()
        old = [file for one in names[:1] + names[:0:-1] for file in _files(folder / one)]
        new = [(one.name, end) for one in (*outputs[1:], *outputs[:1]) for end in one.suffixes]
        _refuse_losses(sources, old, [folder / "".join(parts) for parts in new])

        partial, state = folder / f".{name}.partial", _state(sources)
        work = partial / fingerprint_value([1, state, [one.summary() for one in outputs]])
        work.mkdir(parents=True, exist_ok=True)
        for stale in set(partial.iterdir()) - {work}:
            remove(stale)
        write_partials(outputs, work)
        if _state(sources) != state:
            raise InputError(f"{inputs[0].prefix}: an input changed during the copy. Run again.")

        if old:
            say(f"Replacing the {len(old):,} earlier files of {folder / name}.")
        for file in old:
            file.unlink()
        for parts in new:
            partial_path(work, *parts).replace(folder / "".join(parts))
        remove(partial)


def _files(prefix: Path) -> list[Path]:
    """Return the files that a dataset has, its .idx first."""
    files = [file for file in (idx_path(prefix), bin_path(prefix)) if not file.is_dir()]
    sidecar = [provenance_path(prefix)] if is_provenance(provenance_path(prefix)) else []
    return [*filter(os.path.lexists, files), *sidecar]


def _state(files: Sequence[Path]) -> list[tuple[int, ...]]:
    stats = [file.stat() for file in files if file.exists()]
    return [(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]


def _refuse_losses(sources: Sequence[Path], old: Sequence[Path], new: Sequence[Path]) -> None:
    def identity(file: Path) -> tuple[int, int]:
        return file.stat().st_dev, file.stat().st_ino

    read = {identity(file): file for file in sources if file.exists()}
    for file in old:
        if file.exists() and identity(file) in read:
            raise InputError(
                f"{file}: the output would overwrite its input, {read[identity(file)]}. "
                "Choose another output folder or prefix."
            )
    for file in sorted(set(new) - set(old)):
        if file.exists():
            raise InputError(
                f"{file}: the output would overwrite this, and it belongs to no earlier output. "
                "Move it, or choose another output prefix."
            )
