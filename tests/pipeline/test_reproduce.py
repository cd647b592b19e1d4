"""A report's commands, run by a shell in an empty folder, make the same bytes; and its words."""

import json
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import nbformat
import pytest
from bs4 import BeautifulSoup

from nawah_lib import Method, run_pretraining
from nawah_lib.corpus.sample import sample_corpora
from nawah_lib.pipeline.project import recorded_settings
from nawah_lib.pipeline.report import commands, write_report
from nawah_lib.pipeline.report.page import as_source
from nawah_lib.runs import code
from nawah_lib.runs.manifest import read_manifest
from tests.pipeline.conftest import PHONE

MODULE = """def harder(rate):
    return min(0.9, 2 * rate)  # END of 'it' \\n $HOME `ls`
"""
METHOD = """import sys
from dataclasses import replace
from pathlib import Path
sys.path.insert(0, "notebooks")
from mine import harder

def my_mask(tokens, rate, vocabulary, rng):
    '''It's mine, \\\\ and <b>not</b> bold.'''
    return Method().mask(tokens, harder(rate) * _half * strength, vocabulary, rng)

method = Method(mask=my_mask)"""
SAME = ("model.safetensors", "tokenizer.json", ".bin", "heldout.csv", "eval.csv")


def page_of(path):
    return BeautifulSoup(Path(path).read_text("utf-8"), "html.parser")


def outputs(root):
    manifests = [read_manifest(path.parent) for path in root.rglob("0*/manifest.json")]
    return {
        (one.folder / name).relative_to(root): digest
        for one in manifests
        for name, digest in one.outputs.items()
        if name.endswith(SAME)
    }


def make_again(shell, report, source, empty):
    """Run all of a report's commands but pip's, in a folder that holds only the data."""
    shutil.copytree(source / "data", empty / "data")
    script = page_of(report).select_one(".commands").text
    assert script.count("\npip install ") == 1 and " torch==2.13.0 " in script
    shell(shlex.join(["bash", "-ec", f"pip() {{ :; }}; {script}"]), empty)


@pytest.fixture(scope="module")
def project(shell, tmp_path_factory):
    """Two runs on a user's text: a plain one, and one from an edited notebook and two profiles."""
    root = tmp_path_factory.mktemp("reproduce")
    shell("nawah init .", root)
    (root / "data").mkdir()
    shutil.copy(sample_corpora()["en"][0], root / "data/my text.jsonl")
    corpus = "--corpus 'en=data/my text.jsonl'"
    shell(f"nawah pretrain --profile smoke {corpus} --run-dir 'runs/a b' -p tasks '[]'", root)

    (root / "notebooks/mine.py").write_text(MODULE)
    book = nbformat.read(path := root / "notebooks/04_pretrain.ipynb", 4)
    for cell in book.cells:
        if cell.source.startswith("# Parameters"):
            for old, new in {"num_layers: int = 8": 1, "max_steps: int = 80": 2}.items():
                cell.source = cell.source.replace(old, f"{old.partition('=')[0]}= {new}")
            cell.source += "\nstrength: float = 1.5\n_half = 0.5"
        elif cell.source.startswith("method = Method()"):
            cell.source = METHOD
    nbformat.write(book, path)
    shell(f"nawah run 01 --profile smoke {corpus} --run-dir runs/mine -p vocab_size 400", root)
    shell("nawah run 04 --run-dir runs/mine -p tasks '[]' -p strength 1.25", root)
    shell("nawah report runs/mine 'runs/a b' -o comparison.html", root)
    return root


@pytest.mark.release
def test_a_comparison_of_an_edited_notebook_and_mixed_profiles(shell, project, tmp_path):
    make_again(shell, project / "comparison.html", project, tmp_path)
    assert len(made := outputs(project)) >= 12 and outputs(tmp_path) == made
    assert (tmp_path / "notebooks/mine.py").read_text() == MODULE
    assert (tmp_path / "runs/mine/comparison.html").is_file()


def test_losses_of_two_tokenizers_are_neither_drawn_nor_listed(opened, project):
    with opened(project / "comparison.html", PHONE) as page:
        verdict, differences = page.inner_text("#verdict"), page.inner_text("#settings")
        assert "Nothing is shown" in verdict and "different tokenizers" in verdict
        assert not page.locator("img").count() and "Held-out" not in page.inner_text("#metrics")
        assert "vocab_size is 400 in mine and" in differences and "input" not in differences
        assert "The function mask is the author's own in mine." in differences


