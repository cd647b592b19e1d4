"""Layers that keep a GGUF tensor as it is stored, with a LoRA pair beside, in little memory."""

import ctypes
import platform
import warnings
from typing import Any

import numpy as np
import psutil
import torch
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray
from torch import nn
from torch.nn import functional as F

from nawah_lib.onebit.container import StoredTensor
from nawah_lib.onebit.q1 import expand, quantise

# Weights that the torch path expands at once: 8 MiB of float32 on a CPU, 128 MiB on a GPU
CPU_TILE, GPU_TILE = 2**21, 2**25
_SLACK = 96 << 20  # Growth of resident memory after which free pages go back to the system


def mapped(tensor: StoredTensor) -> torch.Tensor:
    """Return a tensor's stored rows without copying them. Writing to them kills the process."""
    with warnings.catch_warnings(action="ignore"):  # torch has no read-only tensors, and says so.
        return torch.from_numpy(tensor.rows)


def tiled_multiply(
    values: torch.Tensor, packed: torch.Tensor, kind: Type, columns: int, backward: bool
) -> torch.Tensor:
    """Return `values @ W.T`, or `values @ W` if `backward`, on any device and for any type."""
    height = max(1, (CPU_TILE if packed.is_cpu else GPU_TILE) // columns)
    out = values.new_zeros(len(values), columns if backward else len(packed), dtype=torch.float32)
    for top in range(0, len(packed), height):
        tile = expand(packed[top : top + height], kind).to(values.dtype)
        if backward:
            out += values[:, top : top + height] @ tile
        else:
            out[:, top : top + height] = values @ tile.T
    return out.to(values.dtype)


class PackedMatrix(nn.Module):
    """A frozen matrix in its stored bytes. Its LoRA pair, if any, is in the file's order too."""

    packed: torch.Tensor
    lora_a: nn.Parameter | None
    lora_b: nn.Parameter | None

    def __init__(self, name: str, tensor: StoredTensor) -> None:
        super().__init__()
        self.name, self.kind, self.shape = name, tensor.kind, tensor.shape
        # Out of the state dict, since loading one would write to the read-only map.
        self.register_buffer("packed", mapped(tensor), persistent=False)
        self.register_parameter("lora_a", None)
        self.register_parameter("lora_b", None)
        self.alpha = 0.0

    def attach(self, a: torch.Tensor, b: torch.Tensor, alpha: float) -> None:
        """Add (alpha / rank) * B @ A to the matrix, with trainable copies of A and B.

        An alpha of 0 stands for the rank, as in llama.cpp.
        """
        device = self.packed.device
        self.lora_a, self.lora_b = (nn.Parameter(x.to(device, copy=True)) for x in (a, b))
        self.alpha = alpha

    def _up_project(self, reduced: torch.Tensor) -> torch.Tensor:
        assert self.lora_b is not None
        return F.linear(reduced * (self.alpha / reduced.shape[-1] or 1.0), self.lora_b)

    def extra_repr(self) -> str:
        return f"{self.name}, {self.kind.name}, {self.shape}"


class PackedEmbedding(PackedMatrix):
    """Expands only the rows that are looked up."""

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        out = expand(self.packed.index_select(0, ids.flatten()), self.kind).view(*ids.shape, -1)
        return out if self.lora_a is None else out + self._up_project(F.embedding(ids, self.lora_a))


class PackedLinear(PackedMatrix):
    """A linear layer. The orders rearrange its inputs and outputs, so that no byte need move."""

    input_order: torch.Tensor | None
    output_order: torch.Tensor | None
    bias: nn.Parameter | None  # In the order of the outputs

    def __init__(
        self,
        name: str,
        tensor: StoredTensor,
        input_order: torch.Tensor | None = None,
        output_order: torch.Tensor | None = None,
    ) -> None:
        super().__init__(name, tensor)
        self.register_buffer("input_order", input_order, persistent=False)
        self.register_buffer("output_order", output_order, persistent=False)
        self.register_parameter("bias", None)

    def multiply(self, values: torch.Tensor, backward: bool) -> torch.Tensor:
        """Multiply by the base matrix or its transpose, outside autograd."""
        flat = values.reshape(-1, values.shape[-1])
        if self.kind == Type.Q1_0 and self.packed.is_cpu:
            from nawah_lib.onebit.kernel import fused_multiply

            out = fused_multiply(flat, self.packed, backward)
        else:
            out = tiled_multiply(flat, self.packed, self.kind, self.shape[1], backward)
        return out.view(*values.shape[:-1], out.shape[-1])

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        if self.input_order is not None:
            inputs = _reorder(inputs, self.input_order)
        out = _FrozenProduct.apply(inputs, self, False)
        if self.lora_a is not None:
            out = out + self._up_project(F.linear(inputs, self.lora_a))
        if self.output_order is not None:
            out = _reorder(out, self.output_order)
        return out if self.bias is None else out + self.bias


def pack_linear(weights: NDArray[np.floating], name: str = "packed") -> PackedLinear:
    """Return a layer that holds a dense matrix [out, in] as Q1_0; `in` is a multiple of 128."""
    return PackedLinear(name, StoredTensor(Type.Q1_0, weights.shape, quantise(weights)))


def _reorder(values: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
    return values.gather(-1, order.expand_as(values))


class _FrozenProduct(torch.autograd.Function):
    """A product with a constant matrix, whose gradient needs nothing saved but the layer."""

    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, layer: PackedLinear, backward: bool) -> Any:
        ctx.layer, ctx.is_backward = layer, backward
        return layer.multiply(values, backward)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return _FrozenProduct.apply(gradient, ctx.layer, not ctx.is_backward), None, None


def packed_layers(model: nn.Module) -> dict[str, PackedMatrix]:
    """Return a model's packed layers by their tensors' names in the file."""
    return {layer.name: layer for layer in model.modules() if isinstance(layer, PackedMatrix)}


def lora_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return the adapter's parameters by their names in an adapter file."""
    return {
        f"{name}.{half}": getattr(layer, half)
        for name, layer in packed_layers(model).items()
        for half in ("lora_a", "lora_b")
        if getattr(layer, half) is not None
    }


def recompute_blocks(model: Any) -> None:
    """Keep only each block's input for the backward pass, which stops at the first pair."""
    # The reentrant form builds no graph on the way up. The other's thousands of small nodes land
    # between freed activations, and keep the allocator from using that space again.
    model.activation_checkpointing_enable({"use_reentrant": True})
    model.disable_input_require_grads()
    if model.model.embed_tokens.lora_a is not None:
        return
    for block in model.model.layers:
        if lora_parameters(block):
            block.register_forward_pre_hook(_start_the_graph)
            return
        block.gradient_checkpointing = False


def _start_the_graph(block: Any, inputs: tuple[torch.Tensor, ...]) -> None:
    """A reentrant checkpoint gives no gradients at all unless its input wants one."""
    if torch.is_grad_enabled():
        inputs[0].requires_grad_()


def release_free_memory(model: Any) -> None:
    """Between blocks, hand back the holes that glibc's heap collects as tensors come and go.

    Doing so every time would cost a page fault for each 4 KiB of every block's activations.
    """
    if platform.libc_ver()[0] != "glibc" or model.device.type != "cpu":
        return
    trim, process, settled = ctypes.CDLL(None).malloc_trim, psutil.Process(), 0

    def look(*_: object) -> None:
        nonlocal settled
        resident = process.memory_info().rss
        if not settled:  # One block after a release, its working memory is back in use.
            settled = resident
        elif resident > settled + _SLACK:
            trim(0)
            settled = 0

    # A block's own hooks do not run when it is recomputed, but those of its first norm do.
    for module in (*(block.input_layernorm for block in model.model.layers), model.lm_head):
        module.register_forward_pre_hook(look)
    trim(0)
