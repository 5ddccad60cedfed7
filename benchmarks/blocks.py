"""Checks and times a whole MoE block, ours and every peer's, on one Hopper GPU.

bfloat16 tokens and their routing go in, and bfloat16 tokens come out. Each contender is checked
against float32, then timed as a CUDA graph of 8 calls with different routings, so that the weights
are cold. Contenders take turns, and the median of 7 rounds counts.
"""

import argparse
import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from .harness import jit
from .harness.cases import FORMATS
from .harness.moe import command, launches, ours, tables, with_deepgemm, with_humming, with_sglang
from .harness.moe.cases import MODELS, TOKENS, Case
from .harness.moe.measure import Builders, exit_if_ours_failed, measure, rotation
from .harness.moe.problem import Experts, Routed
from .harness.tables import progress

# Dense FP8 blocks compete in the sparse family too, since a user would otherwise run those.
INT4_PEERS = [with_humming.humming_indexed, with_humming.humming_grouped]
FP8_PEERS = [
    *INT4_PEERS,
    with_sglang.sglang_cutlass,
    with_sglang.sglang_triton,
    with_deepgemm.deepgemm_contiguous,
    with_deepgemm.deepgemm_mega,
]
WARMING_WORKERS = 8  # each holds a model's weights, and the peers' copies of them


def peers(b: Routed) -> Builders:
    entered = INT4_PEERS if b.experts.family == "w4a8" else FP8_PEERS
    return {peer.__name__: functools.partial(peer, b) for peer in entered}


def by_weights(cases: list[Case]) -> list[list[Case]]:
    return [list(same) for _, same in itertools.groupby(cases, lambda c: (c.family, c.model))]


def problems(cases: list[Case]) -> Iterator[tuple[Case, Routed]]:
    for same in by_weights(cases):
        experts = Experts(same[0].family, same[0].model)
        for case in same:
            torch.manual_seed(case.tokens)  # a case is the same whichever others are chosen
            yield case, Routed(experts, case.tokens)
            torch.cuda.empty_cache()


def compile_cases(cases: list[Case]) -> None:
    for _, b in problems(cases):
        for build in peers(b).values():
            with contextlib.suppress(Exception):  # the measurement will meet and report it
                build()(*b.calls[0])


def add_launches(cases: list[Case], rows: list[dict[str, Any]], args: argparse.Namespace) -> None:
    """This comes after all the timing, since a profiler that was once attached slows launches."""
    print("\nµs from the end of one launch to the end of the next:")
    for (case, b), row in zip(problems(cases), rows, strict=True):
        row["launches"] = {}
        for name, build in ours.contenders(b, args.library, args.plans).items():
            if name in row["us"]:
                times = row["launches"][name] = launches.end_to_end_us(rotation(b, build()))
                print(f"{case}, {name}:", ", ".join(f"{kernel} {us}" for kernel, us in times))
        command.save(args, rows)


def main() -> None:
    parser = command.parser_for("blocks", __doc__)
    parser.add_argument("--no-peers", action="store_true", help="time only our block")
    parser.add_argument("--no-warm", action="store_true", help="the peers' caches are warm")
    parser.add_argument("--launches", action="store_true", help="also time each of our launches")
    args = parser.parse_args()
    every = list(itertools.starmap(Case, itertools.product(FORMATS, MODELS, TOKENS)))
    cases = [case for case in every if command.is_chosen(str(case), args)]
    command.start(args, cases, str(every[0]))
    if not (args.no_peers or args.no_warm):
        jit.warm_caches(compile_cases, by_weights(cases), WARMING_WORKERS)

    rows = []
    for case, b in problems(cases):
        contenders = {} if args.no_peers else dict(peers(b))
        contenders |= ours.contenders(b, args.library, args.plans)
        rows.append(row := measure(str(case), b, contenders))
        print(progress(row), flush=True)
        if args.plans:
            print("  chosen:", row["plan"].get("ours"), flush=True)
        command.save(args, rows)
    print("\n" + tables.sections(rows, cases=False), flush=True)
    if args.launches:
        add_launches(cases, rows, args)
    exit_if_ours_failed(rows)


if __name__ == "__main__":
    main()
