"""Scores with 95% intervals that count the test rows and the seeds: what every verdict rests on.

Turn per-row results into `Scores` with `accuracy`, `macro_f1` or `mean_loss`. Then ask for an
`Estimate` with `interval`, `difference` or `against_untrained`, and word it by its `sign` and by
whether it is `general`:

    # Losses are (seeds, chunks), and both arms ran with the same seeds.
    gap = difference(mean_loss(arm, tokens), mean_loss(base, tokens), paired=True, comparisons=4)
    print(f"{gap:+.3f}")  # -0.052 (-0.081 to -0.023)

    # Predictions are (fine-tuning seeds, rows).
    against_untrained(accuracy(truth, tuned), accuracy(truth, untrained))

The rows' variance comes from the jackknife, and the seeds' from their spread. Each gets its own
Student's t margin, and the margins add in quadrature (Banerjee's interval). Welch's interval is
narrower, but claims too much with two or three seeds.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

ERROR_RATE = 0.05
SEEDS, MAX_SEEDS = 5, 100  # Of each arm. Three miss about half of the gains that five find.
_POWER = 0.84  # So many standard errors more, and a true difference is found four times in five.

Floats = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Scores:
    """One score for each of several runs, all on the same test rows."""

    values: Floats  # (runs,)
    left_out: Floats  # (rows,): the runs' mean score without each row
    proportion: bool  # The score lies between 0 and 1.
    general: bool  # Chance in making the runs is measured, or there is none.

    @property
    def mean(self) -> float:
        """The mean over the runs."""
        return float(self.values.mean())


@dataclass(frozen=True)
class Estimate:
    """A value and its interval. `f"{estimate:.1f}"` gives `61.3 (55.0 to 67.4)`.

    If not `general`, something random was run only once. The interval then counts the test rows
    alone for it: it describes these very models, and says nothing of the method that made them.
    """

    value: float
    low: float
    high: float
    general: bool

    @property
    def sign(self) -> int:
        """1 or -1 if the whole interval lies on that side of zero; else 0: inconclusive."""
        return int(self.low > 0) - int(self.high < 0)

    def percent(self) -> "Estimate":
        """Return the same in percent, or in points."""
        return Estimate(100 * self.value, 100 * self.low, 100 * self.high, self.general)

    def columns(self, name: str) -> dict[str, float]:
        """Return a table's `name`, `name_low` and `name_high`."""
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}

    def __format__(self, spec: str) -> str:
        return f"{self.value:{spec}} ({self.low:{spec}} to {self.high:{spec}})"


def yes_or_no(signs: Sequence[int]) -> str:
    """Return the word that opens an answer, from the `sign` of each estimate that it rests on."""
    if 1 in signs:
        return "Yes" if min(signs) == 1 else "Yes, in part"
    return "No" if set(signs) == {-1} else "Inconclusive"


def _by_run(results: ArrayLike, rows: int) -> NDArray[np.generic]:
    table = np.atleast_2d(results)
    if table.ndim != 2 or table.shape[1] != rows or not table.size:
        raise ValueError(f"Expected results of shape (runs, {rows}), and got {table.shape}.")
    return table


def mean_loss(losses: ArrayLike, tokens: ArrayLike, *, random: bool = True) -> Scores:
    """Return the loss a token, from each chunk's mean loss and its number of scored `tokens`.

    `losses` is (runs, chunks), or (chunks,) for one run. `random=False` says that nothing random
    made the run, as for a majority class: then one run stands for its method.
    """
    weights = np.asarray(tokens, dtype=np.float64)
    table = _by_run(losses, len(weights))[:, weights > 0].astype(np.float64)
    weights = weights[weights > 0]
    if not len(weights):
        raise ValueError("No chunk has a scored token.")
    sums = table.mean(axis=0) * weights
    left_out = (sums.sum() - sums) / np.where(len(weights) > 1, weights.sum() - weights, 1)
    return Scores(table @ weights / weights.sum(), left_out, False, len(table) > 1 or not random)


def accuracy(truth: ArrayLike, predicted: ArrayLike, *, random: bool = True) -> Scores:
    """Return the share of right answers. `predicted` is (runs, rows), or (rows,) for one run."""
    labels = np.asarray(truth)
    right = _by_run(predicted, len(labels)) == labels
    return replace(mean_loss(right, np.ones(len(labels)), random=random), proportion=True)


