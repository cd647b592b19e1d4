"""01_tokenizer: count the corpora's pre-tokens once, and learn every tokenizer from the counts."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, compress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from tokenizers import Tokenizer
from tokenizers.normalizers import Normalizer

from nawah_lib.bins.overlap import Leaks, Overlap
from nawah_lib.corpus.options import ReadOptions
from nawah_lib.corpus.read import documents
from nawah_lib.runs.csvfile import write_csv
from nawah_lib.runs.display import Progress, say
from nawah_lib.runs.errors import InputError, warn
from nawah_lib.runs.figures import language_name, save_figure
from nawah_lib.runs.files import write_json
from nawah_lib.runs.manifest import Inputs, Manifest
from nawah_lib.runs.stage import open_stage
from nawah_lib.stages.tokenizer.results import differences, plot_fertility
from nawah_lib.stages.tokenizer.segmenter import Segmenter
from nawah_lib.stages.tokenizer.settings import TokenizerSettings
from nawah_lib.tokenizer import bpe, folder, sampling
from nawah_lib.tokenizer.aligned import aligned_merges
from nawah_lib.tokenizer.controls import files_of, load_tokenizers
from nawah_lib.tokenizer.dictionary import write_dictionary
from nawah_lib.tokenizer.fertility import example_table, fertility_of, text_lengths
from nawah_lib.tokenizer.lexicon import coverage

# Searching a word for held-out text costs a third of what counting it does. So the search takes
# this many words of each language, and then this share of the rest.
_SEARCHED_WORDS, _SEARCHED_SHARE = 5_000_000, 0.1
_COPIES = "also in valid_corpora"


@dataclass(frozen=True)
class _Reading:
    """All that is kept of the corpora."""

    counts: dict[str, Counter[str]]  # language -> pre-token -> count
    held_out: dict[str, list[str]]
    leaks: dict[str, Leaks]  # of the held-out texts, into the text that was counted
    words: int  # that each language gave
    drops: dict[str, Counter[str]]


def build_tokenizer(settings: TokenizerSettings) -> Manifest:
    """Write `tokenizer/`, `dict.txt`, `fertility.csv`, `fertility.png` and `examples.csv`."""
    settings.check()
    with open_stage(settings, _inputs(settings)) as stage:
        if stage.finished:
            return stage.manifest
        if settings.segmentation_files() and not settings.alpha:
            warn("alpha is 0, so the segmentation steers nothing. Raise alpha to use it.")
        normalizer = bpe.arabic_normalizer() if settings.normalize_arabic else None
        reading = _read(settings, normalizer)
        dictionary: Counter[str] = Counter()
        for counts in reading.counts.values():
            dictionary.update(counts)
        write_dictionary(stage.out / "dict.txt", dictionary)
        # 02_bins reads the same corpora by default, and goes stale when this record changes.
        read = settings.model_dump(mode="json", include={"corpora", *ReadOptions.names()})
        write_json(stage.out / "corpora.json", {"format_version": 1, **read})
        say(f"Counted {len(dictionary):,} pre-token types in {reading.words:,} words a language.")

        metrics: dict[str, Any] = {}
        if settings.tokenizer:
            given, specials = _adopt(folder.find_tokenizer(settings.tokenizer))
            tokenizers = {"given": given}
        else:
            specials = folder.SPECIAL_TOKENS
            size = settings.vocab_size - len(specials)
            merges = _plain_merges(dictionary, reading.counts, size)
            if settings.alpha:
                name = next(iter(merges))
                aligned, metrics = _aligned_merges(dictionary, size, settings)
                merges = {name: aligned, f"{name}-plain": merges.pop(name), **merges}
            tokenizers = {
                name: bpe.assemble(one, normalizer, settings.split_pattern)
                for name, one in merges.items()
            }
        folder.save_tokenizer(next(iter(tokenizers.values())), stage.out / "tokenizer", specials)

        texts, metrics["overlap"] = _measured_texts(reading, settings)
        sizes = {name: folder.vocabulary_size(one) for name, one in tokenizers.items()}
        _warn_of_shortfalls(settings, sizes, metrics)
        for name, control in load_tokenizers(settings.controls).items():
            tokenizers[name := f"./{name}" if name in sizes else name] = control
            sizes[name] = folder.vocabulary_size(control)
            metrics["overlap"] += [f"{name} may have learnt from the held-out text."]
        lengths = text_lengths(tokenizers, texts)
        table = fertility_of(lengths)
        for row in table.to_dict("records"):
            folder.warn_of_unknown(f"{row['tokenizer']} on {row['language']}", row["unknown_share"])
        table["vocab_size"] = table.tokenizer.map(sizes)
        table["leaked_share"] = table.language.map({k: v.share for k, v in reading.leaks.items()})
        table = table.merge(differences(lengths), how="left")
        write_csv(stage.out / "fertility.csv", table)
        write_csv(stage.out / "examples.csv", example_table(tokenizers, texts))
        save_figure(plot_fertility(table), stage.out / "fertility.png")
        metrics["fingerprint"] = folder.tokenizer_fingerprint(stage.out / "tokenizer")
        metrics["pre_token_types"] = len(dictionary)
        return stage.finish(_metrics(table, reading) | metrics)


def _inputs(settings: TokenizerSettings) -> Inputs:
    inputs = {f"corpus {language}": files for language, files in settings.sources().items()}
    inputs |= {f"valid {language}": files for language, files in settings.valid_corpora.items()}
    if settings.tokenizer:
        inputs["tokenizer"] = files_of([settings.tokenizer])
    if settings.controls:
        inputs["controls"] = files_of(settings.controls)
    if settings.alpha:
        inputs["segmentation"] = settings.segmentation_files()
    for pattern in (pattern for patterns in inputs.values() for pattern in patterns):
        if Path(pattern).resolve().is_relative_to(settings.folder.resolve()):
            raise InputError(
                f"{pattern}: the output would overwrite its input, which lies in "
                f"{settings.folder}. Choose another run_dir, or copy the input elsewhere."
            )
    return inputs


def _read(settings: TokenizerSettings, normalizer: Normalizer | None) -> _Reading:
    sources = settings.sources()
    drops: dict[str, Counter[str]] = {language: Counter() for language in sources}
    held_out, streams = {}, {}
    for language, patterns in sources.items():
        stream = documents(patterns, settings, drops[language])
        if valid := settings.valid_corpora.get(language):
            held = sampling.head(documents(valid, settings), sampling.MAX_VALID_WORDS)
            stream = _without_copies(stream, set(held), drops[language])
        else:
            held, stream = sampling.hold_out(stream, settings.holdout_words, settings.seed)
        most = sampling.MAX_VALID_WORDS if valid else settings.holdout_words
        held_out[language] = sampling.measurable(held, most)
        streams[language] = sampling.peek(stream)
        if not streams[language] or not held_out[language]:
            raise InputError(
                f"{', '.join(patterns)}: the corpus {language!r} has too few words to train on "
                "some and hold others out. Give it more text, apart from any in valid_corpora."
            )
    counters = {name: bpe.PreTokenCounter(normalizer, settings.split_pattern) for name in sources}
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
    leaks = {
        language: Leaks(one, searched / progress.done)
        for language, one in zip(sought, flags, strict=False)
    }
    for language, dropped in drops.items():
        if dropped:
            reasons = ", ".join(f"{count:,} {reason}" for reason, count in dropped.items())
            warn(f"Left out of the corpus {language!r}: {reasons}.")
    counts = {language: counter.counts() for language, counter in counters.items()}
    return _Reading(counts, held_out, leaks, progress.done, drops)


def _without_copies(stream: Iterator[str], valid: set[str], drops: Counter[str]) -> Iterator[str]:
    for text in stream:
        if text in valid:
            drops[_COPIES] += 1
        elif not text.isspace():
            yield text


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


def _plain_merges(
    dictionary: Mapping[str, int], counts: Mapping[str, Mapping[str, int]], size: int
) -> dict[str, list[bpe.Merge]]:
    """Return name -> merges: first for all languages together, then for each alone."""
    sources = {f"{language_name(language)}-only": one for language, one in counts.items()}
    if len(sources) > 1:
        sources = {"bilingual" if len(sources) == 2 else "multilingual": dictionary, **sources}
    say(f"Learning merges: {', '.join(sources)}.")
    return {name: bpe.plain_merges(one, size) for name, one in sources.items()}


def _aligned_merges(
    dictionary: Mapping[str, int], size: int, settings: TokenizerSettings
) -> tuple[list[bpe.Merge], dict[str, Any]]:
    """Return the merges at `alpha`, and how much of the dictionary the segmentation covers."""
    segmenter = Segmenter(settings, cache=Path(settings.run_dir) / "cache", seed=settings.seed)
    lexicon = segmenter.segment(dictionary)
    return aligned_merges(dictionary, lexicon, settings.alpha, size), coverage(dictionary, lexicon)


def _adopt(path: Path) -> tuple[Tokenizer, dict[str, str]]:
    """Load a user's tokenizer, and add the special tokens that later stages need after its ids."""
    tokenizer = folder.load_tokenizer(path)
    specials = folder.special_tokens(path, tokenizer)
    if missing := [role for role in ("bos", "eos", "pad", "mask") if role not in specials]:
        tokenizer.add_special_tokens([folder.special_token(role) for role in missing])
        specials |= {role: folder.SPECIAL_TOKENS[role] for role in missing}
        added = ", ".join(specials[role] for role in missing)
        warn(f"{path} lacks special tokens, so this run's copy gains {added}. No other id changes.")
    frame = [tokenizer.token_to_id(specials[role]) for role in ("bos", "eos")]
    if tokenizer.encode("").ids != frame:
        bpe.frame_documents(tokenizer, specials["bos"], specials["eos"])
    return tokenizer, specials


