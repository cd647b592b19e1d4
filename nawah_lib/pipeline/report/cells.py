"""An executed notebook, and a figure, as HTML that needs no script and no network."""

import base64
import re
from collections.abc import Iterable, Iterator
from itertools import filterfalse, groupby
from typing import Any

import mistune
from bs4 import BeautifulSoup
from markupsafe import Markup, escape
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer
from turbohtml.clean import Policy, Sanitizer

from nawah_lib.runs.display import direction, is_progress, text_html
from nawah_lib.runs.privacy import public

# The checkbox enlarges the picture, and the whole label toggles it.
_FIGURE = Markup(
    '<figure><label><input type="checkbox" aria-label="Enlarge"><span class="picture">'
    '<img src="{address}" alt="{caption}"></span><span class="close">Close</span></label>'
    '<figcaption dir="auto">{caption}</figcaption></figure>'
)
CODE_STYLE = Markup("\n".join(HtmlFormatter().get_token_style_defs(".code")))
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
    """Return a PNG, or an image's address, with its caption. A click enlarges it."""
    if isinstance(image, bytes):
        image = f"data:image/png;base64,{base64.b64encode(image).decode()}"
    return _FIGURE.format(address=image, caption=caption)


def cells_html(cells: Iterable[dict[str, Any]], alone: bool = False) -> Markup:
    """Return a notebook's cells as HTML.

    Unless they are `alone` on their page, code is folded and headings go under the page's own.
    """
    parts, start = [], f'<details class="code"{" open" * alone}><summary>Code</summary>'
    for cell in cells:
        if cell["cell_type"] == "markdown":
            parts.append(_cleaned(_markdown(cell["source"]), 0 if alone else 2))
        elif cell["source"]:
            code = highlight(public(cell["source"]), PythonLexer(), HtmlFormatter())
            parts.append(f"{start}{code}</details>")
        parts += _outputs(cell["outputs"])
    return Markup("\n".join(parts))


def _outputs(outputs: list[dict[str, Any]]) -> Iterator[str]:
    for stream, group in groupby(outputs, key=lambda output: output.get("name")):
        if stream:  # A line may have arrived in pieces.
            yield _lines("".join(piece for one in group for piece in one["text"]), stream)
        else:
            yield from map(_displayed, group)


def _displayed(output: dict[str, Any]) -> str:
    """Return the richest form of a displayed value that needs no script."""
    if "ename" in output:
        return _lines(f"{output['ename']}: {output['evalue']}", "error")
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


def _cleaned(html: Any, demoted: int = 2) -> str:
    """Return HTML that runs and loads nothing, holds no private path, and reads in its order."""
    soup = BeautifulSoup(Sanitizer(_POLICY).sanitize(html), "html.parser")
    for text in soup.find_all(string=re.compile("/")):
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
        heading.name = f"h{min(6, int(heading.name[1]) + demoted)}"
    for table in soup.find_all("table"):
        table.wrap(soup.new_tag("div", attrs={"class": "scroll", "tabindex": "0"}))
    return str(soup)
