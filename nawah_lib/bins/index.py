"""Read, check and write the .idx of a Megatron dataset, in blocks, so memory stays flat."""

import struct
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, replace
from io import BufferedReader
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import DTypeLike, NDArray

from nawah_lib.runs.errors import InputError, warn
from nawah_lib.runs.files import atomic_path

MAGIC = b"MMIDIDX\0\0"
VERSION = 1
HEADER = struct.Struct("<9sQBQQ")  # magic, version, token type, sequences, boundaries
TOKEN_TYPES = {
    code: np.dtype(name)
    for code, name in enumerate(["u1", "i1", "<i2", "<i4", "<i8", "<f8", "<f4", "<u2"], start=1)
}
FIELDS = {"lengths": "<i4", "offsets": "<i8", "boundaries": "<i8", "modes": "i1"}
BLOCK = 1 << 16  # Entries at a time: a block of int64 stays in the processor's cache


def bin_path(prefix: str | Path) -> Path:
    """Return `PREFIX.bin`; a dot in the prefix is kept."""
    return Path(f"{prefix}.bin")


def idx_path(prefix: str | Path) -> Path:
    """Return `PREFIX.idx`; a dot in the prefix is kept."""
    return Path(f"{prefix}.idx")


def token_type(vocab_size: int) -> np.dtype:
    """Return the type that holds ids below `vocab_size`: uint16, or int32 past 65,536 ids."""
    return np.dtype("<u2" if vocab_size <= 1 << 16 else "<i4")


_MOST_OPEN = 64
_kept: ContextVar[dict[Path, BufferedReader]] = ContextVar("kept")


@contextmanager
def keeping_open() -> Iterator[None]:
    """Inside the block, a column's file stays open from one read to the next."""
    token = _kept.set(kept := dict[Path, BufferedReader]())
    try:
        yield
    finally:
        _kept.reset(token)
        for file in kept.values():
            file.close()


def _opened(path: Path) -> AbstractContextManager[BufferedReader]:
    if (kept := _kept.get(None)) is None:
        return path.open("rb")
    if path not in kept:
        if len(kept) == _MOST_OPEN:
            kept.popitem()[1].close()
        kept[path] = path.open("rb")
    return nullcontext(kept[path])


@dataclass(frozen=True)
class Column:
    """An array that stays in its file; slicing reads it, so `column[:]` is all of it."""

    path: Path
    position: int  # in bytes
    dtype: np.dtype
    count: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, span: int | slice) -> Any:
        if not isinstance(span, slice):
            return self[span : span + 1 or None][0].item()
        start, stop, step = span.indices(self.count)
        assert step == 1, "a column is read in consecutive runs"
        values = np.empty(max(stop - start, 0), self.dtype)
        with _opened(self.path) as file:
            file.seek(self.position + start * self.dtype.itemsize)
            if file.readinto(values.data) != values.nbytes:
                raise InputError(f"{self.path}: it got shorter while it was read. Run again.")
        return values


@dataclass(frozen=True)
class DocumentEnds:
    """Where documents end in a dataset that records no ends: after each sequence that ends with
    the id `eos`, or with None after every sequence. The last sequence ends one too."""

    eos: int | None = None


def blocks(values: Column | NDArray, start: int = 0, stop: int | None = None) -> Iterator[NDArray]:
    """Yield `values[start:stop]` a block at a time."""
    stop = len(values) if stop is None else stop
    for place in range(start, stop, BLOCK):
        yield values[place : min(place + BLOCK, stop)]


