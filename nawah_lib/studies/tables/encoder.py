"""Encode a whole dictionary as tokenizers' BPE model does, without making a string per token."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nawah_lib.runs.errors import InputError
from nawah_lib.studies.tables.grid import read_folder
from nawah_lib.tokenizer.merging import compiled
from nawah_lib.tokenizer.words import ALPHABET, Words

Numbers = NDArray[np.int64]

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
