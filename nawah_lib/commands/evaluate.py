"""`nawah evaluate`."""

import argparse
import re
from pathlib import Path

from nawah_lib.corpus.sample import sample_tasks
from nawah_lib.evaluate.scores import METHODS, conclusion, panels, with_interval
from nawah_lib.evaluate.settings import DownstreamSettings
from nawah_lib.evaluate.study import evaluate_encoder
from nawah_lib.runs.display import say
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import relative_to, resolve, write_json

_HELP = {
    "seeds": "runs of each method that depends on chance",
    "epochs": "passes over the training split; 0 leaves fine-tuning out",
    "max_length": "tokens of each text that the encoder reads",
    "batch_size": "texts in a step of fine-tuning",
    "head": "mean, or stock for the architecture's own classification head",
    "text_key": "the text's column, if it has no usual name",
    "label_key": "the label's column, if it has no usual name",
    "encoding": "of task files that are not UTF-8 or UTF-16",
    "test_share": "the part held out of a task that has no test split",
}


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
        "--learning-rates",
        nargs="+",
        type=float,
        default=[],
        metavar="RATE",
        help="the best of them on the dev split is used (default: one that suits the model)",
    )
    for name, text in _HELP.items():
        default = DownstreamSettings.model_fields[name].default
        shown = f" (default: {default})" if default else ""
        add(f"--{name.replace('_', '-')}", type=type(default), default=default, help=text + shown)
    add("--seed", type=int, default=1234, help="the first seed (default: 1234)")
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N (default: auto)")


def run_evaluate(args: argparse.Namespace) -> int:
    """Score the model, print the table, and write it with its figure and settings."""
    settings = DownstreamSettings(
        **{name: getattr(args, name) for name in DownstreamSettings.names()}
    )
    if not 0 <= args.seed < 2**32:
        raise InputError(f"--seed is {args.seed}, but it must be from 0 to {2**32 - 1}.")
    path = Path(args.model)
    # Every run calls its model `04_pretrain/model`, so the last name alone would clash.
    parts = path.resolve().parts[1:][-3:] if path.exists() else path.parts
    out = args.out or Path("outputs", "evaluate", re.sub(r"[^\w-]+", "-", "-".join(parts)))
    with relative_to(Path.cwd()):
        tasks = [resolve(pattern) for pattern in args.tasks] if args.tasks else sample_tasks()
    table = evaluate_encoder(
        args.model, tasks, settings, seed=args.seed, device=args.device, out=out, save_to=args.save
    )
    record = {"model": args.model, "tasks": tasks, "seed": args.seed, **settings.model_dump()}
    write_json(out / "downstream.json", {"format_version": 1, **record})
    for name, _, rows in panels(table):
        say(f"\n{name}\n  {'':22}{'Accuracy % (95% interval)':28}Macro-F1 %")
        for method, row in rows.iterrows():
            say(f"  {METHODS[method]:22}{with_interval(row):28}{with_interval(row, 'macro_f1')}")
    say(f"\n{conclusion(table)}")
    if not args.tasks:
        say("The sample is model-written and model-labelled. Name real tasks with --tasks.")
    say(f"Wrote {out / 'downstream.csv'} and downstream.png.")
    return 0
