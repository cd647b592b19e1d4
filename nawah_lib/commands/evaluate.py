"""`nawah evaluate`."""

import argparse
from pathlib import Path

from nawah_lib.commands.options import add_flags, add_labelled_paths, by_label, read_flags
from nawah_lib.corpus.sample import sample_queries
from nawah_lib.evaluate.settings import DownstreamSettings
from nawah_lib.runs.display import say
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import relative_to, resolve

_OF_TEXT_TOO = {"max_length", "text_key", "encoding", "file_format"}


def add_evaluate_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.allow_abbrev = False
    add = parser.add_argument
    model = "an encoder's folder or name on the Hub (default: pretrained, the shipped one)"
    add("model", nargs="?", metavar="MODEL", help=model)
    tasks = "tables or CoNLL files, folders or globs (default: the sample's help desk, joint)"
    add("--tasks", nargs="+", action="extend", metavar="PATH", help=tasks)
    add_labelled_paths(parser, "--tests", "NAME", "further test sets of a task, such as dialects")
    add_labelled_paths(parser, "--text", "LABEL", "unlabelled text, for a masked model's loss")
    words = "how much of each --text is scored, from its start (default: 100000)"
    add("--text-words", type=int, default=100_000, metavar="N", help=words)
    add("--out", type=Path, metavar="DIR", help="results (default: outputs/evaluate/MODEL/TASKS)")
    add("--save", type=Path, metavar="DIR", help="save in DIR/TASK-LANGUAGE; joint: DIR/TASK")
    add("--force", action="store_true", help="set aside a saved classifier that is in the way")
    add("--with-examples", action="store_true", help="quote misclassified texts in report.html")
    cache = "keeps finished runs (default: outputs/evaluate/cache, or .nawah/cache beside --out)"
    add("--cache", type=Path, metavar="DIR", help=cache)
    bins = "the model's pretraining bins, to search for test text (default: those of its run)"
    add("--bins", nargs="+", action="extend", metavar="PATH", help=bins)
    add_flags(parser, DownstreamSettings, [n for n in DownstreamSettings.names() if n != "tests"])
    add("--seed", type=int, default=1234, help="the first seed (default: 1234)")
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N (default: auto)")


def run_evaluate(args: argparse.Namespace) -> int:
    """Score the model, print the table, and write it with its figure and settings."""
    flags = read_flags(args, DownstreamSettings)
    with relative_to(Path.cwd()):
        settings = DownstreamSettings(**flags, tests=by_label(args.tests))
        tasks = [resolve(pattern) for pattern in args.tasks or ()]
    if not 0 <= args.seed < 2**32:
        raise InputError(f"--seed is {args.seed}, but it must be from 0 to {2**32 - 1}.")
    if args.text_words < 1:
        raise InputError(f"--text-words is {args.text_words}, but it must be at least 1.")
    of_tasks = {*flags, *(name for name in ("tests", "save", "cache") if getattr(args, name))}
    if not (tasks or settings.retrieval or args.text):
        say("The task is the sample, which is model-written and model-labelled. Name --tasks.")
        tasks, settings = sample_queries(), settings.replace(joint=args.joint is not False)
    elif not (tasks or settings.retrieval) and (unused := of_tasks - _OF_TEXT_TOO):
        raise InputError(f"--{min(unused).replace('_', '-')} is for tasks. Name some with --tasks.")
    if args.save and settings.shots is not None:
        raise InputError("With --shots nothing is trained. Leave out --shots or --save.")
    if not args.model:
        say("The model is the shipped encoder.")

    from nawah_lib.evaluate.evaluation import run_evaluation

    run_evaluation(tasks, by_label(args.text), settings, args)
    return 0
