import csv
import json
import random
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from tokenizers import models
from transformers import AutoTokenizer

from nawah_lib.runs.csvfile import read_csv
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.manifest import read_manifest
from nawah_lib.stages.tables import results
from nawah_lib.stages.tables.settings import TablesSettings
from nawah_lib.stages.tables.stage import build_tables
from nawah_lib.stages.tokenizer.settings import TokenizerSettings
from nawah_lib.stages.tokenizer.stage import build_tokenizer
from nawah_lib.tokenizer import training
from nawah_lib.tokenizer.aligned import aligned_merges
from nawah_lib.tokenizer.dictionary import read_dictionary, spell
from nawah_lib.tokenizer.fertility import token_texts
from nawah_lib.tokenizer.folder import load_tokenizer
from nawah_lib.tokenizer.gold import GoldWords
from nawah_lib.tokenizer.grid import GRID_SIZES, find_grid
from nawah_lib.tokenizer.lexicon import read_lexicon, write_lexicon
from nawah_lib.verdicts import Estimate, difference

M050 = "tokenizer_gpt2_400_m050_corpus"


def tables(manifest):
    names = [name for name in manifest.outputs if name.startswith(("table_", "boundaries"))]
    assert len(names) == 6
    return {name: (manifest.folder / name).read_text() for name in names}


@pytest.fixture
def elsewhere(built_grid, tmp_path):
    return shutil.copytree(built_grid.folder / "tokenizers", tmp_path / "elsewhere")


def test_each_folder_is_its_own_training_truncated_to_size(small_grid, built_grid):
    dictionary = read_dictionary(small_grid.dictionary)
    lexicon = read_lexicon(small_grid.segmentation)
    folders = list((built_grid.folder / "tokenizers").iterdir())
    assert len(folders) == 12
    for folder in folders:
        size, name = folder.name.split("_")[2:4]
        merges = aligned_merges(dictionary, lexicon, int(name[-3:]) / 100, int(size), "i" in name)
        lines = (folder / "merges.txt").read_text(encoding="utf-8").splitlines()
        assert lines == ["#version: 0.2", *map(" ".join, merges)]
    assert {"alignment.png", "languages.png"} <= set(built_grid.outputs)


def test_auto_tokenizer_loads_a_folder_and_splits_as_the_examples_show(built_grid):
    folder = built_grid.folder / "tokenizers" / "tokenizer_gpt2_900_m050_corpus"
    tokenizer = AutoTokenizer.from_pretrained(folder)
    assert (tokenizer.eos_token, tokenizer.eos_token_id) == ("<|endoftext|>", 900)
    assert len(tokenizer) == 901
    for row in read_csv(built_grid.folder / "examples.csv").itertuples():
        ids = tokenizer.encode(f" {row.word}")
        assert tokenizer.decode(ids) == f" {row.word}"
        assert " | ".join(tokenizer.decode([n]).strip() or "␣" for n in ids) == row.m050
    phrase = "كَتَبَ الطَّالِبُ الدَّرْسَ في 2024"
    split = tokenizer.backend_tokenizer.pre_tokenizer.pre_tokenize_str(phrase)
    expected = [*map(spell, ["كَتَبَ", " الطَّالِبُ", " الدَّرْسَ", " في", " ", "202", "4"])]
    assert [piece for piece, _ in split] == expected
    model = models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt"))
    assert tokenizer.encode(phrase) == [one.id for word in expected for one in model.tokenize(word)]


def test_folders_made_elsewhere_give_the_same_tables(settings, built_grid, elsewhere, monkeypatch):
    monkeypatch.setattr(training, "train", None)
    for folder in list(elsewhere.iterdir()):
        tokens = list(json.loads((folder / "vocab.json").read_bytes()))[:-1]
        random.Random(folder.name).shuffle(tokens)
        (folder / "vocab.json").write_text(json.dumps({t: n for n, t in enumerate(tokens)}))
        merges = (folder / "merges.txt").read_bytes()
        (folder / "merges.txt").write_bytes(merges.replace(b"\n", b"\r\n"))
        folder.rename(str(folder).removesuffix("corpus") + "babylm_2")
    manifest = build_tables(settings.replace(tokenizers_dir=elsewhere, workers=1))
    assert tables(manifest) == tables(built_grid)


