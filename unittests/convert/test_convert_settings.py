"""Each setting is understood, harmless or refused by name, and a layer is judged by its tensors."""

import json

import hypothesis
import numpy as np
import pytest
from checkpoints import (
    BF16,
    DATA,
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
from hypothesis import strategies as st

from paddle_qgemm.sources import settings
from paddle_qgemm.storage.files import open_safetensors
from support.command import run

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
        ({"bits": 4, "group_size": 64}, "no quant_method says"),
        ({"quant_method": "auto-round", "rotation_configs": [{"r": 4}]}, "rotates"),
        ({"quantization": {"quant_algo": "NVFP4", "pre_quant_scale": True}}, "scales each input"),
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


def test_modelopts_own_file_is_checked_when_it_is_flat(tmp_path, rng):
    source = source_of(tmp_path, {f"{FC}.weight": normal(rng, 8, 8)}, None)
    (source / "hf_quant_config.json").write_text('{"quant_algo": "NVFP4", "lora_rank": 8}')
    assert "low-rank" in refusal("convert", source, tmp_path / "out", "--format", "fp8")


@pytest.mark.parametrize("size", [32, 64])
def test_int8_in_small_groups_says_that_it_needs_requantize(tmp_path, rng, size):
    values = rng.integers(-127, 128, (8, 256), np.int8)
    scales = rng.uniform(0.5, 2, (8, 256 // size)).astype(BF16)
    stated = compressed_config(size)
    stated["config_groups"]["group_0"]["weights"]["num_bits"] = 8
    source = source_of(tmp_path, {f"{FC}.weight": values, f"{FC}.weight_scale": scales}, stated)
    line = refusal("convert", source, tmp_path / "out")
    assert f"int8 in groups of {size}, which no format holds" in line and "--requantize" in line
    convert(source, tmp_path / "out", "--requantize")
    expected = rounded(values * scales.astype(np.float32).repeat(size, 1), "w8a16")
    assert_same_weights(read(tmp_path / "out")[0], {f"{FC}.weight": expected})


@pytest.mark.parametrize("scales", [(2, 1), (256, 1)], ids=["block_fp8", "fp8"])
@pytest.mark.parametrize("code", [0x7F, 0xFF])
def test_a_nan_among_fp8_that_is_only_repacked(tmp_path, scales, code):
    values = np.ones((256, 128), FP8)
    values.view(np.uint8)[200, 3] = code
    tensors = {f"{FC}.weight": values, f"{FC}.weight_scale": np.ones(scales, np.float32)}
    line = refusal("convert", source_of(tmp_path, tensors, None), tmp_path / "out")
    assert "NaN or Inf at output channel 200, input channel 3" in line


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


def test_a_quantized_head_is_repacked_in_its_own_format(tmp_path, rng):
    tensors, head = gptq_layer(rng, "lm_head", 32, 128, 32)
    source = source_of(tmp_path, tensors | gptq_layer(rng, FC, 32, 128)[0], None)
    assert "--requantize" in refusal("convert", source, tmp_path / "out", "--format", "fp8")
    convert(source, tmp_path / "out", "--format", "w4a8")
    convert(tmp_path / "out", tmp_path / "again")
    weights, entries, copies = read(tmp_path / "again")
    assert [entry.format for entry in entries.values()] == ["w4a16_g32", "w4a8"] and not copies
    np.testing.assert_array_equal(weights["lm_head.weight"], head)


def test_the_advice_to_exclude_an_expert_names_its_stack(tmp_path, rng):
    tensors = {f"{name}.weight": normal(rng, 8, 8) for name in (FC, f"{EXPERTS}.0.w2")}
    source = source_of(tmp_path, tensors | {f"{EXPERTS}.0.w2.scale": np.float32([2])}, None)
    arguments = source, tmp_path / "out", "--format", "fp8"
    advice = refusal("convert", *arguments).split()[-2:]
    assert advice[0] == "--exclude" and len(convert(*arguments, *advice)["weights"]) == 1


@pytest.mark.parametrize(
    ("tensors", "complaint"),
    [
        ({f"{LAYER}.mlp.act.scales": np.ones(8, np.float16)}, "act.scales scales a layer's input"),
        ({"a.weight": np.ones((8, 16), np.int8), "a.weight_scale": np.ones((1, 16))}, "[1, 16]"),
        ({"a.weight": np.ones((8, 16), np.int8), "a.weight_scale": np.ones(8)}, "its bytes mean"),
        ({"a.quant_weight": np.ones((8, 16), np.uint8), "a.weight_scale": np.ones(8)}, "neither"),
        (
            {f"a.{key}": np.ones((8, 64), np.uint8) for key in ("quant_weight", "code_scale")},
            "code book",
        ),
    ],
)
def test_tensors_that_would_be_misread(tmp_path, rng, tensors, complaint):
    source = source_of(tmp_path, gptq_layer(rng, FC, 32, 128)[0] | tensors, None)
    assert complaint in refusal("convert", source, tmp_path / "out", "--requantize")


def test_config_groups_that_name_the_same_layer(tmp_path, rng):
    stated = compressed_config(128, 32)
    for group, targets in zip(stated["config_groups"].values(), ("re:.*", FC), strict=True):
        group["targets"] = [targets]
    tensors, weight = compressed_layer(rng, FC, 8, 256, 32)
    convert(source_of(tmp_path, tensors, stated), tmp_path / "out")
    assert_same_weights(read(tmp_path / "out")[0], {f"{FC}.weight": weight})


@hypothesis.settings(max_examples=60)
@hypothesis.given(
    data=st.data(), name=st.sampled_from(["awq", "gptq_3_bits", "ct_int4", "ct_nvfp4"])
)
def test_a_tensor_of_another_shape_or_type_is_never_a_crash(tmp_path_factory, data, name):
    folder, written = tmp_path_factory.mktemp("changed"), DATA / "written" / name
    found = open_safetensors(written / "model.safetensors")[0]
    tensors = {key: tensor.read() for key, tensor in found.items() if "o_proj" in key}
    key = data.draw(st.sampled_from(sorted(tensors)))
    shape = st.just(tensors[key].shape) | st.lists(st.sampled_from([0, 1, 2, 4, 32]), max_size=4)
    dtype = st.sampled_from([tensors[key].dtype, bool, np.int8, np.uint8, np.int32, BF16, FP8])
    tensors[key] = np.ones(data.draw(shape), data.draw(dtype))
    stated = json.loads((written / "config.json").read_text())["quantization_config"]
    source = source_of(folder, tensors, data.draw(st.sampled_from([stated, None])))
    result = run("convert", source, folder / "out", "--requantize")
    assert result.exit_code == 0 or "o_proj" in result.stderr or "--format" in result.stderr
