"""Fill the report's templates."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from nawah_lib.pipeline.executed import read_executed, run_status
from nawah_lib.pipeline.report import comparison, summary
from nawah_lib.pipeline.report.notebook import code_style, render_notebook
from nawah_lib.runs.display import duration
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import atomic_path


def write_report(
    run_dirs: Sequence[Path], output: Path | None = None, *, notebooks: bool = True
) -> Path:
    """Write one run's report or several runs' comparison, and return its path.

    Without `notebooks` it shows each stage's figures, and none of the examples from the corpus.
    """
    single = len(run_dirs) == 1
    output = output or run_dirs[0] / ("report.html" if single else "comparison.html")
    if output.is_dir():
        raise InputError(f"{output}: is a folder. Name a file, such as {output / 'report.html'}.")
    runs = {label: run_status(folder) for label, folder in _labelled(run_dirs).items()}
    page = _templates().get_template("run.html" if single else "comparison.html")
    html = page.render(runs=runs, notebooks=notebooks)
    with atomic_path(output, durable=False) as partial:
        partial.write_text(html, encoding="utf-8", errors="replace")
    return output


def _labelled(run_dirs: Sequence[Path]) -> dict[str, Path]:
    """Name each run by as few of its path's last parts as tell them apart."""
    folders = [folder.resolve() for folder in run_dirs]
    for depth in range(1, max(len(folder.parts) for folder in folders) + 1):
        labelled = {Path(*folder.parts[-depth:]).as_posix(): folder for folder in folders}
        if len(labelled) == len(folders):
            return labelled
    twice = next(folder for folder in folders if folders.count(folder) > 1)
    raise InputError(f"{twice}: is named twice. Name different runs to compare them.")


def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "figure": summary.as_figure,
        "setting": summary.as_setting,
        "duration": duration,
        "render": render_notebook,
    }
    functions: dict[str, Any] = {
        "summary": summary,
        "comparison": comparison,
        "read_executed": read_executed,
        "code_style": code_style,
    }
    environment.globals |= functions
    return environment
