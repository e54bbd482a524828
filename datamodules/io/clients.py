"""One attempt at a request to a store, through an fsspec client that is set up for a long job."""

from typing import Any
from urllib.request import getproxies

import fsspec

from datamodules.core.errors import UserError
from datamodules.io import hub
from datamodules.workers.heartbeat import giving_way


def is_web(location: str) -> bool:
    return location.startswith(("http://", "https://"))


def call(method: str, location: str, timeout: float, *arguments: Any, **options: Any) -> Any:
    filesystem, path = _filesystem_of(location)
    filesystem.invalidate_cache()
    if filesystem.async_impl:  # HTTP, S3, GCS and Azure. The others cannot be interrupted.
        options["timeout"] = timeout
    with giving_way():
        return getattr(filesystem, method)(path, *arguments, **options)


def fetch(method: str, location: str, timeout: float, **options: Any) -> Any:
    """`call` for one file's `info` or `cat_file`."""
    if location.startswith(hub.PREFIX):
        return hub.request(location, lambda url, **more: call(method, url, timeout, **options, **more))
    return call(method, location, timeout, **options)


def _filesystem_of(location: str) -> tuple[Any, str]:
    try:
        if is_web(location):
            return _web_client(location)
        if not location.startswith(("s3://", "s3a://")):
            return fsspec.url_to_fs(location)
        # The client's own retries would take minutes, and hide the store's answer behind a timeout.
        once = _over_settings("s3", "config_kwargs", retries={"total_max_attempts": 1})
        filesystem, path = fsspec.url_to_fs(location, **once)
        filesystem.retries = 1
        return filesystem, path
    except (ImportError, ValueError) as error:
        raise UserError(f"cannot open {location}: {error}") from error


def _web_client(url: str) -> tuple[Any, str]:
    from yarl import URL

    # Only then, as aiohttp goes through two threads to look the settings up for each request.
    options = _over_settings("http", "client_kwargs", trust_env=True) if getproxies().keys() - {"no"} else {}
    path, mark, query = url.partition("?")
    if not mark:
        return fsspec.filesystem("http", **options), url
    # A signature covers the query as it is written, and aiohttp would write it in its own way.
    path = path if "%" in path else str(URL(path))
    return fsspec.filesystem("http", encoded=True, **options), path + mark + query.replace(" ", "%20")


def _over_settings(protocol: str, group: str, **options: Any) -> dict[str, Any]:
    """An argument replaces that whole group of the user's fsspec settings, so those are added to it."""
    return {group: options | fsspec.config.conf.get(protocol, {}).get(group, {})}
