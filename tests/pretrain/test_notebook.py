"""04's own cells in a real kernel, run as people run them in JupyterLab."""

import sys

import nbformat
import pytest
import torch
from jupyter_client import KernelManager

from nawah_lib import InputError, Method, run_pretraining
from nawah_lib.pipeline.project import notebook_path

OWN_MASK = """
def every_nth(tokens, rate, vocabulary, rng):
    picked = (np.arange(tokens.shape[1]) + rng.integers(stride)) % stride == 0
    return np.where(picked, vocabulary.specials.mask, tokens), np.where(picked, tokens, IGNORE)

method = Method(mask=every_nth)
"""
PAUSE = """
import os, time
from nawah_lib.pretrain import PretrainJob
def pausing(job, step, prepare=PretrainJob.prepare):
    if step == 74 and not os.path.exists({pressed!r}):
        print("Press Stop", flush=True)
        while not os.path.exists({pressed!r}):
            time.sleep(0.05)
    return prepare(job, step)
PretrainJob.prepare = pausing
"""


@pytest.fixture
def run_cell(tmp_path):
    """Run code in a kernel, and press Stop when it asks. Gives its text, figures and error."""
    manager = KernelManager()
    manager.kernel_spec.argv[0] = sys.executable
    manager.start_kernel()
    client = manager.client()

    def run(source):
        outputs = []

        def watch(message):
            outputs.append(message["content"])
            if "Press Stop" in outputs[-1].get("text", ""):
                manager.interrupt_kernel()
                (tmp_path / "pressed").touch()

        options = {"output_hook": watch, "timeout": 600, "stop_on_error": False}
        reply = client.execute_interactive(source, **options)["content"]
        figures = sum("image/png" in one.get("data", {}) for one in outputs)
        return "".join(one.get("text", "") for one in outputs), figures, reply.get("traceback", [])

    try:
        client.start_channels()
        client.wait_for_ready(120)
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def code_cells():
    notebook = nbformat.read(notebook_path("04_pretrain"), 4)
    return [cell.source for cell in notebook.cells if cell.cell_type == "code"]


def run_cells(settings, *edits, names=None):
    """Run 04's cells up to its run in this process, with pairs of old and new text."""
    names = {"__name__": "__main__"} if names is None else names
    for number, cell in enumerate(code_cells()):
        for old, new in edits:
            cell = cell.replace(old, new)
        exec(cell.replace("prepare(settings)", ""), names)
        if not number:
            names |= settings.model_dump(exclude_defaults=True)
        if "run_pretraining(" in cell:
            break
    return names


def test_the_unedited_step_is_the_default_and_an_edited_one_trains(tiny):
    tiny = tiny.replace(max_steps=2)
    default = run_pretraining(tiny)
    names = run_cells(tiny, ("(job, step):", "(job, step: int):\n    'A docstring'  # A comment"))
    assert names["result"] == default and not default.functions
    edit = ("parameters(), 1.0)", "parameters(), 1e-9)")
    with pytest.raises(InputError, match="function step"):
        run_cells(tiny, edit, names=names)
    with pytest.raises(InputError, match="did not finish"):
        exec(code_cells()[-3], names)
    edited = run_cells(tiny.replace(run_dir=f"{tiny.run_dir}-edited"), edit)["result"]
    weights = "model/model.safetensors"
    assert edited.outputs[weights] != default.outputs[weights] and "step" in edited.functions


def test_a_step_that_was_edited_after_it_was_passed_is_refused(tiny):
    names, cell = {"torch": torch}, next(c for c in code_cells() if "def train_" in c)
    exec(cell, names)
    method = Method(step=names["train_step"])
    exec(cell.replace("1.0", "0.5"), names)
    with pytest.raises(InputError, match="train_step was redefined"):
        run_pretraining(tiny, method)


@pytest.mark.parametrize("name", ["model", "mask", "loss", "optimizers"])
def test_a_bad_return_value_gets_the_runs_message_in_the_cell_that_shows_it(tiny, name):
    names, edit = {}, ("Method(step=train_step)", f"Method({name}=lambda *_: None)")
    with pytest.raises(InputError, match=f"Method's {name} must return"):
        run_cells(tiny, edit, names=names)
    assert "result" not in names


@pytest.mark.release
def test_stop_resume_and_try_a_second_learning_rate(tiny, tmp_path, run_cell):
    parameters, *cells = code_cells()
    training, curves = (
        next(cell for cell in cells if call in cell) for call in ("run_pretraining(", "plot_runs(")
    )
    small = tiny.replace(max_steps=200, save_steps=250, eval_steps=200, chunks_per_step=2)

    def set_parameters(**changes):
        values = small.model_dump(exclude_defaults=True) | changes
        lines = [f"{name}: object = {value!r}" for name, value in values.items()]
        assert not run_cell("\n".join([parameters, "stride: int = 3", *lines]))[2]
        succeed(cells[0])  # It reads the settings.

    def succeed(source):
        text, figures, error = run_cell(source)
        assert not error, "\n".join(error)
        return text, figures

    set_parameters()
    for cell in cells[1 : cells.index(training)]:
        succeed(OWN_MASK if cell.startswith("method = ") else cell)
    # Defined again in a cell of its own, the mask is not the one that `method` holds.
    succeed(OWN_MASK.replace("== 0", "== 1").partition("method =")[0])
    assert "redefined" in run_cell(training)[2][0]
    succeed(OWN_MASK)
    succeed(PAUSE.format(pressed=str(tmp_path / "pressed")))
    _, figures, (line,) = run_cell(training)
    assert figures and "did not finish" in run_cell(curves)[2][0]  # The curve so far stays.
    assert line.startswith("Stopped at step 75 of 200, and saved")
    assert "Resuming from step 75" in succeed(training)[0]
    assert succeed(curves)[1] == 1 and not succeed(cells[-1])[0]

    set_parameters(run_dir=str(tmp_path / "whole"))
    succeed(training)
    weights = "04_pretrain/model/model.safetensors"
    assert (tmp_path / "whole" / weights).read_bytes() == (tmp_path / "run" / weights).read_bytes()

    set_parameters(stride=4)
    assert "stride was 3 and is now 4" in run_cell(training)[2][0]
    # The cell's function, and the parameter that it names, reach another process too.
    set_parameters(learning_rate=0.0005, max_steps=4, nproc=2, force=True)
    assert "in 2 processes" in succeed(training)[0]
    assert succeed(curves)[1] == 2
    assert succeed("print(*runs.run.unique(), sep='; ')")[0].strip() == (
        "learning_rate 0.0005, max_steps 4; learning_rate 0.002, max_steps 200"
    )
