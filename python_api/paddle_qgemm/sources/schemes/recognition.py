"""Telling from its tensors how each linear weight is stored, and accounting for all beside it."""

import re
from collections import defaultdict
from dataclasses import replace

import numpy as np

from ...formats.checks import check_shape
from ...storage.files import FileTensor
from ...storage.names import child_of, is_linear, scaled_weights
from ..quantization import Quantization
from ..settings import WAY_OUT
from ..weight import Tensors, Weight
from . import compressed, fastdeploy, floats, fp4, gptq
from .scales import Unreadable

_VALUES = ("weight_packed", "qweight", "quant_weight", "compressed")  # in place of `weight`
_ACTIVATION = re.compile(r".*\.(act|act_fn|activation(_fn)?|gelu_impl)")  # AWQ may scale its output
# What may lie beside a quantized weight without changing what it means.
_HARMLESS = re.compile(
    r".*bias|(input|output|in|out|act|activation|[qkv]|kv|prob)_(global_)?(scale.*|zero_point)"
)


def take_weights(tensors: Tensors, quantization: Quantization) -> dict[str, Weight]:
    """Remove the tensors that make up linear weights from `tensors`, and return those weights.

    One that cannot be read has a `problem`, and takes only the tensor that holds its values.
    """
    weights = {}
    for key in list(tensors):
        if key not in tensors or (name := _weight_in(tensors[key], tensors)) is None:
            continue
        if name in weights:
            raise ValueError(f"{name} is there both as {key} and in another form")
        try:
            weights[name] = _recognise(name, tensors[key], tensors, quantization)
        except Unreadable as reason:
            weights[name] = _unreadable(name, tensors[key], str(reason))
        check_shape(name, weights[name].shape)
        for original in weights[name].originals:
            del tensors[original.name]
    return weights


def _weight_in(tensor: FileTensor, tensors: Tensors) -> str | None:
    """Name the weight whose values this tensor holds, if it does."""
    key, (layer, _, last) = tensor.name, tensor.name.rpartition(".")
    if last in _VALUES and (last != "compressed" or f"{layer}.bitmask" in tensors):
        return child_of(layer, "weight")
    if last.endswith(fp4.BLOCKS) and is_linear(key.removesuffix(fp4.BLOCKS), 3):
        return key.removesuffix(fp4.BLOCKS)
    if last == "blocks" and f"{layer}.scales" in tensors:
        raise ValueError(
            f"{key} is named as in gpt-oss's original/ folder, which is unsupported; convert the "
            "folder above it, which has the same weights under transformers' names"
        )
    return key if is_linear(key, len(tensor.shape)) and 0 not in tensor.shape else None


def _recognise(
    name: str, values: FileTensor, tensors: Tensors, quantization: Quantization
) -> Weight:
    layer, _, last = values.name.rpartition(".")
    stated = quantization.of(layer)
    fastdeploy.check_unrotated(name, values, quantization)
    if last.endswith(fp4.BLOCKS):
        return fp4.in_blocks(values.name, tensors)
    if len(values.shape) not in (2, 3) or not values.nbytes:
        raise Unreadable(f"{values.name} is {list(values.shape)}, which is no matrix")
    if last == "qweight":
        return gptq.recognise(layer, tensors, quantization)
    if last == "quant_weight":
        return fastdeploy.recognise(layer, tensors, quantization)
    if last == "compressed":
        return floats.two_four(name, tensors, stated)
    if values.dtype in (np.uint8, np.int8) and fp4.has_its_scales(name, tensors):
        return fp4.in_rows(name, values, tensors)
    if last == "weight_packed" and values.dtype == np.uint8:
        return fp4.in_rows(name, values, tensors)
    if last == "weight_packed":
        return compressed.packed(name, tensors, stated)
    if values.dtype == np.int8:
        read = compressed.sglang if quantization.has_sglang_int4 else compressed.plain
        return read(name, tensors, stated)
    return floats.dense(name, values, tensors, stated)


def _unreadable(name: str, values: FileTensor, problem: str) -> Weight:
    """Its shape only tells a stack from a matrix, and one width of experts from another."""
    shape = tuple(max(size, 1) for size in (*values.shape, 1, 1)[: max(2, len(values.shape))][:3])
    return Weight(name, shape, {}, _refuse, (values,), scheme="unreadable", problem=problem)


def _refuse(weight: Weight, rows: range) -> np.ndarray:
    raise ValueError(weight.problem)


def account_for_the_rest(weights: dict[str, Weight], tensors: Tensors) -> None:
    """A tensor left beside a weight may change its meaning, and a scale may have no weight."""
    unused = defaultdict(list)
    for name in tensors:
        layer, _, last = name.rpartition(".")
        owners, sibling = scaled_weights(name), child_of(layer, "weight")
        if _HARMLESS.fullmatch(last):
            # vLLM's `w13_bias` is no name under which a block would look for one.
            if (stack := name.removesuffix("_bias") + "_weight") in weights:
                unused[stack].append(name)
        elif owner := next((owner for owner in owners if owner in weights), None):
            unused[owner].append(name)
        elif sibling in weights and layer:
            if weights[sibling].quantization and not weights[sibling].entry:
                unused[sibling].append(name)
        elif ".weight_" in name and owners and not any(owner in tensors for owner in owners):
            raise ValueError(f"{name} is a scale, but {owners[0]} is missing")
        elif name.endswith(("_proj_scales", ".qzeros")):
            raise ValueError(f"{name} is part of a quantized weight whose values are missing")
        elif last == "scales" and _ACTIVATION.fullmatch(layer):
            raise ValueError(f"{name} scales a layer's input while the model runs; {WAY_OUT}")
    for owner, names in unused.items():
        if not (weight := weights[owner]).problem:
            problem = (
                f"{owner} is {weight.quantization or 'unquantized'}, and has no known use for "
                f"{min(names)} beside it"
            )
            weights[owner] = replace(weight, problem=problem)
