"""Time training steps of the whole model, and say what 10B tokens would take."""

import time
from dataclasses import replace
from typing import Any

import torch

from nawah_lib.pretrain.job import PretrainJob
from nawah_lib.pretrain.logs import describe_method
from nawah_lib.pretrain.method import Method
from nawah_lib.runs.csvfile import write_csv
from nawah_lib.runs.display import Progress, duration, say
from nawah_lib.runs.machine import GIB, peak_memory_gib
from nawah_lib.runs.publish import publishing_file
from nawah_lib.stages.pretrain.data import bench_data
from nawah_lib.stages.pretrain.job import make_job
from nawah_lib.stages.pretrain.settings import REFERENCE_HINT, PretrainSettings
from nawah_lib.training import world
from nawah_lib.training.devices import wait_for
from nawah_lib.training.loop import Stepper

FULL_RUN_TOKENS = 10**10


def _time_steps(job: PretrainJob, steps: int, speak: bool) -> float:
    job.model.train()
    if speak:
        say(f"Trying one micro-batch of {job.micro_batch} × {job.data.stream.length:,} tokens.")
    with Stepper(job) as stepper:
        if job.compiled:
            stepper.dry_run()
        started = time.perf_counter()
        batches = stepper.dry_run()  # Untimed as well: it builds the kernels for these shapes.
        each = time.perf_counter() - started
        if speak:
            say(
                f"The first micro-batch took {duration(each)}, so {steps:,} steps of {batches} "
                f"will take about {duration(each * batches * steps)}."
            )
        with Progress("Bench", steps * batches, "micro-batches") as progress:
            started = time.perf_counter()
            for step in range(steps):
                stepper.run(step, progress.advance if speak else None)
            wait_for(job.device)
            return time.perf_counter() - started


def measure(settings: PretrainSettings, method: Method | None = None) -> dict[str, Any]:
    """Run `settings.bench` steps in every process, and return the row of `bench.csv`."""
    speak = world.rank() == 0
    data, why = bench_data(settings)
    if why and speak:
        say(f"Using generated ids, because {why}.")
    whole = {"sampled_softmax_fraction": 0.0, "short_sequence_fraction": 0.0}
    recipe = replace(settings.chosen_recipe, warmup_steps=0).with_options(whole)
    if recipe.text_weight and speak:
        say("A bench times the masked chunks of a step, and leaves out its short texts.")
    # With a schedule this long, the timed steps all come before the masks thin out.
    job = make_job(settings, data, 2 * settings.bench + 2, recipe, method)
    if speak:
        describe_method(job)
    seconds = _time_steps(job, settings.bench, speak)
    speed = settings.bench * settings.chunks_per_step * settings.seq_len / seconds
    on_gpu = job.device.type == "cuda"
    return {
        "tokens_per_second": speed,
        "peak_memory_gib": torch.cuda.max_memory_allocated() / GIB if on_gpu else peak_memory_gib(),
        "parameters": job.network.num_parameters(),
        "hours_for_10b_tokens": FULL_RUN_TOKENS / speed / 3600,
        "steps": settings.bench,
        "seconds": seconds,
        "recipe": settings.recipe,
        "seq_len": settings.seq_len,
        "chunks_per_step": settings.chunks_per_step,
        "micro_batch": job.micro_batch,
        "processes": world.size(),
        "device": torch.cuda.get_device_name() if on_gpu else "cpu",
        "precision": "bf16" if job.bf16 else "fp32",
        "compiled": job.compiled,
        "forward": "tuned" if job.fused else "own",
        "ids": "generated" if why else "bins",
    }


def report(settings: PretrainSettings, row: dict[str, Any]) -> None:
    """Write `bench.csv`, and print its figures."""
    with publishing_file(settings.folder / "bench.csv") as partial:
        write_csv(partial, [row])
    each = " a process" if row["processes"] > 1 else ""
    say(
        f"{row['steps']:,} steps of {row['chunks_per_step']} × {row['seq_len']:,} tokens, "
        f"{row['parameters']:,} parameters, recipe {row['recipe']}, "
        f"{row['precision']} on {row['device']}:"
    )
    say(f"  {row['tokens_per_second']:,.0f} tokens/s")
    say(f"  peak memory {row['peak_memory_gib']:.2f} GiB{each}")
    say(f"  10B tokens would take {duration(3600 * row['hours_for_10b_tokens'])} at this shape")
    if settings.profile != "full":
        say(REFERENCE_HINT)
    else:
        say("With nothing else changed, --profile full is the reference recipe and its shape.")
