"""One look for all figures. Matplotlib shapes Arabic itself, so text is passed as it is."""

import io
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import atomic_path

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Okabe and Ito's colours, which stay apart for colour-blind readers.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#555555")
MARKERS = ("o", "s", "^", "D", "v", "P", "X", "*")
HATCHES = ("", "//", "..", "xx", "\\\\", "oo")
# Each with the stamps that are left out, so that the same figure gives the same bytes
FORMATS = {"png": {"Software": None}, "svg": {"Date": None}, "pdf": {"CreationDate": None}}
_LANGUAGES = {"ar": "Arabic", "en": "English"}


def language_name(code: str) -> str:
    """Return the name to show for a language."""
    return _LANGUAGES.get(code, code)


def series_style(index: int) -> dict[str, Any]:
    """Return the colour and marker of a figure's n-th series."""
    return {"color": COLOURS[index % len(COLOURS)], "marker": MARKERS[index % len(MARKERS)]}


def new_figure(
    rows: int = 1, columns: int = 1, size: tuple[float, float] | None = None, **options: Any
) -> "tuple[Figure, Any]":
    """Return a figure and its axes, as `Figure.subplots` gives them for these options."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=size or (1 + 4.2 * columns, 0.4 + 3 * rows), layout="constrained")
    axes = figure.subplots(rows, columns, **options)
    for one in figure.axes:
        one.spines[["top", "right"]].set_visible(False)
        one.set_prop_cycle(color=COLOURS)
        one.set_axisbelow(True)
        one.grid(alpha=0.25)
    return figure, axes


def new_panels(count: int, extra: float = 0.0, **options: Any) -> "tuple[Figure, list[Any]]":
    """Return a figure and `count` axes, at most three abreast, with `extra` inches of height."""
    columns = min(count, 3 if count != 4 else 2)
    rows = -(-count // columns)
    size = (6.4 if columns == 1 else 9.4, 0.4 + 3 * rows + extra)
    figure, grid = new_figure(rows, columns, size, squeeze=False, **options)
    for spare in grid.flat[count:]:
        spare.remove()
    return figure, list(grid.flat[:count])


def plain(text: str) -> str:
    """Keep Matplotlib from reading a user's dollar signs as mathematics."""
    return text.replace("$", r"\$")


def png_bytes(figure: "Figure") -> bytes:
    """Draw a figure; the same figure gives the same bytes."""
    return _drawn(figure, "png")


def _drawn(figure: "Figure", kind: str) -> bytes:
    from matplotlib import rc_context

    file = io.BytesIO()
    # Publishers refuse Matplotlib's default Type 3 fonts.
    with rc_context({"svg.hashsalt": "nawah", "pdf.fonttype": 42}):
        figure.savefig(file, format=kind, dpi=120, metadata=FORMATS[kind])
    return file.getvalue()


def save_figure(figure: "Figure", path: Path | str) -> None:
    """Write a figure atomically, as the PNG, SVG or PDF that its name says."""
    if (kind := Path(path).suffix[1:].lower() or "png") not in FORMATS:
        raise InputError(
            f"{path}: no figure is saved as {kind}. End its name in .png, .svg or .pdf."
        )
    with atomic_path(Path(path), durable=False) as partial:
        partial.write_bytes(_drawn(figure, kind))


def show_figure(path: "Figure | Path | str", description: str = "") -> None:
    """Show a live or a saved figure in a notebook, described for those who cannot see it."""
    from IPython.display import Image, display

    if isinstance(path, Path | str):
        png, name = Path(path).read_bytes(), Path(path).stem.replace("_", " ")
    else:
        png, name = png_bytes(path), "Figure"
    display(Image(png, format="png", metadata={"alt": description or name}))
