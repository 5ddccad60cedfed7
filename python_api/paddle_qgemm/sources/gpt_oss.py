"""gpt-oss's experts, whose gate and up alternate, put in the form that `QuantMoE` takes."""

from collections.abc import Mapping
from dataclasses import fields, replace

import numpy as np

from .. import formats
from ..storage import formula
from ..storage.files import FileTensor
from ..storage.names import layer_of, role_of, split_expert
from .experts import Group
from .schemes.fp4 import BLOCKS
from .source import Source
from .weight import Tensors, Weight


class GateFirstBias(FileTensor):
    """A bias that alternates in its file, and is read with the gate's channels first."""

    __slots__ = ()

    def read(self) -> np.ndarray:
        bias = super().read()
        return np.concatenate([bias[..., ::2], bias[..., 1::2]], axis=-1)


def is_gpt_oss(source: Source) -> bool:
    """Where no config names the model, its own spelling of MXFP4 does."""
    if formula.is_gpt_oss(source.config.fields):
        return True
    is_named = source.config.of_text_model().fields.get("model_type")
    return not is_named and any(map(_is_in_blocks, source.weights.values()))


def _is_in_blocks(weight: Weight) -> bool:
    return weight.originals[0].name.endswith(BLOCKS)


def rearrange(source: Source, packed: Mapping[str, Group]) -> tuple[Source, dict[str, Group]]:
    """Return the source with its biases as a saved `QuantMoE`'s, and the groups that change."""
    foreign = {name: group[0][0] for name, group in packed.items() if not group[0][0].entry}
    fused = {name: w for name, w in foreign.items() if role_of(w.name) == "gate_up"}
    if not is_gpt_oss(source):
        for weight in filter(_is_in_blocks, fused.values()):
            raise _unknown_order(weight, f"{source.config.path} names another model than gpt_oss")
        for weight in fused.values() if formula.may_be_gpt_oss(source.config.fields) else ():
            if (bias := f"{weight.name}_bias") in source.tensors:
                reason = f"{bias} is named as in gpt-oss, but {source.config.path} does not name it"
                raise _unknown_order(weight, reason)
        return source, {}
    tensors = dict(source.tensors)
    for name in foreign:
        for weight in (member for member in packed[name][0] if len(member.shape) == 3):
            _rename_bias(weight, name in fused, tensors)
    groups = {}
    for name, weight in fused.items():
        if split_expert(weight.name):
            raise _unknown_order(weight, "its experts are not stacked, as gpt-oss's own are")
        if len(weight.shape) == 3:
            _check_separable(weight)
            groups[name] = [[replace(weight, is_interleaved=True)]]
    return replace(source, tensors=tensors), groups


def _unknown_order(weight: Weight, reason: str) -> ValueError:
    return ValueError(
        f"cannot tell whether {weight.name} interleaves gate and up: {reason}; convert the "
        "checkpoint that it was made from, beside its config.json, or --exclude the experts"
    )


def _check_separable(weight: Weight) -> None:
    if weight.format and formats.get(weight.format).scale_block.rows > 1:
        raise ValueError(
            f"{weight.name} interleaves gate and up within the blocks of {weight.format}, so they "
            "cannot be parted; convert the checkpoint that it was made from"
        )


def _rename_bias(weight: Weight, is_interleaved: bool, tensors: Tensors) -> None:
    name = f"{layer_of(weight.name)}.bias"
    bias = tensors.get(name) or tensors.pop(f"{layer_of(weight.name)}_bias", None)
    if bias is None:
        return
    if bias.shape != weight.shape[:2]:
        raise ValueError(f"{bias.name} is {list(bias.shape)} for a weight of {list(weight.shape)}")
    if is_interleaved:
        bias = GateFirstBias(*(getattr(bias, field.name) for field in fields(bias)))
    tensors[name] = replace(bias, name=name)
