"""01_tokenizer: count the corpora's pre-tokens once, and learn every tokenizer from the counts."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import chain, compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer

from nawah_lib.bins.overlap import Leaks, Overlap
from nawah_lib.corpus.formats import skipped_files
from nawah_lib.corpus.options import ReadOptions
from nawah_lib.corpus.read import documents
from nawah_lib.runs.csvfile import write_csv
from nawah_lib.runs.display import Progress, say
from nawah_lib.runs.errors import InputError, warn
from nawah_lib.runs.figures import language_name, save_figure
from nawah_lib.runs.files import write_json
from nawah_lib.runs.manifest import Manifest
from nawah_lib.runs.privacy import public
from nawah_lib.runs.stage import Stage, open_stage
from nawah_lib.stages.tokenizer import results
from nawah_lib.stages.tokenizer.settings import TokenizerSettings
from nawah_lib.tokenizer import bpe, fertility, folder, sampling
from nawah_lib.tokenizer.aligned import aligned_merges
from nawah_lib.tokenizer.controls import load_tokenizers
from nawah_lib.tokenizer.dictionary import Words, write_dictionary
from nawah_lib.tokenizer.lexicon import find_boundaries
from nawah_lib.tokenizer.segmenters import Segmenter

# Searching a word for held-out text costs a third of what counting it does. So the search takes
# this many words of each language, and then this share of the rest.
_SEARCHED_WORDS, _SEARCHED_SHARE = 5_000_000, 0.1
_COPIES = "also in valid_corpora"


class _Reading(NamedTuple):
    """All that is kept of the corpora."""

    counts: dict[str, Counter[str]]  # language -> pre-token -> count
    held_out: dict[str, list[str]]
    leaks: dict[str, Leaks]  # of the held-out texts, into the text that was counted
    words: int  # that each language gave
    drops: dict[str, Counter[str]]


def build_tokenizer(settings: TokenizerSettings) -> Manifest:
    """Write `tokenizer/`, `dict.txt`, `fertility.csv`, `fertility.png` and `examples.csv`."""
    settings = settings.with_run_corpus()
    settings.check()
    with open_stage(settings, settings.inputs()) as stage:
        return stage.manifest if stage.finished else _build(settings, stage)


def _build(settings: TokenizerSettings, stage: Stage) -> Manifest:
    if settings.segmentation_files() and not settings.alpha:
        warn("alpha is 0, so the segmentation steers nothing. Raise alpha to use it.")
    reading, dictionary = _read(settings), Counter[str]()
    for counts in reading.counts.values():
        dictionary.update(counts)
    write_dictionary(stage.out / "dict.txt", dictionary)
    # 02_bins reads the same corpora by default, and goes stale when this record changes.
    read = settings.model_dump(mode="json", include={"corpora", *ReadOptions.names()})
    write_json(stage.out / "corpora.json", {"format_version": 1, **public(read)})
    say(f"Counted {len(dictionary):,} pre-token types in {reading.words:,} words a language.")

    metrics: dict[str, Any] = {"pre_token_types": len(dictionary), "drops": reading.drops}
    metrics["words"] = dict.fromkeys(reading.counts, reading.words)
    given = [*chain(*settings.corpora.values(), *settings.valid_corpora.values())]
    if skipped := skipped_files(given, settings):
        metrics["skipped_files"] = skipped
    if settings.tokenizer:
        own, specials = folder.adopt(folder.find_tokenizer(settings.tokenizer))
        tokenizers = {"given": own}
    else:
        tokenizers, coverage = _train(dictionary, reading.counts, settings)
        own, specials = next(iter(tokenizers.values())), folder.SPECIAL_TOKENS
        metrics |= coverage
    folder.save_tokenizer(own, stage.out / "tokenizer", specials)
    metrics["fingerprint"] = folder.tokenizer_fingerprint(stage.out / "tokenizer")

    texts, metrics["overlap"] = _measured_texts(reading, settings)
    controls = load_tokenizers(settings.controls, taken=tokenizers)
    metrics["overlap"] += [f"{name} may have learnt from the held-out text." for name in controls]
    tokenizers |= controls
    table = results.fertility_rows(tokenizers, texts, reading.leaks)
    write_csv(stage.out / "fertility.csv", table)
    examples = fertility.with_tokens(fertility.example_words(texts), tokenizers)
    write_csv(stage.out / "examples.csv", examples)
    save_figure(results.plot_fertility(table), stage.out / "fertility.png")
    return stage.finish(results.summary(table) | metrics)


def _read(settings: TokenizerSettings) -> _Reading:
    drops = {language: Counter[str]() for language in settings.sources()}
    held_out, streams, counters = {}, {}, {}
    for language, dropped in drops.items():
        held_out[language], streams[language] = _split(language, settings, dropped)
        counters[language] = bpe.PreTokenCounter(settings.normalizer, settings.split_pattern)
    searched = 0

    def count_and_sample(progress: Progress) -> Iterator[str]:
        nonlocal searched
        for words, texts in sampling.equal_words(streams, settings.max_words):
            for language, counter in counters.items():
                counter.add(texts[language])
            if searched <= _SEARCHED_WORDS + _SEARCHED_SHARE * progress.done:
                searched += words
                yield from chain.from_iterable(texts.values())
            progress.advance(words)

    # What a given tokenizer learnt from is not known, so there is nothing to search.
    sought = {} if settings.tokenizer else held_out
    with Progress("Counting (a short corpus ends sooner)", settings.max_words, "words") as progress:
        leaked = Overlap(chain.from_iterable(sought.values())).leaked(count_and_sample(progress))
    flags = np.split(leaked, np.cumsum([len(texts) for texts in sought.values()], dtype=int))
    leaks = {name: Leaks(flags[n], searched / progress.done) for n, name in enumerate(sought)}
    for language, dropped in drops.items():
        sampling.warn_of_drops(language, dropped)
    counts = {language: counter.counts() for language, counter in counters.items()}
    return _Reading(counts, held_out, leaks, progress.done, drops)


def _split(
    language: str, settings: TokenizerSettings, drops: Counter[str]
) -> tuple[list[str], Iterator[str]]:
    """Return a language's held-out texts, and the stream of documents to train on."""
    patterns, most = settings.sources()[language], settings.holdout_words
    stream = documents(patterns, settings.source_options, drops)
    if valid := settings.valid_corpora.get(language):
        held = sampling.head(documents(valid, settings), most := sampling.MAX_VALID_WORDS)
        stream = _without_copies(stream, set(held), drops)
    else:
        held, stream = sampling.hold_out(stream, most, settings.seed)
    held, first = sampling.measurable(held, most), next(stream, "")
    if not (held and first):
        raise InputError(
            f"{', '.join(patterns)}: the corpus {language!r} has too few words to train on "
            "some and hold others out. Give it more text, apart from any in valid_corpora."
        )
    return held, chain([first], stream)


