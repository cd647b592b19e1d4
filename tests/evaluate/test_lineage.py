"""A model in a run's folder: its tokenizer, its bins and its memory."""

import json
import shutil
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
import transformers

from nawah_lib.bins.overlap import leaks_in_texts
from nawah_lib.bins.records import Provenance, write_provenance
from nawah_lib.bins.tokens import open_tokens
from nawah_lib.cli import main
from nawah_lib.evaluate import DownstreamSettings, conclusion, evaluate_encoder, held_out_loss
from nawah_lib.evaluate.encoder import Backbone, each_token
from nawah_lib.evaluate.lineage import find_bins, leaks_in_bins
from nawah_lib.evaluate.saved import check_stock
from nawah_lib.ngram import (
    HostStore,
    MemoryConfig,
    attach_memory,
    canonical_token_ids,
    load_memory_model,
    save_memory_model,
)
from nawah_lib.runs.csvfile import read_csv
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.fingerprint import fingerprint_file
from nawah_lib.runs.manifest import Manifest, describe_inputs
from nawah_lib.tokenizer.bpe import assemble, plain_merges, pre_tokenizer
from nawah_lib.tokenizer.folder import load_tokenizer, save_tokenizer, tokenizer_fingerprint
from nawah_lib.training.models import load_auto_tokenizer

pytestmark = pytest.mark.usefixtures("no_png")
WORDS = [
    "the",
    "red",
    "fox",
    "ran",
    "far",
    "and",
    "his",
    "old",
    "dog",
    "sat",
    "near",
    "one",
    "big",
    "tree",
]
PROBE = DownstreamSettings(seeds=2, epochs=0)


def sentences(count, seed, length=9):
    random = np.random.default_rng(seed)
    return [" ".join(random.choice(WORDS, length)) + "." for _ in range(count)]


def write_tokenizer(folder, words=WORDS, size=400):
    pieces = pre_tokenizer().pre_tokenize_str(" ".join([*words, "\n".join(words)]))
    counts = Counter(piece for piece, _ in pieces * 2)
    save_tokenizer(assemble(plain_merges(counts, size)), folder)


def write_bins(prefix, documents, folder):
    rows = load_tokenizer(folder).encode_batch(documents)
    np.concatenate([row.ids for row in rows]).astype("<u2").tofile(f"{prefix}.bin")
    return open_tokens(prefix)


def small_bert():
    config = transformers.BertConfig(
        vocab_size=400,
        hidden_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=16,
        bos_token_id=0,
    )
    torch.manual_seed(0)
    return transformers.BertForMaskedLM(config).eval()


@pytest.fixture
def model(tmp_path):
    """A run's model, with no fingerprint in its config. Its bins hold 10 of a task's 40 tests."""
    stage, tokenizer = tmp_path / "04_pretrain", tmp_path / "01_tokenizer" / "tokenizer"
    write_tokenizer(tokenizer)
    small_bert().save_pretrained(shutil.copytree(tokenizer, stage / "model"))
    for split, seed in [("train", 0), ("test", 1)]:
        rows = pd.DataFrame({"text": sentences(40, seed), "label": ["a", "b"] * 20})
        rows.to_csv(tmp_path / f"toy-{split}.csv", index=False)
    (tmp_path / "02_bins").mkdir()
    write_bins(tmp_path / "02_bins/en", [" ".join(sentences(9, 2) + sentences(10, 1))], tokenizer)
    inputs = describe_inputs(
        {"en bins": tmp_path / "02_bins/en.bin", "tokenizer": tokenizer}, tmp_path
    )
    outputs = {f"model/{file.name}": fingerprint_file(file) for file in stage.glob("model/*.*")}
    Manifest(
        stage, "04_pretrain", {}, inputs, outputs, {"chunks": {"en": 1}}, 0, made="2026-01-01"
    ).write()
    return stage / "model"


def test_a_test_text_is_found_as_a_document_or_inside_one_but_a_phrase_is_not(tmp_path):
    write_tokenizer(tmp_path)
    long, exact, short, absent = (sentences(1, n, n)[0] for n in (30, 12, 6, 20))
    inside = f"One tree. {long} {exact} A dog.\n{short}\nSo the red fox. And the old dog ran."
    bins = write_bins(tmp_path / "en", [inside, "big tree."], tmp_path)
    texts = [long, exact, short, "big tree.", "the red fox.", absent]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    leaks = leaks_in_bins(texts, tokenizer, [bins], 2**20)
    assert leaks.leaked.tolist() == [True, True, True, True, False, False]


