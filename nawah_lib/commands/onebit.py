"""`nawah probe`, `nawah adapter` and `nawah finetune`."""

import argparse
import sys
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

from nawah_lib.runs.display import say
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import relative_to
from nawah_lib.stages.lora_probe.settings import MICRO_BATCH, PROBE_TEXT, FinetuneSettings

_MODEL = "a qwen35 or qwen3 GGUF file, or its Hub address: hf://owner/repository/file.gguf"
_TARGETS = "tensors by name (blk.0.ffn_up.weight), kind (attn_q) or pattern (blk.6?.*), or all"
# `nawah finetune`'s options: the settings check their values, and supply most defaults.
_OPTIONS = {
    "run_dir": "results go into its folder finetune",
    "adapter": "go on from this adapter, whose pairs then set targets, rank and alpha",
    "valid_data": "held-out files, in place of a part of DATA",
    "targets": _TARGETS,
    "rank": "the rank of each pair",
    "alpha": "an update is scaled by alpha / rank (default: twice the rank)",
    "steps": "optimiser steps",
    "learning_rate": "the peak learning rate (default: 2e-4)",
    "seq_len": "tokens in a sequence",
    "micro_batch": "sequences in a forward pass",
    "grad_accum": "forward passes in a step",
    "holdout_tokens": "about how many tokens to hold out; 0 for none",
    "max_tokens": "read no more of the data than this",
    "eval_steps": "steps between held-out losses",
    "save_steps": "steps between checkpoints",
    "prompts": "generate from these before and after (default: held-out openings)",
    "new_tokens": "tokens to generate for each prompt; 0 for none",
    "prompt_key": "the field that holds a prompt",
    "answer_key": "the field that holds its answer",
    "chat_template": "put prompts into the model's chat template, if it has one",
    "text_key": "the field that holds plain text",
    "text_unit": "a document of a .txt file is a line, a block or the file",
    "encoding": "for files that are not Unicode",
    "file_format": "jsonl, json, parquet, csv, tsv or text",
    "on_error": "fail at a bad record, or skip it",
    "max_document_mb": "the largest document that is read",
    "device": "cpu, cuda or cuda:N",
    "seed": "for the adapter's start, the hold-out and the order",
}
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
    parser.add_argument("--text", default=PROBE_TEXT, help="the text to predict")
    parser.add_argument(
        "--context", type=int, default=MICRO_BATCH, help="tokens to predict: 8 or a multiple"
    )
    parser.add_argument(
        "--any-model",
        action="store_true",
        help="admit qwen3, any number of blocks, and any target in a block of the mode's kind",
    )
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")


@_reporting_failure
def run_probe(args: argparse.Namespace) -> int:
    from nawah_lib.onebit import probe

    options = {name: getattr(args, name) for name in ("text", "context", "any_model", "device")}
    probe.run_probe(args.model, args.adapter, args.mode, args.target, show=say, **options)
    return 0


def add_adapter_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=_MODEL)
    parser.add_argument("path", metavar="ADAPTER", help="the GGUF file to write")
    parser.add_argument("targets", metavar="TARGET", nargs="+", help=_TARGETS)
    parser.add_argument("--rank", type=int, default=8, help="the rank of each pair (default: 8)")
    parser.add_argument("--alpha", type=float, help=_OPTIONS["alpha"])
    parser.add_argument("--seed", type=int, default=1234, help="for A's random start")
    parser.add_argument("--force", action="store_true", help="replace an adapter of that name")


@_reporting_failure
def run_adapter(args: argparse.Namespace) -> int:
    from nawah_lib.onebit.adapter import create_adapter

    options = {name: getattr(args, name) for name in ("rank", "alpha", "seed", "force")}
    pairs = create_adapter(args.model, args.path, args.targets, **options).pairs
    size = sum(half.numel() for pair in pairs.values() for half in pair)
    say(f"Wrote {args.path}: {len(pairs):,} pairs of rank {args.rank}, {size:,} parameters.")
    return 0


def add_finetune_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=_MODEL)
    parser.add_argument(
        "train_data", metavar="DATA", nargs="+", help="text, or JSONL of prompts and answers"
    )
    for name, meaning in _OPTIONS.items():
        default = _DEFAULTS.get(name, FinetuneSettings.model_fields[name].default)
        how: dict[str, Any] = {"default": default}
        if isinstance(default, bool):
            how["action"] = argparse.BooleanOptionalAction
        elif isinstance(default, list):
            how["nargs"] = "+"
        elif not isinstance(default, str):
            how["type"] = int if isinstance(default, int) else float
        shown = f" (default: {default[0] if 'nargs' in how else default})" if default else ""
        parser.add_argument(f"--{name.replace('_', '-')}", help=meaning + shown, **how)
    parser.add_argument("--force", action="store_true", help="replace another run's results")


@_reporting_failure
def run_finetune(args: argparse.Namespace) -> int:
    names = ("model", "train_data", "force", *_OPTIONS)
    with relative_to(Path.cwd()):
        settings = FinetuneSettings(**{name: getattr(args, name) for name in names})
    if not settings.model:
        raise InputError("MODEL is empty. Name a GGUF file or its address on the Hub.")
    settings.check()  # Before the seconds that torch takes to import

    from nawah_lib.stages.lora_probe import stage

    metrics = stage.run_finetune(settings).metrics
    for sample in metrics["samples"]:
        say("Prompt: {prompt!r}\n  before: {before!r}\n  after:  {after!r}".format(**sample))
    if metrics["held_out_loss_after"] is not None:
        before, after = metrics["held_out_loss_before"], metrics["held_out_loss_after"]
        say(f"Held-out loss: {before:.4f} before, {after:.4f} after.")
    say(f"The adapter is {settings.folder / 'adapter.gguf'}")
    return 0
