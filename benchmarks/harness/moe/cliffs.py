"""Reads a sweep of the block over ever more tokens. It needs no GPU and no PyTorch."""

import itertools
from collections.abc import Iterator

from ..results import FAST_SUM, OURS, Row

# Neighbouring points are at most 1.5 times apart, and a smooth curve stays inside these ratios.
DROP = 0.8  # of the share of the limit, from one point to the next
INVERSION = 1.1  # of the time, against the next point's, which has more to do
REGRET = 1.05  # of the time, against a forced plan's


def share_line(line: dict[int, Row], columns: list[int], contender: str) -> str:
    def entry(row: Row | None) -> str:
        if row and contender in row["us"]:
            return f"{100 * row['limit_us'] / row['us'][contender]:4.0f}"
        return "FAIL" if row and contender in row["failed"] else "   -"

    return " ".join(entry(line.get(tokens)) for tokens in columns)


def cliffs(line: list[Row]) -> Iterator[str]:
    for before, after in itertools.pairwise(row for row in line if OURS in row["us"]):
        first, second = before["us"][OURS], after["us"][OURS]
        more_work = (
            after["limit_us"] / before["limit_us"]
        )  # below 1 if fewer experts happen to be used
        drops = second * DROP > first * max(more_work, 1)
        if drops or first * min(more_work, 1) > second * INVERSION:
            yield "cliff: " + "\n   to: ".join(
                f"{row['case']}, {row['us'][OURS]:.1f} µs with {row['plan'][OURS]}"
                for row in (before, after)
            )


def regrets(line: list[Row]) -> Iterator[str]:
    """The points at which another form of ours is clearly faster than the default."""
    for row in line:
        us = {name: time for name, time in row["us"].items() if name != FAST_SUM}
        if OURS in us and us[OURS] > REGRET * us[best := min(us, key=us.__getitem__)]:
            chosen = row["plan"][OURS].split(";")[0]
            yield f"slower: {row['case']}: {chosen} {us[OURS]:.1f} µs, {best} {us[best]:.1f} µs"
