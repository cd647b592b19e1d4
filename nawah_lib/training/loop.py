"""The training loop: steps on any device and processes, evaluation, checkpoints and resumption."""

import math
import signal
import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from nawah_lib.runs.code import Code
from nawah_lib.runs.display import Progress, say
from nawah_lib.runs.errors import InputError, Stopped, handling
from nawah_lib.training import devices, world
from nawah_lib.training.checkpoints import (
    History,
    check_storable,
    find_checkpoint,
    load_checkpoint,
    save_checkpoint,
)
from nawah_lib.training.job import Job, Share, map_tensors

_GPU_READ_STEPS = 25  # Reading a loss waits for the GPU, so losses are read in batches.
_LONGEST_TRIAL = 20.0  # Seconds
_SAME_SIGNAL = 3.0  # Seconds; one Ctrl-C can arrive twice, from the terminal and from a parent.


class DivergedError(InputError):
    """The loss or the weights are no longer finite."""


class _Parameters(nn.Module):
    """Shows DistributedDataParallel the trainable parameters, and a loss as their forward pass."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        self.trainable = nn.ParameterList(job.trainable.values())

    def forward(self, loss: Tensor) -> Tensor:
        return loss


class Stepper:
    """A context in which a job's steps run at full speed, and none waits for a GPU."""

    def __init__(self, job: Job, read_ahead: bool | None = None) -> None:
        self.job = job
        self._cuda = job.device.type == "cuda"
        # On a CPU, a thread that reads ahead would only take a core from the step.
        self.reads_ahead = self._cuda if read_ahead is None else read_ahead
        self._reader = ThreadPoolExecutor(1)
        self._ahead: dict[int, Future[Share]] = {}
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        job = self.job
        devices.tune(job.device)
        if world.size() > 1:
            unused = job.leaves_parameters_unused
            job.parallel = DistributedDataParallel(_Parameters(job), find_unused_parameters=unused)
        if job.graphed:  # Or the first gradients would be the graphs' own, which a replay rewrites.
            for parameter in job.trainable.values():
                parameter.grad = torch.zeros_like(parameter)
        job.prefetch = self._prefetch if self.reads_ahead else None
        message = f"Out of memory on {job.device}. {job.out_of_memory_advice()}"
        self._stack.enter_context(devices.explaining_out_of_memory(message))
        self._stack.enter_context(devices.seeded(job.seed))
        self._stack.enter_context(devices.allowing_tf32(job.tf32))
        return self

    def __exit__(self, *error: Any) -> None:
        self._reader.shutdown(cancel_futures=True)
        self.job.prefetch = self.job.parallel = None
        self.job.model.zero_grad()
        self._stack.__exit__(*error)

    def _read(self, step: int) -> Share:
        if not self._cuda:
            return self.job.prepare_share(step)
        with torch.cuda.device(self.job.device):
            share = self.job.prepare_share(step)
            return {place: map_tensors(one, Tensor.pin_memory) for place, one in share.items()}

    def _prefetch(self, step: int) -> Share:
        ready = self._ahead.pop(step, None) or self._reader.submit(self._read, step)
        if step + 1 < self.job.steps:
            self._ahead = {step + 1: self._reader.submit(self._read, step + 1)}
        return ready.result()

    def run(self, step: int) -> Tensor:
        """Take one step, and return its loss, still on the device."""
        return self.job.step(step)["loss"]

    def forecast(self, kind: Callable[[int], Hashable] = lambda _: 0, warmup: int = 1) -> float:
        """Return the mean seconds of the job's steps, without running all their micro-batches.

        It times step 0 with only its first and its last, and one micro-batch for each `kind` of
        step. A later step may need the state of earlier ones, so none is taken. All first runs
        `warmup` times untimed, which builds the kernels and the graphs. Timing trains the job.
        """
        job, started = self.job, time.perf_counter()
        share, skipped = job.prepare_share(0), 0
        preparing = time.perf_counter() - started

        def timed(work: Callable[[], Any]) -> float:
            for _ in range(warmup + 1):
                started = time.perf_counter()
                work()
                devices.wait_for(job.device)
            return time.perf_counter() - started

        def micro_batch(share: Share) -> float:
            job.complete(share)
            return timed(lambda: job.backward(job.loss(job.to_device(share[min(share)]))))

        def ends(step: int) -> Share:
            nonlocal skipped
            whole = job.prepare_share(step)
            skipped += max(0, len(whole) - 2)
            return {place: whole[place] for place in (min(whole), max(whole))}

        first = micro_batch(share)
        usual, job.prefetch = job.prefetch, ends
        seconds = timed(partial(job.step, 0)) + skipped / (warmup + 1) * first
        job.prefetch = usual
        for weight, alike in _by_kind(job, kind)[1:]:
            seconds += weight * len(share) * (micro_batch(job.prepare_share(alike[0])) - first)
        return max(preparing, seconds - preparing) if self.reads_ahead else seconds


def _by_kind(job: Job, kind: Callable[[int], Hashable]) -> list[tuple[float, list[int]]]:
    """Return each kind's share of a job's steps, with those steps, the earliest kind first."""
    kinds = defaultdict(list)
    for step in range(job.steps):
        kinds[kind(step)].append(step)
    return [(len(alike) / job.steps, alike) for alike in kinds.values()]