def test_reading_a_runs_own_tokenizers_keeps_them(settings):
    build_tables(settings)
    again = settings.replace(tokenizers_dir=settings.folder / "tokenizers", only=400)
    manifest = build_tables(again)
    assert len(list(settings.folder.glob("tokenizers/*/merges.txt"))) == 12
    assert set(manifest.table("table_a").vocab_size) == {400}
    assert build_tables(again).seconds == manifest.seconds
    assert set(build_tables(again.replace(only=900)).table("table_a").vocab_size) == {900}


def test_an_interrupted_grid_resumes_from_the_finished_tokenizers(
    settings, built_grid, monkeypatch
):
    real, trained, allowed = training.train, [], 3

    def train(words, boundaries, alpha, size, inverted):
        if len(trained) == allowed:
            raise KeyboardInterrupt
        trained.append((alpha, inverted))
        return real(words, boundaries, alpha, size, inverted)

    monkeypatch.setattr(training, "train", train)
    with pytest.raises(KeyboardInterrupt):
        build_tables(settings.replace(workers=1))
    assert not (settings.folder / "manifest.json").exists()
    allowed = 99
    assert tables(build_tables(settings)) == tables(built_grid)
    assert len(trained) == len(set(trained)) == 5


def test_a_size_that_cannot_be_filled_is_said_and_left_out(settings, capsys):
    # Plain BPE fills this size, and the steered ones stop sooner.
    most = 256 + len(aligned_merges(read_dictionary(settings.dictionary), {}, 0, 10**6))
    manifest = build_tables(settings.replace(vocab_sizes=[400, most, 10**6]))
    assert manifest.metrics["vocab_sizes"] == [400]
    assert f"cannot fill the size {most:,}" in capsys.readouterr().err
    assert set(read_csv(manifest.folder / "table_a.csv").vocab_size) == {400}
    assert {path.name.split("_")[2] for path in manifest.folder.glob("tokenizers/*")} == {"400"}
    with pytest.raises(InputError, match="100,512.*vocab_sizes"):
        build_tables(settings.replace(only=100_512))
    assert (manifest.folder / "table_a.csv").exists()


def test_with_no_gold_the_scores_are_empty_and_no_token_is_a_formula(settings):
    manifest = build_tables(settings.replace(gold={}, only=400, examples=["=SUM(A1)", "@a"]))
    table = read_csv(manifest.folder / "table_a.csv")
    assert table.filter(like="boundary_").isna().all(axis=None)
    assert read_csv(manifest.folder / "boundaries.csv").empty
    with (manifest.folder / "examples.csv").open(encoding="utf-8") as file:
        cells = [cell for row in csv.reader(file) for cell in row]
    assert "'=SUM(A1)" in cells
    assert not any(cell.lstrip().startswith(("=", "+", "-", "@")) for cell in cells)


def test_morfessor_is_scored_on_the_gold_words_that_did_not_teach_it(settings, tmp_path):
    write_lexicon(tmp_path / "taught.tsv", {"walked": ["walk", "ed"]})
    write_lexicon(tmp_path / "gold.tsv", {"walked": ["walk", "ed"], "edwalk": ["ed", "wa", "lk"]})
    manifest = build_tables(
        settings.replace(
            segmentation="morfessor",
            annotations=tmp_path / "taught.tsv",
            morfessor_types=20,
            gold={"en": tmp_path / "gold.tsv"},
            only=400,
        )
    )
    row = read_csv(manifest.folder / "segmenter.csv").iloc[0]
    assert (row.words, row.boundary_precision, row.boundary_recall) == (1, 1, 0.5)
    assert 0.5 < row.text_coverage < row.type_coverage < 1


