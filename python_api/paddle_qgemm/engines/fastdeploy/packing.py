"""From a layer's parts on the host to its weight on the device."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import paddle

from ... import formats
from ...operators.packing import pack_weight
from ...operators.tensors import to_paddle
from ...operators.weight import PackedWeight
from .pieces import HostWeight, Packed
from .settings import NAME


@dataclass(frozen=True)
class Packer:
    """What becomes of the weights of one kind of layer.

    Attributes:
        format: the one that was asked for, if any.
        packs_floats: false for a quantized checkpoint, whose author chose what stays unquantized.
    """

    format: str | None
    prune: str | None
    packs_floats: bool

    def format_of(self, part: HostWeight) -> str | None:
        """Return the format that a part will run in, or None for floating point."""
        if not isinstance(part, Packed):
            return self.format if self.packs_floats else None
        if self.format not in (None, part.format):
            raise ValueError(
                f"it is stored in {part.format}, but --quantization asks for {self.format}. Serve "
                f"it as it is with --quantization {NAME}, or round it a second time with "
                "paddle-qgemm convert --requantize"
            )
        return part.format

    def pack(self, parts: Sequence[HostWeight]) -> list[PackedWeight]:
        """Put parts on the device. Floating-point ones become one weight."""
        floats = [part for part in parts if isinstance(part, np.ndarray)]
        if not floats:
            return [_upload_packed(part) for part in parts if isinstance(part, Packed)]
        assert self.format and len(floats) == len(parts)
        is_sparse = formats.get(self.format).sparse
        try:
            weight = upload(np.concatenate(floats) if len(floats) > 1 else floats[0])
            return [pack_weight(weight, self.format, prune=self.prune if is_sparse else None)]
        except ValueError as error:
            if "2:4" not in str(error):
                raise
            raise ValueError(
                "it is not 2:4 sparse. Pruning costs much quality, so ask for it: --quantization "
                f"""'{{"quantization": "{NAME}_{self.format}", "prune": "magnitude"}}'"""
            ) from error


def upload(matrix: np.ndarray) -> paddle.Tensor:
    """The device transposes a checkpoint's [K, N] weights, which would take NumPy long."""
    if matrix.flags.c_contiguous:
        return to_paddle(matrix)
    return to_paddle(np.ascontiguousarray(matrix.T)).T.contiguous()


def _upload_packed(part: Packed) -> PackedWeight:
    tensors = {key: to_paddle(array) for key, array in part.arrays.items()}
    return PackedWeight(part.format, part.shape, tensors)


@contextmanager
def about(layer: str) -> Iterator[None]:
    """Name the layer in an error."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{layer}: {error}") from error
