"""The ways that work can fail without a bug, kept apart because each gets a different response."""


class VidlangError(Exception):
    """An error that is reported by its message alone, with no traceback."""

    on_every_rank = False
    """Whether all ranks of a job raise it, so that only one needs to print it."""


class UserError(VidlangError):
    """A mistake that the user can correct. The message names the cause and the remedy."""


class BadSample(Exception):
    """One record cannot be used. It is counted, named and replaced; the message is the reason."""


class StorageError(VidlangError):
    """Storage kept failing. This stops the run: it says nothing about the record being read."""


class StorageOutage(StorageError):
    """A store stayed away for longer than a job waits. It may come back, so the job is worth starting again."""
