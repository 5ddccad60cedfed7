"""Writing the inputs of a streamed model's layers, for the converter to calibrate on."""

import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import torch
from rich.filesize import decimal
from torch import nn
from transformers.pytorch_utils import Conv1D

from ..formats.tiling import Shape
from ..storage.formula import Formula, formula_of
from ..storage.names import MLP_ROLES, layer_of, parent_of, role_of, some, split_expert
from ..storage.samples import PROBE_ROWS, Origin, Writer
from ..storage.selection import OWN, Selection
from .streaming import Advance, StreamedModel


@dataclass(frozen=True)
class Tap:
    """A module whose inputs are recorded."""

    name: str  # in the source
    module: Any
    shape: Shape  # [N, K], or [E, 2 I, H] for a mixture
    formula: Formula = field(default_factory=Formula)

    def origin(self) -> Origin:
        probe = self._probe().cpu().numpy()
        return Origin(self.shape, probe, self.formula.activation, self.formula.limit)

    def _probe(self) -> torch.Tensor:
        """Return the first rows of the weight; for a mixture, of its first expert's gate."""
        if len(self.shape) == 2:
            weight = self.module.weight
            return (weight.T if isinstance(self.module, Conv1D) else weight)[:PROBE_ROWS]
        first = self.module.gate_up_proj[0]
        first = first.T if self.module.is_transposed else first
        gate = first[: len(first) // 2] if self.module.is_concatenated else first[::2]
        return gate[:PROBE_ROWS]

    def rows(self, *arguments: torch.Tensor) -> dict[str, torch.Tensor]:
        x = arguments[0].reshape(-1, self.shape[-1])
        if len(self.shape) == 2:
            return {"x": x}
        ids, weights = (each.reshape(len(x), -1) for each in arguments[1:3])
        is_held = ids < self.shape[0]  # a router may also choose experts that have no weights
        return {"x": x, "ids": ids.where(is_held, -1).int(), "weights": weights.where(is_held, 0)}


def choose(model: StreamedModel, include: Iterable[str], exclude: Iterable[str]) -> list[Tap]:
    """Find the modules of the weights that `convert` would pack, given the same patterns."""
    selection = Selection(OWN, include, exclude)
    candidates = list(_candidates(model))
    selection.check([name for name, _, _ in candidates])
    taps, untapped = {}, []
    for name, source, module in candidates:
        if not selection.format_of(name):
            continue
        if tap := _tap(source, module, model.stored.source.config.fields):
            taps[tap.name] = tap
        elif split_expert(source) or role_of(source) in MLP_ROLES:
            untapped.append(source)
    if untapped:
        raise ValueError(
            f"cannot record {some(untapped)}: {type(model.model).__name__} does not run them as "
            "one module of gated experts that is given its routing; pass --exclude experts"
        )
    if not taps:
        raise ValueError(f"{model.stored.name} has no linear layer or mixture that is chosen")
    return list(taps.values())


def _candidates(model: StreamedModel) -> Iterator[tuple[str, str, nn.Module]]:
    """Yield each linear weight's name as the converter has it, its source's, and its module."""
    for target, (assembly, result) in model.matching.assemblies.items():
        source, (_, stored) = next(iter(assembly.inputs.items()))
        if stored.layout is None or target != result:
            continue
        name = source
        if expert := split_expert(source):
            projection = "down_proj" if role_of(source) == "down" else "gate_up_proj"
            name = f"{expert[0]}.{projection}.weight"
        yield name, source, model.model.get_submodule(target.rpartition(".")[0])


def _tap(source: str, module: Any, config: dict[str, Any]) -> Tap | None:
    expert = split_expert(source)
    if isinstance(module, nn.Linear | Conv1D) and not expert:
        shape = tuple(module.weight.shape)
        return Tap(layer_of(source), module, shape[::-1] if isinstance(module, Conv1D) else shape)
    if not getattr(module, "has_gate", False):  # transformers' own experts describe themselves
        return None
    experts, *matrix = module.gate_up_proj.shape
    shape = experts, *(matrix[::-1] if module.is_transposed else matrix)
    return Tap(
        expert[0] if expert else parent_of(source), module, shape, formula_of(config, source)
    )


def check_size(taps: Sequence[Tap], tokens: int, folder: Path) -> None:
    """Refuse a recording that the converter could not use, or the disk could not hold."""
    widest = max(taps, key=lambda tap: tap.shape[-1])
    if tokens <= widest.shape[-1]:
        raise ValueError(
            f"the text is too short: {tokens} tokens cannot calibrate the {widest.shape[-1]} input "
            f"channels of {widest.name}; record many times more tokens than channels"
        )
    needed = 2 * tokens * sum(tap.shape[-1] for tap in taps)
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if needed > (free := shutil.disk_usage(existing).free):
        raise OSError(
            f"the recording needs {decimal(needed)}, and {existing} has {decimal(free)} free; "
            "record fewer --tokens, or fewer layers as with --include experts"
        )


def record(
    model: StreamedModel,
    taps: Sequence[Tap],
    batches: Sequence[torch.Tensor],
    writer: Writer,
    advance: Advance,
) -> set[str]:
    """Return the names of the layers that were called."""
    called = set()

    def on_call(tap: Tap, _module: nn.Module, args: tuple, kwargs: dict) -> None:
        if tap.name not in called:
            called.add(tap.name)
            writer.introduce(tap.name, tap.origin())
        rows = tap.rows(*args, *kwargs.values())
        if not rows["x"].isfinite().all():
            raise ValueError(f"the input of {tap.name} holds NaN or infinity; check the weights")
        writer.add(tap.name, {key: _to_numpy(key, tensor) for key, tensor in rows.items()})

    in_trunk = set(model.trunk.modules())
    with ExitStack() as hooks, model.opened(), torch.no_grad():
        for tap in taps:
            hook = partial(on_call, tap)
            hooks.enter_context(tap.module.register_forward_pre_hook(hook, with_kwargs=True))
        for batch, output in zip(batches, model.run(batches, advance), strict=True):
            if any(tap.module not in in_trunk for tap in taps):
                model.logits(batch, output)
    return called


def _to_numpy(key: str, tensor: torch.Tensor) -> np.ndarray:
    if key == "x":
        return tensor.bfloat16().view(torch.int16).cpu().numpy().view(ml_dtypes.bfloat16)
    return tensor.cpu().numpy()
