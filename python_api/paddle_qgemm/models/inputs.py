"""Recording the second moments of linear layers' inputs."""

from collections.abc import Callable, Iterator, Mapping

import paddle
from paddle import nn

from ..calibration.methods import Inputs
from ..operators.tensors import to_numpy

# A block of a few hundred experts has 100 GB of Hessians, so it takes several passes.
_MOMENT_BYTES = 4 << 30


class Recorder:
    """Sums X'X over the calls of one linear layer, or only its diagonal, on the layer's device."""

    def __init__(self, linear: nn.Linear, diagonal: bool) -> None:
        self.linear = linear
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


def record(
    recorders: Mapping[str, Recorder], run: Callable[[], object]
) -> Iterator[tuple[str, Inputs]]:
    """Yield each layer's inputs, calling `run` once for as many layers as memory allows."""
    for batch in _batches(recorders):
        hooks = [
            recorder.linear.register_forward_pre_hook(recorder, with_kwargs=True)
            for recorder in batch.values()
        ]
        try:
            run()
        finally:
            for hook in hooks:
                hook.remove()
        for name, recorder in batch.items():
            yield name, recorder.take()


def _batches(recorders: Mapping[str, Recorder]) -> Iterator[dict[str, Recorder]]:
    batch: dict[str, Recorder] = {}
    for name, recorder in recorders.items():
        if batch and recorder.bytes + sum(each.bytes for each in batch.values()) > _MOMENT_BYTES:
            yield batch
            batch = {}
        batch[name] = recorder
    yield batch
