"""Checks the contenders for one case against float32, and times them in turns."""

import math
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from paddle_qgemm.cli.measure import method

from .cases import WEIGHT_ONLY
from .isolation import turn_of
from .launch import raise_if_the_gpu_faulted
from .results import Row
from .timing import Rotation, Run, median_us, small_kernel

PEER_ERROR_BOUND = 0.05  # only shows that a peer was called correctly
WEIGHT_ONLY_ERROR_BOUND = 0.005  # the weights are rounded to bfloat16 too


def gemm_error_bound(format: str) -> float:
    """Of our product with the very activations that the kernel reads."""
    return WEIGHT_ONLY_ERROR_BOUND if format in WEIGHT_ONLY else method.ERROR_BOUND[format]


def checked_error(result: Tensor, reference: Tensor, bound: float) -> float:
    """Returns the relative norm of the error; raises if that is past the bound, or NaN."""
    error = float((result.float() - reference).norm() / reference.norm())
    if not error < bound:
        raise ValueError(f"wrong result: relative error {error:.3g}, above {bound}")
    return error


class Call(NamedTuple):
    """`run` is timed. `finish` is not: it turns what `run` returned into the reference's form."""

    run: Run
    finish: Callable[[Any], Tensor] = lambda out: out
    out: Tensor | None = None  # where every run writes, if that is one place
    plan: str = ""  # of ours, in words


class Checked(Protocol):
    """What `measure` needs of a case's operands."""

    @property
    def limit_us(self) -> float: ...

    def check(self, contender: str, result: Tensor) -> float:
        """Returns the relative error; raises a ValueError if it is too large."""


# Gives the calls that a contender's graph goes round. The last is the one that is checked.
Builder = Callable[[], Sequence[Call]]


def measure(
    case: object,
    problem: Checked,
    builders: Mapping[str, Builder],
    barred: Collection[str] = (),
    between: Run = small_kernel,
    rounds: int = method.ROUNDS,
) -> Row:
    """A call with an `out` is checked twice: eagerly, and after the graph's replays."""
    row: Row = {"case": str(case), "limit_us": round(problem.limit_us, 2)}
    row |= {"error": {}, "failed": {}, "plan": {}}
    rotations, checked = {}, {}

    def fail(name: str, why: str) -> None:
        row["failed"][name], suspect = why[-300:], f"{case}: {name}: {row['plan'].get(name, '')}"
        raise_if_the_gpu_faulted(suspect)
        print(f"{suspect} {why:.300}", file=sys.stderr)

    for name in (name for name in builders if name not in barred):
        with turn_of(name):
            try:
                calls = builders[name]()
                if (call := calls[-1]).plan:
                    row["plan"][name] = call.plan
                row["error"][name] = round(problem.check(name, call.finish(call.run())), 5)
                rotations[name] = Rotation([each.run for each in calls], between)
                if call.out is not None:
                    call.out.fill_(math.nan)
                    checked[name] = call
            except Exception as failure:  # one refusing contender must not hide the others
                fail(name, repr(failure))

    row["us"] = median_us(rotations, rounds)
    for name, call in checked.items():
        try:
            problem.check(name, call.finish(call.out))
        except ValueError as failure:
            fail(name, f"in a graph: {failure}")
            del row["us"][name]
    return row
