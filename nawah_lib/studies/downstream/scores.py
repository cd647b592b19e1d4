"""Accuracy and macro-F1, with bootstrap intervals over test examples and seeds."""

import numpy as np
from numpy.typing import NDArray

Labels = NDArray[np.int64]
RESAMPLES = 2000


def accuracy(truth: Labels, predicted: Labels) -> float:
    """Return the share of right answers."""
    return float(np.mean(truth == predicted))


def _metrics(truth: Labels, runs: Labels, weights: NDArray[np.float64]) -> NDArray[np.float64]:
    """Score `runs` (seeds, examples) under each row of `weights`: (2, draws, seeds)."""
    # As in scikit-learn, F1 is averaged over the classes that are either true or predicted.
    classes = np.arange(max(truth.max(), runs.max()) + 1)
    is_true = truth[:, None] == classes
    support = weights @ is_true  # (draws, classes)
    scores = []
    for run in runs:
        is_chosen = run[:, None] == classes
        hits = weights @ (is_true & is_chosen)
        seen = support + weights @ is_chosen
        f1 = (2 * hits / np.maximum(seen, 1)).sum(axis=1) / (seen > 0).sum(axis=1)
        scores.append([hits.sum(axis=1) / len(truth), f1])
    return np.stack(scores, axis=-1)


def _bootstrap(truth: Labels, runs: Labels, seed: int) -> NDArray[np.float64]:
    """Return (2, RESAMPLES) scores. One seed draws the same examples for every method."""
    examples, seeds = np.random.default_rng(seed).spawn(2)
    size, count, block = len(truth), len(runs), 100
    parts = []
    for _ in range(RESAMPLES // block):
        drawn = examples.integers(size, size=(block, size))
        weights = np.array([np.bincount(row, minlength=size) for row in drawn], dtype=np.float64)
        shares = seeds.multinomial(count, np.full(count, 1 / count), size=block) / count
        parts.append((_metrics(truth, runs, weights) * shares).sum(axis=-1))
    return np.concatenate(parts, axis=1)


def _interval(name: str, value: float, draws: NDArray[np.float64]) -> dict[str, float]:
    low, high = np.quantile(draws, [0.025, 0.975])
    return {name: float(value), f"{name}_low": float(low), f"{name}_high": float(high)}


def summarise(
    truth: Labels, runs: Labels, seed: int, untrained: Labels | None = None
) -> dict[str, float]:
    """Return the mean scores of `runs` (seeds, examples), each with its 95% interval.

    Given the `untrained` model's runs, add the gain in accuracy over them. Its interval is paired:
    both sides are scored on the same resampled examples.
    """
    by_seed = _metrics(truth, runs, np.ones((1, len(truth))))[:, 0]
    draws = _bootstrap(truth, runs, seed)
    summary = _interval("accuracy", by_seed[0].mean(), draws[0])
    summary |= _interval("macro_f1", by_seed[1].mean(), draws[1])
    if untrained is not None:
        gain = summary["accuracy"] - accuracy(truth, untrained)
        summary |= _interval("gain", gain, draws[0] - _bootstrap(truth, untrained, seed)[0])
    return summary
