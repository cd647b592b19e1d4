"""Sweeps: pretrain several arms over the same seeds and text, and say which differences hold."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nawah_lib.experiments import tokenizers
from nawah_lib.experiments.arms import (
    Arm,
    Arms,
    changed_settings,
    checked_arms,
    level,
    naming,
    what_it_takes,
)
from nawah_lib.pipeline.plan import Step, build_upstream, check_plan, make_plan
from nawah_lib.pipeline.project import notebook_path, own_imports, recorded_settings
from nawah_lib.pipeline.report.page import write_study
from nawah_lib.pipeline.runner import execute_plan
from nawah_lib.pipeline.study import Run, Study, compare_runs, libraries
from nawah_lib.runs.code import current_code, fingerprint_notebook
from nawah_lib.runs.display import say
from nawah_lib.runs.errors import InputError, warn
from nawah_lib.runs.files import folder_lock, portable, read_versioned_json, write_json
from nawah_lib.runs.fingerprint import fingerprint_value
from nawah_lib.runs.functions import FunctionPrint
from nawah_lib.runs.identity import differences, make_identity
from nawah_lib.runs.manifest import MANIFEST_NAME, Manifest, describe_inputs, read_manifest
from nawah_lib.runs.privacy import public
from nawah_lib.stages.pretrain import stage
from nawah_lib.stages.pretrain.data import find_leaks, load_data, open_bins
from nawah_lib.stages.pretrain.settings import PretrainSettings
from nawah_lib.verdicts import MAX_SEEDS, SEEDS

FORMAT_VERSION = 1
_ARM, _DIVERGED = "arm.json", "diverged.json"
_ALL_LAYERS = 10**6  # As the most that a fine-tune keeps


def sweep(settings: PretrainSettings, arms: Arms, seeds: int = SEEDS) -> Study:
    """Pretrain each arm with each seed, and set the arms against the first.

        study = sweep(settings, {"baseline": {}, "mine": {"method": Method(model=mine)},
                                 "40% masks": {"recipe_options": {"mask_rate": 0.4}}})
        study.verdict, study.summary, study.runs, study.plot(), study.folder

    All runs are judged on the same held-out text and masks; also on `settings.tasks`, if it names
    any. Arms that change the tokenizer, as by `vocab_size`, are judged in bits per byte. Finished
    runs are used again, and a changed arm gets new ones beside them.
    """
    if not isinstance(settings, PretrainSettings):
        raise InputError(f"A sweep takes PretrainSettings, and not {settings!r:.60}.")
    settings.require_current()
    # Scoring is slow, so the sample's task is left out.
    plan = make_plan([settings.replace(tasks=settings.tasks or [])])
    write_study(study := run_sweep(plan, arms, seeds, is_here=True))
    return study


def run_sweep(
    steps: Sequence[Step], given: Arms, seeds: int, name: str = "sweep", *, is_here: bool = False
) -> Study:
    """Sweep the last step of a plan, in the run's folder `name`, and build what it needs.

    Each run executes the project's 04, with the method in its cells, unless it `is_here`.
    """
    base = steps[-1].settings
    assert isinstance(base, PretrainSettings)
    if type(seeds) is not int or not 1 <= seeds <= MAX_SEEDS:
        raise InputError(f"seeds is {seeds!r:.60}, but it must be a number from 1 to {MAX_SEEDS}.")
    if base.seed + seeds > 2**32:
        raise InputError(f"Parameter seed is too large to count {seeds} seeds from. Lower it.")
    numbers, arms = range(base.seed, base.seed + seeds), checked_arms(base, given, is_here)
    asked, parent = arms, Path(base.run_dir, name)
    if base.is_scored:  # Left to itself, each fine-tune would decide how many layers to drop.
        arms = [
            arm.with_settings(task_options={"layers": _ALL_LAYERS} | base.task_options)
            for arm in arms
        ]
    with folder_lock(parent):
        if any(arm.tokenizer for arm in arms):
            arms, texts = tokenizers.build(steps, arms, parent / "tokenizers")
            runs, notes = _run_fairly(arms, numbers, parent / "runs", is_here)
            runs, note = tokenizers.with_bits(runs, arms, texts)
            notes.append(note)
        else:
            _build_shared(steps)
            runs, notes = _run_fairly(arms, numbers, parent / "runs", is_here)
    # Any other runs, seeds or tasks give another folder, so no sweep replaces another.
    homes = list(dict.fromkeys(run.folder.parent.name for run in runs))
    answers = [run.result and run.result.outputs.get("predictions.csv") for run in runs]
    key = fingerprint_value([homes, [*numbers], answers])[:8]
    title = "_vs_".join(arm.stem for arm in arms[:4])
    used = {run.arm: run.result.metrics.get("recipe", {}) for run in runs if run.result}
    changes = changed_settings(asked, steps[0].settings, used)
    return compare_runs(runs, parent / f"{title}-{key}", changes, notes)


def _run_fairly(
    arms: Sequence[Arm], seeds: range, parent: Path, is_here: bool
) -> tuple[list[Run], list[str]]:
    """Train all arms with the parts of the recipe that all can take. Return the runs, and notes."""
    arms, notes = level(arms, {arm.name: what_it_takes(arm) for arm in arms})
    homes = _homes(arms, [_identity(arm, is_here) for arm in arms], seeds, parent)
    runs: dict[str, list[Run]] = {arm.name: [] for arm in arms}
    for done, seed in enumerate(seeds):  # Seed by seed, so that each arm is tried early
        for number, (arm, home) in enumerate(zip(arms, homes, strict=True), done * len(arms) + 1):
            say(f"\nRun {number} of {len(seeds) * len(arms)}: {arm.name}, seed {seed}")
            run_dir = home / f"seed-{seed}"
            result = _train(arm, _for_seed(arm.settings, seed, run_dir), is_here)
            runs[arm.name].append(Run(arm.name, seed, run_dir, result))
        # What a model in the notebook's cells can take shows only once it has run.
        taken = {name: own[-1].result.metrics for name, own in runs.items() if own[-1].result}
        fairer, more = level(arms, taken)
        if more:
            say(f"{' '.join(more)} The arms that had it start again.")
            again, most = _run_fairly(fairer, seeds, parent, is_here)
            return again, [*notes, *more, *most]
    return [run for own in runs.values() for run in own], notes


def _for_seed(settings: PretrainSettings, seed: int, run_dir: Path) -> PretrainSettings:
    """Return a run in another folder and with another seed, on the same bins and held-out text."""
    bins = {name: list(tokens.prefixes) for name, tokens in open_bins(settings).items()}
    return settings.replace(
        run_dir=run_dir,
        seed=seed,
        holdout_seed=settings.seed if settings.holdout_seed is None else settings.holdout_seed,
        bins=settings.bins or bins,
        tokenizer_dir=settings.tokenizer_folder,
        cache_dir=settings.cache,
    )


def _build_shared(steps: Sequence[Step]) -> None:
    """Build the tokenizer and the bins, unless that would outdate the run's own trained model."""
    *upstream, last = steps
    if last.waits_for and (own := read_manifest(last.settings.folder)):
        plan = make_plan([*(step.settings for step in upstream), recorded_settings(own)])
        check_plan(plan, may_replace=last.settings.force)
    check_plan(upstream)
    build_upstream(steps)
    base: Any = last.settings
    if not base.is_scored and find_leaks(base, load_data(base)).share == 1:
        raise InputError(
            "Every held-out chunk is also in the training text, so nothing could judge the arms. "
            "Use text with fewer copies, or name tasks."
        )


