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
from nawah_lib.pipeline.runner import Request, run_notebooks
from nawah_lib.pipeline.study import Run, Study, compare_runs
from nawah_lib.runs.code import current_code, fingerprint_function, fingerprint_notebook
from nawah_lib.runs.display import say
from nawah_lib.runs.errors import InputError, warn
from nawah_lib.runs.files import folder_lock, portable, read_versioned_json, write_json
from nawah_lib.runs.fingerprint import fingerprint_value
from nawah_lib.runs.manifest import Manifest, describe_inputs, read_manifest
from nawah_lib.runs.settings import describe_changes
from nawah_lib.stages.pretrain.data import (
    find_leaks,
    input_files,
    load_data,
    open_bins,
    tokenizer_folder,
)
from nawah_lib.stages.pretrain.settings import PretrainSettings
from nawah_lib.stages.pretrain.stage import run_pretraining

if TYPE_CHECKING:
    from nawah_lib.pretrain.method import Method

MAX_SEEDS = 100
FORMAT_VERSION = 1
_DIVERGED = "diverged.json"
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


def sweep(settings: PretrainSettings, arms: Arms, seeds: int = 3) -> Study:
    """Pretrain each arm with each seed, and set the arms against the first.

        study = sweep(settings, {"baseline": {}, "mine": {"method": Method(mask=mine)},
                                 "40% masks": {"recipe_options": {"mask_rate": 0.4}}}, seeds=3)
        study.verdict, study.summary, study.runs, study.plot()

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
    base = steps[-1].settings
    assert isinstance(base, PretrainSettings)
    base = base.replace(tasks=base.tasks or [])  # Scoring is slow, so the sample's is left out.
    numbers, checked = seed_numbers(base.seed, seeds), _checked_arms(base, arms)
    if train is _train_here:
        _refuse_unread_parameters(base, checked)
    _build_shared(steps)
    folder = Path(base.run_dir, "sweep")
    with folder_lock(folder):
        read = describe_inputs(input_files(open_bins(base), tokenizer_folder(base)), folder.parent)
        inputs = [(name, one["fingerprint"]) for name, one in read.items()]
        homes = {arm.name: _arm_folder(arm, inputs, folder / "runs") for arm in checked}
        for arm in checked:
            _rehearse(arm)
        if not base.is_scored and find_leaks(base, load_data(base)).share == 1:
            raise InputError(
                "Every held-out chunk is also in the training text, so nothing could judge the "
                "arms. Set deduplicate in 02_bins, or name tasks."
            )
        runs: list[Run] = []
        # Seed by seed, so that each arm is tried early
        for seed in numbers:
            for arm in checked:
                say(f"\nRun {len(runs) + 1} of {seeds * len(checked)}: {arm.name}, seed {seed}")
                run_dir = homes[arm.name] / f"seed-{seed}"
                result = _finish(for_seed(arm.settings, seed, run_dir), arm.method, train)
                runs.append(Run(arm.name, seed, run_dir, result))
        runs.sort(key=lambda run: list(homes).index(run.arm))
        study = compare_runs(runs, folder, by_loss=_by_loss(checked), varied=_varied(checked))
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


def _checked_arms(base: PretrainSettings, arms: Arms) -> list[_Arm]:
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
            checked.append(_checked_arm(base, name, dict(changes)))
        except InputError as error:
            raise InputError(f"Arm {name!r}: {error}") from None
    if not (base.is_scored or _by_loss(checked)):
        raise InputError(
            "Held-out loss cannot judge arms that start from different models, or that train no "
            "masked head, as with a teacher. Name tasks."
        )
    return checked


def _by_loss(arms: Sequence[_Arm]) -> bool:
    """Tell whether the arms' losses compare. A start may have other tokens, or know the text."""
    masked = all(arm.settings.chosen_recipe.masked_weight for arm in arms)
    return masked and len({arm.settings.init_from for arm in arms}) == 1


def _checked_arm(base: PretrainSettings, name: str, changes: dict[str, Any]) -> _Arm:
    method = changes.pop("method", None)
    if method is not None and not hasattr(method, "own"):
        raise InputError(f"method is {method!r:.60}. Give a Method, such as Method(mask=my_mask).")
    upstream = {n for stage in ("01_tokenizer", "02_bins") for n in settings_class(stage).names()}
    if foreign := sorted(changes.keys() & upstream - {*base.names(), *base.user_parameters}):
        raise InputError(
            f"{foreign[0]} would change the tokenizer or the bins, and losses on different tokens "
            "do not compare. Give each its own run_dir, and compare them on tasks."
        )
    for merged in ("recipe_options", "user_parameters"):
        if isinstance(changes.get(merged), Mapping):
            changes[merged] = {**getattr(base, merged), **changes[merged]}
    settings = base.replace(**changes)
    for what, names in _SHARED.items():
        for one in names:
            if repr(getattr(settings, one)) != repr(getattr(base, one)):  # A map's order counts.
                raise InputError(
                    f"{one} decides {what}, and must be the same in all arms. Set it in the "
                    "sweep's settings, and run one sweep for each value."
                )
    settings.check()
    return _Arm(name, settings, method)


