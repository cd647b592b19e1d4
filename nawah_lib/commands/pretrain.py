"""`nawah pretrain`: the work of 04_pretrain without its notebook, also under torchrun."""

import argparse
import os

from nawah_lib.commands.runs import add_request_arguments, read_request
from nawah_lib.pipeline.project import shown
from nawah_lib.pipeline.runner import Request, run_in_process
from nawah_lib.runs.display import say
from nawah_lib.stages.pretrain.settings import PretrainSettings
from nawah_lib.stages.pretrain.stage import conclusion

_FLAGS = {
    "bench": "time this many steps, and train nothing",
    "recipe": "fast or reference",
    "micro_batch": "chunks in one forward pass",
    "grad_accum": "micro-batches in a step",
    "chunks_per_step": "chunks in a step, over all processes",
    "seq_len": "tokens in a chunk",
    "max_steps": "steps to train; 0 is one pass",
    "max_minutes": "fit the schedule into this much training time",
    "save_steps": "steps between checkpoints",
    "holdout_chunks": "chunks that are never trained on",
    "share": "the first language's share, or a map",
    "bins": "a map from language to bins, such as '{ar: ar.bin, en: en.bin}'",
    "tokenizer_dir": "the tokenizer that made the bins",
    "tasks": "labelled files to score the model on; '[]' for none",
    "device": "auto, cpu, cuda or cuda:N",
    "nproc": "processes on this machine, when not under torchrun",
    "seed": "orders the chunks, and draws the weights and masks",
}


def add_pretrain_arguments(parser: argparse.ArgumentParser) -> None:
    """Describe `nawah pretrain`. Each flag is short for `-p` with the notebook's parameter."""
    for name, text in _FLAGS.items():
        flag, number = f"--{name.replace('_', '-')}", PretrainSettings.model_fields[name].annotation
        kind = int if number is int else float if number is float else str
        parser.add_argument(flag, type=kind, metavar="VALUE" if kind is str else "N", help=text)
    add_request_arguments(parser)


def run_pretrain(args: argparse.Namespace) -> int:
    """Train or bench. Under torchrun the first process leads, and the others follow it."""
    given = {name: getattr(args, name) for name in _FLAGS}
    args.parameters += [(name, str(value)) for name, value in given.items() if value is not None]
    request = read_request(args, [PretrainSettings.stage])
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        _lead(request)
        return 0
    from nawah_lib.stages.pretrain.launch import dismiss, follow
    from nawah_lib.training import world

    with world.joined():
        if world.rank():
            follow()
        else:
            _lead(request)
            dismiss()
    return 0


def _lead(request: Request) -> None:
    manifest = run_in_process(request)
    if not manifest.settings["bench"]:
        say(f"{conclusion(manifest)}\nModel: {shown(manifest.folder / 'model')}")
