"""Measure the grid's tokenizers: encode a dictionary, score cuts on gold words, fill the tables."""

from collections import Counter
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from nawah_lib.runs.errors import InputError
from nawah_lib.tokenizer.bpe import pre_tokenizer
from nawah_lib.tokenizer.dictionary import ALPHABET, Words, spell
from nawah_lib.tokenizer.grid import PLAIN, TABLES, Variant, read_folder
from nawah_lib.tokenizer.lexicon import Lexicon, find_boundaries
from nawah_lib.tokenizer.merging import compiled

Numbers = NDArray[np.int64]
Row = dict[str, Any]

RENYI_ORDER = 2.5
_SPACES = (" ", "Ġ", "▁")  # As tokens spell one
_NO_MERGE = 2**31 - 1  # The rank of a pair that no merge joins


@compiled
def _slot(table: NDArray[np.int32], left: int, right: int) -> int:
    """Return the row of (left, right, rank, new id) that holds a pair, or the free one for it."""
    slot = ((left << 32 | right) * 0x5851F42D4C957F2D >> 36) & (len(table) - 1)
    while table[slot, 2] != _NO_MERGE and (table[slot, 0] != left or table[slot, 1] != right):
        slot = (slot + 1) & (len(table) - 1)
    return slot


@compiled
def _fill(table: NDArray[np.int32], merges: Numbers) -> None:
    for rank in range(len(merges)):
        slot = _slot(table, merges[rank, 0], merges[rank, 1])
        table[slot, 0], table[slot, 1] = merges[rank, 0], merges[rank, 1]
        table[slot, 2], table[slot, 3] = rank, merges[rank, 2]


@compiled
def _encode(
    symbols: NDArray[np.uint8],
    starts: Numbers,
    counts: Numbers,
    byte_ids: Numbers,
    table: NDArray[np.int32],
    work: Numbers,
    frequencies: Numbers,
    lengths: NDArray[np.int32],
    edges: NDArray[np.bool_],
) -> None:
    # A tournament over rank << 32 | place finds the lowest rank, leftmost, so that a long word
    # takes n log n. Its leaves are at n to 2n, and its winner at 1.
    ids, after, before, made, tree = work[0], work[1], work[2], work[3], work[4]
    for word in range(len(counts)):
        start = starts[word]
        n = starts[word + 1] - start
        for at in range(n):
            ids[at], after[at], before[at] = byte_ids[symbols[start + at]], at + 1, at - 1
        for at in range(n - 1):
            slot = _slot(table, ids[at], ids[at + 1])
            tree[n + at], made[at] = np.int64(table[slot, 2]) << 32 | at, table[slot, 3]
        tree[2 * n - 1] = _NO_MERGE << 32
        for node in range(n - 1, 0, -1):
            tree[node] = min(tree[2 * node], tree[2 * node + 1])
        while tree[1] >> 32 != _NO_MERGE:
            left = tree[1] & 0xFFFFFFFF
            right = after[left]
            ids[left], after[left] = made[left], after[right]
            if after[left] < n:
                before[after[left]] = left
            for at in (right, left, before[left]):
                if at < 0:
                    continue
                key = _NO_MERGE << 32
                if at != right and after[at] < n:
                    slot = _slot(table, ids[at], ids[after[at]])
                    key, made[at] = np.int64(table[slot, 2]) << 32 | at, table[slot, 3]
                node = n + at
                tree[node] = key
                while node > 1:
                    key = min(key, tree[node ^ 1])
                    node >>= 1
                    tree[node] = key
        at = 0
        while at < n:
            frequencies[ids[at]] += counts[word]
            lengths[word] += 1
            edges[start + at] = True
            at = after[at]


class Encoder:
    """One tokenizer of the grid, read from its folder."""

    def __init__(self, folder: Path, size: int) -> None:
        self.folder = folder
        self.tokens, merges = read_folder(folder, size)
        single = {token: place for place, token in enumerate(self.tokens) if len(token) == 1}
        self._byte_ids = np.array([single.get(symbol, -1) for symbol in ALPHABET], np.int64)
        # At most a third of the rows are in use, which keeps the probes short.
        self._table = np.full((1 << len(merges).bit_length(), 4), _NO_MERGE, np.int32)
        _fill(self._table, np.array(merges, np.int64).reshape(-1, 3))

    def encode(self, words: Words) -> tuple[Numbers, NDArray[np.int32], NDArray[np.bool_]]:
        """Return each token's frequency, each word's length, and the bytes that start a token."""
        # tokenizers would drop such bytes without a word, and so flatter the fertility.
        if lacking := self.lacking(words):
            raise InputError(
                f"{self.folder / 'vocab.json'}: lacks the byte symbols {lacking[:20]!r}, which "
                "the words hold. Train it with all 256 bytes as its initial alphabet."
            )
        frequencies = np.zeros(len(self.tokens), np.int64)
        lengths = np.zeros(len(words.counts), np.int32)
        edges = np.zeros(len(words.symbols), np.bool_)
        work = np.empty((5, 2 * np.diff(words.starts).max(initial=0)), np.int64)
        results = frequencies, lengths, edges
        _encode(
            words.symbols, words.starts, words.counts, self._byte_ids, self._table, work, *results
        )
        return results

    def lacking(self, words: Words) -> str:
        """Return the byte symbols of `words` that the vocabulary does not have."""
        absent = np.flatnonzero(self._byte_ids < 0)
        used = absent[np.isin(absent, words.symbols)] if len(absent) else absent
        return "".join(ALPHABET[symbol] for symbol in used)


