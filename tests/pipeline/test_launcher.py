"""The papermill launcher that `make setup` installs, on stand-in notebooks."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from nawah_lib.runs.manifest import read_manifest
from tests.pipeline.conftest import edit_parameters

pytestmark = pytest.mark.release
LAUNCHER = Path(__file__).resolve().parents[2] / "launcher"
ADDRESS = "https://me:hunter2@example.org/a?token=hunter2"


@pytest.fixture
def papermill(project):
    def run(*arguments, **options):
        code = f"import sys; sys.path.insert(0, {str(LAUNCHER)!r}); import papermill_launcher as p"
        command = [sys.executable, "-c", f"{code}; p.main()", *arguments]
        return subprocess.run(
            command, cwd=project / "notebooks", capture_output=True, text=True, **options
        )

    return run


def test_with_no_output_path_it_writes_under_outputs_even_when_input_is_piped(papermill, project):
    edit_parameters("04_pretrain", add="mine = ''")
    source = project / "notebooks/04_pretrain.ipynb"
    before = source.read_bytes()
    done = papermill("04_pretrain.ipynb", "-p", "bench", "20", "-p", "mine", ADDRESS, input="")
    assert done.returncode == 0 and "Timed 20 steps." in done.stdout
    assert source.read_bytes() == before and "WARNING" not in done.stderr
    (record,) = project.glob("outputs/papermill/04_pretrain-*.ipynb")
    assert "Timed 20 steps." in record.read_text()
    assert "example.org" in record.read_text() and "hunter2" not in record.read_text()


def test_a_misspelt_parameter_is_one_message_and_a_given_output_is_kept(papermill, project):
    done = papermill(
        "04_pretrain.ipynb", "mine.ipynb", "-p", "bnch", "20", stdin=subprocess.DEVNULL
    )
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert done.stderr.splitlines()[-1] == "Error: Unknown parameter 'bnch'. Did you mean 'bench'?"
    assert (project / "notebooks/mine.ipynb").is_file() and not (project / "outputs").exists()


def test_a_missing_notebook_is_one_message(papermill):
    keyboard, terminal = os.openpty()
    done = papermill("04.ipynb", stdin=terminal)
    os.close(terminal)
    os.close(keyboard)
    assert done.returncode == 1 and done.stderr.startswith("Error: 04.ipynb: no such notebook")


def test_values_are_read_as_nawah_run_reads_them(papermill, project):
    edit_parameters("01_tokenizer", add="label = 'a'\nweight: float = 1.0")
    (project / "text.txt").write_text("a b")
    (project / "mine.yaml").write_text("label: 010\nweight: 1e-4", encoding="utf-16")
    values = ["-p", "corpora", "{en: text.txt}", "-p", "text_key", "1.10", "-f", "../mine.yaml"]
    values += ["-y", "{vocab_size: 7, encoding: 1256}"]
    done = papermill("01_tokenizer.ipynb", *values, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr
    settings = read_manifest(project / "outputs/quick/01_tokenizer").settings
    assert (settings["corpora"], settings["text_key"]) == ({"en": ["text.txt"]}, "1.10")
    assert (settings["vocab_size"], settings["encoding"]) == (7, "1256")
    assert settings["user_parameters"] == {"label": "010", "weight": 1e-4}


def test_an_ambiguous_number_in_yaml_is_refused(papermill):
    done = papermill("01_tokenizer.ipynb", "-y", "seed: 010", stdin=subprocess.DEVNULL)
    assert done.returncode == 1 and done.stderr.startswith("Error: -y: 010 is ambiguous")
