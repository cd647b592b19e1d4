"""Speed and memory of a training step, beside transformers' `Trainer`."""

import argparse
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import numpy as np

from benchmarks.harness import LIMIT, Row, apart, report
from nawah_lib.runs.machine import peak_memory_gib

Shape = tuple[int, int]  # Chunks in a step, and their length
LONG, SHORT = (2, 2048), (32, 128)
FLOP_PER_TOKEN = 42e6  # Of the long shape
STEPS = 8
SPEED = "tokens_per_second"
METHOD = (
    f"Median of {STEPS} steps on generated ids, each side in its own process, without start-up "
    "and compile time."
)
IN_TURNS = f"{METHOD} The better of two rounds, in turns."
USEFUL = (
    "Tokens/s × the whole model's 42 MFLOP a token, against the best single product of two "
    "square matrices of 1,024 or 2,048."
)
_PRODUCTS = {"aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm"}
_COPIES = {"aten::copy_", "aten::cat", "aten::fill_"}


def baseline(
    shape: Shape, compiled: bool, dropout: float = 0.1, bf16: bool = False, attention: str = "sdpa"
) -> dict[str, float]:
    """Time the reference recipe in Trainer."""
    from benchmarks.baseline import VOCABULARY, train_baseline

    (batch, length), untimed = shape, 1 + compiled  # A second step shows that the masks vary.
    chunks = np.random.default_rng(0).integers(5, VOCABULARY, (512, length))
    options: dict[str, Any] = {"compiled": compiled, "dropout": dropout, "cpu_bf16": bf16}
    options["attention"] = attention
    _, seconds = train_baseline(chunks, 1000, batch, stop_after=untimed + STEPS, **options)
    speed = batch * length / np.median(seconds[untimed:])
    return {SPEED: speed, "peak_memory_gib": peak_memory_gib()}


def matrix_peak(precision: str) -> float:
    """Return the best GFLOP/s of any one large product, by MKL or by oneDNN."""
    import torch

    dtype, best = torch.bfloat16 if precision == "bf16" else torch.float32, 0.0
    for size in (1024, 2048):
        a, b = torch.randn(2, size, size).to(dtype)
        products: list[Callable[..., Any]] = [torch.nn.functional.linear]
        if torch.backends.mkldnn.is_available():
            products.append(
                lambda x, w: torch.ops.mkldnn._linear_pointwise(x, w, None, "none", [], "")
            )
        for product in products * 8:
            started = time.perf_counter()
            product(a, b)
            best = max(best, 2 * size**3 / (time.perf_counter() - started) / 1e9)
    return best


def fast(shape: Shape, precision: str, sampled: bool = False) -> dict[str, Any]:
    """Time and profile `fast` on whole chunks, with the full softmax unless it is `sampled`."""
    from torch.autograd.profiler import profile

    from nawah_lib.stages.pretrain.data import load_data
    from nawah_lib.stages.pretrain.job import make_job
    from nawah_lib.stages.pretrain.settings import PretrainSettings
    from nawah_lib.training.loop import Stepper

    (batch, length), seconds = shape, []
    options = {"sampled_softmax_fraction": float(sampled), "short_sequence_fraction": 0.0}
    with tempfile.TemporaryDirectory() as folder:
        settings = PretrainSettings(run_dir=folder, bench=1, precision=precision, device="cpu")
        settings = settings.replace(seq_len=length, chunks_per_step=batch)
        recipe = settings.chosen_recipe.with_options(options)
        job = make_job(settings, load_data(settings), 1000, recipe)
    job.model.train()
    with Stepper(job) as stepper:
        for step in range(1 + STEPS):
            started = time.perf_counter()
            stepper.run(step)
            seconds.append(time.perf_counter() - started)
        memory = peak_memory_gib()
        with profile() as trace:
            stepper.run(1 + STEPS)
    parts: Counter[str] = Counter()
    for event in trace.key_averages():
        parts[_part_of(event.key)] += event.self_cpu_time_total
    return {
        SPEED: batch * length / np.median(seconds[1:]),
        "peak_memory_gib": memory,
        "precision": "bf16" if job.bf16 else "fp32",
        "parts": {part: 100 * own / parts.total() for part, own in parts.items()},
    }


