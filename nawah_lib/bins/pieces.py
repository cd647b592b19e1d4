"""Divide a corpus into partitions, and encode each into pieces, which outlive a crash.

Partitions and pieces follow from the corpus and the settings alone, never from the workers, so the
bins are the same bytes however the work was shared out or interrupted.
"""

import json
from collections.abc import Generator, Iterable, Iterator
from dataclasses import asdict, dataclass
from itertools import compress, count, islice
from pathlib import Path
from typing import Any, get_args

import numpy as np
import safetensors.numpy
import xxhash
from numpy.typing import NDArray

from nawah_lib.bins.encoder import EncoderSpec, encode
from nawah_lib.bins.overlap import Overlap
from nawah_lib.corpus.options import Fault, ReadOptions, Reason
from nawah_lib.corpus.spans import Span, divide, span_texts, survey
from nawah_lib.corpus.utf8 import Scan
from nawah_lib.runs.files import atomic_path

FORMAT_VERSION = 5  # It is in the name of the pieces' folder, so others are never read.
REASONS: tuple[str, ...] = (*get_args(Reason), "duplicate", "excluded", "unsampled")  # To leave out
DUPLICATE, EXCLUDED, UNSAMPLED = range(len(REASONS))[-3:]
KEPT = -1
_RETURN = ord("\r")  # As a number, it is found sooner in a short text.
MAX_RECORDS = 1 << 16  # In a piece, however short they are
_SPACES = tuple(one.encode() for one in map(chr, range(0x3001)) if one.isspace())
_FIRST_BYTES, _LAST_BYTES = ({space[end] for space in _SPACES} for end in (0, -1))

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
    digests: NDArray[np.uint8]  # (records, 16), or no rows where nothing needs them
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


def ranks(digests: NDArray[np.uint8]) -> NDArray[np.float64]:
    """Return each record's place in a random order, from 0 to 1. A sample takes the lowest."""
    return digests.view("<u8")[:, 0] / 2.0**64


def encode_partition(
    options: PieceOptions, partition: Partition, skip: int, share: float | None
) -> Generator[Piece, None, None]:
    """Yield a partition's pieces after its first `skip` records.

    With a `share`, only the documents up to that rank are encoded. A fault that stops the run ends
    the partition too, but is not raised here: `max_tokens` may be reached before it.
    """
    items = (
        (n, item) for n, span in enumerate(partition) for item in span_texts(span, options.reading)
    )
    records = islice(items, skip, None)
    while not (piece := _next_piece(options, records, share)).last:
        yield piece
    yield piece


def _next_piece(
    options: PieceOptions, records: Iterator[tuple[int, bytes | Fault]], share: float | None
) -> Piece:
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
    if options.deduplicate:
        found = map(_copy_digest, texts)
    else:  # Seeded by their places, copies are sampled apart.
        found = map(xxhash.xxh3_128_digest, () if share is None else texts, count())
    digests = np.frombuffer(b"".join(found), np.uint8).reshape(-1, 16)
    if share is not None:
        reasons[ranks(digests) > share] = UNSAMPLED
    reasons[list(faults)] = list(faults.values())
    kept = list(compress(texts, (reasons == KEPT).tolist()))
    if options.exclude:
        matched = options.exclude.matches(kept)
        reasons[np.flatnonzero(reasons == KEPT)[matched]] = EXCLUDED
        kept = list(compress(kept, (~matched).tolist()))
    characters = (scan := Scan(kept)).counts()
    tokens, lengths[reasons == KEPT] = encode(options.encoder, kept, scan)
    reasons[(reasons == KEPT) & (lengths == 0)] = REASONS.index("empty")
    sizes = np.fromiter(map(len, texts), np.int32, len(texts))
    counts = np.array(list(characters.items()), np.int64)
    return Piece(tokens, lengths, sizes, reasons, digests, counts, examples, last)


def _copy_digest(text: bytes) -> bytes:
    """Return a digest that a document shares with copies of other line ends or outer whitespace."""
    # Decoding every text would be slow, and so would trying every space on it.
    may_be_padded = text and (text[0] in _FIRST_BYTES or text[-1] in _LAST_BYTES)
    if may_be_padded and (text.startswith(_SPACES) or text.endswith(_SPACES)):
        text = text.decode().strip().encode()
    if _RETURN in text:
        text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return xxhash.xxh3_128_digest(text)
