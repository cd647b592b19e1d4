"""Read and write safetensors files in blocks of rows, so that their size never matters.

The library's own reader maps the whole file and its writer wants whole tensors; here it only
validates.
"""

import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import atomic_path

BLOCK_ROWS = 2**20
FORMAT_VERSION = 1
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
    path: str | Path, tensors: Mapping[str, Tensor | Blocks], metadata: Mapping[str, str]
) -> None:
    """Write a safetensors file atomically; the same input gives the same bytes."""
    names = {dtype: name for name, dtype in _DTYPES.items()}
    header: dict[str, Any] = {"__metadata__": {"format_version": str(FORMAT_VERSION), **metadata}}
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
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with atomic_path(Path(path)) as partial, partial.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, tensor in ordered:
            blocks = tensor.blocks if isinstance(tensor, Blocks) else tensor.split(BLOCK_ROWS)
            for block in blocks:
                file.write(_bytes_of(block.detach().cpu().contiguous()))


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
                f"{path}: not a whole safetensors file; it may be cut short or damaged ({error}). "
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

    def blocks(self, name: str) -> Iterator[tuple[int, Tensor]]:
        """Yield (first row, rows) in turn; each block is overwritten by the next."""
        (count, *rest), dtype = self.describe(name)
        buffer = torch.empty((min(count, BLOCK_ROWS), *rest), dtype=dtype)
        for row in range(0, count, BLOCK_ROWS):
            offset = self._start(name) + row * buffer[0].nbytes
            yield row, self._fill(buffer[: count - row], offset)

    def read_rows(self, name: str, rows: list[int]) -> Tensor:
        """Return the given rows, which the caller has checked to be in range."""
        (_, *rest), dtype = self.describe(name)
        width, start, file = math.prod(rest) * dtype.itemsize, self._start(name), self._file
        data = b"".join([os.pread(file.fileno(), width, start + row * width) for row in rows])
        if len(data) != width * len(rows):
            raise self._cut_short()
        result = torch.empty((len(rows), *rest), dtype=dtype)
        _bytes_of(result)[:] = data
        return result

    def _start(self, name: str) -> int:
        return self._data_start + self._header[name]["data_offsets"][0]

    def _fill(self, tensor: Tensor, offset: int) -> Tensor:
        rest = _bytes_of(tensor)
        while len(rest):  # One read returns at most 2 GiB
            count = os.preadv(self._file.fileno(), [rest], offset)
            if count == 0:
                raise self._cut_short()
            rest, offset = rest[count:], offset + count
        return tensor

    def _cut_short(self) -> InputError:
        return InputError(f"{self.path} was cut short while in use. Restore it and load it again.")


def _bytes_of(tensor: Tensor) -> memoryview:
    if tensor.numel() == 0:
        return memoryview(bytearray())
    return tensor.reshape(-1).view(torch.uint8).numpy().data
