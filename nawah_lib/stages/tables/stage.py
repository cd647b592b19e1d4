"""07_tables: train or find the grid of tokenizers, measure each one, and write the tables."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pandas as pd

from nawah_lib.bins.overlap import copy_keys
from nawah_lib.corpus.sample import sample_gold
from nawah_lib.runs.csvfile import write_csv
from nawah_lib.runs.display import Progress, say
from nawah_lib.runs.errors import warn
from nawah_lib.runs.figures import language_name
from nawah_lib.runs.manifest import Manifest, read_manifest
from nawah_lib.runs.stage import Stage, open_stage
from nawah_lib.stages.tables import results
from nawah_lib.stages.tables.settings import TablesSettings
from nawah_lib.stages.tables.training import GridTraining, worker_pool
from nawah_lib.stages.tokenizer.segmenter import Segmenter
from nawah_lib.tokenizer.controls import files_of, load_tokenizers, score_on_words
from nawah_lib.tokenizer.dictionary import Words, read_dictionary
from nawah_lib.tokenizer.grid import PLAIN, TABLES, Folders, find_folders
from nawah_lib.tokenizer.lexicon import Boundaries, Lexicon, find_boundaries, read_lexicon
from nawah_lib.tokenizer.metrics import Encoder, GoldWords, Row, measure, pooled, rows_of_size

_BOUNDARY_COLUMNS = [
    *PLAIN.label(0),
    *("language", "boundary_precision", "boundary_recall", "boundary_f1"),
    *("fertility", "vocab_kept", "words"),
]


def build_tables(settings: TablesSettings) -> Manifest:
    """Write the five tables, `boundaries.csv`, their figures and, if it trains, `tokenizers/`."""
    settings.check()
    inputs = {
        "dict": settings.dictionary_path,
        "segmentation": settings.segmentation_files(),
        "tokenizers_dir": settings.tokenizers_dir and f"{settings.tokenizers_dir}/tokenizer_gpt2_*",
        "controls": files_of(settings.controls),
        **{f"gold {language}": files for language, files in settings.gold_files.items()},
    }
    with open_stage(settings, {name: given for name, given in inputs.items() if given}) as stage:
        manifest = stage.manifest if stage.finished else _build(settings, stage)
    for sentence in manifest.metrics["warnings"]:
        warn(sentence)
    return manifest


def open_segmenter(settings: TablesSettings) -> Segmenter:
    """Return the segmenter of a run. What it learns is cached, so asking it first costs nothing."""
    return Segmenter(settings, Path(settings.run_dir) / "cache", settings.seed, settings.workers)


def _build(settings: TablesSettings, stage: Stage) -> Manifest:
    # The order changes no result, and like words side by side make better use of the caches.
    dictionary = dict(sorted(read_dictionary(settings.dictionary_path).items()))
    words = Words.pack(dictionary)
    say(f"The dictionary has {len(dictionary):,} types and {words.counts.sum():,} pre-tokens.")
    segmenter = open_segmenter(settings)
    listed = {
        language: read_lexicon(files, settings.encoding)
        for language, files in settings.gold_files.items()
    }
    pattern = _split_pattern(Path(settings.dictionary_path))
    leaked = _leaked([word for one in listed.values() for word in one], segmenter.annotations)
    gold = {language: GoldWords.pack(one, leaked, pattern) for language, one in listed.items()}
    left_out = {name: len(one) - len(gold[name].lexicon) for name, one in listed.items()}
    metrics: dict[str, Any] = {"types": len(dictionary), "gold_left_out": left_out}
    files = {file for own in settings.gold_files.values() for file in own}
    kind = "model-labelled gold words" if files & {*sample_gold().values()} else "gold words"
    caveats = [
        f"{count:,} of the {len(listed[name]):,} {language_name(name)} {kind} "
        f"({count / len(listed[name]):.1%}) are among the steering words, and are left out of the "
        "scores."
        for name, count in left_out.items()
        if count
    ]
    warnings = list(caveats)
    if gold and settings.tokenizers_dir:
        caveats.append(f"The tokenizers were made elsewhere, so {kind} may have steered them.")
    if settings.gold == "sample" and not gold:
        caveats.append(
            "No boundary is scored: the sample's model-labelled words serve only the sample's "
            "dictionary. Give gold (--gold LANG=PATH)."
        )
    if pattern and not settings.tokenizers_dir:
        warnings.append(
            "The tables follow the dictionary's split_pattern, but the folders in tokenizers/ "
            "cannot hold one. To use it with an aligned tokenizer, set alpha in 01_tokenizer."
        )

    def segment() -> Boundaries:
        lexicon = segmenter.segment(dictionary, [word for one in listed.values() for word in one])
        boundaries = find_boundaries(words, lexicon)
        if not boundaries.known.any():
            warnings.append("No word of the dictionary is segmented, so alpha changes nothing.")
        # A lexicon can be judged only by the words that it lists, and a model by the others.
        judged = gold if settings.learns_segmentation else _listed_in(lexicon, listed)
        covered = boundaries.coverage(words)
        metrics["segmenter"] = _report_segmenter(lexicon, judged, covered, stage.out)
        return boundaries

    with worker_pool(settings.workers, words) as pool:
        root, sizes = Path(settings.tokenizers_dir), settings.sizes
        if not settings.tokenizers_dir:
            source = settings.dictionary_path
            training = GridTraining(words, sizes, settings.corpus_name, stage.scratch, source)
            training.run(settings.variants, segment, pool)
            root, sizes = training.root, training.sizes
            warnings += training.unfilled
        folders = find_folders(root, sizes, settings.variants, settings.corpus_name)
        tables = _tabulate(folders, words, gold, pool)

    for name in TABLES:
        write_csv(stage.out / f"{settings.prefix}_{name}.csv", tables[name])
    write_csv(stage.out / "boundaries.csv", tables["boundaries"])
    write_csv(stage.out / "examples.csv", results.cut_examples(settings.examples, folders, pattern))
    results.save_figures(tables, stage.out)
    sentences = results.conclusion(tables, folders, gold, kind)
    if settings.controls:
        controls = score_on_words(load_tokenizers(settings.controls), words, gold)
        write_csv(stage.out / "controls.csv", controls)
        sentences += results.describe_controls(controls)
    metrics |= {
        "vocab_sizes": sizes,
        "unfilled_sizes": [size for size in settings.sizes if size not in sizes],
        "tokenizers": len(tables["a"]),
        "warnings": warnings,
        "conclusion": sentences + caveats,
        "headline": results.headline(tables),
    }
    # Tables under another prefix are another result, which stays.
    before = stage.previous.settings["prefix"] if stage.previous else settings.prefix
    leave = [f"{before}_{name}.csv" for name in TABLES if before != settings.prefix]
    if settings.tokenizers_dir:
        leave += _outputs_in(stage.previous, root)
    else:
        root.rename(stage.out / "tokenizers")
    return stage.finish(metrics, leave=leave)


def _split_pattern(dictionary: Path) -> str:
    """Return the pattern that 01_tokenizer was given, if the dictionary lies in its folder."""
    # Someone else's folder may have a manifest.json too.
    if (dictionary.parent / "corpora.json").exists() and (made := read_manifest(dictionary.parent)):
        return made.settings.get("split_pattern", "")
    return ""


def _leaked(gold: Sequence[str], steering: Iterable[str]) -> set[str]:
    """Return the gold words that steer too, but for case and marks, as Morfessor sees them."""
    known = set(copy_keys(steering))
    return {word for word, key in zip(gold, copy_keys(gold), strict=True) if key in known}


def _outputs_in(previous: Manifest | None, root: Path) -> list[str]:
    """Name the last run's outputs that are now inputs, so that replacing the run keeps them."""
    if not previous:
        return []
    root, folder = root.resolve(), previous.folder.resolve()
    return [name for name in previous.outputs if (folder / name).parent.parent == root]


