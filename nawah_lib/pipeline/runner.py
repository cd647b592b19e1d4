"""`nawah run`: turn a request into a checked plan, execute its notebooks, write the report."""

import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nawah_lib.pipeline.executed import drop_unfinished, executing
from nawah_lib.pipeline.plan import (
    CORPUS_PARAMETERS,
    Step,
    before_cells,
    build_upstream,
    check_plan,
    is_outdated_or_marked,
    make_plan,
    reuse_note,
)
from nawah_lib.pipeline.project import (
    STAGES,
    entry_function,
    find_stage,
    profile_settings,
    settings_class,
    shown,
    user_defaults,
)
from nawah_lib.pipeline.report import write_report
from nawah_lib.runs.display import duration, say
from nawah_lib.runs.errors import InputError, ProtectedError, nearest, warn
from nawah_lib.runs.files import is_remote, relative_to
from nawah_lib.runs.machine import require_disk
from nawah_lib.runs.manifest import Manifest
from nawah_lib.runs.settings import StageSettings
from nawah_lib.stages.tokenizer.settings import SegmentOptions

RECORD_BYTES = 16 << 20  # Ample for the executed notebooks and the report
_CORPUS_STAGE = "01_tokenizer"  # The others take the corpus from it.
_WHOLE_RUN = ("run_dir", "profile")
# Any other name that two notebooks share means something else in each, or is for another model.
_ONE_MEANING = {
    *(*StageSettings.names(), *CORPUS_PARAMETERS, *SegmentOptions.names()),
    *("workers", "device", "bins", "tokenizer_dir"),
}


@dataclass(frozen=True)
class Request:
    """What to run. Relative paths resolve against the current folder."""

    notebooks: Sequence[str] = ()  # Numbers or names; none means all
    profile: str = "quick"
    corpora: Mapping[str, Sequence[str]] = field(default_factory=dict)
    run_dir: str = ""  # The profile's, if empty
    force: bool = False
    parameters: Mapping[str, Any] = field(default_factory=dict)  # `01.alpha` is 01's alone.

    @property
    def stages(self) -> list[str]:
        """The stages that were asked for, in the order in which they run."""
        return sorted({find_stage(name) for name in self.notebooks} or STAGES)


def parameter_names(stage: str) -> list[str]:
    """Return the names that a stage's notebook takes, the user's own among them."""
    return [*settings_class(stage).names(), *user_defaults(stage)]


def split_name(text: str) -> tuple[str, str]:
    """Return the stage and the name in `01.alpha`; the stage is "" if none is named."""
    notebook, _, name = text.rpartition(".")
    try:
        return (find_stage(notebook), name) if notebook else ("", text)
    except InputError:
        return "", text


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
        if reader := next((stage for stage in wanted if "corpora" in wanted[stage].names()), None):
            values[reader]["corpora"] = request.corpora
        else:
            given = _own(request.parameters, _CORPUS_STAGE)
            upstream[_CORPUS_STAGE] = {n: v for n, v in given.items() if n in CORPUS_PARAMETERS}
            upstream[_CORPUS_STAGE]["corpora"] = request.corpora
        if reader in (None, _CORPUS_STAGE):
            # An earlier run may have given the bins a corpus of their own.
            upstream["02_bins"] = {"corpora": {}}
    _refuse_unused(request, {_CORPUS_STAGE: upstream.get(_CORPUS_STAGE, {}), **values})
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
    warn_of_surprises(request)
    run_dir = Path(steps[0].settings.run_dir)
    try:
        for number, step in enumerate(steps, 1):
            heading = f"[{number}/{len(steps)}] {step.stage}"
            settings = step.settings
            may_force = request.force and step.stage in request.stages
            if may_force and is_outdated_or_marked(settings):
                settings = settings.replace(force=True)
            if note := reuse_note(settings):
                drop_unfinished(settings.folder)
                say(f"{heading} {note}")
                continue
            if step.stage not in request.stages:
                heading, settings = f"{heading}, which is needed first", before_cells(settings)
            try:
                _execute(settings, heading)
            except ProtectedError:
                # Only the notebook could tell that its function has changed.
                if settings.force or not may_force:
                    raise
                _execute(settings.replace(force=True), f"{heading}, with force")
    except InputError:
        say(f"Report of what finished: {shown(write_report([run_dir]))}")
        raise
    say(f"Report: {shown(write_report([run_dir]))}")
    return run_dir


