"""Sweeps: pretrain several arms over the same seeds and text, and say which differences hold."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nawah_lib.pipeline.executed import read_executed
from nawah_lib.pipeline.plan import Step, build_upstream, check_plan, make_plan
from nawah_lib.pipeline.project import notebook_path, recorded_settings, settings_class
from nawah_lib.pipeline.report.page import write_study
from nawah_lib.pipeline.runner import execute_plan
from nawah_lib.pipeline.study import Run, Study, compare_runs, libraries
from nawah_lib.runs.code import current_code, fingerprint_notebook, refuse_redefined
from nawah_lib.runs.display import say
from nawah_lib.runs.errors import InputError, warn
from nawah_lib.runs.files import folder_lock, portable, read_versioned_json, write_json
from nawah_lib.runs.fingerprint import fingerprint_value
from nawah_lib.runs.functions import FunctionPrint
from nawah_lib.runs.identity import describe_changes, differences, make_identity
from nawah_lib.runs.manifest import MANIFEST_NAME, Manifest, describe_inputs, read_manifest
from nawah_lib.runs.privacy import public
from nawah_lib.stages.pretrain import stage
from nawah_lib.stages.pretrain.data import find_leaks, load_data, open_bins, tokenizer_folder
from nawah_lib.stages.pretrain.settings import PretrainSettings

if TYPE_CHECKING:
    from nawah_lib.pretrain.method import Method

MAX_SEEDS = 100
FORMAT_VERSION = 1
_ARM, _DIVERGED = "arm.json", "diverged.json"
_SHARED = {
    "the held-out text": (
        *("seq_len", "share", "holdout_chunks", "holdout_seed"),
        *("bins", "bin_tokens", "tokenizer_dir"),
    ),
    "how the models are scored": ("tasks", "task_options"),
    "the whole sweep": ("run_dir", "profile", "seed", "force", "bench"),
}

Arms = Mapping[str, Mapping[str, Any]]
"""Each arm's name -> its changes to the settings, and perhaps its `method`."""
Trainer = Callable[[PretrainSettings, "Method | None"], Manifest | None]
"""Brings one run to its end, and returns None if it diverged."""


@dataclass(frozen=True)
class _Arm:
    name: str
    settings: PretrainSettings
    method: "Method | None"

    @property
    def functions(self) -> dict[str, Any]:
        return self.method.own if self.method else {}

    @property
    def stem(self) -> str:
        """The arm's name as a part of a folder's."""
        words = re.sub(r"[^\w=.]+", "-", public(self.name))
        return words.encode()[:40].decode(errors="ignore").strip("-.") or "arm"


def sweep(settings: PretrainSettings, arms: Arms, seeds: int = 3) -> Study:
    """Pretrain each arm with each seed, and set the arms against the first.

        study = sweep(settings, {"baseline": {}, "mine": {"method": Method(mask=mine)},
                                 "40% masks": {"recipe_options": {"mask_rate": 0.4}}}, seeds=3)
        study.verdict, study.summary, study.runs, study.plot(), study.folder

    All runs share the tokenizer and bins of `settings`, which are built if they are missing, and
    are judged on the same held-out text and masks; also on `settings.tasks`, if it names any.
    Finished runs are used again, and a changed arm gets new ones beside them.
    """
    if not isinstance(settings, PretrainSettings):
        raise InputError(f"A sweep takes PretrainSettings, and not {settings!r:.60}.")
    settings.require_current()
    return run_sweep(make_plan([settings]), arms, seeds, _train_here)


def run_sweep(
    steps: Sequence[Step], arms: Arms, seeds: int, train: Trainer, command: str = ""
) -> Study:
    """Sweep the last step of a plan, having built those before it. `command` is for the report."""
    base, is_here = steps[-1].settings, train is _train_here
    assert isinstance(base, PretrainSettings)
    base = base.replace(tasks=base.tasks or [])  # Scoring is slow, so the sample's is left out.
    numbers, checked = seed_numbers(base.seed, seeds), _checked_arms(base, arms, is_here)
    _build_shared(steps)
    if not base.is_scored and find_leaks(base, load_data(base)).share == 1:
        raise InputError(
            "Every held-out chunk is also in the training text, so nothing could judge the arms. "
            "Set deduplicate in 02_bins, or name tasks."
        )
    parent = Path(base.run_dir, "sweep")
    with folder_lock(parent):
        identities = [_identity(arm, is_here) for arm in checked]
        homes = _homes(checked, identities, numbers, parent / "runs")
        runs: list[Run] = []
        for seed in numbers:  # Seed by seed, so that each arm is tried early
            for arm, home in zip(checked, homes, strict=True):
                say(f"\nRun {len(runs) + 1} of {seeds * len(checked)}: {arm.name}, seed {seed}")
                run_dir = home / f"seed-{seed}"
                result = _finish(for_seed(arm.settings, seed, run_dir), arm.method, train)
                runs.append(Run(arm.name, seed, run_dir, result))
        runs.sort(key=lambda run: list(arms).index(run.arm))
        # Any other runs, seeds or tasks give another folder, so no sweep replaces another.
        scored = [run.result and run.result.outputs.get("predictions.csv") for run in runs]
        key = fingerprint_value([[home.name for home in homes], seeds, scored])[:8]
        name = "_vs_".join(arm.stem for arm in checked[:4])
        study = compare_runs(runs, parent / f"{name}-{key}", _varied(checked))
        write_study(study, command)
    return study


