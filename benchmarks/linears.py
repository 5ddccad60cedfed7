"""Checks and times a whole linear layer, ours and every peer's, on one Hopper GPU.

bfloat16 goes in and comes out, so a layer's quantizer counts. An ordinary kernel rewrites the input
before each call, as a norm would, and the calls go round enough weights to defeat the L2.
"""

import argparse
import functools
from collections.abc import Collection

import torch

from .harness import command, jit
from .harness.cases import LinearCase, linear_cases
from .harness.contender import Builder, Call, measure
from .harness.linear import ours
from .harness.linear.peers import COMPILING, Layer, Peer, bfloat16, peers_in
from .harness.linear.problem import LinearProblem
from .harness.results import UNQUANTIZED, Row
from .harness.timing import trim_memory
from .harness.weights import BandedWeight


@functools.lru_cache(maxsize=8)  # one weight's peers, so that all its cases share their layers
def layers_of(peer: Peer, w: BandedWeight, copies: int) -> list[Layer]:
    return [peer(w) for _ in range(copies)]


def measure_case(args: argparse.Namespace, case: LinearCase, barred: Collection[str]) -> Row:
    trim_memory()
    p, peers = LinearProblem(case), [] if args.no_peers else peers_in(case)

    def calls(peer: Peer) -> list[Call]:
        return [Call(layer(p.x)) for layer in layers_of(peer, p.w, p.copies)]

    builders: dict[str, Builder] = {UNQUANTIZED: functools.partial(calls, bfloat16)}
    builders |= {peer.__name__: functools.partial(calls, peer) for peer in peers}
    return measure(case, p, builders | ours.contenders(p, args.library), barred, p.rewrite_input)


def compile_peer(peer: Peer, case: LinearCase) -> None:
    p = LinearProblem(case)
    peer(p.w)(p.x)()
    torch.cuda.synchronize()


def main() -> None:
    parser = command.parser_for(__doc__)
    jit.add_options(parser)
    args = parser.parse_args()
    cases = command.chosen(linear_cases(), args)
    pairs = [(peer, case) for case in cases for peer in peers_in(case) if peer in COMPILING]
    jobs = {f"{c}: {peer.__name__}": functools.partial(compile_peer, peer, c) for peer, c in pairs}
    rows = command.run("linears", cases, args, functools.partial(measure_case, args), jobs)
    command.exit_if_ours_failed(rows)


if __name__ == "__main__":
    main()
