"""A checkpoint's tensors as the floats that they stand for, under the names of its source."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch

from .. import formats
from ..calibration.threads import usable_cores
from ..formats import QuantizedWeight
from ..formats.tiling import TILE, Shape, tiles
from ..sources.identity import identify
from ..sources.parts import Parts
from ..sources.source import Source, open_source
from ..sources.weight import Tensors, Weight
from ..storage.files import FileTensor
from ..storage.manifest import UNKNOWN
from ..storage.names import split_expert
from ..storage.parts import Entry, read_parts
from .rounding import Rounding

_BANDS = 16  # of 128 rows, which one thread reads at a time

_In = TypeVar("_In")
_Out = TypeVar("_Out")
Step = Callable[[torch.Tensor], torch.Tensor]
StoredShards = Sequence[tuple[Entry, Tensors]]


@dataclass(frozen=True, eq=False)
class Stored:
    """A tensor that is not read yet: what `read` returns, after each of the `steps`."""

    shape: Shape
    read: Callable[[], np.ndarray]  # the experts of one packed stack share theirs
    steps: tuple[Step, ...] = ()
    layout: str | None = None  # of a linear weight: "nk", "kn" or UNKNOWN
    order: str | None = None  # of a fused qkv, if it is known
    rounding: Rounding | None = None  # if it is packed
    problem: str | None = None  # why it cannot be read

    def then(self, step: Step) -> "Stored":
        shape = tuple(step(torch.empty(self.shape, device="meta")).shape)
        return replace(self, shape=shape, steps=(*self.steps, step))

    def transposed(self) -> "Stored":
        layout = {"nk": "kn", "kn": "nk"}.get(str(self.layout), self.layout)
        return replace(self.then(lambda tensor: tensor.mT), layout=layout)


@dataclass(frozen=True)
class StoredModel:
    name: str  # as the user gave it
    source: Source
    tensors: dict[str, Stored]
    nbytes: int
    formats: tuple[str, ...]  # of its quantized weights

    @property
    def folder(self) -> Path:
        return self.source.path if self.source.path.is_dir() else self.source.path.parent


def open_model(name: str, layout: str | None = None, qkv_order: str | None = None) -> StoredModel:
    """Open whatever the converter reads or writes. A converted folder's checksums are checked."""
    source = open_source(name, rank=0)
    # One rank has all that was copied. The packed weights are put together from every rank's.
    source.weights = {key: weight for key, weight in source.weights.items() if not weight.entry}
    tensors = {n: Stored(t.shape, partial(_read_plain, t)) for n, t in source.tensors.items()}
    nbytes = sum(t.nbytes for t in source.tensors.values())
    nbytes += sum(weight.nbytes for weight in source.weights.values())
    kinds = {weight.quantization for weight in source.weights.values()}
    identities = identify(source, Parts(source), layout, qkv_order)
    for key, weight in source.weights.items():
        found, order = identities[key].layout, identities[key].order
        tensors[key] = Stored(
            weight.shape,
            partial(_read_weight, weight),
            layout=found.value or UNKNOWN,
            order=order and order.value,
            problem=weight.problem,
        )
    for key, shards in _packed_weights(source).items():
        tensors.update(_under_source_names(key, shards, qkv_order))
        nbytes += sum(array.nbytes for _, arrays in shards for array in arrays.values())
        kinds.add(shards[0][0].format)
    return StoredModel(name, source, tensors, nbytes, tuple(sorted(filter(None, kinds))))


def read_all(wanted: Sequence[Stored]) -> list[torch.Tensor]:
    reads = list(dict.fromkeys(each.read for each in wanted))
    arrays = dict(zip(reads, _on_all_cores(lambda read: read(), reads), strict=True))
    tensors = []
    for each in wanted:
        tensor = torch.from_numpy(arrays[each.read])
        for step in each.steps:
            tensor = step(tensor)
        tensors.append(tensor)
    return tensors


