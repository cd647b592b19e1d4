"""Choose the text that a tokenizer learns from, and the text that it is measured on."""

import hashlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain

HOLDOUT_EVERY = 20  # at most one word in this many is held out
MAX_VALID_WORDS = 2_000_000  # read from files that were set aside for measuring
_ROUND_WORDS = 20_000
_HEAD_CHARACTERS = 50_000_000  # bounds the memory for scripts that put no spaces between words


def cut_after(text: str, words: int) -> tuple[str, str]:
    """Cut a text after so many whitespace-separated words, where a pre-token ends."""
    parts = text.split(None, words)
    if len(parts) <= words:
        return text, ""
    at = len(text) - len(parts[-1])
    # A space belongs to the word after it, and a line end to the text before it.
    at -= at > 0 and text[at - 1] not in "\r\n"
    return text[:at], text[at:]


def head(documents: Iterator[str], words: int) -> list[str]:
    """Take whole documents from the stream until they hold `words` words."""
    taken, characters = [], 0
    for text in documents:
        taken.append(text)
        words -= len(text.split())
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
    sizes = {text: size for text in start if (size := len(text.split()))}
    room = min(words, max(sum(sizes.values()) // HOLDOUT_EVERY, 1))
    key = seed.to_bytes(8, "little")
    order = sorted(sizes, key=lambda text: hashlib.blake2b(text.encode(), key=key).digest())
    held, kept = [], {}  # kept: what remains of a document for training
    for text in order:
        if sizes[text] <= room:
            held.append(text)
            kept[text] = ""
            room -= sizes[text]
    if order and not held:
        kept[order[0]], end = cut_after(order[0], sizes[order[0]] - room)
        held.append(end)
    return held, without(chain(start, documents), kept)


def without(documents: Iterable[str], kept: Mapping[str, str]) -> Iterator[str]:
    """Yield the documents that have words, each key of `kept` cut down to its value."""
    for text in documents:
        if (text := kept.get(text, text)) and not text.isspace():
            yield text


def peek(documents: Iterator[str]) -> Iterable[str]:
    """Return the same documents, as something that is false when there are none."""
    first = next(documents, None)
    return () if first is None else chain([first], documents)


class _Queue:
    """Documents read ahead, to be handed out by the word."""

    def __init__(self, documents: Iterable[str]) -> None:
        self._documents = iter(documents)
        self._waiting: deque[tuple[str, int]] = deque()
        self.words = 0

    def fill(self, words: int) -> None:
        while self.words < words and (text := next(self._documents, None)) is not None:
            self._waiting.append((text, len(text.split())))
            self.words += self._waiting[-1][1]

    def take(self, words: int) -> list[str]:
        self.words -= words
        texts = []
        while words:
            text, size = self._waiting.popleft()
            if size > words:
                text, rest = cut_after(text, words)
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
