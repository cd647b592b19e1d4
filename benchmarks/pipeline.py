"""Time what a new user waits for: the quick profile, the same command again, and the help."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil

from benchmarks.harness import LIMIT, ONLY_AVX2, Row, report
from nawah_lib.runs.machine import GIB

NAWAH = str(Path(sys.executable).with_name("nawah"))


def seconds_of(command: list[str], repeats: int) -> float:
    """Return the median wall time of a command."""
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        times.append(time.perf_counter() - started)
    return median(times)


def watch(command: list[str]) -> tuple[float, float]:
    """Return a command's wall time, and the most GiB that all its processes held at once."""
    started, peak = time.perf_counter(), 0
    process = psutil.Popen(command)
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            tree = [process, *process.children(recursive=True)]
            peak = max(peak, sum(one.memory_info().rss for one in tree))
        time.sleep(0.2)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return time.perf_counter() - started, peak / GIB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="not used: the quick profile brings its own sample")
    parser.add_argument("--run-dir", type=Path, help="a new folder in which to keep the run")
    args = parser.parse_args()
    if args.run_dir and args.run_dir.exists():
        parser.error(f"{args.run_dir} exists, so a run there would not start from nothing")
    os.environ.update(ONLY_AVX2)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["NUMBA_CACHE_DIR"] = os.environ["XDG_CACHE_HOME"] = f"{scratch}/compiled"
        run = [NAWAH, "run", "--run-dir", str(args.run_dir or Path(scratch, "run"))]
        seconds, memory = watch(run)
        again = seconds_of(run, 3)
    help_seconds = seconds_of([NAWAH, "--help"], 9)
    first = "All seven notebooks and the report, once, from an empty folder and empty caches."
    summed = "Resident memory summed over all its processes, five times a second."
    report(
        "pipeline",
        [
            Row(
                "`make run` on AVX2, after the install", "s", seconds, LIMIT, 180, first, at_most=1
            ),
            Row("`make run`, peak memory", "GiB", memory, LIMIT, 4, summed, at_most=1),
            Row("`nawah run`, nothing changed", "s", again, LIMIT, 10, "Median of 3.", at_most=1),
            Row("`nawah --help`", "s", help_seconds, LIMIT, 0.3, "Median of 9.", at_most=1),
        ],
    )


if __name__ == "__main__":
    main()
