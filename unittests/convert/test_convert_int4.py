"""GPTQ, and int4 in any size of group.

data/gptq holds one layer of each tiny random Llama that GPTQModel 7.7.0 quantized and saved, and in
autogptq one that AutoGPTQ 0.7.1 packed. dequantized_sha256.json holds the digest of what the same
library reads back from each.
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
from paddle_qgemm.convert import slabs
from paddle_qgemm.sources.source import open_source

pytestmark = pytest.mark.host

WRITTEN = DATA / "gptq"
DIGESTS = json.loads((WRITTEN / "dequantized_sha256.json").read_text())
W4A8 = "--format", "w4a8"


@pytest.fixture(autouse=True)
def many_slabs(monkeypatch):
    monkeypatch.setattr(slabs, "SLAB_WEIGHTS", 1)


def without_config(tmp_path, source):
    (alone := tmp_path / "model.safetensors").symlink_to(WRITTEN / source / "model.safetensors")
    return alone


@pytest.mark.parametrize("source", sorted(DIGESTS.keys() - {"group32"}))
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
    assert "int4 in groups of 32" in line and "--requantize" in line
    convert(source, tmp_path, *W4A8, "--requantize")
    assert_same_weights(read(tmp_path)[0], {"k_proj.weight": rounded(weight, "w4a8")})


@pytest.mark.parametrize("with_config", [True, False])
@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("asymmetric", ["zero points", "quantized symmetrically"]),
        ("desc_act", ["k_proj.g_idx", "activation order", "desc_act=False"]),
        ("eight_bits", ["bits", " 8", "one in 4 bits"]),
    ],
)
def test_gptq_that_fits_no_format(tmp_path, source, words, with_config):
    path = WRITTEN / source if with_config else without_config(tmp_path, source)
    line = refusal("convert", path, tmp_path / "out", *W4A8, "--requantize")
    assert all(word in line for word in [*words, "convert the unquantized model"]), line
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("config", "changes", "complaint"),
    [
        ({"checkpoint_format": "marlin"}, {}, "checkpoint_format 'marlin'"),
        ({"is_marlin_format": True}, {}, "checkpoint_format 'marlin'"),
        ({"checkpoint_format": "gptq_v2"}, {}, "fc.qzeros: asymmetric"),
        ({"rotation": "hadamard"}, {}, "need their rotation"),
        ({"adapter": {"name": "lora"}}, {}, "need their adapter"),
        ({"group_size": "many"}, {}, "group_size must be"),
        ({"group_size": 64}, {"g_idx": None}, "2 groups for 256 input channels"),
        ({}, {"g_idx": np.zeros(200, np.int32)}, "fc.g_idx is [200] for 256"),
        ({}, {"g_idx": np.zeros(256, np.int32)}, "2 groups for 256 input channels"),
        ({}, {"qweight": None}, "values are missing"),
        ({}, {"scales": None}, "with scales and qzeros"),
        ({}, {"scales": np.ones((2, 16), np.int32)}, "must be floats"),
        ({}, {"scales": np.full((2, 16), np.nan, np.float16)}, "fc.weight holds NaN"),
        ({}, {"qweight": np.ones((256, 2), np.int32)}, "AWQ"),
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


def test_groups_of_32_can_be_calibrated(tmp_path, rng):
    tensors, weight = compressed_layer(rng, "fc", 16, 128, 32)
    source = write_source(tmp_path / "source", tensors)
    model = paddle.nn.LayerDict({"fc": pq.QuantLinear(pq.pack_weight(weight, "fp8"))})
    with pq.record(model, tmp_path / "samples"):
        model.fc(paddle.to_tensor(rng.standard_normal((512, 128), np.float32)))
    arguments = source, tmp_path / "out", *W4A8, "--calibration", tmp_path / "samples"
    assert "--requantize" in refusal("convert", *arguments)
    assert [w["method"] for w in convert(*arguments, "--requantize")["weights"]] == ["gptq"]
    difference = read(tmp_path / "out")[0]["fc.weight"] - weight
    assert np.linalg.norm(difference) < 0.15 * np.linalg.norm(weight)
