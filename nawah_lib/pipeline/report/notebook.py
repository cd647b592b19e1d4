"""An executed notebook as HTML that needs no script and no network."""

import base64
import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import mistune
from bs4 import BeautifulSoup
from bs4.element import PreformattedString, Tag
from markupsafe import Markup
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer

from nawah_lib.pipeline.executed import Notebook

_BLOCKS = {"p", "li", "td", "th", "dd", "dt", "pre", "blockquote", "caption", "div"}
_HEADINGS = {f"h{level}" for level in range(1, 7)}
_OTHER_TAGS = {
    *("table", "thead", "tbody", "tfoot", "tr", "ul", "ol", "dl", "br", "hr", "a", "img"),
    *("b", "i", "em", "strong", "u", "s", "del", "ins", "code", "sub", "sup", "small"),
    *("span", "mark", "bdi", "bdo", "details", "summary"),
}
_ATTRIBUTES = {
    **dict.fromkeys(("dir", "lang", "title", "alt", "colspan", "rowspan", "start"), ""),
    "style": r"[^()\\]*(\([\d\s.,%]*\)[^()\\]*)*$",  # Colours, but no url(...)
    "href": r"https?://",
    "src": r"data:image/",
}
_ANSI = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_MARKDOWN = mistune.create_markdown(escape=True, plugins=["table", "strikethrough"])


def code_style() -> Markup:
    """Return the CSS that colours code."""
    return Markup("\n".join(HtmlFormatter().get_token_style_defs(".code")))


def image_address(png: bytes) -> str:
    """Return a PNG as an address that holds it."""
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def render_notebook(notebook: Notebook) -> Markup:
    """Return a notebook's text and outputs, with each run of code folded away."""
    parts: list[Markup] = []
    code: list[str] = []
    for cell in notebook["cells"]:
        if "papermill-error-cell-tag" in cell["metadata"].get("tags", []):
            continue
        if cell["cell_type"] == "code":
            code.append(_joined(cell["source"]).strip())
            visible = list(_outputs(cell["outputs"]))
        else:
            visible = [_markdown(_joined(cell["source"]))]
        if visible:
            parts += [_folded(code), *visible]
            code = []
    return Markup("\n").join([*parts, _folded(code)])


def _joined(text: str | list[str]) -> str:
    return "".join(text)


def _folded(code: list[str]) -> Markup:
    if not any(code):
        return Markup()
    coloured = Markup(highlight("\n\n".join(code), PythonLexer(), HtmlFormatter(nowrap=True)))
    return Markup('<details class="code"><summary>Code</summary><pre>{}</pre></details>').format(
        coloured
    )


def _outputs(outputs: list[dict[str, Any]]) -> Iterator[Markup]:
    for stream, group in groupby(outputs, key=lambda output: output.get("name")):
        if stream:
            yield _text("".join(_joined(output["text"]) for output in group), stream)
            continue
        for output in group:
            if output["output_type"] == "error":
                yield _text(f"{output['ename']}: {output['evalue']}", "stderr")
            else:
                yield _display(output["data"], output.get("metadata", {}))


def _display(data: dict[str, Any], metadata: dict[str, Any]) -> Markup:
    if "image/png" in data:
        png = base64.b64decode(_joined(data["image/png"]))
        description = metadata.get("image/png", {}).get("alt", "Figure")
        return Markup('<img src="{}" alt="{}">').format(image_address(png), description)
    if "text/html" in data:
        return _cleaned(_joined(data["text/html"]))
    if "text/markdown" in data:
        return _markdown(_joined(data["text/markdown"]))
    return _text(_joined(data.get("text/plain", "")), "stdout")


def _text(text: str, kind: str) -> Markup:
    # Each line takes its own direction, since one output may hold both scripts.
    lines = _ANSI.sub("", text).rstrip().split("\n")
    line = Markup('<span dir="auto">{}\n</span>')
    body = Markup().join(line.format(one.rstrip("\r").rpartition("\r")[2]) for one in lines)
    return Markup('<pre class="{}">{}</pre>').format(kind, body)


def _markdown(text: str) -> Markup:
    return _cleaned(str(_MARKDOWN(text)))


def _cleaned(html: str) -> Markup:
    """Keep only what shows text, and let each block take the direction of its own script."""
    soup = BeautifulSoup(f"<div>{html}</div>", "html.parser")
    for hidden in soup.find_all(string=lambda node: isinstance(node, PreformattedString)):
        hidden.extract()
    for tag in soup.find_all(["script", "style"]):
        tag.extract()
    for tag in soup.find_all(True):
        if tag.name in _BLOCKS | _HEADINGS | _OTHER_TAGS:
            _clean_tag(tag, soup)
        else:
            tag.unwrap()
    return Markup(soup)


def _clean_tag(tag: Tag, soup: BeautifulSoup) -> None:
    tag.attrs = {
        name: value
        for name, value in tag.attrs.items()
        if name in _ATTRIBUTES and re.match(_ATTRIBUTES[name], str(value))
    }
    if tag.name in _BLOCKS - {"div"} | _HEADINGS:
        tag.attrs.setdefault("dir", "auto")
    if tag.name in _HEADINGS:
        tag.name = f"h{min(6, int(tag.name[1]) + 1)}"  # The report has its own title.
    if tag.name == "table":
        tag.wrap(soup.new_tag("div", attrs={"class": "scroll", "tabindex": "0"}))
