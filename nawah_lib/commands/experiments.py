"""`nawah sweep`, which varies parameters of 04 or 01, and `nawah compare`, which varies alpha."""

import argparse
from typing import TYPE_CHECKING

from nawah_lib.commands.runs import add_request_arguments, read_request
from nawah_lib.pipeline.project import shown
from nawah_lib.runs.display import say
from nawah_lib.verdicts import SEEDS

if TYPE_CHECKING:
    from nawah_lib.pipeline.study import Study


def _add_shared_arguments(parser: argparse.ArgumentParser) -> None:
    text = f"pretrain each arm with this many seeds, counted from `seed` (default: {SEEDS})"
    parser.add_argument("--seeds", metavar="N", type=int, default=SEEDS, help=text)
    add_request_arguments(parser)


def _announce(study: "Study", table: str) -> int:
    say(f"\n{study.verdict}\nScores: {shown(study.folder / table)}")
    say(f"Report: {shown(study.folder / 'comparison.html')}")
    return 0 if len(study.summary) else 1


def add_sweep_arguments(parser: argparse.ArgumentParser) -> None:
    """Describe `nawah sweep`."""
    parser.epilog = (
        "Executes 04 for each value and seed, and judges all on the same text. The summary "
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
        help="a parameter of 04 or 01, or recipe_options.FIELD, and a YAML list whose first value "
        "is the baseline, such as: learning_rate '[0.002, 0.004]'. Give it again for a grid",
    )
    _add_shared_arguments(parser)


def run_sweep(args: argparse.Namespace) -> int:
    """Pretrain with each value and seed, and say which differences hold."""
    from nawah_lib.experiments.requests import sweep_parameters

    study = sweep_parameters(read_request(args, args.notebooks), args.vary, args.seeds)
    return _announce(study, "summary.csv")


def add_compare_arguments(parser: argparse.ArgumentParser) -> None:
    """Describe `nawah compare`."""
    parser.epilog = (
        "Sweeps the tokenizer's alpha from 0 to each --alpha, in RUN_DIR/compare, and writes "
        "comparison.csv, .png and .html there. The models are judged in bits per byte and on tasks."
    )
    text = "the alignments to set against 0 (default: 1)"
    parser.add_argument("--alpha", metavar="A", type=float, nargs="+", action="extend", help=text)
    _add_shared_arguments(parser)


def run_compare(args: argparse.Namespace) -> int:
    """Pretrain models for each tokenizer, and compare their scores."""
    from nawah_lib.experiments.requests import NOTEBOOKS, compare_alphas

    study = compare_alphas(read_request(args, NOTEBOOKS), args.alpha or [], args.seeds)
    return _announce(study, "comparison.csv")
