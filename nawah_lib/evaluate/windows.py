"""How the encoder reads a text of any length: in windows of ids, whose outputs are combined."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import regex
from numpy.typing import NDArray
from tokenizers import Tokenizer, normalizers

from nawah_lib.runs.errors import InputError
from nawah_lib.tokenizer.normal_form import end_stripper

WINDOWS_KEY = "nawah_windows"  # In a classifier's config.json
_PASSAGE = 4096  # Characters that are encoded at a time, as that takes 100 bytes for each
_HELD = 256  # Texts at a time
_BLOCK = 2048  # Tokens of a long text that are run at a time
_OVERLAP = 32  # Tokens, at most: about a sentence
_DRIFT = 0.1  # How much likelier a fragment must be to fall to the ordinary label than from it
_SHORTEST = 8  # Tokens of a window
UNSEEN = r"\p{Mn}\p{Cf}\u0640"  # Vowel marks, direction marks and tatweel
_VISIBLE = regex.compile(rf"[^\s{UNSEEN}]")

Text = str | tuple[str, str]
Array = NDArray[Any]
Run = Callable[[dict[str, Array]], Array]  # A model, on one padded batch


class Window(NamedTuple):
    """One input of the encoder."""

    ids: list[int]
    places: Any = None  # Of its words' first tokens; None for one output for the whole window
    types: Any = None  # Its token_type_ids
    stop: int = 0  # Where its last word ends

    def read(self, outputs: Array) -> Array:
        """Return a row for each word, the mean of its tokens' `outputs`, or one for the window."""
        if self.places is None:
            return outputs[None]
        counts = np.diff(self.places, append=self.stop).clip(min=1).astype(outputs.dtype)
        return np.add.reduceat(outputs[: self.stop], self.places) / counts[:, None]


