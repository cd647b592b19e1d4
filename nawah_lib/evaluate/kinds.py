"""The kinds of task. Each says what is learnt, how logits become answers, and how those are scored.

A model gives logits for each unit: a text, a pair of texts, or in tagging a word. An example's
answer is written as one cell: a label, labels joined by `|`, or tags joined by spaces.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nawah_lib.evaluate.entities import entities
from nawah_lib.verdicts import Scores, accuracy, f1_scores, macro_f1, mean_loss

PAIR = "\x1f"  # Joins the two texts of a pair
SEVERAL = "|"  # Joins the labels of one text
Answer = tuple[int, ...]  # The numbers of an example's labels, or of its words' tags
Array = NDArray[Any]
Parts = Iterable[tuple[Hashable, ...]]


class Kind:
    """One label for each text."""

    name, metric, separator = "single", "accuracy", " "
    tags = False  # Whether its units are words

    def units(self, text: str) -> list[str]:
        """Name an example's units. The majority baseline gives namesakes one answer."""
        return text.split(" ") if self.tags else [""]

    def targets(self, answers: Sequence[Answer], classes: int) -> Array:
        """Return what each unit is trained to give."""
        return np.fromiter(chain.from_iterable(answers), np.int64)

    def decide(self, logits: Array) -> Array:
        """Return each unit's answer, in the form of `targets`."""
        return logits.argmax(axis=1)

    def write(self, decided: Array, labels: Array) -> str:
        """Write the answers of one example's units as a cell."""
        return self.separator.join(labels[decided])

    def validation_score(self, logits: Array, targets: Array) -> tuple[float, float]:
        """Return how good some dev logits are, and a figure that decides between equals."""
        right = logits[np.arange(len(targets)), targets]
        likelihood = right - np.logaddexp.reduce(logits, axis=1)
        return float(np.mean(logits.argmax(axis=1) == targets)), float(likelihood.mean())

    def scores(self, truth: Array, runs: Array) -> dict[str, Scores]:
        """Score the cells of (runs, examples) by each of this kind's metrics."""
        return {"accuracy": accuracy(truth, runs), "macro_f1": macro_f1(truth, runs)}

    def parts(self, cell: str) -> Parts:
        """Return what F1 counts in a cell, each thing with its class first."""
        return [(label,) for label in cell.split(self.separator) if label]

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


class Pair(Kind):
    """One label for two texts, which the encoder reads together."""

    name = "pair"


class MultiLabel(Kind):
    """Any number of labels for each text. Accuracy counts a text only if all of them are right."""

    name, metric, separator = "multilabel", "macro_f1", SEVERAL

    def targets(self, answers: Sequence[Answer], classes: int) -> Array:
        table = np.zeros((len(answers), classes), np.int8)
        for row, answer in zip(table, answers, strict=True):
            row[list(answer)] = 1
        return table

    def decide(self, logits: Array) -> Array:
        return logits > 0

    def write(self, decided: Array, labels: Array) -> str:
        return SEVERAL.join(labels[decided[0] > 0])

    def validation_score(self, logits: Array, targets: Array) -> tuple[float, float]:
        chosen = logits > 0
        f1 = 2 * (chosen * targets).sum(axis=0) / np.maximum((chosen + targets).sum(axis=0), 1)
        return float(f1.mean()), -float(np.logaddexp(0, (1 - 2 * targets) * logits).mean())

    def scores(self, truth: Array, runs: Array) -> dict[str, Scores]:
        macro, micro = self._f1_of_parts(truth, runs)
        return {"accuracy": accuracy(truth, runs), "macro_f1": macro, "micro_f1": micro}


class Tagging(Kind):
    """One tag for each word, such as its part of speech. A text is its words, joined by spaces."""

    name, tags = "tagging", True

    def parts(self, cell: str) -> Parts:
        return [(tag, place) for place, tag in enumerate(cell.split(" "))]

    def scores(self, truth: Array, runs: Array) -> dict[str, Scores]:
        # A sentence's words are not independent, so the intervals count sentences.
        tags = [np.array(cell.split(" ")) for cell in truth]
        right = [
            [np.mean(a == b.split(" ")) for a, b in zip(tags, run, strict=True)] for run in runs
        ]
        words = replace(mean_loss(right, list(map(len, tags))), proportion=True)
        macro, micro = self._f1_of_parts(truth, runs)
        entities = {"entity_f1": micro} if self.metric == "entity_f1" else {}
        return {"accuracy": words, "macro_f1": macro, **entities}


class Entities(Tagging):
    """Tags that mark spans, such as `B-LOC` or `LOC`. An entity needs its type and ends right."""

    name, metric = "entities", "entity_f1"

    def parts(self, cell: str) -> Parts:
        return entities(cell.split(" "))


class Retrieval(Kind):
    """Find each sentence's translation among all. An answer is the number of a row."""

    name = "retrieval"

    def scores(self, truth: Array, runs: Array) -> dict[str, Scores]:
        return {"accuracy": accuracy(truth, runs)}


KINDS = {kind.name: kind() for kind in (Kind, Pair, MultiLabel, Tagging, Entities, Retrieval)}
