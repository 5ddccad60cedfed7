"""Running calibration samples through a model, one block at a time.

The model's own forward pass always runs, so each block gets its true masks, positions and caches.
The blocks that are finished only hand back the last one's recorded output, and the pass stops after
the block at work. A sample thus costs each block a few runs, and holds one activation.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import nn

from ..operators.tensors import to_numpy

_REPLAY_TOLERANCE = 0.01  # of the output's norm: a GPU's own operators need not repeat exactly


class Pass(NamedTuple):
    linears: list[str]
    run: Callable[[], object]  # passes every sample through these linears


class _Reached(NamedTuple):
    """A sample has passed `finished` blocks of a stack, and the last of them gave `output`."""

    finished: int = 0
    output: Any = None


class _Stop(BaseException):
    """Ends a forward pass early. A model's own `except Exception` must not catch it."""


def in_blocks(model: nn.Layer, linears: Sequence[str], samples: Sequence[Any]) -> Iterator[Pass]:
    """Yield the linears by block. What the caller does to one shapes the next one's inputs."""
    places = {name: _place_of(model, name) for name in linears}
    whole_passes = partial(_run_all, model, samples)
    for stack in dict.fromkeys(stack for stack, _ in places.values()):
        members: dict[int, list[str]] = {}
        for name, (its_stack, index) in places.items():
            if its_stack is stack:
                members.setdefault(index, []).append(name)
        last = max(members)
        if stack is None or not _is_chain(model, stack, members, samples[0]):
            yield from (Pass(names, whole_passes) for names in members.values())
            continue
        reached = [_Reached()] * len(samples)
        for index in range(last + 1):
            step = partial(_advance, model, stack, index)
            if index in members:
                yield Pass(members[index], partial(_step_all, step, samples, reached))
            if index < last:
                for number, sample in enumerate(samples):
                    reached[number] = step(sample, reached[number])


def _place_of(model: nn.Layer, name: str) -> tuple[nn.Layer | None, int]:
    """Return the outermost list of layers that holds this one, and the position in it."""
    layer = model
    for part in name.split("."):
        if isinstance(layer, nn.LayerList | nn.Sequential):
            return layer, list(layer._sub_layers).index(part)
        layer = layer._sub_layers[part]
    return None, 0


def _is_chain(model: nn.Layer, stack: nn.Layer, members: dict[int, list[str]], sample: Any) -> bool:
    """Try whether a block needs only the output of the one before, and holds its linears' uses.

    It is not so with skip connections, loops, shared layers or experts. Those stacks get whole
    passes.
    """
    last = max(members)
    outputs: list[Any] = []
    real: Counter[str] = Counter()
    replayed: Counter[str] = Counter()
    everyone = [name for names in members.values() for name in names]
    with _on_output(stack[last], outputs.append), _counting(model, everyone, real):
        _run(model, sample)
    reached = _Reached()
    try:
        for index in range(last + 1):
            with _counting(model, members.get(index, []), replayed):
                reached = _advance(model, stack, index, sample, reached)
        return len(outputs) == 1 and replayed == real and _agree(reached.output, outputs[0])
    except Exception:  # the model ran a moment ago, so it is the replay that it cannot take
        return False


def _agree(replayed: Any, real: Any) -> bool:
    got, wanted = (
        np.concatenate([to_numpy(leaf).astype(np.float32).ravel() for leaf in _tensors_of(output)])
        for output in (replayed, real)
    )
    return bool(np.linalg.norm(got - wanted) <= _REPLAY_TOLERANCE * np.linalg.norm(wanted))


def _tensors_of(output: Any) -> list[paddle.Tensor]:
    return [leaf for leaf in paddle.utils.flatten(output) if isinstance(leaf, paddle.Tensor)]


def _advance(
    model: nn.Layer, stack: nn.Layer, index: int, sample: Any, reached: _Reached
) -> _Reached:
    def stop(output: Any) -> None:
        raise _Stop(output)

    with ExitStack() as patches:
        for finished in range(reached.finished):
            patches.enter_context(_returning(stack[finished], reached.output))
        patches.enter_context(_on_output(stack[index], stop))
        try:
            _run(model, sample)
        except _Stop as stopped:
            return _Reached(index + 1, stopped.args[0])
    return reached  # this sample goes around the block


def _step_all(step: Callable[..., Any], samples: Sequence[Any], reached: list[_Reached]) -> None:
    for sample, so_far in zip(samples, reached, strict=True):
        step(sample, so_far)


def _run_all(model: nn.Layer, samples: Sequence[Any]) -> None:
    for sample in samples:
        _run(model, sample)


def _run(model: nn.Layer, sample: Any) -> None:
    if isinstance(sample, Mapping):
        model(**_copy(dict(sample)))
    elif isinstance(sample, tuple | list):
        model(*_copy(sample))
    else:
        model(_copy(sample))


def _copy(inputs: Any) -> Any:
    """A model or a block may work in place on what it is given."""

    def copy(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray):
            return leaf.copy()
        return leaf.clone() if isinstance(leaf, paddle.Tensor) else leaf

    return paddle.utils.map_structure(copy, inputs)


@contextmanager
def _counting(model: nn.Layer, linears: list[str], calls: Counter[str]) -> Iterator[None]:
    def count(name: str, _output: Any) -> None:
        calls[name] += 1

    with ExitStack() as hooks:
        for name in linears:
            hooks.enter_context(_on_output(model.get_sublayer(name), partial(count, name)))
        yield


@contextmanager
def _on_output(block: nn.Layer, receive: Callable[[Any], None]) -> Iterator[None]:
    hook = block.register_forward_post_hook(lambda _layer, _inputs, output: receive(output))
    try:
        yield
    finally:
        hook.remove()


@contextmanager
def _returning(block: nn.Layer, output: Any) -> Iterator[None]:
    attributes = vars(block)
    own_forward = attributes.get("forward")
    attributes["forward"] = lambda *_args, **_kwargs: _copy(output)
    try:
        yield
    finally:
        del attributes["forward"]
        if own_forward is not None:
            attributes["forward"] = own_forward
