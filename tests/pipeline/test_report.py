"""Reports of stand-in runs, as Chromium shows them."""

import base64
import json
import shlex
from itertools import count, product
from pathlib import Path
from types import SimpleNamespace

import nbformat
import pandas as pd
import pytest
from bs4 import BeautifulSoup
from nbformat import v4

from nawah_lib.corpus.sample import sample_corpora
from nawah_lib.pipeline.executed import write_executed
from nawah_lib.pipeline.report import differences
from nawah_lib.runs import display
from nawah_lib.runs.display import table_html, tokens_html
from nawah_lib.runs.figures import new_figure, png_bytes
from nawah_lib.runs.manifest import read_manifest
from tests.pipeline.arabic import ORDERS, TOKEN_ORDER, TOKENS, drawn_order
from tests.pipeline.conftest import DESKTOP, PHONE, ROOT, check_figure, edit_parameters
from tests.pipeline.standins import Model, train

pytestmark = pytest.mark.usefixtures("project", "executions")

MARKUP = "<b id=injected>bold</b> <mask> &amp; <script>document.title='ran'</script>"
STOCK_CODE = next(
    cell.source
    for cell in nbformat.read(ROOT / "notebooks/06_lora_probe.ipynb", 4).cells
    if cell.cell_type == "code"
)
ARABIC = "ذهب الولد إلى المدرسة"


def report_of(nawah, outputs):
    cells = [
        v4.new_markdown_cell("# A title"),
        v4.new_code_cell(STOCK_CODE, outputs=outputs),
    ]
    write_executed(Path("outputs/quick/06_lora_probe"), "finished", v4.new_notebook(cells=cells))
    nawah("report", "outputs/quick")
    return Path("outputs/quick/report.html")


def html_output(html):
    return v4.new_output("display_data", {"text/html": html})


@pytest.fixture
def report(nawah):
    """The report of a run whose notebook shows awkward text in each kind of output."""
    nawah("run", "-p", "label", MARKUP)
    table = pd.DataFrame({"text": [MARKUP, f"{ARABIC}!"], **dict.fromkeys("abcdefghijklmn", 1.5)})
    png = base64.b64encode(png_bytes(new_figure(size=(1, 1))[0])).decode()
    outputs = [
        v4.new_output("stream", name="stdout", text=f"\x1b[1m{MARKUP}\x1b[0m\n{ARABIC}.\n"),
        v4.new_output("stream", name="stdout", text="x" * 500),
        html_output(table.to_html()),
        html_output(table_html(table.rename(columns={"a": MARKUP}))),
        html_output(tokens_html([MARKUP[:30]])),
        v4.new_output("display_data", {"text/markdown": f"{ARABIC}؟ {MARKUP}"}),
        v4.new_output("display_data", {"application/javascript": "f()", "text/plain": "plain"}),
        html_output("<!-- a/comment -->"),
        html_output('<p onclick="f()">kept</p><script>f()</script><img src="a.png">'),
        html_output('<a href="javascript:f()" style="background-color: url(a.png)">link</a>'),
        v4.new_output("display_data", {"image/png": png}, metadata={"image/png": {"alt": MARKUP}}),
    ]
    return report_of(nawah, outputs)


@pytest.mark.release
@pytest.mark.parametrize("width", [DESKTOP, PHONE])
def test_text_stays_text_and_nothing_runs_or_loads(opened, report, width):
    with opened(report, width) as page:
        assert page.title() == "Nawah run: quick"
        assert page.locator("script, #injected, [onclick], [href^=javascript]").count() == 0
        assert "a.png" not in report.read_text()
        notebook = page.locator("section.notebook").last
        assert notebook.inner_text().count(MARKUP) == 5
        assert notebook.locator("thead th", has_text=MARKUP).count() == 1
        assert notebook.locator("img").get_attribute("alt") == MARKUP
        assert MARKUP in page.locator("#reproduce").text_content()


