import json
import random
import re
import shutil
import subprocess
import sys
from collections import Counter

import gigatoken
import numpy as np
import pandas as pd
import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers
from transformers import AutoTokenizer

from nawah_lib.bins.encoder import choose_encoder, encode
from nawah_lib.corpus.read import documents
from nawah_lib.corpus.sample import sample_corpora, sample_gold, sample_tasks
from nawah_lib.evaluate.study import read_tasks
from nawah_lib.pipeline.plan import make_plan, why_out_of_date
from nawah_lib.pipeline.project import profile_settings
from nawah_lib.pipeline.request import Request, plan_request
from nawah_lib.runs.csvfile import read_csv
from nawah_lib.runs.errors import InputError
from nawah_lib.stages.bins.settings import BinsSettings
from nawah_lib.stages.corpus import held_out_texts
from nawah_lib.stages.pretrain.settings import PretrainSettings
from nawah_lib.stages.tokenizer import stage
from nawah_lib.stages.tokenizer.results import conclusion, differences
from nawah_lib.stages.tokenizer.settings import TokenizerSettings
from nawah_lib.stages.tokenizer.stage import build_tokenizer
from nawah_lib.stages.tokenizer.text import TEST_TEXT, read_text
from nawah_lib.tokenizer import bpe, sampling, spread
from nawah_lib.tokenizer.dictionary import read_dictionary, spell
from nawah_lib.tokenizer.fertility import cut_table, fertility_of
from nawah_lib.tokenizer.folder import load_tokenizer, special_ids, tokenizer_fingerprint
from tests.tokenizer.test_plain import awkward_texts

pytestmark = pytest.mark.usefixtures("no_drawing")

NEW = {"normal_form": "standard", "sampling": "spread"}
EARLIER = {"normal_form": "lossless", "sampling": "start"}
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
for text in ["<mask> sea.", "It is <mask>."]:
    (best,) = pipeline("fill-mask", sys.argv[2], device="cpu")(text, targets="Ġthe")
    assert best["sequence"] == text.replace("<mask>", "the"), best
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


def test_auto_tokenizer_loads_a_lossless_one_and_gives_text_back(tmp_path):
    folder = run(tmp_path, normal_form="lossless").folder / "tokenizer"
    assert AutoTokenizer.from_pretrained(folder, subfolder="prefix_space").tokenize("the") == [
        "Ġthe"
    ]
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


@pytest.mark.release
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
        texts = list(documents(sample_tasks()[file], splits="all"))
        tokens = sum(len(stock.encode(text)) - 2 for text in texts)
        row = cost.loc["bilingual", language]
        assert row.tokens_per_word * len(" ".join(texts).split()) == pytest.approx(tokens, abs=1e-9)
        assert row.bytes_per_token * tokens == pytest.approx(len("".join(texts).encode()), abs=1e-9)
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
    result = run(tmp_path, corpora=corpora, max_words=500, holdout_words=50, **EARLIER)
    counts = read_dictionary(result.folder / "dict.txt")
    assert list(counts.items())[:3] == [("Ġin", 490), ("ĠÙģÙĬ", 450), ("Ġdans", 400)]
    assert (
        result.metrics["vocab_size"] == load_tokenizer(result.folder / "tokenizer").get_vocab_size()
    )
    assert "cannot fill a vocab_size of 600" in capsys.readouterr().err


def test_normalisation_is_stored_in_the_tokenizer(folder, tmp_path):
    normal = run(tmp_path, normal_form="lossless", normalize_arabic=True).folder / "tokenizer"
    forms = ["كتب", "كَتَبَ", "كـــتب", "\u200fكتب\u202c", "ﻛﺘﺐ"]
    for path, first in [(normal, "كتب"), (folder, " كتب")]:
        auto = AutoTokenizer.from_pretrained(path)
        assert {"".join(auto.tokenize(form)) for form in forms} == {spell(first)}
        assert not any("Ùİ" in word for word in read_dictionary(path.parent / "dict.txt"))  # fatha
    assert sorted(path.name for path in folder.iterdir()) == [
        "tokenizer.json",
        "tokenizer_config.json",
    ]


