"""save_model and load_model, with their own checkpoints and with the converter's."""

import json
from dataclasses import make_dataclass
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import paddle
import pytest
from paddle import nn
from safetensors.numpy import save_file

import paddle_qgemm as pq
from paddle_qgemm import formats
from paddle_qgemm.convert.plan import Options
from paddle_qgemm.convert.report import describe_checkpoint
from paddle_qgemm.convert.run import convert
from paddle_qgemm.storage.selection import Selection
from support.tensors import download
from support.toy_model import HIDDEN, Toy

pytestmark = pytest.mark.host

IDS = np.arange(40).reshape(2, 20)


def logits(model):
    return model(paddle.to_tensor(IDS)).numpy()


def pruning_for(format):
    return "magnitude" if format == "sparse_fp8" else None


def converted(tmp_path, tensors, format, exclude=(), **options):
    """Run the converter on a Hugging Face checkpoint of these tensors."""
    source, dest = tmp_path / "source", tmp_path / "converted"
    source.mkdir()
    tensors = {name: np.ascontiguousarray(array) for name, array in tensors.items()}
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    (source / "config.json").write_text(json.dumps({"hidden_size": HIDDEN}))
    selection = Selection(format, exclude=exclude)
    convert(source, dest, Options(selection, pruning_for(format), **options))
    return dest


def as_hugging_face(model):
    turned = {f"{name}.weight" for name, one in model.named_sublayers() if type(one) is nn.Linear}
    state = model.state_dict().items()
    return {name: value.numpy().T if name in turned else value.numpy() for name, value in state}


@pytest.mark.parametrize("format", formats.NAMES)
def test_a_saved_model_comes_back_bit_for_bit(tmp_path, format):
    model, fresh = Toy(seed=1), Toy(seed=2)
    report = pq.quantize_model(model, format, prune=pruning_for(format), exclude="layers.1")
    pq.save_model(model, tmp_path / "saved")
    pq.load_model(fresh, tmp_path / "saved")
    np.testing.assert_array_equal(logits(fresh), logits(model))
    assert set(pq.load(tmp_path / "saved")) == {f"{name}.weight" for name in report}


@pytest.mark.parametrize("format", formats.NAMES)
def test_converting_and_loading_equals_quantizing_the_model(tmp_path, format):
    model, fresh = Toy(seed=1), Toy(seed=2)
    pq.load_model(fresh, converted(tmp_path, as_hugging_face(model), format))
    pq.quantize_model(model, format, prune=pruning_for(format))
    np.testing.assert_array_equal(logits(fresh), logits(model))


@pytest.mark.parametrize("stored", [ml_dtypes.bfloat16, np.float32])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_plain_tensors_take_the_models_dtype(tmp_path, stored, dtype):
    tensors = {name: array.astype(stored) for name, array in as_hugging_face(Toy(seed=1)).items()}
    model = Toy(seed=2).to(dtype=dtype)
    pq.load_model(model, converted(tmp_path, tensors, "fp8"))
    wanted = tensors["lm_head.weight"].astype(dtype).T
    np.testing.assert_array_equal(download(model.lm_head.weight), wanted, strict=True)


def test_tied_weights_and_shared_layers_are_stored_once(tmp_path):
    def build():
        shared, first, second = nn.Linear(16, 16), nn.LayerNorm(16), nn.LayerNorm(16)
        first.weight.set_value(paddle.randn([16]))
        second.weight = first.weight
        return nn.Sequential(shared, first, shared, second)

    model, fresh, x = build(), build(), paddle.randn([4, 16])
    pq.quantize_model(model, "fp8")
    pq.save_model(model, tmp_path / "saved")
    pq.load_model(fresh, tmp_path / "saved")
    checkpoint = pq.load(tmp_path / "saved")
    assert {*checkpoint, *checkpoint.tensors} == {
        "0.weight",
        "0.bias",
        "1.weight",
        "1.bias",
        "3.bias",
    }
    np.testing.assert_array_equal(fresh(x).numpy(), model(x).numpy())


