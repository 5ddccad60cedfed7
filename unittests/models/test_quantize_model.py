"""quantize_model: which layers it replaces, and what its calibration shows to each."""

import numpy as np
import paddle
import pytest
from paddle import nn

import paddle_qgemm as pq
from paddle_qgemm import formats
from paddle_qgemm.calibration import methods
from paddle_qgemm.models import inputs
from support.toy_model import HIDDEN, VOCABULARY, Toy, relative_error

pytestmark = pytest.mark.host


@pytest.fixture
def samples(rng):
    return [paddle.to_tensor(rng.integers(0, VOCABULARY, (2, 100 + i))) for i in range(3)]


def quantized_names(model):
    return [name for name, layer in model.named_sublayers() if isinstance(layer, pq.QuantLinear)]


@pytest.mark.parametrize("format", formats.NAMES)
def test_each_layer_becomes_its_packed_weight(format, samples):
    model, reference = Toy(), Toy()
    prune = "magnitude" if format == "sparse_fp8" else None

    report = pq.quantize_model(model, format, prune=prune)

    assert list(report) == quantized_names(model)
    assert list(report) == [f"layers.{i}.{p}_proj" for i in range(3) for p in ("up", "down")]
    for name, layer in report.items():
        assert (layer.format, layer.method, layer.note) == (format, prune or "rounding", "")
        weight = reference.get_sublayer(name).weight
        wanted = pq.pack_weight(weight.numpy().T, format, prune=prune).dequantize()
        np.testing.assert_array_equal(model.get_sublayer(name).weight.dequantize(), wanted)
        weight.set_value(wanted.T.copy())
    assert relative_error(model(samples[0]), reference(samples[0])) < 0.03  # FP8 activations


def test_patterns_choose_layers_and_formats():
    report = pq.quantize_model(
        Toy(),
        "fp8",
        include=["layers.0", "layers.2", "lm_head"],
        exclude="2.up_proj",
        layer_formats={"down_proj": "w4a8"},
    )
    assert {name: layer.format for name, layer in report.items()} == {
        "layers.0.up_proj": "fp8",
        "layers.0.down_proj": "w4a8",
        "layers.2.down_proj": "w4a8",
        "lm_head": "fp8",
    }


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_half_precision_model_keeps_its_dtype(dtype):
    model = nn.Sequential(nn.Linear(32, 16))
    x = paddle.randn([64, 32])
    wanted = model(x)
    pq.quantize_model(model.to(dtype=dtype), "fp8")
    got = model(x.astype(dtype))
    assert got.dtype == getattr(paddle, dtype)
    assert relative_error(got, wanted) < 0.06


def test_a_layer_with_two_names_stays_one_layer():
    shared = nn.Linear(16, 16)
    model = nn.Sequential(shared, nn.ReLU(), shared)
    assert list(pq.quantize_model(model, "w4a8", calibration=[paddle.randn([64, 16])])) == ["0"]
    assert model[0] is model[2]
    assert isinstance(model[2], pq.QuantLinear)


def test_layers_that_do_more_than_multiply_are_left_with_a_warning():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = nn.Sequential(Doubled(8, 8), nn.utils.weight_norm(nn.Linear(8, 8)), nn.Linear(8, 8))
    with pytest.warns(UserWarning, match="0 has a forward of its own; 1 has forward hooks"):
        pq.quantize_model(model, "fp8")
    assert quantized_names(model) == ["2"]


def test_paddles_own_transformer_is_calibrated_through_both_stacks():
    paddle.seed(0)
    model = nn.Transformer(32, 4, 2, 2, 64)
    sample = paddle.randn([2, 50, 32]), paddle.randn([2, 40, 32])
    model.eval()
    wanted = model(*sample)
    report = pq.quantize_model(model, "w4a8", calibration=[sample])
    assert [layer.method for layer in report.values()] == ["gptq"] * (2 * 6 + 2 * 10)
    assert relative_error(model(*sample), wanted) < 0.15


