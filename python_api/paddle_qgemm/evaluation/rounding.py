"""Rounding the activations as the kernels do, wherever a model multiplies by a packed weight."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..formats import e4m3
from ..formats.tiling import TILE

# Where each product has its activations. The weight is the next argument.
_PRODUCTS: dict[Callable, int] = {
    functional.linear: 0,
    torch.Tensor.__matmul__: 0,
    **{
        getattr(home, name): 0 for home in (torch, torch.Tensor) for name in ("matmul", "mm", "bmm")
    },
    torch.addmm: 1,
}
_NO_ARITHMETIC = (functional.embedding, torch.Tensor.to, torch.Tensor.type_as)


@dataclass(frozen=True)
class Rounding:
    """What a packed weight's kernel makes of its input."""

    granularity: str | None  # what shares an FP8 scale: "token" or "block"; None for 16 bits
    starts: tuple[int, ...] = (0,)  # of the ranks' input channels, which each scales on its own

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        x = _in_16_bits(x)
        if self.granularity is None:
            return x
        if self.granularity == "token":
            return torch.cat([_in_fp8(part) for part in x.tensor_split(self.starts[1:], -1)], -1)
        blocks = functional.pad(x, (0, -x.shape[-1] % TILE)).unflatten(-1, (-1, TILE))
        return _in_fp8(blocks).flatten(-2)[..., : x.shape[-1]]


def _in_16_bits(x: torch.Tensor) -> torch.Tensor:
    return x.bfloat16().float()


def _in_fp8(x: torch.Tensor) -> torch.Tensor:
    scale = x.abs().amax(-1, keepdim=True).clamp(min=float(e4m3.MIN_AMAX)) / float(e4m3.MAX)
    return (x / scale).to(torch.float8_e4m3fn).float() * scale


class RoundedProducts(TorchFunctionMode):
    """Knows a weight by its memory, so it needs no knowledge of the module that multiplies."""

    def __init__(self, weights: Mapping[str, tuple[torch.Tensor, Rounding]]) -> None:
        super().__init__()
        self._weights = {_memory(w): (name, rounding) for name, (w, rounding) in weights.items()}

    def __torch_function__(
        self, func: Callable, _types: Any, args: Sequence = (), kwargs: dict | None = None
    ) -> Any:
        kwargs, at = kwargs or {}, _PRODUCTS.get(func)
        if at is not None and len(args) > at + 1 and _memory(args[at + 1]) in self._weights:
            _, rounding = self._weights[_memory(args[at + 1])]
            return _in_16_bits(func(*args[:at], rounding(args[at]), *args[at + 1 :], **kwargs))
        result = func(*args, **kwargs)
        if isinstance(result, torch.Tensor) and func not in _NO_ARITHMETIC:
            for memory in self._weights.keys() & map(_memory, (*args, *kwargs.values())):
                name, rounding = self._weights[memory]
                if rounding.granularity and memory != _memory(result):  # a view is harmless
                    raise ValueError(
                        f"the model uses {name} in {func.__name__}, which is no plain product, so "
                        "its activations cannot be rounded; convert with --exclude for that layer"
                    )
        return result


def _memory(value: Any) -> int | None:
    return value.untyped_storage().data_ptr() if isinstance(value, torch.Tensor) else None