def test_a_short_document_is_a_copy_whatever_its_case_and_punctuation(tmp_path):
    write_tokenizer(tmp_path)
    documents = ["THE RED FOX, ran far!", "أَيْنَ بطاقتي؟", "his old dog sat", "One big tree"]
    bins = write_bins(tmp_path / "en", documents, tmp_path)
    texts = ["the red fox ran far", "أين بطاقتي", "one big tree.", "His old dog.", "ran far"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    leaks = leaks_in_bins(texts, tokenizer, iter([bins]), 2**20)
    assert leaks.leaked.tolist() == leaks_in_texts(texts, documents).leaked.tolist()
    assert leaks.leaked.tolist() == [True, True, True, False, False]


def test_sib200s_test_sentences_are_found_in_a_corpus_and_no_others(shared, tmp_path):
    tested, others = (
        list(pd.read_csv(shared / f"data/tasks/sib200-ar-{split}.tsv", sep="\t", quoting=3).text)
        for split in ("test", "train")
    )
    write_tokenizer(tmp_path, " ".join(others).split(), 4000)
    bins = write_bins(tmp_path / "ar", [" ".join(tested[:100]), *tested[100:]], tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    leaked = leaks_in_bins(tested + others, tokenizer, [bins], 2**20).leaked
    assert (leaked[:204].sum(), leaked[204:].sum()) == (204, 0)


def test_the_command_finds_a_runs_bins_and_judges_by_the_clean_rows(model, tmp_path, capsys):
    tasks = ["--tasks", str(tmp_path / "toy-*"), "--out", str(tmp_path / "out")]
    assert main(["evaluate", str(model), *tasks, "--seeds", "2", "--epochs", "0"]) == 0
    said, warned = capsys.readouterr()
    assert "10 of 40 test texts (25.0%) are also in the pretraining text" in warned
    assert "The scores leave them out" in said and "100% of the pretraining text" in said
    answers = read_csv(tmp_path / "out" / "predictions.csv")
    assert answers.leaked.equals(answers.row < 10)
    table = read_csv(tmp_path / "out" / "downstream.csv")
    assert (set(table.test_in_bins), set(table.test_in_train)) == ({10}, {0})

    other = write_bins(tmp_path / "other", sentences(5, 3), model)
    write_provenance(tmp_path / "other", Provenance(len(other), "0" * 64))
    assert main(["evaluate", str(model), *tasks, "--bins", str(tmp_path / "other")]) == 1
    assert "made by another tokenizer" in capsys.readouterr().err


def test_a_saved_classifiers_card_names_the_leaked_texts(model, tmp_path):
    settings = DownstreamSettings(seeds=1, epochs=1)
    given = {"bins": {"en": find_bins(model)[0]}, "save_to": tmp_path / "saved"}
    table = evaluate_encoder(model, tmp_path / "toy-*", settings, **given)
    [card] = (tmp_path / "saved").rglob("README.md")
    assert "10 of 40 test texts (25.0%) are also in the pretraining" in card.read_text("utf-8")
    assert "One seed" in conclusion(table) and "beat" not in conclusion(table)


def test_bins_that_changed_are_not_searched_and_sampled_ones_are_said_to_be(model, tmp_path):
    assert len(find_bins(model)) == 1
    large = write_bins(tmp_path / "02_bins/en", [" ".join(sentences(100, 3))] * 200, model)
    assert find_bins(model) == []
    settings = PROBE.replace(search_tokens=1000)
    table = evaluate_encoder(model, tmp_path / "toy-*", settings, bins={"en": large})
    assert 0 < table.bins_searched[0] < 0.5
    assert "of the pretraining text was searched" in conclusion(table)


@pytest.mark.parametrize("recorded_in", ["config", "manifest"])
def test_another_runs_tokenizer_is_refused_but_its_own_saved_again_is_not(
    model, tmp_path, recorded_in
):
    if recorded_in == "config":
        model = shutil.move(model, tmp_path / "elsewhere")
        config = json.loads((model / "config.json").read_bytes())
        config["nawah_tokenizer_fingerprint"] = tokenizer_fingerprint(model)
        (model / "config.json").write_text(json.dumps(config))
    before = (model / "tokenizer.json").read_bytes()
    transformers.AutoTokenizer.from_pretrained(model).save_pretrained(model)
    assert (model / "tokenizer.json").read_bytes() != before
    assert len(load_auto_tokenizer(str(model))) > 256
    write_tokenizer(model, WORDS[1:])
    with pytest.raises(InputError, match="not the one that the model was trained with"):
        evaluate_encoder(model, tmp_path / "toy-*", PROBE)


def test_a_model_whose_hooks_are_not_in_its_folder_needs_a_loader(model, tmp_path):
    path = model.parent / "manifest.json"
    path.write_text(json.dumps({**json.loads(path.read_bytes()), "metrics": {"stock": False}}))
    with pytest.raises(InputError, match="code of its own"):
        evaluate_encoder(model, tmp_path / "toy-*", PROBE)


@pytest.mark.parametrize("loader", [None, load_memory_model])
def test_a_memory_is_scored_and_never_lost_in_a_stock_head(tmp_path, loader):
    write_tokenizer(tmp_path)
    ours, tokenizer, config = small_bert(), load_tokenizer(tmp_path), MemoryConfig(table_rows=64)
    ours.config.nawah_tokenizer_fingerprint = tokenizer_fingerprint(tmp_path)
    canonical = canonical_token_ids(tokenizer, 400)
    memory = attach_memory(ours, config, canonical)
    memory.use_tables(HostStore(config.layout(0), canonical))
    for parameter in memory.parameters():
        torch.nn.init.normal_(parameter)
    saved = transformers.AutoTokenizer.from_pretrained(tmp_path)
    save_memory_model(ours, saved, tmp_path / "model")
    backbone = Backbone(str(tmp_path / "model"), 16, torch.device("cpu"), loader)
    wanted = ours.bert(input_ids=torch.tensor([backbone.sample.ids]))[0].detach()
    found = backbone.apply(backbone.build(pool=each_token), [backbone.sample])
    np.testing.assert_allclose(found, wanted, atol=1e-4)
    with pytest.raises(InputError, match="cannot become a stock classifier"):
        check_stock(backbone)


def test_a_uniform_model_pays_the_bits_of_its_vocabulary_for_each_hidden_word(model):
    uniform = small_bert()
    for parameter in uniform.cls.predictions.decoder.parameters():
        parameter.data.zero_()
    uniform.save_pretrained(model)
    texts = [" ".join(["the"] + ["red", "fox"] * count) for count in (40, 41, 42)]
    (row,) = held_out_loss(model, {"en": texts}, max_length=16).itertuples()
    # Each word is one token, of four bytes with its space; a text's first has three.
    assert row.bits_per_byte == pytest.approx(np.log2(400) / 4, rel=0.03)
    assert row.bits_per_byte_low <= row.bits_per_byte <= row.bits_per_byte_high
