"""Choose the text that a tokenizer learns from, and the text that it is measured on."""

import hashlib
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import AnyStr

from nawah_lib.corpus.options import ReadOptions
from nawah_lib.corpus.read import Patterns, documents
from nawah_lib.runs.errors import InputError, warn

HOLDOUT_EVERY = 20  # at most one word in this many is held out
MAX_VALID_WORDS = 2_000_000  # read from files that were set aside for measuring
_ROUND_WORDS = 20_000
_HEAD_CHARACTERS = 50_000_000  # bounds the memory for scripts that put no spaces between words
_PASSAGE = 1 << 18  # characters. A list of a long document's words would be ten times its size.
# Where a pre-token of o200k is sure to start: between words, and in text that has no spaces.
_BETWEEN_WORDS = re.compile(r"[^\S\r\n\x1c-\x1f](?=\S)|(?<=[\r\n])[^\s/]")
_AFTER_LETTER = re.compile(r'(?<=[^\W_])[,.;:"\u060c\u3001\u3002\uff0c]')


def passages(text: str, inside_words: bool = False) -> Iterator[str]:
    """Split a long text between words, so that its parts have the same words and pre-tokens.

    With `inside_words` no part is over 2^19 characters long, even where that splits a pre-token.
    """
    start = 0
    while start < len(text):
        least = start + _PASSAGE
        most = least + _PASSAGE if inside_words else len(text)
        found = _BETWEEN_WORDS.search(text, least, most)
        if inside_words and not found:
            found = _AFTER_LETTER.search(text, least, most)
        end = found.start() if found else most
        yield text[start:end]
        start = end


def batches(texts: Iterable[AnyStr], size: int = 1 << 20) -> Iterator[list[AnyStr]]:
    """Group texts by their length. tokenizers holds about 100 bytes for each token of a batch."""
    batch, held = [], 0
    for text in texts:
        batch.append(text)
        if (held := held + len(text)) >= size:
            yield batch
            batch, held = [], 0
    yield batch


def count_words(text: str) -> int:
    """Return the number of whitespace-separated words."""
    return sum(len(part.split()) for part in passages(text))


def _split_after(text: str, words: int) -> tuple[str, str]:
    """Split a text after so many whitespace-separated words, where a pre-token ends."""
    at = 0
    for passage in passages(text):
        parts = passage.split(None, words)
        at += len(passage)
        if len(parts) > words:
            at -= len(parts[-1])
            # A space belongs to the word after it, and a line end to the text before it.
            at -= at > 0 and text[at - 1] not in "\r\n"
            break
        words -= len(parts)
    return text[:at], text[at:]


def head(documents: Iterator[str], words: int) -> list[str]:
    """Take whole documents from the stream until they hold `words` words."""
    taken, characters = [], 0
    for text in documents:
        taken.append(text)
        words -= count_words(text)
        characters += len(text)
        if words <= 0 or characters >= _HEAD_CHARACTERS:
            break
    return taken


def hold_out(documents: Iterator[str], words: int, seed: int) -> tuple[list[str], Iterator[str]]:
    """Return held-out texts of at most `words` words, and the stream without them.

    They are whole documents, drawn from the start of the stream, and their exact copies further
    on are left out too. Where no document is short enough, the end of one is held out.
    """
    start = head(documents, words * HOLDOUT_EVERY)
    copies = Counter(start)
    sizes = {text: size for text in start if (size := count_words(text))}
    room = min(words, max(sum(sizes.values()) // HOLDOUT_EVERY, 1))
    key = seed.to_bytes(8, "little")
    order = sorted(sizes, key=lambda text: hashlib.blake2b(text.encode(), key=key).digest())
    held, kept = [], {}  # kept: what remains of a document for training
    # Copies leave training too, and with them no more than a tenth may.
    spare = max(sum(size * copies[text] for text, size in sizes.items()) // 10, 1)
    for text in order:
        if sizes[text] <= room and sizes[text] * copies[text] <= spare:
            spare -= sizes[text] * copies[text]
            held.append(text)
            kept[text] = ""
            room -= sizes[text]
    if order and not held:
        text = min(order, key=copies.__getitem__)
        room = max(min(room, spare // copies[text], sizes[text]), 1)
        kept[text], end = _split_after(text, sizes[text] - room)
        held.append(end)
    rest = (kept.get(text, text) for text in chain(start, documents))
    return held, (text for text in rest if text and not text.isspace())


def measurable(held_out: Iterable[str], words: int) -> list[str]:
    """Return the first `words` words or so of held-out documents, long ones in several parts."""
    parts = (part for text in held_out for part in passages(text, inside_words=True))
    return head((part for part in parts if not part.isspace()), words)


def read_samples(
    corpora: Mapping[str, Patterns], options: ReadOptions, words: int
) -> dict[str, list[str]]:
    """Return the first `words` words or so of each corpus, and say what is left out."""
    samples = {}
    for label, patterns in corpora.items():
        stream = documents(patterns, options, drops := Counter[str](), "held-out")
        texts = samples[label] = measurable(stream, words)
        if not texts:
            raise InputError(f"{label}: its files hold no words. Check the path and text_key.")
        if next(stream, None) is not None:
            warn(f"{label}: only its first {sum(map(count_words, texts)):,} words are scored.")
        warn_of_drops(label, drops)
    return samples


def warn_of_drops(label: str, drops: Mapping[str, int]) -> None:
    """Say how many documents were left out of a corpus, and why."""
    if drops:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in drops.items())
        warn(f"Left out of the corpus {label!r}: {reasons}.")


class _Queue:
    """Documents read ahead, to be handed out by the word."""

    def __init__(self, documents: Iterable[str]) -> None:
        self._passages = chain.from_iterable(map(passages, documents))
        self._waiting: deque[tuple[str, int]] = deque()
        self.words = 0

    def fill(self, words: int) -> None:
        while self.words < words and (text := next(self._passages, None)) is not None:
            self._waiting.append((text, len(text.split())))
            self.words += self._waiting[-1][1]

    def take(self, words: int) -> list[str]:
        self.words -= words
        texts = []
        while words:
            text, size = self._waiting.popleft()
            if size > words:
                text, rest = _split_after(text, words)
                self._waiting.appendleft((rest, size - words))
            texts.append(text)
            words -= min(size, words)
        return texts


def equal_words(
    streams: Mapping[str, Iterable[str]], max_words: int
) -> Iterator[tuple[int, dict[str, list[str]]]]:
    """Interleave languages: yield (n, language -> texts of exactly n words), round by round.

    It ends with the shortest stream, or when each language has given `max_words`.
    """
    queues = {language: _Queue(stream) for language, stream in streams.items()}
    while max_words:
        for queue in queues.values():
            queue.fill(min(_ROUND_WORDS, max_words))
        if not (words := min(max_words, *(queue.words for queue in queues.values()))):
            return
        max_words -= words
        yield words, {language: queue.take(words) for language, queue in queues.items()}
