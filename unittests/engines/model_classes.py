"""A tiny checkpoint for each of FastDeploy's model classes that `tiny_models` lacks."""

from dataclasses import replace

import numpy as np
from tiny_models import (
    COMMON,
    EXPERT_WIDTH,
    EXPERTS,
    HEAD,
    HEADS,
    HIDDEN,
    NARROW,
    TOP_K,
    Model,
    attention,
    decoder,
    deepseek_v3,
    draw,
    ernie_moe,
    mlp,
    qwen2,
    qwen3_moe,
)

TOWER = 64
_VISION = {
    "depth": 1,
    "hidden_size": TOWER,
    "intermediate_size": 2 * TOWER,
    "num_heads": 2,
    "patch_size": 2,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "out_hidden_size": HIDDEN,
}
_IMAGES = {"image_token_id": 126, "video_token_id": 127}


def _like(model, architecture, model_type, shapes=(), **config):
    config = model.config | {"architectures": [architecture], "model_type": model_type} | config
    return replace(model, config=config, tensors=model.tensors | draw(dict(shapes)))


def _first_layer(model):
    tensors = {name: array for name, array in model.tensors.items() if "layers.1." not in name}
    experts = [key for key in model.config if "moe" in key or "expert" in key]
    config = {key: value for key, value in model.config.items() if key not in experts}
    return replace(model, config=config | {"num_hidden_layers": 1}, tensors=tensors)


def _tower(block, **layers):
    shapes = {"attn.qkv": (3 * TOWER, TOWER), "attn.proj": (TOWER, TOWER)}
    shapes |= {f"mlp.{name}": shape for name, shape in layers.items()}
    return _with_biases({f"{block}.{name}.weight": shape for name, shape in shapes.items()})


def _with_biases(shapes):
    return shapes | {name.replace(".weight", ".bias"): s[:1] for name, s in shapes.items()}


def qwen3():
    return _like(_first_layer(qwen3_moe()), "Qwen3ForCausalLM", "qwen3")


def qwen2_reward():
    head = _with_biases({"score.0.weight": (HIDDEN, HIDDEN), "score.2.weight": (2, HIDDEN)})
    return _like(qwen2(), "Qwen2ForProcessRewardModel", "qwen2", head)


def qwen2_5_vl():
    wide, back = (2 * TOWER, TOWER), (TOWER, 2 * TOWER)
    tower = _tower("visual.blocks.0", gate_proj=wide, up_proj=wide, down_proj=back)
    vision = _VISION | {"hidden_act": "silu", "in_chans": 3, "window_size": 8}
    config = _IMAGES | {"vision_config": vision | {"fullatt_block_indexes": [0]}}
    return _like(qwen2(), "Qwen2_5_VLForConditionalGeneration", "qwen2_5_vl", tower, **config)


def qwen3_vl(text=qwen3, architecture="Qwen3VLForConditionalGeneration", model_type="qwen3_vl"):
    wide, back = (2 * TOWER, TOWER), (TOWER, 2 * TOWER)
    tower = _tower("model.visual.blocks.0", linear_fc1=wide, linear_fc2=back)
    vision = _VISION | {"hidden_act": "gelu_pytorch_tanh", "in_channels": 3}
    vision |= {"num_position_embeddings": 4, "deepstack_visual_indexes": []}
    model, root = text(), "model.language_model"
    tensors = {name.replace("model.", f"{root}.", 1): a for name, a in model.tensors.items()}
    model = replace(model, tensors=tensors, root=root)
    return _like(model, architecture, model_type, tower, vision_config=vision, **_IMAGES)


def qwen3_vl_moe():
    model = qwen3_vl(qwen3_moe, "Qwen3VLMoeForConditionalGeneration", "qwen3_vl_moe")
    return replace(model, store=_stacked)


