"""GPTQ, and int4 in any size of group.

data/gptq holds one layer of each tiny random Llama that GPTQModel 7.7.0 quantized and saved, and in
autogptq one that AutoGPTQ 0.7.1 packed. dequantized_sha256.json holds the digest of what the same
library reads back from each; AutoRound 0.16.1 read asymmetric, desc_act and eight_bits.
"""

import json

import numpy as np
import paddle
import pytest
from checkpoints import (
    DATA,
    assert_same_weights,
    convert,
    digest,
    read,
    refusal,
    rounded,
    write_source,
)
from four_bits import GPTQ, compressed_config, compressed_layer, gptq_layer
from hypothesis import given, settings
from hypothesis import strategies as st

import paddle_qgemm as pq
from paddle_qgemm.sources.source import open_source

pytestmark = [pytest.mark.host, pytest.mark.usefixtures("many_slabs")]

WRITTEN = DATA / "gptq"
DIGESTS = json.loads((WRITTEN / "dequantized_sha256.json").read_text())
W4A8 = "--format", "w4a8"


def without_config(tmp_path, source):
    (alone := tmp_path / "model.safetensors").symlink_to(WRITTEN / source / "model.safetensors")
    return alone


@pytest.mark.parametrize(
    "source", sorted(DIGESTS.keys() - {"group32", "asymmetric", "desc_act", "eight_bits"})
)
def test_symmetric_gptq_is_repacked_with_no_loss(tmp_path, source):
    report = convert(WRITTEN / source, tmp_path, *W4A8)
    assert digest(read(tmp_path)[0]["k_proj.weight"]) == DIGESTS[source]
    assert [(w["method"], w["error"]) for w in report["weights"]] == [("repack", 0)]
    assert not report["copied"]


def test_gptq_needs_no_config(tmp_path):
    convert(without_config(tmp_path, "v1"), tmp_path / "out", *W4A8)
    assert digest(read(tmp_path / "out")[0]["k_proj.weight"]) == DIGESTS["v1"]


def test_gptq_in_groups_of_32_is_requantized_on_request(tmp_path):
    source = WRITTEN / "group32"
    weight = open_source(str(source)).weights["k_proj.weight"].floats(range(1))
    assert digest(weight) == DIGESTS["group32"]
    line = refusal("convert", source, tmp_path, *W4A8)
    assert "w4a16_g32 already" in line and "--requantize" in line
    convert(source, tmp_path, *W4A8, "--requantize")
    assert_same_weights(read(tmp_path)[0], {"k_proj.weight": rounded(weight, "w4a8")})


@pytest.mark.parametrize(
    ("source", "format"),
    [("v1", "w4a16"), ("asymmetric", "w4a16"), ("group32", "w4a16_g32"), ("eight_bits", "w8a16")],
)
def test_gptq_keeps_its_numbers_and_its_16_bit_activations(tmp_path, source, format):
    assert [w["format"] for w in convert(WRITTEN / source, tmp_path)["weights"]] == [format]
    assert digest(read(tmp_path)[0]["k_proj.weight"]) == DIGESTS[source]


def test_zero_points_need_the_config_that_names_their_form(tmp_path):
    line = refusal("convert", without_config(tmp_path, "asymmetric"), tmp_path / "out")
    assert "which of GPTQ's two forms" in line


def test_gptq_in_activation_order_is_requantized_on_request(tmp_path):
    source = WRITTEN / "desc_act"
    weight = open_source(str(source)).weights["k_proj.weight"].floats(range(1))
    assert digest(weight) == DIGESTS["desc_act"]
    line = refusal("convert", source, tmp_path, *W4A8)
    assert "activation order" in line and "--requantize" in line
    convert(source, tmp_path, *W4A8, "--requantize")
    assert_same_weights(read(tmp_path)[0], {"k_proj.weight": rounded(weight, "w4a8")})


def test_a_zero_point_of_0_is_read_only_as_gptqmodel_writes_it(tmp_path, rng):
    tensors, symmetric = gptq_layer(rng, "fc", 16, 128)
    zeros = np.uint32([3, 0, 1, 9, 0, 15, 8, 0] * 2)
    words = (zeros.reshape(2, 8) << np.arange(0, 32, 4, dtype=np.uint32)).sum(1, np.uint32)
    tensors["fc.qzeros"] = (words - np.uint32(0x11111111)).view(np.int32)[None]
    stated = GPTQ | {"sym": False}
    unsigned = write_source(tmp_path / "unsigned", tensors, {"quantization_config": stated})
    assert "a zero point of 0" in refusal("convert", unsigned, tmp_path / "out")
    stated["meta"] = {"quantizer": ["gptqmodel:7.7.0"]}
    convert(write_source(tmp_path / "s", tensors, {"quantization_config": stated}), tmp_path / "o")
    shift = (8 - zeros.astype(np.float32)) * tensors["fc.scales"][0]
    assert_same_weights(read(tmp_path / "o")[0], {"fc.weight": symmetric + shift[:, None]})


