"""Cut each language's tokens into chunks, mix them, and put them in one fixed order."""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from nawah_lib.runs.errors import InputError, nearest

Share = float | Mapping[str, float] | None


class TooFewChunksError(InputError):
    """The bins do not fill one step."""


class TokenSource(Protocol):
    """A flat run of token ids."""

    def __len__(self) -> int: ...

    def read(self, start: int, count: int) -> NDArray: ...


def language_weights(languages: Sequence[str], share: Share) -> list[Fraction]:
    """Return each language's weight. A number is the first one's share; None means equal shares."""
    if share is None or share == {} or len(languages) == 1 and not isinstance(share, Mapping):
        return [Fraction(1)] * len(languages)
    # Through its text, 0.1 is exactly a tenth, so that floor() lands where people expect.
    if not isinstance(share, Mapping):
        first, others = Fraction(str(share)), len(languages) - 1
        return [first, *[(1 - first) / others] * others]
    if unknown := [name for name in share if name not in languages]:
        raise InputError(
            f"Parameter share names {unknown[0]!r}, which has no bins. "
            f"{nearest(unknown[0], languages)}"
        )
    if missing := [name for name in languages if name not in share]:
        raise InputError(f"Parameter share leaves out {missing[0]!r}. Give it a share, or 0.")
    return [Fraction(str(share[name])) for name in languages]


def mix(available: Sequence[int], weights: Sequence[Fraction]) -> list[int]:
    """Say how many chunks each language gives: the scarcest all it has, the others their share."""
    unit = min(count / weight for count, weight in zip(available, weights, strict=True) if weight)
    return [int(unit * weight) for weight in weights]


class ChunkStream:
    """An endless, seeded order of chunks. Any place in it can be read at once.

    Chunks are numbered language by language. The last `holdout` of their permutation are held
    out, and the rest is the training order.
    """

    def __init__(
        self,
        sources: Mapping[str, TokenSource],
        length: int,
        *,
        share: Share = None,
        holdout: int = 0,
        seed: int = 1234,
    ) -> None:
        self.languages, self.length = list(sources), length
        self._sources = list(sources.values())
        available = [len(source) // length for source in self._sources]
        counts = mix(available, language_weights(self.languages, share))
        self.counts = dict(zip(self.languages, counts, strict=True))
        self._starts = np.cumsum([0, *counts])
        total = int(self._starts[-1])
        if total <= holdout:
            sizes = ", ".join(f"{name}: {len(one):,} tokens" for name, one in sources.items())
            raise TooFewChunksError(
                f"No chunk is left to train on: the bins ({sizes}) mix into {total:,} chunks "
                f"of {length:,}, and holdout_chunks is {holdout:,}. Lower seq_len or "
                "holdout_chunks, or give more text."
            )
        order = np.random.default_rng(seed).permutation(total)
        self.training, self.held_out = order[: total - holdout], order[total - holdout :]

    def language_of(self, chunks: NDArray[np.int64]) -> NDArray[np.intp]:
        """Return the number of each chunk's language."""
        return np.searchsorted(self._starts, chunks, side="right") - 1

    def read(self, chunks: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the tokens of some chunks, as [chunks, length]."""
        tokens = np.empty((len(chunks), self.length), np.int64)
        for row, (chunk, language) in enumerate(zip(chunks, self.language_of(chunks), strict=True)):
            start = int(chunk - self._starts[language]) * self.length
            tokens[row] = self._sources[language].read(start, self.length)
        return tokens

    def steps_per_pass(self, chunks_per_step: int) -> int:
        """Return the number of whole steps in the training chunks, refusing too few for one."""
        if len(self.training) < chunks_per_step:
            raise TooFewChunksError(
                f"Only {len(self.training):,} chunks of {self.length:,} tokens are left to train "
                f"on, and a step takes {chunks_per_step:,}. Lower chunks_per_step, seq_len or "
                "holdout_chunks, or give more text."
            )
        return len(self.training) // chunks_per_step

    def step(self, step: int, chunks_per_step: int) -> NDArray[np.int64]:
        """Return a step's tokens. After one pass the steps start again from the first."""
        first = step % self.steps_per_pass(chunks_per_step) * chunks_per_step
        return self.read(self.training[first : first + chunks_per_step])
