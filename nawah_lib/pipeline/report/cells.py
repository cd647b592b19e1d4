"""An executed notebook, and a figure, as HTML that needs no script and no network."""

import base64
import json
import re
from functools import cache
from importlib import metadata
from itertools import filterfalse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from markupsafe import Markup

from nawah_lib.pipeline.executed import Notebook
from nawah_lib.pipeline.project import template_root
from nawah_lib.runs.display import direction, is_progress, text_html
from nawah_lib.runs.files import project_root
from nawah_lib.runs.privacy import public

if TYPE_CHECKING:
    from nbconvert import HTMLExporter

LAB_ONLY = "not-in-report"  # The tag of a cell that speaks to whoever runs the notebook
_PNG = "data:image/png;base64,"
_SMALLEST = 0.6  # Of a figure's own size: its labels then have 10 pixels. It scrolls beyond that.
_FIGURE = Markup(
    '<figure><label><input type="checkbox" aria-label="Enlarge"><span class="picture">'
    '<img src="{address}" alt="{caption}" style="--width: {width}px; min-width: {least}px">'
    '</span></label><figcaption dir="auto">{caption}</figcaption></figure>'
)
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


def figure_html(caption: str, image: bytes | str) -> Markup:
    """Return a PNG, or an image's data address, with its caption. A click enlarges it."""
    address = image if isinstance(image, str) else _PNG + base64.b64encode(image).decode()
    header = base64.b64decode(address[len(_PNG) :][:32]) if address.startswith(_PNG) else b""
    width = int.from_bytes(header[16:20])
    least = round(_SMALLEST * width)
    return _FIGURE.format(address=address, caption=caption, width=width, least=least)


def code_style() -> Markup:
    """Return the CSS that colours code."""
    from pygments.formatters import HtmlFormatter

    return Markup("\n".join(HtmlFormatter().get_token_style_defs(".code")))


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


def _shared_cells(notebook: Notebook, stage: str) -> list[dict[str, Any]]:
    """Return the cells, with no code but Nawah's own: any other may hold a key."""
    packaged, stock = template_root() / "notebooks" / f"{stage}.ipynb", set()
    if template_root() != project_root():  # In a checkout, the packaged notebook is the user's.
        stock = {"".join(one["source"]) for one in json.loads(packaged.read_bytes())["cells"]}
    return [
        cell | {"source": ""}
        if cell["cell_type"] != "markdown" and "".join(cell["source"]) not in stock
        else cell
        for cell in notebook["cells"]
        if LAB_ONLY not in cell["metadata"].get("tags", [])
    ]


def notebook_html(notebook: Notebook, stage: str) -> Markup:
    """Return a stage's executed notebook as HTML, with its code folded away."""
    from bs4 import BeautifulSoup
    from nbformat.v4 import to_notebook

    def parsed(html: str) -> BeautifulSoup:
        return BeautifulSoup(html, "html.parser")

    cells = _shared_cells(notebook, stage)
    soup = parsed(_exporter().from_notebook_node(to_notebook(notebook | {"cells": cells}))[0])
    for text in soup.find_all(string=lambda text: text and public(text) != text):
        text.replace_with(public(str(text)))
    for link in soup.select("a[href]"):
        link["href"] = public(link["href"])
    for tag in soup.find_all(id=True):
        del tag["id"]  # The notebooks of one page would repeat them.
    for image in soup.select("img:not([src])"):
        image.decompose()
    for image in soup.select(".output img"):
        address, caption = str(image["src"]), public(str(image.get("alt", "")))
        image.replace_with(parsed(figure_html(caption, address)))
    for code in soup.select("div.input"):
        if code.get_text().strip():
            code.name, code["class"] = "details", "code"
            code.insert(0, parsed("<summary>Code</summary>"))
        else:
            code.decompose()
    for output in soup.select(".output_text pre"):
        # Each line takes its own direction, since one output may hold both scripts.
        lines = filterfalse(is_progress, output.get_text().rstrip().split("\n"))
        html = "".join(text_html(line or " ") for line in lines)
        output.replace_with(parsed(html and f"<pre>{html}</pre>"))
    for cell in soup.find_all(["td", "th"]):
        if not cell.find(True) and direction(cell.get_text()) == "rtl":
            cell.append(parsed(text_html(cell.contents[0].extract().get_text())))
    for block in soup.find_all(["p", "li", *_HEADINGS], dir=False):
        block["dir"] = direction(block.get_text())
    for heading in soup.find_all(_HEADINGS):
        heading.name = f"h{min(6, int(heading.name[1]) + 2)}"  # Under the report's own
    for table in soup.find_all("table"):
        table.wrap(soup.new_tag("div", attrs={"class": "scroll", "tabindex": "0"}))
    return Markup(soup)
