"""The published site: as `python -m publish` builds it, and as the repository holds it."""

import json
import re
import shlex
from contextlib import chdir, contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from urllib.parse import urldefrag

import nbformat
import pytest

from nawah_lib import cli
from nawah_lib.pipeline.project import STAGES
from publish.__main__ import main
from publish.studies import read_studies
from tests.pipeline.conftest import DESKTOP, PHONE, ROOT, check_figure

STUDIES = """
[scores]
title = "Scores"
about = "On the sample."
question = "Does it beat <TF-IDF>?"
page = "outputs/smoke/04_pretrain/report.html"
figures."downstream.png" = "The scores"
commands = "nawah --help"

[run]
title = "The run"
about = "Every stage."
page = "outputs/sm*/report.html"
commands = "true"

[notebooks]
title = "Notebooks"
about = "With their outputs."
notebooks = "outputs/smoke"
commands = "true"
"""
# What is wrong with a page's layout and figures. A notebook may have figures of its own.
FAULTS = """() => [
    ...[...document.links, ...document.images].filter(one => {
        const box = one.getBoundingClientRect();
        return !box.width || box.left < 0 || box.right > innerWidth || one.naturalWidth === 0;
    }),
    ...[...document.images].filter(one => !one.src.startsWith("data:") && ![".csv", ".svg"].every(
        kind => one.closest("figure").querySelector(`figcaption a[href$="${kind}"]`))),
].map(one => one.outerHTML.slice(0, 200))"""
OPENS = """addresses => Promise.all(addresses.map(async address => {
    const answer = await fetch(address);
    if (address.endsWith(".svg")) await Object.assign(new Image(), {src: address}).decode();
    return answer.ok && (await answer.text()).length > 0;
}))"""


@pytest.fixture(scope="module")
def built(smoke, tmp_path_factory):
    """A repository whose outputs/published is the site of the smoke run."""
    root = tmp_path_factory.mktemp("site")
    for name in ("README.md", "publish"):
        (root / name).symlink_to(ROOT / name)
    (root / "studies.toml").write_text(STUDIES)
    with chdir(smoke):
        main(["--studies", str(root / "studies.toml"), "--out", str(root / "outputs/published")])
    return root


@contextmanager
def served(root):
    class Quiet(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=root)) as server:
        Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


def follow_every_link(browser, root, width):
    """Click through all pages from the index, open each file, and return all that was reached."""
    options = {"viewport": {"width": width, "height": 800}, "has_touch": width == PHONE}
    with served(root) as origin, browser.new_context(**options) as context:
        page, site = context.new_page(), f"{origin}outputs/published/"
        page.on("console", lambda message: complaints.append(message.text))
        pages, links, complaints, anchors = [f"{site}index.html"], set(), [], set()
        for address in pages:
            page.goto(address)
            assert page.evaluate(FAULTS) == [], address
            assert page.evaluate("document.documentElement.scrollWidth") <= width, address
            assert "/notebooks/" in address or not page.locator("img[src^=data]").count()
            if page.locator("figure").count():
                check_figure(page.locator("figure").first, width)
            ids = page.evaluate("[...document.querySelectorAll('[id]')].map(one => one.id)")
            anchors |= {address, *(f"{address}#{name}" for name in ids)}
            found = page.evaluate("[...document.links].map(one => one.href)")
            assert f"{site}index.html" in found, address
            links |= {link for link in found if link.startswith(origin)}
            for place, target in enumerate(urldefrag(link).url for link in found):
                if target.startswith(site) and target.endswith(".html") and target not in pages:
                    page.locator("a[href]").nth(place).click()
                    page.wait_for_url(found[place])
                    pages.append(target)
                    page.go_back()
        assert not complaints
        files = sorted(link for link in links if ".html" not in link)
        assert links - set(files) <= anchors
        page.goto(origin)  # The site's own pages may fetch nothing.
        assert [
            one for one, ok in zip(files, page.evaluate(OPENS, files), strict=True) if not ok
        ] == []
        return {link.removeprefix(site) for link in [*pages, *files]}


