"""The unit of work, a task, and what it gives: pieces of encoded text that outlive a crash.

Tasks and pieces follow from the corpus and the settings alone, never from the workers, so the
bins are the same bytes however the work was shared out or interrupted.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from typing import Any, get_args

import numpy as np
import safetensors.numpy
import xxhash
from numpy.typing import NDArray

from nawah_lib.bins.encoder import Recipe, encode
from nawah_lib.corpus.characters import count_characters
from nawah_lib.corpus.faults import Fault, Reason
from nawah_lib.corpus.options import ReadOptions
from nawah_lib.corpus.spans import Span, divide, span_texts, survey
from nawah_lib.runs.files import atomic_path

FORMAT_VERSION = 1  # It is in the name of the pieces' folder, so others are never read.
REASONS: tuple[Reason, ...] = get_args(Reason)
MAX_RECORDS = 1 << 16  # In a piece, however short they are

Task = tuple[Span, ...]
"""A part of one file, or several small files."""


@dataclass(frozen=True)
class Job:
    """What all the tasks of a run share."""

    recipe: Recipe
    options: ReadOptions
    piece_bytes: int
    digests: bool  # Whether duplicates will be looked for


@dataclass(frozen=True)
class Piece:
    """Consecutive records of a task, encoded."""

    tokens: NDArray
    lengths: NDArray[np.int32]  # (documents,)
    sizes: NDArray[np.int32]  # (documents,) bytes of UTF-8
    digests: NDArray[np.uint8]  # 16 bytes a document, or none
    faults: NDArray[np.int32]  # (faults, 2): the documents before each, and its reason's number
    characters: NDArray[np.int64]  # (distinct, 2): code point and count
    examples: dict[str, tuple[int, Fault]]  # reason -> its first fault's span, and that fault
    last: bool

    @property
    def records(self) -> int:
        """How many of the task's records it covers."""
        return len(self.lengths) + len(self.faults)

    def save(self, path: Path) -> None:
        """Write it atomically. A checksum stands in for waiting on the disk."""
        arrays = {name: v for name, v in vars(self).items() if isinstance(v, np.ndarray)}
        examples = {reason: (span, asdict(f)) for reason, (span, f) in self.examples.items()}
        notes = json.dumps([examples, self.last]).encode()
        data = safetensors.numpy.save({**arrays, "notes": np.frombuffer(notes, np.uint8)})
        with atomic_path(path, durable=False) as partial, partial.open("wb") as file:
            file.writelines([xxhash.xxh3_64_digest(data), data])

    @classmethod
    def load(cls, path: Path) -> "Piece | None":
        """Read a saved piece; one that is missing or damaged gives None."""
        if not path.is_file():
            return None
        with path.open("rb", buffering=0) as file:
            checksum, data = file.read(8), file.readall()
        if checksum != xxhash.xxh3_64_digest(data):
            return None
        arrays: dict[str, Any] = safetensors.numpy.load(data)
        examples, last = json.loads(arrays.pop("notes").tobytes())
        faults = {reason: (span, Fault(**fault)) for reason, (span, fault) in examples.items()}
        return cls(**arrays, examples=faults, last=last)


def plan_tasks(files: Iterable[str], job: Job) -> Iterator[Task]:
    """Divide large files and gather small ones. Files are opened only as tasks are asked for."""
    gathered: list[Span] = []
    held = 0
    for location in files:
        whole = survey(location, job.options)
        # Opening a file has a price, above all a remote one, so a huge file gets longer tasks.
        size = min(max(whole.size // 64, job.piece_bytes), 32 * job.piece_bytes)
        for span in divide(whole, job.options, size):
            weight = span.text_size or job.piece_bytes
            if gathered and (held + weight > job.piece_bytes or span.stop is not None):
                yield tuple(gathered)
                gathered, held = [], 0
            gathered.append(span)
            held += weight
    if gathered:
        yield tuple(gathered)


def encode_task(job: Job, task: Task, skip: int, budget: int) -> Iterator[Piece]:
    """Yield a task's pieces after its first `skip` records, until they hold `budget` tokens.

    A fault that stops the run ends the task too, but is not raised here: `max_tokens` may be
    reached before it.
    """
    items = ((n, item) for n, span in enumerate(task) for item in span_texts(span, job.options))
    records = islice(items, skip, None)
    while budget > 0:
        piece = _next_piece(job, records)
        yield piece
        budget = 0 if piece.last else budget - len(piece.tokens)


def _next_piece(job: Job, records: Iterator[tuple[int, bytes | Fault]]) -> Piece:
    texts: list[bytes] = []
    faults: list[tuple[int, int]] = []
    examples: dict[str, tuple[int, Fault]] = {}
    held, last = 0, True
    for count, (span, item) in enumerate(records, 1):
        if isinstance(item, bytes):
            texts.append(item)
            held += len(item)
        else:
            faults.append((len(texts), REASONS.index(item.reason)))
            examples.setdefault(item.reason, (span, item))
            if item.stops(job.options.on_error):
                break
        if held >= job.piece_bytes or count == MAX_RECORDS:
            last = False
            break
    tokens, lengths = encode(job.recipe, texts)
    digests = b"".join(map(xxhash.xxh3_128_digest, texts if job.digests else ()))
    return Piece(
        tokens=tokens,
        lengths=lengths,
        sizes=np.fromiter(map(len, texts), np.int32, len(texts)),
        digests=np.frombuffer(digests, np.uint8),
        faults=np.array(faults, np.int32).reshape(-1, 2),
        characters=np.array(list(count_characters(b"".join(texts)).items()), np.int64),
        examples=examples,
        last=last,
    )
