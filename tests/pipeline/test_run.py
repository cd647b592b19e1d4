"""`nawah run` and `nawah status`, on stand-in stages and with no kernel."""

import codecs
import json
import shutil
from pathlib import Path

import pytest

from nawah_lib.runs.manifest import read_manifest

pytestmark = pytest.mark.usefixtures("project", "executions")


def recorded(stage, run_dir="outputs/quick"):
    return read_manifest(Path(run_dir, stage)).settings


def states(printed):
    rows = [line.split() for line in printed.splitlines() if line.startswith("  0")]
    return {row[0][:2]: row[1] for row in rows}


@pytest.fixture
def corpus(project):
    path = project / "corpus.txt"
    path.write_text("a b b c c c")
    return path


def test_a_second_run_executes_nothing_and_ends_by_naming_the_report(nawah, executions):
    nawah("run")
    assert executions == ["01", "02", "04", "06"]
    printed = nawah("run", "-p", "workers", 8)
    assert executions == ["01", "02", "04", "06"]
    assert printed.splitlines()[-1] == "Report: outputs/quick/report.html"
    assert Path("outputs/quick/report.html").is_file()


@pytest.mark.parametrize("name", ["4", "04", "pretrain", "notebooks/04_pretrain.ipynb"])
def test_a_named_notebook_brings_what_it_needs_and_no_more(nawah, built, name):
    nawah("run", name, "--profile", "small", "-p", "seed", 5)
    assert built("outputs/small") == ["01", "02", "04"]
    assert recorded("01_tokenizer", "outputs/small")["seed"] == 5


def test_a_changed_setting_or_corpus_rebuilds_just_its_dependants(nawah, built, corpus):
    options = ("--corpus", f"ar={corpus}")
    nawah("run", *options)
    built()
    nawah("run", *options, "-p", "label", "other")
    assert built() == ["06"]
    corpus.write_text("a b c d")
    nawah("run", *options, "-p", "label", "other", "--force")
    assert built() == ["01", "02", "04"]


def test_force_computes_a_named_notebook_again_but_not_its_upstream(nawah, built):
    nawah("run")
    built()
    nawah("run", "04", "--force")
    assert built() == ["04"]


@pytest.mark.parametrize("change", [("-p", "vocab_size", 1), ("-p", "max_steps", 9)])
def test_a_run_that_would_outdate_the_model_changes_nothing(nawah, built, change):
    nawah("run")
    built()
    printed = nawah("run", *change, status=1)
    assert "a trained model" in printed and "--force" in printed and change[1] in printed
    assert built() == []


def test_going_back_to_the_models_own_tokenizer_needs_no_force(nawah, built):
    nawah("run")
    nawah("run", "01", "02", "-p", "vocab_size", 1)
    assert states(nawah("status"))["04"] == "stale"
    built()
    nawah("run", "--forget", "vocab_size")
    assert built() == ["01", "02"]


def test_an_edited_notebook_is_executed_again_and_its_defaults_count(nawah, executions, built):
    nawah("run")
    built()
    path = Path("notebooks/06_lora_probe.ipynb")
    path.write_text(path.read_text().replace("# 06_lora_probe", "# My notes"))
    nawah("run")
    assert (executions[4:], built()) == (["06"], [])
    path.write_text(path.read_text().replace("'hello'", "'goodbye'"))
    nawah("run")
    assert recorded("06_lora_probe")["label"] == "goodbye"


def test_a_bench_is_never_cached_and_leaves_the_model_alone(nawah, executions, built):
    nawah("run", "04")
    built()
    for _ in range(2):
        assert "Timed 5 steps" in nawah("run", "04", "-p", "bench", 5)
    nawah("run", "04")
    assert (executions[3:], built()) == (["04", "04"], [])


def test_corpus_reaches_the_tokenizer_when_that_is_not_named(nawah, built, corpus):
    nawah("run", "02", "-p", "corpora", f"{{en: {corpus.name}}}")
    built()
    Path("new.txt").write_text("x x y")
    nawah("run", "04", "--corpus", "ar=new.txt", "--corpus", "ar=corpus.txt", "-p", "text_key", "t")
    assert built() == ["01", "02", "04"]
    assert recorded("01_tokenizer")["corpora"] == {"ar": ["new.txt", "corpus.txt"]}
    assert recorded("01_tokenizer")["text_key"] == "t"
    assert Path("outputs/quick/02_bins/counts.txt").read_text() == "[1, 2, 3, 2, 1]"


def test_corpus_for_the_bins_alone_keeps_an_existing_tokenizer(nawah, built, corpus):
    nawah("run", "02", "--corpus", f"ar={corpus}")
    assert built() == ["01", "02"]
    Path("new.txt").write_text("a a")
    nawah("run", "02", "--corpus", "ar=new.txt")
    assert built() == ["02"]
    assert Path("outputs/quick/02_bins/counts.txt").read_text() == "[2, 0, 0]"


