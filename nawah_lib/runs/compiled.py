"""What the numba loops of several packages share."""

from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

intrinsic: Any = extending.intrinsic  # numba's own annotations misjudge how an intrinsic is called.


@intrinsic
def prefetch_row(_: Any, array: Any, row: Any) -> Any:
    """Ask the processor to start loading the beginning of a matrix's row."""

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        rows = context.make_array(array)(context, builder, arguments[0])
        index = [context.cast(builder, arguments[1], row, types.intp), cgutils.intp_t(0)]
        address = cgutils.get_item_pointer(context, builder, array, rows, index)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        call = builder.module.declare_intrinsic("llvm.prefetch", [cgutils.voidptr_t], kind)
        options = map(cgutils.int32_t, (0, 3, 1))  # To be read, into every cache, as data
        builder.call(call, [builder.bitcast(address, cgutils.voidptr_t), *options])

    return types.void(array, row), emit
