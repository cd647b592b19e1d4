"""Score the methods' predictions, and show the table of scores as a figure and in words."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from nawah_lib.bins.overlap import Leaks
from nawah_lib.evaluate.kinds import KINDS
from nawah_lib.runs.display import listed
from nawah_lib.runs.figures import COLOURS, language_name, new_figure, plain
from nawah_lib.verdicts import Estimate, Scores, against_untrained, difference, interval

if TYPE_CHECKING:
    from matplotlib.figure import Figure

METHODS = {
    "majority": "Majority class",
    "tfidf": "TF-IDF",
    "tfidf_apart": "TF-IDF, by language",
    "tfidf_mean": "TF-IDF, nearest mean",
    "probe_untrained": "Probe, untrained",
    "probe": "Probe",
    "finetune_untrained": "Fine-tune, untrained",
    "finetune": "Fine-tune",
    "router": "Router",
}
METRICS = {
    "accuracy": "accuracy",
    "macro_f1": "macro-F1",
    "micro_f1": "micro-F1",
    "entity_f1": "entity F1",
}
TEST = ["task", "train_language", "test_language"]
PREDICTION_COLUMNS = [*TEST, "method", "seed", "row", "label", "prediction", "leaked"]
PREDICTION_COLUMNS += ["confidence", "kind", "file", "line"]
_ENDS = ("", "_low", "_high")
COLUMNS = [
    *TEST,
    "method",
    *(f"{name}{end}" for name in ("accuracy", "macro_f1", "gain") for end in _ENDS),
    *("seeds", "accuracy_by_seed", "chosen", "train_examples", "test_examples", "test_in_train"),
    *("test_in_bins", "bins_searched", "test_leaked", "unpaired", "verdict_accuracy"),
    *("over_baseline", "over_baseline_low", "over_baseline_high", "kind", "metric"),
    *(f"{name}{end}" for name in ("micro_f1", "entity_f1") for end in _ENDS),
    "layers",
    *(f"{name}_all" for name in METRICS),
    *("labels", "commonest_labels"),
]
_TRAINED = ("finetune", "probe", "router")
_BASELINES = ("tfidf", "tfidf_apart", "tfidf_mean", "majority")
_MOST_NAMED = 4  # Tests in the one sentence of an answer
# For each kind of task: what a method does, and what its score counts
_TASKS = {
    "single": ("give each text one label", "texts"),
    "pair": ("give each pair of texts one label", "pairs"),
    "multilabel": ("give each text all the labels that fit it", "texts"),
    "tagging": ("give each word of a text one label", "words"),
    "entities": ("find the names or other phrases in a text, and label each", "words"),
    "retrieval": ("find each sentence's translation among all of the test's", "sentences"),
}
_COUNTED = {
    "accuracy": "The score is the share of {units} that get the right answer.",
    "macro_f1": "The score is macro-F1: each label's F1, which counts both its misses and its "
    "false alarms, averaged over the labels.",
    "entity_f1": "The score is entity F1, which counts both missed and false phrases. One is right "
    "only if its label and both of its ends are.",
}
_VERBS = {1: "beats", 0: "is not shown to differ from", -1: "is beaten by"}
_STYLES = {
    _BASELINES: {"color": COLOURS[6], "marker": "s", "label": "No encoder"},
    _TRAINED: {"color": COLOURS[0], "marker": "o", "label": "Pretrained encoder"},
    tuple(METHODS): {"color": COLOURS[1], "marker": "^", "label": "Untrained encoder"},  # The rest
}


def score_predictions(predictions: pd.DataFrame) -> pd.DataFrame:
    """Return a row of scores for each test and method, from a table like predictions.csv.

    Scores are on the rows that do not leak, but for those that end in `_all`. `gain` is the
    `metric` above untrained models', and `over_baseline` above the best baseline's. Their
    intervals allow for the number of tests.
    """
    tests, table = with_text_answers(predictions).groupby(TEST, sort=False), []
    for test, rows in tests:
        each_row = rows.drop_duplicates("row").sort_values("row")
        truth, clean = each_row.label.to_numpy(), ~each_row.leaked.to_numpy(bool)
        kind, found, judged = KINDS[rows.kind.iloc[0]], {}, {}
        for method, own in rows.groupby("method", sort=False):
            runs = own.pivot(index="seed", columns="row", values="prediction").to_numpy()
            scores = kind.scores(truth, runs)
            row: dict[str, Any] = {"method": method, "seeds": len(runs)}
            found[str(method)] = row
            row |= {f"{name}_all": one.mean for name, one in scores.items()}
            if not clean.any():
                continue
            scores = scores if clean.all() else kind.scores(truth[clean], runs[:, clean])
            row["accuracy_by_seed"] = "; ".join(f"{one:.4f}" for one in scores["accuracy"].values)
            for name, one in scores.items():
                row |= interval(one).columns(name)
            general = len(runs) > 1 or method in _BASELINES
            judged[str(method)] = replace(scores[kind.metric], general=general)
        common = dict(zip(TEST, test, strict=True), kind=kind.name, metric=kind.metric)
        common |= {"test_examples": len(truth), "test_leaked": int((~clean).sum())}
        if kind.name != "retrieval":
            seen = Counter(str(part[0]) for cell in truth for part in kind.parts(cell))
            commonest = listed(f"“{label[:40]}”" for label, _ in seen.most_common(3))
            common |= {"labels": len(seen), "commonest_labels": commonest}
        table += [common | found[one] | _differences(one, judged, tests.ngroups) for one in found]
    ends = [f"{name}{end}" for name in ("gain", "over_baseline") for end in _ENDS]
    scored = pd.DataFrame(table, columns=COLUMNS).round(6)
    return scored.assign(**scored[ends].clip(-1, 1))


def with_text_answers(predictions: pd.DataFrame) -> pd.DataFrame:
    """Undo what reading predictions.csv does to labels that are numbers, or to no label at all."""

    def text(cell: Any) -> str:
        is_float = isinstance(cell, float)
        return str(cell) if not is_float else "" if cell != cell else str(cell).removesuffix(".0")

    answers = {name: predictions[name].astype(object).map(text) for name in ("label", "prediction")}
    kinds = predictions.kind.fillna("single") if "kind" in predictions else "single"
    return predictions.assign(**answers, kind=kinds)


def _differences(method: str, judged: dict[str, Scores], comparisons: int) -> dict[str, float]:
    if not (ours := judged.get(method)):
        return {}
    columns = {"verdict_accuracy": ours.mean}
    if untrained := judged.get(f"{method}_untrained"):
        columns |= against_untrained(ours, untrained, comparisons=comparisons).columns("gain")
    if method in _TRAINED and (baselines := [judged[one] for one in _BASELINES if one in judged]):
        best = max(baselines, key=lambda scores: scores.mean)
        paired = method == "router"  # Each seed draws the same examples for it and its baselines.
        gap = difference(ours, best, paired=paired, comparisons=comparisons)
        columns |= gap.columns("over_baseline")
    return columns


def title(task: str, source: str, target: str) -> str:
    """Name a task and its languages: `sib200, Arabic → English`."""
    sides = (" + ".join(map(language_name, one.split("+"))) for one in (source, target))
    languages = " → ".join(dict.fromkeys(sides)).removeprefix("und → ")
    return task if languages == "und" else f"{task}, {languages}"


def by_test(table: pd.DataFrame, transfer: bool = True) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield each test's title, and its rows indexed by method, with their `label` and `score`.

    Without `transfer`, tests in a language that was not trained on are left out.
    """
    # The first release gave fewer columns, and intervals too narrow for a verdict.
    defaults = {"kind": "single", "metric": "accuracy", "test_leaked": table.test_in_train}
    table = table.assign(**{name: one for name, one in defaults.items() if name not in table})
    for test, rows in table.reindex(columns=COLUMNS).groupby(TEST, sort=False):
        (task, source, target), kind, labels = map(str, test), rows.kind.iloc[0], METHODS
        if kind == "retrieval":
            labels = labels | {"probe": "Encoder", "probe_untrained": "Encoder, untrained"}
        elif KINDS[kind].tags:
            labels = labels | {"majority": "Word's commonest tag"}
        if transfer or kind == "retrieval" or target in source.split("+"):
            # Earlier releases scored all rows, and kept a clean score only for the verdict.
            score = rows.verdict_accuracy.fillna(rows[rows.metric.iloc[0]])
            named = rows.assign(label=rows.method.map(labels), score=score)
            yield title(task, source, target), named.set_index("method")


