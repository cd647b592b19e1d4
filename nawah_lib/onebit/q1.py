"""Pack rows at one or two bits, and expand rows of any GGML type on any device.

A Q1_0 block holds 128 weights of a row in 18 bytes: a float16 scale d, then one bit for each
weight, lowest first, which is 1 for +d and 0 for -d. A Q2_0 block holds 64 in 18 bytes: d, then two
bits for each, which are 0 to 3 for -d, 0, +d and +2d. PrismML's fork of llama.cpp adds PQ2_0, which
is Q2_0 with blocks of 128, and PTQ1_0, with 128 weights in 26 bytes of base-3 digits and then d.
"""

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from nawah_lib.onebit.container import BLOCK_SIZES, Kind, Ternary

BLOCK = 128  # Weights in a block of Q1_0
FLOAT_TYPES: dict[Kind, torch.dtype] = {
    Type.F32: torch.float32,
    Type.F16: torch.float16,
    Type.BF16: torch.bfloat16,
}
# The types whose block is a scale and then a code for each weight, with the bits of a code
CODE_BITS: dict[Kind, int] = {Type.Q1_0: 1, Ternary.Q2_0: 2, Ternary.PQ2_0: 2}
# A byte of PTQ1_0 is a fraction of 256, and multiplying it by a power of 3 brings a digit to the
# front. These are the byte and the power of each weight in a block.
PTQ1_BYTES = [*range(16)] * 5 + [*range(16, 24)] * 5 + [24, 25] * 4
PTQ1_POWERS = [3 ** PTQ1_BYTES[:at].count(byte) for at, byte in enumerate(PTQ1_BYTES)]


def quantise(weights: NDArray[np.floating], kind: Kind = Type.Q1_0) -> NDArray[np.uint8]:
    """Pack rows whose length is a multiple of the type's block, into llama.cpp's very bytes."""
    if kind not in CODE_BITS:
        return gguf.quantize(weights, Type(kind))
    if weights.shape[-1] % (block := BLOCK_SIZES[kind][0]):
        raise ValueError(f"A row of {weights.shape[-1]} weights is not a multiple of {block}.")
    blocks = np.asarray(weights, np.float32).reshape(-1, block)
    if kind == Type.Q1_0:
        # A running sum rounds as llama.cpp's loop does; NumPy's pairwise sum would not.
        scales, bits = np.cumsum(np.abs(blocks), axis=1)[:, -1:] / block, blocks >= 0
    else:
        scales = np.abs(blocks).max(axis=1, keepdims=True)
        ratios = blocks * (1 / np.where(scales > 0, scales, 1))
        bits = np.stack([np.abs(ratios) < 0.5, ratios >= 0.5], axis=2).reshape(len(blocks), -1)
    codes = np.packbits(bits, axis=1, bitorder="little")
    return np.hstack([scales.astype("<f2").view(np.uint8), codes]).reshape(*weights.shape[:-1], -1)


def expand(rows: torch.Tensor, kind: Kind = Type.Q1_0) -> torch.Tensor:
    """Turn stored rows, (count, bytes), into float32 rows on the same device."""
    if kind in FLOAT_TYPES:
        return rows.view(FLOAT_TYPES[kind]).float()
    blocks = rows.reshape(-1, BLOCK_SIZES[kind][1])
    if kind == Type.Q1_0:
        weights = torch.where(_fields(blocks[:, 2:], 1) != 0, scale := _half(blocks, 0), -scale)
    elif kind in CODE_BITS:
        weights = (_fields(blocks[:, 2:], 2).view(torch.int8) - 1) * _half(blocks, 0)
    elif kind == Ternary.PTQ1_0:
        fractions = blocks[:, PTQ1_BYTES] * blocks.new_tensor(PTQ1_POWERS)  # Modulo 256
        weights = ((3 * fractions.short() >> 8) - 1) * _half(blocks, 26)
    elif kind in (Type.Q4_0, Type.Q4_1, Type.Q5_0, Type.Q5_1):
        nibbles, has_fifths = blocks[:, -16:], kind in (Type.Q5_0, Type.Q5_1)
        fifths = _fields(blocks[:, -20:-16], 1) if has_fifths else 0
        levels = (torch.cat([nibbles & 15, nibbles >> 4], 1) | fifths << 4).view(torch.int8)
        if kind in (Type.Q4_0, Type.Q5_0):
            weights = (levels - (16 if has_fifths else 8)) * _half(blocks, 0)
        else:
            weights = levels * _half(blocks, 0) + _half(blocks, 2)
    else:
        from transformers.integrations.gguf import dequant

        if kind in dequant.GGML_BLOCK:
            weights = dequant.dequantize(rows, kind)
        else:  # The rarest types have no torch code, so they pass through the CPU.
            weights = torch.from_numpy(gguf.dequantize(rows.cpu().numpy(), Type(kind)))
    return weights.reshape(len(rows), -1).to(rows.device)


def _half(blocks: torch.Tensor, at: int) -> torch.Tensor:
    """Read the float16 at a byte of each block, as (blocks, 1)."""
    return blocks[:, at : at + 2].view(torch.float16).float()


def _fields(data: torch.Tensor, bits: int) -> torch.Tensor:
    """Split the bytes of each block into fields of so many bits, lowest first."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)
    return (data[:, :, None] >> shifts & 2**bits - 1).flatten(1)


def scales_are_finite(rows: NDArray[np.uint8], kind: Kind) -> bool:
    """Tell whether rows of a type in `CODE_BITS` hold no NaN or infinity, without expanding."""
    exponents = rows.reshape(-1, BLOCK_SIZES[kind][1])[:, 1] & 0x7C  # The scale's upper byte
    return bool(exponents.max() != 0x7C)
