"""Streaming the inputs of a model's layers to a folder, for the converter to calibrate on."""

import logging
import os
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import paddle
from paddle import nn

from ..layers.linear import QuantLinear
from ..layers.moe import QuantMoE
from ..layers.parallel import shard_of
from ..operators.arguments import integer
from ..storage.names import some
from ..storage.samples import TOKENS, Origin, Writer
from ..storage.selection import OWN, Selection
from .linears import check_eager
from .rows import RecordedRows, is_gathered, masked_rows, origin_of, rows_of

_SECONDS_IN_MEMORY = 60.0  # a server ends by being killed, so rows do not wait longer

_log = logging.getLogger("paddle_qgemm")


class Recording:
    """Each layer's first rows, on their way to a folder. With none, they are only counted.

    Any thread may call it. A fault ends the recording, and never reaches the model.
    """

    def __init__(self, folder: Path | None, tokens: int) -> None:
        if integer("tokens", tokens) < 1:
            raise ValueError(f"tokens must be at least 1; got {tokens}")
        self.folder, self.tokens = folder, tokens
        self.counts: Counter[str] = Counter()
        self._writer = Writer(folder) if folder else None
        self._lock, self._process = threading.RLock(), os.getpid()
        self._timer: threading.Timer | None = None

    @property
    def is_writing(self) -> bool:
        return self._writer is not None

    def add(
        self,
        name: str,
        origin: Callable[[], Origin],
        rows: Callable[[], RecordedRows | None],
        is_collective: bool = False,
    ) -> None:
        """The two functions copy from the device, so they are called only while there is room.

        If they are collective, the other ranks wait in them, so they are called even after a fault.
        """
        is_wanted = (self._writer or is_collective) and self.counts[name] < self.tokens
        if not is_wanted or os.getpid() != self._process:  # a forked child has no claim
            return
        with self._guard():
            arrays = rows() if (room := self.tokens - self.counts[name]) else None
            if arrays is None or not len(arrays["x"]):
                return
            first = None if self.counts[name] else origin()
            self.counts[name] += min(room, len(arrays["x"]))
            if self._writer:
                if first:
                    self._writer.introduce(name, first)
                self._writer.add(name, {key: array[:room] for key, array in arrays.items()})
                if not self._timer:
                    self._timer = threading.Timer(_SECONDS_IN_MEMORY, self.flush)
                    self._timer.daemon = True
                    self._timer.start()

    def flush(self) -> None:
        with self._guard():
            self._cancel_timer()
            if self._writer:
                self._writer.flush()

    def close(self) -> None:
        if os.getpid() == self._process:
            with self._guard():
                self.flush()
                self._release()

    @contextmanager
    def _guard(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except Exception as fault:
                if self._writer:
                    _log.error("the recording in %s has stopped: %s", self.folder, fault)
                with suppress(Exception):
                    self._release()

    def _release(self) -> None:
        self._cancel_timer()
        writer, self._writer = self._writer, None
        if writer:
            writer.close()

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None


@contextmanager
def record(
    model: nn.Layer,
    folder: str | os.PathLike[str],
    *,
    tokens: int = TOKENS,
    include: str | Iterable[str] = (),
    exclude: str | Iterable[str] = (),
) -> Iterator[None]:
    """Inside this block, write the inputs of each `QuantMoE`, `QuantLinear` and `nn.Linear`.

    Args:
        model: any eager model. What it computes does not change, and if the recording fails, it
            logs why and the model goes on. If it is one rank's part of a model, all the ranks
            must record, and the one that holds the first part writes.
        folder: a new or empty folder, to give to `paddle-qgemm convert --calibration`.
        tokens: how many rows each layer records before it stops.
        include, exclude: patterns that choose layers, as in `paddle-qgemm convert`.
    """
    check_eager(model)
    kinds = QuantMoE | QuantLinear | nn.Linear
    found = {name: layer for name, layer in model.named_sublayers() if isinstance(layer, kinds)}
    layers = choose(found, include, exclude)
    writes = all(map(_holds_first_part, found.values()))
    recording = Recording(Path(folder) if writes else None, tokens)

    def on_call(name: str, read: Callable, layer: nn.Layer, *call: Any) -> None:
        def rows() -> RecordedRows | None:
            args, kwargs, output = call
            return None if 0 in getattr(output, "shape", ()) else read(layer, *args, **kwargs)

        # Paddle leaves out the keywords while another thread adds or removes this hook.
        if len(call) == 3:
            recording.add(name, partial(origin_of, layer), rows, is_gathered(layer))

    with ExitStack() as cleanup:
        cleanup.callback(recording.close)
        for name, layer in layers.items():
            # After the call, when the layer has checked its arguments.
            hook = partial(on_call, name, rows_of)
            cleanup.callback(layer.register_forward_post_hook(hook, with_kwargs=True).remove)
            if isinstance(layer, QuantMoE):
                cleanup.enter_context(_after_masked(layer, partial(on_call, name, masked_rows)))
        yield
        idle = layers.keys() - recording.counts.keys() if recording.is_writing else ()
    if idle:
        warnings.warn(f"never called, and so not recorded: {some(idle)}", stacklevel=3)


@contextmanager
def _after_masked(layer: QuantMoE, hook: Callable) -> Iterator[None]:
    """Paddle has hooks for `forward` alone. Recordings of one layer may end in any order."""
    hooks = layer.__dict__.setdefault("masked", partial(_masked, layer, [])).args[1]
    hooks.append(hook)
    try:
        yield
    finally:
        hooks.remove(hook)
        if not hooks:
            del layer.__dict__["masked"]


def _masked(layer: QuantMoE, hooks: list[Callable], /, *args: Any, **kwargs: Any) -> paddle.Tensor:
    output = type(layer).masked(layer, *args, **kwargs)
    for hook in tuple(hooks):
        hook(layer, args, kwargs, output)
    return output


def choose(
    layers: Mapping[str, nn.Layer], include: str | Iterable[str], exclude: str | Iterable[str] = ()
) -> dict[str, nn.Layer]:
    selection = Selection(OWN, include, exclude)
    # Patterns see a mixture as the converter's do, whatever the model calls it.
    weights = {
        name: f"{name}.experts.gate_up_proj.weight" if isinstance(layer, QuantMoE) else name
        for name, layer in layers.items()
    }
    selection.check(list(weights.values()))
    if chosen := {n: layer for n, layer in layers.items() if selection.format_of(weights[n])}:
        return chosen
    raise ValueError("model contains no QuantMoE, QuantLinear or nn.Linear that is chosen")


def _holds_first_part(layer: nn.Layer) -> bool:
    shard = shard_of(layer)
    return not shard or all(0 in part for part in (shard.experts, shard.rows[0], shard.columns))