@dataclass(frozen=True)
class Index:
    """A checked dataset: its offsets are the running sum of its lengths, and fill its .bin."""

    prefix: Path
    dtype: np.dtype
    lengths: Column  # tokens in each sequence
    offsets: Column  # where each sequence starts in the .bin, in bytes
    boundaries: Column | NDArray  # documents + 1 sequence numbers
    modes: Column | None
    nbytes: int  # of the .bin
    ends_inside: bool = False  # Its last document continues in the next shard, by `DocumentEnds`.

    @property
    def sequences(self) -> int:
        return len(self.lengths)

    @property
    def documents(self) -> int:
        return len(self.boundaries) - 1

    @property
    def tokens(self) -> int:
        return self.nbytes // self.dtype.itemsize

    def offset(self, sequence: int) -> int:
        """Return the byte at which `sequence` starts; one past the last starts at the end."""
        return self.offsets[sequence] if sequence < self.sequences else self.nbytes

    def read(self, sequence: int) -> NDArray:
        """Return the tokens of `sequence`, counted from 0, from the .bin."""
        if not 0 <= sequence < self.sequences:
            raise IndexError(f"sequence {sequence:,} is not among {self.sequences:,}")
        return self.data(sequence, sequence + 1)[:]

    def data(self, first: int, stop: int) -> Column:
        """Return the tokens of the sequences from `first` up to `stop`, unread."""
        start = self.offset(first)
        count = (self.offset(stop) - start) // self.dtype.itemsize
        return Column(bin_path(self.prefix), start, self.dtype, count)

    def before(self, places: NDArray) -> NDArray:
        """Return the token before each of some places in the .bin, counted in tokens."""
        return np.memmap(bin_path(self.prefix), self.dtype, "r")[places - 1]

    def require_modes(self) -> None:
        """Refuse a dataset that was called multimodal and is not."""
        if self.sequences and not self.modes:
            raise InputError(
                f"{idx_path(self.prefix)}: modes: multimodal was asked for, but the file has no "
                "modes. Leave multimodal off, or check that the file is not truncated."
            )


def read_index(prefix: str | Path, mend: DocumentEnds | None = None) -> Index:
    """Open `PREFIX.idx` and check every field of it, and the size of `PREFIX.bin`.

    Raises InputError with the field at fault. No count in the header is trusted before it
    has been compared with the file's size. `mend` supplies document ends where there are none.
    """
    path, data = idx_path(prefix), bin_path(prefix)
    for file in (path, data):
        if not file.is_file():
            raise InputError(f"{file}: no such file. Give the PREFIX of PREFIX.bin and PREFIX.idx.")
    dtype, (lengths, offsets, boundaries, modes) = _read_header(path)
    nbytes = _check_sequences(lengths, offsets, dtype.itemsize)
    if (size := data.stat().st_size) != nbytes:
        raise damaged(data, f"its size is {size:,} bytes, but its index counts {nbytes:,} bytes")
    index = Index(Path(prefix), dtype, lengths, offsets, boundaries, modes or None, nbytes)
    if lengths and len(boundaries) == 1 and boundaries[0] == 0:
        if mend:
            return _with_ends(index, mend.eos)
        raise InputError(
            f"{path}: document boundaries: no sequence ends a document, as when megatron-core's "
            "end_document is never called. `nawah merge` or `split` with --mend adds the ends."
        )
    _check_boundaries(boundaries, len(lengths))
    if mend:
        warn(f"{prefix}: it has its document ends, which stay as they are.")
    return index


def damaged(path: Path, cause: str) -> InputError:
    """Return the error for a file of a dataset that is not as it must be."""
    return InputError(f"{path}: {cause}. Copy the dataset again, or rebuild it.")


def _read_header(path: Path) -> tuple[np.dtype, list[Column]]:
    """Return the token type and the `FIELDS`. Only the file's size says whether it has modes."""
    if (size := path.stat().st_size) < HEADER.size:
        raise damaged(path, f"header: it is truncated at {size} of {HEADER.size} bytes")
    with path.open("rb") as file:
        magic, version, code, sequences, boundaries = HEADER.unpack(file.read(HEADER.size))
    if (magic, version) != (MAGIC, VERSION):
        raise damaged(path, f"magic and version: {magic!r} {version} is not {MAGIC!r} {VERSION}")
    if code not in TOKEN_TYPES:
        raise damaged(path, f"token type: the code {code} is not one of 1 to 8")
    columns, end = [], HEADER.size
    for name, kind in FIELDS.items():
        count = {"boundaries": boundaries, "modes": sequences * (size > end)}.get(name, sequences)
        columns.append(Column(path, end, np.dtype(kind), count))
        end += count * np.dtype(kind).itemsize
        if size < end or (name == "modes" and size > end):
            raise damaged(path, f"{name}: they should end at byte {end:,}, in a file of {size:,}")
    return TOKEN_TYPES[code], columns


