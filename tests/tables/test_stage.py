import csv
import json
import random
import shutil
from pathlib import Path

import pytest

from nawah_lib.runs.csvfile import read_csv
from nawah_lib.runs.errors import InputError
from nawah_lib.stages.tables.settings import GRID_SIZES, TablesSettings
from nawah_lib.stages.tables.stage import build_tables
from nawah_lib.tokenizer import grid as training
from nawah_lib.tokenizer.aligned import aligned_merges
from nawah_lib.tokenizer.dictionary import read_dictionary
from nawah_lib.tokenizer.lexicon import read_lexicon, write_lexicon

M050 = "tokenizer_gpt2_400_m050_corpus"


def tables(manifest):
    names = [name for name in manifest.outputs if name.startswith(("table_", "boundaries"))]
    assert len(names) == 6
    return {name: (manifest.folder / name).read_text() for name in names}


@pytest.fixture
def elsewhere(built_grid, tmp_path):
    return shutil.copytree(built_grid.folder / "tokenizers", tmp_path / "elsewhere")


def test_each_folder_is_its_own_training_cut_to_size(small_grid, built_grid):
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


def test_auto_tokenizer_loads_a_folder_and_cuts_as_the_examples_show(built_grid):
    from transformers import AutoTokenizer

    folder = built_grid.folder / "tokenizers" / "tokenizer_gpt2_900_m050_corpus"
    tokenizer = AutoTokenizer.from_pretrained(folder)
    assert (tokenizer.eos_token, tokenizer.eos_token_id) == ("<|endoftext|>", 900)
    assert len(tokenizer) == 901
    for row in read_csv(built_grid.folder / "examples.csv").itertuples():
        ids = tokenizer.encode(f" {row.word}")
        assert tokenizer.decode(ids) == f" {row.word}"
        assert " | ".join(tokenizer.decode([n]).strip() or "␣" for n in ids) == row.m050


def test_folders_made_elsewhere_give_the_same_tables(settings, built_grid, elsewhere, monkeypatch):
    monkeypatch.setattr(training, "train", None)
    for folder in list(elsewhere.iterdir()):
        tokens = list(json.loads((folder / "vocab.json").read_bytes()))[:-1]
        random.Random(folder.name).shuffle(tokens)
        (folder / "vocab.json").write_text(json.dumps({t: n for n, t in enumerate(tokens)}))
        merges = (folder / "merges.txt").read_bytes()
        (folder / "merges.txt").write_bytes(b"\xef\xbb\xbf" + merges.replace(b"\n", b"\r\n"))
        folder.rename(str(folder).removesuffix("corpus") + "babylm_2")
    manifest = build_tables(settings.replace(tokenizers_dir=elsewhere, workers=1))
    assert tables(manifest) == tables(built_grid)


def test_reading_a_runs_own_tokenizers_keeps_them(settings):
    build_tables(settings)
    again = settings.replace(tokenizers_dir=settings.folder / "tokenizers", only=400, prefix="p")
    manifest = build_tables(again)
    assert len(list(settings.folder.glob("tokenizers/*/merges.txt"))) == 12
    assert set(read_csv(manifest.folder / "p_a.csv").vocab_size) == {400}
    assert build_tables(again).seconds == manifest.seconds


def test_an_interrupted_grid_goes_on_from_the_finished_tokenizers(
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
    assert manifest.metrics["unfilled_sizes"] == [most, 10**6]
    assert f"cannot fill the size {most:,}" in capsys.readouterr().err
    assert set(read_csv(manifest.folder / "table_a.csv").vocab_size) == {400}
    assert {path.name.split("_")[2] for path in manifest.folder.glob("tokenizers/*")} == {"400"}
    with pytest.raises(InputError, match=f"dict.txt: .* cannot fill .* at {most:,} tokens"):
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
    assert manifest.metrics["gold_left_out"] == {"en": 1}
    row = read_csv(manifest.folder / "segmenter.csv").iloc[0]
    assert (row.words, row.boundary_precision, row.boundary_recall) == (1, 1, 0.5)
    assert 0.5 < row.text_coverage < row.type_coverage < 1


def drop_last_token(folder):
    vocab = json.loads((folder / "vocab.json").read_bytes())
    (folder / "vocab.json").write_text(json.dumps(dict(list(vocab.items())[:399])))


def drop_a_byte(folder):
    vocab = json.loads((folder / "vocab.json").read_bytes())
    vocab = {"<unk>" if token == "e" else token: place for token, place in vocab.items()}
    (folder / "vocab.json").write_text(json.dumps(vocab))
    (folder / "merges.txt").write_text("")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, ": missing from the grid"),
        (lambda folder: (folder / "merges.txt").unlink(), "/merges.txt: missing"),
        (lambda folder: (folder / "merges.txt").write_text("\na b c"), "/merges.txt, line 2"),
        (lambda folder: (folder / "vocab.json").write_text("[1]"), "/vocab.json: not JSON"),
        (drop_last_token, "/vocab.json: has 399 tokens"),
        (drop_a_byte, "/vocab.json: lacks the byte symbols 'e'"),
    ],
)
def test_a_faulty_tokenizer_is_named(settings, elsewhere, damage, message):
    damage(elsewhere / M050)
    with pytest.raises(InputError, match=M050 + message):
        build_tables(settings.replace(tokenizers_dir=elsewhere))


@pytest.mark.parametrize(
    "values",
    [
        {"alphas": [0, 1.5]},
        {"alphas": [-0.1]},
        {"alphas": [True]},
        {"vocab_sizes": [100]},
        {"only": 777},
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
    assert main(["tables", *arguments, "--prefix", "paper/t", "--workers", "1"]) == 0
    expected = tables(built_grid)["table_b.csv"]
    assert Path("paper/t_b.csv").read_text() == Path("r/07_tables/t_b.csv").read_text() == expected
    assert main(["tables", *arguments, "--only", "8192"]) == 1