def _listed_in(lexicon: Lexicon, gold: Mapping[str, Lexicon]) -> dict[str, GoldWords]:
    return {name: GoldWords.pack(one, one.keys() - lexicon.keys()) for name, one in gold.items()}


def _report_segmenter(
    lexicon: Lexicon, gold: Mapping[str, GoldWords], covered: Mapping[str, float], out: Path
) -> dict[str, Any]:
    """Score the segmenter itself, and write `segmenter.csv`: all languages, then each one."""
    matches = {n: one.match(find_boundaries(one.words, lexicon).cuts) for n, one in gold.items()}
    rows = [{"language": n, "words": len(gold[n].lexicon), **matches[n].scores()} for n in gold]
    whole = {"language": "all", "words": sum(len(one.lexicon) for one in gold.values())}
    rows.insert(0, {**whole, **pooled(matches.values()).scores(), **covered})
    write_csv(out / "segmenter.csv", rows)
    scores = {r["language"]: r["boundary_f1"] for r in rows if pd.notna(r["boundary_f1"])}
    say(
        f"The segmenter covers {covered['type_coverage']:.1%} of the types and "
        f"{covered['text_coverage']:.1%} of the text."
        + (f" Its own boundary F1 is {scores['all']:.3f}." if "all" in scores else "")
    )
    return {**covered, "boundary_f1": scores}


def _tabulate(
    folders: Folders, words: Words, gold: Mapping[str, GoldWords], pool: ThreadPoolExecutor
) -> dict[str, pd.DataFrame]:
    """Measure one size at a time, so that memory does not grow with the number of sizes."""
    rows: defaultdict[str, list[Row]] = defaultdict(list)
    total = sum(map(len, folders.values()))
    say(f"Measuring {total} tokenizers.")
    with Progress("Measuring", total, "tokenizers") as progress:
        for size, of_size in folders.items():
            jobs = {
                variant: pool.submit(lambda f, n: measure(Encoder(f, n), words, gold), folder, size)
                for variant, folder in of_size.items()
            }
            measured = {}
            for variant, job in jobs.items():
                measured[variant] = job.result()
                progress.advance(note=f"size {size:,}")
            for name, more in rows_of_size(size, measured, words, gold).items():
                rows[name] += more
    tables = {name: pd.DataFrame(rows[name]) for name in TABLES}
    return tables | {"boundaries": pd.DataFrame(rows["boundaries"], columns=_BOUNDARY_COLUMNS)}
