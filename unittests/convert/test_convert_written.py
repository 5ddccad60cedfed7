"""Tiny mixtures that other libraries wrote, against what each library itself reads from them.

data/written/write.py made them. Paddle writes FastDeploy's weights as the tests run.
"""

import json
import shutil

import ml_dtypes
import numpy as np
import paddle
import pytest
from checkpoints import (
    DATA,
    EXPERTS,
    FP8,
    assert_same_weights,
    convert,
    digest,
    moe_model,
    read,
    reassemble,
    refusal,
    rounded,
    stacked,
    write_source,
)
from paddle.nn.quant import weight_quantize

import paddle_qgemm as pq
from paddle_qgemm.sources.source import open_source
from paddle_qgemm.storage import files

pytestmark = [pytest.mark.host, pytest.mark.usefixtures("many_slabs")]

WRITTEN = DATA / "written"
# The formats of attention and of the experts' down projection.
OWN_FORMATS = {
    "awq": ("w4a16", "w4a16_g64"),
    "gptq_mixed": ("w8a16", "w4a16"),
    "gptq_zero_points": ("w8a16", "w4a16_g32"),
    "gptq_3_bits": ("w4a16", "w4a16_g32"),
    "autoround": ("w4a16_g32", "w4a16_g64"),
    "autoround_gptq": ("w4a16", "w4a16_g32"),
    "autoround_awq": ("w4a16", "w4a16_g32"),
    "autoround_nvfp4": ("nvfp4", "nvfp4"),
    "autoround_mxfp4": ("mxfp4", "mxfp4"),
    "ct_int4": ("w8a16", "w4a16_g32"),
    "ct_zero_points": ("w8a16", "w4a16_g64"),
    "ct_fp8_activations": ("w8a16", "w4a8"),
    "ct_nvfp4": ("nvfp4", "nvfp4"),
    "modelopt_nvfp4": ("nvfp4", "nvfp4"),
}


def assert_read_back(name, matrices):
    """compressed-tensors and AutoRound give FP4 and MXFP8 in bfloat16; all else is float32."""
    expected = json.loads((WRITTEN / name / "read_back.json").read_text())
    assert matrices.keys() == expected.keys()
    for layer, (dtype, wanted) in expected.items():
        as_read = matrices[layer].astype({"bfloat16": ml_dtypes.bfloat16}.get(dtype, dtype))
        assert digest(as_read.astype(np.float32, order="C")).startswith(wanted), layer


def under_source_names(weights, entries):
    matrices = {}
    for name, weight in weights.items():
        sources = entries[name].sources
        matrices |= zip(sources, weight.reshape(len(sources), -1, weight.shape[-1]), strict=True)
    return matrices


@pytest.mark.parametrize("name", OWN_FORMATS)
def test_each_layer_is_repacked_as_its_writer_reads_it(tmp_path, name):
    report = convert(WRITTEN / name, tmp_path / "whole")
    weights, entries, copies = read(tmp_path / "whole")
    assert_read_back(name, under_source_names(weights, entries))
    assert {(w["method"], w["error"]) for w in report["weights"]} == {("repack", 0)}
    formats = {name.split(".")[-2]: entry.format for name, entry in entries.items()}
    assert (formats["o_proj"], formats["down_proj"]) == OWN_FORMATS[name]
    assert all(copy.endswith((".weight", ".input_scale", ".input_global_scale")) for copy in copies)

    for option in ("--tensor-parallel", "--expert-parallel"):
        convert(WRITTEN / name, tmp_path / option, option, 2)
        assert_same_weights(reassemble(tmp_path / option, 2), weights)
        shards = [entry.shard for entry in read(tmp_path / option, 1)[1].values()]
        assert not any(shard.is_whole() for shard in shards if len(shard.full_shape) == 3)


@pytest.mark.parametrize("name", ["awq", "gptq_zero_points", "modelopt_nvfp4"])
def test_the_experts_run_as_they_are_loaded(tmp_path, rng, name):
    convert(WRITTEN / name, tmp_path)
    loaded, weights = pq.load(tmp_path), read(tmp_path)[0]
    down, gate_up = sorted(key for key in weights if ".experts." in key)
    x = rng.standard_normal((4, weights[down].shape[1])).astype(ml_dtypes.bfloat16).astype("f")
    routing = paddle.ones([4, 1], "int32"), paddle.ones([4, 1])
    y = pq.QuantMoE(loaded[gate_up], loaded[down])(paddle.to_tensor(x), *routing).numpy()
    gate, up = np.split(x @ weights[gate_up][1].T, 2, axis=1)
    expected = (gate / (1 + np.exp(-gate)) * up) @ weights[down][1].T
    assert np.linalg.norm(y - expected) < 0.01 * np.linalg.norm(expected)


