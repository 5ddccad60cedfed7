"""A block's seeded random weights and inputs, its float32 reference, and the hardware's limit."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from paddle_qgemm.cli.measure import method

from ..cases import MODELS, WEIGHT_ONLY
from ..contender import Call, checked_error
from ..results import is_ours
from ..weights import BF16, FP8, BandedWeight

CALLS = 8  # in a graph, each with a routing of its own, so that the weights are cold
ROUTINGS = ("uniform", "skewed", "foreign")
RANKS, RANK = 8, 3  # with foreign ids, the router chooses among the experts of so many GPUs

# Rounding the activations to FP8 twice costs about 0.047. With bfloat16 it is about 0.006.
FP8_ERROR_BOUND, BF16_ERROR_BOUND = 0.07, 0.02
# These peers round each group's scale to FP8, and then its product with each value. With the
# activations' rounding, that takes them to about the usual bound.
PEER_ERROR_BOUNDS = {"vllm_w4a8": 0.1, "mslk_w4a8": 0.1}
ROW_ERROR_FACTOR = 3  # any one of our rows may have so much more; it could hide among thousands


Forward = Callable[..., Tensor]  # takes one of a problem's calls


class Experts:
    """One model's weights, in one format. Every FP8 peer can multiply by those of any FP8 one."""

    def __init__(self, format: str, model: str) -> None:
        torch.manual_seed(0)
        self.format, (self.e, self.top_k, self.h, self.i) = format, MODELS[model]
        self.gate_up = BandedWeight(format, self.e, 2 * self.i, self.h, coarse=True)
        self.down = BandedWeight(format, self.e, self.h, self.i, coarse=True)

    def apply(self, e: int, x: Tensor) -> Tensor:
        gate, up = (x.float() @ self.gate_up.real(e).T).chunk(2, 1)
        return gate * gate.sigmoid() * up @ self.down.real(e).T

    def limit_us(self, counts: Tensor, token_bytes: float) -> float:
        """The used experts' bytes and the tokens', or the arithmetic. counts is [calls, E]."""
        used, rows = (float(each.sum()) / len(counts) for each in (counts > 0, counts))
        moved = used * method.weight_bytes(self.format, 1, 3 * self.i, self.h) + token_bytes
        return method.limit_us(self.format, moved, 6 * rows * self.i * self.h)

    def check(self, contender: str, result: Tensor, reference: Tensor) -> float:
        bound = BF16_ERROR_BOUND if self.format in WEIGHT_ONLY else FP8_ERROR_BOUND
        if is_ours(contender):
            errors = (result.float() - reference).norm(dim=1)
            is_right = errors <= ROW_ERROR_FACTOR * bound * reference.norm(dim=1)
            if wrong := (~is_right).nonzero().ravel().tolist():
                raise ValueError(f"wrong in {len(wrong)} of {len(errors)} rows, first {wrong[:8]}")
        return checked_error(result, reference, PEER_ERROR_BOUNDS.get(contender, bound))


@functools.lru_cache(maxsize=1)
def experts_of(format: str, model: str) -> Experts:
    """Neighbouring cases share their weights."""
    return Experts(format, model)


