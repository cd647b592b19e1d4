"""Table files: safetensors read and written in blocks of rows, with how they are addressed.

safetensors' own reader maps the whole file and its writer wants whole tensors; here it only
validates.
"""

import json
import math
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from nawah_lib.ngram.addressing import integer_tensor
from nawah_lib.ngram.layout import ID_LIMIT, OTHER_LAYOUT, NGramLayout
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.file_sets import finish_publishing, publishing
from nawah_lib.runs.files import atomic_path, explain_disk_errors
from nawah_lib.runs.fingerprint import fingerprint_file

BLOCK_ROWS = 2**20
FORMAT_VERSION = 1
TABLES_FILE = "ngram_tables.safetensors"
EMA_FILE = "ngram_tables_ema.safetensors"
OPTIMIZER_FILE = "ngram_optimizer.safetensors"
TABLE_FILES = (TABLES_FILE, EMA_FILE, OPTIMIZER_FILE)
# The same, as the original addressing module names them
NGRAM_TABLES_FILE, NGRAM_TABLES_EMA_FILE, NGRAM_OPTIMIZER_FILE = TABLE_FILES
LOAD_CHUNK_ROWS = BLOCK_ROWS
STORE_SET, MODEL_SET = "ngram-tables", "ngram-model"  # What a folder records our saves as
TABLES_CHECKSUM = "tables_crc32"  # In all three files of a save, which it ties together
_OWN_CHECKSUM = "data_crc32"  # Of the file's own tensors. The first files lack it.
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
    order = _storage_order({name: tensor.dtype for name, tensor in tensors.items()})
    ordered = [(name, tensors[name]) for name in order]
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
        stored.update({_OWN_CHECKSUM: f"{crc:08x}"} if checksum else {})
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        return len(text).to_bytes(8, "little") + text

    with atomic_path(Path(path)) as partial, partial.open("wb") as file:
        file.write(header_bytes(crc := 0))
        for _, tensor in ordered:
            blocks = tensor.blocks if isinstance(tensor, Blocks) else tensor.split(BLOCK_ROWS)
            for block in blocks:
                file.write(data := _bytes_of(block.detach().cpu().contiguous()))
                crc = zlib.crc32(data, crc) if checksum else 0
        file.seek(0)
        file.write(header_bytes(crc))


def _storage_order(dtypes: Mapping[str, torch.dtype]) -> list[str]:
    """The widest type goes first, which keeps every tensor aligned."""
    return sorted(dtypes, key=lambda name: (-dtypes[name].itemsize, name))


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

    def verify(self) -> None:
        """Refuse a file whose bytes do not give its checksum, if it has one. This reads it all."""
        if expected := self.metadata.get(_OWN_CHECKSUM):
            names = _storage_order({name: self.describe(name)[1] for name in self._header})
        elif self.path.name == TABLES_FILE and (expected := self.metadata.get(TABLES_CHECKSUM)):
            names = ["tables"]
        else:
            return
        buffer, crc = torch.empty(_CHECKED_BYTES, dtype=torch.uint8), 0
        for name in names:
            start, end = self._header[name]["data_offsets"]
            for at in range(start, end, _CHECKED_BYTES):
                crc = zlib.crc32(
                    _bytes_of(self._fill(buffer[: end - at], self._data_start + at)), crc
                )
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
                raise self._cut_short()
            rest, offset = rest[count:], offset + count
        return tensor

    def _cut_short(self) -> InputError:
        return InputError(f"{self.path} was cut short while in use. Restore it and load it again.")


def _bytes_of(tensor: Tensor) -> memoryview:
    if tensor.numel() == 0:
        return memoryview(bytearray())
    return tensor.reshape(-1).view(torch.uint8).numpy().data