@pytest.mark.parametrize("name", ["ct_zero_points", "ct_nvfp4", "modelopt_nvfp4"])
def test_experts_that_come_stacked(tmp_path, name):
    listed = files.open_safetensors(WRITTEN / name / "model.safetensors")[0]
    tensors = {
        key.replace("experts.0.", "experts."): np.stack(
            [tensor.read(), listed[key.replace("experts.0.", "experts.1.")].read()]
        )
        for key, tensor in listed.items()
        if "experts.0." in key
    }
    config = json.loads((WRITTEN / name / "config.json").read_text())
    convert(write_source(tmp_path / "source", tensors, config), tmp_path / "stacked")
    convert(WRITTEN / name, tmp_path / "listed", "--include", "experts")
    assert_same_weights(read(tmp_path / "stacked")[0], read(tmp_path / "listed")[0])


@pytest.mark.parametrize(("limit", "size"), [("_SEEK_BYTES", 0), ("_CHUNK_BYTES", 3000)])
@pytest.mark.parametrize("name", ["awq", "gptq_mixed"])
def test_columns_are_the_same_when_read_as_a_large_layers_are(
    tmp_path, monkeypatch, name, limit, size
):
    monkeypatch.setattr(files, limit, size)
    convert(WRITTEN / name, tmp_path)
    assert_read_back(name, under_source_names(*read(tmp_path)[:2]))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("autoround", {"backend": "auto_round:exllamav2"}),
        ("autoround_gptq", {"backend": "auto_round:gptq:exllamav2"}),
        ("gptq_zero_points", {"backend": "auto_round:gptq:exllamav2"}),
        ("autoround_awq", {"backend": "auto_round:awq"}),
    ],
)
def test_autorounds_early_configs_name_the_packing_as_their_backend(tmp_path, name, changes):
    early = {"quant_method": "intel/auto-round", "packing_format": None, "dynamic": None}
    relabel(name, tmp_path / "source", lambda stated: stated | early | changes)
    convert(tmp_path / "source", tmp_path / "out")
    assert_read_back(name, under_source_names(*read(tmp_path / "out")[:2]))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("awq", lambda stated: stated | {"backend": "marlin"}),
        ("autoround_gptq", lambda stated: stated | {"packing_format": "auto_round:gptq"}),
        ("modelopt_nvfp4", lambda stated: stated | {"quant_method": "modelopt_fp4"}),
        ("modelopt_nvfp4", lambda stated: stated | {"quant_library": "modelopt"}),
        ("modelopt_nvfp4", lambda _: {"producer": {}, "quantization": {"quant_algo": "NVFP4"}}),
    ],
)
def test_other_spellings_of_a_config(tmp_path, name, change):
    relabel(name, tmp_path / "source", change)
    convert(tmp_path / "source", tmp_path / "out")
    assert_read_back(name, under_source_names(*read(tmp_path / "out")[:2]))


def relabel(name, folder, change):
    path = shutil.copytree(WRITTEN / name, folder) / "config.json"
    config = json.loads(path.read_text())
    config["quantization_config"] = change(config["quantization_config"])
    path.write_text(json.dumps(config))


def test_autorounds_mxfp8_is_read_as_it_reads_it():
    weights = open_source(str(WRITTEN / "autoround_mxfp8")).weights
    floats = {name: own.floats(range(2)) for name, own in weights.items() if own.quantization}
    assert_read_back("autoround_mxfp8", floats)


def test_mxfp8_is_read_as_floats(tmp_path):
    source = WRITTEN / "ct_mxfp8"
    weights = {n: w for n, w in open_source(str(source)).weights.items() if w.scheme}
    floats = {name: weight.floats(range(2)) for name, weight in weights.items()}
    assert_read_back("ct_mxfp8", floats)
    assert "FP8 in blocks of 1x32" in refusal("convert", source, tmp_path)
    convert(source, tmp_path, "--format", "fp8", "--requantize")
    expected = {name: rounded(weight, "fp8") for name, weight in floats.items()}
    assert_same_weights(under_source_names(*read(tmp_path)[:2]), expected)


@pytest.mark.parametrize("name", ["awq", "modelopt_nvfp4"])
def test_another_format_needs_requantize(tmp_path, name):
    convert(WRITTEN / name, tmp_path / "own")
    arguments = WRITTEN / name, tmp_path / "fp8", "--format", "fp8"
    assert "--requantize, or leave out --format" in refusal("convert", *arguments)
    convert(*arguments, "--requantize")
    expected = {n: rounded(weight, "fp8") for n, weight in read(tmp_path / "own")[0].items()}
    assert_same_weights(read(tmp_path / "fp8")[0], expected)


