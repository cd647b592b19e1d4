"""07_tables: train or find the grid of tokenizers, measure each one, and write the tables."""

from collections.abc import Container, Iterable, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd

from nawah_lib.bins.overlap import copy_keys
from nawah_lib.runs.csvfile import write_csv
from nawah_lib.runs.display import say
from nawah_lib.runs.errors import warn
from nawah_lib.runs.figures import language_name, save_figure
from nawah_lib.runs.manifest import Manifest
from nawah_lib.runs.stage import Stage, open_stage
from nawah_lib.stages.tables import results
from nawah_lib.stages.tables.settings import TablesSettings
from nawah_lib.tokenizer import bpe
from nawah_lib.tokenizer.controls import load_tokenizers, score_on_words
from nawah_lib.tokenizer.dictionary import Words, read_dictionary
from nawah_lib.tokenizer.gold import GoldWords, score_segmentation
from nawah_lib.tokenizer.grid import TABLES, find_grid, write_grid
from nawah_lib.tokenizer.lexicon import (
    Boundaries,
    Lexicon,
    find_boundaries,
    is_sample,
    read_lexicon,
)
from nawah_lib.tokenizer.metrics import tabulate
from nawah_lib.tokenizer.segmenters import Segmenter
from nawah_lib.tokenizer.training import train_grid, worker_pool


def build_tables(settings: TablesSettings) -> Manifest:
    """Write the five tables, `boundaries.csv`, their figures and, if it trains, `tokenizers/`."""
    settings.check()
    # Tokenizers that are read from this very folder are an input, and stay where they are.
    carry = [root] if (root := Path(settings.tokenizers_dir)).parent == settings.folder else []
    with open_stage(settings, settings.inputs(), carry=carry) as stage:
        if not stage.finished:
            # Tables under another prefix are another result, which is set aside and not deleted.
            before = stage.previous.settings["prefix"] if stage.previous else settings.prefix
            stage.finish(_build(settings, stage), carry=carry, keep_old=before != settings.prefix)
    for sentence in stage.manifest.metrics["warnings"]:
        warn(sentence)
    return stage.manifest


def open_segmenter(settings: TablesSettings) -> Segmenter:
    """Return the segmenter of a run. What it learns is cached, so asking it first costs nothing."""
    return Segmenter(settings, Path(settings.run_dir) / "cache", settings.seed, settings.workers)


def _build(settings: TablesSettings, stage: Stage) -> dict[str, Any]:
    """Write the outputs, and return the metrics."""
    # The order changes no result, and like words side by side make better use of the caches.
    dictionary = dict(sorted(read_dictionary(settings.dictionary_path).items()))
    words, segmenter = Words.pack(dictionary), open_segmenter(settings)
    say(f"The dictionary has {len(dictionary):,} types and {words.counts.sum():,} pre-tokens.")
    pattern, normalize = settings.resolved().values()
    template = bpe.assemble([], bpe.arabic_normalizer() if normalize else None, pattern)

    listed = {k: read_lexicon(files, settings.encoding) for k, files in settings.gold_files.items()}
    leaked = _leaked([*chain(*listed.values())], segmenter.annotations)
    gold = {language: GoldWords.pack(one, leaked, pattern) for language, one in listed.items()}
    left_out = {name: len(one) - len(gold[name].lexicon) for name, one in listed.items()}
    is_ours = any(map(is_sample, chain(*settings.gold_files.values())))
    kind = "model-labelled gold words" if is_ours else "gold words"
    caveats = [
        f"{count:,} of the {len(listed[name]):,} {language_name(name)} {kind} "
        f"({count / len(listed[name]):.1%}) are among the steering words, and are left out of the "
        "scores."
        for name, count in left_out.items()
        if count
    ]
    warnings = list(caveats)
    metrics: dict[str, Any] = {"types": len(dictionary), "gold_left_out": left_out}

    def segment() -> Boundaries:
        lexicon = segmenter.segment(dictionary, chain(*listed.values()))
        boundaries = find_boundaries(words, lexicon)
        if not boundaries.known.any():
            warnings.append("No word of the dictionary is segmented, so alpha changes nothing.")
        # A lexicon can be judged only by the words that it lists, and a model by the others.
        judged = gold
        if not settings.learns_segmentation:
            judged = {k: GoldWords.pack(v, v.keys() - lexicon.keys()) for k, v in listed.items()}
        covered = boundaries.coverage(words)
        metrics["segmenter"] = _report_segmenter(lexicon, judged, covered, stage.out)
        return boundaries

    sizes, variants, corpus = settings.sizes, settings.variants, settings.corpus_name
    with worker_pool(settings.workers, words) as pool:
        if settings.tokenizers_dir:
            grid = find_grid(Path(settings.tokenizers_dir), sizes, variants, corpus)
        else:
            grid = train_grid(words, sizes, variants, segment, pool, stage.scratch)
            write_grid(stage.out / "tokenizers", grid, corpus, template)
        tables = tabulate(grid, words, gold, pool)
    unfilled = [size for size in sizes if size not in grid.sizes]
    warnings += [f"The dictionary cannot fill the size {n:,}, which is left out." for n in unfilled]

    for name in TABLES:
        write_csv(stage.out / f"{settings.prefix}_{name}.csv", tables[name])
    write_csv(stage.out / "boundaries.csv", tables["boundaries"])
    write_csv(stage.out / "examples.csv", results.example_table(settings.examples, grid, template))
    save_figure(results.plot_alignment(tables), stage.out / "alignment.png")
    if figure := results.plot_languages(tables["boundaries"]):
        save_figure(figure, stage.out / "languages.png")
    sentences = results.conclusion(tables, grid, gold, kind)
    if settings.controls:
        controls = score_on_words(load_tokenizers(settings.controls), words, gold)
        write_csv(stage.out / "controls.csv", controls)
        sentences += results.describe_controls(controls)
    if gold and settings.tokenizers_dir:
        caveats.append(f"The tokenizers were made elsewhere, so {kind} may have steered them.")
    if settings.gold == "sample" and not gold:
        caveats.append(
            "No boundary is scored: the sample's model-labelled words serve only the sample's "
            "dictionary. Give gold (--gold LANG=PATH)."
        )
    return metrics | {
        "vocab_sizes": grid.sizes,
        "unfilled_sizes": unfilled,
        "tokenizers": len(tables["a"]),
        "warnings": warnings,
        "conclusion": sentences + caveats,
        "headline": results.headline(tables),
    }


def _leaked(gold: list[str], steering: Iterable[str]) -> Container[str]:
    """Return the gold words that steer too, but for case and marks, as Morfessor sees them."""
    known = set(copy_keys(steering))
    return {word for word, key in zip(gold, copy_keys(gold), strict=True) if key in known}


def _report_segmenter(
    lexicon: Lexicon, gold: Mapping[str, GoldWords], covered: Mapping[str, float], out: Path
) -> dict[str, Any]:
    """Write `segmenter.csv`, and return the segmenter's own metrics."""
    rows = score_segmentation(lexicon, gold)
    write_csv(out / "segmenter.csv", [{**rows[0], **covered}, *rows[1:]])
    scores = {r["language"]: r["boundary_f1"] for r in rows if pd.notna(r["boundary_f1"])}
    say(
        f"The segmenter covers {covered['type_coverage']:.1%} of the types and "
        f"{covered['text_coverage']:.1%} of the text."
        + (f" Its own boundary F1 is {scores['all']:.3f}." if "all" in scores else "")
    )
    return {**covered, "boundary_f1": scores}
