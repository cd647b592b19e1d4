"""Which stages a request involves and in what state they are; build those that a notebook needs."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from nawah_lib.pipeline.executed import is_current
from nawah_lib.pipeline.memory import Memory
from nawah_lib.pipeline.project import (
    STAGES,
    blaming,
    entry_function,
    notebook_path,
    own_imports,
    profile_folder,
    profile_settings,
    recorded_settings,
)
from nawah_lib.runs.code import fingerprint_notebook, headless
from nawah_lib.runs.display import say
from nawah_lib.runs.errors import InputError, ProtectedError, Reason, warn
from nawah_lib.runs.files import portable, project_root, relative_to
from nawah_lib.runs.machine import require_supported_system
from nawah_lib.runs.manifest import (
    Manifest,
    package_versions,
    read_manifest,
    readers,
    stale_reasons,
)
from nawah_lib.runs.publish import check_place
from nawah_lib.runs.settings import StageSettings
from nawah_lib.stages.corpus import CORPUS_PARAMETERS, TASK_PARAMETERS, CorpusSettings
from nawah_lib.stages.defaults import begun_with

MISSING = Reason("missing", "", "it has not been built")
_SCORED = "04_pretrain"
_SHOWN_VERSIONS = ("python", "nawah", "torch", "transformers", "tokenizers", "numpy")


@dataclass(frozen=True)
class Step:
    """A stage of a plan, as things stand before any of the plan has run."""

    settings: StageSettings
    reasons: list[Reason]  # Why it is out of date in itself
    waits_for: list["Step"]  # Its upstream stages that have work to do

    @property
    def stage(self) -> str:
        """The stage's name."""
        return self.settings.stage

    @property
    def has_work(self) -> bool:
        """Whether the stage may have to be computed."""
        return bool(self.reasons or self.waits_for or self.settings.force)


def is_bench(settings: StageSettings) -> bool:
    """Tell a timing, which is never cached and replaces nothing, from a stage's real work."""
    return bool(getattr(settings, "bench", 0))


def why_out_of_date(settings: StageSettings) -> list[Reason]:
    """Say why a stage would be computed with these settings; an empty list if it would not."""
    manifest = None if is_bench(settings) else read_manifest(settings.folder)
    if not manifest:
        return [MISSING]
    # Only the notebook can tell what its cells now make of a parameter that they replace.
    now, reasons = settings.deciding(), stale_reasons(manifest, settings)
    same = [name for name, value in _replaced(manifest).items() if now.get(name) == value]
    return [one for one in reasons if one.kind != "setting" or one.name not in same]


def _replaced(manifest: Manifest) -> dict[str, Any]:
    """Return the parameters that cells replaced; other cells count only if the stage can refuse."""
    if not manifest.replaced or STAGES[manifest.stage].protects:
        return manifest.replaced
    cells = fingerprint_notebook(notebook_path(manifest.stage))
    return manifest.replaced if any(code.get("notebook") == cells for code in manifest.code) else {}


def before_cells(settings: StageSettings) -> StageSettings:
    """Turn recorded settings into the parameters from which the notebook's cells made them."""
    if not (manifest := read_manifest(settings.folder)):
        return settings
    changed = {one.name for one in settings.differences(manifest.settings)}
    return settings.replace(**{n: v for n, v in _replaced(manifest).items() if n not in changed})


def reuse_note(settings: StageSettings) -> str:
    """Return what to say of a stage in place of executing its notebook; "" if it must be executed.

    Only the notebook can tell whether a function that it passes, a class that it patches, or a file
    of the user's that it imports, is still the same.
    """
    if settings.force or why_out_of_date(settings) or not is_current(settings.folder):
        return ""
    manifest = read_manifest(settings.folder)
    # What still differs is the place of an input, or a value that a cell replaces.
    if not manifest or manifest.functions or settings.differences(manifest.settings):
        return ""
    if manifest.dry_step and (manifest.dry_step.get("patches") or own_imports(settings.stage)):
        return ""
    return manifest.reuse_note(notebook_path(settings.stage))


def make_plan(
    wanted: Sequence[StageSettings], upstream_changes: Mapping[str, Mapping[str, Any]] | None = None
) -> list[Step]:
    """Return the wanted stages and all that they need, each after those that it reads.

    An upstream stage that exists keeps its recorded settings, but for `upstream_changes` (stage ->
    values). A missing one takes the profile of the stage that needs it, and what the run remembers.
    """
    given = {settings.stage: settings for settings in wanted}
    steps: dict[str, Step] = {}

    def visit(settings: StageSettings) -> None:
        for stage in settings.needs():
            if stage not in steps:
                changes = (upstream_changes or {}).get(stage, {})
                visit(given.get(stage) or _upstream_settings(stage, settings).replace(**changes))
        waits_for = [steps[stage] for stage in settings.needs() if steps[stage].has_work]
        step = Step(settings, why_out_of_date(settings), waits_for)
        steps[settings.stage] = _told_of_tasks(step, wanted)

    for stage in sorted(given):
        if stage not in steps:
            visit(given[stage])
    return [steps[stage] for stage in sorted(steps)]


def _told_of_tasks(step: Step, wanted: Sequence[StageSettings]) -> Step:
    """Give a stage that reads a corpus the run's tasks, so that it leaves their test rows out.

    One that only restores its result keeps the tasks that it was built with.
    """
    settings = step.settings
    if not isinstance(settings, CorpusSettings) or settings.tasks is not None:
        return step
    if MISSING in step.reasons or settings.force or _changes(step):
        later = [one for one in wanted if one.stage > step.stage and hasattr(one, "tasks")]
        if all(one.stage != _SCORED for one in later):
            with suppress(InputError):  # 04 says what is amiss with it when it is asked for.
                later.append(_upstream_settings(_SCORED, settings))
        told = next(filter(None, map(_tasks_of, later)), {})
    else:
        manifest = read_manifest(settings.folder)
        told = {
            k: v for k, v in (manifest.settings if manifest else {}).items() if k in TASK_PARAMETERS
        }
    with relative_to(project_root()):
        return replace(step, settings=settings.replace(**told))


