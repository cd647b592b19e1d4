"""Train one model in a stage's folder, as one process or several, and keep its records.

`nproc`'s further processes run this module, with `python -m`.
"""

import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import FunctionType
from typing import Any

import cloudpickle
import numpy as np
import torch
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from nawah_lib.pretrain.attention import kernel_name
from nawah_lib.pretrain.data import Data
from nawah_lib.pretrain.method import Method
from nawah_lib.pretrain.model import patches_of
from nawah_lib.pretrain.recipes import Recipe
from nawah_lib.pretrain.teacher import Teacher
from nawah_lib.runs.code import Code, is_users_file
from nawah_lib.runs.csvfile import write_csv
from nawah_lib.runs.display import duration, say
from nawah_lib.runs.errors import InputError, Stopped, warn
from nawah_lib.runs.figures import language_name
from nawah_lib.runs.file_sets import publishing, publishing_file
from nawah_lib.runs.files import NewerFormatError, read_versioned_json, write_json
from nawah_lib.stages.pretrain import bench
from nawah_lib.stages.pretrain.data import load_data
from nawah_lib.stages.pretrain.job import MaskedJob, TextJob, describe_method, make_job
from nawah_lib.stages.pretrain.settings import PretrainSettings
from nawah_lib.training import world
from nawah_lib.training.checkpoints import CHECKPOINTS, PLAN, History
from nawah_lib.training.devices import seeded
from nawah_lib.training.loop import Stepper, steps_within, train

PLAN_VERSION = 1
RECORDS = "records"  # The name under which train.csv and eval.csv are published while they grow
EVAL_COLUMNS = ("step", "language", "loss", "accuracy", "masked_tokens")
_TRIAL_STEPS = 100  # The length of the schedule on which speed is measured
_EVALUATIONS = 8
_LONG_RUN_TOKENS = 2 * 10**7


@dataclass(frozen=True)
class Order:
    """What the first process has all of them do."""

    settings: PretrainSettings
    method: Method
    folder: Path  # Holds the checkpoints and the records
    identity: Mapping[str, Any] = field(default_factory=dict)
    code: Code = field(default_factory=dict)


def lead_bench(order: Order) -> dict[str, Any]:
    """Run a bench as the first process, and report it."""
    with _team(order):
        row = bench.measure(order.settings, order.method)
    bench.report(order.settings, row)
    return row


def lead_training(
    order: Order, data: Data, teacher: Teacher | None = None
) -> tuple[MaskedJob, History]:
    """Train as the first process, going on from any checkpoint with the order's identity."""
    with _team(order):
        return _train(order, data, teacher)


def follow() -> None:
    """As any process but the first, do what the first one says, until it is dismissed."""
    while message := world.broadcast():
        order, patches = pickle.loads(message)
        for kind, name, function in patches:
            setattr(kind, name, function)
        if order.settings.bench:
            bench.measure(order.settings, order.method)
        else:
            _train(order, load_data(order.settings))


def dismiss() -> None:
    """As the first process, tell the others that there is no more work."""
    world.broadcast(None)


@contextmanager
def _team(order: Order) -> Iterator[None]:
    """Have the other processes do the same work: torchrun's, or `nproc` started for it."""
    message = _pickled(order) if order.settings.processes > 1 else b""
    own = world.size() == 1
    with world.launched(order.settings.nproc, __name__):
        world.broadcast(message)
        yield
        if own:
            dismiss()


def _pickled(order: Order) -> bytes:
    """Pack the user's functions as they are in this process, which no file need still say."""
    settings, method = order.settings, order.method
    with seeded(0):
        patches = patches_of(method.model(settings, load_data(settings).vocabulary))
    # `functools.wraps` gives a patch the name of what it replaces, and a name would find that.
    patches = [(kind, name, _nameless(function)) for kind, name, function in patches]
    homes = {getattr(one, "func", one).__module__ for one in method.own.values()}
    with ExitStack() as stack:
        for module in filter(None, map(sys.modules.get, homes)):
            if (file := getattr(module, "__file__", None)) and is_users_file(file):
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            return cloudpickle.dumps((order, patches))
        except (pickle.PicklingError, TypeError, RuntimeError) as error:
            raise InputError(
                f"The method cannot be sent to the other processes ({error}). Make such objects "
                "inside its functions, or set nproc to 1."
            ) from None


def _nameless(function: FunctionType) -> FunctionType:
    parts = function.__code__, function.__globals__, None, function.__defaults__
    copy = FunctionType(*parts, function.__closure__)
    copy.__kwdefaults__, copy.__qualname__ = function.__kwdefaults__, "<locals>.patch"
    return copy


