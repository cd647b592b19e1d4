"""`nawah probe`, `nawah adapter` and `nawah finetune`."""

import argparse
import sys
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

from nawah_lib.commands.options import add_flags, read_flags
from nawah_lib.runs.display import say
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import relative_to
from nawah_lib.stages.lora_probe.settings import FinetuneSettings, ProbeSettings

_MODEL = "a GGUF file, or its Hub address: hf://owner/repository/file.gguf"
_TARGETS = "tensors by name (blk.0.ffn_up.weight), kind (attn_q) or pattern (blk.6?.*), or all"
_NOT_FLAGS = ("model", "train_data", "profile")
_DEFAULTS: dict[str, Any] = {"run_dir": "outputs", "steps": 100}  # Not the notebook's short demo

Command = Callable[[argparse.Namespace], int]


def _reporting_failure(command: Command) -> Command:
    """End with the two lines that scripts look for, whatever went wrong with the input."""

    @wraps(command)
    def run(args: argparse.Namespace) -> int:
        try:
            return command(args)
        except BrokenPipeError:
            raise
        except Exception as error:
            cause = " ".join(str(error).splitlines()) or type(error).__name__
            print(f"FINAL_STATUS=FAIL\nERROR={cause}", file=sys.stderr)
            if not isinstance(error, InputError | OSError | MemoryError):
                raise
            return 1

    return run


def add_probe_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=_MODEL)
    parser.add_argument("adapter", metavar="ADAPTER", help="a LoRA GGUF file, which is only read")
    parser.add_argument("mode", metavar="MODE", help="SSM or ATTENTION")
    parser.add_argument(
        "target",
        metavar="TARGET",
        help="blk.0.ssm_alpha.weight for SSM, blk.11.attn_k.weight for ATTENTION",
    )
    add_flags(parser, ProbeSettings, ["text", "context", "device"])
    parser.add_argument(
        "--any-model",
        action="store_true",
        help="admit any architecture, and a matrix of any type in any block of the mode's kind",
    )


@_reporting_failure
def run_probe(args: argparse.Namespace) -> int:
    from nawah_lib.onebit import probe

    options = read_flags(args, ProbeSettings) | {"any_model": args.any_model}
    probe.run_probe(args.model, args.adapter, args.mode, args.target, show=say, **options)
    return 0


def add_adapter_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=_MODEL)
    parser.add_argument("path", metavar="ADAPTER", help="the GGUF file to write")
    parser.add_argument("targets", metavar="TARGET", nargs="+", help=_TARGETS)
    add_flags(parser, FinetuneSettings, ["rank", "alpha", "seed"])
    parser.add_argument("--force", action="store_true", help="replace an adapter of that name")


@_reporting_failure
def run_adapter(args: argparse.Namespace) -> int:
    from nawah_lib.onebit.adapter import create_adapter

    options = read_flags(args, FinetuneSettings) | {"force": args.force}
    pairs = create_adapter(args.model, args.path, args.targets, **options).pairs
    size = sum(half.numel() for pair in pairs.values() for half in pair)
    rank = next(iter(pairs.values()))[1].shape[1]
    say(f"Wrote {args.path}: {len(pairs):,} pairs of rank {rank}, {size:,} parameters.")
    return 0


def add_finetune_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=_MODEL)
    parser.add_argument(
        "train_data", metavar="DATA", nargs="+", help="text, or JSONL of prompts and answers"
    )
    names = [name for name in FinetuneSettings.names() if name not in _NOT_FLAGS]
    add_flags(parser, FinetuneSettings, names, defaults=_DEFAULTS)


@_reporting_failure
def run_finetune(args: argparse.Namespace) -> int:
    with relative_to(Path.cwd()):
        values = read_flags(args, FinetuneSettings)
        settings = FinetuneSettings(model=args.model, train_data=args.train_data, **values)
    if not settings.model:
        raise InputError("MODEL is empty. Name a GGUF file or its address on the Hub.")
    settings.check()  # Before the seconds that torch takes to import

    from nawah_lib.stages.lora_probe import results, stage

    metrics = stage.run_finetune(settings).metrics
    for sample in metrics["samples"]:
        say("Prompt: {prompt!r}\n  before: {before!r}\n  after:  {after!r}".format(**sample))
    for sentence in results.loss_verdict(metrics):
        say(sentence)
    say(f"The adapter is {settings.folder / 'adapter.gguf'}")
    return 0
