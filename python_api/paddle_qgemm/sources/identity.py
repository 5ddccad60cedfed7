"""The one place that says what each weight is: its part, role, orientation and fused order."""

from dataclasses import dataclass

from ..storage.manifest import LAYOUTS
from ..storage.names import KV_GROUPS, ORDERS, SECTIONS, paddleformers_order, role_of
from .orientation import Finding, orient
from .parts import Part, Parts
from .source import Source
from .weight import Weight

_FUSED_IN_SECTIONS = ("phi3", "phi3_v", "phi4mm", "phi4_multimodal")  # as transformers has them


@dataclass(frozen=True, slots=True)
class Identity:
    part: Part
    role: str | None
    layout: Finding  # "nk" or "kn", as it lies in the source
    order: Finding | None  # of a fused qkv


def identify(
    source: Source, parts: Parts, layout: str | None, qkv_order: str | None
) -> dict[str, Identity]:
    """`layout` and `qkv_order` are the user's word, for what the source does not show."""
    for option, value, choices in (("layout", layout, LAYOUTS), ("qkv_order", qkv_order, ORDERS)):
        if value not in (None, *choices):
            raise ValueError(f"{option} must be one of {', '.join(choices)}; got {value!r}")
    places = {name: (parts.of(name), role_of(name)) for name in source.weights}
    layouts = orient(source, places, layout)
    return {
        name: Identity(
            part,
            role,
            layouts[name],
            _order(source.weights[name], part, source, qkv_order) if role == "qkv" else None,
        )
        for name, (part, role) in places.items()
    }


def _order(weight: Weight, part: Part, source: Source, given: str | None) -> Finding:
    """Shapes cannot tell the two orders apart, so only the model's code can."""
    config = part.config.fields
    if weight.entry and weight.entry.order:
        return Finding(weight.entry.order, "as recorded with it")
    if given:
        return Finding(given, "by --qkv-order")
    if order := paddleformers_order(config):
        return Finding(order, f"as PaddleFormers 1.2 fuses {config['model_type']}")
    if config.get("fuse_attention_qkv"):
        return Finding(KV_GROUPS, "by fuse_attention_qkv")
    from_paddle = (
        source.writer in ("pd", "paddle", "np")
        or (source.manifest and source.manifest.layout == "kn")
        or config.keys() & {"paddleformers_version", "paddlenlp_version"}
    )
    if config.get("model_type") in _FUSED_IN_SECTIONS and not from_paddle:
        return Finding(SECTIONS, f"as transformers fuses {config['model_type']}")
    if part.config.size("num_key_value_heads") == 1:
        return Finding(SECTIONS, "since there is one KV head")
    return Finding(None, "the order of q, k and v is unknown; pass --qkv-order")
