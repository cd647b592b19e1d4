"""`nawah pretrain`: the work of 04_pretrain without its notebook, also under torchrun."""

import argparse
import os
from dataclasses import replace

from nawah_lib.commands.options import add_flags, read_flags
from nawah_lib.commands.runs import add_request_arguments, read_request
from nawah_lib.pipeline.project import shown
from nawah_lib.pipeline.runner import Request, run_in_process
from nawah_lib.runs.display import say
from nawah_lib.stages.pretrain.results import conclusion
from nawah_lib.stages.pretrain.settings import PretrainSettings

_FLAGS = (
    *("bench", "recipe", "recipe_options", "learning_rate", "micro_batch", "grad_accum"),
    *("chunks_per_step", "seq_len", "max_steps"),
    *("max_minutes", "save_steps", "holdout_chunks", "share", "bins", "tokenizer_dir", "tasks"),
    *("init_from", "keep_step", "teacher", "device", "nproc", "seed"),
)


def add_pretrain_arguments(parser: argparse.ArgumentParser) -> None:
    """Describe `nawah pretrain`. Each flag is short for `-p` with the notebook's parameter."""
    add_flags(parser, PretrainSettings, _FLAGS, show_defaults=False)  # The profile has its own.
    add_request_arguments(parser)


def run_pretrain(args: argparse.Namespace) -> int:
    """Train or bench. Under torchrun the first process leads, and the others follow it."""
    request = read_request(args, [PretrainSettings.stage])
    request = replace(
        request, parameters={**request.parameters, **read_flags(args, PretrainSettings)}
    )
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
