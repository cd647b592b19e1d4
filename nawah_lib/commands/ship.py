"""`nawah predict` and `nawah export`."""

import argparse
from pathlib import Path

from nawah_lib.commands.options import add_flags, read_flags
from nawah_lib.evaluate.settings import DownstreamSettings
from nawah_lib.runs.display import say
from nawah_lib.runs.errors import InputError

_READING = ["text_key", "pair_key", "encoding", "file_format"]
_OF_ROUTES = ["label_match", "gaps"]


def add_predict_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add = parser.add_argument
    model = "a saved or an exported classifier; with --routes an encoder, such as pretrained"
    add("classifier", metavar="MODEL", help=model)
    add("file", metavar="FILE", help="a table of texts, such as CSV or JSONL, or one on each line")
    add("-o", "--out", type=Path, required=True, metavar="OUT.csv", help="the labelled rows")
    add(
        "--routes",
        metavar="FILE",
        help="route without training, by a UTF-8 table of label and text",
    )
    add("--probabilities", action="store_true", help="add a column with each label's probability")
    add("--flag", metavar="LABEL", help="add a column that flags this label, as a guard does")
    rate = "the share of texts without that label that may be flagged, on dev (default: 0.05)"
    add("--false-alarm-rate", type=float, metavar="RATE", help=rate)
    harmless = "the label that must not outvote a long text's one sentence, or none (default: auto)"
    add("--harmless-label", default="auto", metavar="LABEL", help=harmless)
    add_flags(parser, DownstreamSettings, [*_READING, *_OF_ROUTES])


def run_predict(args: argparse.Namespace) -> int:
    """Label a file."""
    from nawah_lib import evaluate

    reading, inputs = read_flags(args, DownstreamSettings), []
    of_routes = {name: reading.pop(name) for name in _OF_ROUTES if name in reading}
    given = {name: getattr(args, name) for name in ("probabilities", "flag", "false_alarm_rate")}
    asked = {name: value for name, value in given.items() if value is not None}
    if "false_alarm_rate" in asked and "flag" not in asked:
        raise InputError("--false-alarm-rate is for one label. Name it with --flag.")
    if args.routes is None:
        if of_routes:
            raise InputError(f"--{min(of_routes).replace('_', '-')} is for --routes. Leave it out.")
        model, asked["harmless_label"] = args.classifier, args.harmless_label
    elif "flag" in asked or args.harmless_label != "auto":
        raise InputError("--flag and --harmless-label need a trained classifier, not --routes.")
    else:
        model = evaluate.Router(evaluate.read_routes(args.routes, **of_routes), args.classifier)
        inputs = [args.routes, *Path(args.classifier).glob("model.*")]
        say(model.describe())
    reading |= asked
    rows, rejected = evaluate.predict_file(model, args.file, args.out, inputs=inputs, **reading)
    say(f"Wrote {args.out}: {rows:,} rows, of which {rejected:,} are rejected.")
    return 0


def add_export_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add = parser.add_argument
    model = "a classifier or an encoder: its folder, its name on the Hub, or pretrained"
    add("model", metavar="MODEL", help=model)
    add("-o", "--out", type=Path, required=True, metavar="DIR", help="for the exported model")
    add("--int8", action="store_true", help="quantise it, to a quarter of the size")
    add("--texts", metavar="FILE", help="to check the export on (default: the embedded sample)")
    add_flags(parser, DownstreamSettings, _READING)


def run_export(args: argparse.Namespace) -> int:
    """Export a model, and say how well the result agrees with it."""
    from nawah_lib.evaluate.export import describe_export, export_model
    from nawah_lib.evaluate.serve import read_texts

    texts = read_texts(args.texts, **read_flags(args, DownstreamSettings)) if args.texts else []
    inputs = [args.texts] if args.texts else []
    record = export_model(args.model, args.out, int8=args.int8, texts=texts, inputs=inputs)
    say(f"Wrote {args.out}. {describe_export(record)}")
    return 0
