"""`nawah sweep`, which varies one parameter of 04, and `nawah compare`, which varies alpha.

Masked loss is per token, so it cannot compare tokenizers. Downstream scores can.
"""

import argparse
import json
import shlex
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nawah_lib.commands.runs import add_request_arguments, read_request
from nawah_lib.pipeline.project import find_stage, profile_settings, shown
from nawah_lib.pipeline.report.commands import parameter_options, run_options
from nawah_lib.pipeline.report.page import write_study
from nawah_lib.pipeline.runner import Request, plan_request, run_notebooks, split_name
from nawah_lib.runs.display import say
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.manifest import read_manifest
from nawah_lib.runs.parameters import parse_value
from nawah_lib.tokenizer.aligned import hundredths
from nawah_lib.tokenizer.grid import Variant

if TYPE_CHECKING:
    import pandas as pd

    from nawah_lib.pipeline.study import Study

_NOTEBOOKS = ["01_tokenizer", "02_bins", "04_pretrain"]


def _add_seeds(parser: argparse.ArgumentParser, default: int) -> None:
    parser.add_argument(
        "--seeds",
        metavar="N",
        type=int,
        default=default,
        help=f"pretrain each arm with this many seeds, counted from `seed` (default: {default}); "
        "one seed describes those models only",
    )


def _announce(study: "Study", table: str) -> None:
    say(f"\n{study.verdict}")
    say(f"Scores: {shown(study.folder / table)}")
    say(f"Report: {shown(study.folder / 'comparison.html')}")


def add_sweep_arguments(parser: argparse.ArgumentParser) -> None:
    """Describe `nawah sweep`."""
    parser.epilog = (
        "Executes 04 for each value and seed, on one tokenizer and one set of bins, and writes "
        "runs.csv, summary.csv and comparison.html in RUN_DIR/sweep. Tasks are scored only if "
        "-p tasks names some."
    )
    parser.add_argument(
        "notebooks",
        metavar="NOTEBOOK",
        nargs="+",
        help="04; name 01 or 02 as well to set their parameters with -p",
    )
    parser.add_argument(
        "--vary",
        metavar=("NAME", "VALUES"),
        nargs=2,
        action="append",
        required=True,
        help="a parameter or recipe_options.FIELD, and a YAML list whose first value is the "
        "baseline, such as: learning_rate '[0.002, 0.004]'",
    )
    _add_seeds(parser, 3)
    add_request_arguments(parser)


def run_sweep(args: argparse.Namespace) -> int:
    """Pretrain with each value and seed, and say which differences hold."""
    notebooks = sorted({find_stage(name) for name in args.notebooks})
    if _NOTEBOOKS[-1] not in notebooks or not set(notebooks) <= set(_NOTEBOOKS):
        raise InputError("Only 04_pretrain can be swept. Write: nawah sweep 04 --vary NAME VALUES")
    if len(args.vary) > 1:
        raise InputError("Give --vary once. For other arms, call nawah_lib.sweep in Python.")
    request = read_request(args, notebooks)
    [(name, values)] = args.vary
    arms = _arms(name, values, request)
    # Planned with force, since the run's own 04 is no obstacle: a sweep never touches it.
    *upstream, last = plan_request(
        replace(request, force=True, parameters={"force": False, **request.parameters})
    )
    if request.force:
        last = replace(last, settings=last.settings.replace(force=True))

    from nawah_lib import experiments

    own = last.settings
    words = ["nawah", "sweep", "04", "--vary", name, values, "--seeds", str(args.seeds)]
    words += run_options(own.profile, Path(own.run_dir))
    words += parameter_options(own.stage, own.parameters(), without=[split_name(name)[1]])
    study = experiments.run_sweep(
        [*upstream, last], arms, args.seeds, experiments.train_in_notebook, shlex.join(words)
    )
    _announce(study, "summary.csv")
    return 0 if len(study.summary) else 1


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
    for value in values:
        label = f"{field or name}={value if isinstance(value, str) else json.dumps(value)}"
        while label in arms:  # The same value twice shows what no effect looks like.
            label += " again"
        arms[label] = {name: {field: value} if field else value}
    return arms


