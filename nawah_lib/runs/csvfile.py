"""CSV files in which text stays text, also in a spreadsheet."""

import csv
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nawah_lib.runs.files import atomic_path

if TYPE_CHECKING:
    import pandas as pd

# Text that starts with apostrophes gets one more as well, so that reading undoes it exactly.
_FORMULA = re.compile(r"'*(?:[\t\r\n]|\s*[=+\-@])")
# Signs alone, a number or a telephone's: a spreadsheet finds nothing to run in them.
_HARMLESS = re.compile(r" *(?:[-+]+|@|[-+][\d .,()-]+(?:[eE][-+]?\d+|%)?) *")
# Where the list separator is not a comma, an unquoted cell is split, and its parts are run.
_INNER_FORMULA = re.compile(r"[;\t] *[=+\-@]")


def guard(cell: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would run."""
    runs = isinstance(cell, str) and _FORMULA.match(cell) and not _HARMLESS.fullmatch(cell)
    return f"'{cell}" if runs else cell


def quoting(cells: Iterable[Any]) -> Any:
    """Return how the csv module must quote some cells, so that no part of one is a formula."""
    inner = any(isinstance(cell, str) and _INNER_FORMULA.search(cell) for cell in cells)
    return csv.QUOTE_NONNUMERIC if inner else csv.QUOTE_MINIMAL


def _unguard(cell: Any) -> Any:
    guarded = isinstance(cell, str) and cell.startswith("'") and _FORMULA.match(cell)
    return cell[1:] if guarded else cell


def _map_text(table: "pd.DataFrame", change: Any) -> "pd.DataFrame":
    texts = [name for name, kind in table.dtypes.items() if kind.kind == "O"]
    table = table.copy()
    for name in texts:
        table[name] = table[name].map(change)
    return table.rename(columns=change)


def write_csv(
    path: Path,
    rows: "pd.DataFrame | Iterable[Mapping[str, Any]]",
    columns: Sequence[str] | None = None,
    encoding: str = "utf-8",
) -> None:
    """Write a table atomically. Text that a spreadsheet would run gets a leading apostrophe."""
    import pandas as pd

    table = pd.DataFrame(rows if isinstance(rows, pd.DataFrame) else list(rows), columns=columns)
    texts = (column.dropna().tolist() for _, column in table.items() if column.dtype.kind == "O")
    how: dict[str, Any] = {"index": False, "lineterminator": "\n"}
    how["quoting"] = quoting(chain(table.columns, *texts))
    with atomic_path(path, durable=False) as partial:
        _map_text(table, guard).to_csv(partial, encoding=encoding, compression=None, **how)


def read_csv(path: Path, **options: Any) -> "pd.DataFrame":
    """Read what `write_csv` wrote. Only an empty cell is missing: `NA` and `null` are text."""
    import pandas as pd

    table = pd.read_csv(path, keep_default_na=False, na_values=[""], **options)
    return _map_text(table, _unguard)
