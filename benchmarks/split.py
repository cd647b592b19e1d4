"""Split 2 GiB in 10 million sequences beside `cp`, and a tenth of it beside megatron-core."""

import argparse
import os
import shutil
import subprocess
import tempfile
import time
import warnings
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.harness import Row, apart, report
from nawah_lib.bins.cuts import SplitOptions
from nawah_lib.bins.index import bin_path, idx_path, write_index
from nawah_lib.bins.shards import split_dataset
from nawah_lib.runs.machine import peak_memory_gib

TOKENS, SEQUENCES, SHARDS = 2**30, 10_000_000, 8


def generate(prefix: Path, tokens: int, sequences: int) -> Path:
    """Write random uint16 tokens in sequences of random lengths, each one a document."""
    rng = np.random.default_rng(0)
    ends = np.cumsum(rng.integers(20, 200, sequences))
    write_index(prefix, "uint16", np.diff(ends * tokens // ends[-1], prepend=0))
    block = rng.integers(0, 32_000, 1 << 22, dtype="uint16")
    with bin_path(prefix).open("wb") as file:
        for start in range(0, tokens, len(block)):
            file.write(block[: tokens - start].data)
        os.fsync(file.fileno())  # or writing it out would slow whichever is timed first
    return prefix


def copy(prefix: Path, out: Path) -> None:
    out.mkdir()
    subprocess.run(["cp", bin_path(prefix), idx_path(prefix), out], check=True)


def ours(prefix: Path, out: Path) -> None:
    split_dataset(prefix, out, SplitOptions(num_splits=SHARDS))


def timed(split, prefix: Path, out: Path) -> float:
    shutil.rmtree(out, ignore_errors=True)
    started = time.perf_counter()
    split(prefix, out)
    return time.perf_counter() - started


def peak_mib(prefix: Path, out: Path) -> float:
    timed(ours, prefix, out)
    return peak_memory_gib() * 1024


def builder_loop():
    """Return a split that hands each sequence to megatron-core's builder."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import torch
        from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder

    def split(prefix: Path, out: Path) -> None:
        out.mkdir()
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        dataset = IndexedDataset(str(prefix))
        most = -(-len(dataset) // SHARDS)
        for shard in range(SHARDS):
            name = out / f"split_{shard:03d}"
            builder = IndexedDatasetBuilder(f"{name}.bin", dataset.index.dtype)
            for place in range(shard * most, min((shard + 1) * most, len(dataset))):
                builder.add_item(torch.from_numpy(dataset[place]))
                builder.end_document()
            builder.finalize(f"{name}.idx")

    return split


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="not read: the dataset is generated")
    parser.add_argument("--scratch", help="a folder on the disk to measure, with 6 GiB free")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
        out, theirs = Path(scratch, "out"), Path(scratch, "theirs")
        large = generate(Path(scratch, "large"), TOKENS, SEQUENCES)
        small = generate(Path(scratch, "small"), TOKENS // 10, SEQUENCES // 10)
        peaks = [apart(peak_mib, prefix, out) for prefix in (large, small)]
        jobs = [(copy, large), (ours, large), (ours, small)]
        # A virtual machine is slow to hand out memory that has lain free, which would fall on
        # whichever job follows the small one. So each runs twice in a row, and the better counts.
        rounds = [
            [min(timed(*job, out), timed(*job, out)) for job in jobs] for _ in range(args.repeats)
        ]
        print("Seconds for cp, ours, ours on a tenth:", np.round(rounds, 3).tolist())
        cp, whole, tenth = map(median, zip(*rounds, strict=True))
        builder = timed(builder_loop(), small, theirs)
        for file in theirs.iterdir():
            assert file.read_bytes() == (out / file.name).read_bytes(), f"{file.name} differs"

    method = (
        f"{SHARDS} shards of generated uint16 tokens, the index's check included; median of "
        f"{args.repeats} alternating rounds (the better of two runs) in the page cache, with no "
        "sync and no start-up; ours copies on a thread for each core."
    )
    report(
        "split",
        [
            Row(
                "Splitting 2 GiB in 10M sequences",
                "s",
                whole,
                "cp of both files",
                cp,
                method,
                at_most=1.5,
            ),
            Row(
                "Splitting 0.2 GiB in 1M sequences",
                "s",
                tenth,
                "a loop over megatron-core's builder",
                builder,
                "A tenth of the dataset; one run of the loop, whose shards have the same bytes.",
            ),
            Row(
                "Splitting time at ten times the input",
                "s",
                whole,
                "a tenth of the input",
                tenth,
                method,
                at_most=11,
            ),
            Row(
                "Splitting memory at ten times the input",
                "MiB",
                peaks[0],
                "a tenth of the input",
                peaks[1],
                "Peak resident memory of a fresh process, the index included.",
                at_most=1.3,
            ),
        ],
    )


if __name__ == "__main__":
    main()
