"""How every benchmark reports: one row for each comparison with a baseline in the same run."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from nawah_lib.runs.csvfile import write_csv
from nawah_lib.runs.machine import cores, processor

RESULTS = Path(__file__).parent / "results"
LIMIT = "the limit"  # The baseline of a row that is held to a fixed number; it gets no column
_INSTRUCTIONS = {
    "amx_bf16": "AMX",
    "avx512_bf16": "AVX512-BF16",
    "avx512f": "AVX-512",
    "avx2": "AVX2",
}
ONLY_AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c,+bmi2",
}


@dataclass(frozen=True)
class Row:
    """One measurement of ours beside a baseline's, in the same unit.

    In the manual, rows of one `measure` become one line, and each `baseline` a column. The
    measures of a file that share a baseline make one table. Targets stay in the CSV.
    """

    measure: str  # What was measured, such as "Training speed at length 2,048"
    unit: str
    ours: float
    baseline: str  # A short name, which heads a column; `LIMIT` for a fixed number
    theirs: float
    method: str  # One sentence: sizes, repeats, what is left out
    at_least: float | None = None  # The target for ours / theirs, if there is one
    at_most: float | None = None

    @property
    def ratio(self) -> float:
        return self.ours / self.theirs if self.theirs else math.nan

    @property
    def target(self) -> str:
        if self.at_least is not None:
            return f"≥ {self.at_least:g}"
        return "" if self.at_most is None else f"≤ {self.at_most:g}"

    @property
    def met(self) -> str:
        if self.at_least is not None:
            return "yes" if self.ratio >= self.at_least else "no"
        return "" if self.at_most is None else "yes" if self.ratio <= self.at_most else "no"


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function in a new process, whose peak memory is then its own."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def machine() -> str:
    """Describe the processor, with the instructions that decide its speed."""
    info = Path("/proc/cpuinfo")
    flags = info.read_text().split() if info.exists() else []
    best = [f" with {name}" for flag, name in _INSTRUCTIONS.items() if flag in flags]
    return f"{cores()} core{'s' * (cores() > 1)} of {processor()}{''.join(best[:1])}"


def report(name: str, rows: Sequence[Row]) -> None:
    """Print the rows, and write them to `results/<name>.csv`."""
    table = []
    for row in rows:
        verdict = f" (target {row.target}, met: {row.met})" if row.target else ""
        print(
            f"{row.measure}: {row.ours:,.5g} {row.unit}; {row.baseline}: {row.theirs:,.5g}; "
            f"ratio {row.ratio:.3g}{verdict}"
        )
        record = {k: v for k, v in asdict(row).items() if k not in ("at_least", "at_most")}
        record |= {"ours": float(f"{row.ours:.5g}"), "theirs": float(f"{row.theirs:.5g}")}
        record |= {"ratio": float(f"{row.ratio:.4g}"), "target": row.target, "met": row.met}
        table.append(record | {"machine": machine()})
    write_csv(RESULTS / f"{name}.csv", table)