def seed_numbers(first: int, seeds: int) -> range:
    """Return the seeds of a study."""
    if isinstance(seeds, bool) or not isinstance(seeds, int) or not 1 <= seeds <= MAX_SEEDS:
        raise InputError(f"seeds is {seeds!r:.60}, but it must be a number from 1 to {MAX_SEEDS}.")
    if first + seeds > 2**32:
        raise InputError(f"Parameter seed is {first}, with no {seeds} seeds after it. Lower it.")
    return range(first, first + seeds)


def for_seed(settings: PretrainSettings, seed: int, run_dir: Path) -> PretrainSettings:
    """Return a run in another folder and with another seed, on the same bins and held-out text."""
    bins = {name: list(tokens.prefixes) for name, tokens in open_bins(settings).items()}
    return settings.replace(
        run_dir=run_dir,
        seed=seed,
        holdout_seed=settings.seed if settings.holdout_seed is None else settings.holdout_seed,
        bins=settings.bins or bins,
        tokenizer_dir=tokenizer_folder(settings),
        cache_dir=settings.cache,
    )


def _checked_arms(base: PretrainSettings, arms: Arms, is_here: bool) -> list[_Arm]:
    example = 'as in {"baseline": {}, "deeper": {"num_layers": 12}}'
    if not isinstance(arms, Mapping) or len(arms) < 2:
        raise InputError(f"A sweep needs two arms or more, {example}.")
    if base.bench:
        raise InputError("Parameter bench is set, but a sweep has to train. Leave it out.")
    if not (base.holdout_chunks or base.is_scored):
        raise InputError("Nothing could judge the arms. Raise holdout_chunks, or name tasks.")
    checked = []
    for name, changes in arms.items():
        if not (isinstance(name, str) and name.strip() and isinstance(changes, Mapping)):
            raise InputError(f"Arm {name!r}: give each arm a name and a map of changes, {example}.")
        try:
            checked.append(_checked_arm(base, name, dict(changes), is_here))
        except InputError as error:
            raise InputError(f"Arm {name!r}: {error}") from None
    masked = all(arm.settings.chosen_recipe.masked_weight for arm in checked)
    if not (base.is_scored or (masked and len({arm.settings.init_from for arm in checked}) == 1)):
        raise InputError(
            "Held-out loss cannot judge arms that start from different models, or that train no "
            "masked head, as with a teacher. Name tasks."
        )
    return checked


def _checked_arm(base: PretrainSettings, name: str, changes: dict[str, Any], is_here: bool) -> _Arm:
    method = changes.pop("method", None)
    if method is not None and not hasattr(method, "own"):
        raise InputError(f"method is {method!r:.60}. Give a Method, such as Method(mask=my_mask).")
    upstream = {n for one in ("01_tokenizer", "02_bins") for n in settings_class(one).names()}
    if foreign := sorted(changes.keys() & upstream - {*base.names(), *base.user_parameters}):
        raise InputError(
            f"{foreign[0]} would change the tokenizer or the bins, and losses on different tokens "
            "do not compare. Give each its own run_dir, and compare them on tasks."
        )
    for merged in ("recipe_options", "user_parameters"):
        if isinstance(changes.get(merged), Mapping):
            changes[merged] = {**getattr(base, merged), **changes[merged]}
    arm = _Arm(name, base.replace(**changes), method)
    for what, names in _SHARED.items():
        for one in names:
            if repr(getattr(arm.settings, one)) != repr(
                getattr(base, one)
            ):  # A map's order counts.
                raise InputError(
                    f"{one} decides {what}, and must be the same in all arms. Set it in the "
                    "sweep's settings, and run one sweep for each value."
                )
    changed = describe_changes(base.user_parameters, arm.settings.user_parameters)
    if changed and is_here and "model" not in arm.functions:
        raise InputError(
            f"{changed[0].name} would have no effect, since only Method's model is given the "
            f"settings. Pass it as in partial(my_loss, {changed[0].name}=...), or use "
            "`nawah sweep`, which sets it in the notebook."
        )
    refuse_redefined(arm.functions)
    arm.settings.check()
    return arm


