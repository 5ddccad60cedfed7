"""Looks for cliffs in our MoE block, from 2 to 8,192 tokens, under three kinds of routing.

Routing is uniform; or skewed, where the i-th most popular expert is drawn 1/i as often as the
first; or foreign, where seven ids in eight belong to other GPUs. Every point is checked, and
printed as its share of the hardware limit in percent.
"""

import itertools
from typing import NamedTuple

import torch

from .harness import command, results
from .harness.cases import FORMATS, MODELS
from .harness.contender import measure
from .harness.moe import ours
from .harness.moe.cliffs import cliffs, regrets, share_line
from .harness.moe.problem import ROUTINGS, Routed, experts_of

# They are densest where the block changes from one path to another.
TOKENS = [
    2, 3, 4, 5, 6, 8, 9, 12, 16, 17, 24, 32, 33, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024,
    1536, 2048, 3072, 4096, 6144, 8192,
]  # fmt: skip
ROUNDS = 3


class Point(NamedTuple):
    format: str
    model: str
    routing: str
    tokens: int

    def __str__(self) -> str:
        return f"{self.format} {self.model} {self.routing} t{self.tokens}"


def main() -> None:
    parser = command.parser_for(__doc__)
    ours.add_plans_option(parser)
    args = parser.parse_args()
    every = itertools.product(FORMATS, MODELS, ROUTINGS, TOKENS)
    points = command.chosen(list(itertools.starmap(Point, every)), args)
    path = command.result_file("block_sweep", args)
    torch.set_default_device("cuda")

    columns = sorted({point.tokens for point in points})
    print(f"{'tokens':32}", *(f"{tokens:4}" for tokens in columns))
    rows: list[results.Row] = []
    notes: list[str] = []
    for (format, model, routing), same_line in itertools.groupby(points, lambda point: point[:3]):
        line = {}
        for point in same_line:
            b = Routed(experts_of(format, model), point.tokens, routing)
            builders = ours.contenders(b, args.library, args.plans)
            line[point.tokens] = measure(point, b, builders, rounds=ROUNDS)
        for name in dict.fromkeys(name for row in line.values() for name in row["plan"]):
            title, label = (
                (f"{format} {model} {routing}", "") if name == results.OURS else ("", name)
            )
            print(f"{title:32}", share_line(line, columns, name), label, flush=True)
        rows += line.values()
        notes += [*cliffs(list(line.values())), *regrets(list(line.values()))]
        results.save(path, rows)
    print(*notes or ["There is no cliff."], sep="\n")
    command.exit_if_ours_failed(rows)


if __name__ == "__main__":
    main()
