"""Addresses without their secrets.

An address loses its user, password and query when it is first read, and gets them back only for a
request. They are held in the environment, which kernels and workers inherit, and are never stored.
"""

import json
import os
import re

import xxhash

WITHHELD = "?withheld-"  # With a short digest, it stands for a query and tells two queries apart.
_SECRETS = "NAWAH_SECRETS"
_ADDRESS = re.compile(
    r"(?P<scheme>\b[a-z][a-z0-9+.-]{0,30}://)"
    r"(?P<user>[^/\s]*@)?"
    # Both end where fsspec chains another address, after two colons.
    r"""(?P<host>(?:(?!::\w+:/)[^/\s?#'"<>])*)(?P<path>(?:(?!::\w+:/)[^\s?#'"<>])*)"""
    r"""(?P<query>\?(?:[^\s'"<>\\]*[^\s'"<>\\.,:;)])?)?""",
    re.IGNORECASE,
)
_AS_A_PATH = re.compile(r"\b(?:https?|s?ftp|s3):/(?!/)")  # `Path` has dropped its second slash.


def is_remote(location: str) -> bool:
    """Tell an fsspec address from a local path."""
    return "://" in location


def _split(found: re.Match[str]) -> tuple[str, str, str]:
    """Return an address without its secrets, its user and password, and its query."""
    scheme, user, host, path, query = found.groups("")
    is_web = scheme.lower().startswith("http")
    if not (is_web or ":" in user):  # Such as the Hub's `name@revision`
        user, host = "", user + host
    if not (is_web or "=" in query):  # A wildcard
        query, path = "", path + query
    return scheme + host + path, user, query


def redact(text: str) -> str:
    """Remove the credentials and the query from each address in a text."""
    text = _AS_A_PATH.sub(r"\g<0>/", text) if ":/" in text else text
    return _ADDRESS.sub(lambda found: _split(found)[0], text) if is_remote(text) else text


def withhold(text: str) -> str:
    """Return a text without its addresses' secrets, and keep them for `authorise`."""
    secrets = json.loads(os.environ.get(_SECRETS, "{}"))

    def without(found: re.Match[str]) -> str:
        address, user, query = _split(found)
        if user:  # The host's entry serves the files that a folder or a glob lists.
            secrets[address] = secrets[found["scheme"] + found["host"]] = user
        if query and not query.startswith(WITHHELD):
            secrets[tag := WITHHELD + xxhash.xxh32_hexdigest(query.encode())] = query
            return address + tag
        return address + query

    text = _ADDRESS.sub(without, text)
    if secrets:
        os.environ[_SECRETS] = json.dumps(secrets)
    return text


def authorise(location: str) -> str:
    """Undo `withhold`, as far as this process or its parent was given the secrets."""
    secrets = json.loads(os.environ.get(_SECRETS, "{}"))

    def restored(found: re.Match[str]) -> str:
        (address, user, query), scheme = _split(found), found["scheme"]
        user = user or secrets.get(address) or secrets.get(scheme + found["host"], "")
        return scheme + user + address.removeprefix(scheme) + secrets.get(query, query)

    return _ADDRESS.sub(restored, location)
