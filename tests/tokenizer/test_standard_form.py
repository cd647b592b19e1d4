"""The standard normal form: in transformers, on bytes, and added to other tokenizers."""

import random
import unicodedata

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer, BertConfig

from nawah_lib.bins import encoder
from nawah_lib.bins.encoder import choose_encoder
from nawah_lib.tokenizer import (
    add_normalization,
    decode_each,
    load_tokenizer,
    standard_normalizer,
    tokenizer_fingerprint,
)
from nawah_lib.tokenizer.dictionary import BpeModel
from nawah_lib.tokenizer.folder import adopt, save_auto_tokenizer, save_tokenizer, write_files
from nawah_lib.tokenizer.grid import tokenizer_spec
from nawah_lib.tokenizer.normal_form import normal_texts
from tests.tokenizer import in_transformers

AWKWARD = [
    *" \t\n\r\x1c\x85\xa0\u2028\u3000\u200f\u200dae<اوكب",
    *"\u0640\u064e\u0651\u0653\u0654\u0655\u0301\u0323\u0338\u0344\u093c\u09c7\u09be",
    *"ﻻﷺ\ufe70\ufc5e½…ﬁ¨ｶﾞ\u1100\u1161\u11a8가ㅏ𝐀👩\u212b",
    "<mask>",
]


def awkward_texts(count):
    rng = random.Random(0)
    return ["".join(rng.choices(AWKWARD, k=rng.randrange(7))) for _ in range(count)]


def assert_as_tokenizers(texts):
    normal = normal_texts([text.encode() for text in texts], made := set())
    wanted = list(map(standard_normalizer().normalize_str, texts))
    assert [(x, a) for x, a, b in zip(texts, normal, wanted, strict=True) if a.decode() != b] == []
    assert set("".join(wanted)) <= {" ", *made, *"".join(texts)}
    return wanted


def test_a_word_has_the_same_tokens_anywhere_and_a_mask_may_stand_for_it(standard, tmp_path):
    in_transformers.check_standard(standard)
    BertConfig().save_pretrained(tmp_path)
    save_auto_tokenizer(AutoTokenizer.from_pretrained(standard), tmp_path)
    in_transformers.check_standard(tmp_path)
    assert tokenizer_fingerprint(tmp_path) == tokenizer_fingerprint(standard)
    assert not (tmp_path / "prefix_space").exists()


def test_each_token_decodes_with_its_space(standard):
    tokenizer = load_tokenizer(standard)
    assert decode_each(tokenizer, tokenizer.encode("the sea").ids) == [
        "<s>",
        " the",
        " sea",
        "</s>",
    ]


def test_bytes_take_the_form_that_tokenizers_gives_and_it_is_final():
    texts = awkward_texts(5000)
    normal = assert_as_tokenizers([*texts, "", "كَتَبَ\u0654 " * 40_000, "plain " * 30_000 + "ﬁ"])
    assert assert_as_tokenizers(normal[:5000]) == normal[:5000]


@pytest.mark.release
def test_every_character_takes_the_form_that_tokenizers_gives():
    kept = [
        one for one in map(chr, range(0x1FB00)) if unicodedata.category(one) not in ("Cs", "Co")
    ]
    assert_as_tokenizers([f"{one}a{one} ا\u064e{one}\u1100{one}" for one in kept])
    # Whatever composes is found, also where each part is alone in its text's batch.
    assert_as_tokenizers([unicodedata.normalize("NFD", one) for one in kept])


def test_the_fast_encoder_gives_its_ids(standard):
    texts = [text for text in awkward_texts(1000) if text]
    spec, why = choose_encoder(standard, [b"the sea"])
    assert spec.engine == "gigatoken", why
    rows = [row.ids for row in load_tokenizer(standard).encode_batch(texts) if len(row) > 2]
    assert spec.encode(texts)[0].tolist() == np.concatenate(rows).tolist()


def test_a_rare_letter_sends_only_its_stretch_to_the_slow_encoder(standard, monkeypatch):
    rng, words = random.Random(0), ["the", "sea", "it's", "كتب", "البحر", *awkward_texts(5)]
    texts = [" ".join(rng.choices(words, k=2000)) for _ in range(3)]
    text, slow, exact = " a\u088f1 ".join(texts), [], encoder._Tokenizers.__call__
    monkeypatch.setattr(encoder, "_dispute_test", lambda _: "\u088f".encode().__eq__)
    monkeypatch.setattr(
        encoder._Tokenizers, "__call__", lambda self, own: slow.extend(own) or exact(self, own)
    )
    ids, _ = encoder._Gigatoken(choose_encoder(standard, [b"the sea"])[0])([text.encode()])
    assert ids.tolist() == load_tokenizer(standard).encode(text, add_special_tokens=False).ids
    assert 0 < sum(map(len, slow)) < 6000


def test_another_tokenizer_gains_the_form_and_keeps_it_when_saved(tmp_path):
    (source := tmp_path / "source").mkdir()
    words = "[PAD] [UNK] [CLS] [SEP] [MASK] walk كتب"
    (source / "vocab.txt").write_text(words.replace(" ", "\n"), encoding="utf-8")
    for folder in (source, tmp_path):
        BertConfig().save_pretrained(folder)
    auto, text = AutoTokenizer.from_pretrained(source), "Walk ﻛﺘـﺐ"
    assert auto(text).input_ids == [2, 5, 1, 3]
    assert add_normalization(auto.backend_tokenizer)
    save_auto_tokenizer(auto, tmp_path)
    again = AutoTokenizer.from_pretrained(tmp_path)
    assert again(text, "walk") == auto(text, "walk") and again(text).input_ids == [2, 5, 6, 3]
    assert not add_normalization(again.backend_tokenizer)


def test_added_tokens_that_the_form_would_erase_keep_their_ids():
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "a": 1, "كتب": 2}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_tokens(["  ", "\n", "\u0651"])  # ModernBERT has such runs of spaces.
    add_normalization(tokenizer)
    for one in (tokenizer, Tokenizer.from_str(tokenizer.to_str())):
        assert one.encode("  a  ﻛﺘـﺐ\na\u0651 a\n").ids == [1, 3, 2, 4, 1, 5, 1]


def test_a_mask_that_is_added_to_a_tokenizer_of_the_grid_stands_for_a_word(standard, tmp_path):
    spec = tokenizer_spec(BpeModel.from_pairs(np.empty((0, 2), int)), load_tokenizer(standard))
    write_files(tmp_path, spec, {})
    tokenizer, specials = adopt(tmp_path)
    save_tokenizer(tokenizer, tmp_path / "copy", specials)
    auto = AutoTokenizer.from_pretrained(tmp_path / "copy")
    mask, stop = auto.convert_tokens_to_ids(["<mask>", "."])
    assert auto("a <mask>.").input_ids[1:-1] == [*auto("a").input_ids[1:-1], mask, stop]


@pytest.mark.parametrize("scheme", ["first", "always", "never"])
def test_its_first_space_stays_as_it_was(scheme):
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "a": 1, "▁a": 2}, unk_token="?"))
    splitter = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([splitter])
    before = tokenizer.encode("a a").ids
    add_normalization(tokenizer)
    assert tokenizer.encode("a a").ids == tokenizer.encode("\u200f a\u00a0a\n").ids == before
