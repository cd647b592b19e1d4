"""What the loop needs to know about a model and its data, and the parts that a step is made of."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from nawah_lib.runs.errors import InputError
from nawah_lib.training import world
from nawah_lib.training.devices import set_seed

Batch = dict[str, Any]
"""A micro-batch. The job moves its tensors to the device, and leaves all else as it is."""
Share = dict[int, Batch]
"""One process's micro-batches, by their places in the step."""


class Job(ABC):
    """A thing to train. Steps count from 0, and all that a step does follows from its number.

    A checkpoint holds the model's trainable parameters, `buffers`, the optimisers' state and
    `state`. Anything else that training changes goes through `save_extra` and `load_extra`.
    """

    leaves_parameters_unused = False
    """Whether a loss may give some trainable parameters no gradient."""
    tf32 = True
    """Whether a GPU may round the factors of float32 products to TF32."""
    graphed = False
    """Whether the loss is replayed from CUDA graphs, which reuse the memory of their results."""

    # A `Stepper` sets these two while it runs the job.
    prefetch: Callable[[int], Share] | None = None
    parallel: DistributedDataParallel | None = None

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[torch.optim.Optimizer],
        steps: int,
        *,
        seed: int = 1234,
        clip: float | None = 1.0,
    ) -> None:
        self.model, self.optimizers, self.steps = model, list(optimizers), steps
        self.seed, self.clip = seed, clip
        self.trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.device = next(iter(self.trainable.values())).device
        self.state: dict[str, Any] = {}
        """What a step must remember: tensors, numbers and strings, and lists and dicts of them."""
        self.multiplier = 1.0  # Of the peak learning rates, as last set
        self.accumulating = False  # Whether `batches` has more to yield in this step
        self.steps_done = 0  # As of the evaluation that is running
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group.setdefault("peak_lr", group["lr"])
            _note_rates(optimizer)
            with suppress(AttributeError):  # A wrapper that leaves out `Optimizer.__init__`
                optimizer.register_step_pre_hook(_note_rates)

    @abstractmethod
    def prepare(self, step: int) -> Sequence[Batch]:
        """Return all of a step's micro-batches, on the CPU; they are dealt to the processes.

        On CUDA this runs in another thread, one step ahead.
        """

    def prepare_share(self, step: int) -> Share:
        """Return this process's micro-batches."""
        return own_share(self.prepare(step))

    def complete(self, share: Share) -> None:  # noqa: B027
        """Add to a share what takes all processes to know. All call it, just before the step."""

    @abstractmethod
    def loss(self, batch: Batch) -> Tensor:
        """Return this micro-batch's part of the step's loss. The parts add up to the loss."""

    def rate(self, step: int) -> float:
        """Return the fraction of each peak learning rate that a step uses."""
        return 1.0

    def step(self, step: int) -> dict[str, Any]:
        """Take one step. Return its `loss`, and any other numbers for `train.csv`."""
        self.set_learning_rates(self.rate(step))
        loss = sum(self.backward(self.loss(batch)) for batch in self.batches(step))
        self.update(step)
        return {"loss": loss}

    def set_learning_rates(self, multiplier: float) -> None:
        """Give each group of parameters this multiple of its peak learning rate."""
        self.multiplier = multiplier
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                if group["lr"] != group.get("used_lr", group["lr"]):
                    raise InputError(
                        f"Your code set a learning rate to {group['lr']:.3g}, which "
                        "set_learning_rates would now overwrite before any step used it. Give "
                        "Method(schedule=...) a function of (step, steps) instead."
                    )
                group["lr"] = group["used_lr"] = group["peak_lr"] * multiplier

    def batches(self, step: int) -> Iterator[Batch]:
        """Clear the gradients, and yield this process's micro-batches of a step, on the device."""
        return self._each(step, (self.prefetch or self.prepare_share)(step))

    def _each(self, step: int, share: Share) -> Iterator[Batch]:
        self.model.zero_grad(set_to_none=not self.graphed)
        self.complete(share)
        for place, batch in share.items():
            self.reseed(step, place)
            self.accumulating = place != max(share)
            yield self.to_device(batch)
        self.reseed(step, 0, 2)  # Noise in the update must be the same in all processes.

    def reseed(self, step: int, *place: int) -> None:
        """Seed the global generators by a place in a step, so resuming needs no saved state."""
        set_seed(int(np.random.SeedSequence([self.seed, step, *place]).generate_state(1)[0]))

    def to_device(self, batch: Batch) -> Batch:
        """Return a micro-batch with its tensors on the device, without waiting for them."""
        if self.graphed:
            torch.compiler.cudagraph_mark_step_begin()
        return map_tensors(batch, lambda tensor: tensor.to(self.device, non_blocking=True))

    def backward(self, loss: Tensor) -> Tensor:
        """Add a loss's gradients to the step's, and return its sum over the processes, detached.

        At a step's last micro-batch, the gradients are summed over the processes too.
        """
        total = loss.detach().float()
        if self.parallel is None:
            loss.backward()
            return total
        with self.parallel.no_sync() if self.accumulating else nullcontext():
            # DistributedDataParallel takes the mean over the processes, and we want the sum.
            (self.parallel(loss) * world.size()).backward()
        torch.distributed.all_reduce(total := total.clone())
        return total

    def update(self, step: int) -> None:
        """End the default `step`: clip the gradients, which all processes share, and apply them."""
        if self.clip is not None:
            nn.utils.clip_grad_norm_(self.trainable.values(), self.clip, foreach=True)
        for optimizer in self.optimizers:
            optimizer.step()

    def buffers(self) -> dict[str, Tensor]:
        """Return the model's tensors that get no gradient, but that training may change."""
        return {}

    def evaluate(self) -> list[dict[str, Any]]:
        """Return rows of held-out scores. Only rank 0 runs it, in evaluation mode."""
        return []

    def evaluate_together(self) -> list[dict[str, Any]]:
        """Return `evaluate`'s rows in rank 0. All processes call it, to share the work."""
        return self.evaluate() if world.rank() == 0 else []

    def out_of_memory_advice(self) -> str:
        """Say which setting would make a step fit."""
        return "Use a smaller micro-batch or shorter sequences."

    def save_extra(self, folder: Path) -> None:  # noqa: B027
        """Write further state into a checkpoint's folder. Only rank 0 runs it."""

    def load_extra(self, folder: Path) -> None:  # noqa: B027
        """Read what `save_extra` wrote."""


def _note_rates(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Keep the rates with which a step begins, after any hook of the user's, for the log."""
    for group in optimizer.param_groups:
        group["used_lr"] = group["lr"]


def own_share(batches: Sequence[Batch]) -> Share:
    """Return those of a step's micro-batches that are this process's."""
    assert len(batches) % world.size() == 0, "the micro-batches must divide among the processes"
    return {place: batches[place] for place in world.share(len(batches))}


def map_tensors(batch: Batch, change: Callable[[Tensor], Tensor]) -> Batch:
    """Return a micro-batch with `change` applied to each of its tensors."""
    return {
        key: change(value) if isinstance(value, Tensor) else value for key, value in batch.items()
    }
