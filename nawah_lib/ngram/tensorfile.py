"""Safetensors files that are read and written in blocks of rows, with a checksum.

safetensors' own reader maps the whole file and its writer wants whole tensors; here it only
validates.
"""

import json
import math
import os
import weakref
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from nawah_lib.ngram.layout import FORMAT_VERSION, require_version
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import atomic_path

LOAD_CHUNK_ROWS = 2**20
CHECKSUM = "data_crc32"  # Of the file's tensors, in the order in which they are stored
_CHECKED_BYTES = 2**22  # At a time
_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16}
_DTYPES |= {"BF16": torch.bfloat16, "I64": torch.int64, "I32": torch.int32}


class Blocks(NamedTuple):
    """A tensor that exists only as consecutive blocks of rows."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    blocks: Iterable[Tensor]


def write_tensors(
    path: Path, tensors: Mapping[str, Tensor | Blocks], metadata: Mapping[str, str], checksum: bool
) -> None:
    """Write a safetensors file atomically; the same input gives the same bytes."""
    names = {dtype: name for name, dtype in _DTYPES.items()}
    stored = {"format_version": str(FORMAT_VERSION), **metadata}
    header: dict[str, Any] = {"__metadata__": stored}
    # The widest type goes first, which keeps every tensor aligned.
    ordered = sorted(tensors.items(), key=lambda item: (-item[1].dtype.itemsize, item[0]))
    end = 0
    for name, one in ordered:
        if one.dtype not in names:
            raise InputError(f"{path}: {name} cannot be stored as {one.dtype}; use float32.")
        start, end = end, end + math.prod(one.shape) * one.dtype.itemsize
        header[name] = {"dtype": names[one.dtype], "shape": one.shape, "data_offsets": [start, end]}

    def header_bytes(crc: int) -> bytes:
        stored.update({CHECKSUM: f"{crc:08x}"} if checksum else {})
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        return len(text).to_bytes(8, "little") + text

    with atomic_path(path) as partial, partial.open("wb") as file:
        file.write(header_bytes(crc := 0))
        for _, one in ordered:
            for block in one.blocks if isinstance(one, Blocks) else one.split(LOAD_CHUNK_ROWS):
                file.write(data := _bytes_of(block.detach().cpu().contiguous()))
                crc = zlib.crc32(data, crc) if checksum else 0
        file.seek(0)
        file.write(header_bytes(crc))


class TensorFile:
    """A safetensors file, open while this object lives, read by position and never mapped."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        try:
            with safe_open(self.path, framework="numpy"):
                self._fd = os.open(self.path, os.O_RDONLY)
        except (SafetensorError, OSError) as error:
            raise self.damaged(error) from None
        weakref.finalize(self, os.close, self._fd)
        length = int.from_bytes(os.read(self._fd, 8), "little")
        self.header, self._data_start = json.loads(os.read(self._fd, length)), 8 + length
        self.metadata: dict[str, str] = self.header.pop("__metadata__", None) or {}
        require_version(path, self.metadata.get("format_version", 1))

    def __reduce__(self) -> tuple:
        return type(self), (self.path,)  # A descriptor means nothing in another process.

    def __deepcopy__(self, memo: dict[int, Any]) -> "TensorFile":
        return self  # Read-only, so copies of a model can share it

    def damaged(self, cause: object) -> InputError:
        """Return the error for a file that is not as it was written."""
        return InputError(
            f"{self.path} is damaged or missing ({cause}). Copy it again, or use an earlier save."
        )

    def describe(self, name: str) -> tuple[tuple[int, ...], torch.dtype, int]:
        """Return a tensor's shape, its type, and where it starts in the file."""
        if (entry := self.header.get(name)) is None or entry["dtype"] not in _DTYPES:
            raise InputError(
                f"{self.path} has no tensor {name!r} of a type in {list(_DTYPES)}; it holds "
                f"{sorted(self.header)[:8]}. Check that it is the file you mean."
            )
        start = self._data_start + entry["data_offsets"][0]
        return tuple(entry["shape"]), _DTYPES[entry["dtype"]], start

    def read(self, name: str) -> Tensor:
        """Return a whole tensor."""
        shape, dtype, start = self.describe(name)
        return self._fill(torch.empty(shape, dtype=dtype), start)

    @torch.no_grad()
    def copy_to(self, name: str, out: Tensor) -> None:
        """Copy a tensor into one of the same shape, on any device, a block of rows at a time."""
        shape, dtype, start = self.describe(name)
        if shape != out.shape or not torch.can_cast(dtype, out.dtype):
            raise InputError(
                f"{self.path}: {name} is {dtype} of shape {list(shape)}, which does not fit "
                f"{out.dtype} of shape {list(out.shape)}. Give a destination like it."
            )
        blocks = torch.atleast_1d(out).split(LOAD_CHUNK_ROWS)
        buffer = torch.empty(blocks[0].shape, dtype=dtype)
        for number, block in enumerate(blocks):
            block.copy_(self._fill(buffer[: len(block)], start + number * buffer.nbytes))

    def read_rows(self, name: str, rows: list[int]) -> Tensor:
        """Return the given rows of a matrix, which the caller has checked to be in range."""
        (_, columns), dtype, start = self.describe(name)
        result, width = torch.empty(len(rows), columns, dtype=dtype), columns * dtype.itemsize
        data = b"".join([os.pread(self._fd, width, start + row * width) for row in rows])
        if len(data) != result.nbytes:
            raise self.damaged("it was truncated while in use")
        _bytes_of(result)[:] = data
        return result

    def verify(self, expected: str, name: str = "") -> None:
        """Refuse the file unless the tensor `name`, or all tensors, have this CRC-32."""
        spans = [one["data_offsets"] for key, one in self.header.items() if name in ("", key)]
        buffer, crc = torch.empty(_CHECKED_BYTES, dtype=torch.uint8), 0
        for start, end in sorted(spans):
            for at in range(start, end, _CHECKED_BYTES):
                block = self._fill(buffer[: end - at], self._data_start + at)
                crc = zlib.crc32(_bytes_of(block), crc)
        if f"{crc:08x}" != expected:
            raise self.damaged("its checksum differs")

    def _fill(self, tensor: Tensor, offset: int) -> Tensor:
        rest = _bytes_of(tensor)
        while len(rest):  # One read returns at most 2 GiB
            if not (count := os.preadv(self._fd, [rest], offset)):
                raise self.damaged("it was truncated while in use")
            rest, offset = rest[count:], offset + count
        return tensor


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.reshape(-1).view(torch.uint8).numpy().data
