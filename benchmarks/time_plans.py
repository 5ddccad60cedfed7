"""Checks and times every plan that the cost model weighs, on seeded random GEMMs.

benchmarks.fit_costs fits the model to the JSON that this writes. The method is that of
benchmarks.linears for dense GEMMs and of benchmarks.gemms for the others, with fewer rounds.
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

from .harness.cases import FORMATS, GemmCase, LinearCase
from .harness.contender import Call, Checked
from .harness.costs.problems import Shape, arguments, is_layer, plan_members, shapes, sizes_of
from .harness.gemm import ours
from .harness.gemm.problem import GemmProblem
from .harness.launch import multiprocessors, our_library
from .harness.linear import ours as our_layers
from .harness.linear.problem import LinearProblem
from .harness.results import OURS
from .harness.timing import Rotation, Run, median_us, small_kernel
from .harness.weights import Packed

ROUNDS = 3


def time_plans(
    sizes: dict[str, Any], p: Checked, calls: list[Call], between: Run = small_kernel
) -> dict[str, Any]:
    launches, checked = [ours.launch_of(call) for call in calls], calls[-1]
    rotations, plans, failed = {}, {}, {}
    assert checked.out is not None
    for plan in our_library().list_plans(arguments(sizes), multiprocessors(), is_layer(sizes)):
        name = describe(plan)
        for launch in launches:
            launch.plan = plan
        checked.out.fill_(math.nan)
        try:
            p.check(OURS, checked.finish(checked.run()))
        except ValueError as failure:
            failed[name] = str(failure)
            continue
        plans[name], rotations[name] = plan_members(plan), Rotation(launches, between)
    times = median_us(rotations, ROUNDS)
    timed_plans = [plan | {"us": times[name]} for name, plan in plans.items()]
    return {"sizes": sizes, "plans": timed_plans, "failed": failed}


def time_layers(shape: Shape) -> Iterator[dict[str, Any]]:
    for rows in shape.rows:
        p = LinearProblem(LinearCase(shape.format, shape.n, shape.k, rows))
        calls = our_layers.calls(p, our_library(), fast_sum=shape.fast_sum)
        yield time_plans(sizes_of(shape, rows), p, calls, p.rewrite_input)


def time_grouped(shape: Shape) -> Iterator[dict[str, Any]]:
    rows_each = math.ceil(max(shape.rows) / shape.experts)
    case = GemmCase(shape.format, shape.experts, rows_each, shape.n, shape.k)
    whole = GemmProblem(case, shape.skewed)
    copies: list[Packed] = []
    for rows in shape.rows:
        p = whole.sample(rows)
        copies += [ours.copy_of_weights(p, shape.grouping) for _ in range(p.copies - len(copies))]
        weights = copies[: p.copies]
        calls = [ours.matmul(p, w, shape.grouping, fast_sum=shape.fast_sum) for w in weights]
        args = ours.launch_of(calls[0]).args
        yield time_plans(sizes_of(shape, args.rows, args.expected_rows), p, calls)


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
        problems += time_layers(shape) if shape.grouping == "dense" else time_grouped(shape)
        args.json.write_text(json.dumps(result))
        torch.cuda.empty_cache()
    print(f"{sum(len(each['plans']) for each in problems)} plans of {len(problems)} problems")
    if failed := [f"{each['sizes']}: {each['failed']}" for each in problems if each["failed"]]:
        sys.exit("\n".join(failed))


if __name__ == "__main__":
    main()
