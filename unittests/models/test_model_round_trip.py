"""Whatever save_model writes, load_model takes back, whole."""

from typing import NamedTuple

import numpy as np
import paddle
import pytest
from paddle import nn

import paddle_qgemm as pq
from paddle_qgemm import formats
from paddle_qgemm.storage.formula import ACTIVATIONS
from support.accuracy import assert_same_bits
from support.layer_cases import random_weight, routing
from support.numbers import BF16, FP16, FP32
from support.tensors import download, upload

NAMES = "mlp", "experts", "gate", "w1", "qkv_proj", "lm_head", "norm", "scale", "down_proj", "0"


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def maybe_bias(rng, *shape):
    dtype = pick(rng, [None, FP32, BF16, FP16])
    return None if dtype is None else upload(rng.standard_normal(shape).astype(dtype))


def some_options(rng, **choices):
    choices |= {"promote": [False, True], "batch_invariant": [False, True]}
    choices |= {"max_sms": [None, 17, np.int64(3)]}
    return {key: pick(rng, values) for key, values in choices.items() if rng.random() < 0.6}


class Stacks(nn.Layer):
    def __init__(self, experts, hidden, inner):
        super().__init__()
        self.gate_up_proj = self.create_parameter([experts, hidden, 2 * inner])
        self.down_proj = self.create_parameter([experts, inner, hidden])


class Drawn(NamedTuple):
    layer: nn.Layer
    blank: nn.Layer  # something that must load what is saved of it


def draw_linear(rng, format):
    n, k = (pick(rng, [1, 24, 128, 136]) for _ in range(2))
    bias = maybe_bias(rng, n)
    layer = pq.QuantLinear(random_weight(rng, format, n, k), bias, **some_options(rng))
    blanks = [
        lambda: nn.Linear(k, n, bias_attr=bias is not None),
        lambda: pq.QuantLinear.empty((n, k), pick(rng, formats.NAMES), bias=bias is not None),
        lambda: pq.QuantLinear(random_weight(rng, pick(rng, formats.NAMES), n, k)),
    ]
    return Drawn(layer, pick(rng, blanks)())


def draw_block(rng, format):
    e, h, i = pick(rng, [1, 3]), pick(rng, [24, 128, 136]), pick(rng, [8, 64, 128])
    other = pick(rng, formats.NAMES)
    layer = pq.QuantMoE(
        random_weight(rng, format, e, 2 * i, h),
        random_weight(rng, other, e, h, i),
        gate_up_bias=maybe_bias(rng, e, 2 * i),
        down_bias=maybe_bias(rng, e, h),
        **some_options(
            rng,
            activation=ACTIVATIONS,
            limit=[None, 0.5, 7],
            first_expert=[0, 1],
            total_experts=[4, 64],
        ),
    )
    blanks = [
        lambda: Stacks(e, h, i),
        lambda: pq.QuantMoE.empty((e, h, i), other),
        lambda: pq.QuantMoE(
            random_weight(rng, other, e, 2 * i, h), random_weight(rng, format, e, h, i), limit=3
        ),
    ]
    return Drawn(layer, pick(rng, blanks)())


def draw_plain(rng):
    """A float layer, with buffers of every kind that a model keeps."""
    drawn = Drawn(nn.Linear(8, 8), nn.Linear(8, 8))
    dtype = pick(rng, ["bool", "int8", "int64", "float16", "float64", BF16, "float8_e4m3fn"])
    shape = pick(rng, [(), (0,), (3,), (4, 4), (2, 3, 4)])
    for layer in drawn:
        layer.register_buffer("extra", upload(np.asarray(rng.integers(0, 3, shape)).astype(dtype)))
    return drawn


def draw_model(rng, format, depth=0):
    drawn = Drawn(nn.LayerDict(), nn.LayerDict())
    draws = [draw_linear, draw_block, lambda rng, _: draw_plain(rng), lambda *_: last]
    draws += [] if depth else [lambda *given: draw_model(*given, 1)]
    last = None
    for name in rng.permutation(NAMES)[:4]:
        last = pick(rng, draws if last else draws[:2])(rng, format)
        drawn.layer[str(name)], drawn.blank[str(name)] = last
    return drawn


