"""A block's seeded random weights and inputs, its float32 reference, and the hardware's limit."""

import dataclasses
import functools

import torch
from torch import Tensor

from paddle_qgemm.cli.measure import method

from ..cases import FORMATS
from ..launch import Weights
from ..packing import pack
from ..problem import BF16, FP8, draw_mx_scales, draw_values, scaled
from .cases import MODELS

CALLS = 8  # in a graph, each with a routing of its own, so that the weights are cold
ROUTINGS = ("uniform", "skewed", "foreign")
RANKS, RANK = 8, 3  # with foreign ids, the router chooses among the experts of so many GPUs


@dataclasses.dataclass
class Weight:
    """values [E,N,K] and scale are as a Problem's, but every FP8 family has scale [E,N/128,K/128].

    In the sparse and scaled families the scales are constant along K and over 128 channels, which
    suits per-channel and block kernels alike. So every FP8 peer competes there.
    """

    family: str
    values: Tensor
    scale: Tensor

    @classmethod
    def draw(cls, family: str, e: int, n: int, k: int, blank: bool) -> "Weight":
        """The scales keep the variance of the input."""
        values = draw_values(family, (e, n, k), blank)
        if family == "mxfp4":
            return cls(family, values, draw_mx_scales(e, n, k))
        if family == "w4a8":
            scale = (torch.rand(e, n, k // 128) + 0.5) / (4.6 * k**0.5)
            return cls(family, values, scale.to(BF16))
        scale = (torch.rand(e, n // 128, k // 128 if family == "block" else 1) + 0.5) / k**0.5
        return cls(family, values, scale.expand(e, n // 128, k // 128).contiguous())

    def channel_scale(self) -> Tensor:
        return self.scale[..., :1].repeat_interleave(128, 1)

    @functools.cached_property
    def real(self) -> list[Tensor]:
        """Each expert in float32."""
        return list(map(scaled, self.values, self.scale))

    @functools.cached_property
    def packed(self) -> Weights:
        scale = self.channel_scale() if self.family in ("sparse", "scaled") else self.scale
        parts = pack(FORMATS[self.family], self.values, scale)
        return {name: part.contiguous() for name, part in parts.items()}


class Experts:
    """One model's weights, in one family."""

    def __init__(self, family: str, model: str, blank: bool = False) -> None:
        torch.manual_seed(0)
        self.family, self.format = family, FORMATS[family]
        self.e, self.top_k, self.h, self.i = MODELS[model]
        self.gate_up = Weight.draw(family, self.e, 2 * self.i, self.h, blank)
        self.down = Weight.draw(family, self.e, self.h, self.i, blank)

    def apply(self, e: int, x: Tensor) -> Tensor:
        gate, up = (x.float() @ self.gate_up.real[e].T).chunk(2, 1)
        return gate * gate.sigmoid() * up @ self.down.real[e].T

    def limit_us(self, counts: Tensor, token_bytes: float) -> float:
        """The used experts' bytes and the tokens', or the arithmetic. counts is [calls, E]."""
        used, rows = (float(each.sum()) / len(counts) for each in (counts > 0, counts))
        moved = used * method.weight_bytes(self.format, 1, 3 * self.i, self.h) + token_bytes
        return method.limit_us(self.format, moved, 6 * rows * self.i * self.h)


@functools.lru_cache(maxsize=1)
def experts_of(family: str, model: str) -> Experts:
    """Neighbouring cases share their weights."""
    return Experts(family, model)


class Routed:
    """bfloat16 tokens and their routing in, bfloat16 tokens out. A call is (x, ids, weights).

    With skewed routing, the i-th most popular expert is drawn 1/i as often as the first. With
    foreign ids, seven in eight belong to other GPUs.
    """

    def __init__(self, experts: Experts, tokens: int, routing: str = "uniform") -> None:
        self.experts, self.tokens, self.slots = experts, tokens, tokens * experts.top_k
        self.total_experts = experts.e * (RANKS if routing == "foreign" else 1)
        self.first_expert = experts.e * RANK if routing == "foreign" else 0
        # The first call is the one that is checked, so it must have work to do.
        calls = [self._draw_call(routing) for _ in range(CALLS)]
        self.calls = sorted(calls, key=lambda call: -int(self._counts(call[1]).sum()))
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
        x, ids, weights = self.calls[0]
        counts, first = self.counts[0].tolist(), int((ids < self.first_expert).sum())
        slots = ids.ravel().argsort()[first : first + sum(counts)]
        tokens = slots // self.experts.top_k
        groups = enumerate(x[tokens].split(counts))
        rows = torch.cat([self.experts.apply(e, group) for e, group in groups if len(group)])
        return torch.zeros(x.shape).index_add_(0, tokens, rows * weights.ravel()[slots, None])

    def checked_rows(self, out: Tensor) -> Tensor:
        return out


class Masked:
    """FP8 [E, capacity, H] in, and the experts' bfloat16 rows out. A call is (x, counts).

    The counts are those of `mean` rows an expert, routed at random. The block family has a scale
    for each 1 x 128. The others have one for each row, which `block_scales` repeats along H.
    """

    def __init__(self, experts: Experts, mean: int, capacity: int) -> None:
        torch.manual_seed(mean)  # the same counts at each capacity
        self.experts, self.mean, self.capacity = experts, mean, capacity
        e, h, self.slots = experts.e, experts.h, mean * experts.e
        counts = torch.randint(e, (mean * e,)).bincount(minlength=e).clamp(max=capacity).int()
        self._used = torch.arange(capacity) < counts[:, None]
        rows = int(counts.sum())
        x = torch.zeros(e, capacity, h, dtype=torch.uint8)
        x[self._used] = torch.randn(rows, h).to(FP8).view(torch.uint8)
        self.scales = torch.rand(e, h // 128 if experts.family == "block" else 1, capacity).mT + 0.5
        self.calls: list[tuple[Tensor, ...]] = [(x.view(FP8), counts)] * CALLS
        self.limit_us = experts.limit_us(counts[None], 3 * rows * h)

    @functools.cached_property
    def block_scales(self) -> Tensor:
        """Column-major, as a low-latency all-to-all delivers them."""
        return self.scales.expand(-1, -1, self.experts.h // 128).mT.contiguous().mT

    @functools.cached_property
    def reference(self) -> Tensor:
        (x, counts), rows = self.calls[0], []
        for e, count in enumerate(counts.tolist()):
            scales = self.block_scales[e, :count].repeat_interleave(128, 1)
            rows.append(self.experts.apply(e, x[e, :count].float() * scales))
        return torch.cat(rows)

    def checked_rows(self, out: Tensor) -> Tensor:
        return out[self._used]
