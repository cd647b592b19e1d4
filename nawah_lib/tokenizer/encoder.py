"""Encode a whole dictionary with one BPE model, in compiled code that frees the interpreter."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nawah_lib.runs.errors import InputError
from nawah_lib.tokenizer.dictionary import ALPHABET, BpeModel, Numbers, Words
from nawah_lib.tokenizer.merging import compiled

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
    symbols: NDArray[np.uint8], starts: Numbers, counts: Numbers,
    byte_ids: Numbers, table: NDArray[np.int32], work: Numbers,
    frequencies: Numbers, lengths: NDArray[np.int32], edges: NDArray[np.bool_],
) -> None:  # fmt: skip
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


class Encoded(NamedTuple):
    """What a model makes of packed words."""

    frequencies: Numbers  # (tokens,) weighted by the words' counts
    lengths: NDArray[np.int32]  # (words,) in tokens
    edges: NDArray[np.bool_]  # (bytes,) a token starts here


def encode(model: BpeModel, *lists: Words) -> list[Encoded]:
    """Encode each list of words."""
    single = {token: place for place, token in enumerate(model.tokens) if len(token) == 1}
    byte_ids = np.array([single.get(symbol, -1) for symbol in ALPHABET], np.int64)
    # At most a third of the rows are in use, which keeps the probes short.
    table = np.full((1 << model.merges.size.bit_length(), 4), _NO_MERGE, np.int32)
    _fill(table, np.ascontiguousarray(model.merges))
    results = []
    for words in lists:
        # tokenizers would drop such bytes silently, and so flatter the fertility.
        if (byte_ids < 0).any() and (lost := words.symbols[byte_ids[words.symbols] < 0]).size:
            raise InputError(
                f"{model.source}: its vocab.json lacks the byte {ALPHABET[lost[0]]!r}, which the "
                "words hold. Train it with all 256 bytes as its initial alphabet."
            )
        result = Encoded(
            np.zeros(len(model.tokens), np.int64),
            np.zeros(len(words.counts), np.int32),
            np.zeros(len(words.symbols), np.bool_),
        )
        work = np.empty((5, 2 * np.diff(words.starts).max(initial=0)), np.int64)
        _encode(words.symbols, words.starts, words.counts, byte_ids, table, work, *result)
        results.append(result)
    return results
