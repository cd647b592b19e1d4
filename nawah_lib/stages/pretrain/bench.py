"""Time training steps of the whole model, and say what 10B tokens would take."""

import time
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from nawah_lib.pretrain.logs import describe_method
from nawah_lib.pretrain.method import Method
from nawah_lib.runs.code import refuse_redefined
from nawah_lib.runs.csvfile import write_csv
from nawah_lib.runs.display import Progress, duration, say
from nawah_lib.runs.machine import GIB, peak_memory_gib
from nawah_lib.runs.manifest import Manifest
from nawah_lib.runs.publish import publishing_file
from nawah_lib.stages.pretrain.data import load_data
from nawah_lib.stages.pretrain.job import make_job
from nawah_lib.stages.pretrain.launch import workers
from nawah_lib.stages.pretrain.settings import REFERENCE_HINT, PretrainSettings
from nawah_lib.training import world
from nawah_lib.training.devices import wait_for
from nawah_lib.training.loop import Stepper

FULL_RUN_TOKENS = 10**10


def run_bench(settings: PretrainSettings, method: Method) -> Manifest:
    """Write `bench.csv`, and return a manifest that is not saved, with its row as the metrics."""
    settings.require_current()
    refuse_redefined(method.own)
    settings.check()
    with workers(settings, method, partial(measure, settings, method)):
        row = measure(settings, method)
    with publishing_file(settings.folder / "bench.csv") as file:
        write_csv(file, [row])
    say(
        f"{row['parameters']:,} parameters, recipe {row['recipe']}, {row['precision']} on "
        f"{row['device']}: {row['tokens_per_second']:,.0f} tokens/s, and a peak memory of "
        f"{row['peak_memory_gib']:.2f} GiB in a process. 10B tokens would take "
        f"{duration(3600 * row['hours_for_10b_tokens'])}. {REFERENCE_HINT}"
    )
    recorded = settings.recorded()
    return Manifest(settings.folder, settings.stage, recorded, {}, {}, row, row["seconds"])


def measure(settings: PretrainSettings, method: Method | None = None) -> dict[str, Any]:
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
        "hours_for_10b_tokens": FULL_RUN_TOKENS / speed / 3600,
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
