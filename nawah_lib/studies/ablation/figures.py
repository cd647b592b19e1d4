"""The figures of 05_ngram, each drawn from the table that is saved beside it."""

import unicodedata

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from nawah_lib.runs.figures import COLOURS, language_name, new_figure, plain, series_style
from nawah_lib.studies.ablation.conclusion import MEMORIES, NAMES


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
        directions = [unicodedata.bidirectional(letter) for letter in "".join(tokens)]
        if directions.count("AL") + directions.count("R") > directions.count("L"):
            axes.invert_xaxis()
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper right", ncols=2)
    return figure


def plot_ablation(table: pd.DataFrame) -> Figure:
    """Show each arm's held-out loss: every seed, joined across the arms, and the mean."""
    models, budgets = list(table.model.unique()), list(table.budget.unique())
    figure, grid = new_figure(len(models), len(budgets), squeeze=False, sharey="row")
    for (model, budget), runs in table.groupby(["model", "budget"]):
        axes = grid[models.index(model), budgets.index(budget)]
        losses = runs.pivot(index="memory", columns="seed", values="loss").loc[list(MEMORIES)]
        places = np.arange(len(MEMORIES))
        seeds = axes.plot(places, losses, color="grey", marker=".", linewidth=0.6, alpha=0.7)
        spread = losses.std(axis=1).fillna(0)
        means = axes.errorbar(places + 0.08, losses.mean(axis=1), spread, fmt="s", color=COLOURS[0])
        costs = runs.groupby("memory")[["steps", "seconds"]].mean()
        labels = [
            f"{NAMES[name]}\n{costs.steps[name]:,.0f} steps\n{costs.seconds[name]:,.1f} s"
            for name in MEMORIES
        ]
        axes.set_xticks(places, labels)
        axes.set(title=f"{str(model).capitalize()}, equal {budget}", xlim=(-0.4, 2.4))
    for axes in grid[:, 0]:
        axes.set_ylabel("Held-out loss (nats a token)")
    names = ["One seed", "Mean ± standard deviation"]
    figure.legend([seeds[0], means], names, loc="outside upper right", ncols=2)
    return figure
