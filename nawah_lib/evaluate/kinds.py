"""The kinds of task. Each says what is learnt, how logits become answers, and how those are scored.

A model gives logits for each unit: a text, a pair of texts, or in tagging a word. An example's
answer is written as one cell: a label, labels joined by `|`, or tags joined by spaces.
"""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nawah_lib.runs.errors import InputError
from nawah_lib.verdicts import Scores, accuracy, f1_scores, macro_f1, mean_loss

PAIR = "\x1f"  # Joins the two texts of a pair
SEVERAL = "|"  # Joins the labels of one text
Answer = tuple[int, ...]  # The numbers of an example's labels, or of its words' tags
Array = NDArray[Any]
Transform = Callable[[Sequence[str]], Any]


class Kind:
    """One label for each text."""

    name, metric = "single", "accuracy"
    described, separator = "labels", " "
    loss: Callable[..., Any] | None = None  # None for cross-entropy over a text's labels

    def units(self, text: str) -> list[str]:
        """Name an example's units. The majority baseline gives namesakes one answer."""
        return [""]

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

    def sparse(self, fit: Callable[[Sequence[str]], Transform], texts: Sequence[str]) -> Transform:
        """Learn the baseline's features of each unit, given what learns those of plain texts."""
        return fit(texts)

    def scores(self, truth: Array, runs: Array) -> dict[str, Scores]:
        """Score the cells of (runs, examples) by each of this kind's metrics."""
        return {"accuracy": accuracy(truth, runs), "macro_f1": macro_f1(truth, runs)}


class Pair(Kind):
    """One label for two texts, which the encoder reads together."""

    name, described = "pair", "labels of pairs"

    def sparse(self, fit: Callable[[Sequence[str]], Transform], texts: Sequence[str]) -> Transform:
        from scipy.sparse import csr_matrix, hstack

        transform = fit([side for text in texts for side in text.split(PAIR)])

        def features(pairs: Sequence[str]) -> Any:
            first, second = map(transform, zip(*(text.split(PAIR) for text in pairs), strict=True))
            # A linear model cannot compare the two sides unless its features do.
            both = first.multiply(second)
            parts = [first, second, both.sqrt(), abs(first - second), csr_matrix(both.sum(axis=1))]
            return hstack(parts, format="csr")

        return features


class MultiLabel(Kind):
    """Any number of labels for each text. Accuracy counts a text only if all of them are right."""

    name, metric = "multilabel", "macro_f1"
    described, separator = "labels, several to a text", SEVERAL

    def loss(self, logits: Any, targets: Any) -> Any:
        from torch.nn.functional import binary_cross_entropy_with_logits

        return binary_cross_entropy_with_logits(logits, targets.float())

    def targets(self, answers: Sequence[Answer], classes: int) -> Array:
        table = np.zeros((len(answers), classes), np.int8)
        for row, answer in zip(table, answers, strict=True):
            row[list(answer)] = 1
        return table

    def decide(self, logits: Array) -> Array:
        return (logits > 0).astype(np.int8)

    def write(self, decided: Array, labels: Array) -> str:
        return SEVERAL.join(labels[decided[0] > 0])

    def validation_score(self, logits: Array, targets: Array) -> tuple[float, float]:
        chosen = logits > 0
        f1 = 2 * (chosen * targets).sum(axis=0) / np.maximum((chosen + targets).sum(axis=0), 1)
        return float(f1.mean()), -float(np.logaddexp(0, (1 - 2 * targets) * logits).mean())

    def scores(self, truth: Array, runs: Array) -> dict[str, Scores]:
        macro, micro = _f1_scores(
            truth, runs, lambda cell: ((label,) for label in cell.split(SEVERAL) if label)
        )
        return {"accuracy": accuracy(truth, runs), "macro_f1": macro, "micro_f1": micro}


