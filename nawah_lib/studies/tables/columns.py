"""The rows of the tables, from each tokenizer's encoding of the dictionary and the gold words."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nawah_lib.studies.tables.encoder import Encoder
from nawah_lib.studies.tables.gold import GoldWords, Matches, pooled, ratio
from nawah_lib.studies.tables.grid import PLAIN, TABLES, Variant
from nawah_lib.tokenizer.words import Words

RENYI_ORDER = 2.5

Row = dict[str, Any]


@dataclass(frozen=True)
class Measured:
    """What the tables need to know of one tokenizer."""

    tokens: list[str]
    frequencies: NDArray[np.int64]  # (tokens,) over the dictionary
    lengths: NDArray[np.int32]  # (words,) in tokens
    edges: NDArray[np.uint8]  # A bit for each byte of the dictionary: a token starts here
    gold: dict[str, tuple[Matches, NDArray[np.int64]]]  # By language, with token frequencies


def measure(encoder: Encoder, words: Words, gold: Mapping[str, GoldWords]) -> Measured:
    """Encode the dictionary and the gold words."""
    frequencies, lengths, edges = encoder.encode(words)
    scored = {}
    for language, one in gold.items():
        used, _, gold_edges = encoder.encode(one.words)
        scored[language] = one.match(gold_edges), used
    return Measured(encoder.tokens, frequencies, lengths, np.packbits(edges), scored)


def rows_of_size(
    size: int, measured: Mapping[Variant, Measured], words: Words, gold: Mapping[str, GoldWords]
) -> dict[str, list[Row]]:
    """Return the rows that one size adds to each of `TABLES`, and to `boundaries`."""
    holders = Counter(chain.from_iterable(one.tokens for one in measured.values()))
    # One numbering for the tokens of all these vocabularies, sorted so that sums of floats do not
    # depend on the ids.
    numbers = {token: place for place, token in enumerate(sorted(holders))}
    ids = {v: np.array([*map(numbers.__getitem__, m.tokens)]) for v, m in measured.items()}
    shared = np.array([holders[token] == len(measured) for token in numbers])

    rows: dict[str, list[Row]] = {name: [] for name in (*TABLES, "boundaries")}
    for variant, one in measured.items():
        label = variant.label(size)
        rows["a"].append(label | _table_a(one, words))
        rows["b"].append(label | _table_b(one.frequencies, shared[ids[variant]]))
        references = {"c_aligned": PLAIN}
        if variant.inverted:
            twin = variant._replace(inverted=False)
            references = {"c_inverted": PLAIN, "c_inverted_vs_aligned": twin}
        for table, other in references.items():
            both = np.full((2, len(numbers)), -1)  # Frequencies; -1 for a token that it lacks
            both[0, ids[variant]], both[1, ids[other]] = (
                one.frequencies,
                measured[other].frequencies,
            )
            columns = _table_c(one, measured[other], both, words)
            rows[table].append(label | {"reference": other.name} | columns)
        for language, (matches, used) in one.gold.items():
            plain_uses = ids[PLAIN][measured[PLAIN].gold[language][1] > 0]
            columns = {
                "fertility": ratio(used.sum(), len(gold[language].lexicon)),
                "vocab_kept": ratio(np.isin(plain_uses, ids[variant]).sum(), len(plain_uses)),
                "words": len(gold[language].lexicon),
            }
            rows["boundaries"].append(label | {"language": language} | matches.scores() | columns)
    return rows


def _table_a(one: Measured, words: Words) -> Row:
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
        **pooled(matches for matches, _ in one.gold.values()).scores(),
    }


def _table_b(frequencies: NDArray[np.int64], is_shared: NDArray[np.bool_]) -> Row:
    shared, own = frequencies[is_shared], frequencies[~is_shared]
    return {
        "shared_tokens": len(shared),
        "shared_vocab_share": len(shared) / len(frequencies),
        "shared_mass": shared.sum() / frequencies.sum(),
        "mean_frequency_shared": ratio(shared.sum(), len(shared)),
        "mean_frequency_own": ratio(own.sum(), len(own)),
        "unused_own": int((own == 0).sum()),
    }


def _table_c(one: Measured, reference: Measured, both: NDArray[np.int64], words: Words) -> Row:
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
