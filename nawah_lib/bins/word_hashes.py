"""The compiled loop that hashes the words of a corpus for `overlap`."""

import numpy as np
from numba import njit
from numpy.typing import NDArray


@njit(cache=True, nogil=True)
def prefix_hashes(
    data: NDArray[np.uint8],
    ends: NDArray[np.int64],
    letters: NDArray[np.uint8],
    base: np.uint64,
    inverse: np.uint64,
) -> tuple[NDArray[np.uint64], NDArray[np.uint64], NDArray[np.int64]]:
    """Return the hash and the inverse power up to each word, and the words up to each text.

    `letters` maps a byte to its letter, to a space, or to 0 if it does not count.
    """
    sums = np.empty(len(data) // 2 + len(ends) + 1, np.uint64)
    inverses, firsts = np.empty_like(sums), np.zeros(len(ends), np.int64)
    total, words, one = np.uint64(0), np.uint64(0), np.uint64(1)
    power = undo = one
    for text in range(1, len(ends)):
        in_word = False
        # No branch depends on a byte, since the processor cannot predict where a word ends.
        for byte in data[ends[text - 1] : ends[text]]:
            letter = letters[byte]
            counts = letter > 32
            words += np.uint64(counts & (not in_word))
            in_word = counts | (in_word & (letter == 0))
            power *= base if counts else one
            undo *= inverse if counts else one
            total += power * np.uint64(letter if counts else 0)
            sums[words], inverses[words] = total, undo
        firsts[text] = words
    sums[0], inverses[0] = 0, 1
    return sums[: firsts[-1] + 1], inverses[: firsts[-1] + 1], firsts