def macro_f1(truth: ArrayLike, predicted: ArrayLike, *, random: bool = True) -> Scores:
    """Return F1, averaged as in scikit-learn over the labels that are true or predicted."""
    labels = np.asarray(truth)
    table = np.vstack([labels, _by_run(predicted, len(labels))])
    true, *runs = np.unique(table, return_inverse=True)[1].reshape(table.shape)
    rows = np.tile(np.arange(len(true)), 2)
    mentions = [(rows, np.concatenate([true, run]), np.tile(true == run, 2)) for run in runs]
    return f1_scores(mentions, len(true), random=random)[0]


def f1_scores(
    runs: Sequence[Sequence[NDArray[Any]]], rows: int, *, random: bool = True
) -> tuple[Scores, Scores]:
    """Return macro and micro F1 on so many rows, each with any number of labels or entities.

    A run is three arrays, with an entry for each true thing and for each predicted one: its row,
    the number of its class, and whether the other side has it too.
    """

    def by_row(row: NDArray[Any], values: NDArray[Any] | None) -> NDArray[Any]:
        """Sum values for each row, after a 0 that stands for leaving no row out."""
        return np.bincount(1 + row, values, minlength=1 + rows)

    macro, micro = [], []
    for row, label, right in runs:
        hits, seen = np.bincount(label, right), np.bincount(label)  # A class's F1 is hits / seen.
        f1 = hits / np.maximum(seen, 1)
        # Leaving a row out changes only the classes that it has.
        cells, cell = np.unique(label * rows + row, return_inverse=True)
        cell_label, cell_row = np.divmod(cells, rows)
        left = seen[cell_label] - np.bincount(cell)
        f1_left = (hits[cell_label] - np.bincount(cell, right)) / np.maximum(left, 1)
        change = f1_left - f1[cell_label]
        classes = np.count_nonzero(seen) - by_row(cell_row, left == 0)
        macro.append((f1.sum() + by_row(cell_row, change)) / np.maximum(classes, 1))
        micro.append(
            (hits.sum() - by_row(row, right)) / np.maximum(seen.sum() - by_row(row, None), 1)
        )
    first, second = (
        Scores(table[:, 0], table[:, 1:].mean(axis=0), True, len(runs) > 1 or not random)
        for table in map(np.array, (macro, micro))
    )
    return first, second


def by_model(models: Sequence[Scores]) -> Scores:
    """Make one run of each pretrained model's fine-tunes, so that pretraining seeds are counted.

    A lone model keeps its fine-tunes as the runs, and is not `general`.
    """
    if len(models) == 1:
        return replace(models[0], general=False)
    left_out = np.mean([model.left_out for model in models], axis=0)
    return Scores(np.array([model.mean for model in models]), left_out, models[0].proportion, True)


def _critical(count: int, comparisons: int) -> float:
    """Return Student's t for the mean of `count` values, with Bonferroni's correction."""
    from scipy.special import stdtrit  # `scipy.stats.t.ppf`, without that package's slow import

    return float(stdtrit(count - 1, 1 - ERROR_RATE / 2 / comparisons)) if count > 1 else math.inf


def _variance(values: Floats) -> float:
    return float(values.var(ddof=1)) if len(values) > 1 else 0.0


def _seed_margin(values: Floats, comparisons: int) -> float:
    if len(values) == 1:
        return 0.0
    return _critical(len(values), comparisons) * math.sqrt(_variance(values) / len(values))


def _jackknife(value: float, left_out: Floats) -> tuple[float, float]:
    """Return the bias of `value`, and its variance over sets of test rows."""
    rows = len(left_out)
    return (rows - 1) * (float(left_out.mean()) - value), (rows - 1) * float(left_out.var())


def interval(scores: Scores) -> Estimate:
    """Return the runs' mean score with its 95% interval."""
    value, rows = scores.mean, len(scores.left_out)
    bias, variance = _jackknife(value, scores.left_out)
    critical, seeds = _critical(rows, 1), _seed_margin(scores.values, 1)
    if rows == 1:
        ends = (0.0, 1.0) if scores.proportion else (-math.inf, math.inf)
        return Estimate(value, *ends, scores.general)
    # Macro-F1 comes out too low where labels have few rows, so the interval allows for the bias.
    centres = (min(value, value - bias), max(value, value - bias))
    if not scores.proportion:
        margin = math.hypot(critical * math.sqrt(variance), seeds)
        return Estimate(value, centres[0] - margin, centres[1] + margin, scores.general)
    # Wilson's interval, for as many coin tosses as would have this variance, holds near 0 and 1.
    tosses = value * (1 - value) / variance if 0 < value < 1 and variance > 1e-18 else rows
    pull = critical**2 / tosses
    shift = pull * (0.5 - value) / (1 + pull)
    half = math.sqrt(pull * value * (1 - value) + pull**2 / 4) / (1 + pull)
    low = centres[0] - math.hypot(half - shift, seeds)
    high = centres[1] + math.hypot(half + shift, seeds)
    return Estimate(value, max(low, 0.0), min(high, 1.0), scores.general)


