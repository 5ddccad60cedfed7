"""A model's mixtures of experts, and rebuilding a `QuantMoE` from a checkpoint."""

from typing import Any

import paddle
from paddle import nn

from ..layers.linear import DEFAULTS, QuantLinear
from ..layers.moe import QuantMoE
from ..operators.weight import PackedWeight
from ..storage.formula import ROLES, Formula, bias_names
from ..storage.names import child_of, layer_of, parent_of, role_of
from .checkpoint import Checkpoint


def tuning_of(layer: nn.Layer) -> dict[str, Any]:
    """Return what a layer was told of how to run its kernels. No checkpoint overrules that."""
    options = layer.options if isinstance(layer, QuantLinear | QuantMoE) else {}
    return {
        key: options[key] for key, usual in DEFAULTS.items() if options.get(key, usual) != usual
    }


def is_stacked(layer: nn.Layer) -> bool:
    """Whether all its state is two stacks of experts, as in PaddleFormers' `MoeExperts`."""
    return has_stacks(layer) and not _biases_of(layer)


def has_stacks(layer: nn.Layer) -> bool:
    """Whether all its state is two stacks of experts and, as in gpt-oss, any biases of theirs."""
    stacks = {role_of(name): p for name, p in layer._parameters.items() if p is not None}
    is_pair = all(role in stacks and stacks[role].ndim == 3 for role in ROLES)
    return is_pair and len(layer.state_dict()) == 2 + len(_biases_of(layer))


def _biases_of(layer: nn.Layer) -> list[str]:
    """Return the roles of the projections that have a bias, in a mixture of either kind."""
    if isinstance(layer, QuantMoE):
        return [role for role in ROLES if getattr(layer, role).has_bias]
    pairs = zip(ROLES, stacks_of(layer), strict=True)
    return [role for role, name in pairs if layer._parameters.get(f"{name}_bias") is not None]


def stacks_of(layer: nn.Layer) -> tuple[str, str]:
    """Name the gate_up and the down of a layer that `has_stacks`."""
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
        home = next((n for n in (parent, child_of(parent, "experts")) if n in layers), None)
        if home is None:
            _check_plain(parent, checkpoint, names)
            continue
        gate_up, down = weights = [checkpoint.pop(name) for name in names]
        for name, weight in zip(names, weights, strict=True):
            if weight.bias is not None:
                for bias in bias_names(name, weight.sources, checkpoint.tensors):
                    checkpoint.tensors.pop(bias, None)
        _check_fit(home, layers[home], gate_up, down)
        options = _options(home, layers[home], gate_up, down)
        try:
            blocks[home] = QuantMoE(gate_up, down, **options)
        except ValueError as error:
            raise ValueError(f"{home}: {error}") from None
        if _routes_by_scores(layers[home]):
            blocks[home].register_forward_pre_hook(_pick_scores, with_kwargs=True)
    return blocks


def _options(name: str, layer: nn.Layer, *weights: PackedWeight) -> dict[str, Any]:
    """A saved block comes back as it was. A converted one leaves the model's block its choices."""
    saved = next((weight.entry.options for weight in weights if weight.entry.options), {})
    formula = weights[0].formula or Formula()
    is_known = formula.activation or "activation" in formula.unsupported
    if not isinstance(layer, QuantMoE):
        if not is_known:
            raise ValueError(
                f"the checkpoint does not say which activation {name} has; give the model a "
                "QuantMoE there, or quantize it with quantize_model"
            )
        return saved
    if "first_expert" in saved:
        return saved | tuning_of(layer)
    own = layer.options
    if is_known:
        del own["activation"]
    if is_known or formula.limit or "limit" in formula.unsupported:
        del own["limit"]
    return own | layer.overrides


def _routes_by_scores(layer: nn.Layer) -> bool:
    return any(
        base.__name__ == "GptOssExperts" and base.__module__.startswith("paddleformers.")
        for base in type(layer).__mro__
    )


def _pick_scores(
    _: QuantMoE, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """PaddleFormers' gpt-oss passes its tokens' routing flat, with a score for every expert."""
    if "routing_weights" not in kwargs:
        return args, kwargs
    (x,), ids = args, kwargs["router_indices"]
    weights = paddle.take_along_axis(kwargs["routing_weights"], ids, axis=1, broadcast=False)
    shape = [*x.shape[:-1], ids.shape[-1]]
    return (x, ids.reshape(shape), weights.reshape(shape)), {}


def _check_fit(name: str, layer: nn.Layer, gate_up: PackedWeight, down: PackedWeight) -> None:
    for role, weight in zip(ROLES, (gate_up, down), strict=True):
        if weight.bias is None and role in _biases_of(layer):
            raise ValueError(f"the checkpoint lacks {name}.{role}_proj.bias of model")
    if isinstance(layer, QuantMoE):
        own = layer.down.shape
    else:
        own = tuple(getattr(layer, stacks_of(layer)[1]).shape)
    whole, _ = shapes = down.shard.full_shape, down.shape  # the second may be padded
    if all((own[0], sorted(own[1:])) != (shape[0], sorted(shape[1:])) for shape in shapes):
        raise ValueError(
            f"the down of {name} is {list(own)} in model, but the checkpoint gives {list(whole)}"
        )


def _check_plain(parent: str, checkpoint: Checkpoint, names: tuple[str, str]) -> None:
    """Experts that go to the model's own linear layers are run by the model's own code.

    That is the code of a converted model, but nothing says that it is what a saved block computed.
    """
    saved = checkpoint[names[0]].entry.options or {}
    facts = Formula(saved.get("activation"), saved.get("limit")).differences()
    if saved.get("first_expert"):
        facts.append(f"first_expert={saved['first_expert']}")
    if any(f"{layer_of(name)}.bias" in checkpoint.tensors for name in names):
        facts.append("stacked biases")
    if facts:
        raise ValueError(
            f"the checkpoint's {parent} has {' and '.join(facts)}, which only a QuantMoE can take; "
            "give the model one there"
        )