class Matches(NamedTuple):
    """Counts of inner boundaries, which add up over languages."""

    right: int = 0
    found: int = 0
    gold: int = 0

    def scores(self) -> dict[str, float]:
        """Return precision, recall and F1; one with nothing to divide by is NaN."""
        return {
            "boundary_precision": ratio(self.right, self.found),
            "boundary_recall": ratio(self.right, self.gold),
            "boundary_f1": ratio(2 * self.right, self.found + self.gold),
        }


def pooled(matches: Iterable[Matches]) -> Matches:
    """Add up the matches of several languages."""
    return Matches(*map(sum, zip(*matches, strict=True)))


def ratio(part: float, whole: float) -> float:
    """Divide; a share of nothing is NaN, which a CSV shows as an empty cell."""
    return float(part / whole) if whole else float("nan")


def split_words(words: Words, pattern: str) -> Words:
    """Return the same bytes cut into the pre-tokens of `pattern`. With none, words stay whole."""
    if not pattern:
        return words
    cut = pre_tokenizer(pattern).pre_tokenize_str
    lengths = [len(piece) for text in words.texts() for piece, _ in cut(text)]
    starts = np.cumsum([0, *lengths], dtype=np.int64)
    return Words(words.symbols, starts, np.ones(len(lengths), np.int64))


@dataclass(frozen=True)
class GoldWords:
    """The words to score, each packed after a space, and their true cuts."""

    lexicon: Lexicon
    words: Words
    cuts: NDArray[np.bool_]
    pre_tokens: Words  # The same bytes, as they are encoded

    @classmethod
    def pack(
        cls, lexicon: Lexicon, leave_out: Container[str] = (), pattern: str = ""
    ) -> "GoldWords":
        """Pack the words of `lexicon` that are not in `leave_out`; a split `pattern` cuts them."""
        kept = {word: morphs for word, morphs in lexicon.items() if word not in leave_out}
        words = Words.pack({spell(f" {word}"): 1 for word in kept})
        return cls(kept, words, find_boundaries(words, kept).cuts, split_words(words, pattern))

    def edges(self, tokenizer: Tokenizer) -> NDArray[np.bool_]:
        """Return the bytes at which any tokenizer's tokens start, from its character offsets."""
        texts, edges = self.words.texts(), np.zeros(len(self.words.symbols), np.bool_)
        encoded = tokenizer.encode_batch(texts, add_special_tokens=False)
        for first, text, encoding in zip(self.words.starts, texts, encoded, strict=False):
            reached = inside = 0
            for token, (start, end) in zip(encoding.tokens, encoding.offsets, strict=True):
                if token in _SPACES:  # Its offsets may be those of the letter after it.
                    continue
                # Tokens that share a character have the same offsets, and cut between its bytes.
                inside = inside + 1 if start < reached else 0
                if inside < len(text[start : start + 1].encode()):
                    edges[first + len(text[:start].encode()) + inside] = True
                if end > start + 1:
                    inside = 0
                reached = end
        return edges

    def match_each(self, edges: NDArray[np.bool_]) -> Numbers:
        """Score the bytes at which pieces start: (3, words), in the order of `Matches`.

        A cut before or after the space is not inside the word. One inside a character is wrong.
        """
        inner, starts = edges.copy(), self.words.starts[:-1]
        inner[starts] = inner[starts + 1] = False
        flags = np.array([inner & self.cuts, inner, self.cuts], np.int64)
        return np.add.reduceat(flags, starts, axis=1)

    def match(self, edges: NDArray[np.bool_]) -> Matches:
        """Return the sums of `match_each`."""
        return Matches(*self.match_each(edges).sum(axis=1).tolist())


@dataclass(frozen=True)
class Measured:
    """What the tables need to know of one tokenizer."""

    tokens: list[str]
    frequencies: NDArray[np.int64]  # (tokens,) over the dictionary
    lengths: NDArray[np.int32]  # (words,) in tokens
    edges: NDArray[np.uint8]  # A bit for each byte of the dictionary: a token starts here
    gold: dict[str, tuple[Matches, NDArray[np.int64]]]  # By language, with token frequencies


