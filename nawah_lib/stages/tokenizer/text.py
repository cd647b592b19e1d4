"""Which text 01_tokenizer learns from, and which it is measured on."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import chain, compress
from typing import NamedTuple

from nawah_lib.bins.exclude import MIN_WORDS_INSIDE
from nawah_lib.bins.overlap import Overlap
from nawah_lib.corpus.formats import list_corpus, skipped_files
from nawah_lib.corpus.read import documents
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import is_remote
from nawah_lib.stages.corpus import valid_texts
from nawah_lib.stages.tokenizer.settings import TokenizerSettings
from nawah_lib.tokenizer import sampling
from nawah_lib.tokenizer.normal_form import is_standard, normal_texts
from nawah_lib.tokenizer.spread import Census

TEST_TEXT = "holding text of valid_corpora or tasks"
MAX_PASSES = 4  # Over a scarce language, as in 04


class Text(NamedTuple):
    """Each field but the last is by language."""

    streams: dict[str, Iterator[str]]  # To train on
    held_out: dict[str, list[str]]  # To measure on
    valid: dict[str, list[str]]  # Of `valid_corpora`
    drops: dict[str, Counter[str]]  # They grow as the streams are read.
    words: dict[str, int]  # Of each corpus that is sampled throughout
    skipped: list[str]  # The files that are not read


def read_text(settings: TokenizerSettings) -> Text:
    """Open the corpora, and hold text out of them."""
    options, most = settings.source_options, settings.holdout_words
    listed = {name: list_corpus(one, options) for name, one in settings.sources().items()}
    skipped = skipped_files([*chain(*settings.valid_corpora.values())], settings, "held-out")
    skipped += chain.from_iterable(unread for _, unread in listed.values())
    valid = valid_texts(settings.valid_corpora, settings)
    told = [*chain(*valid.values()), *settings.task_texts()]
    unwanted = Overlap(told, inside=MIN_WORDS_INSIDE) if told else None
    counted = {
        language: Census(files, options, settings.max_words)
        for language, (files, _) in listed.items()
        if settings.resolved()["sampling"] == "spread" and not any(map(is_remote, files))
    }
    words = {language: census.words for language, census in counted.items()}
    text = Text({}, {}, valid, {}, words, sorted(set(skipped)))
    passes = _passes(words, settings)

    def read(language: str, drops: Counter[str]) -> tuple[list[str], Iterator[str]]:
        """Return a language's held-out texts, and one pass over the others."""
        if census := counted.get(language):
            stops = [_drawn(language, words, passes, settings)]
            stops += [most * sampling.HOLDOUT_EVERY] * (language not in valid)  # To hold out of
            stream = census.sample(stops, settings.seed, drops)
        else:
            stream = documents(listed[language][0], options, drops)
        stream = _without(stream, unwanted, drops) if unwanted else stream
        if language in valid:
            held = sampling.measurable(valid[language], sampling.MAX_VALID_WORDS)
        else:
            held, stream = sampling.hold_out(stream, most, settings.seed)
            held = sampling.measurable(held, most)
        return held, _normal(stream) if is_standard(settings.normalizer) else stream

    def again(language: str) -> Iterator[str]:
        for _ in range(1, math.ceil(passes * min(words.values()) / words[language])):
            yield from read(language, Counter())[1]

    for language in listed:
        text.drops[language] = counted[language].drops if language in counted else Counter()
        text.held_out[language], stream = read(language, text.drops[language])
        if not (text.held_out[language] and (first := next(stream, ""))):
            raise InputError(
                f"{', '.join(settings.sources()[language])}: the corpus {language!r} has too few "
                "words to train on some and hold others out. Give it more text, in documents "
                "that hold none of valid_corpora or of the tasks' test rows."
            )
        text.streams[language] = chain(
            [first], stream, again(language) if language in words else ()
        )
    return text


def _passes(words: Mapping[str, int], settings: TokenizerSettings) -> int:
    """Return how often the smallest corpus is read: whole, so that all of it weighs the same."""
    # A corpus that was not counted may have any size.
    largest = max(words.get(language, settings.max_words) for language in settings.sources())
    fitting = min(largest, settings.max_words) // min(words.values(), default=largest)
    return min(max(fitting, 1), MAX_PASSES) if len(settings.sources()) > 1 else 1


def _drawn(
    language: str, words: Mapping[str, int], passes: int, settings: TokenizerSettings
) -> int:
    """Return the words of a language's last pass: those that it gives, and those held out."""
    held = min(settings.holdout_words, settings.max_words // (sampling.HOLDOUT_EVERY - 1))
    held *= language not in settings.valid_corpora
    wanted = min(settings.max_words + held, passes * min(words.values()))
    return wanted % words[language] or words[language]


def _without(stream: Iterator[str], unwanted: Overlap, drops: Counter[str]) -> Iterator[str]:
    for batch in sampling.batches(stream):
        matched = unwanted.matches(batch)
        drops += Counter({TEST_TEXT: int(matched.sum())})
        yield from compress(batch, ~matched)


def _normal(stream: Iterator[str]) -> Iterator[str]:
    for batch in sampling.batches(stream):
        yield from (one.decode() for one in normal_texts([x.encode() for x in batch]) if one)
