"""The training loop: steps, evaluation, checkpoints and resumption."""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from nawah_lib.runs.errors import InputError
from nawah_lib.runs.progress import Progress, say
from nawah_lib.training import world
from nawah_lib.training.checkpoints import (
    History,
    find_checkpoint,
    load_checkpoint,
    save_checkpoint,
)
from nawah_lib.training.job import Job
from nawah_lib.training.stepper import Stepper

_GPU_READ_STEPS = 25  # Reading a loss waits for the GPU, so losses are read in batches.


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
) -> History:
    """Train a job to its last step, going on from the newest checkpoint in `checkpoints`.

    `identity` is all that decides the result; checkpoints with another are refused, or with
    `force` deleted. With `eval_steps`, the job is evaluated at step 0, at that interval and at
    the end. `on_record` runs in the first process after resuming and after each evaluation or
    save. A `label` of None shows no progress.
    """
    identity, first = identity or {}, world.rank() == 0
    found = find_checkpoint(checkpoints, identity, force) if checkpoints and first else None
    found = world.share(found)
    history = load_checkpoint(found, job) if found else History()
    start = len(history.steps)
    if found and first and start < job.steps:
        say(f"Going on from step {start:,} of {job.steps:,}.")
    read_steps = _GPU_READ_STEPS if job.device.type == "cuda" else 1
    with Stepper(job) as stepper, ExitStack() as stack:
        if first and eval_steps and not found:
            _evaluate(job, history)
        if first and on_record:
            on_record(history)
        # Only now, so that the first evaluation is not taken for the first step's time.
        progress = stack.enter_context(Progress(label or "", job.steps, "steps", start))
        job.model.train()
        losses, clock = [], time.perf_counter()
        for done in range(start + 1, job.steps + 1):
            losses.append(stepper.run(done - 1))
            saving = checkpoints is not None and (done % save_steps == 0 or done == job.steps)
            testing = bool(eval_steps and (done % eval_steps == 0 or done == job.steps))
            if not (saving or testing or done == job.steps or len(losses) == read_steps):
                continue
            _record(job, history, losses, clock)
            if saving or done == job.steps:
                _require_finite_weights(job, done)
            if first:
                if label:
                    progress.advance(len(losses), f"loss {history.steps[-1][1]:.3f}")
                if testing:
                    _evaluate(job, history)
                if checkpoints and saving:
                    save_checkpoint(checkpoints, job, history, identity)
                if on_record and (saving or testing):
                    on_record(history)
            losses, clock = [], time.perf_counter()
    job.model.eval()
    return history


def _record(job: Job, history: History, losses: list[torch.Tensor], clock: float) -> None:
    """Add the steps since `clock` to the history, sharing their time equally."""
    stacked = torch.stack(losses)
    if world.size() > 1:
        torch.distributed.all_reduce(stacked)
    values = stacked.tolist()
    each = (time.perf_counter() - clock) / len(values)
    peak = job.optimizers[0].param_groups[0]["peak_lr"]
    for loss in values:
        step = len(history.steps)
        if not math.isfinite(loss):
            raise _diverged(f"The loss is {loss} at step {step + 1}")
        history.steps.append((step + 1, loss, peak * job.rate(step), history.seconds + each))


def _require_finite_weights(job: Job, step: int) -> None:
    # A step's loss comes before its update, so it cannot vouch for the weights.
    if not torch.stack([p.isfinite().all() for p in job.trainable.values()]).all():
        raise _diverged(f"The weights are not finite after step {step}")


def _diverged(symptom: str) -> InputError:
    return InputError(
        f"{symptom}, so training stopped; earlier checkpoints are kept. "
        "Lower the learning rate, and start again in another run_dir or with force (--force)."
    )


def _evaluate(job: Job, history: History) -> None:
    job.model.eval()
    with torch.no_grad():
        history.evaluations += [{"step": len(history.steps), **row} for row in job.evaluate()]
    job.model.train()
