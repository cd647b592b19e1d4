"""The pages: of one run, of several side by side, and of a sweep."""

import json
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
from markupsafe import Markup

from nawah_lib.pipeline.executed import run_status
from nawah_lib.pipeline.report import cells, commands, comparison, findings
from nawah_lib.runs.csvfile import write_csv
from nawah_lib.runs.display import PAGE_START, duration, table_html, text_html
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.figures import png_bytes
from nawah_lib.runs.file_sets import publishing, publishing_file
from nawah_lib.runs.files import portable
from nawah_lib.runs.manifest import is_sample, makers
from nawah_lib.runs.settings import flat_settings

if TYPE_CHECKING:
    import pandas as pd

    from nawah_lib.pipeline.study import Study

_PERCENT = re.compile(r"^(Share of|Vocabulary kept) |(accuracy|F1): ")  # In a figure's name


def write_report(
    run_dirs: Sequence[Path], output: Path | None = None, *, notebooks: bool = True, about: str = ""
) -> Path:
    """Write one run's report or several runs' comparison, and return its path.

    Without `notebooks` it shows none of the examples from the corpus. `about` is the author's own
    paragraph. A file in the way is set aside, unless it is an earlier report and unchanged.
    """
    single = len(run_dirs) == 1
    output = output or run_dirs[0] / ("report.html" if single else "comparison.html")
    if output.is_dir():
        raise InputError(f"{output}: is a folder. Name a file, such as {output / 'report.html'}.")
    folders = _labelled(run_dirs)
    runs = {label: run_status(folder) for label, folder in folders.items()}
    made = [stage.manifest for stages in runs.values() for stage in stages if stage.manifest]
    values: dict[str, Any] = {"runs": runs, "made": made, "about": about}
    if single:
        html = _render("run.html", **values, notebooks=notebooks)
    else:
        verdict, study = comparison.verdict(runs)
        last = shlex.join(["nawah", "report", *map(portable, folders.values())])
        html = _render("comparison.html", **values, verdict=verdict, png=_plot(study), last=last)
    with publishing_file(output, durable=False) as partial:
        partial.write_text(html, encoding="utf-8", errors="replace")
    return output


def write_study(study: "Study", last: str = "", **tables: "pd.DataFrame") -> None:
    """Write runs.csv, summary.csv, comparison.png and .html, and a CSV for each of `tables`.

    `last` is the command that judges the runs once they are there, if a command does.
    """
    from nawah_lib.pipeline.study import SUMMARY

    shown = {"Each arm": study.summary[SUMMARY], "Each run": study.runs}
    page = _render(
        "study.html",
        runs={arm: run_status(own[0].folder.parent) for arm, own in study.results.items() if own},
        made=[result for own in study.results.values() for result in own],
        about="",
        verdict=study.verdict.splitlines(),
        png=(png := _plot(study)),
        last=last,
        tables={name: Markup(table_html(one.round(3), None)) for name, one in shown.items()},
    )
    with publishing(study.folder, "comparison") as out:
        for name, table in {"runs": study.runs, "summary": study.summary, **tables}.items():
            write_csv(out / f"{name}.csv", table)
        if png:
            (out / "comparison.png").write_bytes(png)
        (out / "comparison.html").write_text(page, encoding="utf-8", errors="replace")


def _plot(study: "Study | None") -> bytes:
    return png_bytes(study.plot()) if study and study.summary.in_verdict.any() else b""


def _labelled(run_dirs: Sequence[Path]) -> dict[str, Path]:
    """Name each run by as few of its path's last parts as tell them apart."""
    folders = [folder.resolve() for folder in run_dirs]
    for depth in range(1, max(len(folder.parts) for folder in folders) + 1):
        labelled = {Path(*folder.parts[-depth:]).as_posix(): folder for folder in folders}
        if len(labelled) == len(folders):
            return labelled
    twice = next(folder for folder in folders if folders.count(folder) > 1)
    raise InputError(f"{twice}: is named twice. Name different runs to compare them.")


def _render(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    filters: dict[str, Any] = {
        "figure": as_figure,
        "setting": as_setting,
        "duration": duration,
        "caveats": lambda manifest: [*findings.caveats(manifest)],
        "portable": portable,
        "source": as_source,
        "fingerprints": lambda inputs: [(name, one["fingerprint"]) for name, one in inputs.items()],
        "text": lambda text: Markup(text_html(text)),
    }
    modules = {"cells": cells, "commands": commands, "comparison": comparison, "findings": findings}
    environment.filters |= filters
    environment.globals |= modules
    environment.globals |= {one.__name__: one for one in (flat_settings, is_sample, makers)}
    return environment.get_template(template).render(values, page_start=PAGE_START)


def as_source(pattern: str) -> str:
    """Give a file in the Hub's cache its address, which others can use and names no home folder."""
    if cached := re.fullmatch(r".*/models--([^/]+)/snapshots/(.+)", pattern):
        return f"hf://{cached[1].replace('--', '/')}@{cached[2]}"
    return pattern


def as_figure(value: Any, name: str = "") -> str:
    """Write a headline figure as the sentences do: scores and shares in percent."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        return as_setting(value)
    if isinstance(value, int) or abs(value) >= 1000:
        return f"{value:,.0f}"
    if _PERCENT.search(name):
        return f"{value:.1%}"
    return f"{value:.{2 if abs(value) >= 1 else 3}f}"


def as_setting(value: Any) -> str:
    """Write a value in full, as `-p` would take it."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
