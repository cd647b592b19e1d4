"""A run's folder remembers its corpus and its command-line parameters."""

import json
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest

from nawah_lib.pipeline import prepare
from nawah_lib.pipeline.memory import Memory
from nawah_lib.pipeline.request import Request, plan_request, remembering
from nawah_lib.runs.manifest import read_manifest
from tests.pipeline.standins import Model, Words, list_words

pytestmark = pytest.mark.usefixtures("project", "executions", "corpus")
RUN = Path("outputs/quick")
PROFILE = Path("params/quick/01_tokenizer.yaml")


@pytest.fixture
def corpus(project):
    Path("mine.txt").write_text("my own own words")
    Path("other.txt").write_text("other text")


def words(run_dir=RUN):
    return Path(run_dir, "01_tokenizer/words.txt").read_text()


def test_the_corpus_and_parameters_are_used_again_printed_and_taken_back(nawah, built):
    nawah("run", "01", "02", "--corpus", "ar=mine.txt", "-p", "vocab_size", 2, "-p", "workers", 3)
    built()
    printed = nawah("run", "01", "02")
    assert built() == [] and words() == "my own"
    assert "mine.txt" in printed and "-p vocab_size 2" in printed and "workers" not in printed
    nawah("run", "01", "--force", "--forget", "vocab_size")
    assert words() == "my own words"
    nawah("run", "01", "--forget", "corpus")
    assert words() == "sample the"
    assert "remembers" not in nawah("run") and words() == "sample the"


def test_the_profile_is_remembered_and_paths_hold_from_any_folder(nawah, project, monkeypatch):
    nawah("run", "06", "--profile", "small", "--run-dir", "run", "-p", "model", "mine.txt")
    monkeypatch.chdir("notebooks")
    assert "--profile small" in nawah("run", "--run-dir", "../run")
    assert read_manifest(project / "run/01_tokenizer").settings["vocab_size"] == 2
    assert read_manifest(project / "run/06_lora_probe").settings["model"] == "mine.txt"


def test_a_refused_command_and_a_bench_are_not_remembered(nawah, built):
    nawah("run", "04", "-p", "seed", 5)
    built()
    nawah("run", "04", "-p", "max_steps", 9, status=1)
    nawah("run", "04", "-p", "bench", 2, "-p", "max_steps", 9)
    assert "max_steps" not in nawah("run", "01", "04") and built() == []


def test_a_run_that_stopped_before_any_result_keeps_its_corpus(nawah, monkeypatch):
    def stop(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("nawah_lib.pipeline.kernel.execute", stop)
        nawah("run", "--corpus", "ar=mine.txt", status=130)
    prepare(Model())
    assert words() == "my own words"


def test_a_stopped_run_resumes_with_its_new_corpus(nawah, project, monkeypatch):
    (project / "newer.txt").write_text("newer words")
    nawah("run", "01", "--corpus", "ar=mine.txt")
    with monkeypatch.context() as patch:
        patch.setattr("nawah_lib.pipeline.kernel.execute", Mock(side_effect=KeyboardInterrupt))
        nawah("run", "01", "--corpus", "ar=newer.txt", status=130)
    nawah("run", "01")
    assert read_manifest(RUN / "01_tokenizer").settings["corpora"] == {"ar": ["newer.txt"]}


def test_steps_that_are_given_replace_a_remembered_budget_of_time(project):
    Memory(parameters={"04_pretrain": {"max_minutes": 10}}).write(RUN)
    request = Request(["04"], parameters={"max_steps": 5})
    with remembering(request, plan_request(request)):
        assert Memory.read(RUN).parameters["04_pretrain"] == {"max_steps": 5}


@pytest.mark.parametrize("profile", ["", "corpora: {ar: 'hf://datasets/a/preset'}"])
def test_a_run_that_no_command_made_keeps_its_corpus(nawah, built, profile):
    list_words(Words(corpora={"ar": "mine.txt"}, text_key="body"))
    shutil.rmtree(RUN / ".nawah")  # As in an earlier release
    PROFILE.write_text(profile)
    built()
    assert "mine.txt" in nawah("run", "01", "02") and built() == ["02"]


def test_a_notebook_with_empty_corpora_keeps_the_runs_and_one_with_its_own_wins(nawah, capsys):
    nawah("run", "01", "--corpus", "ar=mine.txt", "-p", "text_key", "body")
    read = Words.from_notebook({"corpora": {}, "vocab_size": 2})
    assert "mine.txt" in capsys.readouterr().out and read.text_key == "body"
    list_words(Words(vocab_size=2))
    assert words() == "my own"
    list_words(Words(corpora={"ar": "other.txt"}))
    nawah("run", "01")
    assert words() == "other text"


def test_a_corpus_that_is_written_into_the_profile_counts_as_given(nawah):
    for name, text in (("mine", "my own words"), ("other", "other text")):
        PROFILE.write_text(f"corpora: {{ar: {name}.txt}}")
        nawah("run", "01")
        assert words() == text
    nawah("run", "01", "--corpus", "ar=mine.txt")
    nawah("run", "01")
    assert words() == "my own words"


def test_the_bins_keep_a_corpus_of_their_own_until_the_tokenizer_gets_another(nawah):
    def counts():
        return json.loads((RUN / "02_bins/counts.txt").read_text())

    nawah("run", "01", "--corpus", "ar=mine.txt")
    Path("few.txt").write_text("my my my")
    nawah("run", "02", "--corpus", "ar=few.txt")
    nawah("run")
    assert counts() == [3, 0, 0]
    nawah("run", "--corpus", "ar=other.txt", "--force")
    nawah("run")
    assert counts() == [1, 1]
