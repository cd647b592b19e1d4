"""Saved tokenizers in other people's code, with roberta-base as the oracle."""

import json
import os
import subprocess
import sys

import pytest
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer, BertConfig

from nawah_lib.bins.encoder import choose_encoder
from nawah_lib.corpus.read import documents
from nawah_lib.corpus.sample import sample_corpora
from nawah_lib.tokenizer import bpe
from nawah_lib.tokenizer.folder import (
    frame_documents,
    load_tokenizer,
    offsets_with_spaces,
    save_auto_tokenizer,
    save_tokenizer,
    special_tokens,
    tokenizer_fingerprint,
)
from tests.tokenizer import in_transformers
from tests.tokenizer.test_plain import awkward_texts

TEXTS = [text for files in sample_corpora().values() for text in list(documents(files))[:30]]


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """A folder in the first format: the offsets hold spaces, and there is no twin."""
    folder, counter = tmp_path_factory.mktemp("released"), bpe.PreTokenCounter()
    counter.add(TEXTS)
    bpe.assemble(bpe.plain_merges(counter.counts(), 800)).save(str(folder / "tokenizer.json"))
    roles = {"unk": "<unk>", "bos": "<s>", "eos": "</s>", "pad": "<pad>", "mask": "<mask>"}
    config = {f"{role}_token": token for role, token in roles.items()}
    config["tokenizer_class"] = "PreTrainedTokenizerFast"
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def saved(released, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    save_tokenizer(load_tokenizer(released), folder)
    return folder


@pytest.fixture(scope="module")
def classifier(released, tmp_path_factory):
    """The tokenizer as a classifier saves it: through transformers, after truncating texts."""
    folder, auto = tmp_path_factory.mktemp("classifier"), AutoTokenizer.from_pretrained(released)
    auto("a b c", truncation=True, max_length=3)
    auto.model_max_length = 99
    BertConfig().save_pretrained(folder)
    save_auto_tokenizer(auto, folder)
    return folder


@pytest.fixture(scope="module")
def roberta(tmp_path_factory):
    folder, files = tmp_path_factory.mktemp("roberta"), ["config.json", "tokenizer*.json"]
    try:
        return snapshot_download("FacebookAI/roberta-base", allow_patterns=files, local_dir=folder)
    except OSError:
        pytest.skip("needs roberta-base's tokenizer from the Hub")


def test_split_words_keep_their_spaces_and_offsets_begin_at_the_word(saved, classifier):
    for folder in (saved, classifier):
        in_transformers.check_folder(folder)
    for subfolder in ("", "prefix_space"):
        auto = AutoTokenizer.from_pretrained(classifier, subfolder=subfolder)
        assert len(auto("a " * 200, truncation=True).input_ids) == 99


@pytest.mark.release
def test_with_robertas_vocabulary_our_folder_does_as_roberta_does(roberta, tmp_path):
    in_transformers.check_roberta(roberta)
    theirs = load_tokenizer(roberta)
    ours = load_tokenizer(roberta)
    frame_documents(ours, "<s>", "</s>")
    save_tokenizer(ours, tmp_path, special_tokens(roberta, theirs))
    for subfolder in ("", "prefix_space"):
        oracle = AutoTokenizer.from_pretrained(roberta, add_prefix_space=bool(subfolder))
        auto = AutoTokenizer.from_pretrained(tmp_path, subfolder=subfolder)
        for text in [in_transformers.TEXT, "It is <mask>.", " a  b\n", *awkward_texts(4, 50)]:
            for given in (text, text.split() or ["a"]):
                options = {"is_split_into_words": given is not text, "return_offsets_mapping": True}
                assert auto(given, **options) == oracle(given, **options)


@pytest.mark.release
def test_transformers_4_does_the_same(standard, saved, classifier, roberta, tmp_path):
    packages = ["transformers==4.57.6", "tokenizers==0.22.2", "huggingface_hub==0.36.2"]
    pip = ["-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--target", tmp_path]
    env = {name: value for name, value in os.environ.items() if name != "PIP_CONSTRAINT"}
    subprocess.run([sys.executable, *pip, *packages], check=True, env=env)
    save_auto_tokenizer(AutoTokenizer.from_pretrained(roberta), tmp_path / "resaved")
    folders = [standard, saved, classifier, roberta, tmp_path / "resaved"]
    done = subprocess.run(
        [sys.executable, in_transformers.__file__, *folders],
        env=env | {"PYTHONPATH": str(tmp_path), "USE_TORCH": "0"},
        capture_output=True,
        text=True,
    )
    assert done.stdout.split() == ["4.57.6"], done.stderr


def test_saving_anew_keeps_the_ids_the_fingerprint_and_the_fast_encoder(
    released, saved, classifier, tmp_path
):
    save_tokenizer(load_tokenizer(saved), tmp_path)
    assert (tmp_path / "tokenizer.json").read_bytes() == (saved / "tokenizer.json").read_bytes()
    before = load_tokenizer(released).encode_batch([*TEXTS, *awkward_texts(5)])
    for folder in (saved, classifier):
        assert tokenizer_fingerprint(folder) == tokenizer_fingerprint(released)
        after = load_tokenizer(folder).encode_batch([*TEXTS, *awkward_texts(5)])
        assert [one.ids for one in after] == [one.ids for one in before]
    assert tokenizer_fingerprint(saved / "prefix_space") != tokenizer_fingerprint(saved)
    assert choose_encoder(saved, [text.encode() for text in TEXTS])[0].engine == "gigatoken"


def test_a_saved_tokenizer_names_no_folder_of_the_users(tmp_path):
    (source := tmp_path / "private").mkdir()
    (source / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nwalk\n")
    config = {"tokenizer_class": "BertTokenizer", "full_tokenizer_file": f"{source}/full.json"}
    (source / "tokenizer_config.json").write_text(json.dumps(config))
    save_auto_tokenizer(AutoTokenizer.from_pretrained(source), tmp_path / "out")
    assert not [file for file in (tmp_path / "out").iterdir() if "private" in file.read_text()]
    assert AutoTokenizer.from_pretrained(tmp_path / "out")("Walk").input_ids == [2, 5, 3]


def test_the_spaces_can_be_given_back_to_the_offsets(released, saved):
    before, after = load_tokenizer(released), load_tokenizer(saved)
    for text in [*TEXTS[::6], " a  b", in_transformers.TEXT]:
        old, new = (one.encode(text, add_special_tokens=False) for one in (before, after))
        assert offsets_with_spaces(new) == offsets_with_spaces(old) == old.offsets != new.offsets
