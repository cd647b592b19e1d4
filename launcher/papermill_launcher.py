"""papermill, except that the output notebook may be left out and what cells print is shown.

It also reads values as `nawah run` does, and lets a stopped notebook save.
papermill itself parses the arguments and does the work; `python -m papermill` is the stock one.
"""

import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import yaml
from papermill import cli
from papermill.exceptions import PapermillExecutionError

from nawah_lib.pipeline.kernel import execute_notebook
from nawah_lib.pipeline.project import notebook_defaults, read_params
from nawah_lib.runs.addresses import redact
from nawah_lib.runs.errors import InputError, Stopped
from nawah_lib.runs.files import project_root
from nawah_lib.runs.parameters import load_yaml

_stock = cli.papermill.callback
_stock_read = cli.read_yaml_file


def _default_output(notebook: str) -> str:
    folder = project_root() / "outputs" / "papermill"
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{Path(notebook).stem}-{time.strftime('%Y%m%d-%H%M%S')}.ipynb"
    return str(path).replace("{", "{{").replace("}", "}}")  # papermill formats its paths.


def _text_parameters(notebook: str) -> set[str]:
    with suppress(InputError, OSError):  # papermill takes notebooks that Nawah could not read.
        return {n for n, v in notebook_defaults(Path(notebook)).items() if isinstance(v, str)}
    return set()


def _read_params(texts: set[str], path: str) -> Any:
    return read_params(Path(path), texts) if Path(path).is_file() else _stock_read(path)


def _read_as_nawah_does(options: dict[str, Any]) -> None:
    """Keep text such as `1.10` as typed, in `-p`, `-f` and `-y`, and refuse ambiguous YAML."""
    texts = _text_parameters(options["notebook_path"] or "")
    cli.read_yaml_file = partial(_read_params, texts)
    try:
        values = [load_yaml(text, texts) for text in options["parameters_yaml"]]
    except yaml.YAMLError as error:
        sys.exit(f"Error: -y: {getattr(error, 'problem', error)}.")
    options["parameters_yaml"] = [yaml.safe_dump(one, sort_keys=False) for one in values]
    raw = [(n, text) for n, text in options["parameters"] if n in texts and text != "None"]
    options["parameters_raw"] = [*raw, *options["parameters_raw"]]


def _launch(**options: Any) -> None:
    notebook = options["notebook_path"]
    if not options["help_notebook"] and not options["output_path"]:
        # Stock papermill would stop here, or with piped input overwrite this very notebook.
        if notebook and Path(notebook).is_file():
            options["output_path"] = _default_output(notebook)
        elif notebook and sys.stdin.isatty():
            sys.exit(f"Error: {notebook}: no such notebook. Check the name and the folder.")
    if options["output_path"] not in ("", "-") and not options["log_output"]:
        options["stdout_file"] = options["stdout_file"] or sys.stdout
        options["stderr_file"] = options["stderr_file"] or sys.stderr
        # A bar that counts cells would garble the notebook's own lines of progress.
        options["progress_bar"] = bool(options["progress_bar"])
    _read_as_nawah_does(options)
    try:
        _stock(**options)
    except PapermillExecutionError as error:
        # A user's mistake comes with a message and no traceback.
        sys.exit(redact(error.traceback[0] if len(error.traceback) == 1 else str(error)))
    except InputError as error:
        sys.exit(f"Error: {error}")
    except Stopped as stop:
        print(stop, file=sys.stderr)
        sys.exit(130)


def main() -> None:
    """Run papermill's own command with the changed defaults."""
    cli.execute_notebook = execute_notebook
    cli.papermill.callback = _launch
    cli.papermill(prog_name="papermill")
