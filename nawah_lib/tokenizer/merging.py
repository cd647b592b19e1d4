"""The compiled loop of aligned BPE. `aligned` is its interface.

A merge leaves no occurrence of its pair, and a stretch of bytes between two surviving token edges
is merged the same way in every word. So no merge ever spells an existing token, and all
occurrences of a pair arise in the one step that makes its newer token. That is why there is no
hash table here, and why each pair's list of places is written once.
"""

import numpy as np
from numba import njit
from numpy.typing import NDArray

from nawah_lib.runs.compiled import prefetch_to_l1
from nawah_lib.tokenizer.dictionary import Words

ONE = 1 << 20  # A weight of 1, in fixed point

Index = int | np.integer
Rows = NDArray[np.int64]
Nodes = NDArray[np.int32]

# A node is a byte of a word, and stands for the token that starts there. PAIR joins it to NEXT.
PAIR, NEXT, PREVIOUS, MARKS = range(4)
# MARKS is 4 * word, plus these if a morpheme boundary lies at the token's start or inside it.
AT_START, INSIDE = 1, 2
# A word's count, its alpha in hundredths, its pairs (n), those that clash (k), its first node.
COUNT, ALPHA, N, K, START = range(5)
# KEY orders the heap and is never below TOTAL. TOKENS is left << 32 | right, which breaks ties.
TOTAL, KEY, TOKENS, SLOT = range(4)

compiled = njit(cache=True, nogil=True, error_model="numpy")


@compiled
def _weights(count: int, alpha: int, n: int, k: int) -> tuple[int, int]:
    """Return what a pair that does not clash, and one that does, add to their totals."""
    if alpha == 0 or n == 0:
        return count * ONE, count * ONE
    clean = (100 * n + alpha * k) * ONE // (100 * n)
    clashing = ((100 - alpha) * n + alpha * (k - 1)) * ONE // (100 * n)
    return count * clean, count * clashing


@compiled
def _clashes(nodes: Nodes, at: Index, inverted: bool) -> bool:
    marks = nodes[at, MARKS] & INSIDE | nodes[nodes[at, NEXT], MARKS] & (AT_START | INSIDE)
    return (marks != 0) != inverted


@compiled
def _precedes(pairs: Rows, one: Index, other: Index) -> bool:
    if pairs[one, KEY] != pairs[other, KEY]:
        return pairs[one, KEY] > pairs[other, KEY]
    return pairs[one, TOKENS] < pairs[other, TOKENS]


@compiled
def _sift_up(heap: Rows, pairs: Rows, pair: Index) -> None:
    """Move a pair up the heap to where its total belongs."""
    pairs[pair, KEY] = pairs[pair, TOTAL]
    slot = pairs[pair, SLOT]
    while slot and _precedes(pairs, pair, heap[(slot - 1) >> 1]):
        heap[slot] = heap[(slot - 1) >> 1]
        pairs[heap[slot], SLOT] = slot
        slot = (slot - 1) >> 1
    heap[slot], pairs[pair, SLOT] = pair, slot


@compiled
def _best(heap: Rows, pairs: Rows, size: int) -> int:
    """Return the pair with the greatest total. A total that fell is noticed only at the top."""
    while pairs[heap[0], KEY] != pairs[heap[0], TOTAL]:
        pair, slot = heap[0], 0
        pairs[pair, KEY] = pairs[pair, TOTAL]
        while 2 * slot + 1 < size:
            child = 2 * slot + 1
            if child + 1 < size and _precedes(pairs, heap[child + 1], heap[child]):
                child += 1
            if not _precedes(pairs, heap[child], pair):
                break
            heap[slot] = heap[child]
            pairs[heap[slot], SLOT] = slot
            slot = child
        heap[slot], pairs[pair, SLOT] = pair, slot
    return heap[0]


