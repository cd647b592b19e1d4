"""Multiply by a 1-bit or ternary matrix on the CPU, straight from its packed bytes.

Four weights of a Q1_0 block can only be one of 16 sign patterns. So the kernel expands a tile of
64 inputs into the 16 signed sums of each four, for 16 tokens at once, and then every 4 bits of the
matrix pick a finished sum: one addition does the work of four multiply-adds, in full float32.
The backward pass does the same down the columns, after transposing a square of codes.

Three ternary weights have 27 patterns, so there a tile has 32 inputs and every 6 bits pick a sum.
In float32 that would hardly beat a dense product, so those tables hold 16-bit integers, for 32
tokens at once. Each token's 32 inputs are scaled so that their magnitudes add up to just under
2^15, and no sum can overflow. That rounds a product about as float16 would, and less than bfloat16.

Each output is summed in one fixed order, so results do not depend on the number of threads.

numba vectorises plain loops only when it can prove that arrays do not overlap, and never keeps
a short array in registers. The intrinsics emit LLVM's generic vectors, which it lowers to
AVX-512, AVX2, SSE or NEON, whichever the machine has. Nothing here checks bounds.
"""

import math
import operator
import threading
from collections.abc import Callable
from functools import cache, lru_cache, partial, reduce
from typing import Any

import numba
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from llvmlite import ir
from numba import njit, prange, types
from numba.extending import lower_builtin, models, register_model, type_callable
from numpy.typing import NDArray

from nawah_lib.onebit.container import BLOCK_SIZES, Kind
from nawah_lib.onebit.q1 import CODE_BITS
from nawah_lib.runs.compiled import element_pointer, intrinsic, prefetch_to_l2

LANES = 16
WORD = 64  # Bits in a machine word. Their tables take 16 or 18 KiB, half of a small L1 cache.
TRIT_STRIDE = 45  # From one ternary table to the next, which spreads them evenly over the cache
ROW_TILE = 1024  # Rows that share one set of tables; their running sums stay in L2.
TEAM_TILE = 8  # Teams of tokens that share one transposed tile of codes
_FLOATS, _INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(ir.IntType(32), LANES)
_PAIRS = ir.VectorType(ir.IntType(16), 2 * LANES)
_WORD = ir.IntType(WORD)
_FIXED_SUM = 32_700  # This leaves room for 32 roundings below 2^15.


class _Vector(types.Type):
    """`LANES` float32 values with + - * and /, or in the same bits pairs of 16-bit integers."""


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _FLOATS)


_vector = _Vector("nawah_vector")


def _arithmetic(instruction: str, _context: Any, builder: Any, _signature: Any, args: Any) -> Any:
    return getattr(builder, instruction)(*args, flags=["contract"])


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _operator = getattr(operator, _name)
    type_callable(_operator)(
        lambda _: lambda left, right: left if left == right == _vector else None
    )
    lower_builtin(_operator, _Vector, _Vector)(partial(_arithmetic, _instruction))


