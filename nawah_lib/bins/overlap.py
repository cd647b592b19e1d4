"""The one measure of overlap between held-out text and training text.

A text leaks if half of it lies in runs of 13 words or tokens that training has too, or if it is a
copy of a training text but for case, spaces, punctuation and Arabic vowel marks. So short queries
that merely share a phrase do not leak. The held-out side is indexed, at about 100 bytes a word or
token, and the training side is streamed.
"""

import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, NamedTuple, Protocol

import numpy as np
import xxhash
from numpy.typing import ArrayLike, NDArray

from nawah_lib.corpus.utf8 import Rewriter, Scan, to_bytes

RUN = 13  # Words or tokens
TOLERATED = 0.1  # Above this share of leaked texts, a verdict uses the clean ones alone.
TOKEN_LIMIT = 2**30  # About twenty seconds' work

Text = str | bytes | Sequence[int] | NDArray[np.integer]
"""A string or its UTF-8, which counts in words; or ids, which count in tokens."""
Flags = NDArray[np.bool_]
Hashes = NDArray[np.uint64]
Places = NDArray[np.intp]

_BLOCK = 2**16  # Tokens hashed at once, so that they stay in the cache
_TEXT_BLOCK = 2**19  # Characters or bytes, likewise
_COMPILED_FROM = 2**18  # Bytes. Less text is hashed sooner than numba starts.
_MARGIN = 2**11  # Characters that the pieces of a long document share, to keep each run whole
_SHORT = 2**7  # Tokens that a text of under 13 words may take, even in capitals
_BASE = 0x9E3779B97F4A7C15  # Odd, so that it has an inverse modulo 2**64
_INVERSE = pow(_BASE, -1, 2**64)
_MIX = np.uint64(0xD6E8FEB86659FD93)  # Odd: a hash times this is a second hash.


@dataclass(frozen=True)
class Leaks:
    """Which held-out texts leak, and what share of the training side was looked at."""

    leaked: Flags
    looked_at: float = 1.0

    @property
    def count(self) -> int:
        """How many texts leak."""
        return int(self.leaked.sum())

    @property
    def share(self) -> float:
        """The share of the texts that leak."""
        return self.count / max(1, len(self.leaked))

    @property
    def too_many(self) -> bool:
        """Whether more than a tenth leak."""
        return self.share > TOLERATED

    def describe(self, what: str, where: str = "the training text", verdict: bool = False) -> str:
        """Word the leaked share and, for a `verdict`, which texts it rests on."""
        total = len(self.leaked)
        words = f"{self.count:,} of {total:,} {what} ({self.share:.1%}) are also in {where}."
        if self.looked_at < 1:
            words += f" Only {100 * self.looked_at:.3g}% of it was searched, so there may be more."
        if verdict and self.count == total > 0:
            words += " None is clean, so there is no verdict."
        elif verdict and self.too_many:
            words += f" That is over a tenth, so the verdict uses the other {total - self.count:,}."
        return words


class TokenSource(Protocol):
    """Tokens that are read by position, as `bins.tokens.Tokens` are."""

    def __len__(self) -> int: ...

    def read(self, start: int, count: int) -> NDArray: ...


class Part(NamedTuple):
    """A source's first `stop` tokens, less the `holes`, each a (start, stop).

    Chunks that were held out of the bins are holes, so that none matches itself:
    `Part(tokens, used * length, [(i * length, (i + 1) * length) for i in held_out])`.
    """

    tokens: TokenSource
    stop: int | None = None
    holes: Sequence[tuple[int, int]] = ()

    def stretches(self) -> Iterator[tuple[int, int]]:
        """Yield the start and stop of each stretch between the holes."""
        end = len(self.tokens) if self.stop is None else min(self.stop, len(self.tokens))
        start = 0
        for first, last in [*sorted(self.holes), (end, end)]:
            if start < min(first, end):
                yield int(start), int(min(first, end))
            start = max(start, last)


def leaks_in_texts(held_out: Iterable[Text], training: Iterable[Text], share: float = 1.0) -> Leaks:
    """Find the held-out texts that leak into training documents of the same kind, text or ids.

    A core searches some 100 MB a second. With a `share` below 1, documents are
    sampled evenly; the others are only counted.
    """
    sample = _Sample(share)
    leaked = Overlap(held_out).leaked(text for text in training if sample.takes(len(text)))
    return Leaks(leaked, sample.looked_at)


