"""Multiply by a Q1_0 matrix on the CPU, straight from its packed bytes, with vector intrinsics.

Four weights of a block can only be one of 16 sign patterns. So the kernel expands a tile of 64
inputs into the 16 signed sums of each four, for 16 tokens at once, and then every 4 bits of the
matrix pick a finished sum: one addition does the work of four multiply-adds, in full float32.
The backward pass does the same down the columns, after transposing 64 x 64 bits.

Each output is summed in one fixed order, so results do not depend on the number of threads.

numba vectorises plain loops only when it can prove that arrays do not overlap, and never keeps
a short array in registers. The intrinsics emit LLVM's generic vectors, which it lowers to
AVX-512, AVX2, SSE or NEON, whichever the machine has. Nothing here checks bounds.
"""

from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import njit, prange, types
from numba.extending import models, register_model

from nawah_lib.onebit.q1 import BLOCK, BLOCK_BYTES
from nawah_lib.runs.compiled import element_pointer, intrinsic, prefetch_to_l2

LANES = 16
WORD = 64  # Signs in a machine word. Their tables take 16 KiB, half of a small L1 cache.
ROW_TILE = 1024  # Rows that share one set of tables; their running sums stay in L2.
GROUP_TILE = 8  # Groups of tokens that share one transposed tile of bits
_FLOATS = ir.VectorType(ir.FloatType(), LANES)


class _Vector(types.Type):
    """`LANES` float32 values."""


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _FLOATS)


_vector = _Vector("nawah_vector")


def _reader(result: Any, kind: Any, align: int) -> Any:
    """Return an intrinsic that reads the value which starts at a flat index of an array."""

    def typed(_: Any, array: Any, index: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            pointer = element_pointer(context, builder, signature, args, kind)
            return builder.load(pointer, typ=kind, align=align)

        return result(array, types.intp), emit

    return intrinsic(typed)


load, load_word = _reader(_vector, _FLOATS, 4), _reader(types.int64, ir.IntType(64), 1)


@intrinsic
def store(_: Any, array: Any, index: Any, value: Any) -> Any:
    """Write a vector at a flat index of a float32 array."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], element_pointer(context, builder, signature, args, _FLOATS), align=4)

    return types.void(array, types.intp, value), emit


@intrinsic
def splat(_: Any, value: Any) -> Any:
    """Repeat a number in every lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = builder.insert_element(_FLOATS(None), args[0], ir.IntType(32)(0))
        return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANES)(None))

    return _vector(types.float32), emit


