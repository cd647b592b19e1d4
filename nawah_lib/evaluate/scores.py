"""Score the methods' predictions, and show the table of scores as a table and a figure."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pandas as pd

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
TRAINED = ("finetune", "probe", "router")
BASELINES = ("tfidf", "tfidf_apart", "tfidf_mean", "majority")
_UNITS = {"pair": "pairs", "retrieval": "sentences"}
_STYLES = {
    BASELINES: {"color": COLOURS[6], "marker": "s", "label": "No encoder"},
    TRAINED: {"color": COLOURS[0], "marker": "o", "label": "Pretrained encoder"},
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
            general = len(runs) > 1 or method in BASELINES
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
    if method in TRAINED and (baselines := [judged[one] for one in BASELINES if one in judged]):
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


def in_points(row: Any, name: str) -> Estimate:
    """Return one of a row's scores or differences, with its interval, in percentage points."""
    return Estimate(row[name], row[f"{name}_low"], row[f"{name}_high"], row.seeds > 1).percent()


def is_clean(row: Any) -> bool:
    """Tell whether a row's scores leave out the texts that leak. Earlier releases' do not."""
    return bool(pd.notna(row.accuracy_all))


def _scored_texts(row: Any) -> int:
    return int(row.test_examples - row.test_leaked * is_clean(row))


def score_table(table: pd.DataFrame) -> pd.DataFrame:
    """Return scores for reading: in percent with their intervals, as `61.3 (55.0 to 67.4)`."""
    lines, on_all = [], []
    for name, rows in by_test(table):
        for _, row in rows.iterrows():
            scores = {METRICS[m]: f"{in_points(row, m):.1f}" for m in METRICS if pd.notna(row[m])}
            lines.append({"Test": name, "Texts": _scored_texts(row), "Method": row.label, **scores})
            leaks, heading = row.test_leaked and is_clean(row), f"{METRICS[row.metric]}, all rows"
            on_all.append({heading: f"{100 * row[f'{row.metric}_all']:.1f}"} if leaks else {})
    return pd.DataFrame(lines).join(pd.DataFrame(on_all)).fillna("")


def search_note(table: pd.DataFrame) -> str:
    """Say how much of the pretraining text was searched for test texts."""
    share = table.bins_searched.min() if "bins_searched" in table else 0
    if not share > 0:
        return "The pretraining text was not searched for test texts."
    words = f"{100 * share:.3g}% of the pretraining text was searched for test texts."
    return words if share == 1 else f"{words} Raise search_tokens to search more."


def units(kind: str) -> str:
    """Name what accuracy counts in a kind of task."""
    return "words" if KINDS[kind].tags else _UNITS.get(kind, "texts")


def measure(row: Any) -> str:
    """Say what follows a score in percent: `of words right`, or `entity F1`."""
    return f"of {units(row.kind)} right" if row.metric == "accuracy" else METRICS[row.metric]


def plot_downstream(table: pd.DataFrame) -> "Figure":
    """Show each method's test score with its interval, a panel for each test."""
    tests = list(by_test(table))
    columns = min(len(tests), 2 if len(tests) <= 4 else 3)
    lines = -(-len(tests) // columns)
    figure, grid = new_figure(lines, columns, (2 + 4.2 * columns, 0.7 + 2.7 * lines), squeeze=False)
    for axes, (name, rows) in zip(grid.flat, tests, strict=False):
        for place, (method, row) in enumerate(rows.iterrows()):
            style = next(style for methods, style in _STYLES.items() if method in methods)
            score = in_points(row, row.metric)  # With no clean text it is NaN, and is not drawn.
            axes.hlines(place, score.low, score.high, style["color"])
            axes.plot(score.value, place, linestyle="", clip_on=False, **style)
        axes.set_yticks(range(len(rows)), rows.label)
        axes.set(xlim=(0, 100), ylim=(len(rows) - 0.5, -0.5))
        axes.set_xlabel(f"Test score (% {measure(row)}), with 95% interval")
        texts = f"{_scored_texts(row):,} texts"
        if row.test_leaked:
            texts += f", {'without' if is_clean(row) else 'with'} {row.test_leaked:,} that leak"
        axes.set_title(plain(f"{name}\n{texts}"), fontsize="medium")
    for axes in grid.flat[len(tests) :]:
        axes.set_visible(False)
    marks = {line.get_label(): line for axes in grid.flat for line in axes.lines}
    figure.legend(marks.values(), marks.keys(), loc="outside upper center", ncols=3, frameon=False)
    return figure