def leaks_in_tokens(
    held_out: Iterable[Text],
    training: Iterable[TokenSource | Part],
    limit: int = TOKEN_LIMIT,
    inside: int = 1,
    least: ArrayLike = 0.5,
    marks: Sequence[int] = (),
) -> Leaks:
    """Find the held-out ids, such as (chunks, length), that leak into the bins at any alignment.

    A core searches 50 to 90 million tokens a second. Past `limit` tokens, evenly spaced blocks
    are searched. Ids shorter than a run leak if they occur whole anywhere and number at least
    `inside`. `least` and `marks` are as for `Overlap`.
    """
    blocks, sample = _blocks(training, limit)
    return Leaks(Overlap(held_out, inside, marks).leaked(blocks, least), sample.looked_at)


def short_documents(
    training: Iterable[TokenSource | Part], marks: Sequence[int], limit: int = TOKEN_LIMIT
) -> Iterator[list[list[int]]]:
    """Yield the documents that may be under 13 words, from each block that `leaks_in_tokens` reads.

    Case and punctuation change the ids of a short text, so its copies must be sought as words.
    """
    for ids in _blocks(training, limit)[0]:
        spans = zip(*_documents(ids, marks, _SHORT), strict=True)
        yield [ids[start : start + width].astype(np.uint32).tolist() for start, width in spans]


def _blocks(
    training: Iterable[TokenSource | Part], limit: int
) -> tuple[Iterator[NDArray], "_Sample"]:
    parts = [part if isinstance(part, Part) else Part(part) for part in training]
    stretches = [(part.tokens, *stretch) for part in parts for stretch in part.stretches()]
    sample = _Sample(limit / max(1, sum(stop - start for _, start, stop in stretches)))
    blocks = (
        tokens.read(first, min(_BLOCK + _SHORT, stop - first))
        for tokens, start, stop in stretches
        for first in range(start, stop, _BLOCK)
        if sample.takes(min(_BLOCK, stop - first))
    )
    return blocks, sample


def copy_keys(texts: Iterable[Text]) -> list[int]:
    """Return a number for each text that its copies share, whatever their case and punctuation."""
    return [key for batch in _batches(texts) for key in batch.whole().tolist()]


