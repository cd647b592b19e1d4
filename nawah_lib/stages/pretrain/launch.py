"""Train a job in a stage's folder, as one process or several."""

import pickle
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass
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
from nawah_lib.pretrain.logs import LiveLogs, describe_run
from nawah_lib.pretrain.method import Method
from nawah_lib.pretrain.model import Patch, patches_of
from nawah_lib.pretrain.teacher import Teacher
from nawah_lib.runs.code import Code
from nawah_lib.runs.display import duration, say
from nawah_lib.runs.errors import InputError, warn
from nawah_lib.runs.files import is_users_file, read_versioned_json, write_json
from nawah_lib.runs.identity import differences
from nawah_lib.stages.pretrain.data import load_data
from nawah_lib.stages.pretrain.job import keeps_vectors, make_job
from nawah_lib.stages.pretrain.settings import PretrainSettings
from nawah_lib.training import processes, world
from nawah_lib.training.checkpoints import CHECKPOINTS, History, find_checkpoint, load_checkpoint
from nawah_lib.training.devices import seeded
from nawah_lib.training.loop import Stepper, steps_within, train

_PLAN, _PLAN_VERSION = "plan.json", 1  # Beside the checkpoints: the steps that fit in max_minutes
_TRIAL_STEPS = 100  # The length of the schedule on which speed is measured
_EVALUATIONS = 8
_LONG_RUN_TOKENS = 2 * 10**7  # From so many, a run first says how long it will take.


def workers(
    settings: PretrainSettings, method: Method, work: Callable[[], Any]
) -> AbstractContextManager[None]:
    """Return a context in which all other processes call `work`, with this one's patches."""
    if settings.processes == 1:
        return nullcontext()
    with seeded(0):
        patches = patches_of(method.model(settings, load_data(settings).vocabulary))
    # `functools.wraps` gives a patch the name of what it replaces, and a name would find that.
    patches = [(kind, name, _nameless(function)) for kind, name, function in patches]
    homes = {getattr(one, "func", one).__module__ for one in method.own.values()}
    with ExitStack() as stack:
        # The user's functions go as they are in this process, which no file need still say.
        for module in filter(None, map(sys.modules.get, homes)):
            if (file := getattr(module, "__file__", None)) and is_users_file(file):
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            task = cloudpickle.dumps(partial(_patched, work, patches))
        except (pickle.PicklingError, TypeError, RuntimeError) as error:
            raise InputError(
                f"The method cannot be sent to the other processes ({error}). Make such objects "
                "inside its functions, or set nproc to 1."
            ) from None
    return processes.workers(settings.nproc, task)


def _patched(work: Callable[[], Any], patches: list[Patch]) -> None:
    for kind, name, function in patches:
        setattr(kind, name, function)
    work()


def _nameless(function: FunctionType) -> FunctionType:
    parts = function.__code__, function.__globals__, None, function.__defaults__
    copy = FunctionType(*parts, function.__closure__)
    copy.__kwdefaults__, copy.__qualname__ = function.__kwdefaults__, "<locals>.patch"
    return copy


