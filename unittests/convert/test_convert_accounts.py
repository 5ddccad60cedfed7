"""Every scale is used, and what config.json says is checked against what is found."""

import json

import ml_dtypes
import numpy as np
import pytest
from checkpoints import (
    BF16,
    EXPERTS,
    FP8,
    LAYER,
    assert_same_weights,
    convert,
    moe_model,
    normal,
    read,
    refusal,
    warnings_of,
    write_source,
)
from safetensors.numpy import save_file

import paddle_qgemm as pq

pytestmark = pytest.mark.host

Q, K = (f"{LAYER}.self_attn.{name}_proj" for name in "qk")
TO_FP8 = "--format", "fp8"
ONE = np.float32([1])


def codes(rng, *shape):
    return rng.uniform(-448, 448, shape).astype(FP8)


def powers_of_two(rng, *shape):
    return np.exp2(rng.integers(-12, -4, shape)).astype(np.float32)


@pytest.mark.parametrize(
    ("key", "dtype", "grid"),
    [
        ("weight_scale_inv", np.float32, (2, 3)),
        ("scale", np.float32, (2, 3)),
        ("scale", ml_dtypes.float8_e8m0fnu, (2, 3)),
        ("weight_scale", BF16, (2, 1, 3, 1)),
    ],
)
def test_spellings_of_block_scales(tmp_path, rng, key, dtype, grid):
    values, scales = codes(rng, 256, 384), powers_of_two(rng, 2, 3)
    tensors = {f"{n}.weight": values for n in (Q, K)}
    tensors |= {f"{n}.{key}": scales.astype(dtype).reshape(grid) for n in (Q, K)}
    source = write_source(tmp_path / "source", tensors)
    convert(source, tmp_path / "out", "--format", "block_fp8", "--exclude", "k_proj")
    weight = values.astype(np.float32) * scales.repeat(128, 0).repeat(128, 1)
    assert_same_weights(read(tmp_path / "out")[0], {f"{Q}.weight": weight})
    copied = pq.load(tmp_path / "out").tensors[f"{K}.{key}"]
    np.testing.assert_array_equal(copied.astype("float32").numpy().reshape(2, 3), scales)