class Routed:
    """bfloat16 tokens and their routing in, bfloat16 tokens out. A call is (x, ids, weights).

    With skewed routing, the i-th most popular expert is drawn 1/i as often as the first. With
    foreign ids, seven in eight belong to other GPUs.
    """

    def __init__(self, experts: Experts, tokens: int, routing: str = "uniform") -> None:
        torch.manual_seed(tokens)  # a case is the same whichever others are chosen
        self.experts, self.tokens, self.slots = experts, tokens, tokens * experts.top_k
        self.total_experts = experts.e * (RANKS if routing == "foreign" else 1)
        self.first_expert = experts.e * RANK if routing == "foreign" else 0
        # The last call is the one that is checked, so it must have work to do.
        calls = [self._draw_call(routing) for _ in range(CALLS)]
        self.calls = sorted(calls, key=lambda call: int(self._counts(call[1]).sum()))
        self.counts = torch.stack([self._counts(ids) for _, ids, _ in self.calls])
        self.limit_us = experts.limit_us(self.counts, 4 * tokens * experts.h)

    def _draw_call(self, routing: str) -> tuple[Tensor, ...]:
        logits, ids = torch.randn(self.tokens, self.total_experts).topk(self.experts.top_k)
        if routing == "skewed":
            popularity = 1 / (torch.randperm(self.total_experts) + 1)
            ids = popularity.repeat(self.tokens, 1).multinomial(self.experts.top_k)
        x = torch.randn(self.tokens, self.experts.h, dtype=BF16)
        return x, ids.int().contiguous(), logits.softmax(1)

    def _counts(self, ids: Tensor) -> Tensor:
        counts = ids.ravel().bincount(minlength=self.total_experts)
        return counts[self.first_expert : self.first_expert + self.experts.e]

    @functools.cached_property
    def reference(self) -> Tensor:
        x, ids, weights = self.calls[-1]
        counts, first = self.counts[-1].tolist(), int((ids < self.first_expert).sum())
        slots = ids.ravel().argsort()[first : first + sum(counts)]
        tokens = slots // self.experts.top_k
        groups = enumerate(x[tokens].split(counts))
        rows = torch.cat([self.experts.apply(e, group) for e, group in groups if len(group)])
        return torch.zeros(x.shape).index_add_(0, tokens, rows * weights.ravel()[slots, None])

    def check(self, contender: str, result: Tensor) -> float:
        return self.experts.check(contender, result, self.reference)


class Masked:
    """[E, capacity, H] in, and the experts' bfloat16 rows out. A call is (x, counts).

    The counts are those of `mean` rows an expert, routed at random. x is bfloat16 for a weight-only
    format. Otherwise it is FP8, and `scales` has one for each 1 x 128 in block_fp8 and one for each
    row in the others, which `block_scales` repeats along H.
    """

    def __init__(self, experts: Experts, mean: int, capacity: int) -> None:
        torch.manual_seed(mean)  # the same counts at each capacity
        self.experts, self.mean, self.capacity = experts, mean, capacity
        e, h, self.slots = experts.e, experts.h, mean * experts.e
        counts = torch.randint(e, (mean * e,)).bincount(minlength=e).clamp(max=capacity).int()
        self._used = torch.arange(capacity) < counts[:, None]
        self.is_fp8 = experts.format not in WEIGHT_ONLY
        rows, dtype = int(counts.sum()), FP8 if self.is_fp8 else BF16
        x = torch.zeros(e, capacity, h * dtype.itemsize, dtype=torch.uint8)
        x[self._used] = torch.randn(rows, h).to(dtype).view(torch.uint8)
        groups = h // 128 if experts.format == "block_fp8" else 1
        self.scales = torch.rand(e, groups, capacity).mT + 0.5
        self.calls: list[tuple[Tensor, ...]] = [(x.view(dtype), counts)] * CALLS
        self.limit_us = experts.limit_us(counts[None], (dtype.itemsize + BF16.itemsize) * rows * h)

    @functools.cached_property
    def block_scales(self) -> Tensor:
        """Column-major, as a low-latency all-to-all delivers them."""
        return self.scales.expand(-1, -1, self.experts.h // 128).mT.contiguous().mT

    @functools.cached_property
    def reference(self) -> Tensor:
        (x, counts), rows = self.calls[-1], []
        for e, count in enumerate(counts.tolist()):
            scales = self.block_scales[e, :count].repeat_interleave(128, 1) if self.is_fp8 else 1
            rows.append(self.experts.apply(e, x[e, :count].float() * scales))
        return torch.cat(rows)

    def check(self, contender: str, result: Tensor) -> float:
        return self.experts.check(contender, result[self._used], self.reference)


def calls_of(b: Routed | Masked, forward: Forward) -> list[Call]:
    return [Call(functools.partial(forward, *call)) for call in b.calls]
