"""URLs of remote stores: the file system behind one, and keeping its credentials out of every message."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote

# One letter would be a drive of Windows. fsspec chains file systems with "::".
_START = re.compile(r"(?:\w+::)*[a-zA-Z][a-zA-Z0-9+.-]+://")
# A password may hold "/" and "@", as those of AWS do, so it ends at the "@" that a host follows.
_LOGIN = re.compile(
    rf"(?<=://)(?:(?P<user>[^\s/:]*):(?!:{_START.pattern})(?P<password>\S*?)|(?P<token>[^\s/:]+))"
    r"@(?=[^\s/@]*(?:/|\s|$))"
)
# The punctuation of a sentence may follow it.
_QUERY = re.compile(r"://[^\s?]*\?(\S+?)(?=['\")\]>,.:]*(?:\s|$))")
_S3 = ("s3", "s3a")
_HIDDEN = "***"
# A shorter part of a URL, such as the "r" of "sp=r", is no secret, and is found in any text.
_SHORTEST_SECRET = 6


def is_url(text: object) -> bool:
    return isinstance(text, str) and _START.match(text) is not None


def path_or_url(place: str | os.PathLike[str]) -> Path | str:
    """A Path for what is local, as ``file://`` is, or else the URL."""
    text = os.fspath(place)
    if is_url(text):
        protocol, _, path = text.partition("://")
        return Path(path) if protocol in ("file", "local") else text
    protocol, is_collapsed, _ = text.partition(":/")
    if is_collapsed and len(protocol) > 1:
        import fsspec

        if protocol in fsspec.available_protocols():
            raise ValueError(f"Path has turned {protocol}:// into {protocol}:/. Pass the URL as a str.")
    return Path(text)


def redacted(text: object) -> str:
    """Any text, with the user, password and query of each URL in it hidden."""
    text, parts, shown_from = str(text), [], 0
    # They can overlap, since a password may hold "?" and a query "@".
    logins = [(login.start(), login.end() - 1) for login in _LOGIN.finditer(text)]
    for start, end in sorted(logins + [query.span(1) for query in _QUERY.finditer(text)]):
        if start >= shown_from:
            parts += [text[shown_from:start], _HIDDEN]
        shown_from = max(shown_from, end)
    return "".join([*parts, text[shown_from:]])


def protocols_of(url: str) -> list[str]:
    """One for each link of the chain. The last is that of the store."""
    return [
        link.partition("://")[0] for link in _LOGIN.sub("", url).split("::") if link.isalnum() or is_url(link)
    ]


def joined(url: str, name: str) -> str:
    path, query = _apart_from_query(url)
    return f"{path.removesuffix('/')}/{name}{query}"


def parent_and_name(url: str) -> tuple[str, str]:
    path, query = _apart_from_query(url)
    start, _, rest = path.rpartition("://")
    parent, _, name = rest.rstrip("/").rpartition("/")
    return f"{start}://{parent}{query}", name


def check_url(url: str) -> None:
    """Raises unless its drivers are installed and can use it. It does not connect."""
    import fsspec

    for protocol in (protocols := protocols_of(url)):
        try:
            fsspec.get_filesystem_class(protocol)
        except ValueError:
            raise ValueError(f"fsspec has no driver for {protocol}://, got {redacted(url)}") from None
        except ImportError as error:
            missing = getattr(error.__cause__, "name", None) or protocol
            install = "'instep[s3]'" if protocol in _S3 else missing.partition(".")[0]
            message = f"{redacted(url)} needs {missing}, which is not installed. Run: pip install {install}"
            raise ModuleNotFoundError(message, name=missing) from error
    query = _apart_from_query(url)[1]
    if protocols[-1] in _S3 and query and not query.startswith("?versionId="):
        raise ValueError(
            f"An s3:// URL takes no query, got {redacted(url)}. Set the keys and the endpoint in "
            "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL."
        )


def file_system(url: str) -> tuple[Any, str]:
    """fsspec's file system for it, with no listing cached, and its path there.

    Call it for each use: fsspec keeps one for each process, and for each thread where a driver needs that.
    """
    import fsspec

    check_url(url)
    options = {}
    if (protocol := protocols_of(url)[-1]) in _S3:
        options[protocol] = {"use_listings_cache": False}
        # s3fs would take the keys for a part of the bucket's name.
        if (login := _LOGIN.search(url)) and login["password"]:
            options[protocol] |= {"key": unquote(login["user"]), "secret": unquote(login["password"])}
            url = _LOGIN.sub("", url)
    system, path = fsspec.url_to_fs(url, **options)
    system.invalidate_cache()
    return system, path


@contextmanager
def reporting_failures(url: str) -> Iterator[None]:
    """Whatever a driver raises becomes an OSError with an errno, and without the URL's credentials."""
    try:
        yield
    except Exception as error:
        codes = {FileNotFoundError: errno.ENOENT, PermissionError: errno.EACCES}
        code = next((code for kind, code in codes.items() if isinstance(error, kind)), errno.EIO)
        text = redacted(f"{type(error).__name__}: {error}")
        for secret in _secrets_in(url):
            text = text.replace(secret, _HIDDEN)
        failure = OSError(code, text, redacted(url))
        try:
            raise failure
        finally:
            # "from None" would only hide the driver's error, and error trackers still send it.
            failure.__context__ = None


def _secrets_in(url: str) -> list[str]:
    parts = [part for login in _LOGIN.finditer(url) for part in login.groups("")]
    parts += [field.partition("=")[2] for field in _apart_from_query(url)[1].split("&")]
    secrets = {form for part in parts for form in (part, unquote(part)) if len(form) >= _SHORTEST_SECRET}
    return sorted(secrets, key=len, reverse=True)


def _apart_from_query(url: str) -> tuple[str, str]:
    login = _LOGIN.search(url)
    start = url.find("?", login.end() if login else 0)
    return (url, "") if start < 0 else (url[:start], url[start:])
