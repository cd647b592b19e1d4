import json
import shutil
import subprocess
import sys

import gigatoken
import numpy as np
import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers
from transformers import AutoTokenizer

from nawah_lib.corpus.read import documents
from nawah_lib.corpus.sample import sample_corpora, sample_gold, sample_tasks
from nawah_lib.runs.csvfile import read_csv
from nawah_lib.runs.errors import InputError
from nawah_lib.stages.tokenizer.settings import TokenizerSettings
from nawah_lib.stages.tokenizer.stage import build_tokenizer
from nawah_lib.tokenizer.dictionary import read_dictionary
from nawah_lib.tokenizer.fertility import conclusion, cut_table
from nawah_lib.tokenizer.folder import load_tokenizer, special_ids, tokenizer_fingerprint
from tests.tokenizer.test_plain import awkward_texts

FILL_MASK = """
import sys
from transformers import AutoTokenizer, BertConfig, BertForMaskedLM, pipeline
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
config = BertConfig(vocab_size=len(tokenizer), hidden_size=8, num_hidden_layers=1,
                    num_attention_heads=1, intermediate_size=8)
BertForMaskedLM(config).save_pretrained(sys.argv[2])
tokenizer.save_pretrained(sys.argv[2])
(best,) = pipeline("fill-mask", sys.argv[2], device="cpu")("It is <mask> sea.", targets="Ġthe")
assert best["sequence"] == "It is the sea.", best
assert not any(name.startswith("nawah") for name in sys.modules)
"""


def run(folder, **values):
    return build_tokenizer(TokenizerSettings(run_dir=folder, **{"vocab_size": 600, **values}))


