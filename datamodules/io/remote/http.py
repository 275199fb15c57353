"""http:// and https://, through aiohttp. fsspec's reader takes any failure for a missing file."""

import atexit
import inspect
import os
import urllib.request
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from html.parser import HTMLParser
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

from fsspec.asyn import get_loop, sync

from datamodules.io.failures import MissingFile, UnusableFile
from datamodules.io.remote.client import (
    Answer,
    Client,
    Entries,
    Piece,
    Refused,
    body,
    extent,
    is_compressed,
    range_header,
)
from datamodules.io.urls import Url
from datamodules.io.versions import REMOTE_FOLDER, Status, Version

_PROXY_VARIABLES = ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY")
_LONGEST_PAGE, _MOST_REDIRECTS = 1 << 28, 10


def is_header(option: str) -> bool:
    """pandas sends all storage_options as headers. Another client's keys must not go that way."""
    return option[:1].isupper() or "-" in option or option in ("authorization", "cookie")


class _Links(HTMLParser):
    def __init__(self, page: str) -> None:
        super().__init__()
        self.found: list[str] = []
        self.feed(page)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.found += [value for name, value in attrs if (tag, name) == ("a", "href") and value]


class HttpClient(Client):
    lists_cheaply = False

    def status(self, url: Url) -> Status | None:
        """By a GET, since a signed URL is for one method only."""
        has_suffix = "." in url.path.rpartition("/")[2]
        for end in ("",) if has_suffix else ("", "/"):  # not all servers add a folder's slash
            with suppress(MissingFile):
                piece, is_folder = self._fetch("reach", url, url.with_secrets(end), 0, 1, None)
                return REMOTE_FOLDER if is_folder else Status(piece.version, is_file=True)
        return None

    def entries(self, url: Url, deep: bool) -> tuple[Entries, bool]:
        """The links on a folder's page. Each file gets the version of that page."""
        try:
            page, _ = self._fetch("list", url, url.with_secrets("/"), 0, -1, _LONGEST_PAGE)
        except (MissingFile, Refused) as error:
            if isinstance(error, Refused) and "answered 403" not in error.cause:  # as nginx says it
                raise
            raise (MissingFile if isinstance(error, MissingFile) else UnusableFile)(
                f"Cannot list {url.text}: the server has no page for it. Name a manifest, or "
                "shards by a range such as {00000..00999}.tar.",
                error.cause,
            ) from None
        text, entries = page.content.decode(errors="replace"), {}
        here, file = f"/{url.path}/".replace("//", "/"), Status(Version.tagged(-1, text), True)
        for link in _Links(text).found:
            target = urlsplit(urljoin(url.at(url.path).with_secrets("/"), link))
            path = unquote(target.path)
            name = path.removeprefix(here).removesuffix("/")
            if (
                target.netloc.endswith(url.host)
                and not (target.query or target.fragment)
                and path.startswith(here)
                and name
                and "/" not in name
            ):
                entries[name] = REMOTE_FOLDER if path.endswith("/") else file
        return entries, False

    def get(self, url: Url, offset: int = 0, length: int = -1, most: int | None = None) -> Piece:
        return self._fetch("read", url, url.with_secrets(), offset, length, most)[0]

    def get_at(self, address: str, url: Url, offset: int, length: int) -> Piece:
        """A range of `url`, from an address that another client has signed."""
        return self._fetch("read", url, address, offset, length, None)[0]

    def meaning(self, error: Exception) -> Exception:
        import aiohttp

        if isinstance(error, aiohttp.ClientSSLError):
            return ValueError(f"{type(error).__name__}: {error}")
        return error

    def _fetch(
        self, verb: str, url: Url, address: str, offset: int, length: int, most: int | None
    ) -> tuple[Piece, bool]:
        """(the piece, whether it is of a folder's page)."""
        from yarl import URL

        async def fetch(session: Any) -> tuple[Piece, bool]:
            headers = {"Range": range_header(offset, length)} if length >= 0 else {}
            target = URL(address, encoded=_is_encoded(address))
            answer = await self._answer(session, target, headers)
            if answer.status == 206 and is_compressed(answer.headers):  # no part of that unpacks
                answer.close()
                answer = await self._answer(session, target, {})
            async with answer:
                if answer.status == 416:  # the file ends before the range begins
                    size = answer.headers.get("content-range", "/0").rpartition("/")[2]
                    return Piece(b"", Version.tagged(int(size), answer.headers.get("etag"))), False
                if answer.status not in (200, 206):
                    raise Answer(answer.status, answer.reason or "", answer.headers)
                version, coming = extent(answer.headers, offset, most)
                if url.query and "etag" not in answer.headers:  # the query may name the file
                    version = Version.tagged(version.size, (version, url.query))
                content = await body(answer.content, length, coming, most)
                is_page = answer.content_type == "text/html"
                return Piece(content, version), is_page and "." not in answer.url.name

        def connect() -> Any:
            return sync(get_loop(), self._session)

        return self.request(verb, url, lambda: sync(get_loop(), fetch, self.connection(connect)))

    async def _answer(self, session: Any, target: Any, headers: dict[str, str]) -> Any:
        """After any redirects. aiohttp would pass a key in a header on to another site."""
        origin = target.origin()
        for _ in range(_MOST_REDIRECTS):
            settings = {"proxy": _proxy_for(target), **self._own("ssl", "proxy")}
            own: dict[str, Any] = {"headers": headers}
            if target.origin() == origin:
                own = {"headers": self._headers() | headers, **self._own("auth")}
            answer = await session.get(target, allow_redirects=False, **own, **settings)
            if answer.status not in (301, 302, 303, 307, 308) or "location" not in answer.headers:
                return answer
            answer.release()
            location = answer.headers["location"]
            target = target.join(type(target)(location, encoded=_is_encoded(location)))
        raise ValueError("it redirects without end")

    def _headers(self) -> dict[str, str]:
        options = self.options
        headers = {name: value for name, value in options.items() if is_header(name)}
        return (
            headers
            | options.get("client_kwargs", {}).get("headers", {})
            | options.get("headers", {})
        )

    def _own(self, *names: str) -> Mapping[str, Any]:
        return {name: self.options[name] for name in names if name in self.options}

    async def _session(self) -> Any:
        import aiohttp

        known = inspect.signature(aiohttp.ClientSession).parameters  # s3fs has client_kwargs too
        settings = {k: v for k, v in self.options.get("client_kwargs", {}).items() if k in known}
        settings["headers"] = {"Accept-Encoding": "identity"}
        defaults: dict[str, Any] = {
            "timeout": aiohttp.ClientTimeout(sock_connect=self.timeout, sock_read=self.timeout),
            "read_bufsize": 1 << 20,
        }
        session = aiohttp.ClientSession(**defaults | settings)
        atexit.register(_close, session, os.getpid())
        return session


def _proxy_for(target: Any) -> str | None:
    """aiohttp's `trust_env` would also send the login from .netrc, in place of any token."""
    proxy = _proxies(*map(os.environ.get, _PROXY_VARIABLES)).get(target.scheme)
    if not proxy or urllib.request.proxy_bypass(target.host):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


@cache
def _proxies(*settings: str | None) -> dict[str, str]:
    """Kept for each value of the variables, since it looks through the whole environment."""
    return urllib.request.getproxies()


def _is_encoded(address: str) -> bool:
    return address.isascii() and " " not in address


def _close(session: Any, owner: int) -> None:
    if os.getpid() == owner:
        sync(get_loop(), session.close, timeout=2)
