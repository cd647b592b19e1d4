"""`nawah compare`: does an aligned tokenizer give a better model than plain BPE?

Masked loss is per token, so it cannot answer that. Downstream scores can.
"""

import argparse
from dataclasses import replace
from pathlib import Path

from nawah_lib.commands.runs import add_request_arguments, read_request
from nawah_lib.pipeline.project import profile_settings, shown
from nawah_lib.pipeline.report import write_report
from nawah_lib.pipeline.runner import Request, plan_request, run_notebooks
from nawah_lib.runs.display import say
from nawah_lib.runs.errors import InputError
from nawah_lib.tokenizer.aligned import hundredths
from nawah_lib.tokenizer.grid import Variant

_NOTEBOOKS = ["01_tokenizer", "02_bins", "04_pretrain"]


def add_compare_arguments(parser: argparse.ArgumentParser) -> None:
    """Describe `nawah compare`."""
    parser.epilog = (
        "Runs 01, 02 and 04 once for alpha 0 and once for each --alpha, in RUN_DIR/compare/m000, "
        "m100 and so on, and writes comparison.csv, .png and .html beside them."
    )
    parser.add_argument(
        "--alpha",
        metavar="A",
        type=float,
        nargs="+",
        action="extend",
        help="the alignments to set against 0 (default: 1)",
    )
    add_request_arguments(parser)


def run_compare(args: argparse.Namespace) -> int:
    """Pretrain a model for each tokenizer, and compare their scores."""
    request = read_request(args, _NOTEBOOKS)
    parameters = dict(request.parameters)
    alphas = args.alpha or []
    if "alpha" in parameters:
        alphas = [*alphas, *_as_alphas(parameters.pop("alpha"))]
    compare_alphas(replace(request, parameters=parameters), alphas or [1.0])
    return 0


def _as_alphas(value: object) -> list[float]:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise InputError(f"alpha is {value!r}, but it must be a number from 0 to 1.")
    return [value]


def compare_alphas(request: Request, alphas: list[float]) -> Path:
    """Run `request` at alpha 0 and at each of `alphas`; return the folder of the comparison."""
    steps = sorted({0, *map(hundredths, alphas)})
    if len(steps) < 2:
        raise InputError("Alpha 0 is what the others are compared with. Give an --alpha above 0.")
    run_dir = request.run_dir or profile_settings(_NOTEBOOKS[0], request.profile).run_dir
    folder = Path(run_dir).expanduser().absolute() / "compare"
    runs = {step / 100: folder / Variant(False, step).name for step in steps}
    requests = [
        replace(request, run_dir=str(run), parameters={**request.parameters, "alpha": alpha})
        for alpha, run in runs.items()
    ]
    for one in requests:  # All are checked before the first model trains.
        _check(one)
    for alpha, one in zip(runs, requests, strict=True):
        say(f"\nα = {alpha:g}")
        run_notebooks(one)

    from nawah_lib.pipeline.alphas import write_comparison

    say(f"\n{write_comparison(runs, folder)}")
    say(f"Scores: {shown(folder / 'comparison.csv')} and comparison.png")
    say(f"Report: {shown(write_report(list(runs.values()), folder / 'comparison.html'))}")
    return folder


def _check(request: Request) -> None:
    values: dict[str, object] = {}
    for step in plan_request(request):
        values |= step.settings.recorded()
    for name in ("tokenizer", "tokenizer_dir", "bins", "bench"):
        if values.get(name):
            raise InputError(
                f"Parameter {name} is set, but a comparison has to train its own tokenizers and "
                "models. Leave it out."
            )
    if values["tasks"] == []:
        raise InputError("Parameter tasks is empty, but the models are compared by their scores.")
