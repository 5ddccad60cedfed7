"""Checks and times a whole MoE block, ours and every peer's, on one Hopper GPU.

bfloat16 tokens and their routing go in, and bfloat16 tokens come out. Each contender is checked
against float32, then timed as a CUDA graph of 8 calls with different routings, so that the weights
are cold.
"""

import argparse
import functools
from collections.abc import Callable, Collection

import torch

from .harness import command, jit, results
from .harness.cases import FORMATS, FP8_WEIGHTS, BlockCase, block_cases
from .harness.contender import Builder, Call, measure
from .harness.moe import launches, ours, with_cutlass, with_deepgemm, with_humming, with_sglang
from .harness.moe.problem import Experts, Forward, Routed, calls_of, experts_of
from .harness.results import Row
from .harness.timing import Rotation, trim_memory

Peer = Callable[[Routed], Forward]

# Dense FP8 kernels compete in sparse_fp8 too, since a user would otherwise run them.
PEERS: dict[Peer, tuple[str, ...]] = {
    with_humming.humming_indexed: FORMATS,
    with_humming.humming_grouped: FORMATS,
    with_sglang.sglang_cutlass: FP8_WEIGHTS,
    with_sglang.sglang_triton: FP8_WEIGHTS,
    with_deepgemm.deepgemm_contiguous: FP8_WEIGHTS,
    with_deepgemm.deepgemm_mega: FP8_WEIGHTS,
    with_deepgemm.vllm_mega: (*FP8_WEIGHTS, "mxfp4"),
    with_cutlass.vllm_w4a8: ("w4a8",),
    with_cutlass.mslk_fp8: ("sparse_fp8", "fp8"),
    with_cutlass.mslk_w4a8: ("w4a8",),
    with_cutlass.mslk_w4a16: ("w4a8", "w4a16_g64"),
}
# The others come compiled, and their glue compiles in a moment.
COMPILING = (
    with_humming.humming_indexed,
    with_humming.humming_grouped,
    with_sglang.sglang_cutlass,
    with_sglang.sglang_triton,
    with_deepgemm.deepgemm_contiguous,
    with_deepgemm.deepgemm_mega,
    with_deepgemm.vllm_mega,
)


def peers_in(case: BlockCase) -> list[Peer]:
    return [peer for peer, formats in PEERS.items() if case.format in formats]


def problem(case: BlockCase) -> Routed:
    trim_memory()
    return Routed(experts_of(case.format, case.model), case.tokens)


def compile_peer(peer: Peer, case: BlockCase) -> None:
    b = Routed(Experts(case.format, case.model), case.tokens)
    forward = peer(b)
    torch.cuda.empty_cache()  # the first call compiles, which is most of the time
    forward(*b.calls[0])
    torch.cuda.synchronize()


def compiling_jobs(cases: list[BlockCase]) -> dict[str, Callable[[], None]]:
    """The peers run the same kernels in sparse_fp8 as in fp8."""
    distinct = (c._replace(format="fp8") if c.format == "sparse_fp8" else c for c in cases)
    return {
        f"{case}: {peer.__name__}": functools.partial(compile_peer, peer, case)
        for case in distinct
        for peer in peers_in(case)
        if peer in COMPILING
    }


def measure_case(args: argparse.Namespace, case: BlockCase, barred: Collection[str]) -> Row:
    b, peers = problem(case), [] if args.no_peers else peers_in(case)

    def calls(peer: Peer) -> list[Call]:
        return calls_of(b, peer(b))

    builders: dict[str, Builder] = {p.__name__: functools.partial(calls, p) for p in peers}
    builders |= ours.contenders(b, args.library, args.plans)
    return measure(case, b, builders, barred)


def add_launches(cases: list[BlockCase], rows: list[Row], args: argparse.Namespace) -> None:
    """This comes after all the timing, since a profiler that was once attached slows launches."""
    print("\nµs from the end of one launch to the end of the next:")
    for case, row in zip(cases, rows, strict=True):
        row["launches"] = {}
        for name, build in ours.contenders(problem(case), args.library, args.plans).items():
            if name in row["us"]:
                rotation = Rotation([call.run for call in build()])
                times = row["launches"][name] = launches.end_to_end_us(rotation)
                print(f"{case}, {name}:", ", ".join(f"{kernel} {us}" for kernel, us in times))
        results.save(command.result_file("blocks", args), rows)


def main() -> None:
    parser = command.parser_for(__doc__)
    jit.add_options(parser)
    ours.add_plans_option(parser)
    parser.add_argument("--launches", action="store_true", help="also time each of our launches")
    args = parser.parse_args()
    cases, measure_one = command.chosen(block_cases(), args), functools.partial(measure_case, args)
    rows = command.run("blocks", cases, args, measure_one, compiling_jobs(cases))
    for row in rows if args.plans else ():
        print(f"{row['case']} chose:", row.get("plan", {}).get(results.OURS))
    if args.launches:
        add_launches(cases, rows, args)
    command.exit_if_ours_failed(rows)


if __name__ == "__main__":
    main()
