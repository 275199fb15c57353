"""s3://, through the client that s3fs sets up. Its own reads do not say which version they gave."""

import math
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from fsspec.asyn import get_loop, sync

from datamodules.errors import DataError
from datamodules.io.failures import MissingFile, Outage, StorageError
from datamodules.io.remote.client import (
    Answer,
    Client,
    Entries,
    Piece,
    Refused,
    body,
    extent,
    range_header,
)
from datamodules.io.remote.http import HttpClient
from datamodules.io.threads import REQUESTS_AT_ONCE
from datamodules.io.urls import Url
from datamodules.io.versions import REMOTE_FOLDER, Status, Version

T = TypeVar("T")

_STATUS_OF = {  # what these mean. S3 sends them with 400.
    **dict.fromkeys(("RequestTimeout", "RequestTimeoutException", "PriorRequestNotComplete"), 408),
    **dict.fromkeys(("ExpiredToken", "InvalidToken"), 403),
    **dict.fromkeys(("SlowDown", "RequestLimitExceeded", "BandwidthLimitExceeded"), 429),
    "TooManyRequestsException": 429,
}
_LINK_SECONDS, _MOST_LINKS = 300, 20_000
_NOT_FOR_LINKS = {"s3_additional_kwargs", "proxies", "verify", "client_cert"}
_FIRST_LOOK_UPS = 3  # of credentials, before it is believed that there are none