class Tagging(Kind):
    """One tag for each word, such as its part of speech. A text is its words, joined by spaces."""

    name, described = "tagging", "tags of words"

    def loss(self, logits: Any, targets: Any) -> Any:
        from torch.nn.functional import cross_entropy

        return cross_entropy(logits.flatten(0, 1), targets.flatten())

    def units(self, text: str) -> list[str]:
        return text.split(" ")

    def sparse(self, fit: Callable[[Sequence[str]], Transform], texts: Sequence[str]) -> Transform:
        from scipy.sparse import csr_matrix, hstack

        transform = fit([word for text in texts for word in self.units(text)])

        def features(sentences: Sequence[str]) -> Any:
            # An empty word lies before and after each sentence.
            running = ["", *(word for text in sentences for word in [*self.units(text), ""])]
            words, numbers = np.unique(np.array(running, object), return_inverse=True)
            shapes = [[w[:1].isupper(), w.isupper(), w[:1].isdigit(), not w] for w in words]
            own = hstack([transform(list(words)), csr_matrix(shapes, dtype=float)], format="csr")
            at = np.flatnonzero(numbers)
            window = [own[numbers[at]], own[numbers[at - 1]] / 2, own[numbers[at + 1]] / 2]
            return hstack(window, format="csr")

        return features

    def parts(self, cell: str) -> Iterable[tuple[Hashable, ...]]:
        """Yield what F1 counts in a sentence, each thing with its class first."""
        return ((tag, place) for place, tag in enumerate(cell.split(" ")))

    def scores(self, truth: Array, runs: Array) -> dict[str, Scores]:
        # A sentence's words are not independent, so the intervals count sentences.
        tags = [np.array(cell.split(" ")) for cell in truth]
        right = [
            [np.mean(a == b.split(" ")) for a, b in zip(tags, run, strict=True)] for run in runs
        ]
        words = replace(mean_loss(right, list(map(len, tags))), proportion=True)
        macro, micro = _f1_scores(truth, runs, self.parts)
        entities = {"entity_f1": micro} if self.metric == "entity_f1" else {}
        return {"accuracy": words, "macro_f1": macro, **entities}


class Entities(Tagging):
    """Tags that mark spans, such as `B-LOC` or `LOC`. An entity needs its type and ends right."""

    name, metric = "entities", "entity_f1"

    def parts(self, cell: str) -> Iterable[tuple[Hashable, ...]]:
        try:
            from seqeval.metrics.sequence_labeling import get_entities
        except ImportError:
            raise InputError("Scoring entities needs seqeval. Run `pip install seqeval`.") from None
        return get_entities([_as_iobes(tag) for tag in cell.split(" ")])


class Retrieval(Kind):
    """Find each sentence's translation among all. An answer is the number of a row."""

    name, described = "retrieval", "translations to find"

    def scores(self, truth: Array, runs: Array) -> dict[str, Scores]:
        return {"accuracy": accuracy(truth, runs)}


KINDS = {kind.name: kind() for kind in (Kind, Pair, MultiLabel, Tagging, Entities, Retrieval)}


def _as_iobes(tag: str) -> str:
    """Write a tag of the IO, BIO or BILOU scheme as seqeval knows it."""
    if not re.fullmatch(r"O|[BIESLU]([-_].+)?", tag, re.IGNORECASE):
        return f"I-{tag}"
    return tag[0].upper().translate(str.maketrans("LU", "ES")) + tag[1:]


def _f1_scores(
    truth: Array, runs: Array, parts: Callable[[str], Iterable[tuple[Hashable, ...]]]
) -> tuple[Scores, Scores]:
    """Return macro and micro F1 of the `parts` of cells, over the classes true or predicted."""
    true, classes, mentions = [set(parts(cell)) for cell in truth], dict[Hashable, int](), []
    for run in runs:
        found = [
            (row, classes.setdefault(part[0], len(classes)), part in ours and part in theirs)
            for row, (theirs, ours) in enumerate(zip(true, map(set, map(parts, run)), strict=True))
            for part in (*theirs, *ours)
        ]
        mentions.append(list(np.array(found, np.int64).reshape(-1, 3).T))
    return f1_scores(mentions, len(truth))
