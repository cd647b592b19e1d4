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
_TYPES_OF_FORKS = {142: "PQ2_0", 143: "PTQ1_0"}  # From PrismML's fork of llama.cpp
_AGAIN = "Download or copy it again."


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
        if count > len(self.data) - self.at:
            raise struct.error
        if kind == GGUFValueType.STRING:
            return [self.text() for _ in range(count)]
        return list(self.numbers(f"{count}{_SCALARS[kind]}"))


def open_gguf(location: str | os.PathLike[str]) -> GGUFFile:
    """Map a GGUF file read-only, by path or Hub address, and check that it is whole."""
    path = fetch(location)
    if path.suffix == ".safetensors" and path.is_file():
        raise unconverted(str(path.absolute().parent))
    if any(path.glob("*.safetensors")):
        raise unconverted(str(path))
    try:
        with path.open("rb") as file:
            if (magic := file.read(4)) != b"GGUF":
                pointer = " but a Git LFS pointer" if magic == b"vers" else ""
                raise InputError(f"{path}: not a GGUF file{pointer}. Name the .gguf file itself.")
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None
    cursor = _Cursor(data, 4)
    try:
        metadata, table = _read_header(path, cursor)
    except (struct.error, KeyError, OverflowError):
        raise InputError(
            f"{path}: the header is truncated or damaged ({len(data):,} bytes in all). {_AGAIN}"
        ) from None
    if metadata.get("split.count", 1) not in (0, 1):
        raise InputError(f"{path}: one part of a split model. Run `llama-gguf-split --merge`.")
    alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int) or alignment < 1:
        raise InputError(f"{path}: general.alignment is {alignment!r}, so it is damaged. {_AGAIN}")
    start = cursor.at + -cursor.at % alignment
    tensors = {}
    for name, (layout, offset) in table.items():
        if (end := start + offset + layout.nbytes) > len(data):
            raise InputError(
                f"{path}: truncated. Tensor {name} ends at byte {end:,}, "
                f"but the file has {len(data):,}. {_AGAIN}"
            )
        stored = np.frombuffer(data, np.uint8, layout.nbytes, start + offset)
        tensors[name] = StoredTensor(*layout, stored.reshape(prod(layout.shape[:-1]), -1))
    return GGUFFile(path, metadata, tensors)


def _read_header(
    path: Path, cursor: _Cursor
) -> tuple[dict[str, Any], dict[str, tuple[Layout, int]]]:
    version, tensor_count, value_count = cursor.numbers("IQQ")
    if version not in (2, 3):
        raise InputError(
            f"{path}: GGUF version {version}, but Nawah reads the little-endian versions 2 and 3. "
            "Convert the model again, or upgrade Nawah."
        )
    if tensor_count + value_count > len(cursor.data):
        raise struct.error
    metadata = {cursor.text(): cursor.value() for _ in range(value_count)}
    table = {}
    for _ in range(tensor_count):
        name, (axes,) = cursor.text(), cursor.numbers("I")
        if not 1 <= axes <= 4:
            raise struct.error
        *sizes, number, offset = cursor.numbers(f"{axes}QIQ")
        if number not in gguf.GGML_QUANT_SIZES or Type(number).name in _NOT_WEIGHTS:
            named = f" ({_TYPES_OF_FORKS[number]})" if number in _TYPES_OF_FORKS else ""
            raise InputError(
                f"{path}: tensor {name} has an unknown tensor type, {number}{named}. "
                "Use a file of Q1_0, float, Q8_0 or K-quant tensors."
            )
        layout = Layout(Type(number), tuple(reversed(sizes)))
        if not all(sizes) or sizes[0] % gguf.GGML_QUANT_SIZES[layout.kind][0]:
            raise InputError(
                f"{path}: tensor {name} has the shape {layout.shape}, "
                f"which {layout.kind.name} cannot store. {_AGAIN}"
            )
        if name in table or offset % 4:
            raise InputError(f"{path}: tensor {name} is listed twice or misplaced. {_AGAIN}")
        table[name] = layout, offset
    return metadata, table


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