@contextmanager
def _deferred_stop() -> Iterator[list[float]]:
    """Yield a list that notes Stop, Ctrl-C and SIGTERM. A later second one interrupts at once."""
    asked: list[float] = []

    def note(*_: object) -> None:
        asked.append(time.monotonic())
        if asked[-1] - asked[0] > _SAME_SIGNAL:
            raise Stopped("Stopped at once. Run it again to resume from the last checkpoint.")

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
    on_steps: Callable[[History], None] | None = None,
    code: Code | None = None,
    first_step: int = 0,
) -> History:
    """Train a job to its last step, resuming from the newest checkpoint in `checkpoints`.

    `identity` is all that decides the result; checkpoints with another are refused, or with
    `force` set aside. With `eval_steps`, the job is evaluated at step 0, at that interval and at
    the end. `on_record` runs in rank 0 after resuming and after each evaluation or
    save, and `on_steps` whenever the history has grown. A `label` of None shows no progress.
    `code` is recorded in the history. With no checkpoint, `first_step` steps count as taken.

    With `checkpoints`, Stop, Ctrl-C and SIGTERM end the step, save, and raise `Stopped`.
    """
    identity, first = identity or {}, world.rank() == 0
    found = find_checkpoint(checkpoints, identity, force, code) if checkpoints and first else None
    found = world.broadcast(found)
    read_steps = _GPU_READ_STEPS if job.device.type == "cuda" else 1
    with Stepper(job), ExitStack() as stack:
        # Only now, so that the processes also share parameters that a step has frozen for a while.
        history = load_checkpoint(found, job) if found else History.after(first_step)
        start = len(history.steps)
        if start and first:
            say(f"Resuming from step {start:,} of {job.steps:,}.")
        if code and start < job.steps and code not in history.code:
            history.code.append(code)
        if eval_steps and not found:
            _evaluate(job, history)
        if first and on_record:
            on_record(history)
        # Only now, so that the first evaluation is not taken for the first step's time.
        progress = stack.enter_context(Progress(label or "", job.steps, "steps", start))
        asked = stack.enter_context(_deferred_stop()) if checkpoints else []
        job.model.train()
        rows, clock = [], time.perf_counter()
        for done in range(start + 1, job.steps + 1):
            numbers, group = job.step(done - 1), job.optimizers[0].param_groups[0]
            rows.append({**numbers, "lr": group.get("used_lr", group["lr"])})
            if checkpoints and done == start + 1:
                check_storable(job)
            saving = checkpoints is not None and (done % save_steps == 0 or done == job.steps)
            testing = bool(eval_steps and (done % eval_steps == 0 or done == job.steps))
            if not (saving or testing or done == job.steps or len(rows) == read_steps):
                continue
            stopping = _record(history, rows, clock, torch.tensor(len(asked), device=job.device))
            if (saving := saving or stopping) or done == job.steps:
                _require_finite_weights(job, done)
            if first and label:
                progress.advance(len(rows), f"loss {history.steps[-1][1]:.3f}")
            if testing:
                _evaluate(job, history)
            if first:
                if checkpoints and saving:
                    save_checkpoint(checkpoints, job, history, identity)
                if on_record and (saving or testing):
                    on_record(history)
                if on_steps:
                    on_steps(history)
            if stopping or (asked and done == job.steps and world.size() == 1):
                world.broadcast()  # torchrun would end rank 0 if another ended sooner.
                raise Stopped(
                    f"Stopped at step {done:,} of {job.steps:,}, and saved. Run it again to resume."
                )
            rows, clock = [], time.perf_counter()
    job.model.eval()
    return history


def _record(history: History, rows: list[dict[str, Any]], clock: float, stops: Tensor) -> bool:
    """Add the steps since `clock` to the history, and return whether any process has `stops`."""
    if world.size() > 1:
        torch.distributed.all_reduce(stops)
    rows = [{name: float(value) for name, value in row.items()} for row in rows]
    each = (time.perf_counter() - clock) / len(rows)
    for row in rows:
        if not math.isfinite(row["loss"]):
            raise _diverged(f"The loss is {row['loss']} at step {len(history.steps) + 1}")
        history.add(row, each)
    return bool(stops)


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
    job.steps_done = len(history.steps)
    with torch.no_grad():
        history.evaluations += [{"step": job.steps_done, **row} for row in job.evaluate_together()]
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
    trial, mean = min(_LONGEST_TRIAL, max(1.0, seconds / 10)), 0.0
    job.model.train()
    with Stepper(job) as stepper:

        def timed(steps: Iterator[int], count: int) -> float:
            started = time.perf_counter()
            for _ in range(count):
                stepper.run(next(steps))
            devices.wait_for(job.device)
            return world.broadcast((time.perf_counter() - started) / count)

        for share, alike in _by_kind(job, kind):
            steps = cycle(alike)  # In order, to be read ahead
            timed(steps, 1)  # It builds kernels for new shapes.
            each = timed(steps, 1)
            if (count := int(trial * share / each)) > 1:
                each = timed(steps, count)
            mean += share * each
    counts = range(1, int(seconds / mean) + 1)
    return max(1, bisect_right(counts, seconds, key=lambda steps: steps * mean + extra(steps)))