@pytest.mark.parametrize(
    ("config", "changes", "complaint"),
    [
        ({"checkpoint_format": "marlin"}, {}, "checkpoint_format 'marlin'"),
        ({"is_marlin_format": True}, {}, "is_marlin_format"),
        ({"checkpoint_format": "gptq_v2"}, {}, "may name the wrong form"),
        ({"rotation": "hadamard"}, {}, "rotation 'hadamard' rotates"),
        ({"adapter": {"name": "lora"}}, {}, "adds low-rank weights"),
        ({"desc_act": True}, {"g_idx": None}, "no g_idx"),
        ({}, {"theta": np.ones(4, np.float32)}, "no known use for fc.theta"),
        ({"group_size": "many"}, {}, "group_size must be"),
        ({"group_size": 64}, {"g_idx": None}, "2 groups for 256 input channels"),
        ({}, {"g_idx": np.zeros(200, np.int32)}, "fc.g_idx is [200] for 256"),
        ({}, {"g_idx": np.zeros(256, np.int32)}, "2 groups for 256 input channels"),
        ({}, {"qweight": None}, "values are missing"),
        ({}, {"scales": None}, "with scales and qzeros"),
        ({}, {"scales": np.ones((2, 16), np.int32)}, "must be floats"),
        ({}, {"scales": np.full((2, 16), np.nan, np.float16)}, "fc.weight holds NaN"),
        ({}, {"qweight": np.ones((256, 4), np.int32)}, "nor AWQ's"),
    ],
)
def test_bad_gptq(tmp_path, rng, config, changes, complaint):
    tensors = gptq_layer(rng, "fc", 16, 256)[0] | {f"fc.{key}": t for key, t in changes.items()}
    tensors = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    source = write_source(tmp_path / "source", tensors, {"quantization_config": GPTQ | config})
    assert complaint in refusal("convert", source, tmp_path / "out", *W4A8)


def test_an_excluded_gptq_layer_is_copied_as_it_lies(tmp_path, rng):
    kept = gptq_layer(rng, "kept", 16, 256, 32)[0]
    source = write_source(tmp_path / "source", kept | gptq_layer(rng, "fc", 16, 256)[0])
    convert(source, tmp_path / "out", *W4A8, "--exclude", "kept")
    assert_same_weights(read(tmp_path / "out")[2], kept)


@settings(max_examples=25)
@given(
    n=st.integers(1, 40),
    k=st.integers(1, 100),
    size=st.sampled_from([16, 32, 96, 128, 256, 384]),
    is_gptq=st.booleans(),
)
def test_any_groups_are_read_and_whole_blocks_lose_nothing(tmp_path_factory, n, k, size, is_gptq):
    folder, rng = tmp_path_factory.mktemp("groups"), np.random.default_rng([n, k, size])
    tensors, weight = (gptq_layer if is_gptq else compressed_layer)(rng, "fc", 8 * n, 8 * k, size)
    config = GPTQ | {"group_size": size} if is_gptq else compressed_config(size)
    source = write_source(folder / "source", tensors, {"quantization_config": config})
    is_lossless = size % 128 == 0 or size >= 8 * k
    convert(source, folder / "out", *W4A8, *([] if is_lossless else ["--requantize"]))
    expected = weight if is_lossless else rounded(weight, "w4a8")
    assert_same_weights(read(folder / "out")[0], {"fc.weight": expected})


def test_a_number_of_groups_that_two_stated_sizes_give_is_refused(tmp_path, rng):
    tensors = compressed_layer(rng, "fc", 8, 192, 96)[0]
    config = {"quantization_config": compressed_config(96, 128)}
    source = write_source(tmp_path / "source", tensors, config)
    line = refusal("convert", source, tmp_path / "out", *W4A8, "--requantize")
    assert "leaves open the group size: 96 or 128" in line


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_groups_of_32_can_be_calibrated(tmp_path, rng, is_shuffled):
    tensors, weight = compressed_layer(rng, "fc", 16, 128, 32)
    if is_shuffled:
        tensors["fc.weight_g_idx"] = rng.permutation(128).astype(np.int32) // 32
        scales = tensors["fc.weight_scale"].astype(np.float32)
        weight = weight / scales.repeat(32, 1) * scales[:, tensors["fc.weight_g_idx"]]
    source = write_source(tmp_path / "source", tensors)
    model = paddle.nn.LayerDict({"fc": pq.QuantLinear(pq.pack_weight(weight, "fp8"))})
    with pq.record(model, tmp_path / "samples"):
        model.fc(paddle.to_tensor(rng.standard_normal((512, 128), np.float32)))
    arguments = source, tmp_path / "out", *W4A8, "--calibration", tmp_path / "samples"
    assert [w["method"] for w in convert(*arguments)["weights"]] == ["gptq"]
    difference = read(tmp_path / "out")[0]["fc.weight"] - weight
    assert np.linalg.norm(difference) < 0.15 * np.linalg.norm(weight)
