"""Weights, inputs and NumPy references for the layers' tests."""

import numpy as np

import paddle_qgemm as pq

from . import reference
from .numbers import BF16, BLOCK, FP8, FP16, FP32, NV_GROUP, blocks, fp8_integers, in_mx_groups
from .problems import WEIGHT_ONLY, WITH_ZERO_POINTS


def granularity(format):
    """How a format's activations are quantized, if they are."""
    return None if format in WEIGHT_ONLY else "block" if format == "block_fp8" else "token"


def integer_weight(rng, format, *shape):
    """Small integers times powers of two: the packed weight, and its values in float64."""
    *experts, n, k = shape
    values = rng.integers(-3, 4, shape)
    if format == "sparse_fp8":
        kept = rng.random((*experts, n, -(-k // 4), 4)).argsort() < 2
        values *= kept.reshape(*experts, n, -1)[..., :k]
    rows = blocks(n) if format == "block_fp8" else n
    width, group = WITH_ZERO_POINTS.get(format, (4, BLOCK))
    columns = -(-k // group) if format in ("block_fp8", "w4a8", *WITH_ZERO_POINTS) else 1
    scales = rng.choice(FP32.type([1, 2, -1, -2]) / 64, (*experts, rows, columns))
    spread = scales.repeat(BLOCK if format == "block_fp8" else 1, axis=-2)[..., :n, :]
    spread = spread.repeat(group, axis=-1)[..., :k] if columns > 1 else spread
    codes, options = values.astype(np.int8 if format == "w4a8" else FP8), {}
    if format == "mxfp4":
        codes, factors = in_mx_groups(rng, values)
        scales = scales * factors
    elif format == "nvfp4":
        options["global_scale"] = scales[..., 0]
        codes, scales = in_mx_groups(rng, values, NV_GROUP)
    elif format in WITH_ZERO_POINTS:
        room = 2 ** (width - 1) - 3
        options["zero_points"] = zeros = rng.integers(-room, room, scales.shape, np.int8)
        codes = values.astype(np.int8) + zeros.repeat(group, axis=-1)[..., :k]
    return pq.pack_quantized(codes, scales, format, **options), values * spread.astype(np.float64)


def integer_input(rng, *shape, dtype=BF16):
    return fp8_integers(rng, *shape).astype(dtype)


def routing(rng, tokens, experts, top_k, id_dtype=np.int32):
    ids = rng.random((tokens, experts)).argsort()[:, :top_k].astype(id_dtype)
    return ids, rng.uniform(0.25, 1, ids.shape).astype(FP32)


def through_fp8(x, format):
    codes, scales = reference.quantize(x, granularity(format))
    if format == "block_fp8":
        scales = scales.repeat(BLOCK, axis=-1)[..., : x.shape[-1]]
    return codes.astype(np.float64) * scales


def as_operand(x, format):
    """What a layer multiplies for this x."""
    if format in WEIGHT_ONLY:
        return x.astype(FP16 if x.dtype == FP16 else BF16).astype(np.float64)
    return through_fp8(x, format)


def mixture(x, ids, weights, gate_up, down, *, first_expert=0, down_format=None):
    """Experts in float64. With `down_format`, hidden values are rounded as the layer's are."""
    out = np.zeros(x.shape)
    for expert in range(len(down)):
        tokens, slots = np.nonzero(ids == first_expert + expert)
        y = x[tokens].astype(np.float64) @ gate_up[expert].T
        hidden = reference.activate(y.astype(BF16) if down_format else y)
        hidden = as_operand(hidden, down_format) if down_format else hidden
        weight = weights[tokens, slots, None].astype(np.float64)
        np.add.at(out, tokens, weight * (hidden @ down[expert].T))
    return out


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    expected = expected.astype(np.float64)
    return np.linalg.norm(actual.astype(np.float64) - expected) / np.linalg.norm(expected)


def random_weight(rng, format, *shape):
    prune = {"prune": "magnitude"} if format == "sparse_fp8" else {}
    return pq.pack_weight(rng.standard_normal(shape, FP32) / 8, format, **prune)