@pytest.mark.release
def test_arabic_is_drawn_in_its_order(nawah, opened):
    table = pd.DataFrame({"text": [*ORDERS, TOKENS]})
    tokens = tokens_html(TOKENS, highlight=[piece == "<mask>" for piece in TOKENS])
    nawah("run", "06")
    outputs = [
        html_output(table_html(table)),
        html_output(table[:-1].to_html(index=False)),  # As pandas itself shows it
        v4.new_output("stream", name="stdout", text="\n".join(ORDERS)),
        html_output(tokens),
    ]
    orders = list(ORDERS.values())
    expected = [*orders, TOKEN_ORDER, *orders, *orders, TOKEN_ORDER]
    with opened(report_of(nawah, outputs)) as page:
        shown = page.locator(
            ".output_html td, .output_text pre > div, .output_html > div[dir]"
        ).all()
        assert [drawn_order(*pair) for pair in zip(shown, expected, strict=True)] == expected
        assert page.locator("mark").all_inner_texts() == ["<mask>"]
        colour = page.locator("mark").evaluate("e => getComputedStyle(e).backgroundColor")
        assert colour == "rgba(230, 159, 0, 0.55)"


@pytest.mark.release
def test_the_findings_come_first_and_code_is_folded(opened, report):
    with opened(report) as page:
        sections = page.locator("section").evaluate_all("all => all.map(one => one.id)")
        stages = ["01_tokenizer", "02_bins", "04_pretrain", "06_lora_probe"]
        assert sections == [*stages, "reproduce", *(f"{stage}-notebook" for stage in stages)]
        assert page.locator(".finding dd").last.inner_text() == str(len(MARKUP))
        code = page.locator(".code pre").last
        assert not code.is_visible()
        page.locator(".code summary").last.click()
        assert code.is_visible()
        manifest = read_manifest(report.parent / "04_pretrain")
        provenance = page.locator("#reproduce").text_content()
        assert manifest.inputs["counts"]["fingerprint"] in provenance
        assert manifest.versions["torch"] in provenance


def test_the_reports_commands_reproduce_the_run(nawah):
    Path("my text.txt").write_text("a b c")
    options = ("--corpus", "ar=my text.txt", "-p", "label", 'it\'s "no" \\ ب', "-p", "seed", 3)
    nawah("run", "--profile", "small", "--run-dir", "first", *options)
    page = BeautifulSoup(Path("first/report.html").read_text(), "html.parser")
    for line in page.select_one(".commands").text.splitlines():
        if line.startswith("nawah run"):
            nawah(*shlex.split(line)[1:], "--run-dir", "second")
    for folder in Path("first").glob("0*"):
        first, second = read_manifest(folder), read_manifest(Path("second", folder.name))
        assert (first.settings | {"profile": "quick"}, first.outputs) == (
            second.settings,
            second.outputs,
        )


def test_a_notebooks_outputs_stay_text_and_keep_no_script_or_request(report):
    page = BeautifulSoup(report.read_text(), "html.parser")
    assert not page.select("script, #injected, [onclick], [href^=javascript]")
    assert "a.png" not in str(page) and "\x1b" not in str(page) and "a/comment" not in page.text
    notebook = page.select("section.notebook")[-1]
    assert notebook.text.count(MARKUP) == 5 and notebook.img["alt"] == MARKUP


def test_a_report_can_leave_out_the_notebooks_and_marks_stale_stages(nawah, report):
    assert ARABIC in report.read_text()
    nawah("run", "01", "-p", "vocab_size", 1)
    nawah("report", "outputs/quick", "--no-notebooks", "-o", "public.html")
    page = Path("public.html").read_text()
    assert ARABIC not in page
    assert "02_bins is stale" in page


@pytest.mark.release
@pytest.mark.parametrize("width", [DESKTOP, PHONE])
def test_a_figure_is_whole_and_enlarges_and_closes(nawah, opened, width):
    nawah("run", "06")
    png = base64.b64encode(png_bytes(new_figure(size=(7, 3))[0])).decode()  # 840 pixels wide
    shown = v4.new_output("display_data", {"image/png": png}, metadata={"image/png": {"alt": "It"}})
    with opened(report_of(nawah, [shown]), width) as page:
        assert page.inner_text("figcaption") == "It"
        check_figure(page.locator("figure"), width)


