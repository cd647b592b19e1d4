"""Which code made a result: the functions that the user passed, the library, and the notebook."""

import ast
import inspect
import json
import os
import subprocess
import sys
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from importlib import metadata
from pathlib import Path
from typing import Any

import xxhash

from nawah_lib.runs.addresses import redact
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import LIBRARY, portable, project_root
from nawah_lib.runs.fingerprint import fingerprint_value
from nawah_lib.runs.parameters import assignment, assignments

Code = dict[str, str]
"""Fingerprints of the `library` and, run headless, of the `notebook` at `notebook_path`."""

_HEADLESS = "NAWAH_HEADLESS"  # Tells a kernel which notebook it executes
# By the id of a function that a notebook passed: its names, and how many cells had run by then
_passed: dict[int, tuple[list[str], int]] = {}


def _library_source() -> str:
    return _hash_sources(tuple(sorted(_sources(str(LIBRARY)))))


def _sources(folder: str) -> Iterator[tuple[str, int, int]]:
    """Yield each source file with its size and time, so that it is read only when they change."""
    for entry in os.scandir(folder):
        if entry.name.endswith((".py", ".c")) and entry.is_file():
            yield entry.path, entry.stat().st_size, entry.stat().st_ctime_ns
        elif entry.is_dir() and not entry.name.startswith((".", "__")):
            yield from _sources(entry.path)


@lru_cache(maxsize=1)
def _hash_sources(files: tuple[tuple[str, int, int], ...]) -> str:
    digest = xxhash.xxh3_128()
    for path in (Path(name) for name, _, _ in files):
        digest.update(path.name.encode() + b"\0" + path.read_bytes().replace(b"\r\n", b"\n"))
    return digest.hexdigest()


# Read now, in a few milliseconds: a kernel keeps running what it imported after files change.
_IMPORTED = _library_source()


def current_code() -> Code:
    """Return what a result that is made now records of the code, functions aside."""
    library = _library_source()
    if library != _IMPORTED:  # Some modules may be the old ones, and some the new.
        library = fingerprint_value([_IMPORTED, library])
    return {"library": library, **json.loads(os.environ.get(_HEADLESS, "{}"))}


@contextmanager
def headless(notebook: Path | None) -> Iterator[None]:
    """Have results that are made inside the block, by kernels too, record this notebook's code.

    With None they record no notebook.
    """
    before, code = os.environ.get(_HEADLESS, "{}"), {}
    if notebook and (cells := fingerprint_notebook(notebook)):
        code = {"notebook": cells, "notebook_path": portable(notebook.absolute())}
    os.environ[_HEADLESS] = json.dumps(code)
    try:
        yield
    finally:
        os.environ[_HEADLESS] = before


def other_code(recorded: Iterable[Mapping[str, str]], notebook: Path | None = None) -> list[str]:
    """Say how today's code differs from any that is recorded; what is not recorded cannot.

    A recorded notebook is compared with `notebook`, else with the one that is being run headless,
    else with its own file as it is now.
    """
    now, changes = current_code(), []
    for code in recorded:
        if code.get("library", now["library"]) != now["library"]:
            changes.append("the library's source changed")
        if "notebook" in code:
            own = project_root() / code.get("notebook_path", "")
            running = None if notebook else now.get("notebook")
            cells = running or fingerprint_notebook(notebook or own)
            if cells and cells != code["notebook"]:
                changes.append("the notebook's code cells changed")
    return list(dict.fromkeys(changes))


def fingerprint_notebook(path: Path) -> str | None:
    """Fingerprint the syntax trees of a notebook's code cells; None if it cannot be read.

    The values of its parameters are left out, since they count as settings.
    """
    try:
        cells = json.loads(path.read_text(encoding="utf-8-sig"))["cells"]
        trees = [_cell_tree(cell) for cell in cells if cell["cell_type"] == "code"]
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return fingerprint_value([tree for tree in trees if tree])


def parse_cell(source: str) -> ast.Module:
    """Parse a code cell. Only one with magics or shell commands needs IPython."""
    with warnings.catch_warnings(action="ignore"):  # Whoever runs it is warned already.
        with suppress(SyntaxError):
            return ast.parse(source)
        from IPython.core.inputtransformer2 import TransformerManager

        return ast.parse(TransformerManager().transform_cell(source))


