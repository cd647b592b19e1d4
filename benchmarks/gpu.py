"""Time both recipes at the `full` shape on one GPU, beside Trainer, and then run the CUDA tests.

It is meant to end within ten minutes. Each side runs in a process of its own, and they compile at
the same time but take the GPU in turns. `--rehearse` tries this script on a CPU, at a toy size.
"""

import argparse
import multiprocessing
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.harness import RESULTS, Row, apart, report

FULL = {"seq_len": 2048, "chunks_per_step": 128, "micro_batch": 16, "device": "cuda"}
TOY = {"seq_len": 64, "chunks_per_step": 4, "micro_batch": 2, "device": "cpu"}
UNTIMED, STEPS = 3, 20
HOUR = 10**10 / 3600  # Tokens a second


def ours(recipe, shape, turn):
    from nawah_lib.stages.pretrain.bench import measure
    from nawah_lib.stages.pretrain.settings import PretrainSettings

    with tempfile.TemporaryDirectory() as folder:
        settings = PretrainSettings(run_dir=folder, recipe=recipe, bench=1, **shape)
        measure(settings)  # It fills the compiler's cache.
        with turn:
            row = measure(settings.replace(bench=STEPS))
    return row["tokens_per_second"], row["device"]


def trainer(shape, turn):
    from benchmarks.baseline import VOCABULARY, train_baseline

    chunks = np.random.default_rng(0).integers(5, VOCABULARY, (1024, shape["seq_len"]))
    on_gpu = shape["device"] == "cuda"
    options = {"compiled": on_gpu, "on_gpu": on_gpu, "micro_batch": shape["micro_batch"]}
    train_baseline(chunks, 1000, shape["chunks_per_step"], stop_after=UNTIMED, **options)
    with turn:
        _, seconds = train_baseline(
            chunks, 1000, shape["chunks_per_step"], stop_after=UNTIMED + STEPS, **options
        )
    return shape["chunks_per_step"] * shape["seq_len"] / np.median(seconds[UNTIMED:])


class Turn:
    """Waits until all sides have compiled, and then lets one of them run at a time."""

    def __init__(self, manager, sides):
        self.ready, self.lock = manager.Barrier(sides, timeout=300), manager.Lock()

    def __enter__(self):
        self.ready.wait()
        self.lock.acquire()

    def __exit__(self, *_):
        self.lock.release()


def measure(shape):
    with multiprocessing.Manager() as manager, ThreadPoolExecutor(3) as pool:
        turn = Turn(manager, 3)
        peer = pool.submit(apart, trainer, shape, turn)
        runs = {name: pool.submit(apart, ours, name, shape, turn) for name in ("reference", "fast")}
    rows, against = [], "reference recipe in Trainer, bf16, compiled"
    for recipe, run in runs.items():
        (speed, device), name = run.result(), f"GPU: pretraining with `{recipe}` at the full shape"
        method = (
            f"One {device}; {STEPS} steps of {shape['chunks_per_step']} × {shape['seq_len']:,} "
            "generated ids, with whole chunks and the full softmax, without compile time."
        )
        rows += [
            Row(name, "tokens/s", speed, against, peer.result(), method, at_least=2.5),
            Row(name, "tokens/s", speed, "10B tokens in an hour", HOUR, method, at_least=1),
        ]
    return rows


def has_gpu():
    from nawah_lib.training.devices import choose_device

    return choose_device().type == "cuda"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="on a CPU; it writes no result")
    parser.add_argument("--data", help="not used: the ids are generated")
    if parser.parse_args().rehearse:
        print(*measure(TOY), sep="\n")
        return 0
    if not apart(has_gpu):
        print("There is no GPU here, so there is nothing to measure.")
        return 0
    try:
        report("gpu", measure(FULL))
    finally:
        tests = [sys.executable, "-m", "pytest", "-q", "-m", "cuda", "--numprocesses", "4"]
        status = subprocess.run(tests, cwd=RESULTS.parents[1], check=False).returncode
    return status


if __name__ == "__main__":
    sys.exit(main())
