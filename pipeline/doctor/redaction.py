"""Keeping secrets out of a report that will be shown to strangers."""

import re
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import unquote

HIDDEN = "***"
_SECRET_NAME = re.compile(r"TOKEN|SECRET|PASSW|CREDENTIAL|AUTH|KEY|JWT|COOKIE|SIGNATURE|_SAS|_PWD|CONNECTION_STRING")
_SHORTEST_SECRET = 6
"""A shorter value, such as `1` or `true`, would hide ordinary text."""
_USER = re.compile(r"(?<=://)(\S+)(?=@)")
_QUERY = re.compile(r"(://[^\s?]*\?)(\S+)")


def is_secret(variable: str) -> bool:
    return bool(_SECRET_NAME.search(variable.upper()))


class Redactor:
    """Hides each URL's user and query, and also their parts and secret variables' values wherever they turn up."""

    def __init__(self, locations: Iterable[str | None], environment: Mapping[str, str]) -> None:
        secrets = {value for name, value in environment.items() if is_secret(name)}
        for text in filter(None, [*locations, *environment.values()]):
            secrets |= {user.partition(":")[2] or user for user in _USER.findall(text)}
            secrets |= {pair.partition("=")[2] for _, query in _QUERY.findall(text) for pair in query.split("&")}
        secrets |= {unquote(secret) for secret in secrets}
        self._secrets = sorted((secret for secret in secrets if len(secret) >= _SHORTEST_SECRET), key=len, reverse=True)

    def __call__(self, value: Any) -> Any:
        """A copy of JSON data."""
        if isinstance(value, dict):
            return {key: self(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self(item) for item in value]
        if not isinstance(value, str):
            return value
        for secret in self._secrets:
            value = value.replace(secret, HIDDEN)
        return _QUERY.sub(rf"\1{HIDDEN}", _USER.sub(HIDDEN, value))