def _without_copies(stream: Iterator[str], valid: set[str], drops: Counter[str]) -> Iterator[str]:
    for text in stream:
        if text in valid:
            drops[_COPIES] += 1
        elif not text.isspace():
            yield text


def _train(
    dictionary: Mapping[str, int], counts: Mapping[str, Counter[str]], settings: TokenizerSettings
) -> tuple[dict[str, Tokenizer], dict[str, float]]:
    """Return the run's tokenizer and then its baselines, and what the segmentation covers."""
    sources: dict[str, Mapping[str, int]] = {results.monolingual(k): v for k, v in counts.items()}
    if len(sources) > 1:
        sources = {"bilingual" if len(sources) == 2 else "multilingual": dictionary, **sources}
    say(f"Learning merges: {', '.join(sources)}.")
    size, coverage = settings.vocab_size - len(folder.SPECIAL_TOKENS), {}
    merges = {name: bpe.plain_merges(one, size) for name, one in sources.items()}
    if settings.alpha:
        segmenter = Segmenter(settings, Path(settings.run_dir) / "cache", settings.seed)
        lexicon, words = segmenter.segment(dictionary), Words.pack(dictionary)
        if not (coverage := find_boundaries(words, lexicon).coverage(words))["text_coverage"]:
            warn("The segmentation has no word of the corpora, so alpha changed nothing.")
        name = next(iter(merges))
        aligned = aligned_merges(dictionary, lexicon, settings.alpha, size)
        merges = {name: aligned, f"{name}-plain": merges.pop(name), **merges}
    splitting = settings.normalizer, settings.split_pattern
    tokenizers = {name: bpe.assemble(one, *splitting) for name, one in merges.items()}
    sizes = {name: one.get_vocab_size() for name, one in tokenizers.items()}
    if short := [f"{n:,} for {name}" for name, n in sizes.items() if n < settings.vocab_size]:
        warn(
            f"The text cannot fill a vocab_size of {settings.vocab_size:,}: it gave "
            f"{', '.join(short)}. Give more text, or lower vocab_size."
        )
    return tokenizers, coverage


def _measured_texts(
    reading: _Reading, settings: TokenizerSettings
) -> tuple[dict[str, list[str]], list[str]]:
    """Return the held-out texts that fertility is measured on, and sentences about leaks."""
    texts, sentences = dict(reading.held_out), []
    if settings.tokenizer:
        return texts, ["The given tokenizer may have learnt from the held-out text."]
    for language, leaks in reading.leaks.items():
        chosen = language in settings.valid_corpora
        if copies := reading.drops[language][_COPIES]:
            sentences.append(
                f"{copies:,} {language_name(language)} documents are in both corpora and "
                "valid_corpora, and were not trained on."
            )
        clean = leaks.judged if chosen else ~leaks.leaked
        if clean.any():
            texts[language] = list(compress(texts[language], clean))
        if leaks.count or leaks.looked_at < 1:
            what = f"held-out {language_name(language)} texts"
            sentence = leaks.describe(what, verdict=chosen or not clean.any())
            if leaks.count and clean.any() and not chosen:
                sentence += " Those found are left out of the figures."
            sentences.append(sentence)
            if leaks.count:
                warn(sentence)
    return texts, sentences
