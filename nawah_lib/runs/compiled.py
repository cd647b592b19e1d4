"""What the numba loops of several packages share."""

from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

intrinsic: Any = extending.intrinsic  # numba's own annotations misjudge how an intrinsic is called.


def element_pointer(context: Any, builder: Any, signature: Any, args: Any, target: Any) -> Any:
    """Point at element `args[1]` of the contiguous array `args[0]`, counted flat."""
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    return builder.bitcast(builder.gep(data, [args[1]]), target.as_pointer())


def prefetch(builder: Any, pointer: Any, locality: int) -> None:
    """Emit a hint to load the byte at a pointer: into L1 at a locality of 3, and L2 at 2."""
    flag = ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [pointer.type, flag, flag, flag])
    hint = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(hint, [pointer, flag(0), flag(locality), flag(1)])  # To read, as data


def _prefetcher(locality: int) -> Any:
    """Return an intrinsic that starts to load a flat index, which may lie outside its array."""

    def typed(_: Any, array: Any, index: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            pointer = element_pointer(context, builder, signature, args, ir.IntType(8))
            prefetch(builder, pointer, locality)

        return types.void(array, types.intp), emit

    return intrinsic(typed)


prefetch_to_l1, prefetch_to_l2 = _prefetcher(3), _prefetcher(2)
