"""Tiny random checkpoints, with the names and layouts of real ones."""

import json
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from safetensors.numpy import save_file

from paddle_qgemm.formats import block_fp8
from support.command import succeed
from support.numbers import BF16, FP32

HIDDEN, HEAD, EXPERTS, TOP_K, VOCABULARY = 256, 128, 4, 2, 128
HEADS, KV_HEADS = 4, 2
TOKENS = range(0, VOCABULARY, 5)
# Two ranks share three blocks and two and a half unevenly. One block leaves a rank idle.
DENSE_WIDTH, EXPERT_WIDTH, NARROW = 384, 320, 128

COMMON = {
    "hidden_size": HIDDEN,
    "intermediate_size": DENSE_WIDTH,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "num_hidden_layers": 2,
    "vocab_size": VOCABULARY,
    "hidden_act": "silu",
    "rope_theta": 10000,
    "tie_word_embeddings": False,
}


@dataclass
class Model:
    """`tensors` holds linear weights as [N, K], with q, k, v, gate and up apart."""

    config: dict
    tensors: dict
    root: str = "model"
    store: Callable = dict  # gives the tensors of a checkpoint that holds them otherwise

    @property
    def is_torch(self):
        return "torch_dtype" in self.config

    def linears(self):
        return [name for name in self.tensors if "_proj" in name and name.endswith(".weight")]

    def stored(self):
        """Paddle's checkpoints are [K, N], and fuse their projections."""
        tensors = self.store(self.tensors)
        if self.is_torch:
            return tensors
        for fused, parts in {"qkv": ("q", "k", "v"), "up_gate": ("gate", "up")}.items():
            for first in [name for name in tensors if f".{parts[0]}_proj." in name]:
                names = [first.replace(f".{parts[0]}_", f".{part}_") for part in (*parts, fused)]
                tensors[names[-1]] = np.concatenate([tensors.pop(name) for name in names[:-1]])
        return {
            name: np.ascontiguousarray(array.T) if is_linear else array
            for name, array in tensors.items()
            for is_linear in [array.ndim == 2 and "embed" not in name and "bias" not in name]
        }

    def save(self, folder, tensors=None, **config):
        folder.mkdir(parents=True)
        (folder / "config.json").write_text(json.dumps(self.config | config))
        metadata = {"format": "pt" if self.is_torch else "np"}
        save_file(tensors or self.stored(), folder / "model.safetensors", metadata)
        return folder

    def in_block_fp8(self):
        """Returns the tensors and the config of DeepSeek's kind of checkpoint, or FastDeploy's."""
        tensors = self.stored()
        for name in [name for name in tensors if "_proj" in name]:
            values, scales = block_fp8.quantize(tensors.pop(name))
            if self.is_torch:
                tensors |= {name: values, f"{name}_scale_inv": scales}
            else:
                quantized = name.replace(".weight", ".quant_weight")
                tensors |= {quantized: values.view(np.int8), f"{name}_scale": scales}
        if self.is_torch:
            return tensors, {"quant_method": "fp8", "weight_block_size": [128, 128]}
        kinds = dict.fromkeys(["dense_quant_type", "moe_quant_type"], "block_wise_fp8")
        return tensors, {"quantization": "mix_quant", **kinds}


def convert(source, destination, format, *options):
    prune = ["--prune", "magnitude"] if format == "sparse_fp8" else []
    named = ["--format", format] if format else []
    succeed("convert", source, destination, *named, "--jobs", 1, *prune, *options)
    return destination


def flag(format):
    """The value of --quantization that packs every layer in this format."""
    keys = {"quantization": f"qgemm_{format}", "dense_quant_type": format}
    return json.dumps(keys | {"prune": "magnitude"} if "sparse" in format else keys)


def draw(shapes):
    tensors = {}
    for name, shape in shapes.items():
        values = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, FP32)
        values = 1 + values / 8 if "norm" in name else values / np.sqrt(shape[-1], dtype=FP32)
        tensors[name] = values.astype(BF16)
    return tensors


def mlp(prefix, width):
    shapes = {"gate": (width, HIDDEN), "up": (width, HIDDEN), "down": (HIDDEN, width)}
    return {f"{prefix}.{name}_proj.weight": shape for name, shape in shapes.items()}