def test_progress_is_left_out_and_results_are_not(nawah, capsys, monkeypatch):
    nawah("run", "06")
    monkeypatch.setattr(display, "time", SimpleNamespace(perf_counter=count(0, 100).__next__))
    for total, unit, note in product([None, 1, 4000], ["", "micro-batches"], ["", "loss 1.5"]):
        with display.Progress("Counting (it: ends)", total, unit) as progress:
            progress.advance(2000, note)
    progress = capsys.readouterr().out
    assert len(progress.splitlines()) == 24
    results = "correct: 3/4\n50 merges: 51 tokens\nArabic: 26,574 tokens in 156 documents"
    text = f"{progress}Held-out loss at step 1,000: Arabic 6.907\n{results}"
    page = report_of(nawah, [v4.new_output("stream", name="stdout", text=text)]).read_text()
    shown = BeautifulSoup(page, "html.parser").select(".output_text pre div")
    assert [line.text for line in shown] == results.splitlines()


def test_two_runs_that_have_read_each_other_get_a_report(nawah):
    nawah("run", "06", "--run-dir", "a")
    for run, other in ("ba", "ab"):
        printed = nawah(
            "run", "06", "--run-dir", run, "-p", "model", f"{other}/06_lora_probe/text.txt"
        )
    assert printed.endswith("Report: a/report.html\n")


def test_stages_that_were_not_asked_for_are_not_named(nawah):
    nawah("run", "01", "02")
    nawah("report", "outputs/quick", "--about", MARKUP)
    text = BeautifulSoup(Path("outputs/quick/report.html").read_text(), "html.parser").main.text
    assert MARKUP in text and "04_pretrain" not in text and "finished" not in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "no such folder"),
        (["outputs"], "holds no stage's results"),
        (["outputs/quick", "outputs/../outputs/quick"], "named twice"),
        (["outputs/quick", "-o", "outputs"], "outputs"),
    ],
)
def test_a_wrong_folder_is_one_message(nawah, arguments, message):
    nawah("run", "06")
    assert message in nawah("report", *arguments, status=1)
    assert Path("outputs/quick/06_lora_probe").is_dir()


def test_a_report_is_rendered_again_only_when_its_run_has_changed(nawah, monkeypatch):
    nawah("run", "06")
    report = report_of(nawah, [html_output("first")])
    first = report.read_text()
    with monkeypatch.context() as patch:
        patch.setattr("jinja2.Template.render", None)
        nawah("run", "06")
    report.write_text(first[:-50])
    nawah("run", "06")
    assert report.read_text() == first
    assert "anew" in report_of(nawah, [html_output("anew")]).read_text()


@pytest.mark.release
def test_two_runs_are_compared(opened, nawah, monkeypatch):
    drawn, plot = [], differences.plot_runs

    def spy(*tables, **options):
        figure = plot(*tables, **options)
        drawn.extend({x.get_label(): list(x.get_ydata()) for x in one.lines} for one in figure.axes)
        return figure

    monkeypatch.setattr(differences, "plot_runs", spy)
    nawah("run", "--run-dir", "a/run", "-p", "max_steps", 2)
    nawah("run", "04", "--run-dir", "b/run", "-p", "max_steps", 4)
    assert nawah("report", "a/run", "b/run") == "Report: a/run/comparison.html\n"
    assert drawn == [{"a/run": [9, 8.5], "b/run": [9, 8.75, 8.5, 8.25]}] * 2
    with opened("a/run/comparison.html", PHONE) as page:
        rows = page.locator(".differences tbody tr")
        assert [one.split() for one in rows.all_inner_texts()] == [
            ["max_steps", "Steps", "to", "train", "2", "4"]
        ]
        assert "Only a/run ran it." in page.inner_text("[id='06_lora_probe']")
        assert page.inner_text("#verdict .answer").startswith("Inconclusive: ")
        assert "not compared" in page.inner_text("#verdict")
        assert page.locator(".compared img").count() == 1


