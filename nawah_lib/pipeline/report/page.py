"""The pages: of a run, of several side by side or a sweep, and of any executed notebook."""

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nawah_lib.pipeline.executed import Status, executed_path, read_executed, run_status
from nawah_lib.pipeline.project import STAGES
from nawah_lib.pipeline.report import commands, findings, sharing
from nawah_lib.runs.code import current_code
from nawah_lib.runs.csvfile import write_csv
from nawah_lib.runs.display import PAGE_START, duration, listed, table_html, text_html
from nawah_lib.runs.errors import InputError, warn
from nawah_lib.runs.figures import language_name, png_bytes
from nawah_lib.runs.fingerprint import fingerprint_file, fingerprint_value
from nawah_lib.runs.manifest import MANIFEST_NAME, Manifest, is_sample, makers
from nawah_lib.runs.privacy import public
from nawah_lib.runs.publish import is_intact, publishing, publishing_file

if TYPE_CHECKING:
    import jinja2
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
    with_code: bool = False,
) -> Path:
    """Write the page of one run, of several or of one executed notebook, and return its path.

    Only `with_examples` does it quote the user's corpus, and only `with_code` more of a notebook's
    code than its functions. `about` is the author's own paragraph. A file in the way is set aside,
    unless it is an earlier report and unchanged.
    """
    if len(run_dirs) == 1 and (path := Path(run_dirs[0])).is_file():
        output = Path(output or path.with_suffix(".html"))
        with publishing_file(output, inputs=[path], durable=False) as partial:
            _write(partial, "notebook", about=about, **_notebook(path, with_examples, with_code))
        return output
    if with_code:
        raise InputError("--with-code is for a notebook. Name one, such as one in executed/.")
    folders = _labelled(run_dirs)
    name = "report.html" if len(folders) == 1 else "comparison.html"
    output = Path(output or Path(run_dirs[0], name))
    runs = {label: run_status(folder) for label, folder in folders.items()}
    options = {"about": about, "notebooks": notebooks, "with_examples": with_examples}
    # Rendering would be most of a run that has nothing to do.
    key = fingerprint_value([options, current_code(), [*runs], [*map(_state, runs.values())]])
    if is_intact(output.parent, output.name) and key.encode() in output.read_bytes():
        return output
    records = [one.folder / MANIFEST_NAME for stages in runs.values() for one in stages]
    with publishing_file(output, inputs=records, durable=False) as partial:
        if len(runs) > 1:
            last = shlex.join(["nawah", "report", *public(list(folders.values()))])
            options |= _comparison(runs, _judged(runs), last)
        _write(partial, "comparison" if len(runs) > 1 else "run", runs, key=key, **options)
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
    values["made"] = [one for own in study.results.values() for one in own]
    with publishing(study.folder, "comparison") as out:
        for name, table in {"runs": study.runs, "summary": study.summary, **tables}.items():
            write_csv(out / f"{name}.csv", table.map(public))
        if values["png"]:
            (out / "comparison.png").write_bytes(values["png"])
        _write(out / "comparison.html", "comparison", runs, **values)


def _notebook(path: Path, with_examples: bool, with_code: bool) -> dict[str, Any]:
    """Return what the page of an executed notebook shows."""
    import nbformat

    try:
        nbformat.validate(notebook := nbformat.read(path, as_version=4))
    except (ValueError, AttributeError, nbformat.ValidationError) as error:
        raise InputError(
            f"{path}: is not a notebook ({error!s:.60}). Name an .ipynb file, or a run's folder."
        ) from None
    if not any(cell.get("outputs") for cell in notebook.cells):
        raise InputError(f"{path}: has no outputs. Run its cells, and save it.")
    if withheld := not with_examples and sharing.may_quote(notebook):
        warn(f"{path} may quote your corpus, so its outputs are shown only --with-examples.")
    shown = sharing.own_cells(notebook, not withheld, with_code)
    return {"title": path.stem, "shown": shown, "withheld": withheld}


def _labelled(run_dirs: Sequence[Path]) -> dict[str, Path]:
    """Name each run by its folder, or by its path if two folders have one name."""
    folders = [Path(folder).resolve() for folder in run_dirs]
    for folder in folders:
        if folders.count(folder) > 1:
            raise InputError(f"{folder}: is named twice. Name different runs to compare them.")
        if not any((folder / name).is_dir() for name in (*STAGES, "executed")):
            problem = "holds no stage's results" if folder.exists() else "no such folder or file"
            raise InputError(
                f"{folder}: {problem}. Name runs' folders, such as outputs/quick, or one notebook."
            )
    for labels in ([folder.name for folder in folders], public(folders)):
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
    from nawah_lib.pipeline.report import differences

    stages: dict[str, dict[str, Manifest]] = {stage: {} for stage in STAGES}
    for label, own in runs.items():
        made = [one.manifest for one in own if one.manifest]
        for manifest in [*sharing.with_makers(made), *made]:  # The run's own come last, and win.
            stages[manifest.stage][label] = manifest
    told = {one.folder for found in stages.values() for one in found.values()}
    # A stage that is missing, or that all runs share, has nothing to compare.
    shared = [s for s, f in stages.items() if len({m.folder for m in f.values()}) < min(2, len(f))]
    stages = {stage: found for stage, found in stages.items() if found and stage not in shared}
    png = png_bytes(study.plot()) if study and study.summary.in_verdict.any() else b""
    values = {"differences": differences, "stages": stages, "told": told}
    return values | {"study": study, "last": last, "png": png}


@cache
def environment() -> "jinja2.Environment":
    """Return the templates of the pages, with the functions that they call."""
    import jinja2

    from nawah_lib.pipeline.report import cells

    found = jinja2.Environment(
        loader=jinja2.FileSystemLoader(findings.TEMPLATES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    found.filters |= {"figure": _as_figure, "setting": _as_setting, "source": _as_source}
    found.filters |= {"duration": duration, "public": public, "text": text_html}
    found.filters |= {"listed": listed, "language": language_name}
    found.filters["table"] = lambda table: table_html(table.map(public).round(3), None)
    found.globals |= {
        one.__name__.rpartition(".")[2]: one
        for one in (cells, commands, findings, sharing, is_sample, makers, read_executed)
    }
    found.globals |= {"start": PAGE_START, "with_examples": False, "about": "", "key": ""}
    return found


def _write(path: Path, template: str, runs: Runs | None = None, **values: Any) -> None:
    made = [one.manifest for stages in (runs or {}).values() for one in stages if one.manifest]
    page = environment().get_template(f"{template}.html").render({"made": made} | values, runs=runs)
    path.write_text(page, encoding="utf-8", errors="replace")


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
