"""The Q1_0 format, and rows of any GGML type as floats.

A Q1_0 block holds 128 weights of a row in 18 bytes: a float16 scale d, then one bit for each
weight, lowest first, which is 1 for +d and 0 for -d.
"""

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

BLOCK = 128
BLOCK_BYTES = 18
FLOAT_TYPES = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}


def quantise(weights: NDArray[np.floating]) -> NDArray[np.uint8]:
    """Pack rows whose length is a multiple of 128, into the same bytes as llama.cpp."""
    if weights.shape[-1] % BLOCK:
        raise ValueError(f"A row of {weights.shape[-1]} weights is not a multiple of {BLOCK}.")
    blocks = np.asarray(weights, np.float32).reshape(-1, BLOCK)
    # A running sum rounds as llama.cpp's loop does; NumPy's pairwise sum would not.
    scales = (np.cumsum(np.abs(blocks), axis=1)[:, -1:] / BLOCK).astype("<f2")
    signs = np.packbits(blocks >= 0, axis=1, bitorder="little")
    return np.hstack([scales.view(np.uint8), signs]).reshape(*weights.shape[:-1], -1)


def expand(rows: torch.Tensor, kind: Type = Type.Q1_0) -> torch.Tensor:
    """Turn stored rows, (count, bytes), into float32 rows on the same device."""
    if kind in FLOAT_TYPES:
        return rows.view(FLOAT_TYPES[kind]).float()
    if kind == Type.Q1_0:
        blocks = rows.reshape(-1, BLOCK_BYTES)
        scales = blocks[:, :2].view(torch.float16).float()[:, :, None]
        bits = 1 << torch.arange(8, dtype=torch.uint8, device=rows.device)
        return torch.where(blocks[:, 2:, None] & bits != 0, scales, -scales).view(len(rows), -1)
    from transformers.integrations.gguf import dequant

    if kind in dequant.GGML_BLOCK:
        return dequant.dequantize(rows, kind).view(len(rows), -1)
    # The rarer types have no torch code, so they pass through the CPU.
    return torch.from_numpy(gguf.dequantize(rows.cpu().numpy(), kind)).to(rows.device)


def scales_are_finite(rows: NDArray[np.uint8]) -> bool:
    """Tell whether Q1_0 rows hold no NaN and no infinity, without expanding them."""
    exponents = rows.reshape(-1, BLOCK_BYTES)[:, 1] & 0x7C  # The scale's upper byte
    return bool(exponents.max() != 0x7C)
