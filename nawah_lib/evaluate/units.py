"""From a task's examples to the units that are labelled, and from their logits back to answers."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nawah_lib.evaluate.calibration import DEV, Calibration, calibrate
from nawah_lib.evaluate.entities import Scheme
from nawah_lib.evaluate.kinds import SEVERAL, Array
from nawah_lib.evaluate.tasks import Indices, Task
from nawah_lib.evaluate.windows import log_softmax

Model = Callable[[Indices], Array]  # Some examples -> the logits of their units, or their windows
Answers = dict[str, dict[str, list[Any]]]  # Test -> `prediction` and `confidence` of each example


def ranges(starts: Indices, chosen: Indices) -> Indices:
    """Return the numbers from `starts[i]` up to `starts[i + 1]`, for each chosen i."""
    return np.concatenate([chosen[:0], *(np.arange(starts[i], starts[i + 1]) for i in chosen)])


def is_clearly_above(score: float, usual: float, count: int) -> bool:
    """Tell whether a score on so many examples beats the usual choice's by a standard error."""
    return score - usual > (usual * (1 - usual) / count) ** 0.5


class Units:
    """A task's texts, pairs or tagged words. Every method's logits become answers here."""

    def __init__(self, task: Task) -> None:
        self.task, self.kind, self.classes = task, task.kind, len(task.labels)
        self.texts = [row.text for row in task.rows]
        self.multi_label = self.kind.name == "multilabel"
        # What each unit is trained to give: a class, or a 0 or 1 for each label
        self.targets: Array = np.array([one for own in task.answers for one in own], np.int64)
        if self.multi_label:
            rows = np.repeat(np.arange(len(self.texts)), list(map(len, task.answers)))
            numbers, self.targets = self.targets, np.zeros((len(self.texts), self.classes), np.int8)
            self.targets[rows, numbers] = 1
        self.starts = np.cumsum([0, *(len(self.kind.units(text)) for text in self.texts)])
        self.scheme = Scheme()
        if self.kind.name == "entities":
            train = (i for examples in task.languages.values() for i in examples.train)
            self.scheme = Scheme.of(task.written(i).split(" ") for i in train)

    def of(self, chosen: Indices) -> Indices:
        """Return the units of some examples."""
        return ranges(self.starts, chosen)

    def _by_example(self, values: Array, chosen: Indices) -> list[Array]:
        return np.split(values, np.cumsum(np.diff(self.starts)[chosen])[:-1])

    def written(self, decided: Array, chosen: Indices) -> list[str]:
        """Write the answers of some examples' units as a cell for each example."""
        labels = np.array(self.task.labels, object)
        if self.multi_label:
            return [SEVERAL.join(labels[row > 0]) for row in decided]
        return [" ".join(labels[own]) for own in self._by_example(decided, chosen)]

    def _predictions(self, logits: Array, chosen: Indices) -> list[str]:
        if not any(self.scheme):
            return self.written(logits if self.multi_label else logits.argmax(axis=1), chosen)
        tags = [self.scheme.decode(z, self.task.labels) for z in self._by_example(logits, chosen)]
        return self.written(np.concatenate(tags), chosen)

    def validate(self, model: Model, held: Indices) -> tuple[float, float]:
        """Return a model's score on held-out examples, and a figure that decides between equals."""
        z, targets = model(held), self.targets[self.of(held)]
        truth = np.array([self.task.written(i) for i in held], object)
        predicted = np.array([self._predictions(z, held)], object)
        score = self.kind.scores(truth, predicted)[self.kind.metric].mean
        if self.multi_label:
            return score, -float(np.logaddexp(0, (1 - 2 * targets) * z).mean())
        return score, float(log_softmax(z)[np.arange(len(z)), targets].mean())

    def calibrate(
        self, model: Model, source: str, held: Indices, on: str = DEV, at: float | None = None
    ) -> Calibration:
        """Fit a model's thresholds on held-out examples, and its temperature unless it is `at` one.

        A label that `source` never taught has no probability, so its examples are left out.
        """
        known = self.task.labels_in(self.task.training(source).train)
        held = held[[known.issuperset(self.task.answers[i]) for i in held]]
        logits = model(held) if len(held) else np.zeros((0, self.classes))
        truth, taught = self.targets[self.of(held)], sorted(known)
        if at is None and not self.multi_label:  # Nor may label smoothing give it a share.
            at = calibrate(logits[:, taught], np.searchsorted(taught, truth)).temperature
        return calibrate(logits, truth, on, at)

    def answers(self, source: str, model: Model, calibration: Calibration) -> Answers:
        """Return what a model that was trained on `source` predicts for each of its tests."""
        answers: Answers = {}
        for name, examples in self.task.targets(source):
            logits = model(examples.test)
            confidences = self._by_example(calibration.judge(logits)[0], examples.test)
            answers[name] = {
                "prediction": self._predictions(logits, examples.test),
                "confidence": [round(float(own.min()), 6) for own in confidences],
            }
        return answers
