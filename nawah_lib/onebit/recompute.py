"""Train a packed model in little memory: recompute each block, but not its costliest products."""

import ctypes
import platform
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any

import psutil
import torch
from torch.utils.checkpoint import checkpoint

from nawah_lib.onebit.layers import PackedLinear, lora_parameters
from nawah_lib.training.compat import enable_checkpointing

KEPT_BYTES = 256 << 20  # Of products with frozen matrices, from a forward pass to its backward pass
_SLACK = 96 << 20  # Growth of resident memory after which free pages go back to the system


def recompute_blocks(model: Any) -> None:
    """Keep each block's input, and `KEPT_BYTES` of products, for the backward pass.

    That pass stops at the first block that has a pair. With the precision `auto`, a CPU keeps
    float32 products as float16 if they would not all fit otherwise.
    """
    enable_checkpointing(model, use_reentrant=True)
    model.disable_input_require_grads()
    blocks = list(model.model.layers)
    if model.model.embed_tokens.lora_a is None:
        while blocks and not lora_parameters(blocks[0]):
            blocks.pop(0).gradient_checkpointing = False
    costly = [
        layer
        for block in blocks
        for layer in block.modules()
        if isinstance(layer, PackedLinear) and not layer.uses_tables
        if layer is not block.mlp.down_proj
    ]
    # For each layer, a token's numbers in all products up to its own
    costs = dict(zip(costly, accumulate(layer.shape[0] for layer in costly), strict=True))
    total, exact = max(costs.values(), default=0), model.lm_head.precision
    may_round = model.precision == "auto" and model.device.type == "cpu" and exact.itemsize == 4

    def checkpointed(block: Any, forward: Any, hidden: torch.Tensor, *more: Any) -> Any:
        room = KEPT_BYTES // hidden.shape[:-1].numel()  # For each token
        dtype = torch.float16 if may_round and 4 * total > room else exact
        keep = [x for x in block.modules() if x in costs and costs[x] * dtype.itemsize <= room]
        run = _keeping_products(forward, keep, block.mlp.down_proj, dtype)
        if torch.is_grad_enabled():  # Or else a reentrant checkpoint gives no gradients at all
            hidden.requires_grad_()
        # The reentrant form builds no graph on the way up. The other's thousands of small nodes
        # land between freed activations, and keep the allocator from using that space again.
        return checkpoint(run, hidden, *more, use_reentrant=True)

    for block in blocks:
        block._gradient_checkpointing_func = partial(checkpointed, block)


def _keeping_products(
    forward: Callable[..., Any], layers: list[PackedLinear], last: PackedLinear, dtype: torch.dtype
) -> Callable[..., Any]:
    """Wrap a block's `forward`, so that its second call recalls these layers' products."""
    kept: dict[PackedLinear, torch.Tensor] = {}

    def keep(layer: PackedLinear, values: torch.Tensor) -> torch.Tensor:
        out = layer.multiply(values, False)
        fits = dtype != torch.float16 or max(map(abs, out.aminmax())) < torch.finfo(dtype).max
        if layer is not last and fits:
            kept[layer] = out.detach().to(dtype)
        return out

    def recall(layer: PackedLinear, values: torch.Tensor) -> torch.Tensor:
        if layer is last:  # It is only added to the block's output, so no gradient depends on it.
            return values.new_zeros(*values.shape[:-1], layer.shape[0])
        if layer not in kept:  # Too large for float16, or wanted by a second backward pass
            return layer.multiply(values, False)
        return kept.pop(layer).to(values.dtype)

    def run(*inputs: Any) -> Any:
        for layer in (*layers, last):
            layer.product = recall if torch.is_grad_enabled() else keep
        try:
            return forward(*inputs)
        finally:
            for layer in (*layers, last):
                layer.product = None

    return run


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
