"""`nawah tables`: the work of 07_tables, without its notebook."""

import argparse
import shutil
from dataclasses import replace
from pathlib import Path

from nawah_lib.commands.options import add_flags, language_and_path, read_flags
from nawah_lib.commands.runs import add_request_arguments, read_request
from nawah_lib.pipeline.project import shown
from nawah_lib.pipeline.runner import run_in_process
from nawah_lib.runs.display import say
from nawah_lib.runs.publish import publishing
from nawah_lib.stages.tables.settings import GRID_SIZES, TablesSettings
from nawah_lib.tokenizer.grid import TABLES, sizes_in

# The first three take another form on the command line, and every command has the others.
_WRITTEN_APART = {"segmentation", "gold", "prefix", "run_dir", "profile", "force"}


def add_tables_arguments(parser: argparse.ArgumentParser) -> None:
    """Describe `nawah tables`."""
    names = [name for name in TablesSettings.names() if name not in _WRITTEN_APART]
    add_flags(parser, TablesSettings, names, show_defaults=False)
    helps = {name: field.description for name, field in TablesSettings.fields().items()}
    parser.add_argument(
        "--segmentation", metavar="VALUE", nargs="+", action="extend", help=helps["segmentation"]
    )
    parser.add_argument(
        "--prefix", metavar="P", help=f"{helps['prefix']}; with a folder, they are copied there"
    )
    gold = parser.add_mutually_exclusive_group()
    gold.add_argument(
        "--gold",
        metavar="LANG=PATH",
        type=language_and_path,
        nargs="+",
        action="extend",
        help="Files of gold words (default: the sample's)",
    )
    gold.add_argument("--no-gold", action="store_true", help="Score no boundaries")
    add_request_arguments(parser)
    parser.set_defaults(profile="")


def run_tables(args: argparse.Namespace) -> int:
    """Build the tables, and first the dictionary if need be."""
    values = read_flags(args, TablesSettings)
    if args.segmentation:
        values["segmentation"] = args.segmentation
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
        with publishing(elsewhere, f"{values['prefix']}_tables") as partial:
            for name in TABLES:
                shutil.copy(folder / f"{values['prefix']}_{name}.csv", partial)
        say(f"Copied the five tables to {elsewhere}.")
    say("\n".join([*manifest.metrics["conclusion"], f"Tables: {shown(folder)}"]))
    return 0
