"""`nawah sweep`, which varies one parameter of 04, and `nawah compare`, which varies alpha."""

import argparse
from typing import TYPE_CHECKING

from nawah_lib.commands.runs import add_request_arguments, read_request
from nawah_lib.pipeline.project import shown
from nawah_lib.runs.display import say
from nawah_lib.runs.errors import InputError

if TYPE_CHECKING:
    from nawah_lib.pipeline.study import Study


def _add_shared_arguments(parser: argparse.ArgumentParser, seeds: int) -> None:
    text = f"pretrain each arm with this many seeds, counted from `seed` (default: {seeds})"
    parser.add_argument("--seeds", metavar="N", type=int, default=seeds, help=text)
    add_request_arguments(parser)


def _announce(study: "Study", table: str) -> int:
    say(f"\n{study.verdict}\nScores: {shown(study.folder / table)}")
    say(f"Report: {shown(study.folder / 'comparison.html')}")
    return 0 if len(study.summary) else 1


def add_sweep_arguments(parser: argparse.ArgumentParser) -> None:
    """Describe `nawah sweep`."""
    parser.epilog = (
        "Executes 04 for each value and seed, on one tokenizer and one set of bins. The summary "
        "gets a folder of its own in RUN_DIR/sweep. Tasks are scored only if -p tasks names some."
    )
    text = "04; name 01 or 02 as well to set their parameters with -p"
    parser.add_argument("notebooks", metavar="NOTEBOOK", nargs="+", help=text)
    parser.add_argument(
        "--vary",
        metavar=("NAME", "VALUES"),
        nargs=2,
        action="append",
        required=True,
        help="a parameter or recipe_options.FIELD, and a YAML list whose first value is the "
        "baseline, such as: learning_rate '[0.002, 0.004]'",
    )
    _add_shared_arguments(parser, seeds=3)


def run_sweep(args: argparse.Namespace) -> int:
    """Pretrain with each value and seed, and say which differences hold."""
    from nawah_lib.experiments.requests import sweep_parameter

    if len(args.vary) > 1:
        raise InputError("Give --vary once. For other arms, call nawah_lib.sweep in Python.")
    [(name, values)] = args.vary
    study = sweep_parameter(read_request(args, args.notebooks), name, values, args.seeds)
    return _announce(study, "summary.csv")


def add_compare_arguments(parser: argparse.ArgumentParser) -> None:
    """Describe `nawah compare`."""
    parser.epilog = (
        "Runs 01, 02 and 04 for alpha 0 and for each --alpha, in RUN_DIR/compare/m000, m100 and "
        "so on, and writes comparison.csv, .png and .html beside them."
    )
    text = "the alignments to set against 0 (default: 1)"
    parser.add_argument("--alpha", metavar="A", type=float, nargs="+", action="extend", help=text)
    _add_shared_arguments(parser, seeds=1)


def run_compare(args: argparse.Namespace) -> int:
    """Pretrain models for each tokenizer, and compare their scores."""
    from nawah_lib.experiments.requests import NOTEBOOKS, compare_alphas

    study = compare_alphas(read_request(args, NOTEBOOKS), args.alpha or [], args.seeds)
    return _announce(study, "comparison.csv")