def _on_array(result: Any, operation: Callable[..., Any]) -> Any:
    """Return an intrinsic on an array and an integer.

    `operation` emits it from a builder, the integer, and a function that reads at a flat index.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def read(index: Any, kind: Any = _FLOATS) -> Any:
            pointer = element_pointer(context, builder, signature, [args[0], index], kind)
            return builder.load(pointer, typ=kind, align=1)

        return operation(builder, args[1], read)

    return intrinsic(lambda _, array, number: (result(array, types.int64), emit))


load = _on_array(_vector, lambda _, index, read: read(index))
load_word = _on_array(types.int64, lambda _, index, read: read(index, _WORD))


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


def _lanewise(operation: Callable[..., Any]) -> Any:
    """Return an intrinsic on two vectors, given what emits it from a builder and both."""

    def typed(_: Any, left: Any, right: Any) -> Any:
        return _vector(left, right), lambda context, builder, _, args: operation(builder, *args)

    return intrinsic(typed)


@_lanewise
def add_magnitude(builder: Any, total: Any, value: Any) -> Any:
    unsigned = builder.and_(builder.bitcast(value, _INTS), _INTS(2**31 - 1))
    return builder.fadd(total, builder.bitcast(unsigned, _FLOATS))


@_lanewise
def round_to_pairs(builder: Any, *both: Any) -> Any:
    # Adding this much leaves a float's nearest integer in its lowest bits.
    moved = (builder.fadd(one, _FLOATS(1.5 * 2**23), flags=["contract"]) for one in both)
    low, high = (builder.bitcast(one, _INTS) for one in moved)
    pairs = builder.or_(builder.and_(low, _INTS(0xFFFF)), builder.shl(high, _INTS(16)))
    return builder.bitcast(pairs, _FLOATS)


def _on_pairs(instruction: str, builder: Any, *both: Any) -> Any:
    result = getattr(builder, instruction)(*(builder.bitcast(one, _PAIRS) for one in both))
    return builder.bitcast(result, _FLOATS)


def _half_times(shift: int, builder: Any, pairs: Any, factor: Any) -> Any:
    """Multiply by floats that half of each pair which a shift brings to the top."""
    half = builder.ashr(builder.shl(builder.bitcast(pairs, _INTS), _INTS(shift)), _INTS(16))
    return builder.fmul(builder.sitofp(half, _FLOATS), factor, flags=["contract"])


def _sum_tables(bits: int, stride: int, builder: Any, word: Any, read: Callable[..., Any]) -> Any:
    """Sum a vector of each table: the one that `bits` of a word name. Six bits name pairs."""
    plus = partial(_on_pairs, "add", builder) if bits == 6 else builder.fadd
    terms = []
    for table, first in enumerate(range(0, WORD, bits)):
        entry = builder.and_(builder.lshr(word, _WORD(first)), _WORD(2**bits - 1))
        terms.append(read(builder.mul(builder.add(entry, _WORD(stride * table)), _WORD(LANES))))
    # Four short chains of additions keep the adders busy where one long one would wait.
    sums = [reduce(plus, terms[chain::4]) for chain in range(4)]
    return plus(plus(*sums[:2]), plus(*sums[2:]))


add_pairs, subtract_pairs = (_lanewise(partial(_on_pairs, name)) for name in ("add", "sub"))
low_times, high_times = (_lanewise(partial(_half_times, shift)) for shift in (16, 0))
sum_signs = _on_array(_vector, partial(_sum_tables, 4, 16))
sum_trits = _on_array(_vector, partial(_sum_tables, 6, TRIT_STRIDE))
_TABLE_FLOATS = (10 * TRIT_STRIDE + 64) * LANES

_OPTIONS: Any = {"cache": True, "error_model": "numpy", "no_cfunc_wrapper": True}
_compiled = njit(no_cpython_wrapper=True, **_OPTIONS)  # type: ignore[call-overload]
_threaded = njit(parallel=True, **_OPTIONS)


@_compiled
def _aligned(size: int) -> Any:
    """Allocate floats on a cache line's edge: a vector across two lines costs two reads."""
    spare = np.empty(size + LANES, np.float32)
    skip = -(np.int64(spare.ctypes.data) // 4) % LANES
    return spare[skip : skip + size]


@_compiled
def _fill_signs(tables: Any, lanes: Any, start: int, scales: Any) -> None:
    """Tabulate the signed sums of each four of the 64 scaled vectors from `lanes[start]` on."""
    for table in range(16):
        at = start + 4 * table * LANES
        a = load(lanes, at) * splat(scales[4 * table])
        b = load(lanes, at + LANES) * splat(scales[4 * table + 1])
        c = load(lanes, at + 2 * LANES) * splat(scales[4 * table + 2])
        d = load(lanes, at + 3 * LANES) * splat(scales[4 * table + 3])
        low = splat(0) - a - b, a - b, b - a, a + b
        high = splat(0) - c - d, c - d, d - c, c + d
        for entry in range(16):
            store(tables, (16 * table + entry) * LANES, low[entry & 3] + high[entry >> 2])


@_compiled
def _fill_trits(tables: Any, lanes: Any, start: int, gap: int, scales: Any) -> Any:
    """Tabulate the ternary sums of each three of 32 scaled vectors, for two groups a `gap` apart.

    Return what an integer's 1 stands for, in each token of either group.
    """
    zero, least, most = splat(0), splat(1e-30), splat(_FIXED_SUM)
    low_sum, high_sum = least, least
    for index in range(32):
        at, scale = start + index * LANES, splat(scales[index])
        low_sum = add_magnitude(low_sum, load(lanes, at) * scale)
        high_sum = add_magnitude(high_sum, load(lanes, at + gap) * scale)
    low_gain, high_gain = most / low_sum, most / high_sum

    def rounded(index: int) -> Any:
        at, scale = start + index * LANES, splat(scales[index])
        low, high = load(lanes, at) * scale, load(lanes, at + gap) * scale
        return round_to_pairs(low * low_gain, high * high_gain)

    def fill_nine(to: int, a: Any, b: Any, c: Any) -> None:
        for middle in (subtract_pairs(c, b), c, add_pairs(c, b)):
            store(tables, to, subtract_pairs(middle, a))
            store(tables, to + LANES, middle)
            store(tables, to + 2 * LANES, add_pairs(middle, a))
            to += 4 * LANES

    for table in range(10):
        a, b, c = rounded(3 * table), rounded(3 * table + 1), rounded(3 * table + 2)
        fill_nine(table * TRIT_STRIDE * LANES, a, b, subtract_pairs(zero, c))
        fill_nine((table * TRIT_STRIDE + 16) * LANES, a, b, zero)
        fill_nine((table * TRIT_STRIDE + 32) * LANES, a, b, c)
    fill_nine(10 * TRIT_STRIDE * LANES, rounded(30), rounded(31), zero)
    return low_sum / most, high_sum / most


@_compiled
def _add_to_both(sums: Any, at: int, gap: int, pairs: Any, low_unit: Any, high_unit: Any) -> None:
    low = load(sums, at) + low_times(pairs, low_unit)
    high = load(sums, at + gap) + high_times(pairs, high_unit)
    store(sums, at, low)
    store(sums, at + gap, high)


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
def _transpose_codes(words: Any, bits: int) -> None:
    """Transpose each square of codes that is a word wide, by swapping ever smaller corners."""
    shift, mask = 32, 0xFFFFFFFF
    while shift >= bits:
        step = shift >> (bits - 1)
        for pair in range(len(words) // 2):
            upper = np.uint64(pair + (pair & -step))
            lower = upper + np.uint64(step)
            differ = ((words[upper] >> shift) ^ words[lower]) & mask
            words[upper] ^= differ << shift
            words[lower] ^= differ
        shift >>= 1
        mask ^= mask << shift


@_compiled
def _forward_tile(matrix: Any, lanes: Any, out: Any, team: int, first: int, count: int) -> None:
    """Multiply `count` rows by a team: the `bits` groups of tokens that share their tables."""
    packed, halves, bits, block_bytes = matrix
    stride, span, words = packed.shape[1], WORD // bits, block_bytes // 8
    width = stride // block_bytes * words * span
    tables, sums, ones = _aligned(_TABLE_FLOATS), _aligned(bits * count * LANES), _aligned(WORD)
    for index in range(WORD):
        ones[index] = 1
    for row in range(bits * count):
        store(sums, row * LANES, splat(0))
    for word in range(width // span):
        start = (team * bits * width + word * span) * LANES
        top, inside = first * stride + word // words * block_bytes, 2 + 8 * (word % words)
        if bits == 1:
            _fill_signs(tables, lanes, start, ones)
            for row in range(count):
                scale = splat(halves[load_word(packed, top + row * stride) & 0xFFFF])
                total = sum_signs(tables, load_word(packed, top + row * stride + inside))
                store(sums, row * LANES, load(sums, row * LANES) + scale * total)
        else:
            low, high = _fill_trits(tables, lanes, start, width * LANES, ones)
            for row in range(count):
                scale = splat(halves[load_word(packed, top + row * stride) & 0xFFFF])
                total = sum_trits(tables, load_word(packed, top + row * stride + inside))
                _add_to_both(sums, row * LANES, count * LANES, total, low * scale, high * scale)
    for group in range(bits):
        _from_lanes(sums, group * count * LANES, out, team * bits + group, first, count)


@_compiled
def _backward_tile(matrix: Any, lanes: Any, out: Any, block: int, first: int, count: int) -> None:
    """Multiply a block of columns by `count` teams."""
    packed, halves, bits, block_bytes = matrix
    (rows, stride), span = packed.shape, WORD // bits
    width, columns = -(-rows // WORD) * WORD, block_bytes // 8 * span
    tables, scales = _aligned(_TABLE_FLOATS), _aligned(WORD)
    sums, words = _aligned(count * bits * columns * LANES), np.empty(columns, np.int64)
    for column in range(count * bits * columns):
        store(sums, column * LANES, splat(0))
    for top in range(0, rows, span):
        for row in range(span):
            # Past the matrix's end the last row stands in; its gradient there is zero.
            at = min(top + row, rows - 1) * stride + block * block_bytes
            scales[row] = halves[load_word(packed, at) & 0xFFFF]
            for word in range(block_bytes // 8):
                words[np.uint64(word * span + row)] = load_word(packed, at + 2 + 8 * word)
            prefetch_to_l2(packed, at + WORD * stride + block_bytes - 1)
        _transpose_codes(words, bits)
        for team in range(count):
            start, gap = ((first + team) * bits * width + top) * LANES, width * LANES
            ahead = start + bits * gap
            if team == count - 1:
                ahead = (first * bits * width + top + span) * LANES
            own = team * bits * columns * LANES
            if bits == 1:
                _fill_signs(tables, lanes, start, scales)
                for column in range(columns):
                    prefetch_to_l2(lanes, ahead + column * (LANES // 2))
                    at = own + column * LANES
                    store(sums, at, load(sums, at) + sum_signs(tables, words[column]))
            else:
                low, high = _fill_trits(tables, lanes, start, gap, scales)
                for column in range(columns):
                    prefetch_to_l2(lanes, ahead + (column & 1) * gap + (column >> 1 & 31) * LANES)
                    total = sum_trits(tables, words[column])
                    _add_to_both(sums, own + column * LANES, columns * LANES, total, low, high)
    for group in range(count * bits):
        start = group * columns * LANES
        _from_lanes(sums, start, out, first * bits + group, block * columns, columns)


@_threaded
def _multiply(
    packed: Any, halves: Any, form: Any, values: Any, out: Any, backward: bool, tile: int
) -> None:
    bits, block_bytes = form
    teams = -(-len(values) // (bits * LANES))
    width = -(-values.shape[1] // WORD) * WORD
    lanes = _aligned(teams * bits * width * LANES)
    for group in prange(teams * bits):
        _to_lanes(values, np.int64(group), lanes, width)
    # A task is a team and a tile of rows, or a block of columns and a tile of teams.
    across, along = (packed.shape[1] // block_bytes, teams) if backward else (teams, len(packed))
    for task in prange(across * -(-along // tile)):
        part, first = np.int64(task) % across, np.int64(task) // across * tile
        matrix = packed, halves, bits, block_bytes
        if backward:
            _backward_tile(matrix, lanes, out, part, first, min(tile, along - first))
        else:
            _forward_tile(matrix, lanes, out, part, first, min(tile, along - first))


@cache
def _halves() -> Any:
    """Every float16 as a float32, since not every processor converts them itself."""
    return np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)


def share_threads() -> int:
    """Give numba as many threads as torch has, and return their number."""
    return _set_threads(threading.get_ident(), torch.get_num_threads())


@lru_cache(
    maxsize=1
)  # Telling numba takes as long as a small product, so it hears only of changes.
def _set_threads(_caller: int, wanted: int) -> int:
    threads = min(wanted, numba.config.NUMBA_NUM_THREADS)  # type: ignore[attr-defined]
    numba.set_num_threads(threads)
    if torch.get_num_threads() != wanted:  # On starting, numba resets the pool that they share.
        torch.set_num_threads(wanted)
    return threads


def takes_ternary(rows: NDArray[np.uint8], kind: Kind) -> bool:
    """Tell whether these are ternary rows that the kernel can multiply.

    It has no table entry for the code of +2d, which llama.cpp's quantiser never writes.
    """
    if CODE_BITS.get(kind) != 2:
        return False
    for first in range(0, len(rows), ROW_TILE):
        codes = rows[first : first + ROW_TILE].view(np.uint16)
        doubled = (codes & codes >> 1 & 0x5555).reshape(-1, BLOCK_SIZES[kind][1] // 2)
        doubled[:, 0] = 0  # The scale
        if doubled.max():
            return False
    return True


def fused_multiply(
    values: torch.Tensor, packed: torch.Tensor, backward: bool, kind: Kind = Type.Q1_0
) -> torch.Tensor:
    """Return `values @ W.T`, or `values @ W` if `backward`, for Q1_0 or ternary rows of W."""
    block, block_bytes = BLOCK_SIZES[kind]
    rows, columns = len(packed), packed.shape[1] // block_bytes * block
    inner, outer = (rows, columns) if backward else (columns, rows)
    if values.ndim != 2 or values.shape[1] != inner:
        raise ValueError(f"Expected rows of {inner} values, but got shape {tuple(values.shape)}.")
    out = torch.empty(len(values), outer, dtype=torch.float32)
    if len(values):
        threads, teams = share_threads(), -(-len(values) // (CODE_BITS[kind] * LANES))
        if backward:
            tile = min(TEAM_TILE, -(-teams * (columns // block) // threads))
        else:
            # As many tiles for each thread, and none taller than ROW_TILE
            shares = threads // math.gcd(threads, teams)
            tile = -(-rows // (-(-rows // (ROW_TILE * shares)) * shares))
        inputs = values.detach().float().contiguous().numpy()
        stored, form = packed.contiguous().numpy(), (CODE_BITS[kind], block_bytes)
        _multiply(stored, _halves(), form, inputs, out.numpy(), backward, tile)
    return out.to(values.dtype)
