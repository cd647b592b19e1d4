"""`nawah split`, `nawah merge`, `nawah verify` and `nawah show`."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path

from nawah_lib.bins.cuts import SplitOptions
from nawah_lib.bins.index import Mending, read_index
from nawah_lib.commands.options import add_flags, read_flags
from nawah_lib.runs.errors import InputError

_NAMES = "a dataset's prefix or file, the stem of its shards, a folder or a glob"


def _add_mending(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--mend", action="store_true", help="where no document ends, end one after each sequence")
    add("--eos-id", type=int, metavar="N", help="mend, but only after sequences that end with N")


def _mending(args: Namespace) -> Mending | None:
    return Mending(args.eos_id) if args.mend or args.eos_id is not None else None


def add_split_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--input-prefix", required=True, metavar="P", help="split P.bin and P.idx")
    add("--output-dir", required=True, metavar="D", help="the folder for the shards")
    add_flags(parser, SplitOptions, defaults={"output_prefix": "split"})
    _add_mending(parser)


def run_split(args: Namespace) -> int:
    from nawah_lib.bins.shards import split_dataset
    from nawah_lib.bins.tokens import as_prefix

    options = SplitOptions(**read_flags(args, SplitOptions))
    folder = Path(args.output_dir).expanduser()
    shards = split_dataset(as_prefix(args.input_prefix), folder, options, _mending(args))
    for shard in shards:
        print(f"{folder / shard.name}: {_describe(shard.summary())}")
    print(f"Wrote {len(shards):,} shard{'s' * (len(shards) != 1)}.")
    return 0


def add_merge_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("prefixes", nargs="+", metavar="PREFIX", help=_NAMES)
    parser.add_argument("--output-prefix", required=True, metavar="P", help="write P.bin and P.idx")
    parser.add_argument("--multimodal", action="store_true", help="require modes in every input")
    _add_mending(parser)


def run_merge(args: Namespace) -> int:
    from nawah_lib.bins.shards import merge_datasets
    from nawah_lib.bins.tokens import find_datasets, natural_order

    target = Path(args.output_prefix).expanduser()
    if args.output_prefix.endswith("/") or target.name in ("", ".."):
        raise InputError(
            f"{target}: --output-prefix needs a name after the folder, such as {target / 'merged'}."
        )
    prefixes = find_datasets(_once_each(args.prefixes))
    stems = {str(prefix).rpartition("_")[0] for prefix in prefixes}
    if len(stems) == 1 and len(set(prefixes)) == len(prefixes) > 1000:
        prefixes = natural_order(prefixes)  # a shell puts split_1000 before split_101
    merged = merge_datasets(prefixes, target, multimodal=args.multimodal, mend=_mending(args))
    print(f"{target}: {_describe(merged.summary())}, from {len(prefixes):,} datasets")
    return 0


def add_verify_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("prefixes", nargs="+", metavar="PREFIX", help=_NAMES)
    parser.add_argument("--tokenizer", metavar="DIR", help="also check every id against this one")
    parser.add_argument("--multimodal", action="store_true", help="require modes")


def run_verify(args: Namespace) -> int:
    """Check every dataset, also after one has failed, and return 1 if any did."""
    from nawah_lib.bins.shards import require_modes
    from nawah_lib.bins.tokens import Records, find_datasets
    from nawah_lib.bins.verify import IdCheck
    from nawah_lib.tokenizer.folder import find_tokenizer

    check_ids = IdCheck(find_tokenizer(args.tokenizer)) if args.tokenizer else None
    records, status = Records(), 0
    for prefix in find_datasets(_once_each(args.prefixes)):
        try:
            index = read_index(prefix)
            has_digest = records.check_digest(prefix)
            if args.multimodal:
                require_modes(index)
            if check_ids:
                check_ids(index)
        except InputError as error:
            print(f"nawah: error: {error}", file=sys.stderr, flush=True)
            status = 1
            continue
        counts = {name: getattr(index, name) for name in ("sequences", "documents", "tokens")}
        notes = [index.dtype.name, *["multimodal"] * bool(index.modes)]
        notes += ["digest as recorded" if has_digest else "no digest recorded"]
        notes += [f"ids below {check_ids.vocab_size:,}"] if check_ids else []
        print(f"{prefix}: ok, {_describe(counts)}, {', '.join(notes)}", flush=True)
    return status


def add_show_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("prefix", metavar="PREFIX", help=_NAMES)
    add("number", metavar="N", type=int, help="the document, counted from 0 through all shards")
    shown = parser.add_mutually_exclusive_group().add_argument
    shown("--tokenizer", metavar="NAME", help="its folder or Hub name (default: the run's own)")
    shown("--ids", action="store_true", help="print the ids, which needs no tokenizer")


def run_show(args: Namespace) -> int:
    """Print a document's text, without its BOS and EOS."""
    from nawah_lib.bins.tokens import find_datasets
    from nawah_lib.bins.verify import document_text

    number, total = args.number, 0
    for index in map(read_index, find_datasets(args.prefix)):
        if 0 <= (inside := number - total) < index.documents:
            ids = " ".join(map(str, index.document(inside).tolist())) if args.ids else None
            print(document_text(index, inside, args.tokenizer) if ids is None else ids)
            return 0
        total += index.documents
    raise InputError(
        f"{args.prefix}: it has {total:,} documents, and none is number {number:,}. Count from 0."
    )


def _once_each(names: Sequence[str]) -> list[str]:
    """Keep one file of each dataset, since a shell's `split_*` names its .bin, .idx and .json."""
    from nawah_lib.bins.tokens import as_prefix

    spelling: dict[Path, str] = {}
    return [name for name in names if spelling.setdefault(as_prefix(name), name) == name]


def _describe(counts: Mapping[str, str | int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items() if name != "shard")
