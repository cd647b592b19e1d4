"""JupyterLab, as `make lab` starts it, in a real browser."""

import json
import os
import re
import shlex
import signal
import subprocess
import time

import pytest

from nawah_lib.pipeline.executed import run_status
from nawah_lib.pipeline.project import init_project
from tests.pipeline.conftest import PROGRAMS, ROOT

PATIENCE_S = 300


@pytest.fixture
def lab(browser, tmp_path):
    """Serve a new project; yield its folder and the server's details."""
    root, runtime = tmp_path / "project", tmp_path / "runtime"
    init_project(root)
    options = [
        *("--no-browser", "--ip=127.0.0.1", "--port=0", f"--ServerApp.root_dir={root}"),
        # The page would otherwise ask the internet for news and updates.
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]
    command = ["make", "--old-file=setup", "lab", f"BIN={PROGRAMS}", f"ARGS={shlex.join(options)}"]
    environment = {
        **os.environ,
        "JUPYTER_RUNTIME_DIR": str(runtime),
        "JUPYTER_CONFIG_DIR": str(tmp_path / "config"),
    }
    log = tmp_path / "lab.log"
    with log.open("w") as output:
        server = subprocess.Popen(
            command, cwd=ROOT, env=environment, stdout=output, stderr=output, start_new_session=True
        )
    try:
        deadline = time.monotonic() + PATIENCE_S
        while "is running at" not in log.read_text():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        yield root, json.loads(next(runtime.glob("jpserver-*.json")).read_text())
    finally:
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGTERM)
        server.wait()


def test_run_all_cells_shows_the_figures(browser, lab):
    root, server = lab
    # Tall enough for the whole notebook, since JupyterLab draws only the cells in view.
    page = browser.new_page(viewport={"width": 1000, "height": 6000})
    page.set_default_timeout(PATIENCE_S * 1000)
    page.goto(f"{server['url']}lab/tree/notebooks/01_tokenizer.ipynb?token={server['token']}")
    page.get_by_text("| Idle").wait_for()
    page.get_by_role("menuitem", name="Run", exact=True).click()
    page.locator(".lm-Menu [data-command='runmenu:run-all']").click()
    error = page.locator(".jp-OutputArea-output[data-mime-type*='jupyter.error']")
    last = (
        page.locator(".jp-CodeCell")
        .last.locator(".jp-InputPrompt")
        .filter(has_text=re.compile(r"\d"))
    )
    last.or_(error).first.wait_for()
    assert error.all_inner_texts() == []
    figures = page.locator(".jp-OutputArea img")
    assert figures.count() > 0
    assert figures.evaluate_all("all => all.every(image => image.naturalWidth > 100)")
    assert run_status(root / "outputs/quick")[0].state == "done"
    page.screenshot(path=root / "lab.png")
    page.close()
