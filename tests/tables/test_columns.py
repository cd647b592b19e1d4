"""Every column beside a slow, plain computation through tokenizers' own encoder."""

import csv
import json
import math
import random
import statistics
from collections import Counter
from functools import cache
from itertools import accumulate, product

import numpy as np
import pytest
from tokenizers import models

from nawah_lib.corpus.sample import sample_gold
from nawah_lib.tokenizer.dictionary import ALPHABET, Words, read_dictionary, spell
from nawah_lib.tokenizer.encoder import encode
from nawah_lib.tokenizer.grid import read_folder
from nawah_lib.tokenizer.lexicon import read_lexicon

SIZES = (400, 900)
ALIGNED, INVERTED = ["m000", "m050", "m100"], ["mi000", "mi050", "mi100"]


class Slow:
    def __init__(self, folder, dictionary):
        self.model = models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt"))
        self.vocab = set(json.loads((folder / "vocab.json").read_bytes())) - {"<|endoftext|>"}
        self.split = {word: self.tokens(word) for word in dictionary}
        self.counts = Counter(t for w, n in dictionary.items() for t in self.split[w] * n)
        self.total = self.counts.total()

    def tokens(self, word):
        return [token.value for token in self.model.tokenize(word)]

    def scores(self, gold):
        right = found = true = 0
        for word, morphs in gold:
            ends = {end - 1 for end in accumulate(map(len, self.tokens(spell(f" {word}"))))}
            ours = {end for end in ends if 0 < end < len(word.encode())}
            theirs = set(accumulate(len(morph.encode()) for morph in morphs[:-1]))
            right, found, true = right + len(ours & theirs), found + len(ours), true + len(theirs)
        p, r = right / found, right / true
        return {"boundary_precision": p, "boundary_recall": r, "boundary_f1": 2 * p * r / (p + r)}


@pytest.fixture(scope="module")
def dictionary(small_grid):
    return read_dictionary(small_grid.dictionary)


@pytest.fixture(scope="module")
def slow(built_grid, dictionary):
    root = built_grid.folder / "tokenizers"
    return cache(lambda size, name: Slow(root / f"tokenizer_gpt2_{size}_{name}_corpus", dictionary))


@pytest.fixture(scope="module")
def gold(small_grid):
    steering = {word.lower() for word in read_lexicon(small_grid.segmentation)}
    return {
        language: [pair for pair in read_lexicon([path]).items() if pair[0].lower() not in steering]
        for language, path in sample_gold().items()
    }


def label(size, name):
    inverted = "true" if "i" in name else "false"
    alignment = {"000": "0.0", "050": "0.5", "100": "1.0"}[name[-3:]]
    return {"name": name, "alignment": alignment, "inverted": inverted, "vocab_size": str(size)}


def assert_table(path, expected):
    with path.open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    for row, wanted in zip(rows, expected, strict=True):
        assert list(row) == list(wanted)
        for column, value in wanted.items():
            if isinstance(value, str | int):
                assert row[column] == str(value), column
            else:
                assert float(row[column]) == pytest.approx(value, rel=1e-9, abs=1e-12), column


def share(dictionary, holds):
    return sum(n for word, n in dictionary.items() if holds(word)) / sum(dictionary.values())


def entropy(shares):
    return -sum(p * math.log2(p) for p in shares)


def test_table_a(built_grid, slow, dictionary, gold):
    def row(size, name):
        one = slow(size, name)
        shares = [count / one.total for count in one.counts.values()]
        return label(size, name) | {
            "tokens": one.total,
            "fertility": one.total / sum(dictionary.values()),
            "fertility_types": statistics.fmean(map(len, one.split.values())),
            "single_token_share": share(dictionary, lambda word: len(one.split[word]) == 1),
            "bytes_per_token": sum(len(t) * n for t, n in one.counts.items()) / one.total,
            "used_tokens": len(one.counts),
            "median_frequency": float(statistics.median(one.counts.values())),
            "entropy_bits": entropy(shares),
            "renyi_efficiency": math.log(sum(p**2.5 for p in shares)) / -1.5 / math.log(size),
            **one.scores(gold["ar"] + gold["en"]),
        }

    expected = [row(*key) for key in product(SIZES, ALIGNED + INVERTED)]
    assert_table(built_grid.folder / "table_a.csv", expected)


