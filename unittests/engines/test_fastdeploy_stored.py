"""What a checkpoint holds beside plain weights: stacks, fused orders and the KV cache's scales."""

import json
from types import SimpleNamespace

import deployment
import model_classes
import numpy as np
import pytest
import tiny_models
from layer_checks import Expected, check_each, rounded
from tiny_models import KV_HEADS, convert

from paddle_qgemm.formats import QuantizedWeight

pytestmark = [
    pytest.mark.fastdeploy,
    pytest.mark.host,
    pytest.mark.cpu,
    pytest.mark.usefixtures("fastdeploy"),
]


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_takes_its_own_experts_from_a_stack(tmp_path, rank):
    source = model_classes.qwen3_vl_moe()
    options = {"data_parallel_size": 2, "enable_expert_parallel": True, "rank": rank}
    group = SimpleNamespace(rank=rank, world_size=2)
    loaded = deployment.load(source.save(tmp_path / "a"), "qgemm_fp8", group=group, **options)
    down = loaded.model.layers[1].mlp.experts.packed.down.weight.dequantize()
    for own, expert in enumerate(range(2 * rank, 2 * rank + 2)):
        weight = source.tensors[f"{source.root}.layers.1.mlp.experts.{expert}.down_proj.weight"]
        np.testing.assert_array_equal(down[own], rounded(weight, "fp8"))


@pytest.mark.parametrize("is_converted", [False, True], ids=["float", "converted"])
def test_a_quantized_kv_cache_has_its_scales_or_is_refused(tmp_path, is_converted):
    folder = tiny_models.ernie_moe().save(tmp_path / "source")
    scales = {
        f"ernie.layers.{layer}.self_attn.cache{kind}_matmul.activation_scale": [step] * KV_HEADS
        for layer in (0, 1)
        for kind, step in (("k", 0.25), ("v", 0.5))
    }
    (folder / "kv_cache_scale.json").write_text(json.dumps(scales))
    folder = convert(folder, tmp_path / "packed", "fp8") if is_converted else folder
    flag = json.dumps({"quantization": "qgemm_fp8", "kv_cache_quant_type": "float8_e4m3fn"})
    attention = deployment.load(folder, flag).ernie.layers[1].self_attn.attn
    np.testing.assert_array_equal(attention.cache_k_scale.numpy(), [4] * KV_HEADS)
    np.testing.assert_array_equal(attention.cache_v_out_scale.numpy(), [0.5] * KV_HEADS)

    (folder / "kv_cache_scale.json").unlink()
    with pytest.raises(ValueError, match=r"layer 0 got no cache_k_scale\. Put the model's kv_cac"):
        deployment.load(folder, flag)


def test_its_scales_may_lie_among_quantized_weights(tmp_path):
    source = tiny_models.ernie_moe()
    tensors, config = source.in_block_fp8()
    for layer in "ernie.layers.0", "ernie.layers.1":
        for kind in "kv":
            name = f"{layer}.self_attn.cache{kind}_matmul.activation_scale"
            tensors[name] = np.full(KV_HEADS, 112, np.float32)
    config["kv_cache_quant_type"] = "float8_e4m3fn"
    folder = source.save(tmp_path / "source", tensors, quantization_config=config)
    for served in folder, convert(folder, tmp_path / "packed", None):
        attention = deployment.load(served, "qgemm").ernie.layers[1].self_attn.attn
        np.testing.assert_array_equal(attention.cache_v_out_scale.numpy(), [0.25] * KV_HEADS)


def by_kv_head(tensors):
    tensors = dict(tensors)
    for first in [name for name in tensors if ".q_proj." in name]:
        parts = [tensors.pop(first.replace(".q_", f".{part}_")) for part in "qkv"]
        groups = np.hstack([part.reshape(KV_HEADS, -1, *part.shape[1:]) for part in parts])
        tensors[first.replace(".q_", ".qkv_")] = groups.reshape(-1, *groups.shape[2:])
    return tensors


@pytest.mark.parametrize("format", ["fp8", "w4a8", None])
@pytest.mark.parametrize("rank, ranks", [(0, 1), (1, 2)])
def test_a_qkv_that_is_fused_by_kv_head_is_put_in_order(tmp_path, format, rank, ranks):
    source = tiny_models.qwen2()
    folder = source.save(tmp_path / "source", by_kv_head(source.tensors), fuse_attention_qkv=True)
    keys = {"quantization": "qgemm_fp8", "layer_formats": {"qkv_proj": format}}
    options = ("--layer-format", f"qkv_proj={format}") if format else ("--exclude", "qkv_proj")
    for served, flag in [
        (folder, json.dumps(keys)),
        (convert(folder, tmp_path / "whole", "fp8", *options), None),
        (convert(folder, tmp_path / "cut", "fp8", *options, "--tensor-parallel", ranks), None),
    ]:
        expected = Expected(source, "fp8", flag is None, [("[qkv]_proj", format)], rank, ranks)
        check_each(deployment.load_rank(served, flag, rank, ranks), expected)


@pytest.mark.parametrize("is_converted", [False, True], ids=["float", "converted"])
@pytest.mark.parametrize("config", [{"swiglu_limit": 0.5}, {"hidden_act": "gelu"}], ids=str)
def test_experts_compute_their_models_formula(tmp_path, config, is_converted):
    source = tiny_models.qwen3_moe()
    source.config |= config
    folder = source.save(tmp_path / "source")
    folder = convert(folder, tmp_path / "packed", "fp8") if is_converted else folder
    check_each(deployment.load(folder, "qgemm_fp8"), Expected(source, "fp8"))


@pytest.mark.parametrize("rank, ranks", [(0, 1), (0, 2), (1, 2)])
def test_gpt_oss_is_served_from_its_own_mxfp4(tmp_path, rank, ranks):
    source = model_classes.gpt_oss()
    tensors = source.stored()
    for name in [name for name in tensors if name.endswith(("up_proj", "down_proj"))]:
        weight = QuantizedWeight.quantize("mxfp4", tensors.pop(name).swapaxes(1, 2))
        codes = weight.values.view(np.uint8).reshape(*weight.scales.shape, 32)
        tensors[f"{name}_blocks"] = np.ascontiguousarray(codes[..., ::2] | codes[..., 1::2] << 4)
        tensors[f"{name}_scales"] = (np.log2(weight.scales) + 127).astype(np.uint8, order="C")
    folder = source.save(tmp_path / "a", tensors, quantization_config={"quant_method": "mxfp4"})
    expected = Expected(source, None, True, [("experts", "mxfp4")], rank, ranks)
    for flag in "qgemm", "qgemm_mxfp4":
        check_each(deployment.load_rank(folder, flag, rank, ranks), expected)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_tower_that_was_packed_is_dequantized(tmp_path, ranks):
    source, name = model_classes.qwen3_vl(), "model.visual.blocks.0.mlp.linear_fc1.weight"
    options = "--include", "*", "--include", "visual"
    packed = convert(source.save(tmp_path / "source"), tmp_path / "packed", "fp8", *options)
    layer = deployment.load_rank(packed, None, 0, ranks).visual.blocks[0].mlp.linear_fc1
    expected = np.split(rounded(source.tensors[name], "fp8"), ranks)[0]
    np.testing.assert_array_equal(layer.weight.astype("float32").numpy().T, expected)
