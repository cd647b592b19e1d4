"""What a notebook asks of the pipeline: that the stages which it reads are there and current."""

from collections.abc import Sequence

from nawah_lib.pipeline.plan import Step, check_plan, make_plan, why_out_of_date
from nawah_lib.pipeline.stages import entry_function
from nawah_lib.runs.manifest import package_versions
from nawah_lib.runs.paths import portable
from nawah_lib.runs.progress import say
from nawah_lib.runs.settings import StageSettings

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