def calibrate_by_whole_passes(model, samples, format, method):
    """The definition: a block sees what the model makes of the samples, earlier blocks done."""
    for block in model.layers:
        seen = {block.up_proj: [], block.down_proj: []}
        for linear, calls in seen.items():
            linear.register_forward_pre_hook(lambda _, x, to=calls: to.append(x[0].flatten(0, 1)))
        for sample in samples:
            model(sample)
        for key, calls in zip(("up_proj", "down_proj"), seen.values(), strict=True):
            linear = getattr(block, key)
            # Summed in the same order: one rounding that falls the other way changes all after it.
            moments = sum(
                (x * x).sum(axis=0).numpy() if method == "wanda" else x.matmul(x, True).numpy()
                for x in calls
            )
            seen_by_it = methods.Inputs(sum(map(len, calls)), moments)
            outcome = methods.calibrate(linear.weight.numpy().T, format, method, seen_by_it)
            weight = pq.pack_quantized(*outcome.weight.arrays, format)
            setattr(block, key, pq.QuantLinear(weight, linear.bias))


@pytest.mark.parametrize("wiring", ["chain", "skip", "loop", "in_place"])
@pytest.mark.parametrize("prune", [None, "wanda", "sparsegpt"])
def test_calibration_equals_whole_passes_through_the_model(samples, wiring, prune):
    model, reference = Toy(wiring), Toy(wiring)
    format = "sparse_fp8" if prune else "w4a8"

    report = pq.quantize_model(model, format, prune=prune, calibration=iter(samples))

    calibrate_by_whole_passes(reference, samples, format, prune or "gptq")
    for name, layer in report.items():
        assert layer.method == (prune or "gptq")
        got, wanted = (each.get_sublayer(name).weight.dequantize() for each in (model, reference))
        np.testing.assert_array_equal(got, wanted, name)


def test_a_block_runs_a_few_times_however_deep_the_model(samples):
    model = Toy(depth=12)
    pq.quantize_model(model, "w4a8", calibration=[{"ids": ids} for ids in samples])
    assert max(block.calls for block in model.layers) == 2 + 2 * len(samples)


def test_a_block_over_the_memory_budget_takes_several_passes(samples, monkeypatch):
    monkeypatch.setattr(inputs, "_MOMENT_BYTES", 4 * HIDDEN**2)
    model = Toy(depth=1)
    report = pq.quantize_model(model, "w4a8", calibration=samples)
    assert [layer.method for layer in report.values()] == ["gptq", "gptq"]
    assert model.layers[0].calls == 2 + 2 * len(samples)


def test_calibration_neither_trains_the_model_nor_leaves_it_in_eval_mode():
    model = nn.Sequential(nn.BatchNorm1D(16), nn.Dropout(1.0), nn.Linear(16, 8))
    report = pq.quantize_model(model, "w4a8", calibration=[paddle.randn([64, 16]) + 5])
    assert report["2"].method == "gptq"
    assert not model[0]._mean.numpy().any()
    assert model[1].training


class Experts(nn.Layer):
    """Expert 0 gets most rows, 1 gets eight, 2 an empty batch, and 3 is never called."""

    def __init__(self):
        super().__init__()
        self.experts = nn.LayerList([nn.Linear(256, 16) for _ in range(4)])

    def forward(self, x):
        self.experts[2](x[:0])
        return paddle.concat([self.experts[0](x[8:]), self.experts[1](x[:8])])


@pytest.mark.parametrize(
    ("format", "prune", "wanted"),
    [
        ("w4a8", None, ["gptq", "rounding", "rounding", "rounding"]),
        ("sparse_fp8", "sparsegpt", ["sparsegpt", "wanda", "rounding", "rounding"]),
    ],
)
def test_starved_experts_fall_back_and_say_so(rng, format, prune, wanted):
    model, x = Experts(), rng.normal(size=(400, 256)).astype(np.float32)
    x[:, 7] = 0
    with pytest.warns(UserWarning, match="fell short in 4 of 4 layers: experts.0: no calibration"):
        report = pq.quantize_model(model, format, prune=prune, calibration=[paddle.to_tensor(x)])
    assert [layer.method for layer in report.values()] == wanted
    assert "saw 8 rows for 256" in report["experts.1"].note
    assert "saw no row" in report["experts.3"].note
    assert model.experts[3].format == report["experts.3"].format == ("fp8" if prune else format)
    assert paddle.isfinite(model(paddle.to_tensor(x))).all()


def test_a_nan_in_the_last_weight_is_found_before_any_solving(samples, monkeypatch):
    model = Toy()
    weight = model.layers[2].down_proj.weight
    weight.set_value(weight * np.nan)
    monkeypatch.delattr(methods, "calibrate")
    with pytest.raises(ValueError, match=r"2\.down_proj: weight must be finite"):
        pq.quantize_model(model, "w4a8", calibration=samples)