def run_in_process(request: Request) -> Manifest:
    """Build the one stage that a request names, and what it needs, with no notebook or report."""
    steps = plan_request(request)
    stage, users = steps[-1].stage, steps[-1].settings.user_parameters
    idle = f"only the notebook's cells can use it, and they do not run. Use `nawah run {stage}`."
    for name in users:
        if name in request.parameters:
            raise InputError(f"Parameter {name} is your own: {idle}")
        warn(f"{name} is a parameter of your own: {idle}")
    warn_of_surprises(request)
    build_upstream(steps)
    return entry_function(stage)(steps[-1].settings)


def _execute(settings: StageSettings, heading: str) -> None:
    say(f"\n{heading}")
    started = time.perf_counter()
    # Importing papermill takes a second, which a run with nothing to do need not pay.
    from nawah_lib.pipeline.kernel import execute

    with executing(settings.folder):
        drop_unfinished(settings.folder)
        execute(settings)
    say(f"{settings.stage} took {duration(time.perf_counter() - started)}.")


def _own(parameters: Mapping[str, Any], stage: str) -> dict[str, Any]:
    """Return the values that reach a stage. One that names the stage wins."""
    names = parameter_names(stage)
    given = {split_name(text): value for text, value in parameters.items()}
    return {name: given[to, name] for to in ("", stage) for name in names if (to, name) in given}


def _changed(settings: StageSettings, values: Mapping[str, Any]) -> StageSettings:
    try:
        return settings.replace(**values)
    except InputError as error:
        raise InputError(f"{settings.stage}: {error}") from None


def _refuse_unused(request: Request, used: Mapping[str, Mapping[str, Any]]) -> None:
    for text in request.parameters:
        named, name = split_name(text)
        if named and name in _WHOLE_RUN:
            raise InputError(f"Parameter {text!r}: a run has one {name}. Write it as {name}.")
        if any(name in values and named in ("", stage) for stage, values in used.items()):
            continue
        if owners := [one for one in STAGES if named in ("", one) and name in parameter_names(one)]:
            raise InputError(
                f"Parameter {text!r} belongs to {' and '.join(owners)}, and not to "
                f"{' or '.join(request.stages)}. Name that notebook as well."
            )
        stages = [named] if named else request.stages
        known = {name for stage in stages for name in parameter_names(stage)}
        raise InputError(f"Unknown parameter {text!r}. {nearest(name, known)}")


def warn_of_surprises(request: Request) -> None:
    """Point out a value that reaches more than its giver may think, or that does not count."""
    given = {split_name(text) for text in request.parameters}
    for name in sorted(name for named, name in given if not named and name not in _ONE_MEANING):
        stages = [
            s for s in request.stages if name in parameter_names(s) and (s, name) not in given
        ]
        if len(stages) > 1:
            warn(
                f"-p {name} sets a different thing in each of {' and '.join(stages)}. To set one, "
                f"name its notebook: {' or '.join(f'-p {s[:2]}.{name}' for s in stages)}."
            )
    first, *others = planned = [profile_settings(s, request.profile) for s in request.stages]
    for settings in [] if request.run_dir else others:
        if settings.run_dir != first.run_dir:
            warn(
                f"params/{request.profile} gives {settings.stage} another run_dir than "
                f"{first.stage}. A run has one, so it writes to {shown(Path(first.run_dir))} too."
            )
    for settings in planned:
        if settings.force and not request.force and "force" not in {name for _, name in given}:
            warn(f"force is set for {settings.stage}, but `nawah run` obeys only --force.")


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
