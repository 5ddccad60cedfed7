"""Which layers are calibrated, on which samples, and whether those samples are theirs."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ... import formats
from ...calibration import methods
from ...calibration.expert import ACTIVATIONS
from ...calibration.mixtures import for_experts
from ...calibration.tuning import STEPS
from ...storage.names import child_of, layer_of, parent_of, role_of
from ...storage.samples import Samples, read_samples
from ..targets import CALIBRATED, Target
from .devices import Gpu

_HELD_OUT = 16  # the last of this many parts of the rows only measures the error
_ROOT = re.compile(r"^(\w+\.)*?(?=layers\.\d)")
_LEAST_LIKENESS = 0.5  # as a cosine; 2:4 pruning leaves about 0.9, and another model about 0
# The projections that read the same input, and so can lend one another their samples.
_STAND_INS = {
    **dict.fromkeys(("q", "k", "v"), ("qkv",)),
    "gate": ("gate", "gate_up"),
    "up": ("up", "gate_up"),
    "gate_up": ("gate_up", "gate"),
    "down": ("down",),
}


@dataclass(frozen=True)
class Calibration:
    folder: Path
    steps: int = STEPS
    max_error: float | None = None
    gpus: tuple[Gpu, ...] = ()  # with none, the CPU solves


@dataclass(frozen=True)
class Layer:
    """A linear layer, or the gate_up and down of a mixture, with the rows that it is solved on."""

    name: str
    targets: dict[str, Target]  # "linear", or "gate_up" and "down"
    methods: dict[str, str]  # for those of them that are calibrated
    samples: Samples

    @property
    def first(self) -> Target:
        return next(iter(self.targets.values()))


def rows_to_fit(samples: Samples) -> int:
    return len(samples) - len(samples) // _HELD_OUT


def method_for(source: str | None, format: str, prune: str | None) -> str | None:
    """Name the solver for a weight, if calibration has a say in it."""
    traits = formats.get(format)
    if traits.sparse:
        return methods.choose(format, "sparsegpt", True) if prune == CALIBRATED else None
    if source and traits.holds(formats.get(source)):
        return None
    return "gptq" if methods.choose(format, None, True) == "gptq" else None


def match(targets: list[Target], folder: Path) -> list[Layer]:
    """Find each layer's samples, and check all that their headers show."""
    recorded = read_samples(folder)
    recorded = _under_source_names(recorded, targets)
    by_role = {(parent_of(name), role_of(name)): each for name, each in recorded.items()}
    layers = []
    for name, own in _layers(targets):
        chosen = {
            k: method_for(t.stack.members[0].format, t.format, t.prune) for k, t in own.items()
        }
        if not any(chosen.values()):
            continue
        if "linear" in own:
            roles = _STAND_INS.get(str(role_of(name)), ())
            found = [recorded.get(name), *(by_role.get((parent_of(name), r)) for r in roles)]
        elif own.keys() == {"gate_up", "down"}:
            found = [recorded.get(name), recorded.get(child_of(name, "experts"))]
        else:
            raise ValueError(f"to calibrate {name}, pack its gate, up and down, and nothing else")
        if (samples := next((each for each in found if each is not None), None)) is None:
            kind = "it" if "linear" in own else "it as a QuantMoE"
            raise ValueError(
                f"{folder} has no samples of {name}; record {kind}, or give it an FP8 format "
                "with --layer-format"
            )
        own = dict(sorted(own.items(), reverse=True))  # gate_up, which reads the samples, first
        solvers = {k: m if "linear" in own else for_experts(m) for k, m in chosen.items() if m}
        layers.append(Layer(name, own, solvers, samples))
        _check_sizes(layers[-1])
    if not layers:
        raise ValueError(
            "--calibration would go unused: it is for weights that become int4, and for "
            "sparse_fp8 with --prune calibrated"
        )
    return layers


def _under_source_names(recorded: dict[str, Samples], targets: list[Target]) -> dict[str, Samples]:
    """An engine has its own name for what holds the layers. If each side has one, they are one."""
    ours, theirs = (
        {found[0] for name in names if (found := _ROOT.match(name))}
        for names in ([target.name for target in targets], recorded)
    )
    if len(ours) != 1 or len(theirs) != 1:
        return recorded
    (root,) = ours
    return {_ROOT.sub(lambda _: root, name, count=1): each for name, each in recorded.items()}


def _layers(targets: list[Target]) -> Iterator[tuple[str, Mapping[str, Target]]]:
    mixtures: dict[str, dict[str, Target]] = defaultdict(dict)
    for target in targets:
        if len(target.stack.shape) == 2:
            yield layer_of(target.name), {"linear": target}
        else:
            mixtures[parent_of(target.name)][role_of(target.name) or target.name] = target
    yield from mixtures.items()


def _check_sizes(layer: Layer) -> None:
    origin, shape = layer.samples.origin, layer.first.stack.shape
    # N may differ: a model can fuse or pad what the source has apart.
    if (origin.shape[:-2], origin.shape[-1]) != (shape[:-2], shape[-1]):
        raise _foreign(layer, f"their layer was {list(origin.shape)}, and this is {list(shape)}")
    if len(shape) == 3:
        down = layer.targets["down"].stack.shape
        if shape != (down[0], 2 * down[2], down[1]) or origin.activation not in ACTIVATIONS:
            raise ValueError(f"{layer.name} is no mixture that QuantMoE can run")
    channels = max(layer.targets[key].stack.shape[-1] for key in layer.methods)
    if rows_to_fit(layer.samples) < max(channels, _HELD_OUT):
        raise ValueError(
            f"{layer.name} has {len(layer.samples)} rows of samples, which is too few for "
            f"{channels} input channels; record many times more rows than channels"
        )


def verify(layer: Layer) -> None:
    """Read all the samples, so that a fault in the last layer does not wait for hours of work."""
    samples = layer.samples
    for key in samples.chunks.keys() - {"ids"}:
        if not all(_is_finite(chunk.read()) for chunk in samples.chunks[key]):
            raise ValueError(f"the samples of {layer.name} hold NaN or Inf; record them again")
    if role_of(layer.name) in ("k", "v", "up") and role_of(samples.name) != role_of(layer.name):
        return  # the probe shows the first of the fused projections
    own, probe = layer.first.stack.experts[0][0].floats(range(1)), samples.origin.probe
    own, probe = (rows[: min(len(own), len(probe))].astype(np.float64) for rows in (own, probe))
    if np.vdot(own, probe) < _LEAST_LIKENESS * np.linalg.norm(own) * np.linalg.norm(probe):
        raise _foreign(layer, "their layer had other weights")


def _is_finite(array: np.ndarray) -> bool:
    if array.dtype.name != "bfloat16":
        return bool(np.isfinite(array).all())
    # NumPy has no quick loop for this type. Only NaN and Inf have every bit of the exponent set.
    return bool((array.view(np.uint16) & 0x7F80).max(initial=0) < 0x7F80)


def _foreign(layer: Layer, evidence: str) -> ValueError:
    return ValueError(f"the samples of {layer.name} are from another model: {evidence}")
