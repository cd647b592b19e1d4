"""Decode GGML's common block types in vector registers, on the CPU.

Each type has one decoder, which emits LLVM's generic vectors of 32 weights. Two loops use it: one
writes a tile of weights for torch to multiply, and one multiplies a few tokens as it decodes, so
that generation reads each packed byte once and writes no weight at all. `gguf.quants` and
`q1` describe the layouts. Nothing here checks bounds.
"""

import platform
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numba
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from llvmlite import binding, ir
from numba import extending, njit, prange, types
from numba.core import cgutils

from nawah_lib.onebit.container import BLOCK_SIZES, BY_NUMBER, Kind, Ternary
from nawah_lib.onebit.kernel import share_threads
from nawah_lib.onebit.q1 import PTQ1_BYTES, PTQ1_POWERS
from nawah_lib.runs.compiled import element_pointer, prefetch

RUN = 32  # Weights in a vector
_AHEAD = 1024  # Bytes to prefetch
_BYTE, _SHORT, _INT, _FLOAT = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.FloatType()
_FLOATS = ir.VectorType(_FLOAT, RUN)


class _Block:
    """Emits the instructions that read the block at a pointer. Lanes are 32-bit integers."""

    def __init__(self, builder: Any, pointer: Any) -> None:
        self.emit, self.pointer = builder, pointer

    def read(self, offset: int, element: Any, count: int = 0) -> Any:
        kind = ir.VectorType(element, count) if count else element
        pointer = self.emit.gep(self.pointer, [_INT(offset)])
        return self.emit.load(self.emit.bitcast(pointer, kind.as_pointer()), typ=kind, align=1)

    def half(self, offset: int) -> Any:
        return self.emit.fpext(self.read(offset, ir.HalfType()), _FLOAT)

    def lanes(self, offset: int, element: Any = _BYTE, count: int = RUN) -> Any:
        return self.emit.zext(self.read(offset, element, count), ir.VectorType(_INT, count))

    def pick(self, first: Any, second: Any, order: list[int]) -> Any:
        return self.emit.shuffle_vector(first, second, ir.VectorType(_INT, len(order))(order))

    def spread(self, *scalars: Any) -> Any:
        """Give each scalar an equal stretch of the lanes."""
        few = ir.VectorType(scalars[0].type, len(scalars))(None)
        for index, scalar in enumerate(scalars):
            few = self.emit.insert_element(few, scalar, _INT(index))
        return self.pick(few, few, [lane * len(scalars) // RUN for lane in range(RUN)])

    def bits(self, value: Any, first: Any, count: int, to: int = 0) -> Any:
        """Take `count` bits from bit `first` on, in a scalar or in each lane, and move them up."""
        field = self.emit.and_(self.emit.lshr(value, value.type(first)), value.type(2**count - 1))
        return self.emit.shl(field, value.type(to))

    def times(self, scale: Any, integer: Any) -> Any:
        return self.emit.fmul(scale, self.emit.sitofp(integer, _FLOAT))

    def weights(self, levels: Any, *scales: Any, centre: int = 0, offset: Any = None) -> Any:
        """Return (levels - centre) * scale + offset."""
        levels = self.emit.sitofp(self.emit.sub(levels, levels.type(centre)), _FLOATS)
        scaled = self.emit.fmul(levels, self.spread(*scales), flags=["contract"])
        if offset is None:
            return scaled
        return self.emit.fadd(scaled, self.spread(offset), flags=["contract"])


def _f32(block: _Block) -> Iterator[Any]:
    yield block.read(0, _FLOAT, RUN)


def _f16(block: _Block) -> Iterator[Any]:
    yield block.emit.fpext(block.read(0, ir.HalfType(), RUN), _FLOATS)


def _bf16(block: _Block) -> Iterator[Any]:
    yield block.emit.bitcast(block.bits(block.lanes(0, _SHORT), 0, 16, to=16), _FLOATS)


def _q1(block: _Block) -> Iterator[Any]:
    emit, scale = block.emit, block.spread(block.half(0))
    for run in range(4):
        signs = block.spread(block.read(2 + 4 * run, _INT))
        signs = emit.shl(signs, signs.type(list(range(RUN))[::-1]))
        yield emit.select(emit.icmp_signed("<", signs, signs.type(0)), scale, emit.fneg(scale))


def _q2(block: _Block, runs: int) -> Iterator[Any]:
    """Q2_0 and PQ2_0."""
    for run in range(runs):
        codes = block.spread(*(block.read(2 + 8 * run + at, _INT) for at in (0, 4)))
        levels = block.bits(codes, [2 * lane % RUN for lane in range(RUN)], 2)
        yield block.weights(levels, block.half(0), centre=1)


def _ptq1(block: _Block) -> Iterator[Any]:
    emit, stored = block.emit, block.read(0, _BYTE, 26)
    for first in range(0, len(PTQ1_BYTES), RUN):
        picked = block.pick(stored, stored, PTQ1_BYTES[first : first + RUN])
        fractions = emit.mul(picked, picked.type(PTQ1_POWERS[first : first + RUN]))
        wide = emit.zext(fractions, ir.VectorType(_INT, RUN))
        levels = emit.lshr(emit.mul(wide, wide.type(3)), wide.type(8))
        yield block.weights(levels, block.half(26), centre=1)


def _q8(block: _Block) -> Iterator[Any]:
    levels = block.emit.sext(block.read(2, _BYTE, RUN), ir.VectorType(_INT, RUN))
    yield block.weights(levels, block.half(0))


def _nibbles(block: _Block, bits: int, has_offset: bool) -> Iterator[Any]:
    """Q4_0, Q4_1, Q5_0 and Q5_1."""
    start = 4 if has_offset else 2
    pairs = block.lanes(start + 4 * (bits == 5), count=16)
    levels = block.pick(block.bits(pairs, 0, 4), block.bits(pairs, 4, 4), list(range(RUN)))
    if bits == 5:
        fifth = block.bits(block.spread(block.read(start, _INT)), list(range(RUN)), 1, to=4)
        levels = block.emit.or_(levels, fifth)
    if has_offset:
        yield block.weights(levels, block.half(0), offset=block.half(2))
    else:
        yield block.weights(levels, block.half(0), centre=2 ** (bits - 1))


def _k_nibbles(block: _Block, bits: int) -> Iterator[Any]:
    """Q4_K and Q5_K: eight runs, each with a scale and a minimum of six bits."""
    emit, scale, least = block.emit, block.half(0), block.emit.fneg(block.half(2))
    packed = [emit.zext(block.read(4 + index, _BYTE), _INT) for index in range(12)]
    for run in range(8):
        own_scale, own_least = (
            block.bits(packed[run + 4 * which], 0, 6)
            if run < 4
            else emit.or_(
                block.bits(packed[run + 4], 4 * which, 4),
                block.bits(packed[run - 4 + 4 * which], 6, 2, to=4),
            )
            for which in (0, 1)
        )
        levels = block.bits(block.lanes(16 + RUN * (run // 2 + (bits == 5))), 4 * (run % 2), 4)
        if bits == 5:
            levels = emit.or_(levels, block.bits(block.lanes(16), run, 1, to=4))
        offset = block.times(least, own_least)
        yield block.weights(levels, block.times(scale, own_scale), offset=offset)


def _q6_k(block: _Block) -> Iterator[Any]:
    scale = block.half(208)
    for run in range(8):
        side, place = divmod(run, 4)
        low = block.bits(block.lanes(64 * side + RUN * (place % 2)), 4 * (place // 2), 4)
        high = block.bits(block.lanes(128 + RUN * side), 2 * place, 2, to=4)
        scales = (block.times(scale, block.read(192 + 2 * run + i, _BYTE)) for i in (0, 1))
        yield block.weights(block.emit.or_(low, high), *scales, centre=32)


DECODERS: dict[Kind, Callable[[_Block], Iterator[Any]]] = {
    Type.F32: _f32,
    Type.F16: _f16,
    Type.BF16: _bf16,
    Type.Q1_0: _q1,
    Ternary.Q2_0: partial(_q2, runs=2),
    Ternary.PQ2_0: partial(_q2, runs=4),
    Ternary.PTQ1_0: _ptq1,
    Type.Q8_0: _q8,
    Type.Q4_0: partial(_nibbles, bits=4, has_offset=False),
    Type.Q4_1: partial(_nibbles, bits=4, has_offset=True),
    Type.Q5_0: partial(_nibbles, bits=5, has_offset=False),
    Type.Q5_1: partial(_nibbles, bits=5, has_offset=True),
    Type.Q4_K: partial(_k_nibbles, bits=4),
    Type.Q5_K: partial(_k_nibbles, bits=5),
    Type.Q6_K: _q6_k,
}


@cache
def _block_size(kind: Kind) -> tuple[int, int]:
    """Return a block's weights and bytes. Floats count in blocks of one run."""
    weights, size = BLOCK_SIZES[kind]
    return (RUN, RUN * size) if weights == 1 else (weights, size)


def _runs(context: Any, builder: Any, signature: Any, args: Any) -> Iterator[tuple[Any, Any]]:
    """Emit a loop over a row's blocks, and yield each run's weights and its place in the floats.

    The arguments are (packed, a byte in it, floats, an index in them, blocks, the type).
    """
    kind = BY_NUMBER[signature.args[5].literal_value]
    weights, size = _block_size(kind)
    row = element_pointer(context, builder, signature, args, _BYTE)
    floats = context.make_array(signature.args[2])(context, builder, args[2]).data
    with cgutils.for_range(builder, args[4]) as loop:
        block = builder.gep(row, [builder.mul(loop.index, loop.index.type(size))])
        first = builder.add(args[3], builder.mul(loop.index, loop.index.type(weights)))
        for line in range(0, size, 64):
            prefetch(builder, builder.gep(block, [_INT(_AHEAD + line)]), 3)
        for run, values in enumerate(DECODERS[kind](_Block(builder, block))):
            yield values, builder.gep(floats, [builder.add(first, first.type(run * RUN))])


_literal_intrinsic: Any = extending.intrinsic(prefer_literal=True)


@_literal_intrinsic
def _write_row(_: Any, packed: Any, byte: Any, out: Any, index: Any, blocks: Any, kind: Any) -> Any:
    """Write a row's weights as float32 or, into 16-bit integers, as the nearest bfloat16."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        for values, place in _runs(context, builder, signature, args):
            if out.dtype != types.float32:
                bits = builder.bitcast(values, ir.VectorType(_INT, RUN))
                odd = builder.and_(builder.lshr(bits, bits.type(16)), bits.type(1))
                bits = builder.add(builder.add(bits, bits.type(0x7FFF)), odd)
                upper = builder.lshr(bits, bits.type(16))
                values = builder.trunc(upper, ir.VectorType(_SHORT, RUN))
            builder.store(values, builder.bitcast(place, values.type.as_pointer()), align=2)

    return types.void(packed, types.intp, out, types.intp, types.intp, kind), emit


@_literal_intrinsic
def _dot_row(_: Any, packed: Any, byte: Any, given: Any, index: Any, blocks: Any, kind: Any) -> Any:
    """Return the dot product of a row's weights and some floats."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        sums = cgutils.alloca_once_value(builder, _FLOATS(None))
        for values, place in _runs(context, builder, signature, args):
            inputs = builder.load(builder.bitcast(place, _FLOATS.as_pointer()), align=4)
            terms = builder.fmul(values, inputs, flags=["contract"])
            builder.store(builder.fadd(builder.load(sums), terms, flags=["contract"]), sums)
        total, pick = builder.load(sums), _Block(builder, None).pick
        while (count := total.type.count // 2) > 0:
            halves = (pick(total, total, list(range(at, at + count))) for at in (0, count))
            total = builder.fadd(*halves)
        return builder.extract_element(total, _INT(0))

    return types.float32(packed, types.intp, given, types.intp, types.intp, kind), emit


@cache
def _loops(kind: Kind) -> tuple[Any, Any]:
    # numba's cache tells closures apart by these numbers, and the intrinsics see them as constants.
    number, size = int(kind), _block_size(kind)[1]

    def write(packed: Any, out: Any) -> None:
        stride = packed.shape[1]
        for row in prange(len(packed)):
            at = numba.int64(row)
            _write_row(packed, at * stride, out, at * out.shape[1], stride // size, number)

    def multiply(packed: Any, values: Any, out: Any) -> None:
        stride, (tokens, columns) = packed.shape[1], values.shape
        for row in prange(len(packed)):
            at = numba.int64(row) * stride
            for token in range(tokens):
                out[token, row] = _dot_row(
                    packed, at, values, token * columns, stride // size, number
                )

    threaded = njit(cache=True, error_model="numpy", parallel=True)
    return threaded(write), threaded(multiply)


@cache
def _converts_halves() -> bool:
    """Without an instruction for float16, LLVM would call a function that numba does not link."""
    if platform.machine().lower() in ("arm64", "aarch64"):
        return True
    features = numba.config.CPU_FEATURES  # type: ignore[attr-defined]
    return "+f16c" in (binding.get_host_cpu_features().flatten() if features is None else features)


@cache
def can_decode(kind: Kind, columns: int) -> bool:
    """Tell whether the functions below take rows of this type and length, on this processor."""
    return kind in DECODERS and not columns % RUN and _converts_halves()


def _check(packed: torch.Tensor, kind: Kind, columns: int) -> None:
    weights, size = _block_size(kind)
    if packed.shape[1] * weights != columns * size or columns % weights:
        raise ValueError(f"Rows of {packed.shape[1]} bytes of {kind.name} are not {columns} long.")


def decode_into(out: torch.Tensor, packed: torch.Tensor, kind: Kind) -> torch.Tensor:
    """Fill the first rows of a contiguous float32 or bfloat16 matrix, and return those."""
    out = out.narrow(0, 0, len(packed))
    _check(packed, kind, out.shape[1])
    share_threads()
    floats = out.view(torch.int16) if out.dtype == torch.bfloat16 else out
    _loops(kind)[0](packed.contiguous().numpy(), floats.numpy())
    return out


def multiply_few(values: torch.Tensor, packed: torch.Tensor, kind: Kind) -> torch.Tensor:
    """Return `values @ W.T` in float32. Each token decodes W anew, so this suits only a few."""
    *lead, columns = values.shape
    _check(packed, kind, columns)
    share_threads()
    # A small matrix takes no longer than a few calls of torch, so NumPy does the rest.
    inputs = np.ascontiguousarray(values.float().numpy(force=True)).reshape(-1, columns)
    rows = np.ascontiguousarray(packed.numpy())
    out = np.empty((len(inputs), len(rows)), np.float32)
    _loops(kind)[1](rows, inputs, out)
    return torch.from_numpy(out.reshape(*lead, len(rows)))