def drop_last_token(folder):
    vocab = json.loads((folder / "vocab.json").read_bytes())
    (folder / "vocab.json").write_text(json.dumps(dict(list(vocab.items())[:399])))


def test_a_tokenizer_may_lack_a_byte_that_no_word_holds(settings, elsewhere):
    file = elsewhere / M050 / "vocab.json"
    vocab = json.loads(file.read_bytes())
    file.write_text(json.dumps({"<unk>" if k == "ÿ" else k: place for k, place in vocab.items()}))
    table = build_tables(settings.replace(tokenizers_dir=elsewhere)).table("table_a")
    assert table.fertility.min() >= 1


def drop_a_byte(folder):
    vocab = json.loads((folder / "vocab.json").read_bytes())
    vocab = {"<unk>" if token == "e" else token: place for token, place in vocab.items()}
    (folder / "vocab.json").write_text(json.dumps(vocab))
    (folder / "merges.txt").write_text("")


@pytest.mark.parametrize(
    "damage",
    [
        shutil.rmtree,
        lambda folder: (folder / "merges.txt").unlink(),
        lambda folder: (folder / "merges.txt").write_text("a b c"),
        lambda folder: (folder / "vocab.json").write_text("[1]"),
        drop_last_token,
        drop_a_byte,
    ],
)
def test_a_faulty_tokenizer_is_named(settings, elsewhere, damage):
    damage(elsewhere / M050)
    with pytest.raises(InputError, match=M050):
        build_tables(settings.replace(tokenizers_dir=elsewhere))


@pytest.mark.parametrize(
    "values",
    [
        {"alphas": [0, 1.5]},
        {"alphas": [-0.1]},
        {"alphas": [True]},
        {"vocab_sizes": [100]},
        {"only": -1},
        {"prefix": "../table"},
        {"gold": "gold.tsv"},
    ],
)
def test_a_bad_parameter_is_named(values):
    with pytest.raises(InputError, match=f"Parameter {next(iter(values))}"):
        TablesSettings(**values)


@pytest.mark.parametrize("profile", ["wiki", "full"])
def test_the_large_profiles_cover_the_whole_grid(profile):
    from nawah_lib.pipeline.project import profile_settings

    settings = profile_settings("07_tables", profile)
    assert settings.sizes == GRID_SIZES
    assert len(settings.sizes) * len(settings.variants) == 110


def test_the_command_finds_the_sizes_and_copies_the_tables(
    settings, built_grid, elsewhere, tmp_path, monkeypatch
):
    from nawah_lib.cli import main

    monkeypatch.chdir(tmp_path)
    arguments = ["--dict", settings.dictionary, "--segmentation", *settings.segmentation]
    arguments += ["--tokenizers-dir", "elsewhere", "--alphas", "0", "0.5", "1", "--run-dir", "r"]
    Path("paper").mkdir()
    Path("paper/t_b.csv").write_text("mine")
    assert main(["tables", *arguments, "--prefix", "paper/t", "--workers", "1"]) == 0
    expected = tables(built_grid)["table_b.csv"]
    assert Path("paper/t_b.csv").read_text() == Path("r/07_tables/t_b.csv").read_text() == expected
    assert Path("paper/set-aside/t_b.csv").read_text() == "mine"
    assert main(["tables", *arguments, "--prefix", "smoke", "--only", "400"]) == 0
    assert Path("r/set-aside/07_tables/t_b.csv").read_text() == expected
    assert [len(list(Path("r/07_tables").glob(f"{p}_*.csv"))) for p in ("t", "smoke")] == [0, 5]
    assert main(["tables", *arguments, "--only", "8192"]) == 1


def test_sizes_that_the_run_remembers_are_not_replaced_by_implied_ones(settings, nawah):
    flags = ["--dict", settings.dictionary, "--run-dir", settings.run_dir]
    more = ["--segmentation", *settings.segmentation, "--alphas", 0, "--vocab-sizes", 300, 400]
    for given, sizes in [([*more, "--only", 300], [300]), (["--forget", "only"], [300, 400])]:
        nawah("tables", *flags, *given)
        assert read_manifest(settings.folder).metrics["vocab_sizes"] == sizes