def _refuse_unread_parameters(base: PretrainSettings, arms: Sequence[_Arm]) -> None:
    for arm in arms:
        changed = describe_changes(base.user_parameters, arm.settings.user_parameters)
        if changed and not (arm.method and "model" in arm.method.own):
            name = changed[0].name
            raise InputError(
                f"Arm {arm.name!r}: {name} would have no effect, since only Method's model is "
                f"given the settings. Pass it as in partial(my_loss, {name}=...), or use "
                "`nawah sweep`, which sets it in the notebook."
            )


def _build_shared(steps: Sequence[Step]) -> None:
    """Build the tokenizer and the bins, unless that would outdate the run's own trained model."""
    *upstream, last = steps
    if last.waits_for and (own := read_manifest(last.settings.folder)):
        plan = make_plan([*(step.settings for step in upstream), recorded_settings(own)])
        check_plan(plan, may_replace=last.settings.force)
    check_plan(upstream)
    build_upstream(steps)


def _arm_folder(arm: _Arm, inputs: list[tuple[str, str]], parent: Path) -> Path:
    """Name a folder after all that decides an arm's models, so that a changed arm has another."""
    # Without the defaults, so that a parameter that is added to 04 moves no arm
    defaults = PretrainSettings().parameters()
    values = arm.settings.model_identity(arm.settings.identity())
    chosen = sorted((n, v) for n, v in values.items() if n not in defaults or v != defaults[n])
    functions = arm.method.own if arm.method else {}
    # With the name, so that two arms never share runs: some values count only by their type.
    key = [arm.name, chosen, inputs, [(n, fingerprint_function(f)) for n, f in functions.items()]]
    stem = re.sub(r"[^\w=.]+", "-", arm.name).strip("-.")[:40]
    folder = parent / f"{stem}-{fingerprint_value(key)[:8]}"
    if not folder.exists() and any(parent.glob(f"{stem}-????????")):
        say(
            f"{arm.name} has other settings, functions or text than before, so it gets new runs. "
            f"The earlier ones stay in {portable(parent)}."
        )
    return folder


def _rehearse(arm: _Arm) -> None:
    """Take an arm as far as its first loss, so that a mistake in it shows before any run trains."""
    try:
        data = load_data(arm.settings)
        if not (arm.method and arm.method.own):
            return
        from nawah_lib.stages.pretrain.job import TextJob, make_job
        from nawah_lib.training.devices import seeded

        settings = arm.settings.replace(device="cpu", compile=False, ngram_mapped=False)
        with seeded(settings.seed):
            job = make_job(
                settings.replace(micro_batch=1, grad_accum=0), data, 1, method=arm.method
            )
            if isinstance(job, TextJob):
                job.take_trial_lesson()
            batches = job.prepare(0)
            job.loss(batches[0])
            job.loss(batches[-1])  # Short texts come last.
    except InputError as error:
        raise InputError(f"Arm {arm.name!r}: {error}") from None


def _finish(settings: PretrainSettings, method: "Method | None", train: Trainer) -> Manifest | None:
    """Train a run, unless this very code has seen it diverge."""
    record = Path(settings.run_dir, _DIVERGED)
    code = [current_code()]
    if train is train_in_notebook:
        code.append({"notebook": fingerprint_notebook(notebook_path(settings.stage)) or ""})
    if record.exists():
        seen = read_versioned_json(record, FORMAT_VERSION, "Delete it to try the run again.")
        if seen.get("code") == code and not settings.force:
            say("It diverged when it was last tried; force tries it again.")
            return None
        record.unlink()
    if (result := train(settings, method)) is None:
        write_json(record, {"format_version": FORMAT_VERSION, "code": code})
    return result


def _train_here(settings: PretrainSettings, method: "Method | None") -> Manifest | None:
    from nawah_lib.training.loop import DivergedError

    try:
        return run_pretraining(settings, method)
    except DivergedError as error:
        warn(str(error))
        return None


def train_in_notebook(settings: PretrainSettings, _method: object = None) -> Manifest | None:
    """Train as `nawah run` does, so that the method in the project's own 04 is the one swept."""
    from nawah_lib.pipeline.kernel import NotebookError  # papermill is slow to import.

    values = settings.parameters()
    del values["profile"]
    request = Request(
        [settings.stage],
        settings.profile,
        run_dir=settings.run_dir,
        force=settings.force,
        parameters=values,
    )
    try:
        run_notebooks(request)
    except NotebookError as error:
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
    columns: dict[str, list[Any]] = {
        name: [row.get(name) for row in rows] for row in rows for name in row
    }
    found = {name: values for name, values in columns.items() if len(set(map(repr, values))) > 1}
    if len(found) != 1:
        return None
    [(name, values)] = found.items()
    if all(type(value) in (int, float) for value in values) and len(set(values)) == len(values):
        return name, {arm.name: value for arm, value in zip(arms, values, strict=True)}
    return None
