"""Quantizing a model's linear layers in place."""

import logging
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import paddle
from paddle import nn

from ..calibration import methods
from ..formats import SPARSE_NAMES
from ..layers.linear import QuantLinear
from ..operators.packing import pack_arrays
from ..operators.tensors import to_numpy
from ..storage.selection import Selection
from .blocks import in_blocks
from .inputs import Recorder, record
from .linears import Linears, obstacle

_log = logging.getLogger("paddle_qgemm")


@dataclass(frozen=True)
class LayerReport:
    """What became of one linear layer.

    Attributes:
        format: its format.
        method: "rounding", "gptq", "magnitude", "wanda" or "sparsegpt": the one really used.
        note: what its calibration lacked and what it fell back to, or "".
    """

    format: str
    method: str
    note: str


def quantize_model(
    model: nn.Layer,
    format: str,
    *,
    include: str | Iterable[str] = (),
    exclude: str | Iterable[str] = (),
    layer_formats: Mapping[str, str] | None = None,
    prune: str | None = None,
    calibration: Iterable[Any] | None = None,
) -> dict[str, LayerReport]:
    """Replace a model's `nn.Linear`s by `QuantLinear`s, and report on each by name.

    After an error or an interrupt, the model is as it was.

    Args:
        model: any eager model.
        format: "sparse_fp8", "fp8", "block_fp8" or "w4a8".
        include, exclude, layer_formats: patterns that choose layers and their formats, as in
            `paddle-qgemm convert`. Routers and the output head are left alone by default.
        prune: how sparse_fp8 layers become 2:4: "sparsegpt" or "wanda", which need
            `calibration`, or "magnitude". With None they must be 2:4 already.
        calibration: sample inputs, each a tensor, a tuple of arguments or a dict of keyword
            arguments for `model`. With them, w4a8 layers are quantized by GPTQ.
    """
    linears = Linears(model)
    formats = _choose_layers(model, linears, Selection(format, include, exclude, layer_formats))
    samples = _as_samples(calibration)
    plan = _choose_methods(formats, prune, bool(samples))

    report = {}
    try:
        with _inference(model):
            for name, inputs in _with_inputs(model, linears, plan, samples):
                linear, layer_format = linears.layers[name], formats[name]
                outcome = _quantize(name, linear, layer_format, plan[name], inputs)
                place = linear.weight.place
                weight = pack_arrays(outcome.values, outcome.scales, layer_format, place)
                linears.replace(name, QuantLinear(weight, linear.bias), outcome.method)
                report[name] = LayerReport(layer_format, outcome.method, outcome.note)
                _log.info("%d of %d: %s by %s", len(report), len(plan), name, outcome.method)
        if noted := [f"{name}: {layer.note}" for name, layer in report.items() if layer.note]:
            _warn(f"the calibration fell short in {len(noted)} of {len(report)} layers", noted, 3)
    except BaseException:
        linears.restore()
        raise
    return {name: report[name] for name in plan}


def _choose_layers(model: nn.Layer, linears: Linears, selection: Selection) -> dict[str, str]:
    stacks = [
        name
        for name, parameter in model.named_parameters()
        if parameter.ndim == 3 and re.search("expert|moe", name) and "bias" not in name
    ]
    selection.check([*(f"{name}.weight" for name in linears.layers), *stacks])
    if chosen := [name for name in stacks if selection.format_of(name)]:
        _warn("stacked experts are no nn.Linear, and are left as they are", chosen, 4)
    names_of: dict[int, list[str]] = {}
    for name, linear in linears.layers.items():
        names_of.setdefault(id(linear), []).append(name)
    formats, skipped = {}, []
    for name, *aliases in names_of.values():
        format = selection.format_of(f"{name}.weight")
        if format is None or not all(selection.format_of(f"{other}.weight") for other in aliases):
            continue
        if reason := obstacle(linears.layers[name]):
            skipped.append(f"{name} {reason}")
        else:
            formats[name] = format
    if skipped:
        _warn("some linear layers are left as they are", skipped, 4)
    if not formats:
        raise ValueError(
            f"model has no layer to quantize: of its {len(names_of)} nn.Linear layers none is "
            "chosen. A router or an output head is chosen only if include= names it"
        )
    return formats


def _as_samples(calibration: Iterable[Any] | None) -> list[Any]:
    if calibration is None:
        return []
    if isinstance(calibration, paddle.Tensor | Mapping | str) or not isinstance(
        calibration, Iterable
    ):
        raise TypeError(
            "calibration must be a list of the model's inputs, such as [input_ids]; "
            f"got {type(calibration).__name__}"
        )
    samples = list(calibration)
    if not samples:
        raise ValueError("calibration must hold at least one sample; got none")
    for sample in samples:
        if not isinstance(sample, paddle.Tensor | tuple | list | Mapping):
            raise TypeError(
                "calibration must hold Paddle tensors, tuples of arguments or dicts of keyword "
                f"arguments; got {type(sample).__name__}"
            )
    return samples


def _choose_methods(formats: dict[str, str], prune: str | None, calibrated: bool) -> dict[str, str]:
    if prune not in (None, *methods.PRUNING):
        raise ValueError(f"prune must be one of {methods.PRUNING} or None; got {prune!r}")
    if prune and set(SPARSE_NAMES).isdisjoint(formats.values()):
        sparse = " or ".join(SPARSE_NAMES)
        raise ValueError(f"prune={prune!r} is for {sparse}, and no layer has that format")
    if prune in methods.CALIBRATED and not calibrated:
        raise ValueError(f"prune={prune!r} needs calibration: a list of the model's inputs")
    plan = {name: methods.choose(format, prune, calibrated) for name, format in formats.items()}
    if calibrated and not set(plan.values()) & set(methods.CALIBRATED):
        raise ValueError(
            "calibration would go unused: it is for w4a8, and for sparse_fp8 with "
            "prune='sparsegpt' or 'wanda'"
        )
    return plan


def _with_inputs(
    model: nn.Layer, linears: Linears, plan: dict[str, str], samples: list[Any]
) -> Iterator[tuple[str, methods.Inputs | None]]:
    """The layers that need no inputs go first, so that calibration sees their error too."""
    recorders = {
        name: Recorder(linears.layers[name], diagonal=method not in methods.GRIDS)
        for name, method in plan.items()
        if method in methods.CALIBRATED
    }
    yield from ((name, None) for name in plan if name not in recorders)
    for block in in_blocks(model, list(recorders), samples):
        yield from record({name: recorders[name] for name in block.linears}, block.run)


def _quantize(
    name: str, linear: nn.Linear, format: str, method: str, inputs: methods.Inputs | None
) -> methods.Outcome:
    weight = to_numpy(linear.weight).T
    try:
        if inputs is None:
            return methods.quantize(weight, format, method)
        return methods.calibrate(weight, method, inputs)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


@contextmanager
def _inference(model: nn.Layer) -> Iterator[None]:
    """Dropout would distort the inputs, and batch norms would learn from them."""
    training = [layer for layer in model.sublayers(include_self=True) if layer.training]
    for layer in training:
        layer.training = False
    try:
        with paddle.no_grad():
            yield
    finally:
        for layer in training:
            layer.training = True


def _warn(summary: str, cases: list[str], stacklevel: int) -> None:
    more = f"; and {len(cases) - 3} more" if len(cases) > 3 else ""
    warnings.warn(f"{summary}: {'; '.join(cases[:3])}{more}", stacklevel=stacklevel)
