"""The one page: of a run, of several side by side, or of a sweep."""

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from markupsafe import Markup

from nawah_lib.pipeline.executed import Status, executed_path, read_executed, run_status
from nawah_lib.pipeline.project import STAGES
from nawah_lib.pipeline.report import commands, findings, sharing
from nawah_lib.runs.code import current_code
from nawah_lib.runs.csvfile import write_csv
from nawah_lib.runs.display import PAGE_START, duration, table_html, text_html
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.figures import png_bytes
from nawah_lib.runs.fingerprint import fingerprint_file, fingerprint_value
from nawah_lib.runs.manifest import MANIFEST_NAME, is_sample, makers
from nawah_lib.runs.privacy import public
from nawah_lib.runs.publish import publishing, publishing_file, written

if TYPE_CHECKING:
    import pandas as pd

    from nawah_lib.pipeline.study import Study

_MODEL = "04_pretrain"
_PERCENT = re.compile(r"^(Share of|Vocabulary kept) |(accuracy|F1): ")  # In a figure's name

Runs = Mapping[str, Sequence[Status]]
"""Each run's stages, by its label."""


def write_report(
    run_dirs: Sequence[Path],
    output: Path | None = None,
    *,
    notebooks: bool = True,
    about: str = "",
    with_examples: bool = False,
) -> Path:
    """Write one run's report or several runs' comparison, and return its path.

    Only `with_examples` does it quote the user's text. `about` is the author's own paragraph. A
    file in the way is set aside, unless it is an earlier report and unchanged.
    """
    folders = _labelled(run_dirs)
    name = "report.html" if len(folders) == 1 else "comparison.html"
    output = Path(output or Path(run_dirs[0], name))
    runs = {label: run_status(folder) for label, folder in folders.items()}
    options = {"about": about, "notebooks": notebooks, "with_examples": with_examples}
    # Rendering would be most of a run that has nothing to do.
    key = fingerprint_value([options, current_code(), [*runs], [*map(_state, runs.values())]])
    digest = written(output.parent, output.name).get(output.name) if output.is_file() else None
    if digest and digest == fingerprint_file(output) and key.encode() in output.read_bytes():
        return output
    records = [one.folder / MANIFEST_NAME for stages in runs.values() for one in stages]
    with publishing_file(output, inputs=records, durable=False) as partial:
        if len(runs) > 1:
            last = shlex.join(["nawah", "report", *public(list(folders.values()))])
            options |= _comparison(runs, _judged(runs), last)
        partial.write_text(_render(runs, key=key, **options), encoding="utf-8", errors="replace")
    return output


def write_study(
    study: "Study", last: str = "", *, alone: bool = False, **tables: "pd.DataFrame"
) -> None:
    """Publish runs.csv, summary.csv, comparison.png and .html, and a CSV for each of `tables`.

    `last` is the command that judges the runs once they are there, if a command does. With
    `alone` it makes them too, since they read a file that only it writes.
    """
    runs = {public(arm): run_status(m[0].folder.parent) for arm, m in study.results.items() if m}
    values: dict[str, Any] = {**_comparison(runs, study, last), "alone": alone}
    page = _render(runs, made=[one for own in study.results.values() for one in own], **values)
    with publishing(study.folder, "comparison") as out:
        for name, table in {"runs": study.runs, "summary": study.summary, **tables}.items():
            write_csv(out / f"{name}.csv", table.map(public))
        if values["png"]:
            (out / "comparison.png").write_bytes(values["png"])
        (out / "comparison.html").write_text(page, encoding="utf-8", errors="replace")


def _labelled(run_dirs: Sequence[Path]) -> dict[str, Path]:
    """Name each run by its path in the project, shortened as far as tells it from the others."""
    folders = [Path(folder).resolve() for folder in run_dirs]
    for folder in folders:
        if folders.count(folder) > 1:
            raise InputError(f"{folder}: is named twice. Name different runs to compare them.")
        if not any((folder / name).is_dir() for name in (*STAGES, "executed")):
            problem = "holds no stage's results" if folder.is_dir() else "no such folder"
            raise InputError(f"{folder}: {problem}. Name a run's folder, such as outputs/quick.")
    paths = [Path(public(folder)).parts for folder in folders]
    for depth in range(1, max(map(len, paths)) + 2):
        labels = ["/".join(parts[-depth:]) or "." for parts in paths]
        if len(set(labels)) == len(folders):
            return dict(zip(labels, folders, strict=True))
    return {f"{folder.name} ({number})": folder for number, folder in enumerate(folders, 1)}


