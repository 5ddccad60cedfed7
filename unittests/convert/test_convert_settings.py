"""Each setting is understood, harmless or refused by name, and a layer is judged by its tensors."""

import numpy as np
import pytest
from checkpoints import (
    BF16,
    EXPERTS,
    FP8,
    LAYER,
    assert_same_weights,
    convert,
    normal,
    read,
    refusal,
    rounded,
    write_source,
)
from four_bits import GPTQ, compressed_config, compressed_layer, gptq_layer

from paddle_qgemm.sources import settings

pytestmark = pytest.mark.host

FC = f"{LAYER}.fc"
CT = {"quant_method": "compressed-tensors"}


def source_of(folder, tensors, stated):
    return write_source(folder / "source", tensors, {"quantization_config": stated})


def transform(*locations):
    apply = [{"targets": ["Linear"], "location": place, "inverse": True} for place in locations]
    return CT | {"transform_config": {"config_groups": {"R": {"type": "hadamard", "apply": apply}}}}


@pytest.mark.parametrize("method", settings.METHODS)
def test_an_unknown_setting_is_named_under_every_method(tmp_path, rng, method):
    named = {"quantization": "wint8"} if method == "fastdeploy" else {"quant_method": method}
    source = source_of(tmp_path, {f"{FC}.weight": normal(rng, 8, 8)}, named | {"negated": False})
    line = refusal("convert", source, tmp_path / "out", "--format", "fp8", "--requantize")
    assert "the setting negated is unknown" in line


@pytest.mark.parametrize(
    ("stated", "complaint"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes' is none of"),
        ({"bits": 4, "group_size": 64}, "quant_method"),
        ({"quant_method": "fp8", "weight_scale_semantics": "inverse"}, "the scales divide"),
        ({"quant_method": "fp8", "spinquant_config": {"r4": True}}, "spinquant_config"),
        ({"quant_method": "awq", "version": "GEMV"}, "version 'GEMV'"),
        ({"quant_method": "awq", "backend": "llm-awq"}, "backend 'llm-awq'"),
        ({"quant_method": "auto-round", "data_type": "mx_int"}, "data_type 'mx_int'"),
        (GPTQ | {"dynamic": {"+:.*": {"adapter": {"rank": 8}}}}, "dynamic.+:.*.adapter"),
        (GPTQ | {"dynamic": [1]}, "dynamic must be a JSON object"),
        (CT | {"format": "marlin-24"}, "marlin-24"),
        (CT | {"config_groups": {"g": {"weights": {"book": 1}}}}, "config_groups.g.weights.book"),
        (transform("weight_input", "input"), "location 'input' rotates"),
        ({"quant_algo": "NVFP4", "pre_quant_scale": True}, "scales each input channel"),
        ({"quant_algo": "FP8", "quantized_layers": {"a": {"quant_algo": "Q2"}}}, "a.quant_algo"),
    ],
)
def test_a_setting_that_we_cannot_follow(tmp_path, rng, stated, complaint):
    source = source_of(tmp_path, {f"{FC}.weight": normal(rng, 8, 8)}, stated)
    line = refusal("convert", source, tmp_path / "out", "--format", "fp8", "--requantize")
    assert "config.json" in line and complaint in line


@pytest.mark.parametrize(
    "stated",
    [
        transform("weight_input", "weight_output"),
        GPTQ | {"dynamic": {"-:.*fc": {}, "-:x": False}, "not_set": None},
        {"quantization": "wint4", "is_quantized": False},
        {"quantization": "mix_quant", "kv_cache_quant_type": "int8"},
    ],
)
def test_floats_under_a_harmless_label_are_floats(tmp_path, rng, stated):
    source = source_of(tmp_path, {f"{FC}.weight": (weight := normal(rng, 8, 8))}, stated)
    assert "needs a --format, such as" in refusal("convert", source, tmp_path / "out")
    convert(source, tmp_path / "out", "--format", "fp8")
    assert_same_weights(read(tmp_path / "out")[0], {f"{FC}.weight": rounded(weight, "fp8")})