def add_compare_arguments(parser: argparse.ArgumentParser) -> None:
    """Describe `nawah compare`."""
    parser.epilog = (
        "Runs 01, 02 and 04 for alpha 0 and for each --alpha, in RUN_DIR/compare/m000, m100 and "
        "so on, and writes comparison.csv, .png and .html beside them."
    )
    parser.add_argument(
        "--alpha",
        metavar="A",
        type=float,
        nargs="+",
        action="extend",
        help="the alignments to set against 0 (default: 1)",
    )
    _add_seeds(parser, 1)
    add_request_arguments(parser)


def run_compare(args: argparse.Namespace) -> int:
    """Pretrain models for each tokenizer, and compare their scores."""
    request = read_request(args, _NOTEBOOKS)
    parameters = dict(request.parameters)
    alphas = args.alpha or []
    if "alpha" in parameters:
        alphas = [*alphas, *_as_alphas(parameters.pop("alpha"))]
    compare_alphas(replace(request, parameters=parameters), alphas or [1.0], args.seeds)
    return 0


def _as_alphas(value: object) -> list[float]:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise InputError(f"alpha is {value!r}, but it must be a number from 0 to 1.")
    return [value]


def compare_alphas(request: Request, alphas: list[float], seeds: int = 1) -> Path:
    """Run `request` at alpha 0 and at each of `alphas`; return the folder of the comparison."""
    from nawah_lib.experiments import for_seed, seed_numbers, train_in_notebook
    from nawah_lib.pipeline.study import Run, compare_runs

    steps = sorted({0, *map(hundredths, alphas)})
    if len(steps) < 2:
        raise InputError("Alpha 0 is what the others are compared with. Give an --alpha above 0.")
    run_dir = request.run_dir or profile_settings(_NOTEBOOKS[0], request.profile).run_dir
    folder = Path(run_dir).expanduser().absolute() / "compare"
    values = {f"α = {step / 100:g}": step / 100 for step in steps}
    requests = {
        arm: replace(
            request,
            run_dir=str(folder / Variant(False, step).name),
            parameters={**request.parameters, "alpha": alpha},
        )
        for step, (arm, alpha) in zip(steps, values.items(), strict=True)
    }
    # All are checked before the first model trains.
    planned = {arm: _checked(one) for arm, one in requests.items()}
    runs = []
    for arm, settings in planned.items():
        for seed in seed_numbers(settings.seed, seeds):
            say(f"\n{arm}, seed {seed}")
            if seed == settings.seed:
                home = run_notebooks(requests[arm])
                result = read_manifest(settings.folder)
            else:
                home = Path(settings.run_dir, f"seed-{seed}")
                result = train_in_notebook(for_seed(settings, seed, home))
            runs.append(Run(arm, seed, home, result))
    study = compare_runs(runs, folder, by_loss=False, varied=("α", values))
    words = ["nawah", "compare", "--alpha", *(f"{step / 100:g}" for step in steps[1:])]
    words += ["--seeds", str(seeds), *run_options(request.profile, folder.parent)]
    for step in plan_request(next(iter(requests.values()))):
        given = step.settings.parameters()
        words += parameter_options(step.stage, given, f"{step.stage[:2]}.", without=["alpha"])
    table = _by_test(study.summary) if len(study.summary) else study.summary
    write_study(study, shlex.join(words), comparison=table)
    _announce(study, "comparison.csv")
    return folder


def _checked(request: Request) -> Any:
    """Return the settings of a request's 04, if it can be compared."""
    values: dict[str, object] = {}
    for step in (steps := plan_request(request)):
        values |= step.settings.recorded()
    for name in ("tokenizer", "tokenizer_dir", "bins", "bench", "init_from"):
        if values.get(name):
            raise InputError(
                f"Parameter {name} is set, but a comparison has to train its own tokenizers and "
                "models. Leave it out."
            )
    if values["tasks"] == []:
        raise InputError("Parameter tasks is empty, but the models are compared by their scores.")
    return steps[-1].settings


def _by_test(summary: "pd.DataFrame") -> "pd.DataFrame":
    """Return a row for each test, method and alpha, with both scores and accuracy's difference."""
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