def decoder(root, projections, expert_width):
    """Layer 0 is dense, and layer 1 has experts."""
    shapes = {f"{root}.embed_tokens.weight": (VOCABULARY, HIDDEN), f"{root}.norm.weight": (HIDDEN,)}
    shapes["lm_head.weight"] = VOCABULARY, HIDDEN
    for layer in f"{root}.layers.0", f"{root}.layers.1":
        shapes |= {f"{layer}.self_attn.{name}": shape for name, shape in projections.items()}
        for norm in "input", "post_attention":
            shapes[f"{layer}.{norm}_layernorm.weight"] = (HIDDEN,)
    shapes |= mlp(f"{root}.layers.0.mlp", DENSE_WIDTH)
    shapes[f"{root}.layers.1.mlp.gate.weight"] = EXPERTS, HIDDEN
    for expert in range(EXPERTS):
        shapes |= mlp(f"{root}.layers.1.mlp.experts.{expert}", expert_width)
    return shapes


def attention(head=HEAD):
    rows = {"q": HEADS * head, "k": KV_HEADS * head, "v": KV_HEADS * head}
    shapes = {f"{name}_proj.weight": (n, HIDDEN) for name, n in rows.items()}
    return shapes | {"o_proj.weight": (HIDDEN, HEADS * head)}


def qwen3_moe(head=HEAD):
    config = {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "torch_dtype": "bfloat16",
        "head_dim": head,
        "num_experts": EXPERTS,
        "num_experts_per_tok": TOP_K,
        "moe_intermediate_size": EXPERT_WIDTH,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [0],
    }
    projections = attention(head) | {"q_norm.weight": (head,), "k_norm.weight": (head,)}
    return Model(COMMON | config, draw(decoder("model", projections, EXPERT_WIDTH)))


def ernie_moe():
    config = {
        "architectures": ["Ernie4_5_MoeForCausalLM"],
        "model_type": "ernie4_5_moe",
        "dtype": "bfloat16",
        "head_dim": HEAD,
        "moe_num_experts": EXPERTS,
        "moe_k": TOP_K,
        "moe_intermediate_size": NARROW,
        "moe_num_shared_experts": 2,
        "moe_layer_start_index": 1,
        "moe_use_aux_free": True,
    }
    shapes = decoder("ernie", attention(), NARROW)
    shapes |= mlp("ernie.layers.1.mlp.shared_experts", 2 * NARROW)
    shapes["ernie.layers.1.mlp.moe_statics.e_score_correction_bias"] = 1, EXPERTS
    return Model(COMMON | config, draw(shapes), "ernie")


def qwen2():
    """A dense model with biases on q, k and v."""
    config = {"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2"}
    config |= {"torch_dtype": "bfloat16", "num_hidden_layers": 1}
    projections = attention(HIDDEN // HEADS)
    projections |= {f"{n}_proj.bias": projections[f"{n}_proj.weight"][:1] for n in "qkv"}
    shapes = decoder("model", projections, NARROW)
    return Model(COMMON | config, draw({n: s for n, s in shapes.items() if ".1." not in n}))


def deepseek_v3():
    config = {
        "architectures": ["DeepseekV3ForCausalLM"],
        "model_type": "deepseek_v3",
        "torch_dtype": "bfloat16",
        "num_key_value_heads": HEADS,
        "q_lora_rank": 256,
        "kv_lora_rank": 128,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "first_k_dense_replace": 1,
        "n_routed_experts": EXPERTS,
        "n_shared_experts": 1,
        "num_experts_per_tok": TOP_K,
        "moe_intermediate_size": 256,
        "topk_method": "noaux_tc",
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
    }
    projections = {
        "q_a_proj.weight": (256, HIDDEN),
        "q_a_layernorm.weight": (256,),
        "q_b_proj.weight": (HEADS * 192, 256),
        "kv_a_proj_with_mqa.weight": (192, HIDDEN),
        "kv_a_layernorm.weight": (128,),
        "kv_b_proj.weight": (HEADS * 256, 128),
        "o_proj.weight": (HIDDEN, HEADS * 128),
    }
    shapes = decoder("model", projections, 256) | mlp("model.layers.1.mlp.shared_experts", 256)
    shapes["model.layers.1.mlp.gate.e_score_correction_bias"] = (EXPERTS,)
    return Model(COMMON | config, draw(shapes))