def _stacked(tensors, interleave=False):
    """Experts as transformers stacks them: [E, K, N], with gate and up in one."""
    tensors = dict(tensors)
    for first in [name for name in tensors if ".experts.0.down_proj." in name]:
        experts, kind = first.split(".0.down_proj.")
        gate, up, down = (
            np.stack([tensors.pop(f"{experts}.{e}.{part}_proj.{kind}").T for e in range(EXPERTS)])
            for part in ("gate", "up", "down")
        )
        both = np.stack([gate, up], -1 if interleave else -2).reshape(*gate.shape[:-1], -1)
        suffix = "_bias" * (kind == "bias")
        tensors[f"{experts}.gate_up_proj{suffix}"] = np.ascontiguousarray(both)
        tensors[f"{experts}.down_proj{suffix}"] = np.ascontiguousarray(down)
    return tensors


def ernie_dense(architecture="Ernie4_5_ForCausalLM"):
    return _like(_first_layer(ernie_moe()), architecture, "ernie4_5")


def ernie_dense_from_torch():
    model = ernie_dense("Ernie4_5ForCausalLM")
    config = {key.replace("dtype", "torch_dtype"): value for key, value in model.config.items()}
    return Model(config, {n.replace("ernie.", "model."): a for n, a in model.tensors.items()})


def ernie_draft():
    """The subfolder `mtp` of `ernie_moe`."""
    model, block = ernie_moe(), "ernie.mtp_block.0."
    names = [name for name in model.tensors if ".layers.0." in name]
    shapes = {name.replace("ernie.layers.0.", block): model.tensors[name].shape for name in names}
    shapes |= {f"ernie.mtp_{kind}_norm.0.weight": (HIDDEN,) for kind in ("emb", "hidden")}
    shapes["ernie.mtp_linear_proj.0.weight"] = HIDDEN, 2 * HIDDEN
    return replace(model, tensors=draw(shapes))


def ernie_vl():
    """Experts 0 to 3 are for text, and the wider 4 to 7 for images."""
    block = "ernie.layers.1.mlp"
    shapes = _tower("vision_model.blocks.0", fc1=(2 * TOWER, TOWER), fc2=(TOWER, 2 * TOWER))
    for expert in range(EXPERTS, 2 * EXPERTS):
        shapes |= mlp(f"{block}.experts.{expert}", 2 * NARROW)
    shapes[f"{block}.gate.weight_1"] = EXPERTS, HIDDEN
    shapes[f"{block}.moe_statics.e_score_correction_bias"] = 2, EXPERTS
    shapes["ernie.resampler_model.mlp.weight"] = HIDDEN, 4 * TOWER
    vision = _VISION | {"embed_dim": TOWER, "in_channels": 3, "mlp_ratio": 2, "hidden_act": "gelu"}
    config = {
        "vision_config": vision,
        "spatial_conv_size": 2,
        "temporal_conv_size": 2,
        "moe_num_experts": [EXPERTS, EXPERTS],
        "moe_intermediate_size": [NARROW, 2 * NARROW],
    }
    architecture = "Ernie4_5_VLMoeForConditionalGeneration"
    return _like(ernie_moe(), architecture, "ernie4_5_moe_vl", shapes, **config)


def ernie_vl_reward():
    head = mlp("rm_head", HIDDEN) | {"rm_head.down_proj.weight": (1, HIDDEN)}
    return _like(ernie_vl(), "Ernie4_5_VLMoeForProcessRewardModel", "ernie4_5_moe_vl", head)


def paddleocr_vl():
    layer = "visual.vision_model.encoder.layers.0"
    tower = {f"{layer}.self_attn.{n}_proj.weight": (TOWER, TOWER) for n in ("q", "k", "v", "out")}
    tower |= {f"{layer}.mlp.fc1.weight": (2 * TOWER, TOWER)}
    tower |= {"mlp_AR.linear_2.weight": (HIDDEN, 4 * TOWER)}
    vision = _VISION | {"num_hidden_layers": 1, "num_attention_heads": 2, "num_channels": 3}
    vision |= {"image_size": 4, "layer_norm_eps": 1e-6, "hidden_act": "gelu_pytorch_tanh"}
    architecture, text = "PaddleOCRVLForConditionalGeneration", ernie_dense_from_torch()
    return _like(text, architecture, "paddleocr_vl", tower, vision_config=vision, **_IMAGES)


