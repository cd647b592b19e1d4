"""`nawah predict` and `nawah export`."""

import argparse
from pathlib import Path

from nawah_lib.commands.options import add_flags, read_flags
from nawah_lib.evaluate.settings import DownstreamSettings
from nawah_lib.runs.display import say

_READING = ["text_key", "pair_key", "encoding", "file_format"]


def add_predict_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add = parser.add_argument
    add("classifier", metavar="CLASSIFIER", help="a saved or an exported classifier's folder")
    add("file", metavar="FILE", help="a table of texts, such as CSV or JSONL, or one on each line")
    add("-o", "--out", type=Path, required=True, metavar="OUT.csv", help="the labelled rows")
    add_flags(parser, DownstreamSettings, _READING)


def run_predict(args: argparse.Namespace) -> int:
    """Label a file."""
    from nawah_lib.evaluate.serve import predict_file

    reading = read_flags(args, DownstreamSettings)
    rows, rejected = predict_file(args.classifier, args.file, args.out, **reading)
    say(f"Wrote {args.out}: {rows:,} rows, of which {rejected:,} are rejected.")
    return 0


def add_export_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add = parser.add_argument
    add("model", metavar="MODEL", help="a classifier or an encoder: its folder or name on the Hub")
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
    say(f"Wrote {args.out / 'model.onnx'} and its tokenizer. {describe_export(record)}")
    return 0
