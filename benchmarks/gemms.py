"""Checks and times our GEMM and every peer library's, on one Hopper GPU.

The activations are quantized already. Each contender is checked against float32, then timed as a
CUDA graph whose calls go round enough copies of the weights to defeat the L2.
"""

import argparse
import functools
from collections.abc import Collection

import torch

from .harness import command, jit
from .harness.cases import GemmCase, gemm_cases
from .harness.contender import Call, measure
from .harness.drawn import PUBLISHED_SEED, drawn_cases
from .harness.gemm import ours
from .harness.gemm.peers import COMPILING, Peer, peers_in
from .harness.gemm.problem import GemmProblem
from .harness.results import Row
from .harness.timing import trim_memory


def measure_case(args: argparse.Namespace, case: GemmCase, barred: Collection[str]) -> Row:
    trim_memory()
    p, peers = GemmProblem(case), [] if args.no_peers else peers_in(case)

    def copies(build: Peer) -> list[Call]:
        return [build(p) for _ in range(p.copies)]

    builds = {peer.__name__: peer for peer in peers}
    builds |= ours.contenders(p, args.library, args.all_forms)
    return measure(case, p, {n: functools.partial(copies, b) for n, b in builds.items()}, barred)


def compile_peer(peer: Peer, case: GemmCase) -> None:
    call = peer(GemmProblem(case))
    torch.cuda.empty_cache()  # the first call compiles, which is most of the time
    call.run()
    torch.cuda.synchronize()


def main() -> None:
    parser = command.parser_for(__doc__)
    jit.add_options(parser)
    parser.add_argument(
        "--drawn",
        type=int,
        nargs="?",
        const=PUBLISHED_SEED,
        metavar="SEED",
        help="time random shapes instead of production models'; by default the published ones",
    )
    parser.add_argument(
        "--all-forms",
        action="store_true",
        help="also time ours batch-invariant, with row-major block scales and on SGLang's layout",
    )
    args = parser.parse_args()
    is_drawn = args.drawn is not None
    cases = command.chosen(drawn_cases(args.drawn) if is_drawn else gemm_cases(), args)
    pairs = [(peer, case) for case in cases for peer in peers_in(case) if peer in COMPILING]
    jobs = {f"{c}: {peer.__name__}": functools.partial(compile_peer, peer, c) for peer, c in pairs}
    suite, measure_one = "drawn" if is_drawn else "gemms", functools.partial(measure_case, args)
    command.exit_if_ours_failed(command.run(suite, cases, args, measure_one, jobs))


if __name__ == "__main__":
    main()
