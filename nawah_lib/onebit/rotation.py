"""Apply `prism.hadamard.*`: weights that are stored for rotated inputs, as in Bonsai 2.

A rotation spreads a few large weights over a whole block, so that three levels fit them better.
The file holds W D H in place of W, where D flips signs and H is a Hadamard matrix on each block of
inputs. Both are their own inverses, so W x is the stored matrix times H D x. As in llama.cpp, a
LoRA pair reads x itself.
"""

from functools import cache
from typing import Any

import torch
from torch import nn

from nawah_lib.onebit.container import EMBEDDING, HEAD, GGUFFile
from nawah_lib.runs.errors import InputError

PREFIX = "prism.hadamard."
GROUPED = f"{PREFIX}gdn_v_grouped"  # Whether ssm_out is rotated with its value heads in groups
_CHOICES: dict[str, tuple[Any, ...]] = {
    "version": (1, 2),
    "transform": ("normalized-sylvester-walsh-hadamard",),
    "axis": ("input-last-dimension",),
    "sign_mode": ("identity", "explicit"),
    "block_size": tuple(2**power for power in range(17)),
    "tied_output": (False, True),
    "gdn_v_grouped": (False, True),
}
_LISTS = {"weight_names": str, "inverse_weight_names": str, "sign_widths": int, "sign_values": int}


class Rotation(nn.Module):
    """H D on the last axis. An `order`, if one is set, first rearranges the inputs."""

    signs: torch.Tensor
    order: torch.Tensor | None

    def __init__(self, block: int, signs: torch.Tensor) -> None:
        super().__init__()
        self.block = block
        self.register_buffer("signs", signs * block**-0.5, persistent=False)
        self.register_buffer("order", None, persistent=False)

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        ordered = values if self.order is None else values[..., self.order]
        return self._hadamard(ordered * self.signs).to(values.dtype)

    def undo(self, values: torch.Tensor) -> torch.Tensor:
        """Apply the inverse, which is also the transpose that a gradient needs."""
        out = (self._hadamard(values.float()) * self.signs).to(values.dtype)
        return out if self.order is None else out[..., self.order.argsort()]

    def _hadamard(self, values: torch.Tensor) -> torch.Tensor:
        # H is a Kronecker product, so a block of 1,024 takes two products with 32 x 32 matrices.
        width = min(self.block, 32)
        out = values.reshape(-1, width) @ _sylvester(width, values.device)
        if (height := self.block // width) > 1:
            out = _sylvester(height, values.device) @ out.view(-1, height, width)
        return out.view(values.shape)


@cache
@torch.inference_mode(False)  # A matrix that a chat made may later serve a backward pass.
def _sylvester(size: int, device: torch.device) -> torch.Tensor:
    """Return the Hadamard matrix of 1 and -1 whose side is a power of two."""
    matrix, step = torch.ones(1, 1), torch.tensor([[1.0, 1.0], [1.0, -1.0]])
    while len(matrix) < size:
        matrix = torch.kron(step, matrix)
    return matrix.to(device)


def rotations(file: GGUFFile) -> dict[str, Rotation]:
    """Check a header's keys, and return each rotated matrix's rotation. A tied head has one."""
    keys = {k.removeprefix(PREFIX): v for k, v in file.metadata.items() if k.startswith(PREFIX)}
    if not keys:
        return {}
    defaults: dict[str, Any] = {"tied_output": False, "gdn_v_grouped": False}
    keys = dict.fromkeys(_CHOICES) | {key: [] for key in _LISTS} | defaults | keys

    def require(holds: object, key: str) -> None:
        if not holds:
            raise InputError(
                f"{file.path}: its header has {PREFIX}{key} = {str(keys[key])[:60]}, which is "
                "unknown or does not fit its tensors. Upgrade Nawah, or download the file again."
            )

    for key, value in keys.items():
        listed = isinstance(value, list) and all(type(x) is _LISTS.get(key) for x in value)
        require(listed if key in _LISTS else value in _CHOICES.get(key, ()), key)
    names, looked_up = keys["weight_names"], keys["inverse_weight_names"]
    require(names and EMBEDDING not in names, "weight_names")
    require(looked_up in ([], [EMBEDDING]), "inverse_weight_names")
    tied = bool(looked_up) and HEAD not in file.tensors
    require(keys["tied_output"] == tied, "tied_output")
    require(keys["version"] == 1 + tied, "version")
    widths, values = keys["sign_widths"], keys["sign_values"]
    require(set(values) <= {1, -1}, "sign_values")
    whole = sum(widths) == len(values) and len(set(widths)) == len(widths)
    require(whole and all(width > 0 for width in widths), "sign_widths")
    by_width = dict(zip(widths, torch.tensor(values).float().split(widths), strict=False))
    found, block, explicit = {}, keys["block_size"], keys["sign_mode"] == "explicit"
    for name in names + looked_up:
        require(file.is_matrix(name) and name not in found, "weight_names")
        width = file.tensors[name].shape[1]
        require(not width % block, "block_size")
        require(width in by_width or not explicit, "sign_widths")
        found[name] = Rotation(int(block), by_width[width] if explicit else torch.ones(width))
    return found | ({HEAD: found[EMBEDDING]} if tied else {})
