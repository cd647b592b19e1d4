"""Keep each finished run with its identity, so that a stopped evaluation resumes."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nawah_lib.runs.files import write_json
from nawah_lib.runs.fingerprint import fingerprint_value
from nawah_lib.runs.identity import DRY_STEP, differences

Identity = dict[str, Any]


def _key(identity: Identity) -> str:
    """Fingerprint all but the dry step, whose figures need only be close."""
    return fingerprint_value({**identity, DRY_STEP: None})


def write_result(path: Path, identity: Identity, result: Any) -> None:
    """Store a result that JSON can hold, with what it was made from."""
    record = {"identity": identity, "result": result, "digest": fingerprint_value(result)}
    write_json(path, {"format_version": 1, **record})


def read_result(path: Path, identity: Identity) -> tuple[Any, list[str]]:
    """Return the stored result if it is whole and of this identity, or None and what differs."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        record = json.loads(path.read_bytes())
        changes: list[str] = [*differences(record["identity"], identity)]
        if changes or _key(record["identity"]) != _key(identity):
            return None, changes
        if record["digest"] == fingerprint_value(record["result"]):
            return record["result"], []
    return None, []


@dataclass
class Cache:
    """A folder of results, each named after its identity. It may be deleted at any time."""

    folder: Path
    hits: int = 0

    def get(self, identity: Identity, compute: Callable[[], Any]) -> Any:
        """Return the stored result, or compute and store it."""
        path = self.folder / "evaluations" / f"{_key(identity)}.json"
        result, _ = read_result(path, identity)
        self.hits += result is not None
        if result is None:
            result = compute()
            write_result(path, identity, result)
        return result
