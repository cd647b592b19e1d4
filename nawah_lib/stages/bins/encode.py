"""From the corpora's files and a tokenizer to finished bins."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from threading import Lock

from nawah_lib.bins.encoder import Recipe, choose_recipe
from nawah_lib.bins.executors import Schedule, local_executor, ray_executor
from nawah_lib.bins.pieces import FORMAT_VERSION, Job, Tally, assemble, plan_tasks
from nawah_lib.corpus.options import MIB, ReadOptions
from nawah_lib.corpus.read import first_documents, no_documents
from nawah_lib.corpus.spans import estimate_text_size
from nawah_lib.runs.display import Progress, say
from nawah_lib.runs.errors import warn
from nawah_lib.runs.fingerprint import fingerprint_value
from nawah_lib.runs.machine import require_disk
from nawah_lib.stages.bins.settings import BinsSettings

SAMPLE_BYTES = 48 << 10  # Of each language, to compare the two encoders on
SAMPLE_DOCUMENTS = 8  # From each file that is looked at
_BYTES_PER_TOKEN = 10  # More than real text has, so that no run that would fit is refused


@dataclass(frozen=True)
class Encoded:
    """What `encode_corpora` did."""

    tallies: dict[str, Tally]
    recipe: Recipe
    why: str  # That encoder
    pieces: int
    reused_pieces: int


class _Meter:
    """Progress over all languages, which the workers' threads report to."""

    def __init__(self, text_bytes: int, max_tokens: int) -> None:
        self._by_tokens = 0 < max_tokens < (text_bytes // _BYTES_PER_TOKEN or max_tokens + 1)
        total, unit = (max_tokens, "tokens") if self._by_tokens else (text_bytes, "bytes")
        self.progress = Progress("Encoding", total or None, unit)
        self.pieces = self.reused = 0
        self._lock = Lock()

    def report(self, tokens: int, text_bytes: int, reused: bool) -> None:
        with self._lock:
            self.pieces += 1
            self.reused += reused
            amount = tokens if self._by_tokens else text_bytes
            if self.progress.total:
                amount = min(amount, self.progress.total - self.progress.done)
            self.progress.advance(amount)


def _sample(files: Sequence[str], options: ReadOptions) -> list[bytes]:
    documents = first_documents(files, options, SAMPLE_DOCUMENTS)
    size = max(SAMPLE_BYTES // len(documents), 256)
    return [text[:size].decode(errors="ignore").encode() for text in documents]


def encode_corpora(
    files: Mapping[str, Sequence[str]],
    options: ReadOptions,
    tokenizer: Path,
    settings: BinsSettings,
    out: Path,
    scratch: Path,
) -> Encoded:
    """Write `<language>.bin` and `.idx` into `out`.

    Pieces are kept in `scratch`, and those found there are reused, so it must serve only
    these files, options and tokenizer.
    """
    sample = [text for listed in files.values() for text in _sample(listed, options)]
    recipe, why = choose_recipe(tokenizer, sample, fast=settings.encoder == "auto")
    say(why)
    job = Job(recipe, options, int(settings.piece_mb * MIB), settings.deduplicate)
    # A file's name can decide how it is read, and is not part of its fingerprint.
    names = [[Path(file).name for file in listed] for listed in files.values()]
    scratch /= (
        f"v{FORMAT_VERSION}-{fingerprint_value([names, options.model_dump(), recipe.engine])}"
    )
    sizes = [estimate_text_size(listed) for listed in files.values()]
    _check_disk(sizes, settings.max_tokens, recipe, scratch)
    meter = _Meter(sum(sizes), settings.max_tokens * len(files))
    if settings.executor == "ray":
        opened = ray_executor(job, settings.workers, settings.ray_address)
    else:
        opened = local_executor(job, settings.workers)
    tallies, limit = {}, settings.max_tokens
    with opened as executor, ThreadPoolExecutor(executor.workers) as pool, meter.progress:
        try:
            schedules = [
                Schedule(
                    plan_tasks(listed, job), scratch / str(n), executor, pool, limit, meter.report
                )
                for n, listed in enumerate(files.values())
            ]
            for language, schedule in zip(files, schedules, strict=True):
                with closing(schedule):
                    tally = tallies[language] = assemble(schedule, out / language, job, limit)
                if not tally.tokens:
                    raise no_documents(files[language], tally.drops)
                _warn_of_losses(language, tally, limit)
        finally:
            executor.stop.set()
    if meter.reused:
        say(f"Resumed: {meter.reused:,} of {meter.pieces:,} pieces came from an earlier run.")
    return Encoded(tallies, recipe, why, meter.pieces, meter.reused)


def _check_disk(sizes: Sequence[int], max_tokens: int, recipe: Recipe, scratch: Path) -> None:
    counts = [size // _BYTES_PER_TOKEN for size in sizes]
    tokens = sum(min(count, max_tokens or count) for count in counts)
    kept = sum(piece.stat().st_size for piece in scratch.glob("*/*.piece"))
    needed = 2 * tokens * recipe.dtype.itemsize - kept
    require_disk(scratch, needed, "encoding, which holds its pieces and the bins at once,")


def _warn_of_losses(language: str, tally: Tally, max_tokens: int) -> None:
    for reason, example in tally.examples.items():
        warn(f"{language}: skipped {tally.drops[reason]:,} as {reason}. The first: {example}")
    if tally.tokens < max_tokens:
        say(f"{language}: the corpus ends at {tally.tokens:,} tokens, short of {max_tokens:,}.")
