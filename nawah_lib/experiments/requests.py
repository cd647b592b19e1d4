"""The experiments of the command line: one parameter of 04 varied, or the tokenizer's alpha."""

import json
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from nawah_lib import evaluate
from nawah_lib.experiments.sweeps import for_seed, run_sweep, seed_numbers, train_in_notebook
from nawah_lib.pipeline.plan import Step, check_plan, make_plan
from nawah_lib.pipeline.project import recorded_settings
from nawah_lib.pipeline.report.commands import parameter_options, run_options
from nawah_lib.pipeline.report.page import write_report, write_study
from nawah_lib.pipeline.report.sharing import shown_parameters
from nawah_lib.pipeline.request import (
    Request,
    plan_request,
    remembering,
    requested_settings,
    split_name,
)
from nawah_lib.pipeline.runner import execute_plan
from nawah_lib.pipeline.study import Run, Study, compare_runs, libraries, predictions_path
from nawah_lib.runs.code import current_code
from nawah_lib.runs.display import say
from nawah_lib.runs.errors import InputError, ProtectedError
from nawah_lib.runs.fingerprint import fingerprint_value
from nawah_lib.runs.manifest import Manifest, read_manifest
from nawah_lib.runs.parameters import parse_value
from nawah_lib.runs.privacy import public
from nawah_lib.runs.publish import publishing_file
from nawah_lib.runs.settings import StageSettings
from nawah_lib.tokenizer.aligned import hundredths

NOTEBOOKS = ("01_tokenizer", "02_bins", "04_pretrain")


def sweep_parameter(request: Request, name: str, values: str, seeds: int) -> Study:
    """Execute 04 for each seed and each value in a YAML list, whose first is the baseline."""
    if NOTEBOOKS[-1] not in request.stages or not set(request.stages) <= set(NOTEBOOKS):
        raise InputError("Only 04_pretrain can be swept. Write: nawah sweep 04 --vary NAME VALUES")
    arms = _arms(name, values, request)
    # Planned with force, since the run's own 04 is no obstacle: a sweep never touches it.
    *upstream, last = plan_request(
        replace(request, force=True, parameters={"force": False, **request.parameters})
    )
    last = replace(last, settings=last.settings.replace(force=request.force))
    listed = json.dumps(public(parse_value(name, values)), ensure_ascii=False)
    command = f"nawah sweep 04 {shlex.join(['--vary', name, listed])} --seeds {seeds} "
    command += _options([last.settings], split_name(name)[1])
    with remembering(request, upstream):
        return run_sweep([*upstream, last], arms, seeds, train_in_notebook, command)


def _arms(written: str, text: str, request: Request) -> dict[str, dict[str, Any]]:
    """Return an arm for each value of `--vary`."""
    name, _, field = split_name(written)[1].partition(".")
    if field and name != "recipe_options":
        raise InputError(f"--vary {written}: name a parameter of 04, or recipe_options.FIELD.")
    if not field and any(split_name(given)[1] == name for given in request.parameters):
        raise InputError(f"{name} is given to both -p and --vary. Leave it out of -p.")
    values = parse_value(written, text)
    if not isinstance(values, list) or len(values) < 2:
        raise InputError(
            f"--vary {written} {text:.60}: give a list of two values or more, such as '[1, 2]'."
        )
    arms: dict[str, dict[str, Any]] = {}
    for value, shown in zip(values, public(values), strict=True):
        label = f"{field or name}={shown if isinstance(shown, str) else json.dumps(shown)}"
        while label in arms:  # The same value twice shows what no effect looks like.
            label += " again"
        arms[label] = {name: {field: value} if field else value}
    return arms


def _options(stages: Sequence[StageSettings], varied: str) -> str:
    """Return the options that give these settings, but for the parameter that is varied."""
    options = [run_options(stages[0].profile, stages[0].run_dir)]
    for one in stages:
        values = shown_parameters(one.stage, one.recorded(), with_examples=False)
        values.pop(varied, None)
        options.append(parameter_options(one.stage, values, f"{one.stage[:2]}."))
    return " ".join(filter(None, options))


