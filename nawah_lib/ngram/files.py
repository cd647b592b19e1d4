"""Table files: the tables, with the layout and canonical ids that address them."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nawah_lib.ngram.addressing import canonical_map, integer_tensor
from nawah_lib.ngram.layout import NGramLayout, require_layout
from nawah_lib.ngram.tensorfile import CHECKSUM, Blocks, TensorFile, write_tensors
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.publish import finish_publishing

NGRAM_TABLES_FILE = "ngram_tables.safetensors"
NGRAM_TABLES_EMA_FILE = "ngram_tables_ema.safetensors"
NGRAM_OPTIMIZER_FILE = "ngram_optimizer.safetensors"
TABLE_FILES = (NGRAM_TABLES_FILE, NGRAM_TABLES_EMA_FILE, NGRAM_OPTIMIZER_FILE)
TABLES_CHECKSUM = "tables_crc32"  # In all three files of a save, which it ties together
_WRITTEN_ROWS = 2**16  # At a time


class TableReader:
    """Rows straight from a table file, or with `in_memory` from a copy of it.

    A file of another layout or, given `expected_canonical`, another tokenizer is refused. Opening
    streams the file once through its checksum, unless `verify` is off.

    Rows are read and not mapped, so the process holds none of the file, whatever its size, and
    the system's cache serves all readers. A later save over the file does not disturb it.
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
        file = open_checked(path, expected_canonical, verify)
        for name, wanted in _layout_text(layout).items():
            # The original module wrote no metadata.
            require_layout(path, name, file.metadata.get(name, wanted).replace(" ", ""), wanted)
        layout.check_metadata({name: file.read(name) for name in layout.metadata_tensors()}, path)
        _check_tables(path, *file.describe("tables")[:2], layout)
        self.layout, self.file = layout, file
        self.canonical = canonical_map(file.read("canonical_ids"), f"{path}: the canonical ids")
        self._tables = file.read("tables").float() if in_memory else None

    def read(self, rows: Any) -> Tensor:
        """Return [..., embedding_dim] for `rows`, on the CPU."""
        rows = integer_tensor("Table rows", rows, self.layout.total_rows).cpu()
        if self._tables is not None:
            return self._tables[rows]
        distinct, places = torch.unique(rows, return_inverse=True)
        return self.file.read_rows("tables", distinct.tolist())[places]


def open_checked(path: str | Path, canonical: Any = None, verify: bool = True) -> TensorFile:
    """Open a file, which must match its checksum if it has one, and `canonical` if given."""
    file = TensorFile(path)
    if verify and CHECKSUM in file.metadata:
        file.verify(file.metadata[CHECKSUM])
    elif verify and TABLES_CHECKSUM in file.metadata and file.path.name == NGRAM_TABLES_FILE:
        file.verify(file.metadata[TABLES_CHECKSUM], "tables")  # The first release had only this.
    if canonical is not None and not canonical_map(canonical).equal(file.read("canonical_ids")):
        raise InputError(
            f"{path} was made with another tokenizer: its canonical ids differ. "
            "Use the tokenizer that the tables were trained with."
        )
    return file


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
    _check_tables(path, tables.shape, tables.dtype, layout)
    tensors = {"tables": tables, "canonical_ids": canonical_map(canonical)}
    tensors |= layout.metadata_tensors()
    write_tensors(Path(path), tensors, {**_layout_text(layout), **(metadata or {})}, checksum)


def in_blocks(read: Callable[[Tensor], Tensor], layout: NGramLayout) -> Blocks:
    """Return the tables whose rows `read` gives, to be saved without a whole copy in memory."""
    count = layout.total_rows
    starts = range(0, count, _WRITTEN_ROWS)
    blocks = (read(torch.arange(at, min(at + _WRITTEN_ROWS, count))).float() for at in starts)
    return Blocks((count, layout.embedding_dim), torch.float32, blocks)


def read_table_metadata(
    path: str | Path, layout: NGramLayout, *, expected_canonical: Any = None
) -> Tensor:
    """Check a table file against `layout` without reading its tables; return its canonical ids."""
    return TableReader(path, layout, expected_canonical=expected_canonical, verify=False).canonical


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
    reader = TableReader(path, layout, expected_canonical=expected_canonical)
    if out is None:
        out = torch.empty(layout.total_rows, layout.embedding_dim, device=device, dtype=dtype)
    reader.file.copy_to("tables", out)
    return out, reader.canonical


def copy_rows_from_file(
    path: str | Path, name: str, destination: Any, *, expected_canonical: Any = None
) -> None:
    """Copy the tensor `name` into `destination`, of the same shape, 2**20 rows at a time."""
    open_checked(path, expected_canonical).copy_to(name, torch.as_tensor(destination))


def finish_save(folder: Path) -> None:
    """Move a complete save into place, if a kill left one waiting."""
    finish_publishing(folder)
    if (incoming := folder / ".ngram-incoming").is_dir():  # Where the first release left it
        for path in sorted(incoming.iterdir()):
            path.replace(folder / path.name)
        incoming.rmdir()


def _check_tables(path: str | Path, shape: Any, dtype: torch.dtype, layout: NGramLayout) -> None:
    require_layout(path, "shape", list(shape), [layout.total_rows, layout.embedding_dim])
    if not dtype.is_floating_point:
        raise InputError(f"{path}: the tables are {dtype}. Use a floating type.")


def _layout_text(layout: NGramLayout) -> dict[str, str]:
    orders = json.dumps(layout.orders, separators=(",", ":"))
    return {"orders": orders, "bos_token_id": str(layout.pad_token_id)}
