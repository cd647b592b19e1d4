"""What a model trains on: each language's tokens, split into chunks, mixed and put in one order."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from nawah_lib.bins.index import keeping_open
from nawah_lib.runs.errors import InputError, nearest
from nawah_lib.tokenizer.folder import (
    SpecialIds,
    decode_each,
    load_tokenizer,
    special_ids,
    vocabulary_size,
)

_COUNTED_TOKENS = 2**22

Ids = NDArray[np.int64]
Share = float | Mapping[str, float] | None


class TooFewChunksError(InputError):
    """The bins do not fill one step."""


class TokenSource(Protocol):
    """A flat run of token ids."""

    def __len__(self) -> int: ...

    def read(self, start: int, count: int) -> NDArray: ...


@dataclass(frozen=True)
class ArrayTokens:
    """Token ids that are held in memory."""

    ids: NDArray[np.integer]

    def __len__(self) -> int:
        return len(self.ids)

    def read(self, start: int, count: int) -> NDArray:
        return self.ids[start : start + count]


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
    out, and the rest is the training order. With a `holdout_seed`, that seed chooses the held-out
    chunks, and `seed` only orders the others.
    """

    def __init__(
        self,
        sources: Mapping[str, TokenSource],
        length: int,
        *,
        share: Share = None,
        holdout: int = 0,
        seed: int = 1234,
        holdout_seed: int | None = None,
    ) -> None:
        self.sources, self.languages, self.length = sources, list(sources), length
        available = [len(source) // length for source in sources.values()]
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
        holdout_seed = seed if holdout_seed is None else holdout_seed
        order = np.random.default_rng(holdout_seed).permutation(total)
        self.training, self.held_out = order[: total - holdout], order[total - holdout :]
        if holdout_seed != seed:
            self.training = np.random.default_rng(seed).permutation(self.training)

    def language_of(self, chunks: Ids) -> NDArray[np.intp]:
        """Return the number of each chunk's language."""
        return np.searchsorted(self._starts, chunks, side="right") - 1

    def start_of(self, chunks: Ids) -> Ids:
        """Return where each chunk starts among its language's tokens."""
        return (chunks - self._starts[self.language_of(chunks)]) * self.length

    def read(self, chunks: Ids) -> Ids:
        """Return the tokens of some chunks, as [chunks, length]."""
        tokens = np.empty((len(chunks), self.length), np.int64)
        places = zip(self.language_of(chunks), self.start_of(chunks).tolist(), strict=True)
        with keeping_open():
            for row, (language, start) in enumerate(places):
                tokens[row] = self.sources[self.languages[language]].read(start, self.length)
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

    def step(self, step: int, chunks_per_step: int) -> Ids:
        """Return a step's tokens. After one pass the steps start again from the first."""
        return self.read(self.chunks_of(step, chunks_per_step))

    def chunks_of(self, step: int, chunks_per_step: int) -> Ids:
        """Return the numbers of a step's chunks."""
        first = step % self.steps_per_pass(chunks_per_step) * chunks_per_step
        return self.training[first : first + chunks_per_step]


@dataclass(frozen=True)
class Vocabulary:
    """How many ids there are, which are special, and how the tokenizer spells each."""

    size: int
    specials: SpecialIds = SpecialIds(0, 1, 2, 3, 4)
    tokens: tuple[str, ...] = field(default=(), repr=False)

    @classmethod
    def load(cls, folder: Path) -> "Vocabulary":
        """Return the vocabulary of the tokenizer in a folder."""
        tokenizer = load_tokenizer(folder)
        size = vocabulary_size(tokenizer)
        tokens = tuple(tokenizer.id_to_token(number) or "" for number in range(size))
        return cls(size, special_ids(folder), tokens)

    @cached_property
    def word_starts(self) -> NDArray[np.bool_]:
        """For each id, whether its token begins a word: after whitespace, or as a special one."""
        # Byte-level BPE spells a space Ġ, a line end Ċ and a tab ĉ. SentencePiece has ▁.
        starts = np.array([token.startswith(("Ġ", "Ċ", "ĉ", "▁")) for token in self.tokens], bool)
        continuing = np.array([token.startswith("##") for token in self.tokens], bool)
        if continuing.sum() > starts.sum():  # WordPiece marks the other tokens instead.
            starts = ~continuing
        starts[list(self.specials)] = True
        return starts


@dataclass(frozen=True)
class Data:
    """A stream of chunks, and what its ids mean."""

    stream: ChunkStream
    vocabulary: Vocabulary
    tokenizer_dir: Path | None = None
    chunks_per_step: int = 32
    leaked: frozenset[int] = frozenset()  # Held-out chunks whose text is trained on as well

    def batch(self, step: int) -> Ids:
        """Return a step's tokens, as [chunks, length]."""
        return self.checked(self.stream.step(step, self.chunks_per_step))

    def example(self, language: str, length: int = 24) -> Ids | None:
        """Return the start of one of a language's chunks, held out if possible."""
        stream = self.stream
        chunks = np.concatenate([stream.held_out, stream.training[:4096]])
        own = chunks[stream.language_of(chunks) == stream.languages.index(language)]
        return stream.read(own[:1])[0, :length] if len(own) else None

    def checked(self, tokens: Ids) -> Ids:
        """Return `tokens`, unless one of them is beyond the vocabulary."""
        for extreme in (tokens.min(), tokens.max()):
            if not 0 <= extreme < self.vocabulary.size:
                raise InputError(
                    f"The bins hold the id {extreme}, outside the vocabulary of "
                    f"{self.vocabulary.size:,}. Set tokenizer_dir to the tokenizer that made them."
                )
        return tokens

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The tokenizer that made the bins."""
        assert self.tokenizer_dir, "generated ids have no tokenizer"
        return load_tokenizer(self.tokenizer_dir)

    def pieces(self, ids: Ids) -> list[str]:
        """Return the text of each of a row's tokens."""
        if self.tokenizer_dir is None:
            return [f" {number}" for number in ids]
        return decode_each(self.tokenizer, ids.tolist())

    @cached_property
    def frequencies(self) -> NDArray[np.float64]:
        """Each id's smoothed share of the first training chunks."""
        chunks = np.sort(self.stream.training[: max(1, _COUNTED_TOKENS // self.stream.length)])
        tokens = self.checked(self.stream.read(chunks))
        counts = np.bincount(tokens.ravel(), minlength=self.vocabulary.size) + 1.0
        specials = self.vocabulary.specials
        counts[[specials.bos, specials.eos, specials.pad]] = 1.0  # These are never labels.
        return counts / counts.sum()
