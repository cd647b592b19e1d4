"""Which code made a result: the functions that the user passed, the library, and the notebook."""

import ast
import dis
import json
import linecache
import numbers
import os
import re
import subprocess
import sys
import sysconfig
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import is_dataclass
from enum import Enum
from functools import cached_property, lru_cache, partial, partialmethod
from importlib import import_module, metadata
from importlib.util import find_spec, resolve_name
from pathlib import Path, PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any
from urllib.parse import urlsplit

import xxhash

from nawah_lib.runs.errors import Reason
from nawah_lib.runs.files import portable, project_root
from nawah_lib.runs.fingerprint import fingerprint_value

Code = dict[str, str]
"""Fingerprints of the `library` and, run headless, of the `notebook` at `notebook_path`."""

_LIBRARY = Path(__file__).resolve().parents[1]
_HEADLESS = "NAWAH_HEADLESS"  # Tells a kernel which notebook it executes
_PLAIN = (type(None), numbers.Number, str, bytes, bytearray, range, slice, PurePath)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


def _library_source() -> str:
    return _hash_sources(tuple(sorted(_sources(str(_LIBRARY)))))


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


# Read now, in a few milliseconds: a kernel goes on running what it imported after files change.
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


def _cell_tree(cell: Mapping[str, Any]) -> str:
    source = "".join(cell["source"])
    try:
        tree = _parse(source)
    except SyntaxError:
        from IPython.core.inputtransformer2 import TransformerManager

        try:
            tree = _parse(TransformerManager().transform_cell(source))
        except SyntaxError:
            return source
    if {"parameters", "injected-parameters"} & set(cell["metadata"].get("tags", [])):
        tree.body = [node for node in tree.body if not _sets_a_name(node)]
    return _without_docstrings(tree)


def _sets_a_name(node: ast.stmt) -> bool:
    match node:
        case ast.AnnAssign(ast.Name(name)) | ast.Assign([ast.Name(name)]):
            return not name.startswith("_")  # Such a name is no parameter, so it counts as code.
    return False


def changed_functions(old: Mapping[str, str], new: Mapping[str, str]) -> list[Reason]:
    """Return a phrase for each name whose fingerprint differs; an absent one is the default."""
    reasons = []
    for name in dict.fromkeys([*old, *new]):
        if name not in new:
            phrase = f"its function {name} was your own and is now the default"
        elif name not in old:
            phrase = f"its function {name} was the default and is now your own"
        elif old[name] != new[name]:
            phrase = f"its function {name}, or a value that it names, changed"
        else:
            continue
        reasons.append(Reason("function", name, phrase))
    return reasons


def fingerprint_function(function: Callable[..., Any]) -> str:
    """Fingerprint what a callable does, alike in any process and whatever its comments say.

    A user's function counts by its syntax tree (by its bytecode if it has no source), and by the
    plain values, functions and classes that it names or is given. Functions of Nawah and of
    installed packages count by their names, and other objects by their types.
    """
    return fingerprint_value(_Description().of_callable(function))


def function_sources(functions: Iterable[Callable[..., Any]]) -> list[list[str]]:
    """Return [name, text] of each of the user's files and cells that these functions draw on.

    A notebook's cell has no name. What has no source any more is left out.
    """
    description = _Description()
    for function in functions:
        description.of_callable(function)
    return [
        [portable(Path(name).absolute()) if Path(name).is_file() else "", "".join(lines)]
        for name in description.files
        if (lines := linecache.getlines(name))
    ]


def library_origin() -> dict[str, str]:
    """Return the `commit` and the public `url` that Nawah was installed from, as far as known.

    The commit ends in `-dirty` if the library's own files differ from it.
    """
    if commit := checkout_git("rev-parse", "HEAD"):
        commit += "-dirty" * bool(checkout_git("status", "--porcelain", _LIBRARY.name))
        url = checkout_git("remote", "get-url", "origin")
    else:
        record = {}
        with suppress(metadata.PackageNotFoundError):
            record = json.loads(metadata.distribution("nawah").read_text("direct_url.json") or "{}")
        commit, url = record.get("vcs_info", {}).get("commit_id", ""), record.get("url", "")
    address = urlsplit(url)
    public = f"https://{address.netloc.rpartition('@')[2]}{address.path}"  # Without a password
    return {"commit": commit, "url": public * (address.scheme == "https")} if commit else {}


def checkout_git(*arguments: str) -> str:
    """Return what git says in the checkout that Nawah runs from; "" if it runs from none."""
    return git(_LIBRARY.parent, *arguments) if (_LIBRARY.parent / ".git").exists() else ""


def git(folder: Path, *arguments: str) -> str:
    """Return what git prints in a folder; "" if it fails or is not installed."""
    with suppress(OSError, subprocess.SubprocessError):
        command = ["git", *arguments]
        done = subprocess.run(command, cwd=folder, capture_output=True, timeout=10, check=True)
        return done.stdout.decode(errors="replace").strip()
    return ""


