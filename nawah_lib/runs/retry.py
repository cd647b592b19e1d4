"""Try a remote operation again when the network, and not the request, is at fault."""

import time
from collections.abc import Callable
from typing import TypeVar

from nawah_lib.runs.errors import InputError, warn

Result = TypeVar("Result")
WAITS = (0.25, 1.0, 3.0, 8.0)  # Seconds before each further try


def retrying(address: str, action: Callable[[], Result]) -> Result:
    """Return what `action` returns. A missing file raises FileNotFoundError, at once.

    Any other failure that lasts raises InputError.
    """
    waits = iter(WAITS)
    while True:
        try:
            return action()
        except Exception as error:  # Each file system raises its own kinds.
            # fsspec reports any failure of a web server as a missing file, with the truth as cause.
            cause = error.__cause__ or error if isinstance(error, FileNotFoundError) else error
            status = _status(cause)
            if isinstance(cause, FileNotFoundError) or status in (404, 410):
                raise FileNotFoundError(address) from error
            refused = status is not None and status < 500 and status not in (408, 429)
            hopeless = isinstance(cause, PermissionError | ImportError | ValueError)
            wait = None if refused or hopeless else next(waits, None)
            what = f"{type(cause).__name__}: {' '.join(str(cause).split())[:300]}"
            if wait is None:
                raise InputError(
                    f"{address}: cannot be read ({what}). Check the address and the network, "
                    "or download the files and name them instead."
                ) from error
            warn(f"{address}: {what}. Trying again in {wait:g} s.")
            time.sleep(wait)


def _status(error: BaseException) -> int | None:
    """Return the HTTP status that aiohttp, requests or httpx put in an error."""
    response = getattr(error, "response", None)
    status = getattr(error, "status", None) or getattr(response, "status_code", None)
    return status if isinstance(status, int) else None
