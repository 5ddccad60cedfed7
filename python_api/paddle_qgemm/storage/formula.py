"""What a block of experts computes, and how a model's config.json says it."""

import math
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from .names import layer_of, role_of

ACTIVATIONS = ("swiglu", "swiglu_oai", "geglu_tanh")
ROLES = ("gate_up", "down")
OAI_ALPHA, _OAI_LIMIT = 1.702, 7.0

_ACTIVATION_KEYS = (
    *("ffn_act_fn", "hidden_activation", "mlp_hidden_act", "hidden_act"),
    *("activation_function", "dense_act_fn"),
)
# A setting with a word of the first two sets, and none of the third, bends the experts' activation.
_BOUNDS = {"softcap", "softcapping", "clamp", "clip"}
_OF_EXPERTS = {"mlp", "ffn", "moe", "expert", "experts", "activation", "swiglu"}
_OF_OTHERS = {"router", "logit", "logits", "share", "shared"}
# The exact GELU is within 0.0005 of its tanh form, which is less than bfloat16 rounds away.
_SPELLINGS = {
    **dict.fromkeys(("silu", "swish", "swiglu"), "swiglu"),
    **dict.fromkeys(("gelu", "gelu_pytorch_tanh", "gelu_new", "gelu_fast", "geglu"), "geglu_tanh"),
    "swigluoai": "swiglu_oai",
}
# The models that list a limit for each layer clamp the gate after SiLU, and we clamp it before.
# From this limit on, the two are within 0.7% of each other.
_LEAST_LISTED_LIMIT = 5.0


@dataclass(frozen=True)
class Formula:
    """What a block computes with its two stacks of experts.

    Attributes:
        activation: one of ACTIVATIONS, or None if the model does not say.
        limit: what gate and up are clamped to.
        biases: the ROLES that have a bias.
        unsupported: what the model does and we do not, in words, by the aspect that it concerns:
            "activation", "limit", "routing" or "order".
    """

    activation: str | None = None
    limit: float | None = None
    biases: tuple[str, ...] = ()
    unsupported: dict[str, str] = field(default_factory=dict, hash=False)

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Formula":
        biases, unsupported = tuple(fields["biases"]), dict(fields["unsupported"])
        return cls(fields["activation"], fields["limit"], biases, unsupported)

    def check(self, name: str) -> None:
        if self.unsupported:
            raise ValueError(f"cannot compute {name}: {'; '.join(self.unsupported.values())}")

    def differences(self) -> list[str]:
        """Say what sets it apart from SwiGLU experts whose outputs the routing weights multiply."""
        words = [f"activation={self.activation!r}"] * (self.activation not in (None, "swiglu"))
        words += [f"limit={self.limit!r}"] * (self.limit is not None)
        return words + ["biases"] * bool(self.biases) + list(self.unsupported.values())


def formula_of(config: Mapping[str, Any], name: str, biases: Iterable[str] = ()) -> Formula:
    """Read the formula of the block that holds this weight. `config` is the whole config.json."""
    fields, unsupported = _section(config, name), dict[str, str]()
    activation, limit = _activation(fields, unsupported), _limit(fields, name, unsupported)
    if fields.get("zero_expert_num") and fields.get("zero_expert_type") != "zero":
        unsupported["routing"] = (
            f"its router also chooses among {fields['zero_expert_num']} identity experts "
            "(zero_expert_num), which return their token"
        )
    if "llama4" in _family(fields) or fields.get("apply_router_weight_on_input"):
        unsupported["routing"] = "its routing weights multiply an expert's input, not its output"
    if "musespark" in _family(fields):
        unsupported["routing"] = "it normalizes each expert's output before the weighted sum"
    if unknown := [f"{k} of {v!r}" for k, v in fields.items() if _is_unknown_term(k, v)]:
        activation = None
        unsupported["activation"] = f"its activation has a {' and a '.join(unknown)}"
    return Formula(activation, limit, tuple(biases), unsupported)


def _is_unknown_term(key: str, value: Any) -> bool:
    if key == "swiglu_beta":  # what swiglu_oai adds to up
        return value not in (None, 1)
    words = set(key.split("_"))
    return bool(value and words & _BOUNDS and words & _OF_EXPERTS and not words & _OF_OTHERS)