class _Description:
    """Turns values into JSON that holds no address, line number or order of a set."""

    def __init__(self) -> None:
        self.files: dict[str, None] = {}  # The user's, in the order in which they were met
        self._seen: dict[int, tuple[int, Any]] = {}  # The value is held, so its id stays its own.
        self._inside: set[int] = set()

    def of_callable(self, value: Any) -> Any:
        """The attributes of an object that is called are its arguments, as a partial's are."""
        if isinstance(value, partial):
            return [self.of(value), self.of_callable(value.func)]
        owner = value.__self__ if isinstance(value, MethodType) else value
        own = not isinstance(owner, type) and _is_users_class(type(owner))
        return [self.of(value), self.of(_attributes(owner)) if own else None]

    def of(self, value: Any) -> Any:
        if isinstance(value, Enum):
            return [type(value).__name__, value.name, self.of(value.value)]
        if isinstance(value, _PLAIN):
            return [type(value).__name__, str(value)]
        if isinstance(value, FunctionType | type):
            if id(value) in self._seen:
                return ["again", self._seen[id(value)][0]]
            self._seen[id(value)] = len(self._seen), value
            return self._class(value) if isinstance(value, type) else self._function(value)
        if id(value) in self._inside:
            return "itself"
        self._inside.add(id(value))
        described = [self.of(type(value)), self._content(value)]
        self._inside.remove(id(value))
        return described

    def _content(self, value: Any) -> Any:
        match value:
            case dict():
                return [[self.of(key), self.of(item)] for key, item in value.items()]
            case list() | tuple():
                return [self.of(item) for item in value]
            case set() | frozenset():
                return sorted(json.dumps(self.of(item)) for item in value)
            case re.Pattern():
                return self.of((value.pattern, value.flags))
            case partial() | partialmethod():
                return self.of((value.func, value.args, dict(sorted(value.keywords.items()))))
            case MethodType():
                return self.of((value.__func__, value.__self__))
            case staticmethod() | classmethod():
                return self.of(value.__func__)
            case property():
                return self.of((value.fget, value.fset))
            case cached_property():
                return self.of(value.func)
            case ModuleType():
                return value.__name__
            case BuiltinFunctionType():
                return _name(value)
        if is_dataclass(value) and _is_users_class(type(value)):
            return self.of(_attributes(value))
        if not callable(value):
            return None
        wrapped = _attributes(value).get("__wrapped__")  # As by functools.cache
        return self.of(wrapped) if wrapped else str(getattr(value, "__name__", ""))

    def _class(self, cls: type) -> Any:
        if not _is_users_class(cls):
            return _name(cls)
        members = {name: _unwrapped(member) for name, member in sorted(vars(cls).items())}
        methods = [one.__code__ for one in members.values() if isinstance(one, FunctionType)]
        read = {name for method in methods for code in _codes(method) for name in code.co_names}
        # Python adds notes to a class when an object is copied, and transformers when one is made.
        extends = not all(map(_is_users_class, cls.__mro__[:-1]))
        for name, member in list(members.items()):
            is_note = name.startswith("__") or (extends and name[0] == "_" and name not in read)
            if is_note and not (callable(member) or isinstance(member, classmethod | property)):
                del members[name]
        return [cls.__name__, self.of(cls.__bases__), self.of(members)]

    def _function(self, function: FunctionType) -> Any:
        code, values = function.__code__, {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # Not assigned yet
                values[name] = cell.cell_contents
        if not is_users_file(code.co_filename):
            if wrapped := vars(function).get("__wrapped__"):  # It bears the wrapped one's name.
                return [code.co_qualname, self.of(wrapped)]
            return [_name(function), self.of(values)]
        self.files[code.co_filename] = None
        attributes: set[str] = set()
        for inner in _codes(code):
            attributes.update(inner.co_names)
            values |= _named_by(inner, function.__globals__)
        named = [[name, self._named(values[name], attributes)] for name in sorted(values)]
        given = (function.__defaults__, function.__kwdefaults__, vars(function))
        return [_syntax_tree(code) or _instructions(code), named, self.of(given)]

    def _named(self, value: Any, attributes: set[str]) -> Any:
        """Of a user's module, only what the function may take from it counts."""
        if not (isinstance(value, ModuleType) and _is_users_module(value)):
            return self.of(value)
        return [
            [name, self._named(vars(value)[name], attributes - {name})]
            for name in sorted(attributes & vars(value).keys())
            if not name.startswith("__")
        ]


def _unwrapped(method: Any) -> Any:
    """Take libraries' wrappers off a method: torch adds one to `step` when an optimiser is made."""
    while isinstance(method, FunctionType) and "__wrapped__" in vars(method):
        if is_users_file(method.__code__.co_filename):
            break
        method = vars(method)["__wrapped__"]
    return method


def _attributes(value: Any) -> dict[str, Any]:
    slots = [name for cls in type(value).__mro__ for name in vars(cls).get("__slots__", ())]
    found = {name: getattr(value, name, None) for name in slots if not name.startswith("__")}
    return dict(sorted({**found, **getattr(value, "__dict__", {})}.items()))


def _name(value: Any) -> str:
    module = str(value.__module__)
    # Ours keep their names when they move to another module.
    return f"{'nawah_lib' if module.startswith('nawah_lib.') else module}.{value.__qualname__}"


@lru_cache
def is_users_file(name: str) -> bool:
    """Tell a user's file or cell from one of Python, an installed package or Nawah."""
    path = Path(name).resolve()
    return not (
        name.startswith("<frozen ")
        or {"site-packages", "dist-packages"} & set(path.parts)
        or path.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve())
        or path.is_relative_to(_LIBRARY)
    )