@dataclass(frozen=True)
class Training:
    """One model's training in `folder`, which resumes from any checkpoint with this identity."""

    settings: PretrainSettings
    method: Method
    folder: Path
    identity: Mapping[str, Any]
    code: Code
    teacher: Teacher | None = None  # Only rank 0 has it, and the pairs.
    pairs: Sequence[lesson.Pair] = ()

    def run(
        self, data: Data | None = None, on_steps: Callable[[History], None] | None = None
    ) -> tuple[PretrainJob, History, float]:
        """Return the job, its history, and the seconds that its targets took. All processes run."""
        settings, data = self.settings, data or load_data(self.settings)
        job = make_job(settings, data, self._steps(data), method=self.method)
        if world.rank() == 0:
            describe_run(job, settings.recipe_name)
        started = time.perf_counter()
        if job.recipe.text_weight:
            self._add_texts(job)
        seconds = time.perf_counter() - started
        if world.size() > 1:
            _require_one_model(job)
        history = train(
            job,
            checkpoints=self.folder / CHECKPOINTS,
            identity={**self.identity, "steps": job.steps},
            force=settings.force,
            save_steps=settings.save_steps,
            eval_steps=settings.eval_steps or -(-job.steps // _EVALUATIONS),
            on_record=LiveLogs(self.folder, job.recipe).write,
            on_steps=on_steps,
            code=self.code,
            first_step=settings.first_step,
        )
        return job, history, seconds

    def _steps(self, data: Data) -> int:
        settings = self.settings
        if settings.max_minutes:
            return world.broadcast(self._planned_steps()) or self._plan_steps(data)
        steps = settings.max_steps or data.stream.steps_per_pass(settings.chunks_per_step)
        if settings.keep_step:
            _check_schedule(settings, steps)
        if steps * settings.chunks_per_step * settings.seq_len >= _LONG_RUN_TOKENS:
            _forecast(self._trial_job(data, steps))
        return steps

    def _planned_steps(self) -> int:
        """Return the steps that this run found to fit in `max_minutes` before it stopped, or 0."""
        with suppress(InputError, FileNotFoundError, KeyError):
            plan = read_versioned_json(self.folder / CHECKPOINTS / _PLAN, _PLAN_VERSION, "")
            if not differences(plan["identity"], self.identity):
                return plan["steps"]
        return 0

    def _trial_job(self, data: Data, steps: int) -> PretrainJob:
        """Return a job to time and throw away, whose steps cost what the run's do."""
        job = make_job(self.settings, data, steps, method=self.method)
        if job.recipe.text_weight:
            keeps, pairs = keeps_vectors(self.settings, job), world.broadcast(self.pairs)
            targets = lesson.TextTargets(pairs)
            if self.settings.teacher or keeps:
                targets = lesson.random_targets(data, job.network.config.hidden_size, pairs=pairs)
            job.add_texts(targets, keeps)
        return job

    def _plan_steps(self, data: Data) -> int:
        """Time a trial job and the making of its targets, and store how many steps fit."""
        settings, job, extra = self.settings, self._trial_job(data, _TRIAL_STEPS), []
        if job.texts and job.texts.given.texts and world.rank() == 0:
            own = partial(lesson.embed_texts, job.network, data)
            label = self.teacher.encode if self.teacher else own
            extra = [lesson.seconds_for_targets(data, job.recipe, label, len(self.pairs))]
        steps = world.broadcast(steps_within(job, 60 * settings.max_minutes, job.phase, *extra))
        if world.rank() == 0:
            plan = {"format_version": _PLAN_VERSION, "steps": steps, "identity": self.identity}
            write_json(self.folder / CHECKPOINTS / _PLAN, plan)
        return steps

    def _add_texts(self, job: PretrainJob) -> None:
        """Give a job its texts, with the teacher's targets or those that it is to keep."""
        keeps, targets, is_first = keeps_vectors(self.settings, job), None, world.rank() == 0
        if self.settings.began_with_table:  # It stored no targets, so it starts from its vectors.
            found = is_first and find_checkpoint(self.folder / CHECKPOINTS, self.identity)
            if checkpoint := world.broadcast(found):
                load_checkpoint(checkpoint, job)
                keeps = not self.settings.teacher
        if is_first:
            label: Any = partial(lesson.embed_texts, job.network, job.data) if keeps else None
            if self.teacher:
                label = partial(self.teacher.targets, width=job.network.config.hidden_size)
            targets = lesson.text_targets(job.data, job.recipe, job.steps, label, self.pairs)
        job.add_texts(world.broadcast(targets), keeps)


def _forecast(job: PretrainJob) -> None:
    """Say how long a run will take, from the steps of a trial job."""
    job.model.train()
    with Stepper(job) as stepper:
        each = stepper.forecast(job.phase, warmup=1 + job.compiled)
    if world.rank() == 0:
        say(
            f"A step takes {duration(each)} on {job.device}, so expect about "
            f"{duration(each * job.steps)} for all {job.steps:,} steps."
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
