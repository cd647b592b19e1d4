"""The `nawah` command. It imports a command's module only when that command is chosen."""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence

# Command -> (its module in nawah_lib, its line of help). The module defines
# `add_<command>_arguments(parser)` and `run_<command>(args) -> exit status`.
COMMANDS = {
    "run": ("commands.runs", "run notebooks and write the run's report"),
    "status": ("commands.runs", "show which stages are done, stale or missing, and why"),
    "report": ("commands.runs", "write the HTML page of a run, of several or of a notebook"),
    "figures": ("commands.runs", "save a run's figures as SVG or PDF"),
    "init": ("commands.runs", "copy the notebooks and params into a folder"),
    "pretrain": ("commands.pretrain", "pretrain or bench the BERT, also under torchrun"),
    "evaluate": ("commands.evaluate", "score an encoder on labelled tasks, or on held-out text"),
    "predict": ("commands.ship", "label a file with a saved or exported classifier"),
    "export": ("commands.ship", "write a classifier or an encoder as ONNX, to run without torch"),
    "sweep": ("commands.experiments", "pretrain over several values and seeds, and compare"),
    "compare": ("commands.experiments", "compare a plain tokenizer with an aligned one"),
    "split": ("commands.shards", "split a Megatron .bin/.idx pair into shards"),
    "merge": ("commands.shards", "join Megatron datasets into one"),
    "verify": ("commands.shards", "check Megatron datasets"),
    "show": ("commands.shards", "print one document of a Megatron dataset as text"),
    "probe": ("commands.onebit", "show that gradients reach a LoRA pair through a 1-bit model"),
    "adapter": ("commands.onebit", "make a LoRA adapter for a GGUF model"),
    "finetune": ("commands.onebit", "fine-tune a LoRA adapter through a quantised GGUF model"),
    "chat": ("commands.onebit", "talk to a GGUF model, with or without an adapter"),
    "convert": ("commands.onebit", "write a safetensors model as a GGUF file"),
    "tables": ("commands.tables", "build the aligned tokenizers and their five tables"),
    "tokenizers": ("commands.tables", "score any tokenizers side by side, on any text"),
}


class _Version(argparse.Action):
    """Like argparse's own, but looks the version up only when asked: that takes 30 ms."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(f"nawah {version('nawah')}")
        parser.exit()


def _parser(chosen: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="nawah",
        description="From Arabic and English text to tokenizers, token bins and small models.",
        epilog="`nawah COMMAND --help` lists a command's options. "
        "Exit status: 0, 1 for a failure, 2 for wrong usage.",
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, (module_name, summary) in COMMANDS.items():
        command = commands.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            allow_abbrev=False,
        )
        if name == chosen:
            module = importlib.import_module(f"nawah_lib.{module_name}")
            getattr(module, f"add_{name}_arguments")(command)
            command.set_defaults(run_command=getattr(module, f"run_{name}"))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command. A user's mistake prints one message and returns 1; wrong usage exits 2."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")  # A run must not end over an α or a ×.
    # jsonschema, which nbformat imports, would take a second to load this optional grammar of IRIs.
    sys.modules.setdefault("rfc3987_syntax", None)  # type: ignore[arg-type]
    arguments = list(sys.argv[1:] if argv is None else argv)
    args = _parser(arguments[0] if arguments else None).parse_args(arguments)

    from nawah_lib.runs.addresses import redact
    from nawah_lib.runs.errors import RESUMES, InputError, Stopped
    from nawah_lib.runs.machine import require_supported_system

    try:
        require_supported_system()
        return args.run_command(args)
    except BrokenPipeError:
        # The reader has gone (`| head`). Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (InputError, OSError) as error:
        print(f"nawah: error: {redact(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt as stop:
        print(f"nawah: {stop if isinstance(stop, Stopped) else RESUMES}", file=sys.stderr)
        return 130
