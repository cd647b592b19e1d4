"""Files at fsspec addresses: listing them, and trying again when their server fails."""

import glob
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from nawah_lib.runs.addresses import WITHHELD, authorise, withhold
from nawah_lib.runs.errors import InputError, warn

Result = TypeVar("Result")
WAITS = (0.25, 1.0, 3.0, 8.0)  # Seconds before each further try
_pins: dict[str, str] = {}  # A Hub repository -> its commit, while a stage runs


def retrying(address: str, action: Callable[[], Result]) -> Result:
    """Return what `action` returns. A missing file raises FileNotFoundError, at once.

    Any other failure that lasts raises InputError.
    """
    if WITHHELD in authorise(address):
        raise InputError(f"{address}: its query is not stored. Give the whole address again.")
    waits = list(WAITS)
    while True:
        try:
            return action()
        except Exception as error:  # Each file system raises its own kinds.
            # fsspec reports any failure of a web server as a missing file, caused by the truth.
            cause = error.__cause__ or error if isinstance(error, FileNotFoundError) else error
            if isinstance(cause, FileNotFoundError) or _status(cause) in (404, 410):
                raise FileNotFoundError(address) from error
            what = f"{type(cause).__name__}: {' '.join(str(cause).split())[:300]}"
            if (remedy := _lasting_remedy(cause)) or not waits:
                raise InputError(
                    f"{address}: cannot be read ({what}). "
                    f"{remedy or 'Check the network'}, or download the files."
                ) from error
        warn(f"{address}: {what}. Trying again in {waits[0]:g} s.")
        time.sleep(waits.pop(0))


def request(address: str, action: Callable[[Any, str], Result]) -> Result:
    """Return what `action` makes of an address's file system and path, as `retrying` does."""
    import fsspec

    return retrying(address, lambda: action(*fsspec.core.url_to_fs(authorise(address))))


def _lasting_remedy(error: BaseException) -> str:
    """Return the remedy of a failure that another try would repeat, and "" for any other."""
    status = _status(error)
    if type(error).__name__ == "OfflineModeIsEnabled":
        return "HF_HUB_OFFLINE is set, and Hub files are never cached. Unset it"
    if status in (401, 403):
        return "Passwords and tokens are not stored, so give them in the address, log in"
    is_refused = status is not None and status < 500 and status not in (408, 429)
    is_mistake = isinstance(error, PermissionError | ImportError | ValueError)
    return "Check the address" if is_refused or is_mistake else ""


def _status(error: BaseException) -> int | None:
    """Return the HTTP status that aiohttp, requests or httpx put in an error."""
    response = getattr(error, "response", None)
    status = getattr(error, "status", None) or getattr(response, "status_code", None)
    return status if isinstance(status, int) else None


def expand_remote(address: str) -> list[str]:
    """List the files that an address names, in sorted order. Nothing found gives an empty list."""
    try:
        return request(address, partial(_list, address))
    except FileNotFoundError:
        return []


def _list(address: str, system: Any, path: str) -> list[str]:
    is_web = address.startswith(("http://", "https://"))
    # In a web address, "?" starts a query, and every page can pass for a folder.
    if "*" in path or (not is_web and glob.has_magic(path)):
        found = system.glob(path, detail=True)
        names = [name for name, info in found.items() if info["type"] == "file"]
    elif address.endswith("/") or (not is_web and system.isdir(path)):
        names = [name for name in system.find(path) if "/." not in name[len(path.rstrip("/")) :]]
    else:
        system.info(path)
        return [address]
    return sorted(withhold(system.unstrip_protocol(name)) for name in names)


def hub_revisions(addresses: Iterable[str]) -> dict[str, str | None]:
    """Map each Hub repository among some addresses to its commit, which `repo@COMMIT` pins."""
    revisions = {}
    for address in addresses:
        if address.startswith("hf://") and not address.startswith("hf://buckets/"):
            revisions.update(retrying(address, partial(_hub_revision, address)))
    return revisions


@contextmanager
def pinning(revisions: Iterable[Mapping[str, str | None]]) -> Iterator[None]:
    """Make `pinned` name these commits inside the block, so that a repository cannot move."""
    before = dict(_pins)
    _pins.update((root, commit) for one in revisions for root, commit in one.items() if commit)
    try:
        yield
    finally:
        _pins.clear()
        _pins.update(before)


def pinned(location: str) -> str:
    """Return the address to request: with its secrets, and at the Hub commit that is recorded."""
    for root, commit in _pins.items():
        if location.startswith(start := f"hf://{root}/"):
            return f"hf://{root.partition('@')[0]}@{commit}/{location.removeprefix(start)}"
    return authorise(location)


def _hub_revision(address: str) -> dict[str, str | None]:
    from huggingface_hub import HfApi, HfFileSystem

    path: Any = HfFileSystem().resolve_path(address)
    info = HfApi().repo_info(path.repo_id, repo_type=path.repo_type, revision=path.revision)
    return {path.root: info.sha}
