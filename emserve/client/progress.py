"""A fit's progress, on standard error."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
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
                task, completed=progress["fraction"], description=_describe(progress)
            )
    else:
        shown = set()

        def log(progress: dict[str, Any]) -> None:
            if (mark := (int(10 * progress["fraction"]), progress["stage"] == "queued")) not in shown:
                shown.add(mark)
                console.out(f"{progress['fraction']:4.0%} {_describe(progress)}", highlight=False)

        yield log


def _describe(progress: dict[str, Any]) -> str:
    words = "waiting for a worker" if progress["stage"] == "queued" else progress["stage"]
    # Before the log-likelihood, since a narrow terminal cuts off the end.
    if (seconds := progress.get("seconds_remaining")) is not None:
        words += f", about {timedelta(seconds=math.ceil(seconds))} left"
    if progress["log_likelihood"] is not None:
        words += f": log-likelihood {progress['log_likelihood']:,.2f}"
    return words
