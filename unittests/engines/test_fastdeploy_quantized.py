"""`--quantization qgemm` on other programs' checkpoints, with no conversion first."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import deployment
import numpy as np
import paddle
import pytest
import tiny_models
from layer_checks import Expected, check_each
from tiny_models import convert

import paddle_qgemm as pq
from paddle_qgemm.formats import QuantizedWeight
from support.layer_cases import relative_error
from support.numbers import FP8, FP32

pytestmark = [
    pytest.mark.fastdeploy,
    pytest.mark.host,
    pytest.mark.cpu,
    pytest.mark.usefixtures("fastdeploy"),
]

WRITTEN = Path(__file__).parents[1] / "convert" / "data" / "written"


def words(codes, order=range(8)):
    """Packs the last axis of signed int4 into unsigned nibbles of int32."""
    nibbles = (codes + 8).astype(np.uint32).reshape(*codes.shape[:-1], -1, 8)[..., list(order)]
    packed = np.bitwise_or.reduce(nibbles << np.arange(0, 32, 4, dtype=np.uint32), axis=-1)
    return np.ascontiguousarray(packed).view(np.int32)


def awq(weight):
    order, scales = (0, 2, 4, 6, 1, 3, 5, 7), weight.scales.T.astype(np.float16)
    values, zeros = words(weight.values.T, order), words(weight.zeros.T, order)
    return {"qweight": values, "qzeros": zeros, "scales": scales}


def gptq(weight):
    scales = weight.scales.T.astype(np.float16)
    return {"qweight": words(weight.values).T, "qzeros": words(weight.zeros.T), "scales": scales}


def modelopt(weight):
    codes = weight.values.view(np.uint8)
    tensors = {
        "weight": codes[:, ::2] | codes[:, 1::2] << 4,
        "weight_scale": weight.scales.astype(FP8),
    }
    return tensors | {"weight_scale_2": weight.global_scales[:1], "input_scale": np.ones(1, FP32)}


WRITERS = [
    (awq, "w4a16_g64", {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm"}),
    (
        gptq,
        "w4a16_g32",
        {"quant_method": "gptq", "bits": 4, "group_size": 32, "checkpoint_format": "gptq_v2"},
    ),
    (modelopt, "nvfp4", {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
]


@pytest.mark.parametrize("rank, ranks", [(0, 1), (1, 2)])
@pytest.mark.parametrize("write, format, config", WRITERS, ids=["awq", "gptq", "nvfp4"])
def test_the_layers_hold_the_checkpoints_own_numbers(tmp_path, write, format, config, rank, ranks):
    source = tiny_models.qwen3_moe()
    for name in source.linears():  # so that all channels of a weight have one global scale
        source.tensors[name][:, 0] = 0.5
    tensors = source.stored()
    for name in source.linears():
        parts = write(QuantizedWeight.quantize(format, tensors.pop(name)))
        tensors |= {name.replace("weight", key): array.copy() for key, array in parts.items()}
    folder = source.save(tmp_path / "source", tensors, quantization_config=config)
    loaded = deployment.load_rank(folder, "qgemm", rank, ranks)
    check_each(loaded, Expected(source, format, True, rank=rank, ranks=ranks))


@pytest.mark.parametrize("rank, ranks", [(0, 1), (1, 2)])
def test_each_expert_may_have_a_bias_of_its_own(tmp_path, rank, ranks):
    """Early writers of GPTQ give zeros to the layers that have none."""
    source = tiny_models.qwen3_moe()
    sizes = {name.replace("weight", "bias"): len(source.tensors[name]) for name in source.linears()}
    source.tensors |= tiny_models.draw({n: (size,) for n, size in sizes.items() if "experts" in n})
    zeros = {name: np.zeros(size, np.float16) for name, size in sizes.items()}
    folder = source.save(tmp_path / "source", zeros | source.stored())
    for served in folder, convert(folder, tmp_path / "packed", "w8a16"):
        loaded = deployment.load_rank(served, "qgemm_w8a16", rank, ranks)
        check_each(loaded, Expected(source, "w8a16", True, rank=rank, ranks=ranks))


def packed_weights(model):
    return {
        name: (layer.format, layer.weight.dequantize())
        for name, layer in model.named_sublayers()
        if hasattr(layer, "entry")
    }


def assert_as_if_converted(folder, formats):
    served = packed_weights(deployment.load(folder, "qgemm"))
    assert {format for format, _ in served.values()} == formats
    converted = convert(folder, folder.with_name("packed"), None)
    np.testing.assert_equal(served, packed_weights(deployment.load(converted)))


@pytest.mark.parametrize(
    "writer, formats",
    [
        ("autoround_awq", {"w4a16", "w4a16_g32"}),
        ("autoround_nvfp4", {"nvfp4"}),
        ("ct_fp8_activations", {"w4a8", "w8a16"}),
        ("ct_int4", {"w4a16", "w4a16_g32", "w8a16"}),
        ("ct_nvfp4", {"nvfp4"}),
        ("gptq_mixed", {"w4a16", "w8a16"}),
        ("modelopt_nvfp4", {"nvfp4"}),
    ],
)
def test_what_the_libraries_wrote_is_served_as_it_would_be_converted(tmp_path, writer, formats):
    folder = shutil.copytree(WRITTEN / writer, tmp_path / "source")
    config = json.loads((folder / "config.json").read_text())
    config.pop("torch_dtype", None)  # FastDeploy takes one of its two names, and only this below
    config["num_experts"] = config["num_local_experts"]
    (folder / "config.json").write_text(json.dumps(config))
    assert_as_if_converted(folder, formats)


@pytest.mark.parametrize("method, format", [("wint4", "w4a16"), ("wint8", "w8a16")])
def test_so_are_fastdeploys_own_stored_weights(tmp_path, method, format):
    source = tiny_models.ernie_moe()
    tensors, algorithm = source.stored(), f"weight_only_int{method[-1]}"
    for name in [name for name in tensors if "_proj" in name]:
        weight = paddle.to_tensor(tensors.pop(name).astype(np.float16))
        values, scales = paddle.nn.quant.weight_quantize(weight, algorithm, arch=90)
        tensors[name.replace(".weight", ".quant_weight")] = values.numpy()
        tensors[f"{name}_scale"] = scales.numpy()
    folder = source.save(tmp_path / "a", tensors, quantization_config={"quantization": method})
    assert_as_if_converted(folder, {format})


def test_block_fp8_that_fastdeploy_wrote_is_read_as_it_reads_it(tmp_path, monkeypatch):
    from fastdeploy.model_executor.layers.quantization import fp8_utils
    from fastdeploy.model_executor.layers.utils import per_block_cast_to_fp8

    monkeypatch.setattr(fp8_utils, "deep_gemm", SimpleNamespace(ceil_div=lambda a, b: -(-a // b)))
    source = tiny_models.ernie_moe()
    (tensors, config), floats, expected = source.in_block_fp8(), source.stored(), {}
    for name in [name for name in floats if "_proj" in name]:
        values, scales = per_block_cast_to_fp8(paddle.to_tensor(floats[name].astype(FP32)))
        tensors[name.replace(".weight", ".quant_weight")] = values.view("int8").numpy()
        tensors[f"{name}_scale"] = scales.numpy()
        k, n = values.shape
        spread = scales.numpy().repeat(128, 0).repeat(128, 1)[:k, :n]
        expected[name] = (values.astype("float32").numpy() * spread).T
        assert relative_error(expected[name], floats[name].T.astype(FP32)) < 0.03
    folder = source.save(tmp_path / "a", tensors, quantization_config=config)
    assert_as_if_converted(folder, {"block_fp8"})
    for name, weight in pq.load(tmp_path / "packed").items():
        if isinstance(weight, pq.PackedWeight):
            wanted = np.concatenate([expected.pop(each) for each in weight.sources])
            np.testing.assert_array_equal(weight.dequantize(), wanted.reshape(weight.shape), name)
    assert not expected
