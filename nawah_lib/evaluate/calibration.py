"""Fit on held-out examples what logits mean: confidence, "none of these", and a guard's alarms."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

CALIBRATION_KEY = "nawah_calibration"  # In a classifier's config.json
FORMAT_VERSION = 1
DEV = "the dev split"
ACCEPTED = 0.95  # The share of in-domain text that is not rejected
FALSE_ALARM_RATES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2)
GUARD_LABELS = 20  # A classifier with more gets no operating points.
# A false-alarm rate, as text -> the `threshold` that a label's probability must pass, and `recall`
OperatingPoints = dict[str, dict[str, float]]


@dataclass(frozen=True)
class Calibration:
    """A temperature for the logits, and the energy score below which a text is rejected."""

    temperature: float = 1.0
    threshold: float = 0.0
    multi_label: bool = False
    examples: int = 0  # That both were fitted on
    on: str = ""  # Where those came from
    operating_points: tuple[OperatingPoints, ...] = ()  # Of each label

    def log_probabilities(self, logits: NDArray[Any]) -> NDArray[np.float64]:
        """Return (texts, labels) or, with several labels a text, (texts, labels, no and yes)."""
        scaled = np.asarray(logits, np.float64) / self.temperature
        if self.multi_label:
            scaled = np.stack([np.zeros_like(scaled), scaled], axis=-1)
        return scaled - np.logaddexp.reduce(scaled, axis=-1, keepdims=True)

    def probabilities(self, logits: NDArray[Any]) -> NDArray[np.float64]:
        """Return the (texts, labels) probability that a text has a label."""
        each = np.exp(self.log_probabilities(logits))
        return each[..., 1] if self.multi_label else each

    def energy(self, logits: NDArray[Any]) -> NDArray[np.float64]:
        """Return each text's energy score, which is low if it is like no label's examples.

        Confidence is also low for a text between two labels, so it finds less out-of-domain text.
        This is the centred logits' log-sum-exp or, with several labels, the sum of their softplus.
        """
        each = self.log_probabilities(logits)
        return -each[..., 0].sum(axis=1) if self.multi_label else -each.mean(axis=1)

    def judge(self, logits: NDArray[Any]) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
        """Return the probability that each text's answer is right, and whether it is rejected."""
        likeliest = self.log_probabilities(logits).max(axis=-1)
        confidence = np.exp(likeliest.sum(axis=1) if self.multi_label else likeliest)
        return confidence, self.energy(logits) < self.threshold


def calibrate(
    logits: NDArray[Any], truth: NDArray[Any], on: str = DEV, temperature: float | None = None
) -> Calibration:
    """Fit a calibration on examples that the model was neither trained nor will be tested on.

    `truth` holds label numbers or, with several labels a text, a 0 or 1 for each logit. Given a
    `temperature`, only the thresholds are fitted.
    """
    from scipy.optimize import minimize_scalar

    truth, count, multi_label = np.asarray(truth, np.int64), len(truth), np.ndim(truth) == 2
    if not count:
        return Calibration(multi_label=multi_label)
    # Label smoothing, as in Platt's scaling: a few right answers are no ground for certainty.
    smoothing = 1 / (truth.size + 2)

    def loss(log_temperature: float) -> float:
        trial = Calibration(np.exp(log_temperature), multi_label=multi_label)
        each = trial.log_probabilities(logits)
        right = np.take_along_axis(each, truth[..., None], axis=-1)
        return -(1 - smoothing) * right.mean() - smoothing * each.mean()

    if temperature is None:
        temperature = float(np.exp(minimize_scalar(loss, bounds=(-5, 5), method="bounded").x))
    fitted = Calibration(temperature, 0.0, multi_label, count, on)
    lowest = conformal(np.sort(fitted.energy(logits)), 1 - ACCEPTED)
    fitted, each = replace(fitted, threshold=lowest or 0.0), fitted.probabilities(logits).T
    if len(each) > GUARD_LABELS:
        return fitted
    has = truth.T > 0 if multi_label else truth == np.arange(len(each))[:, None]
    return replace(fitted, operating_points=tuple(map(_operating_points, each, has)))


def conformal(ordered: NDArray[np.float64], rate: float) -> float | None:
    """Return the score that a new text precedes with a probability of `rate` at most, if any."""
    rank = int(rate * (len(ordered) + 1))
    return float(ordered[rank - 1]) if rank else None


def _operating_points(probability: NDArray[np.float64], has: NDArray[np.bool_]) -> OperatingPoints:
    """Return one label's threshold at each rate that the examples without it are enough for."""
    others = np.sort(probability[~has])[::-1]
    return {
        str(rate): {"threshold": cut, "recall": round(float(np.mean(probability[has] > cut)), 4)}
        for rate in FALSE_ALARM_RATES
        if has.any() and (cut := conformal(others, rate)) is not None
    }
