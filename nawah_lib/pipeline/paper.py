"""A study's results as a short table that can be pasted into a paper."""

import re
from typing import Any

import pandas as pd

from nawah_lib.comparison import BITS, difference_text, unit_of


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
    for row in summary[summary.in_verdict].itertuples():
        unit, name = unit_of(row.metric), row.metric.replace("→", "to")  # pdfLaTeX has no arrow.
        name = "Bits per byte" if name == BITS else f"{name[0].upper()}{name[1:]} ({unit or '%'})"
        mean = f"{row.mean:.3f}" if unit else f"{100 * row.mean:.1f}"
        versus = ["", "baseline"] if pd.isna(row.against) else [difference_text(row), row.finding]
        rows.append([name, row.arm, mean, *versus])
    return PaperTable(rows, columns=["Measure", "Arm", "Mean", "Difference (95% CI)", "Finding"])
