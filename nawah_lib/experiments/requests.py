"""The sweeps of the command line: a grid of parameters, or the tokenizer's alpha."""

import json
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd

from nawah_lib.comparison import BITS
from nawah_lib.experiments.arms import OF_TOKENIZER, Arms, naming
from nawah_lib.experiments.sweeps import run_sweep
from nawah_lib.pipeline.plan import Step
from nawah_lib.pipeline.report.commands import parameter_options, run_options
from nawah_lib.pipeline.report.page import write_study
from nawah_lib.pipeline.report.sharing import shown_parameters
from nawah_lib.pipeline.request import Request, plan_request, remembering, split_name
from nawah_lib.pipeline.study import Study
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import relative_to
from nawah_lib.runs.parameters import parse_value
from nawah_lib.runs.privacy import public
from nawah_lib.runs.publish import publishing_file
from nawah_lib.tokenizer.aligned import hundredths

NOTEBOOKS = ("01_tokenizer", "02_bins", "04_pretrain")
MAX_ARMS = 1000


def sweep_parameters(request: Request, varied: Sequence[Sequence[str]], seeds: int) -> Study:
    """Execute 04 for each seed and each combination of values; the first is the baseline.

    `varied` has pairs of a parameter's name and a YAML list.
    """
    if NOTEBOOKS[-1] not in request.stages or not set(request.stages) <= set(NOTEBOOKS):
        raise InputError("Only 04_pretrain can be swept. Write: nawah sweep 04 --vary NAME VALUES")
    grid: dict[str, list[Any]] = {}
    for written, text in varied:
        if (name := split_name(written)[1]) in grid:
            raise InputError(f"--vary {name} is given twice. Put all its values in one list.")
        grid[name] = _values(name, text, request)
    study, options = _sweep(request, _arms(grid), seeds, "sweep")
    lists = [["--vary", n, json.dumps(public(own), ensure_ascii=False)] for n, own in grid.items()]
    notebooks = "01 02 04" if grid.keys() & OF_TOKENIZER else "04"
    command = f"nawah sweep {notebooks} {' '.join(map(shlex.join, lists))} {options}"
    write_study(study, command, alone=notebooks != "04")
    return study


def _values(name: str, text: str, request: Request) -> list[Any]:
    if "." in name and not name.startswith("recipe_options."):
        raise InputError(f"--vary {name}: name a parameter of 04 or 01, or recipe_options.FIELD.")
    if any(split_name(given)[1] == name for given in request.parameters):
        raise InputError(f"{name} is given to both -p and --vary. Leave it out of -p.")
    values = parse_value(name, text)
    if not isinstance(values, list) or len(values) < 2:
        raise InputError(
            f"--vary {name} {text:.60}: give a list of two values or more, such as '[1, 2]'."
        )
    return values


def _arms(grid: dict[str, list[Any]]) -> Arms:
    """Return an arm for each combination of values."""
    arms: dict[str, dict[str, Any]] = {}
    for values in product(*grid.values()):
        if len(arms) == MAX_ARMS:
            raise InputError(f"--vary gives over {MAX_ARMS:,} arms. Give fewer values.")
        changes: dict[str, Any] = {}
        labels = []
        for written, value, shown in zip(grid, values, public(list(values)), strict=True):
            name, _, field = written.partition(".")
            changes[name] = {**changes.get(name, {}), field: value} if field else value
            labels.append(
                f"{field or name}={shown if isinstance(shown, str) else json.dumps(shown)}"
            )
        label = name = ", ".join(labels)
        while label in arms:  # The same value twice shows what no effect looks like.
            label = f"{label} again" if arms[label] == changes else f"{name} ({len(arms) + 1})"
        arms[label] = changes
    return arms


