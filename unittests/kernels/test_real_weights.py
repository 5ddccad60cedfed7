"""Trained weights, with their outliers, from packing to the product."""

import numpy as np
import pytest

import paddle_qgemm as pq
from support import models
from support.calls import run_from_floats
from support.layer_cases import relative_error
from support.numbers import BF16, FP16, FP32
from support.problems import FORMATS, FP8_FORMATS, WEIGHT_ONLY, Case, draw
from support.tensors import download, upload

every_format = pytest.mark.parametrize("format", FORMATS)

# The relative error against the original weights. Rounding two operands to e4m3's three bits costs
# 0.037, and 16 levels cost a normal weight 0.11. Pruning is judged against the pruned weight.
QUANTIZATION_ERROR = dict.fromkeys(FP8_FORMATS, 0.045) | {"w4a8": 0.15, "mxfp4": 0.15}
QUANTIZATION_ERROR |= dict.fromkeys(WEIGHT_ONLY, 0.12) | {"w8a16": 0.01}


def keep_two_of_four(weight):
    quads = weight.reshape(-1, 4).copy()
    smallest = np.argsort(-np.abs(quads), axis=1, kind="stable")[:, 2:]
    np.put_along_axis(quads, smallest, 0, axis=1)
    return quads.reshape(weight.shape)


def check(rng, format, grouping, sizes, weight):
    _, n, k = weight.shape
    problem = draw(rng, Case(format, grouping, sizes, n=1, k=k, exact=False))
    problem.case = case = Case(format, grouping, sizes, n, k, exact=False)
    x = rng.standard_normal((case.rows, k), FP32).astype(BF16)
    pruning = {"prune": "magnitude"} if format == "sparse_fp8" else {}
    out = run_from_floats(problem, x, weight, **pruning).reshape(-1, n).astype(FP32)

    rows = problem.expert_of_row == np.argmax(sizes)
    expert = weight[np.argmax(sizes)]
    ideal = x[rows].astype(FP32) @ (keep_two_of_four(expert) if pruning else expert).T
    assert np.linalg.norm(out[rows] - ideal) < QUANTIZATION_ERROR[format] * np.linalg.norm(ideal)


every_projection = pytest.mark.parametrize(
    "module", ["self_attn.k_proj", "mlp.gate_proj", "mlp.down_proj"]
)


@every_format
@every_projection
def test_smollm2(rng, format, module):
    weight = models.first_layer_weight(models.SMOLLM2, module)
    for rows in (7, 200):
        check(rng, format, "dense", (rows,), weight[None])


@pytest.mark.parametrize("format", WEIGHT_ONLY)
@every_projection
def test_a_weight_only_layer_is_within_half_a_percent_of_its_weight(rng, format, module):
    weight = pq.pack_weight(models.first_layer_weight(models.SMOLLM2, module), format)
    layer, w = pq.QuantLinear(weight), weight.dequantize().astype(np.float64)
    for dtype in BF16, FP16, FP32:
        x = rng.standard_normal((33, w.shape[1])).astype(dtype)
        x[:, ::97] *= dtype.type(50)  # a model's activations have such channels
        assert relative_error(download(layer(upload(x))), x.astype(np.float64) @ w.T) < 0.005


@pytest.mark.slow
@every_format
@pytest.mark.parametrize(
    ("module", "grouping"), [("input_linear", "offsets"), ("output_linear", "masked")]
)
def test_granite_experts(rng, format, module, grouping):
    """The group sizes are the real router's, for 48 random tokens."""
    router = models.first_layer_weight(models.GRANITE, "block_sparse_moe.router.layer")
    top_k = models.config(models.GRANITE)["num_experts_per_tok"]
    chosen = (rng.standard_normal((48, router.shape[1])) @ router.T).argsort(axis=1)[:, -top_k:]
    sizes = np.bincount(chosen.ravel(), minlength=len(router))
    weight = models.first_layer_weight(models.GRANITE, f"block_sparse_moe.{module}")
    check(rng, format, grouping, tuple(sizes.tolist()), weight)
