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
_PREFERRED = ("Q1_0", "Q2_0", "PQ2_0")  # The types that the kernel multiplies
_HEADER_BYTES = 16 << 20  # A header with 250,000 tokens takes 11 MiB.
Preview = Callable[[Path, bytes], None]


def locate(location: str | os.PathLike[str], absolute: Callable[[Any], str] = resolve) -> str:
    """Make a path absolute, and write a bare `owner/repository` as `hf://owner/repository`.

    Whatever could be a path is one: `models/a.gguf`, or anything under a folder that exists.
    """
    bare = isinstance(location, str) and re.fullmatch(_BARE, location)
    return (
        f"hf://{location}" if bare and not Path(absolute(bare[1])).exists() else absolute(location)
    )


def fetch(location: str | os.PathLike[str], preview: Preview | None = None) -> Path:
    """Return a local path as it is, or download an address into the Hub's cache.

    An address is `hf://owner/repository[@revision]/file.gguf`, or the file's web address. Without
    a file, the repository's only GGUF file is meant, or else its Q1_0, Q2_0 or PQ2_0 one; `:TEXT`
    in place of the file picks by a part of the name. Before a download, `preview` gets the file's
    name and its first bytes, and may refuse it.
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
            cache = Path(
                client.snapshot_download(**where, allow_patterns=[], local_files_only=True)
            )
            cached = sorted(path.relative_to(cache).as_posix() for path in cache.rglob("*"))
            name = _choose(address, cached, name)
            warn(f"{address}: the Hub is offline, so {name} was chosen among the cached files.")
        elif not name.endswith(".gguf"):
            name = _choose(address, client.list_repo_files(**where), name)
        known = hub.is_offline_mode() or hub.try_to_load_from_cache(filename=name, **where)
        if preview and not known:
            url = hub.hf_hub_url(filename=name, endpoint=client.endpoint, **where)
            preview(Path(uri.id, name), _first_bytes(url))
        return Path(client.hf_hub_download(filename=name, **where))
    except InputError:
        raise
    except Exception as error:  # The Hub's client and its HTTP library raise many kinds.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(
            f"{location}: no such local file, and it cannot be fetched from the Hub ({cause}). "
            "Check the address, the network, HF_HUB_OFFLINE and, if it is gated, `hf auth login`."
        ) from error


def _first_bytes(url: str) -> bytes:
    from huggingface_hub import get_session, utils

    headers = utils.build_hf_headers(headers={"Range": f"bytes=0-{_HEADER_BYTES - 1}"})
    with get_session().stream("GET", url, headers=headers, timeout=60) as response:
        utils.hf_raise_for_status(response)
        return next(response.iter_bytes(_HEADER_BYTES), b"")  # A mirror may ignore the range.


def _choose(address: str, files: list[str], part: str) -> str:
    every = [name for name in files if name.endswith(".gguf")]
    if not every and any(name.endswith(".safetensors") for name in files):
        raise unconverted(address.removeprefix("hf://"), files)
    matching = [name for name in every if part.lower() in name.lower()]
    for kind in _PREFERRED:  # TQ1_0 and PTQ1_0 are other types than Q1_0.
        if named := [name for name in matching if re.search(f"(?i)(?<![a-z]){kind}", name)]:
            matching = named
            break
    if len(matching) != 1:
        raise InputError(
            f"{address}: name one GGUF file after the repository. "
            f"It has: {', '.join(every) or 'none'}."
        )
    return matching[0]


def unconverted(model: str, files: list[str]) -> InputError:
    """Return the error for a folder of safetensors, with the command that converts it."""
    if "adapter_config.json" in files:
        command = shlex.join(["python", "convert_lora_to_gguf.py", model, "--outfile", "lora.gguf"])
        return InputError(
            f"{model}: a PEFT adapter, not a GGUF file. In llama.cpp's source, run `{command} "
            "--base BASE` on its local folder, where BASE is the folder of its base model. Then "
            "name lora.gguf as the adapter, beside a GGUF file of that base."
        )
    command = shlex.join(["nawah", "convert", model, "-o", f"{Path(model).name}.gguf"])
    return InputError(
        f"{model}: a safetensors model, not a GGUF file. Run `{command}`, and name that file."
    )