def test_a_report_on_a_users_text_names_it_and_no_toy(opened, project):
    with opened(project / "runs/mine/report.html") as page:
        summary = page.inner_text("#summary")
        assert "own mask" in summary and "in English, from data/my text.jsonl." in summary
        assert "not set against a baseline" in summary
        for words in ("toy", "embedded sample", "model-written", "random weights", "train ticket"):
            assert words not in page.inner_text("main")
        assert page.locator("pre.source").all_inner_texts()[1] == MODULE
        corpus = read_manifest(project / "runs/mine/01_tokenizer").inputs["corpus en"]
        assert corpus["fingerprint"] in page.inner_text("#data")


def test_runs_on_the_same_text_get_a_verdict_and_a_scripts_method_is_shown(project, monkeypatch):
    def fewer(tokens, rate, vocabulary, rng):
        return Method().mask(tokens, rate / 2, vocabulary, rng)

    monkeypatch.chdir(project)
    first = read_manifest(project / "runs/a b/04_pretrain")
    shared = {
        "bins": {"en": "runs/a b/02_bins/en"},
        "tokenizer_dir": "runs/a b/01_tokenizer/tokenizer",
    }
    other = Path(f"{project}-script")
    run_pretraining(recorded_settings(first).replace(run_dir=other, **shared), Method(mask=fewer))
    page = page_of(write_report([first.folder.parent, other], other / "both.html"))
    assert (
        "than that of a b" in page.select_one("#verdict").text
        or "no difference from a b" in page.select_one("#verdict").text
    )
    assert (
        "nats a token" in page.select_one("#verdict").text and len(page.select("#curves img")) == 1
    )
    alone = page_of(write_report([other]))
    assert "def fewer(" in alone.select_one("pre.source").text
    *_, tokenizer, bins, warning, last = alone.select_one(".commands").text.splitlines()
    assert tokenizer.startswith("nawah run 01") and bins.startswith("nawah run 02")
    assert warning.startswith("# Made in a live notebook") and last.startswith("nawah run 04")


@pytest.mark.release
@pytest.mark.parametrize("study", ["sweep", "compare"])
def test_a_studys_commands_give_its_table(nawah, executions, study, tmp_path, monkeypatch):
    """No notebook is edited here, so each stage runs in this process, which saves minutes."""
    records = Path(sample_corpora()["en"][0]).read_bytes().splitlines()
    rows = [json.loads(line)["text"][:60] for line in records]
    task = [json.dumps({"text": text, "label": len(text.split()) % 2}) for text in rows]
    monkeypatch.delenv("NAWAH_ROOT", raising=False)

    def run(root, script):
        (root / "data").mkdir(parents=True)
        (root / "data/task.jsonl").write_text("\n".join(task))
        monkeypatch.chdir(root)
        for words in (shlex.split(line, comments=True) for line in script.splitlines()):
            if words and words[0] != "pip":
                assert words[0] == "nawah"
                nawah(*words[1:])
        return root / "outputs/smoke" / study

    tasks = "-p tasks data/task.jsonl -p task_options '{methods: [probe], seeds: 1}'"
    options = {"sweep": "04 --vary num_layers '[1, 2]' --seeds 1", "compare": tasks}[study]
    script = f"nawah init .\nnawah {study} {options} --profile smoke -p max_steps 2"
    first = run(tmp_path / "first", script)
    again = run(tmp_path / "again", page_of(first / "comparison.html").select_one(".commands").text)
    assert len(made := outputs(tmp_path / "first")) >= 8 and outputs(tmp_path / "again") == made
    assert (again / "summary.csv").read_text() == (first / "summary.csv").read_text()


@pytest.mark.parametrize(
    ("remote", "line"),
    [
        ("https://me:secret@example.org/a.git", "'nawah @ git+https://example.org/a.git@abc'"),
        ("/home/me/nawah", '"nawah @ git+$NAWAH_URL@"abc'),
    ],
)
def test_the_install_names_the_commit_and_nothing_private(project, monkeypatch, remote, line):
    said = {"rev-parse": "abc", "status": " M nawah_lib/cli.py", "remote": remote}
    monkeypatch.setattr(code, "checkout_git", lambda name, *_: said[name])
    manifest = read_manifest(project / "runs/mine/01_tokenizer")
    note, install, *_ = commands.script([replace(manifest, origin=code.library_origin())])
    assert install.startswith(f"pip install {line} torch==") and "this commit lacks" in note


def test_a_file_from_the_hubs_cache_is_listed_by_its_address():
    cached = "/home/me/.cache/huggingface/hub/models--owner--my-bert/snapshots/abc/tokenizer.json"
    assert as_source(cached) == "hf://owner/my-bert@abc/tokenizer.json"
    assert as_source("data/models--a/*.txt") == "data/models--a/*.txt"
