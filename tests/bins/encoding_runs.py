"""Runs of 02_bins on small corpora, and the ids that they ought to give."""

import shutil
from functools import cache

from tokenizers import Tokenizer

from nawah_lib.bins.encode import encode_corpora
from nawah_lib.bins.exclude import index_excluded
from nawah_lib.corpus.options import ReadOptions
from nawah_lib.corpus.read import corpus_files
from nawah_lib.stages.bins.settings import BinsSettings
from nawah_lib.tokenizer.bpe import PreTokenCounter, assemble, plain_merges
from nawah_lib.tokenizer.folder import save_tokenizer
from tests.corpus.files import random_texts

SMALL_PIECES = 0.002


@cache
def merges():
    counter = PreTokenCounter()
    counter.add(random_texts(100))
    return plain_merges(counter.counts(), 300)


def make_tokenizer(folder, normalizer=None):
    save_tokenizer(assemble(merges(), normalizer), folder)
    return folder


def expected(folder, texts):
    """Each text's ids between BOS and EOS, from tokenizers alone."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.encode_special_tokens = True
    return [row.ids for row in tokenizer.encode_batch(texts)]


def encode(folder, tokenizer, corpus, **values):
    """Encode one language, `x`, afresh into `folder`; return the result and the two files."""
    settings = BinsSettings(**{"piece_mb": SMALL_PIECES, **values})
    shutil.rmtree(folder, ignore_errors=True)
    options = ReadOptions(**settings.own_read_options())
    files = {"x": corpus_files(corpus)}
    exclude = index_excluded(settings.exclude) if settings.exclude else None
    encoded = encode_corpora(
        files,
        options,
        tokenizer,
        folder,
        folder / "pieces",
        exclude=exclude,
        **settings.encode_options(),
    )
    return encoded, [(folder / name).read_bytes() for name in ("x.bin", "x.idx")]
