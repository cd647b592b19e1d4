"""`dict.txt`: a line for each pre-token type, `<pre-token> <count>`, most frequent first."""

from collections.abc import Mapping
from pathlib import Path

from tokenizers.pre_tokenizers import ByteLevel

from nawah_lib.corpus.text import text_lines
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import atomic_path

_MAX_DIGITS = 18  # so that a count fits in 64 bits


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
    alphabet = frozenset(ByteLevel.alphabet())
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
