"""The command's entry point. It takes over Ctrl-C before anything slow is imported."""

import os
import signal
from types import FrameType


def _end_at_once(number: int, _frame: FrameType | None) -> None:
    """A conversion survives a kill at any point, and its workers follow it, so nothing waits."""
    show_cursor = b"\r\x1b[K\x1b[?25h" if os.isatty(2) else b""  # a progress bar hides it
    os.write(2, show_cursor + b"interrupted; a conversion resumes if you run it again\n")
    os._exit(128 + number)


def main() -> None:
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:  # as it is for a background job
        signal.signal(signal.SIGINT, _end_at_once)
    # After such an end, Python frees the workers' semaphores by itself, but would warn of it.
    filters = os.environ.get("PYTHONWARNINGS"), "ignore:::multiprocessing.resource_tracker"
    os.environ["PYTHONWARNINGS"] = ",".join(filter(None, filters))

    from .main import app

    app(prog_name="paddle-qgemm")


if __name__ == "__main__":
    main()
