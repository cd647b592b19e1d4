"""Time training steps of the whole model, and say what 10B tokens would take."""

import time
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from nawah_lib.pretrain.data import Data, Vocabulary, make_data, open_bins
from nawah_lib.pretrain.job import MaskedJob
from nawah_lib.pretrain.jobs import make_job
from nawah_lib.pretrain.model import REFERENCE_VOCABULARY
from nawah_lib.pretrain.recipes import choose_recipe
from nawah_lib.pretrain.stream import ChunkStream, TooFewChunksError
from nawah_lib.runs.csvfile import write_csv
from nawah_lib.runs.display import Progress, duration, say
from nawah_lib.runs.machine import GIB, peak_memory_gib
from nawah_lib.runs.manifest import read_manifest
from nawah_lib.stages.pretrain.settings import PretrainSettings
from nawah_lib.training import world
from nawah_lib.training.devices import wait_for
from nawah_lib.training.loop import Stepper

FULL_RUN_TOKENS = 10**10


class GeneratedTokens:
    """Uniform ordinary ids, which cost a step just what real ones do."""

    def __init__(self, count: int) -> None:
        self._count = count

    def __len__(self) -> int:
        return self._count

    def read(self, start: int, count: int) -> NDArray[np.int64]:
        return np.random.default_rng(start).integers(5, REFERENCE_VOCABULARY, count)


def _bench_data(settings: PretrainSettings) -> tuple[Data, str]:
    """Return the data, and why it is generated if it is."""
    chunks, why = settings.bench * settings.chunks_per_step, "there are no bins yet"
    if settings.bins or read_manifest(settings.folder.parent / "02_bins"):
        why = "the bins are too small"
        try:
            data = make_data(settings, open_bins(settings))
            if data.vocabulary.size > REFERENCE_VOCABULARY:
                why = f"the bins have more than {REFERENCE_VOCABULARY:,} ids"
            elif len(data.stream.training) >= chunks:
                return replace(
                    data, vocabulary=replace(data.vocabulary, size=REFERENCE_VOCABULARY)
                ), ""
        except TooFewChunksError:
            pass
    stream = ChunkStream(
        {"generated": GeneratedTokens(chunks * settings.seq_len)}, settings.seq_len
    )
    return Data(stream, Vocabulary(REFERENCE_VOCABULARY)), why


def _time_steps(job: MaskedJob, steps: int, speak: bool) -> float:
    job.model.train()
    if speak:
        say(f"Trying one micro-batch of {job.micro_batch} × {job.settings.seq_len:,} tokens.")
    with Stepper(job) as stepper:
        if job.compiled:
            stepper.rehearse()
        started = time.perf_counter()
        batches = stepper.rehearse()  # Untimed as well: it builds the kernels for these shapes.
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


def measure(settings: PretrainSettings) -> dict[str, Any]:
    """Run `settings.bench` steps in every process, and return the row of `bench.csv`."""
    speak = world.rank() == 0
    data, why = _bench_data(settings)
    if why and speak:
        say(f"Using generated ids, because {why}.")
    recipe = replace(choose_recipe(settings), warmup_steps=0, sampled_share=0.0, short_share=0.0)
    # With a schedule this long, the timed steps all come before the masks thin out.
    job = make_job(settings, data, 2 * settings.bench + 2, recipe)
    seconds = _time_steps(job, settings.bench, speak)
    speed = settings.bench * settings.chunks_per_step * settings.seq_len / seconds
    on_gpu = job.device.type == "cuda"
    return {
        "tokens_per_second": speed,
        "peak_memory_gib": torch.cuda.max_memory_allocated() / GIB if on_gpu else peak_memory_gib(),
        "parameters": job.bert.num_parameters(),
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
        "ids": "generated" if why else "bins",
    }


def report(settings: PretrainSettings, row: dict[str, Any]) -> None:
    """Write `bench.csv`, and print its figures."""
    write_csv(settings.folder / "bench.csv", [row])
    each = " a process" if row["processes"] > 1 else ""
    say(
        f"{row['steps']:,} steps of {row['chunks_per_step']} × {row['seq_len']:,} tokens, "
        f"{row['parameters']:,} parameters, recipe {row['recipe']}, "
        f"{row['precision']} on {row['device']}:"
    )
    say(f"  {row['tokens_per_second']:,.0f} tokens/s")
    say(f"  peak memory {row['peak_memory_gib']:.2f} GiB{each}")
    say(f"  10B tokens would take {duration(3600 * row['hours_for_10b_tokens'])} at this shape")
