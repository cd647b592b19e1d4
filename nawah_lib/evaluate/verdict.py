"""Say in words what a table of scores shows: the answer, what each task is, and each verdict."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from nawah_lib.bins.overlap import Leaks
from nawah_lib.evaluate.scores import (
    BASELINES,
    METHODS,
    METRICS,
    TRAINED,
    by_test,
    in_points,
    is_clean,
    measure,
    search_note,
    units,
)
from nawah_lib.runs.display import listed
from nawah_lib.verdicts import Estimate

_MOST_NAMED = 4  # Tests in the one sentence of an answer
# What a method does, in each kind of task
_TASKS = {
    "single": "give each text one label",
    "pair": "give each pair of texts one label",
    "multilabel": "give each text all the labels that fit it",
    "tagging": "give each word of a text one label",
    "entities": "find the names or other phrases in a text, and label each",
    "retrieval": "find each sentence's translation among all of the test's",
}
_COUNTED = {
    "accuracy": "The score is the share of {units} that get the right answer.",
    "macro_f1": "The score is macro-F1: each label's F1, which counts both its misses and its "
    "false alarms, averaged over the labels.",
    "entity_f1": "The score is entity F1, which counts both missed and false phrases. One is right "
    "only if its label and both of its ends are.",
}
_VERBS = {1: "beats", 0: "is not shown to differ from", -1: "is beaten by"}


def _leading(rows: pd.DataFrame) -> list[Any]:
    """Return the row that stands for the model, which no test picks, and the best baseline's."""
    subject = next(name for name in (*TRAINED, *BASELINES, *METHODS) if name in rows.index)
    others = [name for name in BASELINES if name in rows.index and name != subject]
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
        if is_clean(row):
            score = f"{row[f'{row.metric}_all']:.1%} ({row.label})"
            notes.append(f"The scores leave them out; all rows give {score}.")
        else:
            notes.append("An earlier release made this table, whose scores include them.")
    if row.unpaired > 0:  # NaN in a table of `score_predictions`
        notes.append("Transfer may leak: the rows of the two languages could not be paired.")
    return notes


def _gap(row: Any, name: str = "over_baseline") -> Estimate | None:
    """Return a model's lead in points. An earlier release's intervals were too narrow for one."""
    is_judged = row.name in TRAINED and pd.notna(row[name]) and pd.notna(row.verdict_accuracy)
    # One untrained model may have been lucky, and nothing says how lucky.
    return in_points(row, name) if is_judged and (name != "gain" or row.seeds > 1) else None


def _verdict(name: str, rows: pd.DataFrame) -> str:
    """Give the model's score, and say whether it beats the best baseline and untrained models."""
    row, *baseline = _leading(rows)
    if pd.isna(row.score):
        return f"{name}: no test text is clean, so there is no score."
    words = f"{name}: {row.score:.1%} {measure(row)} ({row.label})"
    for other in baseline if row.name in TRAINED else ():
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
            f"{row.score:.1%} {measure(row)} against {best.score:.1%}."
        )

    def on(tests: Sequence[str]) -> str:
        return f"on {'all' if len(tests) == len(gaps) else f'{len(tests)} of'} {len(gaps)} tests"

    rows = [row for row, *_ in leaders.values()]
    this = _subject(rows) if len({(r.task, r.train_language) for r in rows}) == 1 else "model"
    if losses and not wins:
        rest = ", and beats it on none" if len(losses) < len(gaps) else ""
        return f"No: this {this} is beaten by {other} {on(losses)}{rest}."
    if not wins:
        return f"Inconclusive: this {this} {_VERBS[0]} {other} on any of {len(gaps)} tests."
    if len(wins) == len(gaps):
        return f"Yes: this {this} beats {other} {on(wins)}."
    named = "; ".join([*wins[:_MOST_NAMED], *["and more"] * (len(wins) > _MOST_NAMED)])
    lost = f"is beaten by it on {len(losses) or 'none'}"
    return f"Yes, in part: this {this} beats {other} {on(wins)} ({named}), and {lost}."


def _task(rows: pd.DataFrame) -> str:
    """Say what a test's task is, and what its score counts."""
    row = _leading(rows)[0]
    sentences = [f"The task {row.task} is to {_TASKS[row.kind]}."]
    if row.labels > 0:  # Earlier releases' tables do not say.
        which = ", such as" if row.labels > 3 else ":"
        sentences.append(f"Its test has {int(row.labels):,} labels{which} {row.commonest_labels}.")
    if str(row.chosen).startswith("shots="):  # `score_predictions` does not know them.
        shots = row.chosen.removeprefix("shots=")
        given = "only its name" if shots == "0" else f"its name and {shots} of its examples"
        sentences.append(f"Each method is given, for each label, {given}.")
    return " ".join([*sentences, _COUNTED[row.metric].format(units=units(row.kind))])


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
