"""The three ways that work can fail without a bug, kept apart because each gets a different response."""


class UserError(Exception):
    """A mistake that the user can correct. The message names the cause and the remedy."""


class BadSample(Exception):
    """One record cannot be used. It is counted, named and replaced; the message is the reason."""


class StorageError(Exception):
    """Storage kept failing. This stops the run: it says nothing about the record being read."""
