"""Which of a checkpoint's tensors make each of a model's, by transformers' own rules.

All of it is worked out on shapes alone, so a checkpoint that does not fit is refused at once.
"""

import copy
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

import torch
from torch import nn
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.pytorch_utils import Conv1D

from ..storage.manifest import UNKNOWN
from ..storage.names import KV_GROUPS, child_of, layer_of, role_of, some, split_expert
from .rounding import Rounding
from .stored import Stored, StoredModel, read_all

_UNFUSED = {"gate_up": ("gate_proj", "up_proj"), "qkv": ("q_proj", "k_proj", "v_proj")}
_QUANTIZATION_SIDE = re.compile(r".*(scale|zero_point|g_idx|inv_freq)[^.]*")


@dataclass(eq=False)
class Assembly:
    """Stored tensors that become one or a few of the model's, such as a list of experts."""

    target: str
    converter: Any  # transformers' WeightConverter, or None where the tensor is only renamed
    inputs: dict[str, tuple[str | None, Stored]] = field(default_factory=dict)  # with its pattern

    @property
    def rounding(self) -> Rounding | None:
        return next(iter(self.inputs.values()))[1].rounding

    def make(self, model: Any, on_meta: bool = False) -> dict[str, torch.Tensor]:
        wanted = [stored for _, stored in self.inputs.values()]
        if on_meta:
            tensors = [torch.empty(stored.shape, device="meta") for stored in wanted]
        else:
            tensors = read_all(wanted)
        if self.converter is None:
            return {self.target: tensors[0]}
        converter = copy.deepcopy(self.converter)
        tensors.reverse()
        for name, (pattern, _) in self.inputs.items():  # handed over, so that it can free them
            converter.add_tensor(self.target, name, pattern, tensors.pop())
        made = converter.convert(self.target, model=model, config=model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in made.items()}