def test_the_users_text_is_quoted_only_with_examples(nawah):
    def shown():
        page = Path("outputs/quick/report.html").read_text()
        return [word for word in ("SECRETCORPUS", "SECRETPROMPT") if word in page]

    Path("mine.txt").write_text("SECRETCORPUS")
    corpora = ("--corpus", "ar=mine.txt", "--corpus", f"ar={sample_corpora()['ar'][0]}")
    nawah("run", *corpora, "-p", "text", "SECRETPROMPT")
    model = Path("outputs/quick/04_pretrain")  # It read the text only through 01 and 02.
    notebook = v4.new_notebook(cells=[v4.new_code_cell(outputs=[html_output("SECRETCORPUS")])])
    write_executed(model, "finished", notebook)
    nawah("run", "--with-examples")
    assert shown() == ["SECRETCORPUS", "SECRETPROMPT"]
    nawah("run")
    assert shown() == []
    nawah("run", "01", "02", "--forget", "corpus")  # The stale model's makers now read the sample.
    assert shown() == []
    nawah("run", "04", "--force")
    notebook.cells[0].source = "print(my_private_table)"  # A cell of the user's, on the sample
    write_executed(model, "finished", notebook)
    nawah("report", "outputs/quick")
    assert shown() == []


@pytest.mark.parametrize("version", [2, 3])
def test_a_report_shows_functions_and_no_cell_key_credential_or_outside_folder(
    nawah, tmp_path, version
):
    def my_loss():
        return "the function's body"

    outside = tmp_path / "home of me" / "corpus.txt"
    outside.parent.mkdir()
    outside.write_text("a b")
    edit_parameters("04_pretrain", add="wandb = 'hunter2'\nweight = 0.25")
    nawah("run", "01", "02", "--corpus", f"ar={outside}")
    folder = train(Model(user_parameters={"wandb": "hunter2", "weight": 0.25}), my_loss).folder
    address, cell = "https://me:hunter2@example.org/a?key=hunter2", "KEY = 'hunter2'\ndef f(): ..."
    record = json.loads((folder / "manifest.json").read_text())
    if version == 2:
        record |= {"format_version": 2, "sources": [["", cell]], "functions": {"loss": "abc"}}
        record["settings"] |= {"device": address, "user_parameters": {"wandb": "hunter2"}}
        record["settings"]["user_parameters"]["weight"] = 0.25
        (folder / "manifest.json").write_text(json.dumps(record))
    printed = v4.new_output("stream", name="stdout", text=f"Read '{outside}' and ADDRESS")
    write_executed(
        folder, "finished", v4.new_notebook(cells=[v4.new_code_cell(cell, outputs=[printed])])
    )
    kept = Path("outputs/quick/executed/04_pretrain.ipynb")
    kept.write_text(kept.read_text().replace("ADDRESS", address))  # As an earlier release kept it
    nawah("run", "04", "--run-dir", "other", "-p", "wandb", "another")
    nawah("report", "outputs/quick", "--with-examples")
    nawah("report", "outputs/quick", "other", "--with-examples")
    page, both = (
        Path(f"outputs/quick/{name}.html").read_text() for name in ("report", "comparison")
    )
    assert not [word for word in ("hunter2", "home of me", str(tmp_path)) if word in page + both]
    assert "example.org/a" in page and "corpus.txt" in page and "-p weight 0.25" in page
    assert ("def my_loss" in page) == (version == 3)


