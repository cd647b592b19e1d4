"""What `prepare` does for a notebook."""

import shutil
from pathlib import Path

import pytest

from nawah_lib.pipeline import prepare
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.manifest import read_manifest
from tests.pipeline.standins import Counts, Model, Words, count_words, list_words, train

pytestmark = pytest.mark.usefixtures("project")


def recorded(stage, run_dir="outputs/quick"):
    return read_manifest(Path(run_dir, stage)).settings


@pytest.fixture
def corpus(project):
    path = project / "corpus.txt"
    path.write_text("a b b c c c")
    return path


def test_missing_stages_take_the_profile_the_folder_and_the_seed(built, capsys):
    prepare(Model(run_dir="elsewhere", profile="small", seed=7))
    assert built("elsewhere") == ["01", "02"]
    assert recorded("01_tokenizer", "elsewhere")["vocab_size"] == 2
    assert recorded("02_bins", "elsewhere")["seed"] == 7
    assert "04_pretrain needs 01_tokenizer" in capsys.readouterr().out


def test_an_existing_stage_keeps_its_settings_whatever_this_call_has(built, corpus):
    list_words(Words(corpora={"ar": corpus}, vocab_size=50, seed=1))
    built()
    prepare(Model(profile="small", seed=2, force=True))
    assert built() == ["02"]
    assert recorded("01_tokenizer")["vocab_size"] == 50


def test_a_changed_corpus_rebuilds_with_the_recorded_settings(built, corpus):
    list_words(Words(corpora={"ar": corpus}, vocab_size=3))
    prepare(Model())
    built()
    corpus.write_text("x y z w")
    prepare(Model(profile="small"))
    assert built() == ["01", "02"]
    assert Path("outputs/quick/01_tokenizer/words.txt").read_text() == "w x y"


def test_a_repaired_stage_does_not_rebuild_those_that_read_it(built):
    prepare(Model())
    train(Model())
    built()
    Path("outputs/quick/01_tokenizer/words.txt").write_text("damaged")
    prepare(Model())
    assert built() == ["01"]
    shutil.rmtree("outputs/quick/01_tokenizer")
    prepare(Model())
    assert built() == ["01"]


def test_a_stage_whose_corpus_is_gone_still_serves(built, corpus):
    list_words(Words(corpora={"ar": corpus}))
    count_words(Counts())
    built()
    corpus.unlink()
    prepare(Model())
    assert built() == []


def test_a_missing_tokenizer_is_learnt_from_the_corpus_that_the_bins_bring(corpus):
    prepare(Counts(corpora={"fr": corpus}, text_key="body"))
    assert recorded("01_tokenizer")["corpora"] == {"fr": ["corpus.txt"]}
    assert recorded("01_tokenizer")["text_key"] == "body"


def test_the_asking_stage_is_checked_before_its_upstream_is_built(built):
    with pytest.raises(InputError, match="no device cuda"):
        prepare(Model(device="cuda"))
    assert built() == []


def test_paths_in_a_profile_resolve_against_the_root_from_any_folder(project, corpus, monkeypatch):
    (project / "params/small/01_tokenizer.yaml").write_text("corpora: {ar: corpus.txt}")
    monkeypatch.chdir(project / "notebooks")
    prepare(Counts(profile="small"))
    assert (project / "outputs/quick/01_tokenizer/words.txt").read_text() == "a b c"


def test_an_unknown_profile_is_refused_even_where_nothing_is_upstream():
    with pytest.raises(InputError, match="no profile 'qiuck'.*Did you mean 'quick'"):
        prepare(Words(profile="qiuck"))


def test_a_stage_is_not_rebuilt_without_the_function_that_made_it(built, corpus):
    list_words(Words(corpora={"ar": corpus}), order=lambda word: -ord(word))
    prepare(Model())
    assert built() == ["01", "02"]
    corpus.write_text("x y z")
    with pytest.raises(InputError, match="needs 01_tokenizer.*made with your own order"):
        prepare(Model())
    assert Path("outputs/quick/01_tokenizer/words.txt").read_text() == "c b a"
