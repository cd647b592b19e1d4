"""From the corpora's files and a tokenizer to finished bins."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, as_completed
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import count, islice
from pathlib import Path
from queue import SimpleQueue
from threading import Event

from nawah_lib.bins.encoder import EncoderSpec, choose_encoder
from nawah_lib.bins.executors import Executor, open_executor
from nawah_lib.bins.joining import BinStats, find_cutoff, join_pieces
from nawah_lib.bins.overlap import Overlap
from nawah_lib.bins.pieces import FORMAT_VERSION, Partition, Piece, PieceOptions, plan_partitions
from nawah_lib.corpus.options import MIB, ReadOptions
from nawah_lib.corpus.read import first_documents, no_documents
from nawah_lib.corpus.spans import estimate_text_size
from nawah_lib.runs.addresses import redact
from nawah_lib.runs.display import Progress, say
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import is_remote
from nawah_lib.runs.fingerprint import fingerprint_value
from nawah_lib.runs.machine import require_disk

SAMPLE_BYTES = 48 << 10  # Of each language, to compare the two encoders on
SAMPLE_DOCUMENTS = 8  # From each file that is looked at
_BYTES_PER_TOKEN = 10  # More than real text has, so that no run that would fit is refused


@dataclass(frozen=True)
class Encoded:
    """What `encode_corpora` did."""

    stats: dict[str, BinStats]
    encoder: EncoderSpec
    why: str  # That encoder
    pieces: int
    reused_pieces: int


@dataclass
class _Language:
    """Threads of `pool` save its partitions' pieces, while `write` joins them in order."""

    files: Sequence[str]
    folder: Path  # Of its pieces
    options: PieceOptions
    executor: Executor
    pool: ThreadPoolExecutor
    progress: Progress
    size: int  # An estimate of the bytes of its text
    spread: bool  # `max_tokens` come from all over it.
    stop: Event = field(default_factory=Event)  # Set when no more pieces are wanted
    reused: dict[Path, bool] = field(default_factory=dict)  # For each piece

    def write(self, prefix: Path) -> BinStats:
        try:
            share, cutoff = self._sample() if self.spread else (None, None)
            stats = join_pieces(self._pieces(share), prefix, self.options, cutoff)
        finally:
            self.stop.set()
        if not stats.tokens and stats.drops["excluded"]:
            raise InputError(
                f"{prefix.name}: every document holds held-out text, so none is left. Check that "
                "exclude, tasks and 01's valid_corpora name held-out files, and not the corpus."
            )
        if not stats.tokens:
            raise no_documents(self.files, stats.drops)
        if stats.tokens < self.options.max_tokens:
            say(f"{prefix.name}: the corpus ends at {stats.tokens:,} tokens, short of max_tokens.")
        return stats

    def _sample(self) -> tuple[float, float]:
        """Encode a share of the documents that holds `max_tokens`. Return it, and the cutoff."""
        wanted = self.options.max_tokens
        share = (wanted * _BYTES_PER_TOKEN + self.options.piece_bytes) / max(self.size, 1)
        while True:
            cutoff, tokens = find_cutoff(self._pieces(share := min(share, 1.0)), self.options)
            if tokens >= wanted or share == 1:
                return share, cutoff
            share *= 1.5 * wanted / max(tokens, wanted / 10)
            self.progress.total = (self.progress.total or 0) + self.size

    def _pieces(self, share: float | None) -> Iterator[tuple[Partition, Piece]]:
        planned = enumerate(plan_partitions(self.files, self.options))
        started = (self._start(number, partition, share) for number, partition in planned)
        # Work past `max_tokens` is wasted, so with a limit only a few partitions run ahead.
        ends_early = self.options.max_tokens and not self.spread
        running = deque(islice(started, self.executor.workers * (1 if ends_early else 64) + 1))
        while running:
            partition, saved, future = running.popleft()
            while path := saved.get():
                if not (piece := Piece.load(path)):
                    raise InputError(f"{path}: it changed while in use. Run the command again.")
                yield partition, piece
            future.result()
            running.extend(islice(started, 1))

    def _start(
        self, number: int, partition: Partition, share: float | None
    ) -> tuple[Partition, SimpleQueue, Future]:
        if self.stop.is_set():
            raise CancelledError
        saved: SimpleQueue[Path | None] = SimpleQueue()
        future = self.pool.submit(self._save, number, partition, share, saved)
        future.add_done_callback(lambda _: saved.put(None))
        return partition, saved, future

    def _save(
        self, number: int, partition: Partition, share: float | None, saved: SimpleQueue
    ) -> None:
        """Put the path of each piece in `saved`. Those that are on the disk are not made again.

        It waits for no other thread, so a task that is queued behind it always gets its turn.
        """
        records, made = 0, None
        with ExitStack() as stack:
            for part in count():
                if self.stop.is_set():
                    raise CancelledError
                path = self.folder / f"{share or 'all'}-{number:06d}-{part:05d}.piece"
                if made or not (piece := Piece.load(path)):
                    made = made or stack.enter_context(
                        closing(self.executor.run(partition, records, share, self.stop))
                    )
                    piece = next(made)
                    piece.save(path)
                saved.put(path)
                records += len(piece.lengths)
                if path not in self.reused:
                    self.reused[path] = made is None
                    done = piece.lengths if self.progress.unit == "tokens" else piece.sizes
                    self.progress.advance(int(done.sum()))
                if piece.last:
                    return


