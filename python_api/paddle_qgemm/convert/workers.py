"""An ordered map over processes that keeps only a few results in memory."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from multiprocessing.sharedctypes import Synchronized
from typing import TypeVar

_AHEAD = 16  # tasks for each worker: enough to keep it busy while a file is written

Progress = Callable[[int], None]  # told of each number of the source's bytes that is done

_In = TypeVar("_In")
_Out = TypeVar("_Out")

_number = 0


def own_number() -> int:
    """Which of its map's workers this process is, from 0."""
    return _number


def ordered_map(
    function: Callable[[_In], _Out], tasks: Iterable[_In], workers: int, ahead: int = _AHEAD
) -> Generator[_Out, None, None]:
    if workers == 1:
        yield from map(function, tasks)
        return
    # Spawned, since a fork would inherit the caller's threads and CUDA state.
    context = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(workers, context, _start, (context.Value("i", 0),))
    pending: deque[Future[_Out]] = deque()
    try:
        for task in tasks:
            with _interrupts_blocked():
                pending.append(pool.submit(function, task))
            if len(pending) >= ahead * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool:
        raise OSError("a worker was killed, perhaps for lack of memory; try fewer --jobs") from None
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def _interrupts_blocked() -> Iterator[None]:
    """A worker inherits this, so Ctrl-C cannot reach it before it has started up."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _start(started: Synchronized) -> None:
    global _number
    with started.get_lock():
        _number = started.value
        started.value += 1
    _follow_parent()


def _follow_parent() -> None:
    """End with the parent, even if it is killed."""

    def wait_and_exit() -> None:
        parent = multiprocessing.parent_process()
        assert parent
        parent.join()
        os._exit(1)

    threading.Thread(target=wait_and_exit, daemon=True).start()
