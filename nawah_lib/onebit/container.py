"""GGUF files: their tensor types, reading one through a read-only map, and writing one.

gguf's own reader makes two arrays for each token of the vocabulary and does not notice a truncated
file, so the header is parsed here.
"""

import mmap
import os
import struct
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property, partial
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import xxhash
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType
from numpy.typing import NDArray

from nawah_lib.onebit.hub import fetch, unconverted
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import atomic_path
from nawah_lib.runs.publish import finish_publishing

EMBEDDING, HEAD = "token_embd.weight", "output.weight"
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_DAMAGE = (struct.error, ArithmeticError, LookupError, TypeError, ValueError)
_NOT_WEIGHTS = {"F64", "I8", "I16", "I32", "I64", "Q8_1", "Q8_K"}


class Ternary(IntEnum):
    """The ternary types, which `gguf` does not know, by their numbers in a file."""

    Q2_0 = 42
    PQ2_0 = 142
    PTQ1_0 = 143


Kind = GGMLQuantizationType | Ternary
# The weights and the bytes of a block
BLOCK_SIZES: dict[Kind, tuple[int, int]] = {
    Ternary.Q2_0: (64, 18),
    Ternary.PQ2_0: (128, 34),
    Ternary.PTQ1_0: (128, 28),
    **{kind: size for kind, size in GGML_QUANT_SIZES.items() if kind.name not in _NOT_WEIGHTS},
}
BY_NUMBER = {int(kind): kind for kind in BLOCK_SIZES}
BY_NAME = {kind.name: kind for kind in BLOCK_SIZES}


class Layout(NamedTuple):
    """How a tensor is stored. Its shape is in NumPy's order: (out, in) for a matrix."""

    kind: Kind
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        weights, size = BLOCK_SIZES[self.kind]
        return prod(self.shape) // weights * size


class StoredTensor(NamedTuple):
    """A tensor in a file. `rows` is a read-only view of the map, (rows, bytes of a row)."""

    kind: Kind
    shape: tuple[int, ...]
    rows: NDArray[np.uint8]


@dataclass(frozen=True)
class GGUFFile:
    """An open file. It stays mapped for as long as any of its tensors is in use."""

    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture", ""))

    @property
    def shares(self) -> dict[str, float]:
        """The share of the weights that each type holds, largest first."""
        counts: Counter[str] = Counter()
        for tensor in self.tensors.values():
            counts[tensor.kind.name] += prod(tensor.shape)
        return {kind: count / counts.total() for kind, count in counts.most_common()}

    @cached_property
    def fingerprint(self) -> str:
        """A digest of all tensors, whatever their order and the rest of the header."""
        digest = xxhash.xxh3_128()
        for name in sorted(self.tensors):
            digest.update(name.encode())
            digest.update(self.tensors[name].rows.data)
        return digest.hexdigest()

    def is_matrix(self, name: str) -> bool:
        """Tell whether a name is that of a linear layer's or the embedding's weights."""
        return name in self.tensors and len(self.tensors[name].shape) == 2 and "conv1d" not in name

    def damaged(self, cause: str) -> InputError:
        """Return the error for a file whose header or tensors make no sense."""
        return InputError(f"{self.path}: {cause}. Download or convert it again.")


