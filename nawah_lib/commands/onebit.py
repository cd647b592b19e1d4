"""The commands for GGUF models: convert, adapter, probe, finetune and chat."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path

from nawah_lib import onebit
from nawah_lib.commands.options import add_flags, read_flags
from nawah_lib.runs.addresses import redact
from nawah_lib.runs.display import say
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import relative_to
from nawah_lib.stages.lora_probe.settings import FinetuneSettings, ProbeSettings

_MODEL = "a GGUF file, or its Hub address: hf://owner/repository/file.gguf"
_TARGETS = "tensors by name (blk.0.ffn_up.weight), kind (attn_q) or pattern (blk.6?.*), or all"


def _reporting_failure(command: Callable[[Namespace], int]) -> Callable[[Namespace], int]:
    """End with the two lines that scripts look for, whatever went wrong."""

    def run(args: Namespace) -> int:
        try:
            return command(args)
        except BrokenPipeError:
            raise
        except Exception as error:
            cause = redact(" ".join(str(error).splitlines())) or type(error).__name__
            print(f"FINAL_STATUS=FAIL\nERROR={cause}", file=sys.stderr)
            if not isinstance(error, InputError | OSError | MemoryError):
                raise
            return 1

    return run


def add_probe_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=_MODEL)
    parser.add_argument("adapter", metavar="ADAPTER", help="a LoRA GGUF file, which is only read")
    parser.add_argument("mode", metavar="MODE", help="SSM or ATTENTION")
    usual = "blk.0.ssm_alpha.weight for SSM, blk.11.attn_k.weight for ATTENTION"
    parser.add_argument("target", metavar="TARGET", help=usual)
    add_flags(parser, ProbeSettings, ["text", "context", "device"])
    wider = "admit any architecture, and a matrix of any type in any block of the mode's kind"
    parser.add_argument("--any-model", action="store_true", help=wider)


@_reporting_failure
def run_probe(args: Namespace) -> int:
    options = read_flags(args, ProbeSettings) | {"any_model": args.any_model}
    onebit.run_probe(args.model, args.adapter, args.mode, args.target, show=say, **options)
    return 0


def add_adapter_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=_MODEL)
    parser.add_argument("path", metavar="ADAPTER", help="the GGUF file to write")
    parser.add_argument("targets", metavar="TARGET", nargs="+", help=_TARGETS)
    add_flags(parser, FinetuneSettings, ["rank", "alpha", "seed"])
    parser.add_argument("--force", action="store_true", help="replace an adapter of that name")


@_reporting_failure
def run_adapter(args: Namespace) -> int:
    options = read_flags(args, FinetuneSettings) | {"force": args.force}
    adapter = onebit.create_adapter(args.model, args.path, args.targets, **options)
    say(f"Wrote {args.path}: {len(adapter.pairs):,} pairs.")
    return 0


def add_finetune_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=_MODEL)
    layouts = "text, or chats as messages, ShareGPT or Alpaca"
    parser.add_argument("data", metavar="DATA", nargs="+", help=layouts)
    names = [x for x in FinetuneSettings.names() if x not in ("model", "train_data", "profile")]
    add_flags(parser, FinetuneSettings, names, defaults={"run_dir": "outputs"})


@_reporting_failure
def run_finetune(args: Namespace) -> int:
    if not args.model:
        raise InputError("MODEL is empty. Name a GGUF file or its address on the Hub.")
    with relative_to(Path.cwd()):
        values = read_flags(args, FinetuneSettings)
        settings = FinetuneSettings(model=args.model, train_data=args.data, **values)
    from nawah_lib.stages.lora_probe import results, stage

    say(results.finetune_summary(stage.run_finetune(settings)))
    return 0


def add_convert_arguments(parser: ArgumentParser) -> None:
    source = "a llama, qwen2 or qwen3 model: its folder, or its Hub name"
    parser.add_argument("model", metavar="MODEL", help=source)
    parser.add_argument("-o", "--output", required=True, help="the GGUF file to write")
    kind = "of the matrices (default: Q8_0); for a K-quant, run llama-quantize on an F16 file"
    types = onebit.CONVERTED_TYPES
    parser.add_argument("--type", type=str.upper, choices=types, default="Q8_0", help=kind)
    parser.add_argument("--force", action="store_true", help="replace a file of that name")


def run_convert(args: Namespace) -> int:
    file = onebit.convert_model(args.model, args.output, args.type, force=args.force)
    shares = ", ".join(f"{share:.1%} {kind}" for kind, share in file.shares.items())
    say(f"Wrote {args.output}: {file.path.stat().st_size / 2**20:,.0f} MiB; weights: {shares}.")
    return 0


def add_chat_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=_MODEL)
    add("--adapter", help="a LoRA GGUF file to apply")
    add("--system", help="the system prompt (default: the adapter's, or else the template's)")
    add("--any-base", action="store_true", help="admit an adapter that was made for other weights")
    add("--separate", action="store_true", help="answer each message alone, in no conversation")
    add("--new-tokens", type=int, default=512, help="the most tokens in a reply (default: 512)")
    add("--temperature", type=float, default=0.0, help="of sampling (default: 0, the likeliest)")
    add("--seed", type=int, default=1234, help="of sampling (default: 1234)")
    add_flags(parser, FinetuneSettings, ["chat_template", "precision", "device"])


def run_chat(args: Namespace) -> int:
    names = ("system", "any_base", "new_tokens", "temperature", "seed")
    options = {name: getattr(args, name) for name in names}
    chat = onebit.Chat(args.model, args.adapter, **options, **read_flags(args, FinetuneSettings))
    chat.converse(args.separate)
    return 0
