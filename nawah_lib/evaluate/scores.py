"""Score the methods' predictions, and show the table of scores as a figure and in words."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from nawah_lib.bins.overlap import Leaks
from nawah_lib.evaluate.kinds import KINDS
from nawah_lib.runs.display import listed
from nawah_lib.runs.figures import COLOURS, language_name, new_figure, plain
from nawah_lib.verdicts import Scores, against_untrained, difference, interval

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

METHODS = {
    "majority": "Majority class",
    "tfidf": "TF-IDF",
    "tfidf_apart": "TF-IDF, by language",
    "probe_untrained": "Probe, untrained",
    "probe": "Probe",
    "finetune_untrained": "Fine-tune, untrained",
    "finetune": "Fine-tune",
}
BASELINES = {
    "tfidf": "TF-IDF",
    "tfidf_apart": "TF-IDF by language",
    "majority": "the majority class",
}
METRICS = {
    "accuracy": "accuracy",
    "macro_f1": "macro-F1",
    "micro_f1": "micro-F1",
    "entity_f1": "entity F1",
}
_TRAINED = {"finetune": "the fine-tune", "probe": "the probe"}
_UNTRAINED = {f"{name}_untrained": f"the untrained {what[4:]}" for name, what in _TRAINED.items()}
# What a method is called where its usual name would mislead
_RENAMED = {
    ("retrieval", "probe"): ("Encoder", "the encoder"),
    ("retrieval", "probe_untrained"): ("Encoder, untrained", "the untrained encoder"),
    ("tagging", "majority"): ("Word's commonest tag", "each word's commonest tag"),
    ("entities", "majority"): ("Word's commonest tag", "each word's commonest tag"),
}
TEST = ["task", "train_language", "test_language"]
PREDICTION_COLUMNS = [*TEST, "method", "seed", "row", "label", "prediction", "leaked"]
PREDICTION_COLUMNS += ["confidence", "kind", "file", "line"]
_MOST_LINES = 6  # Of a summary
_ENDS = ("", "_low", "_high")
COLUMNS = [
    *TEST,
    "method",
    *(f"{name}{end}" for name in ("accuracy", "macro_f1", "gain") for end in _ENDS),
    *("seeds", "accuracy_by_seed", "chosen", "train_examples", "test_examples", "test_in_train"),
    *("test_in_bins", "bins_searched", "test_leaked", "unpaired", "verdict_accuracy"),
    *(f"over_baseline{end}" for end in _ENDS),
    *("kind", "metric"),
    *(f"{name}{end}" for name in ("micro_f1", "entity_f1") for end in _ENDS),
    "layers",
]
_STYLES = {
    "baseline": {"color": COLOURS[6], "marker": "s", "label": "No encoder"},
    "untrained": {"color": COLOURS[1], "marker": "^", "label": "Untrained encoder"},
    "trained": {"color": COLOURS[0], "marker": "o", "label": "Pretrained encoder"},
}


def score_predictions(predictions: "pd.DataFrame") -> "pd.DataFrame":
    """Return a row of scores for each test and method, from a table like predictions.csv.

    `gain` is the `metric` above untrained models', and `over_baseline` above the best baseline's.
    They rest on the rows that a verdict may use, and their intervals allow for the number of tests.
    """
    import pandas as pd

    tests, table = with_text_answers(predictions).groupby(TEST, sort=False), []
    for test, rows in tests:
        each_row = rows.drop_duplicates("row").set_index("row").sort_index()
        truth, leaks = each_row.label.to_numpy(), Leaks(each_row.leaked.to_numpy(bool))
        kind, scores, judged = KINDS[rows.kind.iloc[0]], {}, {}
        for name, own in rows.groupby("method", sort=False):
            method = str(name)
            runs = own.pivot(index="seed", columns="row", values="prediction").to_numpy()
            scores[method] = clean = kind.scores(truth, runs)
            if leaks.judged.any():
                if leaks.too_many:
                    clean = kind.scores(truth[leaks.judged], runs[:, leaks.judged])
                general = len(runs) > 1 or method in BASELINES
                judged[method] = replace(clean[kind.metric], general=general)
        for method, metrics in scores.items():
            by_seed = metrics["accuracy"].values
            table.append(
                {
                    **dict(zip(TEST, test, strict=True)),
                    "method": method,
                    **_differences(method, judged, tests.ngroups),
                    "seeds": len(by_seed),
                    "accuracy_by_seed": "; ".join(f"{value:.4f}" for value in by_seed),
                    "test_examples": len(truth),
                    "test_leaked": leaks.count,
                    "kind": kind.name,
                    "metric": kind.metric,
                }
            )
            for name, one in metrics.items():
                table[-1] |= interval(one).columns(name)
    ends = [f"{name}{end}" for name in ("gain", "over_baseline") for end in _ENDS]
    scored = pd.DataFrame(table, columns=COLUMNS).round(6)
    return scored.assign(**scored[ends].clip(-1, 1))


def with_text_answers(predictions: "pd.DataFrame") -> "pd.DataFrame":
    """Undo what reading predictions.csv does to labels that are numbers, or to no label at all."""

    def text(cell: Any) -> str:
        is_float = isinstance(cell, float)
        return str(cell) if not is_float else "" if cell != cell else str(cell).removesuffix(".0")

    answers = {name: predictions[name].astype(object).map(text) for name in ("label", "prediction")}
    kinds = predictions.kind.fillna("single") if "kind" in predictions else "single"
    return predictions.assign(**answers, kind=kinds)


def _differences(method: str, judged: dict[str, Scores], comparisons: int) -> dict[str, float]:
    if not judged:
        return {}
    ours = judged[method]
    columns = {"verdict_accuracy": ours.mean}
    if untrained := judged.get(f"{method}_untrained"):
        columns |= against_untrained(ours, untrained, comparisons=comparisons).columns("gain")
    if method in _TRAINED and (baselines := [judged[name] for name in BASELINES if name in judged]):
        best = max(baselines, key=lambda scores: scores.mean)
        columns |= difference(ours, best, comparisons=comparisons).columns("over_baseline")
    return columns


def title(task: str, source: str, target: str) -> str:
    """Name a task and its languages: `sib200, Arabic → English`."""
    sides = (" + ".join(map(language_name, one.split("+"))) for one in (source, target))
    languages = " → ".join(dict.fromkeys(sides)).removeprefix("und → ")
    return task if languages == "und" else f"{task}, {languages}"


def metric_of(row: Any) -> str:
    """Name the column that a row of scores is judged by."""
    return row.get("metric", "accuracy")


def seeds_of(table: "pd.DataFrame") -> int:
    """Return the number of seeds that were asked for. Untrained models may have more."""
    return max(table.seeds[~table.method.isin(_UNTRAINED)], default=table.seeds.max())


def method_name(method: str, row: Any, in_sentence: bool = False) -> str:
    """Name a method, given a row of scores of its test."""
    usual = METHODS[method], {**_TRAINED, **_UNTRAINED, **BASELINES}[method]
    return _RENAMED.get((row.get("kind"), method), usual)[in_sentence]


def with_interval(row: Any, name: str = "accuracy") -> str:
    """Write a score and its interval in percent: `61.3 (55.0 to 67.4)`."""
    value, low, high = (100 * row[f"{name}{end}"] for end in _ENDS)
    return f"{value:.1f} ({low:.1f} to {high:.1f})"


def panels(table: "pd.DataFrame") -> Iterator[tuple[str, bool, "pd.DataFrame"]]:
    """Yield each test's title, whether it is a transfer, and its rows indexed by method."""
    for _, rows in table.groupby(TEST, sort=False):
        task, source, target = rows[TEST].iloc[0]
        transfer = target not in source.split("+") and rows.iloc[0].get("kind") != "retrieval"
        yield title(str(task), source, target), transfer, rows.set_index("method")


