"""The host store's loops over scattered rows. Each releases the GIL and makes one pass."""

import numba
import numpy as np
from numpy.typing import NDArray

from nawah_lib.runs.compiled import prefetch_to_l1

Floats = NDArray[np.float32]
Indices = NDArray[np.int64]
_AHEAD = 16  # Rows requested early: in large tables, nearly every row misses the cache
_kernel = numba.njit(cache=True, nogil=True, error_model="numpy")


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
def take_rows(tables: Floats, rows: Indices) -> Floats:
    """Return `tables[rows]`."""
    values = np.empty((len(rows), tables.shape[1]), np.float32)
    for i in range(len(rows)):
        prefetch_to_l1(tables, rows[min(i + _AHEAD, len(rows) - 1)] * tables.shape[1])
        row = rows[i]
        for j in range(tables.shape[1]):
            values[i, j] = tables[row, j]
    return values


@_kernel
def sum_rows(values: Floats, places: Indices, count: int) -> Floats:
    """Return [count, dim]: the sum of the values at each place, added in a fixed order."""
    sums = np.zeros((count, values.shape[1]), np.float32)
    for i in range(len(places)):
        place = places[i]
        for j in range(values.shape[1]):
            sums[place, j] += values[i, j]
    return sums


@_kernel
def update_rows(
    tables: Floats,
    second_moment: Floats,
    ema_lag: Floats,
    last_step: NDArray[np.int32],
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