class Overlap:
    """An index of held-out texts.

    A text shorter than a run is sought inside longer documents if it has at least `inside` words
    or tokens. By default it matches only a document that is its copy.

    `marks` are the ids that begin and end documents. A held-out chunk may then hold documents too
    short for a run, and each counts as one if training has it whole.
    """

    def __init__(
        self, held_out: Iterable[Text], inside: int = RUN, marks: Sequence[int] = ()
    ) -> None:
        # An empty text, which never leaks, comes last so that there is always a key.
        batches = [*_batches(held_out), *_batches([""])]
        self._sizes = np.concatenate([batch.sizes for batch in batches])
        widths = np.minimum(self._sizes, RUN)
        self._widths = sorted({RUN, *widths[widths >= max(1, inside)].tolist()})
        # Whatever is sought holds a shorter anchor that starts at a multiple of the stride, so
        # the search of a batch begins at those places alone.
        self._stride = (self._widths[0] + 1) // 2
        self._anchor = self._widths[0] + 1 - self._stride
        self._marks, runs, anchors, spans, done = marks, [], [], [], 0
        for batch in batches:
            sizes, size = batch.sizes, batch.firsts[-1]
            starts = np.flatnonzero(batch.firsts[1:].repeat(sizes) - np.arange(size) >= RUN)
            sought = np.append(starts, batch.firsts[:-1][sizes >= self._widths[0]])
            covered = _covered(sought, self._stride, size)
            anchors.append(batch.runs(np.flatnonzero(covered), self._anchor))
            anchors.append(batch.runs(sought, self._widths[0]))
            short = batch.short_documents(marks)
            starts, widths = np.hstack([(starts, np.full_like(starts, RUN)), short])
            runs.append(batch.runs(starts, widths))
            spans.append(np.array([done + starts, widths], np.int32))
            done += size
        self._starts, self._lengths = np.hstack(spans)
        wholes = np.concatenate([batch.whole() for batch in batches])
        self._keys, places = np.unique(np.concatenate([wholes, *runs]), return_inverse=True)
        self._whole_keys, self._run_keys = np.split(places, [len(wholes)])
        # Most of training is ruled out by this Bloom filter, with no search of the keys.
        bits = min(27, max(16, (32 * len(self._keys)).bit_length()))
        self._shift, self._filter = np.uint64(64 - bits), np.zeros(2**bits, bool)
        hashes = np.concatenate([self._keys, *anchors])
        self._filter[hashes >> self._shift] = self._filter[hashes * _MIX >> self._shift] = True

    def digest(self) -> str:
        """Return a name for what this index matches."""
        return xxhash.xxh3_64_hexdigest(self._keys.tobytes() + bytes(self._widths))

    def leaked(self, documents: Iterable[Text], least: ArrayLike = 0.5) -> Flags:
        """Tell, for each held-out text, whether it leaks into `documents`.

        `least` is the share of a text, or of each, that must lie in shared runs.
        """
        found = np.zeros(len(self._keys), bool)
        for batch in _batches(documents, divide=True):
            found[self._search(batch)[0]] = True
        owners = np.repeat(np.arange(len(self._sizes)), self._sizes)
        hit = found[self._run_keys]
        covered = _covered(self._starts[hit], self._lengths[hit], len(owners))
        shared = np.bincount(owners[covered], minlength=len(self._sizes))
        sizes, copied = self._sizes[:-1], found[self._whole_keys[:-1]]
        return (sizes > 0) & (copied | (shared[:-1] >= np.multiply(least, sizes)))

    def matches(self, documents: Sequence[Text]) -> Flags:
        """Tell, for each document, whether it holds a held-out text or any run of one.

        Nothing leaks into the other documents, even a text that was spread over several.
        """
        matched = np.zeros(len(documents), bool)
        for batch in _batches(documents, divide=True):
            matched[batch.numbers[self._search(batch)[1]]] = True
        return matched

    def _search(self, batch: "_Hashed") -> tuple[Places, Places]:
        """Return the keys that occur in `batch`, and the text in which each does."""
        filled, shortest = np.flatnonzero(batch.sizes), self._widths[0]
        spans = [(batch.firsts[filled], batch.sizes[filled]), batch.short_documents(self._marks)]
        places = self._stride * self._likely(batch.every(self._stride, self._anchor))
        starts = (places[:, None] - np.arange(self._stride)).ravel()
        starts = starts[(starts >= 0) & (starts + shortest <= batch.firsts[-1])]
        starts = starts[self._likely(batch.runs(starts, shortest))]
        room = batch.firsts[batch.owners(starts) + 1] - starts
        rows, columns = np.nonzero(room[:, None] >= self._widths)
        starts, widths = np.hstack([*spans, (starts[rows], np.take(self._widths, columns))])
        hashes = batch.runs(starts, widths)
        likely = self._likely(hashes)
        keys = np.searchsorted(self._keys, hashes[likely]) % len(self._keys)
        same = self._keys[keys] == hashes[likely]
        return keys[same], batch.owners(starts[likely[same]])

    def _likely(self, hashes: Hashes) -> Places:
        first = np.flatnonzero(self._filter.take((hashes >> self._shift).view(np.int64)))
        return first[self._filter[hashes[first] * _MIX >> self._shift]]


class _Hashed:
    """Texts end to end, with the polynomial hash of any run of their words or tokens at hand."""

    def __init__(self, texts: Sequence[Any], numbers: Sequence[int]) -> None:
        self.numbers = np.array(numbers)  # Of the document that each text is from
        self._ids: Hashes = np.empty(0, np.uint64)
        if isinstance(texts[0], str | bytes):
            self._sums, self._inverses, self.firsts = _hash_words(texts)
        else:
            self._ids = np.concatenate(texts, dtype=np.uint64, casting="unsafe")
            self._sums, self._inverses = _prefix_hashes(self._ids + np.uint64(1))
            self.firsts = np.cumsum([0, *map(len, texts)])
        self.sizes = np.diff(self.firsts)

    def runs(self, starts: Places, width: int | Places) -> Hashes:
        return (self._sums[starts + width] - self._sums[starts]) * self._inverses[starts]

    def whole(self) -> Hashes:
        return self.runs(self.firsts[:-1], self.sizes)

    def every(self, stride: int, width: int) -> Hashes:
        """Return `runs` at the multiples of `stride`; slices are quicker than lists of places."""
        starts = slice(0, -width, stride)
        return (self._sums[width::stride] - self._sums[starts]) * self._inverses[starts]

    def owners(self, places: Places) -> Places:
        return np.searchsorted(self.firsts, places, "right") - 1

    def short_documents(self, marks: Sequence[int]) -> tuple[Places, Places]:
        starts, widths = _documents(self._ids, marks, RUN - 1)
        in_one_text = self.owners(starts) == self.owners(starts + widths - 1)
        return starts[in_one_text], widths[in_one_text]


def _documents(ids: NDArray, marks: Sequence[int], longest: int) -> tuple[Places, Places]:
    """Return the start and width of each document of up to `longest` ids, both marks included."""
    places = np.flatnonzero(np.isin(ids, np.array(marks, ids.dtype), kind="sort"))
    widths = np.diff(places) + 1
    wanted = (widths > 2) & (widths <= longest)
    return places[:-1][wanted], widths[wanted]