def _identity(arm: Arm, is_here: bool) -> dict[str, Any]:
    """Return all that decides an arm's models but the seed. A mistake in the arm shows here."""
    run_dir = Path(arm.settings.run_dir)
    settings = _for_seed(arm.settings, arm.settings.seed, run_dir)
    with naming(arm.name):
        dry_step = stage.dry_step(settings, arm.method) if is_here else {}
    values = settings.identity()
    if not is_here:  # Its method is in the notebook's cells.
        values["notebook"] = fingerprint_notebook(notebook_path(settings.stage))
        values |= {"imports": own} if (own := own_imports(settings.stage)) else {}
    functions = {name: FunctionPrint(one).parts for name, one in arm.functions.items()}
    inputs = describe_inputs(settings.inputs(), run_dir)
    return public(make_identity(values, inputs, functions, settings.resolved(), dry_step))


def _homes(
    arms: Sequence[Arm], identities: Sequence[dict[str, Any]], seeds: range, parent: Path
) -> list[Path]:
    """Return a folder of runs for each arm, all of one version of the library.

    That is an earlier version only if it has finished the whole sweep, and today's has not.
    """
    today = current_code()["library"]
    found = [_earlier_homes(*pair, parent) for pair in zip(arms, identities, strict=True)]
    for library in [] if arms[0].settings.force else [today, *found[0]]:
        homes = [own[library] for own in found if library in own]
        ended = (_has_ended(home / f"seed-{seed}") for home in homes for seed in seeds)
        if len(homes) == len(arms) and all(ended):
            return homes
    homes, tried = [], {home.name[:-9] for home in parent.glob("*-????????")}
    for arm, identity, own in zip(arms, identities, found, strict=True):
        record = {"format_version": FORMAT_VERSION, "library": today, "identity": identity}
        homes.append(own.get(today) or parent / f"{arm.stem}-{fingerprint_value(record)[:8]}")
        if today not in own:
            if arm.stem in tried:
                say(
                    f"{arm.name} has other settings, code or text than before, so it gets new "
                    f"runs. The earlier ones stay in {portable(parent)}."
                )
            write_json(homes[-1] / _ARM, record)
    return homes


