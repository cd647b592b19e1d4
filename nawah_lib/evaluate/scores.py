"""Accuracy and macro-F1 with their intervals, and the table of them as a figure and in words."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from nawah_lib.runs.figures import COLOURS, language_name, new_figure, plain

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

Labels = NDArray[np.int64]
RESAMPLES = 2000


def accuracy(truth: Labels, predicted: Labels) -> float:
    """Return the share of right answers."""
    return float(np.mean(truth == predicted))


def _metrics(truth: Labels, runs: Labels, weights: NDArray[np.float64]) -> NDArray[np.float64]:
    """Score `runs` (seeds, examples) under each row of `weights`: (2, draws, seeds)."""
    # As in scikit-learn, F1 is averaged over the classes that are either true or predicted.
    classes = np.arange(max(truth.max(), runs.max()) + 1)
    is_true = truth[:, None] == classes
    support = weights @ is_true  # (draws, classes)
    scores = []
    for run in runs:
        is_chosen = run[:, None] == classes
        hits = weights @ (is_true & is_chosen)
        seen = support + weights @ is_chosen
        f1 = (2 * hits / np.maximum(seen, 1)).sum(axis=1) / (seen > 0).sum(axis=1)
        scores.append([hits.sum(axis=1) / len(truth), f1])
    return np.stack(scores, axis=-1)


def _bootstrap(truth: Labels, runs: Labels, seed: int) -> NDArray[np.float64]:
    """Return (2, RESAMPLES) scores. One seed draws the same examples for every method."""
    examples, seeds = np.random.default_rng(seed).spawn(2)
    size, count, block = len(truth), len(runs), 100
    parts = []
    for _ in range(RESAMPLES // block):
        drawn = examples.integers(size, size=(block, size))
        weights = np.array([np.bincount(row, minlength=size) for row in drawn], dtype=np.float64)
        shares = seeds.multinomial(count, np.full(count, 1 / count), size=block) / count
        parts.append((_metrics(truth, runs, weights) * shares).sum(axis=-1))
    return np.concatenate(parts, axis=1)


def _interval(name: str, value: float, draws: NDArray[np.float64]) -> dict[str, float]:
    low, high = np.quantile(draws, [0.025, 0.975])
    return {name: float(value), f"{name}_low": float(low), f"{name}_high": float(high)}


def summarise(
    truth: Labels, runs: Labels, seed: int, untrained: Labels | None = None
) -> dict[str, float]:
    """Return the mean scores of `runs` (seeds, examples), each with its 95% interval.

    Given the `untrained` model's runs, add the gain in accuracy over them. Its interval is paired:
    both sides are scored on the same resampled examples.
    """
    by_seed = _metrics(truth, runs, np.ones((1, len(truth))))[:, 0]
    draws = _bootstrap(truth, runs, seed)
    summary = _interval("accuracy", by_seed[0].mean(), draws[0])
    summary |= _interval("macro_f1", by_seed[1].mean(), draws[1])
    if untrained is not None:
        gain = summary["accuracy"] - accuracy(truth, untrained)
        summary |= _interval("gain", gain, draws[0] - _bootstrap(truth, untrained, seed)[0])
    return summary


METHODS = {
    "majority": "Majority class",
    "tfidf": "TF-IDF",
    "probe_untrained": "Probe, untrained",
    "probe": "Probe",
    "finetune_untrained": "Fine-tune, untrained",
    "finetune": "Fine-tune",
}
COLUMNS = [
    *("task", "train_language", "test_language", "method"),
    *(f"{name}{end}" for name in ("accuracy", "macro_f1", "gain") for end in ("", "_low", "_high")),
    *("seeds", "accuracy_by_seed", "chosen", "train_examples", "test_examples", "test_in_train"),
]
_STYLES = {
    "baseline": {"color": COLOURS[6], "marker": "s", "label": "No encoder"},
    "untrained": {"color": COLOURS[1], "marker": "^", "label": "Untrained encoder"},
    "trained": {"color": COLOURS[0], "marker": "o", "label": "Pretrained encoder"},
}


def title(task: str, source: str, target: str) -> str:
    """Name a task and its languages: `sib200, Arabic → English`."""
    languages = " → ".join(map(language_name, dict.fromkeys((source, target))))
    return task if languages == "und" else f"{task}, {languages}"


def with_interval(row: Any, name: str = "accuracy") -> str:
    """Write a score and its interval in percent: `61.3 (55.0 to 67.4)`."""
    value, low, high = (100 * row[f"{name}{end}"] for end in ("", "_low", "_high"))
    return f"{value:.1f} ({low:.1f} to {high:.1f})"


def panels(table: "pd.DataFrame") -> Iterator[tuple[str, bool, "pd.DataFrame"]]:
    """Yield each test's title, whether it is a transfer, and its rows indexed by method."""
    for _, rows in table.groupby(COLUMNS[:3], sort=False):
        task, source, target = rows[COLUMNS[:3]].iloc[0]
        yield title(str(task), source, target), source != target, rows.set_index("method")


