"""AdamW as the reference uses it, and Muon for the matrices."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from nawah_lib.training.devices import has_bf16


def adamw(
    parameters: Iterable[Tensor],
    learning_rate: float,
    weight_decay: float = 0.1,
    betas: tuple[float, float] = (0.9, 0.95),
) -> torch.optim.AdamW:
    """Return fused AdamW that does not decay vectors, which are the biases and the norms."""
    listed = list(parameters)
    groups = [
        {"params": [p for p in listed if p.ndim > 1], "weight_decay": weight_decay},
        {"params": [p for p in listed if p.ndim <= 1], "weight_decay": 0.0},
    ]
    groups = [g for g in groups if g["params"]] or groups[:1]  # A caller may add the only ones.
    return torch.optim.AdamW(groups, learning_rate, betas, fused=True)


def orthogonalise(matrices: Tensor, bf16: bool = True) -> Tensor:
    """Push the singular values of each wide matrix in [n, rows, columns] towards 1.

    These are the five Newton-Schulz steps of Keller Jordan's Muon.
    """
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    x = x.bfloat16() if bf16 and has_bf16(x.device) else x
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(
            x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445
        )
    return x


class Muon(torch.optim.Optimizer):
    """`torch.optim.Muon`'s update, with all matrices of one shape orthogonalised at once.

    A small model has dozens of tiny matrices, and one call each would cost more than the
    arithmetic. It also iterates in float32 where the hardware lacks bfloat16.
    """

    bf16 = True  # False iterates in float32 on any hardware.

    def __init__(
        self,
        matrices: Iterable[Tensor],
        learning_rate: float,
        weight_decay: float = 0.0,
        momentum: float = 0.95,
    ) -> None:
        super().__init__(
            matrices, {"lr": learning_rate, "weight_decay": weight_decay, "momentum": momentum}
        )

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for matrix in group["params"]:
                if matrix.grad is not None:
                    by_shape[matrix.shape].append(matrix)
            for (rows, columns), matrices in by_shape.items():
                for matrix in matrices:
                    if not self.state[matrix]:
                        self.state[matrix]["momentum_buffer"] = torch.zeros_like(matrix)
                gradients = [matrix.grad for matrix in matrices]
                buffers = [self.state[matrix]["momentum_buffer"] for matrix in matrices]
                torch._foreach_lerp_(buffers, gradients, 1 - group["momentum"])
                ahead = torch.stack(torch._foreach_lerp(gradients, buffers, group["momentum"]))
                updates = orthogonalise(ahead.mT if rows > columns else ahead, self.bf16)
                updates = updates.mT if rows > columns else updates
                torch._foreach_mul_(matrices, 1 - group["lr"] * group["weight_decay"])
                size = group["lr"] * max(1.0, rows / columns) ** 0.5
                torch._foreach_add_(matrices, updates.to(ahead.dtype).unbind(), alpha=-size)
