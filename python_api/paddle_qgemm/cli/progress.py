"""Progress and the time left, on stderr: a bar in a terminal, and lines in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

import typer
from rich import progress
from rich.console import Console

LOG_SECONDS = 3.0  # the least time between two lines of progress in a log


@contextmanager
def showing_progress(total: int, in_bytes: bool = False) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with each amount of work that is done."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield _Log(total)
        return
    amount = progress.DownloadColumn() if in_bytes else progress.TaskProgressColumn()
    columns = progress.BarColumn(), amount, progress.TimeRemainingColumn()
    # One step may take minutes, so the estimate needs a long memory.
    with progress.Progress(
        *columns, console=console, transient=True, speed_estimate_period=3600
    ) as bar:
        task = bar.add_task("", total=total)
        yield lambda done: bar.advance(task, done)


class _Log:
    """A line for each per cent, unless they come too fast."""

    def __init__(self, total: int) -> None:
        self.total, self.done, self.shown = total, 0, 0
        self.started = self.last = time.monotonic()

    def __call__(self, done: int) -> None:
        self.done = min(self.done + done, self.total)
        now, percent = time.monotonic(), 100 * self.done // self.total
        if percent > self.shown and now - self.last >= LOG_SECONDS:
            self.shown, self.last, spent = percent, now, now - self.started
            left = timedelta(seconds=round(spent * (self.total - self.done) / self.done))
            typer.echo(f"progress: {percent}% after {spent:.0f} s, {left} left", err=True)