def test_alpha_keeps_tokens_inside_morphs(tmp_path):
    texts = [f"{n} walked talked walked" for n in range(40)]
    (tmp_path / "lexicon.tsv").write_text("walked\twalk ed\nｔalked\tｔalk ed\n")  # As normalised
    values = {"corpora": {"en": corpus(tmp_path / "en.jsonl", texts)}, "vocab_size": 261 + 4}
    plain = load_tokenizer(run(tmp_path, **values).folder / "tokenizer").get_vocab()
    result = run(tmp_path, alpha=1, segmentation=tmp_path / "lexicon.tsv", **values)
    aligned = load_tokenizer(result.folder / "tokenizer").get_vocab()
    crossing = [[token for token in vocab if "ke" in token] for vocab in (plain, aligned)]
    assert crossing[0] and not crossing[1]
    assert len(aligned) == 265 and result.metrics["text_coverage"] == 3 / 5  # A number has a space.


def test_what_alpha_costs_is_not_counted_as_the_cost_of_sharing(tmp_path):
    english = corpus(tmp_path / "en.jsonl", [f"{n} walked talked walked" for n in range(40)])
    (lexicon := tmp_path / "lexicon.tsv").write_text("walked\twalk ed\ntalked\ttalk ed\n")
    # Both languages have the same text, so sharing costs nothing.
    values = {"corpora": {"en": english, "fr": english}, "vocab_size": 261 + 6}
    table = run(tmp_path, alpha=1, segmentation=lexicon, **values).table("fertility")
    cost = table[table.language == "en"].set_index("tokenizer").tokens_per_word
    assert cost["bilingual"] == cost["English-only"] != cost["bilingual-plain"]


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
    with pytest.raises(InputError, match="tokenizer_config.json"):
        special_ids(tmp_path)


def test_the_same_settings_give_the_same_files(result, tmp_path, monkeypatch):
    monkeypatch.undo()  # The figure too
    again = build_tokenizer(TokenizerSettings(run_dir=tmp_path, **result.settings))
    assert again.outputs == result.outputs


def test_bad_input_is_one_error_and_leaves_the_outputs(result, folder, tmp_path):
    (tmp_path / "empty.jsonl").touch()
    (tmp_path / "tokenizer.json").write_text("{")
    before = {file: file.read_bytes() for file in result.folder.rglob("*.*") if file.is_file()}
    for values, said in [
        ({"corpora": {"ar": tmp_path / "missing"}}, "missing"),
        ({"corpora": {"ar": tmp_path / "empty.jsonl"}}, "empty.jsonl"),
        ({"corpora": {"ar": corpus(tmp_path / "one.jsonl", ["word"])}}, "one.jsonl"),
        ({"valid_corpora": sample_corpora()}, "valid_corpora"),
        ({"valid_corpora": {"fr": sample_corpora()["en"]}}, "'fr'"),
        ({"corpora": sample_corpora(), "text_key": "body"}, "body"),
        ({"vocab_size": 260}, "vocab_size"),
        ({"alpha": 1.5}, "alpha"),
        ({"split_pattern": "(a"}, "split_pattern"),
        ({"split_pattern": "a", "tokenizer": folder}, "split_pattern"),
        ({"alpha": 0.5, "segmentation": sample_corpora()["en"]}, "en.jsonl, line 1"),
        ({"alpha": 0.5, "segmentation": sample_gold()["en"], "tokenizer": folder}, "alpha"),
        ({"tokenizer": tmp_path}, "tokenizer.json"),
        ({"tokenizer": folder}, "01_tokenizer/tokenizer"),
    ]:
        with pytest.raises(InputError, match=said):
            run(result.folder.parent, **values)
    assert all(file.read_bytes() == data for file, data in before.items())


def random_texts(count, seed=0):
    rng = random.Random(seed)
    words = ["".join(rng.choices("abcdef", k=4)) for _ in range(200)]
    return [" ".join(rng.choices(words, k=20)) for _ in range(count)]


def test_a_split_pattern_counts_is_saved_and_encodes_the_bins(tmp_path):
    corpora = {"en": corpus(tmp_path / "en.jsonl", [f"{n} of the {n}" for n in range(40)])}
    plain = run(tmp_path, corpora=corpora)
    assert run(tmp_path, corpora=corpora, split_pattern=bpe.SPLIT_PATTERN).made == plain.made
    assert "ĠofĠthe" not in read_dictionary(plain.folder / "dict.txt")

    pattern = r" of the|\S+"
    result = run(tmp_path, corpora=corpora, split_pattern=pattern)
    auto = AutoTokenizer.from_pretrained(result.folder / "tokenizer")
    assert auto.tokenize("7 of the") == ["Ġ", "7", "ĠofĠthe"]
    spec, _ = choose_encoder(result.folder / "tokenizer", [b"7"])
    assert encode(spec, [b"7 of the"])[0].tolist() == auto("7 of the").input_ids