class Matching:
    """A checkpoint that is known to fill a model.

    Attributes:
        assemblies: for each tensor of the model's state, its assembly and its name in the result.
        unused: the stored tensors that the model has no place for, and does not expect.
    """

    def __init__(self, model: Any, stored: StoredModel) -> None:
        self._model, self._stored = model, stored
        self._state = model.state_dict(keep_vars=True)
        rules = get_model_conversion_mapping(model)
        self._renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        self.unused: list[str] = []
        self.assemblies = {
            name: (assembly, name)
            for assembly in self._gather()
            for name in self._checked(assembly)
        }
        self._tie()
        self._refuse_missing()

    def _place(self, name: str) -> tuple[str, str | None] | None:
        """Return the model's name for a stored tensor, and the converter's pattern that took it."""
        for rules in (self._renamings, self._converters), ([], []):
            found = loading.rename_source_key(
                name, *rules, self._model.base_model_prefix, self._state
            )
            if found[0] in self._state:
                return found
        return None

    def _gather(self) -> list[Assembly]:
        by_pattern = {pattern: c for c in self._converters for pattern in c.source_patterns}
        expected = self._model._keys_to_ignore_on_load_unexpected or ()
        tensors = dict(pair for item in self._stored.tensors.items() for pair in self._spell(*item))
        assemblies: dict[str, Assembly] = {}
        for name in sorted(tensors, key=loading.dot_natural_key):
            if (place := self._place(name)) is None:
                is_expected = any(re.search(pattern, name) for pattern in expected)
                if not is_expected and not _QUANTIZATION_SIDE.fullmatch(name):
                    self.unused.append(name)
                continue
            if problem := tensors[name].problem:
                raise ValueError(f"cannot read {name} of {self._stored.name}: {problem}")
            target, pattern = place
            assembly = assemblies.setdefault(target, Assembly(target, by_pattern.get(pattern)))
            if assembly.inputs and not (pattern and assembly.converter):
                raise self._misfit(f"it has both {some(assembly.inputs)} and {name}")
            assembly.inputs[name] = pattern, self._oriented(name, tensors[name], target, pattern)
        return list(assemblies.values())

    def _spell(self, name: str, stored: Stored) -> Iterator[tuple[str, Stored]]:
        """Undo what Paddle's models and the converter do to names, where the model needs it."""
        layer, _, last = name.rpartition(".")
        stack = self._stored.tensors.get(layer)
        parts = _UNFUSED.get(str(role_of(layer)), ())
        names = [f"{child_of(layer.rpartition('.')[0], part)}.{last}" for part in parts]
        if last == "bias" and stack and stack.rounding:  # a packed stack's is named as QuantMoE's
            place = self._place(layer)
            is_interleaved = place and self._is_interleaved(place[0])
            yield f"{layer}_bias", stored.then(_interleave) if is_interleaved else stored
        elif names and not self._place(name) and all(map(self._place, names)):
            yield from zip(names, self._unfused(name, stored, names), strict=True)
        else:
            yield name, stored

    def _unfused(self, name: str, stored: Stored, names: list[str]) -> list[Stored]:
        if stored.layout == UNKNOWN:
            raise self._unknown_layout(name)
        stored = stored.transposed() if stored.layout == "kn" else stored
        rows = torch.arange(stored.shape[0])
        if len(names) == 2:
            return [stored.then(itemgetter(half)) for half in rows.chunk(2)]
        config = self._model.config.get_text_config()
        heads = config.num_attention_heads
        kv_heads = getattr(config, "num_key_value_heads", None) or heads
        weight = self._stored.tensors.get(f"{name.rpartition('.')[0]}.weight", stored)
        if weight.order is None:
            raise ValueError(f"the order of q, k and v in {name} is unknown; pass --qkv-order")
        if len(rows) % (heads + 2 * kv_heads):
            raise self._misfit(f"{name} has {len(rows)} channels for its heads")
        groups = kv_heads if weight.order == KV_GROUPS else 1
        by_head = rows.view(groups, (heads + 2 * kv_heads) // groups, -1)
        sections = by_head.split([count // groups for count in (heads, kv_heads, kv_heads)], 1)
        return [stored.then(itemgetter(section.flatten())) for section in sections]

    def _oriented(self, name: str, stored: Stored, target: str, pattern: str | None) -> Stored:
        """Turn a linear weight the way that the model, or its converter, takes it."""
        wanted = tuple(self._state[target].shape)
        is_whole = sorted(stored.shape) == sorted(wanted)
        if stored.layout is None or not (is_whole or pattern):
            return stored
        if stored.rounding and is_whole and self._is_interleaved(target):
            stored = stored.then(lambda weight: _interleave(weight.mT).mT)
        if is_whole and wanted[-1] != wanted[-2]:
            return stored if stored.shape == wanted else stored.transposed()
        layout = self._layout_of(target) if is_whole else "nk" if split_expert(name) else None
        if layout is None and not stored.rounding:  # no linear layer: it lies as it was written
            return stored
        if stored.layout == UNKNOWN:
            raise self._unknown_layout(name)
        return stored if stored.layout == (layout or "nk") else stored.transposed()

    def _module_of(self, target: str) -> nn.Module:
        return self._model.get_submodule(target.rpartition(".")[0])

    def _is_interleaved(self, target: str) -> bool:
        """Packed experts have the gate first, whatever the model has."""
        is_concatenated = getattr(self._module_of(target), "is_concatenated", True)
        return role_of(target) == "gate_up" and not is_concatenated

    def _layout_of(self, target: str) -> str | None:
        module = self._module_of(target)
        if isinstance(module, nn.Linear | Conv1D) or role_of(layer_of(target)) == "router":
            return "kn" if isinstance(module, Conv1D) else "nk"
        if self._state[target].ndim != 3:
            return None
        if hasattr(module, "is_transposed"):
            return "kn" if module.is_transposed else "nk"
        stacks = {role_of(name): p.shape for name, p in module.named_parameters(recurse=False)}
        if stacks.keys() >= {"gate_up", "down"}:
            return "nk" if stacks["gate_up"][1] == 2 * stacks["down"][2] else "kn"
        return None

    def _checked(self, assembly: Assembly) -> list[str]:
        if len({stored.rounding for _, stored in assembly.inputs.values()}) > 1:
            raise ValueError(f"the model joins {some(assembly.inputs)}, whose formats differ")
        try:
            made = assembly.make(self._model, on_meta=True)
        except RuntimeError:
            raise self._misfit(f"the shapes of {some(assembly.inputs)} disagree") from None
        for name, tensor in made.items():
            if name in self._state and tensor.shape != self._state[name].shape:
                shapes = list(tensor.shape), list(self._state[name].shape)
                raise self._misfit(f"its {name} is {shapes[0]}, and the model's is {shapes[1]}")
        return [name for name in made if name in self._state]

    def _tie(self) -> None:
        """A checkpoint has one of the tensors that are tied, such as the embedding and the head."""
        given = {id(self._state[name]): found for name, found in self.assemblies.items()}
        for name, tensor in self._state.items():
            if name not in self.assemblies and id(tensor) in given:
                self.assemblies[name] = given[id(tensor)]

    def _refuse_missing(self) -> None:
        optional = self._model._keys_to_ignore_on_load_missing or ()
        missing = [
            name
            for name, tensor in self._state.items()
            if name not in self.assemblies
            if tensor.is_meta or not any(re.search(pattern, name) for pattern in optional)
        ]
        if missing:
            raise self._misfit(f"it lacks {some(missing)}")

    def _misfit(self, evidence: str) -> ValueError:
        model = type(self._model).__name__
        return ValueError(
            f"{self._stored.name} is of another model than the {model} that the source's "
            f"config.json describes: {evidence}"
        )

    def _unknown_layout(self, name: str) -> ValueError:
        return ValueError(
            f"cannot tell whether {name} of {self._stored.name} is [N, K], as in PyTorch, or "
            "[K, N], as in Paddle; pass --layout nk or --layout kn"
        )


def _interleave(gate_first: torch.Tensor) -> torch.Tensor:
    """Make the gate's and up's channels, on the last axis, alternate."""
    return gate_first.unflatten(-1, (2, -1)).mT.flatten(-2)
