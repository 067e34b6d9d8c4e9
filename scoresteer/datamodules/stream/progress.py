"""A progress bar for work that forks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.progress import MofNCompleteColumn, Progress

from scoresteer import ranks
from scoresteer.terminal import console
from scoresteer.watchdog import beat

_REDRAW_SECONDS = 0.2


@contextmanager
def progress(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield the function that advances the bar. It draws with no thread, so that workers can be forked."""
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    hidden = ranks.rank() > 0 or not console.is_terminal
    with Progress(*columns, console=console, auto_refresh=False, disable=hidden) as bar:
        task = bar.add_task(description, total=total)
        drawn_at = 0.0

        def advance(steps: int) -> None:
            nonlocal drawn_at
            beat()
            bar.advance(task, steps)
            if bar.get_time() > drawn_at + _REDRAW_SECONDS:
                bar.refresh()
                drawn_at = bar.get_time()

        yield advance