def _subject(rows: "pd.DataFrame") -> str:
    """Name the method that stands for the model. It is fixed beforehand, not picked by the test."""
    return next(name for name in (*_TRAINED, *BASELINES, *_UNTRAINED) if name in rows.index)


def _best_baseline(scores: "pd.Series") -> str:
    return max((name for name in BASELINES if name in scores), key=scores.__getitem__, default="")


def headline(table: "pd.DataFrame") -> dict[str, float]:
    """Return the fine-tune's score (else the probe's) and the best baseline's, but no transfer."""
    figures = {}
    for name, rows in ((name, rows) for name, transfer, rows in panels(table) if not transfer):
        scores = rows[metric := metric_of(row := rows.iloc[0])]
        for method in filter(None, (_subject(rows), _best_baseline(scores))):
            figures[f"{method_name(method, row)} {METRICS[metric]}: {name}"] = float(scores[method])
        if leaked := row.get("test_leaked", 0):
            figures[f"Share of test texts leaked: {name}"] = float(leaked / row.test_examples)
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
    gap, low, high = (100 * row[f"{name}{end}"] for end in _ENDS)
    verb = "beats" if low > 0 else "is beaten by" if high < 0 else "is not shown to differ from"
    return f"{verb} {other} ({gap:+.1f} points; {low:+.1f} to {high:+.1f})"


def _scores(rows: "pd.DataFrame") -> str:
    row = rows.loc[method := _subject(rows)]
    scores, metric = rows[metric_of(row)], metric_of(row)
    unit = "right" if metric == "accuracy" else f"in {METRICS[metric]}"
    others = [name for name in ("probe", *BASELINES) if name in rows.index and name != method]
    parts = [f"{method_name(name, row, True)} {scores[name]:.1%}" for name in others]
    return listed([f"{method_name(method, row, True)} gets {scores[method]:.1%} {unit}", *parts])