def _state(stages: Sequence[Status]) -> list[Any]:
    """Return all that a run's part of a page is made from."""
    files = [one.folder / MANIFEST_NAME for one in stages]
    files += [executed_path(one.folder, kind) for one in stages for kind in ("finished", "bench")]
    notices = [[one.state, one.reasons, one.error, one.mark] for one in stages]
    return [notices, [path.is_file() and fingerprint_file(path) for path in files]]


def _judged(runs: Runs) -> "Study | None":
    """Set each run's pretrained model against the first, if two runs have one."""
    from nawah_lib.pipeline.study import Run, compare_runs

    models = [
        Run(label, one.manifest.settings["seed"], one.folder.parent, one.manifest)
        for label, stages in runs.items()
        for one in stages
        if one.stage == _MODEL and one.manifest
    ]
    return compare_runs(models, models[0].folder) if len(models) > 1 else None


def _comparison(runs: Runs, study: "Study | None", last: str) -> dict[str, Any]:
    """Return what the page of several runs has, and that of one has not."""
    from nawah_lib.comparison import SUMMARY
    from nawah_lib.pipeline.report import differences

    stages: dict[str, dict[str, Any]] = {stage: {} for stage in STAGES}
    for label, own in runs.items():
        for one in own:
            stages[one.stage] |= {label: one.manifest} if one.manifest else {}
    values = {"differences": differences, "last": last, "png": b"", "tables": {}}
    values["stages"] = {stage: found for stage, found in stages.items() if found}
    if not study:
        return values | {"verdict": ["Fewer than two of these runs have a pretrained model."]}
    if study.summary.in_verdict.any():
        values["png"] = png_bytes(study.plot())
    tables = {"Each arm": study.summary[SUMMARY], "Each run": study.runs} if values["png"] else {}
    values["tables"] = {
        n: Markup(table_html(t.map(public).round(3), None)) for n, t in tables.items()
    }
    return values | {"verdict": public(study.verdict.splitlines())}


def _render(runs: Runs, **values: Any) -> str:
    import jinja2

    from nawah_lib.pipeline.report import cells

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(findings.TEMPLATES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    filters: dict[str, Any] = {"figure": _as_figure, "setting": _as_setting, "source": _as_source}
    filters |= {"duration": duration, "public": public, "text": lambda t: Markup(text_html(t))}
    environment.filters |= filters
    environment.globals |= {
        one.__name__.rpartition(".")[2]: one
        for one in (cells, commands, findings, sharing, is_sample, makers, read_executed)
    }
    made = [one.manifest for stages in runs.values() for one in stages if one.manifest]
    usual = {
        "made": made,
        "verdict": [],
        "about": "",
        "with_examples": False,
        "last": "",
        "key": "",
    }
    return environment.get_template("page.html").render(usual | values, runs=runs, start=PAGE_START)


def _as_source(pattern: str) -> str:
    """Give a file in the Hub's cache its address, which others can use."""
    if cached := re.fullmatch(r".*/models--([^/]+)/snapshots/(.+)", pattern):
        return f"hf://{cached[1].replace('--', '/')}@{cached[2]}"
    return public(pattern)


def _as_figure(value: Any, name: str = "") -> str:
    """Write a headline figure as the sentences do: scores and shares in percent."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        return _as_setting(value)
    if isinstance(value, int) or abs(value) >= 1000:
        return f"{value:,.0f}"
    if _PERCENT.search(name):
        return f"{value:.1%}"
    return f"{value:.{2 if abs(value) >= 1 else 3}f}"


def _as_setting(value: Any) -> str:
    """Write a value in full, as `-p` would take it."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
