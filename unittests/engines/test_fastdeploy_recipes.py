"""Short flags, patterns and FastDeploy's own methods, in whole models."""

import json

import deployment
import model_classes
import paddle
import pytest
import tiny_models
from layer_checks import Expected, check_each, check_forward, layers_of
from tiny_models import convert

pytestmark = [
    pytest.mark.fastdeploy,
    pytest.mark.host,
    pytest.mark.cpu,
    pytest.mark.usefixtures("fastdeploy"),
]


@pytest.fixture
def log(monkeypatch):
    from paddle_qgemm.engines.fastdeploy import loader

    lines = []
    monkeypatch.setattr(loader.logger, "info", lines.append)
    return lambda: [line.removeprefix("qgemm: ") for line in lines if line.startswith("qgemm: ")]


@pytest.mark.parametrize("experts, others", [("w4a8", "fp8"), ("w4a16", "w8a16")])
def test_a_short_flag_gives_four_bits_to_the_routed_experts_alone(tmp_path, log, experts, others):
    source = tiny_models.ernie_moe()
    loaded = deployment.load(source.save(tmp_path / "source"), f"qgemm_{experts}")
    check_forward(loaded, Expected(source, others, exceptions=[(r"\.experts", experts)]))
    assert log() == [
        f"attention in {others} (4)",
        f"dense MLPs in {others} (2)",
        f"routed experts in {experts} (1)",
        f"shared experts in {others} (2)",
    ]


def test_in_a_dense_model_it_gives_them_to_every_layer_but_the_towers(tmp_path, log):
    source = model_classes.qwen2_5_vl()
    check_each(deployment.load(source.save(tmp_path / "a"), "qgemm_w4a8"), Expected(source, "w4a8"))
    assert log() == [
        "layers outside the decoder in floating point (2)",
        "attention in w4a8 (2)",
        "dense MLPs in w4a8 (2)",
    ]


@pytest.mark.parametrize("dense", ["w4a8", "block_fp8"])
def test_a_short_flag_takes_stored_dense_layers_as_they_are(tmp_path, dense):
    source = tiny_models.qwen3_moe()
    options = "--layer-format", "experts=w4a8"
    packed = convert(source.save(tmp_path / "source"), tmp_path / "packed", dense, *options)
    expected = Expected(source, dense, True, [(r"\.experts", "w4a8")])
    check_each(deployment.load(packed, "qgemm_w4a8"), expected)


def test_patterns_mean_what_they_mean_to_the_converter(tmp_path):
    source = tiny_models.qwen3_moe()
    folder = source.save(tmp_path / "source")
    by_pattern = {"layers.1.self_attn": "w4a8", "experts.down_proj": "w8a16"}
    keys = {"quantization": "qgemm_fp8", "layer_formats": by_pattern, "exclude": "0.*.[qkv]_proj"}
    options = [word for item in by_pattern.items() for word in ("--layer-format", "=".join(item))]
    packed = convert(folder, tmp_path / "packed", "fp8", *options, "--exclude", keys["exclude"])
    exceptions = [(r"0\.self_attn\.[qkv]", None), (r"1\.self", "w4a8"), (r"experts.*down", "w8a16")]
    for model in deployment.load(folder, json.dumps(keys)), deployment.load(packed):
        check_forward(model, Expected(source, "fp8", exceptions=exceptions))


def test_image_experts_may_have_a_format_of_their_own(tmp_path, log):
    keys = {"quantization": "qgemm_w4a8", "image_moe_quant_type": "fp8"}
    deployment.load(model_classes.ernie_vl().save(tmp_path / "source"), json.dumps(keys))
    assert {"routed experts in w4a8 (1)", "image experts in fp8 (1)"} < set(log())


@pytest.mark.parametrize("model", ["qwen3_moe", "ernie_moe"])
def test_dense_layers_can_stay_with_fastdeploys_wint8(tmp_path, monkeypatch, log, model):
    from fastdeploy.model_executor.layers.quantization import weight_only

    def quantize(weight, algo, arch):
        seen.append((algo, weight.numpy().T))
        return paddle.zeros([1], "int8"), paddle.zeros([1])

    monkeypatch.setattr(weight_only, "weight_quantize", quantize)
    source, seen = getattr(tiny_models, model)(), []
    keys = {"quantization": "mix_quant", "dense_quant_type": "wint8", "moe_quant_type": "qgemm_fp8"}
    loaded = deployment.load(source.save(tmp_path / "source"), json.dumps(keys))
    check_each(loaded, Expected(source, "fp8"), skip="_proj")
    assert {"attention in wint8 (4)", "routed experts in fp8 (1)"} < set(log())
    assert len(seen) == len(layers_of(loaded, source)) - 1
    assert {algo for algo, _ in seen} == {"weight_only_int8"}
    o_proj = source.tensors[f"{source.root}.layers.1.self_attn.o_proj.weight"]
    assert any(w.shape == o_proj.shape and (w == o_proj).all() for _, w in seen)


@pytest.mark.parametrize("make", [tiny_models.qwen3_moe, model_classes.qwen3_vl_moe])
def test_experts_that_are_not_packed_are_left_to_fastdeploy(tmp_path, make):
    source = make()
    folder = source.save(tmp_path / "source")
    packed = convert(folder, tmp_path / "packed", "fp8", "--exclude", "experts")
    dense_only = json.dumps({"quantization": "qgemm_fp8", "moe_quant_type": None})
    name = f"{source.root}.layers.1.mlp.experts"
    for model in deployment.load(packed), deployment.load(folder, dense_only):
        check_each(model, Expected(source, "fp8"), skip="experts")
        down = layers_of(model, source)[name].down_proj_weight.numpy()
        assert (source.tensors[f"{name}.2.down_proj.weight"] == down[2].T).all()


@pytest.mark.parametrize(
    "keys, message",
    [
        ({"exclude": "qq_proj"}, "the pattern 'qq_proj' matches no layer"),
        ({"exclude": "k_proj"}, "runs q_proj, k_proj, v_proj as one layer"),
        ({"exclude": "experts.down_proj"}, "gate_up would run as fp8 and down as floating point"),
    ],
)
def test_a_pattern_that_cannot_be_followed_is_refused(tmp_path, keys, message):
    folder = tiny_models.qwen3_moe().save(tmp_path / "source")
    with pytest.raises(ValueError, match=message):
        deployment.load(folder, json.dumps({"quantization": "qgemm_fp8", **keys}))


def test_a_layer_of_fastdeploys_that_lacks_a_part_is_refused(tmp_path, monkeypatch):
    stand_in = paddle.zeros([1], "int8"), paddle.zeros([1])
    quantize = "fastdeploy.model_executor.layers.quantization.weight_only.weight_quantize"
    monkeypatch.setattr(quantize, lambda *_, **__: stand_in)
    source = tiny_models.qwen2()
    del source.tensors["model.layers.0.self_attn.k_proj.weight"]
    keys = {"quantization": "qgemm", "dense_quant_type": "wint8"}
    with pytest.raises(ValueError, match="qkv_proj got no weight"):
        deployment.load(source.save(tmp_path / "source"), json.dumps(keys))


def test_fastdeploys_methods_do_not_round_stored_weights_again(tmp_path):
    packed = convert(tiny_models.qwen2().save(tmp_path / "source"), tmp_path / "packed", "fp8")
    with pytest.raises(ValueError, match="is stored in fp8, but --quantization asks for wint8"):
        deployment.load(packed, json.dumps({"quantization": "qgemm", "dense_quant_type": "wint8"}))
