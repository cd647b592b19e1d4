"""Keep a training step's memory close to that of the packed weights."""

import ctypes
import platform
from typing import Any

import psutil
import torch

from nawah_lib.onebit.layers import lora_parameters

_SLACK = 96 << 20  # Growth of resident memory after which free pages go back to the system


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