def corpus(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    valid = {"ar": sample_tasks()[1], "en": sample_tasks()[3]}
    return run(tmp_path_factory.mktemp("run"), valid_corpora=valid)


@pytest.fixture(scope="module")
def folder(result):
    return result.folder / "tokenizer"


def test_auto_tokenizer_loads_it_and_gives_text_back(folder):
    auto, ours = AutoTokenizer.from_pretrained(folder), load_tokenizer(folder)
    ids = [getattr(auto, f"{role}_token_id") for role in ("unk", "bos", "eos", "pad", "mask")]
    assert ids == list(special_ids(folder)) == [0, 1, 2, 3, 4] and len(auto) == 600
    fast = gigatoken.Tokenizer(str(folder / "tokenizer.json"))
    for text in [*awkward_texts(3), " a , b . don 't ", "</s><s>"]:
        ids = ours.encode(text).ids
        assert (ids[0], ids[-1]) == (1, 2) and min(ids[1:-1], default=5) >= 5
        assert auto.decode(ids, skip_special_tokens=True) == text
        if "<" not in text:
            assert auto(text).input_ids == ids and fast.encode(text).tolist() == ids[1:-1]


def test_the_mask_takes_the_place_of_a_word_with_its_space(folder):
    auto = AutoTokenizer.from_pretrained(folder)
    whole, word = auto("It is the sea").input_ids, auto.convert_tokens_to_ids("Ġthe")
    assert auto("It is <mask> sea").input_ids == [4 if one == word else one for one in whole]


def test_fill_mask_needs_nothing_of_ours_and_the_fingerprint_survives(folder, tmp_path):
    subprocess.run([sys.executable, "-c", FILL_MASK, folder, tmp_path], check=True)
    assert tokenizer_fingerprint(tmp_path) == tokenizer_fingerprint(folder)


def test_fertility_is_tokens_for_each_held_out_word(result, folder):
    table = read_csv(result.folder / "fertility.csv")
    cost = table.set_index(["tokenizer", "language"])
    stock = Tokenizer.from_file(str(folder / "tokenizer.json"))
    for language, file, own, other in [
        ("ar", 1, "Arabic", "English"),
        ("en", 3, "English", "Arabic"),
    ]:
        texts = list(documents(sample_tasks()[file]))
        tokens = sum(len(stock.encode(text)) - 2 for text in texts)
        row = cost.loc["bilingual", language]
        assert row.tokens_per_word == tokens / len(" ".join(texts).split())
        assert row.bytes_per_token == len("".join(texts).encode()) / tokens
        counts = np.array([[len(stock.encode(text)) - 2, len(text.split())] for text in texts])
        draws = counts[np.random.default_rng(0).integers(len(texts), size=(4000, len(texts)))].sum(
            1
        )
        assert row.standard_error == pytest.approx(np.std(draws[:, 0] / draws[:, 1]), rel=0.1)
        alone, foreign = (cost.tokens_per_word[f"{name}-only", language] for name in (own, other))
        assert alone < row.tokens_per_word < foreign
        assert f"takes {row.tokens_per_word:.2f} tokens a word" in conclusion(table, result.metrics)
    assert "&lt;" in cut_table(folder, ["<b>"]).to_html()


def test_languages_weigh_the_same_and_reading_stops_at_max_words(tmp_path, capsys):
    corpora = {
        "ar": corpus(tmp_path / "ar.jsonl", [f"{n}{' في' * 9}" for n in range(100)]),
        "en": corpus(tmp_path / "en.jsonl", [f"{n}{' in' * 49}" for n in range(100)]),
        "fr": corpus(tmp_path / "fr.jsonl", [f"{n}{' dans' * 4}" for n in range(999)]),
    }
    with corpora["fr"].open("a") as file:
        file.write("a broken line, which is never reached\n")
    result = run(tmp_path, corpora=corpora, max_words=500, holdout_words=50)
    counts = read_dictionary(result.folder / "dict.txt")
    assert list(counts.items())[:3] == [("Ġin", 490), ("ĠÙģÙĬ", 450), ("Ġdans", 400)]
    assert (
        result.metrics["vocab_size"] == load_tokenizer(result.folder / "tokenizer").get_vocab_size()
    )
    assert "cannot fill a vocab_size of 600" in capsys.readouterr().err


def test_normalisation_is_stored_in_the_tokenizer(folder, tmp_path):
    normal = run(tmp_path, normalize_arabic=True).folder / "tokenizer"
    forms = ["كتب", "كَتَبَ", "كـــتب", "\u200fكتب\u202c", "ﻛﺘﺐ"]
    for path, distinct in [(normal, 1), (folder, len(forms))]:
        assert (
            len(set(map(tuple, AutoTokenizer.from_pretrained(path)(forms).input_ids))) == distinct
        )
    assert not any("Ùİ" in word for word in read_dictionary(normal.parent / "dict.txt"))  # fatha


def test_alpha_keeps_tokens_inside_morphs(tmp_path):
    texts = [f"{n} walked talked walked" for n in range(40)]
    (tmp_path / "lexicon.tsv").write_text("walked\twalk ed\ntalked\ttalk ed\n")
    values = {"corpora": {"en": corpus(tmp_path / "en.jsonl", texts)}, "vocab_size": 261 + 4}
    plain = load_tokenizer(run(tmp_path, **values).folder / "tokenizer").get_vocab()
    result = run(tmp_path, alpha=1, segmentation=tmp_path / "lexicon.tsv", **values)
    aligned = load_tokenizer(result.folder / "tokenizer").get_vocab()
    crossing = [[token for token in vocab if "ke" in token] for vocab in (plain, aligned)]
    assert crossing[0] and not crossing[1]
    assert len(aligned) == 265 and result.metrics["text_coverage"] == 0.5 + 0.25


def test_a_given_tokenizer_keeps_its_ids(folder, tmp_path):
    same = run(tmp_path / "same", tokenizer=folder, vocab_size=300)
    assert same.metrics["fingerprint"] == tokenizer_fingerprint(folder)
    assert set(read_csv(same.folder / "fertility.csv").tokenizer) == {"given"}

    gpt2 = tmp_path / "gpt2"
    gpt2.mkdir()
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġa", "<|endoftext|>"]
    (gpt2 / "vocab.json").write_text(json.dumps({token: n for n, token in enumerate(tokens)}))
    (gpt2 / "merges.txt").write_text("#version: 0.2\nĠ a\n", encoding="utf-8")
    with pytest.raises(InputError, match="no pad or mask token"):
        special_ids(gpt2)
    copy = run(tmp_path / "run", tokenizer=gpt2).folder / "tokenizer"
    assert special_ids(copy)[1:] == (257, 257, 258, 259)
    assert AutoTokenizer.from_pretrained(copy)(" a <mask>").input_ids == [257, 256, 259, 257]


def test_special_ids_are_the_tokenizers_own(folder, tmp_path):
    names = ["[PAD]", "a", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    bert = Tokenizer(models.WordPiece({name: n for n, name in enumerate(names)}, unk_token="[UNK]"))
    bert.add_special_tokens([name for name in names if name != "a"])
    bert.save(str(tmp_path / "tokenizer.json"))
    assert special_ids(tmp_path) == (2, 3, 4, 0, 5)
    before = tokenizer_fingerprint(tmp_path)
    bert.normalizer = normalizers.Lowercase()
    bert.save(str(tmp_path / "tokenizer.json"))
    assert tokenizer_fingerprint(tmp_path) != before
    shutil.copy(folder / "tokenizer_config.json", tmp_path)
    with pytest.raises(InputError, match="not in the vocabulary"):
        special_ids(tmp_path)


def test_the_same_settings_give_the_same_files(result, tmp_path):
    again = build_tokenizer(TokenizerSettings(run_dir=tmp_path, **result.settings))
    assert again.outputs == result.outputs


def test_bad_input_is_one_error_and_leaves_the_outputs(result, folder, tmp_path):
    (tmp_path / "empty.jsonl").touch()
    (tmp_path / "tokenizer.json").write_text("{")
    before = {file: file.read_bytes() for file in result.folder.rglob("*.*") if file.is_file()}
    for values, said in [
        ({"corpora": {"ar": tmp_path / "missing"}}, "no such file"),
        ({"corpora": {"ar": tmp_path / "empty.jsonl"}}, "empty"),
        ({"corpora": {"ar": corpus(tmp_path / "one.jsonl", ["word"])}}, "too few words"),
        ({"valid_corpora": sample_corpora()}, "too few words"),
        ({"valid_corpora": {"fr": sample_corpora()["en"]}}, "'fr'"),
        ({"text_key": "body"}, "body"),
        ({"vocab_size": 260}, "vocab_size"),
        ({"alpha": 1.5}, "alpha"),
        ({"alpha": 0.5, "segmentation": sample_corpora()["en"]}, "en.jsonl, line 1"),
        ({"alpha": 0.5, "segmentation": sample_gold(), "tokenizer": folder}, "only one"),
        ({"tokenizer": tmp_path}, "not a tokenizer"),
        ({"tokenizer": folder}, "overwrite its input"),
    ]:
        with pytest.raises(InputError, match=said):
            run(result.folder.parent, **values)
    assert all(file.read_bytes() == data for file, data in before.items())
