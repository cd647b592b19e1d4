"""Score the methods' predictions, and show the table of scores as a figure and in words."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from nawah_lib.bins.overlap import Leaks
from nawah_lib.evaluate.kinds import KINDS
from nawah_lib.runs.display import listed
from nawah_lib.runs.figures import COLOURS, language_name, new_figure, plain
from nawah_lib.verdicts import Estimate, Scores, against_untrained, difference, interval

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
_VERBS = {1: "beats", 0: "is not shown to differ from", -1: "is beaten by"}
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


def by_test(table: "pd.DataFrame") -> Iterator[tuple[str, "pd.DataFrame"]]:
    """Yield each test's title, and its rows indexed by method.

    The columns that the first release or `score_predictions` does not give get their defaults.
    """
    defaults = {"kind": "single", "metric": "accuracy", "test_leaked": table.test_in_train}
    defaults |= {"test_in_bins": 0, "unpaired": False, "verdict_accuracy": math.nan}
    table = table.assign(**{name: one for name, one in defaults.items() if name not in table})
    for test, rows in table.groupby(TEST, sort=False):
        yield title(*map(str, test)), rows.set_index("method")


def _own_tests(table: "pd.DataFrame") -> Iterator[tuple[str, "pd.DataFrame"]]:
    """Yield the tests that are no transfer to another language."""
    for name, rows in by_test(table):
        row = rows.iloc[0]
        if row.kind == "retrieval" or row.test_language in row.train_language.split("+"):
            yield name, rows


def method_name(method: str, kind: str, in_sentence: bool = False) -> str:
    """Name a method, for a kind of task."""
    usual = METHODS[method], {**_TRAINED, **_UNTRAINED, **BASELINES}[method]
    return _RENAMED.get((kind, method), usual)[in_sentence]


def _points(row: Any, name: str) -> Estimate:
    """Return one of a row's scores or differences, with its interval, in percentage points."""
    return Estimate(row[name], row[f"{name}_low"], row[f"{name}_high"], row.seeds > 1).percent()


def score_table(table: "pd.DataFrame") -> "pd.DataFrame":
    """Return scores for reading: in percent with their intervals, as `61.3 (55.0 to 67.4)`."""
    import pandas as pd

    lines = []
    for name, rows in by_test(table):
        for method, row in rows.iterrows():
            called = method_name(str(method), row.kind)
            lines.append({"Test": name, "Texts": int(row.test_examples), "Method": called})
            for metric in (one for one in METRICS if pd.notna(row.get(one))):
                lines[-1][METRICS[metric]] = f"{_points(row, metric):.1f}"
    return pd.DataFrame(lines).fillna("")


def _subject_and_baseline(rows: "pd.DataFrame") -> tuple[str, str]:
    """Name the method that stands for the model, and the best baseline if it has one.

    The first is fixed beforehand, and not picked by the test.
    """
    subject = next(name for name in (*_TRAINED, *BASELINES, *_UNTRAINED) if name in rows.index)
    scores = rows.verdict_accuracy.fillna(rows[rows.metric.iloc[0]])
    others = [name for name in BASELINES if name in rows.index and name != subject]
    return subject, max(others, key=scores.__getitem__, default="")


def headline(table: "pd.DataFrame") -> dict[str, float]:
    """Return the fine-tune's score (else the probe's) and the best baseline's, but no transfer."""
    figures = {}
    for name, rows in _own_tests(table):
        row = rows.iloc[0]
        for method in filter(None, _subject_and_baseline(rows)):
            label = f"{method_name(method, row.kind)} {METRICS[row.metric]}: {name}"
            figures[label] = float(rows[row.metric][method])
        if row.test_leaked:
            share = float(row.test_leaked / row.test_examples)
            figures[f"Share of test texts leaked: {name}"] = share
    return figures


def leak_notes(row: Any, verdict: bool = True) -> list[str]:
    """Return sentences on how much of a test leaks, given any of the rows that `by_test` gives."""
    counts = {"the training split": row.test_in_train, "the pretraining text": row.test_in_bins}
    notes = []
    if where := " or ".join(name for name, count in counts.items() if count > 0):
        leaks = Leaks(np.arange(row.test_examples) < row.test_leaked)
        notes.append(leaks.describe("test texts", where, verdict))
    if row.unpaired > 0:  # NaN in a table of `score_predictions`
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


def _judged(row: Any, name: str) -> Estimate | None:
    """Return a difference if it supports a verdict, which takes clean rows and several seeds."""
    unjudged = row.seeds == 1 or math.isnan(row.verdict_accuracy) or math.isnan(row[name])
    return None if unjudged else _points(row, name)