def test_no_split_pattern_makes_text_a_special_token():
    pattern, text = r" ?\S+|\s+", "<unk> <unk>\n</s>\n<mask>"
    counter = bpe.PreTokenCounter(pattern=pattern)
    counter.add([text])
    tokenizer = bpe.assemble(bpe.plain_merges(counter.counts(), 300), pattern=pattern)
    ids = tokenizer.encode(text, add_special_tokens=False).ids
    assert min(ids) >= 5 and tokenizer.decode(ids) == text


def test_skipped_files_are_listed_and_no_output_names_the_users_folder(folder, tmp_path):
    (texts := tmp_path / "private").mkdir()
    corpus(texts / "en.jsonl", random_texts(40))
    (texts / "download.sh").write_text("wget wget wget\n" * 99)
    result = run(tmp_path / "run", corpora={"en": texts}, controls=folder)
    assert "wget" not in (result.folder / "dict.txt").read_text(encoding="utf-8")
    (skipped,) = result.metrics["skipped_files"]
    assert skipped.endswith("download.sh") and result.table("fertility").tokenizer.nunique() == 2
    for name in [*result.outputs, "manifest.json"]:
        assert str(tmp_path.parent).encode() not in (result.folder / name).read_bytes(), name


def marked(count, mark):
    return [f"{mark} {text}" for text in random_texts(count, seed=len(mark))]


def counted(result, word):
    return read_dictionary(result.folder / "dict.txt").get(f"Ġ{word}", 0)


def test_documents_that_hold_valid_text_are_left_out(tmp_path):
    valid = marked(20, "valid")
    corpus(tmp_path / "valid.jsonl", valid)
    corpus(tmp_path / "train.jsonl", random_texts(60) + [f"Also: {text}!" for text in valid])
    both = {"en": tmp_path / "*.jsonl"}
    result = run(tmp_path / "run", corpora=both, valid_corpora=both)
    table = result.table("fertility")
    assert (table.leaked_share[0], table.words[0], counted(result, "valid")) == (0, 21 * 20, 0)
    assert result.metrics["drops"]["en"] == {TEST_TEXT: 20}
    assert held_out_texts(BinsSettings(run_dir=tmp_path / "run")) == valid


def test_valid_text_beyond_what_is_measured_is_left_out_too(tmp_path, monkeypatch):
    monkeypatch.setattr("nawah_lib.tokenizer.sampling.MAX_VALID_WORDS", 100)
    valid = {"en": corpus(tmp_path / "valid.jsonl", texts := marked(20, "valid"))}
    train = {"en": corpus(tmp_path / "train.jsonl", random_texts(60) + texts)}
    result = run(tmp_path / "run", corpora=train, valid_corpora=valid)
    assert result.table("fertility").words[0] < 200 and counted(result, "valid") == 0
    assert held_out_texts(BinsSettings(run_dir=tmp_path / "run")) == texts
    monkeypatch.setattr("nawah_lib.bins.exclude.MAX_CHARACTERS", 500)
    with pytest.raises(InputError, match="valid_corpora 'en'.*limit"):
        run(tmp_path / "other", corpora=train, valid_corpora=valid)


@pytest.fixture
def told(tmp_path):
    """A corpus that holds all of a task's rows, and the task's files."""
    splits = {"train": marked(30, "seen"), "dev": marked(9, "tuned"), "test": marked(9, "tested")}
    for name, texts in splits.items():
        rows = [json.dumps({"text": text, "kind": "xy"[n % 2]}) for n, text in enumerate(texts)]
        (tmp_path / f"task-{name}.jsonl").write_text("\n".join(rows))
    texts = [f"Quoted: {text}" for own in splits.values() for text in own]
    corpora = {"en": [str(corpus(tmp_path / "en.jsonl", texts))]}
    return corpora, {"tasks": [str(tmp_path / "task-*")], "task_options": {"label_key": "kind"}}


