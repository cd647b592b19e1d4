"""Route texts to categories that are given at run time, with no training and no torch."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from nawah_lib.evaluate.calibration import ACCEPTED, conformal
from nawah_lib.evaluate.predictor import Predictor, answer_table, load_predictor
from nawah_lib.evaluate.routes import Routes, flattened, route_texts
from nawah_lib.evaluate.similarity import VIEWS, Encoded, Similarity, encode, ranks
from nawah_lib.evaluate.windows import Array, as_texts, is_blank, is_classifier, log_softmax
from nawah_lib.runs.errors import InputError, one_line_if_stopped

DEFAULTS = Path(__file__).with_name("router.json")  # `benchmarks.router_defaults` writes it.
# What a route's logit is linear in. `foreign` is the share of its texts that are in another script
# than the query, and so cannot be spelt like it. `scarcity` is 1 over their number.
FEATURES = (*VIEWS, *(f"{view}_foreign" for view in VIEWS), "foreign", "scarcity")
_PRIOR_DEVIATION = 4.0  # How far a weight is expected to lie from its default
_SINGLY, _FOLDS = 40, 10  # Beyond so many texts the folds get fewer, down to so many.
_ENOUGH = 500  # No more folds are scored once so many examples were left out.
_BATCH = 256


class Scorer:
    """The features of each route for a query, given the routes' examples and their numbers."""

    def __init__(self, examples: Sequence[Encoded], routes: Array) -> None:
        self.similarity, sizes = Similarity(examples, routes), np.bincount(routes)
        scripts = np.array([text.script for text in examples], object)
        self._foreign = {one: np.bincount(routes, scripts != one) / sizes for one in set(scripts)}
        self._all_foreign, self._scarcity = np.ones(len(sizes)), 1 / sizes

    def features(self, texts: Sequence[Encoded]) -> Array:
        """Return the (texts, routes, FEATURES) values."""
        scores, views = self.similarity.scores(texts), len(VIEWS)
        found = np.empty((len(FEATURES), *scores.shape[1:]))
        found[-2] = [self._foreign.get(text.script, self._all_foreign) for text in texts]
        found[:views], found[views:-2], found[-1] = scores, scores * found[-2], self._scarcity
        return found.transpose(1, 2, 0)


class Defaults(NamedTuple):
    """What was fitted on dev data: the features' weights, and what "none of these" is judged by.

    A text's floor is the fifth percentile of in-domain texts' highest logits. It is linear in the
    `foreign` and `scarcity` of the nearest route, and in the log of the number of routes.
    """

    weights: Array
    floors: Array  # The second row is for a text in a script that no route has.

    @classmethod
    def load(cls) -> "Defaults":
        """Read the values that ship with the encoder."""
        stored = json.loads(DEFAULTS.read_bytes())
        weights = [stored["weights"][name] for name in FEATURES]
        return cls(np.array(weights), np.array(stored["floors"]))

    def nearest(self, features: Array) -> tuple[Array, Array, Array]:
        """Return each text's highest logit, its row of `floors`, and the terms of its floor."""
        logits, terms = features @ self.weights, np.ones((len(features), 4))
        terms[:, 1:3] = features[np.arange(len(logits)), logits.argmax(axis=1), -2:]
        terms[:, 3] = np.log(logits.shape[1])
        return logits.max(axis=1), (features[..., -2].min(axis=1) == 1).astype(int), terms

    def margins(self, features: Array) -> Array:
        """Return how far each text's highest logit is above its floor."""
        logits, rows, terms = self.nearest(features)
        return logits - (terms * self.floors[rows]).sum(axis=1)


def fit_weights(cases: Sequence[tuple[Array, Array]], prior: Array, deviation: float) -> Array:
    """Return the likeliest weights under a normal prior, given features and the right routes."""
    from scipy.optimize import minimize

    def loss(weights: Array) -> tuple[float, Array]:
        gradient = (weights - prior) / deviation**2
        total = gradient @ (weights - prior) / 2
        for features, right in cases:
            each, rows = log_softmax(features @ weights), np.arange(len(right))
            total -= each[rows, right].sum()
            gradient += np.tensordot(np.exp(each), features) - features[rows, right].sum(axis=0)
        return total, gradient

    return minimize(loss, prior, jac=True, method="L-BFGS-B").x