def _points(row: Any, name: str) -> Estimate:
    """Return one of a row's scores or differences, with its interval, in percentage points."""
    return Estimate(row[name], row[f"{name}_low"], row[f"{name}_high"], row.seeds > 1).percent()


def _is_clean(row: Any) -> bool:
    """Tell whether a row's scores leave out the texts that leak. Earlier releases' do not."""
    return bool(pd.notna(row.accuracy_all))


def _scored_texts(row: Any) -> int:
    return int(row.test_examples - row.test_leaked * _is_clean(row))


def score_table(table: pd.DataFrame) -> pd.DataFrame:
    """Return scores for reading: in percent with their intervals, as `61.3 (55.0 to 67.4)`."""
    lines, on_all = [], []
    for name, rows in by_test(table):
        for _, row in rows.iterrows():
            scores = {METRICS[m]: f"{_points(row, m):.1f}" for m in METRICS if pd.notna(row[m])}
            lines.append({"Test": name, "Texts": _scored_texts(row), "Method": row.label, **scores})
            leaks, heading = row.test_leaked and _is_clean(row), f"{METRICS[row.metric]}, all rows"
            on_all.append({heading: f"{100 * row[f'{row.metric}_all']:.1f}"} if leaks else {})
    return pd.DataFrame(lines).join(pd.DataFrame(on_all)).fillna("")


