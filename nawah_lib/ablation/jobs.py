"""An arm's job: build it, identify its code by a dry step, and time it against the others."""

import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from nawah_lib.ablation.causal import CausalJob, build_decoder
from nawah_lib.ablation.design import Design
from nawah_lib.ablation.text import Prefix
from nawah_lib.pretrain.data import ChunkStream, Data
from nawah_lib.pretrain.job import PretrainJob
from nawah_lib.pretrain.memory import Memory
from nawah_lib.pretrain.method import Method
from nawah_lib.pretrain.model import build_model
from nawah_lib.training.devices import choose_device, has_bf16, seeded, wait_for
from nawah_lib.training.dry_step import dry_step, with_fixed_weights
from nawah_lib.training.job import Job
from nawah_lib.training.loop import Stepper

_MICRO_BATCH_TOKENS = {"cpu": 4096, "cuda": 32_768}
_DRY_CHUNKS, _DRY_LENGTH, _DRY_TOKENS = 2, 32, 4096
_STEPS_IN_A_ROW = 8


def make_job(
    design: Design, data: Data, model: str, arm: str, seed: int, steps: int, dry: bool = False
) -> PretrainJob | CausalJob:
    """Return one arm's job. A seed gives all arms the same backbone, order of text and masks.

    A `dry` job has fixed weights and small tables, and runs on the CPU in float32.
    """
    recipe, chunks, length = design.recipe(model, arm), data.chunks_per_step, data.stream.length
    device, config = choose_device("cpu" if dry else design.device), design.memory(model, arm)
    config = replace(config, table_rows=1) if dry else config
    most = max(1, _MICRO_BATCH_TOKENS[device.type] // length)
    mixed = not dry and (model == "causal" or device.type == "cuda" or recipe.cpu_bf16)
    options: dict[str, Any] = {
        "micro_batch": max(size for size in range(1, most + 1) if chunks % size == 0),
        "bf16": mixed and has_bf16(device),
        "memory": None if arm == "none" else Memory(config, edit=design.arm(arm).apply_edit),
        **{"seed": seed, "device": device},
    }
    shape = data.vocabulary, design.hidden_size, design.num_layers, length
    build = partial(build_model, *shape, dropout=recipe.dropout)
    build = partial(build_decoder, *shape) if model == "causal" else build
    with seeded(seed):
        network = with_fixed_weights(build) if dry else build()
        if model == "causal":
            return CausalJob(network, data, recipe, steps, **options)
        return PretrainJob(network, data, recipe, Method(), steps, **options)


def dry_steps(design: Design, data: Data) -> dict[str, Any]:
    """Take a dry step of each model with the full memory, and with each of the user's arms.

    The controls run part of the same code. A faulty arm fails here, before any run.
    """
    sources = {
        name: Prefix(tokens, min(len(tokens), _DRY_TOKENS))
        for name, tokens in data.stream.sources.items()
    }
    stream = ChunkStream(sources, min(data.stream.length, _DRY_LENGTH))
    small = replace(data, stream=stream, chunks_per_step=min(data.chunks_per_step, _DRY_CHUNKS))

    def build(model: str, arm: str) -> Any:
        job: Any = make_job(design, small, model, arm, seed=0, steps=10, dry=True)
        # With tables of zeros, neither the hash nor the gate would show in the loss.
        np.random.default_rng(0).random(out=job.memory.store.tables, dtype=np.float32)
        return job

    return {
        f"{part} ({model}, {arm})": value
        for model, arm in product(design.models, ["full", *design.arms])
        for part, value in dry_step(partial(build, model, arm)).items()
    }


def step_seconds(jobs: Mapping[str, Job], steps: list[int]) -> dict[str, list[float]]:
    """Time `steps` of each job, in turns, so that a busy machine slows all of them alike.

    The jobs first take the last and the first of these steps untimed, which compiles what they
    need. They are left partly trained. Where steps are read ahead, as on a GPU, that works only in
    their order, so each time is the mean of a few steps in a row, after one that is not timed.
    """
    seconds: dict[str, list[float]] = {name: [] for name in jobs}
    with ExitStack() as stack:
        steppers = {name: stack.enter_context(Stepper(job)) for name, job in jobs.items()}
        for step in [steps[-1], steps[0], *steps]:
            for name, stepper in steppers.items():
                stepper.job.model.train()
                timed, last = range(step, step + 1), stepper.job.steps
                if stepper.reads_ahead and last > 1:
                    first = max(0, min(step, last - 1 - _STEPS_IN_A_ROW))
                    stepper.run(first)
                    wait_for(stepper.job.device)
                    timed = range(first + 1, min(last, first + 1 + _STEPS_IN_A_ROW))
                started = time.perf_counter()
                for one in timed:
                    stepper.run(one)
                wait_for(stepper.job.device)
                seconds[name].append((time.perf_counter() - started) / len(timed))
    return {name: times[2:] for name, times in seconds.items()}
