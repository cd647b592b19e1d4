"""Stand-in notebooks in real kernels."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import psutil
import pytest

from nawah_lib.runs.manifest import read_manifest
from tests.pipeline.conftest import ROOT, edit_parameters

pytestmark = pytest.mark.usefixtures("project")


def test_the_kernel_is_this_interpreter_whatever_specs_exist(nawah, tmp_path, monkeypatch):
    spec = tmp_path / "jupyter/kernels/python3/kernel.json"
    spec.parent.mkdir(parents=True)
    spec.write_text(json.dumps({"argv": ["false"], "display_name": "Other", "language": "python"}))
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path / "jupyter"))
    text = 'نص "quoted" \\n {braces}\nsecond line'
    printed = nawah("run", "06", "-p", "text", text, "--run-dir", "a {run}")
    assert f"kernel: {sys.executable}" in printed
    assert Path("a {run}/06_lora_probe/text.txt").read_text() == text
    assert [path.name for path in Path("a {run}/executed").iterdir()] == ["06_lora_probe.ipynb"]


def test_a_failed_notebook_gives_one_message_and_a_report_of_what_finished(nawah):
    printed = nawah("run", "01", "06", "-p", "fault", "mistake", status=1)
    assert printed.count("too short") == 1
    assert printed.splitlines()[-2:] == [
        "Report of what finished: outputs/quick/report.html",
        "nawah: error: 06_lora_probe failed: text: too short. Give a longer one.",
    ]
    report = Path("outputs/quick/report.html").read_text()
    assert 'id="01_tokenizer"' in report and "too short" in report
    assert "its last attempt failed: text: too short" in nawah("status")


@pytest.mark.parametrize(
    ("fault", "message"),
    [("bug", "KeyError: 'a bug' (the traceback is in outputs/"), ("death", "its kernel died")],
)
def test_a_crash_is_one_message_too(nawah, fault, message):
    assert message in nawah("run", "06", "-p", "fault", fault, status=1).splitlines()[-1]


def test_a_users_parameters_reach_the_kernel_and_the_manifest(nawah):
    edit_parameters("06_lora_probe", add="weight: float = 0.5\nbetas = (0.9, 0.95)")
    add_cell("print('seen:', weight, settings.weight, settings.betas)")
    assert "seen: 0.001 0.001 (0.9, 0.95)" in nawah("run", "06", "-p", "weight", "1e-3")
    recorded = read_manifest(Path("outputs/quick/06_lora_probe")).settings
    assert recorded["user_parameters"] == {"weight": 0.001, "betas": [0.9, 0.95]}


def add_cell(source):
    path = "notebooks/06_lora_probe.ipynb"
    notebook = nbformat.read(path, as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(source))
    nbformat.write(notebook, path)


PROGRAM = f"""
import sys
sys.path.insert(0, {str(ROOT / "launcher")!r})
from nawah_lib import cli
from nawah_lib.pipeline import project
from tests.pipeline import standins
project.STAGES.update(standins.STAGES)
if sys.argv[1] == "run":
    sys.exit(cli.main())
import papermill_launcher
papermill_launcher.main()
"""
SLOW_TO_SAVE = """
import pathlib, time
from nawah_lib.runs.errors import Stopped
try:
    pathlib.Path("begun").touch()
    time.sleep(600)
except KeyboardInterrupt:
    pathlib.Path("saving").touch()
    time.sleep({seconds})
    raise Stopped("Stopped at step 75, which is saved.") from None
"""
NAWAH, PAPERMILL = ["run", "06"], ["notebooks/06_lora_probe.ipynb"]
SAVED, GOES_ON = (
    "Stopped at step 75, which is saved.",
    "The same command goes on from what is saved.",
)


@pytest.mark.parametrize(
    ("arguments", "seconds", "signals", "line"),
    [
        # Longer than the five seconds that Jupyter gives a kernel to shut down
        (NAWAH, 6, {"begun": signal.SIGTERM}, SAVED),
        (PAPERMILL, 0, {"begun": signal.SIGINT}, SAVED),
        (NAWAH, 600, {"begun": signal.SIGINT, "saving": signal.SIGINT}, GOES_ON),
        (NAWAH, 600, {"": signal.SIGINT}, GOES_ON),
    ],
    ids=["SIGTERM", "Ctrl-C under papermill", "Ctrl-C twice", "Ctrl-C as the kernel starts"],
)
def test_a_stopped_notebook_may_save_and_leaves_one_line_and_no_kernel(
    arguments, seconds, signals, line
):
    add_cell(SLOW_TO_SAVE.format(seconds=seconds))
    add_cell("open('went on', 'w')")
    process = psutil.Popen(
        [sys.executable, "-c", PROGRAM, *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )

    def kernels():
        return [one for one in process.children() if "ipykernel_launcher" in one.cmdline()]

    try:
        for marker, number in signals.items():
            while not (Path(marker).exists() and (started := kernels())):
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.05)
            time.sleep(1.2 if marker == "saving" else 0)
            os.killpg(process.pid, number)
        errors = process.communicate(timeout=120)[1].splitlines()
    finally:
        if process.poll() is None:
            process.kill()
    # papermill names its input and output first.
    errors = [one for one in errors if arguments is NAWAH or "otebook" not in one]
    assert process.returncode == 130 and len(errors) == 1 and errors[0].endswith(line), errors
    assert not started[0].is_running() and not Path("went on").exists()
