"""A linear layer's seeded random weight and input, and its float32 reference."""

import functools

import torch
from torch import Tensor

from paddle_qgemm.cli.measure import method

from ..cases import WEIGHT_ONLY, LinearCase
from ..contender import PEER_ERROR_BOUND, checked_error, gemm_error_bound
from ..results import is_ours
from ..weights import BF16, BandedWeight

FP8_INPUT_ERROR = 0.04  # rounding the input to FP8 costs about 0.027


@functools.lru_cache(maxsize=1)
def weight_of(format: str, n: int, k: int) -> BandedWeight:
    """Neighbouring cases share their weight."""
    torch.manual_seed(0)
    return BandedWeight(format, 1, n, k)


class LinearProblem:
    def __init__(self, case: LinearCase) -> None:
        format, n, k, rows = case
        self.w = weight_of(format, n, k)
        torch.manual_seed(rows)  # a case is the same whichever others are chosen
        self._source = torch.randn(rows, k, dtype=BF16)
        self.x = self._source.clone()
        self._our_bound = gemm_error_bound(format) if format in WEIGHT_ONLY else FP8_INPUT_ERROR
        weight_bytes = method.weight_bytes(format, 1, n, k)
        self.copies = method.copies_to_defeat_l2(weight_bytes)
        moved = weight_bytes + rows * (n + k) * BF16.itemsize
        self.limit_us = method.limit_us(format, moved, 2 * rows * n * k)

    def rewrite_input(self) -> None:
        """An ordinary kernel that writes x, as the norm before a layer does."""
        torch.mul(self._source, 1.0, out=self.x)

    @functools.cached_property
    def reference(self) -> Tensor:
        return self._source.float() @ self.w.real(0).T

    def check(self, contender: str, result: Tensor) -> float:
        bound = self._our_bound if is_ours(contender) else PEER_ERROR_BOUND
        return checked_error(result, self.reference, bound)
