"""Linear classifiers: the probe on an encoder's vectors, and the TF-IDF baseline."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_matrix, hstack
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer, TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

from nawah_lib.evaluate.kinds import PAIR, Kind
from nawah_lib.evaluate.tasks import Indices

# Values of scikit-learn's C, the inverse of the penalty on the weights.
PROBE_GRID = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 10.0)
TFIDF_C = 0.5  # A search gains less than a dev split's noise.
_NEVER = -30.0  # The logit of a label that training did not have
_MAX_FEATURES = 500_000


@dataclass(frozen=True)
class Linear:
    """Logits for all of a task's labels."""

    weight: NDArray[np.float64]  # (labels, features)
    bias: NDArray[np.float64]

    def __call__(self, features: Any) -> NDArray[np.float64]:
        return features @ self.weight.T + self.bias


def _fitted(model: Any, features: Any, labels: Indices, classes: int) -> Linear:
    """Fit a linear model of scikit-learn to classes, or to a (texts, labels) matrix of 0 and 1."""
    # In this order a sparse matrix multiplies the weights without copying them.
    weight, bias = np.zeros((classes, features.shape[1]), order="F"), np.full(classes, _NEVER)
    if labels.ndim == 2:
        for label, column in enumerate(labels.T):
            one = _fitted(model, features, column.astype(np.int64), 2)
            weight[label], bias[label] = one.weight[1] - one.weight[0], one.bias[1] - one.bias[0]
    elif len(known := np.unique(labels)) == 1:
        bias[known] = 0.0
    else:
        # At the weakest penalties separable data never converges, and dev judges the result.
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model.fit(features, labels)
        # With two labels scikit-learn gives one row, the second label's lead over the first.
        sign = np.array([-0.5, 0.5]) if len(known) == 2 else np.ones(1)
        weight[known], bias[known] = sign[:, None] * model.coef_, sign * model.intercept_
    return Linear(weight, bias)


def fit_probe(features: Any, labels: Indices, classes: int, c: float) -> Linear:
    """Fit logistic regression to standardised features; the result takes the raw ones."""
    scaler = StandardScaler()
    scaled = scaler.fit_transform(features.astype(np.float64)).astype(np.float32)
    model = _fitted(LogisticRegression(C=c, max_iter=300), scaled, labels, classes)
    weight = np.ascontiguousarray(model.weight / scaler.scale_)
    return Linear(weight, model.bias - weight @ scaler.mean_)


def fit_sparse(features: Any, labels: Indices, classes: int, c: float) -> Linear:
    """Fit a linear SVM for each label. In the dual, its time is in proportion to the texts."""
    return _fitted(LinearSVC(C=c, dual=True, tol=0.1, random_state=0), features, labels, classes)


def fit_tfidf(texts: Sequence[str]) -> Callable[[Sequence[str]], Any]:
    """Learn TF-IDF of words, their pairs and their 2 to 5 letter pieces; return what applies it.

    The pieces let the baseline see through Arabic's clitics. Vowel marks are dropped, because
    they would split a word.
    """
    common = {"strip_accents": "unicode", "max_features": _MAX_FEATURES}
    words = TfidfVectorizer(
        token_pattern=r"\w+|[^\w\s]", ngram_range=(1, 2), sublinear_tf=True, **common
    ).fit(texts)
    pieces = CountVectorizer(analyzer="char_wb", ngram_range=(2, 5), **common)

    def count(some: Sequence[str], segment: Callable[[Any], Any]) -> Any:
        # Segmenting is the slow part, so each distinct word is segmented once.
        distinct = CountVectorizer(analyzer=lambda text: text.split() or [""])
        return distinct.fit_transform(some) @ segment(distinct.get_feature_names_out())

    weights = TfidfTransformer(sublinear_tf=True).fit(count(texts, pieces.fit_transform))
    return lambda new: hstack(
        [words.transform(new), weights.transform(count(new, pieces.transform))], format="csr"
    )


def tfidf_features(kind: Kind, train: Sequence[str], texts: Sequence[str]) -> Any:
    """Return the baseline's features of each unit of `texts`, as learnt from `train`."""
    if kind.tags:  # A word, its case and its two neighbours
        transform = fit_tfidf([word for text in train for word in kind.units(text)])
        # An empty word lies before and after each sentence.
        running = ["", *(word for text in texts for word in [*kind.units(text), ""])]
        words, numbers = np.unique(np.array(running, object), return_inverse=True)
        shapes = [[w[:1].isupper(), w.isupper(), w[:1].isdigit(), not w] for w in words]
        own = hstack([transform(list(words)), csr_matrix(shapes, dtype=float)], format="csr")
        at = np.flatnonzero(numbers)
        parts = [own[numbers[at]], own[numbers[at - 1]] / 2, own[numbers[at + 1]] / 2]
    elif kind.name == "pair":  # A linear model cannot compare the two sides unless its features do.
        transform = fit_tfidf([side for text in train for side in text.split(PAIR)])
        first, second = map(transform, zip(*(text.split(PAIR) for text in texts), strict=True))
        both = first.multiply(second)
        parts = [first, second, both.sqrt(), abs(first - second), csr_matrix(both.sum(axis=1))]
    else:
        return fit_tfidf(train)(texts)
    return hstack(parts, format="csr")
