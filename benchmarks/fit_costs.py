"""Fits the cost model to benchmarks.time_plans, and prints gpu_kernels/gemm/plan/fitted_costs.cu.

It needs no GPU. A seventh of the weights are held out of the fit. The regret is the time of the
plan that the model picks, over that of the fastest: take the new constants if it falls on those.
"""

import argparse
import json
from pathlib import Path

from build_support.c_interface import Library, Refusal, built_every_tile

from .harness.costs.fit import MACHINE, Timings, hold_out
from .harness.tables import table

HELD_OUT = 7  # one weight in so many, of each kind


def report(library: Library, stored: dict) -> str:
    parts = hold_out([problem for problem in stored["problems"] if problem["plans"]], HELD_OUT)
    if not all(parts):
        raise Refusal("the fit needs the times of at least two weights of one format")
    fitted, held_out = (Timings(library, part, stored["multiprocessors"]) for part in parts)
    before, after = fitted.constants.fitted, fitted.fit()
    lines = [
        [title, len(part), len(timings.measured)]
        + ["{:.3f} ({:.2f})".format(*timings.regret(values)) for values in (before, after)]
        for title, part, timings in zip(
            ("Fitted", "Held out"), parts, (fitted, held_out), strict=True
        )
    ]
    header = ["", "Problems", "Plans", "Regret before (worst)", "Regret after (worst)"]
    if not fitted.has_every_variant:
        after[: len(MACHINE)] = before[: len(MACHINE)]
    return f"{table(header, lines)}\n\n{fitted.constants.as_cpp(after)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    args = parser.parse_args()
    if not built_every_tile():
        parser.error("build with CUDA 13 or later: the printed file would lack its tiles' costs")
    stored = json.loads(args.json.read_text())
    if stored.get("benchmark") != "time_plans":
        parser.error(f"{args.json} is not a result of benchmarks.time_plans")
    try:
        print(report(Library(), stored))
    except Refusal as refusal:
        parser.error(str(refusal))


if __name__ == "__main__":
    main()
