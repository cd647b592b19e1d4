"""Bits per byte, against predictors whose answer is known."""

import math

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from nawah_lib.pretrain.bits import word_score
from nawah_lib.tokenizer.folder import SpecialIds

SPECIALS = SpecialIds(0, 1, 2, 3, 4)
WORDS = ["river", "market,", "كِتَاب", "المدينة", "of", "2024", "gardens.\n"]
TEXTS = ["", *(" ".join(np.random.default_rng(n).choice(WORDS, 40 + n)) for n in range(12))]


def trained(size):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet(), "show_progress": False}
    marks = [f"<{number}>" for number in SPECIALS]
    tokenizer.train_from_iterator(
        TEXTS, trainers.BpeTrainer(vocab_size=size, special_tokens=marks, **options)
    )
    return tokenizer


def uniform(size, asked):
    def predict(corrupted, labels):
        assert (corrupted[labels >= 0] == SPECIALS.mask).all()
        asked.extend(labels[labels >= 0].tolist())
        return torch.zeros(int((labels >= 0).sum()), size)

    return predict


@pytest.mark.parametrize(("length", "framed"), [(16, False), (37, True), (10**5, False)])
def test_every_tokenizer_is_asked_for_the_same_whole_words_once(length, framed):
    hidden, sizes = [], []
    for size in (261, 275, 400):
        tokenizer, asked = trained(size), []
        predict = uniform(size, asked)
        score = word_score(predict, tokenizer, SPECIALS, TEXTS, length, framed=framed)
        assert sum(score["text_bits"]) == pytest.approx(len(asked) * math.log2(size))
        hidden.append("".join(tokenizer.decode(asked).split()))
        sizes.append(score["text_bytes"])
        if size == 261:  # A token is a byte.
            assert score["bits_per_byte"] == pytest.approx(math.log2(261))
    assert len(set(hidden)) == 1 and sizes[0] == sizes[1] == sizes[2]
    assert 0.1 < sum(sizes[0]) / len("".join(TEXTS).encode()) < 0.2
    for word in WORDS:
        hidden[0] = hidden[0].replace(word.strip(), "")
    assert not hidden[0]


def test_a_tokenizer_gains_nothing_from_not_knowing_the_text():
    tokenizer = Tokenizer(models.WordLevel({f"<{n}>": n for n in SPECIALS}, unk_token="<0>"))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.enable_truncation(4)

    def certain(_, labels):
        return 99 * torch.eye(5)[labels[labels >= 0]]

    assert 6 < word_score(certain, tokenizer, SPECIALS, TEXTS, 16)["bits_per_byte"] < 8
    assert math.isnan(word_score(certain, tokenizer, SPECIALS, [""], 16)["bits_per_byte"])
