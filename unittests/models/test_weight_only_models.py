"""The weight-only formats in whole models, whose activations stay in 16 bits."""

import numpy as np
import paddle
import pytest
from paddle import nn

import paddle_qgemm as pq
from support.layer_cases import mixture, relative_error, routing
from support.numbers import BF16, FP16, FP32
from support.problems import WEIGHT_ONLY
from support.tensors import download, upload

every_format = pytest.mark.parametrize("format", WEIGHT_ONLY)

E, H, INNER = 3, 200, 136
# Rounding the tokens to FP8 would cost 0.027.
LAYER_ERROR = 0.005
BLOCK_ERROR = 0.01  # of two layers, and of gate and up, which multiply each other


class Experts(nn.Layer):
    def __init__(self, rng):
        super().__init__()
        for name, shape in {"gate_up_proj": (E, H, 2 * INNER), "down_proj": (E, INNER, H)}.items():
            self.add_parameter(name, self.create_parameter(shape))
            getattr(self, name).set_value(rng.standard_normal(shape, FP32) / 16)

    def forward(self, x, ids, weights):
        gate, up = paddle.einsum("th,tjhn->tjn", x, self.gate_up_proj[ids]).chunk(2, axis=-1)
        y = paddle.einsum("tji,tjih->tjh", nn.functional.silu(gate) * up, self.down_proj[ids])
        return (y * weights[..., None]).sum(axis=1)


@every_format
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
def test_a_quantized_linear_multiplies_by_its_dequantized_weight(rng, format, dtype):
    model = nn.Sequential(nn.Linear(H, 72, bias_attr=nn.initializer.Normal(std=0.5)))
    weight, bias = download(model[0].weight).T, download(model[0].bias)
    assert pq.quantize_model(model, format)["0"].method == "rounding"
    np.testing.assert_array_equal(
        model[0].weight.dequantize(), pq.pack_weight(weight, format).dequantize()
    )
    x = rng.standard_normal((2, 5, H)).astype(dtype)
    y = download(model(upload(x)))
    assert y.dtype == dtype
    assert relative_error(y, x.astype(float) @ model[0].weight.dequantize().T + bias) < LAYER_ERROR


@pytest.mark.cpu
@every_format
def test_stacked_experts_become_a_block(rng, format):
    model = nn.LayerDict({"experts": Experts(rng)})
    pq.quantize_model(model, format, layer_formats={"down_proj": "w8a16"})
    block, inputs = (
        model.experts,
        (rng.standard_normal((9, H)).astype(BF16), *routing(rng, 9, E, 2)),
    )
    assert (block.gate_up.format, block.down.format) == (format, "w8a16")
    expected = mixture(*inputs, block.gate_up.weight.dequantize(), block.down.weight.dequantize())
    assert relative_error(download(block(*map(upload, inputs))), expected) < BLOCK_ERROR


@pytest.mark.parametrize("format", ["w4a16", "w4a16_g64", "w4a16_g32"])
def test_calibration_lowers_a_layers_error(rng, format):
    mixing = rng.standard_normal((16, H), FP32)  # GPTQ gains where the channels are correlated
    samples, held_out = (upload(rng.standard_normal((n, 16), FP32) @ mixing) for n in (1024, 64))
    linear, errors = nn.Linear(H, 72), {}
    expected = download(linear(held_out))
    for calibration in None, [samples]:
        model = nn.Sequential(linear)
        method = pq.quantize_model(model, format, calibration=calibration)["0"].method
        errors[method] = relative_error(download(model(held_out)), expected)
    assert errors["gptq"] < errors["rounding"] / 2
