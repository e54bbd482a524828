"""What a store's failure means. Each client raises errors of its own, and wraps those of the one below it."""

import errno
import re
import socket
import ssl
from collections.abc import Iterator
from enum import Enum, auto
from http import HTTPStatus

from datamodules.core.errors import AccessDenied, BadLocation, StorageError, UserError, VidlangError

_FULL = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}
_DENIED = {errno.EROFS, errno.EACCES, errno.EPERM}
_MISTAKEN = {errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG}
_BUSY = {HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.CONFLICT, HTTPStatus.TOO_EARLY, HTTPStatus.TOO_MANY_REQUESTS}
# By name, as botocore is optional.
_NO_CREDENTIALS = {"NoCredentialsError", "PartialCredentialsError", "ProfileNotFound", "UnauthorizedSSOTokenError"}
_COMMAND_MISTAKES = re.compile(
    r"no such (file|bucket|key)|nosuch(bucket|key)|not found|not exist|denied|forbidden|resolve host|error: 40[0134]\b",
    re.IGNORECASE,
)


class CommandFailed(OSError):
    """Its message ends with what the command printed, which is all that tells a mistake from an outage."""


class Failure(Enum):
    MISSING = auto()
    NO_BUCKET = auto()
    DENIED = auto()
    FULL = auto()
    UNKNOWN_HOST = auto()
    MISTAKEN = auto()
    """A request that the client or the server takes for wrong."""
    OUTAGE = auto()


def failure_of(error: BaseException) -> Failure:
    causes = list(_causes(error))
    numbers = {cause.errno for cause in causes if isinstance(cause, OSError)}
    status = next(filter(None, map(_status, causes)), 0)
    codes = {_s3_answer(cause).get("Error", {}).get("Code") for cause in causes}

    def found(*kinds: type) -> bool:
        return any(isinstance(cause, kinds) for cause in causes)

    if status >= HTTPStatus.INTERNAL_SERVER_ERROR or status in _BUSY or "RequestTimeout" in codes:
        return Failure.OUTAGE
    if "NoSuchBucket" in codes:
        return Failure.NO_BUCKET
    if found(socket.gaierror):
        return Failure.UNKNOWN_HOST
    if found(ssl.SSLCertVerificationError):
        return Failure.MISTAKEN
    if found(ssl.SSLError):  # Its numbers are not the system's.
        return Failure.OUTAGE
    if (
        status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.PROXY_AUTHENTICATION_REQUIRED)
        or found(PermissionError, AccessDenied)
        or numbers & _DENIED
        or any(type(cause).__name__ in _NO_CREDENTIALS for cause in causes)
    ):
        return Failure.DENIED
    if numbers & _FULL:
        return Failure.FULL
    # The innermost, because fsspec calls any failure to get a URL's size a missing file.
    innermost = next((cause for cause in reversed(causes) if not isinstance(cause, KeyError)), error)
    if status == HTTPStatus.NOT_FOUND or isinstance(innermost, FileNotFoundError | NotADirectoryError):
        return Failure.MISSING
    if isinstance(error, CommandFailed):
        return Failure.MISTAKEN if _COMMAND_MISTAKES.search(str(error)) else Failure.OUTAGE
    if (
        status >= HTTPStatus.MULTIPLE_CHOICES
        or numbers & _MISTAKEN
        or isinstance(causes[-1], ValueError | TypeError | NotImplementedError)
        or type(error).__name__ == "ParamValidationError"
    ):
        return Failure.MISTAKEN
    return Failure.OUTAGE


def describe(error: BaseException) -> str:
    causes = list(_causes(error))
    if answered := next(filter(_status, causes), None):
        code = _s3_answer(answered).get("Error", {}).get("Code") or ""
        return f"the server answered {_status(answered)} {code * (not code.isdecimal())}".strip()
    if any(isinstance(cause, TimeoutError) and not str(cause) for cause in causes):
        return "the request timed out"
    told = causes[1] if isinstance(error, FileNotFoundError) and len(causes) > 1 else error
    return str(told) or type(told).__name__


def lasting_error(failure: Failure, verb: str, location: str, error: BaseException) -> VidlangError:
    """The message for a failure that waiting will not mend."""
    could_not = f"could not {verb} {location}"
    if failure is Failure.NO_BUCKET:
        return UserError(f"{could_not}: the bucket does not exist; correct its name or the endpoint, or create it")
    if failure is Failure.DENIED:
        return AccessDenied(f"{could_not}: access is denied ({describe(error)}); {_remedy_for_denial(location)}")
    if failure is Failure.FULL:
        return StorageError(f"{could_not}: {describe(error)}; make room, then run the command again")
    if failure is Failure.UNKNOWN_HOST:
        return BadLocation(f"{could_not}: no such host is known ({describe(error)}); check the URL and https_proxy")
    return BadLocation(f"{could_not}: {describe(error)}; check the {'command' if location[:5] == 'pipe:' else 'path'}")


def _remedy_for_denial(location: str) -> str:
    scheme, separator, rest = location.partition("://")
    if not separator:
        return "correct the permissions, or name another folder"
    if scheme == "hf":
        return "check the repository's name, accept its terms if it is gated, and log in with `hf auth login`"
    if scheme in ("http", "https"):
        return "sign the URL again if it has expired" if "?" in rest else "check the URL, and that it is public"
    credentials = "AWS_PROFILE or AWS_ACCESS_KEY_ID" if scheme.startswith("s3") else "the credentials"
    return f"check the name, {credentials}, and the bucket's policy. Without the right to list, a missing file looks so"


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while isinstance(error, BaseException):
        yield error
        held = getattr(error, "kwargs", None)  # botocore keeps the cause there.
        error = error.__cause__ or (held.get("error") if isinstance(held, dict) else None)


def _s3_answer(error: BaseException) -> dict:
    return answer if isinstance(answer := getattr(error, "response", None), dict) else {}


def _status(error: BaseException) -> int:
    """From aiohttp, httpx or botocore. It is 0 if no server answered."""
    status = (
        getattr(error, "status", None)
        or getattr(getattr(error, "response", None), "status_code", None)
        or _s3_answer(error).get("ResponseMetadata", {}).get("HTTPStatusCode")
    )
    return status if isinstance(status, int) else 0
