"""Parameters as people write them: in a notebook's cell, in YAML, and on a command line."""

import ast
import operator
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any, NoReturn

import yaml

from nawah_lib.runs.errors import InputError

MAX_DEPTH = 32  # Of lists and maps inside each other
MAX_CHARACTERS = 1_000_000  # Of a YAML text, with its aliases written out

_TAG = "tag:yaml.org,2002:"
_TEXT, _NUMBERS = f"{_TAG}str", (f"{_TAG}int", f"{_TAG}float")
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} deep"
_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.LShift: operator.lshift,
}
_MAX_EXPONENT = 1024
_HARMLESS = (ast.Import, ast.ImportFrom, ast.Constant)  # In a parameters cell
_PAPERMILL_HEADING = "# Parameters"
_PAPERMILL_NAMES = {"PAPERMILL_INPUT_PATH", "PAPERMILL_OUTPUT_PATH"}


class LimitError(yaml.MarkedYAMLError):
    """A YAML text is deeper or larger than any parameter needs."""


class _Loader(yaml.SafeLoader):
    """As the safe loader, but `1e-4` is a number."""


_Loader.add_implicit_resolver(
    f"{_TAG}float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789"
)


def load_yaml(text: str, texts: Collection[str] = ()) -> Any:
    """Read YAML, or raise `yaml.YAMLError`. The values of the keys in `texts` stay as typed."""
    if len(text) > MAX_CHARACTERS:
        raise LimitError(problem=f"it is longer than {MAX_CHARACTERS:,} characters")
    loader = _Loader(text)
    try:
        if (root := loader.get_single_node()) is None:
            return None
        _settle(root, 0, texts)
        return loader.construct_document(root)
    except RecursionError:
        raise LimitError(problem=_TOO_DEEP) from None
    except ValueError as error:
        raise yaml.MarkedYAMLError(problem=f"a value cannot be read ({error!s:.60})") from None


def _settle(node: yaml.Node, depth: int, texts: Collection[str] = ()) -> int:
    """Refuse what is ambiguous or too large, and return the size with aliases written out."""

    def refuse(problem: str, where: yaml.Node, kind: type = yaml.MarkedYAMLError) -> NoReturn:
        raise kind(problem=problem, problem_mark=where.start_mark)

    if isinstance(node, yaml.ScalarNode):
        if node.tag == f"{_TAG}timestamp":
            node.tag = _TEXT
        # Older YAML reads these in base 8 and base 60.
        if node.tag in _NUMBERS and re.fullmatch(r"[-+]?0[\d_]+|.*:.*", node.value):
            refuse(f"{node.value} is ambiguous: write a plain number, or put it in quotes", node)
        return len(node.value) or 1
    if depth >= MAX_DEPTH:
        refuse(_TOO_DEEP, node, LimitError)
    children, seen = node.value, set()
    if isinstance(node, yaml.MappingNode):
        children = [one for pair in node.value for one in pair]
        for key, value in (pair for pair in node.value if isinstance(pair[0].value, str)):
            if key.value in seen:
                refuse(f"{key.value!r} is given twice", key)
            seen.add(key.value)
            if key.tag == f"{_TAG}bool":  # `no` is Norwegian.
                key.tag = _TEXT
            if key.value in texts and isinstance(value.value, str) and value.tag != f"{_TAG}null":
                value.tag = _TEXT
    size = 1
    for child in children:
        if (size := size + _settle(child, depth + 1)) > MAX_CHARACTERS:
            problem = f"its aliases make it longer than {MAX_CHARACTERS:,} characters"
            refuse(problem, node, LimitError)
    return size


def parse_value(name: str, text: str, *, is_text: bool = False) -> Any:
    """Read what follows `-p NAME`: YAML, unless the parameter `is_text` and it has no quotes."""
    is_quoted = len(text) > 1 and text[0] in "'\"" and text[-1] == text[0]
    if not text or (is_text and text != "null" and not is_quoted):
        return text
    if text == "None":
        return None  # As papermill reads it
    try:
        value = load_yaml(text)
    except LimitError as error:
        raise InputError(f"Parameter {name}: {error.problem}. Give a simpler value.") from None
    except yaml.YAMLError as error:
        if not text.startswith(("[", "{")):
            return text  # A glob such as *.jsonl
        raise InputError(
            f"Parameter {name}: {text[:200]} is not YAML ({getattr(error, 'problem', error)}). "
            "Write a list as '[a, b]' and a map as '{ar: a, en: b}', with globs in double quotes."
        ) from None
    # YAML would truncate a name such as `a #b.csv`.
    return text if isinstance(value, str) and not is_quoted else value