@pytest.mark.parametrize(
    "quantization",
    [
        None,
        {"quant_method": "modelopt"},
        {"quant_method": "modelopt", "quant_algo": "FP8"},
        {"quant_algo": "FP8"},
        {"quant_method": "fbgemm_fp8"},
    ],
)
def test_spellings_of_fp8_in_the_config(tmp_path, rng, quantization):
    values = codes(rng, 16, 32)
    tensors = {f"{Q}.weight": values, f"{Q}.weight_scale": ONE / 4, f"{Q}.input_scale": ONE}
    source = write_source(tmp_path / "source", tensors, {"quantization_config": quantization})
    (source / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    convert(source, tmp_path / "out", *TO_FP8)
    assert_same_weights(read(tmp_path / "out")[0], {f"{Q}.weight": values.astype(np.float32) / 4})


@pytest.mark.parametrize(("format", "key"), [("block_fp8", "scale_inv"), ("fp8", "weight_scale")])
def test_quantized_experts_that_lie_as_k_by_n(tmp_path, rng, format, key):
    tensors, expected = {}, {}
    for name, (k, n) in {"gate_up_proj": (384, 512), "down_proj": (256, 384)}.items():
        values, name = codes(rng, 2, k, n), f"{EXPERTS}.{name}"
        spread = scales = powers_of_two(rng, 2, 1, n)
        if format == "block_fp8":
            scales = powers_of_two(rng, 2, k // 128, n // 128)
            spread = scales.repeat(128, 1).repeat(128, 2)
        tensors |= {name: values, f"{name}_{key}": scales}
        expected[name] = (values.astype(np.float32) * spread).swapaxes(1, 2)
    convert(write_source(tmp_path / "source", tensors), tmp_path / "out", "--format", format)
    assert_same_weights(read(tmp_path / "out")[0], expected)


@pytest.mark.parametrize(
    ("dtype", "used", "unused"),
    [
        (BF16, None, "weight_scale_inv"),
        (BF16, None, "scale"),
        (BF16, None, "pre_quant_scale"),
        (FP8, "weight_scale", "weight_scale_2"),
        (FP8, "weight_scale_inv", "weight_scale"),
    ],
)
def test_a_scale_with_no_use_is_refused_by_name(tmp_path, rng, dtype, used, unused):
    tensors = {f"{Q}.weight": codes(rng, 8, 16).astype(dtype), f"{Q}.{unused}": ONE}
    tensors |= {f"{Q}.{used}": ONE} if used else {}
    others = {f"{K}.weight": codes(rng, 8, 16), f"{K}.weight_scale": ONE, f"{K}.k_scale": ONE}
    source = write_source(tmp_path / "source", tensors | others)
    assert f"{Q}.{unused} beside" in refusal("convert", source, tmp_path / "out", *TO_FP8)
    convert(source, tmp_path / "out", *TO_FP8, "--exclude", "q_proj")
    assert read(tmp_path / "out")[2].keys() == {*tensors, f"{K}.k_scale"}


def test_a_scale_with_no_weight_is_refused(tmp_path, rng):
    tensors = {f"{Q}.weight": normal(rng, 8, 16), f"{K}.weight_scale_inv": ONE}
    source = write_source(tmp_path / "source", tensors)
    assert f"{K}.weight is missing" in refusal("convert", source, tmp_path / "out", *TO_FP8)


@pytest.mark.parametrize(
    ("key", "entry"),
    [
        ("modules_to_not_convert", K),
        ("modules_to_not_convert", "k_proj"),
        ("ignore", "re:.*k_pr.j$"),
        ("exclude_modules", "*.self_attn.k*"),
        ("ignored_layers", "model.self_attn.k_proj"),
        (None, None),
    ],
)
def test_what_a_quantized_source_left_alone_stays_so_unless_a_pattern_asks(
    tmp_path, rng, key, entry
):
    tensors = {f"{Q}.weight": codes(rng, 8, 16), f"{Q}.weight_scale": ONE}
    tensors[f"{K}.weight"] = normal(rng, 8, 16)
    quantization = {"quant_method": "fp8"} | ({key: ["lm_head", entry]} if key else {})
    source = write_source(tmp_path / "source", tensors, {"quantization_config": quantization})
    said = warnings_of(source, tmp_path / "kept", *TO_FP8, "--include", "*", "--requantize")
    assert K in said and (key or "left unquantized") in said and "although" not in said
    assert_same_weights(read(tmp_path / "kept")[2], {f"{K}.weight": tensors[f"{K}.weight"]})
    assert not warnings_of(source, tmp_path / "asked", *TO_FP8, "--layer-format", "k_proj=w4a8")
    assert not read(tmp_path / "asked")[2]


def test_a_listed_layer_that_is_quantized_after_all_is_named(tmp_path, rng):
    tensors = {f"{Q}.weight": codes(rng, 8, 16), f"{Q}.weight_scale": ONE}
    config = {"quantization_config": {"quant_method": "fp8", "ignore": ["self_attn"]}}
    said = warnings_of(write_source(tmp_path / "source", tensors, config), tmp_path / "o", *TO_FP8)
    assert f"although ignore in config.json lists it: {Q}" in said


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"hidden_act": "silu", "num_experts": 3, "num_hidden_layers": 1}, []),
        ({"swiglu_limit": 10.0}, []),
        ({"hidden_act": "relu2"}, ["hidden_act is 'relu2'", "will refuse"]),
        ({"hidden_size": 192}, ["hidden_size 192", "norms have 160"]),
    ],
)
def test_what_the_config_calls_for_is_named(tmp_path, rng, config, words):
    tensors, sizes = moe_model(rng)
    said = warnings_of(
        write_source(tmp_path / "s", tensors, sizes | config), tmp_path / "o", *TO_FP8
    )
    assert len(said.splitlines()) == bool(words) and all(word in said for word in words), said


