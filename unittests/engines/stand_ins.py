"""What FastDeploy has only on its GPU build: norms, routing, attention and some collectives."""

import functools
from types import SimpleNamespace

import deep_ep_stand_in
import numpy as np
import paddle
import paddle.distributed as dist


def install():
    import paddle.distributed.communication

    paddle.distributed.communication.deep_ep = deep_ep_stand_in
    from fastdeploy.model_executor.layers import activation, linear, normalization
    from fastdeploy.model_executor.layers.moe import fused_moe_backend_base, moe
    from fastdeploy.model_executor.ops import gpu

    for module in linear, activation, fused_moe_backend_base:
        module.current_platform = SimpleNamespace(is_cuda=lambda: True)
    normalization.fused_rms_norm = rms_norm
    gpu.moe_topk_select, moe.noaux_tc = moe_topk_select, noaux_tc

    class FloatExperts(fused_moe_backend_base.UnquantizedFusedMoEMethod):
        """It loads as FastDeploy's own method does, and cannot run."""

        apply_tp = apply_ep_prefill = apply_ep_decode = None

    moe.get_moe_method = lambda layer=None: FloatExperts(None)


@functools.cache
def join_fleet():
    from paddle.distributed import fleet
    from paddle.distributed.fleet.layers.mpu import mp_ops, random

    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"mp_degree": 1}
    fleet.init(is_collective=True, strategy=strategy)
    random.get_rng_state_tracker().add(random.MODEL_PARALLEL_RNG, 0)

    def all_reduce(x, group=None, **_):
        dist.all_reduce(x, group=group)
        return x

    def gather(x, group=None):
        dist.all_gather(parts := [], x, group=group)
        return paddle.concat(parts, axis=-1)

    mp_ops._mp_allreduce, mp_ops._c_concat = all_reduce, gather
    mp_ops._c_identity = lambda x, **_: x


def rms_norm(x, norm_weight, epsilon, residual, **_):
    x = x if residual is None else x + residual
    return x * paddle.rsqrt((x * x).mean(-1, keepdim=True) + epsilon) * norm_weight, x


def top_k(scores, biased, k):
    """The k experts with the largest biased scores, weighted by their scores, which sum to 1."""
    ids = np.argsort(-biased, axis=-1, kind="stable")[:, :k].astype(np.int64)
    weights = np.take_along_axis(scores, ids, axis=-1)
    return ids, (weights / weights.sum(-1, keepdims=True)).astype(np.float32)


def softmax(x):
    exp = np.exp(x - x.max(axis=-1, keepdims=True))
    return exp / exp.sum(axis=-1, keepdims=True)


def moe_topk_select(logits, bias, k, normalize, is_fused):
    assert logits.dtype == paddle.float32 and normalize and not is_fused
    scores = softmax(logits.numpy())
    return map(paddle.to_tensor, top_k(scores, scores + (0 if bias is None else bias.numpy()), k))


def noaux_tc(scores, biased, groups, kept_groups, k, normalize, factor):
    assert groups == kept_groups == 1 and normalize
    ids, weights = top_k(scores.numpy(), biased.numpy(), k)
    return scores, paddle.to_tensor(weights * np.float32(factor)), paddle.to_tensor(ids)


class Attention:
    """An `attn_backend`: causal attention with rotary positions on fused qkv, and a KV cache."""

    def __init__(self):
        self.cache = {}

    def forward(self, q, k, v, qkv, compressed_kv, k_pe, layer, forward_meta):
        heads = qkv.numpy().reshape(len(qkv), -1, layer.head_dim).swapaxes(0, 1)
        q, k, v = np.split(heads, [layer.num_heads, layer.num_heads + layer.kv_num_heads])
        past_k, past_v = self.cache.get(layer.layer_id, (k[:, :0], v[:, :0]))
        positions = past_k.shape[1] + np.arange(len(qkv))
        theta = layer.fd_config.model_config.rope_theta
        q, k = (rotate(x, positions, theta, layer.use_neox_rotary_style) for x in (q, k))
        k, v = self.cache[layer.layer_id] = np.hstack([past_k, k]), np.hstack([past_v, v])
        return paddle.to_tensor(attend(q, k, v, positions, layer.head_dim**-0.5))


def rotate(x, positions, theta, in_halves):
    """Rotary positions for x [heads, tokens, D], whose pairs are its halves or its neighbours."""
    half = x.shape[-1] // 2
    angles = positions[:, None] * float(theta) ** (-np.arange(half) / half)
    a, b = (np.s_[:half], np.s_[half:]) if in_halves else (np.s_[::2], np.s_[1::2])
    turned = (x[..., a] + 1j * x[..., b]) * np.exp(1j * angles)
    return np.concatenate([turned.real, turned.imag], axis=-1)


def attend(q, k, v, positions, scale):
    k, v = (x.repeat(len(q) // len(x), axis=0) for x in (k, v))
    scores = q @ k.swapaxes(1, 2) * scale
    scores[:, positions[:, None] < np.arange(k.shape[1])] = -np.inf
    return (softmax(scores) @ v).swapaxes(0, 1).reshape(len(positions), -1).astype(np.float32)
