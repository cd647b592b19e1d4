"""Fingerprints of the user's functions: their source, and the content of all that they name."""

import dis
import inspect
import json
import linecache
import pickle
import re
import sys
import textwrap
import uuid
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, cached_property
from importlib import import_module
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path, PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

from joblib.hashing import NumpyHasher

from nawah_lib.runs.files import is_users_file, portable
from nawah_lib.runs.fingerprint import fingerprint_value
from nawah_lib.runs.identity import UNHASHABLE
from nawah_lib.runs.settings import StageSettings

# What building, saving or loading a model writes into its config
_SAVED = re.compile(r"nawah_|architectures$|dtype$|transformers_version$|_name_or_path$")
_READS_A_NAME = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
_READS_AN_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")


class FunctionPrint:
    """What a callable does, alike in any process.

    `parts` has a digest for the source of each of the user's functions that it reaches, and for
    each value that those name. `sources` has [name, source] of the functions. Functions and classes
    of Nawah and of installed packages count by their names.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.parts: dict[str, str] = {}
        self.sources: list[list[str]] = []
        self._reached: list[Any] = []
        self._add("what was passed", function)
        for one in self._reached:  # The list grows on the way.
            for name, value in self._class(one) if isinstance(one, type) else self._function(one):
                self._add(name, value)

    def reference(self, definition: Any) -> int:
        """Return the number of one of the user's functions or classes, which is described later."""
        if not any(definition is one for one in self._reached):
            self._reached.append(definition)
        return next(number for number, one in enumerate(self._reached) if one is definition)

    def _add(self, name: str, value: Any) -> None:
        try:
            with warnings.catch_warnings(action="ignore"):
                digest = _Hasher(self).hash(value)
        except Exception:  # Such as an open file or a generator; pickling raises many kinds.
            digest = f"{UNHASHABLE} {uuid.uuid4().hex}"
        self.parts[name] = digest + self.parts.get(name, "")  # Two functions may share a name.

    def _function(self, function: FunctionType) -> Iterator[tuple[str, Any]]:
        code = function.__code__
        if source := _source(code, code.co_filename):
            self.sources.append([code.co_qualname, source])
        yield f"the code of {code.co_name}", source or _instructions(code)
        given = (function.__defaults__, function.__kwdefaults__, vars(function))
        if any(given):
            yield f"the defaults of {code.co_name}", given
        yield from sorted(dict(_named_values(function)).items())

    def _class(self, cls: type) -> Iterator[tuple[str, Any]]:
        """A class that was defined in a cell has no source, so it counts by its members."""
        yield f"the bases of {cls.__name__}", cls.__bases__
        members = {name: _unwrapped(one) for name, one in sorted(vars(cls).items())}
        methods = {name: one for name, one in members.items() if isinstance(one, FunctionType)}
        read = {name for method in methods.values() for name in method.__code__.co_names}
        for name, member in members.items():
            if name in methods:  # Those that `dataclass` writes differ between versions of Python.
                counts = not member.__code__.co_qualname.startswith("__create_fn__")
            else:  # Python and libraries leave notes on a class when it is used.
                counts = name[0] != "_" or (name[1:2] != "_" and name in read)
            if counts and not (issubclass(cls, tuple) and name == "__new__"):
                yield f"{cls.__name__}.{name}", member


