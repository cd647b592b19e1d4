"""What a notebook asks of the pipeline: that the stages which it reads are there and current."""

from nawah_lib.pipeline.plan import check_plan, make_plan, why_out_of_date
from nawah_lib.pipeline.stages import entry_function
from nawah_lib.runs.manifest import package_versions
from nawah_lib.runs.paths import portable
from nawah_lib.runs.progress import say
from nawah_lib.runs.settings import StageSettings

_SHOWN_VERSIONS = ("python", "nawah", "torch", "transformers", "tokenizers", "numpy")


def prepare(settings: StageSettings) -> None:
    """Start a notebook: print the versions and where it writes, then `build_upstream`."""
    versions = package_versions()
    say(", ".join(f"{name} {versions[name]}" for name in _SHOWN_VERSIONS if name in versions))
    say(f"Writing to {portable(settings.folder)} (seed {settings.seed}).")
    build_upstream(settings)


def build_upstream(settings: StageSettings) -> None:
    """Bring the stages that `settings` needs up to date, in this process.

    A missing one is built from `params/<profile>/` with the same `run_dir` and seed. One that
    exists keeps its recorded settings, and is rebuilt only if its inputs or outputs changed.
    Everything is checked first, the asking stage included, and `force` is not passed on.
    """
    if not settings.needs():
        return
    steps = make_plan([settings])
    upstream = [step for step in steps if step.stage != settings.stage and step.has_work]
    if upstream:
        check_plan(steps)
    for step in upstream:
        # The stage before it may have come out as it was.
        if reasons := why_out_of_date(step.settings):
            say(f"{settings.stage} needs {step.stage}, and {reasons[0]}: building it first.")
            entry_function(step.stage)(step.settings)
