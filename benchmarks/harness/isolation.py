"""Measures in a child process, since a kernel that faults or hangs takes its process with it.

The children are forks, so the parent must leave the GPU alone until the last of them has ended.
"""

import collections
import contextlib
import ctypes
import multiprocessing
import sys
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import TypeVar

from .results import OURS, Row, is_ours

FORK = multiprocessing.get_context("fork")

OUR_PATIENCE, PATIENCE = 10.0, 120.0  # seconds for one turn, in which a peer may have to compile
STRIKES = 3  # a contender that has ended so many processes in a format sits out the rest of it
MOST_LOST_IN_A_ROW = 3  # then it is not the cases that are at fault

AnyCase = TypeVar("AnyCase")

_contender = FORK.RawArray(ctypes.c_char, 4096)
_since = FORK.RawValue(ctypes.c_double)


def _announce(name: str) -> None:
    _since.value, _contender.value = time.monotonic(), name.encode()


@contextlib.contextmanager
def turn_of(name: str) -> Iterator[None]:
    """If the process ends or stalls inside, this contender gets the blame."""
    _announce(name)
    yield
    _announce("")


def in_a_child(function: Callable[[], str]) -> str:
    with FORK.Pool(1) as pool:
        return pool.apply(function)


def _receive(rows: Connection) -> Row:
    while not rows.poll(0.1):
        patience = OUR_PATIENCE if is_ours(_contender.value.decode()) else PATIENCE
        if time.monotonic() - _since.value > patience:
            raise TimeoutError(f"it hung for {patience:g} s")
    try:
        return rows.recv()
    except EOFError:
        raise ChildProcessError("it ended the process") from None


def _from_one_child(cases: Sequence[AnyCase], measure: Callable[[AnyCase], Row]) -> Iterator[Row]:
    receiver, sender = FORK.Pipe(duplex=False)

    def work() -> None:
        receiver.close()  # so that sending fails once the parent is gone
        for case in cases:
            _announce("")
            sender.send(measure(case))

    _announce("")
    child = FORK.Process(target=work, daemon=True)
    child.start()
    sender.close()
    try:
        for _ in cases:
            yield _receive(receiver)
    finally:
        child.kill()
        child.join()
        receiver.close()


def measured(
    cases: Sequence[AnyCase], measure: Callable[[AnyCase, Collection[str]], Row]
) -> Iterator[Row]:
    """A row for each case. `measure` is also given the contenders that it must leave out.

    A case's name starts with its format. After a crash, the case runs again without the culprit.
    """
    crashes: dict[str, dict[str, str]] = collections.defaultdict(dict)  # by case, then contender

    def barred(case: AnyCase) -> dict[str, str]:
        format = str(case).split()[0]
        alike = [each for name, each in crashes.items() if name.split()[0] == format]
        strikes = collections.Counter(contender for each in alike for contender in each)
        out = [contender for contender, count in strikes.items() if count >= STRIKES]
        return dict.fromkeys(out, "left out, after it crashed in other cases") | crashes[str(case)]

    done = lost_in_a_row = 0
    while done < len(cases):
        first = done
        try:
            for row in _from_one_child(cases[first:], lambda case: measure(case, barred(case))):
                row["failed"] |= barred(cases[done])
                done, lost_in_a_row = done + 1, 0
                yield row
        except (ChildProcessError, TimeoutError) as crash:
            case, culprit = str(cases[done]), _contender.value.decode()
            print(f"{case}: {culprit or 'the case'}: {crash}", file=sys.stderr)
            if culprit:
                crashes[case][culprit] = str(crash)
            elif done == first:  # otherwise an earlier case may have spoiled the process
                done, lost_in_a_row = done + 1, lost_in_a_row + 1
                yield {"case": case, "us": {}, "failed": {OURS: f"the case was lost: {crash}"}}
            if lost_in_a_row == MOST_LOST_IN_A_ROW:
                sys.exit(f"{lost_in_a_row} cases in a row could not be set up")