def _train(order: Order, data: Data, teacher: Teacher | None = None) -> tuple[MaskedJob, History]:
    settings, first = order.settings, world.rank() == 0
    steps = settings.max_steps or data.stream.steps_per_pass(settings.chunks_per_step)
    if settings.max_minutes:
        steps = _planned_steps(order, data, teacher)
    if settings.keep_step:
        _check_schedule(settings, steps)
    if steps * settings.chunks_per_step * settings.seq_len >= _LONG_RUN_TOKENS:
        _forecast(order, data, steps)
    job = make_job(settings, data, steps, method=order.method)
    if first:
        _introduce(job)
        describe_method(job)
    if isinstance(job, TextJob):
        job.take_lesson(teacher)
    if world.size() > 1:
        _require_one_model(job)
    history = train(
        job,
        checkpoints=order.folder / CHECKPOINTS,
        identity={**order.identity, "steps": steps},
        force=settings.force,
        save_steps=settings.save_steps,
        eval_steps=settings.eval_steps or -(-steps // _EVALUATIONS),
        on_record=_Records(order.folder, job.recipe).write,
        code=order.code,
        first_step=settings.first_step,
    )
    return job, history


def _forecast(order: Order, data: Data, steps: int) -> None:
    """Say how long a run will take, from a micro-batch of its last step in a job of its own."""
    settings, recipe = order.settings, order.settings.chosen_recipe
    if settings.max_minutes or not recipe.masked_weight:
        return
    job = make_job(settings, data, steps, replace(recipe, text_weight=0.0), order.method)
    job.model.train()
    with Stepper(job) as stepper:
        for _ in range(3 if job.compiled else 2):  # The first ones build kernels and graphs.
            started = time.perf_counter()
            batches = stepper.rehearse(steps - 1)
    each = time.perf_counter() - started
    if world.rank() == 0:
        say(
            f"A micro-batch takes {duration(each)} on {job.device}, so expect about "
            f"{duration(each * batches * steps)} for all {steps:,} steps."
        )


def _check_schedule(settings: PretrainSettings, steps: int) -> None:
    taken, planned = settings.trainer_state()
    if taken >= steps:
        raise InputError(
            f"{settings.init_from} is at step {taken:,} of {planned:,}, and this run has only "
            f"{steps:,}. Raise max_steps, or turn keep_step off."
        )
    if planned != steps and world.rank() == 0:
        warn(
            f"{settings.init_from} planned {planned:,} steps and this run has {steps:,}, so the "
            f"learning rate takes another course. Set max_steps to {planned:,} to keep it."
        )


@torch.no_grad()
def _require_one_model(job: MaskedJob) -> None:
    """Refuse a change that was made in the first process and could not be sent to the others."""
    job.model.eval()
    ids = job.data.batch(0)[:1, :16]
    first, *others = world.gather((job.ways, job.logits(ids, ids)[:, :64].cpu().numpy()))
    if not all(one[0] == first[0] and np.allclose(one[1], first[1], atol=1e-4) for one in others):
        raise InputError(
            "The processes built different models, so something that was patched here did not "
            "reach the others. Make that change inside Method's model, or set nproc to 1."
        )


def _planned_steps(order: Order, data: Data, teacher: Teacher | None) -> int:
    """Fit the schedule into `max_minutes` once; a resumed run reads the answer."""
    path, seconds = order.folder / CHECKPOINTS / PLAN, 60 * order.settings.max_minutes
    first = world.rank() == 0
    if steps := world.broadcast(_stored_steps(path, order.identity) if first else 0):
        return steps
    job = make_job(order.settings, data, _TRIAL_STEPS, method=order.method)
    extra = []
    if isinstance(job, TextJob):
        job.take_trial_lesson()
        extra = [job.time_lesson(teacher)] if first else []
    steps = world.broadcast(steps_within(job, seconds, job.phase, *extra))
    if first:
        say(f"{steps:,} steps fit in {duration(seconds)} of training.")
        plan = {"format_version": PLAN_VERSION, "steps": steps, "identity": order.identity}
        with publishing_file(path) as partial:
            write_json(partial, plan)
    return steps


def _stored_steps(path: Path, identity: Mapping[str, Any]) -> int:
    try:
        plan = read_versioned_json(path, PLAN_VERSION, "")
    except NewerFormatError:
        raise
    except (InputError, FileNotFoundError):
        return 0
    return plan["steps"] if plan["identity"] == identity else 0


def _introduce(job: MaskedJob) -> None:
    settings, stream = job.settings, job.data.stream
    total = sum(stream.counts.values())
    shares = ", ".join(f"{language_name(x)} {n / total:.1%}" for x, n in stream.counts.items())
    passes = job.steps / stream.steps_per_pass(settings.chunks_per_step)
    each = [f"{settings.chunks_per_step} chunks ({passes:,.2f} passes)"] * bool(
        job.recipe.masked_weight
    )
    if job.recipe.text_weight:
        each.append(f"{job.recipe.texts_per_chunk * settings.chunks_per_step} short texts")
    say(
        f"{total:,} chunks of {stream.length:,} tokens ({shares}); "
        f"{len(stream.held_out):,} held out."
    )
    say(
        f"Training {job.network.num_parameters():,} parameters for {job.steps:,} steps of "
        f"{' and '.join(each)}, recipe {settings.way}, "
        f"{'bf16' if job.bf16 else 'fp32'} on {job.device.type}"
        + (f" in {world.size()} processes." if world.size() > 1 else ".")
    )
    if job.tuned and not job.recipe.dropout and not job.compiled:
        width = job.network.config.hidden_size // job.network.config.num_attention_heads
        dtype = torch.bfloat16 if job.bf16 else torch.float32
        say(f"Attention kernel: {kernel_name(job.device, dtype, stream.length, width)}.")
    held = set(stream.language_of(stream.held_out).tolist())
    for number, (language, count) in enumerate(stream.counts.items()):
        if held and count and number not in held:
            warn(f"No {language} chunk is held out, so it is not scored. Raise holdout_chunks.")


def write_records(folder: Path, history: History) -> None:
    """Write `train.csv` and `eval.csv`."""
    write_csv(folder / "train.csv", history.rows(), History.COLUMNS)
    texts = ["similarity"] * any("similarity" in row for row in history.evaluations)
    write_csv(folder / "eval.csv", history.evaluations, [*EVAL_COLUMNS, *texts])


class _Records:
    """Writes from the history alone, so a resumed run's files have no gap and no repeat."""

    def __init__(self, folder: Path, recipe: Recipe) -> None:
        self._folder = folder
        weights = {"loss": recipe.masked_weight, "similarity": recipe.text_weight}
        self._scores = [name for name, weight in weights.items() if weight]
        self._log = folder / "tensorboard" / f"events.out.tfevents.{time.time_ns()}"
        self._steps = self._evaluations = 0  # How many rows the log has

    def write(self, history: History) -> None:
        """Bring the files up to date, and print any new held-out scores."""
        with publishing(self._folder, RECORDS, durable=False) as partial:
            write_records(partial, history)
        fresh, scalars = history.evaluations[self._evaluations :], []
        for step, loss, rate, _ in history.steps[max(self._steps, history.first_step) :]:
            scalars += [(step, "train/loss", loss), (step, "train/lr", rate)]
        for row in fresh:
            for score in ("loss", "accuracy"):
                scalars.append((row["step"], f"{score}/{row['language']}", row[score]))
        self._append(scalars)
        self._steps, self._evaluations = len(history.steps), len(history.evaluations)
        if latest := [row for row in fresh if row["step"] == self._steps]:
            for score in self._scores:
                scored = [row for row in latest if row[score] is not None]
                values = ", ".join(f"{language_name(r['language'])} {r[score]:.3f}" for r in scored)
                say(f"Held-out {score} at step {self._steps:,}: {values}")

    def _append(self, scalars: list[tuple[int, str, float]]) -> None:
        """Log in this thread: SummaryWriter's own would print a traceback when the disk is full."""
        # Earlier event files stay, and a session's start has TensorBoard show this one instead.
        opening = [{"file_version": "brain.Event:2"}, {"session_log": {"status": "START"}}]
        events: list[Any] = [] if self._log.exists() else opening
        for step, tag, value in scalars:
            summary = {"value": [{"tag": tag, "simple_value": value}]}
            events.append({"step": step, "summary": summary})
        self._log.parent.mkdir(exist_ok=True)
        with self._log.open("ab") as file:
            for event in events:
                RecordWriter(file).write(Event(wall_time=time.time(), **event).SerializeToString())


def _work() -> None:
    """Train beside the first process, which handles signals and reports what both run into."""

    def end_with_the_leader() -> None:
        os.read(0, 1)  # Returns when the first process closes the pipe, or dies.
        os._exit(0)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=end_with_the_leader, daemon=True).start()
    with world.joined(), suppress(Stopped):
        try:
            follow()
        except InputError as error:
            world.fail(str(error))
        except Exception:  # A user's function may raise anything.
            world.fail(traceback.format_exc().strip())


if __name__ == "__main__":
    _work()
