"""The report's page: each stage's figures and notebook, and how to get them again."""

import base64
import json
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
from markupsafe import Markup

from nawah_lib.pipeline.executed import Kind, Notebook, read_executed, run_status
from nawah_lib.pipeline.project import profile_settings
from nawah_lib.pipeline.report import comparison
from nawah_lib.runs.code import current_code
from nawah_lib.runs.display import direction, duration, text_html
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import atomic_path
from nawah_lib.runs.fingerprint import fingerprint_value
from nawah_lib.runs.manifest import Manifest
from nawah_lib.runs.publish import publishing_file
from nawah_lib.runs.settings import describe_changes, flat_settings

if TYPE_CHECKING:
    from nbconvert import HTMLExporter

# What an output may hold. nbconvert's own list lacks most of a table, and text's direction.
_HEADINGS = [f"h{level}" for level in range(1, 7)]
_TAGS = {
    *("table", "caption", "thead", "tbody", "tfoot", "tr", "th", "td", *_HEADINGS),
    *("p", "div", "pre", "blockquote", "ul", "ol", "li", "dl", "dt", "dd", "br", "hr", "a", "img"),
    *("b", "i", "em", "strong", "u", "del", "ins", "code", "sub", "sup", "small"),
    *("span", "mark", "bdi", "bdo", "details", "summary"),
}
_ATTRIBUTES = {
    "*": {"dir", "lang", "title", "style", "colspan", "rowspan", "start"},
    "span": {"class"},  # The colours of code
    "a": {"href"},
    "img": {"src", "alt"},
}
_STYLES = {"color", "background-color", "border-radius", "display", "margin", "padding"}
_STYLES |= {"white-space", "font-weight"}
# How these attributes must begin. A style may hold a colour's numbers, but no url(...).
_VALUES = {"href": "https?://", "src": "data:image/", "style": r"([^()]|\([\d\s.,%]*\))*$"}
_FORMATS = ["image/png", "image/jpeg", "image/svg+xml", "text/html", "text/markdown", "text/plain"]


def write_report(
    run_dirs: Sequence[Path], output: Path | None = None, *, notebooks: bool = True
) -> Path:
    """Write one run's report or several runs' comparison, and return its path.

    Without `notebooks` it shows each stage's figures, and none of the examples from the corpus.
    A file in the way is set aside, unless it is an earlier report and unchanged.
    """
    single = len(run_dirs) == 1
    output = output or run_dirs[0] / ("report.html" if single else "comparison.html")
    if output.is_dir():
        raise InputError(f"{output}: is a folder. Name a file, such as {output / 'report.html'}.")
    runs = {label: run_status(folder) for label, folder in _labelled(run_dirs).items()}
    page = templates().get_template("run.html" if single else "comparison.html")
    html = page.render(runs=runs, notebooks=notebooks)
    with publishing_file(output, durable=False) as partial:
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


def templates() -> jinja2.Environment:
    """Return the pages' templates, with the filters and functions that they use."""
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
        "address": image_address,
        "text": lambda text: Markup(text_html(text)),
    }
    functions: dict[str, Any] = {
        "comparison": comparison,
        "notebook_html": _notebook_html,
        **{one.__name__: one for one in (pictures, command, code_style, flat_settings)},
    }
    environment.filters |= filters
    environment.globals |= functions
    return environment


def as_figure(value: Any) -> str:
    """Write a measured value: numbers with four digits that count, or all of a whole one's."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        return as_setting(value)
    return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 1000 else f"{value:.4g}"


def as_setting(value: Any) -> str:
    """Write a value in full, as `-p` would take it."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def image_address(png: bytes) -> str:
    """Return a PNG as an address that holds it."""
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def pictures(manifest: Manifest) -> list[tuple[str, bytes]]:
    """Return the description and PNG of each of a stage's figures, the chief one first."""
    names = [name for name in manifest.outputs if name.endswith(".png") and "/" not in name]
    names.sort(key=lambda name: name != manifest.metrics.get("figure"))
    return [
        (f"{manifest.stage}: {path.stem.replace('_', ' ')}", path.read_bytes())
        for name in names
        if (path := manifest.folder / name).is_file()
    ]


def command(manifest: Manifest) -> str:
    """Return the command that builds a stage with its recorded settings."""
    profile = manifest.settings.get("profile", "quick")
    try:
        usual = profile_settings(manifest.stage, profile).parameters()
    except InputError:
        profile, usual = "quick", {}  # Another project's profile: every value is spelt out.
    words = ["nawah", "run", manifest.stage, "--profile", profile]
    for name, value in flat_settings(manifest.settings).items():
        if name != "profile" and describe_changes(usual, {name: value}):
            words += ["-p", name, json.dumps(value, ensure_ascii=False)]
    return shlex.join(words)


