"""Finding a model's linear layers, and putting others in their place."""

import sys
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NoReturn

import paddle
from paddle import nn

from ..layers.linear import QuantLinear
from ..layers.moe import QuantMoE
from ..layers.parallel import shard_of
from ..storage.names import paddleformers_order
from .moe import has_stacks


def check_model(model: nn.Layer) -> None:
    if not isinstance(model, nn.Layer):
        raise TypeError(f"model must be a paddle.nn.Layer; got {type(model).__name__}")


def check_eager(model: nn.Layer) -> None:
    check_model(model)
    for layer in model.sublayers(include_self=True):
        if isinstance(layer.forward, paddle.jit.dy2static.program_translator.StaticFunction):
            raise ValueError("model must be eager; call paddle.jit.to_static afterwards")


def whole_model(model: nn.Layer) -> nn.Layer:
    """Refuse one rank's part of a model. A model that is one quantized layer gets a name for it."""
    check_model(model)
    if isinstance(model, QuantLinear | QuantMoE):
        model = nn.LayerDict({"layer": model})
    for name, layer in model.named_sublayers():
        if shard_of(layer):
            raise ValueError(f"model must be whole, but {name} holds one rank's shard")
    return model


class Linears:
    """A model's `nn.Linear`s by name, and its `mixtures`: `QuantMoE`s and stacked experts.

    A layer is replaced under all its names, and in the plain lists, tuples and dicts of any layer.
    """

    def __init__(self, model: nn.Layer, quantized: bool = False) -> None:
        """With `quantized`, its `QuantLinear`s count too."""
        check_eager(model)
        if isinstance(model, nn.Linear):
            raise ValueError("model must contain its linear layers; wrap this one in nn.Sequential")
        self.layers: dict[str, nn.Layer] = {}
        self.mixtures: dict[str, nn.Layer] = {}
        self._slots: dict[int, list[tuple[nn.Layer, str]]] = {}
        for name, parent, key in _walk(model):
            layer = parent._sub_layers[key]
            is_linear = isinstance(layer, (nn.Linear, QuantLinear) if quantized else nn.Linear)
            if is_linear or isinstance(layer, QuantMoE) or has_stacks(layer):
                (self.layers if is_linear else self.mixtures)[name] = layer
                self._slots.setdefault(id(layer), []).append((parent, key))
        self._holders: dict[int, list[tuple[nn.Layer, str]]] = {}
        for holder in model.sublayers(include_self=True):
            for key, value in vars(holder).items():
                for layer in () if key == "_sub_layers" else _layers_in(value, set()):
                    self._holders.setdefault(id(layer), []).append((holder, key))

    def shape(self, name: str) -> tuple[int, ...]:
        """Return a linear layer's (N, K)."""
        layer = self.layers[name]
        return layer.shape if isinstance(layer, QuantLinear) else tuple(layer.weight.shape[::-1])

    def replace(self, name: str, layer: nn.Layer) -> None:
        original = self.layers[name] if name in self.layers else self.mixtures[name]
        for parent, key in self._slots[id(original)]:
            current, parent._sub_layers[key] = parent._sub_layers[key], layer
            for holder, attribute in self._holders.get(id(original), ()):
                vars(holder)[attribute] = _swapped(vars(holder)[attribute], current, layer, set())

    def restore(self) -> None:
        for name, layer in (self.layers | self.mixtures).items():
            self.replace(name, layer)

    def discard(self, names: Iterable[str], keep: Iterable[paddle.Tensor]) -> None:
        """Make replaced layers fail if they are reached after all, through a closure, say.

        Their weights are freed, except those in `keep`, which the model has under other names too.
        """
        kept = set(map(id, keep))
        for name in names:
            linear = self.layers[name]
            linear.forward = partial(_refuse_call, name)
            if id(linear.weight) not in kept:
                linear.weight._clear_data()

    def kv_groups(self, name: str) -> int | None:
        return kv_groups(self._slots[id(self.layers[name])][0][0])


def kv_groups(attention: nn.Layer) -> int | None:
    """Return the number of KV heads, if this block is known to fuse q, k and v by KV group."""
    config = getattr(attention, "config", None)
    if not any(base.__module__.startswith("paddleformers.") for base in type(attention).__mro__):
        return None
    facts = {
        "paddleformers_version": sys.modules["paddleformers"].__version__,
        "model_type": getattr(config, "model_type", None),
    }
    return getattr(config, "num_key_value_heads", None) if paddleformers_order(facts) else None


def _refuse_call(name: str, *_args: Any, **_kwargs: Any) -> NoReturn:
    raise RuntimeError(
        f"load_model replaced {name}, but the old layer, which was never loaded, is still called "
        "through another reference; reach it through the model"
    )


def _layers_in(value: Any, seen: set[int]) -> Iterator[nn.Layer]:
    if isinstance(value, nn.Layer):
        yield value
    elif isinstance(value, list | tuple | dict) and id(value) not in seen:
        seen.add(id(value))
        for item in value.values() if isinstance(value, dict) else value:
            yield from _layers_in(item, seen)


def _swapped(value: Any, old: nn.Layer, new: nn.Layer, seen: set[int]) -> Any:
    """Lists and dicts change in place, since others may share them; tuples are built again."""
    if isinstance(value, tuple):
        items = [_swapped(item, old, new, seen) for item in value]
        if any(item is not before for item, before in zip(items, value, strict=True)):
            return getattr(value, "_make", tuple)(items)
    elif isinstance(value, list | dict) and id(value) not in seen:
        seen.add(id(value))
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            value[key] = _swapped(value[key], old, new, seen)
    return new if value is old else value


def _walk(layer: nn.Layer, prefix: str = "") -> Iterator[tuple[str, nn.Layer, str]]:
    """Yield each name of each sublayer, with its parent and its key there."""
    for key, child in layer._sub_layers.items():
        if child is not None:
            yield prefix + key, layer, key
            yield from _walk(child, f"{prefix}{key}.")


def obstacle(linear: nn.Linear) -> str | None:
    """Say why a `QuantLinear` in this layer's place would compute something else, if it would."""
    if getattr(linear.forward, "__func__", None) is not nn.Linear.forward:
        return "has a forward of its own"
    if linear._forward_pre_hooks or linear._forward_post_hooks:
        return "has forward hooks"
    if linear.weight.dtype not in (paddle.float32, paddle.bfloat16, paddle.float16):
        return f"is {linear.weight.dtype}"
    return None
