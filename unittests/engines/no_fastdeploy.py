"""As little of FastDeploy as the methods need to run, for a GPU host or a CI that lacks it."""

import contextlib
import json
import logging
import sys
from types import ModuleType, SimpleNamespace

import deep_ep_stand_in
import paddle
from tiny_models import HEAD, HEADS, HIDDEN, KV_HEADS

_LAYERS = "fastdeploy.model_executor.layers"


class Linear(paddle.nn.Layer):
    with_bias, bias = False, None

    def __init__(self, fd_config, prefix, input_size, output_size, output_dim=True):
        super().__init__()
        vars(self).update(fd_config=fd_config, prefix=prefix)
        self.input_size, self.output_size = input_size, output_size
        self.quant_method = fd_config.quant_config.get_quant_method(self)
        self.quant_method.create_weights(self, model_format="torch", output_dim=output_dim)

    def forward(self, x):
        return self.quant_method.apply(self, x)


Linear.__module__ = f"{_LAYERS}.linear"


class QKV(Linear):
    num_heads, kv_num_heads, head_dim, num_kv_head_replicas = HEADS, KV_HEADS, HEAD, 1

    def __init__(self, fd_config, prefix):
        super().__init__(fd_config, prefix, HIDDEN, (HEADS + 2 * KV_HEADS) * HEAD)


class Row(Linear):
    def __init__(self, *sizes, reduce_results):
        super().__init__(*sizes, output_dim=False)


class Experts(paddle.nn.Layer):
    hidden_size, tp_size, tp_rank, ep_rank = HIDDEN, 1, 0, 0
    moe_tag, activation, with_bias, topk_method, gate_correction_bias = (
        "",
        "swiglu",
        False,
        "",
        None,
    )

    def __init__(self, fd_config, **sizes):
        super().__init__()
        vars(self).update(sizes, fd_config=fd_config)
        self.ep_size = fd_config.parallel_config.expert_parallel_size
        self.num_local_experts = self.num_experts // self.ep_size
        self.quant_method = fd_config.quant_config.get_quant_method(self)
        self.quant_method.create_weights(self)

    def forward(self, x, gate):
        return self.quant_method.apply(self, x, gate)


class ExpertsMethod:
    def __init__(self, quant_config):
        self.quant_config = quant_config
        self.ep_prefill_runner, self.ep_decoder_runner = Prefill(), Decode()

    def apply(self, layer, x, gate, topk_ids_hookfunc=None, shared_experts=None):
        phase = layer.fd_config.model_config.moe_phase.phase
        return getattr(self, f"apply_ep_{phase}" if layer.ep_size > 1 else "apply_tp")(
            layer, x, gate
        )


class Runner:
    buffer = deep_ep_stand_in.Buffer(None)
    ep_engine = SimpleNamespace(async_finish=True)

    def moe_select(self, layer, gate_out):
        return sys.modules["fastdeploy.model_executor.ops.gpu"].moe_topk_select(gate_out)


class Prefill(Runner):
    def dispatch(self, x, ids, weights, x_scale_tensor, previous_event):
        tokens = x if x_scale_tensor is None else (x, x_scale_tensor)
        return self.buffer.dispatch(tokens, ids, weights)

    def combine(self, tmp_ffn_out, handle, recv_topk_weights, event):
        y, _, event = self.buffer.combine(tmp_ffn_out)
        return y, event


class Decode(Runner):
    def dispatch(self, x, ids, weights, use_fp8):
        return self.buffer.low_latency_dispatch(x, use_fp8=use_fp8)[:3]

    def combine(self, ffn_out, topk_idx, topk_weights, handle):
        return self.buffer.low_latency_combine(ffn_out)[0]


def _empty(name, *bases):
    return type(name, bases, {})


_MODULES = {
    "paddleformers.utils.log": {"logger": logging.getLogger(__name__)},
    "fastdeploy.envs": {"FD_DETERMINISTIC_MODE": False, "FD_ENABLE_MODEL_LOAD_CACHE": False},
    "fastdeploy.worker.tbo": {"let_another_thread_run": lambda: None},
    "fastdeploy.model_executor.utils": {"create_parameter_and_copy": None},
    "fastdeploy.model_executor.ops.gpu": {"moe_topk_select": None},
    f"{_LAYERS}.linear": {
        "LinearBase": Linear,
        "QKVParallelLinear": QKV,
        "RowParallelLinear": Row,
        "MergedColumnParallelLinear": _empty("Merged", Linear),
        "MergedReplicatedLinear": _empty("Replicated", Linear),
        "UnquantizedLinearMethod": _empty("Method"),
    },
    f"{_LAYERS}.moe.moe": {"FusedMoE": Experts},
    f"{_LAYERS}.moe.fused_moe_backend_base": {"MoEMethodBase": ExpertsMethod},
    f"{_LAYERS}.moe.ep": {
        "deep_ep": deep_ep_stand_in,
        "EPRunner": Runner,
        "EPPrefillRunner": Prefill,
        "EPDecoderRunner": Decode,
    },
    f"{_LAYERS}.quantization.mix_quant": {"MixQuantConfig": None},
    f"{_LAYERS}.quantization.quant_base": {"QuantConfigBase": _empty("Config")},
}


@contextlib.contextmanager
def installed():
    """The plug-in's modules keep what they have imported, but no other test finds these."""
    modules = {}
    for name, contents in _MODULES.items():
        parts = name.split(".")
        for end in range(1, len(parts) + 1):
            module = modules.setdefault(own := ".".join(parts[:end]), ModuleType(own))
            if end > 1:
                setattr(modules[own.rpartition(".")[0]], parts[end - 1], module)
        vars(module).update(contents)
    real = {name: sys.modules[name] for name in modules.keys() & sys.modules.keys()}
    sys.modules.update(modules)
    yield
    for name in modules:
        del sys.modules[name]
    sys.modules.update(real)


def configure(folder, quantization, data_parallel_size=1, **_):
    from paddle_qgemm.engines.fastdeploy.config import QGemmConfig

    config = json.loads((folder / "config.json").read_text())
    model = SimpleNamespace(**config, model=folder, model_config=config, model_format="torch")
    vars(model).update(prefix_layer_name="layers", start_layer_index=0)
    model.moe_num_experts, model.moe_phase = config["num_experts"], SimpleNamespace(phase="decode")
    parallel = SimpleNamespace(tensor_parallel_size=1, tensor_parallel_rank=0)
    parallel.expert_parallel_size, parallel.use_internode_ll_two_stage = data_parallel_size, False
    return SimpleNamespace(
        model_config=model,
        parallel_config=parallel,
        quant_config=QGemmConfig.from_config(json.loads(quantization)),
        load_config=SimpleNamespace(dynamic_load_weight=False, load_choices="default_v1"),
        eplb_config=SimpleNamespace(enable_eplb=False),
        graph_opt_config=SimpleNamespace(graph_opt_level=0),
        scheduler_config=SimpleNamespace(),
    )
