"""Gathering in memory what calibration needs of layers' inputs."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import paddle
from paddle import nn

from ..calibration.methods import Inputs
from ..operators.tensors import to_numpy

# A block of a few hundred experts has 100 GB of Hessians, so it takes several passes.
_MOMENT_BYTES = 4 << 30


class MomentCollector:
    """Sums X'X over the calls of one linear layer, or only its diagonal, on the layer's device."""

    def __init__(self, linear: nn.Linear, diagonal: bool) -> None:
        self.layer = linear
        self.k = linear.weight.shape[0]
        self.shape = [self.k] if diagonal else [self.k, self.k]
        self.bytes = 4 * self.k ** len(self.shape)
        self.rows = 0
        self.moments: paddle.Tensor | None = None

    def __call__(self, _layer: nn.Layer, args: tuple, kwargs: dict) -> None:
        (x,) = (*args, *kwargs.values())
        if 0 in x.shape:
            return
        with paddle.amp.auto_cast(enable=False):
            x = x.reshape([-1, self.k]).astype("float32")
            moments = (x * x).sum(axis=0) if len(self.shape) == 1 else paddle.matmul(x, x, True)
            self.moments = moments if self.moments is None else self.moments.add_(moments)
        self.rows += x.shape[0]

    def take(self) -> Inputs:
        moments, self.moments = self.moments, None
        return Inputs(self.rows, to_numpy(paddle.zeros(self.k) if moments is None else moments))


class RoutedInputs(NamedTuple):
    x: np.ndarray
    ids: np.ndarray
    weights: np.ndarray

    def take(self, tokens: np.ndarray) -> np.ndarray:
        return self.x[tokens].astype(np.float32)


class RowCollector:
    """Keeps the rows and the routing that a layer of stacked experts is called with."""

    bytes = 0  # a block's rows are as large as its activations, which are held anyway

    def __init__(self, layer: nn.Layer, hidden: int) -> None:
        self.layer, self.hidden = layer, hidden
        self.calls: list[list[np.ndarray]] = []

    def __call__(self, _layer: nn.Layer, args: tuple, kwargs: dict) -> None:
        if kwargs or len(args) != 3:
            raise ValueError(
                f"{type(self.layer).__name__} must be called with x, expert ids and weights, by "
                "position, for a QuantMoE to take its place; exclude it"
            )
        if 0 not in args[0].shape:
            self.calls.append([to_numpy(arg).reshape(-1, arg.shape[-1]) for arg in args])

    def take(self) -> RoutedInputs:
        calls, self.calls = self.calls or [[np.zeros((0, k)) for k in (self.hidden, 1, 1)]], []
        x, ids, weights = map(np.concatenate, zip(*calls, strict=True))
        return RoutedInputs(x, ids, weights.astype(np.float32))


def collect(
    collectors: Mapping[str, MomentCollector | RowCollector], run: Callable[[], object]
) -> Iterator[tuple[str, Inputs | RoutedInputs]]:
    """Yield each layer's inputs, calling `run` once for as many layers as memory allows."""
    for batch in _batches(collectors):
        hooks = [
            collector.layer.register_forward_pre_hook(collector, with_kwargs=True)
            for collector in batch.values()
        ]
        try:
            run()
        finally:
            for hook in hooks:
                hook.remove()
        for name, collector in batch.items():
            yield name, collector.take()


def _batches(
    collectors: Mapping[str, MomentCollector | RowCollector],
) -> Iterator[dict[str, MomentCollector | RowCollector]]:
    batch: dict[str, MomentCollector | RowCollector] = {}
    for name, collector in collectors.items():
        if batch and collector.bytes + sum(each.bytes for each in batch.values()) > _MOMENT_BYTES:
            yield batch
            batch = {}
        batch[name] = collector
    yield batch
