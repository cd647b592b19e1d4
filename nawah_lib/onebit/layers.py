"""Layers that keep a GGUF tensor as it is stored, with a LoRA pair beside, in little memory."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray
from torch import nn
from torch.nn import functional as F

from nawah_lib.onebit import decoders, kernel
from nawah_lib.onebit.container import Kind, StoredTensor
from nawah_lib.onebit.q1 import FLOAT_TYPES, expand, quantise
from nawah_lib.onebit.rotation import Rotation

# Weights that the torch path expands at once: 8 MiB of float32 on a CPU, 128 MiB on a GPU
CPU_TILE, GPU_TILE = 2**21, 2**25
_FEW_TOKENS = 2  # Up to so many, decoding a matrix for each beats writing its weights out once.


def mapped(tensor: StoredTensor) -> torch.Tensor:
    """Return a tensor's stored rows without copying them. Writing to them kills the process."""
    with warnings.catch_warnings(action="ignore"):  # torch has no read-only tensors, and says so.
        return torch.from_numpy(tensor.rows)


def tiled_multiply(
    values: torch.Tensor, packed: torch.Tensor, kind: Kind, columns: int, backward: bool
) -> torch.Tensor:
    """Return `values @ W.T`, or `values @ W` if `backward`, on any device and for any type."""
    height = max(1, (CPU_TILE if packed.is_cpu else GPU_TILE) // columns)
    if backward:
        out = values.new_zeros(len(values), columns, dtype=torch.float32)
    else:
        out = values.new_empty(len(values), len(packed))
    parts = tiles(packed.split(height), kind, columns, values.dtype)
    for top, tile in zip(range(0, len(packed), height), parts, strict=True):
        rows = slice(top, top + height)
        if not backward:
            torch.mm(values.detach(), tile.T, out=out[:, rows])
        elif tile.dtype == out.dtype:
            out.addmm_(values[:, rows], tile)
        else:
            out += values[:, rows] @ tile
    return out.to(values.dtype)


def tiles(
    parts: Sequence[torch.Tensor], kind: Kind, columns: int, dtype: torch.dtype
) -> Iterator[torch.Tensor]:
    """Yield each part's weights, which last only until the next are asked for."""
    stored_so = FLOAT_TYPES.get(kind) == dtype
    wanted = not stored_so and dtype in (torch.float32, torch.bfloat16) and parts[0].is_cpu
    if wanted and decoders.can_decode(kind, columns):
        # glibc seldom finds room for one of torch's aligned blocks where the last one lay.
        size = len(parts[0]) * columns * dtype.itemsize
        spare = np.empty(size + 64, np.uint8)
        tile = torch.from_numpy(spare[-spare.ctypes.data % 64 :][:size])
        tile = tile.view(dtype).view(-1, columns)
        return (decoders.decode_into(tile, part, kind) for part in parts)
    return (part.view(dtype) if stored_so else expand(part, kind).to(dtype) for part in parts)


class PackedMatrix(nn.Module):
    """A frozen matrix in its stored bytes. Its LoRA pair, if any, is in the file's order too."""

    packed: torch.Tensor
    lora_a: nn.Parameter | None
    lora_b: nn.Parameter | None
    rotation: Rotation | None  # Of the inputs that the stored matrix expects

    def __init__(self, name: str, tensor: StoredTensor) -> None:
        super().__init__()
        self.name, self.kind, self.shape = name, tensor.kind, tensor.shape
        # Out of the state dict, since loading one would write to the read-only map.
        self.register_buffer("packed", mapped(tensor), persistent=False)
        self.register_parameter("lora_a", None)
        self.register_parameter("lora_b", None)
        self.register_module("rotation", None)
        self.alpha, self.precision = 0.0, torch.float32

    def attach(self, a: torch.Tensor, b: torch.Tensor, alpha: float) -> None:
        """Add (alpha / rank) * B @ A to the matrix, with trainable copies of A and B."""
        device = self.packed.device
        self.lora_a, self.lora_b = (nn.Parameter(x.to(device, copy=True)) for x in (a, b))
        self.alpha = alpha

    def _updated(self, base: torch.Tensor, reduced: torch.Tensor) -> torch.Tensor:
        """Add the pair's share to the base's outputs, given the inputs' product with A."""
        assert self.lora_b is not None
        rank = reduced.shape[-1]
        scaled = reduced.reshape(-1, rank) * (self.alpha / rank)
        return torch.addmm(base.view(-1, base.shape[-1]), scaled, self.lora_b.T).view_as(base)

    def extra_repr(self) -> str:
        return f"{self.name}, {self.kind.name}, {self.shape}"


class PackedEmbedding(PackedMatrix):
    """Expands only the rows that are looked up."""

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        out = expand(self.packed.index_select(0, ids.flatten()), self.kind).view(*ids.shape, -1)
        out = self.rotation.undo(out) if self.rotation else out
        return out if self.lora_a is None else self._updated(out, F.embedding(ids, self.lora_a))


class PackedLinear(PackedMatrix):
    """A linear layer. The orders rearrange its inputs and outputs, so that no byte need move."""

    input_order: torch.Tensor | None
    output_order: torch.Tensor | None
    bias: nn.Parameter | None  # In the order of the outputs

    def __init__(self, name: str, tensor: StoredTensor) -> None:
        super().__init__(name, tensor)
        self.register_buffer("input_order", None, persistent=False)
        self.register_buffer("output_order", None, persistent=False)
        self.register_parameter("bias", None)
        self.in_fixed_point = False  # Only for ternary rows that the kernel takes
        # While a block is checkpointed, this stands in for the forward product with the base.
        self.product: Callable[[PackedLinear, torch.Tensor], torch.Tensor] | None = None

    @property
    def uses_tables(self) -> bool:
        """Whether the kernel multiplies, which is cheap to repeat. It rounds ternary products."""
        return self.packed.is_cpu and (self.kind == Type.Q1_0 or self.in_fixed_point)

    def multiply(self, values: torch.Tensor, backward: bool) -> torch.Tensor:
        """Multiply by the base matrix or its transpose, outside autograd."""
        if (rotation := self.rotation) is None:
            return self._multiply_stored(values, backward)
        if backward:
            return rotation.undo(self._multiply_stored(values, True))
        return self._multiply_stored(rotation(values), False)

    def _multiply_stored(self, values: torch.Tensor, backward: bool) -> torch.Tensor:
        packed, columns = self.packed, self.shape[1]
        few = packed.is_cpu and values.numel() <= _FEW_TOKENS * columns and not backward
        if few and decoders.can_decode(self.kind, columns):
            out = decoders.multiply_few(values, packed, self.kind)
            return out if out.dtype == values.dtype else out.to(values.dtype)
        flat = values.reshape(-1, values.shape[-1])
        if self.uses_tables:
            out = kernel.fused_multiply(flat, packed, backward, self.kind)
        else:
            flat = flat if self.precision == torch.float32 else flat.to(self.precision)
            out = tiled_multiply(flat, packed, self.kind, columns, backward)
        return out.to(values.dtype).view(*values.shape[:-1], out.shape[-1])

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        inputs = _reorder(inputs, self.input_order)
        if inputs.requires_grad or self.product:
            out = _FrozenProduct.apply(inputs, self, False)
        else:
            out = self.multiply(inputs, False)
        if self.lora_a is not None:
            out = self._updated(out, F.linear(inputs, self.lora_a))
        out = _reorder(out, self.output_order)
        return out if self.bias is None else out + self.bias


def pack_linear(
    weights: NDArray[np.floating], name: str = "packed", kind: Kind = Type.Q1_0
) -> PackedLinear:
    """Return a layer that holds a dense matrix [out, in]; `in` is a multiple of the block."""
    return PackedLinear(name, StoredTensor(kind, weights.shape, quantise(weights, kind)))


def _reorder(values: torch.Tensor, order: torch.Tensor | None) -> torch.Tensor:
    return values if order is None else values.gather(-1, order.expand_as(values))


class _FrozenProduct(torch.autograd.Function):
    """A product with a constant matrix, whose gradient needs nothing saved but the layer."""

    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, layer: PackedLinear, backward: bool) -> Any:
        ctx.layer, ctx.is_backward = layer, backward
        if layer.product and not backward:
            return layer.product(layer, values)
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