def _verdict(rows: "pd.DataFrame") -> list[str]:
    row, described = rows.loc[method := _subject(rows)], []
    if (control := f"{method}_untrained") in rows.index:
        described = [f"Untrained, the same architecture gets {rows[metric_of(row)][control]:.1%}."]
    if "over_baseline" not in row:  # Such a table's intervals are too narrow to judge by.
        return [*described, "Score the model again for a verdict."]
    if math.isnan(row.verdict_accuracy) or len(rows) == 1:
        return []
    judged = rows.verdict_accuracy
    best = [method_name(name, row, True) for name in judged.index[judged == judged.max()]]
    tied = len(best) == len(rows)
    highest = "All score the same." if tied else f"The best score is that of {listed(best)}."
    if row.seeds == 1 and method in _TRAINED:
        which = "those two models" if described else "this run"
        return [*described, highest, f"One seed describes {which} only; a verdict needs several."]
    lines = []
    if not math.isnan(row.gain):
        lines.append(f"This model {_compared(row, 'gain', 'untrained ones')}.")
    if not math.isnan(row.over_baseline):
        baseline = method_name(_best_baseline(judged), row, True)
        other = f"the best baseline, {baseline}" if "tfidf" in judged else baseline
        lines.append(f"{'It' if lines else 'This model'} {_compared(row, 'over_baseline', other)}.")
    return [*lines, highest]


def conclusion(table: "pd.DataFrame") -> str:
    """Say, a line for each test, how this model compares with the others, and which is best.

    Nothing here shows that a way of pretraining helps: that takes a sweep over pretraining seeds.
    """
    lines = [
        " ".join([f"{name}: {_scores(rows)}.", *leak_notes(rows.iloc[0]), *_verdict(rows)])
        for name, _, rows in panels(table)
    ]
    if "over_baseline" in table and 1 < seeds_of(table) < 5:
        lines.append(f"With {seeds_of(table)} seeds the intervals are wide; more narrow them.")
    return "\n".join([*lines, search_note(table)] if lines else [])


def standing(table: "pd.DataFrame") -> list[str]:
    """Say briefly how this model stands against the best baseline, in the tests of no transfer."""
    lines, signs = [], []
    for name, rows in ((name, rows) for name, transfer, rows in panels(table) if not transfer):
        row = rows.loc[method := _subject(rows)]
        scores, judged = rows[metric_of(row)], rows.get("verdict_accuracy")
        best = _best_baseline(scores if judged is None or judged.isna().any() else judged)
        if method not in _TRAINED or not best:
            continue
        line = (
            f"On {name}, {method_name(method, row, True)} has {scores[method]:.1%} "
            f"{METRICS[metric_of(row)]}, and the best baseline, {method_name(best, row, True)}, "
            f"has {scores[best]:.1%}."
        )
        if row.seeds > 1 and not math.isnan(row.get("over_baseline", math.nan)):
            line += f" The model {_compared(row, 'over_baseline', 'that baseline')}."
            signs.append(int(row.over_baseline_low > 0) - int(row.over_baseline_high < 0))
        else:
            line += " That gives no verdict."
        lines.append(line)
    if len(lines) <= _MOST_LINES:
        return lines
    return [
        f"Of {len(lines)} tests, the model beats the best baseline in {signs.count(1)} and is "
        f"beaten by it in {signs.count(-1)}. No difference is shown in the other "
        f"{len(lines) - signs.count(1) - signs.count(-1)}."
    ]


def plot_downstream(table: "pd.DataFrame") -> "Figure":
    """Show each method's test score with its interval, a panel for each test."""
    tests = list(panels(table))
    columns = min(len(tests), 3 if table.test_language.nunique() > 2 and len(tests) != 4 else 2)
    lines = -(-len(tests) // columns)
    # Kinds of task differ in their methods and metrics, so then each panel names its own.
    alike = "kind" not in table or table.kind.nunique() == 1
    alike = alike and len({tuple(rows.index) for *_, rows in tests}) == 1
    size = (2 + (3.6 if alike else 4.6) * columns, 0.7 + (2.4 if alike else 2.7) * lines)
    figure, grid = new_figure(lines, columns, size, sharey=alike, squeeze=False)
    for number, (axes, (name, _, rows)) in enumerate(zip(grid.flat, tests, strict=False)):
        first = rows.iloc[0]
        metric = metric_of(first)
        for place, (method, row) in enumerate(rows.iterrows()):
            group = "trained" if method in _TRAINED else "baseline"
            style = _STYLES["untrained" if method in _UNTRAINED else group]
            value, low, high = (100 * row[f"{metric}{end}"] for end in _ENDS)
            axes.hlines(place, low, high, style["color"])
            axes.plot(value, place, linestyle="", clip_on=False, **style)
        axes.set_yticks(range(len(rows)), [method_name(method, first) for method in rows.index])
        axes.set(xlim=(0, 100), ylim=(len(rows) - 0.5, -0.5))
        leaked = first.get("test_leaked", first.test_in_train)
        texts = f"{first.test_examples:,} texts" + (f", {leaked:,} leaked" if leaked else "")
        axes.set_title(plain(f"{name}\n{texts}"), fontsize="medium")
        if not alike or number >= len(tests) - columns:
            axes.set_xlabel(f"Test {METRICS[metric]} (%), with 95% interval")
    for axes in grid.flat[len(tests) :]:
        axes.set_visible(False)
    marks = {line.get_label(): line for axes in grid.flat for line in axes.lines}
    figure.legend(marks.values(), marks.keys(), loc="outside upper center", ncols=3, frameon=False)
    return figure