class Router:
    """Gives each text the route whose texts it is most like, or none.

    `routes` maps each label to its texts: descriptions or examples, in any of the encoder's
    languages. The label, read as words, counts as one more. `model` is an encoder's folder, its
    ONNX export, its name on the Hub or a `Predictor`; by default it is the shipped encoder.

    The features' `weights`, which give the confidence, and each script's margin in `thresholds`,
    below which a text is rejected, are fitted by leave-one-out, or cross-validation if there
    are many, on `held_out` examples. The fewer those are, the nearer both stay to values that were
    fitted on dev data.
    """

    @one_line_if_stopped("fitting the router")
    def __init__(
        self, routes: Routes, model: str | os.PathLike[str] | Predictor | None = None
    ) -> None:
        texts, numbers = flattened(routes := route_texts(routes))
        self.labels, model = np.array(list(routes), object), model or "pretrained"
        self.encoder = model if isinstance(model, Predictor) else load_predictor(model)
        if is_classifier(self.encoder.config):
            raise InputError(
                f"{self.encoder.name}: is a classifier, whose labels are fixed. Routes need an "
                "encoder, such as `pretrained`."
            )
        self._words: dict[str, Array] = {}
        examples = encode(self.encoder, texts, self._words)
        self._scorer, self._defaults = Scorer(examples, numbers), Defaults.load()

        cases, margins = [], defaultdict(list)
        for out in _folds(numbers):
            scorer = Scorer([*compress(examples, ~out)], numbers[~out])
            features = scorer.features(left_out := [*compress(examples, out)])
            cases.append((features, numbers[out]))
            for text, margin in zip(left_out, self._defaults.margins(features), strict=True):
                margins[text.script].append(margin)
        weights = fit_weights(cases, self._defaults.weights, _PRIOR_DEVIATION)
        self.weights = dict(zip(FEATURES, weights.round(3).tolist(), strict=True))
        self.thresholds = {script: _threshold(own) for script, own in margins.items()}
        self.held_out = sum(map(len, margins.values()))

    def describe(self) -> str:
        """Say how many routes there are, and what confidence and rejection rest on."""
        fitted = f"were fitted by leaving out {self.held_out:,} examples"
        if self.held_out < 1 / (1 - ACCEPTED) - 1:
            fitted = "stay near their defaults, since there are few examples"
        return f"There are {len(self.labels):,} routes. Confidence and rejection {fitted}."

    def predict(self, texts: str | Sequence[str], *, probabilities: bool = False) -> pd.DataFrame:
        """Return each text's route, the confidence in it, whether it is rejected, and its windows.

        A rejected text has no `prediction`, only a `best_label`; a blank one has neither.
        `probabilities` adds a column `probability_LABEL` for each route.
        """
        texts = as_texts(texts, pairs=False)
        each = np.full((len(texts), len(self.labels)), np.nan)
        rejected, windows = np.zeros(len(texts), bool), np.zeros(len(texts), np.int64)
        places = np.flatnonzero([not is_blank(text) for text in texts])
        for some in (places[start : start + _BATCH] for start in range(0, len(places), _BATCH)):
            encoded = encode(self.encoder, [texts[place] for place in some], self._words)
            features = self._scorer.features(encoded)
            each[some] = np.exp(log_softmax(features @ [self.weights[name] for name in FEATURES]))
            thresholds = [self.thresholds.get(text.script, 0.0) for text in encoded]
            rejected[some] = self._defaults.margins(features) < thresholds
            windows[some] = [text.windows for text in encoded]
        names = [f"probability_{label}" for label in self.labels] if probabilities else []
        best, more = self.labels[each.argmax(axis=1)], dict(zip(names, each.T, strict=False))
        return answer_table(best, each.max(axis=1), rejected, windows, more)


def _threshold(margins: Sequence[float]) -> float:
    """Return the margin that in-domain text is above. A few examples can only lower the default."""
    found = conformal(np.sort(margins), 1 - ACCEPTED)
    return float(min(0.0, *margins)) if found is None else found


def _folds(routes: Array) -> Iterator[Array]:
    """Yield which examples to leave out: one at a time or, of many, a few from different routes.

    A route always keeps its first text, which is its name if it has one.
    """
    free = ranks(routes) > 0
    count = min(free.sum(), max(_FOLDS, _SINGLY**2 // len(routes)))
    folds = np.where(free, np.cumsum(free) % max(count, 1), count)
    for fold in range(count):
        if (folds < fold).sum() < _ENOUGH:
            yield folds == fold
