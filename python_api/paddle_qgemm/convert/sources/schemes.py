"""Recognising how a source stores each linear weight, and reading it as values and scales."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from ... import formats
from ...formats import e4m3
from ...formats.checks import check_shape
from ...formats.tiling import TILE, Shape, tiles
from ...storage.files import FileTensor
from ...storage.names import is_linear, layer_of
from ...storage.parts import Entry

_FLOATS = ("bfloat16", "float16", "float32", "float64")

Tensors = dict[str, FileTensor]


@dataclass(frozen=True)
class Weight:
    """A linear layer or a stack of experts, as it lies in the source."""

    name: str
    shape: Shape
    format: str | None  # the format that its values and scales fit as they are, if quantized
    parts: Tensors  # "values", and "scale" or "mask" where it has them
    read_values: Callable[["Weight", range], np.ndarray] | None  # None: our own packed arrays
    originals: tuple[FileTensor, ...]  # what to copy if it is not converted

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.originals)

    def transposed(self) -> "Weight":
        values = self.parts["values"].transposed()
        return replace(self, shape=values.shape, parts={"values": values})

    def experts(self) -> list["Weight"]:
        if len(self.shape) == 2:
            return [self]
        return [
            replace(
                self,
                name=f"{self.name}[{index}]",
                shape=self.shape[1:],
                parts={key: tensor.expert(index) for key, tensor in self.parts.items()},
            )
            for index in range(self.shape[0])
        ]

    def read(self, bands: range) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the values and scales of these bands of 128 rows; no scales if unquantized."""
        n, k = self.shape
        rows = range(bands.start * TILE, min(bands.stop * TILE, n))
        if self.format is None:
            assert self.read_values
            return self.read_values(self, rows), None
        format = formats.get(self.format)
        if self.read_values is None:
            spans = zip(
                *(format.layout((r, k)).items() for r in (rows.start, rows.stop)), strict=True
            )
            arrays = {
                key: self.parts[key].read_rows(range(before.shape[0], through.shape[0]))
                for (key, before), (_, through) in spans
            }
            return format.unpack(arrays, (len(rows), k))
        scale = self.parts["scale"]
        shape = format.scale_shape((len(rows), k))
        first = rows.start // format.scale_block.rows
        which = range(1) if scale.shape[0] == 1 else range(first, first + shape[0])
        scales = scale.read_rows(which).astype(np.float32)
        spread = np.broadcast_to(scales, (shape[0], math.prod(shape[1:]))).reshape(shape)
        return self.read_values(self, rows), spread


def packed_weight(name: str, entry: Entry, arrays: Tensors) -> Weight:
    return Weight(name, entry.shape, entry.format, arrays, None, tuple(arrays.values()))


def take_weights(tensors: Tensors, quant_method: str | None) -> dict[str, Weight]:
    """Remove the tensors that make up linear weights from `tensors`, and return those weights."""
    weights = {}
    for key, tensor in list(tensors.items()):
        layer, _, last = key.rpartition(".")
        if last == "weight_packed":
            weight = _compressed_int4(f"{layer}.weight", tensors)
        elif last == "compressed" and f"{layer}.bitmask" in tensors:
            weight = _compressed_two_four(f"{layer}.weight", tensors)
        elif last in ("qweight", "quant_weight"):
            raise ValueError(f"{key} belongs to an unsupported quantization scheme")
        elif not is_linear(key, len(tensor.shape)) or 0 in tensor.shape:
            continue
        elif tensor.dtype == np.int8 and quant_method == "w4afp8":
            weight = _sglang_int4(key, tensors)
        else:
            weight = _floats(key, tensor.shape, {"values": tensor}, _read_plain, tensors)
        check_shape(weight.name, weight.shape)
        _refuse_asymmetry(weight.name, tensors)
        weights[weight.name] = weight
        for original in weight.originals:
            del tensors[original.name]
    return weights


