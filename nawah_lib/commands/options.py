"""Command-line flags, derived from the fields of a settings class."""

import argparse
import os
from collections.abc import Container, Iterable, Mapping
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from nawah_lib.runs.addresses import is_remote, redact
from nawah_lib.runs.settings import Settings


def add_flags(
    parser: argparse.ArgumentParser,
    settings: type[Settings],
    names: Iterable[str] | None = None,
    *,
    defaults: Mapping[str, Any] | None = None,
    show_defaults: bool = True,
    one_dash: Container[str] = (),
) -> None:
    """Add a `--flag` for each named field (all, by default), with its description as help.

    A bool gets `--no-flag` too, and a list takes several words. Anything but numbers and text is
    one word of YAML. `defaults` are the command's own, where they differ from the class's. Turn
    `show_defaults` off where a profile decides them. A flag that is not given is None in `args`.
    The names in `one_dash` are also taken as `-flag`.
    """
    fields = settings.fields()
    names = list(fields if names is None else names)
    for name in names:
        field, own = fields[name], (defaults or {}).get(name)
        default = field.default if own is None else own
        text = field.description or ""
        if show_defaults and default and not field.is_required():
            words = " ".join(map(str, default)) if isinstance(default, list) else default
            text += f" (default: {words})"
        how = _how_to_read(field.annotation)
        if "nargs" in how and own is None:
            how["action"] = "extend"
        flag = f"--{name.replace('_', '-')}"
        flags = [flag, flag[1:]] if name in one_dash else [flag]
        parser.add_argument(*flags, default=own, help=text.replace("%", "%%"), **how)
    parser.set_defaults(flags=[*(parser.get_default("flags") or ()), *names])


def read_flags(args: argparse.Namespace, settings: type[Settings]) -> dict[str, Any]:
    """Return the values of this class's flags that were given, ready to be passed to it."""
    values = {}
    for name, field in settings.fields().items():
        if name in args.flags and (value := getattr(args, name)) is not None:
            is_yaml = isinstance(value, str) and field.annotation is not str
            values[name] = settings.parse(name, value) if is_yaml else value
    return values


def _how_to_read(annotation: Any) -> dict[str, Any]:
    """Return the options of `add_argument` for a field of this type."""
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _how_to_read(parts[0])
    if origin in (Union, UnionType) and parts[1:] == (NoneType,):
        if "type" in (how := _how_to_read(parts[0])) and "nargs" not in how:
            return how
    elif origin is list:
        return {**_how_to_read(parts[0]), "nargs": "+"}
    elif origin is Literal:
        return {"metavar": "|".join(map(str, parts))}
    elif annotation is bool:
        return {"action": argparse.BooleanOptionalAction}
    elif annotation in (int, float):
        return {"type": annotation, "metavar": "N"}
    return {"metavar": "VALUE"}


def language_and_path(text: str) -> tuple[str, str]:
    """Read an argument written as LANG=PATH."""
    language, _, path = text.partition("=")
    if not language or not path or is_remote(language):
        wrong = redact(text)
        raise argparse.ArgumentTypeError(f"{wrong!r} is not LANG=PATH, such as 'ar=data/*.jsonl'")
    return language, path


def add_labelled_paths(parser: Any, flag: str, metavar: str, text: str) -> None:
    """Add a flag that takes any number of NAME=PATH; `by_label` reads its value."""
    how = {"type": language_and_path, "nargs": "+", "action": "extend"}
    parser.add_argument(flag, metavar=f"{metavar}=PATH", help=text, **how)


def by_label(pairs: Iterable[tuple[str, str]] | None) -> dict[str, list[str]]:
    """Return each label's paths, in the order given."""
    paths: dict[str, list[str]] = {}
    for label, path in pairs or ():
        paths.setdefault(label, []).append(os.path.expanduser(path))  # noqa: PTH111 (or an address)
    return paths
