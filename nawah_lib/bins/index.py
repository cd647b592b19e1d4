"""Read, check and write the .idx of a Megatron dataset, in blocks, so memory stays flat."""

import os
import struct
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import BinaryIO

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
MAX_SHARDS = 100_000
BLOCK = 1 << 16  # entries at a time: a block of int64 stays in the processor's cache
_REMEDY = "Copy the dataset again, or rebuild it."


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

    def __getitem__(self, span: slice) -> NDArray:
        start, stop, step = span.indices(self.count)
        assert step == 1, "a column is read in consecutive runs"
        values = np.empty(max(stop - start, 0), self.dtype)
        with _opened(self.path) as file:
            file.seek(self.position + start * self.dtype.itemsize)
            if file.readinto(values.data) != values.nbytes:
                raise InputError(f"{self.path}: it got shorter while it was read. Run again.")
        return values

    def at(self, place: int) -> int:
        """Return the entry at `place`, counted from 0."""
        return int(self[place : place + 1][0])


@dataclass(frozen=True)
class _Mended(Column):
    """Stands for a column that the file lacks."""

    values: NDArray

    def __getitem__(self, span: slice) -> NDArray:
        return self.values[span].copy()


@dataclass(frozen=True)
class Mending:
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
    boundaries: Column  # documents + 1 sequence numbers
    modes: Column | None
    nbytes: int  # of the .bin
    ends_inside: bool = False  # It was mended, and its last document goes on in the next shard.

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
        return self.offsets.at(sequence) if sequence < self.sequences else self.nbytes

    def read(self, sequence: int) -> NDArray:
        """Return the tokens of `sequence`, counted from 0, from the .bin."""
        if not 0 <= sequence < self.sequences:
            raise IndexError(f"sequence {sequence:,} is not among {self.sequences:,}")
        length = self.lengths.at(sequence)
        return Column(bin_path(self.prefix), self.offset(sequence), self.dtype, length)[:]

    def document(self, number: int) -> NDArray:
        """Return the tokens of a document, counted from 0, which may have many sequences."""
        if not 0 <= number < self.documents:
            raise IndexError(f"document {number:,} is not among {self.documents:,}")
        start, end = map(self.offset, self.boundaries[number : number + 2].tolist())
        count = (end - start) // self.dtype.itemsize
        return Column(bin_path(self.prefix), start, self.dtype, count)[:]


def read_index(prefix: str | Path, mend: Mending | None = None) -> Index:
    """Open `PREFIX.idx` and check every field of it, and the size of `PREFIX.bin`.

    Raises InputError with the field at fault. No count in the header is trusted before it
    has been compared with the file's size. `mend` supplies document ends where there are none.
    """
    path, data = idx_path(prefix), bin_path(prefix)
    for file in (path, data):
        if not file.is_file():
            raise InputError(
                f"{file}: no such file. A dataset is PREFIX.bin with PREFIX.idx; give its PREFIX."
            )
    dtype, sequences, boundaries, multimodal = _read_header(path)
    position = HEADER.size
    columns = []
    for name, count in [("<i4", sequences), ("<i8", sequences), ("<i8", boundaries)]:
        columns.append(Column(path, position, np.dtype(name), count))
        position += count * columns[-1].dtype.itemsize
    modes = Column(path, position, np.dtype("i1"), sequences) if multimodal else None
    lengths, offsets, bounds = columns
    nbytes = _check_sequences(lengths, offsets, dtype.itemsize)
    unended = sequences and len(bounds) == 1 and bounds.at(0) == 0
    if unended and not mend:
        raise InputError(
            f"{path}: document boundaries: none of its {sequences:,} sequences ends a document, "
            "as when a loop calls megatron-core's add_item and never end_document. The tokens are "
            "whole. `nawah merge` or `nawah split` with --mend writes a copy that has the ends."
        )
    if not unended:
        _check_boundaries(bounds, sequences)
    if (size := data.stat().st_size) != nbytes:
        raise InputError(
            f"{data}: its size is {size:,} bytes, but the lengths in {path.name} add up to "
            f"{nbytes // dtype.itemsize:,} {dtype.name} tokens, {nbytes:,} bytes. It is cut, or "
            f"the two files do not belong together. {_REMEDY}"
        )
    if mend and not unended:
        warn(f"{prefix}: it has its document ends, which stay as they are.")
    elif mend:
        ends = np.ones(sequences, bool)
        if mend.eos is not None and nbytes:
            last = offsets[:] // dtype.itemsize + lengths[:] - 1
            ends = (np.memmap(data, dtype, "r")[last] == mend.eos) & (lengths[:] > 0)
            if not ends.any():
                warn(f"{prefix}: no sequence ends with the id {mend.eos}. Is that its EOS?")
        values = np.r_[0, np.flatnonzero(ends[:-1]) + 1, sequences]
        bounds = _Mended(path, 0, bounds.dtype, len(values), values)
        return Index(Path(prefix), dtype, lengths, offsets, bounds, modes, nbytes, not ends[-1])
    return Index(Path(prefix), dtype, lengths, offsets, bounds, modes, nbytes)