def save_table_file(
    path: str | Path,
    tables: Any,
    layout: NGramLayout,
    canonical: Any,
    *,
    metadata: Mapping[str, str] | None = None,
    checksum: bool = False,
) -> None:
    """Write `tables` [total_rows, embedding_dim] atomically, in their own floating type.

    With `checksum` the header gets one, by which readers notice any later damage.
    """
    if not isinstance(tables, Blocks):
        tables = torch.as_tensor(tables)
    _check_tables(f"{path}: the tables to save", tables.shape, tables.dtype, layout)
    tensors = {"tables": tables, "canonical_ids": canonical_map(canonical)}
    tensors |= layout.metadata_tensors()
    write_tensors(path, tensors, {**_identity_text(layout), **(metadata or {})}, checksum)


def read_table_metadata(
    path: str | Path, layout: NGramLayout, *, expected_canonical: Any = None
) -> Tensor:
    """Check a table file against `layout` without reading its tables; return its canonical ids."""
    with TensorFile(path) as file:
        return check_table_file(file, layout, expected_canonical)


def load_table_file(
    path: str | Path,
    layout: NGramLayout,
    *,
    device: str | torch.device = "cpu",
    dtype: torch.dtype = torch.float32,
    out: Tensor | None = None,
    expected_canonical: Any = None,
) -> tuple[Tensor, Tensor]:
    """Return (tables, canonical ids). `out`, if given, is filled and decides device and type."""
    with TensorFile(path) as file:
        canonical = check_table_file(file, layout, expected_canonical)
        file.verify()
        if out is None:
            out = torch.empty(layout.total_rows, layout.embedding_dim, device=device, dtype=dtype)
        copy_rows(file, "tables", out)
    return out, canonical


def copy_rows_from_file(
    path: str | Path, name: str, destination: Any, *, expected_canonical: Any = None
) -> None:
    """Copy the tensor `name` into `destination`, of the same shape, 2**20 rows at a time."""
    with TensorFile(path) as file:
        if expected_canonical is not None:
            _check_canonical(file, expected_canonical)
        file.verify()
        copy_rows(file, name, torch.as_tensor(destination))


def copy_rows(file: TensorFile, name: str, destination: Tensor) -> None:
    """Copy the tensor `name` of an open file into `destination`."""
    shape, dtype = file.describe(name)
    if shape != tuple(destination.shape):
        raise InputError(
            f"{file.path}: {name} has shape {list(shape)}, but the destination has "
            f"{list(destination.shape)}. Give a destination of the same shape."
        )
    if dtype.is_floating_point and not destination.is_floating_point():
        raise InputError(f"{file.path}: {name} needs a floating type, not {destination.dtype}.")
    with torch.no_grad():
        if not shape:
            destination.copy_(file.read(name))
            return
        for row, block in file.blocks(name):
            destination[row : row + len(block)].copy_(block)


def saving_together(folder: Path, name: str) -> AbstractContextManager[Path]:
    """Give an empty folder whose files replace the set `name` in `folder`, all of them or none."""
    finish_save(folder)
    # A table file shows by its checksum that it is ours, even in a folder that has no record.
    ours = [file for file in TABLE_FILES if _is_as_saved(folder / file)]
    earlier = {file: fingerprint_file(folder / file) for file in ours}
    return publishing(folder, name, earlier=earlier)


def _is_as_saved(path: Path) -> bool:
    with suppress(InputError), TensorFile(path) as file:
        file.verify()
        return bool(file.metadata.keys() & {_OWN_CHECKSUM, TABLES_CHECKSUM})
    return False


def finish_save(folder: Path) -> None:
    """Move a complete save into place, if a kill left one waiting."""
    if (incoming := folder / ".ngram-incoming").is_dir():  # Where the first release left it
        with explain_disk_errors(folder), suppress(FileNotFoundError):
            for path in sorted(incoming.iterdir()):
                path.replace(folder / path.name)
            incoming.rmdir()
    for name in (STORE_SET, MODEL_SET):
        finish_publishing(folder, name)


