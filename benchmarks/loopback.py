"""A web server on loopback that serves a folder by byte range, with latency and faults on request."""

from __future__ import annotations

import asyncio
import multiprocessing
import re
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from aiohttp import ClientSession, web
from yarl import URL

from datamodules.workers.parallel import die_with_parent

Fault = Literal["fail", "deny", "reset", "cut", "stall", "whole", "hide_missing"]
"""503 SlowDown; 403 AccessDenied; a closed connection; that after half the body; half the body and silence; the whole
file in place of a range; 403 in place of 404, as from a bucket that may not be listed.
"""


@dataclass(frozen=True)
class Server:
    url: str
    _counts: Any

    @property
    def requests(self) -> int:
        return self._counts[0]

    @property
    def sent_bytes(self) -> int:
        return self._counts[1]

    @property
    def faults(self) -> int:
        return self._counts[2]


@contextmanager
def serving(
    source: Path | str,
    latency: float = 0.0,
    fault_at: Callable[[int, str], Fault | None] = lambda number, path: None,
    intercept: Callable[[web.Request], Fault | web.Response | None] = lambda request: None,
) -> Iterator[Server]:
    """`source` is a folder, or the URL of a server to stand in front of. Requests are numbered from 1.

    `intercept` sees the whole request, and may answer it.
    """
    counts = multiprocessing.RawArray("q", 3)

    async def answer(request: web.Request) -> web.StreamResponse:
        counts[0] += 1
        if isinstance(intercepted := intercept(request), web.Response):
            return intercepted
        fault = intercepted or fault_at(counts[0], request.path)
        counts[2] += fault is not None
        await asyncio.sleep(latency)
        if fault == "reset" and request.transport:
            request.transport.abort()
        if fault in ("fail", "reset"):
            return _refusal(503, "SlowDown")
        if fault == "deny":
            return _refusal(403, "AccessDenied")
        if isinstance(source, Path):
            status, headers, body = _from_disk(source / request.path[1:], request, whole=fault == "whole")
        else:
            status, headers, body = await _from_server(source, request)
        if fault == "hide_missing" and status == 404:
            return _refusal(403, "AccessDenied")
        response = web.StreamResponse(status=status, headers=headers)
        await response.prepare(request)
        broken = fault in ("cut", "stall")
        counts[1] += len(body := body[: len(body) // 2] if broken else body)
        await response.write(body)
        await asyncio.sleep(3600 * (fault == "stall"))
        if broken and request.transport:
            request.transport.close()
        return response

    def run() -> None:
        die_with_parent()
        application = web.Application(client_max_size=2**30)
        application.router.add_route("*", "/{path:.*}", answer)
        web.run_app(application, sock=listener, print=None, access_log=None, handler_cancellation=True)

    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        process = multiprocessing.get_context("fork").Process(target=run)
        process.start()
        try:
            yield Server(f"http://127.0.0.1:{listener.getsockname()[1]}", counts)
        finally:
            process.kill()
            process.join()


def _refusal(status: int, code: str) -> web.Response:
    text = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>"
    return web.Response(status=status, text=text, content_type="application/xml")


def _from_disk(path: Path, request: web.Request, whole: bool) -> tuple[int, dict[str, str], bytes]:
    if not path.is_file():
        return 404, {"Content-Length": "0"}, b""
    found = path.stat()
    asked = None if whole else re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("Range", ""))
    start, stop = (int(asked[1]), min(int(asked[2]) + 1, found.st_size)) if asked else (0, found.st_size)
    with path.open("rb") as file:
        file.seek(start)
        body = file.read(max(0, stop - start)) if request.method == "GET" else b""
    return 206 if asked else 200, {"Content-Length": str(max(0, stop - start)), "ETag": f'"{found.st_mtime_ns}"'}, body


async def _from_server(url: str, request: web.Request) -> tuple[int, dict[str, str], bytes]:
    target, content = URL(url + request.raw_path, encoded=True), await request.read()
    async with (
        ClientSession(auto_decompress=False) as session,
        session.request(request.method, target, headers=request.headers, data=content or None) as answer,
    ):
        headers = {name: value for name, value in answer.headers.items() if name != "Transfer-Encoding"}
        return answer.status, headers, await answer.read()
