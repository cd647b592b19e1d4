"""The training loop: steps on any device and processes, evaluation, checkpoints and resumption."""

import math
import signal
import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import cycle
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from nawah_lib.runs.code import Code
from nawah_lib.runs.display import Progress, say
from nawah_lib.runs.errors import InputError, Stopped, handling
from nawah_lib.training import world
from nawah_lib.training.checkpoints import (
    History,
    check_storable,
    find_checkpoint,
    load_checkpoint,
    save_checkpoint,
)
from nawah_lib.training.devices import (
    allowing_tf32,
    is_out_of_memory,
    seeded,
    set_seed,
    tune,
    wait_for,
)
from nawah_lib.training.job import Batch, Job

_GPU_READ_STEPS = 25  # Reading a loss waits for the GPU, so losses are read in batches.
_LONGEST_TRIAL = 20.0  # Seconds
_SAME_SIGNAL = 3.0  # Seconds; one Ctrl-C can arrive twice, from the terminal and from a parent.


class DivergedError(InputError):
    """The loss or the weights are no longer finite."""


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

    def __init__(self, job: Job, read_ahead: bool | None = None) -> None:
        tune(job.device)
        self.job = job
        self._cuda = job.device.type == "cuda"
        self._loss: nn.Module = _Loss(job)
        if world.size() > 1:
            self._loss = DistributedDataParallel(
                self._loss, find_unused_parameters=job.leaves_parameters_unused
            )
        # On a CPU, a thread that reads ahead would only take a core from the step.
        self.reads_ahead = self._cuda if read_ahead is None else read_ahead
        self._reader = ThreadPoolExecutor(1) if self.reads_ahead else None
        self._ahead: dict[int, Future[dict[int, Batch]]] = {}
        if job.graphed:  # Or the first gradients would be the graphs' own, which a replay rewrites.
            for parameter in job.trainable.values():
                parameter.grad = torch.zeros_like(parameter)
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        self._stack.enter_context(seeded(self.job.seed))
        self._stack.enter_context(allowing_tf32(self.job.tf32))
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        self._stack.close()
        if self._reader:
            self._reader.shutdown(cancel_futures=True)
        if error and is_out_of_memory(error):
            advice = self.job.out_of_memory_advice()
            raise InputError(f"Out of memory on {self.job.device}. {advice}") from error

    def _read_ahead(self, step: int) -> dict[int, Batch]:
        if not self._cuda:
            return self.job.prepare_share(step)
        with torch.cuda.device(self.job.device):
            share = self.job.prepare_share(step)
            return {place: _map_tensors(one, Tensor.pin_memory) for place, one in share.items()}

    def _share(self, step: int) -> dict[int, Batch]:
        if self._reader is None:
            share = self.job.prepare_share(step)
        else:
            ready = self._ahead.pop(step, None) or self._reader.submit(self._read_ahead, step)
            if step + 1 < self.job.steps:
                self._ahead = {step + 1: self._reader.submit(self._read_ahead, step + 1)}
            share = ready.result()
        self.job.complete(share)
        return share

    def run(self, step: int, after_batch: Callable[[], None] | None = None) -> Tensor:
        """Take one step, and return this process's part of its loss, still on the device."""
        job = self.job
        for optimizer in job.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = group["peak_lr"] * job.rate(step)
        share = self._share(step)
        total = torch.zeros((), device=job.device)
        for place, batch in share.items():
            # Dropout depends on the place in the stream alone, so resuming needs no saved state.
            set_seed(int(np.random.SeedSequence([job.seed, step, place]).generate_state(1)[0]))
            total += self._backward(batch, last=place == max(share))
            if after_batch:
                after_batch()
        job.update(step)
        job.model.zero_grad(set_to_none=not job.graphed)
        return total

    def rehearse(self, step: int = 0) -> int:
        """Run one micro-batch to no effect, and return how many this process has in a step."""
        share = self.job.prepare_share(step)
        self.job.complete(share)
        self._backward(share[min(share)], last=False)
        self.job.model.zero_grad(set_to_none=not self.job.graphed)
        wait_for(self.job.device)
        return len(share)

    def _backward(self, batch: Batch, last: bool) -> Tensor:
        moved = _map_tensors(batch, lambda tensor: tensor.to(self.job.device, non_blocking=True))
        module = self._loss
        if self.job.graphed:
            torch.compiler.cudagraph_mark_step_begin()
        quiet = isinstance(module, DistributedDataParallel) and not last
        with DistributedDataParallel.no_sync(module) if quiet else nullcontext():  # type: ignore[arg-type]
            loss = module(lambda: moved)
            # DistributedDataParallel takes the mean over the processes, and we want the sum.
            (loss * world.size()).backward()
        return loss.detach()


def _map_tensors(batch: Batch, change: Callable[[Tensor], Tensor]) -> Batch:
    return {
        key: change(value) if isinstance(value, Tensor) else value for key, value in batch.items()
    }


@contextmanager
def _deferred_stop() -> Iterator[list[float]]:
    """Yield a list that notes Stop, Ctrl-C and SIGTERM. A later second one interrupts at once."""
    asked: list[float] = []

    def note(*_: object) -> None:
        asked.append(time.monotonic())
        if asked[-1] - asked[0] > _SAME_SIGNAL:
            raise Stopped("Stopped at once. Run it again to go on from the last checkpoint.")

    with handling(signal.SIGINT, note), handling(signal.SIGTERM, note):
        yield asked


