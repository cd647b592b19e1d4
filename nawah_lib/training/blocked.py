"""Cross-entropy in blocks of rows, so that the logits of all positions never exist at once.

Each block's gradients are computed at once in the forward pass, while its logits are in cache.
Both functions return the sum over the rows whose label is not `IGNORE`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from nawah_lib.runs.errors import InputError

IGNORE = -100


def block_rows(outputs: int, device: torch.device) -> int:
    """Return a block size whose logits stay in a CPU's last cache, or keep a GPU busy."""
    return max(32, (2**28 if device.type == "cuda" else 2**23) // outputs // 32 * 32)


class _Precomputed(torch.autograd.Function):
    """Attach gradients that are already known to a loss."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.gradients = gradients
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise InputError(
                "The model's own loss has no second derivative in a run, which create_graph=True "
                "asks for. Compute the cross-entropy from masked_logits(model, batch) instead."
            )
        if torch._C._autograd._get_current_graph_task_keep_graph():  # With retain_graph=True
            return None, None, *(gradient * scale for gradient in ctx.gradients)
        gradients, ctx.gradients = ctx.gradients, None
        return None, None, *(gradient.mul_(scale) for gradient in gradients)


def blocked_cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, rows: int | None = None
) -> Tensor:
    """Return the summed loss of the logits `hidden @ weight.T + bias`, for `hidden` [n, width].

    Under autocast the products take its type; sums and gradients keep the inputs' types.
    """
    kind = hidden.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype
    rows = rows or block_rows(len(weight), hidden.device)
    inputs = [hidden, weight] if bias is None else [hidden, weight, bias]
    learning = torch.is_grad_enabled()
    with torch.no_grad(), torch.autocast(kind, enabled=False):
        gradients = [torch.zeros_like(tensor) for tensor in inputs] if learning else []
        states, table = hidden.to(dtype), weight.to(dtype)
        shift = None if bias is None else bias.to(dtype)
        counted, targets = (labels != IGNORE).unsqueeze(1), labels.clamp(min=0).unsqueeze(1)
        total = hidden.new_zeros((), dtype=torch.promote_types(weight.dtype, torch.float32))
        for start in range(0, len(hidden), rows):
            block = slice(start, start + rows)
            logits = torch.nn.functional.linear(states[block], table, shift)
            probabilities = torch.softmax(logits, 1, out=logits)
            likelihood = probabilities.gather(1, targets[block])
            # The floor caps one row's loss at 87, where its probability would round to zero.
            floor = torch.finfo(total.dtype).tiny
            total -= (likelihood.to(total.dtype).clamp(min=floor).log() * counted[block]).sum()
            if not learning:
                continue
            logit_gradients = probabilities.scatter_(1, targets[block], likelihood - 1)
            gradients[0][block] = (logit_gradients @ table) * counted[block]
            if dtype == weight.dtype:
                gradients[1].addmm_(logit_gradients.T, states[block] * counted[block])
            else:
                gradients[1] += logit_gradients.T @ (states[block] * counted[block])
            if bias is not None:
                gradients[2] += (counted[block].T.to(dtype) @ logit_gradients)[0]
    return _Precomputed.apply(total, gradients, *inputs) if learning else total


def frozen_head_cross_entropy(
    hidden: Tensor, head: Callable[[Tensor], Tensor], labels: Tensor, rows: int = 256
) -> Tensor:
    """Return the summed loss of the logits `head(hidden)`, for a head that does not train."""
    learning = torch.is_grad_enabled() and hidden.requires_grad
    gradient = torch.zeros_like(hidden)
    total = hidden.new_zeros((), dtype=torch.float32)
    for start in range(0, len(hidden), rows):
        block = slice(start, start + rows)
        states = hidden[block].detach().requires_grad_(learning)
        logits = head(states).float()
        # The logits turn into their own gradient, unless the head still needs them, as tanh does.
        values, edge = logits.detach(), get_gradient_edge(logits) if learning else None
        values = values.clone() if hasattr(logits.grad_fn, "_saved_result") else values
        counted, targets = (labels[block] != IGNORE)[:, None], labels[block].clamp(min=0)[:, None]
        own = torch.log_softmax(values, 1, out=values).gather(1, targets)
        total -= own.where(counted, 0).sum()
        if edge:
            values.exp_().scatter_(1, targets, own.exp() - 1)
            gradient[block] = torch.autograd.grad([edge], states, [values])[0] * counted
        del logits, values  # Before the next are made
    return _Precomputed.apply(total, [gradient], hidden) if learning else total