def _leading(rows: pd.DataFrame) -> list[Any]:
    """Return the row that stands for the model, which no test picks, and the best baseline's."""
    subject = next(name for name in (*_TRAINED, *_BASELINES, *METHODS) if name in rows.index)
    others = [name for name in _BASELINES if name in rows.index and name != subject]
    return [rows.loc[name] for name in (subject, *rows.score[others].nlargest(1).index)]


def headline(table: pd.DataFrame) -> dict[str, float]:
    """Return the fine-tune's score (else the probe's) and the best baseline's, but no transfer."""
    figures = {}
    for name, rows in by_test(table, transfer=False):
        for row in _leading(rows):
            if pd.notna(row.score):
                figures[f"{row.label} {METRICS[row.metric]}: {name}"] = float(row.score)
        if share := float(row.test_leaked / row.test_examples):
            figures[f"Share of test texts leaked: {name}"] = share
    return figures


def leak_notes(rows: pd.DataFrame) -> list[str]:
    """Return sentences on how much of a test leaks, given its rows as `by_test` gives them."""
    row, notes = _leading(rows)[0], []
    counts = {"the training split": row.test_in_train, "the pretraining text": row.test_in_bins}
    if where := " or ".join(name for name, count in counts.items() if count > 0):
        leaks = Leaks(np.arange(row.test_examples) < row.test_leaked)
        notes.append(leaks.describe("test texts", where))
        if _is_clean(row):
            score = f"{row[f'{row.metric}_all']:.1%} ({row.label})"
            notes.append(f"The scores leave them out; all rows give {score}.")
        else:
            notes.append("An earlier release made this table, whose scores include them.")
    if row.unpaired > 0:  # NaN in a table of `score_predictions`
        notes.append("Transfer may leak: the rows of the two languages could not be paired.")
    return notes


def search_note(table: pd.DataFrame) -> str:
    """Say how much of the pretraining text was searched for test texts."""
    share = table.bins_searched.min() if "bins_searched" in table else 0
    if not share > 0:
        return "The pretraining text was not searched for test texts."
    words = f"{100 * share:.3g}% of the pretraining text was searched for test texts."
    return words if share == 1 else f"{words} Raise search_tokens to search more."


def _measure(row: Any) -> str:
    """Say what follows a score in percent: `of words right`, or `entity F1`."""
    return f"of {_TASKS[row.kind][1]} right" if row.metric == "accuracy" else METRICS[row.metric]


def _gap(row: Any, name: str = "over_baseline") -> Estimate | None:
    """Return a model's lead in points. An earlier release's intervals were too narrow for one."""
    is_judged = row.name in _TRAINED and pd.notna(row[name]) and pd.notna(row.verdict_accuracy)
    # One untrained model may have been lucky, and nothing says how lucky.
    return _points(row, name) if is_judged and (name != "gain" or row.seeds > 1) else None


def _verdict(name: str, rows: pd.DataFrame) -> str:
    """Give the model's score, and say whether it beats the best baseline and untrained models."""
    row, *baseline = _leading(rows)
    if pd.isna(row.score):
        return f"{name}: no test text is clean, so there is no score."
    words = f"{name}: {row.score:.1%} {_measure(row)} ({row.label})"
    for other in baseline if row.name in _TRAINED else ():
        words += f", and {other.score:.1%} for the best baseline ({other.label})"
    findings = [
        f"{_VERBS[gap.sign]} {other} ({gap.value:+.1f} points; {gap.low:+.1f} to {gap.high:+.1f})"
        for one, other in {"over_baseline": "that baseline", "gain": "untrained ones"}.items()
        if (gap := _gap(row, one))
    ]
    return f"{words}. This {_subject([row])} {listed(findings)}." if findings else f"{words}."


def _subject(leaders: Sequence[Any]) -> str:
    """Name what a verdict is about. One seed tells of one classifier, not of fine-tuning."""
    once = all(row.name == "finetune" and row.seeds == 1 for row in leaders)
    return "classifier" if once else "model"