def test_the_plan_keeps_04s_dev_and_test_rows_out_and_a_later_task_rebuilds_nothing(told, tmp_path):
    corpora, task = told

    def plan(run_dir, *notebooks, **parameters):
        return plan_request(Request(notebooks, "smoke", corpora, run_dir, parameters=parameters))

    first, second, _ = plan(tmp_path / "told", "04", **task)
    result = build_tokenizer(first.settings)
    assert (
        counted(result, "seen") > 25 and counted(result, "tuned") == counted(result, "tested") == 0
    )
    rows = sorted(marked(9, "tuned") + marked(9, "tested"))
    for bins in (second.settings, BinsSettings(run_dir=tmp_path / "told")):
        assert sorted(held_out_texts(bins)) == rows
    assert not held_out_texts(second.settings.replace(tasks=[], task_options={}))

    assert counted(build_tokenizer(plan(tmp_path / "later", "01")[0].settings), "tested")
    assert not plan(tmp_path / "later", "04", **task)[0].has_work
    # Nor does fixing a file change the ids.
    (tmp_path / "later/01_tokenizer/dict.txt").unlink()
    assert not plan(tmp_path / "later", "01", "04", **task)[0].settings.tasks


def test_a_task_with_no_test_split_loses_the_rows_that_04_will_test_on(told, tmp_path):
    files = [str(tmp_path / "task-train.jsonl")]
    scored = PretrainSettings(run_dir=tmp_path, **told[1] | {"tasks": files}, holdout_seed=7)
    (examples,) = read_tasks(files, scored.scoring, 7).tasks[0].languages.values()
    for step in make_plan([scored])[:2]:
        assert step.settings.task_texts() == [examples.texts[row] for row in examples.test]


@pytest.mark.parametrize("limit", ["max_words", "a smaller corpus", "spans"])
def test_a_local_corpus_is_sampled_throughout(tmp_path, monkeypatch, limit):
    quarters = ["first", "second", "third", "fourth"]
    texts = [f"{name} {text}" for name in quarters for text in random_texts(400, seed=ord(name[1]))]
    values = {"corpora": {"en": corpus(tmp_path / "en.jsonl", texts)}, "max_words": 21 * 200}
    if limit == "a smaller corpus":
        monkeypatch.setattr("nawah_lib.stages.tokenizer.text.MAX_PASSES", 1)
        small = corpus(tmp_path / "ar.jsonl", marked(210, "x"))
        values = {"corpora": values["corpora"] | {"ar": small}}
    elif limit == "spans":
        for name, value in [("_SPAN_BYTES", 2000), ("_LEAST_BYTES", 0), ("_BYTES_PER_WORD", 10)]:
            monkeypatch.setattr(spread, name, value)
    result = run(tmp_path, **values)
    assert all(30 <= counted(result, name) <= 70 for name in quarters)
    assert result.metrics["words"]["en"] == 21 * 200
    assert result.metrics["share_used"]["en"] == pytest.approx(1 / 8, rel=0.02)
    assert "% of the English" in conclusion(result.table("fertility"), result.metrics)


@pytest.mark.parametrize("values", [{}, {"max_words": 500}])
def test_text_is_held_out_throughout_a_local_corpus(tmp_path, values):
    quarters = ["first", "second", "third", "fourth"]
    texts = [f"{name} {text}" for name in quarters for text in random_texts(800, seed=ord(name[1]))]
    values = values | {"corpora": {"en": corpus(tmp_path / "en.jsonl", texts)}}
    text = read_text(TokenizerSettings(run_dir=tmp_path, holdout_words=21 * 40, **values))
    held, trained = text.held_out["en"], [one.strip() for one in text.streams["en"]]
    assert {one.split()[0] for one in held} == set(quarters)
    assert sorted(held + trained) == sorted(texts)


