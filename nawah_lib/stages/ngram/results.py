"""What the ablation's numbers allow one to say, and its figures."""

from collections.abc import Sequence
from textwrap import fill
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from nawah_lib.runs.display import direction
from nawah_lib.runs.figures import COLOURS, language_name, new_figure, plain, series_style
from nawah_lib.stages.ngram.settings import CONTROLS, NAMES
from nawah_lib.verdicts import Scores, difference, mean_loss

WORTHWHILE = 0.05  # Nats a token
_TIME_TOLERANCE = 0.1
_GAIN_COLUMNS = ["model", "budget", "control", "gain", "low", "high", "time_ratio"]


def summarise(table: pd.DataFrame) -> pd.DataFrame:
    """Return each arm's mean loss over the seeds, with its spread and its cost."""
    arms = table.groupby(["model", "budget", "memory"], sort=False)
    return arms.agg(
        loss=("loss", "mean"),
        deviation=("loss", "std"),
        lowest=("loss", "min"),
        highest=("loss", "max"),
        steps=("steps", "first"),
        seconds=("seconds", "mean"),
    ).reset_index()


def compare(table: pd.DataFrame, chunks: pd.DataFrame | None = None) -> pd.DataFrame:
    """Return the full memory's gain over each other arm, with intervals that all hold at 95%.

    Runs with one seed share their start, text and masks, so differences are taken seed by seed.
    With `chunks`, each run's loss on each held-out chunk, the intervals count those as well.
    `time_ratio` is the other arm's training time over the full memory's.
    """
    arms = dict(list(table.groupby(["model", "budget", "memory"], sort=False)))
    others: list[Any] = [key for key in arms if key[2] != "full"]
    rows = []
    for model, budget, name in others:
        runs, full = arms[model, budget, name], arms[model, budget, "full"]
        gain = [runs.loss.mean(skipna=False) - full.loss.mean(), np.nan, np.nan]
        if runs.loss.notna().all() and (len(runs) > 1 or chunks is not None):
            scores = _scores(runs, chunks), _scores(full, chunks)
            estimate = difference(*scores, paired=True, comparisons=len(others))
            gain[1:] = estimate.low, estimate.high
        rows.append([model, budget, name, *gain, runs.seconds.mean() / full.seconds.mean()])
    return pd.DataFrame(rows, columns=_GAIN_COLUMNS)


def _scores(runs: pd.DataFrame, chunks: pd.DataFrame | None) -> Scores:
    if chunks is None:  # Two equal chunks: the text then adds nothing to an interval.
        return mean_loss(runs.sort_values("seed")[["loss", "loss"]], [1, 1])
    own = chunks.merge(runs[["model", "budget", "memory", "seed"]])
    losses = own.pivot(index="seed", columns="chunk", values="loss")
    return mean_loss(losses, own.groupby("chunk").tokens.first())


def conclude(
    table: pd.DataFrame,
    passes: float,
    chunks: pd.DataFrame | None = None,
    remarks: Sequence[str] = (),
) -> str:
    """Say what the runs show, and at what scale; `passes` is over the training text."""
    gains, seeds, lines = compare(table, chunks), table.seed.nunique(), list(remarks)
    if gains.empty:
        return "\n".join(lines)
    for (model, budget), rows in gains.groupby(["model", "budget"], sort=False):
        opening, built_in = (
            f"{str(model).capitalize()}, equal {budget}:",
            rows.control.isin(CONTROLS),
        )
        controls = rows[built_in]
        sizes = " and ".join(f"{_gain(row)} over {NAMES[row.control]}" for row in _each(controls))
        line = f"{opening} {_verdict(controls, seeds)} Its gain is {sizes}."
        if budget == "time" and (abs(controls.time_ratio - 1) > _TIME_TOLERANCE).any():
            ratios = " and ".join(f"{ratio:.2f}" for ratio in controls.time_ratio)
            line += (
                f" The controls got {ratios} times its time, so this is no fair comparison: "
                "use more steps or an idle machine."
            )
        lines += [
            line,
            *(f"{opening} {_own_verdict(row, seeds)}" for row in _each(rows[~built_in])),
        ]
    counted = f"{seeds} seeds" if seeds > 1 else "one seed"
    if chunks is not None:
        counted += f" and {chunks[chunks.tokens > 0].chunk.nunique():,} held-out chunks"
    scale = (
        f"A gain is the fall in held-out loss, in nats a token. The intervals count {counted}, and "
        f"all {len(gains)} hold together at 95%. The full memory trained on "
        f"{table.tokens.min():,} tokens, or {passes:.2g} passes over the text, and the result "
        "holds for that scale only."
    )
    if passes > 1:
        scale += " On text that repeats, tables can learn it by heart, which counts against them."
    return "\n".join([*lines, "", scale])


