"""What a checkpoint holds beside plain weights: stacks, fused orders and the KV cache's scales."""

import json

import deployment
import model_classes
import numpy as np
import paddle
import pytest
import tiny_models
from layer_checks import Expected, check_each
from tiny_models import KV_HEADS, convert

pytestmark = [
    pytest.mark.fastdeploy,
    pytest.mark.host,
    pytest.mark.cpu,
    pytest.mark.usefixtures("fastdeploy"),
]


def test_a_slice_of_a_stack_is_read_where_it_lies():
    from paddle_qgemm.engines.fastdeploy.pieces import host_view

    stack = np.arange(72, dtype=np.uint16).reshape(3, 4, 6)
    tensor = paddle.to_tensor(stack)
    np.testing.assert_array_equal(host_view(tensor[1]).view(np.uint16), stack[1])
    np.testing.assert_array_equal(host_view(tensor.mT[2]).view(np.uint16), stack[2].T)


def test_stacked_experts_keep_their_places(tmp_path):
    source = model_classes.qwen3_vl_moe()
    check_each(deployment.load(source.save(tmp_path / "a"), "qgemm_fp8"), Expected(source, "fp8"))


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


def test_a_qkv_that_is_fused_by_kv_head_is_not_read_as_sections(tmp_path):
    folder = tiny_models.ernie_moe().save(tmp_path / "source")
    packed = convert(folder, tmp_path / "packed", "fp8", "--qkv-order", "kv_groups")
    with pytest.raises(ValueError, match="is fused by KV head"):
        deployment.load(packed)
