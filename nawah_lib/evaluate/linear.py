"""Linear classifiers: the probe on an encoder's vectors, and the TF-IDF baseline."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import hstack
from scipy.special import log_softmax
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from nawah_lib.evaluate.tasks import Examples, Indices

# Values of scikit-learn's C, the inverse of the penalty on the weights.
PROBE_GRID = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 10.0)
TFIDF_GRID = (1.0, 10.0, 100.0, 1000.0)
_NEVER = -30.0  # The logit of a label that training did not have


@dataclass(frozen=True)
class Linear:
    """Logits for all of a task's labels."""

    weight: NDArray[np.float64]  # (labels, features)
    bias: NDArray[np.float64]

    def __call__(self, features: Any) -> NDArray[np.float64]:
        return features @ self.weight.T + self.bias


Fit = Callable[[Any, Indices, int, float], Linear]


def _fitted(model: LogisticRegression, features: Any, labels: Indices) -> LogisticRegression:
    # At the weakest penalties separable data never converges, and dev judges the result anyway.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return model.fit(features, labels)


def fit_probe(features: Any, labels: Indices, classes: int, c: float) -> Linear:
    """Fit multinomial regression to standardised features; the result takes the raw ones."""
    scaler = StandardScaler()
    scaled = scaler.fit_transform(features.astype(np.float64))
    model = _fitted(LogisticRegression(C=c, max_iter=300), scaled, labels)
    weight, bias = np.zeros((classes, features.shape[1])), np.full(classes, _NEVER)
    # With two labels scikit-learn gives one row, the second label's lead over the first.
    sign = np.array([-0.5, 0.5]) if len(model.classes_) == 2 else np.ones(1)
    weight[model.classes_] = sign[:, None] * model.coef_ / scaler.scale_
    bias[model.classes_] = sign * model.intercept_ - weight[model.classes_] @ scaler.mean_
    return Linear(weight, bias)


def fit_sparse(features: Any, labels: Indices, classes: int, c: float) -> Linear:
    """Fit each label against the rest, in the dual: there are far more features than texts."""
    weight, bias = np.zeros((classes, features.shape[1])), np.full(classes, _NEVER)
    for label in np.unique(labels):
        model = LogisticRegression(C=c, solver="liblinear", dual=True, random_state=0)
        _fitted(model, features, (labels == label).astype(np.int64))
        weight[label], bias[label] = model.coef_[0], model.intercept_[0]
    return Linear(weight, bias)


def choose_c(
    fit: Fit, grid: Sequence[float], features: Any, examples: Examples, classes: int, seed: int
) -> float:
    """Return the C with the best dev accuracy; the dev loss decides between equals."""
    kept, held = examples.selection(seed)
    if not len(held) or len(np.unique(examples.labels[kept])) < 2:
        return grid[len(grid) // 2]

    def merit(c: float) -> tuple[float, float]:
        model = fit(features[kept], examples.labels[kept], classes, c)
        return dev_merit(model(features[held]), examples.labels[held])

    return max(grid, key=merit)


def dev_merit(logits: NDArray[Any], truth: Indices) -> tuple[float, float]:
    """Return accuracy and mean log-likelihood, to be compared in that order."""
    likelihood = log_softmax(logits, axis=1)[np.arange(len(truth)), truth]
    return float(np.mean(logits.argmax(axis=1) == truth)), float(likelihood.mean())


def fit_tfidf(texts: Sequence[str]) -> Callable[[Sequence[str]], Any]:
    """Learn TF-IDF of words and of their 2 to 5 letter pieces, and return what applies it.

    The pieces let the baseline see through Arabic's clitics. Vowel marks are dropped, because
    they would cut a word apart.
    """
    common = {"sublinear_tf": True, "strip_accents": "unicode", "max_features": 500_000}
    parts = [
        TfidfVectorizer(token_pattern=r"\w+|[^\w\s]", **common).fit(texts),
        TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), **common).fit(texts),
    ]
    return lambda new: hstack([part.transform(new) for part in parts], format="csr")