def _cell_tree(cell: Mapping[str, Any]) -> str:
    source = "".join(cell["source"])
    try:
        tree = parse_cell(source)
    except SyntaxError:
        return source
    if {"parameters", "injected-parameters"} & set(cell["metadata"].get("tags", [])):
        # A name that starts with an underscore is no parameter, so it counts as code.
        tree.body = [x for x in tree.body if not (one := assignment(x)) or one[0][0] == "_"]
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            node.body = node.body[ast.get_docstring(node) is not None :]
    return ast.unparse(tree)


def fingerprint_function(function: Callable[..., Any]) -> str:
    """Fingerprint a callable by its source and all that it names, alike in any process.

    One that names something that cannot be hashed gets a new fingerprint each time.
    """
    from nawah_lib.runs.functions import FunctionPrint  # joblib takes a moment to import.

    return fingerprint_value(FunctionPrint(function).parts)


def note_names(functions: Iterable[Any]) -> None:
    """Note by which names a notebook knows some functions as it passes them."""
    names = vars(sys.modules["__main__"])
    for function in functions if "In" in names else ():
        own = [name for name, one in names.items() if one is function and name[0] != "_"]
        with suppress(TypeError):  # An object with slots
            weakref.finalize(function, _passed.pop, id(function), None)
            _passed[id(function)] = own, len(names["In"])


def _rebound(function: Any) -> str:
    """Return the name of a passed function to which a later cell has assigned another, if any."""
    own, cells = _passed.get(id(function), ([], 0))
    names = vars(sys.modules["__main__"])
    for name in (one for one in own if callable(names.get(one)) and names[one] is not function):
        is_assigned = any(name in assignments(cell)[0] for cell in names["In"][cells:])
        if is_assigned and fingerprint_function(names[name]) != fingerprint_function(function):
            return name
    return ""


def refuse_redefined(functions: Mapping[str, Any]) -> None:
    """Refuse a passed function whose name has since been given to another definition."""
    for field, held in functions.items():
        name = _rebound(held)
        while isinstance(held, partial):
            held = held.func
        held = held.__self__ if inspect.ismethod(held) else held
        held = inspect.unwrap(held) if inspect.isfunction(held) else held
        if inspect.isfunction(held):
            names = held.__globals__
        else:  # A class, or an object that is called
            held = held if isinstance(held, type) else type(held)
            names = getattr(sys.modules.get(held.__module__), "__dict__", {})
        now = inspect.unwrap(names.get(held.__qualname__, held))
        is_other = now is not held and getattr(now, "__qualname__", "") == held.__qualname__
        if name or (is_other and fingerprint_function(now) != fingerprint_function(held)):
            raise InputError(
                f"{name or held.__qualname__} was redefined after it was passed as {field}, "
                "which still holds the old one. Run the cell that passes it again. To use both, "
                "give them different names."
            )


def library_origin() -> dict[str, str]:
    """Return the `commit` and the public `url` that Nawah was installed from, as far as known.

    The commit ends in `-dirty` if the library's own files differ from it.
    """
    if commit := checkout_git("rev-parse", "HEAD"):
        commit += "-dirty" * bool(checkout_git("status", "--porcelain", LIBRARY.name))
        url = checkout_git("remote", "get-url", "origin")
    else:
        record = {}
        with suppress(metadata.PackageNotFoundError):
            record = json.loads(metadata.distribution("nawah").read_text("direct_url.json") or "{}")
        commit, url = record.get("vcs_info", {}).get("commit_id", ""), record.get("url", "")
    return {"commit": commit, "url": redact(url) * url.startswith("https://")} if commit else {}


def checkout_git(*arguments: str) -> str:
    """Return what git says in the checkout that Nawah runs from; "" if it runs from none."""
    return git(LIBRARY.parent, *arguments) if (LIBRARY.parent / ".git").exists() else ""


def git(folder: Path, *arguments: str) -> str:
    """Return what git prints in a folder; "" if it fails or is not installed."""
    with suppress(OSError, subprocess.SubprocessError):
        command = ["git", *arguments]
        done = subprocess.run(command, cwd=folder, capture_output=True, timeout=10, check=True)
        return done.stdout.decode(errors="replace").strip()
    return ""
