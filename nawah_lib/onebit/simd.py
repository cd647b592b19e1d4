"""The few vector operations that the kernel needs, as numba intrinsics.

numba vectorises plain loops only when it can prove that arrays do not overlap, and never keeps
a short array in registers. These emit LLVM's generic vectors instead, which it lowers to
AVX-512, AVX2, SSE or NEON, whichever the machine has. Nothing here checks bounds.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

from nawah_lib.runs.compiled import intrinsic

LANES = 16
_FLOATS = ir.VectorType(ir.FloatType(), LANES)


class _Vector(types.Type):
    """`LANES` float32 values."""


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _FLOATS)


_vector = _Vector("nawah_vector")


def _pointer(context: Any, builder: Any, signature: Any, args: Any, target: Any) -> Any:
    """Point at element `args[1]` of the contiguous array `args[0]`, counted flat."""
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    return builder.bitcast(builder.gep(data, [args[1]]), target.as_pointer())


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """Read the vector that starts at a flat index of a float32 array."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = _pointer(context, builder, signature, args, _FLOATS)
        return builder.load(pointer, typ=_FLOATS, align=4)

    return _vector(array, types.intp), emit


@intrinsic
def store(_: Any, array: Any, index: Any, value: Any) -> Any:
    """Write a vector at a flat index of a float32 array."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _pointer(context, builder, signature, args, _FLOATS), align=4)

    return types.void(array, types.intp, value), emit


@intrinsic
def load_word(_: Any, array: Any, index: Any) -> Any:
    """Read the 64 bits that start at a flat index, aligned or not."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = ir.IntType(64)
        return builder.load(_pointer(context, builder, signature, args, word), typ=word, align=1)

    return types.int64(array, types.intp), emit


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start bringing a flat index into the cache. It may lie outside the array."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer, flag = _pointer(context, builder, signature, args, ir.IntType(8)), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, flag, flag, flag])
        hint = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(hint, [pointer, flag(0), flag(2), flag(1)])  # To read, into L2, as data

    return types.void(array, types.intp), emit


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
            pointer = _pointer(context, builder, signature, [args[0], index], _FLOATS)
            terms.append(builder.load(pointer, typ=_FLOATS, align=4))
        # Four short chains of additions keep the adders busy where one long one would wait.
        sums = terms[:4]
        for place, term in enumerate(terms[4:]):
            sums[place % 4] = builder.fadd(sums[place % 4], term)
        return builder.fadd(builder.fadd(*sums[:2]), builder.fadd(*sums[2:]))

    return _vector(tables, types.int64), emit
