"""Files at `hf://` as plain web requests. The Hub's own file system reads 5 MB ahead, and asks its API each time."""

import re
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import quote, unquote, urlsplit

from datamodules.core.errors import BadLocation
from datamodules.io.failures import Failure, failure_of

T = TypeVar("T")

PREFIX = "hf://"
_FILE = re.compile(
    r"hf://(?:models/)?(?P<repository>(?:(?P<kind>datasets|spaces|buckets)/)?+[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:convert|pr)/[^/]+|[^/]+))?/(?P<path>.+)"
)

_redirects: dict[str, str] = {}
"""Where the Hub last sent each file's reader. It limits requests to itself, and not those to its content network."""


def request(location: str, send: Callable[..., T]) -> T:
    """`send` takes a URL and aiohttp's options."""
    from huggingface_hub.utils import build_hf_headers

    if target := _redirects.get(location):
        try:
            return send(target)
        except Exception as error:
            _redirects.pop(location, None)
            if failure_of(error) is Failure.OUTAGE:
                raise  # Anything else is how a signature expires.
    url = _url_of(location)

    async def note_redirect(response: Any) -> None:
        # One within the Hub needs the token, and is not followed again without it.
        if response.ok and urlsplit(str(response.url)).netloc != urlsplit(url).netloc:
            _redirects[location] = str(response.url)

    return send(url, headers=build_hf_headers(library_name="vidlang"), raise_for_status=note_redirect)


def _url_of(location: str) -> str:
    from huggingface_hub.constants import ENDPOINT

    if not (file := _FILE.fullmatch(location)):
        raise BadLocation(f"{location} is not in a repository; write it as in hf://datasets/OWNER/NAME/FOLDER")
    revision = "" if file["kind"] == "buckets" else quote(unquote(file["revision"] or "main"), safe="") + "/"
    return f"{ENDPOINT}/{file['repository']}/resolve/{revision}{quote(file['path'])}"
