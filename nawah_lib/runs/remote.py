"""Files at fsspec addresses: listing them, and trying again when their server fails."""

import glob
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
    import tenacity

    if WITHHELD in authorise(address):
        raise InputError(f"{address}: its query is not stored. Give the whole address again.")

    def announce(state: tenacity.RetryCallState) -> None:
        if state.outcome and (error := state.outcome.exception()):
            warn(f"{address}: {_describe(error)}. Trying again in {state.upcoming_sleep:g} s.")

    attempts = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_may_pass),
        wait=tenacity.wait_chain(*map(tenacity.wait_fixed, WAITS)),
        stop=tenacity.stop_after_attempt(len(WAITS) + 1),
        before_sleep=announce,
        reraise=True,
    )
    try:
        return attempts(action)
    except Exception as error:  # Each file system raises its own kinds.
        if isinstance(_cause(error), FileNotFoundError) or _status(error) in (404, 410):
            raise FileNotFoundError(address) from error
        cause, remedy = f"cannot be read ({_describe(error)})", "Check the address and the network"
        if _is_offline(error):
            cause, remedy = "HF_HUB_OFFLINE is set, and Hub files are never cached", "Unset it"
        elif _status(error) in (401, 403):
            remedy = "Passwords and tokens are not stored, so give them in the address, log in"
        raise InputError(f"{address}: {cause}. {remedy}, or download the files.") from error


def request(address: str, action: Callable[[Any, str], Result]) -> Result:
    """Return what `action` makes of an address's file system and path, as `retrying` does."""
    import fsspec

    return retrying(address, lambda: action(*fsspec.core.url_to_fs(authorise(address))))


def _may_pass(error: BaseException) -> bool:
    """Whether another try could end otherwise."""
    lasting = FileNotFoundError | PermissionError | ImportError | ValueError
    if not isinstance(error, Exception) or isinstance(_cause(error), lasting):
        return False
    status = _status(error)
    return not _is_offline(error) and (status is None or status >= 500 or status in (408, 429))


def _is_offline(error: BaseException) -> bool:
    return type(_cause(error)).__name__ == "OfflineModeIsEnabled"


def _cause(error: BaseException) -> BaseException:
    """fsspec reports any failure of a web server as a missing file, with the truth as its cause."""
    return error.__cause__ or error if isinstance(error, FileNotFoundError) else error


def _status(error: BaseException) -> int | None:
    """Return the HTTP status that aiohttp, requests or httpx put in an error."""
    cause = _cause(error)
    response = getattr(cause, "response", None)
    status = getattr(cause, "status", None) or getattr(response, "status_code", None)
    return status if isinstance(status, int) else None


def _describe(error: BaseException) -> str:
    cause = _cause(error)
    return f"{type(cause).__name__}: {' '.join(str(cause).split())[:300]}"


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
