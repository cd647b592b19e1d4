"""Turn what a command asks for, and what its run remembers, into a checked plan."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nawah_lib.pipeline.memory import Memory, as_options
from nawah_lib.pipeline.plan import MISSING, Step, check_plan, is_bench, make_plan
from nawah_lib.pipeline.project import (
    STAGES,
    blaming,
    find_stage,
    parameter_names,
    profile_settings,
    shown,
    text_parameters,
    without_own_text,
)
from nawah_lib.runs.display import listed, say
from nawah_lib.runs.errors import InputError, ProtectedError, nearest
from nawah_lib.runs.files import is_remote, relative_to, resolve
from nawah_lib.runs.machine import require_disk
from nawah_lib.runs.manifest import read_manifest
from nawah_lib.runs.parameters import parse_value
from nawah_lib.runs.settings import StageSettings, flat_settings
from nawah_lib.stages.corpus import CORPUS_PARAMETERS, TASK_PARAMETERS, CorpusSettings
from nawah_lib.stages.tokenizer.settings import SegmentOptions

RECORD_BYTES = 16 << 20  # Ample for the executed notebooks and the report
_TOKENIZER, _BINS, _PRETRAIN = "01_tokenizer", "02_bins", "04_pretrain"
# Any other name that two notebooks share means something else in each, or is for another model.
_ONE_MEANING = {
    *(*StageSettings.names(), *CORPUS_PARAMETERS, *SegmentOptions.names()),
    *("workers", "device", "bins", "tokenizer_dir"),
}

ByStage = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Request:
    """What to run. Relative paths resolve against the current folder."""

    notebooks: Sequence[str] = ()  # Numbers or names; none means all
    profile: str = ""  # If empty, the one that the run remembers, or else quick
    corpora: Mapping[str, Sequence[str]] = field(default_factory=dict)
    run_dir: str = ""  # The profile's, if empty
    force: bool = False
    parameters: Mapping[str, Any] = field(default_factory=dict)  # `01.alpha` is 01's alone.
    forget: Sequence[str] = ()  # Remembered parameters that go back to the profile's values
    with_examples: bool = False  # The report may quote the user's text.

    @property
    def stages(self) -> list[str]:
        """The stages that were asked for, in the order in which they run."""
        return sorted({find_stage(name) for name in self.notebooks} or STAGES)

    @property
    def folder(self) -> Path:
        """The run's folder."""
        if is_remote(os.fspath(self.run_dir)):
            raise InputError(f"{self.run_dir}: --run-dir must be a folder on a mounted disk.")
        usual = profile_settings(self.stages[0], self.profile or "quick").run_dir
        with relative_to(Path.cwd()):
            return Path(resolve(self.run_dir or usual))


def split_name(text: str) -> tuple[str, str]:
    """Return the stage and the name in `01.alpha`; the stage is "" if none is named."""
    notebook, _, name = text.rpartition(".")
    try:
        return (find_stage(notebook), name) if notebook else ("", text)
    except InputError:
        return "", text


def parse_parameters(pairs: Iterable[Sequence[str]], stages: Iterable[str]) -> dict[str, Any]:
    """Read each `-p NAME VALUE`. A name keeps its notebook only where it needs one."""
    values, names = {}, {stage: parameter_names(stage) for stage in stages}
    for written, text in pairs:
        named, name = split_name(written)
        owners = [stage for stage in names if name in names[stage]]
        is_text = any(name in text_parameters(one) for one in owners if named in ("", one))
        is_plain = owners == [named] and name not in ("run_dir", "profile")
        values[name if is_plain else written] = parse_value(name, text, is_text=is_text)
    return values


def _by_stage(values: Mapping[str, Any], stages: Mapping[str, Sequence[str]]) -> ByStage:
    """Hand each value to the `stages` that take its name. One that names its stage wins."""
    found: ByStage = {stage: {} for stage in stages}
    for text in sorted(values, key=lambda text: split_name(text)[0], reverse=True):
        named, name = split_name(text)
        if named and name in ("run_dir", "profile"):
            raise InputError(f"Parameter {text!r}: a run has one {name}. Write it as {name}.")
        if not (owners := [one for one in stages if name in stages[one] and named in ("", one)]):
            raise _unknown(text, list(stages))
        if name in TASK_PARAMETERS:
            owners = [max(owners)]  # The plan hands them on to the stages before it.
        owners = [stage for stage in owners if name not in found[stage]]
        if len(owners) > 1 and name not in _ONE_MEANING:
            raise InputError(
                f"Parameter {name} means a different thing in each of {listed(owners)}. Name its "
                f"notebook: {' or '.join(f'{stage[:2]}.{name}' for stage in owners)}."
            )
        for stage in owners:
            found[stage][name] = values[text]
    return found


def _unknown(text: str, stages: Sequence[str]) -> InputError:
    named, name = split_name(text)
    if owners := [one for one in STAGES if named in ("", one) and name in parameter_names(one)]:
        return InputError(
            f"Parameter {text!r} belongs to {listed(owners)}, and not to {' or '.join(stages)}. "
            "Name that notebook as well."
        )
    known = {name for stage in ([named] if named else stages) for name in parameter_names(stage)}
    return InputError(f"Unknown parameter {text!r}. {nearest(name, known)}")


