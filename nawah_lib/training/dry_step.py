"""One small step on the CPU, whose numbers identify the code that trains a model.

They change with anything that the step runs or reads, such as a patched class or a file. They do
not depend on the machine beyond rounding.
"""

import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from nawah_lib.training import world
from nawah_lib.training.devices import seeded
from nawah_lib.training.job import Job
from nawah_lib.training.optimizers import Muon


@contextmanager
def isolated(seed: int = 0) -> Iterator[None]:
    """Act as one process with all global generators seeded, and restore them afterwards."""
    with seeded(seed), world.alone(), torch.enable_grad():
        yield


def with_fixed_weights(build: Callable[[], Any]) -> Any:
    """Return `build()`'s model on the CPU in float32, with its random weights fixed by their names.

    Another version of transformers may draw the weights in another order. What two seeds agree on
    was loaded or set, and stays.
    """
    with isolated(1):
        other = build().to("cpu", torch.float32).state_dict()
    with isolated(0):
        model = build().to("cpu", torch.float32)
    for name, weight in model.state_dict().items():
        twin = other.get(name, weight)
        if weight.is_floating_point() and twin.shape == weight.shape and not twin.equal(weight):
            rng = np.random.default_rng(zlib.crc32(name.encode()))
            noise = torch.from_numpy(rng.random(weight.numel(), np.float32) - 0.5).view_as(weight)
            # Activations then keep their size, so that every layer shows in the loss.
            scale = (12 / weight.shape[-1]) ** 0.5 if weight.ndim > 1 else 0.1
            weight.copy_(torch.where(weight == twin, weight, scale * noise))
    return model


def digest(arrays: Iterable[Any]) -> str:
    """Return a digest of some arrays of integers."""
    found = xxhash.xxh3_64()
    for array in arrays:
        found.update(np.ascontiguousarray(array, "<i8").tobytes())
    return found.hexdigest()


def dry_step(build: Callable[[], Job]) -> dict[str, Any]:
    """Take step 0 of `build()`, a small job on the CPU in float32, and return what identifies it.

    That is a digest of its batches' ids and labels, its loss, and the norms of its gradient
    before clipping and of its update.
    The norm of Adam's first update hardly depends on the gradient.
    """
    with isolated(), ExitStack() as undo:
        job = build()
        _turn_dropout_off(job.model.train(), undo)
        for optimizer in job.optimizers:
            if isinstance(optimizer, Muon):
                optimizer.bf16 = False
        values = [value for batch in job.prepare(0) for value in batch.values()]
        ids = [one for one in values if isinstance(one, Tensor) and not one.is_floating_point()]
        weights = [p for p in job.trainable.values() if p.requires_grad]
        before = [p.detach().clone() for p in weights]
        backward, norms = job.backward, []

        def measured(loss: Tensor) -> Tensor:
            loss = backward(loss)
            norms.append(_norm(p.grad for p in weights if p.grad is not None))
            return loss

        job.backward = measured  # type: ignore[method-assign]
        numbers = job.step(0)
    return {
        "masks": digest(ids),
        "loss": float(numbers["loss"]),
        "grad_norm": norms[-1],
        "update_norm": _norm(p.detach() - old for p, old in zip(weights, before, strict=True)),
    }


def _norm(tensors: Iterable[Tensor]) -> float:
    return sum(float(one.double().square().sum()) for one in tensors) ** 0.5


def _turn_dropout_off(model: nn.Module, undo: ExitStack) -> None:
    """Do so in training mode, in which a user's code may do more than in evaluation mode.

    `undo` restores the rates, since a part such as a teacher may outlive the model.
    """
    for module in model.modules():
        for name, value in vars(module).items():
            is_layer_rate = name == "p" and isinstance(module, nn.modules.dropout._DropoutNd)
            # transformers keeps attention's rate as a plain attribute.
            if is_layer_rate or ("dropout" in name and isinstance(value, float)):
                undo.callback(setattr, module, name, value)
                setattr(module, name, 0.0)
