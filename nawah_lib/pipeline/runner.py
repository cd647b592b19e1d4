"""`nawah run`: turn a request into a checked plan, execute its notebooks, write the report."""

import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nawah_lib.pipeline.executed import executed_path, is_current
from nawah_lib.pipeline.plan import (
    CORPUS_PARAMETERS,
    Step,
    build_upstream,
    check_plan,
    make_plan,
    why_out_of_date,
)
from nawah_lib.pipeline.project import (
    STAGES,
    entry_function,
    find_stage,
    profile_settings,
    settings_class,
    shown,
)
from nawah_lib.pipeline.report import write_report
from nawah_lib.runs.display import duration, say
from nawah_lib.runs.errors import InputError, nearest
from nawah_lib.runs.files import is_remote, relative_to
from nawah_lib.runs.machine import require_disk
from nawah_lib.runs.manifest import Manifest
from nawah_lib.runs.settings import StageSettings

RECORD_BYTES = 16 << 20  # Ample for the executed notebooks and the report
_CORPUS_STAGE = "01_tokenizer"  # The others take the corpus from it.


@dataclass(frozen=True)
class Request:
    """What to run. Relative paths resolve against the current folder."""

    notebooks: Sequence[str] = ()  # Numbers or names; none means all
    profile: str = "quick"
    corpora: Mapping[str, Sequence[str]] = field(default_factory=dict)
    run_dir: str = ""  # The profile's, if empty
    force: bool = False
    parameters: Mapping[str, Any] = field(default_factory=dict)

    @property
    def stages(self) -> list[str]:
        """The stages that were asked for, in the order in which they run."""
        return sorted({find_stage(name) for name in self.notebooks} or STAGES)


def plan_request(request: Request) -> list[Step]:
    """Return a request's steps, having checked all that can be known before they run."""
    wanted = {stage: profile_settings(stage, request.profile) for stage in request.stages}
    common = {
        "run_dir": request.run_dir or next(iter(wanted.values())).run_dir,
        # With no notebook named, force allows what is out of date to be replaced, and no more.
        "force": request.force and bool(request.notebooks),
    }
    values = {stage: common | _own(request.parameters, stage) for stage in wanted}
    upstream: dict[str, dict[str, Any]] = {}
    if request.corpora:
        corpus = {n: v for n, v in request.parameters.items() if n in CORPUS_PARAMETERS}
        corpus["corpora"] = request.corpora
        if reader := next((stage for stage in wanted if "corpora" in wanted[stage].names()), None):
            values[reader] |= corpus
        else:
            upstream[_CORPUS_STAGE] = corpus
        if reader in (None, _CORPUS_STAGE):
            # An earlier run may have given the bins a corpus of their own.
            upstream["02_bins"] = {"corpora": {}}
    _refuse_unused(request, [*values.values(), upstream.get(_CORPUS_STAGE, {})])
    with relative_to(Path.cwd()):
        steps = make_plan([_changed(wanted[s], values[s]) for s in wanted], upstream)
    if _CORPUS_STAGE in upstream and all(step.stage != _CORPUS_STAGE for step in steps):
        raise InputError(
            f"--corpus has no effect: with these settings {', '.join(wanted)} reads no corpus. "
            f"Leave it out, or name {_CORPUS_STAGE} as well."
        )
    _check_run_dir(steps[0].settings.run_dir)
    check_plan(steps, may_replace=request.force)
    return steps


def run_notebooks(request: Request) -> Path:
    """Run the notebooks that are out of date, and return the run's folder.

    The report is written, and named, even if a notebook fails with `NotebookError`.
    """
    steps = plan_request(request)
    run_dir = Path(steps[0].settings.run_dir)
    try:
        for number, step in enumerate(steps, 1):
            heading = f"[{number}/{len(steps)}] {step.stage}"
            settings = step.settings
            reasons = why_out_of_date(settings)
            if not (reasons or settings.force) and is_current(settings.folder):
                executed_path(settings.folder, "unfinished").unlink(missing_ok=True)
                say(f"{heading} is up to date.")
                continue
            if step.stage not in request.stages:
                heading += ", which is needed first"
            elif reasons and request.force:
                settings = settings.replace(force=True)
            _execute(settings, heading)
    except InputError:
        say(f"Report of what finished: {shown(write_report([run_dir]))}")
        raise
    say(f"Report: {shown(write_report([run_dir]))}")
    return run_dir


def run_in_process(request: Request) -> Manifest:
    """Build the one stage that a request names, and what it needs, with no notebook or report."""
    steps = plan_request(request)
    build_upstream(steps)
    return entry_function(steps[-1].stage)(steps[-1].settings)


def _execute(settings: StageSettings, heading: str) -> None:
    say(f"\n{heading}")
    started = time.perf_counter()
    # Importing papermill takes a second, which a run with nothing to do need not pay.
    from nawah_lib.pipeline.kernel import execute

    execute(settings)
    say(f"{settings.stage} took {duration(time.perf_counter() - started)}.")


def _own(parameters: Mapping[str, Any], stage: str) -> dict[str, Any]:
    names = settings_class(stage).names()
    return {name: value for name, value in parameters.items() if name in names}


def _changed(settings: StageSettings, values: Mapping[str, Any]) -> StageSettings:
    try:
        return settings.replace(**values)
    except InputError as error:
        raise InputError(f"{settings.stage}: {error}") from None


def _refuse_unused(request: Request, used: Sequence[Mapping[str, Any]]) -> None:
    for name in request.parameters:
        if any(name in values for values in used):
            continue
        if owners := [stage for stage in STAGES if name in settings_class(stage).names()]:
            raise InputError(
                f"Parameter {name!r} belongs to {' and '.join(owners)}, and not to "
                f"{' or '.join(request.stages)}. Name that notebook as well."
            )
        known = {name for stage in request.stages for name in settings_class(stage).names()}
        raise InputError(f"Unknown parameter {name!r}. {nearest(name, known)}")


def _check_run_dir(run_dir: str) -> None:
    remedy = "Choose another run_dir (--run-dir)."
    if is_remote(run_dir):
        raise InputError(f"{run_dir}: a run's folder must be on a mounted disk. {remedy}")
    folder = Path(run_dir)
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if not existing.is_dir():
        raise InputError(f"{existing}: is a file, where the run needs a folder. {remedy}")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise InputError(f"{existing}: may not be written to. {remedy}")
    require_disk(folder, RECORD_BYTES, "the run's report")
