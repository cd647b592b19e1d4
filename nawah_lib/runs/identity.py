"""Rule 2: what identifies a result, and the one comparison of two identities.

An identity is a flat map. Its keys are settings, `input NAME`, `kinds NAME` (of its files),
`function NAME`, `resolved` and `dry step`. Earlier releases recorded less, and what a record lacks
cannot differ.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from pathlib import PurePath
from typing import Any

from nawah_lib.runs.addresses import redact
from nawah_lib.runs.errors import Reason
from nawah_lib.runs.privacy import public

TOLERANCE = 1e-4  # Of a dry step's numbers, which another processor rounds differently
RESOLVED, DRY_STEP = "resolved", "dry step"
UNHASHABLE = "unhashable"  # Marks the digest of a value that could not be fingerprinted

Identity = Mapping[str, Any]


def make_identity(
    settings: Identity,
    inputs: Mapping[str, Mapping[str, Any]],
    functions: Identity | None = None,
    resolved: Identity | None = None,
    dry_step: Identity | None = None,
) -> dict[str, Any]:
    """Join all that decides a result. What is empty, or a default function, has no key."""
    return {
        **settings,
        **{f"input {name}": one["fingerprint"] for name, one in inputs.items()},
        **{f"kinds {name}": one["kinds"] for name, one in inputs.items() if "kinds" in one},
        **{f"function {name}": one for name, one in sorted((functions or {}).items())},
        **{name: one for name, one in ((RESOLVED, resolved), (DRY_STEP, dry_step)) if one},
    }


def differences(old: Identity, new: Identity, located: Collection[str] = ()) -> list[Reason]:
    """Say how `new` would give another result than `old`; an empty list if it would not.

    The settings in `located` only say where inputs lie, so they may change if no input did.
    """
    reasons = [reason for key in {**new, **old} for reason in _compare(key, old, new)]
    if not any(reason.kind == "input" for reason in reasons):
        moved = [name for name in located if _shape(old.get(name)) == _shape(new.get(name))]
        reasons = [one for one in reasons if one.kind != "setting" or one.name not in moved]
    return sorted(reasons, key=lambda reason: reason.name == DRY_STEP)  # Its cause comes first.


def describe_changes(old: Identity, new: Identity) -> list[Reason]:
    """Return a phrase for each key of `new` that had another value in `old`."""
    return [
        Reason("setting", name, redact(f"{name} was {old.get(name)!r} and is now {value!r}"))
        for name, value in new.items()
        if not _same(old.get(name), value)
    ]


def _compare(key: str, old: Identity, new: Identity) -> Iterator[Reason]:
    was, now = old.get(key), new.get(key)
    kind, _, name = key.partition(" ")
    if kind == "input" and name:
        if was != now:
            yield Reason("input", name, f"its input {name} changed")
    elif kind == "kinds" and name:
        if was and now and was != now and old.get(f"input {name}") == new.get(f"input {name}"):
            yield Reason(
                "input", name, f"a file of its input {name} has another extension or split"
            )
    elif kind == "function" and name:
        if phrase := _function_change(was, now):
            yield Reason("function", name, f"its function {name} {phrase}")
    elif key == RESOLVED:
        yield from describe_changes(was or {}, _recorded_in(was, now))
    elif key == DRY_STEP:
        for part, value in _recorded_in(was, now).items():
            if not _close(before := old[key][part], value):
                values = f", {value:.6g} for {before:.6g}" if isinstance(value, float) else ""
                yield Reason(
                    "function",
                    DRY_STEP,
                    f"a dry step differs in its {part.replace('_', ' ')}{values}, so something "
                    "that the training uses has changed",
                )
                break
    elif key in new:
        yield from describe_changes(old, {key: now})
    elif was is not None:
        yield Reason("setting", key, redact(f"{key} was {was!r} and is now gone"))


def _recorded_in(was: Identity | None, now: Identity | None) -> dict[str, Any]:
    return {name: value for name, value in (now or {}).items() if name in (was or {})}


def _function_change(was: Any, now: Any) -> str:
    if now is None:
        return "was your own and is now the default"
    if was is None:
        return "was the default and is now your own"
    if isinstance(was, str) or isinstance(now, str):  # One digest, or that of the second release
        return "changed" * (type(was) is type(now) and was != now)
    if unknown := [part for part, digest in now.items() if UNHASHABLE in digest]:
        return f"names {unknown[0]}, which cannot be fingerprinted, so it may have changed"
    parts = [part for part in {**now, **was} if was.get(part) != now.get(part)]
    return f"changed in {', '.join(parts[:3])}" if parts else ""


def _same(was: Any, now: Any) -> bool:
    """Compare a recorded value, which may be in its public form, with today's."""
    if isinstance(was, Mapping) and isinstance(now, Mapping):
        # The order of a map matters: it numbers the languages.
        return _same([*was.items()], [*now.items()])
    if isinstance(was, list | tuple) and isinstance(now, list | tuple):
        return len(was) == len(now) and all(map(_same, was, now))
    if was == now:
        return True
    is_text = isinstance(was, str) and isinstance(now, str)
    return is_text and (redact(was) in (redact(now), public(now)) or public(was) == now)


def _close(was: Any, now: Any) -> bool:
    if isinstance(was, float) and isinstance(now, float):
        return math.isclose(was, now, rel_tol=TOLERANCE) or repr(was) == repr(now)
    return was == now


def _shape(value: Any) -> Any:
    """Keep what a location says besides a place: names, order, and file extensions."""
    if isinstance(value, Mapping):
        return [(name, _shape(one)) for name, one in value.items()]
    if isinstance(value, list | tuple):
        return [_shape(one) for one in value]
    if not (isinstance(value, str) and value):
        return value
    path = PurePath(redact(value))
    return path.suffixes[-2:] if path.suffix in (".gz", ".bz2", ".xz", ".zst") else [path.suffix]
