"""URLs, with their secrets held apart, and the hiding of secrets from all that is kept or shown."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import quote, unquote

from datamodules.errors import DataError

HIDDEN = "<secret>"
_SCHEME = r"(?:\w+::)*[a-zA-Z][\w+.-]+://"
_START = re.compile(_SCHEME)
_IN_TEXT = re.compile(_SCHEME + r"""[^\s"']+""")
# People leave an @ in a user's name unescaped, and AWS's secrets have slashes. A port is no login.
_LOGIN = re.compile(r"(.*?://)([^/?]*|[^/:\[?]+:(?!\d+[/?])[^@]*)@")
_CHAINED = re.compile(r"(?!https?:).*?://[^\[]*?(::.*)")  # as in zip://a.jpg::s3://b/c.zip
# Of storage_options, only these are known to be no secret.
_PUBLIC_OPTIONS = {
    *("endpoint_url", "endpoint", "region_name", "profile", "project", "account_name"),
    *("host", "port", "addressing_style", "signature_version"),
}


@dataclass(frozen=True)
class Url:
    text: str  # without secrets, and without percent signs for other characters
    login: str = field(default="", repr=False)  # as in user:password
    query: str = field(default="", repr=False)
    outer: str = field(default="", repr=False)  # the rest of a chain
    written: str = field(default="", repr=False)  # the path as it was given, which may be signed

    @classmethod
    def parse(cls, given: str) -> "Url":
        if HIDDEN in given:
            raise DataError(f"The secret in {given} was not saved. Give the whole URL again.")
        is_web, outer, login = is_web_link(given), "", ""
        if chained := _CHAINED.fullmatch(given):
            given, outer = given[: chained.start(1)], chained[1]
        # In abfs://container@account, it is no login.
        match = _LOGIN.match(given)
        if match and match[1].count("://") == 1 and (is_web or ":" in match[2]):
            given, login = match[1] + given[match.end() :], match[2]
        text, mark, query = given.partition("?")
        if not is_web and "=" not in query:  # a wildcard
            text, query = text + mark + query, ""
        scheme, _, rest = text.partition("://")
        rest = unquote(rest) if is_web else rest
        return cls(f"{scheme}://{rest.rstrip('/')}", login, query, outer, text)

    @property
    def scheme(self) -> str:
        return self.text.partition("://")[0].lower()

    @property
    def host(self) -> str:
        return self.text.partition("://")[2].partition("/")[0]

    @property
    def path(self) -> str:
        """After the host and its slash."""
        return self.text.partition("://")[2].partition("/")[2]

    @property
    def origin(self) -> str:
        return f"{self.scheme}://{self.host}"

    @property
    def version_id(self) -> str:
        """Of one object on S3."""
        return unquote(self.query.removeprefix("versionId=")) * self.query.startswith("versionId=")

    def at(self, path: str) -> "Url":
        """Another path on the same host, with the same secrets."""
        text = f"{self.origin}/{path}" if path else self.origin
        query = "" if self.version_id and text != self.text else self.query
        return replace(self, text=text, query=query, written="")

    def with_secrets(self, end: str = "") -> str:
        text = self.text
        if is_web_link(text):
            text = self.written or f"{self.origin}/{quote(self.path)}"
            text = text.rstrip("/") + end if end else text
        if self.login:
            login = quote(self.login, ":%") if is_web_link(text) else self.login
            text = text.replace("://", f"://{login}@", 1)
        return text + f"?{self.query}" * bool(self.query) + self.outer


def is_url(text: str) -> bool:
    return "://" in text and bool(_START.match(text))


def is_web_link(text: str) -> bool:
    return text[:8].lower().startswith(("http://", "https://"))


def hide_in_text(text: str) -> str:
    """For a message, with any URLs in it."""
    return _IN_TEXT.sub(lambda match: _hide_in_url(match[0]), text) if "://" in text else text


def hide_in_options(value: Any, name: str = "") -> Any:
    """For what is saved of a config."""
    if isinstance(value, Mapping):
        is_secret = name == "storage_options"
        return {
            key: _hide_option(key, item) if is_secret else hide_in_options(item, str(key))
            for key, item in value.items()
        }
    if type(value) in (list, tuple):
        return type(value)(map(hide_in_options, value))
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    return _hide_in_url(text) if isinstance(text, str) and is_url(text) else value


def secrets_in(options: object) -> list[str]:
    """The values of storage_options that are hidden."""
    if not isinstance(options, Mapping):
        return [options] if isinstance(options, str) else []
    return [
        secret
        for key, value in options.items()
        if key not in _PUBLIC_OPTIONS
        for secret in secrets_in(value)
    ]


def _hide_option(key: object, value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _hide_option(name, item) for name, item in value.items()}
    if isinstance(value, bool | None) or (key in _PUBLIC_OPTIONS and isinstance(value, str | int)):
        return hide_in_options(value)
    return value if type(value) in (int, float) and key != "password" else HIDDEN


def _hide_in_url(text: str) -> str:
    if HIDDEN in text:
        return text
    url = Url.parse(text)
    shown = url.written.replace("://", f"://{HIDDEN}@", 1) if url.login else url.written
    return shown + f"?{HIDDEN}" * bool(url.query) + hide_in_text(url.outer)