def _tasks_of(settings: StageSettings) -> dict[str, Any]:
    values = settings.recorded()
    tasks, options = values.get("tasks") or [], values.get("task_options", {})
    if not (tasks or options.get("retrieval")):
        return {}
    seed = settings.seed if values.get("holdout_seed") is None else values["holdout_seed"]
    return {"tasks": tasks, "task_options": {"split_seed": seed} | options}


def _upstream_settings(stage: str, reader: StageSettings) -> StageSettings:
    if manifest := read_manifest(reader.folder.parent / stage):
        return recorded_settings(manifest)
    settings = profile_settings(stage, reader.profile).replace(run_dir=reader.run_dir)
    values = {"seed": reader.seed, **Memory.read(reader.folder.parent).values(settings)}
    if getattr(reader, "corpora", None) and "corpora" in settings.names():
        # Whoever brings a corpus wants a tokenizer for it, and not one for the profile's.
        values |= {n: value for n in CORPUS_PARAMETERS if (value := getattr(reader, n, None))}
    with blaming(stage):
        return settings.replace(**values)


def check_plan(steps: Sequence[Step], *, may_replace: bool = False) -> None:
    """Raise `InputError` for what would stop the plan part of the way, changing nothing.

    `may_replace` allows the plan to outdate a trained model.
    """
    planned = {step.stage: step.settings for step in steps}
    for step in steps:
        if step.has_work:
            with blaming(step.stage):
                check_place(step.settings.folder)
                step.settings.check()
                step.settings.check_upstream(planned)
    for step in steps:
        protects = STAGES[step.stage].protects
        if protects and not (may_replace or step.settings.force) and (why := _changes(step)):
            raise ProtectedError(
                f"{step.settings.folder} holds {protects} that this would replace: "
                f"{'; '.join(why[:3])}. Nothing was changed. "
                "Choose another run_dir (--run-dir), or set force (--force) to replace it."
            )


def _changes(step: Step) -> list[str]:
    """Say what will give a finished or begun stage another result, and not just restore it."""
    if MISSING in step.reasons and (is_bench(step.settings) or begun_with(step.settings) is None):
        return []
    costly = [one for one in step.reasons if one is not MISSING and step.settings.is_costly(one)]
    inputs = [reason for reason in costly if reason.kind == "input"]
    own = [reason for reason in costly if reason not in inputs]
    if own or not step.waits_for:
        return [f"for {step.stage}, {reason}" for reason in own or inputs]
    if inputs:
        return []  # The stages before it may be about to put back just what it was made from.
    return list(dict.fromkeys(reason for before in step.waits_for for reason in _changes(before)))


def prepare(settings: StageSettings) -> None:
    """Start a notebook: print the versions and where it writes, and build what it needs.

    A missing upstream stage is built from `params/<profile>/` with the same `run_dir` and seed. One
    that exists keeps its recorded settings, and is rebuilt only if its inputs or outputs changed.
    Everything is checked first, the asking stage included, and `force` is not passed on.
    """
    require_supported_system()
    profile_folder(settings.profile)
    versions = package_versions()
    say(", ".join(f"{name} {versions[name]}" for name in _SHOWN_VERSIONS if name in versions))
    say(f"Writing to {portable(settings.folder)} (seed {settings.seed}).")
    if settings.needs() and (steps := make_plan([settings]))[-1].waits_for:
        check_plan(steps)
        build_upstream(steps)
    _warn_of_readers(settings)


def _warn_of_readers(settings: StageSettings) -> None:
    """Say what a stage may outdate, while another run_dir can still be chosen."""
    made = readers(settings.folder)
    reasons = why_out_of_date(settings) if made else []
    if changes := [why for why in reasons if why.kind in ("setting", "input")]:
        fresh = [one for one in made if not stale_reasons(one)]
        # If those that read it are stale already, it may be about to restore what they read.
        if any(settings.stage in one.needs for one in fresh):
            warn(
                f"{settings.stage} will be built again, since {'; '.join(changes[:4])}. That may "
                f"make {', '.join(one.stage for one in fresh)} stale. To keep them as they are, "
                "choose another run_dir first."
            )


def build_upstream(steps: Sequence[Step]) -> None:
    """Build, in this process, those of the stages before a plan's last that are out of date."""
    for step in steps[:-1]:
        # The stage before it may have come out as it was.
        if step.has_work and (reasons := why_out_of_date(step.settings)):
            need = f"{steps[-1].stage} needs {step.stage}, and {reasons[0]}"
            if (made := read_manifest(step.settings.folder)) and made.functions:
                raise InputError(
                    f"{need}. It was made with your own {' and '.join(made.functions)}, so run the "
                    f"notebook or script that passes that first. Delete {portable(made.folder)}/"
                    "manifest.json to have it built with the defaults."
                )
            say(f"{need}: building it first.")
            if not made and "vocab_size" in (values := step.settings.parameters()):
                say(
                    f"This is a new tokenizer of {values['vocab_size']:,} entries, on "
                    f"{values['corpora'] or 'the embedded sample'}. What is not given comes from "
                    f"01 as last saved and params/{values['profile']}, and not from another run."
                )
            with headless(None):  # The notebook that asks has no part in it.
                entry_function(step.stage)(step.settings)