def _covered(starts: Places, width: int | Places, size: int) -> Flags:
    opened, closed = (np.bincount(one, minlength=size + 1) for one in (starts, starts + width))
    return np.cumsum(opened - closed)[:size] > 0


def _prefix_hashes(values: NDArray) -> tuple[Hashes, Hashes]:
    """Return, for each place and the end, the hash of all before it and the inverse power there."""
    powers, inverses = _powers(max(len(values), 2 * _BLOCK - 1).bit_length())
    sums = np.zeros(len(values) + 1, np.uint64)
    np.cumsum(values * powers[1 : len(sums)], out=sums[1:])
    return sums, inverses[: len(sums)]


def _hash_words(texts: Sequence[str | bytes]) -> tuple[Hashes, Hashes, Places]:
    """Return `_prefix_hashes` of the letters at each word, and the first word of each text."""
    forms = _FOLD(Scan([to_bytes(text) if isinstance(text, str) else text for text in texts]))
    if sum(map(len, forms)) >= _COMPILED_FROM:
        from nawah_lib.bins.word_hashes import prefix_hashes

        data, ends = np.frombuffer(b"".join(forms), np.uint8), np.cumsum([0, *map(len, forms)])
        return prefix_hashes(data, ends, _LETTERS, np.uint64(_BASE), np.uint64(_INVERSE))
    forms = [form.replace(b"'", b"") for form in forms]
    letters = _LETTERS.take(np.frombuffer(b" ".join([b"", *forms, b""]), np.uint8))
    is_letter, ends = letters != ord(" "), np.cumsum([0, *(len(form) + 1 for form in forms)])
    edges = np.flatnonzero(np.diff(is_letter))  # Before and at the end of each word
    bounds = np.concatenate([[0], np.cumsum(edges[1::2] - edges[::2])])
    sums, inverses = _prefix_hashes(letters[is_letter])
    return sums[bounds], inverses[bounds], np.searchsorted(edges[::2], ends)


@cache
def _letter(character: str) -> str:
    """Return nothing for a mark that does not count, and a space for one that divides words."""
    category = unicodedata.category(character)
    is_arabic_mark = category == "Mn" and "\u0600" <= character <= "\u08ff"
    if is_arabic_mark or category == "Cf" or character in "'\u2019\u0640":  # The last is tatweel.
        return ""
    return " " if category[0] in "PZ" or category == "Cc" else character


def _fold(text: str) -> str:
    return "".join(map(_letter, unicodedata.normalize("NFKC", text).casefold()))


_FOLD = Rewriter(_fold)
_LETTERS = np.array([ord(_fold(chr(n)) or "\0") for n in range(128)] + [*range(128, 256)], np.uint8)


@lru_cache(maxsize=2)
def _powers(bits: int) -> tuple[Hashes, Hashes]:
    """Return the first 2**bits powers of the base, and of its inverse."""
    factors = np.array([[_BASE], [_INVERSE]], np.uint64).repeat(2**bits, axis=1)
    factors[:, 0] = 1
    powers, inverses = np.cumprod(factors, axis=1)
    return powers, inverses


def _batches(texts: Iterable[Text], divide: bool = False) -> Iterator[_Hashed]:
    """Hash texts a block at a time. To `divide` a long one is to take it in overlapping pieces."""
    batch, numbers, size = [], [], 0
    for number, given in enumerate(texts):
        block = _TEXT_BLOCK if isinstance(given, str | bytes) else _BLOCK
        # Long bytes are decoded, so that no piece ends inside a character.
        text = given.decode() if isinstance(given, bytes) and len(given) > block else given
        step = block if divide else len(text) + 1
        for start in range(0, max(1, len(text) - _MARGIN), step):
            batch.append(text[start : start + step + _MARGIN])
            numbers.append(number)
            if (size := size + len(batch[-1])) >= block or len(batch) == _BLOCK:
                yield _Hashed(batch, numbers)
                batch, numbers, size = [], [], 0
    if batch:
        yield _Hashed(batch, numbers)


@dataclass
class _Sample:
    """Takes items evenly, so that about `share` of their total size is looked at."""

    share: float
    seen: int = 0
    taken: int = 0

    def takes(self, size: int) -> bool:
        wanted = self.taken <= self.share * self.seen
        self.seen += size
        self.taken += size * wanted
        return wanted

    @property
    def looked_at(self) -> float:
        return self.taken / self.seen if self.seen else 1.0
