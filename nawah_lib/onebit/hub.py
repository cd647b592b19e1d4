"""Find a GGUF file by its path, or by its address on the Hugging Face Hub."""

import os
import re
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nawah_lib.runs.addresses import is_remote, redact
from nawah_lib.runs.errors import InputError, warn
from nawah_lib.runs.files import resolve

_BARE = r"(\w[\w.-]*)/\w[\w.-]*(?<!\.gguf)([@/:].*)?"


def locate(location: str | os.PathLike[str], absolute: Callable[[Any], str] = resolve) -> str:
    """Make a path absolute, and write a bare `owner/repository` as `hf://owner/repository`.

    Whatever could be a path is one: `models/a.gguf`, or anything under a folder that exists.
    """
    bare = isinstance(location, str) and re.fullmatch(_BARE, location)
    return (
        f"hf://{location}" if bare and not Path(absolute(bare[1])).exists() else absolute(location)
    )


def fetch(location: str | os.PathLike[str]) -> Path:
    """Return a local path as it is, or download an address into the Hub's cache.

    An address is `hf://owner/repository[@revision]/file.gguf`, or the file's web address. Without
    a file, the repository's only GGUF file or else its only Q1_0 one is meant; `:TEXT` in place of
    the file picks by a part of the name.
    """
    address = redact(locate(location, os.fspath))
    if not is_remote(address):
        return Path(address).expanduser()
    import huggingface_hub as hub

    client = hub.HfApi(os.environ.get("HF_ENDPOINT"))
    try:
        uri = hub.parse_hf_uri(re.sub(r"^(hf://[^/]+/[^/:]+):", r"\1/", address))
        name = uri.path_in_repo
        where: dict[str, Any] = {"repo_id": uri.id, "repo_type": uri.type, "revision": uri.revision}
        if not name.endswith(".gguf") and hub.is_offline_mode():
            cache = Path(client.snapshot_download(**where, allow_patterns=[]))
            cached = sorted(path.relative_to(cache).as_posix() for path in cache.rglob("*"))
            name = _choose(address, cached, name)
            warn(f"{address}: the Hub is offline, so {name} was chosen among the cached files.")
        elif not name.endswith(".gguf"):
            name = _choose(address, client.list_repo_files(**where), name)
        return Path(client.hf_hub_download(filename=name, **where))
    except InputError:
        raise
    except Exception as error:  # The Hub's client and its HTTP library raise many kinds.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(
            f"{location}: no such local file, and it cannot be fetched from the Hub ({cause}). "
            "Check the address, the network, HF_HUB_OFFLINE and, if it is gated, `hf auth login`."
        ) from error


def _choose(address: str, files: list[str], part: str) -> str:
    every = [name for name in files if name.endswith(".gguf")]
    if not every and any(name.endswith(".safetensors") for name in files):
        raise unconverted(address.removeprefix("hf://"))
    matching = [name for name in every if part.lower() in name.lower()]
    if len(matching) > 1:  # The ternary TQ1_0 and PTQ1_0 are other types.
        matching = [name for name in matching if re.search(r"(?i)(?<![a-z])q1_0", name)]
    if len(matching) != 1:
        raise InputError(
            f"{address}: name one GGUF file after the repository. "
            f"It has: {', '.join(every) or 'none'}."
        )
    return matching[0]


def unconverted(model: str) -> InputError:
    """Return the error for a safetensors model, with the command that converts it."""
    command = shlex.join(["nawah", "convert", model, "-o", f"{Path(model).name}.gguf"])
    return InputError(
        f"{model}: a safetensors model, not a GGUF file. Run `{command}`, and name that file."
    )
