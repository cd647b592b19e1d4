"""Short texts from the training chunks, and their augmentation by other ways to type them."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice, product

import numpy as np
import regex

from nawah_lib.pretrain.data import Data, Ids

# Of the texts. A teacher's time goes by tokens, so short texts teach the most in a given time.
_WORD_SHARE, _SENTENCE_SHARE = 0.3, 0.05
_PHRASE_WORDS = range(2, 9)
_DECODED_TOKENS, _BLOCK = 2**26, 1024  # In all, and chunks at a time
_LONGEST = 240  # Characters
_SENTENCE_END = re.compile(r"(?<=[.!?؟。])\s+|\n")
_WORD = regex.compile(r"[\p{L}\p{M}]+(?:'[a-z]+)?")
_MARKS = regex.compile(r"\p{Mn}")
_HAMZA_SEATS = str.maketrans("أإآ", "ااا")


def _decoded(data: Data, chunks: Ids) -> Iterator[tuple[int, str]]:
    specials = "|".join(re.escape(data.vocabulary.tokens[n]) for n in data.vocabulary.specials)
    for start in range(0, len(chunks), _BLOCK):
        block = chunks[start : start + _BLOCK]
        texts = data.tokenizer.decode_batch(data.checked(data.stream.read(block)).tolist(), False)
        # Where a document ends, the line does.
        yield from zip(block.tolist(), (re.sub(specials, "\n", one) for one in texts), strict=True)


def _excerpt(text: str, rng: np.random.Generator, whole: bool) -> str:
    """Return a sentence of a chunk's text, or a few words of one."""
    sentences = [one.split() for one in _SENTENCE_END.split(text)]
    sentences[0], sentences[-1] = sentences[0][1:], sentences[-1][:-1]  # The ends split words.
    if not (total := sum(sizes := list(map(len, sentences)))):
        return text.strip()[:_LONGEST]
    words = sentences[np.searchsorted(np.cumsum(sizes), rng.integers(total), side="right")]
    count = len(words) if whole else min(len(words), int(rng.choice(_PHRASE_WORDS)))
    first = rng.integers(len(words) - count + 1)
    return " ".join(words[first : first + count])[:_LONGEST]


def short_texts(data: Data, count: int, chunks: Ids | None = None) -> list[str]:
    """Return at most `count` different phrases, sentences and words of the training chunks.

    No seed changes which texts a chunk gives, and a larger count mostly adds to a smaller one's
    texts. So runs on the same bins can share what a teacher made of them.
    """
    stream, wanted = data.stream, round(count * (1 - _WORD_SHARE))
    order = np.random.default_rng(0).permutation(sum(stream.counts.values()))
    # A scarce language's chunks come several times in a pass, and give as many more texts.
    times = np.bincount(stream.training if chunks is None else chunks, minlength=len(order))
    order = order[times[order] > 0]
    texts = list(_decoded(data, order[: min(wanted, 1 + _DECODED_TOKENS // stream.length)]))

    def drawn() -> Iterator[str]:
        # After as many turns as it has tokens, a chunk has few phrases left to give.
        for turn, (chunk, text) in product(range(stream.length), texts):
            for draw in range(turn * times[chunk], (turn + 1) * times[chunk]):
                rng = np.random.default_rng([chunk, draw])
                yield _excerpt(text, rng, rng.random() < _SENTENCE_SHARE / (1 - _WORD_SHARE))

    found = dict.fromkeys(filter(None, islice(drawn(), wanted)))
    words = Counter(word for n, text in texts for word in _WORD.findall(text) * int(times[n]))
    return list(found | dict.fromkeys(word for word, _ in words.most_common(count - wanted)))


def retype(text: str, rng: np.random.Generator) -> str:
    """Return a text as someone else might type it, which leaves its meaning as it is.

    A byte-level tokenizer has other tokens for a word with a capital, or with no space before it.
    """
    case, space, end, spelling = rng.random(4).tolist()
    if case < 0.5:
        text = text[:1].upper() + text[1:]
    elif case < 0.6:
        text = text.lower()
    if spelling < 0.15:
        text = _MARKS.sub("", text).translate(_HAMZA_SEATS)
    if end < 0.4 and text[-1:].isalpha():
        text += "."
    return f" {text}" if space < 0.4 else text


def encode_texts(data: Data, texts: Sequence[str]) -> list[list[int]]:
    """Return each text's ids between BOS and EOS, truncated to a chunk's length."""
    specials, longest = data.vocabulary.specials, data.stream.length - 2
    encoded = data.tokenizer.encode_batch_fast(list(texts), add_special_tokens=False)
    return [[specials.bos, *one.ids[:longest], specials.eos] for one in encoded]
