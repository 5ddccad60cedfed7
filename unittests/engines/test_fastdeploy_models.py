"""FastDeploy's own models and loader with the plug-in, on one rank."""

import gc
import json

import deployment
import numpy as np
import pytest
import tiny_models
from layer_checks import Expected, check_each, check_forward, layers_of, rounded
from tiny_models import convert, flag

import paddle_qgemm as pq
from paddle_qgemm import formats

pytestmark = [
    pytest.mark.fastdeploy,
    pytest.mark.host,
    pytest.mark.cpu,
    pytest.mark.usefixtures("fastdeploy"),
]

every_format = pytest.mark.parametrize("format", formats.NAMES)
every_model = pytest.mark.parametrize("model", ["qwen3_moe", "ernie_moe", "qwen2"])


def saved(model, folder, **options):
    source = getattr(tiny_models, model)(**options)
    return source, source.save(folder / "source")


def assert_one_gemm_each(model, source, format):
    for name, layer in layers_of(model, source).items():
        if name.endswith("kv_b_proj"):
            continue
        packed = layer.packed.down if name.endswith("experts") else layer.packed
        assert packed.weight.format == format
        assert not [key for key, _ in layer.named_parameters() if key.endswith("weight")]


@every_format
@every_model
def test_a_model_is_packed_while_it_loads(tmp_path, model, format):
    source, folder = saved(model, tmp_path)
    loaded = deployment.load(folder, flag(format))
    assert_one_gemm_each(loaded, source, format)
    check_forward(loaded, Expected(source, format))


@every_format
@every_model
def test_a_converted_folder_needs_no_flag_and_gives_the_same_logits(tmp_path, model, format):
    source, folder = saved(model, tmp_path)
    loaded = deployment.load(convert(folder, tmp_path / "packed", format))
    assert_one_gemm_each(loaded, source, format)
    np.testing.assert_array_equal(
        check_forward(loaded, Expected(source, format, is_stored=True)),
        check_forward(deployment.load(folder, flag(format)), Expected(source, format)),
    )


@pytest.mark.parametrize("quantization", ["qgemm", "qgemm_block_fp8"])
@pytest.mark.parametrize("model", ["qwen3_moe", "ernie_moe"])
def test_a_block_fp8_checkpoint_runs_as_it_is(tmp_path, model, quantization):
    source = getattr(tiny_models, model)()
    tensors, config = source.in_block_fp8()
    loaded = deployment.load(
        source.save(tmp_path / "fp8", tensors, quantization_config=config), quantization
    )
    assert_one_gemm_each(loaded, source, "block_fp8")
    check_forward(loaded, Expected(source, "block_fp8", is_stored=True))


def test_a_folder_that_was_converted_from_block_fp8_is_not_taken_for_its_source(tmp_path):
    source = tiny_models.qwen3_moe()
    tensors, config = source.in_block_fp8()
    folder = source.save(tmp_path / "fp8", tensors, quantization_config=config)
    loaded = deployment.load(convert(folder, tmp_path / "packed", "block_fp8"))
    check_forward(loaded, Expected(source, "block_fp8", is_stored=True))


@pytest.mark.parametrize("dense", ["block_fp8", None])
@pytest.mark.parametrize("model", ["qwen3_moe", "ernie_moe"])
def test_json_gives_experts_and_other_layers_different_formats(tmp_path, model, dense):
    source, folder = saved(model, tmp_path)
    mixed = {"quantization": "qgemm", "dense_quant_type": dense, "moe_quant_type": "w4a8"}
    expected = Expected(source, dense, exceptions=[(r"\.experts", "w4a8")])
    check_forward(deployment.load(folder, json.dumps(mixed)), expected)


@pytest.mark.parametrize("model", ["qwen3_moe", "qwen2"])
def test_a_folder_keeps_the_format_of_each_layer(tmp_path, model):
    """Of q, k and v one has another format; of gate and up one is not packed; nor is o."""
    source, folder = saved(model, tmp_path)
    options = "--layer-format", "k_proj=w4a8", "--exclude", "o_proj", "--exclude", "0.mlp.up_proj"
    loaded = deployment.load(convert(folder, tmp_path / "packed", "fp8", *options))
    exceptions = [("k_proj", "w4a8"), (r"o_proj|0\.mlp\.up_proj", None)]
    check_forward(loaded, Expected(source, "fp8", True, exceptions))