def mixture(width, **sizes):
    """Two experts, with linears of these names and so many times `width` channels."""

    def expert():
        layers = {name: nn.Linear(HIDDEN, n * width, bias_attr=False) for name, n in sizes.items()}
        return nn.LayerDict({**layers, "down_proj": nn.Linear(width, HIDDEN, bias_attr=False)})

    return nn.LayerDict({"experts": nn.LayerList([expert(), expert()])})


@pytest.mark.parametrize("format", formats.NAMES)
@pytest.mark.parametrize("width", [128, 200])
def test_stacked_experts_go_back_to_their_own_layers(tmp_path, format, width):
    model, fresh = (mixture(width, gate_proj=1, up_proj=1) for _ in range(2))
    pq.load_model(fresh, converted(tmp_path, as_hugging_face(model), format))
    for name in pq.quantize_model(model, format, prune=pruning_for(format)):
        got, wanted = (each.get_sublayer(name).weight.dequantize() for each in (fresh, model))
        np.testing.assert_array_equal(got, wanted, name)


@pytest.mark.parametrize("format", ["w4a8", "block_fp8"])
def test_experts_fill_paddles_fused_layers_gate_first(tmp_path, format):
    tensors = as_hugging_face(mixture(128, w1=1, w3=1))
    fused = mixture(128, up_gate_proj=2)
    pq.load_model(fused, converted(tmp_path, tensors, format))
    gate_up = np.concatenate([tensors["experts.1.w1.weight"], tensors["experts.1.w3.weight"]])
    got = fused.experts[1].up_gate_proj.weight.dequantize()
    np.testing.assert_array_equal(got, pq.pack_weight(gate_up, format).dequantize())


def test_block_scales_are_never_cut_or_joined_inside_a_block(tmp_path):
    padded = converted(tmp_path, as_hugging_face(mixture(200, w1=1, w3=1)), "block_fp8")
    with pytest.raises(ValueError, match="another format"):
        pq.load_model(mixture(200, up_gate_proj=2), padded)

    fused = mixture(200, up_gate_proj=2)
    pq.quantize_model(fused, "block_fp8")
    pq.save_model(fused, tmp_path / "fused")
    with pytest.raises(ValueError, match="another format"):
        pq.load_model(mixture(200, gate_proj=1, up_proj=1), tmp_path / "fused")


def test_a_moe_layer_is_saved_under_the_converters_names(tmp_path, rng):
    gate_up = pq.pack_weight(rng.normal(size=(2, 256, HIDDEN)), "w4a8")
    down = pq.pack_weight(rng.normal(size=(2, HIDDEN, 128)), "fp8")
    pq.save_model(nn.LayerDict({"experts": pq.QuantMoE(gate_up, down)}), tmp_path / "saved")
    checkpoint = pq.load(tmp_path / "saved")
    assert not checkpoint.tensors
    for name, weight in {"gate_up_proj": gate_up, "down_proj": down}.items():
        got = checkpoint[f"experts.{name}.weight"]
        np.testing.assert_array_equal(got.dequantize(), weight.dequantize())


def quant_moe(rng, inner=128, biased=False, **options):
    gate_up = pq.pack_weight(rng.normal(size=(2, 2 * inner, HIDDEN)), "w4a8")
    down = pq.pack_weight(rng.normal(size=(2, HIDDEN, inner)), "fp8")
    if biased:
        for name, n in {"gate_up_bias": 2 * inner, "down_bias": HIDDEN}.items():
            options[name] = paddle.to_tensor(rng.normal(size=(2, n)), "float32")
    return nn.LayerDict({"experts": pq.QuantMoE(gate_up, down, **options)})


