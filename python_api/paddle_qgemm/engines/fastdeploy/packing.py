"""From a layer's share of the checkpoint to its weight on the device."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import paddle

from ... import formats
from ...formats import QuantizedWeight
from ...formats.tiling import pad
from ...operators.joining import join_weights
from ...operators.packing import pack_weight
from ...operators.tensors import to_paddle
from ...operators.weight import PackedWeight, download, upload
from ...sources.weight import Weight
from ...storage.shards import padded_size
from .matrix import Contents, Matrix
from .recipe import NAME, NATIVE_METHODS, Choice


@dataclass(frozen=True)
class Packer:
    """What becomes of one layer's weights.

    Attributes:
        spares: whether a weight in floating point stays so unless a pattern names it.
    """

    choice: Choice
    prune: str | None
    spares: Callable[[Weight], bool]

    def method_for(self, weight: Weight) -> str | None:
        """Return what a weight will run as, or None for floating point."""
        weight.check()
        asked, stored = self.choice.method, weight.format
        if not weight.quantization:
            is_spared = self.spares(weight) and not (
                self.choice.is_named or asked in NATIVE_METHODS
            )
            return None if is_spared else asked
        if stored is None:
            raise ValueError(
                f"{weight.name} is {weight.quantization}, which no format holds; serve what "
                "paddle-qgemm convert --requantize makes of it"
            )
        if asked is None or self.choice.is_implied:
            return weight.own_format
        if asked in NATIVE_METHODS or not formats.get(asked).holds(formats.get(stored)):
            prune = " --prune magnitude" if asked in formats.SPARSE_NAMES else ""
            again = (
                ", or round it a second time with "
                f"paddle-qgemm convert --requantize --format {asked}{prune}"
            )
            raise ValueError(
                f"it is stored in {weight.own_format}, but --quantization asks for {asked}. Serve "
                f"it as it is with --quantization {NAME}{'' if asked in NATIVE_METHODS else again}"
            )
        return asked

    def pack(
        self, parts: Sequence[Matrix], format: str, row_unit: int = 1, column_unit: int = 1
    ) -> list[PackedWeight]:
        """Put parts on the device, each filled up to the units. Floating-point ones become one."""
        shapes = [
            (padded_size(part.shape[0], row_unit), padded_size(part.shape[1], column_unit))
            for part in parts
        ]
        if any(part.weight.quantization for part in parts):
            return [_repack(*each, format) for each in zip(parts, shapes, strict=True)]
        floats = [_padded(p.floats(), shape) for p, shape in zip(parts, shapes, strict=True)]
        weight = to_device(np.concatenate(floats) if len(floats) > 1 else floats[0])
        try:
            prune = self.prune if formats.get(format).sparse else None
            return [pack_weight(weight, format, prune=prune)]
        except ValueError as error:
            if "2:4" not in str(error):
                raise
            raise ValueError(
                "it is not 2:4 sparse. Pruning costs much quality, so ask for it: --quantization "
                f"""'{{"quantization": "{NAME}_{format}", "prune": "magnitude"}}'"""
            ) from error


def joined(weights: Sequence[PackedWeight]) -> PackedWeight:
    return join_weights(weights) if len(weights) > 1 else weights[0]


def to_device(matrix: np.ndarray) -> paddle.Tensor:
    """The device transposes a checkpoint's [K, N] weights, which would take NumPy long."""
    if matrix.strides[0] >= matrix.strides[1]:
        return to_paddle(np.ascontiguousarray(matrix))
    return to_paddle(np.ascontiguousarray(matrix.T)).T.contiguous()


def _padded(floats: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    return floats if floats.shape == shape else pad(floats, *shape)


def _repack(part: Matrix, shape: tuple[int, int], format: str) -> PackedWeight:
    if 0 in part.shape:
        return upload(QuantizedWeight.zero(format, shape))
    runs = list(part.contents())
    packed = [run for run in runs if isinstance(run, PackedWeight) and run.format == format]
    if len(packed) == len(runs) and part.shape == shape:
        return joined(packed)
    whole = QuantizedWeight.join(list(map(_unpacked, runs)))
    weight, rounded = whole.to(format).pad(*shape).fit()
    if rounded:
        message = f"{rounded} groups of {part.weight.name} lie below what {format} holds"
        warnings.warn(f"{message} in a channel, and were rounded", stacklevel=1)
    return upload(weight)


def _unpacked(run: Contents) -> QuantizedWeight:
    assert not isinstance(run, np.ndarray)
    return download(run) if isinstance(run, PackedWeight) else run
