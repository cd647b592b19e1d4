"""What the ablation's numbers allow one to say, and its figures."""

import unicodedata

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from nawah_lib.runs.figures import COLOURS, language_name, new_figure, plain, series_style

CONTROLS = ("none", "one_row")
MEMORIES = (*CONTROLS, "full")
NAMES = {"none": "no memory", "one_row": "one row", "full": "full memory"}
WORTHWHILE = 0.05  # Nats a token
_TIME_TOLERANCE = 0.1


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


def compare(table: pd.DataFrame) -> pd.DataFrame:
    """Return the full memory's gain over each control, with a 95% t interval.

    Runs with one seed share their start, text and masks, so differences are taken seed by seed.
    `time_ratio` is the control's training time over the full memory's.
    """
    from scipy.stats import t

    rows = []
    for (model, budget), runs in table.groupby(["model", "budget"], sort=False):
        losses = runs.pivot(index="seed", columns="memory", values="loss")
        seconds = runs.groupby("memory").seconds.mean()
        for control in CONTROLS:
            gains = losses[control] - losses["full"]
            margin = t.ppf(0.975, len(gains) - 1) * gains.sem() if len(gains) > 1 else np.nan
            rows.append(
                {"model": model, "budget": budget, "control": control, "gain": gains.mean()}
                | {"low": gains.mean() - margin, "high": gains.mean() + margin}
                | {"time_ratio": seconds[control] / seconds["full"]}
            )
    return pd.DataFrame(rows)


def conclude(table: pd.DataFrame, passes: float) -> str:
    """Say what the runs show, and at what scale; `passes` is over the training text."""
    lines = []
    for (model, budget), rows in compare(table).groupby(["model", "budget"], sort=False):
        gains = " and ".join(
            f"{row.gain:+.3f}"
            + ("" if np.isnan(row.low) else f" ({row.low:+.3f} to {row.high:+.3f})")
            + f" over {NAMES[row.control]}"
            for row in rows.itertuples()
        )
        line = f"{model.capitalize()}, equal {budget}: {_verdict(rows)} Its gain is {gains}."
        if budget == "time" and (abs(rows.time_ratio - 1) > _TIME_TOLERANCE).any():
            ratios = " and ".join(f"{ratio:.2f}" for ratio in rows.time_ratio)
            line += (
                f" The controls got {ratios} times its time, so this is no fair comparison: "
                "use more steps or an idle machine."
            )
        lines.append(line)
    seeds = table.seed.nunique()
    scale = (
        f"A gain is the fall in held-out loss, in nats a token, with its 95% interval over {seeds} "
        f"seed{'s' * (seeds > 1)}. The full memory trained on {table.tokens.min():,} tokens, or "
        f"{passes:.2g} passes over the text, and the result holds for that scale only."
    )
    if passes > 1:
        scale += " On text that repeats, tables can learn it by heart, which counts against them."
    return "\n".join([*lines, "", scale])


def _verdict(rows: pd.DataFrame) -> str:
    if rows.low.isna().any():
        return "one seed cannot tell an effect from chance."
    if (rows.low > 0).all():
        size = "by at least" if rows.gain.min() >= WORTHWHILE else "but by less than"
        return f"the memory beats both controls, {size} {WORTHWHILE}."
    if len(worse := rows[rows.high < 0]):
        return f"the memory is worse than {' and than '.join(worse.control.map(NAMES))}."
    return "a null result: the memory is not shown to beat both controls."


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
