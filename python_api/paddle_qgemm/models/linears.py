"""Finding a model's linear layers, and putting others in their place."""

from collections.abc import Iterator

import paddle
from paddle import nn


def check_model(model: nn.Layer) -> None:
    if not isinstance(model, nn.Layer):
        raise TypeError(f"model must be a paddle.nn.Layer; got {type(model).__name__}")


class Linears:
    """A model's `nn.Linear`s by name. A layer that has several names is replaced under all."""

    def __init__(self, model: nn.Layer) -> None:
        check_model(model)
        if isinstance(model, nn.Linear):
            raise ValueError("model must contain its linear layers; wrap this one in nn.Sequential")
        for layer in model.sublayers(include_self=True):
            if isinstance(layer.forward, paddle.jit.dy2static.program_translator.StaticFunction):
                raise ValueError("model must be eager; call paddle.jit.to_static afterwards")
        self.layers: dict[str, nn.Linear] = {}
        self._slots: dict[int, list[tuple[nn.Layer, str]]] = {}
        for name, parent, key in _walk(model, ""):
            layer = parent._sub_layers[key]
            if isinstance(layer, nn.Linear):
                self.layers[name] = layer
                self._slots.setdefault(id(layer), []).append((parent, key))

    def replace(self, name: str, layer: nn.Layer) -> None:
        original = self.layers[name]
        for parent, key in self._slots[id(original)]:
            parent._sub_layers[key] = layer

    def restore(self) -> None:
        for name, layer in self.layers.items():
            self.replace(name, layer)


def _walk(layer: nn.Layer, prefix: str) -> Iterator[tuple[str, nn.Layer, str]]:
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
