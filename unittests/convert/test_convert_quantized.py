"""Sources that are quantized already.

data/compressed_tensors was written by compressed-tensors 0.13.0 (`ModelCompressor.compress_model`
and `update_config`) from seeded random weights; mxfp4 and int4_group32 by 0.21.0.
decompressed_sha256.json holds the digest of what it decompresses from each.
"""

import json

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
    digest,
    format_options,
    moe_model,
    read,
    refusal,
    rounded,
    stacked,
    write_source,
)

from paddle_qgemm import formats
from paddle_qgemm.sources.source import open_source
from support.command import run

pytestmark = [pytest.mark.host, pytest.mark.usefixtures("many_slabs")]

COMPRESSED = DATA / "compressed_tensors"
DIGESTS = json.loads((COMPRESSED / "decompressed_sha256.json").read_text())
Q = f"{LAYER}.self_attn.q_proj.weight"


def block_fp8(rng, name, n, k):
    """A layer as DeepSeek stores it, and the numbers that it stands for."""
    values = rng.uniform(-448, 448, (n, k)).astype(FP8)
    scales = rng.uniform(0.001, 0.01, (-(-n // 128), -(-k // 128))).astype(np.float32)
    weight = values.astype(np.float32) * scales.repeat(128, 0).repeat(128, 1)[:n, :k]
    return {name: values, f"{name}_scale_inv": scales}, weight


def sglang_int4(rng, name, n, k):
    values = rng.integers(-8, 8, (n, k), np.int8)
    scales = rng.normal(0, 0.01, (n, k // 128)).astype(BF16).astype(np.float32)
    scales[-1, -1] = 0.1  # no bfloat16 number, and only in the last slab
    pairs = (values[:, ::2] & 15) | (values[:, 1::2] << 4)
    return {name: pairs, f"{name}_scale_inv": scales}, values * scales.repeat(128, 1)


def quantized_moe(rng, folder, make_expert, inner, quantization):
    tensors, weight = block_fp8(rng, Q, 200, 256)
    dense = {Q: weight}
    shapes = {"gate_proj": (inner, 256), "up_proj": (inner, 256), "down_proj": (256, inner)}
    for expert in range(2):
        tensors[f"{EXPERTS}.{expert}.w1.input_scale"] = np.float32([0.5])
        for projection, shape in shapes.items():
            name = f"{EXPERTS}.{expert}.{projection}.weight"
            own, dense[name] = make_expert(rng, name, *shape)
            tensors |= own
    write_source(folder, tensors, {"hidden_size": 256, "quantization_config": quantization}, 2)
    return {
        Q: dense[Q],
        f"{EXPERTS}.gate_up_proj.weight": stacked(dense, "gate_proj", "up_proj"),
        f"{EXPERTS}.down_proj.weight": stacked(dense, "down_proj"),
    }


@pytest.mark.parametrize(
    ("source", "format"),
    [
        ("fp8_channel", "fp8"),
        ("fp8_static", "fp8"),
        ("fp8_block", "block_fp8"),
        ("two_four_fp8", "sparse_fp8"),
        ("two_four_fp8", "fp8"),
        ("int4_group128", "w4a8"),
        ("int4_channel", "w4a8"),
        ("mxfp4", "mxfp4"),
    ],
)
def test_compressed_tensors_are_repacked_with_no_loss(tmp_path, source, format):
    report = convert(COMPRESSED / source, tmp_path, "--format", format)
    weights, _, copies = read(tmp_path)
    assert digest(weights["q_proj.weight"]) == DIGESTS[source]
    assert [(w["format"], w["error"]) for w in report["weights"]] == [(format, 0)]
    static = {"q_proj.input_scale"} if source == "fp8_static" else set()
    assert copies.keys() == {"lm_head.weight"} | static


def test_unquantized_two_four_needs_no_pruning(tmp_path):
    source = open_source(str(COMPRESSED / "two_four_bf16")).weights
    weight = source["q_proj.weight"].floats(range(1))
    assert digest(weight) == DIGESTS["two_four_bf16"]
    convert(COMPRESSED / "two_four_bf16", tmp_path, "--format", "sparse_fp8")
    assert_same_weights(read(tmp_path)[0], {"q_proj.weight": rounded(weight, "fp8")})


@pytest.mark.parametrize("with_config", [True, False])
@pytest.mark.parametrize(
    ("source", "format"),
    [
        ("int4_group128", "w4a16"),
        ("int4_group64", "w4a16_g64"),
        ("int4_asymmetric", "w4a16"),
        ("int8", "w8a16"),
        ("two_four_fp8", "sparse_fp8"),
        ("fp8_block", "block_fp8"),
    ],
)
def test_the_tensors_alone_show_a_layers_own_format(tmp_path, source, format, with_config):
    (alone := tmp_path / "model.safetensors").symlink_to(COMPRESSED / source / "model.safetensors")
    report = convert(COMPRESSED / source if with_config else alone, tmp_path / "out")
    assert [(w["format"], w["error"]) for w in report["weights"]] == [(format, 0)]
    assert digest(read(tmp_path / "out")[0]["q_proj.weight"]) == DIGESTS[source]


def test_activation_order_is_read_as_floats(tmp_path):
    source = COMPRESSED / "int4_actorder"
    weight = open_source(str(source)).weights["q_proj.weight"].floats(range(1))
    assert digest(weight) == DIGESTS["int4_actorder"]
    assert "activation order" in refusal("convert", source, tmp_path)
    convert(source, tmp_path, "--requantize")
    assert_same_weights(read(tmp_path)[0], {"q_proj.weight": rounded(weight, "w8a16")})


@pytest.mark.parametrize("format", ["w4a8", "fp8", "mxfp4"])
def test_int4_in_groups_of_32_is_requantized_on_request(tmp_path, format):
    source = COMPRESSED / "int4_group32"
    weight = open_source(str(source)).weights["q_proj.weight"].floats(range(1))
    assert digest(weight) == DIGESTS["int4_group32"]
    assert "pass --requantize" in refusal("convert", source, tmp_path, "--format", format)
    report = convert(source, tmp_path, "--format", format, "--requantize")
    assert [w["method"] for w in report["weights"]] == ["requantize"]
    assert_same_weights(read(tmp_path)[0], {"q_proj.weight": rounded(weight, format)})


def test_dense_fp8_is_pruned_only_on_request_and_not_rounded_again(tmp_path):
    source = COMPRESSED / "fp8_channel"
    assert "--prune" in refusal("convert", source, tmp_path / "no", "--format", "sparse_fp8")
    convert(source, tmp_path / "dense", "--format", "fp8")
    convert(source, tmp_path / "sparse", *format_options("sparse_fp8"))
    dense, sparse = (read(tmp_path / name)[0]["q_proj.weight"] for name in ("dense", "sparse"))
    assert ((sparse == dense) | (sparse == 0)).all()
    quads = [np.sort(np.abs(weight).reshape(-1, 4)) for weight in (dense, sparse)]
    np.testing.assert_array_equal(quads[1], quads[0] * [0, 0, 1, 1])


@pytest.mark.parametrize("inner", [256, 192])
def test_block_fp8_is_repacked_with_no_loss(tmp_path, rng, inner):
    quantization = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    expected = quantized_moe(rng, tmp_path / "source", block_fp8, inner, quantization)
    convert(tmp_path / "source", tmp_path / "out", "--format", "block_fp8")
    # Gate and up are each filled to whole blocks with zeros, and down to match.
    gate_up, down = (f"{EXPERTS}.{name}_proj.weight" for name in ("gate_up", "down"))
    zeros = (0, 0), (0, 256 - inner), (0, 0)
    expected[gate_up] = np.pad(expected[gate_up].reshape(4, inner, 256), zeros).reshape(2, 512, 256)
    expected[down] = np.pad(expected[down].swapaxes(1, 2), zeros).swapaxes(1, 2)
    assert_same_weights(read(tmp_path / "out")[0], expected)


@pytest.mark.parametrize("format", ["sparse_fp8", "fp8", "w4a8"])
def test_another_format_is_requantized_only_on_request(tmp_path, rng, format):
    dense = quantized_moe(rng, tmp_path / "source", block_fp8, 192, {"quant_method": "fp8"})
    arguments = tmp_path / "source", tmp_path / "out", *format_options(format)
    assert "--requantize" in refusal("convert", *arguments)
    convert(*arguments, "--requantize")
    expected = {name: rounded(weight, format) for name, weight in dense.items()}
    assert_same_weights(read(tmp_path / "out")[0], expected)


@pytest.mark.parametrize("declared_in", ["config.json", "hf_quant_config.json"])
def test_w4afp8_keeps_both_of_its_formats(tmp_path, rng, declared_in):
    source, dest = tmp_path / "source", tmp_path / "out"
    quantization = {"quant_method": "w4afp8"} if declared_in == "config.json" else None
    expected = quantized_moe(rng, source, sglang_int4, 256, quantization)
    if not quantization:
        (source / declared_in).write_text('{"quantization": {"quant_algo": "MIXED_PRECISION"}}')
    explicit = "--format", "w4a8", "--layer-format", "q_proj=fp8"
    assert "--requantize" in refusal("convert", source, dest, *explicit)
    assert "kept in the source's format" in run("convert", source, dest, "--format", "w4a8").stderr
    weights, entries, copies = read(dest)
    assert_same_weights(weights, expected)
    assert [entry.format for entry in entries.values()] == ["w4a8", "w4a8", "block_fp8"]
    assert copies.keys() == {f"{EXPERTS}.{expert}.w1.input_scale" for expert in range(2)}


def test_stacked_fp8_with_one_scale_for_each_expert(tmp_path, rng):
    name = f"{EXPERTS}.down_proj.weight"
    values, scales = rng.uniform(-9, 9, (3, 130, 40)).astype(FP8), np.float32([1, 0.3, -2])
    source = write_source(tmp_path / "source", {name: values, f"{name}_scale": scales})
    convert(source, tmp_path / "out", "--format", "fp8")
    expected = values.astype(np.float32) * scales[:, None, None]
    assert_same_weights(read(tmp_path / "out")[0], {name: expected})


def test_an_excluded_layer_keeps_its_scales(tmp_path, rng):
    quantized_moe(rng, tmp_path / "source", block_fp8, 128, {"quant_method": "fp8"})
    convert(tmp_path / "source", tmp_path / "out", "--format", "block_fp8", "--exclude", "q_proj")
    copies = read(tmp_path / "out")[2]
    assert (copies[Q].dtype, copies[f"{Q}_scale_inv"].shape) == (FP8, (2, 2))


@pytest.mark.parametrize("format", formats.NAMES)
def test_our_own_format_can_be_sharded_later(tmp_path, rng, format):
    source = write_source(tmp_path / "source", *moe_model(rng, inner=256))
    sharding = "--tensor-parallel", 2
    convert(source, tmp_path / "direct", *format_options(format), *sharding)
    convert(source, tmp_path / "whole", *format_options(format))
    convert(tmp_path / "whole", tmp_path / "later", "--format", format, *sharding)
    for rank in range(2):
        assert_same_weights(read(tmp_path / "later", rank)[0], read(tmp_path / "direct", rank)[0])
    assert "sharded" in refusal("convert", tmp_path / "later", tmp_path / "no", "--format", format)
