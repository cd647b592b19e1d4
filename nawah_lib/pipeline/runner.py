"""Carry out a request: execute the notebooks that are out of date, and write the report."""

import os
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile

from nawah_lib.pipeline.executed import executed_path, executing, run_status
from nawah_lib.pipeline.memory import Memory, as_options
from nawah_lib.pipeline.plan import Step, before_cells, build_upstream, reuse_note, why_out_of_date
from nawah_lib.pipeline.project import (
    STAGES,
    entry_function,
    notebook_path,
    profile_settings,
    shown,
    without_own_text,
)
from nawah_lib.pipeline.report import write_report
from nawah_lib.pipeline.request import Request, plan_request, remembering
from nawah_lib.runs.display import duration, say
from nawah_lib.runs.errors import InputError, ProtectedError, handling
from nawah_lib.runs.machine import cores
from nawah_lib.runs.manifest import Manifest, read_manifest
from nawah_lib.runs.publish import retire
from nawah_lib.runs.settings import StageSettings

_SHOWN_REASONS = 4


def run_notebooks(request: Request) -> Path:
    """Run the notebooks that are out of date, and return the run's folder.

    The report is written, and named, even if a notebook fails with `NotebookError`.
    """
    steps, run_dir = plan_request(request), request.folder

    def report() -> str:
        return shown(write_report([run_dir], with_examples=request.with_examples))

    with remembering(request, steps):
        try:
            execute_plan(steps, request.stages, force=request.force)
        except InputError:
            say(f"Report of what finished: {report()}")
            raise
    say(f"Report: {report()}")
    return run_dir


def execute_plan(steps: Sequence[Step], named: Collection[str], *, force: bool = False) -> None:
    """Execute each step's notebook if it has to be. `force` applies to the `named` stages.

    On the embedded sample a notebook mostly imports and compiles, on one core. So there, later
    notebooks run in the background as soon as their inputs exist, and print in their turn. A stage
    whose result depends on the clock waits for them.
    """
    jobs = {
        step.stage: partial(_update, step, f"[{n}/{len(steps)}]", step.stage in named, force)
        for n, step in enumerate(steps, 1)
    }
    waiting = [step for step in steps if step.has_work and not STAGES[step.stage].protects]
    if cores() == 1 or any(map(_names_files, steps)):
        waiting = []
    outputs: dict[str, Callable[[], str | None]] = {}
    with handling(signal.SIGTERM, signal.default_int_handler), ExitStack() as background:
        for step in steps:
            if step in waiting:
                waiting.remove(step)
                ready = [s for s in waiting if max(s.settings.needs(), default="") < step.stage]
                for later in ready:
                    waiting.remove(later)
                    say(f"{later.stage} starts in the background, and prints in its turn.")
                    outputs[later.stage] = background.enter_context(_started(jobs[later.stage]))
            elif _is_timed(step.settings):
                for wait in outputs.values():
                    wait()
            if step.stage in outputs and (printed := outputs[step.stage]()) is not None:
                say(printed)
            else:  # What failed in the background fails here again, and says why.
                jobs[step.stage]()


def _is_timed(settings: StageSettings) -> bool:
    return any(getattr(settings, name, None) for name in ("bench", "max_minutes", "budgets"))


def _names_files(step: Step) -> bool:
    """Tell whether a stage is given inputs of the user's, which may be of any size."""
    values, fields = step.settings.parameters(), step.settings.fields()
    return any(
        values[name] and values[name] != fields[name].default for name in step.settings.located
    )


@contextmanager
def _started(job: Callable[[], None]) -> Iterator[Callable[[], str | None]]:
    """Run a job in another process, which is stopped when the block ends.

    It has one thread and a low priority, so it takes the time that the foreground leaves idle.
    Yields a function that waits for it, and returns what it printed, or None if it failed.
    """
    program = "import os, pickle, sys; os.nice(10); pickle.load(sys.stdin.buffer)()"
    command, environment = [sys.executable, "-c", program], os.environ | {"OMP_NUM_THREADS": "1"}
    with TemporaryFile() as task, TemporaryFile("w+", errors="replace") as log:
        pickle.dump(job, task)
        task.seek(0)
        process = subprocess.Popen(command, stdin=task, stdout=log, stderr=log, env=environment)

        def output() -> str | None:
            status = process.wait()
            log.seek(0)
            return None if status else log.read().rstrip()

        try:
            yield output
        finally:
            process.terminate()
            process.wait()


def _update(step: Step, number: str, is_named: bool, force: bool) -> None:
    """Execute a step's notebook, or say why its result is kept."""
    heading, settings, may_force = f"{number} {step.stage}", step.settings, force and is_named
    if may_force:  # With no notebook named, force leaves alone what is up to date.
        made = read_manifest(settings.folder)
        if not made or why_out_of_date(settings) or made.mark(notebook_path(step.stage)):
            settings = settings.replace(force=True)
    if note := reuse_note(settings):
        retire(executed_path(settings.folder, "unfinished"))
        say(f"{heading} {note}")
        return
    if not is_named:
        heading, settings = f"{heading}, which is needed first", before_cells(settings)
    try:
        _execute(settings, heading)
    except ProtectedError:
        # Only the notebook could tell that its code has changed.
        if settings.force or not may_force:
            raise
        _execute(settings.replace(force=True), f"{heading}, with force")


def _execute(settings: StageSettings, heading: str) -> None:
    from nawah_lib.pipeline.kernel import execute  # A run with nothing to do needs no papermill.

    say(f"\n{heading}")
    started = time.perf_counter()
    with executing(settings.folder):
        retire(executed_path(settings.folder, "unfinished"))
        execute(settings)
    say(f"{settings.stage} took {duration(time.perf_counter() - started)}.")


def run_in_process(request: Request) -> Manifest:
    """Build the one stage that a request names, and what it needs, with no notebook or report."""
    steps = plan_request(request)
    stage = steps[-1].stage
    if own := steps[-1].settings.user_parameters.keys() & request.parameters:
        raise InputError(
            f"Parameter {min(own)} is your own: only the notebook's cells can use it, and they do "
            f"not run. Use `nawah run {stage}`."
        )
    with remembering(request, steps):
        build_upstream(steps)
        return entry_function(stage)(steps[-1].settings)


def status_lines(run_dir: Path) -> Iterator[str]:
    """Yield each stage's state, what the run remembers for it, and what would rebuild it."""
    yield f"{shown(run_dir)}{'' if run_dir.is_dir() else ' (no such folder yet)'}"
    memory = Memory.read(run_dir)
    profile = memory.profile or "quick"
    for status in run_status(run_dir):
        notes, manifest = status.reasons[:_SHOWN_REASONS], status.manifest
        if manifest and status.state == "done":
            notes.append(f"took {duration(manifest.seconds)}")
        if status.mark:
            notes.append(f"{status.mark}; --force makes it again")
        if status.error:
            notes.append(f"its last attempt failed: {status.error}")
        yield f"  {status.stage:<15}{status.state:<9}{'; '.join(notes)}"
        if not manifest:
            continue
        settings = profile_settings(status.stage, profile).replace(run_dir=run_dir)
        if kept := memory.values(settings):
            yield f"{'':<26}remembers {as_options(without_own_text(status.stage, kept))}"
        if changes := settings.replace(**kept).differences(manifest.settings):
            yield f"{'':<26}params/{profile} would rebuild it: {'; '.join(changes)}"
