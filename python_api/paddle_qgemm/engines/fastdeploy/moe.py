"""The method of FastDeploy's `FusedMoE`: tensor parallelism, and both phases over DeepEP."""

from collections.abc import Callable
from typing import Any

import paddle
from fastdeploy import envs
from fastdeploy.model_executor.layers.moe import moe as fused_moe
from fastdeploy.model_executor.layers.moe.fused_moe_backend_base import MoEMethodBase
from fastdeploy.model_executor.ops import gpu as gpu_ops

from ... import formats
from ...formats.tiling import TILE
from ...operators.quantize import quantize
from .errors import about
from .experts import Experts
from .interface import EXECUTOR, find, require
from .traced import TracedMoE

Hook = Callable[..., None] | None

_MOE = f"{EXECUTOR}.layers.moe"
_TAKE_TURNS = "fastdeploy.worker.tbo:let_another_thread_run"


class MoEMethod(MoEMethodBase):
    """Runs a rank's experts as `layer.packed`. Routing and communication are FastDeploy's."""

    def __init__(self, quant_config: Any, name: str, experts: Experts) -> None:
        super().__init__(quant_config)
        self._name, self._experts = name, experts
        self.runs_as = " and ".join(dict.fromkeys(filter(None, experts.methods))) or None
        self.on_routed: Hook = None  # gets this rank's tokens, ids and weights, before any dispatch

    def init_ep(self, layer: Any) -> None:
        if not self.quant_config.is_dry_run:
            super().init_ep(layer)

    def create_weights(self, layer: Any, **_: Any) -> None:
        """The experts come from the folder, and not through the model's `load_weights`."""
        scheduler = layer.fd_config.scheduler_config
        self._fuses_scores = getattr(scheduler, "enable_moe_scores_elementwise_fuse", False)
        # DeepEP's FP8 has a scale for every 128 channels. Other widths cross it in bfloat16.
        format = self._experts.methods[0]
        is_fp8 = format in formats.NAMES and layer.hidden_size % TILE == 0
        self._granularity = formats.get(format).x_granularity if format and is_fp8 else None

    def process_weights_after_loading(self, layer: Any) -> None:
        """Packing waits until the model is checked."""

    def check(self, layer: Any) -> None:
        if set(self._experts.methods) <= set(formats.NAMES):  # a dry run also has FastDeploy's
            with about(self._name):
                self._experts.check(layer)
            self._check_calls(layer)

    def _check_calls(self, layer: Any) -> None:
        apply = "self layer x gate topk_ids_hookfunc shared_experts"
        require(f"{_MOE}.fused_moe_backend_base:MoEMethodBase.apply", apply, is_all=True)
        if layer.ep_size > 1:
            self._check_deep_ep(layer.fd_config)
        elif layer.topk_method == "noaux_tc":
            require(
                f"{_MOE}.moe:get_moe_scores",
                "gating_output n_group topk_group top_k routed_scaling_factor "
                "e_score_correction_bias renormalize",
                "topk_reduce_func" + " use_fused_cast" * self._fuses_scores,
            )
        elif not self.quant_config.is_dry_run:
            find(f"{EXECUTOR}.ops.gpu:moe_topk_select")

    def _check_deep_ep(self, fd_config: Any) -> None:
        if fd_config.graph_opt_config.graph_opt_level:
            raise ValueError(
                "DeepEP cannot be part of a static graph; with --enable-expert-parallel, leave "
                "graph_opt_level at 0"
            )
        if fd_config.parallel_config.use_internode_ll_two_stage and not self._granularity:
            raise ValueError(
                f"--use-internode-ll-two-stage sends only FP8 tokens, and {self._name} in "
                f"{self.runs_as} takes them in bfloat16"
            )
        self._take_turns = find(_TAKE_TURNS)
        if not self.quant_config.is_dry_run:
            require(f"{_MOE}.ep:EPRunner.moe_select", "self layer gate_out")
            require(
                f"{_MOE}.ep:EPDecoderRunner.combine", "self ffn_out topk_idx topk_weights handle"
            )
            require(
                f"{_MOE}.ep:EPPrefillRunner.combine",
                "self tmp_ffn_out handle recv_topk_weights event",
            )

    def pack(self, layer: Any) -> None:
        with about(self._name):
            layer.packed = TracedMoE(
                *self._experts.pack(),
                first_expert=0,  # the ids that reach it are local
                # DeepEP delivers only tokens with an expert here, which is a choice among fewer.
                total_experts=layer.num_local_experts * min(layer.ep_size, layer.top_k),
                batch_invariant=envs.FD_DETERMINISTIC_MODE,
            )
        del self._experts

    def apply_tp(
        self, layer: Any, x: paddle.Tensor, gate: Any, topk_ids_hookfunc: Hook = None
    ) -> paddle.Tensor:
        ids, weights = _select(layer, gate(x), self._fuses_scores)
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
        ids, weights = self._select_across_ranks(runner, layer, x, gate, topk_ids_hookfunc)
        tokens, scales = quantize(x, self._granularity) if self._granularity else (x, None)
        # DeepEP carries a scale for each block. Repeating a token's spares it a second rounding.
        per_token = self._granularity == "token"
        if per_token:
            scales = paddle.tile(scales, [1, x.shape[-1] // TILE])

        ready = deep_ep.Buffer.capture()
        received, row_ids, row_weights, _, handle, _ = self._exchange(
            lambda: runner.dispatch(
                tokens, ids, weights, x_scale_tensor=scales, previous_event=ready
            ),
        )
        rows, row_scales = received if self._granularity else (received, None)
        if per_token and row_scales is not None:
            row_scales = row_scales[:, :1]
        sums = layer.packed(rows, row_ids, row_weights, x_scale=row_scales)
        shared = None if shared_experts is None else shared_experts(x)

        summed = deep_ep.Buffer.capture()
        y, _ = self._exchange(lambda: runner.combine(sums, handle, row_weights, summed))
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
        ids, weights = self._select_across_ranks(runner, layer, x, gate, topk_ids_hookfunc)
        is_fp8 = self._granularity is not None
        received, counts, handle = runner.dispatch(x, ids, weights, use_fp8=is_fp8)
        rows, scales = received if is_fp8 else (received, None)
        # The other ranks are taken to have as many tokens as this one.
        expected = max(1, x.shape[0] * layer.top_k // layer.num_local_experts)
        outputs = layer.packed.masked(rows, counts, scales, expected_rows=expected)
        shared = None if shared_experts is None else shared_experts(x)
        y = runner.combine(outputs, ids, weights, handle)
        return y if shared is None else y + shared

    def _select_across_ranks(
        self, runner: Any, layer: Any, x: paddle.Tensor, gate: Any, hook: Hook
    ) -> tuple[paddle.Tensor, paddle.Tensor]:
        ids, weights = runner.moe_select(layer, gate(x).astype("float32"))
        if hook is not None:
            hook(topk_ids=ids)
        if self.on_routed is not None:
            self.on_routed(x, ids, weights)
        return ids, weights

    def _exchange(self, call: Callable[[], tuple[Any, ...]]) -> tuple[Any, ...]:
        """Run an all-to-all, whose last result is its event, and make the stream wait for it.

        With two-batch overlap the other batch computes meanwhile. A dispatch of unknown size blocks
        the host, so then that batch must be launched first.
        """
        runner = self.ep_prefill_runner
        blocks_host = runner.num_worst_tokens <= 0
        if blocks_host:
            self._take_turns()
        results = call()
        if not blocks_host:
            self._take_turns()
        if runner.ep_engine.async_finish:
            results[-1].current_stream_wait()
        return results


def _select(
    layer: Any, logits: paddle.Tensor, is_fused: bool
) -> tuple[paddle.Tensor, paddle.Tensor]:
    """Return the ids and weights that FastDeploy's own methods choose."""
    bias = layer.gate_correction_bias
    if layer.topk_method != "noaux_tc":
        return gpu_ops.moe_topk_select(logits.astype("float32"), bias, layer.top_k, True, False)
    fusing = {"use_fused_cast": True} if is_fused else {}  # the first builds of 2.6 lack it
    _, weights, ids = fused_moe.get_moe_scores(
        logits if is_fused else logits.astype("float32"),
        layer.n_group,
        layer.topk_group,
        layer.top_k,
        layer.routed_scaling_factor,
        bias,
        layer.renormalize,
        topk_reduce_func=layer.topk_reduce_func,
        **fusing,
    )
    return ids, weights
