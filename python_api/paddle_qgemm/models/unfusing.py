"""Taking the converter's stacked and fused weights apart, for models with a layer for each."""

from collections.abc import Collection, Iterator

from .. import formats
from ..operators.packing import pack_quantized
from ..operators.tensors import to_numpy
from ..operators.weight import PackedWeight
from ..storage.names import layer_of, parent_of, role_of
from ..storage.shards import Shard

_MLP_ROLES = ("gate", "up", "gate_up", "down")


class Finder:
    """Finds a model's layer by name or, within an MLP, by role: `w1` stands for `gate_proj`."""

    def __init__(self, layers: Collection[str]) -> None:
        self._layers = set(layers)
        self._by_role = {
            (parent_of(layer), role_of(layer)): layer
            for layer in layers
            if role_of(layer) in _MLP_ROLES
        }

    def find(self, name: str) -> list[str]:
        """Return the layer for this weight, or its gate and up layers."""
        parent, role = parent_of(name), role_of(name)
        if layer_of(name) in self._layers:
            return [layer_of(name)]
        if (parent, role) in self._by_role:
            return [self._by_role[parent, role]]
        halves = [(parent, "gate"), (parent, "up")]
        if role == "gate_up" and all(half in self._by_role for half in halves):
            return [self._by_role[half] for half in halves]
        raise ValueError(
            f"the checkpoint has {name} packed, but model has no linear layer to take it; leave "
            "it out with --exclude, or quantize the model itself with quantize_model"
        )


def pieces_of(
    name: str, weight: PackedWeight, shard: Shard, finder: Finder
) -> Iterator[tuple[str, PackedWeight]]:
    """Yield the layers that a weight fills, each with its part. No value is rounded again."""
    parent, traits = parent_of(name), formats.get(weight.format)
    if len(weight.shape) == 3:
        names = [f"{parent}.{e}{name.removeprefix(parent)}" for e in range(weight.shape[0])]
    elif len(layers := finder.find(name)) == 1:
        yield layers[0], weight
        return
    else:
        names = [name]
    targets = [finder.find(its_name) for its_name in names]

    arrays = {key: to_numpy(tensor) for key, tensor in weight.tensors.items()}
    unpacked = traits.unpack(arrays, weight.shape)
    values, scales = (array if len(weight.shape) == 3 else array[None] for array in unpacked)
    rows_to_a_scale = traits.scale_block.rows
    for expert, layers in enumerate(targets):
        # The converter may have padded gate, up and down with zeros, up to a whole block.
        n, k = shard.full_shape[-2] // len(layers), shard.full_shape[-1]
        for half, layer in enumerate(layers):
            start = half * weight.shape[-2] // 2
            joins_padded = len(layers) == 1 and len(shard.rows) == 2 and n < weight.shape[-2]
            if start % rows_to_a_scale or joins_padded:
                raise ValueError(
                    f"up starts inside a 128-block of {name}, so model's layers would need other "
                    "block scales; convert it to another format"
                )
            own = tuple(map(slice, traits.scale_shape((n, k))))
            own_scales = scales[expert, start // rows_to_a_scale :][own]
            own_values = values[expert, start : start + n, :k]
            yield layer, pack_quantized(own_values, own_scales, weight.format)