def test_any_executed_notebook_gets_a_page_with_its_functions_and_no_key(nawah, tmp_path):
    printed = f"Read {tmp_path}/home/a.txt and https://me:hunter2@example.org/a\n{MARKUP}"
    failure = v4.new_output("error", ename="KeyError", evalue="gone", traceback=[])
    cells = [
        v4.new_markdown_cell("# Mine"),
        v4.new_code_cell(
            "KEY = 'sesame'\n@cache\ndef my_loss(): ...\n"
            "class A:\n    key = 'sesame'\n    size = 2",
            outputs=[html_output("one")],
        ),
        v4.new_code_cell("%time f()", outputs=[v4.new_output("stream", text=printed), failure]),
        v4.new_markdown_cell("Left out", metadata={"tags": ["not-in-report"]}),
    ]
    nbformat.write(v4.new_notebook(cells=cells), "mine.ipynb")
    assert nawah("report", "mine.ipynb") == "Report: mine.html\n"
    page = BeautifulSoup(Path("mine.html").read_text(), "html.parser").main
    assert (page.h1.text, page.select_one(".output_html").text) == ("Mine", "one")
    assert [one.text for one in page.select(".code pre")] == [
        "@cache\ndef my_loss(): ...\n\n\nclass A:\n    key = …\n    size = 2\n"
    ]
    assert MARKUP in page.text and "KeyError: gone" in page.text and not page.script
    assert not [one for one in ("hunter2", "sesame", str(tmp_path), "Left") if one in str(page)]
    nawah("report", "mine.ipynb", "--with-code")
    assert "sesame" in Path("mine.html").read_text()


def test_a_notebook_that_read_the_users_corpus_shows_its_outputs_only_with_examples(nawah):
    def shown(*options):
        nawah("report", "mine.ipynb", *options)
        return "SECRETCORPUS" in Path("mine.html").read_text()

    text = "Writing to outputs/quick/02_bins (seed 1234).\nSECRETCORPUS"
    cell = v4.new_code_cell(outputs=[v4.new_output("stream", text=text)])
    nbformat.write(v4.new_notebook(cells=[cell]), "mine.ipynb")
    assert not shown()  # Nothing says what it read.
    nawah("run", "02")
    assert shown()
    Path("mine.txt").write_text("SECRETCORPUS")
    nawah("run", "01", "02", "--corpus", "ar=mine.txt")
    assert not shown() and shown("--with-examples")
    cell.outputs[0].text = "SECRETCORPUS"  # It prepared no stage, but was given a file.
    for value, is_shown in [("[]", True), ("['chats.jsonl']", False)]:
        given = v4.new_code_cell(f"train_data = {value}", metadata={"tags": ["parameters"]})
        nbformat.write(v4.new_notebook(cells=[given, cell]), "mine.ipynb")
        assert shown() is is_shown


def test_on_the_sample_our_cells_print_nothing_that_the_user_gave_them(nawah):
    def shown(*sources, **stamp):
        printing = v4.new_code_cell(outputs=[html_output("SECRETVALUE")])
        notebook = v4.new_notebook(cells=[*map(v4.new_code_cell, sources), printing])
        write_executed(Path("outputs/quick/01_tokenizer"), "finished", notebook, **stamp)
        nawah("report", "outputs/quick")
        return "SECRETVALUE" in Path("outputs/quick/report.html").read_text()

    nawah("run", "01")
    assert shown() and not shown("sentence = 'mine'")
    assert not shown(parameters={"hf_token": "SECRETVALUE"})
    assert "SECRETVALUE" not in Path("outputs/quick/executed/01_tokenizer.ipynb").read_text()
    edit_parameters("01_tokenizer", add="wandb = 'mine'")
    nawah("run", "01")
    assert not shown()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\xff\xfe", "is not a notebook"),
        (b"[]", "is not a notebook"),
        (
            b'{"nbformat": 4, "nbformat_minor": 4, "metadata": {}, "cells": [{}]}',
            "is not a notebook",
        ),
        (b'{"nbformat": 9}', "is not a notebook"),
        (b'{"nbformat": 4, "nbformat_minor": 4, "metadata": {}, "cells": []}', "has no outputs"),
    ],
)
def test_a_file_that_is_no_executed_notebook_is_one_message(nawah, content, message):
    Path("mine.ipynb").write_bytes(content)
    assert f"mine.ipynb: {message}" in nawah("report", "mine.ipynb", status=1)
    assert not Path("mine.html").exists()