def code_style() -> Markup:
    """Return the CSS that colours code."""
    from pygments.formatters import HtmlFormatter

    return Markup("\n".join(HtmlFormatter().get_token_style_defs(".code")))


def _notebook_html(folder: Path, kind: Kind) -> Markup:
    """Return a stage's executed notebook as HTML, or nothing if it has none.

    The HTML is kept, since importing nbconvert would be most of a run that has nothing to do.
    """
    if not (notebook := read_executed(folder, kind)):
        return Markup()
    key = fingerprint_value([notebook, current_code()])
    kept = folder.parent / ".rendered" / f"{folder.name}.{kind}"
    with suppress(OSError, ValueError):
        found, _, html = kept.read_text(encoding="utf-8").partition("\n")
        if found == key + fingerprint_value(html):
            return Markup(html)
    html = render_notebook(notebook)
    # The run may be someone else's, and read-only.
    with suppress(OSError, ValueError), atomic_path(kept, durable=False) as partial:
        partial.write_text(f"{key}{fingerprint_value(html)}\n{html}", encoding="utf-8")
    return html


@cache
def _exporter() -> "HTMLExporter":
    from nbconvert import HTMLExporter
    from traitlets.config import Config
    from turbohtml.clean import Policy, Sanitizer

    policy = Policy(
        tags=frozenset(_TAGS),
        attributes={tag: frozenset(names) for tag, names in _ATTRIBUTES.items()},
        css_properties=frozenset(_STYLES),
        url_schemes=frozenset({"http", "https", "data"}),
        attribute_filter=lambda _, name, value: (
            value if re.match(_VALUES.get(name, ""), value) else None
        ),
        remove_with_content=frozenset({"script", "style"}),
    )
    sanitizer = Sanitizer(policy)
    # Jupyter's own search misses the templates where an environment borrows another's packages.
    installed = metadata.files("nbconvert") or ()
    bases = [Path(one.locate()).parents[1] for one in installed if one.match("basic/conf.json")]
    folders = [str(base.resolve()) for base in bases]
    return HTMLExporter(
        extra_template_basedirs=folders,
        extra_template_paths=folders,
        template_name="basic",
        sanitize_html=True,
        filters={"clean_html": lambda html: sanitizer.sanitize(str(html))},
        preprocessors=["nbconvert.preprocessors.CoalesceStreamsPreprocessor"],
        config=Config({"NbConvertBase": {"display_data_priority": _FORMATS}}),
        exclude_input_prompt=True,
        exclude_output_prompt=True,
        exclude_anchor_links=True,
        optimistic_validation=True,
    )


def render_notebook(notebook: Notebook) -> Markup:
    """Return a notebook as HTML that needs no script and no network, with its code folded away."""
    from bs4 import BeautifulSoup
    from nbformat.v4 import to_notebook

    def parsed(html: str) -> BeautifulSoup:
        return BeautifulSoup(html, "html.parser")

    soup = parsed(_exporter().from_notebook_node(to_notebook(notebook))[0])
    for tag in soup.find_all(id=True):
        del tag["id"]  # The notebooks of one page would repeat them.
    for image in soup.select("img:not([src])"):
        image.decompose()
    for code in soup.select("div.input"):
        code.name, code["class"] = "details", "code"
        code.insert(0, parsed("<summary>Code</summary>"))
    for text in soup.select(".output_text pre"):
        # Each line takes its own direction, since one output may hold both scripts.
        lines = text.get_text().rstrip().split("\n")
        text.replace_with(parsed(f"<pre>{''.join(text_html(line or ' ') for line in lines)}</pre>"))
    for cell in soup.find_all(["td", "th"]):
        if not cell.find(True) and direction(cell.get_text()) == "rtl":
            cell.append(parsed(text_html(cell.contents[0].extract().get_text())))
    for block in soup.find_all(["p", "li", *_HEADINGS], dir=False):
        block["dir"] = direction(block.get_text())
    for heading in soup.find_all(_HEADINGS[:-1]):
        heading.name = f"h{int(heading.name[1]) + 1}"  # The report has its own title.
    for table in soup.find_all("table"):
        table.wrap(soup.new_tag("div", attrs={"class": "scroll", "tabindex": "0"}))
    return Markup(soup)
