"""`nawah pretrain`: the work of 04_pretrain without its notebook, also under torchrun."""

import argparse
import os
from dataclasses import replace

from nawah_lib.commands.options import add_flags, read_flags
from nawah_lib.commands.runs import add_request_arguments, read_request
from nawah_lib.pipeline.project import notebook_path, shown
from nawah_lib.pipeline.runner import run_in_process
from nawah_lib.runs.display import say
from nawah_lib.runs.errors import ProtectedError
from nawah_lib.stages.pretrain.notebook import refuse_own_method
from nawah_lib.stages.pretrain.results import conclusion
from nawah_lib.stages.pretrain.settings import PretrainSettings

_FLAGS = (
    *("bench", "recipe", "recipe_options", "learning_rate", "micro_batch", "grad_accum"),
    *("chunks_per_step", "seq_len", "max_steps"),
    *("max_minutes", "save_steps", "holdout_chunks", "share", "bins", "tokenizer_dir", "tasks"),
    *("init_from", "keep_step", "teacher", "pairs", "device", "nproc", "seed"),
)


def add_pretrain_arguments(parser: argparse.ArgumentParser) -> None:
    """Describe `nawah pretrain`. Each flag is short for `-p` with the notebook's parameter."""
    add_flags(parser, PretrainSettings, _FLAGS, show_defaults=False)  # The profile has its own.
    add_request_arguments(parser)


def run_pretrain(args: argparse.Namespace) -> int:
    """Train or bench by the default method. Under torchrun, rank 0 gives the others their work."""
    request = read_request(args, [PretrainSettings.stage])
    request = replace(
        request, parameters={**request.parameters, **read_flags(args, PretrainSettings)}
    )
    refuse_own_method(notebook_path(PretrainSettings.stage))

    def main() -> None:
        try:
            manifest = run_in_process(request)
        except ProtectedError as error:
            hint = "This command has only the default method; `nawah run 04` has the notebook's."
            raise ProtectedError(f"{error} {hint}") from None
        if not manifest.settings["bench"]:
            say(f"{conclusion(manifest)}\nModel: {shown(manifest.folder / 'model')}")

    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        main()
    else:
        from nawah_lib.training.processes import under_torchrun

        under_torchrun(main)
    return 0