class _Arithmetic(ast.NodeTransformer):
    """Works out the sums in an expression, so that a literal is left."""

    def visit_BinOp(self, node: ast.BinOp) -> ast.Constant:
        left, right = (ast.literal_eval(self.visit(side)) for side in (node.left, node.right))
        is_power = isinstance(node.op, ast.Pow | ast.LShift)
        # Comparing anything but numbers raises TypeError.
        if max(abs(left), abs(right)) > 2**_MAX_EXPONENT or (is_power and right > _MAX_EXPONENT):
            raise OverflowError
        return ast.Constant(_OPERATORS[type(node.op)](left, right))


def _literal(node: ast.expr) -> Any:
    try:
        return ast.literal_eval(_Arithmetic().visit(node))
    except (TypeError, KeyError, ArithmeticError, RecursionError) as error:
        raise ValueError from error


def assignment(node: ast.stmt) -> tuple[str, ast.expr] | None:
    """Return the name and the value of `name = value`, with or without a type."""
    match node:
        case ast.AnnAssign(ast.Name(name), _, ast.expr() as value) | ast.Assign(
            [ast.Name(name)], value
        ):
            return name, value
    return None


def cell_values(source: str) -> dict[str, Any]:
    """Return what a parameters cell sets, without running it: literals, and sums of numbers."""
    remedy = (
        "Give each parameter a literal or plain arithmetic, as in `vocab_size: int = 2**12`, "
        "and move other code to a later cell."
    )
    try:
        statements = ast.parse(source).body
    except SyntaxError as error:
        raise InputError(f"line {error.lineno}: {error.msg}. {remedy}") from None
    values = {}
    for node in statements:
        try:
            if found := assignment(node):
                values[found[0]] = _literal(found[1])
            elif not isinstance(node.value if isinstance(node, ast.Expr) else node, _HARMLESS):
                raise ValueError
        except ValueError:
            line = source.split("\n")[node.lineno - 1].partition("  #")[0][:100]
            raise InputError(
                f"line {node.lineno}: `{line}` cannot be read without running it. {remedy}"
            ) from None
    return {name: value for name, value in values.items() if not name.startswith("_")}


def declared_parameters(
    history: Sequence[str], known: Collection[str]
) -> tuple[dict[str, Any], set[str]]:
    """Find, among the cells that a kernel has run, the last run of the parameters cell.

    Returns the names that it set, each with its literal or else None, and the names that papermill
    set after it. A kernel sees no tags, so the cell is known by what it assigns.
    """
    like_papermills: list[dict[str, Any]] = []
    for source in reversed(history):
        values, typed = assignments(source)
        has_heading = source.partition("\n")[0].rstrip() == _PAPERMILL_HEADING
        if has_heading and values and not typed:
            like_papermills.append(values)
        elif (
            "run_dir" in typed
            or (has_heading and typed)
            or 2 * len(values.keys() & known) > len(known)
        ):
            break
    else:
        values = like_papermills.pop() if like_papermills else {}
    injected = {name for cell in like_papermills for name in cell} - _PAPERMILL_NAMES
    return {name: value for name, value in values.items() if name[0] != "_"}, injected


def assignments(source: str) -> tuple[dict[str, Any], set[str]]:
    """Return a cell's names with their literals, or else None, and the names that have a type."""
    values: dict[str, Any] = {}
    typed: set[str] = set()
    with suppress(SyntaxError):
        for node in ast.parse(source).body:
            if found := assignment(node):
                values[found[0]] = None
                typed.update(found[:1] if isinstance(node, ast.AnnAssign) else ())
                with suppress(ValueError):
                    values[found[0]] = _literal(found[1])
    return values, typed
