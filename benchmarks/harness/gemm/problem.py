"""A GEMM's seeded random operands and its float32 reference."""

import copy
import functools
import itertools

import torch
from torch import Tensor

from paddle_qgemm.cli.measure import method
from paddle_qgemm.formats.tiling import TILE

from ..cases import WEIGHT_ONLY, GemmCase
from ..contender import PEER_ERROR_BOUND, checked_error, gemm_error_bound
from ..results import is_ours
from ..weights import BANDS, BF16, FP8, BandedWeight, scaled

FEW_OUTPUTS = 4096
FEW_OUTPUTS_ERROR = 2**-10  # the error of fewer scatters about the mean by less than this


class GemmProblem:
    """a [M, K] is FP8, or bfloat16 for a weight-only format. `offsets` deals its rows to experts.

    a_scale is [M, K / 128] in block_fp8, and otherwise [M, 1]. It is one number in w4a8, since
    SGLang takes no other, and 1 in the weight-only formats, where no kernel is given it.

    Rows go to the experts uniformly, unless the case is a drawn one or `skewed` is set. Then the
    i-th most popular expert gets 1/i as many as the first.
    """

    def __init__(self, case: GemmCase, skewed: bool = False) -> None:
        torch.manual_seed(0)
        self.case, self.e, self.n, self.k = case, max(case.experts, 1), case.n, case.k
        self.format, e, m, k = case.format, self.e, case.rows * self.e, self.k
        if skewed or case.drawn:
            self._route((1 / (torch.randperm(e) + 1)).multinomial(m, replacement=True))
        else:
            self._route(torch.randint(e, (m,)))
        self.w = BandedWeight(self.format, e, self.n, k)
        self.a = torch.randn(m, k).to(BF16 if self.format in WEIGHT_ONLY else FP8)
        self.a_scale = torch.rand(m, k // TILE if self.format == "block_fp8" else 1) + 0.5
        if self.format in ("w4a8", *WEIGHT_ONLY):
            self.a_scale.fill_(0.5 if self.format == "w4a8" else 1)

    def _route(self, experts: Tensor) -> None:
        self.m = len(experts)
        self.expert_of_row = experts.sort().values
        self.counts = experts.bincount(minlength=self.e).int()
        self.offsets = torch.nn.functional.pad(self.counts.cumsum(0), (1, 0)).int()
        self.spans = [slice(lo, hi) for lo, hi in itertools.pairwise(self.offsets.tolist())]

    @functools.cached_property
    def reference(self) -> Tensor:
        a = scaled(self.a, self.a_scale)
        return torch.cat([a[span] @ self.w.real(e).T for e, span in enumerate(self.spans)])

    def check(self, contender: str, result: Tensor) -> float:
        is_few = self.m * min(self.n, BANDS * TILE) < FEW_OUTPUTS
        own = gemm_error_bound(self.format) + (FEW_OUTPUTS_ERROR if is_few else 0)
        return checked_error(
            result, self.reference, own if is_ours(contender) else PEER_ERROR_BOUND
        )

    def sample(self, rows: int) -> "GemmProblem":
        """So many of the rows, drawn at random, with the same weights."""
        chosen, part = torch.randperm(self.m)[:rows].sort().values, copy.copy(self)
        part._route(self.expert_of_row[chosen])
        part.a = self.a.view(torch.uint8)[chosen].view(self.a.dtype)
        part.a_scale, part.reference = self.a_scale[chosen], self.reference[chosen]
        return part

    def placed(self, starts: Tensor, total: int, a_scale: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Moves expert e's rows to starts[e] of `total`; returns a, a_scale and where each went."""
        index = torch.arange(self.m) + (starts - self.offsets[:-1])[self.expert_of_row]
        a = torch.zeros(total, self.k * self.a.itemsize, dtype=torch.uint8)
        scale = torch.ones(total, a_scale.shape[1])
        a[index], scale[index] = self.a.view(torch.uint8), a_scale
        return a.view(self.a.dtype), scale, index

    def masked(self, a_scale: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """`placed` as [E, capacity, ...], with room for the largest group."""
        room = (int(self.counts.max()) + 127) // 128 * 128
        a, scale, index = self.placed(torch.arange(self.e) * room, self.e * room, a_scale)
        return a.view(self.e, room, -1), scale.view(self.e, room, -1), index

    def sglang_sizes(self) -> Tensor:
        sizes = [[self.n, rows, self.k] for rows in self.counts.tolist()]
        return torch.tensor(sizes, dtype=torch.int32)

    @property
    def weight_bytes(self) -> float:
        used = sum(span.stop > span.start for span in self.spans)
        return method.weight_bytes(self.format, used, self.n, self.k)

    @property
    def copies(self) -> int:
        return method.copies_to_defeat_l2(self.weight_bytes)

    @property
    def limit_us(self) -> float:
        moved = self.weight_bytes + self.a.nbytes + self.m * self.n * BF16.itemsize
        return method.limit_us(self.format, moved, 2 * self.m * self.n * self.k)