def test_gold_words_that_steer_are_said_beside_the_result(settings, tmp_path):
    steering = {"Walked": ["Walk", "ed"], "بِها": ["بِ", "ها"], "the": ["the"]}
    lines = (f"{word}\t{' '.join(morphs)}\n" for word, morphs in steering.items())
    (tmp_path / "steering.tsv").write_text("".join(lines), encoding="cp1256")
    (tmp_path / "ar.tsv").write_bytes("بها\tب ها\n".encode("cp1256"))
    write_lexicon(tmp_path / "en.tsv", {"walked": ["walk", "ed"], "jumps": ["jump", "s"]})
    gold = {language: tmp_path / f"{language}.tsv" for language in ("ar", "en")}
    values = {"segmentation": tmp_path / "steering.tsv", "gold": gold, "encoding": "cp1256"}
    result = build_tables(settings.replace(only=400, alphas=[1], **values))
    said = "\n".join(result.metrics["conclusion"])
    assert "1 of the 1 Arabic gold words (100.0%)" in said and "Arabic boundary F1" not in said
    assert "1 of the 2 English gold words (50.0%)" in said
    assert "on 1 gold words" in said and said.count("inconclusive") == 2
    assert said.startswith("Inconclusive: ")


def test_the_grid_normalises_and_splits_as_01_did(settings, tmp_path):
    (tmp_path / "en.txt").write_text("\n".join(f"{n} walked and talked" for n in range(99)))
    (tmp_path / "gold.tsv").write_text("edwalk\ted walk\nanded\tand ed\n")
    first = TokenizerSettings(
        run_dir=settings.run_dir,
        corpora={"en": tmp_path / "en.txt"},
        vocab_size=5 + 270,
        split_pattern=r" ?\w{1,3}",
    )
    words = ["edwalk", "anded", "aaand", "wawal", "كَتَبَ"]
    values = {"dict": "", "gold": {"en": tmp_path / "gold.tsv"}, "examples": words}
    settings = settings.replace(vocab_sizes=[270], alphas=[0], **values)
    for normalize in (False, True):  # The dictionary is the same either way.
        built = build_tokenizer(first.replace(normalize_arabic=normalize))
        own, result = load_tokenizer(built.folder / "tokenizer"), build_tables(settings)
        pieces = [token_texts(own, f" {word}") for word in words]
        shown = [" | ".join(piece.strip() or "␣" for piece in one) for one in pieces]
        assert result.table("examples").m000.tolist() == shown
        assert result.table("boundaries").fertility[0] == (len(pieces[0]) + len(pieces[1])) / 2
        auto = AutoTokenizer.from_pretrained(next(result.folder.glob("tokenizers/*m000*")))
        text = " ".join(words)
        assert auto.tokenize(text) == own.encode(text, add_special_tokens=False).tokens
    assert not settings.replace(gold="sample").gold_files  # This is not the sample's dictionary.


@pytest.mark.parametrize("values", [{}, {"normal_form": "lossless", "normalize_arabic": True}])
def test_vowel_marks_that_01_removed_change_no_score(settings, tmp_path, values):
    build_tokenizer(TokenizerSettings(run_dir=settings.run_dir, vocab_size=261, **values))
    gold = {"plain": {"والكتاب": ["و", "ال", "كتاب"]}, "marked": {"وَالْكِتَابُ": ["وَ", "الْ", "كِتَابُ"]}}
    for name, words in gold.items():
        write_lexicon(tmp_path / f"{name}.tsv", words)
    files = {name: tmp_path / f"{name}.tsv" for name in gold}
    table = build_tables(settings.replace(dict="", gold=files, alphas=[0])).table("boundaries")
    assert (table.groupby("vocab_size")[["fertility", "boundary_f1"]].nunique() == 1).all(axis=None)


