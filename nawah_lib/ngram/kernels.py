"""The compiled loops that hash n-grams and update scattered rows. Each releases the GIL."""

import numba
import numpy as np
from numpy.typing import NDArray

from nawah_lib.ngram.layout import MIX_SHIFT
from nawah_lib.runs.compiled import prefetch_to_l1

Floats = NDArray[np.float32]
Indices = NDArray[np.int64]
Ints = NDArray[np.int32]
_BLOCK = 256  # Positions hashed together: their rows stay in the first-level cache
_AHEAD = 16  # Rows requested early: in large tables, nearly every row misses the cache
_kernel = numba.njit(cache=True, nogil=True, error_model="numpy")


@_kernel
def hash_rows(
    context: Ints, rows: Indices, multipliers: Indices, sizes: Indices, offsets: Indices
) -> None:
    """Fill `rows` [N, tables] with what `ngram_row_indices` computes with torch, in one pass."""
    mixed = np.empty(_BLOCK, np.int64)
    for start in range(0, len(rows), _BLOCK):
        block = rows[start : start + _BLOCK]
        for table in range(len(sizes)):
            mixed[:] = 0
            for back in range(len(context)):
                multiplier, ids = multipliers[back, table], context[back, start:]
                for i in range(len(block)):
                    mixed[i] ^= ids[i] * multiplier
            # Integer division has no vector form. A hash is below 2**47, so doubles hold it
            # exactly and the quotient is at most one too small, at exact multiples.
            size, offset, reciprocal = sizes[table], offsets[table], 1.0 / sizes[table]
            for i in range(len(block)):
                value = mixed[i] ^ (mixed[i] >> MIX_SHIFT)
                rest = value - np.int64(value * reciprocal) * size
                mixed[i] = offset + (rest - size if rest >= size else rest)
            for i in range(len(block)):
                block[i, table] = mixed[i]


@_kernel
def distinct_rows(rows: Indices) -> tuple[Indices, Indices]:
    """Return (distinct, places), with `distinct[places] == rows`, in order of first appearance."""
    bits = 4
    while 1 << bits < 2 * len(rows):
        bits += 1
    slots = np.full(1 << bits, -1, np.int32)
    distinct, places = np.empty(len(rows), np.int64), np.empty(len(rows), np.int64)
    count, mask = 0, (1 << bits) - 1
    for i in range(len(rows)):
        slot = (rows[i] * 0x2545F4914F6CDD1D >> (64 - bits)) & mask
        while slots[slot] >= 0 and distinct[slots[slot]] != rows[i]:
            slot = (slot + 1) & mask
        if slots[slot] < 0:
            slots[slot] = count
            distinct[count] = rows[i]
            count += 1
        places[i] = slots[slot]
    return distinct[:count], places


@_kernel
def update_rows(
    tables: Floats,
    second_moment: Floats,
    ema_lag: Floats,
    last_step: Ints,
    rows: Indices,
    gradients: Floats,
    step: int,
    lr: float,
    beta: float,
    eps: float,
    ema_decay: float,
) -> None:
    """Apply step number `step` to distinct `rows`, first catching up on the steps they missed."""
    fresh, decay = np.float32(1 - beta), np.float32(ema_decay)
    bias_correction = np.float32(1 / np.sqrt(1 - beta**step))
    learning_rate, epsilon = np.float32(lr), np.float32(eps)
    # Most gaps are short, and two powers a row would cost more than the rest of the update.
    gaps = np.arange(min(step, 1024) + 1)
    betas, decays = beta**gaps, ema_decay**gaps
    for i in range(len(rows)):
        ahead = rows[min(i + _AHEAD, len(rows) - 1)]
        prefetch_to_l1(tables, ahead * tables.shape[1])
        prefetch_to_l1(second_moment, ahead * tables.shape[1])
        prefetch_to_l1(ema_lag, ahead * tables.shape[1])
        prefetch_to_l1(last_step, ahead)
        row = rows[i]
        gap = step - last_step[row]
        old_moment = np.float32(betas[gap] if gap < len(gaps) else beta**gap)
        old_lag = np.float32(decays[gap] if gap < len(gaps) else ema_decay**gap)
        last_step[row] = step
        for j in range(tables.shape[1]):
            gradient = gradients[i, j]
            moment = old_moment * second_moment[row, j] + fresh * gradient * gradient
            update = learning_rate * gradient / (np.sqrt(moment) * bias_correction + epsilon)
            second_moment[row, j] = moment
            tables[row, j] -= update
            ema_lag[row, j] = old_lag * ema_lag[row, j] + decay * update