def is_gpt_oss(config: Mapping[str, Any]) -> bool:
    return "gptoss" in _family(_section(config, ""))


def may_be_gpt_oss(config: Mapping[str, Any]) -> bool:
    """Whether experts that are named as gpt-oss's may be its own, with gate and up alternating."""
    fields = _section(config, "")
    has_its_keys = any(fields.get(key) for key in ("swiglu_limit", "swiglu_alpha"))
    return is_gpt_oss(fields) or has_its_keys or not fields.get("model_type")


def biased_roles(sources: Mapping[str, Iterable[str]], tensors: Collection[str]) -> list[str]:
    """Say which of a block's stacks have a bias. `sources` has those of each stack."""
    found = {role_of(name) for name, own in sources.items() if bias_names(name, own, tensors)}
    return [role for role in ROLES if role in found]


def bias_names(name: str, sources: Iterable[str], tensors: Collection[str]) -> list[str]:
    """Find a stack's bias: one tensor, or one for each of its sources. It may lack some of them."""
    for layers in ([layer_of(name)], list(map(layer_of, sources))):
        for suffix in (".bias", "_bias"):
            if any(layer + suffix in tensors for layer in layers):
                return [layer + suffix for layer in layers]
    return []


def _section(config: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    part = name.partition(".")[0]
    if part in ("thinker", "talker") and isinstance(config.get(f"{part}_config"), Mapping):
        config = config[f"{part}_config"]
    for kind, words in {"vision": "vision|visual", "audio": "audio|speech"}.items():
        if re.search(words, re.split(r"\d", name)[0]):
            own = config.get(f"{kind}_config")
            return own if isinstance(own, Mapping) else {}
    for key in ("text_config", "llm_config", "language_config", "ffn_config"):
        if isinstance(config.get(key), Mapping):
            return {**config, **config[key]}
    return config


def _family(fields: Mapping[str, Any]) -> str:
    """Derived models change one of these two, and often keep the other."""
    return re.sub("[-_]", "", f"{fields.get('model_type')} {fields.get('architectures')}").lower()


def _activation(fields: Mapping[str, Any], unsupported: dict[str, str]) -> str | None:
    # These models state a hidden_act that they do not use.
    if alpha := fields.get("swiglu_alpha") or (OAI_ALPHA if is_gpt_oss(fields) else None):
        if isinstance(alpha, float) and math.isclose(alpha, OAI_ALPHA, rel_tol=1e-6):
            return "swiglu_oai"
        unsupported["activation"] = f"its swiglu_alpha is {alpha!r}, and ours is {OAI_ALPHA}"
        return None
    key = next((key for key in _ACTIVATION_KEYS if fields.get(key)), None)
    if key is None:
        return "geglu_tanh" if "grok" in _family(fields) else None
    stated = fields[key].get("name", "silu") if isinstance(fields[key], Mapping) else fields[key]
    if (activation := _SPELLINGS.get(str(stated).lower())) is None:
        unsupported["activation"] = f"its {key} is {stated!r}"
    return activation


def _limit(fields: Mapping[str, Any], name: str, unsupported: dict[str, str]) -> float | None:
    keys = [key for key in fields if "swiglu_limit" in key and "share" not in key and fields[key]]
    if not keys:
        return _OAI_LIMIT if is_gpt_oss(fields) and "swiglu_limit" not in fields else None
    key = max(keys, key=lambda key: isinstance(fields[key], list))
    limit, is_listed = fields[key], isinstance(fields[key], list)
    if is_listed:
        layer = re.search(r"(?:^|\.)(\d+)\.", name)
        if layer is None or int(layer[1]) >= len(limit):
            unsupported["limit"] = f"{key} does not list its layer"
            return None
        if not (limit := limit[int(layer[1])]):
            return None
    if isinstance(limit, bool) or not isinstance(limit, int | float) or not 0 < limit < math.inf:
        raise ValueError(f"config.json: {key} must be a positive number; got {limit!r}")
    if is_listed and limit < _LEAST_LISTED_LIMIT:
        unsupported["limit"] = f"it clamps the gate after SiLU, at the {limit} of {key}"
        return None
    return float(limit)
