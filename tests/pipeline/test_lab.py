"""JupyterLab, as `make lab` starts it, in a real browser; and what people do in a live kernel."""

import json
import os
import shlex
import signal
import subprocess
import time

import nbformat
import pytest
from jupyter_client.manager import start_new_kernel

from nawah_lib.pipeline.executed import run_status
from nawah_lib.pipeline.project import init_project
from nawah_lib.runs.manifest import read_manifest
from tests.pipeline.arabic import ORDERS, TOKEN_ORDER, TOKENS, drawn_order
from tests.pipeline.conftest import PROGRAMS, ROOT, edit_parameters

pytestmark = pytest.mark.release

PATIENCE_S = 300
PRICES = "from $5 to $6"
ARABIC_CELL = f"""
import pandas as pd
from nawah_lib.runs.display import show_table
show_table(pd.DataFrame({{"mixed": {[*ORDERS, TOKENS, PRICES]!r}}}))
"""


@pytest.fixture
def lab(browser, tmp_path):
    """Serve a new project; yield its folder and the server's details."""
    root, runtime = tmp_path / "project", tmp_path / "runtime"
    init_project(root)
    # JupyterLab would draw only the cells in view, and when it gets round to them.
    preferences = tmp_path / "config/lab/user-settings/@jupyterlab/notebook-extension"
    preferences.mkdir(parents=True)
    (preferences / "tracker.jupyterlab-settings").write_text('{"windowingMode": "none"}')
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


def test_run_all_cells_shows_the_figures_and_arabic_in_its_order(browser, lab):
    root, server = lab
    notebook = nbformat.read(path := root / "notebooks/01_tokenizer.ipynb", as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(ARABIC_CELL))
    nbformat.write(notebook, path)
    page = browser.new_page(viewport={"width": 1000, "height": 2000})
    page.set_default_timeout(PATIENCE_S * 1000)
    page.goto(f"{server['url']}lab/tree/notebooks/01_tokenizer.ipynb?token={server['token']}")
    page.get_by_text("| Idle").wait_for()
    page.get_by_role("menuitem", name="Run", exact=True).click()
    page.locator(".lm-Menu [data-command='runmenu:run-all']").click()
    error = page.locator(".jp-OutputArea-output[data-mime-type*='jupyter.error']")
    table = page.locator("table", has_text=PRICES)  # The last cell's output
    table.or_(error).first.wait_for()
    assert error.all_inner_texts() == []
    page.wait_for_function(
        """() => {
            const figures = [...document.querySelectorAll(".jp-OutputArea img")];
            return figures.length > 0 && figures.every(image => image.naturalWidth > 100);
        }"""
    )
    assert run_status(root / "outputs/quick")[0].state == "done"
    *cells, prices = table.locator("td").all()
    orders = [*ORDERS.values(), TOKEN_ORDER]
    assert [drawn_order(*pair) for pair in zip(cells, orders, strict=True)] == orders
    assert prices.inner_text() == PRICES
    page.screenshot(path=root / "lab.png")
    page.close()


@pytest.fixture(scope="module")
def kernel():
    manager, client = start_new_kernel(startup_timeout=PATIENCE_S)
    yield client
    client.stop_channels()
    manager.shutdown_kernel(now=True)


@pytest.fixture
def run_cell(kernel, tmp_path, monkeypatch):
    """Run a cell in a new project, and return the lines of its error, if it has one."""
    init_project(tmp_path)
    monkeypatch.chdir(tmp_path)

    def run(source):
        reply = kernel.execute_interactive(source, timeout=PATIENCE_S, output_hook=lambda _: None)
        return reply["content"].get("traceback", [])

    assert not run(f"%reset -f\nimport os\nos.environ['NAWAH_ROOT'] = {str(tmp_path)!r}")
    return run


def code_cells(stage):
    notebook = nbformat.read(f"notebooks/{stage}.ipynb", as_version=4)
    return [cell.source for cell in notebook.cells if cell.cell_type == "code"]


TINY = """
profile = "smoke"
seq_len = 32
chunks_per_step = 4
hidden_size = 16
num_layers = 1
max_steps = 2
tasks = []
compile = False
"""


def test_arithmetic_in_01_and_a_changed_value_in_04_count(run_cell, tmp_path):
    (tmp_path / "params/smoke/01_tokenizer.yaml").unlink()
    edit_parameters("01_tokenizer", add="vocab_size = 2**9")
    parameters, *cells = code_cells("04_pretrain")
    last = next(n for n, cell in enumerate(cells) if "= run_pretraining(" in cell)
    parameters = "# My own heading\n" + parameters.partition("\n")[2] + TINY + "mine = 1\n"
    for cell in [parameters, *cells[: last + 1]]:
        assert run_cell(cell) == []
    run_dir = tmp_path / "outputs/quick"
    assert read_manifest(run_dir / "01_tokenizer").metrics["vocab_size"] == 512

    changed = f"{parameters}max_steps = 3\nmine = 2\n"
    assert run_cell(changed) == []
    (refusal,) = run_cell(cells[last])
    assert "max_steps was 2 and is now 3" in refusal and "mine was 1 and is now 2" in refusal
    for cell in (f"{changed}force = True", cells[0], cells[last]):
        assert run_cell(cell) == []
    result = read_manifest(run_dir / "04_pretrain")
    assert result.table("train").step.max() == 3
    assert result.settings["user_parameters"] == {"mine": 2}


def test_other_code_in_01s_parameters_is_one_line_in_04(run_cell):
    number = edit_parameters("01_tokenizer", add="vocab_size = int('512')")
    parameters, setup, *_ = code_cells("04_pretrain")
    assert run_cell(parameters) == []
    (line,) = run_cell(setup)
    assert f"01_tokenizer.ipynb, parameters cell: line {number}: `vocab_size = int(" in line


def test_a_run_cell_that_does_not_read_the_parameters_again_is_refused(run_cell):
    parameters, setup, *_ = code_cells("01_tokenizer")
    assert run_cell(parameters) == run_cell(setup) == []
    assert run_cell(f"{parameters}\nvocab_size = 512") == []
    (line,) = run_cell("build_tokenizer(settings)")
    assert "vocab_size was 2048 and is now 512. Run the cell that calls from_notebook" in line


def test_stop_in_a_stage_is_one_line(run_cell):
    parameters, setup, *_ = code_cells("01_tokenizer")
    assert run_cell(parameters) == run_cell(setup) == []
    stopped = """
import signal, time
from nawah_lib.runs.stage import open_stage
with open_stage(settings, {}):
    signal.raise_signal(signal.SIGINT)
    time.sleep(60)
"""
    assert run_cell(stopped) == ["Stopped 01_tokenizer. Run it again to resume from what is saved."]
