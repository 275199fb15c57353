"""hf://, at one revision. The Hub allows few requests, so its files are fetched whole."""

import json
import logging
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote

from datamodules.errors import DataError
from datamodules.io.cache.entries import cached, latest_entry
from datamodules.io.failures import MissingFile
from datamodules.io.notices import notice
from datamodules.io.remote.client import Answer, Client, Entries, Piece, Refused
from datamodules.io.remote.http import HttpClient
from datamodules.io.threads import Threads
from datamodules.io.urls import Url
from datamodules.io.versions import REMOTE_FOLDER, Status, Version, readable

T = TypeVar("T")

_PLACE = re.compile(
    r"hf://(?:(dataset|space|model)s/)?([^/@]+/[^/@]+)(?:@(refs/(?:convert/\w+|pr/\d+)|[^/]+))?(?:/(.*))?"
)


_PURPOSE, _FILE = "hub", "files.json"


class _Snapshot(NamedTuple):
    repository: str
    kind: str
    commit: str
    entries: Entries


class HubClient(Client):
    def __init__(self, options: Mapping[str, Any], retry_seconds: float) -> None:
        super().__init__(options, retry_seconds)
        self._snapshots: dict[tuple[str, ...], _Snapshot] = {}  # workers get these too

    def status(self, url: Url) -> Status | None:
        snapshot, path = self._locate(url)
        return snapshot.entries.get(path) if path else REMOTE_FOLDER

    def entries(self, url: Url, deep: bool) -> tuple[Entries, bool]:
        snapshot, path = self._locate(url)
        start = f"{path}/" if path else ""
        own = snapshot.entries.items()
        return {name[len(start) :]: each for name, each in own if name.startswith(start)}, True

    def get(self, url: Url, offset: int = 0, length: int = -1, most: int | None = None) -> Piece:
        from huggingface_hub import hf_hub_url
        from huggingface_hub.utils import build_hf_headers

        (repository, kind, commit, entries), path = self._locate(url)
        if _is_offline():
            raise _not_cached(url)
        endpoint = self.options.get("endpoint")
        headers = build_hf_headers(token=self.options.get("token"))
        address = hf_hub_url(repository, path, repo_type=kind, revision=commit, endpoint=endpoint)
        link = Url.parse(address)
        link = replace(link, text=f"{link.origin}/{repository}/{path}")
        piece = HttpClient({"headers": headers}, self.retry_seconds).get(link, offset, length, most)
        return Piece(piece.content, entries[path].version)  # a commit never changes

    def meaning(self, error: Exception) -> Exception:
        response = getattr(error, "response", None)
        return error if response is None else Answer(response.status_code, "", response.headers)

    def _locate(self, url: Url) -> tuple[_Snapshot, str]:
        if not (match := _PLACE.fullmatch(url.text)):
            raise DataError(f"{url.text} names no repository. Write hf://datasets/OWNER/NAME/PATH.")
        kind, repository, revision, path = match.groups("")
        if (key := (kind, repository, revision)) not in self._snapshots:
            try:
                own = self._snapshot(url, repository, kind or "model", unquote(revision) or None)
            except (MissingFile, Refused) as error:
                raise DataError(
                    f"{error} Check the repository's name and revision. If it is private or gated, "
                    "run `hf auth login`, or set HF_TOKEN."
                ) from None
            self._snapshots[key] = own
            size = sum(status.version.size for status in own.entries.values())
            notice(
                f"{repository} has {readable(size)}, of which the files that are used are copied "
                f"into the cache. This run reads {repository}@{own.commit}.",
                logging.INFO,
            )
        return self._snapshots[key], path

    def _snapshot(self, url: Url, repository: str, kind: str, revision: str | None) -> _Snapshot:
        """The last one of each revision is kept in the cache, for when the Hub is not asked."""

        def name_of(revision: str | None) -> str:
            return f"{self.options.get('endpoint')} {kind} {repository} {revision or 'main'}"

        if _is_offline():
            if not (entry := latest_entry(_PURPOSE, name_of(revision))):
                raise _not_cached(url)
            commit, files = json.loads((entry / _FILE).read_text())
        else:
            commit, files = self._commit_and_files(url, repository, kind, revision)
            text = json.dumps([commit, files])
            for name in {name_of(revision), name_of(commit)}:
                cached(_PURPOSE, name, commit, None, lambda own: (own / _FILE).write_text(text))
        entries = {name: Status(Version.tagged(*own), is_file=True) for name, own in files.items()}
        for name in files:
            while (name := name.rpartition("/")[0]) and name not in entries:
                entries[name] = REMOTE_FOLDER
        return _Snapshot(repository, kind, commit, entries)

    def _commit_and_files(
        self, url: Url, repository: str, kind: str, revision: str | None
    ) -> tuple[str, dict[str, tuple[int, str]]]:
        from huggingface_hub import HfApi

        api = HfApi(self.options.get("endpoint"), self.options.get("token"))

        def find_commit() -> str:
            return str(api.repo_info(repository, revision=revision, repo_type=kind).sha)

        def list_files() -> list[Any]:
            files = iter(
                api.list_repo_tree(repository, recursive=True, revision=commit, repo_type=kind)
            )
            found: list[Any] = []
            while page := self._in_time(lambda: list(islice(files, 1000))):
                found += page
            return found

        commit = self.request("reach", url, lambda: self._in_time(find_commit))
        files = (own for own in self.request("list", url, list_files) if hasattr(own, "blob_id"))
        return commit, {own.path: (own.size, own.blob_id) for own in files}

    def _in_time(self, action: Callable[[], T]) -> T:
        """huggingface_hub would wait for ever."""
        return Threads(1).submit(action).result(2 * self.timeout)


def _is_offline() -> bool:
    return os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE")


def _not_cached(url: Url) -> DataError:
    return DataError(
        f"{url.text} is not in the cache, and HF_HUB_OFFLINE is set. Fetch it first without that, "
        "with `t2i check`."
    )
