"""02_bins: encode each language's corpus into a Megatron dataset, and describe it."""

import time
from collections.abc import Iterable
from pathlib import Path

from nawah_lib.bins.provenance import Provenance, write_provenance
from nawah_lib.bins.settings import TOKENIZER_STAGE, BinsSettings
from nawah_lib.corpus.options import Corpora, ReadOptions
from nawah_lib.corpus.read import corpus_files
from nawah_lib.corpus.sample import sample_corpora
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.manifest import Manifest, Pattern, damaged_outputs, read_manifest
from nawah_lib.runs.paths import is_remote, project_root, relative_to
from nawah_lib.runs.stage import open_stage


def tokenizer_folder(settings: BinsSettings) -> Path:
    """Return the folder of the tokenizer that this run encodes with."""
    return Path(settings.run_dir) / TOKENIZER_STAGE / "tokenizer"


def resolve_corpora(settings: BinsSettings) -> tuple[Corpora, ReadOptions]:
    """Return what is read and how: these settings' values, and 01's where they have none."""
    upstream = read_manifest(Path(settings.run_dir) / TOKENIZER_STAGE)
    if upstream is None:
        raise InputError(
            f"{settings.run_dir}: it has no tokenizer yet. Run {TOKENIZER_STAGE} first."
        )
    inherited = {n: v for n, v in upstream.settings.items() if n in ReadOptions.names()}
    with relative_to(project_root()):
        theirs = BinsSettings(corpora=upstream.settings.get("corpora")).corpora
    options = ReadOptions(**inherited | settings.own_read_options())
    return settings.corpora or theirs or sample_corpora(), options


def _refuse_own_files(files: Iterable[str], folder: Path) -> None:
    inside = folder.resolve()
    for file in files:
        if not is_remote(file) and Path(file).resolve().is_relative_to(inside):
            raise InputError(
                f"{file}: this input lies in {folder}, where the bins could overwrite it. "
                "Move it, or choose another run_dir."
            )


def _fingerprint(tokenizer: Path) -> str:
    """Return the fingerprint that 01 recorded, unless its files were changed since."""
    from nawah_lib.tokenizer.folder import tokenizer_fingerprint

    upstream = read_manifest(tokenizer.parent)
    recorded = upstream and not damaged_outputs(upstream) and upstream.metrics.get("fingerprint")
    return recorded or tokenizer_fingerprint(tokenizer)


def build_bins(settings: BinsSettings) -> Manifest:
    """Write `<language>.bin`, `.idx` and `.json`, and the tables and figure that describe them.

    An interrupted run goes on from the pieces that it had finished.
    """
    settings.check()
    corpora, options = resolve_corpora(settings)
    files = {language: corpus_files(patterns) for language, patterns in corpora.items()}
    _refuse_own_files((file for listed in files.values() for file in listed), settings.folder)
    tokenizer = tokenizer_folder(settings)
    inputs: dict[str, Pattern | list[str]] = {"tokenizer": tokenizer}
    inputs |= {f"corpus {language}": patterns for language, patterns in corpora.items()}
    inputs["list of corpora"] = tokenizer.parent / "corpora.json"  # What unset values default to
    with open_stage(settings, inputs) as stage:
        if stage.finished:
            return stage.manifest
        from nawah_lib.bins.encode import encode_corpora
        from nawah_lib.bins.summary import write_summary

        started = time.perf_counter()
        encoded = encode_corpora(files, options, tokenizer, settings, stage.out, stage.scratch)
        seconds = time.perf_counter() - started
        fingerprint, token_type = _fingerprint(tokenizer), encoded.recipe.dtype.name
        for language, tally in encoded.tallies.items():
            write_provenance(
                stage.out / language, Provenance(tally.tokens, fingerprint, token_type)
            )
        write_summary(encoded.tallies, stage.out)
        tallies = encoded.tallies.values()
        tokens = sum(tally.tokens for tally in tallies)
        return stage.finish(
            {
                "headline": {
                    "Documents": sum(len(tally.lengths) for tally in tallies),
                    "Tokens": tokens,
                    "Records left out": sum(tally.drops.total() for tally in tallies),
                },
                "languages": {
                    language: {"documents": len(tally.lengths), "tokens": tally.tokens}
                    for language, tally in encoded.tallies.items()
                },
                "figure": "corpus.png",
                "token_type": token_type,
                "tokenizer_fingerprint": fingerprint,
                "encoder": encoded.recipe.engine,
                "encoder_check": encoded.why,
                "pieces": encoded.pieces,
                "reused_pieces": encoded.reused_pieces,
                "encode_seconds": round(seconds, 3),
                "tokens_per_second": round(tokens / seconds),
            }
        )