def difference(
    first: Scores, second: Scores, *, paired: bool = False, comparisons: int = 1
) -> Estimate:
    """Return `first` minus `second`, which were scored on the same rows in the same order.

    `paired` says that run i of each had the same seed. `comparisons` is the number of differences
    that one verdict reads: each interval widens, so that all of them hold together at 95%.
    """
    if not paired or len(first.values) == 1 or len(second.values) == 1:
        seeds = math.hypot(*(_seed_margin(one.values, comparisons) for one in (first, second)))
    elif len(first.values) == len(second.values):
        seeds = _seed_margin(first.values - second.values, comparisons)
    else:
        raise ValueError(f"{len(first.values)} runs and {len(second.values)} cannot be paired.")
    rows, general = len(first.left_out), first.general and second.general
    if rows != len(second.left_out):
        raise ValueError(f"Scores on {rows} rows and on {len(second.left_out)} cannot be paired.")
    value = first.mean - second.mean
    if rows == 1:
        return Estimate(value, -math.inf, math.inf, general)
    bias, variance = _jackknife(value, first.left_out - second.left_out)
    if first.proportion:
        variance += 2 / rows**2  # One more row won by each side, or four rows would be a finding
    margin = math.hypot(_critical(rows, comparisons) * math.sqrt(variance), seeds)
    low, high = min(value, value - bias) - margin, max(value, value - bias) + margin
    limit = 1.0 if first.proportion else math.inf
    return Estimate(value, max(low, -limit), min(high, limit), general)


def needed_to_settle(first: Scores, second: Scores, comparisons: int = 1) -> tuple[float, float]:
    """Return how many paired seeds would show a difference like this, four times in five.

    The second number is how many times as many test rows it would take; 1 if these will do. Both
    are rough, since they trust the difference and the spread that a few runs gave. They are
    infinite where it would take over `MAX_SEEDS` seeds.
    """
    gaps = first.values - second.values
    size, deviation = abs(float(gaps.mean())), math.sqrt(_variance(gaps))
    # With the seeds' spread taken away, the interval's near end leaves the rows' margin.
    steady = replace(first, values=second.values + gaps.mean())
    ends = difference(steady, second, paired=True, comparisons=comparisons)
    rows = max(ends.high - ends.value, ends.value - ends.low)
    if size and math.isfinite(rows):
        # Where seeds alone cannot settle it, the rows get half of the variance that is allowed.
        for times in (1, math.ceil(2 * (rows / size) ** 2) or 1):
            for seeds in range(len(gaps) + (times == 1), MAX_SEEDS + 1):
                error = deviation / math.sqrt(seeds)
                margin = math.hypot(rows / math.sqrt(times), _critical(seeds, comparisons) * error)
                if margin + _POWER * error < size:
                    return seeds, times
    return math.inf, math.inf


def untrained_runs(seeds: int) -> int:
    """Return how many untrained models to set against a model that is scored with `seeds` seeds.

    It takes 15 to know their spread well enough to find a gain of three deviations four times in
    five. Fewer than five seeds ask for a quick look, which finds only larger gains.
    """
    return seeds if seeds < 5 else max(seeds, 15)


def against_untrained(model: Scores, untrained: Scores, *, comparisons: int = 1) -> Estimate:
    """Return one model's gain over untrained ones, of which each run has its own random weights.

    A model that was never pretrained can have lucky weights, and all its runs share that luck, so
    their mean may stray as far as a single untrained run. Hence the interval is never narrower than
    the prediction interval for one more such run. It is `general` given several untrained models,
    and even then speaks of this one model alone.
    """
    count = len(untrained.values)
    luck = _seed_margin(untrained.values, comparisons) * math.sqrt(count + 1)
    gain = difference(model, untrained, comparisons=comparisons)
    limit = 1.0 if model.proportion else math.inf
    low, high = max(gain.value - luck, -limit), min(gain.value + luck, limit)
    return Estimate(gain.value, min(gain.low, low), max(gain.high, high), count > 1)
