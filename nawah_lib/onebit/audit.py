"""The probe's instruments: which bytes changed, where gradients went, what was left expanded."""

import gc
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
import xxhash
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray
from torch import nn

from nawah_lib.onebit.layers import CPU_TILE, PackedLinear, PackedMatrix, packed_layers
from nawah_lib.onebit.q1 import BLOCK, expand

_CHUNK, _COLUMNS = 2**22, 2**12
_OPENING = 32  # Weights by which a tile is recognised


class ByteLedger:
    """Remembers tensors' bytes in a thousandth of their size, to count those that change later.

    A hash of each 4 MiB finds any change. Its parity in 4,096 columns then counts the bytes:
    exactly, unless two of them lie a multiple of 4,096 apart, when the count is too low.
    """

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._marks = {
            name: [(xxhash.xxh3_128_digest(chunk), _parity(chunk)) for chunk in _chunks(tensor)]
            for name, tensor in tensors.items()
        }

    def changes(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, int]:
        """Return the number of changed bytes of each tensor that has any."""
        counts = {
            name: sum(
                max(1, int(np.count_nonzero(parity != _parity(chunk))))
                for (digest, parity), chunk in zip(marks, _chunks(tensors[name]), strict=True)
                if digest != xxhash.xxh3_128_digest(chunk)
            )
            for name, marks in self._marks.items()
        }
        return {name: count for name, count in counts.items() if count}


def _chunks(tensor: torch.Tensor) -> Iterator[Any]:
    return (
        part.cpu().numpy() for part in tensor.detach().flatten().view(torch.uint8).split(_CHUNK)
    )


def _parity(chunk: NDArray[np.uint8]) -> NDArray[np.uint8]:
    whole = len(chunk) - len(chunk) % _COLUMNS
    parity = np.bitwise_xor.reduce(chunk[:whole].reshape(-1, _COLUMNS), axis=0)
    parity[: len(chunk) - whole] ^= chunk[whole:]
    return parity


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
        assert isinstance(model.lm_head, PackedLinear)
        self.places[model.lm_head.name] = model.lm_head
        for name, module in self.places.items():
            module.register_forward_hook(partial(self._follow, name))

    def _follow(self, name: str, module: nn.Module, inputs: Any, output: torch.Tensor) -> None:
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


@contextmanager
def watching_memory() -> Iterator[None]:
    """Let `expanded_bytes` see the tensors made inside the block, and none made before it."""
    gc.freeze()  # The collector then lists only newer objects.
    try:
        # Tensors saved for the backward pass become Python objects, which the collector lists.
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved):
            yield
    finally:
        gc.unfreeze()


def expanded_bytes(model: nn.Module, embedded: torch.Tensor) -> int:
    """Count the bytes of expanded weights that are alive now, inside `watching_memory`.

    These are all floats that a packed layer holds besides its pair, and all floats anywhere,
    the autograd graph included, whose values are those of Q1_0 blocks or start as a tile of another
    matrix does. `embedded` is the micro-batch's rows of the embedding, which have such values but
    are an activation.
    """
    layers = packed_layers(model).values()
    held = [
        value
        for layer in layers
        for name, value in (vars(layer) | layer._buffers | layer._parameters).items()
        if name not in ("lora_a", "lora_b", "bias", "_buffers", "_parameters")
    ]
    found = list(_floats(_inside(held)))
    alive = gc.get_objects()
    arrays = [x for x in _inside(gc.get_referents(*alive), tracked=False) if type(x) is np.ndarray]
    # A pair may well look like a block, when one step has moved all of B equally far from zero.
    pairs = {
        half.data_ptr()
        for layer in layers
        for half in (layer.lora_a, layer.lora_b)
        if half is not None
    }
    openings = {opening for layer in layers for opening in _openings(layer)}
    for tensor in _floats(alive + arrays):
        alike = _looks_expanded(tensor) or not openings.isdisjoint(map(_rounded, _starts(tensor)))
        if tensor.data_ptr() not in pairs and alike:
            signs = tensor.sign().flatten().to(embedded)
            if not torch.equal(signs, embedded.sign().flatten()):
                found.append(tensor)
    storages = [tensor.untyped_storage() for tensor in found]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def _inside(values: Iterable[Any], tracked: bool = True) -> Iterator[Any]:
    """Open plain containers; without `tracked`, only those that the collector does not list."""
    for value in values:
        if type(value) in (dict, list, tuple) and (tracked or not gc.is_tracked(value)):
            yield from _inside(gc.get_referents(value), tracked)
        else:
            yield value


def _floats(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        kind = type(value)  # isinstance would wake lazy modules and proxies.
        if kind is np.ndarray and value.dtype in (np.float16, np.float32, np.float64):
            if value.flags.writeable and (value.flags.c_contiguous or value.flags.f_contiguous):
                yield torch.from_numpy(value)
        elif (
            kind in (torch.Tensor, nn.Parameter) and value.is_floating_point() and not value.is_meta
        ):
            yield value


def _starts(tensor: torch.Tensor, count: int = _OPENING) -> list[torch.Tensor]:
    """Return a tensor's first values in memory, so that no view hides them, and down a column."""
    if tensor.numel() < count:
        return []
    runs = [tensor.detach().as_strided((count,), (1,))] if 0 not in tensor.stride() else []
    if tensor.ndim == 2 and len(tensor) >= count:
        runs.append(tensor.detach()[:count, 0])
    return runs


def _rounded(values: torch.Tensor) -> tuple[float, ...]:
    return tuple(values.bfloat16().tolist())


def _openings(layer: PackedMatrix) -> set[tuple[float, ...]]:
    """Return how each tile of a matrix starts, once it is expanded in any precision."""
    if layer.kind == Type.Q1_0:
        return set()
    rows = layer.packed[:: max(1, CPU_TILE // layer.shape[1])].contiguous()
    starts = expand(rows, layer.kind)[:, :_OPENING]
    return {_rounded(row) for row in (*starts, *starts.half()) if len(row.unique()) > 2}


def _looks_expanded(tensor: torch.Tensor) -> bool:
    """Tell whether a tensor starts with 128 values of +d and -d, for a d that float16 holds."""
    for run in _starts(tensor, BLOCK):
        values = set(run.tolist())
        if len(values) == 2 and sum(values) == 0:
            with np.errstate(over="ignore"):
                return float(np.float16(max(values))) == max(values)
    return False
