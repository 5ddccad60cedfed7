"""Unquantized floats and FP8, dense or in compressed-tensors' 2:4 form."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from ... import formats
from ...formats import QuantizedWeight, e4m3
from ...formats.checks import FLOAT_NAMES
from ...formats.tiling import TILE, Shape
from ...storage.files import FileTensor
from ...storage.names import layer_of, role_of
from ..quantization import Stated
from ..weight import Tensors, Weight
from .scales import E8M0, Unreadable, checked_floats, describe, read_floats, scale_of

Values = Callable[[Weight, range], np.ndarray]

FP8_DTYPES = (e4m3.DTYPE, np.dtype(ml_dtypes.float8_e5m2))
_WHOLE = 1 << 62  # the side of a block that spans its weight, whichever way that lies


@dataclass(frozen=True, slots=True)
class ScaledFp8:
    """Reads FP8 with a scale for each block of `height` by `width`."""

    values: Values
    height: int
    width: int
    format: str | None

    def __call__(self, weight: Weight, rows: range) -> QuantizedWeight | np.ndarray:
        values, blocks = self.values(weight, rows), np.asarray(rows) // self.height
        scale = weight.parts.get("blocks") or weight.parts["scale"]
        scales = read_floats(scale, range(blocks[0], blocks[-1] + 1))
        if self.format == "block_fp8":
            return QuantizedWeight(formats.get(self.format), values, scales)
        scales = scales[blocks - blocks[0]]
        if self.format:
            return QuantizedWeight(formats.get(self.format), values, scales[:, 0])
        with np.errstate(all="ignore"):  # the slab refuses what is not finite, and names it
            return values.astype(np.float32) * scales[:, np.arange(values.shape[1]) // self.width]


def dense(name: str, values: FileTensor, tensors: Tensors, stated: Stated) -> Weight:
    return _weight(name, values.shape, {"values": values}, _read_plain, tensors, stated)


def two_four(name: str, tensors: Tensors, stated: Stated) -> Weight:
    values, mask = (tensors[f"{layer_of(name)}.{key}"] for key in ("compressed", "bitmask"))
    *rows, half = values.shape
    if mask.dtype != np.uint8 or mask.shape != (*rows, -(-half // 4)):
        raise Unreadable(f"{mask.name} is not the 2:4 mask of {values.name}")
    parts = {"values": values, "mask": mask}
    weight = _weight(name, (*rows, 2 * half), parts, _read_two_four, tensors, stated)
    if weight.layout == "kn":
        raise Unreadable(f"{weight.parts['scale'].name} is not per output channel of {name}")
    size = tensors.get(f"{layer_of(name)}.shape")
    return replace(
        weight,
        layout="nk",
        format="sparse_fp8" if weight.format == "fp8" else weight.format,
        originals=(*weight.originals, *([size] if size else [])),
    )


def _weight(
    name: str, shape: Shape, parts: Tensors, values: Values, tensors: Tensors, stated: Stated
) -> Weight:
    dtype = parts["values"].dtype
    if dtype.name in FLOAT_NAMES:
        return Weight(name, shape, parts, values, tuple(parts.values()))
    if dtype not in FP8_DTYPES:
        raise Unreadable(f"{name} is {dtype}, which no supported quantization scheme stores")
    scale, zeros = scale_of(name, tensors), tensors.get(f"{name}_zero_point")
    if zeros and zeros.read().any():
        raise Unreadable(f"{zeros.name} is not zero, but FP8 has no zero points")
    originals = (*parts.values(), scale, *([zeros] if zeros else []))
    height, width, layout = _block(name, shape, scale, stated)
    if scale.dtype == np.uint8 and (height, min(width, shape[-1])) == (1, 32):  # MXFP8's exponents
        scale = replace(scale, dtype=E8M0)
    *experts, n, k = shape
    format, key, grid = None, "blocks", (-(-n // height), -(-k // width))
    if width == _WHOLE:
        format, key, grid = "fp8", "scale", (math.prod(scale.shape) // math.prod(experts), 1)
    elif height == width == TILE:
        format = "block_fp8"
    scheme = f"FP8 in blocks of {height}x{width}" if dtype == e4m3.DTYPE else str(dtype)
    format = format if dtype == e4m3.DTYPE else None
    parts = {**parts, key: replace(checked_floats(scale), shape=(*experts, *grid))}
    reader = ScaledFp8(values, height, width, format)
    scheme_if_any = None if format else scheme
    return Weight(name, shape, parts, reader, originals, format, scheme_if_any, layout=layout)


def _block(
    name: str, shape: Shape, scale: FileTensor, stated: Stated
) -> tuple[int, int, str | None]:
    """Return the rows and columns that share a scale, and the layout if that shows it."""
    *experts, n, k = shape
    own = scale.shape[len(experts) :] if scale.shape[: len(experts)] == tuple(experts) else None
    is_single = math.prod(scale.shape) == math.prod(experts)
    # With no config, a scale that is not per channel is DeepSeek's, or MXFP8's if it is a byte.
    squares = {block for block in stated.blocks if block[0] > 1} or {(TILE, TILE)}
    groups = {block for block in stated.blocks if block[0] == 1} or {(1, 32)}

    def fitting(blocks: set[tuple[int, int]]) -> list[tuple[int, int]]:
        grids = {block: (-(-n // block[0]), -(-k // block[1])) for block in blocks}
        # ModelOpt gives its block scales the shape [N / 128, 1, K / 128, 1].
        return [block for block, (a, b) in grids.items() if own in ((a, b), (a, 1, b, 1))]

    if len(found := fitting(squares)) == 1 and not (is_single and scale.name.endswith("_scale")):
        height, width = found[0]
        return height, width, None if height == width else "nk"
    if is_single:
        return _WHOLE, _WHOLE, None
    if own in [sizes for c in (n, k) for sizes in ((c,), (c, 1), (1, c))]:
        assert own
        return 1, _WHOLE, _layout_by_channel_scale(own, n, k)
    if own == (2,) and experts and role_of(name) == "gate_up" and n % 2 == 0:
        return n // 2, _WHOLE, "nk"  # vLLM's stacks keep the gate's scale and up's
    if len(found := fitting(groups)) == 1 and (stated.blocks or scale.dtype.itemsize == 1):
        return *found[0], "nk"
    raise Unreadable(
        f"{describe(scale)} for a weight of {list(shape)}: unsupported block size; FP8 scales must "
        f"be per tensor, per channel, per {TILE}x{TILE} block, or per block that the config states"
    )


def _layout_by_channel_scale(scale: Shape, rows: int, columns: int) -> str | None:
    """There is a scale for each output channel. For a square weight, the scale's own axes tell."""
    if rows != columns:
        return "nk" if math.prod(scale) == rows else "kn"
    return None if len(scale) == 1 else "nk" if scale[0] == rows else "kn"


def _read_plain(weight: Weight, rows: range) -> np.ndarray:
    return weight.parts["values"].read_rows(rows)


def _read_two_four(weight: Weight, rows: range) -> np.ndarray:
    kept, mask = _read_plain(weight, rows), weight.parts["mask"]
    keep = np.unpackbits(mask.read_rows(rows), -1, weight.shape[-1], "little").view(bool)
    if (keep.sum(axis=-1) != kept.shape[-1]).any():
        raise ValueError(f"{mask.name} does not keep half of each row")
    values = np.zeros(keep.shape, kept.dtype)
    values[keep] = kept.ravel()
    return values
