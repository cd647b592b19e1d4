"""The conclusion and the figures of 05_ngram."""

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from nawah_lib.ablation.verdict import compare_arms
from nawah_lib.comparison import plot_comparison
from nawah_lib.runs.display import direction
from nawah_lib.runs.figures import language_name, new_figure, plain, series_style
from nawah_lib.runs.manifest import Manifest


def conclusion(result: Manifest) -> str:
    """Say whether the memory helps, and by how much."""
    if "leaked_share" not in result.metrics:  # Of the first release
        return "Inconclusive: held-out text was not searched for leaks. Set force to train anew."
    return result.metrics["conclusion"]


def plot_collisions(table: pd.DataFrame) -> Figure:
    """Show how many n-grams share a row as the tables grow, beside an ideal hash."""
    figure, axes = new_figure(size=(6, 3.6))
    for index, (order, rows) in enumerate(table.groupby("order")):
        style = series_style(index)
        label = f"{rows.ngrams.iloc[0]:,} distinct {order}-grams"
        axes.plot(rows.table_rows, rows.collided, linestyle="", label=label, **style)
        axes.plot(rows.table_rows, rows.ideal, color=style["color"], linewidth=1)
    axes.plot([], [], color="grey", linewidth=1, label="An ideal hash")
    axes.set(xscale="log", xlabel="Rows in a table", ylabel="N-grams that share their row")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend()
    return figure


def plot_gates(table: pd.DataFrame) -> Figure:
    """Show the gate at each token of each sentence, in its reading direction."""
    sentences, models = list(table.groupby("language", sort=False)), list(table.model.unique())
    longest = table.position.max() + 1
    size = (min(24, max(7.5, 2 + 0.3 * longest)), 0.4 + 2.6 * len(sentences))
    figure, grid = new_figure(len(sentences), size=size, squeeze=False)
    for axes, (language, rows) in zip(grid[:, 0], sentences, strict=True):
        for index, model in enumerate(models):
            one = rows[rows.model == model]
            axes.plot(one.position, one.gate, label=f"{model} model", **series_style(index))
        tokens = [plain(str(token).replace("␣", "")) for token in one.token.fillna("")]
        axes.set_xticks(one.position, tokens, rotation=60)
        axes.set(ylim=(-0.03, 1.03), ylabel="Gate (1 is open)")
        axes.set_title(plain(language_name(str(language))))
        if direction("".join(tokens)) == "rtl":
            axes.invert_xaxis()
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper right", ncols=2)
    return figure


def plot_ablation(table: pd.DataFrame) -> Figure:
    """Show each arm's held-out loss, and its difference from the full memory's.

    `table` is `chunks.csv`. From `ablation.csv`, the intervals count only the seeds.
    """
    if table.loss.notna().any():
        return plot_comparison(compare_arms(table))
    figure, axes = new_figure(size=(6, 1))
    axes.text(0.5, 0.5, "No held-out text is clean, so no run was scored.", ha="center")
    axes.set_axis_off()
    return figure
