"""Safetensors files that are read and written in blocks of rows, with a checksum.

safetensors' own reader maps the whole file and its writer wants whole tensors; here it only
validates.
"""

import json
import math
import os
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from nawah_lib.ngram.layout import FORMAT_VERSION
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import atomic_path

LOAD_CHUNK_ROWS = 2**20
_CHECKSUM = "data_crc32"  # Of the file's tensors, in the order in which they are stored
_CHECKED_BYTES = 2**22  # At a time
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
}


@dataclass(frozen=True)
class Blocks:
    """A tensor that exists only as consecutive blocks of rows."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    blocks: Iterable[Tensor]


def write_tensors(
    path: str | Path,
    tensors: Mapping[str, Tensor | Blocks],
    metadata: Mapping[str, str],
    checksum: bool = False,
) -> None:
    """Write a safetensors file atomically; the same input gives the same bytes."""
    names = {dtype: name for name, dtype in _DTYPES.items()}
    stored = {"format_version": str(FORMAT_VERSION), **metadata}
    header: dict[str, Any] = {"__metadata__": stored}
    # The widest type goes first, which keeps every tensor aligned.
    ordered = sorted(tensors.items(), key=lambda item: (-item[1].dtype.itemsize, item[0]))
    end = 0
    for name, tensor in ordered:
        if tensor.dtype not in names:
            raise InputError(f"{path}: {name} cannot be stored as {tensor.dtype}; use float32.")
        start, end = end, end + math.prod(tensor.shape) * tensor.dtype.itemsize
        header[name] = {
            "dtype": names[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": [start, end],
        }

    def header_bytes(crc: int) -> bytes:
        stored.update({_CHECKSUM: f"{crc:08x}"} if checksum else {})
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        return len(text).to_bytes(8, "little") + text

    with atomic_path(Path(path)) as partial, partial.open("wb") as file:
        file.write(header_bytes(crc := 0))
        for _, tensor in ordered:
            blocks = tensor.blocks if isinstance(tensor, Blocks) else tensor.split(LOAD_CHUNK_ROWS)
            for block in blocks:
                file.write(data := _bytes_of(block.detach().cpu().contiguous()))
                crc = zlib.crc32(data, crc) if checksum else 0
        file.seek(0)
        file.write(header_bytes(crc))


class TensorFile:
    """An open safetensors file, read with positioned reads and never mapped."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        if not self.path.is_file():
            raise InputError(f"{path}: no such file. Give the path of a .safetensors file.")
        try:
            with safe_open(self.path, framework="numpy") as checked:
                self.metadata: dict[str, str] = checked.metadata() or {}
        except (SafetensorError, OSError) as error:
            raise InputError(
                f"{path}: not a whole safetensors file; it may be truncated or damaged ({error}). "
                "Copy it again, or use an earlier save."
            ) from None
        version = self.metadata.get("format_version", "1")
        if not version.isdecimal() or int(version) > FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {version}, but this Nawah reads only up to "
                f"{FORMAT_VERSION}. Upgrade Nawah."
            )
        self._file = self.path.open("rb", buffering=0)
        length = int.from_bytes(self._file.read(8), "little")
        self._header = json.loads(self._file.read(length))
        self._header.pop("__metadata__", None)
        self._data_start = 8 + length

    def __contains__(self, name: str) -> bool:
        return name in self._header

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._file.close()

    def describe(self, name: str) -> tuple[tuple[int, ...], torch.dtype]:
        """Return a tensor's shape and type."""
        entry = self._header.get(name)
        if entry is None:
            raise InputError(
                f"{self.path} has no tensor {name!r}; it holds {sorted(self._header)[:8]}. "
                "Check that it is the file you mean."
            )
        if entry["dtype"] not in _DTYPES:
            raise InputError(f"{self.path}: {name} is {entry['dtype']}; save it as F32 or I64.")
        return tuple(entry["shape"]), _DTYPES[entry["dtype"]]

    def read(self, name: str) -> Tensor:
        """Return a whole tensor."""
        shape, dtype = self.describe(name)
        return self._fill(torch.empty(shape, dtype=dtype), self._start(name))

    @torch.no_grad()
    def copy_to(self, name: str, destination: Tensor) -> None:
        """Copy a tensor into one of the same shape, on any device, a block of rows at a time."""
        shape, dtype = self.describe(name)
        if shape != tuple(destination.shape):
            raise InputError(
                f"{self.path}: {name} has shape {list(shape)}, but the destination has "
                f"{list(destination.shape)}. Give a destination of the same shape."
            )
        if dtype.is_floating_point and not destination.is_floating_point():
            raise InputError(f"{self.path}: {name} needs a floating type, not {destination.dtype}.")
        blocks, offset = torch.atleast_1d(destination).split(LOAD_CHUNK_ROWS), self._start(name)
        buffer = torch.empty(blocks[0].shape, dtype=dtype)
        for block in blocks:
            block.copy_(self._fill(buffer[: len(block)], offset))
            offset += buffer.nbytes

    def read_rows(self, name: str, rows: list[int]) -> Tensor:
        """Return the given rows, which the caller has checked to be in range."""
        (_, *rest), dtype = self.describe(name)
        width, start, file = math.prod(rest) * dtype.itemsize, self._start(name), self._file
        data = b"".join([os.pread(file.fileno(), width, start + row * width) for row in rows])
        if len(data) != width * len(rows):
            raise self._truncated()
        result = torch.empty((len(rows), *rest), dtype=dtype)
        _bytes_of(result)[:] = data
        return result

    def verify(self, first_release: str | None = None) -> None:
        """Refuse a file whose bytes do not give its checksum, if it has one. This reads it all.

        Files of the first release have none, but may have `first_release`: that of their `tables`.
        """
        if expected := self.metadata.get(_CHECKSUM):
            start, end = self._data_start, os.fstat(self._file.fileno()).st_size
        elif (expected := first_release) and "tables" in self:
            start, end = (self._data_start + at for at in self._header["tables"]["data_offsets"])
        else:
            return
        buffer, crc = torch.empty(_CHECKED_BYTES, dtype=torch.uint8), 0
        for at in range(start, end, _CHECKED_BYTES):
            crc = zlib.crc32(_bytes_of(self._fill(buffer[: end - at], at)), crc)
        if f"{crc:08x}" != expected:
            raise InputError(
                f"{self.path} is damaged: its checksum differs. "
                "Copy it again, or use an earlier save."
            )

    def _start(self, name: str) -> int:
        return self._data_start + self._header[name]["data_offsets"][0]

    def _fill(self, tensor: Tensor, offset: int) -> Tensor:
        rest = _bytes_of(tensor)
        while len(rest):  # One read returns at most 2 GiB
            count = os.preadv(self._file.fileno(), [rest], offset)
            if count == 0:
                raise self._truncated()
            rest, offset = rest[count:], offset + count
        return tensor

    def _truncated(self) -> InputError:
        return InputError(f"{self.path} was truncated while in use. Restore it and load it again.")


def _bytes_of(tensor: Tensor) -> memoryview:
    if tensor.numel() == 0:
        return memoryview(bytearray())
    return tensor.reshape(-1).view(torch.uint8).numpy().data