@pytest.mark.parametrize(
    ("large", "max_words", "passes"),
    [(190, 10**6, 1), (290, 10**6, 2), (900, 10**6, 4), (900, 6500, 3)],
)
def test_a_scarce_language_is_repeated_without_its_held_out_text(
    tmp_path, large, max_words, passes
):
    names = [f"zz{a}{b}" for a in "abcdefghij" for b in "abcdefghij"]
    scarce = [f"{name} {text}" for name, text in zip(names, random_texts(100), strict=True)]
    corpora = {
        "ar": corpus(tmp_path / "ar.jsonl", scarce),
        "en": corpus(tmp_path / "en.jsonl", marked(large, "x")),
    }
    result = run(tmp_path, corpora=corpora, max_words=max_words)
    assert Counter(counted(result, name) for name in names) == {0: 5, passes: 95}
    assert result.metrics["words"] == dict.fromkeys(corpora, passes * 95 * 21)
    assert ("scarce" in conclusion(result.table("fertility"), result.metrics)) == (passes > 1)


@pytest.mark.parametrize(
    "texts",
    [
        random_texts(15),
        random_texts(1),
        random_texts(60) * 2,
        [*random_texts(25), *["the same few words"] * 500],
    ],
)
def test_at_most_a_tenth_of_a_small_corpus_is_held_out(texts):
    for seed in range(30):
        held, rest = sampling.hold_out(iter(texts), 100_000, seed)
        assert held and len(" ".join(rest).split()) >= 0.9 * len(" ".join(texts).split())


def test_a_tokenizer_of_an_earlier_release_keeps_its_ids_until_another_is_asked_for(tmp_path):
    stored = run(tmp_path, **EARLIER)
    record = json.loads((file := stored.folder / "manifest.json").read_bytes())
    record["settings"] = {k: v for k, v in record["settings"].items() if k not in EARLIER}
    file.write_text(json.dumps(record | {"resolved": {}}))
    assert run(tmp_path).made == run(tmp_path, **EARLIER).made == stored.made
    for _ in range(2):
        assert run(tmp_path, force=True).metrics["fingerprint"] == stored.metrics["fingerprint"]
    settings = TokenizerSettings(run_dir=tmp_path, vocab_size=600)
    assert why_out_of_date(settings.replace(normal_form="standard"))
    for change in ({"vocab_size": 700}, {"corpora": {"ar": tmp_path / "mine.txt"}}):
        assert settings.replace(**change).resolved() == NEW
    assert profile_settings("01_tokenizer", "full").replace(run_dir=tmp_path).resolved() == EARLIER


def test_held_out_text_with_a_near_copy_is_not_measured(tmp_path, monkeypatch):
    texts = random_texts(400)
    corpora = {"en": corpus(tmp_path / "en.jsonl", texts + [f"{one}!" for one in texts[:200]])}
    held, rest = sampling.hold_out(documents(corpora["en"]), 100_000, seed=1234)
    trained = {text.rstrip("!") for text in rest}
    clean = [text for text in held if text.rstrip("!") not in trained]
    result = run(tmp_path, corpora=corpora)
    assert 0 < len(clean) < len(held) and result.table("fertility").words[0] == 20 * len(clean)
    assert f"{len(held) - len(clean)} of {len(held)} held-out" in result.metrics["overlap"][0]

    monkeypatch.setattr(sampling, "_ROUND_WORDS", 100)
    monkeypatch.setattr(stage, "_SEARCHED_WORDS", 1000)
    sampled = run(tmp_path, corpora=corpora, force=True)
    assert "of it was searched" in sampled.metrics["overlap"][0]
    assert sampled.outputs["dict.txt"] == result.outputs["dict.txt"]


def test_tokenizers_that_cost_the_same_are_seldom_said_to_differ():
    rng = np.random.default_rng(0)

    def verdict(gain, leaked=0):
        words = rng.integers(20, 400, 30)
        lengths = pd.concat(
            pd.DataFrame(
                {"tokenizer": name, "language": "en", "words": words, "bytes": 1}
                | {"tokens": rng.poisson(words * cost), "unknown": 0}
            )
            for name, cost in [("bilingual", 1.5 - gain), ("English-only", 1.5)]
        )
        table = fertility_of(lengths).merge(differences(lengths), how="left")
        return conclusion(table.assign(leaked_share=leaked), {})

    assert sum("inconclusive" in verdict(0) for _ in range(100)) >= 93
    assert re.match(r"No: .*fewer tokens", verdict(0.2), re.DOTALL)
    assert re.match(r"Yes: .* (1[89]|2[012])% more tokens in English\.\n", verdict(-0.3))
    assert re.match(r"Inconclusive: .*no verdict", verdict(0.2, leaked=1), re.DOTALL)
