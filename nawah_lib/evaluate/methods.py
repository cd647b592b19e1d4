"""Train each method on one task, and collect what it predicts for every test language."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from nawah_lib.evaluate import classifiers
from nawah_lib.evaluate.classifiers import (
    Classifier,
    MeanClassifier,
    default_rate,
    fine_tune,
    stock_classifier,
)
from nawah_lib.evaluate.encoder import Backbone, sentence_vectors
from nawah_lib.evaluate.settings import DownstreamSettings
from nawah_lib.evaluate.tasks import Indices, Task


@dataclass(frozen=True)
class Run:
    """One method, trained in one language with one seed."""

    method: str
    source: str
    predictions: dict[str, Indices]  # Test language -> the label given to each test example
    chosen: str = ""
    classifier: Classifier | None = None


@dataclass
class Methods:
    """The methods for one task and one backbone. No test label reaches any of them."""

    task: Task
    backbone: Backbone
    settings: DownstreamSettings
    seed: int
    tokens: dict[str, list[list[int]]] = field(init=False)

    def __post_init__(self) -> None:
        self.classes = len(self.task.labels)
        self.tokens = {
            language: self.backbone.tokenize(examples.texts, f"{self.task.name} ({language})")
            for language, examples in self.task.languages.items()
        }

    def runs(self) -> Iterator[Run]:
        """Yield every run as it ends; a fine-tuned one holds its classifier."""
        for source in self.task.sources():
            yield self._majority(source)
            yield self._tfidf(source)
        yield from self._encoder_runs(trained=True)
        yield from self._encoder_runs(trained=False)

    def _majority(self, source: str) -> Run:
        examples = self.task.languages[source]
        label = np.bincount(examples.labels[examples.train]).argmax()
        answers = {name: np.full(len(e.test), label) for name, e in self.task.targets(source)}
        return Run("majority", source, answers)

    def _tfidf(self, source: str) -> Run:
        examples = self.task.languages[source]
        transform = classifiers.fit_tfidf([examples.texts[i] for i in examples.train])
        features, fit = transform(examples.texts), classifiers.fit_sparse
        c = classifiers.choose_c(
            fit, classifiers.TFIDF_GRID, features, examples, self.classes, self.seed
        )
        model = fit(features[examples.train], examples.labels[examples.train], self.classes, c)
        answers = {
            name: model(transform([e.texts[i] for i in e.test])).argmax(axis=1)
            for name, e in self.task.targets(source)
        }
        return Run("tfidf", source, answers, f"C={c:g}")

    def _features(self, trained: bool, seed: int) -> dict[str, Any]:
        embed = partial(sentence_vectors, self.backbone.build(trained, seed))
        return {name: self.backbone.apply(embed, rows) for name, rows in self.tokens.items()}

    def _encoder_runs(self, trained: bool) -> Iterator[Run]:
        suffix = "" if trained else "_untrained"
        rates: dict[str, float] = {}
        features: dict[str, Any] = {}
        for seed in range(self.seed, self.seed + self.settings.seeds):
            if not (trained and features):
                features = self._features(trained, seed)
            for source in self.task.sources():
                examples, own = self.task.languages[source], features[source]
                grid = classifiers.PROBE_GRID
                c = classifiers.choose_c(
                    classifiers.fit_probe, grid, own, examples, self.classes, seed
                )
                probe = self._probe(source, own, c, examples.train)
                answers = {
                    name: probe(features[name][e.test]).argmax(axis=1)
                    for name, e in self.task.targets(source)
                }
                yield Run(f"probe{suffix}", source, answers, f"C={c:g}")
                if not self.settings.epochs:
                    continue
                tune = partial(self._fine_tune, source, trained, seed, own, c)
                if source not in rates:
                    rates[source] = self._choose_rate(source, seed, tune)
                model = tune(examples.train, rates[source])
                answers = {
                    name: self._logits(model, name, e.test).argmax(axis=1)
                    for name, e in self.task.targets(source)
                }
                chosen = f"lr={rates[source]:g} head={self.settings.head}"
                yield Run(f"finetune{suffix}", source, answers, chosen, model)

    def _probe(self, source: str, features: Any, c: float, chosen: Indices) -> classifiers.Linear:
        labels = self.task.languages[source].labels[chosen]
        return classifiers.fit_probe(features[chosen], labels, self.classes, c)

    def _fine_tune(
        self,
        source: str,
        trained: bool,
        seed: int,
        features: Any,
        c: float,
        chosen: Indices,
        rate: float,
    ) -> Classifier:
        encoder = self.backbone.build(trained, seed)
        if self.settings.head == "stock":
            model = Classifier(stock_classifier(encoder, self.task.labels, seed))
        else:
            model = MeanClassifier(encoder, self._probe(source, features, c, chosen))
        rows, labels = [self.tokens[source][i] for i in chosen], self.task.languages[source].labels
        fine_tune(model, self.backbone, rows, labels[chosen], rate, self.settings, seed)
        return model

    def _logits(self, model: Classifier, language: str, chosen: Indices) -> Any:
        return self.backbone.apply(model, [self.tokens[language][i] for i in chosen])

    def _choose_rate(self, source: str, seed: int, tune: Callable[..., Classifier]) -> float:
        rates = self.settings.learning_rates or [default_rate(self.backbone.config.hidden_size)]
        examples = self.task.languages[source]
        kept, held = examples.selection(seed)
        if len(rates) == 1 or not len(held):
            return rates[0]
        return max(
            rates,
            key=lambda rate: classifiers.dev_merit(
                self._logits(tune(kept, rate), source, held), examples.labels[held]
            ),
        )
