"""Find a run's bins and tokenizer, and refuse those that do not belong together."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from nawah_lib.bins.index import bin_path
from nawah_lib.bins.overlap import TOKEN_LIMIT, Leaks, Part, leaks_in_tokens
from nawah_lib.bins.records import check_tokenizer
from nawah_lib.bins.tokens import Tokens, open_tokens
from nawah_lib.pretrain.data import (
    ArrayTokens,
    ChunkStream,
    Data,
    SpreadStream,
    TooFewChunksError,
    Vocabulary,
)
from nawah_lib.runs.errors import InputError, nearest
from nawah_lib.runs.manifest import memo_folder, read_manifest
from nawah_lib.stages.pretrain.settings import MAX_STEP_TOKENS, PretrainSettings
from nawah_lib.tokenizer.folder import tokenizer_fingerprint

BENCH_VOCABULARY = 32_000
_SEARCHED_TOKENS = 2**26  # For leaks, however short the run: about a second
_SCANNED_TOKENS = 2**28  # Of a larger bin, only the ids that are read are checked.


def tokenizer_folder(settings: PretrainSettings) -> Path:
    """Return the folder of the tokenizer that the settings mean."""
    return settings.tokenizer_folder


def open_bins(settings: PretrainSettings) -> dict[str, Tokens]:
    """Open each language's tokens: those named in `bins`, or else 02_bins's."""
    memo = memo_folder(Path(settings.run_dir))
    sources = {name: open_tokens(one, memo=memo) for name, one in settings.named_bins().items()}
    for language, declared in settings.bin_tokens.items():
        if language not in sources:
            raise InputError(
                f"Parameter bin_tokens names {language!r}. {nearest(language, sources)}"
            )
        if (found := len(sources[language])) != declared:
            raise InputError(
                f"{bin_path(sources[language].prefixes[0])}: its size gives {found:,} tokens, but "
                f"bin_tokens declares {declared:,}. Copy it again, or correct bin_tokens."
            )
    return sources


def make_data(settings: PretrainSettings, sources: dict[str, Tokens]) -> Data:
    """Order the chunks, once the bins are known to match the tokenizer."""
    folder = settings.tokenizer_folder
    vocabulary = Vocabulary.load(folder)
    fingerprint = tokenizer_fingerprint(folder)
    for tokens in sources.values():
        for prefix in tokens.prefixes:
            check_tokenizer(prefix, fingerprint, folder)
        if len(tokens) <= _SCANNED_TOKENS:
            tokens.check_ids(vocabulary.size)
    if settings.init_from:
        from nawah_lib.pretrain.start import as_start_reads

        sources, folder = as_start_reads(settings.init_from, sources, folder, settings.cache)
        vocabulary = Vocabulary.load(folder)
    spread = partial(SpreadStream, end=vocabulary.specials.eos)
    stream = (spread if settings.chosen_sampling == "spread" else ChunkStream)(
        sources,
        settings.seq_len,
        share=settings.share,
        holdout=settings.holdout_chunks,
        seed=settings.seed,
        holdout_seed=settings.holdout_seed,
    )
    stream.steps_per_pass(settings.chunks_per_step)
    return Data(stream, vocabulary, folder, settings.chunks_per_step)


def load_data(settings: PretrainSettings) -> Data:
    """Return the stream and the vocabulary that a run with these settings trains on."""
    return _bench_data(settings) if settings.bench else make_data(settings, open_bins(settings))


def find_leaks(settings: PretrainSettings, data: Data) -> Leaks:
    """Find the held-out chunks whose text is among the training chunks as well."""
    stream, length = data.stream, data.stream.length
    withheld = np.delete(np.arange(sum(stream.counts.values())), stream.trainable)
    languages, starts = stream.language_of(withheld), stream.start_of(withheld)
    parts = [
        Part(
            tokens, stream.counts[name] * length, [(s, s + length) for s in starts[languages == n]]
        )
        for n, (name, tokens) in enumerate(stream.sources.items())
    ]
    # A token is searched over ten times as quickly as any device trains on it.
    planned = 0 if settings.max_minutes else settings.max_steps * settings.chunks_per_step * length
    limit = min(TOKEN_LIMIT, max(_SEARCHED_TOKENS, planned or TOKEN_LIMIT))
    chunks, ids = stream.read(stream.held_out), data.vocabulary.specials
    return leaks_in_tokens(chunks, parts if len(starts) else [], limit, marks=(ids.bos, ids.eos))


def _bench_data(settings: PretrainSettings) -> Data:
    """Return the bins with the full-size vocabulary or, where they cannot serve, generated ids."""
    if settings.bins or read_manifest(settings.folder.parent / "02_bins"):
        with suppress(TooFewChunksError):
            data = make_data(settings, open_bins(settings))
            enough = len(data.stream.training) >= settings.bench * settings.chunks_per_step
            if enough and data.vocabulary.size <= BENCH_VOCABULARY:
                return replace(data, vocabulary=_widened(data.vocabulary))
    # Uniform ordinary ids cost a step just what real ones do.
    step = settings.chunks_per_step * settings.seq_len
    count = step * min(settings.bench, 64, MAX_STEP_TOKENS // step)
    ids = np.random.default_rng(0).integers(5, BENCH_VOCABULARY, count, np.uint16)
    stream = ChunkStream({"generated": ArrayTokens(ids)}, settings.seq_len)
    return Data(stream, _widened(Vocabulary(0)), None, settings.chunks_per_step)


def _widened(vocabulary: Vocabulary) -> Vocabulary:
    # Two made-up tokens in three begin a word, as in real text.
    more = range(len(vocabulary.tokens), BENCH_VOCABULARY)
    tokens = (*vocabulary.tokens, *(f"{'Ġ' * (n % 3 > 0)}{n}" for n in more))
    return Vocabulary(BENCH_VOCABULARY, vocabulary.specials, tokens)