def _on_all_cores(function: Callable[[_In], _Out], items: Iterable[_In]) -> list[_Out]:
    """NumPy lets go of the interpreter while it decodes."""
    if len(items := list(items)) < 2:
        return list(map(function, items))
    with ThreadPoolExecutor(usable_cores()) as pool:
        return list(pool.map(function, items))


def _read_plain(tensor: FileTensor) -> np.ndarray:
    array = tensor.read()
    return array if array.dtype.kind in "biu" else array.astype(np.float32)


def _read_weight(weight: Weight) -> np.ndarray:
    floats = np.empty(weight.shape, np.float32)
    matrices = floats.reshape(-1, *weight.shape[-2:])

    def fill(task: tuple[np.ndarray, Weight, int]) -> None:
        out, matrix, band = task
        bands = range(band, min(band + _BANDS, tiles(len(out))))
        out[bands.start * TILE : bands.stop * TILE] = matrix.floats(bands)

    bands = range(0, tiles(weight.shape[-2]), _BANDS)
    pairs = zip(matrices, weight.matrices(), strict=True)
    _on_all_cores(fill, ((out, matrix, band) for out, (matrix,) in pairs for band in bands))
    return floats


def _packed_weights(source: Source) -> dict[str, StoredShards]:
    weights: dict[str, list[tuple[Entry, Tensors]]] = defaultdict(list)
    for part in read_parts(source.path, source.manifest) if source.manifest else ():
        for tensor in part.all_tensors():
            tensor.verify()
        for name, entry in part.entries.items():
            weights[name].append((entry, part.arrays[name]))
    return dict(weights)


def _under_source_names(
    name: str, shards: StoredShards, qkv_order: str | None
) -> Iterator[tuple[str, Stored]]:
    """Take a packed weight apart into those that it was stacked and joined from."""
    entry = shards[0][0]
    shape, sources = entry.shard.full_shape, entry.sources or (name,)
    if len(shape) == 2 and len(sources) > 1:  # joined in an order that only its own name tells
        sources = (name,)
    edges = tuple(sorted({each.shard.columns.start for each, _ in shards if each.shard.columns}))
    whole = Stored(
        shape,
        partial(_read_packed, name, shards),
        layout="nk",
        order=entry.order or qkv_order,
        rounding=Rounding(formats.get(entry.format).x_granularity, edges),
    )
    is_listed = len(shape) == 3 and split_expert(sources[0]) is not None
    joined = len(sources) // shape[0] if is_listed else len(sources)
    height = shape[-2] // joined
    for index, source in enumerate(sources):
        expert, part = divmod(index, joined)
        rows = slice(part * height, (part + 1) * height)
        yield source, whole.then(itemgetter((expert if is_listed else ..., rows, slice(None))))


def _read_packed(name: str, shards: StoredShards) -> np.ndarray:
    """Put all the ranks' shards together, without their padding."""
    shape = shards[0][0].shard.full_shape
    floats = np.full((1, *shape)[-3:], np.nan, np.float32)

    def fill(task: tuple[Entry, Tensors, int]) -> None:
        entry, arrays, index = task
        shard, is_stack = entry.shard, len(entry.shape) == 3
        own = {key: (a.expert(index) if is_stack else a).read() for key, a in arrays.items()}
        matrix = QuantizedWeight.unpack(entry.format, own, entry.shape[-2:]).dequantize()
        out = floats[shard.experts[index], :, shard.columns.start : shard.columns.stop]
        for rows, start in shard.sections(len(matrix)):
            out[rows.start : rows.stop] = matrix[start : start + len(rows), : len(shard.columns)]

    tasks = ((e, arrays, index) for e, arrays in shards for index in range(len(e.shard.experts)))
    _on_all_cores(fill, tasks)
    if np.isnan(floats[:, :, ::TILE]).any():
        raise ValueError(f"the folder holds only a part of {name}; it needs every rank's")
    return floats.reshape(shape)
