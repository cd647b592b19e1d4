"""Stand-in notebooks in real kernels."""

import json
import sys
from pathlib import Path

import pytest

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
