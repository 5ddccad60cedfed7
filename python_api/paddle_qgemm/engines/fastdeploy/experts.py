"""Gathering a rank's experts, one matrix at a time, into two packed stacks."""

from typing import Any

from ... import formats
from ...formats.tiling import round_up
from ...operators.joining import join_weights, stack_experts
from ...operators.weight import PackedWeight
from . import cuts
from .packing import Packer, about
from .pieces import HostWeight, as_piece, padded
from .slots import missing, open_slot

_SLOTS = ("up_gate_proj_weight", "down_proj_weight")
_SECTIONS = ("gate", "up", "down")


class Experts:
    """The parts wait on the host, so the device never holds more than one expert unpacked."""

    def __init__(self, layer: Any, packer: Packer, model_format: str) -> None:
        self._layer, self._packer, self._model_format = layer, packer, model_format
        self._name = f"the experts of layer {layer.layer_idx}"
        self._gate_up, self._down = cuts.of_experts(layer)
        first = layer.expert_id_offset
        self._parts: dict[int, dict[str | None, HostWeight]] = {
            expert: {} for expert in range(first, first + layer.num_local_experts)
        }
        self._packed: dict[int, tuple[PackedWeight, PackedWeight]] = {}
        self._stacks: list[PackedWeight] = []
        for slot in _SLOTS:
            open_slot(layer, slot, self._load)

    def hand_over(self) -> list[PackedWeight]:
        """Return gate_up and down, and keep no reference to their memory."""
        for expert, parts in self._parts.items():
            absent = ", ".join(section for section in _SECTIONS if section not in parts)
            raise missing(
                f"expert {expert} of layer {self._layer.layer_idx}", f"weight for {absent}"
            )
        stacks, self._stacks = self._stacks, []
        return stacks

    def _load(
        self, param: Any, loaded_weight: Any, expert_id: int | None, shard_id: str | None = None
    ) -> None:
        with about(self._name):
            if expert_id is None:
                raise ValueError("they are stacked in the checkpoint; store each expert apart")
            if expert_id in self._parts:  # the others belong to other ranks
                self._receive(loaded_weight, expert_id, shard_id)

    def _receive(self, loaded: Any, expert: int, section: str | None) -> None:
        piece = as_piece(f"a weight of expert {expert}", loaded, self._model_format)
        parts = self._parts[expert]
        parts |= (self._down if section == "down" else self._gate_up).take(piece, section)
        if len(parts) < len(_SECTIONS):
            return
        self._packed[expert] = self._pack(*(parts[section] for section in _SECTIONS))
        del self._parts[expert]
        if self._parts:
            return
        experts = [self._packed.pop(expert) for expert in sorted(self._packed)]
        self._stacks = [stack_experts(weights) for weights in zip(*experts, strict=True)]
        for slot in _SLOTS:
            delattr(self._layer, slot)

    def _pack(
        self, gate: HostWeight, up: HostWeight, down: HostWeight
    ) -> tuple[PackedWeight, PackedWeight]:
        names = [self._packer.format_of(part) for part in (gate, up, down)]
        if names[0] is None or None in names:
            raise ValueError(
                "the checkpoint is quantized, but has some of their weights in floating point; "
                "pack all of a layer's experts with paddle-qgemm convert, or exclude them all"
            )
        # Gate and up must not share a block's scale. Channels of zeros change no output.
        inner, hidden = gate.shape
        inner = round_up(inner, formats.get(names[0]).scale_block.rows)
        halves = self._packer.pack([padded(gate, inner, hidden), padded(up, inner, hidden)])
        gate_up = join_weights(halves) if len(halves) > 1 else halves[0]
        return gate_up, self._packer.pack([padded(down, hidden, inner)])[0]
