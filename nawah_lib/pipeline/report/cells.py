"""An executed notebook, and a figure, as HTML that needs no script and no network."""

import base64
import json
import re
from collections.abc import Iterator
from itertools import filterfalse, groupby
from typing import Any

import mistune
from bs4 import BeautifulSoup
from markupsafe import Markup, escape
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer
from turbohtml.clean import Policy, Sanitizer

from nawah_lib.pipeline.executed import Notebook
from nawah_lib.pipeline.project import notebook_sources, template_root
from nawah_lib.runs.code import checkout_git
from nawah_lib.runs.display import direction, is_progress, text_html
from nawah_lib.runs.files import project_root
from nawah_lib.runs.privacy import public

LAB_ONLY = "not-in-report"  # The tag of a cell that speaks to whoever runs the notebook
_PNG = "data:image/png;base64,"
_SMALLEST = 0.6  # Of a figure's own size: its labels then have 10 pixels. It scrolls beyond that.
_FIGURE = Markup(
    '<figure><label><input type="checkbox" aria-label="Enlarge"><span class="picture">'
    '<img src="{address}" alt="{caption}" style="--width: {width}px; min-width: {least}px">'
    '</span></label><figcaption dir="auto">{caption}</figcaption></figure>'
)
# What an output may hold
_HEADINGS = [f"h{level}" for level in range(1, 7)]
_TAGS = {
    *("table", "caption", "thead", "tbody", "tfoot", "tr", "th", "td", *_HEADINGS),
    *("p", "div", "pre", "blockquote", "ul", "ol", "li", "dl", "dt", "dd", "br", "hr", "a", "img"),
    *("b", "i", "em", "strong", "u", "del", "ins", "code", "sub", "sup", "small"),
    *("span", "mark", "bdi", "bdo", "details", "summary"),
}
_ATTRIBUTES = {
    "*": {"dir", "lang", "title", "style", "colspan", "rowspan", "start"},
    "a": {"href"},
    "img": {"src", "alt"},
}
_STYLES = {"color", "background-color", "border-radius", "display", "margin", "padding"}
_STYLES |= {"white-space", "font-weight"}
# How these attributes must begin. A style may hold a colour's numbers, but no url(...).
_VALUES = {"href": "https?://", "src": "data:image/", "style": r"([^()]|\([\d\s.,%]*\))*$"}
_POLICY = Policy(
    tags=frozenset(_TAGS),
    attributes={tag: frozenset(names) for tag, names in _ATTRIBUTES.items()},
    css_properties=frozenset(_STYLES),
    url_schemes=frozenset({"http", "https", "data"}),
    attribute_filter=lambda _, name, text: text if re.match(_VALUES.get(name, ""), text) else None,
    remove_with_content=frozenset({"script", "style"}),
)
_FORMS = ("image/png", "image/jpeg", "image/svg+xml", "text/html", "text/markdown", "text/plain")
_UNSEEN = re.compile(r"\x1b\[[\d;]*[A-Za-z]|^.*\r(?=.)", re.MULTILINE)  # Colours; overwritten text
_markdown = mistune.create_markdown(escape=False, plugins=["table", "strikethrough"])


def figure_html(caption: str, image: bytes | str) -> Markup:
    """Return a PNG, or an image's data address, with its caption. A click enlarges it."""
    address = image if isinstance(image, str) else _PNG + base64.b64encode(image).decode()
    header = base64.b64decode(address[len(_PNG) :][:32]) if address.startswith(_PNG) else b""
    width = int.from_bytes(header[16:20])
    least = round(_SMALLEST * width)
    return _FIGURE.format(address=address, caption=caption, width=width, least=least)


def code_style() -> Markup:
    """Return the CSS that colours code."""
    return Markup("\n".join(HtmlFormatter().get_token_style_defs(".code")))


