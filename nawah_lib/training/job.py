"""What the loop needs to know about a model and its data."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nawah_lib.training import world

Batch = dict[str, Any]
"""A micro-batch. The loop moves its tensors to the device, and leaves all else as it is."""


class Job(ABC):
    """A thing to train. Steps count from 0, and all that a step does follows from its number.

    A checkpoint holds the model's trainable parameters, `buffers` and the optimisers' state.
    Anything else that training changes goes through `save_extra` and `load_extra`.
    """

    leaves_parameters_unused = False
    """Whether a loss may give some trainable parameters no gradient."""
    tf32 = True
    """Whether a GPU may round the factors of float32 products to TF32."""
    graphed = False
    """Whether the loss is replayed from CUDA graphs, which reuse the memory of their results."""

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
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group.setdefault("peak_lr", group["lr"])

    @abstractmethod
    def prepare(self, step: int) -> Sequence[Batch]:
        """Return all of a step's micro-batches, on the CPU; the loop deals them to the processes.

        On CUDA this runs in another thread, one step ahead.
        """

    def prepare_share(self, step: int) -> dict[int, Batch]:
        """Return this process's micro-batches, by their places in the step."""
        batches = self.prepare(step)
        assert len(batches) % world.size() == 0, "the micro-batches must divide among the processes"
        return {place: batches[place] for place in world.share(len(batches))}

    def complete(self, share: dict[int, Batch]) -> None:  # noqa: B027
        """Add to a share what takes all processes to know. All call it, just before the step."""

    @abstractmethod
    def loss(self, batch: Batch) -> Tensor:
        """Return this micro-batch's part of the step's loss. The parts add up to the loss."""

    def rate(self, step: int) -> float:
        """Return the fraction of each peak learning rate that a step uses."""
        return 1.0

    def update(self, step: int) -> None:
        """Clip the gradients, which are complete and equal in all processes, and apply them."""
        if self.clip is not None:
            nn.utils.clip_grad_norm_(self.trainable.values(), self.clip, foreach=True)
        for optimizer in self.optimizers:
            optimizer.step()

    def buffers(self) -> dict[str, Tensor]:
        """Return the model's tensors that get no gradient, but that training may change."""
        return {}

    def evaluate(self) -> list[dict[str, Any]]:
        """Return rows of held-out scores. Only the first process runs it, in evaluation mode."""
        return []

    def evaluate_together(self) -> list[dict[str, Any]]:
        """Return `evaluate`'s rows in the first process. All call it, to share the work."""
        return self.evaluate() if world.rank() == 0 else []

    def out_of_memory_advice(self) -> str:
        """Say which setting would make a step fit."""
        return "Use a smaller micro-batch or shorter sequences."

    def save_extra(self, folder: Path) -> None:  # noqa: B027
        """Write further state into a checkpoint's folder. Only the first process runs it."""

    def load_extra(self, folder: Path) -> None:  # noqa: B027
        """Read what `save_extra` wrote."""
