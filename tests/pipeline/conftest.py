import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from functools import cache
from importlib import metadata
from pathlib import Path

import nbformat
import pytest

from nawah_lib.pipeline import project as stages
from nawah_lib.pipeline.executed import write_executed
from nawah_lib.runs.machine import cores
from tests.pipeline import standins

ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = Path(sys.executable).parent
PHONE, DESKTOP = 360, 1280
_version = cache(metadata.version)


@pytest.fixture(autouse=True)
def quick_records(monkeypatch):
    """These tests finish hundreds of tiny stages, which would mostly read versions and sync."""
    monkeypatch.setattr(metadata, "version", _version)
    monkeypatch.setattr(os, "fsync", lambda _: None)


def standin_notebook(stage):
    """Write the notebook that a stand-in stage would have."""
    settings = stages.settings_class(stage)
    defaults = settings.model_construct().model_dump()
    lines = [f"{name}: object = {value!r}  # Help" for name, value in defaults.items()]
    work = f"""
import sys
from nawah_lib.pipeline import prepare, project as stages
from tests.pipeline import standins
stages.STAGES.clear()
stages.STAGES.update(standins.STAGES)
settings = standins.{settings.__name__}.from_notebook(globals())
prepare(settings)
print("kernel:", sys.executable)
_ = stages.entry_function({stage!r})(settings)
"""
    new = nbformat.v4
    cells = [
        new.new_markdown_cell(f"# {stage}"),
        new.new_code_cell("\n".join(["# Parameters", *lines]), metadata={"tags": ["parameters"]}),
        new.new_code_cell(work),
    ]
    kernel = {"name": "python3", "language": "python", "display_name": "Python 3"}
    return new.new_notebook(cells=cells, metadata={"kernelspec": kernel})


def edit_parameters(stage, add):
    """Add lines to the parameters cell of a notebook in the current project."""
    path = f"notebooks/{stage}.ipynb"
    notebook = nbformat.read(path, as_version=4)
    cell = next(cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", []))
    cell.source += f"\n{add}"
    nbformat.write(notebook, path)
    return len(cell.source.splitlines())


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A project of stand-in stages, which is also the current folder."""
    root = tmp_path / "my {project} $HOME"
    (root / "notebooks").mkdir(parents=True)
    real = dict(stages.STAGES)
    stages.STAGES.clear()
    stages.STAGES.update(standins.STAGES)
    for stage in stages.STAGES:
        nbformat.write(standin_notebook(stage), root / "notebooks" / f"{stage}.ipynb")
    for profile in ("quick", "small"):
        (root / "params" / profile).mkdir(parents=True)
    (root / "params/small/01_tokenizer.yaml").write_text("vocab_size: 2\n")
    monkeypatch.chdir(root)
    monkeypatch.delenv("NAWAH_ROOT", raising=False)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.setattr("nawah_lib.pipeline.runner.cores", lambda: 1)  # So all run in this process
    yield root
    stages.STAGES.clear()
    stages.STAGES.update(real)


@pytest.fixture
def executions(monkeypatch):
    """Call each stage's entry in place of a kernel, and list the notebooks so executed."""
    executed = []

    def execute(settings):
        executed.append(settings.stage[:2])
        stages.entry_function(settings.stage)(settings)
        kind = "bench" if getattr(settings, "bench", 0) else "finished"
        notebook = nbformat.read(stages.notebook_path(settings.stage), as_version=4)
        write_executed(settings.folder, kind, notebook)

    monkeypatch.setattr("nawah_lib.pipeline.kernel.execute", execute)
    monkeypatch.setattr("nawah_lib.pipeline.runner.cores", lambda: 1)  # So all run in this process
    return executed


@pytest.fixture
def built():
    """Return the stages computed in a run since the last call."""

    def since(run_dir="outputs/quick"):
        log = Path(run_dir) / "built.log"
        found = log.read_text().split() if log.exists() else []
        log.unlink(missing_ok=True)
        return found

    return since


@pytest.fixture(scope="session")
def shell():
    """Run a command line as someone with this environment active would; it must succeed."""

    def run(command, cwd, programs=PROGRAMS, **options):
        environment = {**os.environ, "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
        for name in ("NAWAH_ROOT", "PYTHONPATH"):
            environment.pop(name, None)
        done = subprocess.run(
            command, shell=True, cwd=cwd, env=environment, capture_output=True, text=True, **options
        )
        assert done.returncode == 0, f"{command}\n{done.stdout}\n{done.stderr}"
        return done

    return run


@pytest.fixture(scope="session")
def browser():
    """The system's Chromium, driven by Playwright."""
    names = ("chromium", "chromium-browser", "google-chrome")
    if not (program := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("needs chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=program)
        yield chromium
        chromium.close()


@pytest.fixture
def opened(browser):
    """Open a report offline, and check what holds for every one."""

    @contextmanager
    def open_report(path, width=DESKTOP):
        context = browser.new_context(viewport={"width": width, "height": 800}, offline=True)
        page = context.new_page()
        asked, complaints = [], []
        page.on("request", lambda request: asked.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.goto(Path(path).absolute().as_uri())
        yield page
        assert len([url for url in asked if not url.startswith("data:")]) == 1 and not complaints
        assert page.evaluate("[...document.images].every(image => image.naturalWidth && image.alt)")
        page.evaluate("document.querySelectorAll('details').forEach(one => one.open = true)")
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        context.close()

    return open_report


def check_figure(figure, width):
    """A figure is whole on the screen, a click enlarges it, and a visible button closes it."""
    image, close = figure.locator("img"), figure.get_by_text("Close", exact=True)
    image.scroll_into_view_if_needed()
    before = image.bounding_box()
    assert before["x"] >= 0 and 300 <= before["x"] + before["width"] <= width
    assert not close.is_visible()
    image.click(position={"x": 9, "y": 9})
    assert image.bounding_box()["width"] == max(image.evaluate("one => one.naturalWidth"), width)
    figure.locator(".picture").evaluate("one => one.scrollTo(9999, 9999)")
    button = close.bounding_box()
    assert button["x"] + button["width"] <= width and button["y"] >= 0 and button["height"] >= 44
    close.click()
    assert image.bounding_box()["width"] == before["width"] and not close.is_visible()


@pytest.fixture(scope="session")
def smoke(shell, tmp_path_factory):
    """A new project in which every real notebook has run on the smoke profile."""
    root = tmp_path_factory.mktemp("smoke") / "my project"
    shell("nawah init 'my project'", root.parent)
    done = shell("nawah run --profile smoke", root)
    assert done.stdout.splitlines()[-1] == "Report: outputs/smoke/report.html"
    assert done.stdout.count("starts in the background") == (2 if cores() > 1 else 0)
    return root
