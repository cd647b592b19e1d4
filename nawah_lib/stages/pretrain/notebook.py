"""04's notebook: its live loss curve, and whether its cells train by a method of the user's."""

import ast
import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import CodeType
from typing import Any

from nawah_lib.runs.code import current_code, parse_cell
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.figures import png_bytes
from nawah_lib.stages.pretrain.results import plot_loss

_REDRAW_SECONDS = 3.0  # At the least
_DRAWING_SHARE = 0.03  # Of the run's time, at the most
_DEFAULT_METHODS = ("Method()", "Method(step=train_step)")


@contextmanager
def live_curve(wanted: bool, masked: bool) -> Iterator[Callable[[Any], None] | None]:
    """Yield what redraws a history's loss curve in place, or None if nobody would see it.

    The curve stays after a stop or a divergence. A finished run's result has its own.
    """
    shell = (ipython := sys.modules.get("IPython")) and ipython.get_ipython()
    if not (wanted and hasattr(shell, "kernel")) or "notebook" in current_code():
        yield None
        return
    import pandas as pd
    from IPython.display import HTML, DisplayHandle, Image

    handle, due, shown = DisplayHandle(), 0.0, False

    def redraw(history: Any) -> None:
        nonlocal due, shown
        if (started := time.monotonic()) < due:
            return
        held_out = pd.DataFrame(history.evaluations or {"step": [], "loss": []})
        figure = plot_loss(pd.DataFrame(history.rows()), held_out, masked)
        image = Image(png_bytes(figure), format="png", metadata={"alt": "Loss by step so far"})
        (handle.update if shown else handle.display)(image)
        pause = max(_REDRAW_SECONDS, (time.monotonic() - started) / _DRAWING_SHARE)
        due, shown = time.monotonic() + pause, True

    yield redraw
    if shown:
        handle.update(HTML(""))


def _is_default_step(definition: ast.FunctionDef) -> bool:
    from nawah_lib.pretrain.method import is_default_step

    module = compile(ast.Module([definition], []), "<cell>", "exec")  # It is never run.
    code = next(one for one in module.co_consts if isinstance(one, CodeType))
    return not definition.decorator_list and is_default_step(code)


def refuse_own_method(notebook: Path) -> None:
    """Refuse a notebook unless all that it passes to `run_pretraining` is the default method."""
    try:
        cells = json.loads(notebook.read_bytes())["cells"]
        texts = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
        tree = ast.Module([node for text in texts for node in parse_cell(text).body], [])
    except (ValueError, KeyError, TypeError, SyntaxError) as error:
        raise InputError(f"{notebook}: its cells cannot be read ({error}). Fix that.") from None
    # What each name is bound to, anywhere; "" stands for anything but a plain assignment.
    bound: dict[str, list[str]] = {"method": [], "train_step": []}
    plain: dict[ast.AST, str] = {}
    passed = set()
    for node in ast.walk(tree):
        match node:
            case (
                ast.Attribute(owner, _, ast.Store())
                | ast.Subscript(owner, _, ast.Store())
                | ast.Call(ast.Name("setattr"), [owner, *_])
            ) if ast.unparse(owner).rpartition(".")[2][0].isupper():
                passed.add("a patched class or constant")
            case ast.Assign([target], value):
                plain[target] = ast.unparse(value)
            case ast.Name(name, ast.Store()) if name in bound:
                bound[name].append(plain.get(node, ""))
            case ast.alias(name, alias) if (alias or name) in bound:
                bound[alias or name].append("")
            case ast.FunctionDef("train_step"):
                bound["train_step"].append("default" * _is_default_step(node))
            case ast.Call(function) if ast.unparse(function).endswith("run_pretraining"):
                named = [one.value for one in node.keywords if one.arg not in ("settings", "live")]
                passed |= set(map(ast.unparse, node.args[1:] + named))
    if "method" in passed:
        passed = passed - {"method"} | set(bound["method"] or [""])
    if passed - set(_DEFAULT_METHODS[: 1 + (set(bound["train_step"]) == {"default"})]):
        raise InputError(
            f"{notebook} passes its own method or step to run_pretraining, or patches a class. "
            "This command runs no notebook, so it would train by the default method. Use `nawah "
            "run 04`, which takes the same parameters with -p, or restore the notebook."
        )