def _earlier_homes(arm: Arm, identity: Mapping[str, Any], parent: Path) -> dict[str, Path]:
    """Find the folders of the same arm, by the version of the library that made each."""
    found, settings = {}, arm.settings
    for home in sorted(parent.glob(f"{arm.stem}-????????")):
        if (home / _ARM).is_file():
            record = read_versioned_json(home / _ARM, FORMAT_VERSION, "Delete its folder.")
            library, recorded = record["library"], settings.identity_of(record["identity"])
        else:  # The second release, and a report's commands, leave only the runs' records.
            made = [m for one in home.glob(f"*/{settings.stage}") if (m := read_manifest(one))]
            versions = {version for one in made for version in libraries(one)}
            if len(versions) != 1 or made[0].functions:
                continue
            library, recorded = versions.pop(), made[0].identity(settings)
            if "notebook" in identity:
                recorded["notebook"] = made[0].code[0].get("notebook")
                recorded |= {"imports": identity["imports"]} if "imports" in identity else {}
        reasons = differences(recorded, identity, settings.located)
        if not any(settings.is_costly(one) and one.name != "seed" for one in reasons):
            found[library] = home
    return found


def _has_ended(run_dir: Path) -> bool:
    records = (run_dir / PretrainSettings.stage / MANIFEST_NAME, run_dir / _DIVERGED)
    return any(map(Path.exists, records))


def _train(arm: Arm, settings: PretrainSettings, is_here: bool) -> Manifest | None:
    """Bring one run to its end. Return None if it diverges, or did when it was last tried."""
    record = Path(settings.run_dir, _DIVERGED)
    if record.exists() and not settings.force:
        say("It diverged when it was last tried; force tries it again.")
        return None
    record.unlink(missing_ok=True)
    try:
        if is_here:
            return stage.run_pretraining(settings, arm.method)
        check_plan(steps := make_plan([settings]))
        execute_plan(steps, [settings.stage])
    except InputError as error:
        if getattr(error, "raised", type(error).__name__) != "DivergedError":
            raise
        warn(str(error))
        write_json(record, {"format_version": FORMAT_VERSION})
        return None
    return read_manifest(settings.folder)
