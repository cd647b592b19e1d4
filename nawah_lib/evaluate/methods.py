"""Train each method on one task, and collect what it predicts for every test language."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from nawah_lib.evaluate.encoder import Backbone
from nawah_lib.evaluate.finetune import Classifier, MeanClassifier, default_learning_rate, fine_tune
from nawah_lib.evaluate.linear import (
    PROBE_GRID,
    TFIDF_GRID,
    Linear,
    choose_c,
    dev_merit,
    fit_probe,
    fit_sparse,
    fit_tfidf,
)
from nawah_lib.evaluate.saved import stock_classifier
from nawah_lib.evaluate.tasks import Indices, Task


@dataclass(frozen=True)
class Run:
    """One method, trained in one language with one seed."""

    method: str
    source: str
    seed: int
    predictions: dict[str, Indices]  # Test language -> the label given to each test example
    chosen: str = ""
    classifier: Classifier | None = None


@dataclass
class Methods:
    """The methods for one task and one backbone. No test label reaches any of them."""

    task: Task
    backbone: Backbone
    seeds: Sequence[int]
    epochs: int | None
    batch_size: int | None
    learning_rates: Sequence[float]
    head: str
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
        return Run("majority", source, self.seeds[0], answers)

    def _tfidf(self, source: str) -> Run:
        examples = self.task.languages[source]
        transform = fit_tfidf([examples.texts[i] for i in examples.train])
        features = transform(examples.texts)
        c = choose_c(fit_sparse, TFIDF_GRID, features, examples, self.classes, self.seeds[0])
        model = fit_sparse(
            features[examples.train], examples.labels[examples.train], self.classes, c
        )
        answers = {
            name: model(transform([e.texts[i] for i in e.test])).argmax(axis=1)
            for name, e in self.task.targets(source)
        }
        return Run("tfidf", source, self.seeds[0], answers, f"C={c:g}")

    def _features(self, trained: bool, seed: int) -> dict[str, Any]:
        embed = self.backbone.build(trained, seed).vectors
        return {name: self.backbone.apply(embed, rows) for name, rows in self.tokens.items()}

    def _encoder_runs(self, trained: bool) -> Iterator[Run]:
        suffix = "" if trained else "_untrained"
        rates: dict[str, float] = {}
        features: dict[str, Any] = {}
        for seed in self.seeds:
            if not (trained and features):
                features = self._features(trained, seed)
            for source in self.task.sources():
                examples, own = self.task.languages[source], features[source]
                c = choose_c(fit_probe, PROBE_GRID, own, examples, self.classes, seed)
                probe = self._probe(source, own, c, examples.train)
                answers = {
                    name: probe(features[name][e.test]).argmax(axis=1)
                    for name, e in self.task.targets(source)
                }
                yield Run(f"probe{suffix}", source, seed, answers, f"C={c:g}")
                if self.epochs == 0:
                    continue
                tune = partial(self._fine_tune, source, trained, seed, own, c)
                if source not in rates:
                    rates[source] = self._choose_learning_rate(source, seed, tune)
                model = tune(examples.train, rates[source])
                answers = {
                    name: self._logits(model, name, e.test).argmax(axis=1)
                    for name, e in self.task.targets(source)
                }
                chosen = f"lr={rates[source]:g} head={self.head}"
                yield Run(f"finetune{suffix}", source, seed, answers, chosen, model)

    def _probe(self, source: str, features: Any, c: float, chosen: Indices) -> Linear:
        labels = self.task.languages[source].labels[chosen]
        return fit_probe(features[chosen], labels, self.classes, c)

    def _fine_tune(
        self,
        source: str,
        trained: bool,
        seed: int,
        features: Any,
        c: float,
        chosen: Indices,
        learning_rate: float,
    ) -> Classifier:
        encoder = self.backbone.build(trained, seed)
        if self.head == "stock":
            model = Classifier(stock_classifier(encoder, self.task.labels, seed))
        else:
            model = MeanClassifier(encoder, self._probe(source, features, c, chosen))
        rows, labels = [self.tokens[source][i] for i in chosen], self.task.languages[source].labels
        fine_tune(
            model,
            self.backbone,
            rows,
            labels[chosen],
            learning_rate=learning_rate,
            batch_size=self.batch_size,
            epochs=self.epochs,
            seed=seed,
        )
        return model

    def _logits(self, model: Classifier, language: str, chosen: Indices) -> Any:
        return self.backbone.apply(model, [self.tokens[language][i] for i in chosen])

    def _choose_learning_rate(
        self, source: str, seed: int, tune: Callable[..., Classifier]
    ) -> float:
        rates = self.learning_rates or [default_learning_rate(self.backbone.width)]
        examples = self.task.languages[source]
        kept, held = examples.selection(seed)
        if len(rates) == 1 or not len(held):
            return rates[0]
        return max(
            rates,
            key=lambda rate: dev_merit(
                self._logits(tune(kept, rate), source, held), examples.labels[held]
            ),
        )
