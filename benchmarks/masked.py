"""Our masked block against DeepGEMM's two masked GEMMs with a fused activation between them.

This is the block of low-latency expert parallelism: FP8 [E, capacity, H] and counts go in, and each
expert's rows come out. The same counts run at two capacities, to show that the time follows the
counts. DeepGEMM has no int4 weights, so ours runs alone there. In the formats that have a scale
for each row, "ours 1x128" is given DeepGEMM's scales, and so has to round its input again.
"""

import functools
import itertools
from typing import Any

import torch

from .harness import jit
from .harness.cases import FORMATS
from .harness.launch import our_library
from .harness.moe import command, ours, tables
from .harness.moe.measure import exit_if_ours_failed, measure
from .harness.moe.problem import Experts, Masked
from .harness.moe.with_deepgemm import deepgemm_masked
from .harness.tables import progress

MODELS = ["deepseek-ep8", "qwen-30b"]
MEAN_ROWS = [4, 32, 96]
CAPACITIES = [128, 2048]


def name_of(family: str, model: str, mean: int, capacity: int) -> str:
    return f"{family} {model} m{mean} c{capacity}"


def compile_shape(shape: tuple[str, int, int]) -> None:
    """DeepGEMM's kernels are the same in every family."""
    model, mean, capacity = shape
    b = Masked(Experts("block", model), mean, capacity)
    deepgemm_masked(b)(*b.calls[0])


def main() -> None:
    parser = command.parser_for("masked", __doc__)
    parser.add_argument("--no-peers", action="store_true", help="time only our block")
    parser.add_argument("--no-warm", action="store_true", help="the peer's caches are warm")
    args = parser.parse_args()
    every = list(itertools.product(FORMATS, MODELS, MEAN_ROWS, CAPACITIES))
    cases = [case for case in every if command.is_chosen(name_of(*case), args)]
    command.start(args, cases, name_of(*every[0]))
    if not (args.no_peers or args.no_warm):
        jit.warm_caches(compile_shape, {case[1:] for case in cases if case[0] != "w4a8"})

    rows = []
    for (family, model), same_weights in itertools.groupby(cases, lambda case: case[:2]):
        experts = Experts(family, model)
        for *_, mean, capacity in same_weights:
            b = Masked(experts, mean, capacity)
            contenders: dict[str, Any] = ours.contenders(b, args.library, args.plans)
            if family != "block":
                contenders["ours 1x128"] = functools.partial(
                    ours.OurBlock, b, our_library(), x_scale=b.block_scales
                )
            if family != "w4a8" and not args.no_peers:
                contenders["deepgemm_masked"] = functools.partial(deepgemm_masked, b)
            rows.append(row := measure(name_of(family, model, mean, capacity), b, contenders))
            print(progress(row), flush=True)
            command.save(args, rows)
            torch.cuda.empty_cache()
    print("\n" + tables.masked_sections(rows))
    exit_if_ours_failed(rows)


if __name__ == "__main__":
    main()