def _each(rows: pd.DataFrame) -> list[Any]:
    return list(rows.itertuples())


def _gain(row: Any) -> str:
    interval = f" ({row.low:+.3f} to {row.high:+.3f})" if np.isfinite(row.low) else ""
    return f"{row.gain:+.3f}{interval}"


def _verdict(rows: pd.DataFrame, seeds: int) -> str:
    if seeds == 1:
        return "one seed cannot tell an effect from chance, so this describes these models only."
    if (rows.low >= WORTHWHILE).all():
        return f"the memory beats both controls, by at least {WORTHWHILE}."
    if (rows.low > 0).all():
        size = f", but by less than {WORTHWHILE}" if (rows.high < WORTHWHILE).any() else ""
        return f"the memory beats both controls{size}."
    if len(worse := rows[rows.high < 0]):
        return f"the memory is worse than {' and than '.join(worse.control.map(NAMES))}."
    return "a null result: the memory is not shown to beat both controls."


def _own_verdict(row: Any, seeds: int) -> str:
    name = f'"{row.control}"'
    if np.isnan(row.gain):
        return f"{name} diverged, so there is no verdict on it."
    if seeds == 1:
        words = f"one seed cannot tell {name} from the full memory, only these two models."
    elif row.low > 0 or row.high < 0:
        words = f"{name} is {'worse' if row.low > 0 else 'better'} than the full memory."
    else:
        words = f"no difference is shown between {name} and the full memory."
    cost = f"it took {row.time_ratio:.2f} times as long"
    return f"{words} The full memory's gain over it is {_gain(row)}, and {cost}."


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
    """Show each arm's held-out loss: every seed, joined across the arms, and the mean."""
    if table.loss.isna().all():
        figure, axes = new_figure(size=(6, 1))
        axes.text(0.5, 0.5, "No held-out text is clean, so no run was scored.", ha="center")
        axes.set_axis_off()
        return figure
    models, budgets = list(table.model.unique()), list(table.budget.unique())
    size = (1 + 1.4 * table.memory.nunique() * len(budgets), 0.4 + 3 * len(models))
    figure, grid = new_figure(len(models), len(budgets), size, squeeze=False, sharey="row")
    for (model, budget), runs in table.groupby(["model", "budget"]):
        axes, arms = grid[models.index(model), budgets.index(budget)], list(runs.memory.unique())
        losses = runs.pivot(index="memory", columns="seed", values="loss").loc[arms]
        places = np.arange(len(arms))
        seeds = axes.plot(places, losses, color="grey", marker=".", linewidth=0.6, alpha=0.7)
        deviation = losses.std(axis=1).fillna(0)
        means = axes.errorbar(
            places + 0.08, losses.mean(axis=1), deviation, fmt="s", color=COLOURS[0]
        )
        costs = runs.groupby("memory")[["steps", "seconds"]].mean()
        labels = [
            f"{plain(fill(NAMES.get(name, name), 14))}\n{costs.steps[name]:,.0f} steps\n"
            + ("diverged" if losses.loc[name].isna().any() else f"{costs.seconds[name]:,.1f} s")
            for name in arms
        ]
        axes.set_xticks(places, labels)
        axes.set(title=f"{str(model).capitalize()}, equal {budget}", xlim=(-0.4, len(arms) - 0.6))
    for axes in grid[:, 0]:
        axes.set_ylabel("Held-out loss (nats a token)")
    names = ["One seed", "Mean ± standard deviation"]
    figure.legend([seeds[0], means], names, loc="outside upper right", ncols=2)
    return figure
