"""A model's mixtures of experts, and rebuilding a `QuantMoE` from a checkpoint."""

from typing import Any

import paddle
from paddle import nn

from ..layers.moe import QuantMoE
from ..storage.names import child_of, layer_of, parent_of, role_of
from .checkpoint import Checkpoint, entries, methods


def options_of(layer: QuantMoE) -> dict[str, Any]:
    """Return the keywords that decide what the block computes."""
    return dict(layer._computation)


def is_stacked(layer: nn.Layer) -> bool:
    """Whether all its state is two stacks of experts, as in PaddleFormers' `MoeExperts`."""
    stacks = {role_of(name): p for name, p in layer._parameters.items() if p is not None}
    is_pair = stacks.keys() == {"gate_up", "down"} and all(p.ndim == 3 for p in stacks.values())
    return is_pair and len(layer.state_dict()) == 2


def stacks_of(layer: nn.Layer) -> tuple[str, str]:
    """Name the gate_up and the down of a layer that `is_stacked`."""
    names = {role_of(name): name for name in layer._parameters}
    return names["gate_up"], names["down"]


def take_blocks(checkpoint: Checkpoint, layers: dict[str, nn.Layer]) -> dict[str, QuantMoE]:
    """Build a `QuantMoE` for each of these layers that the checkpoint has packed.

    Their weights and biases leave the checkpoint. The stacks that stay must be plain experts.
    """
    pairs: dict[str, dict[str | None, str]] = {}
    for name, weight in checkpoint.items():
        if len(weight.shape) == 3:
            pairs.setdefault(parent_of(name), {})[role_of(name)] = name
    blocks = {}
    for parent, pair in pairs.items():
        if not pair.keys() >= {"gate_up", "down"}:
            continue
        names = pair["gate_up"], pair["down"]
        options = entries[checkpoint[names[0]]].options
        biases = [checkpoint.tensors.pop(f"{layer_of(name)}.bias", None) for name in names]
        home = next((n for n in (parent, child_of(parent, "experts")) if n in layers), None)
        if home is None:
            _check_plain(parent, options, biases)
            continue
        if options is None and not isinstance(layers[home], QuantMoE):
            raise ValueError(
                f"the checkpoint does not say which activation {home} has; give the model a "
                "QuantMoE there, or quantize it with quantize_model"
            )
        if not all(checkpoint.shards[name].is_whole() for name in names):
            raise ValueError(f"{names[0]} is one rank's shard; load it with load()")
        _check_fit(home, layers[home], checkpoint.shards[names[1]].full_shape, biases)
        weights = [checkpoint.pop(name) for name in names]
        blocks[home] = block = QuantMoE(
            *weights,
            gate_up_bias=biases[0],
            down_bias=biases[1],
            **_tuning(layers[home]) | (options or options_of(layers[home])),
        )
        methods[block.gate_up], methods[block.down] = (entries[w].method for w in weights)
    return blocks


def _tuning(layer: nn.Layer) -> dict[str, Any]:
    """How the kernels run is the model's choice, and no checkpoint's."""
    if not isinstance(layer, QuantMoE):
        return {}
    return layer._tuning | {"max_sms": layer.max_sms}


def _check_fit(
    name: str, layer: nn.Layer, down: tuple[int, ...], biases: list[paddle.Tensor | None]
) -> None:
    if isinstance(layer, QuantMoE):
        own = layer.down._shape
        for part, bias in zip(("gate_up", "down"), biases, strict=True):
            if bias is None and getattr(layer, part).bias is not None:
                raise ValueError(f"the checkpoint lacks {name}.{part}_proj.bias of model")
    else:
        own = tuple(getattr(layer, stacks_of(layer)[1]).shape)
    if (own[0], sorted(own[1:])) != (down[0], sorted(down[1:])):
        raise ValueError(
            f"the down of {name} is {list(own)} in model, but the checkpoint gives {list(down)}"
        )


def _check_plain(
    name: str, options: dict[str, Any] | None, biases: list[paddle.Tensor | None]
) -> None:
    """Experts that go to the model's own linear layers are run by the model's own code."""
    usual = {"activation": "swiglu", "limit": None, "first_expert": 0}
    facts = [f"{k}={v!r}" for k, v in (options or {}).items() if v != usual.get(k, v)]
    if any(bias is not None for bias in biases):
        facts.append("stacked biases")
    if facts:
        raise ValueError(
            f"the checkpoint's {name} has {' and '.join(facts)}, which only a QuantMoE can take; "
            "give the model one there"
        )
