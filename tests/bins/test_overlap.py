"""The measure of overlap, against a plain reading of its definition."""

import pickle
import tracemalloc
import unicodedata
from itertools import compress
from random import Random

import numpy as np
import pandas as pd
import pytest

from nawah_lib.bins import overlap
from nawah_lib.bins.overlap import (
    Leaks,
    Overlap,
    Part,
    copy_keys,
    leaks_in_texts,
    leaks_in_tokens,
    short_documents,
)


class Source:
    def __init__(self, ids):
        self.ids = np.asarray(ids)

    def __len__(self):
        return len(self.ids)

    def read(self, start, count):
        assert start + count <= len(self.ids)
        return self.ids[start : start + count]


def leaks_by_definition(held_out, training):
    runs = {tuple(text[i : i + 13]) for text in training for i in range(len(text) - 12)}
    for text in held_out:
        starts = [i for i in range(len(text) - 12) if tuple(text[i : i + 13]) in runs]
        covered = {i + offset for i in starts for offset in range(13)}
        yield bool(text) and (text in training or 2 * len(covered) >= len(text))


def words(ids):
    return " ".join(f"w{i:04d}" for i in ids)


@pytest.mark.parametrize("seed", range(5))
def test_words_and_ids_leak_as_the_definition_says(seed):
    random = np.random.default_rng(seed)
    training = [random.integers(5000, size=random.integers(60)).tolist() for _ in range(600)]
    flat = sum(training, [])
    held_out = [[], *training[:20]]
    for _ in range(300):
        start = random.integers(len(flat) - 40)
        fresh = random.integers(5000, size=random.integers(25)).tolist()
        held_out.append(fresh[:3] + flat[start : start + random.integers(40)] + fresh[3:])
    wanted = list(leaks_by_definition(held_out, training))
    assert 40 < sum(wanted) < 280
    assert leaks_in_texts(held_out, training).leaked.tolist() == wanted
    assert leaks_in_texts(map(words, held_out), map(words, training)).leaked.tolist() == wanted


def test_a_short_text_leaks_only_as_a_copy_but_for_case_and_punctuation():
    training = ["I can't top-up my card!", "أين بطاقتي الجديدة؟", "Why is my card late today", "?"]
    copies = ["i cant top up my card", "أَيْنَ بطـاقتي  الجديدة", "WHY, is my card late today\r\n"]
    others = ["Why is my card late", "I can top up my card", "!", "", "I can't top-up my card 😡"]
    assert leaks_in_texts(copies + others, training).leaked.tolist() == [True] * 3 + [False] * 5
    assert copy_keys(copies) == copy_keys(training[:3])
    assert not set(copy_keys(others[:2])) & set(copy_keys(training))


@pytest.mark.parametrize("compiled_from", [0, 2**30])
def test_bytes_have_the_words_that_unicode_gives_the_whole_text(compiled_from, monkeypatch):
    def plain_words(text):
        folded = unicodedata.normalize("NFKC", text).casefold()
        kept = (one for one in folded if one not in "'’\u200f\u0640\u064e\u0654")
        return "".join(
            " " if unicodedata.category(one)[0] in "PZC" else one for one in kept
        ).split()

    monkeypatch.setattr(overlap, "_COMPILED_FROM", compiled_from)
    rng = Random(0)
    parts = [*" \n\xa0,،'’-$Aaeاأبﻻﷺß…½Éж中😡\u200f\u0640\u064e", "e\u0301", "ا\u0654"]
    texts = ["".join(rng.choices(parts, k=rng.randrange(6))) for _ in range(5000)]
    wanted = list(map(plain_words, texts))
    (batch,) = overlap._batches(text.encode() for text in texts)
    assert batch.sizes.tolist() == list(map(len, wanted))
    keys, letters = batch.whole().tolist(), list(map("".join, wanted))
    assert len(set(keys)) == len(set(letters)) == len(set(zip(keys, letters, strict=True)))
    monkeypatch.setattr(overlap, "_COMPILED_FROM", 2**30)
    assert copy_keys(texts) == keys


def test_nothing_on_either_side_leaks_nothing():
    assert leaks_in_texts([], ["a b"]).leaked.shape == (0,)
    assert leaks_in_texts(["a b"], []).leaked.tolist() == [False]
    assert leaks_in_tokens(np.empty((0, 16), int), [Source([1, 2])]).share == 0
    assert Overlap([], inside=1).matches(["a", ""]).tolist() == [False, False]
    assert Overlap(["a"], inside=1).matches([]).shape == (0,)


