"""What a model trains on: each language's tokens, split into chunks, mixed and put in one order."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from itertools import accumulate, chain, pairwise, zip_longest
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from nawah_lib.bins.index import keeping_open
from nawah_lib.bins.overlap import TokenSource
from nawah_lib.runs.errors import InputError, nearest
from nawah_lib.runs.figures import language_name
from nawah_lib.tokenizer.folder import (
    SpecialIds,
    decode_each,
    load_tokenizer,
    special_ids,
    vocabulary_size,
)

_COUNTED_TOKENS = 2**22
_MOST_REPEATS = 4  # In a pass. Up to there, repeated text teaches nearly as much as new text.
_ENOUGH_DOCUMENTS = 64  # Of a language; further held-out chunks come from the same ones.
_LONGEST_DOCUMENT = 2**20  # Tokens, of one that is held out
_MISSES = 64  # Documents that turn out too long, before the search ends

Ids = NDArray[np.int64]
Share = float | Mapping[str, float] | None


class TooFewChunksError(InputError):
    """The bins do not fill one step."""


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
    """The reference's endless, seeded order of chunks. Any place in it can be read at once.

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
        available = [len(source) // length for source in sources.values()]
        self._number(sources, length, mix(available, language_weights(list(sources), share)))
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
        self.trainable = self.training  # Each chunk that any pass reads, once
        self.documents = self.held_out  # For each held-out chunk, what stands for its document

    def _number(self, sources: Mapping[str, TokenSource], length: int, counts: list[int]) -> None:
        self.sources, self.languages, self.length = sources, list(sources), length
        self.counts = dict(zip(self.languages, counts, strict=True))
        self._starts = np.cumsum([0, *counts])
        self.split_documents: list[str] = []  # Languages with no whole document to hold out

    def language_of(self, chunks: Ids) -> NDArray[np.intp]:
        """Return the number of each chunk's language."""
        return np.searchsorted(self._starts, chunks, side="right") - 1

    def by_language(self, chunks: Ids) -> dict[str, Ids]:
        """Return each language's own among some chunks, in their order."""
        numbers = self.language_of(chunks)
        return {name: chunks[numbers == number] for number, name in enumerate(self.languages)}

    def start_of(self, chunks: Ids) -> Ids:
        """Return where each chunk starts among its language's tokens."""
        return (chunks - self._starts[self.language_of(chunks)]) * self.length

    def read(self, chunks: Ids) -> Ids:
        """Return the tokens of some chunks, as [chunks, length]."""
        tokens = np.empty((len(chunks), self.length), np.int64)
        languages, starts = self.language_of(chunks), self.start_of(chunks)
        # Consecutive chunks of a language are read at once.
        breaks = np.diff(starts - self.length * np.arange(len(chunks))) | np.diff(languages)
        edges = sorted({0, *(np.flatnonzero(breaks) + 1).tolist(), len(chunks)})
        with keeping_open():
            for first, stop in pairwise(edges):
                source, rows = self.sources[self.languages[languages[first]]], tokens[first:stop]
                rows[:] = source.read(int(starts[first]), rows.size).reshape(rows.shape)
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

    def _count(self, chunks: Ids) -> Ids:
        return np.bincount(self.language_of(chunks), minlength=len(self.languages))

    @property
    def shares(self) -> dict[str, float]:
        """Each language's share of a pass."""
        shares = self._count(self.training) / len(self.training)
        return dict(zip(self.languages, shares.tolist(), strict=True))

    def usage(self, steps: int, chunks_per_step: int) -> dict[str, dict[str, float]]:
        """Return the `share` of each language's text that some steps read, and how many `times`."""
        each = self.steps_per_pass(chunks_per_step)
        passes, rest = divmod(steps, each)
        whole, part = (self._count(self.training[: n * chunks_per_step]) for n in (each, rest))
        reads = passes * whole + part
        distinct = np.minimum(reads, self._count(self.trainable))
        shares = distinct * self.length / np.maximum(1, [*map(len, self.sources.values())])
        times = reads / distinct.clip(1)
        rows = zip(self.languages, shares.tolist(), times.tolist(), strict=True)
        return {name: {"share": share, "times": times} for name, share, times in rows}

    def describe_usage(self, steps: int, chunks_per_step: int) -> str:
        """Say what `usage` returns."""
        parts = [
            f"{100 * used['share']:.3g}% of the {language_name(name)} text"
            + f" {used['times']:,.1f} times" * (used["times"] >= 1.05)
            for name, used in self.usage(steps, chunks_per_step).items()
        ]
        return f"Training reads {', and '.join(parts)}."


class SpreadStream(ChunkStream):
    """A stream that holds out whole documents, and draws on all the rest of each language.

    The token `end` ends a document. Each language goes round its chunks in a seeded order, at the
    pace of its share. A pass ends when all have been round once, or one `_MOST_REPEATS` times, and
    the next pass takes each language up where it stopped.
    """

    def __init__(
        self,
        sources: Mapping[str, TokenSource],
        length: int,
        *,
        end: int,
        share: Share = None,
        holdout: int = 0,
        seed: int = 1234,
        holdout_seed: int | None = None,
    ) -> None:
        weights = language_weights(list(sources), share)
        given = list(zip(sources.items(), weights, strict=True))
        self._number(sources, length, [len(one) // length * (w > 0) for (_, one), w in given])
        bounds = [0, *(round(holdout * part / sum(weights)) for part in accumulate(weights))]
        rng, cycles, scored = np.random.default_rng(seed), [], []
        choosing = np.random.default_rng([seed if holdout_seed is None else holdout_seed, 6])
        for ((name, source), weight), first, wanted in zip(
            given, self._starts, np.diff(bounds).tolist(), strict=False
        ):
            if weight and len(source) < length:
                raise TooFewChunksError(
                    f"The bins of {name} hold {len(source):,} tokens, which is less than a chunk "
                    f"of {length:,}. Lower seq_len, or give more text."
                )
            count = self.counts[name]
            groups, withheld = _held_out_documents(source, length, end, wanted, choosing)
            if not groups and (size := min(wanted, count // 10)):
                withheld = set(range(count - size, count))
                groups = [[chunk] for chunk in sorted(withheld)]
                self.split_documents.append(name)
            # A chunk of each document in turn
            turns = zip_longest(*([(chunk, group[0]) for chunk in group] for group in groups))
            scored += [first + np.array(pair) for pair in filter(None, chain(*turns))][:wanted]
            cycles.append(first + rng.permutation(np.delete(np.arange(count), sorted(withheld))))
        self.held_out, self.documents = np.array(scored, np.int64).reshape(-1, 2).T
        self.trainable, self._sizes = np.concatenate(cycles), np.array([*map(len, cycles)])
        rounds = [len(cycle) / w for cycle, w in zip(cycles, weights, strict=True) if w]
        unit = min(max(rounds), _MOST_REPEATS * min(rounds))
        self._drawn = np.array([int(unit * weight) for weight in weights])  # In a pass
        # For each place in a pass: its language, and how many of that language came before it
        self._spoken = rng.permutation(np.arange(len(cycles)).repeat(self._drawn))
        self._ranks = np.empty_like(self._spoken)
        for number, count in enumerate(self._drawn):
            self._ranks[self._spoken == number] = np.arange(count)
        self.training = self._chunks_at(slice(None), 0)

    def _chunks_at(self, places: slice, passes: int) -> Ids:
        spoken = self._spoken[places]
        within = (self._ranks[places] + passes * self._drawn[spoken]) % self._sizes[spoken]
        return self.trainable[(self._sizes.cumsum() - self._sizes)[spoken] + within]

    def chunks_of(self, step: int, chunks_per_step: int) -> Ids:
        passes, place = divmod(step, self.steps_per_pass(chunks_per_step))
        first = place * chunks_per_step
        return self._chunks_at(slice(first, first + chunks_per_step), passes)


def _held_out_documents(
    source: TokenSource, length: int, end: int, wanted: int, rng: np.random.Generator
) -> tuple[list[list[int]], set[int]]:
    """Draw chunks, and hold out the documents that each lies in, up to a tenth of all chunks.

    Returns, for each draw, the chunks that lie wholly in its documents; and all that touch any.
    """
    count, groups, misses = len(source) // length, list[list[int]](), 0
    reach, withheld = min(_LONGEST_DOCUMENT, count // 10 * length), set[int]()
    for chunk in rng.choice(count, min(count, 2 * (wanted + _MISSES)), replace=False).tolist():
        plenty = len(groups) >= _ENOUGH_DOCUMENTS and sum(map(len, groups)) >= wanted
        if plenty or len(groups) == wanted or misses == _MISSES:
            break
        if chunk in withheld:
            continue
        start = _document_edge(source, chunk * length, end, -reach)
        stop = _document_edge(source, (chunk + 1) * length - 1, end, reach)
        if start is None or stop is None:
            misses += 1
            continue
        touched = set(range(start // length, min(count, -(-stop // length)))) - withheld
        if len(withheld) + len(touched) > count // 10:
            misses += 1
            continue
        groups.append(rng.permutation(np.arange(-(-start // length), stop // length)).tolist())
        withheld |= touched
    return groups, withheld


def _document_edge(source: TokenSource, place: int, end: int, reach: int) -> int | None:
    """Return where the document at `place` stops or, with a negative `reach`, starts."""
    for width in (min(2**12, abs(reach)), abs(reach)):
        low, high = (place, min(len(source), place + width))
        if reach < 0:
            low, high = max(0, place - width), place
        if len(ends := np.flatnonzero(source.read(low, high - low) == end)):
            return low + int(ends[-1 if reach < 0 else 0]) + 1
        if (low == 0) if reach < 0 else (high == len(source)):
            return low if reach < 0 else high
    return None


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

    @property
    def clean_held_out(self) -> dict[str, Ids]:
        """Each language's held-out chunks, less the leaked ones."""
        chunks = self.stream.held_out
        return self.stream.by_language(chunks[~np.isin(chunks, list(self.leaked))])

    def example(self, language: str, length: int = 24) -> Ids | None:
        """Return the start of one of a language's chunks, held out if possible."""
        stream = self.stream
        own = stream.by_language(np.append(stream.held_out, stream.training[:4096]))[language]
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
