"""Quantizing a model's linear layers and stacked experts in place."""

import logging
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from paddle import nn

from ..calibration import methods
from ..calibration.threads import share_of_cores
from ..calibration.tuning import STEPS
from ..formats import SPARSE_NAMES, fp8
from ..layers.linear import QuantLinear
from ..operators.arguments import integer
from ..operators.tensors import to_numpy
from ..operators.weight import upload
from ..storage.formula import ROLES
from ..storage.selection import Selection
from . import stacked
from .inputs import MomentCollector, RoutedInputs, RowCollector, collect
from .linears import Linears, obstacle
from .moe import is_stacked, stacks_of
from .replay import in_blocks

_log = logging.getLogger("paddle_qgemm")


@dataclass(frozen=True)
class LayerReport:
    """What became of one linear layer, or of one stack of experts.

    Attributes:
        format: its format, which is fp8 if it was to be pruned and saw no input.
        method: "rounding", "gptq", "magnitude", "wanda", "sparsegpt" or "admm", as really used.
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
    steps: int = STEPS,
) -> dict[str, LayerReport]:
    """Replace `nn.Linear`s by `QuantLinear`s and stacked experts by `QuantMoE`s; report on each.

    After an error or an interrupt, the model is as it was.

    Args:
        model: any eager model.
        format: its name, such as "fp8" or "w4a16".
        include, exclude, layer_formats: patterns that choose layers and their formats, as in
            `paddle-qgemm convert`. Routers and the output head are left alone by default.
        prune: how sparse_fp8 layers become 2:4: "sparsegpt" or "wanda", which need
            `calibration`, or "magnitude". With None they must be 2:4 already.
        calibration: sample inputs, each a tensor, a tuple of arguments or a dict of keyword
            arguments for `model`. With them, int4 layers are quantized by GPTQ.
        steps: the most gradient steps for each stacked expert that SparseGPT has pruned.
    """
    if integer("steps", steps) < 0:
        raise ValueError(f"steps must be 0 or more; got {steps}")
    linears, selection = Linears(model), Selection(format, include, exclude, layer_formats)
    with _inference(model):
        mixtures, formats = _choose_mixtures(model, linears, selection)
    formats = _choose_layers(linears, selection, bool(mixtures)) | formats
    samples = _as_samples(calibration)
    plan = _choose_methods(formats, prune, bool(samples))

    if samples:
        _check_finite(linears, mixtures, plan)

    def replace(
        name: str, inputs: Any, formats: dict[str, str], plan: dict[str, str]
    ) -> dict[str, LayerReport]:
        if name in mixtures:
            return _replace_mixture(linears, name, mixtures[name], formats, plan, inputs, steps)
        return _replace_linear(linears, name, formats[name], plan[name], inputs)

    report = {}
    try:
        with _inference(model):
            for name, inputs in _with_inputs(model, linears, mixtures, plan, samples):
                try:
                    with nullcontext() if inputs is None else share_of_cores():
                        done = replace(name, inputs, formats, plan)
                except methods.CannotPrune as reason:
                    dense = {
                        n: fp8.FORMAT.name if f in SPARSE_NAMES else f for n, f in formats.items()
                    }
                    done = replace(name, None, dense, dict.fromkeys(plan, "rounding"))
                    note = f"{reason}: it is not pruned"
                    done = {n: LayerReport(r.format, r.method, note) for n, r in done.items()}
                except ValueError as error:
                    raise ValueError(f"{name}: {error}") from None
                for weight, layer in done.items():
                    report[weight] = layer
                    _log.info("%d of %d: %s by %s", len(report), len(plan), weight, layer.method)
        if noted := [f"{name}: {layer.note}" for name, layer in report.items() if layer.note]:
            _warn(f"the calibration fell short in {len(noted)} of {len(report)} layers", noted, 3)
    except BaseException:
        linears.restore()
        raise
    return {name: report[name] for name in plan}


def _stack_names(name: str, layer: nn.Layer) -> dict[str, str]:
    return {role: f"{name}.{own}" for role, own in zip(ROLES, stacks_of(layer), strict=True)}


def _choose_mixtures(
    model: nn.Layer, linears: Linears, selection: Selection
) -> tuple[dict[str, stacked.Stacked], dict[str, str]]:
    """Return the layers that become a `QuantMoE`, and the format of each of their stacks."""
    firsts = {id(layer): name for name, layer in reversed(linears.mixtures.items())}
    layers = {n: m for n, m in linears.mixtures.items() if firsts[id(m)] == n and is_stacked(m)}
    known = [stack for name, m in layers.items() for stack in _stack_names(name, m).values()]
    others = [
        name
        for name, parameter in model.named_parameters()
        if parameter.ndim == 3 and re.search("expert|moe", name) and "bias" not in name
        if name not in known
    ]
    selection.check([*(f"{name}.weight" for name in linears.layers), *known, *others])
    left = [f"{name} is of no known form" for name in others if selection.format_of(name)]
    mixtures = {}
    formats: dict[str, str] = {}
    for name, layer in layers.items():
        stacks = _stack_names(name, layer).values()
        own = {stack: format for stack in stacks if (format := selection.format_of(stack))}
        if not own:
            continue
        found = stacked.recognise(layer) if len(own) == 2 else "has only one stack chosen"
        if isinstance(found, str):
            left.append(f"{name} {found}")
        else:
            mixtures[name] = found
            formats |= own
    if left:
        _warn("some stacked experts are left as they are", left, 4)
    return mixtures, formats


def _choose_layers(linears: Linears, selection: Selection, may_be_none: bool) -> dict[str, str]:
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
    if not formats and not may_be_none:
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
            "calibration would go unused: it is for int4, and for sparse_fp8 with "
            "prune='sparsegpt' or 'wanda'"
        )
    return plan


def _check_finite(
    linears: Linears, mixtures: dict[str, stacked.Stacked], plan: dict[str, str]
) -> None:
    """An error undoes all the work, so one in the last layer must not wait for it."""
    weights = {name: [linears.layers[name].weight] for name in plan if name in linears.layers}
    for name, own in (weights | {name: each.stacks for name, each in mixtures.items()}).items():
        if not all(np.isfinite(to_numpy(weight)).all() for weight in own):
            raise ValueError(f"{name}: weight must be finite; got NaN or infinity")


def _with_inputs(
    model: nn.Layer,
    linears: Linears,
    mixtures: dict[str, stacked.Stacked],
    plan: dict[str, str],
    samples: list[Any],
) -> Iterator[tuple[str, Any]]:
    """The layers that need no inputs go first, so that calibration sees their error too."""
    chosen = [name for name in plan if name in linears.layers]
    collectors: dict[str, MomentCollector | RowCollector] = {
        name: MomentCollector(linears.layers[name], diagonal=plan[name] not in methods.NEED_HESSIAN)
        for name in chosen
        if plan[name] in methods.CALIBRATED
    }
    for name, mixture in mixtures.items():
        if any(plan[s] in methods.CALIBRATED for s in _stack_names(name, mixture.layer).values()):
            collectors[name] = RowCollector(mixture.layer, len(mixture.expert(0).down))
    yield from ((name, None) for name in (*chosen, *mixtures) if name not in collectors)
    for block in in_blocks(model, list(collectors), samples):
        yield from collect({name: collectors[name] for name in block.linears}, block.run)


def _replace_linear(
    linears: Linears, name: str, format: str, method: str, inputs: methods.Inputs | None
) -> dict[str, LayerReport]:
    linear = linears.layers[name]
    weight = to_numpy(linear.weight).T
    if inputs is None:
        outcome = methods.quantize(weight, format, method)
    else:
        outcome = methods.calibrate(weight, format, method, inputs)
    packed = upload(outcome.weight, linear.weight.place)
    linears.replace(name, QuantLinear(packed.with_entry(method=outcome.method), linear.bias))
    return {name: LayerReport(format, outcome.method, outcome.note)}


def _replace_mixture(
    linears: Linears,
    name: str,
    mixture: stacked.Stacked,
    formats: dict[str, str],
    plan: dict[str, str],
    inputs: RoutedInputs | None,
    steps: int,
) -> dict[str, LayerReport]:
    names = _stack_names(name, mixture.layer)
    own_formats, own_plan = ({r: each[n] for r, n in names.items()} for each in (formats, plan))
    block, facts = stacked.quantize(mixture, own_formats, own_plan, inputs, steps)
    linears.replace(name, block)
    return {names[role]: LayerReport(own_formats[role], *facts[role]) for role in names}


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
