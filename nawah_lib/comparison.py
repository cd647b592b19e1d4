"""The one comparison of arms over seeds, and the one plot of loss curves.

Sweeps, `nawah compare`, 05's ablation and reports of several runs all go through these:

    summary = compare([loss_metric(chunks)])  # `chunks` has arm, seed, chunk, loss and tokens
    print("\\n".join(findings(summary)))
    plot_comparison(summary)
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from nawah_lib.runs.errors import InputError
from nawah_lib.runs.figures import language_name, new_figure, plain, series_style
from nawah_lib.verdicts import Estimate, Scores, by_model, difference, interval, mean_loss

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

LOSS = "held-out loss"
"""A metric whose name starts so is in nats, and lower is better. Any other is a proportion."""
LOSS_AXIS = "Loss (nats per token)"
SUMMARY = [
    *("arm", "metric", "mean", "mean_low", "mean_high"),
    *("difference", "difference_low", "difference_high", "against", "seeds", "in_verdict"),
]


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


def compare(metrics: Sequence[Metric], baseline: str | None = None) -> pd.DataFrame:
    """Set each arm against `baseline`, or else the first, seed by seed.

    Returns a row for each metric and arm, where `difference` is the arm minus the baseline. The
    intervals of all the differences that the verdict reads hold together at 95%.
    """
    differences = [max(0, len(metric.scores) - 1) for metric in metrics]
    read = sum(n for n, metric in zip(differences, metrics, strict=True) if metric.in_verdict)
    rows = []
    for metric in metrics:
        # What the verdict does not read is one more way to find something, so it allows for all.
        comparisons = read if metric.in_verdict else sum(differences)
        against = next(iter(metric.scores), "") if baseline is None else baseline
        for arm, models in metric.scores.items():
            scores = by_model(models)
            row = {"arm": arm, "metric": metric.name, **interval(scores).columns("mean")}
            if arm != against and against in metric.scores:
                base = by_model(metric.scores[against])
                # Fine-tuning seeds are the runs only where there is one model, and do not pair.
                gap = difference(scores, base, paired=len(models) > 1, comparisons=comparisons)
                row |= {**gap.columns("difference"), "against": against}
            row |= {"seeds": len(models), "in_verdict": metric.in_verdict}
            rows.append({**row, **metric.columns})
    names = dict.fromkeys([*SUMMARY, *(name for row in rows for name in row)])
    return pd.DataFrame(rows, columns=list(names)).astype({"in_verdict": bool})


def findings(summary: pd.DataFrame) -> list[str]:
    """Word each difference that the verdict reads. The last line says how far they reach."""
    read = summary[summary.in_verdict & summary.against.notna()]
    if read.empty:
        return ["Nothing is left to compare."]
    seeds = read.seeds.iloc[0]
    together = f", and allow for {len(read)} comparisons" if len(read) > 1 else ""
    if seeds == 1:
        scope = (
            f"The 95% intervals leave out the chance in pretraining{together}. One seed describes "
            "these models only, and says nothing of the methods: run 3 or more."
        )
    else:
        scope = (
            f"The 95% intervals count the held-out rows and {seeds} pretraining seeds{together}. "
            "They hold for this text, model size and length of training."
        )
    return [*map(_finding, read.itertuples()), scope]


def _finding(row: Any) -> str:
    gap = Estimate(row.difference, row.difference_low, row.difference_high, row.seeds > 1)
    if row.metric.startswith(LOSS):
        spec, unit, is_better = "+.3f", "nats a token", gap.sign < 0
    else:
        gap, spec, unit, is_better = gap.percent(), "+.1f", "points", gap.sign > 0
    if gap.sign and not all(float(f"{end:{spec}}") for end in (gap.low, gap.high)):
        spec = "+.2g"  # An end would be rounded to zero.
    if not gap.sign:
        words = f"no difference from {row.against} in {row.metric}"
    elif gap.general:
        words = f"{'better' if is_better else 'worse'} than {row.against} in {row.metric}"
    else:
        level = "higher" if gap.sign > 0 else "lower"
        words = f"this one model has a {level} {row.metric} than that of {row.against}"
    return f"{row.arm}: {words}, {gap:{spec}} {unit}."


def plot_comparison(summary: pd.DataFrame) -> "Figure":
    """Show each arm's mean and its difference from the baseline, for each metric of the verdict.

    If the arms differ in one number, which `varied` names, they are drawn against its `value`.
    """
    metrics = list(summary[summary.in_verdict.astype(bool)].groupby("metric", sort=False))
    if not metrics:
        raise InputError("No arm finished all its runs, so there is nothing to draw.")
    figure, grid = new_figure(len(metrics), 2, (9.4, 0.4 + 2.8 * len(metrics)), squeeze=False)
    for (means, gaps), (metric, rows) in zip(grid, metrics, strict=True):
        name = str(metric)
        scale, unit, gap = (
            (1, "nats a token", "nats") if name.startswith(LOSS) else (100, "%", "points")
        )
        _plot_arms(means, rows, "mean", scale, series_style(0))
        _plot_arms(gaps, rows, "difference", scale, series_style(1))
        means.set(ylabel=f"Mean ({unit})")
        means.set_title(plain(name[0].upper() + name[1:]), fontsize="medium")
        gaps.set(ylabel=f"Difference ({gap})")
        gaps.set_title(plain(f"Against {rows.arm[rows.against.isna()].iloc[0]}"), fontsize="medium")
        gaps.axhline(0, color="black", linewidth=0.8)
    seeds = int(summary.seeds.iloc[0])
    figure.supxlabel(f"Bars are 95% intervals; {seeds} seed{'s' * (seeds > 1)}", fontsize="small")
    return figure


def _plot_arms(
    axes: "Axes", rows: pd.DataFrame, column: str, scale: float, style: dict[str, Any]
) -> None:
    numeric = "value" in rows
    rows = rows.sort_values("value") if numeric else rows
    places = rows.value.to_numpy(float) if numeric else np.arange(len(rows))
    low, high = (scale * rows[f"{column}_{end}"].to_numpy(float) for end in ("low", "high"))
    finite = np.isfinite(low)
    axes.vlines(places[finite], low[finite], high[finite], style["color"])
    values = scale * np.nan_to_num(rows[column].to_numpy(float))
    axes.plot(places, values, linestyle="-" if numeric else "", linewidth=0.8, **style)
    if not numeric:
        slant: dict[str, Any] = {"rotation": 20, "ha": "right"}
        labels = [plain(arm) for arm in rows.arm]
        axes.set_xticks(places, labels, **(slant if len("".join(labels)) > 36 else {}))
        axes.set_xlim(-0.5, len(rows) - 0.5)
        return
    if places.min() > 0 and places.max() >= 4 * places.min():
        axes.set_xscale("log")
        axes.set_xticks([], minor=True)
    axes.set_xticks(places, [f"{value:g}" for value in places])
    axes.set_xlabel(plain(rows.varied.iloc[0]))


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