@dataclass(frozen=True)
class Windowing:
    """Where long texts are split, and how their windows' outputs become one.

    Lengths count a text's own tokens, without the marks that the tokenizer puts around them.
    `combine` is one of these:

    - `mean` or `max`, of each output.
    - `surest`: the most confident window.
    - `adaptive`: that window if it is `standout` times as confident as they are on average, as one
      sentence among other text is; and else the mean, as suits a topic.
    - `guard`: the window in which the `ordinary` label, which means "nothing here", is least
      likely. Each window is a chance of a false alarm, so that label's odds are multiplied by
      their number, up to `odds`.
    - `unanimous`: the mean if all windows have one likeliest label, and else NaN.
    """

    longest: int  # A text or a pair of so many tokens is read whole.
    length: int  # Of each window of a longer one
    overlap: int = 0
    combine: str = "mean"
    ordinary: int | None = None
    odds: float = 20.0
    standout: float = 1.6

    @classmethod
    def fitting(cls, room: int, trained_on: Sequence[Sequence[int]] = ()) -> Self:
        """Return a classifier's, given the lengths of the one or two sides of its training texts.

        A sentence is lost in the mean of a window much longer than those, so none is.
        """
        longest = length = room
        if len(trained_on):
            longest = min(room, 2 * max(_SHORTEST, *map(sum, trained_on)))
            usual = np.quantile(list(map(max, trained_on)), 0.9)
            length = min(room, max(_SHORTEST, int(usual)))
        return cls(longest, length, min(_OVERLAP, length // 2))

    def combined(self, outputs: Array) -> Array:
        """Return a text's output, given its (windows, outputs)."""
        return outputs[0] if len(outputs) == 1 else self.gathered([outputs])[0]

    def gathered(self, blocks: Iterable[Array]) -> tuple[Array, int]:
        """Return a text's output and its number of windows, given their outputs a few at a time."""
        count, total, confidence, labels = 0, np.zeros(1), 0.0, set[int]()
        kept: list[Array] = []  # What `_decisive` gives for the windows so far
        for outputs in blocks:
            count, total = count + len(outputs), total + outputs.sum(axis=0, dtype=np.float64)
            confidence += _confidence(outputs).sum() if self.combine == "adaptive" else 0
            labels.update(outputs.argmax(axis=1).tolist())
            kept = [self._decisive(np.vstack([*kept, outputs]))]
        best, mean = kept[0], (total / count).astype(outputs.dtype)
        match self.combine:
            case "guard":
                best[self.ordinary] += np.log(min(count, self.odds))
            case "adaptive" if _confidence(best[None])[0] < self.standout * confidence / count:
                best = mean
            case "unanimous" if len(labels) > 1:
                best = np.full_like(mean, np.nan)
            case "mean" | "unanimous":
                best = mean
        return best, count

    def _decisive(self, outputs: Array) -> Array:
        if self.combine in ("surest", "adaptive"):
            return outputs[_confidence(outputs).argmax()]
        if self.combine == "guard":
            return outputs[log_softmax(outputs.astype(np.float64))[:, self.ordinary].argmin()]
        return outputs.max(axis=0)

    def with_ordinary(self, logits: Array, labels: Array) -> Self:
        """Return this with the label, if any, that the `fragments` of labelled texts fall to.

        Part of a hateful text is often harmless, but no part of a harmless one is hateful.
        """
        given, drifts = logits.argmax(axis=1), {}
        for label in np.unique(labels).tolist():
            own = labels == label
            # Each side counts alike, however rare the hateful texts are.
            if not own.all():
                drifts[label] = np.mean(given[~own] == label) - np.mean(given[own] != label)
        likely = [label for label, drift in drifts.items() if drift > _DRIFT]
        if not likely:
            return self
        return replace(self, combine="guard", ordinary=max(likely, key=drifts.__getitem__))


def _confidence(logits: Array) -> Array:
    return np.exp(log_softmax(logits.astype(np.float64)).max(axis=1))


def fragments(texts: Sequence[str]) -> list[str]:
    """Return another third of each text in turn, three times over, so that it is as long."""
    found = []
    for number, text in enumerate(texts):
        words = text[:_PASSAGE].split()
        start, stop = (len(words) * (number % 3 + end) // 3 for end in (0, 1))
        found.append(" ".join(3 * words[start : max(start + 1, stop)]))
    return found


def as_texts(texts: Any, pairs: bool = True) -> list[Any]:
    """Return a caller's text, texts or `pairs` as a list. A table's missing value is empty."""

    def checked(one: Any, may_be_pair: bool) -> Any:
        if may_be_pair and isinstance(one, tuple | list | np.ndarray) and len(one) == 2:
            return checked(one[0], False), checked(one[1], False)
        if not isinstance(one, str) and pd.isna(one) is not True:
            wanted = "texts or pairs of them" if pairs else "single texts"
            raise InputError(f"This takes {wanted}, and {one!r:.60} is not one. Give it as text.")
        return one if isinstance(one, str) else ""

    if isinstance(texts, pd.DataFrame):  # Which would give its columns' names
        raise InputError("This takes texts, not a table. Give the column that holds them.")
    return [checked(one, pairs) for one in ([texts] if isinstance(texts, str) else texts)]


def is_blank(text: Text) -> bool:
    """Tell whether a text, or a pair, shows nothing."""
    return not _VISIBLE.search(text if isinstance(text, str) else "".join(text))


def log_softmax(logits: Array) -> Array:
    """Return the log-probabilities of (rows, labels) logits."""
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


class Splitter:
    """Turns texts, or pairs, into windows."""

    def __init__(self, tokenizer: Tokenizer, pad_id: int, pair: bool = False) -> None:
        """From here on, `tokenizer` neither truncates nor pads, and reads "[MASK]" as text."""
        self._tokenizer, self.pad_id = tokenizer, pad_id
        tokenizer.no_truncation()
        tokenizer.no_padding()
        tokenizer.encode_special_tokens = True
        row = tokenizer.encode("a", "a" if pair else None)
        ids, types, marks = row.ids, row.type_ids, row.special_tokens_mask
        self.marks, self._anchor = sum(marks), len(self._encode(["a"])[0])
        # An input's parts, each with its type: the id of a mark, or None for a side's own ids
        starts = [i for i, mark in enumerate(marks) if not mark][:: max(1, self._anchor)]
        kept = [i for i, mark in enumerate(marks) if mark or i in starts]
        self._layout = [(ids[i] if marks[i] else None, types[i]) for i in kept]
        if not starts:  # The tokenizer drops our probe.
            self._layout[self.marks // 2 : self.marks // 2] = [(None, 0)] * (1 + pair)

    def _encode(self, texts: list[str]) -> list[list[int]]:
        if 1 < len(texts) < 8:  # A batch would wake threads, which takes longer.
            return [ids for text in texts for ids in self._encode([text])]
        return [row.ids for row in self._tokenizer.encode_batch_fast(texts, False, False)]

    def sides(self, texts: Iterable[Text]) -> Iterator[list[Any]]:
        """Yield the ids of each text's one or two sides."""
        stream = ([text] if isinstance(text, str) else text for text in texts)
        while some := list(islice(stream, _HELD)):
            starts = iter(self._encode([next(passages(side), "") for own in some for side in own]))
            for own in some:
                yield [self._whole(side, next(starts)) for side in own]

    def _whole(self, text: str, start: list[int]) -> Any:
        """Return a text's ids, given those of its first passage."""
        if len(text) <= _PASSAGE:
            return start
        parts = [np.array(start, np.int32)]
        for passage in islice(passages(text), 1, None):
            # After another word, a passage starts with the token that it has inside the text.
            (ids,) = self._encode([f"a {passage.removeprefix(' ')}"])
            parts.append(np.array(ids[self._anchor :], np.int32))
        return np.concatenate(parts)

    def split(self, sides: Sequence[Any], how: Windowing) -> Iterator[Window]:
        """Yield the windows of one text's `sides`, in which each token is read.

        Each window of a pair's longer side has the shorter one beside it or, if that is long
        too, the part of it that is as far along.
        """
        if sum(map(len, sides)) <= how.longest:
            yield self._framed(sides)
            return
        short = min(map(len, sides)) if sides[1:] else 0
        sizes = [max(1, min(short, how.longest // 2))] * len(sides)
        longer = int(np.argmax(list(map(len, sides))))
        sizes[longer] = max(1, min(how.length, how.longest - (sizes[0] if short else 0)))
        starts = []
        for side, size in zip(sides, sizes, strict=True):
            overlap = min(how.overlap, size // 2)
            starts.append(range(0, max(1, len(side) - overlap), size - overlap))
        for number in range(count := max(map(len, starts))):
            at = (own[number * len(own) // count] for own in starts)
            yield self._framed([s[i : i + n] for s, i, n in zip(sides, at, sizes, strict=True)])

    def _framed(self, sides: Sequence[Any]) -> Window:
        ids, types, remaining = list[int](), list[int](), iter(sides)
        for mark, kind in self._layout:
            own = next(remaining) if mark is None else [mark]
            ids += own if isinstance(own, list) else own.tolist()
            types += [kind] * len(own)
        return Window(ids or [self.pad_id], None, types or [0])

    def by_word(self, text: str, max_length: int) -> list[Window]:
        """Split a sentence between words, so that each word is read once."""
        encoded = self._tokenizer.encode(text)  # As running text, so each word has its space
        own = [i for i, number in enumerate(encoded.sequence_ids) if number is not None]
        ids = encoded.ids or [self.pad_id]
        first, stop = (own[0], own[-1] + 1) if own else (0, 1)
        before, inner, after = ids[:first], ids[first:stop], ids[stop:]
        starts = np.cumsum([0, *(len(word) + 1 for word in text.split(" "))])[:-1]
        ends = [end for _, end in encoded.offsets[first:stop]]
        # A word that the normaliser drops whole is read at its neighbour.
        heads = np.searchsorted(ends, starts, side="right").clip(max=len(inner) - 1)
        room, windows, start = max_length - len(before) - len(after), [], 0
        while start <= heads[-1]:
            # A window ends before the word that would not fit. A longer word is truncated.
            bounds = np.append(heads[heads > start], len(inner))
            end = bounds[max(0, int(np.searchsorted(bounds, start + room, side="right")) - 1)]
            if len(inside := heads[(heads >= start) & (heads < end)]):
                kept = before + inner[start:end][:room]
                windows.append(Window(kept + after, inside - start + first, stop=len(kept)))
            start = end
        return windows

    def read(
        self, texts: Sequence[Text], how: Windowing, run: Run, batch_size: int = 16
    ) -> tuple[Array, Array]:
        """Return each text's combined output and number of windows. Few are held at a time.

        Up to `batch_size` short texts share a batch. A long text's windows have their own.
        """
        if not len(texts):
            return run(as_batch([Window([self.pad_id])], self.pad_id))[:0], np.zeros(0, np.int64)
        found: list[Any] = [None] * len(texts)
        counts, stream = np.ones(len(texts), np.int64), enumerate(self.sides(texts))
        while some := list(islice(stream, _HELD)):
            short = []
            for i, sides in some:
                if sum(map(len, sides)) <= how.longest:
                    short.append((i, self._framed(sides)))
                else:
                    found[i], counts[i] = how.gathered(map(run, self._blocks(sides, how)))
            short.sort(key=lambda one: len(one[1].ids))  # So that a batch needs little padding
            for start in range(0, len(short), batch_size):
                places, windows = zip(*short[start : start + batch_size], strict=True)
                for i, output in zip(places, run(as_batch(windows, self.pad_id)), strict=True):
                    found[i] = output
        return np.array(found), counts

    def _blocks(self, sides: Sequence[Any], how: Windowing) -> Iterator[dict[str, Array]]:
        for first in (windows := self.split(sides, how)):
            yield as_batch([first, *islice(windows, _BLOCK // len(first.ids))], self.pad_id)


def is_classifier(config: Mapping[str, Any]) -> bool:
    """Tell whether a config.json is that of a model that labels texts or their words."""
    return (config.get("architectures") or [""])[0].endswith("Classification")


def upgrade_tokenizer(tokenizer: Tokenizer, config: Mapping[str, Any]) -> None:
    """Give an earlier release's classifier the stripping and composing that its training had."""
    if is_classifier(config) and WINDOWS_KEY not in config:
        # The joiner keeps NFC from moving a shadda behind its vowel, as training did not.
        shadda, held = "\u0651", "\u0651\u034f"
        steps = [normalizers.Replace(shadda, held), normalizers.NFC()]
        steps += [normalizers.Replace(held, shadda), end_stripper()]
        own = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
        tokenizer.normalizer = normalizers.Sequence([*steps, *own])


def passages(text: str) -> Iterator[str]:
    """Yield a text in parts that end before a space if they can, to handle one at a time."""
    start = 0
    while start < len(text):
        if (end := start + _PASSAGE) < len(text) and (space := text.rfind(" ", start + 1, end)) > 0:
            end = space
        yield text[start:end]
        start = end


def as_batch(windows: Sequence[Window], pad_id: int) -> dict[str, Array]:
    """Return a model's three inputs, padded on the right."""
    batch = np.zeros((3, len(windows), max(len(window.ids) for window in windows)), np.int64)
    batch[0] = pad_id
    for row, (ids, _, types, _) in enumerate(windows):
        batch[0, row, : len(ids)], batch[1, row, : len(ids)] = ids, 1
        batch[2, row, : len(ids)] = types or 0
    return dict(zip(("input_ids", "attention_mask", "token_type_ids"), batch, strict=True))
