"""Score a `Router` that has a few of a task's examples, beside TF-IDF with the same texts."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.preprocessing import normalize

from nawah_lib.evaluate.linear import TFIDF_C, fit_sparse, fit_tfidf
from nawah_lib.evaluate.methods import Result, Run
from nawah_lib.evaluate.predictor import Predictor
from nawah_lib.evaluate.router import Router
from nawah_lib.evaluate.routes import flattened, route_texts
from nawah_lib.evaluate.tasks import Task
from nawah_lib.runs.errors import InputError

Columns = dict[str, list[Any]]  # Each text's `prediction`, and its `confidence` if there is one


def tfidf_svm(routes: Mapping[str, list[str]]) -> Callable[[Sequence[str]], Columns]:
    """Return the baseline of classifiers: a linear SVM on words, pairs and character n-grams."""
    texts, numbers = flattened(routes)
    transform = fit_tfidf(texts)
    head = fit_sparse(transform(texts), numbers, len(routes), TFIDF_C)
    return lambda new: _likeliest(routes, head(transform(new)))


def tfidf_mean(routes: Mapping[str, list[str]]) -> Callable[[Sequence[str]], Columns]:
    """Return the cosine with each route's mean, in TF-IDF of character 2- to 5-grams."""
    texts, numbers = flattened(routes)
    ngrams = TfidfVectorizer(
        analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True, strip_accents="unicode"
    )
    means = normalize((np.arange(len(routes))[:, None] == numbers) @ ngrams.fit_transform(texts))
    return lambda new: _likeliest(routes, ngrams.transform(new) @ means.T)


def _likeliest(routes: Mapping[str, list[str]], scores: Any) -> Columns:
    return {"prediction": np.array(list(routes), object)[scores.argmax(axis=1)].tolist()}


@dataclass
class FewShots:
    """The runs of one task. A seed draws the examples, and each method gets the same ones."""

    task: Task
    encoder: Predictor
    shots: int  # Examples of each label in each language, or all that it has
    seeds: range

    def __post_init__(self) -> None:
        try:
            if self.task.kind.name != "single":
                raise InputError("shots needs one label for each single text. Leave shots out.")
            for source in self.task.sources():
                self.routes(source, 0)
        except InputError as error:
            raise InputError(f"{self.task.rows[0].file}: {error}") from None

    def runs(self) -> list[Run]:
        """List the runs. With names alone, nothing is drawn."""
        seeds, methods = self.seeds[: None if self.shots else 1], ("tfidf", "tfidf_mean", "router")
        return [Run(m, one, seed) for seed in seeds for one in self.task.sources() for m in methods]

    def _drawn(self, source: str, seed: int) -> list[int]:
        examples, seen, drawn = self.task.training(source), Counter[tuple[str, int]](), []
        for i in np.random.default_rng(seed).permutation(examples.train):
            seen[key := (self.task.rows[i].language, int(examples.labels[i]))] += 1
            drawn += [i] * (seen[key] <= self.shots)
        return drawn

    def routes(self, source: str, seed: int) -> dict[str, list[str]]:
        """Return the texts of each label that a source's training split has, its name first."""
        known = sorted(self.task.labels_in(self.task.training(source).train))
        routes: dict[str, list[str]] = {self.task.labels[label]: [] for label in known}
        for i in self._drawn(source, seed):
            routes[self.task.written(i)].append(self.task.rows[i].text)
        return route_texts(routes)

    def facts(self, run: Run) -> dict[str, Any]:
        """Return the columns of downstream.csv that describe a run."""
        return {"train_examples": len(self._drawn(run.source, run.seed))}

    def result(self, run: Run) -> Result:
        """Return a run's answers. The router's are its best labels, whether rejected or not."""
        build = {"tfidf": tfidf_svm, "tfidf_mean": tfidf_mean, "router": self._router}[run.method]
        model, tests = build(self.routes(run.source, run.seed)), self.task.targets(run.source)
        answers = {name: model([own.texts[i] for i in own.test]) for name, own in tests}
        return answers, f"shots={self.shots}"

    def _router(self, routes: Mapping[str, list[str]]) -> Callable[[Sequence[str]], Columns]:
        router = Router(routes, self.encoder)

        def model(texts: Sequence[str]) -> Columns:
            found = router.predict(texts)
            return {"prediction": [*found.best_label], "confidence": [*found.confidence.round(6)]}

        return model