@pytest.mark.parametrize("reconverted", [False, True])
def test_a_moe_comes_back_with_its_biases_and_options(tmp_path, rng, reconverted):
    options = {"activation": "swiglu_oai", "limit": 7, "first_expert": 1, "total_experts": 4}
    model, fresh = quant_moe(rng, biased=True, **options), quant_moe(rng, max_sms=9)
    pq.save_model(model, folder := tmp_path / "saved")
    assert set(pq.load(folder).tensors) == {"experts.gate_up_proj.bias", "experts.down_proj.bias"}
    if reconverted:
        convert(folder, folder := tmp_path / "again", Options(Selection("w4a8")))
    pq.load_model(fresh, folder)
    inputs = paddle.randn([9, HIDDEN]), paddle.randint(0, 4, [9, 2]), paddle.rand([9, 2])
    np.testing.assert_array_equal(fresh.experts(*inputs).numpy(), model.experts(*inputs).numpy())
    assert fresh.experts.max_sms == 9


@pytest.mark.parametrize(
    ("saved", "fresh", "message"),
    [
        ({}, {"inner": 256}, r"down of experts is \[2, 48, 256\] in model"),
        ({}, {"biased": True}, "lacks experts.gate_up_proj.bias"),
        ({"biased": True}, None, "has stacked biases, which only a QuantMoE"),
        ({"limit": 7}, None, "has limit=7.0, which only a QuantMoE"),
        ({"activation": "geglu_tanh"}, None, "has activation='geglu_tanh', which only"),
    ],
)
def test_a_moe_that_would_change_is_refused(tmp_path, rng, saved, fresh, message):
    pq.save_model(quant_moe(rng, **saved), tmp_path / "saved")
    with pytest.raises(ValueError, match=message):
        pq.load_model(Toy() if fresh is None else quant_moe(rng, **fresh), tmp_path / "saved")


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("layers.2.norm.bias", None, "lacks layers.2.norm.bias of model"),
        ("layers.2.up_proj.weight", None, "lacks layers.2.up_proj.weight of model"),
        ("layers.2.norm.bias", (7,), r"norm.bias is \[48\] in model, but the checkpoint gives \[7"),
        ("layers.2.up_proj.weight", (8, HIDDEN), r"up_proj.weight is \[48, 136\] in model"),
        (
            "layers.3.up_proj.weight",
            (8, HIDDEN),
            "layers.3.up_proj.weight packed, but model has no",
        ),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(tmp_path, name, shape, message):
    tensors = as_hugging_face(Toy(seed=1))
    if shape:
        tensors[name] = np.ones(shape, np.float32)
    else:
        del tensors[name]
    dest, model = converted(tmp_path, tensors, "fp8"), Toy(seed=2)
    with pytest.raises(ValueError, match=message):
        pq.load_model(model, dest)
    np.testing.assert_array_equal(logits(model), logits(Toy(seed=2)))


@pytest.mark.parametrize("name", ["layers.1.up_proj.weight", "lm_head.weight"])
def test_a_quantized_weight_that_was_left_unpacked_is_not_cast_without_its_scale(tmp_path, name):
    tensors = as_hugging_face(Toy(seed=1))
    tensors[name], tensors[f"{name}_scale"] = formats.get("fp8").quantize(tensors[name])
    dest, model = converted(tmp_path, tensors, "fp8", exclude=name), Toy(seed=2)
    with pytest.raises(ValueError, match=f"{name} is float8_e4m3fn in the checkpoint"):
        pq.load_model(model, dest)
    np.testing.assert_array_equal(logits(model), logits(Toy(seed=2)))


def test_codes_that_were_left_unpacked_as_floats_are_not_taken_without_their_scale(tmp_path):
    tensors = as_hugging_face(Toy()) | {"lm_head.weight_scale": np.ones(1, np.float32)}
    with pytest.raises(ValueError, match=r"lm_head\.weight has lm_head\.weight_scale beside it"):
        pq.load_model(Toy(), converted(tmp_path, tensors, "fp8"))