def test_the_conclusion_and_the_figure_show_the_stored_tables(built_grid):
    stored = results.read_tables(built_grid)
    f1 = stored["boundaries"].set_index(["language", "vocab_size", "name"]).boundary_f1.sort_index()
    said = built_grid.metrics["conclusion"][3]
    for words, name in [
        ("α 0 is", "m000"),
        ("Aligned, it is", "m100"),
        ("Inverted, it is", "mi100"),
    ]:
        assert f"{words} {f1['en', 900, name]:.3f}" in said
    line = results.plot_languages(stored["boundaries"]).axes[0].lines[1]
    assert (line.get_label(), line.get_ydata()[-1]) == ("400 inverted", f1["ar", 400, "mi100"])


@pytest.mark.parametrize(
    ("signs", "answer"),
    [  # Of the aligned and the inverted tokenizer, in Arabic and then in English
        ([1, -1, 1, -1], "Yes: .* better in Arabic and English,"),
        ([0, 1, 1, 0], "Yes, in part: .* better in English,"),
        ([0, 1, -1, 1], "Inconclusive: "),
        ([-1, 1, -1, 1], "No: "),
    ],
)
def test_the_answer_follows_the_aligned_tokenizer(built_grid, monkeypatch, signs, answer):
    gaps = iter([Estimate(sign, sign - 0.5, sign + 0.5, False) for sign in signs])
    monkeypatch.setattr(results, "difference", lambda *_, **__: next(gaps))
    settings = TablesSettings(**built_grid.settings, run_dir=built_grid.folder.parent)
    grid = find_grid(built_grid.folder / "tokenizers", [900], settings.variants, "corpus")
    gold = {name: GoldWords.pack({"walked": ["walk", "ed"]}) for name in ("ar", "en")}
    said = results.conclude(results.read_tables(built_grid), grid, gold, "words")[1][0]
    assert re.match(answer, said) and not re.search("α|pre-token|F1", said)


@pytest.mark.parametrize("words", [200, 3000])
def test_equally_good_boundaries_are_seldom_said_to_differ(words):
    rng = np.random.default_rng(words)

    def sign(gain):
        gold, scores = rng.integers(0, 4, words), []
        for recall in (0.5 + gain, 0.5):
            right = rng.binomial(gold, recall)
            found = right + rng.poisson(1, words)
            scores.append(results.boundary_f1(np.array([right, found, gold])))
        return difference(*scores).sign

    assert np.mean([sign(0) != 0 for _ in range(1000)]) <= 0.07
    assert np.mean([sign(0.2) == 1 for _ in range(100)]) >= 0.8


def test_a_control_is_scored_as_the_grid_is(settings, built_grid):
    folder = built_grid.folder / "tokenizers/tokenizer_gpt2_900_m100_corpus"
    result = build_tables(settings.replace(controls=folder, alphas=[1], vocab_sizes=[900]))
    control = result.table("controls").set_index("text")
    grid = result.table("boundaries").query("name == 'm100'").set_index("language")
    for column in ("boundary_precision", "boundary_recall", "boundary_f1", "fertility"):
        assert control[column][grid.index].tolist() == pytest.approx(grid[column].tolist())
    whole = result.table("table_a").set_index("name").fertility["m100"]
    assert control.fertility["the dictionary"] == pytest.approx(whole)
    text = " ".join(result.metrics["conclusion"])
    assert text.count("gold words") - 1 == text.count("labelled gold words") == 2


def test_the_samples_words_score_no_other_dictionary(settings, nawah, tmp_path):
    flags = ["-dict", settings.dictionary, "-prefix", "mine", "-workers", 1, "-only", 400]
    more = ["--segmentation", *settings.segmentation, "--alphas", 1, "--run-dir", tmp_path]
    printed = nawah("tables", *flags, *more)
    assert "No boundary is scored" in printed and "mine_a.csv" in printed
    assert read_manifest(tmp_path / "07_tables").table("mine_a").boundary_f1.isna().all()
    assert list(TablesSettings(run_dir=tmp_path).gold_files) == ["ar", "en"]
