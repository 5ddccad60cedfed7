"""Ctrl-C ends every command at once, with one line. This module imports nothing slow."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_words = ["interrupted"]


def take_over() -> None:
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:  # as it is for a background job
        signal.signal(signal.SIGINT, _end_at_once)
    # After such an end, Python frees the workers' semaphores by itself, but would warn of it.
    filters = os.environ.get("PYTHONWARNINGS"), "ignore:::multiprocessing.resource_tracker"
    os.environ["PYTHONWARNINGS"] = ",".join(filter(None, filters))


@contextmanager
def advising(advice: str) -> Iterator[None]:
    """Add this to the line of a Ctrl-C inside the block."""
    _words.append(advice)
    try:
        yield
    finally:
        _words.pop()


def _end_at_once(number: int, _frame: FrameType | None) -> None:
    """Files survive a kill at any point, and workers follow this process, so nothing waits."""
    show_cursor = "\r\x1b[K\x1b[?25h" if os.isatty(2) else ""  # a progress bar hides it
    os.write(2, f"{show_cursor}{'; '.join(_words)}\n".encode())
    os._exit(128 + number)
