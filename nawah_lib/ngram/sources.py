"""Tables for a model that only reads them."""

from pathlib import Path
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from nawah_lib.ngram.addressing import integer_tensor
from nawah_lib.ngram.files import canonical_map, check_table_file, load_table_file
from nawah_lib.ngram.layout import NGramLayout
from nawah_lib.ngram.tensorfile import TensorFile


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
    """

    def __init__(
        self,
        path: str | Path,
        layout: NGramLayout,
        *,
        expected_canonical: Any = None,
        in_memory: bool = False,
    ) -> None:
        self.layout = layout
        self._file = TensorFile(path)
        self.canonical = canonical_map(check_table_file(self._file, layout, expected_canonical))
        self._tables = load_table_file(path, layout)[0] if in_memory else None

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
