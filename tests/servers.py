"""Servers on loopback: S3, and one that serves a folder as HTTP and as the Hub, with faults."""

import json
import logging
import os
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qs, quote, unquote, urlsplit

KEYS = {
    "key": "made-up-key",
    "secret": "made-up-secret",
    "client_kwargs": {"region_name": "us-east-1"},
}


class Request(NamedTuple):
    path: str
    sent: int  # bytes of a file
    headers: dict


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        path = unquote(url.path)
        self.fault = server.fault(path, self)
        if self.fault in ("drop", "stall"):
            time.sleep(2.5 * (self.fault == "stall"))
            self.close_connection = True
        elif isinstance(self.fault, int):
            self.answer(self.fault)
        elif isinstance(self.fault, tuple):
            status, content, headers = self.fault
            self.answer(status, content, **headers)
        elif "list-type" in url.query:  # as S3, to credentials that may only read
            self.answer(403)
        elif api := re.fullmatch(
            r"/api/(?:dataset|model)s/lab/([\w-]+)(?:/(revision|tree)/([^/]+))?/?", path
        ):
            self.hub(*api.groups(), int(parse_qs(url.query).get("cursor", [0])[0]))
        elif file := re.fullmatch(r"(?:/datasets)?/lab/([\w-]+)/resolve/(\w+)/(.*)", path):
            self.send(server.commits[file[2]] / file[1] / file[3])
        elif not (local := server.root / path.lstrip("/")).is_dir():
            self.send(local)
        elif not server.shows_folders:
            self.answer(404)
        elif not path.endswith("/"):
            self.answer(301, Location=url.path + "/")
        else:
            names = (quote(own.name, "'") + "/" * own.is_dir() for own in local.iterdir())
            page = "".join(f'<a href="{name}">x</a>' for name in ("../", "?C=N", *names))
            self.answer(200, page.encode(), **{"Content-Type": "text/html"})

    def hub(self, name, what, revision, cursor):
        commits = self.server.commits
        commit = revision if revision in commits else list(commits)[-1]
        if not (folder := commits[commit] / name).is_dir():
            return self.answer(404, **{"X-Error-Code": "RepoNotFound"})
        if what != "tree":
            return self.answer(200, json.dumps({"id": f"lab/{name}", "sha": commit}).encode())
        entries = [
            {"path": str(own.relative_to(folder)), "oid": tag_of(own), "size": own.stat().st_size}
            | {"type": "directory" if own.is_dir() else "file"}
            for own in sorted(folder.rglob("*"))
        ]
        more = f'<{self.server.url}{urlsplit(self.path).path}?cursor={cursor + 50}>; rel="next"'
        link = {"Link": more} if cursor + 50 < len(entries) else {}
        return self.answer(200, json.dumps(entries[cursor : cursor + 50]).encode(), **link)

    def send(self, file):
        if not file.is_file():
            return self.answer(404)
        content, headers, status = file.read_bytes(), {"ETag": f'"{tag_of(file)}"'}, 200
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if wanted and self.fault != "whole":
            first, last = int(wanted[1]), min(int(wanted[2]), len(content) - 1)
            if first > last:
                return self.answer(416, **{"Content-Range": f"bytes */{len(content)}"})
            headers["Content-Range"] = f"bytes {first}-{last}/{len(content)}"
            content, status = content[first : last + 1], 206
        return self.answer(status, content, is_file=True, **headers)

    def answer(self, status, content=b"", is_file=False, **headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.fault == "cut":
            content, self.close_connection = content[: len(content) // 2], True
        content = b"" if self.command == "HEAD" else content
        self.server.log.append(Request(self.path, len(content) * is_file, dict(self.headers)))
        self.wfile.write(content)


def tag_of(file):
    return f"{file.stat().st_mtime_ns:x}"


class FolderServer(ThreadingHTTPServer):
    """`fault(path, request)` may give a status, or a whole answer as (status, body, headers).

    Or it may give "cut", "drop", "stall" or "whole".
    """

    request_queue_size, shows_folders = 512, True

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.url = Path(root), f"http://127.0.0.1:{self.server_port}"
        self.log, self.fault, self.commits = [], lambda *_: None, {"a" * 40: self.root}
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def handle_error(self, *_):  # a client has hung up
        pass

    def sent(self, ending=""):
        return sum(own.sent for own in self.log if urlsplit(own.path).path.endswith(ending))


class S3Server:
    """moto, with the folders that it is given in the bucket "data"."""

    def __init__(self):
        import boto3
        from moto.server import ThreadedMotoServer

        self.log = []
        logger = logging.getLogger("werkzeug")
        logger.setLevel(logging.INFO)
        logger.addFilter(lambda record: self.log.append(record.getMessage()))
        self._server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        self._server.start()
        url = f"http://127.0.0.1:{self._server.get_host_and_port()[1]}"
        self.options = KEYS | {"endpoint_url": url}
        keys = {"aws_access_key_id": KEYS["key"], "aws_secret_access_key": KEYS["secret"]}
        self.client = boto3.client("s3", "us-east-1", endpoint_url=url, **keys)
        self.client.create_bucket(Bucket="data")

    def upload(self, folder, name):
        from moto.core import DEFAULT_ACCOUNT_ID
        from moto.s3.models import s3_backends

        for file in filter(Path.is_file, Path(folder).rglob("*")):
            key = f"{name}/{os.path.relpath(file, folder)}"
            s3_backends[DEFAULT_ACCOUNT_ID]["aws"].put_object("data", key, file.read_bytes())
        return f"s3://data/{name}"

    def stop(self):
        self._server.stop()