@pytest.mark.parametrize(
    ("dropped", "config", "complaint"),
    [
        (".experts.2.", {"num_local_experts": 3}, "has 2 experts, but"),
        (".experts.2.", {}, "has 2 experts, but its router"),
        (".experts.2.", {"n_routed_experts": 2}, "has 2 experts, but its router"),
        ("nothing", {"moe_num_experts": [2, 2]}, "moe_num_experts [2, 2]"),
        ("nothing", {"num_hidden_layers": 2}, "model.layers.1 is missing"),
        ("nothing", {"text_config": {"num_hidden_layers": 10**15}}, "model.layers.1 is missing"),
    ],
)
def test_missing_parts_are_refused(tmp_path, rng, dropped, config, complaint):
    tensors, sizes = moe_model(rng)
    tensors = {name: tensor for name, tensor in tensors.items() if dropped not in name}
    source = write_source(tmp_path / "source", tensors, sizes | config)
    assert complaint in refusal("convert", source, tmp_path / "out", *TO_FP8)


def test_a_layer_that_has_lost_all_its_experts_is_refused(tmp_path, rng):
    tensors, config = moe_model(rng)
    second = {n.replace(".0.", ".1.", 1): t for n, t in tensors.items() if ".experts." not in n}
    source = write_source(tmp_path / "source", tensors | second, config)
    line = refusal("convert", source, tmp_path / "out", *TO_FP8)
    assert "layers.1.mlp.gate.weight is a router, but its experts are missing" in line


def test_experts_whose_two_ends_do_not_fit_are_refused(tmp_path, rng):
    tensors, config = moe_model(rng)
    tensors[f"{EXPERTS}.2.down_proj.weight"] = normal(rng, 160, 64)
    source = write_source(tmp_path / "source", tensors, config)
    assert "does not go with" in refusal("convert", source, tmp_path / "out", *TO_FP8)


def test_an_adapter_is_not_read_and_hides_no_missing_shard(tmp_path, rng):
    source = write_source(tmp_path / "source", *moe_model(rng), shards=3)
    (source / "model.safetensors.index.json").unlink()
    save_file({"lora_A.weight": normal(rng, 4, 160)}, source / "adapter_model.safetensors")
    assert "adapter_model" in warnings_of(source, tmp_path / "whole", *TO_FP8)
    assert len(read(tmp_path / "whole")[0]) == 6
    save_file({"extra.weight": normal(rng, 4, 160)}, source / "extra.safetensors")
    (source / "model-00003-of-00003.safetensors").unlink()
    assert "00003.safetensors is missing" in refusal("convert", source, tmp_path / "out", *TO_FP8)


def test_an_old_index_beside_a_newer_file_is_a_conflict(tmp_path, rng):
    source = write_source(tmp_path / "source", *moe_model(rng), shards=2)
    save_file({"fc.weight": normal(rng, 4, 160)}, source / "model.safetensors", {"format": "pt"})
    line = refusal("convert", source, tmp_path / "out", *TO_FP8)
    assert "model.safetensors.index.json does not list model.safetensors" in line
    for name, count in {"model.safetensors": 1, "model.safetensors.index.json": 6}.items():
        assert len(convert(source / name, tmp_path / name, *TO_FP8)["weights"]) == count


@pytest.mark.parametrize(
    "spec",
    [
        {"dtype": "F32", "shape": [2], "data_offsets": [4, 12]},
        {"dtype": "F32", "shape": [3], "data_offsets": [0, 8]},
        {"dtype": "F32", "shape": [-1, -2], "data_offsets": [0, 8]},
        {"dtype": "F32", "shape": ["2"], "data_offsets": [0, 8]},
        {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]},
        {"dtype": "F32", "shape": [2]},
        [],
    ],
)
def test_a_header_that_does_not_describe_its_file(tmp_path, spec):
    header, path = json.dumps({"a": spec}).encode(), tmp_path / "model.safetensors"
    path.write_bytes(len(header).to_bytes(8, "little") + header + bytes(8))
    assert "not a safetensors file" in refusal("convert", path, tmp_path / "out", *TO_FP8)


def test_the_scales_of_the_kv_cache_are_kept(tmp_path, rng):
    source = write_source(tmp_path / "source", *moe_model(rng))
    (source / "kv_cache_scale.json").write_text('{"k": [0.02]}')
    assert not warnings_of(source, tmp_path / "out", *TO_FP8)
    assert (tmp_path / "out/kv_cache_scale.json").read_text() == '{"k": [0.02]}'
