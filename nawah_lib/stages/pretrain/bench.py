"""Time some steps of the full-size model, for 04_pretrain's `bench`."""

import time
from dataclasses import replace
from typing import Any

import torch

from nawah_lib.pretrain.logs import describe_method
from nawah_lib.pretrain.method import Method
from nawah_lib.runs.display import Progress, duration, say
from nawah_lib.runs.machine import GIB, peak_memory_gib
from nawah_lib.stages.pretrain.data import load_data
from nawah_lib.stages.pretrain.job import make_job
from nawah_lib.stages.pretrain.settings import PretrainSettings
from nawah_lib.training import world
from nawah_lib.training.devices import wait_for
from nawah_lib.training.loop import Stepper

_FULL_RUN_TOKENS = 10**10


def measure(settings: PretrainSettings, method: Method) -> dict[str, Any]:
    """Run `settings.bench` steps in every process, and return the row of `bench.csv`."""
    data, steps = load_data(settings), settings.bench
    whole = {"sampled_softmax_fraction": 0.0, "short_sequence_fraction": 0.0}
    recipe = replace(settings.chosen_recipe, warmup_steps=0).with_options(whole)
    # With a schedule this long, the timed steps all come before the masks thin out.
    job = make_job(settings, data, 2 * steps + 2, recipe, method)
    job.model.train()
    with Stepper(job) as stepper:
        each = stepper.forecast(warmup=1 + job.compiled)
        if world.rank() == 0:
            describe_method(job)
            say(
                f"Timing {steps:,} steps of {settings.chunks_per_step} × {settings.seq_len:,} "
                f"masked tokens, with {'the bins' if data.tokenizer_dir else 'generated ids'}, "
                f"will take about {duration(each * steps)}."
            )
        with Progress("Bench", steps, "steps") as progress:
            started = time.perf_counter()
            for step in range(steps):
                stepper.run(step)
                if world.rank() == 0:
                    progress.advance()
            wait_for(job.device)
            seconds = time.perf_counter() - started
    speed = steps * settings.chunks_per_step * settings.seq_len / seconds
    on_gpu = job.device.type == "cuda"
    return {
        "tokens_per_second": speed,
        "peak_memory_gib": torch.cuda.max_memory_allocated() / GIB if on_gpu else peak_memory_gib(),
        "parameters": job.network.num_parameters(),
        "hours_for_10b_tokens": _FULL_RUN_TOKENS / speed / 3600,
        "steps": steps,
        "seconds": seconds,
        **{name: getattr(settings, name) for name in ("recipe", "seq_len", "chunks_per_step")},
        "micro_batch": job.micro_batch,
        "processes": world.size(),
        "device": torch.cuda.get_device_name() if on_gpu else "cpu",
        "precision": "bf16" if job.bf16 else "fp32",
        "compiled": job.compiled,
        "forward": "tuned" if job.fused else "own",
        "ids": "bins" if data.tokenizer_dir else "generated",
    }
