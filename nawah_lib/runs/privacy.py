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
# The folders of an absolute path in a sentence. Between quotes their names may hold any spaces,
# and elsewhere a few plain words.
_NAME = r"""(?![(\[\\^])(?:[^/\s'"`<>]+|(?:[\w&-]+ ){1,3}[\w-]+)"""
_FOLDERS = re.compile(
    r"""(?<=['"`])/(?![(\[\\^])(?:[^/\n'"`<>]+/)+|(?<=file://)/\S*/"""
    rf"""|(?<![^\s(\[=,'"`])/(?:{_NAME}/)+"""
)
_SECRET = re.compile(
    r"api_?key|secret|password|(db|user|admin|smtp)_pass$|(hf|api|auth|access)_token", re.IGNORECASE
)
_RANDOM = re.compile(r"(sk-|hf_|ghp_)\S+|(?=.*\d)(?=.*[A-Za-z])[\w+/=.-]{16,}")


def public(value: Any) -> Any:
    """Return a path, an address, a sentence, or a list or map of them, as others may see it.

    Addresses lose their credentials and query, paths in the project become relative to it, and any
    other path keeps only its last name.
    """
    root, home = project_root(), Path.home()

    def shown(text: str) -> str:
        if re.match(r"/.*/|\.\./|~/", text) and not re.search(r"\n|:|\s/", text):
            inside = portable(text)
            return ELSEWHERE + Path(text).name if inside == text else inside
        text = redact(text)
        # These two are known whole, so a space in their names does not end them.
        for folder, short in ((root, ""), (home, "/~/")):
            if folder.name:
                text = re.sub(rf"(?<![\w/.]){re.escape(str(folder))}/", short, text)
        return _FOLDERS.sub(ELSEWHERE, text)

    return map_texts(shown, value)


def without_secrets(value: Any, found: list[str] | None = None) -> Any:
    """Leave out, at any depth, the entries of a map that are credentials. `found` gets them.

    `label_key` and `mask_token` are ordinary names, so there the value must look random.
    """
    if isinstance(value, list):
        return [without_secrets(item, found) for item in value]
    if not isinstance(value, Mapping):
        return value
    kept = {}
    for name, item in value.items():
        is_key = str(name).lower().endswith(("key", "token"))
        if isinstance(item, str) and (
            _SECRET.search(str(name)) or is_key and _RANDOM.fullmatch(item)
        ):
            (found if found is not None else []).append(item)
        else:
            kept[name] = without_secrets(item, found)
    return kept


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
