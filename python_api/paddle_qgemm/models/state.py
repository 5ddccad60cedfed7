"""Finding the value of each tensor of a model that is not packed."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import paddle

from ..formats.checks import FLOAT_DTYPES
from ..storage.manifest import UNKNOWN
from ..storage.names import layer_of, role_of, scaled_weights, some
from .checkpoint import Checkpoint
from .plain import to_host
from .unfusing import Finder, Moved, in_order


def plain_values(
    state: Mapping[str, paddle.Tensor], checkpoint: Checkpoint, finder: Finder
) -> tuple[dict[str, np.ndarray], set[str]]:
    """Return a value for each tensor of `state`, and the stored tensors that have no place."""
    values: dict[str, np.ndarray] = {}
    pieces: dict[str, list[Moved[np.ndarray]]] = defaultdict(list)
    used = set()
    for name, tensor in checkpoint.tensors.items():
        layer, _, last = name.rpartition(".")
        layout = checkpoint.layouts.get(name, checkpoint.layout)
        if name in state:
            is_linear = last == "weight" and layer in finder.linears.layers
            values[name] = _oriented(
                name, _floats(name, tensor, state[name]), layout, is_linear, state
            )
            used.add(name)
        elif (last, tensor.ndim) in (("weight", 2), ("bias", 1)) and finder.moves(layer, 1):
            if last == "weight" and layout == UNKNOWN:
                raise _unknown_layout(name)
            n = tensor.shape[-1 if layout == "kn" else 0]
            for rows, home, at in finder.moves(layer, n):
                if (target := f"{home}.{last}") in state:
                    array = _floats(name, tensor, state[target])
                    array = array.T if layout == "kn" else array
                    pieces[target].append(Moved(at, name, array[rows.start : rows.stop]))
                    used.add(name)
    for name, own in pieces.items():
        layer = name.rpartition(".")[0]
        values[name] = np.concatenate(in_order(layer, own, finder.channels(layer))).T

    extra = checkpoint.tensors.keys() - used
    for scale in extra:
        if owners := used.intersection(scaled_weights(scale)):
            raise _unscaled(min(owners), f"has {scale} beside it")
    for name, array in values.items():
        check_shape(name, array.shape, tuple(state[name].shape))
    _check_complete(state, values)
    return values, extra


def check_shape(name: str, shape: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if shape != expected:
        raise ValueError(
            f"{name} is {list(expected)} in model, but the checkpoint gives {list(shape)}"
        )


def tie_error(first: str, second: str) -> ValueError:
    return ValueError(
        f"model ties {first} to {second}, but they differ in the checkpoint; build it untied"
    )


def _floats(name: str, tensor: paddle.Tensor, target: paddle.Tensor) -> np.ndarray:
    array = to_host(name, tensor)
    if target.is_floating_point() and array.dtype not in FLOAT_DTYPES:
        raise _unscaled(name, f"is {array.dtype}")
    return array


def _oriented(
    name: str, array: np.ndarray, layout: str, is_linear: bool, state: Mapping[str, paddle.Tensor]
) -> np.ndarray:
    """An `nn.Linear` is [K, N]. A router or head that is a bare parameter may lie either way."""
    role = role_of(name) if name.endswith(".weight") else None
    if array.ndim != 2 or not (is_linear or role in ("router", "head")):
        return array
    if array.shape[0] != array.shape[1]:
        is_trusted = is_linear and layout != UNKNOWN and role not in ("router", "head")
        turn = layout == "nk" if is_trusted else array.shape != tuple(state[name].shape)
        return array.T if turn else array
    if layout == UNKNOWN or (not is_linear and layout == "nk" and role == "router"):
        raise _unknown_layout(name)
    return array.T if is_linear and layout == "nk" else array


def _check_complete(state: Mapping[str, paddle.Tensor], values: Mapping[str, np.ndarray]) -> None:
    """One name of a tied weight is enough, and several must agree."""
    found: dict[int, str] = {}
    for name, array in values.items():
        first = found.setdefault(id(state[name]), name)
        if first != name and not np.array_equal(values[first], array):
            raise tie_error(first, name)
    if missing := {name for name, tensor in state.items() if id(tensor) not in found}:
        raise ValueError(f"the checkpoint lacks {some(missing)} of model")


def _unscaled(name: str, fault: str) -> ValueError:
    return ValueError(
        f"{name} {fault} in the checkpoint, and would be cast with no scale; "
        "convert the source again without leaving it out"
    )


def _unknown_layout(name: str) -> ValueError:
    return ValueError(
        f"cannot tell which way round {layer_of(name)} takes the checkpoint's {name}; convert the "
        "source again with --layout, or set the model's state from load()"
    )