def answer(table: pd.DataFrame) -> str:
    """Say in one sentence whether the model beats the best baseline: yes, no or inconclusive."""
    leaders = {name: _leading(rows) for name, rows in by_test(table)}
    gaps = {name: gap for name, (row, *_) in leaders.items() if (gap := _gap(row))}
    if not gaps:
        return "Inconclusive: no test here can compare the model with a simpler method."
    other = "the best simpler method"
    wins, losses = ([name for name, gap in gaps.items() if gap.sign == one] for one in (1, -1))
    if len(gaps) == 1:
        ((name, gap),) = gaps.items()
        (row, best), opening = leaders[name], ("Inconclusive", "Yes", "No")[gap.sign]
        return (
            f"{opening}: this {_subject([row])} {_VERBS[gap.sign]} {other} on {name}, with "
            f"{row.score:.1%} {_measure(row)} against {best.score:.1%}."
        )

    def on(tests: Sequence[str]) -> str:
        return f"on {'all' if len(tests) == len(gaps) else f'{len(tests)} of'} {len(gaps)} tests"

    if losses and not wins:
        rest = ", and beats it on none" if len(losses) < len(gaps) else ""
        return f"No: this model is beaten by {other} {on(losses)}{rest}."
    if not wins:
        return f"Inconclusive: this model {_VERBS[0]} {other} on any of {len(gaps)} tests."
    if len(wins) == len(gaps):
        return f"Yes: this model beats {other} {on(wins)}."
    named = "; ".join([*wins[:_MOST_NAMED], *["and more"] * (len(wins) > _MOST_NAMED)])
    lost = f"is beaten by it on {len(losses) or 'none'}"
    return f"Yes, in part: this model beats {other} {on(wins)} ({named}), and {lost}."


def _task(rows: pd.DataFrame) -> str:
    """Say what a test's task is, and what its score counts."""
    row = _leading(rows)[0]
    goal, units = _TASKS[row.kind]
    sentences = [f"The task {row.task} is to {goal}."]
    if row.labels > 0:  # Earlier releases' tables do not say.
        which = ", such as" if row.labels > 3 else ":"
        sentences.append(f"Its test has {int(row.labels):,} labels{which} {row.commonest_labels}.")
    if row.name == "router":
        shots = row.chosen.removeprefix("shots=")
        given = "only its name" if shots == "0" else f"its name and {shots} of its examples"
        sentences.append(f"Each method is given, for each label, {given}.")
    return " ".join([*sentences, _COUNTED[row.metric].format(units=units)])


def conclusion(table: pd.DataFrame) -> str:
    """Give the `answer`; then a line on what each task is, and one on each of its tests.

    Nothing here shows that a way of pretraining helps: that takes a sweep over pretraining seeds.
    """
    if not (tests := list(by_test(table))):
        return ""
    lines, described = [answer(table)], set()
    for name, rows in tests:
        if (task := rows.task.iloc[0]) not in described:
            described.add(task)
            lines.append(_task(rows))
        sentences = [_verdict(name, rows), *leak_notes(rows)]
        best = rows.label[rows.verdict_accuracy == rows.verdict_accuracy.max()]
        if 0 < len(best) < len(rows):
            sentences.append(f"Best score: {'; '.join(best)}.")
        lines.append(" ".join(sentences))
    if _subject([_leading(rows)[0] for _, rows in tests]) == "classifier":
        lines.append("One seed ran, so this holds for these very weights. Another seed may differ.")
    return "\n".join([*lines, search_note(table)])


def plot_downstream(table: pd.DataFrame) -> "Figure":
    """Show each method's test score with its interval, a panel for each test."""
    tests = list(by_test(table))
    columns = min(len(tests), 2 if len(tests) <= 4 else 3)
    lines = -(-len(tests) // columns)
    figure, grid = new_figure(lines, columns, (2 + 4.2 * columns, 0.7 + 2.7 * lines), squeeze=False)
    for axes, (name, rows) in zip(grid.flat, tests, strict=False):
        for place, (method, row) in enumerate(rows.iterrows()):
            style = next(style for methods, style in _STYLES.items() if method in methods)
            score = _points(row, row.metric)  # With no clean text it is NaN, and is not drawn.
            axes.hlines(place, score.low, score.high, style["color"])
            axes.plot(score.value, place, linestyle="", clip_on=False, **style)
        axes.set_yticks(range(len(rows)), rows.label)
        axes.set(xlim=(0, 100), ylim=(len(rows) - 0.5, -0.5))
        axes.set_xlabel(f"Test score (% {_measure(row)}), with 95% interval")
        texts = f"{_scored_texts(row):,} texts"
        if row.test_leaked:
            texts += f", {'without' if _is_clean(row) else 'with'} {row.test_leaked:,} that leak"
        axes.set_title(plain(f"{name}\n{texts}"), fontsize="medium")
    for axes in grid.flat[len(tests) :]:
        axes.set_visible(False)
    marks = {line.get_label(): line for axes in grid.flat for line in axes.lines}
    figure.legend(marks.values(), marks.keys(), loc="outside upper center", ncols=3, frameon=False)
    return figure
