"""Keeping the secrets in URLs, such as a signed link's, out of configs, files and messages."""

from __future__ import annotations

import hashlib
import re

_URL = re.compile(r"(?s)(\w[\w+.-]+:/+)(?:([^/?#]*)@)?([^?#]*)(.*)")
_URL_IN_TEXT = re.compile(r"\w[\w+.-]+:/[^\s'\"]+")
_HIDDEN = re.compile(r"\?hidden=([0-9a-f]{32})$")
_HARMLESS_QUERY = re.compile(r"(?i)([?&](download|dl|raw|matching_heuristics)=(true|false|0|1))*")

_whole_urls: dict[str, str] = {}  # by their hidden forms; only this process knows them


def url_digest(url: str) -> str:
    """Hash a URL or its hidden form alike. A password could be guessed, and is left out."""
    if hidden := _HIDDEN.search(url):
        return hidden[1]
    return hashlib.sha256(_URL.sub(r"\1\3\4", url).encode()).hexdigest()[:32]


def hide_url(text: str) -> str:
    """If `text` is a URL, replace its user, password and query by a hash of it."""
    if not (parts := _URL.fullmatch(text.strip())):
        return text
    scheme, user, location, query = parts.groups()
    if not user and (_HARMLESS_QUERY.fullmatch(query) or _HIDDEN.fullmatch(query)):
        return text
    hidden = f"{scheme}{location}?hidden={url_digest(parts[0])}"
    _whole_urls[hidden] = parts[0]
    return hidden


def hide_secrets(text: str) -> str:
    """Hide those of every URL in a message or a command line."""
    return _URL_IN_TEXT.sub(lambda url: hide_url(url[0]), text)


def whole_url(url: str) -> str | None:
    """Undo `hide_url`. Returns None if another process hid it."""
    return _whole_urls.get(url) if _HIDDEN.search(url) else url
