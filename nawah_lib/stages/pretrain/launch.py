"""Train one model in a stage's folder, or time it, as one process or several."""

import pickle
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import FunctionType
from typing import Any

import cloudpickle
import numpy as np
import torch

from nawah_lib.pretrain import lesson
from nawah_lib.pretrain.data import Data
from nawah_lib.pretrain.job import PretrainJob
from nawah_lib.pretrain.logs import LiveLogs, describe_method, describe_run
from nawah_lib.pretrain.method import Method
from nawah_lib.pretrain.model import Patch, patches_of
from nawah_lib.pretrain.table import table_width
from nawah_lib.pretrain.teacher import Teacher
from nawah_lib.runs.code import Code
from nawah_lib.runs.display import duration, say
from nawah_lib.runs.errors import InputError, warn
from nawah_lib.runs.files import is_users_file, read_versioned_json, write_json
from nawah_lib.runs.identity import differences
from nawah_lib.stages.pretrain import bench
from nawah_lib.stages.pretrain.data import load_data
from nawah_lib.stages.pretrain.job import keeps_vectors, make_job
from nawah_lib.stages.pretrain.settings import PretrainSettings
from nawah_lib.training import processes, world
from nawah_lib.training.checkpoints import CHECKPOINTS, History
from nawah_lib.training.devices import seeded
from nawah_lib.training.loop import Stepper, steps_within, train

PLAN, PLAN_VERSION = "plan.json", 1  # Beside the checkpoints: the steps that fit in max_minutes
_TRIAL_STEPS = 100  # The length of the schedule on which speed is measured
_EVALUATIONS = 8
_LONG_RUN_TOKENS = 2 * 10**7


@dataclass(frozen=True)
class Task:
    """What rank 0 has all processes do."""

    settings: PretrainSettings
    method: Method
    folder: Path  # Holds the checkpoints and the logs
    identity: Mapping[str, Any] = field(default_factory=dict)
    code: Code = field(default_factory=dict)


def run_bench(task: Task) -> dict[str, Any]:
    """Run a bench as rank 0, and report it."""
    with _workers(task):
        row = bench.measure(task.settings, task.method)
    bench.report(task.settings, row)
    return row


def run_training(
    task: Task, data: Data, teacher: Teacher | None = None
) -> tuple[PretrainJob, History, float]:
    """Train as rank 0, resuming from any checkpoint with the task's identity.

    Returns the job, its history, and the seconds that the targets of its short texts took.
    """
    with _workers(task):
        return _train(task, data, teacher)


def _workers(task: Task) -> AbstractContextManager[None]:
    settings = task.settings
    return processes.workers(settings.nproc, _pickled(task) if settings.processes > 1 else b"")


def _serve(task: Task, patches: list[Patch]) -> None:
    """Do a task as any process but rank 0."""
    for kind, name, function in patches:
        setattr(kind, name, function)
    if task.settings.bench:
        bench.measure(task.settings, task.method)
    else:
        _train(task, load_data(task.settings))


def _pickled(task: Task) -> bytes:
    """Pack the user's functions as they are in this process, which no file need still say."""
    settings, method = task.settings, task.method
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
            return cloudpickle.dumps(partial(_serve, task, patches))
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


