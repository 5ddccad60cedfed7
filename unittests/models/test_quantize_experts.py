"""`quantize_model` on layers of stacked experts."""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.nn import functional

import paddle_qgemm as pq
from paddle_qgemm.models import stacked
from support.toy_model import relative_error

pytestmark = pytest.mark.host

EXPERTS, HIDDEN, INNER = 4, 64, 48


def swiglu(gate, up):
    return functional.silu(gate) * up


class Stacks(nn.Layer):
    def __init__(self, activate, turned):
        super().__init__()
        self.activate, self.turned = activate, turned
        shapes = {"gate_up_proj": (2 * INNER, HIDDEN), "down_proj": (HIDDEN, INNER)}
        for name, shape in shapes.items():
            shape, draw = shape[::-1] if turned else shape, nn.initializer.Normal(std=0.1)
            setattr(self, name, self.create_parameter([EXPERTS, *shape], default_initializer=draw))

    def forward(self, x, ids, weights):
        gate, up = paddle.matmul(x, self.gate_up_proj, False, not self.turned).chunk(2, axis=-1)
        outputs = paddle.matmul(self.activate(gate, up), self.down_proj, False, not self.turned)
        shares = (functional.one_hot(ids, EXPERTS) * weights.unsqueeze(-1)).sum(1)
        return (outputs * shares.T.unsqueeze(-1)).sum(0)


class Mixture(nn.Layer):
    def __init__(self, activate, turned):
        super().__init__()
        self.gate, self.experts = nn.Linear(HIDDEN, EXPERTS), Stacks(activate, turned)

    def forward(self, x):
        logits, ids = self.gate(x).topk(2)
        return self.experts(x, ids, functional.softmax(logits))


def build(activate=swiglu, turned=True, seed=0, depth=1):
    paddle.seed(seed)
    return nn.Sequential(*(Mixture(activate, turned) for _ in range(depth)))


def inputs(seed):
    mixing, rng = np.random.default_rng(0).normal(size=(8, HIDDEN)), np.random.default_rng(seed)
    x = rng.normal(size=(512, 8)) @ mixing / 3 + 0.1 * rng.normal(size=(512, HIDDEN))
    return paddle.to_tensor(x, "float32")


@pytest.mark.parametrize("turned", [True, False])
@pytest.mark.parametrize(
    "activate",
    [
        swiglu,
        lambda gate, up: functional.gelu(gate, approximate=True) * up,
        lambda gate, up: gate * functional.sigmoid(1.702 * gate) * (up + 1),
    ],
)
def test_stacks_become_a_moe_that_is_saved_and_loaded(tmp_path, activate, turned):
    model, fresh, x = build(activate, turned), build(activate, turned, seed=1), inputs(1)
    wanted = model(x)
    report = pq.quantize_model(model, "fp8")
    assert list(report) == ["0.experts.gate_up_proj", "0.experts.down_proj"]
    assert isinstance(model[0].experts, pq.QuantMoE)
    assert relative_error(model(x), wanted) < 0.08
    pq.save_model(model, tmp_path / "saved")
    pq.load_model(fresh, tmp_path / "saved")
    np.testing.assert_array_equal(fresh(x).numpy(), model(x).numpy())


@pytest.mark.parametrize(
    "activate",
    [
        lambda gate, up: functional.silu(up) * gate,
        lambda gate, up: functional.relu(gate) * up,
        lambda gate, up: swiglu(gate.clip(max=10), up.clip(-10, 10)),
    ],
)
def test_experts_that_compute_something_else_are_left(activate):
    model = build(activate)
    with pytest.warns(UserWarning, match="0.experts computes something that QuantMoE does not"):
        report = pq.quantize_model(model, "fp8", include=["gate", "experts"])
    assert list(report) == ["0.gate"]


def test_each_step_of_the_method_lowers_the_error():
    def error(format, **options):
        model, x = build(), inputs(9)
        wanted = model(x)
        pq.quantize_model(model, format, **options)
        return relative_error(model(x), wanted)

    samples = {"calibration": [inputs(seed) for seed in range(4)]}
    for format in "w4a8", "w4a16", "w4a16_g64", "w4a16_g32":
        assert error(format, **samples) < 0.6 * error(format)
    magnitude = error("sparse_fp8", prune="magnitude")
    solved = error("sparse_fp8", prune="sparsegpt", steps=0, **samples)
    assert solved < 0.5 * magnitude
    assert error("sparse_fp8", prune="sparsegpt", steps=50, **samples) < 0.95 * solved


def test_a_failure_puts_the_stacks_back():
    model = build(depth=2)
    first = model[0].experts
    model[1].gate.bias.set_value(paddle.full([EXPERTS], float("inf")))
    with pytest.raises(ValueError, match=r"1\.experts: calibration must give finite inputs"):
        pq.quantize_model(model, "w4a8", calibration=[inputs(1)])
    assert model[0].experts is first


def test_paddleformers_experts_become_a_moe():
    experts = pytest.importorskip("paddleformers.nn.experts")
    sizes = {"num_experts": EXPERTS, "hidden_size": HIDDEN, "intermediate_size": INNER}
    model, x = build(), inputs(1)
    model[0].experts = experts.MoeExperts(type("Config", (), sizes | {"hidden_act": "silu"}))
    wanted = model(x)
    pq.quantize_model(model, "w4a8", calibration=[inputs(2)])
    assert isinstance(model[0].experts, pq.QuantMoE)
    assert relative_error(model(x), wanted) < 0.15


def test_busy_experts_make_up_for_one_another(monkeypatch):
    rng = np.random.default_rng(0)
    kinds = rng.normal(size=(120, HIDDEN))  # more than one expert can fit

    def error():
        model, x = build(), paddle.to_tensor(kinds, "float32")
        wanted = model(x)
        pq.quantize_model(model, "w4a16", calibration=[x] * 32)
        return relative_error(model(x), wanted)

    together = error()
    monkeypatch.setattr(stacked, "schedule", lambda *_: None)
    assert together < 0.95 * error()
