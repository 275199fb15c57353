"""s3://, through the client that s3fs sets up. Its own reads do not say which version they gave."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, TypeVar

from fsspec.asyn import get_loop, sync

from datamodules.errors import DataError
from datamodules.io.failures import MissingFile
from datamodules.io.remote.client import Answer, Client, Entries, Piece, body, extent, range_header
from datamodules.io.threads import REQUESTS_AT_ONCE
from datamodules.io.urls import Url
from datamodules.io.versions import REMOTE_FOLDER, Status, Version

T = TypeVar("T")

_STATUS_OF = {"RequestTimeout": 408, "ExpiredToken": 403, "InvalidToken": 403}  # S3 says 400


class S3Client(Client):
    def status(self, url: Url) -> Status | None:
        async def head(client: Any, **place: str) -> Status:
            found = await client.head_object(Key=url.path, **place)
            return Status(Version.tagged(found["ContentLength"], found.get("ETag")), is_file=True)

        try:
            if url.path:
                return self._call("reach", url, head)
        except MissingFile:
            pass
        try:
            page = self._page(url, Delimiter="/", MaxKeys=1)
        except MissingFile:
            return None
        is_there = page.get("Contents") or page.get("CommonPrefixes") or not url.path
        return REMOTE_FOLDER if is_there else None

    def entries(self, url: Url, deep: bool) -> tuple[Entries, bool]:
        entries: Entries = {}
        start, settings = len(_prefix(url)), {} if deep else {"Delimiter": "/"}
        while True:
            page = self._page(url, **settings)
            for folder in page.get("CommonPrefixes", ()):
                entries[folder["Prefix"][start:-1]] = REMOTE_FOLDER
            for own in page.get("Contents", ()):
                name = own["Key"][start:]
                file = Status(Version.tagged(own["Size"], own.get("ETag")), is_file=True)
                entries[name.rstrip("/")] = REMOTE_FOLDER if name.endswith("/") else file
            if not page.get("IsTruncated"):
                return {name: status for name, status in entries.items() if name}, deep
            settings["ContinuationToken"] = page["NextContinuationToken"]

    def get(self, url: Url, offset: int = 0, length: int = -1, most: int | None = None) -> Piece:
        async def get(client: Any, **place: str) -> Piece:
            place |= {"Range": range_header(offset, length)} if length >= 0 else {}
            try:
                found = await client.get_object(Key=url.path, **place)
            except client.exceptions.ClientError as error:
                if error.response["Error"].get("Code") != "InvalidRange":
                    raise
                return Piece(b"", Version(0, 0, 0))  # the file ends before the range begins
            try:
                version, coming = extent(found["ResponseMetadata"]["HTTPHeaders"], offset, most)
                return Piece(await body(found["Body"], length, coming, most), version)
            finally:
                found["Body"].close()

        return self._call("read", url, get)

    def put(self, url: Url, file: Path) -> None:
        files = self.connection(self._file_system)
        self.request("write", url, lambda: files.put_file(str(file), url.text))

    def meaning(self, error: Exception) -> Exception:
        from botocore import exceptions

        if isinstance(error, exceptions.ClientError):
            code = error.response.get("Error", {}).get("Code", "")
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
            return Answer(_STATUS_OF.get(code, status), code * (code != str(status)))
        if isinstance(error, exceptions.NoCredentialsError | exceptions.PartialCredentialsError):
            return PermissionError('there are no credentials; a public bucket takes {"anon": True}')
        lasting = (exceptions.ParamValidationError, exceptions.ProfileNotFound, exceptions.SSLError)
        return ValueError(str(error)) if isinstance(error, lasting) else error

    def _page(self, url: Url, **settings: Any) -> dict[str, Any]:
        def page(client: Any, **place: str) -> Awaitable[dict[str, Any]]:
            return client.list_objects_v2(Prefix=_prefix(url), **settings, **place)

        return self._call("list", url, page)

    def _call(self, verb: str, url: Url, action: Callable[..., Awaitable[T]]) -> T:
        files = self.connection(self._file_system)

        async def call() -> T:
            await files.set_session()
            return await action(await files.get_s3(url.host), Bucket=url.host, **files.req_kw)

        return self.request(verb, url, lambda: sync(get_loop(), call))

    def _file_system(self) -> Any:
        try:
            import s3fs
        except ImportError:
            raise DataError("s3:// needs s3fs. Run pip install s3fs.") from None
        settings = {
            "max_pool_connections": 2 * REQUESTS_AT_ONCE,
            "retries": {"total_max_attempts": 1},  # since `request` repeats it
            "parameter_validation": False,
            "connect_timeout": self.timeout,
            "read_timeout": self.timeout,
        }
        options = self.options | {"config_kwargs": settings | self.options.get("config_kwargs", {})}
        return s3fs.S3FileSystem(skip_instance_cache=True, **options)


def _prefix(url: Url) -> str:
    return f"{url.path}/" if url.path else ""
