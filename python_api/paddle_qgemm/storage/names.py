"""What a weight's name says about its job in a transformer."""

import re
from collections.abc import Collection, Mapping
from typing import Any

# A projection's role, by the names that Hugging Face, Mistral and Paddle models give it.
_NAMES_OF_ROLE = {
    "gate": ("gate_proj", "w1"),
    "up": ("up_proj", "w3", "fc1", "linear_fc1"),
    "gate_up": ("gate_up_proj", "up_gate_proj", "gate_up_fused_proj", "input_linear", "w13_weight"),
    "down": ("down_proj", "w2", "fc2", "linear_fc2", "output_linear", "w2_weight"),
    "q": ("q_proj", "wq"),
    "k": ("k_proj", "wk"),
    "v": ("v_proj", "wv"),
    "qkv": ("qkv_proj",),
    "to_latent": ("q_a_proj", "kv_a_proj_with_mqa"),
    "from_latent": ("q_b_proj", "kv_b_proj"),
    "o": ("o_proj", "out_proj", "wo"),
}
_ROLES = {name: role for role, names in _NAMES_OF_ROLE.items() for name in names}

# The roles that are not packed unasked, by a pattern for any part of a name and one for its last.
_KEPT_ROLES = {
    "norm": (r".*norm.*", r""),
    "router": (r".*router.*", r"gate|.*expert_gate|wg"),
    "head": (
        r".*lm_head.*|cls|embed_out|score|rm_head",
        r"head|output|output_layer|classifier|proj_out|qa_outputs|vocab_projector",
    ),
    "embedding": (r".*embed.*|(.*_)?embs?", r"wte|wpe|shared|relative_attention_bias"),
}
KEPT_ROLES = tuple(_KEPT_ROLES)
_KEPT_PATTERNS = {role: tuple(map(re.compile, pair)) for role, pair in _KEPT_ROLES.items()}

MLP_ROLES = ("gate", "up", "gate_up", "down")
WRITES_HIDDEN = ("down", "o")  # N is the hidden size
READS_HIDDEN = ("gate", "up", "gate_up", "q", "k", "v", "qkv", "to_latent", "router", "head")

# A fused qkv holds all of q, then k, then v; or the queries, key and value of each KV head in turn.
SECTIONS, KV_GROUPS = ORDERS = "sections", "kv_groups"
# Read in the modelling code of PaddleFormers 1.2. No key of its configs tells the order.
_FUSED_BY_KV_GROUP = re.compile(
    r"ernie4_5(_moe)?|gemma3_text|(glm4v?_moe|qwen2(_moe|_5_vl)?|qwen3(_moe|_next|_vl|_vl_moe)?)(_text)?"
)

_EXPERT = re.compile(r"((?:.*\.)?\w*experts)\.(\d+)\.(.+)")
_EXPERT_RUN = re.compile(r"(.*)\.(\d+)-\d+")
_SCALE = re.compile(r"(?i).*scal(e|ing).*")
_ACTIVATION_SCALE = re.compile(r"(input|output|in|out|act|activation|[qkv]|kv|prob)_scale.*")


def layer_of(name: str) -> str:
    return name.removesuffix(".weight")


def parent_of(name: str) -> str:
    """Return the attention block, MLP or set of experts that holds this weight."""
    return layer_of(name).rpartition(".")[0]


def child_of(parent: str, name: str) -> str:
    return f"{parent}.{name}" if parent else name


def role_of(name: str) -> str | None:
    """Return a projection's role, or one of KEPT_ROLES, or None if the name does not tell."""
    parent, _, last = layer_of(name).rpartition(".")
    if last == "dense" and parent.endswith("self_attn"):  # BERT has the name for other layers
        return "o"
    if parent == "rm_head":  # ERNIE's reward head is an MLP that ends in one channel
        return "head"
    return _ROLES.get(last) or next(iter(kept_parts(name).values()), None)


def kept_parts(name: str) -> dict[str, str]:
    """Return the parts of a name that mark a norm, router, head or embedding, with that role."""
    parts = layer_of(name).split(".")
    kept: dict[str, str] = {}
    for role, (anywhere, as_last) in _KEPT_PATTERNS.items():
        for part in parts:
            if anywhere.fullmatch(part):
                kept.setdefault(part, role)
        if parts[-1] and as_last.fullmatch(parts[-1]):
            kept.setdefault(parts[-1], role)
    return kept


def paddleformers_order(config: Mapping[str, Any]) -> str | None:
    """Return the order of a fused qkv in the PaddleFormers model that has this config."""
    is_known = str(config.get("paddleformers_version")).startswith("1.2.")
    family = str(config.get("model_type"))
    return KV_GROUPS if is_known and _FUSED_BY_KV_GROUP.fullmatch(family) else None


def split_expert(name: str) -> tuple[str, int, str] | None:
    """`mlp.experts.3.w1.weight` -> (`mlp.experts`, 3, `w1.weight`); None for other names."""
    match = _EXPERT.fullmatch(name)
    return (match[1], int(match[2]), match[3]) if match else None


def run_of_experts(parent: str, experts: range) -> str:
    """Name those of a list's experts that have one width: `mlp.experts.64-127`."""
    return f"{parent}.{experts[0]}-{experts[-1]}"


def list_of_experts(parent: str) -> tuple[str, int]:
    """Return the list that a stack of experts came from, and the number of its first."""
    match = _EXPERT_RUN.fullmatch(parent)
    return (match[1], int(match[2])) if match else (parent, 0)


def scaled_weights(name: str) -> tuple[str, ...]:
    """Return the names that its weight may have, if this tensor is named like a weight's scale."""
    layer, _, last = name.rpartition(".")
    if not _SCALE.fullmatch(last) or _ACTIVATION_SCALE.fullmatch(last):
        return ()
    stem = child_of(layer, last.partition("_scale")[0])
    return child_of(layer, "weight"), stem.removesuffix("_weight"), stem


def is_linear(name: str, rank: int) -> bool:
    """Tell a linear layer or a stack of experts from a convolution, a bias or a buffer."""
    if rank == 3:
        stacks_experts = re.search("expert|moe", name) is not None
        return stacks_experts and (name.endswith(".weight") or role_of(name) in MLP_ROLES)
    return rank == 2 and name.rpartition(".")[2] == "weight"


def natural_order(name: str) -> str:
    """A key by which `layers.2` sorts before `layers.10`."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), name)


def without_numbers(name: str) -> str:
    """`model.layers.3.mlp` -> `model.layers.*.mlp`, which stands for all such layers."""
    return re.sub(r"(?<=\.)\d+(?=\.)", "*", name)


def some(names: Collection[str]) -> str:
    """Name the first of several, for a message."""
    return min(names) + (f" and {len(names) - 1} more" if len(names) > 1 else "")