def train(
    job: Job,
    *,
    checkpoints: Path | None = None,
    identity: Mapping[str, Any] | None = None,
    force: bool = False,
    save_steps: int = 250,
    eval_steps: int | None = None,
    label: str | None = "Training",
    on_record: Callable[[History], None] | None = None,
    code: Code | None = None,
    first_step: int = 0,
) -> History:
    """Train a job to its last step, going on from the newest checkpoint in `checkpoints`.

    `identity` is all that decides the result; checkpoints with another are refused, or with
    `force` deleted. With `eval_steps`, the job is evaluated at step 0, at that interval and at
    the end. `on_record` runs in the first process after resuming and after each evaluation or
    save. A `label` of None shows no progress. `code` is recorded in the history. With no
    checkpoint, `first_step` steps count as taken.

    With `checkpoints`, Stop, Ctrl-C and SIGTERM end the step, save, and raise `Stopped`.
    """
    identity, first = identity or {}, world.rank() == 0
    found = find_checkpoint(checkpoints, identity, force, code) if checkpoints and first else None
    found = world.broadcast(found)
    history = load_checkpoint(found, job) if found else History.after(first_step)
    start = len(history.steps)
    if start and first:
        say(f"Going on from step {start:,} of {job.steps:,}.")
    if code and start < job.steps and code not in history.code:
        history.code.append(code)
    read_steps = _GPU_READ_STEPS if job.device.type == "cuda" else 1
    with Stepper(job) as stepper, ExitStack() as stack:
        if eval_steps and not found:
            _evaluate(job, history)
        if first and on_record:
            on_record(history)
        # Only now, so that the first evaluation is not taken for the first step's time.
        progress = stack.enter_context(Progress(label or "", job.steps, "steps", start))
        asked = stack.enter_context(_deferred_stop()) if checkpoints else []
        job.model.train()
        losses, clock = [], time.perf_counter()
        for done in range(start + 1, job.steps + 1):
            losses.append(stepper.run(done - 1))
            if checkpoints and done == start + 1:
                check_storable(job)
            saving = checkpoints is not None and (done % save_steps == 0 or done == job.steps)
            testing = bool(eval_steps and (done % eval_steps == 0 or done == job.steps))
            if not (saving or testing or done == job.steps or len(losses) == read_steps):
                continue
            stopping = _record(job, history, losses, clock, bool(asked))
            if (saving := saving or stopping) or done == job.steps:
                _require_finite_weights(job, done)
            if first and label:
                progress.advance(len(losses), f"loss {history.steps[-1][1]:.3f}")
            if testing:
                _evaluate(job, history)
            if first:
                if checkpoints and saving:
                    save_checkpoint(checkpoints, job, history, identity)
                if on_record and (saving or testing):
                    on_record(history)
            if stopping or (asked and done == job.steps and world.size() == 1):
                world.broadcast()  # torchrun would end the first process if another ended sooner.
                raise Stopped(
                    f"Stopped at step {done:,} of {job.steps:,}, and saved. Run it again to go on."
                )
            losses, clock = [], time.perf_counter()
    job.model.eval()
    return history


def _record(job: Job, history: History, losses: list[Tensor], clock: float, stop: bool) -> bool:
    """Add the steps since `clock` to the history, and return whether any process is to `stop`."""
    stacked = torch.stack([*losses, losses[0].new_full((), stop)])
    if world.size() > 1:
        torch.distributed.all_reduce(stacked)
    *values, stops = stacked.tolist()
    each = (time.perf_counter() - clock) / len(values)
    peak = job.optimizers[0].param_groups[0]["peak_lr"]
    for loss in values:
        step = len(history.steps)
        if not math.isfinite(loss):
            raise _diverged(f"The loss is {loss} at step {step + 1}")
        history.steps.append((step + 1, loss, peak * job.rate(step), history.seconds + each))
    return stops > 0


def _require_finite_weights(job: Job, step: int) -> None:
    # A step's loss comes before its update, so it cannot vouch for the weights.
    if not torch.stack([p.isfinite().all() for p in job.trainable.values()]).all():
        raise _diverged(f"The weights are not finite after step {step}")


def _diverged(symptom: str) -> DivergedError:
    return DivergedError(
        f"{symptom}, so training stopped; earlier checkpoints are kept. "
        "Lower the learning rate, and start again in another run_dir or with force (--force)."
    )


def _evaluate(job: Job, history: History) -> None:
    job.model.eval()
    with torch.no_grad():
        history.evaluations += [
            {"step": len(history.steps), **row} for row in job.evaluate_together()
        ]
    job.model.train()


def steps_within(
    job: Job,
    seconds: float,
    kind: Callable[[int], Hashable] = lambda _: 0,
    extra: Callable[[int], float] = lambda _: 0.0,
) -> int:
    """Return how many steps of a schedule like this job's fit in `seconds`, with `extra(steps)`.

    Steps of one `kind` cost the same. Each kind is timed apart, and weighted by its share.
    Timing trains the job, so build a new one afterwards.
    """
    kinds = defaultdict(list)
    for step in range(job.steps):
        kinds[kind(step)].append(step)
    trial, mean = min(_LONGEST_TRIAL, max(1.0, seconds / 10)), 0.0
    job.model.train()
    with Stepper(job) as stepper:

        def timed(steps: Iterator[int], count: int) -> float:
            started = time.perf_counter()
            for _ in range(count):
                stepper.run(next(steps))
            wait_for(job.device)
            return world.broadcast((time.perf_counter() - started) / count)

        for alike in kinds.values():
            share, steps = len(alike) / job.steps, cycle(alike)  # In order, to be read ahead
            timed(steps, 1)  # It builds kernels for new shapes.
            each = timed(steps, 1)
            if (count := int(trial * share / each)) > 1:
                each = timed(steps, count)
            mean += share * each
    counts = range(1, int(seconds / mean) + 1)
    return max(1, bisect_right(counts, seconds, key=lambda steps: steps * mean + extra(steps)))
