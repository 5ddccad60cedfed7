"""Looks for cliffs in our MoE block, from 2 to 8,192 tokens, under three kinds of routing.

Routing is uniform; or skewed, where the i-th most popular expert is drawn 1/i as often as the
first; or foreign, where seven ids in eight belong to other GPUs. Every point is checked, and
printed as its share of the hardware limit in percent.
"""

import itertools
from typing import Any

import torch

from .harness.cases import FORMATS
from .harness.moe import command, ours
from .harness.moe.cases import MODELS
from .harness.moe.cliffs import cliffs, regrets, share_line
from .harness.moe.measure import exit_if_ours_failed, measure
from .harness.moe.problem import ROUTINGS, Experts, Routed

# They are densest where the block changes from one path to another.
TOKENS = [
    2, 3, 4, 5, 6, 8, 9, 12, 16, 17, 24, 32, 33, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024,
    1536, 2048, 3072, 4096, 6144, 8192,
]  # fmt: skip
ROUNDS = 3


def main() -> None:
    args = command.parser_for("block_sweep", __doc__).parse_args()
    every = itertools.product(FORMATS, MODELS, ROUTINGS, TOKENS)
    points = [point for point in every if command.is_chosen(name_of(*point), args)]
    command.start(args, points, name_of("sparse", "qwen-30b", "skewed", 2))

    columns = sorted({tokens for *_, tokens in points})
    print(f"{'tokens':28}", *(f"{tokens:4}" for tokens in columns))
    rows: list[dict[str, Any]] = []
    notes: list[str] = []
    for (family, model), same_weights in itertools.groupby(points, lambda point: point[:2]):
        experts = Experts(family, model)
        for routing, same_routing in itertools.groupby(same_weights, lambda point: point[2]):
            line = {}
            for *_, tokens in same_routing:
                torch.manual_seed(tokens)
                b = Routed(experts, tokens, routing)
                contenders = ours.contenders(b, args.library, args.plans)
                name = name_of(family, model, routing, tokens)
                line[tokens] = measure(name, b, contenders, ROUNDS)
            for contender in dict.fromkeys(name for row in line.values() for name in row["plan"]):
                title = f"{family} {model} {routing}" if contender == "ours" else ""
                label = "" if contender == "ours" else contender
                print(f"{title:28}", share_line(line, columns, contender), label, flush=True)
            rows += line.values()
            notes += [*cliffs(list(line.values())), *regrets(list(line.values()))]
            command.save(args, rows)
    print(*notes or ["There is no cliff."], sep="\n")
    exit_if_ours_failed(rows)


def name_of(family: str, model: str, routing: str, tokens: int) -> str:
    return f"{family} {model} {routing} t{tokens}"


if __name__ == "__main__":
    main()
