"""Recognising how a source stores each linear weight, and which scale belongs to it."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ...formats import e4m3
from ...formats.checks import check_shape
from ...formats.tiling import TILE, Shape, tiles
from ...storage.files import FileTensor
from ...storage.names import child_of, is_linear, layer_of, scaled_weights
from .weight import Tensors, Weight

_FLOATS = ("bfloat16", "float16", "float32", "float64")
_SCALES = (*_FLOATS, "float8_e8m0fnu")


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
        if weight.name in weights:
            raise ValueError(f"{weight.name} is there both as {key} and in another form")
        weights[weight.name] = weight
        for original in weight.originals:
            del tensors[original.name]
    return weights


def mark_unused_scales(weights: dict[str, Weight], tensors: Tensors) -> None:
    """Tell each weight of a scale that was left beside it, and refuse one that has no weight."""
    for name in tensors:
        owners = scaled_weights(name)
        if owner := next((owner for owner in owners if owner in weights), None):
            weights[owner] = replace(weights[owner], unused_scale=name)
        elif ".weight_" in name and owners and not any(owner in tensors for owner in owners):
            raise ValueError(f"{name} is a scale, but {owners[0]} is missing")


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
    per_expert = math.prod(scale.shape) // math.prod(experts)
    blocks, layout = (tiles(n), tiles(k)), None
    # ModelOpt gives its block scales the shape [N / 128, 1, K / 128, 1].
    by_block = scale.shape in ((*experts, *blocks), (*experts, blocks[0], 1, blocks[1], 1))
    by_channel = [(*experts, *s) for c in (n, k) for s in ((c,), (c, 1), (1, c))]
    if by_block and (per_expert > 1 or not scale.name.endswith("_scale")):
        format, grid = "block_fp8", (*experts, *blocks)
    elif math.prod(scale.shape) == math.prod(experts):
        format, grid = "fp8", (*experts, 1, 1)
    elif scale.shape in by_channel:
        format, grid = "fp8", (*experts, per_expert, 1)
        layout = _layout_by_channel_scale(scale.shape[len(experts) :], n, k)
    else:
        raise ValueError(
            f"{scale.name} is {list(scale.shape)} for a weight of {list(shape)}: unsupported block "
            f"size; FP8 scales must be per tensor, per channel or per {TILE}x{TILE} block"
        )
    originals = (*parts.values(), scale)
    parts = {**parts, "scale": replace(scale, shape=grid)}
    return Weight(name, shape, format, parts, read_values, originals, layout)


def _layout_by_channel_scale(scale: Shape, rows: int, columns: int) -> str | None:
    """There is a scale for each output channel. For a square weight, the scale's own axes tell."""
    if rows != columns:
        return "nk" if math.prod(scale) == rows else "kn"
    return None if len(scale) == 1 else "nk" if scale[0] == rows else "kn"


def _compressed_two_four(name: str, tensors: Tensors) -> Weight:
    values, mask = (tensors[f"{layer_of(name)}.{key}"] for key in ("compressed", "bitmask"))
    *rows, half = values.shape
    if mask.dtype != np.uint8 or mask.shape != (*rows, -(-half // 4)):
        raise ValueError(f"{mask.name} is not the 2:4 mask of {values.name}")
    parts = {"values": values, "mask": mask}
    weight = _floats(name, (*rows, 2 * half), parts, _read_two_four, tensors)
    if weight.layout == "kn":
        raise ValueError(f"{weight.parts['scale'].name} is not per output channel of {name}")
    weight = replace(weight, layout="nk")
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
    return Weight(name, shape, "w4a8", parts, read_values, (values, scale), "nk")


def _find_scale(name: str, tensors: Tensors) -> FileTensor:
    # Despite its name, weight_scale_inv multiplies.
    spellings = [f"{name}_{key}" for key in ("scale_inv", "scale", "weight_scale")]
    spellings.append(child_of(layer_of(name), "scale"))
    scale = next((tensors[key] for key in spellings if key in tensors), None)
    if scale is None:
        raise ValueError(f"{name} is quantized, but has no {name}_scale or {name}_scale_inv")
    if scale.dtype.name not in _SCALES:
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