class Aliased(nn.Layer):
    """Calls its layers through something that Paddle does not register."""

    def __init__(self, holder):
        super().__init__()
        a, b = self.a, self.b = nn.Linear(16, 16), nn.Linear(16, 16)
        self.steps = {
            "list": [a, b],
            "tuple": (a, b),
            "dict": {0: a, 1: b},
            "nested": [{0: a, 1: b}, None],
            "closure": [lambda x: a(x), b],
            "weight": [lambda x, weight=a.weight: x @ weight, b],
        }[holder]

    def forward(self, x):
        steps = self.steps[0] if self.steps[1] is None else self.steps
        return steps[1](steps[0](x))


@pytest.mark.parametrize("holder", ["list", "tuple", "dict", "nested", "closure", "weight"])
def test_an_alias_uses_the_packed_weight_or_fails(tmp_path, holder):
    model, fresh, x = Aliased(holder), Aliased(holder), paddle.randn([4, 16])
    pq.quantize_model(model, "fp8")
    pq.save_model(model, tmp_path / "saved")
    pq.load_model(fresh, tmp_path / "saved")
    if holder in ("closure", "weight"):
        with pytest.raises(
            RuntimeError, match="replaced a" if holder == "closure" else "no memory"
        ):
            fresh(x)
    else:
        for each in (model, fresh):
            np.testing.assert_array_equal(each(x).numpy(), model.b(model.a(x)).numpy())


@pytest.mark.parametrize("tied", ["norm", "up_proj", "up_proj, left out"])
def test_an_untied_checkpoint_does_not_go_into_a_tied_model(tmp_path, rng, tied):
    tensors = as_hugging_face(Toy(seed=1))
    tensors["layers.1.norm.weight"] = rng.standard_normal(HIDDEN, np.float32)
    model = Toy(seed=2)
    if tied == "norm":
        model.layers[1].norm.weight = model.layers[0].norm.weight
    else:
        model.layers[1].up_proj = model.layers[0].up_proj
    dest = converted(tmp_path, tensors, "fp8", exclude=["layers.1"] if "left" in tied else ())
    before = logits(model)
    with pytest.raises(ValueError, match=r"model ties layers\.\d.*differ in the checkpoint"):
        pq.load_model(model, dest)
    np.testing.assert_array_equal(logits(model), before)


def test_a_lazy_model_is_filled_without_its_float_weights(tmp_path):
    model = Toy(seed=1)
    with paddle.LazyGuard():
        lazy = Toy(seed=2)
    floats = [block.up_proj.weight for block in lazy.layers]
    pq.load_model(lazy, converted(tmp_path, as_hugging_face(model), "fp8"))
    assert not any(weight._is_initialized() for weight in floats)
    for parameter in lazy.parameters():
        parameter.initialize()
    pq.quantize_model(model, "fp8")
    np.testing.assert_array_equal(logits(lazy), logits(model))


@pytest.mark.parametrize("exclude", [(), ("w1", "w3"), ("w1",)])
def test_gate_and_up_are_joined_with_their_biases_if_they_are_of_one_kind(tmp_path, rng, exclude):
    shapes = {"w1": (128, HIDDEN), "w3": (128, HIDDEN), "w2": (HIDDEN, 128)}
    tensors = {f"{n}.weight": rng.standard_normal(s, np.float32) for n, s in shapes.items()}
    tensors |= {f"{n}.bias": rng.standard_normal(s[0], np.float32) for n, s in shapes.items()}
    model = nn.LayerDict({"up_gate_proj": nn.Linear(HIDDEN, 256), "w2": nn.Linear(128, HIDDEN)})
    dest = converted(tmp_path, tensors, "block_fp8", exclude)
    if len(exclude) == 1:
        with pytest.raises(ValueError, match="be in one format"):
            pq.load_model(model, dest)
        return
    pq.load_model(model, dest)
    weight, bias = (
        np.concatenate([tensors[f"{n}.{key}"] for n in ("w1", "w3")]) for key in ("weight", "bias")
    )
    fused = model.up_gate_proj
    got = fused.weight.numpy().T if exclude else fused.weight.dequantize()
    np.testing.assert_array_equal(
        got, weight if exclude else pq.pack_weight(weight, "block_fp8").dequantize()
    )
    np.testing.assert_array_equal(fused.bias.numpy(), bias)