def _floats(
    name: str,
    shape: Shape,
    parts: Tensors,
    read_values: Callable[[Weight, range], np.ndarray],
    tensors: Tensors,
) -> Weight:
    """Unquantized floats, or FP8 whose scale's shape tells which format it is."""
    dtype = parts["values"].dtype
    if dtype.name in _FLOATS:
        return Weight(name, shape, None, parts, read_values, tuple(parts.values()))
    if dtype != e4m3.DTYPE:
        raise ValueError(f"{name} is {dtype}, which no supported quantization scheme stores")
    *experts, n, k = shape
    scale = _find_scale(name, tensors)
    per_expert = math.prod(scale.shape) / math.prod(experts)
    by_block = scale.shape == (*experts, tiles(n), tiles(k))
    if by_block and (per_expert > 1 or scale.name.endswith("_inv")):
        format, grid = "block_fp8", scale.shape
    elif per_expert == 1 or scale.shape in ((*experts, n), (*experts, n, 1)):
        format, grid = "fp8", (*experts, int(per_expert), 1)
    else:
        raise ValueError(
            f"{scale.name} is {list(scale.shape)} for a weight of {list(shape)}: unsupported block "
            f"size; FP8 scales must be per tensor, per channel or per {TILE}x{TILE} block"
        )
    originals = (*parts.values(), scale)
    parts = {**parts, "scale": replace(scale, shape=grid)}
    return Weight(name, shape, format, parts, read_values, originals)


def _compressed_two_four(name: str, tensors: Tensors) -> Weight:
    values, mask = (tensors[f"{layer_of(name)}.{key}"] for key in ("compressed", "bitmask"))
    *rows, half = values.shape
    if mask.dtype != np.uint8 or mask.shape != (*rows, -(-half // 4)):
        raise ValueError(f"{mask.name} is not the 2:4 mask of {values.name}")
    parts = {"values": values, "mask": mask}
    weight = _floats(name, (*rows, 2 * half), parts, _read_two_four, tensors)
    size = tensors.get(f"{layer_of(name)}.shape")
    return replace(weight, originals=(*weight.originals, size)) if size else weight


def _compressed_int4(name: str, tensors: Tensors) -> Weight:
    values, size = tensors[f"{name}_packed"], tensors.get(f"{name}_shape")
    *rows, words = values.shape
    k = int(size.read().flat[-1]) if size else 8 * words
    if values.dtype != np.int32 or words != -(-k // 8):
        raise ValueError(f"{values.name} must hold eight int4 values in each int32")
    weight = _int4(name, (*rows, k), values, _read_offset_nibbles, tensors)
    return replace(weight, originals=(*weight.originals, size)) if size else weight


def _sglang_int4(name: str, tensors: Tensors) -> Weight:
    *rows, pairs = tensors[name].shape
    return _int4(name, (*rows, 2 * pairs), tensors[name], _read_signed_nibbles, tensors)


def _int4(
    name: str,
    shape: Shape,
    values: FileTensor,
    read_values: Callable[[Weight, range], np.ndarray],
    tensors: Tensors,
) -> Weight:
    scale, k = _find_scale(name, tensors), shape[-1]
    if scale.shape[:-1] != shape[:-1]:
        raise ValueError(f"{scale.name} is {list(scale.shape)} for a weight of {list(shape)}")
    groups = scale.shape[-1]
    if groups not in (1, tiles(k)):
        raise ValueError(
            f"{name} has the unsupported group size {k // max(groups, 1)}; "
            f"int4 scales must be per group of {TILE} or per channel"
        )
    parts = {"values": values, "scale": scale}
    return Weight(name, shape, "w4a8", parts, read_values, (values, scale))


def _find_scale(name: str, tensors: Tensors) -> FileTensor:
    # Despite its name, weight_scale_inv multiplies.
    scale = tensors.get(f"{name}_scale_inv") or tensors.get(f"{name}_scale")
    if scale is None:
        raise ValueError(f"{name} is quantized, but has no {name}_scale or {name}_scale_inv")
    if scale.dtype.name not in _FLOATS:
        raise ValueError(f"{scale.name} is {scale.dtype}: unsupported; scales must be floats")
    return scale


def _refuse_asymmetry(name: str, tensors: Tensors) -> None:
    zero_point = tensors.get(f"{name}_zero_point")
    if zero_point and zero_point.read().any():
        raise ValueError(f"{zero_point.name}: asymmetric weights (zero points) are unsupported")
    if f"{name}_g_idx" in tensors:
        raise ValueError(f"{name}_g_idx: groups in activation order are unsupported")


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


def _read_nibbles(weight: Weight, rows: range) -> np.ndarray:
    pairs = np.ascontiguousarray(_read_plain(weight, rows)).view(np.uint8).astype(np.uint16)
    return ((pairs | pairs << 4) & 0x0F0F).view(np.int8)[:, : weight.shape[-1]]


def _read_offset_nibbles(weight: Weight, rows: range) -> np.ndarray:
    return _read_nibbles(weight, rows) - 8


def _read_signed_nibbles(weight: Weight, rows: range) -> np.ndarray:
    return (_read_nibbles(weight, rows) ^ 8) - 8
