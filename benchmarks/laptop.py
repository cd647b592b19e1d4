"""A plain processor and a busy one: the kernels, a float32 step, and training beside other work.

AVX-512 is turned off for every side, so the rows are those of a machine with AVX2 alone.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from statistics import median

from benchmarks import step
from benchmarks.harness import ONLY_AVX2, Row, apart, report
from nawah_lib.runs.machine import cores

ROUNDS = 9


def in_turns(*functions: Callable[[], object]) -> list[float]:
    """Return each function's median milliseconds, after a first call."""
    import torch

    from nawah_lib.training.devices import tune

    tune(torch.device("cpu"))
    times: list[list[float]] = [[] for _ in functions]
    for _ in range(1 + ROUNDS):
        for function, own in zip(functions, times, strict=True):
            started = time.perf_counter()
            function()
            own.append(1000 * (time.perf_counter() - started))
    return [median(own[1:]) for own in times]


def attention_times(batch: int, length: int) -> list[float]:
    import torch

    from nawah_lib.pretrain import attention

    assert attention.native_kernel(torch.float32), "the kernel needs a C compiler"
    inputs = [one.requires_grad_() for one in torch.randn(3, batch, length, 2, 64)]

    def both_ways(attend: Callable[..., torch.Tensor]) -> None:
        torch.autograd.grad(attend(*inputs, 0.0), inputs, inputs[0].detach())

    return in_turns(
        *(partial(both_ways, f) for f in (attention.attend, attention._torch_attention))
    )


def one_bit_times() -> list[float]:
    import torch

    from nawah_lib.onebit import pack_linear, q1

    layer = pack_linear(torch.randn(6144, 2048).numpy())
    dense, values = q1.expand(layer.packed), torch.randn(256, 2048)
    return in_turns(
        lambda: layer.multiply(layer.multiply(values, False), True),
        lambda: values @ dense.T @ dense,
    )


def kernel_rows() -> list[Row]:
    method, rows = f"Forward and backward in float32; median of {ROUNDS}, in turns.", []
    for batch, length in ((2, 2048), (32, 128)):
        ours, theirs = apart(attention_times, batch, length)
        name = f"AVX2: attention over {batch} × {length:,} tokens"
        rows.append(Row(name, "ms", ours, "torch's flash kernel", theirs, method, at_most=1))
    ours, theirs = apart(one_bit_times)
    name = "AVX2: 256 tokens through a Q1_0 matrix of 6,144 × 2,048"
    return [*rows, Row(name, "ms", ours, "torch on dense weights", theirs, method, at_most=1)]


def step_rows() -> list[Row]:
    without = "Trainer without dropout, fp32"
    runs = step.best_of_two(
        {
            "ours": (step.fast, step.LONG, "fp32"),
            without: (step.baseline, step.LONG, False, 0.0),
            f"{without}, compiled": (step.baseline, step.LONG, True, 0.0),
        }
    )
    ours, name = runs.pop("ours"), "AVX2: float32 pretraining at length 2,048"
    runs = {"reference recipe in Trainer, fp32": apart(step.baseline, step.LONG, False)} | runs
    method = f"{step.IN_TURNS} The reference recipe has one round, and it alone has dropout."
    speed, targets = ours[step.SPEED], {without: 1.6}
    rows = [
        Row(name, "tokens/s", speed, against, run[step.SPEED], method, targets.get(against))
        for against, run in runs.items()
    ]
    name, against = "AVX2: useful arithmetic of that step", "matrix-multiplication peak, fp32"
    useful, peak = speed * step.FLOP_PER_TOKEN / 1e9, apart(step.matrix_peak, "fp32")
    rows.append(Row(name, "GFLOP/s", useful, against, peak, step.USEFUL, at_least=0.7))
    return rows + step.profile_rows("AVX2: length 2,048", ours)


def training_speed(threads: int) -> float:
    import torch

    from nawah_lib.stages.pretrain.data import load_data
    from nawah_lib.stages.pretrain.job import make_job
    from nawah_lib.stages.pretrain.settings import PretrainSettings
    from nawah_lib.training.loop import train

    torch.set_num_threads(threads)
    with tempfile.TemporaryDirectory() as folder:
        settings = PretrainSettings(run_dir=folder, bench=1, precision="fp32", device="cpu")
        seconds = [r[3] for r in train(make_job(settings, load_data(settings), 14)).steps]
    return 12 * settings.chunks_per_step * settings.seq_len / (seconds[-1] - seconds[1])


def busy_rows() -> list[Row]:
    alone = apart(training_speed, 1)
    idle = apart(training_speed, cores())
    loops = [
        subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(cores() - 1)
    ]
    try:
        busy = apart(training_speed, cores())
    finally:
        for loop in loops:
            loop.kill()
    method = "12 steps of `fast` at 32 × 128 tokens. Endless loops keep all cores but one busy."
    against = "one thread alone"
    return [
        Row(
            "Training beside a busy process",
            "tokens/s",
            busy,
            against,
            alone,
            method,
            at_least=0.85,
        ),
        Row("Training on idle cores", "tokens/s", idle, against, alone, method),
    ]


PARTS: dict[str, Callable[[], list[Row]]] = {
    "kernels": kernel_rows,
    "step": step_rows,
    "short": partial(step.short_rows, "fp32", "AVX2"),
    "busy": busy_rows,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--data", help="not used: the ids are generated")
    os.environ |= ONLY_AVX2
    for part in parser.parse_args().only:
        report(f"laptop_{part}", PARTS[part]())
