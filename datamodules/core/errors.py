"""The ways that work can fail without a bug, kept apart because each gets a different response."""

from datamodules.core.redaction import without_secrets


class _Printable(Exception):
    def __init__(self, *arguments: object) -> None:
        super().__init__(*(without_secrets(one) if isinstance(one, str) else one for one in arguments))


class VidlangError(_Printable):
    """An error that is reported by its message alone, with no traceback."""

    on_every_rank = False
    """Whether all ranks of a job raise it, so that only one needs to print it."""


class UserError(VidlangError):
    """A mistake that the user can correct. The message names the cause and the remedy."""


class BadSample(_Printable):
    """One record cannot be used. It is counted, named and replaced; the message is the reason."""


class StorageError(VidlangError):
    """Storage kept failing. This stops the run: it says nothing about the record being read."""


class StorageOutage(StorageError):
    """A store stayed away for longer than a job waits. It may come back, so the job is worth starting again."""


class BadLocation(StorageError, UserError):
    """A path, URL or command that cannot work as it is given, such as one whose host does not exist."""


class AccessDenied(BadLocation):
    """The store answered, and refused these credentials."""
