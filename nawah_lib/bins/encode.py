"""From the corpora's files and a tokenizer to finished bins."""

import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from threading import Lock

from nawah_lib.bins.encoder import EncoderSpec, choose_encoder
from nawah_lib.bins.executors import Executor, local_executor, ray_executor
from nawah_lib.bins.joining import BinStats, join_pieces
from nawah_lib.bins.overlap import Overlap
from nawah_lib.bins.pieces import FORMAT_VERSION, Partition, Piece, PieceOptions, plan_partitions
from nawah_lib.corpus.options import MIB, ReadOptions
from nawah_lib.corpus.read import first_documents, no_documents
from nawah_lib.corpus.spans import estimate_text_size
from nawah_lib.runs.display import Progress, say
from nawah_lib.runs.errors import InputError, warn
from nawah_lib.runs.fingerprint import fingerprint_value
from nawah_lib.runs.machine import require_disk
from nawah_lib.runs.privacy import redact

SAMPLE_BYTES = 48 << 10  # Of each language, to compare the two encoders on
SAMPLE_DOCUMENTS = 8  # From each file that is looked at
_BYTES_PER_TOKEN = 10  # More than real text has, so that no run that would fit is refused

OnPiece = Callable[[int, int, bool], None]
"""Told of each piece: its tokens, its share of the input in bytes, and whether it was reused."""


@dataclass(frozen=True)
class Encoded:
    """What `encode_corpora` did."""

    stats: dict[str, BinStats]
    encoder: EncoderSpec
    why: str  # That encoder
    pieces: int
    reused_pieces: int