def assert_same_layer(got, saved, rng):
    if not isinstance(saved, pq.QuantLinear | pq.QuantMoE):
        assert got.state_dict().keys() == saved.state_dict().keys()
        for name, tensor in saved.state_dict(include_sublayers=False).items():
            assert_same_bits(download(got.state_dict()[name]), download(tensor))
        for name, layer in saved._sub_layers.items():
            assert_same_layer(got[name], layer, rng)
        return
    assert got.options == saved.options
    is_block = isinstance(saved, pq.QuantMoE)
    width = (saved.gate_up if is_block else saved).shape[-1]
    inputs = [rng.standard_normal((4, width)).astype(BF16), *routing(rng, 4, 4, 2) * is_block]
    assert_same_bits(*(download(layer(*map(upload, inputs))) for layer in (got, saved)))


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("format", formats.NAMES)
def test_a_random_model_comes_back_whole(rng, tmp_path, format, seed):
    model, blank = draw_model(rng, format)
    pq.save_model(model, tmp_path)
    pq.load_model(blank, tmp_path)
    assert_same_layer(blank, model, rng)


@pytest.mark.parametrize("draw", [draw_linear, draw_block])
def test_a_model_may_be_one_layer(rng, tmp_path, draw):
    layer = draw(rng, "fp8").layer
    shape = getattr(layer, "down", layer).shape
    blank = type(layer).empty(shape, "w4a8")
    pq.save_model(layer, tmp_path)
    pq.load_model(blank, tmp_path)
    assert_same_layer(blank, layer, rng)


def test_a_block_that_is_built_from_saved_weights_holds_the_same_ids(rng, tmp_path):
    saved = pq.QuantMoE(
        random_weight(rng, "fp8", 2, 16, 8), random_weight(rng, "fp8", 2, 8, 8), first_expert=2
    )
    pq.save_model(saved, tmp_path)
    gate_up, down = pq.load(tmp_path).values()
    for block in pq.QuantMoE(gate_up, down), pq.ParallelQuantMoE(gate_up, down, down.shard):
        assert_same_layer(block, saved, rng)
    assert pq.QuantMoE(gate_up, down, first_expert=0).first_expert == 0


def test_a_quantized_layer_is_filled_in_place_and_keeps_the_tuning_that_it_was_given(rng, tmp_path):
    class Doubling(pq.QuantLinear):
        def forward(self, x):
            return super().forward(x) * 2

    saved = pq.QuantLinear(random_weight(rng, "fp8", 8, 16), promote=False)
    own, x = Doubling.empty((8, 16), "fp8", batch_invariant=True), paddle.randn([2, 16])
    pq.save_model(nn.Sequential(saved), tmp_path)
    pq.load_model(nn.Sequential(own), tmp_path)
    assert own.options == {"promote": False, "batch_invariant": True, "max_sms": None}
    np.testing.assert_allclose(own(x).numpy(), 2 * saved(x).numpy(), rtol=0.01)


@pytest.mark.parametrize(
    ("blank", "complaint"),
    [
        (lambda: [nn.Linear(16, 8, bias_attr=False), nn.Linear(8, 8)], r"no place for 0\.bias"),
        (
            lambda: [pq.QuantLinear.empty((8, 32), "fp8"), nn.Linear(8, 8)],
            r"0\.weight is \[32, 8\]",
        ),
        (lambda: [pq.QuantLinear.empty((8, n), "fp8") for n in (16, 8)], "1 is quantized in model"),
        (lambda: [pq.QuantLinear.empty((8, 16), "fp8")], r"no place for 1\.bias and 1 more"),
    ],
)
def test_a_model_that_does_not_fit_is_refused_and_left_alone(rng, tmp_path, blank, complaint):
    first = pq.QuantLinear(random_weight(rng, "fp8", 8, 16), paddle.ones([8]))
    pq.save_model(nn.Sequential(first, nn.Linear(8, 8)), tmp_path)
    model = nn.Sequential(*blank())
    with pytest.raises(ValueError, match=complaint):
        pq.load_model(model, tmp_path)
    assert not model[0].buffers()


def test_stacked_biases_are_never_dropped(rng, tmp_path):
    """One stack alone is not a block, so its experts would go to the model's linear layers."""
    name = "experts.down_proj"
    pq.save(
        {f"{name}.weight": random_weight(rng, "fp8", 2, 8, 8), f"{name}.bias": paddle.ones([2, 8])},
        tmp_path,
    )
    experts = [nn.LayerDict({"down_proj": nn.Linear(8, 8, bias_attr=False)}) for _ in range(2)]
    with pytest.raises(ValueError, match=f"no place for {name}.bias"):
        pq.load_model(nn.LayerDict({"experts": nn.LayerList(experts)}), tmp_path)


def test_a_tensor_that_was_never_initialized_is_not_saved(rng, tmp_path):
    with paddle.LazyGuard():
        lazy = nn.LayerNorm(8)
    with pytest.raises(ValueError, match=r"1\.weight has no value yet"):
        pq.save_model(
            nn.Sequential(pq.QuantLinear(random_weight(rng, "fp8", 8, 8)), lazy), tmp_path
        )
