"""The published benchmarks, by the names that they have in results."""

from collections.abc import Sequence
from typing import NamedTuple

from . import cases
from .drawn import PUBLISHED_SEED, drawn_cases


class Suite(NamedTuple):
    axis: str  # what its tables' columns are
    cases: Sequence[cases.Case]


SUITES = {
    "linears": Suite("Rows", cases.linear_cases()),
    "blocks": Suite("Tokens", cases.block_cases()),
    "masked": Suite("Rows of an expert", cases.masked_cases()),
    "gemms": Suite("Format", cases.gemm_cases()),
    "drawn": Suite("Format", drawn_cases(PUBLISHED_SEED)),
}
