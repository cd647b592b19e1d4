"""A study's results as a short table that can be pasted into a paper."""

import math
import re
from typing import Any

import pandas as pd

from nawah_lib.comparison import unit_of


class PaperTable(pd.DataFrame):
    """A DataFrame of text. Its LaTeX and Markdown are escaped, and have no row numbers."""

    @property
    def _constructor(self) -> type["PaperTable"]:
        return PaperTable

    def to_latex(self, buf: Any = None, **options: Any) -> Any:
        """As pandas's. The table needs the package booktabs."""
        return super().to_latex(buf, **{"index": False, "escape": True} | options)

    def to_markdown(self, buf: Any = None, **options: Any) -> Any:
        """As pandas's."""
        escaped = pd.DataFrame(self).map(lambda cell: re.sub(r"([\\|*`<$\[])", r"\\\1", str(cell)))
        return escaped.to_markdown(buf, **{"index": False, "disable_numparse": True} | options)


def paper_table(summary: pd.DataFrame) -> PaperTable:
    """Return a row for each arm in each metric that the verdict reads, from `compare`'s table."""
    rows = []
    for row in summary[summary.in_verdict].to_dict("records"):
        unit = unit_of(row["metric"])
        # An arrow would stop pdfLaTeX.
        name = row["metric"].replace("bits_per_byte", "bits per byte").replace("→", "to")
        finding = "baseline" if pd.isna(row["against"]) else row["finding"]
        numbers = [_number(row, "mean", "", unit), _number(row, "difference", "+", unit)]
        rows.append([f"{name[0].upper()}{name[1:]} ({unit or '%'})", row["arm"], *numbers, finding])
    return PaperTable(rows, columns=["Measure", "Arm", "Mean", "Difference (95% CI)", "Finding"])


def _number(row: Any, name: str, sign: str, unit: str) -> str:
    """Write a loss with three decimals, and a proportion in percent; a difference has its ends."""
    scale, spec = (1, f"{sign}.3f") if unit else (100, f"{sign}.1f")
    value, low, high = (scale * row[f"{name}{end}"] for end in ("", "_low", "_high"))
    ends = f" ({low:{spec}} to {high:{spec}})" if sign and math.isfinite(low) else ""
    return "" if math.isnan(value) else f"{value:{spec}}{ends}"
