"""Rule 5: how addresses and paths are shown, so that what people share holds nothing private."""

import re

_ADDRESS = re.compile(
    r"(?P<scheme>\b[a-z][a-z0-9+.-]{0,30}://)"
    r"(?:[^/\s]*@)?"  # A user and a password
    r"""(?P<place>[^\s?#'"<>]*)"""
    r"""(?P<query>\?(?:[^\s'"<>\\]*[^\s'"<>\\.,:;)])?)?""",
    re.IGNORECASE,
)


def redact(text: str) -> str:
    """Remove the credentials and the query from each address in a text."""

    def shown(found: re.Match[str]) -> str:
        # Outside the web, a question mark without a value is a wildcard.
        query = found["query"] or ""
        is_glob = "=" not in query and not found["scheme"].lower().startswith("http")
        return found["scheme"] + found["place"] + query * is_glob

    return _ADDRESS.sub(shown, text) if "://" in text else text
