"""Checks and times every plan that the cost model weighs, on seeded random GEMMs.

benchmarks.fit_costs fits the model to the JSON that this writes. The method is that of
benchmarks.gemms, with fewer rounds.
"""

import argparse
import itertools
import json
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from build_support.c_interface import describe

from .harness.cases import FORMATS, GemmCase
from .harness.costs.problems import Shape, plan_members, shapes, sizes_of
from .harness.gemm import ours
from .harness.gemm.problem import GemmProblem
from .harness.launch import multiprocessors, our_library
from .harness.results import OURS
from .harness.timing import Rotation, median_us
from .harness.weights import Packed

ROUNDS = 3


def time_plans(shape: Shape, p: GemmProblem, copies: list[Packed]) -> dict[str, Any]:
    def launches(weights: list[Packed]) -> list[Any]:
        return [ours.matmul(p, each, shape.grouping, fast_sum=shape.fast_sum) for each in weights]

    timed = [ours.launch_of(call) for call in launches(copies)]
    args, rotations, plans, failed = timed[0].args, {}, {}, {}
    sizes = sizes_of(shape, args.rows, args.expected_rows)
    for plan in our_library().list_plans(args, multiprocessors()):
        name, (checked,) = describe(plan), launches(copies[:1])  # its output starts as NaN
        for launch in (ours.launch_of(checked), *timed):
            launch.plan = plan
        try:
            p.check(OURS, checked.finish(checked.run()))
        except ValueError as failure:
            failed[name] = str(failure)
            continue
        plans[name], rotations[name] = plan_members(plan), Rotation(timed)
    times = median_us(rotations, ROUNDS)
    timed_plans = [plan | {"us": times[name]} for name, plan in plans.items()]
    return {"sizes": sizes, "plans": timed_plans, "failed": failed}


def time_shape(shape: Shape) -> Iterator[dict[str, Any]]:
    experts = 0 if shape.grouping == "dense" else shape.experts
    rows_each = math.ceil(max(shape.rows) / shape.experts)
    whole = GemmProblem(GemmCase(shape.format, experts, rows_each, shape.n, shape.k), shape.skewed)
    copies: list[Packed] = []
    for rows in shape.rows:
        p = whole.sample(rows)
        copies += [ours.copy_of_weights(p, shape.grouping) for _ in range(p.copies - len(copies))]
        yield time_plans(shape, p, copies[: p.copies])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=FORMATS, help=", ".join(FORMATS))
    parser.add_argument("--weights", type=int, default=500, help="each gives about 6 problems")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", type=Path, default=Path("build/time_plans.json"))
    args = parser.parse_args()
    if unknown := set(args.formats) - set(FORMATS):
        parser.error(f"unknown formats {sorted(unknown)}; choose from {list(FORMATS)}")
    args.json.parent.mkdir(parents=True, exist_ok=True)
    torch.set_default_device("cuda")

    problems: list[dict[str, Any]] = []
    result = {"benchmark": "time_plans", "gpu": torch.cuda.get_device_name()}
    result |= {"multiprocessors": multiprocessors(), "problems": problems}
    for shape in itertools.islice(shapes(args.seed, args.formats), args.weights):
        print(shape, flush=True)
        problems += time_shape(shape)
        args.json.write_text(json.dumps(result))
        torch.cuda.empty_cache()
    print(f"{sum(len(each['plans']) for each in problems)} plans of {len(problems)} problems")
    if failed := [f"{each['sizes']}: {each['failed']}" for each in problems if each["failed"]]:
        sys.exit("\n".join(failed))


if __name__ == "__main__":
    main()
