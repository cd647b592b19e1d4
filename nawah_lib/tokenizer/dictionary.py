"""Pre-tokens and tokens in the byte-level alphabet: as `dict.txt`, and as flat arrays.

`dict.txt` has a line for each type, `<pre-token> <count>`, most frequent first.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from nawah_lib.corpus.text import text_lines
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import atomic_path

Merge = tuple[str, str]
Numbers = NDArray[np.int64]

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = _PRINTABLE + sorted(set(range(256)) - set(_PRINTABLE))
ALPHABET = [*map(chr, _PRINTABLE), *map(chr, range(256, 512 - len(_PRINTABLE)))]
"""GPT-2's 256 byte symbols in code-point order, which is the order of their ids."""

_ID_OF_SYMBOL = np.full(513, -1, np.int16)
_ID_OF_SYMBOL[[*map(ord, ALPHABET)]] = np.arange(256)
_BYTE_OF_ID = np.array(_BYTES, np.uint8)
_SYMBOL_OF_BYTE = dict(zip(_BYTES, ALPHABET, strict=True))
_BYTE_OF_SYMBOL = dict(zip(ALPHABET, _BYTES, strict=True))

# The trainer numbers places with 32 bits, and sums weights of up to 2^21 with 64.
MOST_BYTES = 2**29
MOST_TEXT_BYTES = 2**42
_MAX_DIGITS = 18  # so that a count fits in 64 bits


def spell(text: str) -> str:
    """Write plain text in the byte-level alphabet."""
    return text.encode().decode("latin-1").translate(_SYMBOL_OF_BYTE)


def unspell(token: str) -> str:
    r"""Write a byte-level token as plain text. A byte that is part of a character shows as \xd8."""
    return bytes(map(_BYTE_OF_SYMBOL.__getitem__, token)).decode(errors="backslashreplace")


@dataclass(frozen=True)
class Words:
    """Word `w` is `symbols[starts[w]:starts[w + 1]]`, and occurs `counts[w]` times."""

    symbols: NDArray[np.uint8]
    starts: Numbers
    counts: Numbers

    @classmethod
    def pack(cls, dictionary: Mapping[str, int]) -> Self:
        """Pack byte-level pre-tokens and their counts, in the order given."""
        if min(dictionary.values(), default=1) < 1 or "" in dictionary:
            raise InputError("A dictionary holds no empty pre-token, and no count below 1.")
        joined = "".join(dictionary)
        text_bytes = sum(len(word) * count for word, count in dictionary.items())
        if len(joined) >= MOST_BYTES or text_bytes >= MOST_TEXT_BYTES:
            raise InputError(
                f"The dictionary has {len(joined):,} bytes of pre-tokens and stands for "
                f"{text_bytes:,} bytes of text; the limits are 2^29 and 2^42. "
                "Make it from a sample of the corpus."
            )
        points = np.frombuffer(joined.encode("utf-32-le", "surrogatepass"), np.uint32)
        symbols = _ID_OF_SYMBOL[np.minimum(points, 512)]
        if (symbols < 0).any():
            raise InputError(
                f"The dictionary holds {joined[symbols.argmin()]!r}, which is not in GPT-2's "
                "byte-level alphabet. Write ' the' as 'Ġthe'."
            )
        starts = np.cumsum([0, *map(len, dictionary)], dtype=np.int64)
        return cls(symbols.astype(np.uint8), starts, np.array([*dictionary.values()], np.int64))

    def texts(self) -> list[str]:
        """Return each word as plain text. A byte that is not UTF-8 becomes a lone surrogate."""
        data, starts = _BYTE_OF_ID[self.symbols].tobytes(), self.starts.tolist()
        return [data[start:end].decode(errors="surrogateescape") for start, end in pairwise(starts)]


@dataclass(frozen=True)
class BpeModel:
    """The tokens by id, and the merges in order, as rows of a left, a right and a new id."""

    tokens: list[str]
    merges: Numbers
    source: str = ""  # The file that it was read from, for errors

    @classmethod
    def from_pairs(cls, pairs: Numbers) -> Self:
        """Start from the 256 bytes, and give the next id to what each pair of ids makes."""
        tokens = list(ALPHABET)
        for left, right in zip(*pairs.T.tolist(), strict=True):
            tokens.append(tokens[left] + tokens[right])
        return cls(tokens, np.column_stack([pairs, np.arange(len(ALPHABET), len(tokens))]))

    def spelt_merges(self) -> list[Merge]:
        """Return each merge's two tokens."""
        return list(zip(*np.array(self.tokens, object)[self.merges.T[:2]], strict=True))


def write_dictionary(path: str | Path, counts: Mapping[str, int]) -> None:
    """Write byte-level pre-tokens atomically; equal counts go in code-point order."""
    ranked = sorted(sorted(counts), key=counts.__getitem__, reverse=True)
    with (
        atomic_path(Path(path)) as partial,
        partial.open("w", encoding="utf-8", newline="") as file,
    ):
        file.writelines(f"{word} {counts[word]}\n" for word in ranked)


def read_dictionary(path: str | Path) -> dict[str, int]:
    """Return pre-token -> count, in the file's order, which need not be sorted.

    A byte-order mark, CRLF, blank lines and the kind of space between the two fields make no
    difference. Anything else raises InputError with the file and the line.
    """
    alphabet = frozenset(ALPHABET)
    counts: dict[str, int] = {}
    for number, line in text_lines(str(path)):
        if not (fields := line.split()):
            continue
        word, count = fields[0], fields[-1]
        if len(fields) != 2:
            cause = f"{line.strip()[:60]!r} is not a pre-token and a count"
        elif not (count.isdecimal() and len(count) <= _MAX_DIGITS and int(count)):
            cause = f"the count {count[:60]!r} is not a whole number from 1 to 10^{_MAX_DIGITS}"
        elif not alphabet.issuperset(word):
            stray = next(symbol for symbol in word if symbol not in alphabet)
            cause = f"{stray!r} in {word[:60]!r} is not in GPT-2's byte-level alphabet"
        elif word in counts:
            cause = f"the pre-token {word[:60]!r} is on an earlier line too"
        else:
            counts[word] = int(count)
            continue
        raise InputError(
            f"{path}, line {number}: {cause}. Give each pre-token one line, such as 'Ġthe 1234', "
            "as 01_tokenizer writes them."
        )
    if not counts:
        raise InputError(f"{path}: the dictionary is empty. Give a dict.txt from 01_tokenizer.")
    return counts
