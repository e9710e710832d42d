"""The progress bar of the long commands."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress_bar(unit: str, total: int, *, timing: bool = False) -> Iterator[Callable[[int], None]]:
    """Yields a function that adds to the count. The bar is on stderr if that is a terminal, and is erased at the end.

    A thread keeps its clock running. With `timing` there is neither, and the bar is drawn only when the count changes.
    """
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    shown = sys.stderr.isatty()
    # While the bar is up, this console also prints the other lines of stderr, above the bar and as they are.
    console = Console(
        file=sys.stderr,
        force_terminal=shown,
        quiet=not shown,  # older releases of rich end even a disabled bar with a blank line
        markup=False,
        emoji=False,
        highlight=False,
        soft_wrap=True,
    )
    bar = Progress(
        BarColumn(),
        MofNCompleteColumn(),
        "{task.description}",
        *([] if timing else [TimeElapsedColumn()]),
        console=console,
        disable=not shown,
        auto_refresh=not timing,
        refresh_per_second=2,
        transient=True,
        redirect_stdout=False,
    )
    task = bar.add_task(unit, total=total)
    with bar:
        console.show_cursor()  # rich hides it, and a command that is killed would leave it so
        yield lambda count: bar.update(task, advance=count, refresh=timing)
