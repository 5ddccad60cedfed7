"""Our masked block against a peer's two masked GEMMs with a fused activation between them.

This is the block of low-latency expert parallelism: [E, capacity, H] and counts go in, and each
expert's rows come out. The same counts run at two capacities, to show that the time follows the
counts. The peer is DeepGEMM for FP8 weights, and otherwise Humming. A format whose FP8 rows have
one scale each is also timed on DeepGEMM's 1x128 scales, for which it has to round its input again.
"""

import argparse
import functools
from collections.abc import Callable, Collection

import torch

from .harness import command, jit
from .harness.cases import FP8_WEIGHTS, MaskedCase, masked_cases
from .harness.contender import measure
from .harness.launch import our_library, scales
from .harness.moe import ours
from .harness.moe.problem import Experts, Forward, Masked, calls_of, experts_of
from .harness.moe.with_deepgemm import deepgemm_masked
from .harness.moe.with_humming import humming_masked
from .harness.results import BLOCK_SCALES, Row
from .harness.timing import trim_memory


def peer_in(case: MaskedCase) -> Callable[[Masked], Forward]:
    return deepgemm_masked if case.format in FP8_WEIGHTS else humming_masked


def compile_peer(case: MaskedCase) -> None:
    b = Masked(Experts(case.format, case.model), case.rows, case.capacity)
    forward = peer_in(case)(b)
    torch.cuda.empty_cache()  # the first call compiles, which is most of the time
    forward(*b.calls[0])
    torch.cuda.synchronize()


def measure_case(args: argparse.Namespace, case: MaskedCase, barred: Collection[str]) -> Row:
    trim_memory()
    b, peer = Masked(experts_of(case.format, case.model), case.rows, case.capacity), peer_in(case)
    builders = ours.contenders(b, args.library, args.plans)
    if b.is_fp8 and case.format != "block_fp8":
        builders[BLOCK_SCALES] = lambda: ours.calls(
            b, our_library(), x_scale=scales(b.block_scales)
        )
    if not args.no_peers:
        builders[peer.__name__] = lambda: calls_of(b, peer(b))
    return measure(case, b, builders, barred)


def main() -> None:
    parser = command.parser_for(__doc__)
    jit.add_options(parser)
    ours.add_plans_option(parser)
    args = parser.parse_args()
    cases = command.chosen(masked_cases(), args)
    # DeepGEMM's kernels are the same in every FP8 format.
    distinct = [c._replace(format="block_fp8") if c.format in FP8_WEIGHTS else c for c in cases]
    jobs = {str(case): functools.partial(compile_peer, case) for case in distinct}
    rows = command.run("masked", cases, args, functools.partial(measure_case, args), jobs)
    command.exit_if_ours_failed(rows)


if __name__ == "__main__":
    main()
