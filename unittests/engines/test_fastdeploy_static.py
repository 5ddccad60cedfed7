"""FastDeploy's own `to_static`, which refuses a model that is more than one graph."""

import deployment
import model_classes
import numpy as np
import paddle
import pytest
import tiny_models
from paddle.jit import marker
from tiny_models import convert, flag

from paddle_qgemm.engines.fastdeploy import dry_run
from support.problems import KINDS_OF_FORMAT

pytestmark = [
    pytest.mark.fastdeploy,
    pytest.mark.host,
    pytest.mark.cpu,
    pytest.mark.usefixtures("fastdeploy"),
]


@marker.unified
def moe_topk_select(logits, bias, k, normalize, is_fused):
    weights, ids = paddle.topk(paddle.nn.functional.softmax(logits), k)
    return ids, weights


# FastDeploy's own two ask whether a tensor is None, which breaks a graph under Python 3.11.
def get_moe_scores(
    gating_output,
    n_group,
    topk_group,
    top_k,
    routed_scaling_factor,
    e_score_correction_bias,
    renormalize,
    topk_reduce_func,
):
    return gating_output, *paddle.topk(gating_output + e_score_correction_bias, top_k)


def norm(self, x, residual_input=None, forward_meta=None, proxy_rmsnorm=None):
    x = x + residual_input if isinstance(residual_input, paddle.Tensor) else x
    return x * paddle.rsqrt((x * x).mean(-1, keepdim=True)), x


class Attention:
    """The other tests' stand-ins compute in NumPy, which no graph can hold."""

    def forward(self, q, k, v, qkv, compressed_kv, k_pe, layer, forward_meta):
        return qkv[:, : layer.num_heads * layer.head_dim]


@pytest.fixture(autouse=True)
def as_in_a_worker(monkeypatch):
    monkeypatch.setattr("fastdeploy.model_executor.ops.gpu.moe_topk_select", moe_topk_select)
    monkeypatch.setattr("fastdeploy.model_executor.layers.moe.moe.get_moe_scores", get_moe_scores)
    monkeypatch.setattr("fastdeploy.model_executor.layers.normalization.RMSNorm.forward", norm)
    monkeypatch.setenv("SOT_SPECIALIZED_DIM_NUMBERS", "no")
    monkeypatch.setenv("SOT_ENABLE_0_SIZE_FALLBACK", "0")


def check_static(rng, folder, quantization, level=1):
    from fastdeploy.model_executor.forward_meta import ForwardMeta
    from fastdeploy.model_executor.graph_optimization.utils import sot_warmup_guard
    from paddle.jit.sot.opcode_translator.executor.executor_cache import OpcodeExecutorCache

    OpcodeExecutorCache().clear()  # FastDeploy counts the graphs of a class, and a worker has one
    eager, fd_config = (
        deployment.load(folder, quantization),
        deployment.configure(folder, quantization),
    )
    fd_config.graph_opt_config.graph_opt_level = level
    fd_config.graph_opt_config.cudagraph_capture_sizes = [1]
    static, attention = dry_run.load(fd_config), Attention()
    for step, tokens in enumerate((5, 2, 1, 33)):
        ids = paddle.to_tensor(rng.integers(0, tiny_models.VOCABULARY, tokens))
        inputs = {"ids_remove_padding": ids}, ForwardMeta(ids, attn_backend=attention)
        with paddle.no_grad(), sot_warmup_guard(step < 2):
            np.testing.assert_array_equal(static(*inputs).numpy(), eager(*inputs).numpy())


@pytest.mark.parametrize("format", KINDS_OF_FORMAT)
def test_every_format_is_one_graph_for_any_number_of_tokens(rng, tmp_path, format):
    check_static(rng, tiny_models.ernie_moe().save(tmp_path / "source"), flag(format))


@pytest.mark.parametrize("make", [model_classes.glm_moe, model_classes.gpt_oss])
def test_so_are_other_routers_and_experts_with_biases(rng, tmp_path, make):
    check_static(rng, make().save(tmp_path / "source"), "qgemm_w4a16")


@pytest.mark.parametrize("level", [1, 2])
def test_so_are_layers_of_several_gemms_or_in_floating_point(rng, tmp_path, level):
    folder = tiny_models.qwen3_moe().save(tmp_path / "source")
    options = "--layer-format", "k_proj=w4a8", "--exclude", "o_proj"
    check_static(rng, convert(folder, tmp_path / "packed", "fp8", *options), None, level)
