"""`nawah tables`, the work of 07_tables without its notebook, and `nawah tokenizers`."""

import argparse
import shutil
from dataclasses import replace
from pathlib import Path

from nawah_lib.commands.options import add_flags, add_labelled_paths, by_label, read_flags
from nawah_lib.commands.runs import add_request_arguments, read_request
from nawah_lib.corpus.options import ReadOptions
from nawah_lib.pipeline.project import shown
from nawah_lib.pipeline.runner import run_in_process
from nawah_lib.runs.csvfile import write_csv
from nawah_lib.runs.display import say
from nawah_lib.runs.errors import InputError, warn
from nawah_lib.runs.figures import save_figure
from nawah_lib.runs.file_sets import publishing
from nawah_lib.stages.tables.settings import GRID_SIZES, TablesSettings
from nawah_lib.tokenizer.grid import TABLES, sizes_in

# The first three take another form on the command line, and every command has the others.
_WRITTEN_APART = {"segmentation", "gold", "prefix", "run_dir", "profile", "force"}
_OUT = "for tokenizers.csv and tokenizers.png (default: outputs/tokenizers)"


def add_tables_arguments(parser: argparse.ArgumentParser) -> None:
    """Describe `nawah tables`."""
    names = [name for name in TablesSettings.names() if name not in _WRITTEN_APART]
    one_dash = ("dict", "workers", "only")  # As the method's own program spells them
    add_flags(parser, TablesSettings, names, show_defaults=False, one_dash=one_dash)
    helps = {name: field.description for name, field in TablesSettings.fields().items()}
    parser.add_argument(
        "--segmentation", metavar="VALUE", nargs="+", action="extend", help=helps["segmentation"]
    )
    parser.add_argument(
        "--prefix",
        "-prefix",
        metavar="P",
        help=f"{helps['prefix']}; with a folder, they are copied there",
    )
    gold = parser.add_mutually_exclusive_group()
    text = "Files of gold words (default: none, or on the sample its model-labelled ones)"
    add_labelled_paths(gold, "--gold", "LANG", text)
    gold.add_argument("--no-gold", action="store_true", help="Score no boundaries")
    add_request_arguments(parser)
    parser.set_defaults(profile="")


def run_tables(args: argparse.Namespace) -> int:
    """Build the tables, and first the dictionary if need be."""
    values = read_flags(args, TablesSettings)
    if args.segmentation:
        values["segmentation"] = args.segmentation
    if args.gold or args.no_gold:
        values["gold"] = by_label(args.gold)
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
    files = [f"  {manifest.settings['prefix']}_{name}.csv" for name in TABLES]
    say("\n".join([*manifest.metrics["conclusion"], f"Tables: {shown(folder)}", *files]))
    return 0


def add_tokenizers_arguments(parser: argparse.ArgumentParser) -> None:
    """Describe `nawah tokenizers`."""
    add = parser.add_argument
    add("names", metavar="NAME", nargs="+", help="a tokenizer's folder, or its name on the Hub")
    add_labelled_paths(parser, "--text", "LABEL", "text to measure fertility on, in any format")
    add_labelled_paths(parser, "--gold", "LABEL", "words and their morphs, to score boundaries on")
    add("-o", "--out", metavar="DIR", type=Path, default=Path("outputs/tokenizers"), help=_OUT)
    add_flags(parser, ReadOptions)


def run_tokenizers(args: argparse.Namespace) -> int:
    """Score the tokenizers, print the table, and write it with its figure."""
    from nawah_lib.corpus.sample import sample_gold
    from nawah_lib.tokenizer import controls, sampling
    from nawah_lib.tokenizer.lexicon import read_lexicon
    from nawah_lib.tokenizer.metrics import GoldWords

    if not (args.text or args.gold):
        raise InputError("There is nothing to score on. Give --text LABEL=PATH, --gold or both.")
    options, gold = ReadOptions(**read_flags(args, ReadOptions)), {}
    texts = sampling.read_samples(by_label(args.text), options, sampling.MAX_VALID_WORDS)
    for label, paths in by_label(args.gold).items():
        gold[label] = GoldWords.pack(read_lexicon(paths, options.encoding))
        if {str(Path(path).resolve()) for path in paths} & {*sample_gold().values()}:
            warn(f"{label}: the sample's gold words are model-labelled.")
    table = controls.score_tokenizers(controls.load_tokenizers(args.names), texts, gold)
    with publishing(out := args.out.expanduser(), "tokenizers") as partial:
        write_csv(partial / "tokenizers.csv", table)
        save_figure(controls.plot_tokenizers(table), partial / "tokenizers.png")
    shown_columns = table.columns[: 4 + bool(gold)]
    say(table[shown_columns].to_string(index=False, na_rep="", float_format="{:.4f}".format))
    say(f"Wrote {out / 'tokenizers.csv'}, and tokenizers.png beside it.")
    return 0
