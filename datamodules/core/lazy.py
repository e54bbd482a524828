"""An attribute that is worked out when it is first used."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class lazy(Generic[T]):
    """Takes no lock. In Python 3.11 `functools.cached_property` has one for all instances, so a thread that gave up
    its turn inside it, to wait for storage, would deadlock with the next thread to read a record.
    """

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value = instance.__dict__[self._compute.__name__] = self._compute(instance)
        return value