@every_format
def test_heads_that_are_no_whole_blocks(tmp_path, format):
    source, folder = saved("qwen3_moe", tmp_path, head=32)
    loaded = deployment.load(convert(folder, tmp_path / "packed", format))
    check_forward(loaded, Expected(source, format, is_stored=True))
    is_one_gemm = isinstance(loaded.model.layers[0].self_attn.qkv_proj.packed, pq.QuantLinear)
    assert is_one_gemm == (format != "block_fp8")


def test_a_packed_head_is_dequantized_for_fastdeploy(tmp_path):
    source, folder = saved("qwen3_moe", tmp_path)
    options = "--include", "*", "--include", "lm_head"
    loaded = deployment.load(convert(folder, tmp_path / "packed", "fp8", *options))
    expected = rounded(source.tensors["lm_head.weight"], "fp8")
    np.testing.assert_array_equal(loaded.lm_head.linear.weight.numpy().T, expected)


@pytest.mark.parametrize("kind", ["float", "converted", "block_fp8"])
def test_deepseek_v3_loads_and_keeps_kv_b_proj_in_floating_point(tmp_path, kind):
    source, folder = saved("deepseek_v3", tmp_path)
    format = "block_fp8" if kind == "block_fp8" else "w4a8"
    if kind == "converted":
        folder = convert(folder, tmp_path / "packed", format)
    elif kind == "block_fp8":
        tensors, config = source.in_block_fp8()
        folder = source.save(tmp_path / "fp8", tensors, quantization_config=config)
    loaded = deployment.load(folder, flag(format))
    assert_one_gemm_each(loaded, source, format)

    name = "model.layers.1.self_attn.kv_b_proj"
    is_packed = kind == "block_fp8" or (kind == "converted" and f"{name}.weight" in pq.load(folder))
    stored = format if is_packed else None
    check_each(loaded, Expected(source, format, kind != "float", [("kv_b_proj", stored)]))
    heads = rounded(source.tensors[f"{name}.weight"], stored).reshape(tiny_models.HEADS, 256, -1)
    absorbed = loaded.model.layers[1].self_attn.kv_b_proj_bmm
    np.testing.assert_array_equal(absorbed.k_b_proj_weight.numpy(), heads[:, :128])
    np.testing.assert_array_equal(absorbed.v_b_proj_weight.numpy(), heads[:, 128:].swapaxes(1, 2))


@pytest.mark.parametrize("model", ["ernie_moe", "qwen2", "deepseek_v3"])
def test_in_bfloat16_the_layers_alone_hold_the_weights(tmp_path, in_bfloat16, model):
    source, folder = saved(model, tmp_path)
    before = [each for each in gc.get_objects() if type(each) is pq.PackedWeight]
    loaded = deployment.load(folder, flag("w4a8"))
    gc.collect()
    assert all(each in before for each in gc.get_objects() if type(each) is pq.PackedWeight)
    loaded.to("cpu")  # as FastDeploy does with DeepSeek, to defragment its memory
    check_each(loaded, Expected(source, "w4a8"), skip="kv_b_proj")


def test_the_kv_cache_is_still_fastdeploys_to_quantize(tmp_path):
    _, folder = saved("qwen3_moe", tmp_path)
    both = {"quantization": "qgemm_fp8", "kv_cache_quant_type": "block_wise_fp8"}
    attention = deployment.load(folder, json.dumps(both)).model.layers[0].self_attn.attn
    assert attention.cache_quant_type_str == "block_wise_fp8"
    assert attention.fd_config.cache_config.cache_dtype == "block_wise_fp8"


def test_the_plug_in_does_nothing_until_it_is_asked(tmp_path, monkeypatch):
    from fastdeploy.model_executor.layers.quantization import block_wise_fp8

    monkeypatch.setattr(block_wise_fp8, "get_sm_version", lambda: 90)
    source, folder = saved("qwen2", tmp_path)
    deployment.load(folder, "qgemm_fp8")  # so that the loader is patched too
    check_forward(deployment.load(folder), Expected(source, None))
    assert deployment.configure(folder, "wint8").quant_config.name() == "wint8"
    tensors, config = tiny_models.qwen3_moe().in_block_fp8()
    folder = source.save(tmp_path / "fp8", tensors, quantization_config=config)
    assert deployment.configure(folder).quant_config.name() == "block_wise_fp8"
