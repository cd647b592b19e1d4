"""`nawah evaluate`."""

import argparse
import re
from pathlib import Path

from nawah_lib.bins.tokens import Tokens, check_tokenizer, open_tokens
from nawah_lib.commands.options import add_flags, read_flags
from nawah_lib.corpus.sample import sample_tasks
from nawah_lib.evaluate.lineage import find_bins
from nawah_lib.evaluate.scores import METHODS, conclusion, panels, with_interval
from nawah_lib.evaluate.settings import DownstreamSettings
from nawah_lib.evaluate.study import evaluate_encoder
from nawah_lib.runs.display import say
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import relative_to, resolve, write_json
from nawah_lib.runs.publish import publishing_file
from nawah_lib.tokenizer.folder import tokenizer_fingerprint


def add_evaluate_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add = parser.add_argument
    add("model", metavar="MODEL", help="an encoder's folder, or its name on the Hugging Face Hub")
    add(
        "--tasks",
        "--task",
        nargs="+",
        action="extend",
        metavar="PATH",
        help="labelled CSV, TSV or JSONL files, folders or globs (default: the sample's topics)",
    )
    add("--out", type=Path, metavar="DIR", help="for the results (default: outputs/evaluate/MODEL)")
    add("--save", type=Path, metavar="DIR", help="save each classifier in DIR/TASK-LANGUAGE")
    add(
        "--bins",
        nargs="+",
        action="extend",
        metavar="PATH",
        help="the bins that the model was pretrained on, to search for test text "
        "(default: those of the model's run)",
    )
    add_flags(parser, DownstreamSettings)
    add("--seed", type=int, default=1234, help="the first seed (default: 1234)")
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N (default: auto)")


def run_evaluate(args: argparse.Namespace) -> int:
    """Score the model, print the table, and write it with its figure and settings."""
    settings = DownstreamSettings(**read_flags(args, DownstreamSettings))
    if not 0 <= args.seed < 2**32:
        raise InputError(f"--seed is {args.seed}, but it must be from 0 to {2**32 - 1}.")
    path = Path(args.model)
    # Every run calls its model `04_pretrain/model`, so the last name alone would clash.
    parts = path.resolve().parts[1:][-3:] if path.exists() else path.parts
    out = args.out or Path("outputs", "evaluate", re.sub(r"[^\w-]+", "-", "-".join(parts)))
    with relative_to(Path.cwd()):
        tasks = [resolve(pattern) for pattern in args.tasks] if args.tasks else sample_tasks()
    bins = _open_bins(args.bins, path) if args.bins else find_bins(path)
    table = evaluate_encoder(
        args.model,
        tasks,
        settings,
        seed=args.seed,
        device=args.device,
        bins=bins,
        out=out,
        save_to=args.save,
    )
    record = {"model": args.model, "tasks": tasks, "seed": args.seed, **settings.model_dump()}
    record["bins"] = [prefix for tokens in bins for prefix in tokens.prefixes]
    with publishing_file(out / "downstream.json") as partial:
        write_json(partial, {"format_version": 1, **record})
    for name, _, rows in panels(table):
        say(f"\n{name}\n  {'':22}{'Accuracy % (95% interval)':28}Macro-F1 %")
        for method, row in rows.iterrows():
            say(f"  {METHODS[method]:22}{with_interval(row):28}{with_interval(row, 'macro_f1')}")
    say(f"\n{conclusion(table)}")
    if not bins:
        say("Name the model's bins with --bins to search them.")
    if not args.tasks:
        say("The sample is model-written and model-labelled. Name real tasks with --tasks.")
    say(f"Wrote {out / 'downstream.csv'}, downstream.png and predictions.csv.")
    return 0


def _open_bins(names: list[str], model: Path) -> list[Tokens]:
    """Open bins that the model's own tokenizer made; in any others no text would be found."""
    if not model.is_dir():
        raise InputError(f"{model}: --bins needs the model in a folder. Download it first.")
    tokens, fingerprint = open_tokens(names), tokenizer_fingerprint(model)
    for prefix in tokens.prefixes:
        check_tokenizer(prefix, fingerprint, model)
    return [tokens]