def _read_header(path: Path) -> tuple[np.dtype, int, int, bool]:
    """Return the token type, the two counts, and whether the file's size says it has modes."""
    with path.open("rb") as file:
        header, size = file.read(HEADER.size), os.fstat(file.fileno()).st_size
    if not MAGIC.startswith(header[: len(MAGIC)]):
        raise InputError(
            f"{path}: magic: the header starts with {header[: len(MAGIC)]!r}, not {MAGIC!r}. "
            "Give the prefix of a Megatron dataset."
        )
    if size < HEADER.size:
        raise InputError(f"{path}: header: cut at {size} of {HEADER.size} bytes. {_REMEDY}")
    _, version, code, sequences, boundaries = HEADER.unpack(header)
    if version != VERSION:
        raise InputError(
            f"{path}: version: {version}, and only {VERSION} can be read. "
            "Write the dataset with megatron-core's builder."
        )
    if code not in TOKEN_TYPES:
        raise InputError(f"{path}: token type: the code {code} is not one of 1 to 8. {_REMEDY}")
    end = HEADER.size
    fields = {"lengths": 4 * sequences, "offsets": 8 * sequences, "boundaries": 8 * boundaries}
    counts = f"the header counts {sequences:,} sequences and {boundaries:,} boundaries"
    for field, nbytes in fields.items():
        end += nbytes
        if size < end:
            raise InputError(
                f"{path}: {field}: {counts}, so this field ends at byte {end:,}, but the file's "
                f"size is {size:,}. It is cut, or a count is wrong. {_REMEDY}"
            )
    if size - end not in (0, sequences):
        raise InputError(
            f"{path}: modes: {counts}, which leaves {size - end:,} bytes of the file's size over: "
            f"neither none nor one mode a sequence. It is cut, or a count is wrong. {_REMEDY}"
        )
    return TOKEN_TYPES[code], sequences, boundaries, size > end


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
        sizes, found = lengths[first : first + BLOCK], offsets[first : first + BLOCK]
        if sizes.min() < 0:
            at = int(np.argmax(sizes < 0))
            raise InputError(
                f"{lengths.path}: lengths: sequence {first + at:,} has the negative length "
                f"{sizes[at]:,}. {_REMEDY}"
            )
        starts = _starts(sizes, itemsize, end)
        if (wrong := found != starts[:-1]).any():
            at = int(wrong.argmax())
            wrapped = (int(starts[at]) - int(found[at])) % (1 << 32) == 0
            raise InputError(
                f"{lengths.path}: offsets: sequence {first + at:,} starts at byte {found[at]:,}, "
                f"but the lengths before it end at {starts[at]:,}"
                f"{': the offset wrapped at 32 bits' if wrapped else ''}. {_REMEDY}"
            )
        end = int(starts[-1])
    return end


def _check_boundaries(boundaries: Column, sequences: int) -> None:
    def refuse(cause: str) -> InputError:
        return InputError(
            f"{boundaries.path}: document boundaries: {cause}; they must rise from 0 to the "
            f"number of sequences, {sequences:,}. {_REMEDY}"
        )

    if not len(boundaries):
        raise refuse("there are none")
    first, last = boundaries.at(0), boundaries.at(len(boundaries) - 1)
    if (first, last) != (0, sequences):
        raise refuse(f"they run from {first:,} to {last:,}")
    for start in range(0, len(boundaries), BLOCK):
        block = boundaries[start : start + BLOCK + 1]
        if (falls := block[1:] < block[:-1]).any():
            at = int(falls.argmax()) + 1
            raise refuse(f"boundary {start + at:,} falls from {block[at - 1]:,} to {block[at]:,}")


def write_fields(
    file: BinaryIO,
    dtype: DTypeLike,
    *,
    lengths: Iterable[NDArray],
    offsets: Iterable[NDArray],
    boundaries: Iterable[NDArray],
    modes: Iterable[NDArray] = (),
) -> None:
    """Write a whole .idx to the start of `file`; each field comes as a stream of blocks."""
    code = next(code for code, known in TOKEN_TYPES.items() if known == np.dtype(dtype))
    file.write(bytes(HEADER.size))  # no magic until the end, so a cut file never looks whole
    counts = [
        sum(file.write(np.ascontiguousarray(block, name).data) for block in field)
        // np.dtype(name).itemsize
        for field, name in [(lengths, "<i4"), (offsets, "<i8"), (boundaries, "<i8"), (modes, "i1")]
    ]
    assert counts[1] == counts[0] and counts[3] in (0, counts[0]), "one entry a sequence"
    file.seek(0)
    file.write(HEADER.pack(MAGIC, VERSION, code, counts[0], counts[2]))


def write_index(
    prefix: str | Path,
    dtype: DTypeLike,
    lengths: Column | NDArray,
    boundaries: NDArray | None = None,
    modes: NDArray | None = None,
) -> None:
    """Write `PREFIX.idx` atomically, for sequences of `lengths` tokens that lie back to back.

    Without `boundaries`, each sequence is one document. `lengths` is read a block at a time.
    """

    def offsets() -> Iterator[NDArray]:
        end = 0
        for block in blocks(lengths):
            assert block.min() >= 0 and block.max() < 1 << 31, "a length is an int32"
            starts = _starts(block, np.dtype(dtype).itemsize, end)
            end = int(starts[-1])
            yield starts[:-1]

    count = len(lengths) + 1
    one_each = (np.arange(at, min(at + BLOCK, count)) for at in range(0, count, BLOCK))
    with atomic_path(idx_path(prefix)) as temporary, temporary.open("wb") as file:
        write_fields(
            file,
            dtype,
            lengths=blocks(lengths),
            offsets=offsets(),
            boundaries=one_each if boundaries is None else blocks(boundaries),
            modes=() if modes is None else blocks(modes),
        )