def test_q_k_and_v_are_not_joined_in_an_unknown_order(tmp_path, rng):
    tensors = {f"{n}_proj.weight": rng.standard_normal((16, HIDDEN), np.float32) for n in "qkv"}
    model = nn.LayerDict({"qkv_proj": nn.Linear(HIDDEN, 48, bias_attr=False)})
    with pytest.raises(ValueError, match="order in which qkv_proj fuses them is unknown"):
        pq.load_model(model, converted(tmp_path, tensors, "fp8"))


def test_experts_of_two_widths_go_back_to_their_own_layers(tmp_path):
    def build():
        lists = (mixture(width, gate_proj=1, up_proj=1).experts for width in (128, 64))
        return nn.LayerDict({"experts": nn.LayerList([e for experts in lists for e in experts])})

    model, fresh = build(), build()
    pq.load_model(fresh, converted(tmp_path, as_hugging_face(model), "w4a8"))
    for name in pq.quantize_model(model, "w4a8"):
        got, wanted = (each.get_sublayer(name).weight.dequantize() for each in (fresh, model))
        np.testing.assert_array_equal(got, wanted, name)


def test_the_config_and_the_methods_are_saved_with_a_model(tmp_path):
    model = Toy()
    model.config = {"hidden_size": HIDDEN}
    pq.quantize_model(model, "w4a8", calibration=[paddle.arange(200).reshape([1, -1])] * 2)
    pq.save_model(model, tmp_path / "saved")
    assert json.loads((tmp_path / "saved" / "config.json").read_text()) == model.config
    assert {w["method"] for w in describe_checkpoint(tmp_path / "saved")["weights"]} == {"gptq"}
    model.config = make_dataclass("Config", ["text"])(SimpleNamespace(hidden_size=8))
    pq.save_model(model, tmp_path / "saved", force=True)
    saved = json.loads((tmp_path / "saved" / "config.json").read_text())
    assert saved == {"text": {"hidden_size": 8}}
    model.config = {"dtype": object()}
    with pytest.raises(ValueError, match="config=False"):
        pq.save_model(model, tmp_path / "other")
    pq.save_model(model, tmp_path / "other", config=False)
    assert not (tmp_path / "other" / "config.json").exists()


@pytest.mark.parametrize("scale", ["0.input_scale", "attention.k_scale"])
def test_a_static_scale_of_activations_needs_no_place(tmp_path, scale):
    tensors = {
        "0.weight": np.ones((8, HIDDEN), np.float32),
        scale: np.ones(1, np.float32),
    }
    model = nn.Sequential(nn.Linear(HIDDEN, 8, bias_attr=False))
    pq.load_model(model, converted(tmp_path, tensors, "fp8"))
    np.testing.assert_allclose(model(paddle.ones([1, HIDDEN])).numpy(), HIDDEN, rtol=0.01)


def test_a_plain_tensor_with_no_place_is_an_error_unless_it_is_excluded(tmp_path):
    tensors = as_hugging_face(Toy()) | {"rotary.inv_freq": np.ones(4, np.float32)}
    model, folder = Toy(), converted(tmp_path, tensors, "fp8")
    with pytest.raises(ValueError, match=r"no place for rotary\.inv_freq"):
        pq.load_model(model, folder)
    assert not any(isinstance(layer, pq.QuantLinear) for layer in model.sublayers())
    pq.load_model(model, folder, exclude="inv_freq")
    assert any(isinstance(layer, pq.QuantLinear) for layer in model.sublayers())


def test_calls_in_the_wrong_order_and_sharded_checkpoints_are_refused(tmp_path):
    model = Toy()
    sharded = converted(tmp_path, as_hugging_face(model), "fp8", tensor_parallel=2)
    with pytest.raises(ValueError, match="cut for 2 ranks"):
        pq.load_model(model, sharded)
    with pytest.raises(ValueError, match="call quantize_model first"):
        pq.save_model(model, tmp_path / "saved")
