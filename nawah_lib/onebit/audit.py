"""The probe's instruments: which bytes changed, where gradients went, what was left expanded."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import nn
from torch.utils._pytree import tree_leaves

from nawah_lib.onebit.layers import packed_layers

_COLUMNS = 4096
Checksums = dict[str, tuple[bytes, NDArray[np.uint8]]]


def checksums(tensors: Mapping[str, torch.Tensor]) -> Checksums:
    """Return each tensor's hash, with the parity of its bytes in 4,096 columns."""
    sums = {}
    for name, tensor in tensors.items():
        data: Any = tensor.detach().flatten().view(torch.uint8).cpu().numpy()
        whole, rest = np.split(data, [len(data) // _COLUMNS * _COLUMNS])
        parity = np.bitwise_xor.reduce(whole.reshape(-1, _COLUMNS), axis=0)
        parity[: len(rest)] ^= rest
        sums[name] = xxhash.xxh3_128_digest(data), parity
    return sums


def changed_bytes(before: Checksums, after: Checksums) -> dict[str, int]:
    """Return the number of changed bytes of each tensor that has any.

    The hashes find any change. The count is too low if two lie a multiple of 4,096 bytes apart.
    """
    return {
        name: max(1, int(np.count_nonzero(parity != after[name][1])))
        for name, (digest, parity) in before.items()
        if digest != after[name][0]
    }


class GradientTrace:
    """Records the gradient's norm at the output of every block, norm and packed linear layer."""

    def __init__(self, model: Any) -> None:
        self.norms: dict[str, float] = {}
        self.places: dict[str, nn.Module] = {}
        for index, block in enumerate(model.model.layers):
            self.places[f"blk.{index}"] = block
            self.places[f"blk.{index}.attn_norm"] = block.input_layernorm
            self.places[f"blk.{index}.ffn_norm"] = block.post_attention_layernorm
            self.places |= packed_layers(block)
        self.places[model.lm_head.name] = model.lm_head
        for name, module in self.places.items():
            module.register_forward_hook(partial(self._watch, name))

    def _watch(self, name: str, module: nn.Module, inputs: Any, output: torch.Tensor) -> None:
        if output.requires_grad:
            output.register_hook(partial(self._record, name))

    def _record(self, name: str, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            self.norms[name] = float(gradient.double().norm())

    def gaps(self) -> list[str]:
        """Name the places that no finite gradient reached, and the blocks where it was zero."""
        return [
            name
            for name in self.places
            if not np.isfinite(self.norms.get(name, np.nan))
            or (name.count(".") == 1 and self.norms[name] == 0)
        ]


def expanded_bytes(model: nn.Module, saved: list[torch.Tensor], tokens: int) -> int:
    """Count the bytes of float matrices that a model's modules hold, or that autograd `saved`.

    The model's parameters do not count, nor does what has a side of `tokens` or less.
    """
    held = tree_leaves([vars(module) for module in model.modules()])
    held = [torch.as_tensor(one) for one in held if isinstance(one, torch.Tensor | np.ndarray)]
    sizes = {
        one.untyped_storage().data_ptr(): one.untyped_storage().nbytes()
        for one in (*held, *saved)
        if one.is_floating_point() and one.ndim == 2 and min(one.shape) > tokens
    }
    for parameter in model.parameters():
        sizes.pop(parameter.untyped_storage().data_ptr(), None)
    return sum(sizes.values())
