"""What the encoder reads of a text: windows of ids, and where in each its outputs are taken."""

from typing import Any, NamedTuple

import numpy as np


class Window(NamedTuple):
    """One input of the encoder."""

    ids: list[int]
    places: Any = None  # Of its words' first tokens; None for one output for the whole window


def word_windows(text: str, encoded: Any, max_length: int, pad_id: int) -> list[Window]:
    """Split a sentence's `tokenizers.Encoding` between words, so that each word is read once."""
    own = [i for i, number in enumerate(encoded.sequence_ids) if number is not None]
    ids = encoded.ids or [pad_id]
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
            windows.append(Window(before + inner[start:end][:room] + after, inside - start + first))
        start = end
    return windows