def _lanewise(instruction: str) -> Any:
    def typed(_: Any, left: Any, right: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return getattr(builder, instruction)(*args, flags=["contract"])

        return _vector(left, right), emit

    return intrinsic(typed)


add, subtract, multiply = _lanewise("fadd"), _lanewise("fsub"), _lanewise("fmul")


@intrinsic
def sum_entries(_: Any, tables: Any, word: Any) -> Any:
    """Sum one vector from each of 16 tables of 16: the one that each 4 bits of `word` name."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        number = ir.IntType(64)
        terms = []
        for table in range(16):
            entry = builder.and_(builder.lshr(args[1], number(4 * table)), number(15))
            index = builder.mul(builder.add(entry, number(16 * table)), number(LANES))
            pointer = element_pointer(context, builder, signature, [args[0], index], _FLOATS)
            terms.append(builder.load(pointer, typ=_FLOATS, align=4))
        # Four short chains of additions keep the adders busy where one long one would wait.
        sums = terms[:4]
        for place, term in enumerate(terms[4:]):
            sums[place % 4] = builder.fadd(sums[place % 4], term)
        return builder.fadd(builder.fadd(*sums[:2]), builder.fadd(*sums[2:]))

    return _vector(tables, types.int64), emit


_compiled: Any = njit(cache=True, error_model="numpy", no_cpython_wrapper=True)  # type: ignore[call-overload]
_threaded = njit(cache=True, error_model="numpy", parallel=True)


@_compiled
def _aligned(size: int) -> Any:
    """Allocate floats on a cache line's edge: a vector across two lines costs two reads."""
    spare = np.empty(size + LANES, np.float32)
    skip = -(np.int64(spare.ctypes.data) // 4) % LANES
    return spare[skip : skip + size]


@_compiled
def _fill_tables(tables: Any, lanes: Any, start: int, scales: Any) -> None:
    """Tabulate the signed sums of each four of the 64 scaled vectors from `lanes[start]` on."""
    for table in range(16):
        at = start + 4 * table * LANES
        a = multiply(load(lanes, at), splat(scales[4 * table]))
        b = multiply(load(lanes, at + LANES), splat(scales[4 * table + 1]))
        c = multiply(load(lanes, at + 2 * LANES), splat(scales[4 * table + 2]))
        d = multiply(load(lanes, at + 3 * LANES), splat(scales[4 * table + 3]))
        low = (subtract(subtract(splat(0), a), b), subtract(a, b), subtract(b, a), add(a, b))
        high = (subtract(subtract(splat(0), c), d), subtract(c, d), subtract(d, c), add(c, d))
        for entry in range(16):
            store(tables, (16 * table + entry) * LANES, add(low[entry & 3], high[entry >> 2]))


@_compiled
def _to_lanes(values: Any, group: int, lanes: Any, width: int) -> None:
    """Lay a group of tokens side by side, as (width, LANES), with zeros for what is missing."""
    tokens, columns = min(LANES, len(values) - group * LANES), values.shape[1]
    # A short run of each token in turn: 16 rows at once would evict each other from the cache.
    for near in range(0, width, WORD):
        start = (group * width + near) * LANES
        for column in range(WORD):
            store(lanes, start + column * LANES, splat(0))
        for token in range(tokens):
            for column in range(min(WORD, columns - near)):
                value = values[np.uint64(group * LANES + token), np.uint64(near + column)]
                lanes[np.uint64(start + column * LANES + token)] = value


@_compiled
def _from_lanes(sums: Any, start: int, out: Any, group: int, first: int, count: int) -> None:
    """Undo `_to_lanes` for `count` columns from `first` on."""
    for near in range(0, count, WORD):
        for token in range(min(LANES, len(out) - group * LANES)):
            for column in range(near, min(count, near + WORD)):
                value = sums[np.uint64(start + column * LANES + token)]
                out[np.uint64(group * LANES + token), np.uint64(first + column)] = value


@_compiled
def _transpose_bits(words: Any) -> None:
    """Transpose each 64 x 64 square of bits, by swapping ever smaller corners."""
    step, mask = 32, 0xFFFFFFFF
    while step:
        for pair in range(WORD):
            upper = np.uint64(pair + (pair & -step))
            lower = upper + np.uint64(step)
            differ = ((words[upper] >> step) ^ words[lower]) & mask
            words[upper] ^= differ << step
            words[lower] ^= differ
        step >>= 1
        mask ^= mask << step


@_compiled
def _forward_tile(
    packed: Any, halves: Any, lanes: Any, out: Any, group: int, first: int, count: int
) -> None:
    stride = packed.shape[1]
    words = stride // BLOCK_BYTES * 2
    tables, sums, ones = _aligned(256 * LANES), _aligned(count * LANES), _aligned(WORD)
    for index in range(WORD):
        ones[index] = 1
    for row in range(count):
        store(sums, row * LANES, splat(0))
    for word in range(words):
        _fill_tables(tables, lanes, (group * words + word) * WORD * LANES, ones)
        for row in range(count):
            block = (first + row) * stride + (word >> 1) * BLOCK_BYTES
            scale = splat(halves[load_word(packed, block) & 0xFFFF])
            total = sum_entries(tables, load_word(packed, block + 2 + 8 * (word & 1)))
            store(sums, row * LANES, add(load(sums, row * LANES), multiply(scale, total)))
    _from_lanes(sums, 0, out, group, first, count)


@_compiled
def _backward_tile(
    packed: Any, halves: Any, lanes: Any, out: Any, block: int, first: int, count: int
) -> None:
    rows, stride = packed.shape
    width = -(-rows // WORD) * WORD
    tables, sums, scales = _aligned(256 * LANES), _aligned(count * BLOCK * LANES), _aligned(WORD)
    words = np.empty(BLOCK, np.int64)
    for column in range(count * BLOCK):
        store(sums, column * LANES, splat(0))
    for top in range(0, rows, WORD):
        for row in range(WORD):
            # Past the matrix's end the last row stands in; its gradient there is zero.
            at = min(top + row, rows - 1) * stride + block * BLOCK_BYTES
            scales[row] = halves[load_word(packed, at) & 0xFFFF]
            words[row], words[WORD + row] = load_word(packed, at + 2), load_word(packed, at + 10)
            prefetch_to_l2(packed, at + WORD * stride + BLOCK_BYTES - 1)
        _transpose_bits(words)
        for group in range(count):
            start = ((first + group) * width + top) * LANES
            _fill_tables(tables, lanes, start, scales)
            ahead = start + width * LANES
            if group == count - 1:
                ahead = (first * width + top + WORD) * LANES
            for column in range(BLOCK):
                prefetch_to_l2(lanes, ahead + column * (LANES // 2))
                at = (group * BLOCK + column) * LANES
                store(sums, at, add(load(sums, at), sum_entries(tables, words[column])))
    for group in range(count):
        _from_lanes(sums, group * BLOCK * LANES, out, first + group, block * BLOCK, BLOCK)


@_threaded
def _multiply(packed: Any, halves: Any, values: Any, out: Any, backward: bool, tile: int) -> None:
    groups = -(-len(values) // LANES)
    width = -(-values.shape[1] // WORD) * WORD
    lanes = _aligned(groups * width * LANES)
    for group in prange(groups):
        _to_lanes(values, np.int64(group), lanes, width)
    # A task is a group of tokens and a tile of rows, or a block of columns and a tile of groups.
    across, along = (out.shape[1] // BLOCK, groups) if backward else (groups, len(packed))
    for task in prange(across * -(-along // tile)):
        part, first = np.int64(task) % across, np.int64(task) // across * tile
        if backward:
            _backward_tile(packed, halves, lanes, out, part, first, min(tile, along - first))
        else:
            _forward_tile(packed, halves, lanes, out, part, first, min(tile, along - first))


@cache
def _halves() -> Any:
    """Every float16 as a float32, since not every processor converts them itself."""
    return np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)


def share_threads() -> int:
    """Give numba as many threads as torch has, and return their number."""
    wanted = torch.get_num_threads()
    threads = min(wanted, numba.config.NUMBA_NUM_THREADS)  # type: ignore[attr-defined]
    numba.set_num_threads(threads)
    if torch.get_num_threads() != wanted:  # On starting, numba resets the pool that they share.
        torch.set_num_threads(wanted)
    return threads


def fused_multiply(values: torch.Tensor, packed: torch.Tensor, backward: bool) -> torch.Tensor:
    """Return `values @ W.T`, or `values @ W` if `backward`, for the Q1_0 rows of W in `packed`."""
    rows, columns = len(packed), packed.shape[1] // BLOCK_BYTES * BLOCK
    inner, outer = (rows, columns) if backward else (columns, rows)
    if values.ndim != 2 or values.shape[1] != inner:
        raise ValueError(f"Expected rows of {inner} values, but got shape {tuple(values.shape)}.")
    out = torch.empty(len(values), outer, dtype=torch.float32)
    if len(values):
        threads, groups = share_threads(), -(-len(values) // LANES)
        if backward:
            tile = min(GROUP_TILE, -(-groups * (columns // BLOCK) // threads))
        else:
            # As many tiles for each thread, and none taller than ROW_TILE
            shares = threads // np.gcd(threads, groups)
            tile = -(-rows // (-(-rows // (ROW_TILE * shares)) * shares))
        inputs = values.detach().float().contiguous().numpy()
        _multiply(packed.contiguous().numpy(), _halves(), inputs, out.numpy(), backward, int(tile))
    return out.to(values.dtype)
