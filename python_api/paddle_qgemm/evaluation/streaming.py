"""Running a model with one layer's weights in memory at a time.

The model's own `forward` runs once for each batch, as a coroutine that stops before each layer.
When all have stopped, the layer is loaded, and each goes on to the next. So every layer is read
once, and whatever the model passes between its layers needs no code here.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import groupby
from typing import Any

import torch
from greenlet import GreenletExit, getcurrent, greenlet
from torch import nn

from .matching import Assembly, Matching
from .rounding import RoundedProducts, Rounding
from .stored import StoredModel
from .text import Window

_BATCH_TOKENS = 2048  # their logits take 1.6 GB with 200,000 words
_PASS_TOKENS = 262_144  # whose hidden states are held at once; more read the weights again

Advance = Callable[[int], None]  # is told of each token that has gone through a layer


def batches_of(windows: Iterable[Window]) -> list[torch.Tensor]:
    """Only neighbours of one length share a batch, so there is no padding."""
    return [
        batch
        for length, alike in groupby(windows, len)
        for batch in torch.tensor(list(alike)).split(max(1, _BATCH_TOKENS // length))
    ]


class StreamedModel:
    """A checkpoint in a copy of `empty`, which has no weights. Nothing is read until `opened`."""

    def __init__(self, empty: Any, stored: StoredModel, device: torch.device) -> None:
        self.model, self.stored, self._device = copy.deepcopy(empty), stored, device
        self.matching = Matching(self.model, stored)
        lists = dict(_outermost_lists(self.model))
        if not lists:
            raise ValueError(f"{type(empty).__name__} has no list of layers to run one at a time")
        main = max(lists, key=lambda name: sum(p.numel() for p in lists[name].parameters()))
        self.depth = len(lists[main])
        # What holds the layers. The rest is the head, whose output is too large to keep.
        self.trunk = self.model.get_submodule(main.rpartition(".")[0])
        self._names = {
            layer: [f"{name}.{index}.{key}" for key in layer.state_dict()]
            for name, layers in lists.items()
            for index, layer in enumerate(layers)
        }
        inside = {name for names in self._names.values() for name in names}
        self._outside = [name for name in self.matching.assemblies if name not in inside]
        self._packed: dict[str, tuple[torch.Tensor, Rounding]] = {}

    def read(self, name: str) -> torch.Tensor:
        assembly, result = self.matching.assemblies[name]
        return assembly.make(self.model)[result]

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Hold the weights outside the layers, such as the embedding and the head."""
        for module in self.model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(self._device))
        with self._holding(self._outside):
            yield

    def run(self, batches: Sequence[torch.Tensor], advance: Advance) -> Iterator[Any]:
        """Yield the trunk's output for each batch."""
        passes: list[list[torch.Tensor]] = []
        room = 0
        for batch in batches:
            if batch.numel() > room:
                passes.append([])
                room = _PASS_TOKENS
            passes[-1].append(batch)
            room -= batch.numel()
        for together in passes:
            yield from self._run_in_step(together, advance)

    def logits(self, batch: torch.Tensor, output: Any) -> torch.Tensor:
        """Finish a batch from its trunk's output, with the model's own scaling and capping."""
        self.trunk.forward = lambda *args, **kwargs: output
        try:
            with self._rounding():
                return self._forward(batch).logits
        finally:
            del self.trunk.forward

    def _forward(self, batch: torch.Tensor) -> Any:
        return self.model(input_ids=batch.to(self._device), use_cache=False)

    def _run_in_step(self, batches: list[torch.Tensor], advance: Advance) -> list[Any]:
        scheduler = getcurrent()

        def wait(layer: nn.Module, _args: tuple) -> None:
            scheduler.switch(layer)

        def finish(_trunk: nn.Module, _args: tuple, output: Any) -> None:
            raise GreenletExit(output)

        coroutines = [greenlet(self._forward) for _ in batches]
        with ExitStack() as hooks, torch.no_grad():
            hooks.enter_context(self.trunk.register_forward_hook(finish))
            for layer in self._names:
                hooks.enter_context(layer.register_forward_pre_hook(wait))
            with self._rounding():
                stops = [
                    each.switch(batch) for each, batch in zip(coroutines, batches, strict=True)
                ]
            while waiting := [stop for stop in stops if isinstance(stop, nn.Module)]:
                layer = waiting[0]
                with self._holding(self._names[layer]), self._rounding():
                    for index, stop in enumerate(stops):
                        if stop is layer:
                            stops[index] = coroutines[index].switch()
                            advance(batches[index].numel())
        return [stop.args[0] for stop in stops]

    def _rounding(self) -> AbstractContextManager:
        return RoundedProducts(self._packed) if self._packed else nullcontext()

    @contextmanager
    def _holding(self, names: Iterable[str]) -> Iterator[None]:
        wanted: dict[Assembly, dict[str, str]] = {}
        for name in names:
            if found := self.matching.assemblies.get(name):
                wanted.setdefault(found[0], {})[name] = found[1]
        with ExitStack() as restore:
            for assembly, results in wanted.items():
                made = assembly.make(self.model)
                made = {key: made[key].to(self._device).contiguous() for key in {*results.values()}}
                for name, result in results.items():
                    restore.callback(self._put, name, self._put(name, made[result]))
                    if rounding := assembly.rounding:
                        self._packed[name] = made[result], rounding
                        restore.callback(self._packed.pop, name)
            yield

    def _put(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """Return the tensor that it replaces."""
        path, _, key = name.rpartition(".")
        module = self.model.get_submodule(path)
        old = getattr(module, key)
        tensor = tensor if old.is_floating_point() else tensor.to(old.dtype)
        setattr(
            module, key, nn.Parameter(tensor, False) if isinstance(old, nn.Parameter) else tensor
        )
        return old


def _outermost_lists(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.ModuleList]]:
    for name, child in module.named_children():
        if isinstance(child, nn.ModuleList):
            yield path + name, child
        else:
            yield from _outermost_lists(child, f"{path}{name}.")
