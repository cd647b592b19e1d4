"""Read, without running it, whether 04's notebook trains by a method of the user's."""

import ast
import json
from pathlib import Path

from nawah_lib.runs.errors import InputError


def refuse_own_method(notebook: Path) -> None:
    """Refuse to train without a notebook that passes anything but a plain `Method()`."""
    if not _passes_only_defaults(notebook):
        raise InputError(
            f"{notebook} passes its own method to run_pretraining, and this command runs no "
            "notebook, so it would train by the default one. Use `nawah run 04`, which takes "
            "the same parameters with -p, or put `Method()` back in the notebook."
        )


def _passes_only_defaults(notebook: Path) -> bool:
    from IPython.core.inputtransformer2 import TransformerManager

    try:
        cells = json.loads(notebook.read_bytes())["cells"]
        texts = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
        trees = [ast.parse(TransformerManager().transform_cell(text)) for text in texts]
    except (ValueError, KeyError, TypeError, SyntaxError) as error:
        raise InputError(f"{notebook}: its cells cannot be read ({error}). Fix that.") from None
    nodes = [node for tree in trees for node in ast.walk(tree)]
    defaults = [
        target
        for node in nodes
        if isinstance(node, ast.Assign | ast.AnnAssign) and _is_default(node.value)
        for target in (node.targets if isinstance(node, ast.Assign) else [node.target])
    ]
    # Names that are bound to the default, and nowhere to anything else
    names = {node.id for node in defaults if isinstance(node, ast.Name)}
    for node in nodes:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node not in defaults:
            names.discard(node.id)
        elif isinstance(node, ast.alias):
            names.discard(node.asname or node.name)
    passed = [
        value
        for node in nodes
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("run_pretraining")
        for value in [
            *node.args[1:],
            *(one.value for one in node.keywords if one.arg != "settings"),
        ]
    ]
    return all(_is_default(value) or ast.unparse(value) in names for value in passed)


def _is_default(value: ast.expr | None) -> bool:
    return value is not None and ast.unparse(value) in ("Method()", "nawah_lib.Method()", "None")