def measure(encoder: Encoder, words: Words, gold: Mapping[str, GoldWords]) -> Measured:
    """Encode the dictionary and the gold words."""
    frequencies, lengths, edges = encoder.encode(words)
    scored = {}
    for language, one in gold.items():
        used, _, gold_edges = encoder.encode(one.pre_tokens)
        scored[language] = one.match(gold_edges), used
    return Measured(encoder.tokens, frequencies, lengths, np.packbits(edges), scored)


def rows_of_size(
    size: int, measured: Mapping[Variant, Measured], words: Words, gold: Mapping[str, GoldWords]
) -> dict[str, list[Row]]:
    """Return the rows that one size adds to each of `TABLES`, and to `boundaries`."""
    holders = Counter(chain.from_iterable(one.tokens for one in measured.values()))
    # One numbering for the tokens of all these vocabularies, sorted so that sums of floats do not
    # depend on the ids.
    numbers = {token: place for place, token in enumerate(sorted(holders))}
    ids = {v: np.array([*map(numbers.__getitem__, m.tokens)]) for v, m in measured.items()}
    shared = np.array([holders[token] == len(measured) for token in numbers])

    rows: dict[str, list[Row]] = {name: [] for name in (*TABLES, "boundaries")}
    for variant, one in measured.items():
        label = variant.label(size)
        rows["a"].append(label | _table_a(one, words))
        rows["b"].append(label | _table_b(one.frequencies, shared[ids[variant]]))
        references = {"c_aligned": PLAIN}
        if variant.inverted:
            twin = variant._replace(inverted=False)
            references = {"c_inverted": PLAIN, "c_inverted_vs_aligned": twin}
        for table, other in references.items():
            both = np.full((2, len(numbers)), -1)  # Frequencies; -1 for a token that it lacks
            both[0, ids[variant]], both[1, ids[other]] = (
                one.frequencies,
                measured[other].frequencies,
            )
            columns = _table_c(one, measured[other], both, words)
            rows[table].append(label | {"reference": other.name} | columns)
        for language, (matches, used) in one.gold.items():
            plain_uses = ids[PLAIN][measured[PLAIN].gold[language][1] > 0]
            columns = {
                "fertility": ratio(used.sum(), len(gold[language].lexicon)),
                "vocab_kept": ratio(np.isin(plain_uses, ids[variant]).sum(), len(plain_uses)),
                "words": len(gold[language].lexicon),
            }
            rows["boundaries"].append(label | {"language": language} | matches.scores() | columns)
    return rows


def _table_a(one: Measured, words: Words) -> Row:
    tokens, mass = int(one.frequencies.sum()), words.counts.sum()
    used = np.sort(one.frequencies[one.frequencies > 0])
    shares = used / tokens
    renyi = np.log2((shares**RENYI_ORDER).sum()) / (1 - RENYI_ORDER)
    return {
        "tokens": tokens,
        "fertility": tokens / mass,
        "fertility_types": one.lengths.mean(),
        "single_token_share": words.counts[one.lengths == 1].sum() / mass,
        "bytes_per_token": np.diff(words.starts) @ words.counts / tokens,
        "used_tokens": len(used),
        "median_frequency": np.median(used),
        "entropy_bits": abs((shares * np.log2(shares)).sum()),
        "renyi_efficiency": abs(renyi) / np.log2(len(one.tokens)),
        **pooled(matches for matches, _ in one.gold.values()).scores(),
    }


def _table_b(frequencies: NDArray[np.int64], is_shared: NDArray[np.bool_]) -> Row:
    shared, own = frequencies[is_shared], frequencies[~is_shared]
    return {
        "shared_tokens": len(shared),
        "shared_vocab_share": len(shared) / len(frequencies),
        "shared_mass": shared.sum() / frequencies.sum(),
        "mean_frequency_shared": ratio(shared.sum(), len(shared)),
        "mean_frequency_own": ratio(own.sum(), len(own)),
        "unused_own": int((own == 0).sum()),
    }


def _table_c(one: Measured, reference: Measured, both: NDArray[np.int64], words: Words) -> Row:
    differs = np.unpackbits(one.edges ^ reference.edges).view(np.bool_)
    changed = np.logical_or.reduceat(differs, words.starts[:-1])
    mass, has = words.counts.sum(), both >= 0
    counts = both[:, (both > 0).any(axis=0)].clip(min=0)
    shares = counts / counts.sum(axis=1, keepdims=True)
    relative = (shares / shares.mean(axis=0))[counts > 0]
    return {
        "vocab_jaccard": has.all(axis=0).sum() / has.any(axis=0).sum(),
        "changed_types": changed.mean(),
        "changed_mass": words.counts[changed].sum() / mass,
        "shorter_mass": words.counts[one.lengths < reference.lengths].sum() / mass,
        "longer_mass": words.counts[one.lengths > reference.lengths].sum() / mass,
        "token_ratio": one.frequencies.sum() / reference.frequencies.sum(),
        "js_divergence": (shares[counts > 0] * np.log2(relative)).sum() / 2,
    }