@compiled
def _enqueue(
    nodes: Nodes, fresh: Nodes, old: int, size: int,
    pairs: Rows, heap: Rows, first: Rows, places: Nodes,
) -> None:  # fmt: skip
    """Queue the pairs `old` to `size`, and list their places, which are the nodes in `fresh`."""
    for pair in range(old, size):
        first[pair + 1] = 0
    for at in fresh:
        first[nodes[at, PAIR] + 1] += 1
    end = first[old]
    for pair in range(old, size):
        # Each entry starts at its list's start, and the filling below moves it to the end.
        first[pair + 1], end = end, end + first[pair + 1]
        pairs[pair, SLOT] = pair
        _sift_up(heap, pairs, pair)
    for at in fresh:
        places[first[nodes[at, PAIR] + 1]] = at
        first[nodes[at, PAIR] + 1] += 1


@compiled
def _weigh(
    nodes: Nodes,
    at: int,
    inverted: bool,
    clean: int,
    clashing: int,
    pairs: Rows,
    heap: Rows,
    queued: Index,
) -> None:
    """Add `clean` or `clashing` to the total of each pair of the word that starts at `at`."""
    while nodes[at, PAIR] >= 0:
        pair = np.int64(nodes[at, PAIR])
        pairs[pair, TOTAL] += clashing if _clashes(nodes, at, inverted) else clean
        if pair < queued and pairs[pair, TOTAL] > pairs[pair, KEY]:
            _sift_up(heap, pairs, pair)
        at = nodes[at, NEXT]


@compiled
def _start(
    symbols: NDArray[np.uint8], morph_starts: NDArray[np.bool_], inverted: bool,
    nodes: Nodes, words: Rows, pairs: Rows, heap: Rows, fresh: Nodes,
) -> int:  # fmt: skip
    """Link the bytes and weigh their pairs. Put the nodes that start a pair into `fresh`."""
    found = 0
    for word in range(len(words)):
        start, n = words[word, START], words[word, N]
        for at in range(start, start + n + 1):
            nodes[at, PAIR] = nodes[at, NEXT] = -1
            nodes[at, PREVIOUS] = at - 1 if at > start else -1
            nodes[at, MARKS] = 4 * word + morph_starts[at]
        for at in range(start, start + n):
            nodes[at, PAIR], nodes[at, NEXT] = 256 * symbols[at] + symbols[at + 1], at + 1
            words[word, K] += _clashes(nodes, at, inverted)
            fresh[found] = at
            found += 1
        clean, clashing = _weights(words[word, COUNT], words[word, ALPHA], n, words[word, K])
        _weigh(nodes, start, inverted, clean, clashing, pairs, heap, np.int64(0))
    return found