def _is_users_module(module: ModuleType) -> bool:
    file = vars(module).get("__file__") or next(iter(vars(module).get("__path__", ())), None)
    return module.__name__ == "__main__" or bool(file and is_users_file(file))


def _is_users_class(cls: type) -> bool:
    # A class from a file that was loaded by its path has no module.
    return cls.__module__ not in sys.modules or _is_users_module(sys.modules[cls.__module__])


def _named_by(code: CodeType, namespace: Mapping[str, Any]) -> dict[str, Any]:
    """Return the global values that code reads, and the user's modules that it imports."""
    found = {}
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for at, step in enumerate(steps):
        name = step.argval
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and name in namespace:
            if not name.startswith("__"):
                found[name] = namespace[name]
        elif step.opname == "IMPORT_NAME":
            with suppress(ImportError, ValueError):  # The function will say so when it is called.
                level = steps[at - 2].argval
                name = resolve_name("." * level + name, namespace.get("__package__"))
                spec = find_spec(name.partition(".")[0])
                if spec and spec.has_location and is_users_file(str(spec.origin)):
                    found[f"import {name}"] = import_module(name)
    return found


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _instructions(code: CodeType) -> list[Any]:
    """Describe bytecode without its lines and its docstring."""
    steps = [s for s in dis.get_instructions(code) if s.opname not in ("NOP", "EXTENDED_ARG")]

    def argument(step: dis.Instruction) -> Any:
        if isinstance(step.argval, CodeType):
            return _instructions(step.argval)
        if step.opcode in dis.hasjrel:
            return sum(other.offset < step.argval for other in steps)
        if step.opname == "KW_NAMES":
            return code.co_consts[step.arg or 0]
        if isinstance(step.argval, frozenset):
            return sorted(map(repr, step.argval))
        return repr(step.argval)

    signature = [code.co_varnames, code.co_argcount, code.co_kwonlyargcount]
    return [signature, *([step.opname, argument(step)] for step in steps)]


def _syntax_tree(code: CodeType) -> str | None:
    """Return the normalised source of the code, or None if no file or cell holds it any more.

    A file may have been edited since it was imported, so the source must compile to this code.
    """
    linecache.checkcache(code.co_filename)
    nodes, compiled = _definitions("".join(linecache.getlines(code.co_filename)))
    wanted = _instructions(code)
    namesakes = [one for one in compiled if one.co_name == code.co_name]
    for one in sorted(namesakes, key=lambda one: one != code):
        if _instructions(one) == wanted and (found := [n for n in nodes if _defines(n, one)]):
            return _without_docstrings(deepcopy(found[-1]))  # The innermost
    return None


def _defines(node: ast.AST, code: CodeType) -> bool:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        first = min(one.lineno for one in (node, *node.decorator_list))
        return (node.name, first) == (code.co_name, code.co_firstlineno)
    assert isinstance(node, ast.Lambda)
    # Lambdas may share a line, so it takes the columns to tell them apart.
    start = (node.body.lineno, node.body.col_offset)
    end = (node.body.end_lineno or 0, node.body.end_col_offset or 0)
    return (code.co_name, code.co_firstlineno) == ("<lambda>", node.lineno) and all(
        start <= (line, column) < end
        for line, _, column, end_column in code.co_positions()
        if line and end_column and column is not None
    )


@lru_cache(maxsize=32)
def _definitions(source: str) -> tuple[list[ast.AST], list[CodeType]]:
    """Return the functions in a file or a cell, as trees and as code."""
    nodes: list[ast.AST] = []
    compiled: list[CodeType] = []
    with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        tree = _parse(source)
        nodes = [node for node in ast.walk(tree) if isinstance(node, _DEFINITIONS)]
        # IPython compiles each statement alone, which can give other bytecode.
        for body in (tree.body, *([statement] for statement in tree.body)):
            module = ast.Module(body, [])
            compiled += _codes(compile(module, "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT))
    return nodes, compiled


def _parse(source: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):  # Whoever runs it is warned already.
        return ast.parse(source)


def _without_docstrings(tree: ast.AST) -> str:
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            node.body = node.body[ast.get_docstring(node) is not None :]
    return ast.unparse(tree)
