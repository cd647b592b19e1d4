"""Count and rewrite the characters of UTF-8 without decoding it.

Nearly all of a corpus is ASCII and plain Arabic letters, which a few vectorised comparisons pass
over. Only the other characters are looked at one by one.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

_STEP = 1 << 18  # Bytes at a time, so that the arrays stay in the processor's cache
_GAP = b"\xff"  # UTF-8 never has this byte.
_STRETCH = 64  # Bytes. One call serves the characters that lie so close together.
_SAME, _IN_PLACE, _IN_CONTEXT = range(1, 4)
_VOWEL_MARKS = re.compile("[\u064b-\u0652\u0670]")  # They compose with nothing.
_JAMO = re.compile("[\u1160-\u11ff]")  # The letters that compose with the one before


def _decode(raw: NDArray[np.uint8], starts: NDArray[np.intp]) -> NDArray[np.integer]:
    """Return the code points that start at some places. None is ASCII."""
    leads = raw.take(starts)
    points = (leads & 0x1F).astype(np.uint32) << 6 | raw[1:].take(starts) & 0x3F
    for more, lead in ((2, 0xE0), (3, 0xF0)):
        longer = np.flatnonzero(leads >= lead)
        bits = points[longer] << 6 | raw[more:].take(starts[longer]) & 0x3F
        points[longer] = bits & (1 << 5 * more + 6) - 1
    return points


class Scan:
    """Texts end to end, and the `starts` and code `points` of those other characters."""

    def __init__(self, texts: Sequence[bytes]) -> None:
        self.texts, self.data = texts, bytearray().join([*texts, b"   "])
        raw, starts, points, self._plain = np.frombuffer(self.data, np.uint8), [], [], 0
        for at in range(0, len(raw) - 1, _STEP):
            second = raw[at + 1 : at + 1 + _STEP]
            first = raw[at : at + len(second)]
            # U+0621 to U+064A, less the tatweel
            is_plain = (first == 0xD8) & (second >= 0xA1) | (first == 0xD9) & (second - 0x81 < 10)
            self._plain += int(np.count_nonzero(is_plain))
            starts.append(at + np.flatnonzero((first >= 0xC0) ^ is_plain))
            points.append(_decode(raw, starts[-1]))
        self.starts, self.points = np.concatenate(starts), np.concatenate(points)
        self._counts = np.bincount(self.points)

    def counts(self) -> dict[int, int]:
        """Return code point -> count.

        ASCII letters all count as `a`, other ASCII as spaces, and plain Arabic letters as alef.
        """
        raw, letters, narrow = np.frombuffer(self.data, np.uint8)[:-3], 0, 0
        for part in np.split(raw, range(_STEP, len(raw), _STEP)):
            letters += int(np.count_nonzero((part | 0x20) - ord("a") < 26))
            narrow += int(np.count_nonzero(part < 0x80))
        lumped = {ord("a"): letters, ord(" "): narrow - letters, ord("ا"): self._plain}
        return lumped | {point: int(self._counts[point]) for point in self}

    def __iter__(self) -> Iterator[int]:
        """Yield the distinct code points."""
        return iter(np.flatnonzero(self._counts).tolist())


class Rewriter:
    """Applies a normalisation to UTF-8 texts, many times faster than calling it on them.

    `normalize` must act on each character alone, but for Unicode's composition; keep ASCII and
    plain Arabic letters as they are; and keep its own output as it is.
    """

    def __init__(self, normalize: Callable[[str], str]) -> None:
        self._normalize, self._form = normalize, cache(self._learn)
        # By code point, filled in as they are met. Forms are padded with gaps to the old size.
        self._kinds, self._forms = np.zeros(0x110000, np.uint8), np.zeros(0x110000, "S4")

    def __call__(self, scan: Scan, made: set[str] | None = None) -> list[bytes]:
        """Return the normal texts, using up the scan. `made` gains the characters that are new."""
        others = np.flatnonzero(self._kinds.take(scan.points) != _SAME)
        data, starts, points = scan.data, scan.starts[others], scan.points[others]
        bounds, made = np.cumsum([0, *map(len, scan.texts)]), set() if made is None else made
        for point in np.flatnonzero(np.bincount(points)).tolist():
            made.update(self._form(point))
        kinds, owners = self._kinds[points], np.searchsorted(bounds, starts, "right") - 1
        # A form that fits is written over its character, so that nothing moves.
        fits = kinds == _IN_PLACE
        forms = self._forms[points[fits]].view(np.uint8).reshape(-1, 4)
        hits, offsets = np.nonzero(forms)
        np.frombuffer(data, np.uint8)[starts[fits][hits] + offsets] = forms[hits, offsets]
        places, left = defaultdict(list), kinds == _IN_CONTEXT
        for owner, place in zip(owners[left].tolist(), starts[left].tolist(), strict=True):
            places[owner].append(place)
        result, ends = list(scan.texts), bounds.tolist()
        for n in np.flatnonzero(np.bincount(owners[kinds != _SAME])).tolist():
            result[n] = self._finish(data, ends[n], ends[n + 1], places[n], made)
        return result

    def _learn(self, point: int) -> str:
        form = self._normalize(chr(point))
        old, new = to_bytes(chr(point)), to_bytes(form)
        parts = _VOWEL_MARKS.sub("", unicodedata.normalize("NFKC", chr(point)))
        may_compose = {"Mn", "Mc", "Cn"} & set(map(unicodedata.category, parts))
        if may_compose or _JAMO.search(parts) or len(new) > len(old):
            self._kinds[point] = _IN_CONTEXT
        else:
            self._forms[point] = new.ljust(len(old), _GAP)
            self._kinds[point] = _SAME if new == old else _IN_PLACE
        return form

    def _finish(
        self, data: bytearray, done: int, end: int, places: list[int], made: set[str]
    ) -> bytes:
        """Return `data[done:end]` less its gaps, with the words around `places` normalised."""
        parts, view = list[bytes | memoryview](), memoryview(data)
        for place in places:
            if place >= done:
                start = max(data.rfind(b" ", done, place), done)
                stop = found if (found := data.find(b" ", place + _STRETCH, end)) >= 0 else end
                words = data[start:stop].replace(_GAP, b"").decode(errors="surrogatepass")
                if (normal := self._normalize(words)) != words:
                    made.update(normal)
                parts += view[done:start], to_bytes(normal)
                done = stop
        return b"".join([*parts, view[done:end]]).replace(_GAP, b"")


def to_bytes(text: str) -> bytes:
    """Encode a text, even one that holds half of a surrogate pair."""
    return text.encode(errors="surrogatepass")
