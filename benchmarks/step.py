"""Speed and memory of a training step at length 2,048, beside transformers' `Trainer`."""

import argparse
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.harness import Row, apart, report
from nawah_lib.runs.machine import peak_memory_gib

CHUNKS, LENGTH = 2, 2048
FLOP_PER_TOKEN = 42e6
USEFUL = (
    "Tokens/s × the whole model's 42 MFLOP a token, against the best single product of two "
    "square matrices of 1,024 or 2,048."
)
BASELINE_STEPS, FAST_STEPS = 3, 12


def baseline(compiled: bool, dropout: float = 0.1) -> dict[str, float]:
    from benchmarks.baseline import VOCABULARY, train_baseline

    chunks = np.random.default_rng(0).integers(5, VOCABULARY, (64, LENGTH))
    # The compiler needs a second step to learn that the number of masks varies.
    untimed = 2 if compiled else 1
    _, seconds = train_baseline(
        chunks,
        1000,
        CHUNKS,
        stop_after=untimed + BASELINE_STEPS,
        compiled=compiled,
        dropout=dropout,
    )
    speed = CHUNKS * LENGTH / np.median(seconds[untimed:])
    return {"tokens_per_second": speed, "peak_memory_gib": peak_memory_gib()}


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


def fast(precision: str) -> dict[str, Any]:
    import tempfile

    from nawah_lib.stages.pretrain.bench import measure
    from nawah_lib.stages.pretrain.settings import PretrainSettings

    shape = {"seq_len": LENGTH, "chunks_per_step": CHUNKS, "device": "cpu"}
    steps = FAST_STEPS if precision == "auto" else FAST_STEPS // 3
    with tempfile.TemporaryDirectory() as folder:
        row = measure(PretrainSettings(run_dir=folder, bench=steps, precision=precision, **shape))
    return row | {"peak": matrix_peak(row["precision"])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="not used: the ids are generated")
    parser.parse_args()
    tuned, plain = apart(fast, "auto"), apart(fast, "fp32")
    eager, compiled = apart(baseline, False), apart(baseline, True)
    method = (
        f"Steps of {CHUNKS} × {LENGTH:,} generated ids, each side in its own process, start-up and "
        f"compile time left out: our mean step, and the baseline's median of {BASELINE_STEPS}."
    )
    peer, kind = "reference recipe in Trainer, fp32", tuned["precision"]
    speed, memory, rows = "tokens_per_second", "peak_memory_gib", []
    for what, unit, key, ours, against, theirs, target in [
        (
            f"speed at length 2,048 ({kind})",
            "tokens/s",
            speed,
            tuned,
            peer,
            eager,
            {"at_least": 3.5},
        ),
        (
            f"speed at length 2,048 ({kind})",
            "tokens/s",
            speed,
            tuned,
            f"{peer}, compiled",
            compiled,
            {},
        ),
        ("speed at length 2,048 (forced to fp32)", "tokens/s", speed, plain, peer, eager, {}),
        (f"peak memory ({kind})", "GiB", memory, tuned, peer, eager, {"at_most": 0.5}),
        (f"peak memory ({kind})", "GiB", memory, tuned, f"{peer}, compiled", compiled, {}),
    ]:
        rows.append(
            Row(f"Pretraining {what}", unit, ours[key], against, theirs[key], method, **target)
        )
    for ours, peak, target in [(tuned, tuned, 0.7), (tuned, plain, None), (plain, plain, None)]:
        useful = ours[speed] * FLOP_PER_TOKEN / 1e9
        measure = f"Useful arithmetic of a step ({ours['precision']})"
        against = f"matrix-multiplication peak, {peak['precision']}"
        rows.append(Row(measure, "GFLOP/s", useful, against, peak["peak"], USEFUL, at_least=target))
    report("step", rows)


if __name__ == "__main__":
    main()
