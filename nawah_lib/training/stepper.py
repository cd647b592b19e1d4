"""One training step, on any device and any number of processes."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from nawah_lib.runs.errors import InputError
from nawah_lib.training import world
from nawah_lib.training.devices import is_out_of_memory, tune, wait_for
from nawah_lib.training.job import Batch, Job


class _Loss(nn.Module):
    """Shows DistributedDataParallel the trainable parameters, and the loss as a forward pass."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        self.trainable = nn.ParameterList(job.trainable.values())
        self.job = job

    def forward(self, batch: Callable[[], Batch]) -> Tensor:
        # Behind a function, the batch's host-side values are not moved to the device.
        return self.job.loss(batch())


class Stepper:
    """Runs a job's steps. Nothing in a step waits for a GPU."""

    def __init__(self, job: Job) -> None:
        tune(job.device)
        self.job = job
        self._cuda = job.device.type == "cuda"
        self._loss: nn.Module = _Loss(job)
        if world.size() > 1:
            self._loss = DistributedDataParallel(self._loss)
        # On a CPU, a thread that reads ahead would only take a core from the step.
        self._reader = ThreadPoolExecutor(1) if self._cuda else None
        self._ahead: dict[int, Future[Sequence[Batch]]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        if self._reader:
            self._reader.shutdown(cancel_futures=True)
        if error and is_out_of_memory(error):
            advice = self.job.out_of_memory_advice()
            raise InputError(f"Out of memory on {self.job.device}. {advice}") from error

    def _pinned(self, step: int) -> Sequence[Batch]:
        with torch.cuda.device(self.job.device):
            return [_map_tensors(batch, Tensor.pin_memory) for batch in self.job.prepare(step)]

    def _batches(self, step: int) -> Sequence[Batch]:
        if self._reader is None:
            return self.job.prepare(step)
        ready = self._ahead.get(step) or self._reader.submit(self._pinned, step)
        if step + 1 < self.job.steps:
            self._ahead = {step + 1: self._reader.submit(self._pinned, step + 1)}
        return ready.result()

    def run(self, step: int, after_batch: Callable[[], None] | None = None) -> Tensor:
        """Take one step, and return this process's part of its loss, still on the device."""
        job = self.job
        for optimizer in job.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = group["peak_lr"] * job.rate(step)
        batches = self._batches(step)
        assert len(batches) % world.size() == 0, "the micro-batches must divide among the processes"
        mine = range(world.rank(), len(batches), world.size())
        total = torch.zeros((), device=job.device)
        for place in mine:
            # Dropout depends on the place in the stream alone, so resuming needs no saved state.
            self._seed(int(np.random.SeedSequence([job.seed, step, place]).generate_state(1)[0]))
            total += self._backward(batches[place], last=place == mine[-1])
            if after_batch:
                after_batch()
        job.update(step)
        job.model.zero_grad()
        return total

    def rehearse(self) -> int:
        """Run one micro-batch to no effect, and return how many this process has in a step."""
        batches = self.job.prepare(0)
        self._backward(batches[0], last=False)
        self.job.model.zero_grad()
        wait_for(self.job.device)
        return len(batches) // world.size()

    def _backward(self, batch: Batch, last: bool) -> Tensor:
        moved = _map_tensors(batch, lambda tensor: tensor.to(self.job.device, non_blocking=True))
        module = self._loss
        quiet = isinstance(module, DistributedDataParallel) and not last
        with DistributedDataParallel.no_sync(module) if quiet else nullcontext():  # type: ignore[arg-type]
            loss = module(lambda: moved)
            # DistributedDataParallel takes the mean over the processes, and we want the sum.
            (loss * world.size()).backward()
        return loss.detach()

    def _seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        if self._cuda:
            torch.cuda.manual_seed(seed)


def _map_tensors(batch: Batch, change: Callable[[Tensor], Tensor]) -> Batch:
    return {
        key: change(value) if isinstance(value, Tensor) else value for key, value in batch.items()
    }
