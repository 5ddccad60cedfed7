"""The workloads: production models' shapes, from decode to prefill.

A case's name starts with its format, and its `column` says where a table sums it up.
"""

import itertools
from typing import NamedTuple

FP8_WEIGHTS = "sparse_fp8", "fp8", "block_fp8"
FOUR_BIT_WEIGHTS = "w4a8", "mxfp4"  # with FP8 activations
WEIGHT_ONLY = "w4a16", "w4a16_g64", "w4a16_g32", "w8a16", "nvfp4"
FORMATS = *FP8_WEIGHTS, *FOUR_BIT_WEIGHTS, *WEIGHT_ONLY
WITH_FAST_SUM = "sparse_fp8", "fp8", "mxfp4"

LINEAR_SHAPES = [  # N, K
    (5120, 2048), (2048, 4096),  # Qwen3-30B-A3B: qkv, o
    (3584, 2560), (6144, 2560), (2560, 3072),  # ERNIE-4.5-21B: qkv, and the shared experts
    (24576, 1536), (7168, 16384),  # DeepSeek-V3: q_b, o
]  # fmt: skip
LINEAR_ROWS = [1, 16, 128, 2048]

DENSE_SHAPES = [(4096, 7168), (7168, 16384), (24576, 1536)]  # N, K: DeepSeek-V3 projections
DENSE_ROWS = [1, 32, 128, 512, 4096]
EXPERT_SHAPES = [  # experts on one GPU, N, K
    (32, 4096, 7168), (32, 7168, 2048),  # DeepSeek-V3, expert-parallel over 8
    (8, 7168, 8192), (8, 8192, 3584),  # ERNIE-4.5-300B, expert-parallel over 8
    (128, 1536, 2048), (128, 2048, 768),  # Qwen3-30B-A3B
]  # fmt: skip
EXPERT_ROWS = [4, 64, 512]  # mean tokens per expert; routing is random, so groups are ragged
MOST_DECODE_ROWS = 128


class BlockSizes(NamedTuple):
    """One GPU's part of a model's MoE layer."""

    experts: int
    top_k: int
    hidden: int
    inner: int


MODELS = {
    "deepseek-ep8": BlockSizes(32, 8, 7168, 2048),
    "deepseek-tp8": BlockSizes(256, 8, 7168, 256),
    "qwen-30b": BlockSizes(128, 8, 2048, 768),
    "ernie-21b": BlockSizes(64, 6, 2560, 1536),
}
TOKENS = [1, 16, 256, 4096]

MASKED_MODELS = ["deepseek-ep8", "qwen-30b"]
MASKED_ROWS = [4, 32, 96]  # mean rows of an expert
CAPACITIES = [128, 2048]


class LinearCase(NamedTuple):
    format: str
    n: int
    k: int
    rows: int

    def __str__(self) -> str:
        return f"{self.format} n{self.n} k{self.k} m{self.rows}"

    @property
    def column(self) -> str:
        return f"{self.rows:,}"


class BlockCase(NamedTuple):
    format: str
    model: str
    tokens: int

    def __str__(self) -> str:
        return f"{self.format} {self.model} t{self.tokens}"

    @property
    def column(self) -> str:
        return f"{self.tokens:,}"


class MaskedCase(NamedTuple):
    format: str
    model: str
    rows: int
    capacity: int

    def __str__(self) -> str:
        return f"{self.format} {self.model} m{self.rows} c{self.capacity}"

    @property
    def column(self) -> str:
        return str(self.rows)


class GemmCase(NamedTuple):
    format: str
    experts: int  # 0: one dense weight
    rows: int  # per expert
    n: int
    k: int
    drawn: bool = False  # from a seed; the routing is then skewed

    def __str__(self) -> str:
        return f"{self.format} e{self.experts} n{self.n} k{self.k} m{self.rows}"

    @property
    def column(self) -> str:
        phase = "decode" if self.rows <= MOST_DECODE_ROWS else "prefill"
        return f"{'MoE' if self.experts else 'dense'} {phase}"


Case = LinearCase | BlockCase | MaskedCase | GemmCase


def linear_cases() -> list[LinearCase]:
    every = itertools.product(FORMATS, LINEAR_SHAPES, LINEAR_ROWS)
    return [LinearCase(format, n, k, rows) for format, (n, k), rows in every]


def block_cases() -> list[BlockCase]:
    return list(itertools.starmap(BlockCase, itertools.product(FORMATS, MODELS, TOKENS)))


def masked_cases() -> list[MaskedCase]:
    every = itertools.product(FORMATS, MASKED_MODELS, MASKED_ROWS, CAPACITIES)
    return list(itertools.starmap(MaskedCase, every))


def gemm_cases() -> list[GemmCase]:
    dense = [(0, m, n, k) for n, k in DENSE_SHAPES for m in DENSE_ROWS]
    moe = [(e, m, n, k) for e, n, k in EXPERT_SHAPES for m in EXPERT_ROWS]
    shapes = {"sparse_fp8": dense + moe, "fp8": dense, "block_fp8": dense + moe}
    return [GemmCase(format, *shape) for format in FORMATS for shape in shapes.get(format, moe)]
