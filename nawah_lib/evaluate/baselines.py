"""The methods that need no encoder, and retrieval by any vectors."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import pairwise_distances_argmin

from nawah_lib.evaluate.kinds import Array
from nawah_lib.evaluate.linear import TFIDF_C, fit_sparse, tfidf_features
from nawah_lib.evaluate.tasks import Indices
from nawah_lib.evaluate.units import Answers, Units


def majority(units: Units, source: str) -> Answers:
    """Answer with the commonest training label; in tagging, with each word's commonest tag."""

    def names(chosen: Indices) -> list[str]:
        return [name for i in chosen for name in units.kind.units(units.texts[i])]

    train, seen = units.task.training(source).train, defaultdict(list)
    values, numbers = np.unique(units.targets[units.of(train)], axis=0, return_inverse=True)
    for name, number in zip(names(train), numbers.ravel(), strict=True):
        seen[name].append(number)
    commonest = {name: np.bincount(own).argmax() for name, own in seen.items()}
    usual, answers = np.bincount(numbers.ravel()).argmax(), {}
    for target, examples in units.task.targets(source):
        decided = values[[commonest.get(name, usual) for name in names(examples.test)]]
        answers[target] = {"prediction": units.written(decided, examples.test)}
    return answers


def tfidf(units: Units, source: str) -> Answers:
    """Answer with a linear SVM on TF-IDF."""
    examples = units.task.training(source)
    features = tfidf_features(units.kind, [units.texts[i] for i in examples.train], units.texts)
    train = units.of(examples.train)
    head = fit_sparse(features[train], units.targets[train], units.classes, TFIDF_C)

    def model(chosen: Indices) -> Array:
        return head(features[units.of(chosen)])

    return units.answers(source, model, units.calibrate(model, source, examples.dev))


def by_language(units: Units, source: str, models: Mapping[str, Answers]) -> Answers:
    """Give each test to its language's model, or else to that which saw most of its words."""

    def words(chosen: Indices) -> list[str]:
        return [word for i in chosen for word in units.texts[i].split()]

    seen, answers = {name: set(words(units.task.languages[name].train)) for name in models}, {}
    for target, examples in units.task.targets(source):
        fit = {
            name: (name == target, sum(word in seen[name] for word in words(examples.test)))
            for name in models
            if target in models[name]
        }
        answers[target] = models[max(fit, key=fit.__getitem__)][target]
    return answers


def retrieve(units: Units, source: str, vectors: Any = None) -> Answers:
    """Answer each sentence with its nearest in another language, by `vectors` or else TF-IDF."""
    if vectors is None:
        vectors = TfidfVectorizer(
            analyzer="char_wb", ngram_range=(1, 4), sublinear_tf=True, strip_accents="unicode"
        ).fit_transform(units.texts)
    queries, answers = vectors[units.task.languages[source].test], {}
    for target, examples in units.task.targets(source):
        nearest = pairwise_distances_argmin(queries, vectors[examples.test], metric="cosine")
        found = examples.test[nearest]
        answers[target] = {"prediction": units.written(units.targets[found], found)}
    return answers
