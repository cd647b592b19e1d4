"""A report's commands make the same bytes in an empty folder; and its words on real stages."""

import json
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from bs4 import BeautifulSoup

from nawah_lib import build_bins, build_tokenizer
from nawah_lib.corpus.sample import sample_corpora
from nawah_lib.pipeline import profile_settings
from nawah_lib.pipeline.report.findings import figures
from nawah_lib.runs.manifest import read_manifest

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


@pytest.fixture
def run_script(nawah, executions, monkeypatch):
    """Run commands, but for pip's, in a new folder that holds the data. No kernel is started."""
    records = Path(sample_corpora()["en"][0]).read_bytes().splitlines()
    rows = [json.loads(line)["text"][:60] for line in records]
    task = [json.dumps({"text": text, "label": len(text.split()) % 2}) for text in rows]
    monkeypatch.delenv("NAWAH_ROOT", raising=False)

    def run(root, script):
        (root / "data").mkdir(parents=True)
        (root / "data/task.jsonl").write_text("\n".join(task))
        shutil.copy(sample_corpora()["en"][0], root / "data/my text.jsonl")
        monkeypatch.chdir(root)
        for words in (shlex.split(line, comments=True) for line in script.splitlines()):
            if words and words[0] != "pip":
                assert words[0] == "nawah"
                nawah(*words[1:])

    return run


@pytest.mark.release
@pytest.mark.parametrize("study", ["sweep", "compare"])
def test_a_studys_commands_give_its_table(run_script, study, tmp_path):
    tasks = "-p tasks data/task.jsonl -p task_options '{methods: [probe], seeds: 1}'"
    options = {"sweep": "04 --vary num_layers '[1, 2]'", "compare": tasks}[study]
    options += " --seeds 1 --profile smoke -p max_steps 2"
    run_script(tmp_path / "a", f"nawah init .\nnawah {study} {options}")
    [first] = tmp_path.glob(f"a/outputs/smoke/{study}/*_vs_*")
    run_script(tmp_path / "b", page_of(first / "comparison.html").select_one(".commands").text)
    assert len(made := outputs(tmp_path / "a")) >= 8 and outputs(tmp_path / "b") == made
    [again] = tmp_path.glob(f"b/outputs/smoke/{study}/*_vs_*")
    assert (again / "summary.csv").read_text() == (first / "summary.csv").read_text()


@pytest.mark.release
def test_a_report_names_the_users_text_and_losses_of_two_tokenizers_are_not_shown(
    run_script, tmp_path
):
    run = "nawah run 01 04 --profile smoke --corpus 'en=data/my text.jsonl' -p tasks '[]'"
    script = f"nawah init .\n{run} --run-dir a\n{run} --run-dir b -p vocab_size 400"
    run_script(tmp_path, f"{script}\nnawah report b a")
    page = page_of("a/report.html")
    summary = page.select_one("#summary").text
    assert "from data/my text.jsonl." in summary and "not scored on a labelled task" in summary
    assert not [words for words in ("toy", "model-written") if words in page.main.text]
    corpus = read_manifest(tmp_path / "a/01_tokenizer").inputs["corpus en"]
    assert corpus["fingerprint"] in page.select_one("#data").text
    both = page_of("b/comparison.html")
    assert "different tokenizers" in both.select_one("#verdict").text and not both.select("img")
    assert not [table for table in both.select("table.runs") if "Held-out" in table.text]
    assert [one.text for one in both.select(".differences td")] == ["", "400", "1024"]


@pytest.mark.parametrize(
    ("origin", "line"),
    [
        (
            {"url": "https://me:secret@example.org/a.git"},
            "'nawah @ git+https://example.org/a.git@abc'",
        ),
        ({"url": ""}, '"nawah @ git+$NAWAH_URL@"abc'),
    ],
)
def test_the_install_names_the_commit_and_nothing_private(project, executions, nawah, origin, line):
    nawah("run", "06")
    path = Path("outputs/quick/06_lora_probe/manifest.json")
    record = json.loads(path.read_text()) | {"origin": {"commit": "abc", **origin}}
    cached = "/home/me/.cache/huggingface/hub/models--a--b/snapshots/123/c.gguf"
    record["inputs"]["model"] |= {"patterns": [cached], "files": 1}
    path.write_text(json.dumps(record))
    nawah("report", "outputs/quick")
    page = page_of("outputs/quick/report.html")
    assert f"pip install {line} " in page.select_one(".commands").text
    assert "hf://a/b@123/c.gguf" in page.select_one("#data").text and "/home/me" not in str(page)


def test_01_and_02_keep_a_users_text_when_they_are_run_again_without_it(run_script, tmp_path):
    run = "nawah run 01 02 --profile smoke"
    run_script(tmp_path, f"nawah init .\n{run} --corpus 'en=data/my text.jsonl'\n{run}")
    made = outputs(tmp_path)
    assert {path.name for path in made} == {"tokenizer.json", "en.bin"}
    build_tokenizer(profile_settings("01_tokenizer", "smoke"))
    build_bins(profile_settings("02_bins", "smoke"))
    assert outputs(tmp_path) == made


def test_a_figure_of_an_earlier_release_loses_the_paths_in_its_legend(run_script, tmp_path):
    run_script(tmp_path, "nawah init .\nnawah run 01 --profile smoke")
    made = read_manifest(tmp_path / "outputs/smoke/01_tokenizer")
    (made.folder / "fertility.png").write_bytes(b"/home/me/other")
    older = replace(made, settings=made.settings | {"controls": ["/home/me/other"]})
    [(_, png)] = figures(older, with_examples=False)
    assert png.startswith(b"\x89PNG")
