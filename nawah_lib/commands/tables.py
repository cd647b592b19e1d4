"""`nawah tables`: the work of 07_tables, without its notebook."""

import argparse
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from nawah_lib.commands.runs import add_request_arguments, language_and_path, read_request
from nawah_lib.pipeline.project import shown
from nawah_lib.pipeline.runner import run_in_process
from nawah_lib.runs.display import say
from nawah_lib.runs.files import atomic_path
from nawah_lib.stages.tables.settings import GRID_SIZES, TablesSettings
from nawah_lib.tokenizer.grid import TABLES, sizes_in

_PARAMETERS = (
    *("dict", "segmentation", "annotations", "vocab_sizes", "alphas", "only", "workers"),
    *("tokenizers_dir", "corpus_name", "seed"),
)


def add_tables_arguments(parser: argparse.ArgumentParser) -> None:
    """Describe `nawah tables`."""
    add = parser.add_argument
    several: dict[str, Any] = {"nargs": "+", "action": "extend"}
    add("--dict", metavar="F", help="a dict.txt (default: the run's, built if it is missing)")
    add(
        "--prefix",
        metavar="P",
        help="replaces 'table' in the tables' names; with a folder in it, they are copied there",
    )
    add("--workers", metavar="N", type=int, help="cores to use (default: all)")
    add("--only", metavar="SIZE", type=int, help="keep one size")
    add("--segmentation", metavar="F", **several, help="lexicon files (default: morfessor)")
    add("--annotations", metavar="F", **several, help="lexicon files that teach Morfessor")
    gold = parser.add_mutually_exclusive_group().add_argument
    gold(
        "--gold",
        metavar="LANG=PATH",
        type=language_and_path,
        **several,
        help="default: the sample's",
    )
    gold("--no-gold", action="store_true", help="score no boundaries")
    add(
        "--vocab-sizes",
        metavar="SIZE",
        type=int,
        **several,
        help="default: those in --tokenizers-dir; 8192 to 100512 for --dict; or the profile's",
    )
    add("--alphas", metavar="A", type=float, **several, help="default: 0, 0.1, ... 1")
    add("--tokenizers-dir", metavar="DIR", help="read the grid's folders here, and train nothing")
    add("--corpus-name", metavar="NAME", help="the last part of the folders' names")
    add("--seed", metavar="N", type=int, help="orders Morfessor's words")
    add_request_arguments(parser)
    parser.set_defaults(profile="")


def run_tables(args: argparse.Namespace) -> int:
    """Build the tables, and first the dictionary if need be."""
    values = {name: value for name in _PARAMETERS if (value := getattr(args, name)) is not None}
    if args.gold or args.no_gold:
        values["gold"] = {}
        for language, path in args.gold or ():
            values["gold"].setdefault(language, []).append(path)
    if args.prefix is not None:
        values["prefix"] = Path(args.prefix).name
    request = read_request(args, [TablesSettings.stage])
    given = {**request.parameters, **values}
    # The default profile's sizes are for the sample, and say nothing about a user's own files.
    if args.only:
        given.setdefault("vocab_sizes", [args.only])
    elif "vocab_sizes" not in given and not request.profile:
        if given.get("tokenizers_dir"):
            given["vocab_sizes"] = sizes_in(Path(given["tokenizers_dir"]).expanduser())
        elif given.get("dict"):
            given["vocab_sizes"] = GRID_SIZES
    profile = request.profile or "quick"
    manifest = run_in_process(replace(request, parameters=given, profile=profile))

    folder = manifest.folder
    if args.prefix and (elsewhere := Path(args.prefix).expanduser().parent) != Path():
        for name in TABLES:
            file = f"{values['prefix']}_{name}.csv"
            with atomic_path(elsewhere / file) as partial:
                shutil.copyfile(folder / file, partial)
        say(f"Copied the five tables to {elsewhere}.")
    say("\n".join([*manifest.metrics["conclusion"], f"Tables: {shown(folder)}"]))
    return 0
