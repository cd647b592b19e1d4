"""Tags that mark spans of words: the entities that they spell, and the sequences that are legal."""

import re
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

SCHEME_KEY = "nawah_tag_scheme"  # In a tagger's config.json
SPAN_TAG = re.compile(r"O|[BIESLU]([-_].+)?", re.IGNORECASE)
_NEARLY_ALL = 0.98  # Labelled data has a few broken entities.


def as_iobes(tag: str) -> str:
    """Write a tag of the IO, BIO or BILOU scheme as one of IOBES."""
    if not SPAN_TAG.fullmatch(tag):
        return f"I-{tag}"
    return tag[0].upper().translate(str.maketrans("LU", "ES")) + tag[1:]


def _continues(before: str, tag: str) -> bool:
    return tag[0] in "IE" and before[0] in "BI" and tag[2:] == before[2:]


def entities(tags: Sequence[str]) -> list[tuple[str, int, int]]:
    """Return each entity's label and its first and last word, as conlleval and seqeval do."""
    found: list[tuple[str, int, int]] = []
    before = "O"
    for place, one in enumerate(map(as_iobes, tags)):
        if _continues(before, one):
            found[-1] = (*found[-1][:2], place)
        elif one != "O":
            found.append((one[2:], place, place))
        before = one
    return found


class Scheme(NamedTuple):
    """Which ends of an entity have a tag of their own. With neither, any sequence is legal."""

    opens: bool = False  # Its first tag is B or S, as in BIO and IOBES.
    closes: bool = False  # Its last tag is E or S, as in IOBES.

    @classmethod
    def of(cls, sentences: Iterable[Sequence[str]]) -> Self:
        """Return the scheme that some sentences' tags follow."""
        ends = [
            (as_iobes(tags[first])[0] in "BS", as_iobes(tags[last])[0] in "ES")
            for tags in sentences
            for _, first, last in entities(tags)
        ]
        return cls(*(np.mean(ends, axis=0) >= _NEARLY_ALL).tolist()) if ends else cls()

    def decode(self, logits: NDArray[Any], labels: Sequence[str]) -> NDArray[np.intp]:
        """Return the legal tags with the largest sum of (words, labels) logits, by Viterbi."""
        path = logits.argmax(axis=1)
        if not any(self):
            return path
        steps, edge = _transitions(self, tuple(labels)), len(labels)
        if not steps[np.r_[edge, path], np.r_[path, edge]].any():
            return path
        best, pointers = steps[edge, :edge] + logits[0], []
        for own in logits[1:]:
            totals = best[:, None] + steps[:edge, :edge]  # (tag before, tag)
            pointers.append(totals.argmax(axis=0))
            best = totals.max(axis=0) + own
        path[-1] = (best + steps[:edge, edge]).argmax()
        for place in reversed(range(len(pointers))):
            path[place] = pointers[place][path[place + 1]]
        return path


@cache
def _transitions(scheme: Scheme, labels: tuple[str, ...]) -> NDArray[np.float64]:
    """Return 0 where a tag may follow another, and else -inf. The last is a sentence's edge."""

    def is_legal(before: str, tag: str) -> bool:
        broken = (scheme.opens and tag[0] in "IE") or (scheme.closes and before[0] in "BI")
        return not broken or _continues(before, tag)

    tags = [*map(as_iobes, labels), "O"]
    return np.where([[is_legal(before, tag) for tag in tags] for before in tags], 0.0, -np.inf)
