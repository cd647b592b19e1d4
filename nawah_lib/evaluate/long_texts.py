"""A task's examples as one backbone's windows, and the way in which their outputs are combined."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from nawah_lib.evaluate.calibration import DEV, Calibration
from nawah_lib.evaluate.encoder import Backbone
from nawah_lib.evaluate.kinds import PAIR, Array
from nawah_lib.evaluate.tasks import Indices
from nawah_lib.evaluate.units import Model, Units, is_clearly_above
from nawah_lib.evaluate.windows import Window, Windowing, fragments
from nawah_lib.tokenizer.folder import warn_of_unknown

_FRAGMENTS = 300


class TaskWindows:
    """A task's windows. `saving` says that long texts may come later, even if it has none."""

    def __init__(self, units: Units, backbone: Backbone, saving: bool) -> None:
        self.units, self.backbone, self.saving = units, backbone, saving
        self.task, self.kind, self.texts = units.task, units.kind, units.texts

    @cached_property
    def inputs(self) -> Sequence[Any]:
        """Each example's text, or pair of texts."""
        is_pair = len(self.task.rows[0].columns) == 2
        return [tuple(text.split(PAIR)) for text in self.texts] if is_pair else self.texts

    @cached_property
    def usual(self) -> Windowing:
        """Windows that are as long as the training texts, and the usual way to combine them."""
        splitter = self.backbone.splitter(not isinstance(self.inputs[0], str))
        train = (self.inputs[i] for own in self.task.languages.values() for i in own.train)
        lengths = [] if self.kind.tags else [list(map(len, own)) for own in splitter.sides(train)]
        how = Windowing.fitting(self.backbone.max_length - splitter.marks, lengths)
        return replace(how, combine="max" if self.units.multi_label else "adaptive")

    @cached_property
    def tokens(self) -> list[list[Window]]:
        """Each example's windows and then, if long texts are expected, each source's fragments."""
        tokens = self.backbone.windows(self.inputs, self.kind.tags, self.usual)
        ids = np.concatenate([window.ids for own in tokens for window in own])
        unknown = float(np.mean(ids == self.backbone.tokenizer.unk_token_id))
        warn_of_unknown(f"{self.backbone.name} on {self.task.name}", unknown)
        if self.kind.name == "single" and (self.saving or max(map(len, tokens)) > 1):
            for source in self.task.sources():
                parts = fragments([self.texts[i] for i in self._fragmented(source)])
                tokens.append([own[0] for own in self.backbone.windows(parts, how=self.usual)])
        return tokens

    def _fragmented(self, source: str) -> Indices:
        train = self.task.training(source).train
        return np.random.default_rng(0).permutation(train)[:_FRAGMENTS]

    @cached_property
    def starts(self) -> Indices:
        """Where each of `tokens` starts among the encoder's outputs."""
        return self.units.starts if self.kind.tags else np.cumsum([0, *map(len, self.tokens)])

    @cached_property
    def is_long(self) -> Array:
        """Whether each example has several outputs for its one unit."""
        return np.diff(self.starts)[: len(self.texts)] > np.diff(self.units.starts)

    def of(self, chosen: Indices) -> list[Window]:
        """Return the windows of some examples."""
        return [window for i in chosen for window in self.tokens[i]]

    def through(self, module: Any) -> Model:
        """Return what gives a module's output for each window, or tagged word, of some examples."""
        return lambda chosen: self.backbone.apply(module, self.of(chosen))

    def means(self, outputs: Array) -> Array:
        """Return a vector for each unit, given all outputs: for a text, its windows' mean."""
        starts = self.starts[: len(self.texts) + 1]
        if not self.is_long.any():
            return outputs[: starts[-1]]
        sums = np.add.reduceat(outputs[: starts[-1]], starts[:-1])
        return sums / np.diff(starts).astype(sums.dtype)[:, None]

    def combining(self, windows: Model, how: Windowing, temperature: float = 1.0) -> Model:
        """Return the model of whole texts. It combines calibrated logits, as a saved one does."""

        def model(chosen: Indices) -> Array:
            if not self.is_long[chosen].any():
                return windows(chosen)
            ends = np.cumsum(np.diff(self.starts)[chosen])[:-1]
            parts = np.split(windows(chosen) / temperature, ends)
            return temperature * np.stack(list(map(how.combined, parts)))

        return model

    def calibrate(
        self, windows: Model, how: Windowing, source: str, held: Indices, on: str = DEV
    ) -> Calibration:
        """Fit the temperature, and then the thresholds on the windows as they combine at it."""
        fitted = self.units.calibrate(self.combining(windows, how), source, held, on)
        if not self.is_long[held].any():
            return fitted
        model = self.combining(windows, how, fitted.temperature)
        return self.units.calibrate(model, source, held, on, fitted.temperature)

    def choose(self, windows: Model, source: str, seed: int) -> Windowing:
        """Combine in the usual way, unless another is clearly better on long held-out texts."""
        how, held = self.usual, self.task.training(source).selection(seed)[1]
        if len(self.tokens) > len(self.texts):
            logits = windows(np.array([len(self.texts) + self.task.sources().index(source)]))
            how = how.with_ordinary(logits, self.units.targets[self._fragmented(source)])
        if not len(long := held[self.is_long[held]]):
            return how
        others = ["mean"] if self.units.multi_label else ["surest", "mean"]
        logits, ways = windows(long), [how, *(replace(self.usual, combine=way) for way in others)]
        scores = [self.units.validate(self.combining(lambda _: logits, w), long)[0] for w in ways]
        best = int(np.argmax(scores))
        return ways[best] if is_clearly_above(scores[best], scores[0], len(long)) else how

    def score(self, windows: Model, source: str, seed: int, held: Indices) -> tuple[float, float]:
        """Return the validation score of a model of windows, combined in the way that suits it."""
        how = self.choose(windows, source, seed) if self.is_long[held].any() else self.usual
        return self.units.validate(self.combining(windows, how), held)
