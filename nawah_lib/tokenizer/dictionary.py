"""Pre-tokens and tokens in the byte-level alphabet: as `dict.txt`, and as flat arrays.

`dict.txt` has a line for each type, `<pre-token> <count>`, most frequent first.
"""

import re
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple, Self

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
# A count of 18 digits fits in 64 bits.
_ENTRY = re.compile(rf"\s*([{re.escape(''.join(ALPHABET))}]+)\s+0*([1-9][0-9]{{0,17}})\s*")


def spell(text: str) -> str:
    """Write plain text in the byte-level alphabet."""
    return text.encode().decode("latin-1").translate(_SYMBOL_OF_BYTE)


def unspell(token: str) -> str:
    r"""Write a byte-level token as plain text. A byte that is part of a character shows as \xd8."""
    return bytes(map(_BYTE_OF_SYMBOL.__getitem__, token)).decode(errors="backslashreplace")


class Words(NamedTuple):
    """Word `w` is `symbols[starts[w]:starts[w + 1]]`, and occurs `counts[w]` times."""

    symbols: NDArray[np.uint8]
    starts: Numbers
    counts: Numbers

    @classmethod
    def pack(cls, dictionary: Mapping[str, int]) -> Self:
        """Pack byte-level pre-tokens and their counts, in the order given."""
        points = np.frombuffer("".join(dictionary).encode("utf-32-le", "surrogatepass"), np.uint32)
        symbols = _ID_OF_SYMBOL[np.minimum(points, 512)]
        if (symbols < 0).any() or "" in dictionary or min(dictionary.values(), default=1) < 1:
            raise InputError(
                "A dictionary has pre-tokens in GPT-2's byte-level alphabet, and no count below 1. "
                "Write ' the' as 'Ġthe', as `spell` does."
            )
        # The trainer numbers places with 32 bits, and sums weights of up to 2^21 with 64.
        if len(symbols) >= 2**29 or sum(len(word) * n for word, n in dictionary.items()) >= 2**42:
            raise InputError(
                "The dictionary is beyond the limits of 2^29 bytes of pre-tokens and 2^42 bytes "
                "of text. Make it from a sample of the corpus."
            )
        starts = np.cumsum([0, *map(len, dictionary)], dtype=np.int64)
        return cls(symbols.astype(np.uint8), starts, np.array([*dictionary.values()], np.int64))

    def texts(self, errors: str = "surrogateescape") -> list[str]:
        """Return each word as plain text. By default a stray byte becomes a lone surrogate."""
        data, starts = _BYTE_OF_ID[self.symbols].tobytes(), self.starts.tolist()
        return [data[start:end].decode(errors=errors) for start, end in pairwise(starts)]


class BpeModel(NamedTuple):
    """The tokens by id, and the merges in order, as rows of a left, a right and a new id."""

    tokens: list[str]
    merges: Numbers
    source: str = ""  # The folder that it was read from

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
    with atomic_path(Path(path)) as partial:
        partial.write_bytes("".join(f"{word} {counts[word]}\n" for word in ranked).encode())


def read_dictionary(path: str | Path) -> dict[str, int]:
    """Return pre-token -> count, in the file's order, which need not be sorted."""
    counts: dict[str, int] = {}
    for number, line in text_lines(str(path)):
        if (entry := _ENTRY.fullmatch(line)) and entry[1] not in counts:
            counts[entry[1]] = int(entry[2])
        elif line.strip():
            raise InputError(
                f"{path}, line {number}: {line[:60]!r} is {'a repeat' if entry else 'malformed'}. "
                "Give each byte-level pre-token one line, with a count from 1, as in 'Ġthe 1234'."
            )
    if not counts:
        raise InputError(f"{path}: the dictionary is empty. Give a dict.txt from 01_tokenizer.")
    return counts