def deepseek_v32(architecture="DeepseekV32ForCausalLM", model_type="deepseek_v32", **config):
    indexer = {"wq_b": (2 * HEAD, 256), "wk": (HEAD, HIDDEN), "weights_proj": (2, HIDDEN)}
    shapes = {
        f"model.layers.{layer}.self_attn.indexer.{name}.weight": shape
        for layer in (0, 1)
        for name, shape in indexer.items()
    }
    config |= {"index_head_dim": HEAD, "index_n_heads": 2, "index_topk": 8}
    return _like(deepseek_v3(), architecture, model_type, shapes, **config)


def glm_dsa():
    return deepseek_v32("GlmMoeDsaForCausalLM", "glm_moe_dsa", rope_parameters={"rope_theta": 1e4})


def glm_moe():
    """Layer 2 is its draft."""
    keys = ("routed", "shared", "top", "group", "first_k", "per_tok", "moe_", "torch")
    config = {k: v for k, v in deepseek_v3().config.items() if any(key in k for key in keys)}
    config |= {"head_dim": HEAD, "attention_bias": True, "use_qk_norm": False}
    projections = attention()
    projections |= {f"{n}_proj.bias": projections[f"{n}_proj.weight"][:1] for n in "qkv"}
    shapes = decoder("model", projections, 256) | mlp("model.layers.1.mlp.shared_experts", 256)
    shapes["model.layers.1.mlp.gate.e_score_correction_bias"] = (EXPERTS,)
    shapes |= {name.replace("layers.1.", "layers.2."): shape for name, shape in shapes.items()}
    shapes |= {f"model.layers.2.{n}norm.weight": (HIDDEN,) for n in ("e", "h", "shared_head.")}
    shapes["model.layers.2.eh_proj.weight"] = HIDDEN, 2 * HIDDEN
    model = Model(COMMON | config, {})
    return _like(model, "Glm4MoeForCausalLM", "glm4_moe", shapes, num_nextn_predict_layers=1)


def gpt_oss():
    layer = "model.layers.0"
    shapes = {n: s for n, s in decoder("model", attention(), 1).items() if ".1." not in n}
    shapes = {name: shape for name, shape in shapes.items() if ".mlp." not in name}
    shapes[f"{layer}.mlp.router.weight"] = EXPERTS, HIDDEN
    for expert in range(EXPERTS):
        shapes |= mlp(f"{layer}.mlp.experts.{expert}", EXPERT_WIDTH)
    shapes |= _with_biases({n: s for n, s in shapes.items() if "_proj" in n or "router" in n})
    tensors = draw(shapes | {f"{layer}.self_attn.sinks": (HEADS,)})
    # So large that the limit of 7 and the biases matter.
    tensors |= {n: (a * 8).astype(a.dtype) for n, a in tensors.items() if ".experts." in n}
    config = {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "torch_dtype": "bfloat16",
        "head_dim": HEAD,
        "num_hidden_layers": 1,
        "num_local_experts": EXPERTS,
        "num_experts_per_tok": TOP_K,
        "intermediate_size": EXPERT_WIDTH,
        "swiglu_limit": 7.0,
    }
    return Model(COMMON | config, tensors, store=lambda named: _stacked(named, interleave=True))


# Each of these is named by its own config.json. The drafts take their names from the main model.
ALL = (
    *(qwen2, qwen2_reward, qwen2_5_vl, qwen3, qwen3_moe, qwen3_vl, qwen3_vl_moe),
    *(ernie_dense, ernie_dense_from_torch, ernie_moe, ernie_vl, ernie_vl_reward, paddleocr_vl),
    *(deepseek_v3, deepseek_v32, glm_dsa, glm_moe, gpt_oss),
)
KEPT = "kv_b_proj", "weights_proj"  # in floating point
