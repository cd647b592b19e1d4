"""Measure the grid's tokenizers on a dictionary and on gold words, and fill the tables."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nawah_lib.tokenizer.dictionary import Numbers, Words
from nawah_lib.tokenizer.encoder import encode
from nawah_lib.tokenizer.gold import Gold, boundary_scores, ratio
from nawah_lib.tokenizer.grid import PLAIN, TABLES, Grid, Variant
from nawah_lib.tokenizer.training import in_threads

Row = dict[str, Any]

RENYI_ORDER = 2.5
_BOUNDARY_COLUMNS = ["language", *boundary_scores(), "fertility", "vocab_kept", "words"]


class _Measured(NamedTuple):
    """What the tables need to know of one tokenizer."""

    tokens: list[str]
    frequencies: Numbers  # (tokens,) over the dictionary
    lengths: NDArray[np.int32]  # (words,) in tokens
    edges: NDArray[np.uint8]  # A bit for each byte of the dictionary: a token starts here
    gold: dict[str, tuple[Numbers, Numbers]]  # Language -> its matches, and its tokens' frequencies


def tabulate(grid: Grid, words: Words, gold: Gold, threads: int) -> dict[str, pd.DataFrame]:
    """Return each of `TABLES`, and `boundaries`. Memory holds one size at a time."""

    def measure(size: int, variant: Variant) -> _Measured:
        model = grid.load(size, variant)
        whole, *parts = encode(model, words, *(one.pre_tokens for one in gold.values()))
        scored = {
            language: (gold[language].match(part.edges), part.frequencies)
            for language, part in zip(gold, parts, strict=True)
        }
        edges = np.packbits(whole.edges)
        return _Measured(model.tokens, whole.frequencies, whole.lengths, edges, scored)

    rows: defaultdict[str, list[Row]] = defaultdict(list)
    for size in grid.sizes:
        measured = in_threads(f"Measuring {size:,}", partial(measure, size), grid.variants, threads)
        for table, variant, columns in _rows(measured, words):
            rows[table].append(variant.label(size) | columns)
        measured.clear()
    boundaries = pd.DataFrame(rows["boundaries"], columns=[*PLAIN.label(0), *_BOUNDARY_COLUMNS])
    return {name: pd.DataFrame(rows[name]) for name in TABLES} | {"boundaries": boundaries}


def _rows(measured: dict[Variant, _Measured], words: Words) -> Iterator[tuple[str, Variant, Row]]:
    """Yield the table, the tokenizer and the columns of each row of one size."""
    holders = Counter(chain.from_iterable(one.tokens for one in measured.values()))
    # One numbering for the tokens of all these vocabularies, sorted so that sums of floats do not
    # depend on the ids.
    numbers = {token: place for place, token in enumerate(sorted(holders))}
    ids = {v: np.array([*map(numbers.__getitem__, m.tokens)]) for v, m in measured.items()}
    shared = np.array([holders[token] == len(measured) for token in numbers])

    for variant, one in measured.items():
        yield "a", variant, _table_a(one, words)
        yield "b", variant, _table_b(one.frequencies, shared[ids[variant]])
        references = {"c_aligned": PLAIN}
        if variant.inverted:
            twin = variant._replace(inverted=False)
            references = {"c_inverted": PLAIN, "c_inverted_vs_aligned": twin}
        for table, other in references.items():
            both = np.full((2, len(numbers)), -1)  # Frequencies; -1 for a token that it lacks
            both[0, ids[variant]] = one.frequencies
            both[1, ids[other]] = measured[other].frequencies
            columns = _table_c(one, measured[other], both, words)
            yield table, variant, {"reference": other.name, **columns}
        for language, (matches, used) in one.gold.items():
            plain_uses = ids[PLAIN][measured[PLAIN].gold[language][1] > 0]
            columns = {
                "fertility": ratio(used.sum(), matches.shape[1]),
                "vocab_kept": ratio(np.isin(plain_uses, ids[variant]).sum(), len(plain_uses)),
                "words": matches.shape[1],
            }
            yield "boundaries", variant, {"language": language} | boundary_scores(matches) | columns


def _table_a(one: _Measured, words: Words) -> Row:
    tokens, mass = int(one.frequencies.sum()), words.counts.sum()
    used = np.sort(one.frequencies[one.frequencies > 0])
    shares = used / tokens
    renyi = np.log2((shares**RENYI_ORDER).sum()) / (1 - RENYI_ORDER)
    return {
        "tokens": tokens,
        "fertility": tokens / mass,
        "fertility_types": one.lengths.mean(),
        "single_token_share": words.counts[one.lengths == 1].sum() / mass,
        "bytes_per_token": np.diff(words.starts) @ words.counts / tokens,
        "used_tokens": len(used),
        "median_frequency": np.median(used),
        "entropy_bits": abs((shares * np.log2(shares)).sum()),
        "renyi_efficiency": abs(renyi) / np.log2(len(one.tokens)),
        **boundary_scores(*(matches for matches, _ in one.gold.values())),
    }


def _table_b(frequencies: Numbers, is_shared: NDArray[np.bool_]) -> Row:
    shared, own = frequencies[is_shared], frequencies[~is_shared]
    return {
        "shared_tokens": len(shared),
        "shared_vocab_share": len(shared) / len(frequencies),
        "shared_mass": shared.sum() / frequencies.sum(),
        "mean_frequency_shared": ratio(shared.sum(), len(shared)),
        "mean_frequency_own": ratio(own.sum(), len(own)),
        "unused_own": int((own == 0).sum()),
    }


def _table_c(one: _Measured, reference: _Measured, both: Numbers, words: Words) -> Row:
    differs = np.unpackbits(one.edges ^ reference.edges).view(np.bool_)
    changed = np.logical_or.reduceat(differs, words.starts[:-1])
    mass, has = words.counts.sum(), both >= 0
    counts = both[:, (both > 0).any(axis=0)].clip(min=0)
    shares = counts / counts.sum(axis=1, keepdims=True)
    relative = (shares / shares.mean(axis=0))[counts > 0]
    return {
        "vocab_jaccard": has.all(axis=0).sum() / has.any(axis=0).sum(),
        "changed_types": changed.mean(),
        "changed_mass": words.counts[changed].sum() / mass,
        "shorter_mass": words.counts[one.lengths < reference.lengths].sum() / mass,
        "longer_mass": words.counts[one.lengths > reference.lengths].sum() / mass,
        "token_ratio": one.frequencies.sum() / reference.frequencies.sum(),
        "js_divergence": (shares[counts > 0] * np.log2(relative)).sum() / 2,
    }
