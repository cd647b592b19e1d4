"""Train the grid on several threads, keeping each finished training through an interruption."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from nawah_lib.runs.display import Progress
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import atomic_path
from nawah_lib.runs.machine import GIB, available_memory_gib, cores
from nawah_lib.tokenizer.aligned import train
from nawah_lib.tokenizer.dictionary import ALPHABET, BpeModel, Numbers, Words
from nawah_lib.tokenizer.grid import PLAIN, Grid, Variant
from nawah_lib.tokenizer.lexicon import Boundaries

_MEMORY_PER_BYTE = 60  # What one training holds for each byte of the dictionary's pre-tokens


def thread_count(words: Words) -> int:
    """Return one for each core, as far as memory allows."""
    fit = int(available_memory_gib() * GIB / (_MEMORY_PER_BYTE * len(words.symbols)))
    return max(1, min(cores(), fit))


def in_threads(
    label: str, work: Callable[[Variant], Any], variants: Sequence[Variant], threads: int
) -> dict[Variant, Any]:
    """Return each variant's result. The compiled loops free the interpreter, so threads suffice."""
    results = {}
    with ThreadPoolExecutor(threads) as pool, Progress(label, len(variants)) as progress:
        for variant, result in zip(variants, pool.map(work, variants), strict=True):
            results[variant] = result
            progress.advance()
    return results


def train_grid(
    words: Words,
    boundaries: Boundaries,
    sizes: Sequence[int],
    variants: Sequence[Variant],
    threads: int,
    scratch: Path,
) -> Grid:
    """Train each variant once, to the greatest size, and keep the sizes that all of them fill."""

    def learn(variant: Variant) -> Numbers:
        variant = variant if variant.alpha else PLAIN  # At alpha 0 the direction does nothing.
        if not (path := scratch / f"{variant.name}.npy").exists():
            merged, _ = train(words, boundaries, variant.alpha, sizes[-1], variant.inverted)
            with atomic_path(path) as partial, partial.open("wb") as file:
                np.save(file, merged)
        return np.load(path)

    pairs = in_threads("Training tokenizers", learn, variants, threads)
    if (reached := len(ALPHABET) + min(map(len, pairs.values()))) < sizes[0]:
        raise InputError(
            f"The dictionary cannot fill the size {sizes[0]:,}: it runs out of pairs to merge at "
            f"{reached:,} tokens. Choose smaller vocab_sizes, or give a larger dict."
        )
    filled = [size for size in sizes if size <= reached]
    return Grid(filled, variants, lambda n, v: BpeModel.from_pairs(pairs[v][: n - len(ALPHABET)]))