def compare_alphas(request: Request, alphas: Sequence[Any], seeds: int = 1) -> Study:
    """Run 01, 02 and 04 at alpha 0 and at each of `alphas`, and compare the models on tasks."""
    parameters = dict(request.parameters)
    alphas = [*alphas, parameters.pop("alpha")] if "alpha" in parameters else alphas or [1.0]
    if not all(type(alpha) in (int, float) for alpha in alphas):
        raise InputError(f"alpha is {alphas[-1]!r}, but it must be a number from 0 to 1.")
    if len(steps := sorted({0, *map(hundredths, alphas)})) < 2:
        raise InputError("Alpha 0 is what the others are compared with. Give an --alpha above 0.")
    shared, _ = requested_settings(replace(request, notebooks=NOTEBOOKS, parameters=parameters))
    numbers, parent = seed_numbers(shared[-1].seed, seeds), request.folder / "compare"
    homes = {f"α = {step / 100:g}": parent / f"m{step:03}" for step in steps}
    values = {arm: step / 100 for arm, step in zip(homes, steps, strict=True)}
    # All are checked before the first model trains.
    plans = {arm: _alpha_plan(shared, values[arm], home) for arm, home in homes.items()}
    _refuse_mixed_code(list(plans.values()), numbers)
    runs = [run for arm, plan in plans.items() for run in _alpha_runs(arm, plan, numbers)]

    scored = [run.result and run.result.outputs for run in runs]
    name = "_vs_".join(home.name for home in [*homes.values()][:4])
    study = compare_runs(runs, parent / f"{name}-{fingerprint_value(scored)[:8]}", ("α", values))
    command = f"nawah compare --alpha {' '.join(f'{step / 100:g}' for step in steps[1:])} "
    command += f"--seeds {seeds} {_options(shared, 'alpha')}"
    write_study(study, command, comparison=_by_test(study.summary))
    for path in study.folder.glob("comparison.*"):  # The latest also lies beside the runs.
        with publishing_file(parent / path.name) as partial:
            shutil.copyfile(path, partial)
    return study


def _alpha_plan(shared: Sequence[StageSettings], alpha: float, run_dir: Path) -> list[Step]:
    values = {name: value for settings in shared for name, value in settings.recorded().items()}
    for name in ("tokenizer", "tokenizer_dir", "bins", "bench", "init_from"):
        if values.get(name):
            raise InputError(
                f"Parameter {name} is set, but a comparison has to train its own tokenizers and "
                "models. Leave it out."
            )
    if values["tasks"] == []:
        raise InputError("Parameter tasks is empty, but the models are compared by their scores.")
    aligned = [shared[0].replace(alpha=alpha), *shared[1:]]
    plan = make_plan([settings.replace(run_dir=run_dir) for settings in aligned])
    check_plan(plan)
    return plan


def _refuse_mixed_code(plans: Sequence[Sequence[Step]], seeds: range) -> None:
    if plans[0][-1].settings.force:
        return
    models = [plan[-1].settings.folder for plan in plans]
    models += [one.with_name(f"seed-{seed}") / one.name for one in models for seed in seeds[1:]]
    today = [current_code()["library"]]
    if len({tuple(libraries(m) if (m := read_manifest(one)) else today) for one in models}) > 1:
        raise ProtectedError(
            f"{models[0].parents[1]} holds models that another version of the library made, and "
            "a comparison never mixes code. Choose another run_dir (--run-dir), or set force "
            "(--force) to train them all again."
        )


def _alpha_runs(arm: str, plan: Sequence[Step], seeds: range) -> list[Run]:
    settings: Any = plan[-1].settings
    runs, home = [], Path(settings.run_dir)
    for seed in seeds:
        say(f"\n{arm}, seed {seed}")
        if seed == settings.seed:
            with remembering(Request(NOTEBOOKS, settings.profile, run_dir=str(home)), plan):
                execute_plan(plan, NOTEBOOKS)
            write_report([home])
            runs.append(Run(arm, seed, home, _with_predictions(read_manifest(settings.folder))))
        else:
            other = for_seed(settings, seed, home / f"seed-{seed}")
            runs.append(Run(arm, seed, Path(other.run_dir), train_in_notebook(other)))
    return runs


def _with_predictions(result: Manifest | None) -> Manifest | None:
    """Score a model of format 1 again, since that kept no answer for each test row."""
    if result and not (path := predictions_path(result)).exists():
        settings: Any = recorded_settings(result)
        model, options = result.folder / "model", settings.scoring_of(result.metrics)
        evaluate.evaluate_encoder(
            model, settings.task_files, options, seed=settings.seed, out=path.parent
        )
    return result


def _by_test(summary: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each test, method and alpha, with both scores and accuracy's difference."""
    if summary.empty:
        return summary
    keys = ["task", "train_language", "test_language", "method", "alpha"]
    table = summary.rename(columns={"value": "alpha", "rows": "test_examples"})
    accuracy, f1 = (table[table.score == name].set_index(keys) for name in ("accuracy", "macro_f1"))
    columns = {
        f"{name}{end}": rows[f"mean{end}"]
        for name, rows in (("accuracy", accuracy), ("macro_f1", f1))
        for end in ("", "_low", "_high")
    }
    rest = accuracy[["test_examples", "difference", "difference_low", "difference_high"]]
    return accuracy[[]].assign(**columns).join(rest).reset_index().round(6)
