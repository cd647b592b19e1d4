"""What a finished 03_split shows: its metrics, figure and conclusion."""

from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from nawah_lib.runs.figures import COLOURS, language_name, new_panels, plain
from nawah_lib.runs.manifest import Manifest


def split_metrics(table: pd.DataFrame) -> dict[str, Any]:
    """Return the metrics of the shards in `shards.csv`."""
    sizes = table.groupby("dataset").tokens
    spread = float((sizes.max() / sizes.mean()).max()) if len(table) else None
    tokens = int(table.tokens.sum())
    headline = {"Shards": len(table), "Tokens in shards": tokens}
    evenness = {"Largest shard / mean": round(spread, 3)} if spread else {}
    metrics = {"shards": len(table), "tokens": tokens, "largest_over_mean": spread}
    return metrics | {"headline": headline | evenness}


def plot_shards(table: pd.DataFrame) -> Figure:
    """Show the tokens in each shard beside their mean, one panel for each dataset."""
    datasets = list(table.groupby("dataset", sort=False))
    figure, axes = new_panels(max(len(datasets), 1), sharey=True)
    for place, (name, rows) in enumerate(datasets):
        panel = axes[place]
        panel.bar(range(len(rows)), rows.tokens, color=COLOURS[place % len(COLOURS)])
        panel.axhline(rows.tokens.mean(), color="black", linestyle="--", linewidth=1, label="Mean")
        panel.set(title=plain(language_name(str(name))), xlabel="Shard")
        panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        panel.grid(False, axis="x")
    for panel in axes:
        panel.set(ylabel="Tokens" if panel.get_subplotspec().is_first_col() else "")
    axes[0].yaxis.set_major_formatter(EngFormatter(sep=""))
    if datasets:
        handles, labels = axes[0].get_legend_handles_labels()
        figure.legend(handles, labels, loc="outside right upper", frameon=False)
    else:
        axes[0].set(title="The dataset is empty: no shards")
    return figure


def conclusion(result: Manifest) -> str:
    """Say whether the shards hold what the whole did. A split that does not never finishes."""
    metrics = result.metrics
    if not metrics["shards"]:
        return "Inconclusive: the input holds no tokens, so there are no shards."
    return (
        f"Yes: Megatron's own reader got all {metrics['tokens']:,} tokens back unchanged from "
        f"{metrics['shards']:,} shards.\nThe largest shard holds "
        f"{metrics['largest_over_mean']:.2f} times the mean of its dataset."
    )