class _Cursor:
    """Reads a header's values in turn. Reading past the end raises `struct.error`."""

    def __init__(self, data: mmap.mmap | bytes, at: int) -> None:
        self.data, self.at = data, at

    def numbers(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{layout}", self.data, self.at)
        self.at += struct.calcsize(f"<{layout}")
        return values

    def text(self) -> str:
        start = self.at + 8
        self.at = start + struct.unpack_from("<Q", self.data, self.at)[0]
        if self.at > len(self.data):
            raise struct.error
        return self.data[start : self.at].decode("utf-8", "replace")

    def value(self) -> Any:
        (kind,) = self.numbers("I")
        if kind != GGUFValueType.ARRAY:
            return self.text() if kind == GGUFValueType.STRING else self.numbers(_SCALARS[kind])[0]
        kind, count = self.numbers("IQ")
        if kind == GGUFValueType.STRING:
            return [self.text() for _ in range(count)]
        return list(self.numbers(f"{count}{_SCALARS[kind]}"))


Check = Callable[[GGUFFile], object]
_Table = dict[str, tuple[Layout, int]]  # Each tensor's layout, and its first byte in the file


def download(location: str | os.PathLike[str], check: Check | None = None) -> Path:
    """Return a file's path. One on the Hub is downloaded only if its header passes `check`."""
    return fetch(location, partial(_preview, check) if check else None)


def _preview(check: Check, name: Path, start: bytes) -> None:
    """Check a file by its first bytes. Its tensors have their types and shapes, but no rows."""
    try:
        metadata, table = _header(name, start)
    except InputError:
        raise
    except _DAMAGE:
        return  # The header may be longer than that, so it is checked after the download.
    empty = np.empty((0, 0), np.uint8)
    tensors = {key: StoredTensor(*layout, empty) for key, (layout, _) in table.items()}
    check(GGUFFile(name, metadata, tensors))


def open_gguf(location: str | os.PathLike[str], check: Check | None = None) -> GGUFFile:
    """Map a GGUF file read-only, by path or Hub address, if it is whole and passes `check`."""
    finish_publishing(path := download(location, check))
    if path.suffix == ".safetensors" or any(path.glob("*.safetensors")):
        folder = path if path.is_dir() else path.absolute().parent
        raise unconverted(str(folder), [one.name for one in folder.glob("*")])
    try:
        with path.open("rb") as source:
            mappable = source.read(1)
            data = mmap.mmap(source.fileno(), 0, access=mmap.ACCESS_READ) if mappable else b""
        metadata, table = _header(path, data)
        tensors = {}
        for name, (layout, start) in _with_older_blocks(table, len(data)).items():
            stored = np.frombuffer(data, np.uint8, layout.nbytes, start)
            tensors[name] = StoredTensor(*layout, stored.reshape(prod(layout.shape[:-1]), -1))
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None
    except _DAMAGE:
        raise InputError(f"{path}: truncated or damaged. Download or copy it again.") from None
    file = GGUFFile(path, metadata, tensors)
    if check:
        check(file)
    return file


def _header(path: Path, data: mmap.mmap | bytes) -> tuple[dict[str, Any], _Table]:
    """Read the metadata and the table of tensors."""
    if data[:8] not in (b"GGUF\2\0\0\0", b"GGUF\3\0\0\0"):
        raise InputError(
            f"{path}: not a GGUF file of the little-endian version 2 or 3. "
            "Name the .gguf file itself, and not a link or a Git LFS pointer."
        )
    cursor = _Cursor(data, 8)
    tensor_count, value_count = cursor.numbers("QQ")
    metadata = {cursor.text(): cursor.value() for _ in range(value_count)}
    if metadata.get("split.count", 1) not in (0, 1):
        raise InputError(f"{path}: one part of a split model. Run `llama-gguf-split --merge`.")
    table = {}
    for _ in range(tensor_count):
        name, (axes,) = cursor.text(), cursor.numbers("I")
        *sizes, number, offset = cursor.numbers(f"{axes}QIQ")
        if (kind := BY_NUMBER.get(number)) is None:
            raise InputError(
                f"{path}: tensor {name} has an unknown tensor type, {number}. "
                "Use a file of Q1_0, Q2_0, float, Q8_0 or K-quant tensors."
            )
        block = BLOCK_SIZES[kind][0]
        if name in table or offset % 4 or axes > 4 or not all(sizes) or sizes[0] % block:
            raise struct.error
        table[name] = Layout(kind, tuple(reversed(sizes))), offset
    start = cursor.at + -cursor.at % metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    return metadata, {name: (layout, start + offset) for name, (layout, offset) in table.items()}


def _with_older_blocks(table: _Table, size: int) -> _Table:
    """Return a table whose tensors fit side by side in a file of a size.

    PrismML's first ternary files give Q2_0's number to what is now PQ2_0. Only the room that each
    tensor has tells them apart: 34 bytes for 128 weights, and not 36.
    """
    names = sorted(table, key=lambda name: table[name][1])
    ends = [*(table[name][1] for name in names), size][1:]
    room = {name: end - table[name][1] for name, end in zip(names, ends, strict=True)}
    # A truncated file leaves only its last tensor short of room.
    older = any(table[name][0].nbytes > room[name] for name in names[:-1])
    fitted = {}
    for name, (layout, start) in table.items():
        if older and layout.kind == Ternary.Q2_0:
            layout = Layout(Ternary.PQ2_0, layout.shape)
        if layout.nbytes > room[name] or layout.shape[-1] % BLOCK_SIZES[layout.kind][0]:
            raise struct.error
        fitted[name] = layout, start
    return fitted


def write_gguf(
    path: Path,
    metadata: Mapping[str, Any],
    layouts: Mapping[str, Layout],
    contents: Iterable[NDArray[Any]],
) -> None:
    """Write a file atomically. `contents` gives each tensor's stored bytes, in turn."""
    with atomic_path(path) as aside:
        writer = gguf.GGUFWriter(aside, metadata["general.architecture"])
        for key, value in metadata.items():
            if key != "general.architecture":
                # llama.cpp wants counts unsigned, where gguf would choose int32.
                kind = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
                writer.add_key_value(key, value, kind)
        for name, layout in layouts.items():
            number: Any = layout.kind  # gguf only writes it, so it need not know the type.
            writer.add_tensor_info(name, layout.shape, np.dtype("f4"), layout.nbytes, number)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
        finally:
            writer.close()
        # gguf's own way to write a tensor loses the cause of a failure, such as a full disk.
        with aside.open("ab") as file:
            for content in contents:
                file.write(bytes(-file.tell() % writer.data_alignment))
                file.write(np.ascontiguousarray(content).data)
            file.write(bytes(-file.tell() % writer.data_alignment))
