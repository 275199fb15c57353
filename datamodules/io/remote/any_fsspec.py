"""Any other URL that fsspec knows, such as gs://, az:// or sftp://."""

import posixpath
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import fsspec

from datamodules.io.failures import MissingFile
from datamodules.io.files.whole import PARTIAL
from datamodules.io.remote.client import Answer, Client, Entries, Piece
from datamodules.io.urls import Url
from datamodules.io.versions import REMOTE_FOLDER, Status, TooLarge, Version

T = TypeVar("T")

_TAGS = (
    "ETag",
    "etag",
    "md5Hash",
    "generation",
    "mtime",
    "last_modified",
    "modify",
    "CRC",
    "created",
)


class FsspecClient(Client):
    def status(self, url: Url) -> Status | None:
        try:
            return self._call("reach", url, lambda files, path: _status(files.info(path), url))
        except MissingFile:
            return None

    def entries(self, url: Url, deep: bool) -> tuple[Entries, bool]:
        def entries(files: Any, path: str) -> Entries:
            found = {own["name"].strip("/"): own for own in files.ls(path, detail=True)}
            found.pop(path.strip("/"), None)
            return {posixpath.basename(name): _status(own, url) for name, own in found.items()}

        return self._call("list", url, entries), False

    def get(self, url: Url, offset: int = 0, length: int = -1, most: int | None = None) -> Piece:
        def get(files: Any, path: str) -> Piece:
            ends = {"start": offset, "end": offset + length} if length >= 0 else {}
            if most is not None and (size := files.info(path)["size"]) > most:
                raise TooLarge(size)
            try:
                content = files.cat_file(path, **ends)
            except Exception as error:
                if _status_in(error) != 416:  # the file ends before the range begins
                    raise
                content = b""
            if not ends:
                return Piece(content, Version.tagged(len(content), None))
            version = _status(files.info(path), url).version  # afterwards, to see a change
            if len(content) != max(0, min(length, version.size - offset)):
                raise ConnectionError(f"{len(content):,} bytes came instead of {length:,}")
            return Piece(content, version)

        return self._call("read", url, get)

    def put(self, url: Url, file: Path) -> None:
        def put(files: Any, path: str) -> None:
            files.makedirs(posixpath.dirname(path), exist_ok=True)
            if files.async_impl:  # an object store, where a file appears whole or not at all
                files.put_file(str(file), path)
            else:
                partial = posixpath.join(posixpath.dirname(path), PARTIAL.format(uuid.uuid4().hex))
                files.put_file(str(file), partial)
                files.mv(partial, path)

        self._call("write", url, put)

    def remove(self, url: Url) -> None:
        self._call("delete", url, lambda files, path: files.rm_file(path))

    def meaning(self, error: Exception) -> Exception:
        return Answer(status) if (status := _status_in(error)) else error

    def _call(self, verb: str, url: Url, action: Callable[[Any, str], T]) -> T:
        def call() -> T:
            files, path = self._file_system(url)
            if files.async_impl:  # kept, or a forked child would close it
                self.connection(dict[int, Any])[id(files)] = files
            files.invalidate_cache()
            return action(files, path)

        return self.request(verb, url, call)

    def _file_system(self, url: Url) -> tuple[Any, str]:
        if url.scheme not in ("gs", "gcs") or url.outer:
            return fsspec.url_to_fs(url.with_secrets(), **self.options)
        # gcsfs's default class asks for a bucket's type over gRPC, which can hang a forked worker.
        from gcsfs.core import GCSFileSystem

        return GCSFileSystem(**self.options), url.with_secrets().partition("://")[2]


def _status_in(error: Exception) -> int | None:
    if isinstance(error, OSError) and str(error).startswith("Forbidden"):  # as gcsfs says it
        return 403
    codes = (getattr(error, name, None) for name in ("status", "status_code", "code"))
    return next((code for code in codes if isinstance(code, int) and code >= 400), None)


def _status(info: dict[str, Any], url: Url) -> Status:
    if info["type"] == "directory":
        return REMOTE_FOLDER
    tag = next((info[name] for name in _TAGS if info.get(name)), None)
    return Status(Version.tagged(info["size"], f"{tag}{url.outer}"), is_file=True)
