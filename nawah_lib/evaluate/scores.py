"""Score the methods' predictions, and show the table of scores as a figure and in words."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from nawah_lib.bins.overlap import Leaks
from nawah_lib.runs.figures import COLOURS, language_name, new_figure, plain
from nawah_lib.verdicts import Scores, accuracy, against_untrained, difference, interval, macro_f1

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

METHODS = {
    "majority": "Majority class",
    "tfidf": "TF-IDF",
    "probe_untrained": "Probe, untrained",
    "probe": "Probe",
    "finetune_untrained": "Fine-tune, untrained",
    "finetune": "Fine-tune",
}
BASELINES = {"tfidf": "TF-IDF", "majority": "the majority class"}
TEST = ["task", "train_language", "test_language"]
PREDICTION_COLUMNS = [*TEST, "method", "seed", "row", "label", "prediction", "leaked"]
_ENDS = ("", "_low", "_high")
COLUMNS = [
    *TEST,
    "method",
    *(f"{name}{end}" for name in ("accuracy", "macro_f1", "gain") for end in _ENDS),
    *("seeds", "accuracy_by_seed", "chosen", "train_examples", "test_examples", "test_in_train"),
    *("test_in_bins", "bins_searched", "test_leaked", "unpaired", "verdict_accuracy"),
    *(f"over_baseline{end}" for end in _ENDS),
]
_STYLES = {
    "baseline": {"color": COLOURS[6], "marker": "s", "label": "No encoder"},
    "untrained": {"color": COLOURS[1], "marker": "^", "label": "Untrained encoder"},
    "trained": {"color": COLOURS[0], "marker": "o", "label": "Pretrained encoder"},
}


def score_predictions(predictions: "pd.DataFrame") -> "pd.DataFrame":
    """Return a row of scores for each test and method, from a table like predictions.csv.

    `gain` is accuracy above the untrained models', and `over_baseline` above the best baseline's.
    They rest on the rows that a verdict may use, and their intervals allow for the number of tests.
    """
    import pandas as pd

    names = ["label", "prediction"]
    numbers = pd.factorize(predictions[names].to_numpy().ravel())[0].reshape(-1, 2)
    predictions = predictions.assign(**dict(zip(names, numbers.T, strict=True)))
    tests, table = predictions.groupby(TEST, sort=False), []
    for test, rows in tests:
        each_row = rows.drop_duplicates("row").set_index("row").sort_index()
        truth, leaks = each_row.label.to_numpy(), Leaks(each_row.leaked.to_numpy(bool))
        answers = {
            str(method): own.pivot(index="seed", columns="row", values="prediction").to_numpy()
            for method, own in rows.groupby("method", sort=False)
        }
        judged = {
            method: accuracy(
                truth[leaks.judged], runs[:, leaks.judged], random=method not in BASELINES
            )
            for method, runs in answers.items()
            if leaks.judged.any()
        }
        for method, runs in answers.items():
            scores = accuracy(truth, runs)
            table.append(
                {
                    **dict(zip(TEST, test, strict=True)),
                    "method": method,
                    **interval(scores).columns("accuracy"),
                    **interval(macro_f1(truth, runs)).columns("macro_f1"),
                    **_differences(method, judged, tests.ngroups),
                    "seeds": len(runs),
                    "accuracy_by_seed": "; ".join(f"{value:.4f}" for value in scores.values),
                    "test_examples": len(truth),
                    "test_leaked": leaks.count,
                }
            )
    ends = [f"{name}{end}" for name in ("gain", "over_baseline") for end in _ENDS]
    scored = pd.DataFrame(table, columns=COLUMNS).round(6)
    return scored.assign(**scored[ends].clip(-1, 1))


def _differences(method: str, judged: dict[str, Scores], comparisons: int) -> dict[str, float]:
    if not judged:
        return {}
    ours = judged[method]
    columns = {"verdict_accuracy": ours.mean}
    if untrained := judged.get(f"{method}_untrained"):
        baseline = max((judged[name] for name in BASELINES), key=lambda scores: scores.mean)
        columns |= against_untrained(ours, untrained, comparisons=comparisons).columns("gain")
        columns |= difference(ours, baseline, comparisons=comparisons).columns("over_baseline")
    return columns


def title(task: str, source: str, target: str) -> str:
    """Name a task and its languages: `sib200, Arabic → English`."""
    languages = " → ".join(map(language_name, dict.fromkeys((source, target))))
    return task if languages == "und" else f"{task}, {languages}"


def with_interval(row: Any, name: str = "accuracy") -> str:
    """Write a score and its interval in percent: `61.3 (55.0 to 67.4)`."""
    value, low, high = (100 * row[f"{name}{end}"] for end in _ENDS)
    return f"{value:.1f} ({low:.1f} to {high:.1f})"


def panels(table: "pd.DataFrame") -> Iterator[tuple[str, bool, "pd.DataFrame"]]:
    """Yield each test's title, whether it is a transfer, and its rows indexed by method."""
    for _, rows in table.groupby(TEST, sort=False):
        task, source, target = rows[TEST].iloc[0]
        yield title(str(task), source, target), source != target, rows.set_index("method")


def _best_method(rows: "pd.DataFrame") -> str:
    return "finetune" if "finetune" in rows.index else "probe"


def headline(table: "pd.DataFrame") -> dict[str, float]:
    """Return the fine-tuned accuracy (else the probe's) for each task within each language."""
    figures = {}
    for name, transfer, rows in panels(table):
        best = rows.loc[method := _best_method(rows)]
        if not transfer:
            figures[f"{METHODS[method]} accuracy: {name}"] = float(best.accuracy)
            if leaked := best.get("test_leaked", 0):
                figures[f"Share of test texts leaked: {name}"] = float(leaked / best.test_examples)
    return figures


