"""Read, without running it, whether 04's notebook trains by a method of the user's."""

import ast
import json
from pathlib import Path

from nawah_lib.runs.errors import InputError


def refuse_own_method(notebook: Path) -> None:
    """Refuse a notebook unless all that it passes to `run_pretraining` is a plain `Method()`."""
    from IPython.core.inputtransformer2 import TransformerManager

    try:
        cells = json.loads(notebook.read_bytes())["cells"]
        texts = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
        tree = ast.parse("\n".join(map(TransformerManager().transform_cell, texts)))
    except (ValueError, KeyError, TypeError, SyntaxError) as error:
        raise InputError(f"{notebook}: its cells cannot be read ({error}). Fix that.") from None
    bindings, defaults, passed = 0, 0, set()
    for node in ast.walk(tree):
        match node:
            case ast.Name("method", ast.Store()) | ast.alias("method") | ast.alias(_, "method"):
                bindings += 1
            case ast.Assign() if ast.unparse(node) == "method = Method()":
                defaults += 1
            case ast.Call(function) if ast.unparse(function).endswith("run_pretraining"):
                named = [one.value for one in node.keywords if one.arg != "settings"]
                passed |= set(map(ast.unparse, node.args[1:] + named))
    if passed - {"Method()", "method" if bindings == defaults > 0 else None}:
        raise InputError(
            f"{notebook} passes its own method to run_pretraining, and this command runs no "
            "notebook, so it would train by the default one. Use `nawah run 04`, which takes "
            "the same parameters with -p, or put `method = Method()` back in the notebook."
        )
