"""What the probe observes in a model: changed bytes, gradients and expanded weights."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch.utils._pytree import tree_leaves

from nawah_lib.onebit import MICRO_BATCH
from nawah_lib.onebit.container import GGUFFile
from nawah_lib.onebit.layers import mapped, packed_layers

_COLUMNS = 4096  # Of the parity that counts changed bytes


def base_tensors(file: GGUFFile, model: Any) -> dict[str, torch.Tensor]:
    """Return the base model's tensors as the layers use them, and the rest of the file's."""
    return {
        **{name: mapped(tensor) for name, tensor in file.tensors.items()},
        **{name: layer.packed for name, layer in packed_layers(model).items()},
        **{name: p for name, p in model.named_parameters() if ".lora_" not in name},
    }


def checksum(tensor: torch.Tensor) -> tuple[bytes, NDArray[np.uint8]]:
    """Return a tensor's hash, and the parity of its bytes in 4,096 columns."""
    data: Any = tensor.detach().flatten().view(torch.uint8).cpu().numpy()
    whole, rest = np.split(data, [len(data) // _COLUMNS * _COLUMNS])
    parity = np.bitwise_xor.reduce(whole.reshape(-1, _COLUMNS), axis=0)
    parity[: len(rest)] ^= rest
    return xxhash.xxh3_128_digest(data), parity


def changed_bytes(before: tuple[bytes, NDArray[np.uint8]], tensor: torch.Tensor) -> int:
    """The hash finds any change. The count is too low if two lie in one column."""
    digest, parity = checksum(tensor)
    return max(int(digest != before[0]), int(np.count_nonzero(parity != before[1])))


def trace_gradients(places: dict[str, torch.nn.Module]) -> dict[str, float]:
    """Return a dict in which a backward pass records the gradient's norm at each place's output."""
    norms = dict.fromkeys(places, math.nan)

    def record(name: str, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            norms[name] = float(gradient.double().norm())

    def watch(name: str, _module: object, _inputs: object, output: torch.Tensor) -> None:
        if output.requires_grad:
            output.register_hook(partial(record, name))

    for name, module in places.items():
        module.register_forward_hook(partial(watch, name))
    return norms


def expanded_bytes(model: torch.nn.Module, saved: list[torch.Tensor]) -> int:
    """Count the bytes of float matrices that a model's modules hold, or that autograd `saved`.

    The model's parameters do not count, nor do activations, which have a micro-batch's rows.
    """
    held = tree_leaves([vars(module) for module in model.modules()])
    held = [torch.as_tensor(one) for one in held if isinstance(one, torch.Tensor | np.ndarray)]
    sizes = {
        one.untyped_storage().data_ptr(): one.untyped_storage().nbytes()
        for one in (*held, *saved)
        if one.is_floating_point() and one.ndim == 2 and min(one.shape) > MICRO_BATCH
    }
    for parameter in model.parameters():
        sizes.pop(parameter.untyped_storage().data_ptr(), None)
    return sum(sizes.values())