def _warn_of_shortfalls(
    settings: TokenizerSettings, sizes: Mapping[str, int], metrics: Mapping[str, Any]
) -> None:
    short = [f"{size:,} for {name}" for name, size in sizes.items() if size < settings.vocab_size]
    if short and not settings.tokenizer:
        warn(
            f"The text cannot fill a vocab_size of {settings.vocab_size:,}: it gave "
            f"{', '.join(short)}. Give more text, or lower vocab_size."
        )
    if metrics.get("text_coverage") == 0:
        warn("The segmentation has no word of the corpora, so alpha changed nothing.")


def _metrics(table: pd.DataFrame, reading: _Reading) -> dict[str, Any]:
    own = table[table.tokenizer == table.tokenizer[0]]
    fertility = dict(zip(own.language, own.tokens_per_word.tolist(), strict=True))
    size = int(table.vocab_size[0])
    per_word = {
        f"Tokens per word, {language_name(language)}": round(value, 3)
        for language, value in fertility.items()
    }
    unknown = {
        f"Share of unknown tokens, {language_name(language)}": round(share, 4)
        for language, share in zip(own.language, own.unknown_share.tolist(), strict=True)
        if share
    }
    return {
        "headline": {"Vocabulary size": size, **per_word, **unknown},
        "figure": "fertility.png",
        "vocab_size": size,
        "fertility": fertility,
        "words": dict.fromkeys(reading.counts, reading.words),
        "drops": reading.drops,
    }
