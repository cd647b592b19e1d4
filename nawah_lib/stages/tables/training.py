"""Train the grid on several threads, keeping each finished tokenizer through an interruption."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from nawah_lib.runs.display import Progress, say
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import atomic_path, remove
from nawah_lib.runs.machine import GIB, available_memory_gib, cores, require_disk
from nawah_lib.tokenizer.aligned import train, vocabulary
from nawah_lib.tokenizer.dictionary import ALPHABET, Words
from nawah_lib.tokenizer.grid import PLAIN, Variant, write_folder
from nawah_lib.tokenizer.lexicon import Boundaries, find_boundaries

_MEMORY_PER_BYTE = 60  # What one training holds for each byte of the dictionary's pre-tokens
_DISK_PER_TOKEN = 50


@contextmanager
def worker_pool(workers: int, words: Words) -> Iterator[ThreadPoolExecutor]:
    """Yield threads: the compiled loops free the interpreter, and all share one dictionary.

    With `workers` 0 there is one for each core, as far as memory allows.
    """
    fit = int(available_memory_gib() * GIB / (_MEMORY_PER_BYTE * len(words.symbols)))
    pool = ThreadPoolExecutor(workers or max(1, min(cores(), fit)))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


class GridTraining:
    """Fills `scratch / "tokenizers"`, going on from what an earlier attempt left in `scratch`."""

    def __init__(
        self, words: Words, sizes: Sequence[int], corpus: str, scratch: Path, source: str
    ) -> None:
        self.root = scratch / "tokenizers"
        self.sizes = list(sizes)
        """The sizes that every tokenizer so far has filled."""
        self.unfilled: list[str] = []
        """A sentence for each size that was left out."""
        self._words, self._corpus, self._source = words, corpus, source
        self._notes = scratch / "reached"

    def run(
        self,
        variants: Sequence[Variant],
        segment: Callable[[], Boundaries],
        pool: ThreadPoolExecutor,
    ) -> None:
        """Train what is missing. A size that any one of `variants` cannot fill is left out."""
        if not self.root.exists():  # An attempt took the tokenizers away, and then failed.
            remove(self._notes)
        if done := sum((self._notes / variant.name).exists() for variant in variants):
            say(f"Going on from {done} of {len(variants)} finished trainings.")
        # Alpha 0 needs no segmentation, so a hopeless size is found before that long work.
        plain = [PLAIN, PLAIN._replace(inverted=True)]
        left = [variant for variant in variants if not (self._notes / variant.name).exists()]
        # A size that the dictionary cannot fill is not written.
        sizes = [size for size in self.sizes if size <= len(ALPHABET) + len(self._words.symbols)]
        require_disk(self.root, _DISK_PER_TOKEN * sum(sizes) * len(left), "the grid")
        reached = self._train(plain, find_boundaries(self._words, {}))
        self._keep_filled({PLAIN.name: reached}, variants)
        steered = [variant for variant in variants if variant.hundredths]
        left = [variant for variant in steered if not (self._notes / variant.name).exists()]
        boundaries = segment()
        say(f"Training {len(left)} steered tokenizers to {self.sizes[-1]:,} tokens.")
        with Progress("Training", len(steered), "tokenizers", len(steered) - len(left)) as progress:
            for _ in pool.map(lambda variant: self._train([variant], boundaries), left):
                progress.advance()
        self._keep_filled({v.name: self._train([v], boundaries) for v in steered}, variants)

    def _train(self, alike: Sequence[Variant], boundaries: Boundaries) -> int:
        """Write the folders of variants that have the same merges; return the size reached."""
        if (note := self._notes / alike[-1].name).exists():
            return int(note.read_text())
        alpha = alike[0].hundredths / 100
        merges = train(self._words, boundaries, alpha, self.sizes[-1], alike[0].inverted)
        tokens = vocabulary(merges)
        for variant in alike:
            for size in self.sizes:
                if size <= len(tokens):
                    folder = self.root / variant.folder_name(size, self._corpus)
                    write_folder(folder, tokens[:size], merges[: size - 256])
            with atomic_path(self._notes / variant.name) as partial:
                partial.write_text(str(len(tokens)))
        return len(tokens)

    def _keep_filled(self, reached: dict[str, int], variants: Sequence[Variant]) -> None:
        if not reached:
            return
        name = min(reached, key=reached.__getitem__)
        cause = f"{name} runs out of pairs to merge at {reached[name]:,} tokens"
        if reached[name] < self.sizes[0]:
            raise InputError(
                f"{self._source}: the dictionary cannot fill the size {self.sizes[0]:,}: {cause}. "
                "Choose smaller vocab_sizes (--vocab-sizes), or give a larger dictionary."
            )
        for size in [size for size in self.sizes if size > reached[name]]:
            self.sizes.remove(size)
            self.unfilled.append(
                f"The dictionary cannot fill the size {size:,}: {cause}. That size is left out."
            )
            for variant in variants:
                remove(self.root / variant.folder_name(size, self._corpus))
