"""Divide a corpus into partitions, and encode each into pieces, which outlive a crash.

Partitions and pieces follow from the corpus and the settings alone, never from the workers, so the
bins are the same bytes however the work was shared out or interrupted.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from itertools import compress, islice
from pathlib import Path
from typing import Any, get_args

import numpy as np
import safetensors.numpy
import xxhash
from numpy.typing import NDArray

from nawah_lib.bins.encoder import EncoderSpec, encode
from nawah_lib.bins.overlap import Overlap
from nawah_lib.corpus.characters import count_characters
from nawah_lib.corpus.options import Fault, ReadOptions, Reason
from nawah_lib.corpus.spans import Span, divide, span_texts, survey
from nawah_lib.runs.files import atomic_path

FORMAT_VERSION = 3  # It is in the name of the pieces' folder, so others are never read.
REASONS: tuple[str, ...] = (*get_args(Reason), "duplicate", "excluded")  # For leaving a record out
KEPT = -1
MAX_RECORDS = 1 << 16  # In a piece, however short they are
_SPACES = tuple(one.encode() for one in map(chr, range(0x3001)) if one.isspace())

Partition = tuple[Span, ...]
"""A part of one file, or several small files."""


@dataclass(frozen=True)
class PieceOptions:
    """What all the partitions of a run share."""

    encoder: EncoderSpec
    reading: ReadOptions
    piece_bytes: int
    deduplicate: bool
    exclude: Overlap | None  # Documents that it matches are left out.
    max_tokens: int  # Of each language; 0 for all


@dataclass(frozen=True)
class Piece:
    """Consecutive records of a partition, encoded."""

    tokens: NDArray
    lengths: NDArray[np.int32]  # (records,) 0 for one that is left out
    sizes: NDArray[np.int32]  # (records,) bytes of UTF-8
    reasons: NDArray[np.int8]  # (records,) a place in REASONS, or KEPT
    digests: NDArray[np.uint8]  # 16 bytes a record, or none
    characters: NDArray[np.int64]  # (distinct, 2): code point and count
    examples: dict[str, tuple[int, Fault]]  # reason -> its first fault's span, and that fault
    last: bool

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


def plan_partitions(files: Iterable[str], options: PieceOptions) -> Iterator[Partition]:
    """Divide large files and gather small ones. A file is opened only when its turn comes."""
    gathered: list[Span] = []
    held = 0
    for location in files:
        whole = survey(location, options.reading)
        # Opening a file has a price, above all a remote one, so a huge file gets longer partitions.
        size = min(max(whole.size // 64, options.piece_bytes), 32 * options.piece_bytes)
        for span in divide(whole, options.reading, size):
            weight = span.text_size or options.piece_bytes
            if gathered and (held + weight > options.piece_bytes or span.stop is not None):
                yield tuple(gathered)
                gathered, held = [], 0
            gathered.append(span)
            held += weight
    if gathered:
        yield tuple(gathered)


def encode_partition(options: PieceOptions, partition: Partition, skip: int) -> Iterator[Piece]:
    """Yield a partition's pieces after its first `skip` records.

    A fault that stops the run ends the partition too, but is not raised here: `max_tokens` may be
    reached before it.
    """
    items = (
        (n, item) for n, span in enumerate(partition) for item in span_texts(span, options.reading)
    )
    records = islice(items, skip, None)
    while not (piece := _next_piece(options, records)).last:
        yield piece
    yield piece


def _next_piece(options: PieceOptions, records: Iterator[tuple[int, bytes | Fault]]) -> Piece:
    texts: list[bytes] = []
    faults: dict[int, int] = {}  # record -> its reason
    examples: dict[str, tuple[int, Fault]] = {}
    held, last = 0, True
    for span, item in records:
        if isinstance(item, bytes):
            texts.append(item)
            held += len(item)
        else:
            faults[len(texts)] = REASONS.index(item.reason)
            texts.append(b"")
            examples.setdefault(item.reason, (span, item))
            if item.stops(options.reading.on_error):
                break
        if held >= options.piece_bytes or len(texts) == MAX_RECORDS:
            last = False
            break
    reasons, lengths = np.full(len(texts), KEPT, np.int8), np.zeros(len(texts), np.int32)
    if options.exclude:
        reasons[options.exclude.matches(texts)] = REASONS.index("excluded")
    reasons[list(faults)] = list(faults.values())
    kept = list(compress(texts, (reasons == KEPT).tolist()))
    characters = count_characters(b"".join(kept))
    tokens, lengths[reasons == KEPT] = encode(options.encoder, kept, characters)
    reasons[(reasons == KEPT) & (lengths == 0)] = REASONS.index("empty")
    sizes = np.fromiter(map(len, texts), np.int32, len(texts))
    digests = np.frombuffer(b"".join(map(_copy_digest, texts if options.deduplicate else ())), "u1")
    counts = np.array(list(characters.items()), np.int64)
    return Piece(tokens, lengths, sizes, reasons, digests, counts, examples, last)


def _copy_digest(text: bytes) -> bytes:
    """Return a digest that a document shares with copies of other line ends or outer whitespace."""
    if text.startswith(_SPACES) or text.endswith(_SPACES):  # Decoding every text would be slow.
        text = text.decode().strip().encode()
    if b"\r" in text:
        text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return xxhash.xxh3_128_digest(text)
