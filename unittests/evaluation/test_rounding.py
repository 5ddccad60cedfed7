"""`evaluate` rounds as the kernels do, so that its figures are those of a served model."""

import runpy
from pathlib import Path

import numpy as np
import paddle
import pytest

pytest.importorskip("paddle_qgemm.evaluation")

import torch
from tiny_families import WINDOW, build, convert

import paddle_qgemm as pq
from paddle_qgemm import formats
from paddle_qgemm.evaluation.rounding import RoundedProducts, Rounding
from paddle_qgemm.formats import QuantizedWeight
from paddle_qgemm.operators.tensors import to_numpy
from paddle_qgemm.operators.weight import upload

EXAMPLE = Path(__file__).parents[2] / "examples/on_kernels.py"


def relative(result, expected):
    return float(np.linalg.norm(result - expected) / np.linalg.norm(expected))


@pytest.mark.parametrize("format", formats.ALL, ids=formats.NAMES)
def test_a_rounded_product_is_a_quant_linear(format, rng):
    weight = QuantizedWeight.prune_and_quantize(format, rng.standard_normal((72, 328), np.float32))
    floats = torch.from_numpy(weight.dequantize())
    x = torch.from_numpy(rng.standard_normal((3, 7, 328), np.float32) * rng.lognormal(size=328))
    x = x.float()
    bits = paddle.to_tensor(x.bfloat16().view(torch.uint16).numpy())
    expected = to_numpy(pq.QuantLinear(upload(weight))(bits)).astype(np.float32)
    with RoundedProducts({"weight": (floats, Rounding(format.x_granularity))}):
        products = torch.nn.functional.linear(x, floats), x @ floats.T
    for product in products:
        assert relative(product.numpy(), expected) < 0.004
    # The comparison can tell FP8 from 16 bits.
    assert (relative((x @ floats.T).numpy(), expected) < 0.01) == format.weight_only


@pytest.mark.parametrize("names", [("fp8", "w4a16"), ("nvfp4", "block_fp8"), ("w8a16", "w8a16")])
def test_both_products_of_transformers_experts_are_rounded(names):
    """Rounding only one of the two, or the wrong one, leaves about 0.025."""
    experts, packed, rounded = build("mixtral").model.layers[0].mlp.experts, [], {}
    for name, (key, parameter) in zip(names, experts.named_parameters(), strict=True):
        weight = QuantizedWeight.quantize(name, parameter.detach().numpy())
        parameter.data = torch.from_numpy(weight.dequantize())
        packed.append(upload(weight))
        rounded[key] = parameter, Rounding(weight.format.x_granularity)
    call = torch.randn(64, 128), torch.rand(64, 4).argsort()[:, :2].contiguous(), torch.rand(64, 2)
    expected = runpy.run_path(str(EXAMPLE))["Experts"](pq.QuantMoE(*packed))(*call)
    with torch.no_grad(), RoundedProducts(rounded):
        assert relative(experts(*call).numpy(), expected.numpy()) < 0.015


@pytest.mark.host
def test_each_rank_scales_its_own_channels():
    x = torch.tensor([[1e6] * 128 + [1.0] * 128])
    assert Rounding("token", (0, 128))(x)[0, -1] == pytest.approx(1)
    assert Rounding("token")(x)[0, -1] == 0


@pytest.mark.host
def test_a_weight_that_escapes_the_rounding_is_refused():
    weight, x = torch.ones(4, 8), torch.ones(2, 8)
    with (
        RoundedProducts({"q_proj": (weight, Rounding("token"))}),
        pytest.raises(ValueError, match="uses q_proj in einsum"),
    ):
        torch.einsum("tk,nk->tn", x, weight[:2])


@pytest.mark.slow
def test_the_kernels_give_the_perplexity_that_evaluate_predicts(saved, text, tmp_path, capsys):
    source = saved("granitemoe")
    folders = [convert(source, tmp_path / f, f, "--include", "experts") for f in formats.NAMES]
    runpy.run_path(str(EXAMPLE))["main"](str(source), folders, text, 256, WINDOW)
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[-len(folders) :]]
    assert [row[-1] for row in rows] == list(map(str, folders))
    assert all(abs(float(row[1]) / float(row[0]) - 1) < 0.001 for row in rows)