def _part_of(operator: str) -> str:
    if "attention" in operator.lower():
        return "attention"
    if operator in _PRODUCTS:
        return "matrix products"
    return "copies and casts" if operator in _COPIES else "other"


def best_of_two(sides: dict[Any, tuple[Any, ...]]) -> dict[Any, dict[str, Any]]:
    """Run each side, a function and its arguments, twice in turns. Other work only slows a run."""
    rounds = [{name: apart(*call) for name, call in sides.items()} for _ in range(2)]
    return {name: max((one[name] for one in rounds), key=itemgetter(SPEED)) for name in sides}


def profile_rows(name: str, ours: dict[str, Any]) -> list[Row]:
    """Say where the time of a step goes."""
    method = "Operators' own time in one step, by torch's profiler."
    return [
        Row(f"{name}: time in {part}", "%", ours["parts"][part], LIMIT, 100, method)
        for part in ("matrix products", "attention", "copies and casts")
    ]


def short_rows(precision: str, label: str) -> list[Row]:
    """Time the step that laptops train, against a baseline with the same shortcuts but one."""
    bf16 = precision == "bf16"
    kinds = ["sdpa", "eager"][: 1 + bf16]  # In bfloat16, a CPU's fused attention can be the slower.
    sides: dict[Any, tuple[Any, ...]] = {
        (compiled, kind): (baseline, SHORT, compiled, 0.0, bf16, kind)
        for compiled in (False, True)
        for kind in kinds
    }
    runs = best_of_two(sides | {one: (fast, SHORT, precision, one) for one in (True, False)})
    theirs = {
        f"Trainer without dropout, {precision}{', compiled' * compiled}": max(
            runs[compiled, kind][SPEED] for kind in kinds
        )
        for compiled in (False, True)
    }
    rows = []
    for sampled in (False, True):
        ours = runs[sampled]
        name = f"{label}: a step of 32 × 128, {'sampled' if sampled else 'full'} softmax"
        method = f"{IN_TURNS} `fast` samples the softmax in 95% of its steps; Trainer never does."
        method += " Trainer has the faster of its fused and its plain attention." * bf16
        rows += [
            Row(name, "tokens/s", ours[SPEED], against, speed, method, at_least=2)
            for against, speed in theirs.items()
        ]
    return rows + profile_rows(f"{label}: 32 × 128, sampled softmax", runs[True])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="not used: the ids are generated")
    parser.parse_args()
    tuned = apart(fast, LONG, "auto")
    if tuned["precision"] != "bf16":
        print("This processor has no bfloat16. `python -m benchmarks.laptop` measures float32.")
        return
    plain = apart(fast, LONG, "fp32")
    eager, compiled = apart(baseline, LONG, False), apart(baseline, LONG, True)
    trainer, memory, rows = "reference recipe in Trainer, fp32", "peak_memory_gib", []
    both = {trainer: eager, f"{trainer}, compiled": compiled}
    for what, unit, key, ours, baselines, target in [
        ("speed at length 2,048 (bf16)", "tokens/s", SPEED, tuned, both, {"at_least": 3.5}),
        ("speed at length 2,048 (forced to fp32)", "tokens/s", SPEED, plain, {trainer: eager}, {}),
        ("peak memory (bf16)", "GiB", memory, tuned, both, {"at_most": 0.5}),
    ]:
        rows += [
            Row(f"Pretraining {what}", unit, ours[key], against, theirs[key], METHOD, **target)
            for against, theirs in baselines.items()
        ]
    for precision, ours, least in [("bf16", tuned, 0.6), ("fp32", plain, None)]:
        name, useful = f"Useful arithmetic of a step ({precision})", ours[SPEED] * FLOP_PER_TOKEN
        against, peak = f"matrix-multiplication peak, {precision}", apart(matrix_peak, precision)
        rows.append(Row(name, "GFLOP/s", useful / 1e9, against, peak, USEFUL, at_least=least))
    report("step", rows + profile_rows("bf16: length 2,048", tuned) + short_rows("bf16", "bf16"))


if __name__ == "__main__":
    main()
