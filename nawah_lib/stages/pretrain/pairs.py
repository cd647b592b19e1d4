"""The translations that 04_pretrain trains on, less those that hold text which is to be scored."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from nawah_lib.bins.exclude import index_excluded
from nawah_lib.bins.index import bin_path, token_type
from nawah_lib.bins.records import Provenance, write_provenance
from nawah_lib.corpus.formats import list_corpus
from nawah_lib.corpus.options import ReadOptions
from nawah_lib.evaluate.parallel import load_parallel
from nawah_lib.pretrain.data import Data
from nawah_lib.pretrain.lesson import Pair
from nawah_lib.pretrain.texts import encode_texts
from nawah_lib.runs.display import say
from nawah_lib.runs.errors import InputError
from nawah_lib.stages.corpus import CorpusSettings, held_out_texts
from nawah_lib.stages.pretrain.settings import PretrainSettings
from nawah_lib.tokenizer.folder import tokenizer_fingerprint


class _Told(CorpusSettings):
    """The tasks of 04, in the form in which 01 and 02 leave their rows out."""

    stage = PretrainSettings.stage


def _pairs_in(path: str, encoding: str) -> list[Pair]:
    """Pair a file's English, which a teacher knows best, or its first language with each other."""
    sides = load_parallel(path, Path(path).stem, encoding, training=True).languages
    columns = {name: [one.texts[row].strip() for row in one.test] for name, one in sides.items()}
    first = columns.pop("en" if "en" in columns else next(iter(columns)))
    return [pair for other in columns.values() for pair in zip(first, other, strict=True)]


def read_pairs(settings: PretrainSettings) -> list[Pair]:
    """Return the distinct pairs that hold no dev or test row of the run's tasks."""
    if not settings.pairs:
        return []
    files, encoding = list_corpus(settings.pairs, ReadOptions())[0], settings.scoring.encoding
    pairs = list(dict.fromkeys(pair for path in files for pair in _pairs_in(path, encoding)))
    of_01 = _Told(run_dir=settings.run_dir, seed=settings.seed)
    own = of_01.replace(tasks=settings.task_files, task_options=settings.task_options)
    if settings.holdout_seed is not None:
        own = own.replace(seed=settings.holdout_seed)
    index = index_excluded([], more=[*held_out_texts(of_01), *own.task_texts()])
    sides = index.matches(list(chain.from_iterable(pairs)))
    held = sides[::2] | sides[1::2]
    if held.all():
        raise InputError(
            f"{settings.pairs[0]}: every pair holds a dev or test row of the run's tasks, so none "
            "is left to train on. Give pairs other translations than those that are scored."
        )
    say(f"Translations: {len(pairs):,}, of which {held.sum():,} hold test text and are left out.")
    return [pair for pair, out in zip(pairs, held, strict=True) if not out]


def write_pairs(prefix: Path, data: Data, pairs: Sequence[Pair]) -> int:
    """Write the pairs as bins, in which a later score looks for its test rows.

    Returns how many of their texts were truncated to a chunk's length.
    """
    rows = encode_texts(data, list(chain.from_iterable(pairs)))
    ids = np.fromiter(chain.from_iterable(rows), token_type(data.vocabulary.size))
    ids.tofile(bin_path(prefix))
    tokenizer = tokenizer_fingerprint(str(data.tokenizer_dir))
    write_provenance(prefix, Provenance(len(ids), tokenizer, ids.dtype.name))
    return sum(len(row) == data.stream.length for row in rows)
