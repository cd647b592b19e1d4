"""Find a record's fields by the names that users give them."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import reduce
from itertools import islice
from operator import getitem
from typing import Any

from nawah_lib.corpus.options import Fault

Keys = Mapping[str, Sequence[str]]
"""What a field holds, such as "text" -> the names that it may have. `text_key` names the text."""


def missing_field(line: int, keys: Keys, found: Iterable[str]) -> Fault:
    """Return the fault of a record, or a header, whose fields are `found` and lack all `keys`."""
    names = [name[:40] for name in islice(found, 20)]
    wanted = " or ".join(repr(usual[0]) for usual in keys.values())
    advice = ", or ".join(f"{role}_key to the field that holds the {role}" for role in keys)
    return Fault("missing_text", line, f"no field {wanted}; found {names}. Set {advice}.")


def find_key(names: Collection[str], key: str) -> str | None:
    """Return the one of `names` that is `key`, or else is it but for case and outer spaces."""
    if key in names:
        return key
    wanted = key.strip().casefold()
    return next((name for name in names if name.strip().casefold() == wanted), None)


def find_path(fields: Any, key: str) -> list[str] | None:
    """Return the names that lead to `key`, where `a.b` is a field `a.b`, or else `b` inside `a`."""
    if not isinstance(fields, Mapping):
        return None
    if (name := find_key(fields, key)) is not None:
        return [name]
    for dot in re.finditer(r"\.", key):
        outer = find_key(fields, key[: dot.start()])
        if outer is not None and (inner := find_path(fields[outer], key[dot.end() :])):
            return [outer, *inner]
    return None


def value_at(fields: Any, path: Sequence[str]) -> Any:
    """Return the value that `find_path` found."""
    return reduce(getitem, path, fields)


def field_names(fields: Mapping[str, Any], depth: int = 3) -> Iterator[str]:
    """Yield the keys that a user could choose, with nested ones as `a.b`."""
    for name, value in fields.items():
        if isinstance(value, Mapping) and value and depth:
            yield from (f"{name}.{inner}" for inner in field_names(value, depth - 1))
        else:
            yield name
