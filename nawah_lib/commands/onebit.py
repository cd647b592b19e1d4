"""The commands for GGUF models: convert, adapter, probe, finetune and chat."""

import argparse
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any

from nawah_lib.commands.options import add_flags, read_flags
from nawah_lib.onebit import CONVERTED_TYPES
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
        "train_data",
        metavar="DATA",
        nargs="+",
        help="text, or chats: messages, ShareGPT, Alpaca and their kin",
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


def add_convert_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a llama, qwen2 or qwen3 model: its folder, or its Hub name"
    )
    parser.add_argument("-o", "--output", required=True, help="the GGUF file to write")
    parser.add_argument(
        "--type",
        type=str.upper,
        choices=CONVERTED_TYPES,
        default="Q8_0",
        help="of the matrices (default: Q8_0); for a K-quant, run llama-quantize on an F16 file",
    )
    parser.add_argument("--force", action="store_true", help="replace a file of that name")


def run_convert(args: argparse.Namespace) -> int:
    from nawah_lib.onebit.convert import convert_model

    file = convert_model(args.model, args.output, args.type, force=args.force)
    shares = ", ".join(f"{share:.1%} {kind}" for kind, share in file.shares.items())
    say(f"Wrote {args.output}: {file.path.stat().st_size / 2**20:,.0f} MiB; weights: {shares}.")
    return 0


def add_chat_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=_MODEL)
    parser.add_argument("--adapter", help="a LoRA GGUF file to apply")
    parser.add_argument("--system", help="the system prompt (default: the template's own)")
    parser.add_argument(
        "--separate", action="store_true", help="answer each line alone, not as one conversation"
    )
    parser.add_argument(
        "--new-tokens", type=int, default=512, help="the most tokens in a reply (default: 512)"
    )
    parser.add_argument(
        "--temperature", type=float, default=0.0, help="of sampling (default: 0, the likeliest)"
    )
    parser.add_argument("--seed", type=int, default=1234, help="of sampling (default: 1234)")
    add_flags(parser, FinetuneSettings, ["chat_template", "precision", "device"])


def run_chat(args: argparse.Namespace) -> int:
    from nawah_lib.onebit.chat import Chat

    names = ("system", "new_tokens", "temperature", "seed")
    options = {name: getattr(args, name) for name in names}
    flags = read_flags(args, FinetuneSettings)
    options |= {k: flags[k] for k in ("chat_template", "precision", "device") if k in flags}
    chat = Chat(args.model, args.adapter, **options)
    for message in _messages():
        if args.separate or message == "/new":
            chat.restart()
        if message == "/new":
            continue
        for piece in chat.stream(message):
            print(piece, end="", flush=True)
        print(flush=True)
    return 0


def _messages() -> Iterator[str]:
    """Yield the lines of standard input that are not blank."""
    if sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  Gives `input` its editing keys and history.
        print("Type /new for a new conversation, and Ctrl-D to end.", file=sys.stderr)
    with suppress(EOFError):
        while True:
            if line := input("> " if sys.stdin.isatty() else "").removeprefix("\ufeff").strip():
                yield line