def canonical_map(canonical: Any) -> Tensor:
    """Return a checked canonical map as int64 [vocab_size] on the CPU."""
    ids = integer_tensor("Canonical ids", canonical, ID_LIMIT).cpu()
    if ids.ndim != 1:
        raise InputError(f"The canonical map must have shape [vocab_size], not {list(ids.shape)}.")
    return ids


def check_table_file(file: TensorFile, layout: NGramLayout, expected_canonical: Any) -> Tensor:
    """Refuse a file made for another layout or tokenizer; return its canonical ids."""
    for name, wanted_text in _identity_text(layout).items():
        found_text = file.metadata.get(name, wanted_text)  # The first files had no metadata
        if found_text.replace(" ", "") != wanted_text:
            raise InputError(
                f"{file.path} has another layout: its {name} is {found_text}, "
                f"not {wanted_text}. {OTHER_LAYOUT}"
            )
    layout.check_metadata({name: file.read(name) for name in layout.metadata_tensors()}, file.path)
    _check_tables(f"{file.path}: its tables", *file.describe("tables"), layout)
    return _check_canonical(file, expected_canonical)


def _check_canonical(file: TensorFile, expected: Any) -> Tensor:
    stored = file.read("canonical_ids")
    try:
        found = canonical_map(stored)
    except InputError as error:
        raise InputError(f"{file.path} is damaged: {error} Use an earlier save.") from None
    if expected is None or torch.equal(found, wanted := canonical_map(expected)):
        return found
    if len(found) != len(wanted):
        difference = f"it has {len(found)} canonical ids, not {len(wanted)}"
    else:
        token = int((found != wanted).nonzero()[0])
        difference = f"the canonical id of token {token} is {found[token]}, not {wanted[token]}"
    raise InputError(
        f"{file.path} was made with another tokenizer: {difference}. "
        "Use the tokenizer that the tables were trained with."
    )


def _check_tables(what: str, shape: Any, dtype: torch.dtype, layout: NGramLayout) -> None:
    wanted = [layout.total_rows, layout.embedding_dim]
    if list(shape) != wanted or not dtype.is_floating_point:
        raise InputError(
            f"{what} are {dtype} of shape {list(shape)}, but the layout needs floats of shape "
            f"{wanted}. Check table_rows and embedding_dim."
        )


def _identity_text(layout: NGramLayout) -> dict[str, str]:
    return {
        "orders": json.dumps(layout.orders, separators=(",", ":")),
        "bos_token_id": str(layout.pad_token_id),
    }


class RowSource(Protocol):
    """Where a memory layer finds its rows: a `HostStore`, or `TableReader`."""

    layout: NGramLayout
    canonical: Tensor

    def read(self, rows: Any) -> Tensor:
        """Return [..., embedding_dim] for `rows`."""


class TableReader:
    """Rows straight from a table file, or with `in_memory` from a copy of it.

    Rows are read and not mapped, so the process holds none of the file, whatever its size, and
    the system's cache serves all readers. A later save over the file does not disturb it.
    Opening streams the file once through its checksum, unless `verify` is off.
    """

    def __init__(
        self,
        path: str | Path,
        layout: NGramLayout,
        *,
        expected_canonical: Any = None,
        in_memory: bool = False,
        verify: bool = True,
    ) -> None:
        self.layout, self.path = layout, Path(path)
        self._file = TensorFile(path)
        self.canonical = canonical_map(check_table_file(self._file, layout, expected_canonical))
        if verify:
            self._file.verify()
        self._tables = self._file.read("tables").float() if in_memory else None

    def read(self, rows: Any) -> Tensor:
        """Return [..., embedding_dim] for `rows`, on the CPU."""
        rows = integer_tensor("Table rows", rows, self.layout.total_rows).cpu()
        if self._tables is not None:
            return self._tables[rows]
        distinct, places = torch.unique(rows, return_inverse=True)
        return self._file.read_rows("tables", distinct.tolist())[places]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # Read-only, so copies of a model can share it

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()
