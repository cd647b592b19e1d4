"""Time pretraining at the `full` shape on one GPU, beside the reference script's own set-up.

Each side runs in a process of its own. They compile at the same time, and take the GPU in turns.
`--profile` also prints where our steps spend their time, and `--dry-run` tries this script on a
CPU, at a toy size. Trainer needs accelerate. The CUDA tests are `pytest -m cuda`.
"""

import argparse
import multiprocessing
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

import numpy as np

from benchmarks.harness import LIMIT, Row, apart, report

FULL = {"seq_len": 2048, "chunks_per_step": 128, "device": "cuda"}
TOY = {"seq_len": 256, "chunks_per_step": 2, "device": "cpu"}
REFERENCE_MICRO_BATCH = 16
UNTIMED, STEPS, SCHEDULE = 4, 30, 1000
HOUR = 10**10 / 3600  # Tokens a second
# What each of our sides is called, its recipe, and the step of the schedule at which it is timed
SIDES = {
    "`reference`, with its dropout": ("reference", 0),
    "`fast`, on whole chunks": ("fast", 830),
    "`fast`, in the 80% of its steps that split chunks into sequences of 128": ("fast", 0),
}


class Turn:
    """Waits until all sides have compiled, and then lets one of them run at a time."""

    def __init__(self, manager: Any, sides: int) -> None:
        self.ready, self.lock = manager.Barrier(sides, timeout=400), manager.Lock()

    def __enter__(self) -> None:
        self.ready.wait()
        self.lock.acquire()

    def __exit__(self, *_: object) -> None:
        self.lock.release()


def ours(recipe: str, first: int, shape: dict[str, Any], turn: Any, profile: bool) -> float:
    """Return the tokens a second of whole steps, with the reading and masking of their chunks."""
    import torch

    from nawah_lib import PretrainSettings, load_data
    from nawah_lib.stages.pretrain.job import make_job
    from nawah_lib.training.devices import wait_for
    from nawah_lib.training.loop import Stepper

    with tempfile.TemporaryDirectory() as folder:
        settings = PretrainSettings(run_dir=folder, recipe=recipe, bench=STEPS, **shape)
        job = make_job(settings, load_data(settings), SCHEDULE)
    steps = iter(range(first, SCHEDULE))

    def run(count: int) -> float:
        started = time.perf_counter()
        for _ in range(count):
            stepper.run(next(steps))
        wait_for(job.device)
        return (time.perf_counter() - started) / count

    job.model.train()
    with Stepper(job) as stepper:
        run(UNTIMED)
        with turn:
            seconds = run(STEPS)
            if profile:
                with torch.profiler.profile() as profiler:
                    run(UNTIMED)
    if profile:
        print(f"{recipe} at step {first}: {1000 * seconds:.1f} ms a step. In {UNTIMED} steps:")
        order = f"self_{job.device.type}_time_total"
        print(profiler.key_averages().table(order, row_limit=40, max_name_column_width=80))
    return shape["chunks_per_step"] * shape["seq_len"] / seconds


def trainer(shape: dict[str, Any], turn: Any, dropout: float) -> float:
    """Return the baseline's tokens a second."""
    from benchmarks.baseline import VOCABULARY, train_baseline

    chunks = np.random.default_rng(0).integers(5, VOCABULARY, (1024, shape["seq_len"]))
    on_gpu, batch = shape["device"] == "cuda", shape["chunks_per_step"]
    with ExitStack() as stack:
        _, seconds = train_baseline(
            *(chunks, SCHEDULE, batch),
            stop_after=2 * UNTIMED + STEPS,
            compiled=on_gpu,
            on_gpu=on_gpu,
            micro_batch=min(batch, REFERENCE_MICRO_BATCH),
            dropout=dropout,
            on_step=lambda step: step == UNTIMED and stack.enter_context(turn),
        )
    return batch * shape["seq_len"] / float(np.median(seconds[-STEPS:]))


def device_name() -> str:
    """Name the GPU; the empty string if there is none."""
    import torch

    return torch.cuda.get_device_name() if torch.cuda.is_available() else ""


def measure(shape: dict[str, Any], device: str, profile: bool) -> list[Row]:
    """Return a row for each of our sides against each baseline."""
    dropouts = {"Trainer, bf16, compiled": 0.1, "The same without dropout": 0.0}
    count = len(SIDES) + len(dropouts)
    with multiprocessing.Manager() as manager, ThreadPoolExecutor(count) as pool:
        turn = Turn(manager, count)
        theirs = {name: pool.submit(apart, trainer, shape, turn, p) for name, p in dropouts.items()}
        runs = {
            n: pool.submit(apart, ours, *side, shape, turn, profile) for n, side in SIDES.items()
        }
    method = (
        f"One {device}; {STEPS} steps of {shape['chunks_per_step']} × {shape['seq_len']:,} "
        "generated ids with the full softmax, without compile time. The baseline is the reference "
        f"script's set-up: whole chunks, micro-batches of {REFERENCE_MICRO_BATCH}, and its head at "
        "masked positions."
    )
    rows = []
    for side, run in runs.items():
        measured = f"Pretraining on a GPU: {side}", "tokens/s", run.result()
        for name, speed in theirs.items():
            rows.append(
                Row(*measured, name, speed.result(), method, 2.5 if dropouts[name] else None)
            )
        rows.append(Row(*measured, LIMIT, HOUR, method, at_least=1))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dry-run", action="store_true", help="on a CPU; it writes no result")
    parser.add_argument("--profile", action="store_true", help="print the time of each kernel")
    parser.add_argument("--data", help="not used: the ids are generated")
    flags = parser.parse_args()
    if flags.dry_run:
        print(*measure(TOY, "CPU", flags.profile), sep="\n")
    elif device := apart(device_name):
        report("gpu", measure(FULL, device, flags.profile))
    else:
        print("There is no GPU here, so there is nothing to measure.")


if __name__ == "__main__":
    main()