def _build_shared(steps: Sequence[Step]) -> None:
    """Build the tokenizer and the bins, unless that would outdate the run's own trained model."""
    *upstream, last = steps
    if last.waits_for and (own := read_manifest(last.settings.folder)):
        plan = make_plan([*(step.settings for step in upstream), recorded_settings(own)])
        check_plan(plan, may_replace=last.settings.force)
    check_plan(upstream)
    build_upstream(steps)


def _identity(arm: _Arm, is_here: bool) -> dict[str, Any]:
    """Return all that decides an arm's models but the seed. A mistake in the arm shows here."""
    run_dir = Path(arm.settings.run_dir)
    settings = for_seed(arm.settings, arm.settings.seed, run_dir)
    try:
        load_data(settings)
        dry_step = stage.dry_step(settings, arm.method) if is_here else {}
    except InputError as error:
        raise InputError(f"Arm {arm.name!r}: {error}") from None
    values = settings.identity()
    if not is_here:  # Its method is in the notebook's cells.
        values["notebook"] = fingerprint_notebook(notebook_path(settings.stage))
    functions = {name: FunctionPrint(one).parts for name, one in arm.functions.items()}
    inputs = describe_inputs(settings.inputs(), run_dir)
    return public(make_identity(values, inputs, functions, settings.resolved(), dry_step))


def _homes(
    arms: Sequence[_Arm], identities: Sequence[dict[str, Any]], seeds: range, parent: Path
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
    homes = []
    for arm, identity, own in zip(arms, identities, found, strict=True):
        record = {"format_version": FORMAT_VERSION, "library": today, "identity": identity}
        homes.append(own.get(today) or parent / f"{arm.stem}-{fingerprint_value(record)[:8]}")
        if today not in own:
            if any(parent.glob(f"{arm.stem}-????????")):
                say(
                    f"{arm.name} has other settings, code or text than before, so it gets new "
                    f"runs. The earlier ones stay in {portable(parent)}."
                )
            write_json(homes[-1] / _ARM, record)
    return homes


def _earlier_homes(arm: _Arm, identity: Mapping[str, Any], parent: Path) -> dict[str, Path]:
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
        reasons = differences(recorded, identity, settings.located)
        if not any(settings.is_costly(one) and one.name != "seed" for one in reasons):
            found[library] = home
    return found


def _has_ended(run_dir: Path) -> bool:
    return (run_dir / PretrainSettings.stage / MANIFEST_NAME).exists() or (
        run_dir / _DIVERGED
    ).exists()


def _finish(settings: PretrainSettings, method: "Method | None", train: Trainer) -> Manifest | None:
    """Train a run, unless it has been seen to diverge."""
    record = Path(settings.run_dir, _DIVERGED)
    if record.exists() and not settings.force:
        say("It diverged when it was last tried; force tries it again.")
        return None
    record.unlink(missing_ok=True)
    if (result := train(settings, method)) is None:
        write_json(record, {"format_version": FORMAT_VERSION})
    return result


def _train_here(settings: PretrainSettings, method: "Method | None") -> Manifest | None:
    from nawah_lib.training.loop import DivergedError

    try:
        return stage.run_pretraining(settings, method)
    except DivergedError as error:
        warn(str(error))
        return None


def train_in_notebook(settings: PretrainSettings, _method: object = None) -> Manifest | None:
    """Train as `nawah run` does, so that the method in the project's own 04 is the one swept."""
    steps = make_plan([settings])
    check_plan(steps, may_replace=settings.force)
    try:
        execute_plan(steps, [settings.stage])
    except InputError as error:
        notebook = read_executed(settings.folder, "unfinished") or {"cells": []}
        raised = [out.get("ename") for cell in notebook["cells"] for out in cell.get("outputs", ())]
        if "DivergedError" not in raised:
            raise
        warn(str(error))
        return None
    return read_manifest(settings.folder)


def _varied(arms: Sequence[_Arm]) -> tuple[str, dict[str, float]] | None:
    """Return the one number that the arms differ in, if there is just one, with their values."""
    # Fields of the recipe are read as they are used, since an arm may leave one unset.
    fields = {name for arm in arms for name in arm.settings.recipe_options}
    fields |= {"learning_rate" for arm in arms if arm.settings.learning_rate}
    rows: list[dict[str, Any]] = [
        arm.settings.parameters()
        | {"recipe_options": None, "method": arm.method}
        | {name: getattr(arm.settings.chosen_recipe, name) for name in fields}
        for arm in arms
    ]
    columns: dict[str, list[Any]] = {name: [row.get(name) for row in rows] for name in rows[0]}
    found = {name: values for name, values in columns.items() if len(set(map(repr, values))) > 1}
    if len(found) != 1:
        return None
    [(name, values)] = found.items()
    if all(type(value) in (int, float) for value in values) and len(set(values)) == len(values):
        return name, {arm.name: value for arm, value in zip(arms, values, strict=True)}
    return None
