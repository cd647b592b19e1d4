"""Train the grid on several threads, keeping each finished training through an interruption."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import repeat
from pathlib import Path

import numpy as np

from nawah_lib.runs.display import Progress, say
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import atomic_path
from nawah_lib.runs.machine import GIB, available_memory_gib, cores, require_disk
from nawah_lib.tokenizer.aligned import train
from nawah_lib.tokenizer.dictionary import ALPHABET, BpeModel, Numbers, Words
from nawah_lib.tokenizer.grid import PLAIN, Grid, Variant
from nawah_lib.tokenizer.lexicon import Boundaries, find_boundaries

_MEMORY_PER_BYTE = 60  # What one training holds for each byte of the dictionary's pre-tokens
_DISK_PER_TOKEN = 100


@contextmanager
def worker_pool(workers: int, words: Words) -> Iterator[Executor]:
    """Yield threads: the compiled loops free the interpreter, and all share one dictionary.

    With `workers` 0 there is one for each core, as far as memory allows.
    """
    fit = int(available_memory_gib() * GIB / (_MEMORY_PER_BYTE * len(words.symbols)))
    pool = ThreadPoolExecutor(workers or max(1, min(cores(), fit)))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def train_grid(
    words: Words,
    sizes: Sequence[int],
    variants: Sequence[Variant],
    segment: Callable[[], Boundaries],
    pool: Executor,
    scratch: Path,
) -> Grid:
    """Train each variant once, to the greatest size, resuming from what is in `scratch`.

    The result has only the sizes that every variant fills.
    """

    def learn(variant: Variant, boundaries: Boundaries, size: int) -> Numbers:
        if not (path := scratch / f"{variant.name}.npy").exists():
            merged, _ = train(words, boundaries, variant.hundredths / 100, size, variant.inverted)
            with atomic_path(path) as partial, partial.open("wb") as file:
                np.save(file, merged)
        return np.load(path)

    if done := len(list(scratch.glob("m*.npy"))):
        say(f"Resuming from {done} finished trainings.")
    # Alpha 0 needs no segmentation, so a hopeless size is found before that long work.
    pairs = dict.fromkeys(variants, learn(PLAIN, find_boundaries(words, {}), sizes[-1]))
    sizes = _filled(sizes, pairs)
    require_disk(scratch, _DISK_PER_TOKEN * sum(sizes) * len(variants), "the grid")
    boundaries, steered = segment(), [variant for variant in variants if variant.hundredths]
    say(f"Training {len(steered)} steered tokenizers to {sizes[-1]:,} tokens.")
    with Progress("Training", len(steered), "tokenizers") as progress:
        jobs = pool.map(learn, steered, repeat(boundaries), repeat(sizes[-1]))
        for variant, merged in zip(steered, jobs, strict=True):
            pairs[variant] = merged
            progress.advance()

    def load(size: int, variant: Variant) -> BpeModel:
        return BpeModel.from_pairs(pairs[variant][: size - len(ALPHABET)])

    return Grid(_filled(sizes, pairs), variants, load)


def _filled(sizes: Sequence[int], pairs: dict[Variant, Numbers]) -> list[int]:
    shortest = min(pairs, key=lambda variant: len(pairs[variant]))
    if (reached := len(ALPHABET) + len(pairs[shortest])) < sizes[0]:
        raise InputError(
            f"The dictionary cannot fill the size {sizes[0]:,}: {shortest.name} runs out of pairs "
            f"to merge at {reached:,} tokens. Choose smaller vocab_sizes (--vocab-sizes), or give "
            "a larger dict."
        )
    return [size for size in sizes if size <= reached]
