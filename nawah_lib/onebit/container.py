"""GGUF files: read one through a read-only map, and write one tensor by tensor.

gguf's own reader makes two arrays for each token of the vocabulary and does not notice a truncated
file, so the header is parsed here.
"""

import mmap
import os
import struct
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import xxhash
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType
from numpy.typing import NDArray

from nawah_lib.onebit.hub import fetch, unconverted
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import atomic_path

_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_NOT_WEIGHTS = {"F64", "I8", "I16", "I32", "I64", "Q8_1", "Q8_K"}


class Layout(NamedTuple):
    """How a tensor is stored. Its shape is in NumPy's order: (out, in) for a matrix."""

    kind: Type
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        weights, size = gguf.GGML_QUANT_SIZES[self.kind]
        return prod(self.shape) // weights * size


class StoredTensor(NamedTuple):
    """A tensor in a file. `rows` is a read-only view of the map, (rows, bytes of a row)."""

    kind: Type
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

    def damaged(self, cause: str) -> InputError:
        """Return the error for a file whose header or tensors make no sense."""
        return InputError(f"{self.path}: {cause}. Download or convert it again.")


class _Cursor:
    """Reads a header's values in turn. Reading past the end raises `struct.error`."""

    def __init__(self, data: mmap.mmap, at: int) -> None:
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


def open_gguf(location: str | os.PathLike[str]) -> GGUFFile:
    """Map a GGUF file read-only, by path or Hub address, and check that it is whole."""
    path = fetch(location)
    if path.suffix == ".safetensors" or any(path.glob("*.safetensors")):
        raise unconverted(str(path if path.is_dir() else path.absolute().parent))
    try:
        with path.open("rb") as file:
            if file.read(8) not in (b"GGUF\2\0\0\0", b"GGUF\3\0\0\0"):
                raise InputError(
                    f"{path}: not a GGUF file of the little-endian version 2 or 3. "
                    "Name the .gguf file itself, and not a link or a Git LFS pointer."
                )
            return _read(path, _Cursor(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), 8))
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None
    except (struct.error, ArithmeticError, LookupError, TypeError, ValueError):
        raise InputError(f"{path}: truncated or damaged. Download or copy it again.") from None


def _read(path: Path, cursor: _Cursor) -> GGUFFile:
    """Read the header. NumPy refuses a tensor that ends beyond the file."""
    tensor_count, value_count = cursor.numbers("QQ")
    metadata = {cursor.text(): cursor.value() for _ in range(value_count)}
    if metadata.get("split.count", 1) not in (0, 1):
        raise InputError(f"{path}: one part of a split model. Run `llama-gguf-split --merge`.")
    table = {}
    for _ in range(tensor_count):
        name, (axes,) = cursor.text(), cursor.numbers("I")
        *sizes, number, offset = cursor.numbers(f"{axes}QIQ")
        if number not in gguf.GGML_QUANT_SIZES or Type(number).name in _NOT_WEIGHTS:
            raise InputError(
                f"{path}: tensor {name} has an unknown tensor type, {number}. Use a file of Q1_0, "
                "float, Q8_0 or K-quant tensors; PrismML's PQ2_0 and PTQ1_0 are not read."
            )
        block = gguf.GGML_QUANT_SIZES[number][0]
        if name in table or offset % 4 or axes > 4 or not all(sizes) or sizes[0] % block:
            raise struct.error
        table[name] = Layout(Type(number), tuple(reversed(sizes))), offset
    start = cursor.at + -cursor.at % metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    tensors = {}
    for name, (layout, offset) in table.items():
        stored = np.frombuffer(cursor.data, np.uint8, layout.nbytes, start + offset)
        tensors[name] = StoredTensor(*layout, stored.reshape(prod(layout.shape[:-1]), -1))
    return GGUFFile(path, metadata, tensors)


def write_gguf(
    path: Path,
    metadata: Mapping[str, Any],
    layouts: Mapping[str, Layout],
    contents: Iterable[NDArray[Any]],
) -> None:
    """Write a file atomically. `contents` gives each tensor's stored bytes, in turn."""
    with atomic_path(path) as partial:
        writer = gguf.GGUFWriter(partial, metadata["general.architecture"])
        for key, value in metadata.items():
            if key != "general.architecture":
                # llama.cpp wants counts unsigned, where gguf would choose int32.
                kind = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
                writer.add_key_value(key, value, kind)
        for name, layout in layouts.items():
            writer.add_tensor_info(name, layout.shape, np.dtype("f4"), layout.nbytes, layout.kind)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
        finally:
            writer.close()
        # gguf's own way to write a tensor loses the cause of a failure, such as a full disk.
        with partial.open("ab") as file:
            for content in contents:
                file.write(bytes(-file.tell() % writer.data_alignment))
                file.write(np.ascontiguousarray(content).data)
            file.write(bytes(-file.tell() % writer.data_alignment))