def check_site(browser, root, width, unshown=()):
    site = root / "outputs/published"
    reached = follow_every_link(browser, root, width)
    held = {str(one.relative_to(site)) for one in site.rglob("*.*")} - {*unshown}
    assert {one for one in held if one.endswith((".html", ".csv", ".svg", ".ipynb"))} <= reached
    assert {f"notebooks/{stage}.ipynb" for stage in STAGES} <= reached
    assert '04_pretrain/loss.svg"' in (site / "notebooks/04_pretrain.html").read_text("utf-8")
    for target in re.findall(r"\]\((?!http)([^)#]+)", (site / "README.md").read_text()):
        assert (site / target).is_file()


def test_every_link_of_a_new_site_leads_somewhere(browser, built):
    # These scores lie in a stage's folder, whose other figure their page does not show.
    check_site(browser, built, PHONE, unshown=["scores/loss.svg"])


@pytest.mark.release
@pytest.mark.parametrize("width", [DESKTOP, PHONE])
def test_every_link_of_the_published_site_leads_somewhere(browser, width):
    assert (ROOT / "outputs/published/index.html").is_file(), "Run: python -m publish"
    check_site(browser, ROOT, width)


def test_the_index_has_the_answers_and_the_notebooks_their_outputs(built, smoke):
    site = built / "outputs/published"
    index = (site / "README.md").read_text()
    words = re.findall(r"^  \*\*(\w+)", index, re.MULTILINE)
    assert len(words) > len(STAGES) and set(words) <= {"Yes", "No", "Inconclusive"}
    assert "Does it beat &lt;TF-IDF&gt;?" in (site / "index.html").read_text()
    for stage in STAGES:
        nbformat.validate(notebook := nbformat.read(site / f"notebooks/{stage}.ipynb", 4))
        assert "image/png" in json.dumps(notebook) and "papermill" not in notebook.metadata
    files = [one for one in site.rglob("*.*") if one.is_file()]
    assert not [one for one in files if bytes(smoke.parent) in one.read_bytes()]
    assert not {"examples", "errors", "fills", "samples", "predictions"} & {f.stem for f in files}


def test_a_study_that_fails_or_never_ran_is_named_and_leaves_the_site(tmp_path, capsys):
    def publish(*arguments, commands):
        Path("studies.toml").write_text(
            f'[a]\ntitle = "A"\nabout = ""\nquestion = "Is it?"\npage = "a/page.html"\n'
            f'commands = "{commands}"\n[b]\ntitle = ""\nabout = ""\ncommands = "cat data/b"'
        )
        try:
            main(["--studies", "studies.toml", *arguments])
        except SystemExit as stop:
            assert stop.code == 1
        return capsys.readouterr().err

    works = "mkdir a; echo '<p class=answer>Yes: it is.</p>' > a/page.html"
    with chdir(tmp_path):
        assert "add --fetch" in publish(commands=works)
        assert "There is no study 'c'" in publish("c", commands=works)
        assert "leaves out what has not finished: b" in publish("a", commands=works)
        assert "No study has finished" in publish("--pages", commands="other commands")
        assert "a failed. outputs/publish/a.log" in publish("a", commands="false; true")
        assert "**Yes:** it is." in Path("outputs/published/README.md").read_text()


def test_the_published_studies_commands_are_commands_of_nawah(monkeypatch):
    ran = []
    for module, name in [("runs", "run"), ("runs", "report"), ("evaluate", "evaluate")] + [
        ("experiments", one) for one in ("sweep", "compare")
    ]:
        monkeypatch.setattr(f"nawah_lib.commands.{module}.run_{name}", ran.append)
    text = "".join(one.commands for one in read_studies(ROOT / "publish/studies.toml").values())
    lines = re.findall(r"^nawah (.*)", text.replace("\\\n", ""), re.MULTILINE)
    for line in lines:
        cli.main(shlex.split(line))
    assert len(ran) == len(lines) > 5
