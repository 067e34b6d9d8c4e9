"""A progress bar for work that forks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.progress import MofNCompleteColumn, Progress

from scoresteer.terminal import console


@contextmanager
def progress(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """Gives the function that advances the bar. It draws with no thread, so that workers can be forked."""
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, auto_refresh=False, disable=not console.is_terminal) as bar:
        task, drawn = bar.add_task(description, total=total), 0.0

        def advance(steps: int) -> None:
            nonlocal drawn
            bar.advance(task, steps)
            if bar.get_time() > drawn + 0.2:
                bar.refresh()
                drawn = bar.get_time()

        yield advance
