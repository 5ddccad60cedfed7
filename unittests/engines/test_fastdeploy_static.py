"""FastDeploy's own `to_static`, which refuses a model that is more than one graph."""

import deployment
import numpy as np
import paddle
import pytest
import tiny_models
from tiny_models import HIDDEN, convert, flag

from paddle_qgemm import formats

pytestmark = [
    pytest.mark.fastdeploy,
    pytest.mark.host,
    pytest.mark.cpu,
    pytest.mark.usefixtures("fastdeploy"),
]


@pytest.fixture(autouse=True)
def as_in_a_worker(monkeypatch):
    from fastdeploy.model_executor.ops import gpu

    @paddle.jit.marker.unified
    def moe_topk_select(logits, bias, k, normalize, is_fused):
        weights, ids = paddle.topk(paddle.nn.functional.softmax(logits), k)
        return ids, weights / weights.sum(-1, keepdim=True)

    monkeypatch.setattr(gpu, "moe_topk_select", moe_topk_select)
    monkeypatch.setenv("SOT_SPECIALIZED_DIM_NUMBERS", "no")
    monkeypatch.setenv("SOT_ENABLE_0_SIZE_FALLBACK", "0")


def check_static(rng, model, level):
    """Attention has no operator on the CPU, so this is a decoder layer with none."""
    from fastdeploy.model_executor.graph_optimization.graph_optimization_backend import (
        GraphOptBackend,
    )
    from fastdeploy.model_executor.graph_optimization.utils import sot_warmup_guard
    from paddle.jit.sot.opcode_translator.executor.executor_cache import OpcodeExecutorCache

    class Layers(paddle.nn.Layer):
        def __init__(self, layers):
            super().__init__()
            self.attention, self.width = layers[0].self_attn, layers[0].self_attn.o_proj.input_size
            self.dense, self.mixture = (layer.mlp for layer in layers)

        def forward(self, x: paddle.Tensor):
            x = self.attention.o_proj(self.attention.qkv_proj(x)[:, : self.width])
            return self.mixture(self.dense(x, None), None)

    OpcodeExecutorCache().clear()
    layers, fd_config = Layers(model.model.layers), model.fd_config
    fd_config.graph_opt_config.graph_opt_level = level
    fd_config.graph_opt_config.cudagraph_capture_sizes = [1]
    static = GraphOptBackend(layers.forward, fd_config)
    with paddle.no_grad():
        for step, tokens in enumerate((5, 2, 1, 33)):
            x = paddle.to_tensor(rng.standard_normal((tokens, HIDDEN), np.float32))
            with sot_warmup_guard(step < 2):
                np.testing.assert_array_equal(static(x=x).numpy(), layers(x).numpy())


@pytest.mark.parametrize("format", formats.NAMES)
def test_every_format_is_one_graph_for_any_number_of_tokens(rng, tmp_path, format):
    folder = tiny_models.qwen3_moe().save(tmp_path / "source")
    check_static(rng, deployment.load(folder, flag(format)), 1)


@pytest.mark.parametrize("level", [1, 2])
def test_so_are_layers_of_several_gemms_or_in_floating_point(rng, tmp_path, level):
    folder = tiny_models.qwen3_moe().save(tmp_path / "source")
    options = "--layer-format", "k_proj=w4a8", "--exclude", "o_proj"
    check_static(rng, deployment.load(convert(folder, tmp_path / "packed", "fp8", *options)), level)