def _verdict(name: str, rows: "pd.DataFrame") -> str:
    """Give the model's score, and say whether it beats the best baseline and untrained models."""
    subject, baseline = _subject_and_baseline(rows)
    row = rows.loc[subject]
    scores, called = rows[row.metric], partial(method_name, kind=row.kind, in_sentence=True)
    words = f"On {name}, {called(subject)} has {scores[subject]:.1%} {METRICS[row.metric]}"
    if baseline:
        best = "the best baseline, {}," if subject in _TRAINED else "{}"
        words += f", and {best.format(called(baseline))} has {scores[baseline]:.1%}"
    if subject in _TRAINED and row.seeds == 1:
        return f"{words}. One seed gives no verdict."
    findings = [
        f"{_VERBS[gap.sign]} {other} ({gap.value:+.1f} points; {gap.low:+.1f} to {gap.high:+.1f})"
        for column, other in (("over_baseline", "that baseline"), ("gain", "untrained ones"))
        if (gap := _judged(row, column))
    ]
    return f"{words}. This model {listed(findings)}." if findings else f"{words}."


def conclusion(table: "pd.DataFrame") -> str:
    """Say, a line for each test, how this model compares with the others, and which is best.

    Nothing here shows that a way of pretraining helps: that takes a sweep over pretraining seeds.
    """
    lines, judged = [], "over_baseline" in table  # The first release's intervals were too narrow.
    for name, rows in by_test(table):
        row, scores = rows.iloc[0], rows.verdict_accuracy
        lines.append(" ".join([_verdict(name, rows), *leak_notes(row, judged)]))
        best = [method_name(one, row.kind, True) for one in scores.index[scores == scores.max()]]
        if 0 < len(best) < len(rows):
            lines[-1] += f" The best score is that of {listed(best)}."
    if not judged:
        lines.append("Score the model again for a verdict.")
    elif 1 < (seeds := table.seeds.max()) < 5:
        lines.append(f"With {seeds} seeds the intervals are wide; more narrow them.")
    return "\n".join([*lines, search_note(table)] if lines else [])


def standing(table: "pd.DataFrame") -> list[str]:
    """Return the verdicts of the tests of no transfer that have a baseline, or count them."""
    lines, signs = [], []
    for name, rows in _own_tests(table):
        subject, baseline = _subject_and_baseline(rows)
        if subject in _TRAINED and baseline:
            lines.append(_verdict(name, rows))
            gap = _judged(rows.loc[subject], "over_baseline")
            signs.append(gap.sign if gap else 0)
    if len(lines) <= _MOST_LINES:
        return lines
    return [
        f"Of {len(lines)} tests, the model beats the best baseline in {signs.count(1)} and is "
        f"beaten by it in {signs.count(-1)}. No difference is shown in the other {signs.count(0)}."
    ]


def plot_downstream(table: "pd.DataFrame") -> "Figure":
    """Show each method's test score with its interval, a panel for each test."""
    tests = list(by_test(table))
    columns = min(len(tests), 3 if table.test_language.nunique() > 2 and len(tests) != 4 else 2)
    lines = -(-len(tests) // columns)
    # Kinds of task differ in their methods and metrics, so then each panel names its own.
    alike = len({(rows.kind.iloc[0], *rows.index) for _, rows in tests}) == 1
    size = (2 + (3.6 if alike else 4.6) * columns, 0.7 + (2.4 if alike else 2.7) * lines)
    figure, grid = new_figure(lines, columns, size, sharey=alike, squeeze=False)
    for number, (axes, (name, rows)) in enumerate(zip(grid.flat, tests, strict=False)):
        first = rows.iloc[0]
        metric, leaked = first.metric, first.test_leaked
        for place, (method, row) in enumerate(rows.iterrows()):
            group = "trained" if method in _TRAINED else "baseline"
            style = _STYLES["untrained" if method in _UNTRAINED else group]
            score = _points(row, metric)
            axes.hlines(place, score.low, score.high, style["color"])
            axes.plot(score.value, place, linestyle="", clip_on=False, **style)
        axes.set_yticks(range(len(rows)), [method_name(one, first.kind) for one in rows.index])
        axes.set(xlim=(0, 100), ylim=(len(rows) - 0.5, -0.5))
        texts = f"{first.test_examples:,} texts" + (f", {leaked:,} leaked" if leaked else "")
        axes.set_title(plain(f"{name}\n{texts}"), fontsize="medium")
        if not alike or number >= len(tests) - columns:
            axes.set_xlabel(f"Test {METRICS[metric]} (%), with 95% interval")
    for axes in grid.flat[len(tests) :]:
        axes.set_visible(False)
    marks = {line.get_label(): line for axes in grid.flat for line in axes.lines}
    figure.legend(marks.values(), marks.keys(), loc="outside upper center", ncols=3, frameon=False)
    return figure
