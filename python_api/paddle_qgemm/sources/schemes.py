"""Recognising how a source stores each linear weight, and which scale belongs to it."""

import math
from dataclasses import replace

import numpy as np

from ..formats import e4m3
from ..formats.checks import FLOAT_NAMES, check_shape
from ..formats.tiling import TILE, Shape, tiles
from ..storage.names import is_linear, layer_of, scaled_weights
from . import int4, mxfp4
from .quantization import ACTIVATION_ORDER, ASYMMETRIC, Quantization
from .scales import float_scale
from .weight import Reader, Tensors, Weight


def take_weights(tensors: Tensors, quantization: Quantization) -> dict[str, Weight]:
    """Remove the tensors that make up linear weights from `tensors`, and return those weights."""
    weights = {}
    for key in list(tensors):
        if key not in tensors or (weight := _recognise(key, tensors, quantization)) is None:
            continue
        check_shape(weight.name, weight.shape)
        _refuse_asymmetry(weight.name, tensors)
        if weight.name in weights:
            raise ValueError(f"{weight.name} is there both as {key} and in another form")
        weights[weight.name] = weight
        for original in weight.originals:
            del tensors[original.name]
    return weights


def _recognise(key: str, tensors: Tensors, quantization: Quantization) -> Weight | None:
    """Return the weight whose values this tensor holds, if it does."""
    tensor, (layer, _, last) = tensors[key], key.rpartition(".")
    if last == "weight_packed" and len(tensor.shape) > 1 and tensor.dtype == np.uint8:
        return mxfp4.in_rows(f"{layer}.weight", tensor, tensors)
    if last == "weight_packed":
        return int4.compressed(f"{layer}.weight", tensors, quantization)
    if last == "compressed" and f"{layer}.bitmask" in tensors:
        return _compressed_two_four(f"{layer}.weight", tensors)
    if last == "qweight":
        return int4.gptq(layer, tensors, quantization)
    if last == "quant_weight":
        raise ValueError(f"{key} belongs to an unsupported quantization scheme")
    if last.endswith(mxfp4.BLOCKS) and is_linear(key.removesuffix(mxfp4.BLOCKS), 3):
        return mxfp4.in_blocks(key, tensors)
    if last == "blocks" and f"{layer}.scales" in tensors:
        raise ValueError(
            f"{key} is named as in gpt-oss's original/ folder, which is unsupported; convert the "
            "folder above it, which has the same weights under transformers' names"
        )
    if not is_linear(key, len(tensor.shape)) or 0 in tensor.shape:
        return None
    if tensor.dtype == np.int8 and quantization.method == "w4afp8":
        return int4.sglang(key, tensors)
    if tensor.dtype == np.int8 and mxfp4.has_exponents(key, tensors):
        return mxfp4.in_rows(key, tensor, tensors)
    return _floats(key, tensor.shape, {"values": tensor}, _read_plain, tensors)


def mark_unused_scales(weights: dict[str, Weight], tensors: Tensors) -> None:
    """Tell each weight of a scale that was left beside it, and refuse one that has no weight."""
    for name in tensors:
        owners = scaled_weights(name)
        if owner := next((owner for owner in owners if owner in weights), None):
            weights[owner] = replace(weights[owner], unused_scale=name)
        elif ".weight_" in name and owners and not any(owner in tensors for owner in owners):
            raise ValueError(f"{name} is a scale, but {owners[0]} is missing")
        elif name.endswith(("_proj_scales", ".qzeros")):
            raise ValueError(f"{name} is part of a quantized weight whose values are missing")


def _floats(
    name: str, shape: Shape, parts: Tensors, read_values: Reader, tensors: Tensors
) -> Weight:
    """Unquantized floats, or FP8 whose scale's shape tells which format it is."""
    dtype = parts["values"].dtype
    if dtype.name in FLOAT_NAMES:
        return Weight(name, shape, None, parts, read_values, tuple(parts.values()))
    if dtype != e4m3.DTYPE:
        raise ValueError(f"{name} is {dtype}, which no supported quantization scheme stores")
    *experts, n, k = shape
    scale = float_scale(name, tensors)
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


def _refuse_asymmetry(name: str, tensors: Tensors) -> None:
    zero_point = tensors.get(f"{name}_zero_point")
    if zero_point and zero_point.read().any():
        raise ValueError(f"{zero_point.name}: {ASYMMETRIC}")
    if f"{name}_g_idx" in tensors:
        raise ValueError(f"{name}_g_idx: {ACTIVATION_ORDER}")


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
