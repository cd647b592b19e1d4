"""Which stages a request involves and in what state they are; build those that a notebook needs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nawah_lib.corpus.options import ReadOptions
from nawah_lib.pipeline.project import STAGES, entry_function, profile_settings, recorded_settings
from nawah_lib.runs.display import say
from nawah_lib.runs.errors import InputError, Reason
from nawah_lib.runs.files import portable
from nawah_lib.runs.manifest import package_versions, read_manifest, stale_reasons
from nawah_lib.runs.settings import StageSettings

MISSING = Reason("missing", "", "it has not been built")
CORPUS_PARAMETERS = ("corpora", *ReadOptions.names())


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
    return stale_reasons(manifest, settings) if manifest else [MISSING]


def make_plan(
    wanted: Sequence[StageSettings], upstream_changes: Mapping[str, Mapping[str, Any]] | None = None
) -> list[Step]:
    """Return the wanted stages and all that they need, each after those that it reads.

    An upstream stage that exists keeps its recorded settings, but for `upstream_changes` (stage ->
    values). A missing one takes those of the profile of the stage that needs it.
    """
    given = {settings.stage: settings for settings in wanted}
    steps: dict[str, Step] = {}

    def visit(settings: StageSettings) -> None:
        for stage in settings.needs():
            if stage not in steps:
                changes = (upstream_changes or {}).get(stage, {})
                visit(given.get(stage) or _upstream_settings(stage, settings).replace(**changes))
        waits_for = [steps[stage] for stage in settings.needs() if steps[stage].has_work]
        steps[settings.stage] = Step(settings, why_out_of_date(settings), waits_for)

    for stage in sorted(given):
        if stage not in steps:
            visit(given[stage])
    return [steps[stage] for stage in sorted(steps)]


def _upstream_settings(stage: str, reader: StageSettings) -> StageSettings:
    if manifest := read_manifest(reader.folder.parent / stage):
        return recorded_settings(manifest)
    settings = profile_settings(stage, reader.profile)
    values: dict[str, Any] = {"run_dir": reader.run_dir, "seed": reader.seed}
    if getattr(reader, "corpora", None) and "corpora" in settings.names():
        # Whoever brings a corpus wants a tokenizer for it, and not one for the profile's.
        values |= {n: value for n in CORPUS_PARAMETERS if (value := getattr(reader, n, None))}
    return settings.replace(**values)


def check_plan(steps: Sequence[Step], *, may_replace: bool = False) -> None:
    """Raise `InputError` for what would stop the plan part of the way, changing nothing.

    `may_replace` allows the plan to outdate a trained model.
    """
    for step in steps:
        if not step.has_work:
            continue
        try:
            step.settings.check()
        except InputError as error:
            raise InputError(f"{step.stage}: {error}") from None
    for step in steps:
        protects = STAGES[step.stage].protects
        if protects and not (may_replace or step.settings.force) and (why := _changes(step)):
            raise InputError(
                f"{step.settings.folder} holds {protects} that this would replace: "
                f"{'; '.join(why[:3])}. Nothing was changed. "
                "Choose another run_dir (--run-dir), or set force (--force) to go on."
            )


def _changes(step: Step) -> list[str]:
    """Say what will give a finished stage another result, and not just restore the old one."""
    if MISSING in step.reasons:
        return []
    costly = [reason for reason in step.reasons if step.settings.is_costly(reason)]
    inputs = [reason for reason in costly if reason.kind == "input"]
    own = [reason for reason in costly if reason not in inputs]
    if own or not step.waits_for:
        return [f"for {step.stage}, {reason}" for reason in own or inputs]
    if inputs:
        return []  # The stages before it may be about to put back just what it was made from.
    return list(dict.fromkeys(reason for before in step.waits_for for reason in _changes(before)))


_SHOWN_VERSIONS = ("python", "nawah", "torch", "transformers", "tokenizers", "numpy")


def prepare(settings: StageSettings) -> None:
    """Start a notebook: print the versions and where it writes, and build what it needs.

    A missing upstream stage is built from `params/<profile>/` with the same `run_dir` and seed. One
    that exists keeps its recorded settings, and is rebuilt only if its inputs or outputs changed.
    Everything is checked first, the asking stage included, and `force` is not passed on.
    """
    versions = package_versions()
    say(", ".join(f"{name} {versions[name]}" for name in _SHOWN_VERSIONS if name in versions))
    say(f"Writing to {portable(settings.folder)} (seed {settings.seed}).")
    if settings.needs() and (steps := make_plan([settings]))[-1].waits_for:
        check_plan(steps)
        build_upstream(steps)


def build_upstream(steps: Sequence[Step]) -> None:
    """Build, in this process, those of the stages before a plan's last that are out of date."""
    for step in steps[:-1]:
        # The stage before it may have come out as it was.
        if step.has_work and (reasons := why_out_of_date(step.settings)):
            say(f"{steps[-1].stage} needs {step.stage}, and {reasons[0]}: building it first.")
            entry_function(step.stage)(step.settings)
