"""The parameters under whose names FastDeploy's models deliver a layer's weights."""

from collections.abc import Callable
from typing import Any


def open_slot(layer: Any, name: str, load: Callable[..., None]) -> None:
    """Give the layer a parameter that holds nothing, and whose weights go to `load`."""
    slot = layer.create_parameter(shape=[1], dtype="float32")
    slot.weight_loader, slot.takes_pieces = load, True
    setattr(layer, name, slot)


def is_slot(parameter: Any) -> bool:
    return hasattr(parameter, "takes_pieces")


def missing(layer: str, what: str) -> ValueError:
    return ValueError(
        f"{layer} got no {what} from the checkpoint. Check that the download or conversion is "
        "whole, and that config.json and the tensors' names are those of this architecture"
    )
