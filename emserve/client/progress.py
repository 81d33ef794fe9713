"""A fit's progress, on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Column

Report = Callable[[dict[str, Any]], None]


@contextmanager
def progress_report(wanted: bool | None) -> Iterator[Report | None]:
    """A bar in a terminal or notebook. Elsewhere, and only if wanted, a line for each tenth of the way."""
    console = Console(stderr=True)
    is_live = console.is_interactive or console.is_jupyter
    if wanted is False or not (wanted or is_live):
        yield None
    elif is_live:
        # Short of the edge, or the ^C that a terminal echoes would wrap, and leave the bar behind.
        room = Column(no_wrap=True, max_width=max(console.width - 28, 10))
        text = TextColumn("{task.description}", markup=False, table_column=room)
        columns = BarColumn(10), TaskProgressColumn(), TimeElapsedColumn(), text
        with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
            task = bar.add_task("", total=1)
            yield lambda progress: bar.update(
                task, completed=progress["fraction"], description=_words(progress)
            )
    else:
        shown = set()

        def log(progress: dict[str, Any]) -> None:
            if (mark := (int(10 * progress["fraction"]), progress["stage"] == "queued")) not in shown:
                shown.add(mark)
                console.out(f"{progress['fraction']:4.0%} {_words(progress)}", highlight=False)

        yield log


def _words(progress: dict[str, Any]) -> str:
    if progress["stage"] == "queued":
        return "waiting for a worker"
    if progress["log_likelihood"] is None:
        return progress["stage"]
    return "{stage}: log-likelihood {log_likelihood:,.2f}".format_map(progress)