def test_table_b(built_grid, slow):
    def row(size, name):
        one = slow(size, name)
        shared = set.intersection(*(slow(size, other).vocab for other in ALIGNED + INVERTED))
        return label(size, name) | {
            "shared_tokens": len(shared),
            "shared_vocab_share": len(shared) / size,
            "shared_mass": sum(one.counts[token] for token in shared) / one.total,
            "mean_frequency_shared": statistics.fmean(one.counts[t] for t in shared),
            "mean_frequency_own": statistics.fmean(one.counts[t] for t in one.vocab - shared),
            "unused_own": len(one.vocab - shared - set(one.counts)),
        }

    expected = [row(*key) for key in product(SIZES, ALIGNED + INVERTED)]
    assert_table(built_grid.folder / "table_b.csv", expected)


@pytest.mark.parametrize(
    ("table", "pairs"),
    [
        ("aligned", [(name, "m000") for name in ALIGNED]),
        ("inverted", [(name, "m000") for name in INVERTED]),
        ("inverted_vs_aligned", list(zip(INVERTED, ALIGNED, strict=True))),
    ],
)
def test_table_c(built_grid, slow, dictionary, table, pairs):
    def row(size, name, reference):
        one, other = slow(size, name), slow(size, reference)
        p, q = (Counter({t: n / x.total for t, n in x.counts.items()}) for x in (one, other))
        mixed = entropy(value / 2 for value in (p + q).values())
        return label(size, name) | {
            "reference": reference,
            "vocab_jaccard": len(one.vocab & other.vocab) / len(one.vocab | other.vocab),
            "changed_types": statistics.fmean(one.split[w] != other.split[w] for w in dictionary),
            "changed_mass": share(dictionary, lambda w: one.split[w] != other.split[w]),
            "shorter_mass": share(dictionary, lambda w: len(one.split[w]) < len(other.split[w])),
            "longer_mass": share(dictionary, lambda w: len(one.split[w]) > len(other.split[w])),
            "token_ratio": one.total / other.total,
            "js_divergence": mixed - (entropy(p.values()) + entropy(q.values())) / 2,
        }

    expected = [row(size, *pair) for size, pair in product(SIZES, pairs)]
    assert_table(built_grid.folder / f"table_c_{table}.csv", expected)


def test_boundaries_by_language(built_grid, slow, gold):
    def row(size, name, language):
        one, words = slow(size, name), [spell(f" {word}") for word, _ in gold[language]]
        plain = {token for word in words for token in slow(size, "m000").tokens(word)}
        return label(size, name) | {
            "language": language,
            **one.scores(gold[language]),
            "fertility": statistics.fmean(len(one.tokens(word)) for word in words),
            "vocab_kept": len(plain & one.vocab) / len(plain),
            "words": len(words),
        }

    expected = [row(*key) for key in product(SIZES, ALIGNED + INVERTED, gold)]
    assert_table(built_grid.folder / "boundaries.csv", expected)


@pytest.mark.parametrize("seed", range(10))
def test_the_encoder_agrees_on_merge_lists_that_no_trainer_would_make(tmp_path, seed):
    rng = random.Random(seed)
    tokens = ["".join(letters) for n in (2, 3, 4) for letters in product("ab", repeat=n)]
    merges = rng.choices([(t[:at], t[at:]) for t in tokens for at in range(1, len(t))], k=40)
    tokens = rng.sample(ALPHABET + tokens, 256 + len(tokens))
    (tmp_path / "vocab.json").write_text(json.dumps({token: n for n, token in enumerate(tokens)}))
    (tmp_path / "merges.txt").write_text("\n".join(map(" ".join, merges)))
    lengths = [*range(1, 60), 100_000 if seed == 0 else 300]
    dictionary = {"".join(rng.choices("aab", k=length)): 1 for length in lengths}
    expected = Slow(tmp_path, dictionary)
    ((frequencies, _, edges),) = encode(read_folder(tmp_path, len(tokens)), Words.pack(dictionary))
    assert frequencies.tolist() == [expected.counts[token] for token in tokens]
    sizes = [len(token) for split in expected.split.values() for token in split]
    assert np.flatnonzero(edges).tolist() == [0, *accumulate(sizes[:-1])]
