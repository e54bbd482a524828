"""Progress bars, on standard error."""

import sys
from collections.abc import Generator, Iterable
from typing import TypeVar

T = TypeVar("T")


def with_progress(
    items: Iterable[T], description: str, total: int | None, transient: bool = False
) -> Generator[T, None, None]:
    """A transient bar leaves nothing behind, on a terminal or in a log."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

    columns = (*Progress.get_default_columns(), MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(
        *columns,
        console=Console(stderr=True),
        redirect_stdout=False,
        transient=transient,
        disable=transient and not sys.stderr.isatty(),
    ) as progress:
        yield from progress.track(items, total=total, description=description)
