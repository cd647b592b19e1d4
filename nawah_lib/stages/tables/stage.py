"""07_tables: train or find the grid of tokenizers, measure each one, and write the tables."""

from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from nawah_lib.bins.overlap import copy_keys
from nawah_lib.runs.csvfile import write_csv
from nawah_lib.runs.errors import warn
from nawah_lib.runs.figures import language_name, save_figure
from nawah_lib.runs.manifest import Manifest
from nawah_lib.runs.stage import Stage, open_stage
from nawah_lib.stages.tables import results
from nawah_lib.stages.tables.settings import TablesSettings
from nawah_lib.tokenizer import bpe, controls, metrics, training
from nawah_lib.tokenizer.dictionary import Words, read_dictionary
from nawah_lib.tokenizer.gold import Gold, GoldWords, boundary_scores
from nawah_lib.tokenizer.grid import TABLES, find_grid, write_grid
from nawah_lib.tokenizer.lexicon import (
    Lexicon,
    find_boundaries,
    is_sample,
    normal_lexicon,
    read_lexicon,
)
from nawah_lib.tokenizer.segmenters import Segmenter


def build_tables(settings: TablesSettings) -> Manifest:
    """Write the five tables, `boundaries.csv`, their figures and, if it trains, `tokenizers/`."""
    settings.check()
    # Tokenizers that are read from this very folder are an input, and stay where they are.
    carry = [root] if (root := Path(settings.tokenizers_dir)).parent == settings.folder else []
    with open_stage(settings, settings.inputs(), carry=carry) as stage:
        if stage.finished:
            return stage.manifest
        # Tables under another prefix are another result, which is set aside and not deleted.
        keep_old = bool(stage.previous and stage.previous.settings["prefix"] != settings.prefix)
        return stage.finish(_build(settings, stage), keep_old=keep_old)


def open_segmenter(settings: TablesSettings) -> Segmenter:
    """Return the segmenter of a run. What it learns is cached, so asking it first costs nothing."""
    cache, normal = Path(settings.run_dir) / "cache", settings.normalizer is not None
    return Segmenter(settings, cache, settings.seed, settings.workers, normal)


def _build(settings: TablesSettings, stage: Stage) -> dict[str, Any]:
    """Write the outputs, and return the metrics."""
    # The order changes no result, and like words side by side make better use of the caches.
    dictionary = dict(sorted(read_dictionary(settings.dictionary_path).items()))
    words, segmenter, out = Words.pack(dictionary), open_segmenter(settings), stage.out
    pattern = settings.resolved()["dict.split_pattern"]
    template = bpe.assemble([], settings.normalizer, pattern)
    listed = {k: read_lexicon(files, settings.encoding) for k, files in settings.gold_files.items()}
    if settings.normalizer is not None:
        listed = {language: normal_lexicon(one) for language, one in listed.items()}
    gold, notes = _unseen(listed, segmenter.annotations, pattern)

    sizes, variants, corpus = settings.sizes, settings.variants, settings.corpus_name
    threads = settings.workers or training.thread_count(words)
    if settings.tokenizers_dir:
        grid = find_grid(Path(settings.tokenizers_dir), sizes, variants, corpus)
        notes.append("The tokenizers were made elsewhere, so gold words may have steered them.")
    else:
        lexicon = segmenter.segment(dictionary, chain(*listed.values()))
        boundaries = find_boundaries(words, lexicon)
        # A lexicon can be judged only by the words that it lists, and a model by the others.
        judged = gold
        if not settings.learns_segmentation:
            judged = {k: GoldWords.pack(v, v.keys() - lexicon.keys()) for k, v in listed.items()}
        overall, *rows = _segmenter_scores(lexicon, judged)
        write_csv(out / "segmenter.csv", [overall | boundaries.report_coverage(words), *rows])
        grid = training.train_grid(words, boundaries, sizes, variants, threads, stage.scratch)
        write_grid(out / "tokenizers", grid, corpus, template)
    for size in sizes[len(grid.sizes) :]:
        notes.append(f"The dictionary cannot fill the size {size:,}, which is left out.")
    if not gold:
        notes.append("No boundary is scored. To score them, give gold (--gold LANG=PATH).")

    tables = metrics.tabulate(grid, words, gold, threads)
    for name, table in tables.items():
        prefix = f"{settings.prefix}_" if name in TABLES else ""
        write_csv(out / f"{prefix}{name}.csv", table)
    write_csv(out / "examples.csv", results.example_table(settings.examples, grid, template))
    save_figure(results.plot_alignment(tables), out / "alignment.png")
    if figure := results.plot_languages(tables["boundaries"]):
        save_figure(figure, out / "languages.png")
    if others := controls.load_tokenizers(settings.controls):
        write_csv(out / "controls.csv", controls.score_on_words(others, words, gold))
    for note in notes:
        warn(note)
    is_ours = any(map(is_sample, chain(*settings.gold_files.values())))
    kind = "model-labelled gold words" if is_ours else "gold words"
    headline, sentences = results.conclude(tables, grid, gold, kind)
    return {"vocab_sizes": grid.sizes, "conclusion": sentences + notes, "headline": headline}


def _unseen(
    listed: Mapping[str, Lexicon], steering: Lexicon, pattern: str
) -> tuple[Gold, list[str]]:
    """Return the gold words that do not steer, in any case or marks, and notes on the others."""
    known, gold, notes = set(copy_keys(steering)), {}, []
    for language, words in listed.items():
        seen = {word for word, key in zip(words, copy_keys(words), strict=True) if key in known}
        gold[language] = GoldWords.pack(words, seen, pattern)
        if seen:
            notes.append(
                f"{len(seen):,} of the {len(words):,} {language_name(language)} gold words "
                f"({len(seen) / len(words):.1%}) are among the steering words, and are not scored."
            )
    return gold, notes


def _segmenter_scores(lexicon: Lexicon, gold: Gold) -> list[dict[str, Any]]:
    """Return a segmentation's own scores: a row for all languages together, then one for each."""
    matches = {k: v.match(find_boundaries(v.words, lexicon).morph_starts) for k, v in gold.items()}
    groups = [("all", [*matches.values()]), *((name, [one]) for name, one in matches.items())]
    return [
        {"language": name, "words": sum(one.shape[1] for one in own), **boundary_scores(*own)}
        for name, own in groups
    ]
