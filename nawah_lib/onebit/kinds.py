"""The tensor types that a file may hold: those that `gguf` knows, and three ternary ones.

Q2_0 is llama.cpp's. A block holds 64 weights of a row in 18 bytes: a float16 scale d, then two
bits for each weight, lowest first, which are 0 for -d, 1 for zero, 2 for +d and 3 for +2d.
The other two come from PrismML's fork of llama.cpp. PQ2_0 is Q2_0 with blocks of 128. PTQ1_0 holds
128 weights in 26 bytes of base-3 digits, which the scale follows.
"""

from enum import IntEnum

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType


class Ternary(IntEnum):
    """The ternary types, by their numbers in a file."""

    Q2_0 = 42
    PQ2_0 = 142
    PTQ1_0 = 143


Kind = GGMLQuantizationType | Ternary
_NOT_WEIGHTS = {"F64", "I8", "I16", "I32", "I64", "Q8_1", "Q8_K"}

# The weights and the bytes of a block
BLOCK_SIZES: dict[Kind, tuple[int, int]] = {
    Ternary.Q2_0: (64, 18),
    Ternary.PQ2_0: (128, 34),
    Ternary.PTQ1_0: (128, 28),
    **{kind: size for kind, size in GGML_QUANT_SIZES.items() if kind.name not in _NOT_WEIGHTS},
}
BY_NUMBER = {int(kind): kind for kind in BLOCK_SIZES}
BY_NAME = {kind.name: kind for kind in BLOCK_SIZES}

# A byte of PTQ1_0 is a fraction of 256, and multiplying it by a power of 3 brings a digit to the
# front. These are the byte and the power of each weight in a block.
PTQ1_BYTES, PTQ1_POWERS = zip(
    *(
        (byte, 3**digit)
        for first, last, digits in [(0, 16, 5), (16, 24, 5), (24, 26, 4)]
        for digit in range(digits)
        for byte in range(first, last)
    ),
    strict=True,
)