def _train(
    task: Task, data: Data, teacher: Teacher | None = None
) -> tuple[PretrainJob, History, float]:
    settings = task.settings
    steps = settings.max_steps or data.stream.steps_per_pass(settings.chunks_per_step)
    if settings.max_minutes:
        steps = _planned_steps(task, data, teacher)
    elif steps * settings.chunks_per_step * settings.seq_len >= _LONG_RUN_TOKENS:
        _forecast(task, data, steps)
    if settings.keep_step:
        _check_schedule(settings, steps)
    job = make_job(settings, data, steps, method=task.method)
    if world.rank() == 0:
        describe_run(job, settings.recipe_name)
        describe_method(job)
    started = time.perf_counter()
    if job.recipe.text_weight:
        _add_texts(settings, job, teacher)
    seconds = time.perf_counter() - started
    if world.size() > 1:
        _require_one_model(job)
    history = train(
        job,
        checkpoints=task.folder / CHECKPOINTS,
        identity={**task.identity, "steps": steps},
        force=settings.force,
        save_steps=settings.save_steps,
        eval_steps=settings.eval_steps or -(-steps // _EVALUATIONS),
        on_record=LiveLogs(task.folder, job.recipe).write,
        code=task.code,
        first_step=settings.first_step,
    )
    return job, history, seconds


def _target_options(
    settings: PretrainSettings, job: PretrainJob, teacher: Teacher | None
) -> dict[str, Any]:
    """Return how many dimensions the targets may fill, and where they come from."""
    network, recipe = job.network, job.recipe
    width = table_width(network, recipe) if recipe.word_table else network.config.hidden_size
    kept = partial(lesson.embed_texts, network, job.data) if keeps_vectors(settings, job) else None
    return {"width": width, "teacher": teacher, "kept": kept}


def _add_texts(settings: PretrainSettings, job: PretrainJob, teacher: Teacher | None) -> None:
    """Have rank 0 make the targets, and all processes train on them."""
    options, targets = _target_options(settings, job, teacher), None
    if world.rank() == 0:
        if options["kept"]:
            say("The start has text vectors, so they are the targets, and no word table is made.")
        given = job.data, job.recipe, job.method.text_loss, job.steps
        targets = lesson.make_lesson(*given, seed=job.seed, **options)
    job.add_texts(world.broadcast(targets), align=not options["kept"])


def _forecast(task: Task, data: Data, steps: int) -> None:
    """Say how long a run will take, from a micro-batch of its last step in a job of its own."""
    if not task.settings.chosen_recipe.masked_weight:
        return
    job = make_job(task.settings, data, steps, method=task.method)
    job.model.train()
    with Stepper(job) as stepper:
        for _ in range(3 if job.compiled else 2):  # The first ones build kernels and graphs.
            started = time.perf_counter()
            batches = stepper.dry_run(steps - 1)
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
def _require_one_model(job: PretrainJob) -> None:
    """Refuse a change that was made in rank 0 and could not be sent to the other processes."""
    job.model.eval()
    ids = job.data.batch(0)[:1, :16]
    first, *others = world.gather((job.fused, job.logits(ids, ids)[:, :64].cpu().numpy()))
    if not all(one[0] == first[0] and np.allclose(one[1], first[1], atol=1e-4) for one in others):
        raise InputError(
            "The processes built different models, so something that was patched here did not "
            "reach the others. Make that change inside Method's model, or set nproc to 1."
        )


def _planned_steps(task: Task, data: Data, teacher: Teacher | None) -> int:
    """Fit the schedule into `max_minutes` once; a resumed run reads the answer."""
    path, seconds = task.folder / CHECKPOINTS / PLAN, 60 * task.settings.max_minutes
    first, steps = world.rank() == 0, 0
    with suppress(InputError, FileNotFoundError, KeyError):  # Without a sound plan, measure.
        plan = read_versioned_json(path, PLAN_VERSION, "")
        steps = 0 if differences(plan["identity"], task.identity) else plan["steps"]
    if steps := world.broadcast(steps):
        return steps
    job = make_job(task.settings, data, _TRIAL_STEPS, method=task.method)
    extra: list[Callable[[int], float]] = []
    if job.recipe.text_weight:
        options = _target_options(task.settings, job, teacher)
        job.add_texts(lesson.random_targets(data, options["width"]))
        if first:
            extra = [lesson.seconds_for_targets(data, job.recipe, job.method.text_loss, **options)]
    steps = world.broadcast(steps_within(job, seconds, job.phase, *extra))
    if first:
        say(f"{steps:,} steps fit in {duration(seconds)} of training.")
        plan = {"format_version": PLAN_VERSION, "steps": steps, "identity": task.identity}
        write_json(path, plan)
    return steps
