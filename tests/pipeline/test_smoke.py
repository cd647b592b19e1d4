"""Every real notebook, run once on the smoke profile by `nawah run`."""

import re
import shlex
import shutil

import pytest
from bs4 import BeautifulSoup

from nawah_lib.pipeline.executed import read_executed, run_status
from nawah_lib.pipeline.figures import redraw
from nawah_lib.pipeline.project import STAGES
from nawah_lib.pipeline.report.findings import RANDOM_WEIGHTS, SAMPLE
from nawah_lib.runs.figures import png_bytes
from nawah_lib.runs.manifest import read_manifest
from tests.pipeline.conftest import DESKTOP, PHONE

PROMISED = {
    "01_tokenizer": ["tokenizer/tokenizer.json", "dict.txt", "fertility.csv"],
    "02_bins": ["ar.bin", "ar.idx", "en.bin", "en.idx", "bins.csv"],
    "03_split": ["shards.csv"],
    "04_pretrain": ["model/model.safetensors", "train.csv", "eval.csv", "downstream.csv"],
    "05_ngram": ["ablation.csv", "collisions.csv"],
    "06_lora_probe": ["probe.csv", "train.csv", "adapter.gguf"],
    "07_tables": ["boundaries.csv"],
}


@pytest.mark.parametrize("stage", list(STAGES))
def test_a_notebook_leaves_its_outputs_and_shows_a_figure(smoke, stage):
    (status,) = (one for one in run_status(smoke / "outputs/smoke") if one.stage == stage)
    assert (status.state, status.reasons) == ("done", [])
    assert {*PROMISED[stage], "metrics.json"} <= status.manifest.outputs.keys()
    assert status.manifest.metrics["headline"]
    outputs = [
        one for cell in read_executed(status.folder)["cells"] for one in cell.get("outputs", [])
    ]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    # A warning of ours is one line; a library's names a source file.
    assert not [one for one in outputs if one.get("name") == "stderr" and ".py:" in one["text"]]


def test_a_second_run_starts_no_kernel_and_imports_nothing_heavy(smoke, shell):
    code = (
        "import sys; from nawah_lib.cli import main; main(['run', '--profile', 'smoke']); "
        "print(*sys.modules)"
    )
    *lines, modules = shell(f"python -c {shlex.quote(code)}", smoke).stdout.splitlines()
    assert sum(line.endswith("is up to date.") for line in lines) == len(STAGES)
    assert not {"torch", "transformers", "papermill", "pandas", "jinja2"} & set(modules.split())


def test_each_stage_answers_then_defines_its_terms_then_gives_its_numbers(smoke):
    page = BeautifulSoup((smoke / "outputs/smoke/report.html").read_text(), "html.parser")
    summary = page.select_one("#summary").text
    for stage in STAGES:
        parts = page.find(id=stage).select(".question, .answer, .terms, .numbers")
        assert [one["class"][0] for one in parts] == ["question", "answer", "terms", "numbers"]
        answer = parts[1].text.strip()
        assert re.fullmatch(r"(Yes|No|Inconclusive)(, in part)?: (?:(?!\. [A-Z]).)+\.", answer)
        assert answer in summary and not re.search("α|pre-token|nats", answer)
    assert "Before step 0" in page.find(id="04_pretrain").select("figcaption")[-1].text


@pytest.mark.release
@pytest.mark.parametrize("width", [DESKTOP, PHONE])
def test_the_report_shows_every_notebook(smoke, opened, width):
    with opened(smoke / "outputs/smoke/report.html", width) as page:
        summary = page.locator("#summary").inner_text()
        parameters = read_manifest(smoke / "outputs/smoke/04_pretrain").metrics["parameters"]
        for words in (f"a BERT of {parameters:,} parameters", "toy sample"):
            assert words in summary
        told = page.locator(".finding:has(.question):has(.answer):has(figcaption)")
        assert told.count() == told.filter(has_text=SAMPLE).count() == len(STAGES)
        assert told.filter(has_text=RANDOM_WEIGHTS).get_attribute("id") == "06_lora_probe"
        assert (
            page.locator("figure:has(figcaption:not(:empty))").count()
            == page.locator("img").count()
        )
        progress = r"(?<!on the) left\b(?! out)(,|$)|loss at step \d"
        assert not re.search(progress, page.inner_text("main"), re.M)
        assert page.locator("section.notebook:has(.code):has(img)").count() == len(STAGES)
        assert str(smoke.parent) not in page.content()
        assert page.locator("td > :dir(rtl)").count() > 0


@pytest.mark.release
def test_every_figure_is_drawn_again_from_its_tables_as_svg_and_pdf(smoke, nawah, tmp_path):
    run = shutil.copytree(smoke / "outputs/smoke", tmp_path / "run")
    assert len(saved := sorted(run.rglob("*.png"))) == 13
    assert [png.name for png in saved if png_bytes(redraw(png)) != png.read_bytes()] == []
    nawah("figures", run / "01_tokenizer")
    first = [(run / f"01_tokenizer/fertility.{kind}").read_bytes() for kind in ("svg", "pdf")]
    assert b"<svg" in first[0] and first[1].startswith(b"%PDF") and b"Type3" not in first[1]
    assert "set-aside" not in nawah(
        "figures", run / "01_tokenizer/fertility.png", "--format", "pdf"
    )
    assert (run / "01_tokenizer/fertility.pdf").read_bytes() == first[1]
    assert "no figure" in nawah("figures", tmp_path / "nowhere", status=1)