def test_a_chunk_matches_its_copy_at_any_alignment_but_not_itself_or_an_unused_tail():
    ids = np.random.default_rng(0).integers(30_000, size=200_000).astype(np.uint16)
    starts = [0, 64, 128, 192]
    chunks = np.stack([ids[start : start + 32] for start in starts]).astype(np.int64)
    ids[1001:1033], ids[199_000:199_032] = chunks[0], chunks[1]
    ids[224 + 2**16 - 8 :][:16] = chunks[2, :16]  # Half of it, across two blocks
    part = Part(Source(ids), 190_000, [(start, start + 32) for start in reversed(starts)])
    leaks = leaks_in_tokens(chunks, [part])
    assert (leaks.leaked.tolist(), leaks.looked_at) == ([True, False, True, False], 1)
    assert leaks_in_tokens(chunks, [Source(ids)]).leaked.all()
    short = [ids[500:503], ids[600:608], ids[600:608][::-1]]
    assert leaks_in_tokens(short, [part], inside=8).leaked.tolist() == [False, True, False]


@pytest.mark.parametrize(("before", "after"), [([1], [2]), ([], [2]), ([2], [2])])
def test_a_chunk_of_short_documents_leaks_if_half_of_it_is_their_copies(before, after):
    random = np.random.default_rng(0)
    texts = [random.integers(5, 30_000, random.integers(3, 9)).tolist() for _ in range(400)]
    documents = [before + text + after for text in texts]
    copied = random.random(400) < 0.6
    # In another order, and with no two copies side by side, so that they share no run.
    training = [one + before + [3] * 9 + after for one in compress(documents, copied)][::-1]
    training += [before + [4, *text] + after for text in compress(texts, ~copied)]
    chunks = np.concatenate(documents)[:1920].reshape(-1, 48)
    shared, end = np.zeros(10_000, bool), 0
    for text, is_copied in zip(texts, copied, strict=True):
        first, end = end - (not before), end + len(before) + len(text) + 1
        shared[first:end] |= is_copied and first >= 0 and first // 48 == (end - 1) // 48
    wanted = shared[:1920].reshape(-1, 48).mean(axis=1) >= 0.5
    assert 5 < wanted.sum() < 35
    bins = [Source(sum(training, after))]
    assert not leaks_in_tokens(chunks, bins).count
    assert leaks_in_tokens(chunks, bins, marks=before + after).leaked.tolist() == wanted.tolist()


def test_short_documents_are_read_also_across_blocks():
    long, short = [1, *[7] * (2**16 - 4), 2], [1, *range(10, 110), 2]
    found = short_documents([Source([*long, *short, 1, 5, 2, 1, 6])], (1, 2))
    assert {tuple(ids) for block in found for ids in block} == {tuple(short), (1, 5, 2)}


def test_ten_billion_tokens_are_sampled_in_bounded_memory_and_the_share_is_said():
    class Huge:
        def __len__(self):
            return 10**10

        def read(self, start, count):
            last[0] = start
            return np.arange(count, dtype=np.uint16)

    last = [0]
    tracemalloc.start()
    leaks = leaks_in_tokens([np.arange(64), np.arange(64)[::-1]], [Huge()], limit=10**7)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert leaks.leaked.tolist() == [True, False]
    assert leaks.looked_at == pytest.approx(1e-3, rel=0.01)
    assert last[0] > 0.99e10 and peak < 30e6
    assert "Only 0.1% of it was searched" in leaks.describe("chunks")
    texts = [words([i, i]) for i in range(1000)]
    sampled = leaks_in_texts(texts, texts, share=0.25)
    assert sampled.count == 250 and sampled.looked_at == 0.25


def test_documents_that_hold_an_excluded_text_are_found_in_another_process_too():
    long = words(range(40))
    index = pickle.loads(pickle.dumps(Overlap([long, "The red card", "قطة"], inside=1)))
    filler = words(
        [9999] * (overlap._TEXT_BLOCK // 6 - 1)
    )  # The text after it lies across two pieces.
    documents = {
        f"{filler} {words(range(20, 33))} {filler}": True,
        f"Some words, {words(range(12))} and more": False,
        "He saw the RED card.": True,
        "He saw the red": False,
        "card after the red cards": False,
        "هذه قِطة صغيرة".encode(): True,
        "هذه القطة": False,
        "": False,
    }
    assert index.matches(list(documents)).tolist() == list(documents.values())


@pytest.mark.parametrize(
    ("count", "ending"),
    [(2, "training text."), (3, "uses the other 17."), (20, "there is no verdict.")],
)
def test_above_a_tenth_a_verdict_uses_the_clean_texts_alone(count, ending):
    leaks = Leaks(np.arange(20) < count)
    assert leaks.too_many == (count > 2)
    sentence = leaks.describe("test rows", verdict=True)
    assert sentence.startswith(f"{count} of 20 test rows ({count / 20:.1%})")
    assert sentence.endswith(ending)


def test_banking_queries_that_share_phrases_do_not_leak(shared):
    train, test = (
        pd.read_csv(shared / f"data/intents/banking77-en-{split}.tsv", sep="\t", quoting=3).text
        for split in ("train", "test")
    )
    assert 0 < leaks_in_texts(test, train).share < 0.03
