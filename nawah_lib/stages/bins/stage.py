"""02_bins: encode each language's corpus into a Megatron dataset, and describe it."""

import time
from pathlib import Path
from typing import Any

from nawah_lib.bins.encode import Encoded, encode_corpora
from nawah_lib.bins.exclude import index_excluded
from nawah_lib.bins.records import Provenance, write_provenance
from nawah_lib.corpus.read import corpus_files, skipped_files
from nawah_lib.runs.manifest import Manifest, damaged_outputs, read_manifest
from nawah_lib.runs.stage import open_stage
from nawah_lib.stages.bins.results import conclusion, first_sequences, plot_corpus, write_summary
from nawah_lib.stages.bins.settings import BinsSettings, tokenizer_folder
from nawah_lib.tokenizer.folder import tokenizer_fingerprint

__all__ = ["build_bins", "conclusion", "first_sequences", "plot_corpus", "tokenizer_folder"]


def build_bins(settings: BinsSettings) -> Manifest:
    """Write `<language>.bin`, `.idx` and `.json`, and the tables and figure that describe them.

    An interrupted run resumes from the pieces that it had finished.
    """
    settings.check()
    with open_stage(settings, settings.inputs()) as stage:
        if stage.finished:
            return stage.manifest
        (corpora, options), tokenizer = settings.reading(), tokenizer_folder(settings)
        files = {language: corpus_files(one, options) for language, one in corpora.items()}
        skipped = [file for one in corpora.values() for file in skipped_files(one, options)]
        skipped += skipped_files(settings.exclude)
        started, held_out = time.perf_counter(), corpus_files(settings.exclude)
        encoded = encode_corpora(
            files,
            options,
            tokenizer,
            stage.out,
            stage.scratch,
            exclude=index_excluded(held_out, options.encoding) if held_out else None,
            **settings.encode_options(),
        )
        seconds, fingerprint = time.perf_counter() - started, _fingerprint(tokenizer)
        for language, stats in encoded.stats.items():
            sidecar = Provenance(stats.tokens, fingerprint, encoded.encoder.dtype.name)
            write_provenance(stage.out / language, sidecar)
        write_summary(encoded.stats, tokenizer, bool(held_out), stage.out)
        metrics = _metrics(encoded, fingerprint, seconds)
        return stage.finish(metrics | ({"skipped_files": skipped} if skipped else {}))


def _fingerprint(tokenizer: Path) -> str:
    """Return the fingerprint that 01 recorded, unless its files were changed since."""
    upstream = read_manifest(tokenizer.parent)
    recorded = upstream and not damaged_outputs(upstream) and upstream.metrics.get("fingerprint")
    return recorded or tokenizer_fingerprint(tokenizer)


def _metrics(encoded: Encoded, fingerprint: str, seconds: float) -> dict[str, Any]:
    totals = encoded.stats.values()
    tokens = sum(stats.tokens for stats in totals)
    return {
        "headline": {
            "Documents": sum(len(stats.lengths) for stats in totals),
            "Tokens": tokens,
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
        "encode_seconds": round(seconds, 3),
        "tokens_per_second": round(tokens / seconds),
    }