def _given(request: Request) -> tuple[ByStage, ByStage]:
    """Return the values that a request gives each stage, and the names that it takes back."""
    names = {stage: parameter_names(stage) for stage in request.stages}
    takes_back = dict.fromkeys("corpora" if one == "corpus" else one for one in request.forget)
    forgotten = _by_stage(takes_back, names)
    steps = {("", "max_steps"), (_PRETRAIN, "max_steps")}
    if _PRETRAIN in names and steps & set(map(split_name, request.parameters)):
        forgotten[_PRETRAIN]["max_minutes"] = None  # A remembered one would overrule the steps.
    if not request.corpora:
        return _by_stage(request.parameters, names), forgotten
    if any(split_name(name)[1] == "corpora" for name in request.parameters):
        raise InputError("--corpus and -p corpora both name the corpora. Give one of them.")
    reader = next((stage for stage in names if "corpora" in names[stage]), _TOKENIZER)
    given = _by_stage(request.parameters, names | {reader: names.get(reader, CORPUS_PARAMETERS)})
    given[reader]["corpora"] = request.corpora
    if reader == _TOKENIZER:  # An earlier command may have given the bins a corpus of their own.
        forgotten.setdefault(_BINS, {})["corpora"] = None
    return given, forgotten


def requested_settings(request: Request) -> tuple[list[StageSettings], ByStage]:
    """Return the settings of the named stages, and the changes to the stages that they need.

    A value comes from the profile, then the run's memory, then the request; the last wins.
    """
    run_dir, (given, forgotten) = request.folder, _given(request)
    memory = Memory.read(run_dir)
    profile = request.profile or memory.profile or "quick"
    if not request.profile and profile != "quick":
        say(f"This run remembers --profile {profile}.")
    # With no notebook named, force allows what is out of date to be replaced, and no more.
    common = {"run_dir": run_dir, "force": request.force and bool(request.notebooks)}
    wanted = []
    for stage in request.stages:
        usual = profile_settings(stage, profile).replace(**common)
        kept = memory.values(usual, without=[*given[stage], *forgotten[stage]])
        if kept:
            options = as_options(without_own_text(usual.stage, kept))
            say(f"This run remembers, for {stage}: {options} (--forget NAME takes one back)")
        with blaming(stage):
            with relative_to(Path.cwd()):
                settings = usual.replace(**kept | given[stage])
            wanted.append(settings.replace(**kept))  # Remembered paths start at the root.
    upstream = {stage: values for stage, values in given.items() if stage not in request.stages}
    if _BINS in forgotten and _BINS not in request.stages:
        upstream[_BINS] = {"corpora": {}}
    return wanted, upstream


def plan_request(request: Request, *, may_replace: bool = False) -> list[Step]:
    """Return a request's steps, having checked all that can be known before they run.

    `may_replace` allows the plan to outdate a trained model, as the request's `force` does.
    """
    wanted, upstream = requested_settings(request)
    with relative_to(Path.cwd()):
        steps = make_plan(wanted, upstream)
    if _TOKENIZER in upstream and all(step.stage != _TOKENIZER for step in steps):
        raise InputError(
            f"--corpus has no effect: with these settings {listed(request.stages)} reads no "
            f"corpus. Leave it out, or name {_TOKENIZER} as well."
        )
    run_dir = steps[0].settings.folder.parent
    existing = next(path for path in (run_dir, *run_dir.parents) if path.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
        problem = "may not be written to" if existing.is_dir() else "is a file"
        raise InputError(f"{shown(existing)}: {problem}. Choose another run_dir (--run-dir).")
    require_disk(run_dir, RECORD_BYTES, "the run's report")
    check_plan(steps, may_replace=may_replace or request.force)
    return steps


@contextmanager
def remembering(request: Request, steps: Sequence[Step]) -> Iterator[None]:
    """Have the run remember what a request gave these steps, unless one of them refuses it.

    It is stored before they run, so that a stopped run resumes without its options. A bench is not
    remembered, and neither is a parameter that cannot change a result, such as `device`.
    """
    if not steps or any(is_bench(step.settings) for step in steps):
        yield
        return
    run_dir, (given, forgotten) = request.folder, _given(request)
    before, memory = Memory.read(run_dir), Memory.read(run_dir)
    memory.profile = request.profile or memory.profile
    for step in steps:
        settings, values = step.settings, flat_settings(step.settings.recorded())
        names = (given.get(step.stage, {}).keys() & values.keys()) - settings.operational
        if step.stage not in request.stages and MISSING in step.reasons:
            names |= {"seed"} & {name for own in given.values() for name in own}
        old = memory.parameters.get(step.stage, {})
        kept = {name: one for name, one in old.items() if name not in forgotten.get(step.stage, ())}
        memory.parameters[step.stage] = kept | {name: values[name] for name in sorted(names)}
        if "corpora" in names:
            memory.replaces[step.stage] = getattr(read_manifest(settings.folder), "made", "")
        if isinstance(settings, CorpusSettings):
            preset = profile_settings(step.stage, memory.profile or "quick").parameters()["corpora"]
            if not values["corpora"]:
                settings.forget_run_corpus()
            elif values["corpora"] == preset and preset not in memory.presets:
                memory.presets.append(preset)
    memory.write(run_dir)
    try:
        yield
    except ProtectedError:
        before.write(run_dir)
        raise
