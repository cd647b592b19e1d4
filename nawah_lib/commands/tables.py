"""`nawah tables`, the work of 07_tables without its notebook, and `nawah tokenizers`."""

import argparse
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from nawah_lib.commands.options import add_flags, add_labelled_paths, by_label, read_flags
from nawah_lib.commands.runs import add_request_arguments, read_request
from nawah_lib.corpus.options import ReadOptions
from nawah_lib.pipeline.memory import Memory
from nawah_lib.pipeline.project import shown
from nawah_lib.pipeline.request import Request
from nawah_lib.pipeline.runner import run_in_process
from nawah_lib.runs.display import say
from nawah_lib.runs.publish import publishing_file
from nawah_lib.stages.tables.settings import TablesSettings
from nawah_lib.tokenizer.grid import GRID_SIZES, TABLES, sizes_and_corpora

# The first three take another form on the command line, and every command has the others.
_WRITTEN_APART = {"segmentation", "gold", "prefix", "run_dir", "profile", "force"}
_OUT = "the folder for tokenizers.csv and .png (default: its own, in outputs/tokenizers)"


def add_tables_arguments(parser: argparse.ArgumentParser) -> None:
    """Describe `nawah tables`."""
    names = [name for name in TablesSettings.names() if name not in _WRITTEN_APART]
    one_dash = ("dict", "workers", "only")  # As the method's own program spells them
    add_flags(parser, TablesSettings, names, show_defaults=False, one_dash=one_dash)
    add, fields = parser.add_argument, TablesSettings.fields()
    text = fields["segmentation"].description
    add("--segmentation", metavar="VALUE", nargs="+", action="extend", help=text)
    text = f"{fields['prefix'].description}; with a folder, they are copied there"
    add("--prefix", "-prefix", metavar="P", type=Path, help=text)
    gold = parser.add_mutually_exclusive_group()
    text = "Files of gold words (default: none, or on the sample its model-labelled ones)"
    add_labelled_paths(gold, "--gold", "LANG", text)
    gold.add_argument("--no-gold", action="store_true", help="Score no boundaries")
    add_request_arguments(parser)


def run_tables(args: argparse.Namespace) -> int:
    """Build the tables, and first the dictionary if need be."""
    request = read_request(args, [TablesSettings.stage])
    given = {**request.parameters, **read_flags(args, TablesSettings)}
    if args.segmentation:
        given["segmentation"] = args.segmentation
    if args.gold or args.no_gold:
        given["gold"] = by_label(args.gold)
    if args.prefix:
        given["prefix"] = args.prefix.name
    if "vocab_sizes" not in given and (sizes := _implied_sizes(request, given)):
        given["vocab_sizes"] = sizes
    result = run_in_process(replace(request, parameters=given))
    names = [f"{result.settings['prefix']}_{table}.csv" for table in TABLES]
    if args.prefix and (folder := args.prefix.parent.expanduser()) != Path():
        for name in names:
            with publishing_file(folder / name, inputs=[result.folder / name]) as partial:
                shutil.copyfile(result.folder / name, partial)
    if "controls.csv" in result.outputs:
        say(result.table("controls").iloc[:, :5].to_string(index=False, na_rep=""))
    say("\n".join([*result.metrics["conclusion"], f"Tables in {shown(result.folder)}:", *names]))
    return 0


def _implied_sizes(request: Request, given: dict[str, Any]) -> list[int]:
    """Return the sizes that other flags imply, since the default profile's suit only the sample."""
    kept = Memory.read(request.folder).parameters.get(TablesSettings.stage, {})
    # Remembered sizes stand, unless an earlier --only implied them.
    if "vocab_sizes" in kept.keys() - request.forget and kept["vocab_sizes"] != [kept.get("only")]:
        return []
    if given.get("only"):
        return [given["only"]]
    if not request.profile and (root := given.get("tokenizers_dir")):
        return sizes_and_corpora(Path(root).expanduser())[0]
    return GRID_SIZES if given.get("dict") and not request.profile else []


def add_tokenizers_arguments(parser: argparse.ArgumentParser) -> None:
    """Describe `nawah tokenizers`."""
    add = parser.add_argument
    add("names", metavar="NAME", nargs="+", help="a tokenizer's folder, or its name on the Hub")
    add_labelled_paths(parser, "--text", "LABEL", "text to measure fertility on, in any format")
    add_labelled_paths(parser, "--gold", "LABEL", "words and their morphs, to score boundaries on")
    add("-o", "--out", metavar="DIR", type=Path, help=_OUT)
    add_flags(parser, ReadOptions)


def run_tokenizers(args: argparse.Namespace) -> int:
    """Score the tokenizers, print the table, and write it with its figure."""
    from nawah_lib.tokenizer.controls import compare_tokenizers

    texts, gold = by_label(args.text), by_label(args.gold)
    options = ReadOptions(**read_flags(args, ReadOptions))
    table, out = compare_tokenizers(args.names, texts, gold, options, args.out)
    columns = table.columns[: 4 + bool(gold)]
    say(table[columns].to_string(index=False, na_rep="", float_format="{:.4f}".format))
    say(f"Wrote {out / 'tokenizers.csv'}, and tokenizers.png beside it.")
    return 0