@pytest.mark.parametrize(
    ("spoiled", "message"),
    [("weight", "1.up_proj: weight must be finite"), ("bias", "1.down_proj: calibration must")],
)
def test_after_an_error_the_model_is_as_it_was(samples, spoiled, message):
    model = Toy()
    parameter = getattr(model.layers[1].up_proj, spoiled)
    parameter.set_value(np.full(parameter.shape, np.nan, np.float32))
    layers = model.sublayers()
    with pytest.raises(ValueError, match=message):
        pq.quantize_model(model, "w4a8", calibration=samples)
    assert model.sublayers() == layers
    for layer in layers:
        assert not (
            layer._forward_pre_hooks or layer._forward_post_hooks or "forward" in vars(layer)
        )


@pytest.mark.parametrize(
    ("format", "options", "error", "message"),
    [
        ("int4", {}, ValueError, "format must be one of"),
        ("sparse_fp8", {}, ValueError, "layers.0.up_proj: weight is not 2:4 .* prune='sparsegpt'"),
        ("sparse_fp8", {"prune": "random"}, ValueError, "prune must be one of"),
        ("sparse_fp8", {"prune": "wanda"}, ValueError, "needs calibration"),
        ("fp8", {"prune": "magnitude"}, ValueError, "is for sparse_fp8"),
        ("fp8", {"calibration": [()]}, ValueError, "would go unused"),
        ("fp8", {"exclude": "uproj"}, ValueError, "'uproj' matches no layer"),
        ("fp8", {"exclude": [0]}, TypeError, r"exclude must name layers by strings.* got \[0\]"),
        ("fp8", {"include": None}, TypeError, "include must name layers by strings"),
        ("fp8", {"layer_formats": {0: "w4a8"}}, TypeError, "layer_formats must name layers"),
        ("fp8", {"layer_formats": ["up_proj=w4a8"]}, TypeError, "layer_formats must be a dict"),
        ("fp8", {"exclude": "layers"}, ValueError, "no layer to quantize"),
        ("w4a8", {"calibration": []}, ValueError, "at least one sample"),
        ("w4a8", {"calibration": {"ids": 1}}, TypeError, "must be a list"),
        ("w4a8", {"calibration": ["Some text"]}, TypeError, "got str"),
    ],
)
def test_bad_arguments_are_named(format, options, error, message):
    with pytest.raises(error, match=message):
        pq.quantize_model(Toy(), format, **options)


def test_models_that_cannot_change_in_place_are_refused():
    with pytest.raises(TypeError, match="model must be a paddle"):
        pq.quantize_model({}, "fp8")
    with pytest.raises(ValueError, match="wrap this one"):
        pq.quantize_model(nn.Linear(4, 4), "fp8")
    with pytest.raises(ValueError, match="to_static afterwards"):
        pq.quantize_model(paddle.jit.to_static(Toy()), "fp8")


def test_stacked_experts_are_a_warning_unless_they_are_excluded(recwarn):
    def build():
        model = nn.LayerDict({"o_proj": nn.Linear(16, 16), "experts": nn.Layer()})
        model.experts.gate_up_proj = model.create_parameter([2, 16, 32])
        return model

    pq.quantize_model(build(), "fp8", exclude="experts")
    assert not recwarn
    with pytest.warns(UserWarning, match=r"left as they are: experts\.gate_up_proj"):
        pq.quantize_model(build(), "fp8")


@pytest.mark.parametrize("wrapped", [False, True])
def test_every_use_of_a_shared_layer_is_calibrated_on(monkeypatch, wrapped):
    a, b = nn.Linear(16, 16), nn.Linear(16, 16)
    model = nn.Sequential(*(nn.Sequential(each) if wrapped else each for each in (a, b, a)))
    rows, calibrate = [], methods.calibrate

    def spy(weight, format, method, inputs):
        rows.append(inputs.rows)
        return calibrate(weight, format, method, inputs)

    monkeypatch.setattr(methods, "calibrate", spy)
    pq.quantize_model(model, "w4a8", calibration=[paddle.randn([100, 16])])
    assert rows == [200, 100]


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: (x,), lambda x: {"x": x}])
def test_a_model_that_works_in_place_leaves_the_samples_alone(wrap):
    class InPlace(nn.Layer):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(16, 16)

        def forward(self, x):
            return self.fc(x.scale_(2))

    sample = paddle.randn([100, 16])
    before = sample.numpy().copy()
    pq.quantize_model(InPlace(), "w4a8", calibration=[wrap(sample)])
    np.testing.assert_array_equal(sample.numpy(), before)