def _from_here(arms: Arms, steps: Sequence[Step]) -> Arms:
    """Resolve the arms' paths against the current folder, as those of `-p` are."""
    resolved = {name: dict(changes) for name, changes in arms.items()}
    for (name, changes), step in product(resolved.items(), (steps[0], steps[-1])):
        own = {key: changes[key] for key in step.settings.names() if key in changes}
        with naming(name), relative_to(Path.cwd()):
            settings = step.settings.replace(**own)
        changes |= {key: getattr(settings, key) for key in own}
    return resolved


def _sweep(request: Request, arms: Arms, seeds: int, name: str) -> tuple[Study, str]:
    """Run a command's sweep. Return it with the options that give its settings again."""
    # The run's own 04 is no obstacle, since a sweep never touches it.
    *upstream, last = plan_request(replace(request, force=False), may_replace=True)
    settings: Any = last.settings.replace(force=request.force)
    if name == "sweep":  # Scoring is slow, so the sample's task is left out.
        settings = settings.replace(tasks=settings.tasks or [])
    steps, varied = [*upstream, replace(last, settings=settings)], next(iter(arms.values()))
    # Arms with their own tokenizers leave the run's alone, so it has nothing to remember.
    is_shared = not varied.keys() & OF_TOKENIZER - settings.user_parameters.keys()
    with remembering(request, upstream if is_shared else []):
        study = run_sweep(steps, _from_here(arms, steps), seeds, name)
    options = [f"--seeds {seeds}", run_options(settings.profile, settings.run_dir)]
    for one in [settings] if is_shared else [step.settings for step in steps]:
        values = shown_parameters(one.stage, one.recorded(), with_examples=False)
        values = {n: v for n, v in values.items() if n not in varied or n == "recipe_options"}
        options.append(parameter_options(one.stage, values, f"{one.stage[:2]}."))
    return study, " ".join(filter(None, options))


def compare_alphas(request: Request, alphas: Sequence[Any], seeds: int) -> Study:
    """Sweep the tokenizer's alpha, from 0 to each of `alphas`."""
    parameters = dict(request.parameters)
    alphas = [*alphas, parameters.pop("alpha")] if "alpha" in parameters else alphas or [1.0]
    if not all(type(alpha) in (int, float) for alpha in alphas):
        raise InputError(f"alpha is {alphas[-1]!r}, but it must be a number from 0 to 1.")
    if len(values := [step / 100 for step in sorted({0, *map(hundredths, alphas)})]) < 2:
        raise InputError("Alpha 0 is what the others are compared with. Give an --alpha above 0.")
    arms = {f"alpha={alpha:g}": {"alpha": alpha} for alpha in values}
    study, options = _sweep(replace(request, parameters=parameters), arms, seeds, "compare")
    command = f"nawah compare --alpha {' '.join(f'{alpha:g}' for alpha in values[1:])} {options}"
    write_study(study, command, alone=True, comparison=_by_test(study.summary))
    for path in study.folder.glob("[!.]*"):  # The latest also lies beside the runs.
        with publishing_file(study.folder.parent / path.name) as partial:
            shutil.copyfile(path, partial)
    return study


def _by_test(summary: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each test, method and alpha; with no tasks, for each alpha.

    It has each score, accuracy's difference, and the alpha's bits per byte.
    """
    table = summary.rename(columns={"value": "alpha", "rows": "test_examples"})

    def means(rows: pd.DataFrame, name: str) -> pd.DataFrame:
        return rows.filter(regex="^mean").rename(columns=lambda one: one.replace("mean", name))

    bits = means(table[table.metric == BITS].set_index("alpha"), BITS)
    if "score" not in table:
        return bits.reset_index().round(6)
    keys = ["task", "train_language", "test_language", "method", "alpha"]
    tests = table.dropna(subset="score").set_index(keys)
    scores = [means(rows, str(name)) for name, rows in tests.groupby("score", sort=False)]
    gaps = tests[tests.score == "accuracy"].filter(regex="^(test_examples|difference)")
    return pd.concat([*scores, gaps], axis=1).reset_index().join(bits, on="alpha").round(6)
