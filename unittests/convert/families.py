"""Tiny checkpoints with the names and size relations of real families.

They follow the modelling code of transformers 5.27 and PaddleFormers 1.2, and the names that those
read from released files. Sizes coincide where real ones do, since that is what misleads.
"""

import re

import numpy as np
from checkpoints import normal

H, HEADS, KV_HEADS, D, E = 256, 4, 2, 128, 2
TOWER = 128  # a tower's MLP is as wide as the text model


class Family:
    """Builds a source, and with it the weights that a right conversion packs."""

    def __init__(self, rng):
        self.rng, self.writer, self.layout = rng, "pt", "nk"
        self.tensors, self.config = {}, {}
        self.packed = {}  # by name, as [N, K] or [E, N, K]
        self.second_rank = {}  # the rows and columns of those that two ranks share

    def plain(self, name, *shape):
        self.tensors[name] = normal(self.rng, *shape)

    def matrix(self, name, n, k, bias=False):
        weight = normal(self.rng, n, k)
        self.tensors[f"{name}.weight"] = weight.T if self.layout == "kn" else weight
        if bias:
            self.plain(f"{name}.bias", n)
        return weight

    def linear(self, name, n, k, bias=False, rows=None, columns=None):
        self.expect(f"{name}.weight", self.matrix(name, n, k, bias), rows, columns)

    def expect(self, name, weight, rows=None, columns=None):
        self.packed[name] = weight
        if rows or columns:
            n, k = weight.shape[-2:]
            self.second_rank[name] = rows or (range(n),), columns or range(k)

    def column_parallel(self, name, sections, k, bias=False):
        starts = np.cumsum([0, *sections])
        rows = tuple(range(at + n // 2, at + n) for at, n in zip(starts, sections, strict=False))
        self.linear(name, sum(sections), k, bias, rows=rows)

    def row_parallel(self, name, n, k, bias=False):
        self.linear(name, n, k, bias, columns=range(k // 2, k))

    def text(self, model_type, prefix="model", layers=1, head="lm_head", **config):
        """Returns the names of the layers."""
        self.config = {
            "model_type": model_type,
            "hidden_size": H,
            "num_hidden_layers": layers,
            "num_attention_heads": HEADS,
            "num_key_value_heads": KV_HEADS,
            "head_dim": D,
            "hidden_act": "silu",
        } | config
        self.plain(f"{prefix}.embed_tokens.weight", 40, H)
        self.plain(f"{prefix}.norm.weight", H)
        if head:
            self.plain(f"{head}.weight", 40, H)
        names = [f"{prefix}.layers.{number}" for number in range(layers)]
        for name in names:
            self.plain(f"{name}.input_layernorm.weight", H)
        return names

    def with_tower(self, model_type, **vision):
        vision = {"hidden_size": TOWER, "intermediate_size": H} | vision
        self.config = {
            "model_type": model_type,
            "text_config": self.config,
            "vision_config": vision,
        }

    def attention(
        self, block, hidden=H, q=HEADS * D, kv=KV_HEADS * D, gated=1, o="o_proj", bias=False
    ):
        for name, n in {"q": gated * q, "k": kv, "v": kv}.items():
            self.column_parallel(f"{block}.{name}_proj", [n], hidden, bias)
        self.row_parallel(f"{block}.{o}", hidden, q)

    def tower_attention(self, block, o="o_proj", bias=False):
        """Its two heads of 64 make one block, so the second rank gets nothing."""
        nothing = range(TOWER, TOWER)
        for name in "qkv":
            self.linear(f"{block}.{name}_proj", TOWER, TOWER, bias, rows=(nothing,))
        self.linear(f"{block}.{o}", TOWER, TOWER, bias)
        self.second_rank[f"{block}.{o}.weight"] = (range(TOWER),), nothing

    def fused_tower_attention(self, block, bias=True):
        self.plain(f"{block}.norm1.weight", TOWER)
        self.linear(f"{block}.attn.qkv", 3 * TOWER, TOWER, bias)
        self.linear(f"{block}.attn.proj", TOWER, TOWER, bias)

    def mlp(self, block, width, hidden=H, names=("gate_proj", "up_proj", "down_proj"), bias=False):
        *ups, down = names
        for up in ups:
            fused = 2 if up in ("gate_up_proj", "up_gate_proj") else 1
            self.column_parallel(f"{block}.{up}", [width] * fused, hidden, bias)
        self.row_parallel(f"{block}.{down}", hidden, width, bias)

    def experts(
        self, block, width, names=("gate_proj", "up_proj", "down_proj"), first=0, home=None
    ):
        *ups, down = names
        numbers, n = range(first, first + E), 2 * width // len(ups)
        gate_up = [
            np.concatenate([self.matrix(f"{block}.{e}.{up}", n, H) for up in ups]) for e in numbers
        ]
        downs = [self.matrix(f"{block}.{e}.{down}", H, width) for e in numbers]
        self._expect_experts(f"{home or block}.{{}}.weight", np.stack(gate_up), np.stack(downs))

    def stacked_experts(self, block, width, turned):
        weights = normal(self.rng, E, 2 * width, H), normal(self.rng, E, H, width)
        for name, weight in zip(("gate_up_proj", "down_proj"), weights, strict=True):
            self.tensors[f"{block}.{name}"] = weight.swapaxes(1, 2) if turned else weight
        self._expect_experts(f"{block}.{{}}", *weights)

    def _expect_experts(self, name, gate_up, down):
        width = down.shape[-1]
        half = range(width // 2, width)
        self.expect(
            name.format("gate_up_proj"), gate_up, (half, range(width + half.start, 2 * width))
        )
        self.expect(name.format("down_proj"), down, columns=half)


def deepseek_v32(m):
    sizes = {"kv_lora_rank": 64, "q_lora_rank": 96, "n_routed_experts": E, "head_dim": 64}
    layers = m.text(
        "deepseek_v32", layers=2, num_key_value_heads=HEADS, num_nextn_predict_layers=1, **sizes
    )
    for layer in (*layers, "model.layers.2"):
        block = f"{layer}.self_attn"
        m.linear(f"{block}.q_a_proj", 96, H)
        m.linear(f"{block}.kv_a_proj_with_mqa", 64 + 64, H)
        m.column_parallel(f"{block}.q_b_proj", [HEADS * (128 + 64)], 96)
        m.column_parallel(f"{block}.kv_b_proj", [HEADS * (128 + 128)], 64)
        m.row_parallel(f"{block}.o_proj", H, HEADS * 128)
        for name, shape in {"wq_b": (2 * 128, 96), "wk": (128, H), "weights_proj": (2, H)}.items():
            m.linear(f"{block}.indexer.{name}", *shape)
    m.mlp(f"{layers[0]}.mlp", 512)
    for layer in (layers[1], "model.layers.2"):
        m.matrix(f"{layer}.mlp.gate", E, H)
        m.plain(f"{layer}.mlp.gate.e_score_correction_bias", E)
        m.experts(f"{layer}.mlp.experts", 256)
        m.mlp(f"{layer}.mlp.shared_experts", 256)
    m.linear("model.layers.2.eh_proj", H, 2 * H)
    m.matrix("model.layers.2.shared_head.head", 40, H)


def qwen3_moe(m, stacked=False):
    (layer,) = m.text("qwen3_moe", num_experts=E)
    m.attention(f"{layer}.self_attn")
    m.plain(f"{layer}.self_attn.q_norm.weight", D)
    m.matrix(f"{layer}.mlp.gate", E, H)
    if stacked:
        m.stacked_experts(f"{layer}.mlp.experts", 256, turned=False)
    else:
        m.experts(f"{layer}.mlp.experts", 256)


def qwen3_moe_stacked(m):
    qwen3_moe(m, stacked=True)


def qwen3_next(m):
    linear, full = m.text("qwen3_next", layers=2, num_experts=E)
    value = HEADS * D  # as wide as attention's output
    m.linear(f"{linear}.linear_attn.in_proj_qkvz", 2 * 256 + 2 * value, H)
    m.linear(f"{linear}.linear_attn.in_proj_ba", 2 * HEADS, H)
    m.linear(f"{linear}.linear_attn.out_proj", H, value)
    m.plain(f"{linear}.linear_attn.conv1d.weight", 2 * 256 + value, 1, 4)
    m.attention(f"{full}.self_attn", gated=2)
    for layer in (linear, full):
        m.matrix(f"{layer}.mlp.gate", E, H)
        m.matrix(f"{layer}.mlp.shared_expert_gate", 1, H)
        m.experts(f"{layer}.mlp.experts", 256)
        m.mlp(f"{layer}.mlp.shared_expert", 256)


def qwen3_vl_moe(m):
    (layer,) = m.text("qwen3_vl_moe_text", "model.language_model", num_experts=E)
    m.attention(f"{layer}.self_attn")
    m.matrix(f"{layer}.mlp.gate", E, H)
    m.stacked_experts(f"{layer}.mlp.experts", 256, turned=True)
    m.with_tower("qwen3_vl_moe", num_heads=2, out_hidden_size=H)
    names = "linear_fc1", "linear_fc2"
    m.fused_tower_attention("model.visual.blocks.0")
    m.mlp("model.visual.blocks.0.mlp", H, TOWER, names, bias=True)
    m.plain("model.visual.pos_embed.weight", 16, TOWER)
    m.plain("model.visual.patch_embed.proj.weight", TOWER, 3, 2, 4, 4)
    for merger in ("model.visual.merger", "model.visual.deepstack_merger_list.0"):
        m.column_parallel(f"{merger}.linear_fc1", [4 * TOWER], 4 * TOWER, bias=True)
        m.row_parallel(f"{merger}.linear_fc2", H, 4 * TOWER, bias=True)


def glm4_moe(m, prefix="model"):
    dense, sparse = m.text("glm4_moe", prefix, layers=2, n_routed_experts=E)
    for layer in (dense, sparse):
        m.attention(f"{layer}.self_attn", bias=True)
    m.mlp(f"{dense}.mlp", 512)
    m.matrix(f"{sparse}.mlp.gate", E, H)
    m.experts(f"{sparse}.mlp.experts", 256)
    m.mlp(f"{sparse}.mlp.shared_experts", 256)


def glm4v_moe(m):
    glm4_moe(m, "model.language_model")
    m.with_tower("glm4v_moe", num_heads=2, out_hidden_size=H, intermediate_size=512)
    m.fused_tower_attention("model.visual.blocks.0", bias=False)
    m.mlp("model.visual.blocks.0.mlp", H, TOWER)
    shapes = {"proj": (H, H), "gate_proj": (512, H), "up_proj": (512, H), "down_proj": (H, 512)}
    for name, shape in shapes.items():
        m.linear(f"model.visual.merger.{name}", *shape)
    m.plain("model.visual.embeddings.position_embedding.weight", 16, TOWER)
    m.plain("model.visual.downsample.weight", H, TOWER, 2, 2)


def ernie4_5_moe(m):
    dense, sparse = m.text("ernie4_5_moe", layers=2, head=None, moe_num_experts=E)
    for layer in (dense, sparse):
        m.attention(f"{layer}.self_attn")
    m.mlp(f"{dense}.mlp", 512)
    m.matrix(f"{sparse}.mlp.gate", E, H)
    m.plain(f"{sparse}.mlp.moe_statics.e_score_correction_bias", 1, E)
    m.experts(f"{sparse}.mlp.experts", 256)
    m.mlp(f"{sparse}.mlp.shared_experts", 512)
    m.attention("model.mtp_block.0.self_attn")
    m.linear("model.mtp_linear_proj.0", H, 2 * H)


def ernie4_5_moe_paddle(m):
    m.writer, m.layout = "np", "kn"
    dense, sparse = m.text(
        "ernie4_5_moe", layers=2, moe_num_experts=E, paddleformers_version="1.2.0"
    )
    fused = "up_gate_proj", "down_proj"
    for layer in (dense, sparse):
        m.column_parallel(f"{layer}.self_attn.qkv_proj", [(HEADS + 2 * KV_HEADS) * D], H)
        m.row_parallel(f"{layer}.self_attn.o_proj", H, HEADS * D)
    m.mlp(f"{dense}.mlp", 512, names=fused)
    m.matrix(f"{sparse}.mlp.gate", E, H)
    m.experts(f"{sparse}.mlp.experts", 256, fused)
    m.mlp(f"{sparse}.mlp.shared_experts", 512, names=fused)


def ernie4_5_moe_vl(m):
    vision = {"embed_dim": TOWER, "hidden_size": TOWER, "num_heads": 2}
    (layer,) = m.text("ernie4_5_moe_vl", head=None, moe_num_experts=[E, E], vision_config=vision)
    m.attention(f"{layer}.self_attn")
    m.plain(f"{layer}.mlp.gate.weight", H, E)
    m.plain(f"{layer}.mlp.gate.weight_1", H, E)
    m.experts(f"{layer}.mlp.experts", 512, home=f"{layer}.mlp.experts.0-1")
    m.experts(f"{layer}.mlp.experts", 256, first=E, home=f"{layer}.mlp.experts.2-3")
    m.mlp(f"{layer}.mlp.shared_experts", 1024)
    m.fused_tower_attention("vision_model.blocks.0")
    m.mlp("vision_model.blocks.0.mlp", 4 * TOWER, TOWER, ("fc1", "fc2"), bias=True)
    m.matrix("vision_model.patch_embed.proj", TOWER, 48)
    for name, shape in {
        "spatial_linear.0": (512, 512),
        "temporal_linear.0": (512, 1024),
        "mlp": (H, 512),
    }.items():
        m.linear(f"model.resampler_model.{name}", *shape, bias=True)


def llama4(m):
    (layer,) = m.text(
        "llama4_text", "language_model.model", head="language_model.lm_head", num_local_experts=E
    )
    m.attention(f"{layer}.self_attn")
    m.matrix(f"{layer}.feed_forward.router", E, H)
    m.stacked_experts(f"{layer}.feed_forward.experts", 512, turned=True)
    m.mlp(f"{layer}.feed_forward.shared_expert", 512)
    m.with_tower("llama4", num_attention_heads=2)
    m.tower_attention("vision_model.model.layers.0.self_attn", bias=True)
    m.mlp("vision_model.model.layers.0.mlp", H, TOWER, ("fc1", "fc2"), bias=True)
    m.matrix("vision_model.patch_embedding.linear", TOWER, 48)
    m.column_parallel("vision_model.vision_adapter.mlp.fc1", [512], H)
    m.row_parallel("vision_model.vision_adapter.mlp.fc2", 512, 512)
    m.linear("multi_modal_projector.linear_1", H, 512)


def mixtral(m):
    (layer,) = m.text("mixtral", num_local_experts=E)
    m.attention(f"{layer}.self_attn")
    m.matrix(f"{layer}.block_sparse_moe.gate", E, H)
    m.experts(f"{layer}.block_sparse_moe.experts", 512, ("w1", "w3", "w2"))


def gemma3(m):
    (layer,) = m.text(
        "gemma3_text", "language_model.model", head=None, hidden_activation="gelu_pytorch_tanh"
    )
    m.attention(f"{layer}.self_attn")
    m.mlp(f"{layer}.mlp", 512)
    m.with_tower("gemma3", num_attention_heads=2)
    block = "vision_tower.vision_model.encoder.layers.0"
    m.tower_attention(f"{block}.self_attn", "out_proj", bias=True)
    m.mlp(f"{block}.mlp", H, TOWER, ("fc1", "fc2"), bias=True)
    m.plain("multi_modal_projector.mm_input_projection_weight", TOWER, H)


def phi2(m):
    (layer,) = m.text("phi", num_key_value_heads=HEADS, head_dim=None)
    m.attention(f"{layer}.self_attn", q=H, kv=H, o="dense", bias=True)
    m.mlp(f"{layer}.mlp", 4 * H, names=("fc1", "fc2"), bias=True)


def phi3(m):
    (layer,) = m.text("phi3")
    m.column_parallel(f"{layer}.self_attn.qkv_proj", [HEADS * D, KV_HEADS * D, KV_HEADS * D], H)
    m.row_parallel(f"{layer}.self_attn.o_proj", H, HEADS * D)
    m.mlp(f"{layer}.mlp", 512, names=("gate_up_proj", "down_proj"))


def ministral3(m):
    (layer,) = m.text("ministral3", "language_model.model", head="language_model.lm_head")
    m.attention(f"{layer}.self_attn")
    m.mlp(f"{layer}.mlp", 512)
    m.with_tower("mistral3", num_attention_heads=2)
    m.tower_attention("vision_tower.transformer.layers.0.attention")
    m.mlp("vision_tower.transformer.layers.0.feed_forward", H, TOWER)
    m.linear("multi_modal_projector.patch_merger.merging_layer", TOWER, 4 * TOWER)
    m.linear("multi_modal_projector.linear_1", H, TOWER)
    m.linear("multi_modal_projector.linear_2", H, H)


FAMILIES = [
    *(deepseek_v32, qwen3_moe, qwen3_moe_stacked, qwen3_next, qwen3_vl_moe, glm4_moe, glm4v_moe),
    *(ernie4_5_moe, ernie4_5_moe_paddle, ernie4_5_moe_vl, llama4, mixtral, gemma3),
    *(phi2, phi3, ministral3),
]


def build(family, rng):
    family(model := Family(rng))
    return model


def naming_floats(names, format="fp8"):
    """The options that pack what engines run in floating point, which is copied unless named."""
    words = "vis|projector|resampler|kv_b_proj|eh_proj|mtp_linear_proj|weights_proj"
    return [f"--layer-format={name}={format}" for name in names if re.search(words, name)]
