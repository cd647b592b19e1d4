"""The kinds of task, and how each one's answers are scored.

A model gives logits for each unit: a text, a pair of texts, or in tagging a word. An example's
answer is written as one cell: a label, labels joined by `|`, or tags joined by spaces.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nawah_lib.evaluate.entities import entities
from nawah_lib.verdicts import Scores, accuracy, f1_scores, macro_f1, mean_loss

PAIR = "\x1f"  # Joins the two texts of a pair
SEVERAL = "|"  # Joins the labels of one text
Answer = tuple[int, ...]  # The numbers of an example's labels, or of its words' tags
Array = NDArray[Any]


class Kind(NamedTuple):
    """A kind of task, with the metric that its verdict reads."""

    name: str
    metric: str = "accuracy"
    tags: bool = False  # Whether its units are words. A text is then its words, joined by spaces.
    separator: str = " "  # Joins the labels of one cell

    def units(self, text: str) -> list[str]:
        """Name an example's units. The majority baseline gives namesakes one answer."""
        return text.split(" ") if self.tags else [""]

    def parts(self, cell: str) -> Sequence[tuple[Hashable, ...]]:
        """Return what F1 counts in a cell, each thing with its class first."""
        match self.name:
            case "entities":
                return entities(cell.split(" "))
            case "tagging":
                return [(tag, place) for place, tag in enumerate(cell.split(" "))]
            case "multilabel":
                return [(label,) for label in cell.split(SEVERAL) if label]
        return [(cell,)]

    def scores(self, truth: Array, runs: Array) -> dict[str, Scores]:
        """Score the cells of (runs, examples) by each of this kind's metrics."""
        found = {"accuracy": (_word_accuracy if self.tags else accuracy)(truth, runs)}
        if self.name in ("single", "pair"):
            found["macro_f1"] = macro_f1(truth, runs)
        elif self.name != "retrieval":
            found["macro_f1"], micro = self._f1_of_parts(truth, runs)
            if self.name != "tagging":
                found["entity_f1" if self.tags else "micro_f1"] = micro
        return found

    def _f1_of_parts(self, truth: Array, runs: Array) -> tuple[Scores, Scores]:
        """Return macro and micro F1, over the classes that are true or predicted."""
        true, classes, mentions = [set(self.parts(c)) for c in truth], dict[Hashable, int](), []
        for run in runs:
            predicted = (set(self.parts(cell)) for cell in run)
            found = [
                (row, classes.setdefault(part[0], len(classes)), part in ours and part in theirs)
                for row, (theirs, ours) in enumerate(zip(true, predicted, strict=True))
                for part in (*theirs, *ours)
            ]
            mentions.append(list(np.array(found, np.int64).reshape(-1, 3).T))
        return f1_scores(mentions, len(truth))


def _word_accuracy(truth: Array, runs: Array) -> Scores:
    """A sentence's words are not independent, so the intervals count sentences."""
    tags = [np.array(cell.split(" ")) for cell in truth]
    right = [[np.mean(a == b.split(" ")) for a, b in zip(tags, run, strict=True)] for run in runs]
    return replace(mean_loss(right, list(map(len, tags))), proportion=True)


_KINDS = (
    Kind("single"),
    Kind("pair"),  # One label for two texts, which the encoder reads together
    Kind("multilabel", "macro_f1", separator=SEVERAL),  # Accuracy needs all of a text's labels.
    Kind("tagging", tags=True),
    Kind("entities", "entity_f1", tags=True),  # An entity needs its type and its ends right.
    Kind("retrieval"),  # An answer is the number of the row that holds a translation.
)
KINDS = {kind.name: kind for kind in _KINDS}