class S3Client(Client):
    def __init__(self, options: Mapping[str, Any], retry_seconds: float) -> None:
        super().__init__(options, retry_seconds)
        self._was_read: dict[str, Url] = {}  # an object of each bucket
        self._has_had_answer, self._missed_look_ups = False, 0
        self._http, self._links = HttpClient({}, retry_seconds), dict[Url, tuple[str, float]]()
        # A link carries no headers, and aiohttp does not know of botocore's way to the server.
        settings = {
            **options,
            **options.get("client_kwargs", {}),
            **options.get("config_kwargs", {}),
        }
        self._links_from = math.inf if settings.keys() & _NOT_FOR_LINKS else 0.0

    def status(self, url: Url) -> Status | None:
        try:
            if url.path:
                return self._of_object(url, self._head)
        except MissingFile:
            pass
        try:
            pages = self._pages(url, Delimiter="/", MaxKeys=1)
            is_there = any(page.get("Contents") or page.get("CommonPrefixes") for page in pages)
        except MissingFile:
            return None
        except Refused:
            if url.host in self._was_read:
                return None
            raise
        return REMOTE_FOLDER if is_there or not url.path else None

    def entries(self, url: Url, deep: bool) -> tuple[Entries, bool]:
        entries: Entries = {}
        start = len(_prefix(url))
        for page in self._pages(url, **{} if deep else {"Delimiter": "/"}):
            for folder in page.get("CommonPrefixes", ()):
                entries[folder["Prefix"][start:-1]] = REMOTE_FOLDER
            for own in page.get("Contents", ()):
                name = own["Key"][start:]
                file = Status(Version.tagged(own["Size"], own.get("ETag")), is_file=True)
                entries[name.rstrip("/")] = REMOTE_FOLDER if name.endswith("/") else file
        return {name: status for name, status in entries.items() if name}, deep

    def get(self, url: Url, offset: int = 0, length: int = -1, most: int | None = None) -> Piece:
        async def get(client: Any, **place: str) -> Piece:
            place |= {"Range": range_header(offset, length)} if length >= 0 else {}
            try:
                found = await client.get_object(**place)
            except client.exceptions.ClientError as error:
                if error.response["Error"].get("Code") != "InvalidRange":
                    raise
                return Piece(b"", Version(0, 0, 0))  # the file ends before the range begins
            try:
                version, coming = extent(found["ResponseMetadata"]["HTTPHeaders"], offset, most)
                return Piece(await body(found["Body"], length, coming, most), version)
            finally:
                found["Body"].close()

        if length > 0 and (piece := self._by_link(url, offset, length)):
            return piece
        return self._of_object(url, lambda url: self._call("read", url, "GetObject", get))

    def _by_link(self, url: Url, offset: int, length: int) -> Piece | None:
        """A shard's ranges share one signed link, which costs a quarter of a request by botocore.

        If the link is refused, botocore takes over for a while, and says why if it is refused too.
        """

        def sign(client: Any, **place: str) -> Awaitable[str]:
            return client.generate_presigned_url("get_object", place, 3 * _LINK_SECONDS)

        if (now := time.monotonic()) < self._links_from or url.host not in self._was_read:
            return None
        link, good_until = self._links.get(url, ("", 0.0))
        if now >= good_until:
            self._links = {} if len(self._links) > _MOST_LINKS else self._links
            self._links[url] = (
                link := self._call("read", url, "GetObject", sign),
                now + _LINK_SECONDS,
            )
        try:
            return self._http.get_at(link, url, offset, length)
        except StorageError as error:
            if isinstance(error.__cause__, Outage):  # it has been waited for already
                raise
            if not isinstance(error, MissingFile):
                self._links, self._links_from = {}, now + 60
            return None

    def put(self, url: Url, file: Path) -> None:
        def put() -> None:
            self.connection(self._file_system).put_file(str(file), url.text)

        self.request("write", url, put)

    def remove(self, url: Url) -> None:
        self._call("delete", url, "DeleteObject", lambda s3, **own: s3.delete_object(**own))

    def meaning(self, error: Exception) -> Exception:
        from botocore import exceptions

        if isinstance(error, exceptions.ClientError):
            code = error.response.get("Error", {}).get("Code", "")
            answer = error.response.get("ResponseMetadata", {})
            status = answer.get("HTTPStatusCode", 500)
            meant = 429 if "Throttl" in code else _STATUS_OF.get(code, status)
            return Answer(meant, code * (code != str(status)), answer.get("HTTPHeaders"))
        if isinstance(error, exceptions.NoCredentialsError):
            self.disconnect()  # since a client never looks for credentials twice
            self._missed_look_ups += 1
            if self._has_had_answer or self._missed_look_ups < _FIRST_LOOK_UPS:
                return ConnectionError("no credentials were found")
        if isinstance(error, exceptions.NoCredentialsError | exceptions.PartialCredentialsError):
            return PermissionError('there are no credentials; a public bucket takes {"anon": True}')
        lasting = (exceptions.ParamValidationError, exceptions.ProfileNotFound, exceptions.SSLError)
        return ValueError(str(error)) if isinstance(error, lasting) else error

    def _of_object(self, url: Url, ask: Callable[[Url], T]) -> T:
        """To credentials that may not list, S3 answers 403 for a key that is not there."""
        try:
            answer = ask(url)
        except Refused:
            if self._was_read.get(url.host, url) == url or self._may_list(url):
                raise
            self._head(self._was_read[url.host])  # it raises if the credentials no longer hold
            try:
                return ask(url)
            except Refused:
                cause = "no such file, or it is forbidden"
                raise MissingFile(f"Cannot read {url.text}: {cause}.", cause) from None
        self._was_read[url.host] = url
        return answer

    def _may_list(self, url: Url) -> bool:
        try:
            return bool(next(self._pages(url, MaxKeys=1)))
        except Refused:
            return False

    def _head(self, url: Url) -> Status:
        found = self._call("reach", url, "HeadObject", lambda s3, **own: s3.head_object(**own))
        return Status(Version.tagged(found["ContentLength"], found.get("ETag")), is_file=True)

    def _pages(self, url: Url, **settings: Any) -> Iterator[dict[str, Any]]:
        """A page may be empty, and yet not the last."""

        def ask(client: Any, **place: str) -> Awaitable[dict[str, Any]]:
            return client.list_objects_v2(Prefix=_prefix(url), **settings, **place)

        while True:
            yield (page := self._call("list", url, "ListObjectsV2", ask))
            if not page.get("IsTruncated"):
                return
            settings["ContinuationToken"] = page["NextContinuationToken"]

    def _call(self, verb: str, url: Url, operation: str, action: Callable[..., Awaitable[T]]) -> T:
        """`action` gets a client, and those of the URL's and the user's arguments that it takes."""
        if url.query and (not url.version_id or "&" in url.query):
            raise DataError(f"{url.text}: an s3:// URL takes no query but ?versionId=. Remove it.")

        async def call(files: Any) -> T:
            await files.set_session()
            client = await files.get_s3(url.host)
            given = {"Bucket": url.host, "Key": url.path, "VersionId": url.version_id}
            given |= files.req_kw | files.s3_additional_kwargs
            taken = client.meta.service_model.operation_model(operation).input_shape.members
            return await action(
                client, **{n: own for n, own in given.items() if n in taken and own}
            )

        answer = self.request(
            verb, url, lambda: sync(get_loop(), call, self.connection(self._file_system))
        )
        self._has_had_answer = True
        return answer

    def _file_system(self) -> Any:
        try:
            import s3fs
        except ImportError:
            raise DataError("s3:// needs s3fs. Run pip install s3fs.") from None
        settings = {
            "max_pool_connections": 2 * REQUESTS_AT_ONCE,
            "retries": {"total_max_attempts": 1},  # since `request` repeats it
            "parameter_validation": False,
            "signature_version": "s3v4",  # for links too
            "connect_timeout": self.timeout,
            "read_timeout": self.timeout,
        }
        options = self.options | {"config_kwargs": settings | self.options.get("config_kwargs", {})}
        return s3fs.S3FileSystem(skip_instance_cache=True, **options)


def _prefix(url: Url) -> str:
    return f"{url.path}/" if url.path else ""
