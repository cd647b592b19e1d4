"""Tag a text's words as the scoring did, and turn the tags into entities. This needs no torch."""

import json
import re
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import numpy as np

from nawah_lib.evaluate.kinds import as_iobes
from nawah_lib.evaluate.windows import Array, Splitter, as_batch, log_softmax, word_windows

_WORDS = 1024  # That are encoded at a time
_LETTERS = 1000  # Of a word, far more than a window holds


def tag(
    text: str, labels: Array, splitter: Splitter, length: int, run: Callable[[Any], Array]
) -> dict[str, Any]:
    """Return `predict`'s columns for one text, whose words are what white space divides."""
    words, spans, tags, confidence, count = re.finditer(r"\S+", text), [], [], 1.0, 0
    while some := list(islice(words, _WORDS)):
        sentence = " ".join(word[0][:_LETTERS] for word in some)
        spans += [word.span() for word in some]
        for window in word_windows(sentence, splitter.encoding(sentence), length, splitter.pad_id):
            logits = run(as_batch([window], splitter.pad_id))[0, window.places]
            tags += list(labels[logits.argmax(axis=1)])
            confidence = min(confidence, float(np.exp(log_softmax(logits).max(axis=1).min())))
            count += 1
    marks_spans = any(re.fullmatch(r"O|[BI]([-_].+)?", label) for label in labels)
    found = entities(tags) if marks_spans else [(one, i, i) for i, one in enumerate(tags)]
    listed = [{"start": spans[a][0], "end": spans[b][1], "label": name} for name, a, b in found]
    return {
        **dict.fromkeys(("prediction", "best_label"), " ".join(tags)),
        "confidence": confidence if tags else 0.0,
        "rejected": not tags,
        "windows": count,
        "entities": json.dumps(listed, ensure_ascii=False),
    }


def entities(tags: Sequence[str]) -> list[tuple[str, int, int]]:
    """Return each entity's label and its first and last word, as seqeval reads them for scores."""
    found: list[tuple[str, int, int]] = []
    before = "O"
    for place, one in enumerate(map(as_iobes, tags)):
        if one[0] in "IE" and before[0] in "BI" and one[2:] == before[2:]:
            found[-1] = (*found[-1][:2], place)
        elif one != "O":
            found.append((one[2:], place, place))
        before = one
    return found
