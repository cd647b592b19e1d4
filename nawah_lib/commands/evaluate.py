"""`nawah evaluate`."""

import argparse
import re
from pathlib import Path
from typing import Any

from nawah_lib.bins.tokens import Tokens, check_tokenizer, open_tokens
from nawah_lib.commands.options import add_flags, add_labelled_paths, by_label, read_flags
from nawah_lib.corpus.options import ReadOptions
from nawah_lib.corpus.sample import sample_queries
from nawah_lib.evaluate.lineage import find_bins
from nawah_lib.evaluate.scores import METRICS, conclusion, method_name, panels, with_interval
from nawah_lib.evaluate.settings import DownstreamSettings
from nawah_lib.evaluate.study import check_tasks, evaluate_encoder
from nawah_lib.runs.csvfile import write_csv
from nawah_lib.runs.display import say
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.file_sets import publishing_file
from nawah_lib.runs.files import relative_to, resolve, write_json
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
        help="tables or CoNLL files, folders or globs (default: the sample's help desk, joint)",
    )
    add_labelled_paths(parser, "--tests", "NAME", "further test sets of a task, such as dialects")
    add_labelled_paths(parser, "--text", "LABEL", "unlabelled text, for a masked model's loss")
    add(
        "--text-words",
        type=int,
        default=100_000,
        metavar="N",
        help="how much of each --text is scored, from its start (default: 100000)",
    )
    add("--out", type=Path, metavar="DIR", help="for the results (default: outputs/evaluate/MODEL)")
    add("--save", type=Path, metavar="DIR", help="save in DIR/TASK-LANGUAGE; joint: DIR/TASK")
    add(
        "--cache",
        type=Path,
        metavar="DIR",
        help="keeps the controls' runs (default: cache, in --out or else in outputs/evaluate)",
    )
    add(
        "--bins",
        nargs="+",
        action="extend",
        metavar="PATH",
        help="the bins that the model was pretrained on, to search for test text "
        "(default: those of the model's run)",
    )
    add_flags(parser, DownstreamSettings, [n for n in DownstreamSettings.names() if n != "tests"])
    add("--seed", type=int, default=1234, help="the first seed (default: 1234)")
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N (default: auto)")


def run_evaluate(args: argparse.Namespace) -> int:
    """Score the model, print the table, and write it with its figure and settings."""
    with relative_to(Path.cwd()):
        settings = DownstreamSettings(
            **read_flags(args, DownstreamSettings), tests=by_label(args.tests)
        )
        tasks = [resolve(pattern) for pattern in args.tasks or ()]
    if on_sample := not (tasks or settings.retrieval or args.text):
        tasks, settings = sample_queries(), settings.replace(joint=args.joint is not False)
    if not 0 <= args.seed < 2**32:
        raise InputError(f"--seed is {args.seed}, but it must be from 0 to {2**32 - 1}.")
    path = Path(args.model)
    # Every run calls its model `04_pretrain/model`, so the last name alone would clash.
    parts = path.resolve().parts[1:][-3:] if path.exists() else path.parts
    out = args.out or Path("outputs", "evaluate", re.sub(r"[^\w-]+", "-", "-".join(parts)))
    bins = _open_bins(args.bins, path) if args.bins else find_bins(path)
    if args.text:
        has_tasks = bool(tasks or settings.retrieval)
        of_tasks = read_flags(args, DownstreamSettings).keys() - {
            "max_length",
            "text_key",
            "encoding",
        }
        of_tasks |= {name for name in ("tests", "save", "cache") if getattr(args, name)}
        if of_tasks and not has_tasks:
            raise InputError(
                f"--{min(of_tasks).replace('_', '-')} is for tasks. Name some with --tasks."
            )
        check_tasks(tasks, settings)
        _score_text(args, settings, bins, out)
        if not has_tasks:
            return 0
    table = evaluate_encoder(
        args.model,
        tasks,
        settings,
        seed=args.seed,
        device=args.device,
        bins=bins,
        out=out,
        save_to=args.save,
        cache=args.cache or (args.out or out.parent) / "cache",
    )
    record = {"model": args.model, "tasks": tasks, "seed": args.seed, **settings.model_dump()}
    record["bins"] = [prefix for tokens in bins for prefix in tokens.prefixes]
    with publishing_file(out / "downstream.json") as partial:
        write_json(partial, {"format_version": 1, **record})
    for name, _, rows in panels(table):
        metrics = [metric for metric in METRICS if rows[metric].notna().all()]
        say(f"\n{name}\n  {'% (95% interval)':22}" + "".join(f"{METRICS[m]:24}" for m in metrics))
        for method, row in rows.iterrows():
            scores = "".join(f"{with_interval(row, metric):24}" for metric in metrics)
            say(f"  {method_name(method, row):22}{scores}".rstrip())
    say(f"\n{conclusion(table)}")
    if not bins:
        say("Name the model's bins with --bins to search them.")
    if on_sample:
        say("The sample is model-written and model-labelled. Name real tasks with --tasks.")
    say(f"Wrote {out / 'report.html'}, with downstream.csv, predictions.csv and more beside it.")
    return 0


def _score_text(
    args: argparse.Namespace, settings: DownstreamSettings, bins: list[Tokens], out: Path
) -> None:
    from nawah_lib.tokenizer.sampling import read_samples

    if args.text_words < 1:
        raise InputError(f"--text-words is {args.text_words}, but it must be at least 1.")
    options = ReadOptions(text_key=settings.text_key or "text", encoding=settings.encoding)
    texts = read_samples(by_label(args.text), options, args.text_words)

    from nawah_lib.evaluate.masked import held_out_loss

    how: dict[str, Any] = {"max_length": settings.max_length, "device": args.device, "bins": bins}
    table = held_out_loss(args.model, texts, **how)
    with publishing_file(out / "loss.csv") as partial:
        write_csv(partial, table)
    for row in table.itertuples():
        ends = f" ({row.loss_low:.3f} to {row.loss_high:.3f})" if row.documents != 1 else ""
        say(
            f"{row.text}: held-out loss {row.loss:.3f}{ends} nats, and {row.accuracy:.1%} right, "
            f"at {row.masked_tokens:,} masked tokens."
        )
    searched = "" if bins else " What the model was trained on was not searched for this text."
    say(f"The loss compares only models that share a tokenizer.{searched}")
    say(f"Wrote {out / 'loss.csv'}.")


def _open_bins(names: list[str], model: Path) -> list[Tokens]:
    """Open bins that the model's own tokenizer made; in any others no text would be found."""
    if not model.is_dir():
        raise InputError(f"{model}: --bins needs the model in a folder. Download it first.")
    tokens, fingerprint = open_tokens(names), tokenizer_fingerprint(model)
    for prefix in tokens.prefixes:
        check_tokenizer(prefix, fingerprint, model)
    return [tokens]
