"""The method of FastDeploy's `FusedMoE`: tensor parallelism, and both phases over DeepEP."""

from collections.abc import Callable
from typing import Any

import paddle
from fastdeploy import envs
from fastdeploy.model_executor.layers.moe import moe as fused_moe
from fastdeploy.model_executor.layers.moe.fused_moe_backend_base import MoEMethodBase
from fastdeploy.model_executor.ops import gpu as gpu_ops
from fastdeploy.worker.tbo import let_another_thread_run

from ... import formats
from ...formats.tiling import TILE
from ...layers.moe import QuantMoE
from ...operators.quantize import quantize
from .experts import Experts
from .packing import Packer
from .settings import NAME

Hook = Callable[..., None] | None


class MoEMethod(MoEMethodBase):
    """Runs a rank's experts as `layer.packed`. Routing and communication are FastDeploy's."""

    def __init__(self, quant_config: Any, packer: Packer) -> None:
        super().__init__(quant_config)
        self._packer = packer
        self.on_routed: Hook = None  # gets this rank's tokens, ids and weights, before any dispatch

    def create_weights(self, layer: Any, *, model_format: str, **_: Any) -> None:
        if layer.with_bias or layer.activation != "swiglu":
            raise ValueError(
                f"--quantization {NAME} takes SwiGLU experts without biases; leave these to "
                'FastDeploy: serve the floating-point model with "moe_quant_type": null'
            )
        self._experts = Experts(layer, self._packer, model_format)

    def process_weights_after_loading(self, layer: Any) -> None:
        gate_up, down = self._experts.hand_over()
        self._granularity = formats.get(gate_up.format).x_granularity or "block"
        layer.packed = QuantMoE(
            gate_up,
            down,
            # DeepEP delivers only tokens with an expert here, which is a choice among fewer.
            total_experts=layer.num_local_experts * min(layer.ep_size, layer.top_k),
            batch_invariant=envs.FD_DETERMINISTIC_MODE,
        )

    def apply_tp(
        self, layer: Any, x: paddle.Tensor, gate: Any, topk_ids_hookfunc: Hook = None
    ) -> paddle.Tensor:
        ids, weights = _select(layer, gate(x))
        if topk_ids_hookfunc is not None:
            topk_ids_hookfunc(topk_ids=ids)
        if self.on_routed is not None:
            self.on_routed(x, ids, weights)
        return layer.packed(x, ids, weights)

    def apply_ep_prefill(
        self,
        layer: Any,
        x: paddle.Tensor,
        gate: Any,
        topk_ids_hookfunc: Hook = None,
        shared_experts: Any = None,
    ) -> paddle.Tensor:
        from fastdeploy.model_executor.layers.moe.ep import deep_ep  # one rank does without it

        runner = self.ep_prefill_runner
        ids, weights = _select_across_ranks(runner, layer, gate(x), topk_ids_hookfunc)
        if self.on_routed is not None:
            self.on_routed(x, ids, weights)
        tokens, scales = quantize(x, self._granularity)
        # DeepEP carries a scale for each block. Repeating a token's spares it a second rounding.
        per_token = self._granularity == "token"
        if per_token:
            scales = paddle.tile(scales, [1, x.shape[-1] // TILE])

        ready = deep_ep.Buffer.capture()
        (rows, row_scales), row_ids, row_weights, _, handle, _ = _exchange(
            runner,
            lambda: runner.dispatch(
                tokens, ids, weights, x_scale_tensor=scales, previous_event=ready
            ),
        )
        if per_token:
            row_scales = row_scales[:, :1]
        sums = layer.packed(rows, row_ids, row_weights, x_scale=row_scales)
        shared = None if shared_experts is None else shared_experts(x)

        summed = deep_ep.Buffer.capture()
        y, _ = _exchange(runner, lambda: runner.combine(sums, handle, row_weights, summed))
        return y if shared is None else y + shared

    def apply_ep_decode(
        self,
        layer: Any,
        x: paddle.Tensor,
        gate: Any,
        topk_ids_hookfunc: Hook = None,
        shared_experts: Any = None,
    ) -> paddle.Tensor:
        runner = self.ep_decoder_runner
        ids, weights = _select_across_ranks(runner, layer, gate(x), topk_ids_hookfunc)
        if self.on_routed is not None:
            self.on_routed(x, ids, weights)
        (rows, scales), counts, handle = runner.dispatch(x, ids, weights, use_fp8=True)
        # The other ranks are taken to have as many tokens as this one.
        expected = max(1, x.shape[0] * layer.top_k // layer.num_local_experts)
        outputs = layer.packed.masked(rows, counts, scales, expected_rows=expected)
        shared = None if shared_experts is None else shared_experts(x)
        y = runner.combine(outputs, ids, weights, handle)
        return y if shared is None else y + shared


def _select(layer: Any, logits: paddle.Tensor) -> tuple[paddle.Tensor, paddle.Tensor]:
    """Return the ids and weights that FastDeploy's own methods choose."""
    bias = layer.gate_correction_bias
    if layer.topk_method != "noaux_tc":
        return gpu_ops.moe_topk_select(logits.astype("float32"), bias, layer.top_k, True, False)
    is_fused = layer.fd_config.scheduler_config.enable_moe_scores_elementwise_fuse
    _, weights, ids = fused_moe.get_moe_scores(
        logits if is_fused else logits.astype("float32"),
        layer.n_group,
        layer.topk_group,
        layer.top_k,
        layer.routed_scaling_factor,
        bias,
        layer.renormalize,
        topk_reduce_func=layer.topk_reduce_func,
        use_fused_cast=is_fused,
    )
    return ids, weights


def _select_across_ranks(
    runner: Any, layer: Any, logits: paddle.Tensor, hook: Hook
) -> tuple[paddle.Tensor, paddle.Tensor]:
    ids, weights = runner.moe_select(layer, logits.astype("float32"))
    if hook is not None:
        hook(topk_ids=ids)
    return ids, weights


def _exchange(runner: Any, call: Callable[[], tuple[Any, ...]]) -> tuple[Any, ...]:
    """Run an all-to-all, whose last result is its event, and make the stream wait for it.

    With two-batch overlap the other batch computes meanwhile. A dispatch of unknown size blocks
    the host, so then that batch must be launched first.
    """
    blocks_host = runner.num_worst_tokens <= 0
    if blocks_host:
        let_another_thread_run()
    results = call()
    if not blocks_host:
        let_another_thread_run()
    if runner.ep_engine.async_finish:
        results[-1].current_stream_wait()
    return results