def test_a_layer_that_cannot_be_read_blocks_no_other(tmp_path, rng):
    tensors, weight = gptq_layer(rng, FC, 32, 128)
    odd = {
        f"{LAYER}.odd.{key}": np.ones((5, 7), np.int32) for key in ("qweight", "qzeros", "scales")
    }
    source = source_of(tmp_path, tensors | odd, GPTQ)
    assert "odd.qweight" in refusal("convert", source, tmp_path / "out")
    convert(source, tmp_path / "out", "--exclude", "odd")
    weights, _, copies = read(tmp_path / "out")
    assert_same_weights(weights, {f"{FC}.weight": weight})
    assert_same_weights(copies, odd)


def test_experts_in_several_formats_share_the_one_that_holds_them_all(tmp_path, rng):
    tensors, weights = {}, []
    for expert, size in enumerate([128, 32, 64]):
        own, weight = compressed_layer(rng, f"{EXPERTS}.{expert}.down_proj", 8, 256, size)
        tensors, weights = tensors | own, [*weights, weight]
    source = source_of(tmp_path, tensors, compressed_config(128, 64, 32))
    assert [w["format"] for w in convert(source, tmp_path / "out")["weights"]] == ["w4a16_g32"]
    name = f"{EXPERTS}.down_proj.weight"
    assert_same_weights(read(tmp_path / "out")[0], {name: np.stack(weights)})

    tensors[f"{EXPERTS}.3.down_proj.weight"] = plain = normal(rng, 8, 256)
    source = write_source(tmp_path / "mixed", tensors)
    assert "unquantized and w4a16_g32" in refusal("convert", source, tmp_path / "again")
    convert(source, tmp_path / "again", "--requantize")
    expected = rounded(np.stack([*weights, plain.astype(np.float32)]), "w8a16")
    assert_same_weights(read(tmp_path / "again")[0], {name: expected})


def test_asymmetric_weights_that_lost_their_zero_points(tmp_path, rng):
    stated = compressed_config(128)
    stated["config_groups"]["group_0"]["weights"]["symmetric"] = False
    source = source_of(tmp_path, compressed_layer(rng, FC, 8, 256, 128)[0], stated)
    assert "weight_zero_point is missing" in refusal("convert", source, tmp_path / "out")


@pytest.mark.parametrize("block", [[96, 96], [1, 128], [64, 128]])
def test_fp8_in_the_blocks_that_the_config_states(tmp_path, rng, block):
    """Blocks of 96 give as many scales here as blocks of 128 would."""
    values = rng.uniform(-448, 448, (192, 192)).astype(FP8)
    scales = rng.uniform(0.5, 2, [-(-192 // size) for size in block]).astype(BF16)
    tensors = {f"{FC}.weight": values, f"{FC}.weight_scale_inv": scales}
    source = source_of(tmp_path, tensors, {"quant_method": "fp8", "weight_block_size": block})
    assert "--requantize" in refusal("convert", source, tmp_path / "out", "--format", "block_fp8")
    convert(source, tmp_path / "out", "--format", "fp8", "--requantize")
    spread = scales.astype(np.float32).repeat(block[0], 0).repeat(block[1], 1)[:192, :192]
    expected = rounded(values.astype(np.float32) * spread, "fp8")
    assert_same_weights(read(tmp_path / "out")[0], {f"{FC}.weight": expected})


def test_vllms_stack_has_a_scale_for_the_gate_and_one_for_up(tmp_path, rng):
    name, values = f"{EXPERTS}.w13_weight", rng.uniform(-9, 9, (3, 200, 64)).astype(FP8)
    scales = rng.uniform(0.5, 2, (3, 2)).astype(np.float32)
    convert(source_of(tmp_path, {name: values, f"{name}_scale": scales}, None), tmp_path / "out")
    expected = values.astype(np.float32) * scales.repeat(100, 1)[..., None]
    assert_same_weights(read(tmp_path / "out")[0], {name: expected})
