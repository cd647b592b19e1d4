"""Keep a finished run with its identity, so that a stopped evaluation resumes."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nawah_lib.runs.files import write_json
from nawah_lib.runs.fingerprint import fingerprint_value
from nawah_lib.runs.identity import DRY_STEP, Identity, differences


def write_result(path: Path, identity: Identity, result: Any) -> None:
    """Store a result that JSON can hold, with what it was made from."""
    write_json(path, {"format_version": 1, "identity": identity, "result": result})


def read_result(path: Path, identity: Identity) -> tuple[Any, list[str]]:
    """Return the stored result if it is of this identity, or else None; and what differs."""
    try:
        record = json.loads(path.read_bytes())
        changes: list[str] = [*differences(record["identity"], identity)]
        return None if changes else record["result"], changes
    except (OSError, ValueError, KeyError, TypeError):
        return None, []


def cached(folder: Path, identity: Identity, compute: Callable[[], Any]) -> Any:
    """Return the result of this identity that `folder` holds, or compute it and store it there."""
    key = fingerprint_value({**identity, DRY_STEP: None})  # Whose figures need only be close
    path = Path(folder, "evaluations", f"{key}.json")
    if (result := read_result(path, identity)[0]) is None:
        write_result(path, identity, result := compute())
    return result