@compiled
def _merge(
    token: int, size: int, inverted: bool, nodes: Nodes, words: Rows, pairs: Rows,
    heap: Rows, first: Rows, places: Nodes, fresh: Nodes, beside: Rows,
) -> int:  # fmt: skip
    """Merge the pair on top of the heap into `token`, and return the new number of pairs."""
    best, old, found = heap[0], size, 0
    index, end = first[best], first[best + 1]
    while index < end:
        if index + 16 < end:
            prefetch_to_l1(nodes, places[index + 16] * nodes.shape[1])
        if index + 8 < end:
            prefetch_to_l1(words, (nodes[places[index + 8], MARKS] >> 2) * words.shape[1])
            prefetch_to_l1(nodes, (places[index + 8] - 4) * nodes.shape[1])
            prefetch_to_l1(nodes, (places[index + 8] + 4) * nodes.shape[1])
        if nodes[places[index], PAIR] != best:
            index += 1
            continue
        word = nodes[places[index], MARKS] >> 2
        count, alpha, n, k = words[word, COUNT], words[word, ALPHA], words[word, N], words[word, K]
        clean, clashing = _weights(count, alpha, n, k)
        # Places are in order, so those of one word come together, left to right.
        while index < end and nodes[places[index], MARKS] >> 2 == word:
            left = np.int64(places[index])
            index += 1
            if nodes[left, PAIR] != best:
                continue
            before, right = np.int64(nodes[left, PREVIOUS]), np.int64(nodes[left, NEXT])
            for at in (before, left, right):
                if at >= 0 and nodes[at, PAIR] >= 0:
                    clash = _clashes(nodes, at, inverted)
                    pairs[nodes[at, PAIR], TOTAL] -= clashing if clash else clean
                    k -= clash
            n -= 1
            if nodes[right, MARKS] & (AT_START | INSIDE):
                nodes[left, MARKS] |= INSIDE
            nodes[left, PAIR], nodes[left, NEXT] = nodes[right, PAIR], nodes[right, NEXT]
            nodes[right, PAIR] = -1
            if nodes[left, NEXT] >= 0:
                nodes[nodes[left, NEXT], PREVIOUS] = left
            for side in range(2):
                at = left if side else before
                if at < 0 or nodes[at, PAIR] < 0:
                    continue
                tokens = pairs[nodes[at, PAIR], TOKENS]
                other = tokens & 0xFFFFFFFF if side else tokens >> 32
                if beside[side, other] < old:  # Not yet met in this step
                    beside[side, other] = size
                    pairs[size, TOKENS] = token << 32 | other if side else other << 32 | token
                    size += 1
                nodes[at, PAIR] = beside[side, other]
                clash = _clashes(nodes, at, inverted)
                pairs[nodes[at, PAIR], TOTAL] += clashing if clash else clean
                k += clash
                if not found or fresh[found - 1] != at:
                    fresh[found] = at
                    found += 1
        words[word, N], words[word, K] = n, k
        new_clean, new_clashing = _weights(count, alpha, n, k)
        # A word that nothing steers keeps its weights, so its length costs nothing.
        if (k < n and new_clean != clean) or (k and new_clashing != clashing):
            start = words[word, START]
            _weigh(
                nodes, start, inverted, new_clean - clean, new_clashing - clashing, pairs, heap, old
            )
    _enqueue(nodes, fresh[:found], old, size, pairs, heap, first, places)
    return size


@compiled
def _run(
    learnt: Rows, size: int, inverted: bool, nodes: Nodes, words: Rows, pairs: Rows,
    heap: Rows, first: Rows, places: Nodes, fresh: Nodes, beside: Rows,
) -> int:  # fmt: skip
    for step in range(len(learnt)):
        best = _best(heap, pairs, size)
        if pairs[best, TOTAL] < ONE:
            return step
        learnt[step] = pairs[best, TOKENS]
        size = _merge(
            256 + step, size, inverted, nodes, words, pairs, heap, first, places, fresh, beside
        )
    return len(learnt)


def learn_pairs(
    packed: Words, morph_starts: NDArray[np.bool_], alphas: Rows, inverted: bool, merges: int
) -> tuple[Rows, Rows]:
    """Return the ids of up to `merges` pairs, (pairs, 2), and the table of all pairs after them.

    The n-th pair makes the token 256 + n. Word `w` has `alphas[w]` hundredths.
    """
    symbols, starts, counts = packed.symbols, packed.starts, packed.counts
    length, size = len(symbols), 256 * 256
    merges = min(merges, length)
    # Joining two tokens makes two pairs at most. Pages that are never reached cost no memory.
    capacity = size + 2 * length
    nodes = np.empty((length, 4), np.int32)
    words = np.stack([counts, alphas, np.diff(starts) - 1, 0 * counts, starts[:-1]], axis=1)
    pairs = np.zeros((capacity, 4), np.int64)
    pairs[:size, TOKENS] = np.arange(size) >> 8 << 32 | np.arange(size) & 255
    heap, first = np.zeros(capacity, np.int64), np.zeros(capacity + 1, np.int64)
    places, fresh = np.empty(3 * length, np.int32), np.empty(length, np.int32)
    beside = np.zeros((2, 256 + merges), np.int64)  # Each token's pair with the newest one

    found = _start(symbols, morph_starts, inverted, nodes, words, pairs, heap, fresh)
    _enqueue(nodes, fresh[:found], 0, size, pairs, heap, first, places)
    learnt = np.empty(merges, np.int64)
    done = _run(learnt, size, inverted, nodes, words, pairs, heap, first, places, fresh, beside)
    return np.column_stack(np.divmod(learnt[:done], 1 << 32)), pairs
