"""A weight in the byte layout that the kernels read."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import paddle

from .. import formats
from ..formats import QuantizedWeight, checks
from ..storage.formula import Formula
from ..storage.parts import Entry
from ..storage.shards import Shard
from .arguments import check_contiguous, check_dtype, check_shape, integer
from .static import untranslated
from .tensors import as_bytes, to_numpy, to_paddle


class Loading(NamedTuple):
    """What one call of `load` took from its folder, so that `save` knows a part from the whole."""

    layout: str
    ranks: int
    plain: frozenset[str]  # the names of the tensors that it read, apart from packed weights
    skipped: frozenset[str]


class PackedWeight:
    """A quantized weight on a device, as `pack_weight`, `pack_quantized` and `load` return it.

    Attributes:
        format: the name of its format.
        shape: the logical shape, (N, K) or (E, N, K).
        tensors: "data", "scale" and, for sparse_fp8, "meta", laid out as docs/layouts.md says.
        entry: all that a folder says of it, such as its `shard`, `sources`, `order` and `formula`.
        bias: that of a loaded stack of experts, whole even if this is a shard.
    """

    loading: Loading | None = None

    @untranslated
    def __init__(
        self,
        format: str,
        shape: Sequence[int],
        tensors: Mapping[str, paddle.Tensor],
        entry: Entry | None = None,
        bias: paddle.Tensor | None = None,
    ) -> None:
        if not isinstance(shape, Iterable):
            raise TypeError(f"shape must be (N, K) or (E, N, K); got {shape!r}")
        if not isinstance(tensors, Mapping):
            raise TypeError(f"tensors must be a dict by name; got {type(tensors).__name__}")
        self.format = format
        self.shape = tuple(integer("shape", size) for size in shape)
        self.tensors = dict(tensors)

        checks.check_shape("shape", self.shape)
        layout = formats.get(format).layout(self.shape)
        if self.tensors.keys() != layout.keys():
            raise ValueError(
                f"tensors of a {format} weight must be {sorted(layout)}; got {sorted(tensors)}"
            )
        for key, spec in layout.items():
            name = f"tensors[{key!r}]"
            check_shape(name, tensors[key], *spec.shape)
            check_dtype(name, tensors[key], *spec.dtypes)
            check_contiguous(name, tensors[key])
        self.entry, self.bias = entry or Entry.whole(format, self.shape), bias
        if (self.entry.format, self.entry.shape) != (format, self.shape):
            raise ValueError(f"entry must be that of a {format} weight of {list(self.shape)}")

    def __getstate__(self) -> dict[str, Any]:
        """Paddle cannot unpickle FP8."""
        return vars(self) | {"tensors": self.tensors | {"data": as_bytes(self.tensors["data"])}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The pickles of 0.1.0 and 0.2.0 have no entry."""
        vars(self).update(entry=Entry.whole(state["format"], state["shape"]), bias=None)
        vars(self).update(state)
        for key, tensor in self.tensors.items():
            if isinstance(tensor, tuple):  # `paddle.save` leaves a name and an array
                self.tensors[key] = paddle.to_tensor(tensor[1])
        dtype = formats.get(self.format).layout(self.shape)["data"].dtypes[0]
        self.tensors["data"] = self.tensors["data"].view(getattr(paddle, dtype))

    @property
    def shard(self) -> Shard:
        """Which experts and channels of the whole weight it holds."""
        return self.entry.shard

    @property
    def sources(self) -> tuple[str, ...]:
        """Its names in the converted checkpoint, expert by expert and gate before up."""
        return self.entry.sources

    @property
    def order(self) -> str | None:
        """How q, k and v are fused in it, if that is known."""
        return self.entry.order

    @property
    def formula(self) -> Formula | None:
        """What the block computes whose stack of experts it is, if that is known."""
        return self.entry.formula

    def with_entry(self, **fields: Any) -> "PackedWeight":
        """Return a weight that shares this one's memory, with these fields of its entry changed."""
        twin = object.__new__(PackedWeight)
        vars(twin).update(vars(self), entry=replace(self.entry, **fields))
        return twin

    def dequantize(self) -> np.ndarray:
        """Return what the kernel multiplies by: float32, in the logical shape."""
        return download(self).dequantize()

    def __repr__(self) -> str:
        return f"PackedWeight(format={self.format!r}, shape={self.shape})"


def upload(weight: QuantizedWeight, place: Any = None) -> PackedWeight:
    """Pack a weight onto `place`, by default the current device."""
    tensors = {key: to_paddle(array, place) for key, array in weight.pack().items()}
    return PackedWeight(weight.format.name, weight.shape, tensors)


def download(weight: PackedWeight) -> QuantizedWeight:
    arrays = {key: to_numpy(tensor) for key, tensor in weight.tensors.items()}
    return QuantizedWeight.unpack(weight.format, arrays, weight.shape)
