"""Serves a folder as the bucket "data", as cheaply as it can, so that the clients are measured.

`python -m benchmarks.s3_server FOLDER` prints its port. `/delay/SECONDS` sets what is added to
each request, and gives the requests and bytes since it was last called.
"""

import asyncio
import socket
import sys
from pathlib import Path
from xml.sax.saxutils import escape

from aiohttp import web


class Bucket:
    def __init__(self, folder: Path) -> None:
        self.folder, self.delay, self.requests, self.sent = folder, 0.0, 0, 0

    async def set_delay(self, request: web.Request) -> web.Response:
        counts = web.json_response([self.requests, self.sent])
        self.delay, self.requests, self.sent = float(request.match_info["seconds"]), 0, 0
        return counts

    async def get(self, request: web.Request) -> web.StreamResponse:
        self.requests += 1
        await asyncio.sleep(self.delay)
        if "list-type" in request.query:
            return self.listing(request.query.get("prefix", ""), "delimiter" in request.query)
        if not (file := self.folder / request.match_info.get("key", "")).is_file():
            return web.Response(status=404)
        size = file.stat().st_size
        first, end, _ = request.http_range.indices(size)
        headers = {"ETag": f'"{size}"', "Content-Length": str(end - first)}
        if "Range" in request.headers:
            headers["Content-Range"] = f"bytes {first}-{end - 1}/{size}"
        answer = web.StreamResponse(
            status=206 if "Range" in request.headers else 200, headers=headers
        )
        await answer.prepare(request)
        if request.method == "GET":
            self.sent += end - first
            with file.open("rb") as content:
                await asyncio.get_running_loop().sendfile(
                    request.transport, content, first, end - first
                )
        return answer

    def listing(self, prefix: str, is_shallow: bool) -> web.Response:
        entries = []
        for path in sorted((self.folder / prefix).glob("*" if is_shallow else "**/*")):
            key, size = escape(str(path.relative_to(self.folder))), path.stat().st_size
            if path.is_file():
                entries.append(
                    f"<Contents><Key>{key}</Key><Size>{size}</Size><ETag>{size}</ETag></Contents>"
                )
            elif is_shallow:
                entries.append(f"<CommonPrefixes><Prefix>{key}/</Prefix></CommonPrefixes>")
        return web.Response(text=f"<ListBucketResult>{''.join(entries)}</ListBucketResult>")


if __name__ == "__main__":
    bucket, application = Bucket(Path(sys.argv[1])), web.Application()
    application.router.add_get("/delay/{seconds}", bucket.set_delay)
    application.router.add_get("/data", bucket.get)
    application.router.add_get("/data/{key:.*}", bucket.get)
    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    print(listener.getsockname()[1], flush=True)
    web.run_app(application, sock=listener, print=None, access_log=None)