def test_paths_on_the_command_line_resolve_against_the_current_folder(nawah, project, monkeypatch):
    (project / "data").mkdir()
    (project / "data/text.txt").write_text("a b")
    monkeypatch.chdir(project / "data")
    nawah("run", "--corpus", "ar=text.txt", "-p", "model", "text.txt", "--run-dir", "run")
    assert recorded("01_tokenizer", "run")["corpora"] == {"ar": ["data/text.txt"]}
    assert recorded("06_lora_probe", "run")["model"] == "data/text.txt"
    nawah("run", "06")
    assert (project / "outputs/quick/06_lora_probe").is_dir()


@pytest.mark.parametrize("text", ["no", "010", "a #b", "a: b", "[1]", "2026-01-01", "*", "'", "ب"])
def test_a_text_parameter_stays_as_typed(nawah, text):
    nawah("run", "06", "-p", "label", text)
    assert recorded("06_lora_probe")["label"] == text


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["-p", "max_step", "3"], 1, "Did you mean 'max_steps'?"),
        (["04", "-p", "vocab_size", "3"], 1, "belongs to 01_tokenizer"),
        (["-p", "max_steps", "many"], 1, "04_pretrain: Parameter max_steps is 'many'"),
        (["-p", "corpora", "{ar: a"], 1, "not YAML"),
        (["-p", "device", "cuda"], 1, "04_pretrain: There is no device cuda"),
        (["--profile", "smal"], 1, "Did you mean 'small'?"),
        (["--run-dir", "params/small/01_tokenizer.yaml/run"], 1, "is a file"),
        (["--forget", "max_step"], 1, "Did you mean 'max_steps'?"),
        (["06", "--corpus", "ar=x"], 1, "--corpus has no effect"),
        (["--corpus", "x.jsonl"], 2, "LANG=PATH"),
        (["04_pretrian"], 2, "Did you mean '04_pretrain'?"),
    ],
)
def test_a_mistake_gives_one_message_before_any_work(nawah, executions, arguments, status, message):
    printed = nawah("run", *arguments, status=status)
    assert message in printed and printed.count("error:") == 1
    assert executions == [] and not Path("outputs").exists()


def test_a_full_disk_is_found_before_any_work(nawah, executions, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert "Free some space" in nawah("run", status=1)
    assert executions == []


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + b"# Mine\r\n\r\nvocab_size: 7\r\n",
        "vocab_size: 7".encode("utf-16"),
        b"vocab_size: '7'",
    ],
)
def test_a_profile_reads_as_editors_save_it(nawah, content):
    Path("params/quick/01_tokenizer.yaml").write_bytes(content)
    nawah("run", "01")
    assert recorded("01_tokenizer")["vocab_size"] == 7


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("seed: 1\n\nseed: 2", ", line 3: 'seed' is given twice"),
        ("seed: 1\ncorpora:\n\tar: x", ", line 3: found character"),
        ("seed = 1", ": holds no parameters"),
        ("vocab: 1", ": Unknown parameter 'vocab'. Did you mean 'vocab_size'?"),
    ],
)
def test_a_faulty_profile_is_named_with_the_place(nawah, content, message):
    Path("params/quick/01_tokenizer.yaml").write_text(content)
    assert f"01_tokenizer.yaml{message}" in nawah("run", status=1)


def test_status_tells_done_from_stale_and_missing_and_says_why(nawah, corpus):
    assert set(states(nawah("status")).values()) == {"missing"}
    nawah("run", "04", "--corpus", f"ar={corpus}", "--run-dir", "run")
    printed = nawah("status", "run")
    assert states(printed) == {"01": "done", "02": "done", "04": "done", "06": "missing"}
    assert "remembers -p corpora" in printed and "would rebuild" not in printed
    Path("params/quick/01_tokenizer.yaml").write_text("vocab_size: 2")
    assert "params/quick would rebuild it: vocab_size" in nawah("status", "run")
    corpus.write_text("other")
    printed = nawah("status", "--run-dir", "run")
    assert states(printed) == {"01": "stale", "02": "stale", "04": "stale", "06": "missing"}
    assert "its input corpus changed" in printed and "it reads 02_bins, which is stale" in printed


def test_a_run_on_the_users_files_executes_one_notebook_at_a_time(
    nawah, executions, corpus, monkeypatch
):
    monkeypatch.setattr("nawah_lib.pipeline.runner.cores", lambda: 2)
    nawah("run", "--corpus", f"ar={corpus}")
    assert executions == ["01", "02", "04", "06"]  # Another process would not have listed 06.


def test_a_copied_run_is_still_up_to_date(nawah, executions):
    nawah("run")
    shutil.copytree("outputs/quick", "copy")
    nawah("run", "--run-dir", "copy")
    assert len(executions) == 4


def test_a_damaged_record_is_written_again_and_a_newer_one_is_refused(nawah, executions):
    nawah("run", "06")
    path = Path("outputs/quick/executed/06_lora_probe.ipynb")
    path.write_text("{")
    nawah("run", "06")
    assert executions == ["06", "06"]
    notebook = json.loads(path.read_text())
    notebook["metadata"]["nawah"]["format_version"] = 2
    path.write_text(json.dumps(notebook))
    assert "Upgrade Nawah" in nawah("run", "06", status=1)