class PieceQueue:
    """One language's pieces, in order. Its partitions are encoded ahead, from when it is made."""

    def __init__(
        self,
        partitions: Iterator[Partition],
        folder: Path,
        executor: Executor,
        pool: ThreadPoolExecutor,
        max_tokens: int,
        report: OnPiece,
    ) -> None:
        self._partitions = enumerate(partitions)
        self._folder, self._executor, self._pool, self._report = folder, executor, pool, report
        self._budget = max_tokens or sys.maxsize
        # Work past `max_tokens` is wasted, so with a limit only a few partitions run ahead.
        self._ahead = executor.workers + 1 if max_tokens else 64 * executor.workers
        self._running: deque[tuple[int, Partition, Future[int]]] = deque()
        self._closed = False
        self._submit()

    def _submit(self) -> None:
        for number, partition in islice(self._partitions, self._ahead - len(self._running)):
            self._running.append(
                (number, partition, self._pool.submit(self._work, number, partition, 0))
            )

    def _path(self, number: int, part: int) -> Path:
        return self._folder / f"{number:06d}-{part:05d}.piece"

    def _work(self, number: int, partition: Partition, known: int) -> int:
        """Make sure that a partition has a budget's worth of pieces after its first `known`.

        Returns how many it has. Those that an earlier run saved are not made again.
        """
        parts = records = tokens = 0
        unreported = sum(span.text_size for span in partition)

        def enough(piece: Piece, reused: bool) -> bool:
            nonlocal parts, records, tokens, unreported
            share = unreported if piece.last else min(int(piece.sizes.sum()), unreported)
            parts, records, unreported = parts + 1, records + piece.records, unreported - share
            if parts > known:
                tokens += len(piece.tokens)
                self._report(len(piece.tokens), share, reused)
            return piece.last or tokens >= self._budget or self._stopped()

        if self._stopped():
            return 0
        while saved := Piece.load(self._path(number, parts)):
            if enough(saved, True):
                return parts
        for piece in self._executor.run(partition, records, self._budget - tokens):
            piece.save(self._path(number, parts))
            if enough(piece, False):
                break
        return parts

    def _stopped(self) -> bool:
        return self._closed or self._executor.stop.is_set()

    def __iter__(self) -> Iterator[tuple[Partition, Piece]]:
        while self._running:
            number, partition, future = self._running.popleft()
            ready = future.result()
            for part in count():
                if part == ready:  # Duplicates were removed, so the budget did not suffice.
                    ready = self._pool.submit(self._work, number, partition, part).result()
                path = self._path(number, part)
                if (piece := Piece.load(path)) is None:
                    raise InputError(f"{path}: it changed while in use. Run the command again.")
                yield partition, piece
                if piece.last:
                    break
            self._submit()

    def close(self) -> None:
        """Give up the partitions that are no longer needed."""
        self._closed = True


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
    reading: ReadOptions,
    tokenizer: Path,
    out: Path,
    scratch: Path,
    *,
    max_tokens: int = 0,
    deduplicate: bool = False,
    exclude: Overlap | None = None,
    fast: bool = True,
    piece_bytes: int = 4 * MIB,
    workers: int = 0,
    ray_address: str | None = None,
) -> Encoded:
    """Write `<language>.bin` and `.idx` into `out`; on Ray, unless `ray_address` is None.

    Pieces are kept in `scratch`, and those found there are reused, so it must serve only
    these files, this tokenizer and this `exclude`.
    """
    sample = [text for listed in files.values() for text in _sample(listed, reading)]
    encoder, why = choose_encoder(tokenizer, sample, fast)
    say(why)
    options = PieceOptions(encoder, reading, piece_bytes, deduplicate, exclude)
    # A file's name can decide how it is read, and is not part of its fingerprint.
    names = [[Path(redact(file)).name for file in listed] for listed in files.values()]
    decisive = [names, reading.model_dump(), encoder.engine, piece_bytes, deduplicate]
    scratch /= f"v{FORMAT_VERSION}-{fingerprint_value(decisive)}"
    sizes = [estimate_text_size(listed) for listed in files.values()]
    _check_disk(sizes, max_tokens, encoder, scratch)
    meter = _Meter(sum(sizes), max_tokens * len(files))
    if ray_address is None:
        opened = local_executor(options, workers)
    else:
        opened = ray_executor(options, workers, ray_address)
    stats = {}
    with opened as executor, ThreadPoolExecutor(executor.workers) as pool, meter.progress:
        try:
            plans = [plan_partitions(listed, options) for listed in files.values()]
            queues = [
                PieceQueue(plan, scratch / str(n), executor, pool, max_tokens, meter.report)
                for n, plan in enumerate(plans)
            ]
            for language, queue in zip(files, queues, strict=True):
                with closing(queue):
                    stats[language] = join_pieces(queue, out / language, options, max_tokens)
                _report_drops(language, files[language], stats[language], max_tokens)
        finally:
            executor.stop.set()
    if meter.reused:
        say(f"Resumed: {meter.reused:,} of {meter.pieces:,} pieces came from an earlier run.")
    return Encoded(stats, encoder, why, meter.pieces, meter.reused)


def _check_disk(sizes: Sequence[int], max_tokens: int, spec: EncoderSpec, scratch: Path) -> None:
    counts = [size // _BYTES_PER_TOKEN for size in sizes]
    tokens = sum(min(one, max_tokens or one) for one in counts)
    kept = sum(piece.stat().st_size for piece in scratch.glob("*/*.piece"))
    needed = 2 * tokens * spec.dtype.itemsize - kept
    require_disk(scratch, needed, "encoding, which holds its pieces and the bins at once,")


def _report_drops(language: str, files: Sequence[str], stats: BinStats, max_tokens: int) -> None:
    if not stats.tokens and stats.drops["excluded"]:
        raise InputError(
            f"{language}: every document holds text from exclude, so none is left. "
            "Check that exclude names the held-out files, and not the corpus."
        )
    if not stats.tokens:
        raise no_documents(files, stats.drops)
    for reason, example in stats.examples.items():
        warn(f"{language}: skipped {stats.drops[reason]:,} as {reason}. The first: {example}")
    if excluded := stats.drops["excluded"]:
        say(f"{language}: left out {excluded:,} documents that hold excluded text.")
    if stats.tokens < max_tokens:
        say(f"{language}: the corpus ends at {stats.tokens:,} tokens, short of {max_tokens:,}.")
