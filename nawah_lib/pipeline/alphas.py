"""Set side by side the downstream scores of models that differ only in their tokenizer's alpha."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from nawah_lib.evaluate.scores import METHODS, title, with_interval
from nawah_lib.runs.csvfile import read_csv, write_csv
from nawah_lib.runs.figures import new_figure, plain, save_figure, series_style

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TEST = ["task", "train_language", "test_language", "method"]
_SCORES = [f"{name}{end}" for name in ("accuracy", "macro_f1") for end in ("", "_low", "_high")]


def comparison_table(scores: Mapping[float, pd.DataFrame]) -> pd.DataFrame:
    """Return the pretrained models' rows, each with its difference in accuracy from alpha 0.

    The difference's interval combines the two 95% intervals by Newcombe's square-and-add rule. It
    takes the scores as independent, so it errs on the wide side where both models fail alike.
    """
    table = pd.concat(one.assign(alpha=alpha) for alpha, one in scores.items())
    table = table[table.method.isin(["probe", "finetune"])]
    plain_rows = table.loc[table.alpha == 0, _TEST].assign(place=lambda rows: range(len(rows)))
    table = table.merge(plain_rows).sort_values(["place", "alpha"], ignore_index=True)
    base = table.groupby("place")[_SCORES].transform("first")
    difference = (table.accuracy - base.accuracy).where(table.alpha > 0)
    below = np.hypot(table.accuracy - table.accuracy_low, base.accuracy_high - base.accuracy)
    above = np.hypot(table.accuracy_high - table.accuracy, base.accuracy - base.accuracy_low)
    table = table[[*_TEST, "alpha", *_SCORES, "test_examples"]].assign(
        difference=difference, difference_low=difference - below, difference_high=difference + above
    )
    return table.round(6)


def _name(row: pd.Series) -> str:
    return (
        f"{title(row.task, row.train_language, row.test_language)}: {METHODS[row.method].lower()}"
    )


def conclusion(table: pd.DataFrame) -> str:
    """Say how each aligned model did, and whether that is more than the test set's noise."""
    lines = []
    for _, rows in table.groupby(_TEST, sort=False):
        lines.append(f"{_name(rows.iloc[0])}\n  α = 0: {with_interval(rows.iloc[0])}")
        lines += [
            f"  α = {row.alpha:g}: {with_interval(row)}, "
            f"a difference of {with_interval(row, 'difference')}"
            for _, row in rows.iloc[1:].iterrows()
        ]
    for alpha, rows in table[table.alpha > 0].groupby("alpha"):
        better, worse = (rows.difference_low > 0).sum(), (rows.difference_high < 0).sum()
        lines.append(
            f"Of {len(rows)} tests, α = {alpha:g} is clearly better than α = 0 in {better}, "
            f"clearly worse in {worse}, and within the noise in {len(rows) - better - worse}."
        )
    return "\n".join(
        [
            "Test accuracy in percent, with 95% intervals:",
            *lines,
            "Each model was pretrained once: repeat with -p seed N to see how much that matters.",
        ]
    )


def plot_comparison(table: pd.DataFrame) -> "Figure":
    """Show each test's accuracy for each alpha, and its difference from alpha 0."""
    alphas = table.alpha.unique()
    names = [plain(_name(row)) for _, row in table[table.alpha == 0].iterrows()]
    height = 1.2 + len(names) * (0.15 + 0.13 * len(alphas))
    figure, (left, right) = new_figure(1, 2, (10, height), sharey=True)
    for index, alpha in enumerate(alphas):
        rows, style = table[table.alpha == alpha], series_style(index)
        places = np.arange(len(rows)) + 0.6 * (index + 0.5) / len(alphas) - 0.3
        for axes, name in ((left, "accuracy"), (right, "difference")):
            low, high = 100 * rows[f"{name}_low"], 100 * rows[f"{name}_high"]
            axes.hlines(places, low, high, style["color"])
            axes.plot(100 * rows[name], places, linestyle="", label=f"α = {alpha:g}", **style)
    left.set_yticks(range(len(names)), names)
    left.set(xlabel="Test accuracy (%), with 95% interval", ylim=(len(names) - 0.5, -0.5))
    right.set(xlabel="Difference from α = 0 (points)")
    right.axvline(0, color="black", linewidth=0.8)
    figure.legend(handles=list(left.lines), loc="outside upper center", ncols=6, frameon=False)
    return figure


def write_comparison(runs: Mapping[float, Path], folder: Path) -> str:
    """Write `comparison.csv` and `.png` for alpha -> finished run; return the conclusion."""
    text = dict.fromkeys(_TEST, str)
    table = comparison_table(
        {
            alpha: read_csv(run / "04_pretrain/downstream.csv", dtype=text)
            for alpha, run in runs.items()
        }
    )
    write_csv(folder / "comparison.csv", table)
    save_figure(plot_comparison(table), folder / "comparison.png")
    return conclusion(table)