def _starts(lengths: NDArray, itemsize: int, first: int) -> NDArray[np.int64]:
    """Return where each sequence starts and, last, where they end, in 64 bits throughout."""
    starts = np.empty(len(lengths) + 1, np.int64)
    starts[0] = first
    np.multiply(lengths, itemsize, out=starts[1:], dtype=np.int64)
    return np.cumsum(starts, out=starts)


def _check_sequences(lengths: Column, offsets: Column, itemsize: int) -> int:
    """Check that the sequences lie back to back, and return their bytes in all."""
    end = 0
    for first in range(0, len(lengths), BLOCK):
        sizes = lengths[first : first + BLOCK]
        if sizes.min() < 0:
            raise damaged(lengths.path, f"lengths: sequence {first + sizes.argmin():,} is negative")
        starts = _starts(sizes, itemsize, end)
        if (wrong := offsets[first : first + BLOCK] != starts[:-1]).any():
            cause = f"sequence {first + wrong.argmax():,} does not start where the one before ends"
            raise damaged(offsets.path, f"offsets: {cause}")
        end = int(starts[-1])
    return end


def _check_boundaries(boundaries: Column, sequences: int) -> None:
    parts = (boundaries[start : start + BLOCK + 1] for start in range(0, len(boundaries), BLOCK))
    rising = all((part[:-1] <= part[1:]).all() for part in parts)
    if not (boundaries and rising and boundaries[0] == 0 and boundaries[-1] == sequences):
        raise damaged(boundaries.path, f"boundaries: they must rise from 0 to {sequences:,}")


def _with_ends(index: Index, eos: int | None) -> Index:
    ends = np.ones(index.sequences, bool)
    if eos is not None and index.nbytes:
        lengths = index.lengths[:]
        ends = (index.before(np.cumsum(lengths, dtype=np.int64)) == eos) & (lengths > 0)
        if not ends.any():
            raise InputError(
                f"{index.prefix}: no sequence ends with the id {eos}. Give --eos-id the id that "
                "ends its documents, or use --mend."
            )
    boundaries = np.r_[0, np.flatnonzero(ends[:-1]) + 1, index.sequences]
    return replace(index, boundaries=boundaries, ends_inside=not ends[-1])


def write_fields(
    file: BinaryIO, dtype: DTypeLike, sequences: int, documents: int, *fields: Iterable[NDArray]
) -> None:
    """Write a whole .idx, from the blocks of each of its `FIELDS`."""
    code = next(code for code, known in TOKEN_TYPES.items() if known == np.dtype(dtype))
    file.write(HEADER.pack(MAGIC, VERSION, code, sequences, documents + 1))
    for field, kind in zip(fields, FIELDS.values(), strict=True):
        file.writelines(np.ascontiguousarray(block, kind).data for block in field)


def write_index(
    prefix: str | Path,
    dtype: DTypeLike,
    lengths: NDArray,
    boundaries: NDArray | None = None,
    modes: NDArray | None = None,
) -> None:
    """Write `PREFIX.idx` atomically, for sequences of `lengths` tokens that lie back to back.

    Without `boundaries`, each sequence is one document.
    """
    assert 0 <= lengths.min(initial=0) <= lengths.max(initial=0) < 1 << 31, "int32 lengths"
    offsets = _starts(lengths, np.dtype(dtype).itemsize, 0)[:-1]
    boundaries = np.arange(len(lengths) + 1) if boundaries is None else boundaries
    fields = [lengths], [offsets], [boundaries], [] if modes is None else [modes]
    with atomic_path(idx_path(prefix)) as temporary, temporary.open("wb") as file:
        write_fields(file, dtype, len(lengths), len(boundaries) - 1, *fields)