def _best_method(rows: "pd.DataFrame") -> str:
    return "finetune" if "finetune" in rows.index else "probe"


def headline(table: "pd.DataFrame") -> dict[str, float]:
    """Return the fine-tuned accuracy (else the probe's) for each task within each language."""
    return {
        f"{METHODS[_best_method(rows)]} accuracy: {name}": float(rows.accuracy[_best_method(rows)])
        for name, transfer, rows in panels(table)
        if not transfer
    }


def _verdict(row: Any, majority: float) -> str:
    if row.gain_high < 0:
        return "pretraining hurts."
    if row.gain_low <= 0:
        return "this test shows no effect of pretraining."
    if row.accuracy_low <= majority:
        return "it beats that one, but is not shown to beat the majority class."
    return "pretraining helps."


def conclusion(table: "pd.DataFrame") -> str:
    """Say, a line for each test, how the model did and whether pretraining is seen to help."""
    lines = []
    for name, _, rows in panels(table):
        method = _best_method(rows)
        row = rows.loc[method]
        lines.append(
            f"{name}: the {METHODS[method].lower()} gets {row.accuracy:.1%} right, TF-IDF "
            f"{rows.accuracy['tfidf']:.1%} and the majority class {rows.accuracy['majority']:.1%}. "
            f"The gain over the untrained model is {with_interval(row, 'gain')} points, so "
            + _verdict(row, rows.accuracy["majority"])
        )
    return "\n".join(lines)


def plot_downstream(table: "pd.DataFrame") -> "Figure":
    """Show each method's test accuracy with its interval, a panel for each pair of languages."""
    tests = list(panels(table))
    columns = min(len(tests), 3 if table.test_language.nunique() > 2 else 2)
    lines = -(-len(tests) // columns)
    size = (2 + 3.6 * columns, 0.7 + 2.2 * lines)
    figure, grid = new_figure(lines, columns, size, sharey=True, squeeze=False)
    for axes, (name, _, rows) in zip(grid.flat, tests, strict=False):
        for place, (method, row) in enumerate(rows.iterrows()):
            kind = "trained" if method in ("probe", "finetune") else "baseline"
            style = _STYLES["untrained" if method.endswith("untrained") else kind]
            axes.hlines(place, 100 * row.accuracy_low, 100 * row.accuracy_high, style["color"])
            axes.plot(100 * row.accuracy, place, linestyle="", clip_on=False, **style)
        axes.set_yticks(range(len(rows)), [METHODS[method] for method in rows.index])
        axes.set(xlim=(0, 100), ylim=(len(rows) - 0.5, -0.5))
        axes.set_title(plain(f"{name} ({rows.test_examples.iloc[0]:,} texts)"), fontsize="medium")
    for axes in grid.flat[len(tests) :]:
        axes.set_visible(False)
    for axes in grid.flat[len(tests) - columns : len(tests)]:
        axes.set_xlabel("Test accuracy (%), with 95% interval")
    marks = {line.get_label(): line for line in grid.flat[0].lines}
    figure.legend(marks.values(), marks.keys(), loc="outside upper center", ncols=3, frameon=False)
    return figure