def on_grid(rng, n, k, bits):
    """A weight that rounding leaves as it is, so that it is known whatever its bytes' order."""
    top = (1 << bits - 1) - 1
    values = rng.integers(-top, top + 1, (n, k)).astype(np.float32)
    values[:, 0] = top
    return values * np.exp2(rng.integers(-9, -5, (n, 1)), dtype=np.float32)


def by_paddle(rng, n, k, type):
    if type == "tensor_wise_fp8":
        return rng.uniform(-448, 448, (k, n)).astype(FP8), np.float32([0.01]), np.zeros((n, k))
    if type == "block_wise_fp8":
        values = rng.uniform(-448, 448, (k, n)).astype(FP8)
        scales = rng.uniform(0.001, 0.01, (k // 128, n // 128)).astype(np.float32)
        weight = values.astype(np.float32) * scales.repeat(128, 0).repeat(128, 1)
        return values.view(np.int8), scales, weight.T
    weight = on_grid(rng, n, k, int(type[-1]))
    matrix = paddle.to_tensor(weight.T.astype(np.float16), place=paddle.CPUPlace())
    values, scales = weight_quantize(matrix, f"weight_only_{type[1:]}", arch=90)
    return values.numpy(), scales.numpy(), weight


def ernie(rng, folder, dense, experts, **more):
    """Its unquantized matrices lie as [K, N], and its experts have gate and up in one."""
    plain, config = moe_model(rng, hidden=128, inner=256, experts=2, heads=2, kv_heads=2, head=128)
    tensors, weights = {}, {}
    for name, tensor in plain.items():
        if "_proj" not in name:
            tensors[name] = tensor if "embed" in name else tensor.T
        elif ".up_proj" not in name:
            (n, k), layer = tensor.shape, name.removesuffix(".weight")
            layer, n = (
                (layer.replace("gate_", "up_gate_"), 2 * n) if "gate_" in name else (layer, n)
            )
            *own, weights[f"{layer}.weight"] = by_paddle(
                rng, n, k, experts if EXPERTS in name else dense
            )
            tensors |= zip((f"{layer}.quant_weight", f"{layer}.weight_scale"), own, strict=True)
    stated = {"quantization": "mix_quant", "dense_quant_type": dense, "moe_quant_type": experts}
    write_source(folder, tensors, config | {"quantization_config": stated | more}, 2, "np")
    return {name: weight for name, weight in weights.items() if EXPERTS not in name} | {
        f"{EXPERTS}.gate_up_proj.weight": stacked(weights, "up_gate_proj"),
        f"{EXPERTS}.down_proj.weight": stacked(weights, "down_proj"),
    }


@pytest.mark.parametrize(
    ("types", "formats"),
    [(("wint8", "wint4"), {"w8a16", "w4a16"}), (("block_wise_fp8",) * 2, {"block_fp8"})],
)
def test_fastdeploys_stored_weights(tmp_path, rng, types, formats):
    expected = ernie(rng, tmp_path / "source", *types, is_quantized=True)
    report = convert(tmp_path / "source", tmp_path / "whole")
    assert_same_weights(read(tmp_path / "whole")[0], expected)
    assert {w["format"] for w in report["weights"]} == formats
    assert (report["layout"], report["layouts"]) == ("kn", {})
    convert(tmp_path / "source", tmp_path / "cut", "--tensor-parallel", 2)
    assert_same_weights(reassemble(tmp_path / "cut", 2), expected)


@pytest.mark.parametrize("type", ["w4a8", "w4afp8"])
def test_fastdeploys_rotated_experts_are_refused_and_block_nothing_else(tmp_path, rng, type):
    expected = ernie(rng, tmp_path / "source", "wint8", "wint4", moe_quant_type=type)
    arguments = tmp_path / "source", tmp_path / "out"
    assert "Hadamard" in refusal("convert", *arguments, "--format", "fp8", "--requantize")
    convert(*arguments, "--exclude", "experts")
    dense = {name: weight for name, weight in expected.items() if EXPERTS not in name}
    assert_same_weights(read(tmp_path / "out")[0], dense)


def test_so_is_its_fp8_per_tensor_with_or_without_a_config(tmp_path, rng):
    ernie(rng, source := tmp_path / "source", "tensor_wise_fp8", "tensor_wise_fp8")
    arguments = "convert", source, tmp_path / "out", "--format", "fp8", "--requantize"
    assert "tensor_wise_fp8, which rotates" in refusal(*arguments)
    (source / "config.json").unlink()
    assert "tensor_wise_fp8, which rotates" in refusal(*arguments, "--layout", "kn")