def encode_corpora(
    files: Mapping[str, Sequence[str]],
    reading: ReadOptions,
    tokenizer: Path,
    out: Path,
    scratch: Path,
    *,
    max_tokens: int = 0,
    spread: bool = True,
    deduplicate: bool = True,
    exclude: Overlap | None = None,
    fast: bool = True,
    piece_bytes: int = 4 * MIB,
    workers: int = 0,
    ray_address: str | None = None,
) -> Encoded:
    """Write `<language>.bin` and `.idx` into `out`; on Ray, unless `ray_address` is None.

    With `spread`, a language whose files are all local gives `max_tokens` from all over them.
    Pieces are kept in `scratch`, and those found there are reused, so it must serve only these
    files and this tokenizer.
    """
    sample = [text for listed in files.values() for text in _sample(listed, reading)]
    encoder, why = choose_encoder(tokenizer, sample, fast)
    say(why)
    options = PieceOptions(encoder, reading, piece_bytes, deduplicate, exclude, max_tokens)
    # A file's name can decide how it is read, and is not part of its fingerprint.
    names = [[Path(redact(file)).name for file in listed] for listed in files.values()]
    decisive = [names, reading.model_dump(), encoder.engine, piece_bytes, deduplicate]
    decisive.append(exclude and exclude.digest())
    scratch /= f"v{FORMAT_VERSION}-{fingerprint_value(decisive)}"
    sizes = [estimate_text_size(listed) for listed in files.values()]
    tokens = sum(min(size // _BYTES_PER_TOKEN, max_tokens or size) for size in sizes)
    kept = sum(piece.stat().st_size for piece in scratch.glob("*/*.piece"))
    require_disk(scratch, 2 * tokens * encoder.dtype.itemsize - kept, "encoding")  # Pieces and bins
    spreads = [spread and max_tokens > 0 and not any(map(is_remote, x)) for x in files.values()]
    by_tokens = max_tokens and not any(spreads)
    total, unit = (max_tokens * len(files), "tokens") if by_tokens else (sum(sizes), "bytes")
    with (
        open_executor(options, workers, ray_address) as executor,
        ThreadPoolExecutor(executor.workers) as pool,
        ThreadPoolExecutor(executor.workers) as writers,
        Progress("Encoding", total, unit) as progress,
    ):
        languages = {
            name: _Language(
                listed, scratch / str(n), options, executor, pool, progress, sizes[n], spreads[n]
            )
            for n, (name, listed) in enumerate(files.items())
        }
        try:
            jobs = {name: writers.submit(one.write, out / name) for name, one in languages.items()}
            for job in as_completed(jobs.values()):
                job.result()  # The first fault ends the run.
        finally:
            for language in languages.values():
                language.stop.set()
    reused = [flag for language in languages.values() for flag in language.reused.values()]
    if any(reused):
        say(f"Resumed: {sum(reused):,} of {len(reused):,} pieces came from an earlier run.")
    stats = {name: job.result() for name, job in jobs.items()}
    return Encoded(stats, encoder, why, len(reused), sum(reused))


def _sample(files: Sequence[str], options: ReadOptions) -> list[bytes]:
    documents = first_documents(files, options, SAMPLE_DOCUMENTS)
    size = max(SAMPLE_BYTES // len(documents), 256)
    return [text[:size].decode(errors="ignore").encode() for text in documents]
