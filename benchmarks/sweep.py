"""Looks for cliffs: our GEMM from 1 to 8192 rows, on shapes that benchmarks.gemms does not have.

Rows are counted over all experts. Routing is skewed: the i-th most popular expert gets 1/i as many
as the first. Every point is checked, and printed as its share of the hardware limit in percent.
"""

import argparse
import itertools
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from paddle_qgemm.cli.measure import method

from .harness.cases import FORMATS, GemmCase
from .harness.gemm import ours
from .harness.gemm.problem import GemmProblem
from .harness.results import OURS
from .harness.timing import Rotation, median_us

SHAPES = [  # experts, N, K
    (0, 5120, 5120), (0, 14336, 4096), (0, 2176, 8192),
    (64, 3072, 2560), (16, 5120, 1408),
]  # fmt: skip
# Just past a tile's width is where a cliff would be.
ROWS = [
    1, 8, 9, 17, 33, 64, 65, 97, 129, 193, 257, 385, 513, 769, 1025, 1537, 2048, 3000, 5000, 8192,
]  # fmt: skip
CLIFF = 0.8  # a share this far below both its neighbours' is listed
ROUNDS = 3

Point = dict[str, Any]


def sweep(format: str, experts: int, n: int, k: int) -> Iterator[Point]:
    e = max(experts, 1)
    whole = GemmProblem(GemmCase(format, experts, ROWS[-1] // e, n, k), skewed=True)
    most_copies = method.copies_to_defeat_l2(method.weight_bytes(format, 1, n, k))
    weights = [whole.w.copy_of_packed() for _ in range(most_copies)]
    for rows in ROWS:
        p = whole.sample(rows)
        copies = weights[: p.copies]
        for grouping in ["offsets", "masked"] if experts else ["dense"]:
            calls = [ours.matmul(p, copy, grouping) for copy in copies]
            point: Point = {"line": f"{format} e{experts} n{n} k{k} {grouping}", "rows": rows}
            point["kernel"] = calls[0].plan
            try:
                point["error"] = p.check(OURS, calls[0].finish(calls[0].run()))
            except ValueError as failure:
                yield point | {"failed": str(failure)}
                continue
            point |= median_us({"us": Rotation([call.run for call in calls])}, ROUNDS)
            yield point | {"share": p.limit_us / point["us"]}


def cliffs(line: list[Point]) -> Iterator[Point]:
    timed = [point for point in line if "share" in point]
    for before, point, after in zip(timed, timed[1:], timed[2:], strict=False):
        if point["share"] < CLIFF * min(before["share"], after["share"]):
            yield point


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=list(FORMATS), help=", ".join(FORMATS))
    parser.add_argument("--json", type=Path, help="also write each point's time and kernel")
    args = parser.parse_args()
    if unknown := set(args.formats) - set(FORMATS):
        parser.error(f"unknown formats {sorted(unknown)}; choose from {list(FORMATS)}")
    torch.set_default_device("cuda")

    print(f"{'rows':36}", *(f"{rows:4}" for rows in ROWS))
    points: list[Point] = []
    dips: list[Point] = []
    for format, shape in itertools.product(args.formats, SHAPES):
        swept = sorted(sweep(format, *shape), key=lambda point: point["line"])
        for name, members in itertools.groupby(swept, lambda point: point["line"]):
            line = list(members)
            shares = (f"{100 * p['share']:4.0f}" if "share" in p else "FAIL" for p in line)
            print(f"{name:36}", *shares, flush=True)
            dips += cliffs(line)
        points += swept
        if args.json:
            args.json.write_text(
                json.dumps({"gpu": torch.cuda.get_device_name(), "points": points})
            )

    for point in dips:
        print("cliff: {line}, {rows} rows: {share:.0%} with {kernel}".format_map(point))
    if failed := [point for point in points if "failed" in point]:
        sys.exit("\n".join(map("{line}, {rows} rows, {kernel}: {failed}".format_map, failed)))


if __name__ == "__main__":
    main()
