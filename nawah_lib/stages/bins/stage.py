"""02_bins: encode each language's corpus into a Megatron dataset, and describe it."""

from pathlib import Path
from typing import Any

from nawah_lib.bins.encode import Encoded, encode_corpora
from nawah_lib.bins.exclude import index_excluded
from nawah_lib.bins.records import Provenance, write_provenance
from nawah_lib.corpus.formats import list_corpus
from nawah_lib.corpus.options import ReadOptions
from nawah_lib.runs.files import project_root, relative_to
from nawah_lib.runs.manifest import Manifest, damaged_outputs, read_manifest
from nawah_lib.runs.stage import Stage, open_stage
from nawah_lib.stages.bins.results import conclusion, first_sequences, plot_corpus, write_summary
from nawah_lib.stages.bins.settings import BinsSettings, tokenizer_folder
from nawah_lib.stages.corpus import TASK_PARAMETERS, held_out_texts
from nawah_lib.stages.defaults import keep_earlier_defaults, restored
from nawah_lib.tokenizer.folder import tokenizer_fingerprint

__all__ = ["build_bins", "conclusion", "first_sequences", "plot_corpus", "tokenizer_folder"]


def build_bins(settings: BinsSettings) -> Manifest:
    """Write `<language>.bin`, `.idx` and `.json`, and the tables and figure that describe them.

    An interrupted run resumes from the pieces that it had finished.
    """
    settings = settings.with_run_corpus()
    settings.check()
    with open_stage(settings, settings.inputs()) as stage:
        if stage.finished:
            return stage.manifest
        earlier = keep_earlier_defaults(stage)
        settings = _with_its_tasks(stage)
        told = [] if earlier else held_out_texts(settings)
        (corpora, options), tokenizer = settings.reading(), tokenizer_folder(settings)
        options = options.for_splits("all" if earlier else "train")
        listed = {language: list_corpus(one, options) for language, one in corpora.items()}
        # Held-out text must not be skipped for its extension, as a .conll in a corpus would be.
        held_out, skipped = list_corpus(settings.exclude, ReadOptions(file_format="text"), "all")
        skipped += [file for _, unread in listed.values() for file in unread]
        encoding = settings.exclude_encoding or "auto"  # Text in the corpus's might be garbled.
        exclude = index_excluded(held_out, encoding, told) if held_out or told else None
        encoded = encode_corpora(
            {language: files for language, (files, _) in listed.items()},
            options,
            tokenizer,
            stage.out,
            stage.scratch,
            exclude=exclude,
            **settings.encode_options(),
        )
        fingerprint = _fingerprint(tokenizer)
        for language, stats in encoded.stats.items():
            sidecar = Provenance(stats.tokens, fingerprint, encoded.encoder.dtype.name)
            write_provenance(stage.out / language, sidecar)
        sought = {
            "duplicate": settings.resolved()["deduplicate"],
            "excluded": exclude is not None,
            "unsampled": any(stats.drops["unsampled"] for stats in encoded.stats.values()),
        }
        write_summary(encoded, tokenizer, sought, stage.out)
        metrics = _metrics(encoded, fingerprint) | {"held_out_texts": len(told)} | earlier
        return stage.finish(metrics | ({"skipped_files": skipped} if skipped else {}))


def _with_its_tasks(stage: Stage) -> BinsSettings:
    """Return the stage's settings. Bins that are only restored keep the tasks that they had."""
    if made := restored(stage):
        tasks = {name: made.settings[name] for name in TASK_PARAMETERS if name in made.settings}
        with relative_to(project_root()):
            stage.settings = stage.settings.replace(**tasks)
    assert isinstance(stage.settings, BinsSettings)
    return stage.settings


def _fingerprint(tokenizer: Path) -> str:
    """Return the fingerprint that 01 recorded, unless its files were changed since."""
    upstream = read_manifest(tokenizer.parent)
    recorded = upstream and not damaged_outputs(upstream) and upstream.metrics.get("fingerprint")
    return recorded or tokenizer_fingerprint(tokenizer)


def _metrics(encoded: Encoded, fingerprint: str) -> dict[str, Any]:
    totals = encoded.stats.values()
    return {
        "headline": {
            "Documents": sum(len(stats.lengths) for stats in totals),
            "Tokens": sum(stats.tokens for stats in totals),
            "Records left out": sum(stats.drops.total() for stats in totals),
        },
        "languages": {
            language: {"documents": len(stats.lengths), "tokens": stats.tokens}
            for language, stats in encoded.stats.items()
        },
        "figure": "corpus.png",
        "token_type": encoded.encoder.dtype.name,
        "tokenizer_fingerprint": fingerprint,
        "encoder": encoded.encoder.engine,
        "encoder_check": encoded.why,
        "pieces": encoded.pieces,
        "reused_pieces": encoded.reused_pieces,
    }
