"""Turn a model's address on the Hugging Face Hub into a local file."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from nawah_lib.runs.errors import InputError
from nawah_lib.runs.paths import resolve

_REPOSITORY = r"(?P<repository>\w[\w.-]*/\w[\w.-]*)"
_ADDRESSES = [
    re.compile(rf"(?:hf://)?{_REPOSITORY}(?:@(?P<revision>[^/:]+))?(?:[/:](?P<file>.*))?"),
    re.compile(
        rf"https://(?:huggingface|hf)\.co/{_REPOSITORY}"
        r"(?:/(?:resolve|blob|tree)/(?P<revision>[^/?]+))?(?:/(?P<file>[^?]*))?(?:\?.*)?"
    ),
]


def locate(location: str | os.PathLike[str]) -> str:
    """Make a path absolute, and write a bare `owner/repository` as `hf://owner/repository`."""
    text = os.fspath(location)
    bare = isinstance(location, str) and _is_bare_address(text, Path(resolve(text.split("/")[0])))
    return f"hf://{text}" if bare else resolve(text)


def _is_bare_address(text: str, owner: Path) -> bool:
    """Whatever could be a path is one: `models/a.gguf`, or anything under a folder that exists."""
    found = None if "://" in text else _ADDRESSES[0].fullmatch(text)
    return bool(found and not found["repository"].endswith(".gguf") and not owner.exists())


def fetch(location: str | os.PathLike[str]) -> Path:
    """Return a local path as it is, or download an address into the Hub's cache.

    An address is `hf://owner/repository/file.gguf`, with `@revision` after the repository if
    wanted, or the file's web address. Without a file, the repository's only GGUF file or else its
    only Q1_0 one is meant; `:TEXT` in place of the file picks by a part of the name.
    """
    text = os.fspath(location)
    bare = isinstance(location, str) and _is_bare_address(text, Path(text.split("/")[0]))
    if not bare and "://" not in text:
        return Path(text).expanduser()
    if not (found := _ADDRESSES[0].fullmatch(text) or _ADDRESSES[1].fullmatch(text)):
        raise InputError(
            f"{text}: not an address on the Hugging Face Hub. "
            "Write hf://owner/repository/file.gguf, or download the file and give its path."
        )
    from huggingface_hub import HfApi

    client = HfApi(os.environ.get("HF_ENDPOINT"))
    repository, name = found["repository"], unquote(found["file"] or "")
    revision = found["revision"] and unquote(found["revision"])
    try:
        if not name.endswith(".gguf"):
            name = _choose(text, client.list_repo_files(repository, revision=revision), name)
        return Path(client.hf_hub_download(repository, name, revision=revision))
    except InputError:
        raise
    except Exception as error:  # The Hub's client and its HTTP library raise many kinds.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(
            f"{text}: no such local file, and it cannot be fetched from the Hub ({cause}). "
            "Check the address, the network and, for a gated model, `hf auth login`."
        ) from error


def _choose(address: str, files: list[str], part: str) -> str:
    every = [name for name in files if name.endswith(".gguf")]
    fitting = [name for name in every if part.lower() in name.lower()]
    if len(fitting) > 1:
        fitting = [name for name in fitting if "q1_0" in name.lower()]
    if len(fitting) != 1:
        raise InputError(
            f"{address}: name one GGUF file after the repository. "
            f"It has: {', '.join(every) or 'none'}."
        )
    return fitting[0]