class _Hasher(NumpyHasher):
    """joblib's hash, with a stable form for what it would hash by address or refuse."""

    _batch_setitems = pickle._Pickler._batch_setitems  # type: ignore[attr-defined] # Order counts.

    def __init__(self, owner: FunctionPrint) -> None:
        super().__init__()
        self._owner = owner

    def save(self, value: Any) -> None:
        super().save(self._stable(_unwrapped(value)))

    def _stable(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if type(value) in (str, int, float, tuple, list):
            return value
        if isinstance(value, type | FunctionType):
            if _is_users(value):
                return "yours", self._owner.reference(value)
            # Only the package counts, since a name may move between its modules.
            name = f"{str(value.__module__).partition('.')[0]}.{value.__qualname__}"
            return (name, _closure(value)) if "<locals>" in name and callable(value) else name
        if isinstance(value, ModuleType):
            own = {k: v for k, v in vars(value).items() if k[0] != "_"} if _is_users(value) else {}
            return value.__name__, {k: v for k, v in own.items() if not inspect.ismodule(v)}
        if torch and isinstance(value, torch.Tensor):
            flat = value.detach().cpu().contiguous().reshape(-1)
            return str(value.dtype), list(value.shape), flat.view(torch.uint8).numpy()
        if torch and isinstance(value, torch.nn.Module):  # Libraries add hooks when it is called.
            state = {k: v for k, v in vars(value).items() if "hook" not in k and k != "training"}
            return type(value), state
        package = {cls.__module__.partition(".")[0] for cls in type(value).__mro__}
        if "transformers" in package and hasattr(value, "to_diff_dict"):
            return type(value), {k: v for k, v in value.to_dict().items() if not _SAVED.match(k)}
        backend: Any = value
        if "transformers" in package:
            backend = getattr(value, "backend_tokenizer", None)
        if type(backend).__name__ == "Tokenizer" and hasattr(backend, "to_str"):
            # Each call leaves its padding and truncation behind.
            return json.loads(backend.to_str()) | {"padding": None, "truncation": None}
        if cached := _cached_properties(value.__class__):
            return type(value), {k: v for k, v in vars(value).items() if k not in cached}
        match value:
            case dict() if len(value) > 255 and set(map(type, value.values())) == {int}:
                return sorted(value.items(), key=repr)  # A vocabulary comes in a random order.
            case set() | frozenset():
                return "set", sorted(_Hasher(self._owner).hash(item) for item in value)
            case property():
                return value.fget, value.fset
            case PurePath():
                return portable(value)
            case StageSettings():  # `force` and the run's folder change no result.
                return value.identity()
        return value


@cache
def _cached_properties(cls: Any) -> set[str]:
    members = (item for base in cls.__mro__ for item in vars(base).items())
    return {name for name, member in members if isinstance(member, cached_property)}


def _unwrapped(value: Any) -> Any:
    """Take libraries' wrappers off a function: torch adds one to `step` when it is first used."""
    if isinstance(value, staticmethod | classmethod):
        return _unwrapped(value.__func__)
    if isinstance(value, cached_property):
        return value.func
    if not callable(value) or isinstance(value, type) or inspect.ismethod(value):
        return value
    inner = getattr(value, "__dict__", {}).get("__wrapped__")
    is_users = _is_users(value if isinstance(value, FunctionType) else type(value))
    return value if inner is None or is_users else _unwrapped(inner)


def _is_users(thing: type | FunctionType | ModuleType) -> bool:
    if isinstance(thing, FunctionType):
        return is_users_file(thing.__code__.co_filename)
    module = thing if isinstance(thing, ModuleType) else sys.modules.get(thing.__module__)
    if module is None:  # A class from a file that was loaded by its path
        return True
    file = vars(module).get("__file__") or next(iter(vars(module).get("__path__", ())), None)
    return module.__name__ == "__main__" or bool(file and is_users_file(file))


def _closure(function: Any) -> dict[str, Any]:
    values = {}
    for at, cell in enumerate(getattr(function, "__closure__", None) or ()):
        with suppress(ValueError):  # Not assigned yet
            values[function.__code__.co_freevars[at]] = cell.cell_contents
    return values


def _named_values(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """Yield what a function reads from outside. Of `data.vocabulary`, that is not all of `data`."""
    closure = _closure(function)
    for code in _codes(function.__code__):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for at, step in enumerate(steps):
            name, scope = step.argval, closure if "DEREF" in step.opname else function.__globals__
            if step.opname in _READS_A_NAME and name in scope and not name.startswith("__"):
                chain = takewhile(lambda one: one.opname in _READS_AN_ATTRIBUTE, steps[at + 1 :])
                yield _follow(name, scope[name], [one.argval for one in chain])
            elif step.opname == "IMPORT_NAME" and (module := _users_module(function, name)):
                taken = vars(module).keys() & set(code.co_names)
                yield from ((f"{name}.{one}", vars(module)[one]) for one in taken)


def _follow(name: str, value: Any, attributes: list[str]) -> tuple[str, Any]:
    for attribute in attributes:
        if isinstance(value, ModuleType) and not _is_users(value):
            break
        try:
            inner = getattr(value, attribute)
        except Exception:  # The function will say so when it is called.
            break
        if inspect.isbuiltin(inner) or inspect.ismethod(inner):
            break  # A method may read all of its object.
        name, value = f"{name}.{attribute}", inner
    return name, value


def _users_module(function: FunctionType, name: str) -> ModuleType | None:
    """Return the module that a function imports by this name, if it is the user's."""
    for full in (name, f"{function.__globals__.get('__package__')}.{name}".rstrip(".")):
        with suppress(ImportError, ValueError):
            spec = find_spec(full.partition(".")[0])
            if spec and spec.has_location and is_users_file(str(spec.origin)):
                return import_module(full)
    return None


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


@cache
def _source(code: CodeType, file: str) -> str:
    """Return a function's own source, or "" if it has none, or its file has since been edited."""
    with suppress(OSError, SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        source, lines = inspect.getsource(code), linecache.getlines(file)
        is_cell = not Path(file).is_file()
        if is_cell or code in _codes(compile("".join(lines), file, "exec", dont_inherit=True)):
            return _lambda(code, lines) if code.co_name == "<lambda>" else textwrap.dedent(source)
    return ""


def _lambda(code: CodeType, lines: list[str]) -> str:
    """`getsource` gives a lambda's whole statement, which may hold other lambdas, or a secret."""
    spans = [span for span in code.co_positions() if span[3] and None not in span]
    first, start = min((span[0] or 0, span[2] or 0) for span in spans)
    last, end = max((span[1] or 0, span[3] or 0) for span in spans)
    text = [line.encode() for line in lines[first - 1 : last]]  # Columns count bytes.
    text[-1] = text[-1][:end]
    arguments = ", ".join(code.co_varnames)
    return f"lambda {arguments}: {b''.join(text)[start:].decode()}"


def _instructions(code: CodeType) -> str:
    """Describe a function that has no source by its bytecode."""

    def constant(value: Any) -> Any:
        if isinstance(value, CodeType):
            return _instructions(value)
        return sorted(map(repr, value)) if isinstance(value, frozenset) else repr(value)

    constants = [constant(value) for value in code.co_consts]
    return fingerprint_value([code.co_code.hex(), code.co_names, code.co_varnames, constants])
