"""Which layers are calibrated, on which samples, and whether those samples are theirs."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from ... import formats
from ...calibration import methods
from ...calibration.mixtures import for_experts
from ...calibration.tuning import STEPS
from ...sources.experts import Group
from ...sources.weight import Tensors, Weight
from ...storage.files import FileTensor
from ...storage.formula import ACTIVATIONS, Formula, bias_names
from ...storage.names import child_of, layer_of, parent_of, role_of
from ...storage.samples import Samples, read_samples
from ..choice import repacks
from ..targets import CALIBRATED, Target
from .devices import Gpu

_ROOT = re.compile(r"^(\w+\.)*?(?=layers\.\d)")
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
class CalibratedLayer:
    """A linear layer, or the gate_up and down of a mixture, with the rows that it is solved on."""

    name: str
    targets: dict[str, Target]  # "linear", or "gate_up" and "down"
    methods: dict[str, str]  # for those of them that are calibrated
    samples: Samples
    probed: Weight  # the one whose first rows the samples hold
    activation: str = "swiglu"
    limit: float | None = None
    biases: tuple[FileTensor | None, ...] = ()  # of gate_up: one, or one for each of its sources

    @property
    def first(self) -> Target:
        return next(iter(self.targets.values()))


def method_for(source: str | None, format: str, prune: str | None) -> str | None:
    """Name the solver for a weight, if calibration has a say in it."""
    if formats.get(format).sparse:
        return methods.choose(format, "sparsegpt", True) if prune == CALIBRATED else None
    if source and repacks(source, format):
        return None
    return "gptq" if methods.choose(format, None, True) == "gptq" else None


def match(
    targets: list[Target], folder: Path, groups: Mapping[str, Group], tensors: Tensors
) -> list[CalibratedLayer]:
    """Find each layer's samples, and check all that their headers show.

    `groups` are all the source's linear weights, and `tensors` the rest of it.
    """
    recorded = _under_source_names(read_samples(folder), targets)
    weights = {(parent_of(name), role_of(name)): group[0][0] for name, group in groups.items()}
    by_role = {(parent_of(name), role_of(name)): each for name, each in recorded.items()}
    layers = []
    for name, own in _layers(targets):
        chosen = {key: method_for(t.stack.format, t.format, t.prune) for key, t in own.items()}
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
                f"{folder} has no samples of {name}; record {kind}, or give it a format of "
                "eight bits with --layer-format"
            )
        own = dict(sorted(own.items(), reverse=True))  # gate_up, which reads the samples, first
        solvers = {k: m if "linear" in own else for_experts(m) for k, m in chosen.items() if m}
        layer = CalibratedLayer(name, own, solvers, samples, _probed(name, own, samples, weights))
        _check_sizes(layer)
        layers.append(layer if "linear" in own else _with_formula(layer, tensors))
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


def _probed(
    name: str,
    targets: Mapping[str, Target],
    samples: Samples,
    weights: Mapping[tuple[str, str | None], Weight],
) -> Weight:
    """A fused layer's samples hold rows of its first projection, which may not be packed."""
    first = {"k": "q", "v": "q", "up": "gate"}.get(str(role_of(name)))
    if first is None or role_of(samples.name) == role_of(name):
        return next(iter(targets.values())).stack.experts[0][0]
    if (weight := weights.get((parent_of(name), first))) is None:
        raise foreign(name, f"they are those of {samples.name}, whose first part is not here")
    return weight


def _check_sizes(layer: CalibratedLayer) -> None:
    origin, shape = layer.samples.origin, layer.first.stack.shape
    # N may differ: a model can fuse or pad what the source has apart.
    if (origin.shape[:-2], origin.shape[-1]) != (shape[:-2], shape[-1]):
        raise foreign(
            layer.name, f"their layer was {list(origin.shape)}, and this is {list(shape)}"
        )
    if len(shape) == 3:
        down = layer.targets["down"].stack.shape
        if shape != (down[0], 2 * down[2], down[1]):
            raise ValueError(f"{layer.name} is no mixture that QuantMoE can run")


def _with_formula(layer: CalibratedLayer, tensors: Tensors) -> CalibratedLayer:
    """The recording supplies what the source does not state, and may contradict nothing."""
    gate_up, origin = layer.first, layer.samples.origin
    stated = gate_up.formula or Formula()
    stated.check(layer.name)
    activation, limit = stated.activation or origin.activation or "swiglu", stated.limit
    if origin.activation:
        if stated.activation is None:
            limit = limit or origin.limit
        is_same = math.isclose(origin.limit or 0, limit or 0, rel_tol=1e-6)
        if origin.activation != activation or activation not in ACTIVATIONS or not is_same:
            raise ValueError(
                f"{layer.name} was recorded with activation={origin.activation!r} and "
                f"limit={origin.limit}, but the source has {stated.activation!r} and "
                f"{stated.limit}; record it again with those, or correct the source's config.json"
            )
    biases = tuple(map(tensors.get, bias_names(gate_up.name, gate_up.sources, tensors)))
    return replace(layer, activation=activation, limit=limit, biases=biases)


def foreign(layer: str, evidence: str) -> ValueError:
    return ValueError(f"the samples of {layer} are from another model: {evidence}")
