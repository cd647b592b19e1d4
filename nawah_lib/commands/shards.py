"""`nawah split`, `nawah merge`, `nawah verify` and `nawah show`."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from nawah_lib.bins.cuts import SplitOptions
from nawah_lib.bins.index import DocumentEnds
from nawah_lib.bins.shards import merge_datasets, split_dataset
from nawah_lib.commands.options import add_flags, read_flags

_NAMES = "a dataset's prefix or file, the stem of its shards, a folder or a glob"


def _add_ends(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--mend", action="store_true", help="where no document ends, end one after each sequence")
    add("--eos-id", type=int, metavar="N", help="as --mend, but after sequences that end with N")


def _ends(args: Namespace) -> DocumentEnds | None:
    return DocumentEnds(args.eos_id) if args.mend or args.eos_id is not None else None


def add_split_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--input-prefix", required=True, metavar="P", help="split P.bin and P.idx")
    add("--output-dir", required=True, metavar="D", help="the folder for the shards")
    add_flags(parser, SplitOptions, defaults={"output_prefix": "split"})
    _add_ends(parser)


def run_split(args: Namespace) -> int:
    options = SplitOptions(**read_flags(args, SplitOptions))
    shards = split_dataset(args.input_prefix, args.output_dir, options, _ends(args))
    for shard in shards:
        print(f"{Path(args.output_dir, shard.name)}: {shard.describe()}")
    print(f"Wrote {len(shards):,} shard{'s' * (len(shards) != 1)}.")
    return 0


def add_merge_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("prefixes", nargs="+", metavar="PREFIX", help=_NAMES)
    parser.add_argument("--output-prefix", required=True, metavar="P", help="write P.bin and P.idx")
    parser.add_argument("--multimodal", action="store_true", help="require modes in every input")
    _add_ends(parser)


def run_merge(args: Namespace) -> int:
    target = args.output_prefix
    merged = merge_datasets(args.prefixes, target, multimodal=args.multimodal, mend=_ends(args))
    print(f"{target}: {merged.describe()}, from {len(merged.parts):,} datasets")
    return 0


def add_verify_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("prefixes", nargs="+", metavar="PREFIX", help=_NAMES)
    parser.add_argument("--tokenizer", metavar="DIR", help="also check every id against this one")
    parser.add_argument("--multimodal", action="store_true", help="require modes")


def run_verify(args: Namespace) -> int:
    from nawah_lib.bins.verify import verify_datasets

    status = 0
    for outcome in verify_datasets(args.prefixes, args.tokenizer, args.multimodal):
        if isinstance(outcome, str):
            print(outcome, flush=True)
        else:
            print(f"nawah: error: {outcome}", file=sys.stderr, flush=True)
            status = 1
    return status


def add_show_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("prefix", metavar="PREFIX", help=_NAMES)
    add("number", metavar="N", type=int, help="the document, counted from 0 through all shards")
    shown = parser.add_mutually_exclusive_group().add_argument
    shown("--tokenizer", metavar="NAME", help="its folder or Hub name (default: the run's own)")
    shown("--ids", action="store_true", help="print the ids, which needs no tokenizer")


def run_show(args: Namespace) -> int:
    from nawah_lib.bins.verify import show_document

    print(show_document(args.prefix, args.number, args.tokenizer, args.ids))
    return 0
