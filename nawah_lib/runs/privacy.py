"""Rule 5: what people share holds nothing private.

Shared files show paths and addresses through `public`. Full paths stay in one git-ignored file in
the run's folder.
"""

import json
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from nawah_lib.runs.addresses import redact, withhold
from nawah_lib.runs.files import RECORDS, folder_lock, portable, project_root, write_json

ELSEWHERE = "…/"  # Stands for a folder outside the project
_LOCAL = Path(RECORDS, "local.json")
# The folders of an absolute path in a sentence. Between quotes, their names may hold spaces.
_FOLDERS = re.compile(
    r"""(?<=['"`])/(?:[^/\n'"`<>]+/)+|(?<![^\s(\[=,'"`])/(?:[^/\s'"`<>]+/)+|(?<=file://)/\S*/"""
)


def public(value: Any) -> Any:
    """Return a path, an address, a sentence, or a list or map of them, as others may see it.

    Addresses lose their credentials and query, paths in the project become relative to it, and any
    other path keeps only its last name.
    """
    root, home = project_root(), Path.home()

    def shown(text: str) -> str:
        if text.startswith("/") and text.count("/") > 1 and not re.search(r"\n|:|\s/", text):
            inside = portable(text)
            return ELSEWHERE + Path(text).name if inside == text else inside
        text = redact(text)
        # These two are known whole, so a space in their names does not end them.
        for folder, short in ((root, ""), (home, "/~/")):
            if folder.name:
                text = re.sub(rf"(?<![\w/.]){re.escape(str(folder))}/", short, text)
        return _FOLDERS.sub(ELSEWHERE, text)

    return map_texts(shown, value)


def map_texts(change: Callable[[str], str], value: Any) -> Any:
    """Apply `change` to each text with a slash in a value, or in its lists and maps."""
    if isinstance(value, str | os.PathLike):
        return change(text) if "/" in (text := os.fspath(value)) else text
    if isinstance(value, list | tuple):
        return [map_texts(change, item) for item in value]
    if not isinstance(value, Mapping):
        return value
    mapped: dict[Any, Any] = {}
    for key, item in value.items():
        key = map_texts(change, key)
        while key in mapped:  # Two files of one name, from different folders
            key += "'"
        mapped[key] = map_texts(change, item)
    return mapped


def remember(run_dir: Path, key: str, value: Any) -> None:
    """Keep a value, with its full paths and without credentials, in the run's git-ignored file."""
    with folder_lock(run_dir / _LOCAL.name, wait=60):
        (run_dir / RECORDS / ".gitignore").write_text("*\n")
        write_json(run_dir / _LOCAL, _local(run_dir) | {key: map_texts(withhold, value)})


def recall(run_dir: Path, key: str) -> Any:
    """Return what `remember` kept, or None, as in a run that someone else has shared."""
    return _local(run_dir).get(key)


def _local(run_dir: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((run_dir / _LOCAL).read_bytes()))
    return {}
