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
from tests.pipeline.standins import Words, list_words

pytestmark = [pytest.mark.release, pytest.mark.usefixtures("project")]


def test_the_kernel_is_this_interpreter_whatever_specs_exist(nawah, tmp_path, monkeypatch):
    spec = tmp_path / "jupyter/kernels/python3/kernel.json"
    spec.parent.mkdir(parents=True)
    spec.write_text(json.dumps({"argv": ["false"], "display_name": "Other", "language": "python"}))
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path / "jupyter"))
    text = 'نص "quoted" \\n {braces}\nsecond line'
    printed = nawah("run", "06", "-p", "label", text, "--run-dir", "a {run}")
    assert f"kernel: {sys.executable}" in printed
    assert Path("a {run}/06_lora_probe/text.txt").read_text() == text
    assert [path.name for path in Path("a {run}/executed").glob("0*")] == ["06_lora_probe.ipynb"]


def test_a_failed_notebook_gives_one_message_and_a_report_of_what_finished(nawah):
    list_words(Words())
    printed = nawah("run", "06", "-p", "fault", "mistake", status=1)
    assert printed.count("too short") == 1
    assert printed.splitlines()[-2:] == [
        "Report of what finished: outputs/quick/report.html",
        "nawah: error: 06_lora_probe failed: text: too short. Give a longer one.",
    ]
    report = Path("outputs/quick/report.html").read_text()
    assert 'id="01_tokenizer"' in report and "failed" in report and "too short" not in report
    nawah("report", "outputs/quick", "--with-examples")
    assert "too short" in Path("outputs/quick/report.html").read_text()
    assert "its last attempt failed: text: too short" in nawah("status")


@pytest.mark.parametrize(
    ("fault", "message"),
    [("bug", "KeyError: 'a bug' (the traceback is in outputs/"), ("death", "its kernel died")],
)
def test_a_crash_is_one_message_too(nawah, fault, message):
    assert message in nawah("run", "06", "-p", "fault", fault, status=1).splitlines()[-1]


def add_cell(source, stage="06_lora_probe"):
    path = f"notebooks/{stage}.ipynb"
    notebook = nbformat.read(path, as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(source))
    nbformat.write(notebook, path)


AWAIT_06 = """
import os, time
deadline = time.monotonic() + 60
while not os.path.exists("06 began"):
    assert time.monotonic() < deadline
    time.sleep(0.05)
"""


def test_a_later_notebook_runs_beside_the_first_and_prints_in_its_turn(nawah, monkeypatch):
    monkeypatch.setattr("nawah_lib.pipeline.runner.cores", lambda: 2)
    add_cell(AWAIT_06, "01_tokenizer")
    add_cell("open('06 began', 'x').close(); print('Said by 06')")
    printed = nawah("run", "-p", "label", "mine")
    assert printed.index("04_pretrain took") < printed.index("[4/4]") < printed.index("Said by 06")
    assert Path("outputs/quick/06_lora_probe/text.txt").read_text() == "mine"


def test_a_timed_notebook_waits_for_the_background(nawah, monkeypatch):
    monkeypatch.setattr("nawah_lib.pipeline.runner.cores", lambda: 2)
    add_cell("import time; time.sleep(3)")
    add_cell("open('outputs/quick/executed/06_lora_probe.ipynb').close()", "04_pretrain")
    assert "in the background" in nawah("run", "01", "04", "06", "-p", "bench", 1)


def test_a_failure_stops_the_background_and_one_there_is_reported_in_its_turn(nawah, monkeypatch):
    monkeypatch.setattr("nawah_lib.pipeline.runner.cores", lambda: 2)
    printed = nawah("run", "01", "06", "-p", "fault", "mistake", status=1)
    assert printed.count("too short") == 1 and "01_tokenizer took" in printed
    add_cell(f"{AWAIT_06}\n1 / 0", "01_tokenizer")
    add_cell("import time; open('06 began', 'x').close(); time.sleep(600)")
    before = psutil.Process().children(recursive=True)
    assert "ZeroDivision" in nawah("run", "01", "06", "--force", "--forget", "fault", status=1)
    assert psutil.Process().children(recursive=True) == before and "running" not in nawah("status")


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
SAVED, RESUMES = (
    "Stopped at step 75, which is saved.",
    "The same command resumes from what is saved.",
)


@pytest.mark.parametrize(
    ("arguments", "seconds", "signals", "line"),
    [
        # Longer than the five seconds that Jupyter gives a kernel to shut down
        (NAWAH, 6, {"begun": signal.SIGTERM}, SAVED),
        (PAPERMILL, 0, {"begun": signal.SIGINT}, SAVED),
        (NAWAH, 600, {"begun": signal.SIGINT, "saving": signal.SIGINT}, RESUMES),
        (NAWAH, 600, {"": signal.SIGINT}, RESUMES),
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


def test_a_users_parameters_reach_the_kernel_and_no_credentials_are_kept(nawah):
    edit_parameters("06_lora_probe", add="weight: float = 0.5\nbetas = (0.9, 0.95)")
    add_cell("print('seen:', weight, settings.weight, settings.betas, len(label), label)")
    add_cell("raise OSError(label)")
    address = "https://me:hunter2@example.org/a?token=hunter2"
    printed = nawah("run", "06", "-p", "weight", "1e-3", "-p", "label", address, status=1)
    assert f"seen: 0.001 0.001 (0.9, 0.95) {len(address)}" in printed and "hunter2" not in printed
    recorded = read_manifest(Path("outputs/quick/06_lora_probe")).settings
    assert recorded["user_parameters"] == {"weight": 0.001, "betas": [0.9, 0.95]}
    files = [path for path in Path("outputs").rglob("*") if path.is_file()]
    assert sum(path.suffix == ".ipynb" for path in files) == 1
    assert [path.name for path in files if b"hunter2" in path.read_bytes()] == ["text.txt"]