def notebook_html(notebook: Notebook, stage: str, with_examples: bool) -> Markup:
    """Return a stage's executed notebook as HTML, with its code folded away.

    No code is shown but Nawah's own, since any other may hold a key. What the user's own cells
    print may be their text, so it takes `with_examples`.
    """
    is_checkout = template_root() == project_root()  # Its packaged notebooks are the user's.
    stock, parts = notebook_sources(template_root() / "notebooks" / f"{stage}.ipynb"), []
    if is_checkout and (committed := checkout_git("show", f"HEAD:notebooks/{stage}.ipynb")):
        stock = ["".join(cell["source"]) for cell in json.loads(committed)["cells"]]
    for cell in notebook["cells"]:
        source = "".join(cell["source"])
        if LAB_ONLY in cell["metadata"].get("tags", []):
            continue
        if cell["cell_type"] == "markdown":
            parts.append(_cleaned(_markdown(source)))
        elif source in stock and not is_checkout:
            code = highlight(source, PythonLexer(), HtmlFormatter())
            parts.append(f'<details class="code"><summary>Code</summary>{code}</details>')
        if with_examples or source in stock:
            parts += _outputs(cell.get("outputs", []))
    return Markup("\n".join(parts))


def _outputs(outputs: list[dict[str, Any]]) -> Iterator[str]:
    for stream, group in groupby(outputs, key=lambda output: output.get("name")):
        if stream:  # A line may have arrived in pieces.
            yield _lines("".join(piece for one in group for piece in one["text"]), stream)
        else:
            yield from map(_displayed, group)


def _displayed(output: dict[str, Any]) -> str:
    """Return the richest form of a displayed value that needs no script."""
    forms = {kind: "".join(text) for kind, text in output.get("data", {}).items() if kind in _FORMS}
    kind = next((kind for kind in _FORMS if kind in forms), "")
    text = forms.get(kind, "")
    if kind.startswith("image/"):
        data = base64.b64encode(text.encode()).decode() if "svg" in kind else text
        caption = output["metadata"].get(kind, {}).get("alt", "Figure")
        return figure_html(public(caption), f"data:{kind};base64,{data}")
    if kind == "text/plain":
        return _lines(text)
    html = _cleaned(_markdown(text) if kind == "text/markdown" else text)
    return f'<div class="output_html">{html}</div>'


def _lines(text: str, stream: str = "stdout") -> str:
    """Return printed text without progress. Each line takes its own direction."""
    lines = filterfalse(is_progress, _UNSEEN.sub("", text).rstrip().split("\n"))
    html = "".join(text_html(public(line) or " ") for line in lines)
    return html and f'<div class="output_text output_{escape(stream)}"><pre>{html}</pre></div>'


def _cleaned(html: Any) -> str:
    """Return HTML that runs and loads nothing, holds no private path, and reads in its order."""
    soup = BeautifulSoup(Sanitizer(_POLICY).sanitize(html), "html.parser")
    for text in soup.find_all(string=lambda text: text and public(text) != text):
        text.replace_with(public(str(text)))
    for tag in soup.select("[href], [alt], [title]"):
        tag.attrs |= public({name: value for name, value in tag.attrs.items() if name != "src"})
    for image in soup.select("img:not([src])"):
        image.decompose()
    for cell in soup.find_all(["td", "th"]):
        if not cell.find(True) and direction(cell.get_text()) == "rtl":
            ordered = text_html(cell.contents[0].extract().get_text())
            cell.append(BeautifulSoup(ordered, "html.parser"))
    for block in soup.find_all(["p", "li", *_HEADINGS], dir=False):
        block["dir"] = direction(block.get_text())
    for heading in soup.find_all(_HEADINGS):
        heading.name = f"h{min(6, int(heading.name[1]) + 2)}"  # Under the report's own
    for table in soup.find_all("table"):
        table.wrap(soup.new_tag("div", attrs={"class": "scroll", "tabindex": "0"}))
    return str(soup)