def leak_notes(row: Any, verdict: bool = True) -> list[str]:
    """Return sentences on how much of a test leaks, given any of its rows in the table."""

    def leaks(column: str, looked_at: float = 1.0) -> Leaks:
        return Leaks(np.arange(row["test_examples"]) < row[column], looked_at)

    in_train, in_bins = row["test_in_train"] > 0, row.get("test_in_bins", 0) > 0
    if "test_leaked" not in row:
        return [leaks("test_in_train").describe("test texts", "the training split")] * int(in_train)
    notes = []
    if in_train or in_bins:
        where = ["the training split"] * int(in_train) + ["the pretraining text"] * int(in_bins)
        notes.append(leaks("test_leaked").describe("test texts", " or ".join(where), verdict))
    if row["unpaired"]:
        notes.append("Transfer may leak: the rows of the two languages could not be paired.")
    return notes


def search_note(table: "pd.DataFrame") -> str:
    """Say how much of the pretraining text was searched for test texts."""
    share = table.bins_searched.min() if "bins_searched" in table else 0
    if not share > 0:
        return "The pretraining text was not searched for test texts."
    found = "some" if table.test_in_bins.any() else "none"
    if share == 1:
        return f"The bins given were searched for test texts as they are spelled, and hold {found}."
    return (
        f"Only {100 * share:.3g}% of the pretraining text was searched for test texts; that part "
        f"holds {found}. Raise search_tokens to search more."
    )


def _compared(row: Any, name: str, other: str) -> str:
    verb = "is not shown to differ from"
    if row[f"{name}_low"] > 0 or row[f"{name}_high"] < 0:
        verb = "beats" if row[name] > 0 else "is beaten by"
    return f"{verb} {other} ({100 * row[name]:+.1f} points; {_bounds(row, name)})"


def _bounds(row: Any, name: str) -> str:
    return f"{100 * row[f'{name}_low']:+.1f} to {100 * row[f'{name}_high']:+.1f}"


def _verdict(rows: "pd.DataFrame", method: str) -> list[str]:
    row = rows.loc[method]
    untrained = f"Untrained, the same architecture gets {rows.accuracy[f'{method}_untrained']:.1%}."
    if "over_baseline" not in row:  # Such a table's intervals are too narrow to judge by.
        return [untrained, "Score the model again for a verdict."]
    if math.isnan(row.gain):
        return []
    if row.seeds == 1:
        return [untrained, "One seed describes those two models only; a verdict needs several."]
    best = max(BASELINES, key=lambda name: rows.verdict_accuracy[name])
    return [
        f"This model {_compared(row, 'gain', 'untrained ones')}.",
        f"It {_compared(row, 'over_baseline', f'the best baseline, {BASELINES[best]}')}.",
    ]


def conclusion(table: "pd.DataFrame") -> str:
    """Say, a line for each test, how this model compares with untrained ones and the baselines.

    Nothing here shows that a way of pretraining helps: that takes a sweep over pretraining seeds.
    """
    lines = []
    for name, _, rows in panels(table):
        method = _best_method(rows)
        scores = (
            f"{name}: the {METHODS[method].lower()} gets {rows.accuracy[method]:.1%} right, TF-IDF "
            f"{rows.accuracy['tfidf']:.1%} and the majority class {rows.accuracy['majority']:.1%}."
        )
        lines.append(" ".join([scores, *leak_notes(rows.loc[method]), *_verdict(rows, method)]))
    if "over_baseline" in table and 1 < table.seeds.max() < 5:
        lines.append(f"With {table.seeds.max()} seeds the intervals are wide; more narrow them.")
    return "\n".join([*lines, search_note(table)] if lines else [])


def plot_downstream(table: "pd.DataFrame") -> "Figure":
    """Show each method's test accuracy with its interval, a panel for each pair of languages."""
    tests = list(panels(table))
    columns = min(len(tests), 3 if table.test_language.nunique() > 2 else 2)
    lines = -(-len(tests) // columns)
    size = (2 + 3.6 * columns, 0.7 + 2.4 * lines)
    figure, grid = new_figure(lines, columns, size, sharey=True, squeeze=False)
    for axes, (name, _, rows) in zip(grid.flat, tests, strict=False):
        for place, (method, row) in enumerate(rows.iterrows()):
            kind = "trained" if method in ("probe", "finetune") else "baseline"
            style = _STYLES["untrained" if method.endswith("untrained") else kind]
            axes.hlines(place, 100 * row.accuracy_low, 100 * row.accuracy_high, style["color"])
            axes.plot(100 * row.accuracy, place, linestyle="", clip_on=False, **style)
        axes.set_yticks(range(len(rows)), [METHODS[method] for method in rows.index])
        axes.set(xlim=(0, 100), ylim=(len(rows) - 0.5, -0.5))
        first = rows.iloc[0]
        leaked = first.get("test_leaked", first.test_in_train)
        texts = f"{first.test_examples:,} texts" + (f", {leaked:,} leaked" if leaked else "")
        axes.set_title(plain(f"{name}\n{texts}"), fontsize="medium")
    for axes in grid.flat[len(tests) :]:
        axes.set_visible(False)
    for axes in grid.flat[len(tests) - columns : len(tests)]:
        axes.set_xlabel("Test accuracy (%), with 95% interval")
    marks = {line.get_label(): line for line in grid.flat[0].lines}
    figure.legend(marks.values(), marks.keys(), loc="outside upper center", ncols=3, frameon=False)
    return figure
