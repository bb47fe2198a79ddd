"""Progress on standard error: a bar on a terminal, and a line now and then in a log."""

import time
from collections.abc import Callable, Generator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

LOG_SECONDS = 30


@contextmanager
def progress_bar(title: str, total: int, done: int = 0) -> Generator[Callable[[], None]]:
    """Gives the function that counts one more."""
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, refresh_per_second=2, redirect_stdout=False) as bar:
        task, logged = bar.add_task(title, total=total, completed=done), time.monotonic()

        def advance() -> None:
            nonlocal logged
            bar.advance(task)
            if not console.is_interactive and time.monotonic() - logged > LOG_SECONDS:
                logged = time.monotonic()
                console.print(f"{title}: {int(bar.tasks[0].completed):,} of {total:,}")

        yield advance
