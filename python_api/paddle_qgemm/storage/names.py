"""What a weight's name says about its job in a transformer."""

import re

# A projection's role, by the names that Hugging Face and Paddle models give it.
_NAMES_OF_ROLE = {
    "gate": ("gate_proj", "w1"),
    "up": ("up_proj", "w3", "fc1"),
    "gate_up": ("gate_up_proj", "up_gate_proj", "gate_up_fused_proj", "input_linear"),
    "down": ("down_proj", "w2", "fc2", "output_linear"),
    "q": ("q_proj",),
    "kv": ("k_proj", "v_proj"),
    "qkv": ("qkv_proj",),
    "latent": ("q_b_proj", "kv_b_proj"),
    "o": ("o_proj", "out_proj"),
}
_ROLES = {name: role for role, names in _NAMES_OF_ROLE.items() for name in names}

READS_HIDDEN = ("gate", "up", "gate_up", "q", "kv", "qkv")  # K is the model's hidden size
WRITES_HIDDEN = ("down", "o")  # N is

_EXPERT = re.compile(r"((?:.*\.)?\w*experts)\.(\d+)\.(.+)")


def layer_of(name: str) -> str:
    return name.removesuffix(".weight")


def parent_of(name: str) -> str:
    """Return the attention block, MLP or set of experts that holds this weight."""
    return layer_of(name).rpartition(".")[0]


def role_of(name: str) -> str | None:
    return _ROLES.get(layer_of(name).rpartition(".")[2])


def split_expert(name: str) -> tuple[str, int, str] | None:
    """`mlp.experts.3.w1.weight` -> (`mlp.experts`, 3, `w1.weight`); None for other names."""
    match = _EXPERT.fullmatch(name)
    return (match[1], int(match[2]), match[3]) if match else None


def is_linear(name: str, rank: int) -> bool:
    """Tell a linear layer or a stack of experts from a convolution, a bias or a buffer."""
    if rank == 3:
        stacks_experts = re.search("expert|moe", name) is not None
        return stacks_experts and (name.endswith(".weight") or role_of(name) is not None)
    return rank == 2 and name.rpartition(".")[2] == "weight"
