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

FORMAT_VERSION = 2  # It is in the name of the pieces' folder, so others are never read.
REASONS: tuple[Reason, ...] = get_args(Reason)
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


@dataclass(frozen=True)
class Piece:
    """Consecutive records of a partition, encoded."""

    tokens: NDArray
    lengths: NDArray[np.int32]  # (documents,)
    sizes: NDArray[np.int32]  # (documents,) bytes of UTF-8
    excluded: NDArray[np.bool_]  # (documents,) These have no tokens.
    digests: NDArray[np.uint8]  # 16 bytes a document, or none
    faults: NDArray[np.int32]  # (faults, 2): the documents before each, and its reason's number
    characters: NDArray[np.int64]  # (distinct, 2): code point and count
    examples: dict[str, tuple[int, Fault]]  # reason -> its first fault's span, and that fault
    last: bool

    @property
    def records(self) -> int:
        """How many of the partition's records it covers."""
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


def encode_partition(
    options: PieceOptions, partition: Partition, skip: int, budget: int
) -> Iterator[Piece]:
    """Yield a partition's pieces after its first `skip` records, until they hold `budget` tokens.

    A fault that stops the run ends the partition too, but is not raised here: `max_tokens` may be
    reached before it.
    """
    items = (
        (n, item) for n, span in enumerate(partition) for item in span_texts(span, options.reading)
    )
    records = islice(items, skip, None)
    while budget > 0:
        piece = _next_piece(options, records)
        yield piece
        budget = 0 if piece.last else budget - len(piece.tokens)


def _next_piece(options: PieceOptions, records: Iterator[tuple[int, bytes | Fault]]) -> Piece:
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
            if item.stops(options.reading.on_error):
                break
        if held >= options.piece_bytes or count == MAX_RECORDS:
            last = False
            break
    excluded = options.exclude.matches(texts) if options.exclude else np.zeros(len(texts), bool)
    allowed = list(compress(texts, ~excluded)) if excluded.any() else texts
    characters = count_characters(b"".join(allowed))
    lengths = np.zeros(len(texts), np.int32)
    tokens, lengths[~excluded] = encode(options.encoder, allowed, characters)
    digests = b"".join(map(_copy_digest, texts if options.deduplicate else ()))
    return Piece(
        tokens=tokens,
        lengths=lengths,
        sizes=np.fromiter(map(len, texts), np.int32, len(texts)),
        excluded=excluded,
        digests=np.frombuffer(digests, np.uint8),
        faults=np.array(faults, np.int32).reshape(-1, 2),
        characters=np.array(list(characters.items()), np.int64),
        examples=examples,
        last=last,
    )


def _copy_digest(text: bytes) -> bytes:
    """Return a digest that a document shares with copies of other line ends or outer whitespace."""
    if text.startswith(_SPACES) or text.endswith(_SPACES):  # Decoding every text would be slow.
        text = text.decode().strip().encode()
    if b"\r" in text:
        text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return xxhash.xxh3_128_digest(text)
