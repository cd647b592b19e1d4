"""01_tokenizer: count the corpora's pre-tokens once, and learn every tokenizer from the counts."""

from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import chain, compress
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from nawah_lib.bins.overlap import Leaks, Overlap
from nawah_lib.corpus.options import ReadOptions
from nawah_lib.runs.csvfile import write_csv
from nawah_lib.runs.display import Progress, say
from nawah_lib.runs.errors import warn
from nawah_lib.runs.figures import language_name, save_figure
from nawah_lib.runs.files import write_json
from nawah_lib.runs.fingerprint import fingerprint_value
from nawah_lib.runs.manifest import Manifest
from nawah_lib.runs.privacy import public
from nawah_lib.runs.stage import open_stage
from nawah_lib.stages.tokenizer import results
from nawah_lib.stages.tokenizer.settings import TokenizerSettings
from nawah_lib.stages.tokenizer.text import read_text
from nawah_lib.tokenizer import aligned, bpe, controls, fertility, folder, sampling
from nawah_lib.tokenizer.dictionary import Words, write_dictionary
from nawah_lib.tokenizer.lexicon import find_boundaries
from nawah_lib.tokenizer.normal_form import is_standard
from nawah_lib.tokenizer.segmenters import Segmenter

# Searching a word for held-out text costs a third of what counting it does. So the search takes
# this many words of each language, and then this share of the rest.
_SEARCHED_WORDS, _SEARCHED_SHARE = 5_000_000, 0.1


def build_tokenizer(settings: TokenizerSettings) -> Manifest:
    """Write `tokenizer/`, `dict.txt`, `fertility.csv`, `fertility.png` and `examples.csv`."""
    settings = settings.with_run_corpus()
    settings.check()
    with open_stage(settings, settings.inputs()) as stage:
        return stage.manifest if stage.finished else stage.finish(_build(settings, stage.out))


def _build(settings: TokenizerSettings, out: Path) -> dict[str, Any]:
    """Write the outputs, and return the metrics."""
    if settings.segmentation_files() and not settings.alpha:
        warn("alpha is 0, so the segmentation steers nothing. Raise alpha to use it.")
    for name, value in settings.resolved().items():
        new = settings.changed[name].now
        if getattr(settings, name) == "auto" and value != new and not settings.tokenizer:
            say(f"To keep this run's ids, {name} stays {value}. A new run has {new}.")
    text = read_text(settings)
    counts, words, leaks = _count(text.streams, text.held_out, settings)
    dictionary = Counter[str]()
    for language, dropped in text.drops.items():
        sampling.warn_of_drops(language, dropped)
        dictionary.update(counts[language])
    write_dictionary(out / "dict.txt", dictionary)
    # 02_bins reads the same corpora by default, and goes stale when this record changes.
    read = settings.model_dump(mode="json", include={"corpora", *ReadOptions.names()})
    if text.valid:  # It leaves these out.
        read["valid_texts"] = fingerprint_value(text.valid)
    write_json(out / "corpora.json", {"format_version": 1, **public(read)})
    say(f"Counted {len(dictionary):,} pre-token types in {words:,} words a language.")

    metrics: dict[str, Any] = {"pre_token_types": len(dictionary), "drops": text.drops}
    metrics["share_used"] = {name: min(words / total, 1.0) for name, total in text.words.items()}
    metrics["passes"] = {name: words / total for name, total in text.words.items() if words > total}
    if text.skipped:
        metrics["skipped_files"] = text.skipped
    if settings.tokenizer:
        own, specials = folder.adopt(folder.find_tokenizer(settings.tokenizer))
        tokenizers = {"given": own}
    else:
        tokenizers, coverage = _train(dictionary, counts, settings)
        own, specials = next(iter(tokenizers.values())), folder.SPECIAL_TOKENS
        metrics |= coverage
    folder.save_tokenizer(own, out / "tokenizer", specials)
    metrics["fingerprint"] = folder.tokenizer_fingerprint(out / "tokenizer")
    metrics["words"] = dict.fromkeys(counts, words)
    tokenizers |= controls.load_tokenizers(settings.controls, taken=tokenizers)
    return _measure(tokenizers, text.held_out, leaks, settings, out) | metrics


