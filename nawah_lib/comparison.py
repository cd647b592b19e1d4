"""The one comparison of arms over seeds, and the one plot of loss curves.

Sweeps, `nawah compare`, 05's ablation and reports of several runs all go through these:

    summary = compare([loss_metric(chunks)])  # `chunks` has arm, seed, chunk, loss and tokens
    print(answer(summary), terms(summary), *findings(summary), sep="\\n")
    plot_comparison(summary)
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from nawah_lib.runs.display import listed
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.figures import language_name, new_figure, plain, series_style
from nawah_lib.verdicts import (
    MAX_SEEDS,
    SEEDS,
    Estimate,
    Scores,
    by_model,
    difference,
    interval,
    mean_loss,
    needed_to_settle,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

LOSS, BITS = "held-out loss", "bits_per_byte"
"""For a metric whose name starts with one of these, lower is better. Any other is a proportion."""
LOSS_AXIS = "Loss (nats per token)"
NO_EFFECT, NOT_RANKED, INCONCLUSIVE = "no effect", "not ranked", "inconclusive"
SUMMARY = [
    *("arm", "metric", "mean", "mean_low", "mean_high"),
    *("difference", "difference_low", "difference_high", "against", "seeds", "in_verdict"),
    *("finding", "seeds_needed", "times_the_rows_needed"),
]
_LOSS_UNITS = {LOSS: "nats a token", BITS: "bits a byte"}
_MEANINGS = {  # By the unit
    "nats a token": "Held-out loss is the error on text that no arm trained on; the lowest wins.",
    "bits a byte": "Bits per byte are the error on unseen text, per byte; the lowest wins.",
    "": "A task's score is in percent, on its test split; the highest wins.",
}


@dataclass(frozen=True)
class Metric:
    """One thing that was measured on the same rows in every run."""

    name: str
    scores: Mapping[str, Sequence[Scores]]  # Each arm's runs, in the order of the seeds
    in_verdict: bool = True
    columns: Mapping[str, Any] = field(default_factory=dict)  # More columns for the summary


def loss_metric(
    losses: pd.DataFrame, name: str = LOSS, *, in_verdict: bool = True, **columns: Any
) -> Metric:
    """Make a metric of a table with `arm`, `seed`, `chunk`, `loss` and `tokens`.

    An arm with a missing loss has diverged, and is left out. Without `chunk` and `tokens`, each
    run has one loss, and the intervals count only the seeds.
    """
    if "chunk" not in losses:
        # Equal chunks add nothing to an interval. With one seed as well, it has to be infinite.
        copies = range(min(2, losses.seed.nunique()))
        losses = pd.concat([losses.assign(chunk=copy, tokens=1) for copy in copies])
    scores = {
        str(arm): [
            mean_loss(run.loss, run.tokens) for _, run in own.sort_values("chunk").groupby("seed")
        ]
        for arm, own in losses[losses.tokens > 0].groupby("arm", sort=False)
        if own.loss.notna().all()
    }
    return Metric(name, scores, in_verdict, columns)


def compare(
    metrics: Sequence[Metric],
    baseline: str | None = None,
    *,
    weights: Mapping[str, Any] | None = None,
    objectives: Mapping[str, Any] | None = None,
) -> pd.DataFrame:
    """Set each arm against `baseline`, or else the first, seed by seed.

    Returns a row for each metric and arm, where `difference` is the arm minus the baseline. The
    intervals of all the differences that the verdict reads hold together at 95%. `weights` and
    `objectives` identify what each arm ended with and trained on, for the column `finding`.
    """
    differences = [max(0, len(metric.scores) - 1) for metric in metrics]
    read = sum(n for n, metric in zip(differences, metrics, strict=True) if metric.in_verdict)
    rows = []
    for metric in metrics:
        # What the verdict does not read is one more way to find something, so it allows for all.
        comparisons = read if metric.in_verdict else sum(differences)
        against = next(iter(metric.scores), "") if baseline is None else baseline
        for arm, models in metric.scores.items():
            row = {"arm": arm, "metric": metric.name, **interval(by_model(models)).columns("mean")}
            if arm != against and against in metric.scores:
                known = ""
                if weights and weights[arm] == weights[against]:
                    known = NO_EFFECT
                elif objectives and objectives[arm] != objectives[against] and unit_of(metric.name):
                    known = NOT_RANKED  # A masked loss favours the arm that trained on just that.
                row |= {**_judge(metric, arm, against, comparisons, known), "against": against}
            row |= {"seeds": len(models), "in_verdict": metric.in_verdict}
            rows.append({**row, **metric.columns})
    names = dict.fromkeys([*SUMMARY, *(name for row in rows for name in row)])
    return pd.DataFrame(rows, columns=list(names)).astype({"in_verdict": bool})


def unit_of(metric: str) -> str:
    """Return the unit of a loss; "" for a proportion."""
    return next((unit for name, unit in _LOSS_UNITS.items() if metric.startswith(name)), "")


def _judge(metric: Metric, arm: str, against: str, comparisons: int, known: str) -> dict[str, Any]:
    """Return the columns of one difference. `known` is a finding that needs no interval."""
    own, base = by_model(metric.scores[arm]), by_model(metric.scores[against])
    # Fine-tuning seeds are the runs only where there is one model, and do not pair.
    several = len(metric.scores[arm]) > 1
    gap = difference(own, base, paired=several, comparisons=comparisons)
    if known or not gap.sign:
        finding = known or INCONCLUSIVE
    elif several:
        finding = "better" if (gap.sign < 0) == bool(unit_of(metric.name)) else "worse"
    else:
        finding = "higher" if gap.sign > 0 else "lower"
    row = {**gap.columns("difference"), "finding": finding}
    if finding == INCONCLUSIVE and several:
        row["seeds_needed"], row["times_the_rows_needed"] = needed_to_settle(own, base, comparisons)
    return row


def _read(summary: pd.DataFrame) -> pd.DataFrame:
    """Return the differences that the verdict reads."""
    return summary[summary.in_verdict & summary.against.notna()]


def answer(summary: pd.DataFrame) -> str:
    """Say in one sentence whether any arm is better than the baseline."""
    if (read := _read(summary)).empty:
        return "Inconclusive: nothing is left to compare."
    baseline, found = read.against.iloc[0], set(read.finding)
    better, worse = (read[read.finding == word] for word in ("better", "worse"))
    if found == {NO_EFFECT}:
        return f"No: every arm ended with the same weights as {baseline}."
    if read.seeds.iloc[0] == 1:
        return "Inconclusive: one seed cannot tell a real difference from a lucky run."
    if len(winners := better[~better.arm.isin(worse.arm)]):
        return f"Yes: {_claims(winners)}."
    if len(better):
        return f"Inconclusive: {_claims(better)}, but {_claims(worse[worse.arm.isin(better.arm)])}."
    if (read.arm.isin(worse.arm) | (read.finding == NO_EFFECT)).all():
        return f"No: {_claims(worse)}."
    if found == {NOT_RANKED}:
        return "Inconclusive: the arms train on different objectives, so only a task can rank them."
    return f"Inconclusive: no alternative clearly beats {baseline}."


def _claims(rows: pd.DataFrame) -> str:
    """Word differences that have one finding, together for the arms with the same metrics."""
    metrics = rows.metric.replace(BITS, "bits per byte").groupby(rows.arm, sort=False).agg(listed)
    than = f"{rows.finding.iloc[0]} than {rows.against.iloc[0]}"
    return "; ".join(
        f"{listed(arms.index)} {'are' if len(arms) > 1 else 'is'} {than} in {names}"
        for names, arms in metrics.groupby(metrics, sort=False)
    )


def terms(summary: pd.DataFrame) -> str:
    """Define the words that `findings` uses."""
    if (read := _read(summary)).empty:
        return ""
    meanings = dict.fromkeys(_MEANINGS[unit_of(metric)] for metric in read.metric)
    return (
        f"An arm is one way to train. {' '.join(meanings)} Each number below is an arm minus "
        f"{read.against.iloc[0]}, with its 95% interval."
    )


def findings(summary: pd.DataFrame) -> list[str]:
    """Word each difference that the verdict reads. The last line says how far they reach."""
    if (read := _read(summary)).empty:
        return []
    seeds = read.seeds.iloc[0]
    together = f", and allow for {len(read)} comparisons" if len(read) > 1 else ""
    if seeds == 1:
        scope = (
            f"The 95% intervals leave out the chance in pretraining{together}. One seed describes "
            f"these models only, and says nothing of the methods: run {SEEDS}."
        )
    else:
        scope = (
            f"The 95% intervals count the held-out rows and {seeds} pretraining seeds{together}. "
            "They hold for this text, model size and length of training."
        )
        if seeds < SEEDS:
            scope += f" {seeds} seeds miss many differences that the usual {SEEDS} would find."
    return [*dict.fromkeys(f"{row.arm}: {_finding(row)}" for row in read.itertuples()), scope]


def _finding(row: Any) -> str:
    if row.finding == NO_EFFECT:
        return f"your change had no effect: it ended with the same weights as {row.against}."
    amount = f"{difference_text(row)} {unit_of(row.metric) or 'points'}."
    if row.finding == NOT_RANKED:
        return (
            f"not ranked by {row.metric}, since it has another objective than {row.against}. "
            f"The difference is {amount} Only tasks can rank them."
        )
    if row.finding == INCONCLUSIVE:
        return f"inconclusive against {row.against} in {row.metric}, {amount}{_remedy(row)}"
    if row.seeds > 1:
        return f"{row.finding} than {row.against} in {row.metric}, {amount}"
    return f"this one model has a {row.finding} {row.metric} than that of {row.against}, {amount}"


def difference_text(row: Any) -> str:
    """Write the difference in a row of the summary, with its interval; a proportion in points."""
    gap = Estimate(row.difference, row.difference_low, row.difference_high, row.seeds > 1)
    gap, spec = (gap, "+.3f") if unit_of(row.metric) else (gap.percent(), "+.1f")
    hides_sign = not all(float(f"{end:{spec}}") for end in (gap.low, gap.high))
    return format(gap, "+.2g" if hides_sign else spec)


def _remedy(row: Any) -> str:
    seeds, times = row.seeds_needed, row.times_the_rows_needed
    if math.isnan(seeds):
        return ""
    if math.isinf(seeds):
        return f" So small a difference would take over {MAX_SEEDS} seeds to settle."
    rows = f" and {times:,.0f} times as many held-out rows" if times > 1 else ""
    return f" About {seeds:.0f} seeds{rows} would settle a difference of this size."


def plot_comparison(summary: pd.DataFrame) -> "Figure":
    """Show each arm's mean and its difference from the baseline, for each metric of the verdict.

    With the columns `varied` and `value`, the arms are drawn against the value of what `varied`
    names. Those with the same `series`, if there is such a column, share a line.
    """
    metrics = list(summary[summary.in_verdict.astype(bool)].groupby("metric", sort=False))
    if not metrics:
        raise InputError("No arm finished all its runs, so there is nothing to draw.")
    figure, grid = new_figure(len(metrics), 2, (9.4, 0.4 + 2.8 * len(metrics)), squeeze=False)
    for (means, gaps), (metric, rows) in zip(grid, metrics, strict=True):
        name, unit = str(metric).replace("_", " "), unit_of(str(metric))
        _plot_arms(means, rows, "mean", 1 if unit else 100)
        _plot_arms(gaps, rows, "difference", 1 if unit else 100)
        means.set(ylabel=f"Mean ({unit or '%'})")
        means.set_title(plain(name[0].upper() + name[1:]), fontsize="medium")
        gaps.set(ylabel=f"Difference ({unit or 'points'})")
        gaps.set_title(plain(f"Against {rows.arm[rows.against.isna()].iloc[0]}"), fontsize="medium")
        gaps.axhline(0, color="black", linewidth=0.8)
    if len(lines := grid[0, 0].lines) > 1:
        figure.legend(handles=list(lines), loc="outside right upper", frameon=False)
    seeds = int(summary.seeds.iloc[0])
    figure.supxlabel(f"Bars are 95% intervals; {seeds} seed{'s' * (seeds > 1)}", fontsize="small")
    return figure


def _plot_arms(axes: "Axes", rows: pd.DataFrame, column: str, scale: float) -> None:
    from matplotlib.ticker import EngFormatter, LogLocator

    values = rows.get("value", rows.arm)
    numeric = "value" in rows and values.dtype.kind in "iuf" and values.notna().all()
    places, labels = (values, None) if numeric else values.map(str).factorize()
    rows = rows.assign(place=places, series=rows.get("series", "")).sort_values("place")
    for index, (series, own) in enumerate(rows.groupby("series", sort=False, dropna=False)):
        style, at = series_style(index), own.place.to_numpy(float)
        low, high = (scale * own[f"{column}_{end}"].to_numpy(float) for end in ("low", "high"))
        finite = np.isfinite(low)
        axes.vlines(at[finite], low[finite], high[finite], style["color"])
        heights = scale * np.nan_to_num(own[column].to_numpy(float))
        line = "-" if numeric else ""
        axes.plot(at, heights, linestyle=line, linewidth=0.8, label=plain(str(series)), **style)
    if "varied" in rows:
        axes.set_xlabel(plain(rows.varied.iloc[0]))
    if labels is not None:
        slant: dict[str, Any] = {"rotation": 20, "ha": "right"}
        crowded = len("".join(labels)) > 36
        axes.set_xticks(range(len(labels)), map(plain, labels), **(slant if crowded else {}))
        axes.set_xlim(-0.5, len(labels) - 0.5)
        return
    ticks = rows.place.unique()
    if ticks.min() > 0 and ticks.max() >= 4 * ticks.min():
        axes.set_xscale("log")
        wide = ticks.max() > 100 * ticks.min()
        axes.xaxis.set_major_locator(LogLocator(subs=[1] if wide else [1, 2, 5]))
        axes.set_xticks([], minor=True)
    if len(ticks) <= 6 and ticks.max() < 10**6:  # More or longer labels would overlap.
        axes.set_xticks(ticks, [f"{value:g}" for value in ticks])
    elif ticks.min() >= 1:
        axes.xaxis.set_major_formatter(EngFormatter())


def plot_curves(
    training: pd.DataFrame | None,
    held_out: pd.DataFrame,
    panels: Mapping[str, str] | None = None,
    *,
    by: str = "language",
    label: str = "Training",
) -> "Figure":
    """Draw `train.csv` and `eval.csv` against the step.

    `panels` maps each column of `held_out` to its axis label; the default is the loss alone. The
    smoothed training loss is drawn in the first panel, as `label`. Each value in the column `by`,
    if there is one, has a curve of its own.
    """
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    panels = panels or {"loss": LOSS_AXIS}
    curves = {"Held out": held_out} if len(held_out) else {}
    if by in held_out:
        ending = "" if training is None else ", held out"
        groups = held_out.groupby(by, sort=False)
        curves = {plain(language_name(str(name))) + ending: rows for name, rows in groups}
    size = (3 + 3.5 * len(panels), 3.8 + 0.06 * len(curves))
    figure, [row] = new_figure(1, len(panels), size, sharex=True, squeeze=False)
    if training is not None and len(training):
        window = max(1, len(training) // 50)
        smooth = training.loss.rolling(window, min_periods=1, center=True).mean()
        label += f" (mean of {window} steps)" if window > 1 else ""
        row[0].plot(training.step, smooth, color="0.55", linewidth=1, label=label)
    for axes, (column, axis_label) in zip(row, panels.items(), strict=True):
        for index, (name, rows) in enumerate(curves.items() if column in held_out else ()):
            every = max(1, len(rows) // 20)
            axes.plot(rows.step, rows[column], label=name, markevery=every, **series_style(index))
        axes.set(xlabel="Step", ylabel=plain(axis_label))
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        if column == "accuracy":
            axes.set_ylim(bottom=0)
            axes.yaxis.set_major_formatter(PercentFormatter(1.0))
    if lines := {line.get_label(): line for axes in row for line in axes.lines}:
        columns = min(len(lines), 1 + len(panels))
        figure.legend(
            lines.values(), lines, loc="outside lower center", ncols=columns, frameon=False
        )
    return figure
