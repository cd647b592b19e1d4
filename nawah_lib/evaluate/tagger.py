"""Tag a text's words as the scoring did, and turn the tags into entities. This needs no torch."""

import json
import re
from array import array
from itertools import islice

import numpy as np

from nawah_lib.evaluate.entities import Scheme, entities
from nawah_lib.evaluate.windows import Array, Run, Splitter, as_batch, log_softmax

_WORDS = 1024  # That are encoded at a time
_LETTERS = 1000  # Of a word, far more than a window holds


def tag(
    text: str, labels: Array, splitter: Splitter, length: int, run: Run, scheme: Scheme | None
) -> tuple[str, float, int, str]:
    """Return a text's tags, least confidence, number of windows, and entities as JSON.

    A tagger with no `scheme`, such as someone else's, was trained on each word's first token.
    """
    words, spans, tags, confidence, count = re.finditer(r"\S+", text), array("q"), [], 1.0, 0
    while some := list(islice(words, _WORDS)):
        sentence = " ".join(word[0][:_LETTERS] for word in some)
        spans.extend(end for word in some for end in word.span())
        windows = splitter.by_word(sentence, length)
        outputs = ((one, run(as_batch([one], splitter.pad_id))[0]) for one in windows)
        logits = np.vstack([one.read(own) if scheme else own[one.places] for one, own in outputs])
        tags += list(labels[(scheme or Scheme()).decode(logits, labels.tolist())])
        confidence = min(confidence, float(np.exp(log_softmax(logits).max(axis=1).min())))
        count += len(windows)
    marks_spans = any(re.fullmatch(r"O|[BI]([-_].+)?", label) for label in labels)
    found = entities(tags) if marks_spans else [(one, i, i) for i, one in enumerate(tags)]
    listed = [
        {"start": spans[2 * a], "end": spans[2 * b + 1], "label": name} for name, a, b in found
    ]
    return " ".join(tags), confidence, count, json.dumps(listed, ensure_ascii=False)