def _count(
    streams: Mapping[str, Iterator[str]], held_out: fertility.Texts, settings: TokenizerSettings
) -> tuple[dict[str, Counter[str]], int, dict[str, Leaks]]:
    """Return each language's counts, the words that each gave, and which held-out texts leak."""
    # The standard form acts on a document's ends, so the streams have it already.
    normalizer = None if is_standard(settings.normalizer) else settings.normalizer
    counters = {name: bpe.PreTokenCounter(normalizer, settings.split_pattern) for name in streams}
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
    return {name: counter.counts() for name, counter in counters.items()}, progress.done, leaks


def _train(
    dictionary: Counter[str], counts: Mapping[str, Counter[str]], settings: TokenizerSettings
) -> tuple[dict[str, Tokenizer], dict[str, float]]:
    """Return the run's tokenizer and then its baselines, and what the segmentation covers."""
    sources = {results.monolingual(language): one for language, one in counts.items()}
    if len(sources) > 1:
        sources = {"bilingual" if len(sources) == 2 else "multilingual": dictionary, **sources}
    size, coverage = settings.vocab_size - len(folder.SPECIAL_TOKENS), {}
    if settings.alpha:
        cache, normal = Path(settings.run_dir) / "cache", settings.normalizer is not None
        segmenter = Segmenter(settings, cache, settings.seed, normal=normal)
        lexicon, words = segmenter.segment(dictionary), Words.pack(dictionary)
        coverage = find_boundaries(words, lexicon).report_coverage(words)
        # Those of single languages are steered too, or alpha's cost would count as sharing's.
        steered = partial(aligned.aligned_merges, lexicon=lexicon, alpha=settings.alpha, size=size)
        (name, own), *others = ((name, steered(one)) for name, one in sources.items())
        merges = {name: own, f"{name}-plain": bpe.plain_merges(dictionary, size), **dict(others)}
    else:
        merges = {name: bpe.plain_merges(one, size) for name, one in sources.items()}
    splitting = settings.normalizer, settings.split_pattern
    tokenizers = {name: bpe.assemble(one, *splitting) for name, one in merges.items()}
    for name, one in tokenizers.items():
        if (got := one.get_vocab_size()) < (wanted := settings.vocab_size):
            warn(f"The text cannot fill a vocab_size of {wanted:,}: {name} has {got:,} entries.")
    return tokenizers, coverage


def _measure(
    tokenizers: fertility.Tokenizers,
    held_out: fertility.Texts,
    leaks: Mapping[str, Leaks],
    settings: TokenizerSettings,
    out: Path,
) -> dict[str, Any]:
    """Write the tables and the figure, on texts that do not leak, and return their metrics."""
    texts, notes = dict(held_out), []
    for language, found in leaks.items():
        texts[language] = list(compress(texts[language], ~found.leaked)) or texts[language]
        if found.count or found.looked_at < 1:
            said = found.describe(f"held-out {language_name(language)} texts")
            notes.append(f"{said} The figures are on {len(texts[language]):,} of them.")
            warn(notes[-1])
    if settings.tokenizer or settings.controls:
        notes.append("A tokenizer made elsewhere may have learnt from the held-out text.")
    table = fertility.fertility_of(lengths := fertility.text_lengths(tokenizers, texts))
    table["vocab_size"] = [folder.vocabulary_size(tokenizers[name]) for name in table.tokenizer]
    table["leaked_share"] = table.language.map({k: v.share for k, v in leaks.items()})
    write_csv(out / "fertility.csv", table.merge(results.differences(lengths), how="left"))
    examples = fertility.with_tokens(fertility.example_words(texts), tokenizers)
    write_csv(out / "examples.csv", examples)
    save_figure(results.plot_fertility(table), out / "fertility.png")
    return results.summary(table) | {"overlap": notes}
