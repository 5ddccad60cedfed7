"""Saving and loading packed weights, in the converter's format."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np
import paddle

from ..layers.shards import PADDING, channels_of, checked_shard
from ..operators.tensors import to_numpy, to_paddle
from ..operators.weight import PackedWeight
from ..storage.destination import open_destination
from ..storage.manifest import LAYOUTS, Manifest, read_manifest
from ..storage.names import is_linear, some
from ..storage.parts import MAX_ITEMS, Entry, part_name, read_parts, write_part
from ..storage.selection import as_patterns, check_patterns, matches
from ..storage.shards import Shard
from .plain import to_device, to_host

_PART_BYTES = 1 << 30  # what `save` copies from the device before it writes a file

Item: TypeAlias = PackedWeight | paddle.Tensor | np.ndarray


class Checkpoint(dict[str, PackedWeight]):
    """One rank's packed weights by name. `copy` and `|` keep the attributes.

    Attributes:
        tensors: everything that is not packed, whole and as the source had it.
        layout: whether the linear weights in `tensors` are [N, K] ("nk") or [K, N] ("kn").
        layouts: the exceptions to that, by name: "nk", "kn" or "unknown".
        shards: which channels and experts of each packed weight this rank holds.
        sources: the source's names for each packed weight, expert by expert and gate before up.
    """

    def __init__(self, layout: str) -> None:
        super().__init__()
        self.tensors: dict[str, paddle.Tensor] = {}
        self.layout = layout
        self.layouts: dict[str, str] = {}
        self.shards: dict[str, Shard] = {}
        self.sources: dict[str, tuple[str, ...]] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"layouts": {}} | state)  # the pickles of 0.1.0 have none

    def copy(self) -> "Checkpoint":
        return Checkpoint(self.layout).__ior__(self)

    def __or__(self, other: Any) -> Any:
        return self.copy().__ior__(other) if isinstance(other, dict) else NotImplemented

    def __ror__(self, other: Any) -> Any:
        return Checkpoint(self.layout) | other | self if isinstance(other, dict) else NotImplemented

    def __ior__(self, other: Any) -> Any:
        self.update(other)
        return self

    def update(self, other: Any = (), /, **more: Any) -> None:
        super().update(other, **more)
        if not isinstance(other, Checkpoint):
            return
        for name, tensor in other.tensors.items():
            if name not in other:
                self.pop(name, None)
            self.tensors[name] = tensor
            self.layouts.pop(name, None)
            layout = other.layouts.get(name, other.layout)
            if layout != self.layout and tensor.ndim > 1:
                self.layouts[name] = layout
        self.shards |= other.shards
        self.sources |= other.sources


class _Origin(NamedTuple):
    folder: Path
    layout: str
    plain: frozenset[str]  # the names of the tensors that were loaded with it


# What `load` returns remembers its facts, since `{**checkpoint}` drops the attributes.
entries: WeakKeyDictionary[PackedWeight, Entry] = WeakKeyDictionary()
_origins: WeakKeyDictionary[PackedWeight, _Origin] = WeakKeyDictionary()
_LAYOUT = "_qgemm_layout"  # an attribute, since tensors do not compare as keys must
# How the weight of each layer that we put into a model was quantized, for `save_model` to record.
methods: WeakKeyDictionary[paddle.nn.Layer, str | None] = WeakKeyDictionary()


def load(
    path: str | os.PathLike[str],
    *,
    rank: int | None = None,
    include: str | Iterable[str] = "*",
    verify: bool = True,
) -> Checkpoint:
    """Load a converted checkpoint onto the current device.

    Args:
        path: the folder that `paddle-qgemm convert` or `save` wrote.
        rank: whose shards to load, `expert_rank * tensor_parallel + tensor_rank`.
        include: load only the names that match one of these patterns.
        verify: check each tensor against its checksum. The files' headers are always checked.
    """
    folder = Path(path)
    manifest = read_manifest(folder)
    if rank is None and manifest.ranks == 1:
        rank = 0
    if rank not in range(manifest.ranks):
        raise ValueError(f"rank must be from 0 to {manifest.ranks - 1} for {folder}; got {rank!r}")
    parts = read_parts(folder, manifest, rank, verify)
    names = {name for part in parts for name in (*part.entries, *part.tensors)}
    patterns = as_patterns("include", include)
    if names:
        check_patterns(patterns, names)
    wanted = {name for name in names if any(matches(name, pattern) for pattern in patterns)}

    checkpoint = Checkpoint(manifest.layout)
    checkpoint.layouts = {name: way for name, way in manifest.layouts.items() if name in wanted}
    for part in parts:
        for name, entry in part.entries.items():
            if name in wanted:
                tensors = {key: to_paddle(array.read()) for key, array in part.arrays[name].items()}
                checkpoint[name] = PackedWeight(entry.format, entry.shape, tensors)
                checkpoint.shards[name] = entry.shard
                checkpoint.sources[name] = entry.sources or (name,)
                entries[checkpoint[name]] = entry
        for name, stored in part.tensors.items():
            if name in wanted:
                checkpoint.tensors[name] = tensor = to_device(stored.read())
                setattr(tensor, _LAYOUT, manifest.layouts.get(name, manifest.layout))
    origin = _Origin(folder.resolve(), manifest.layout, frozenset(checkpoint.tensors))
    _origins.update(dict.fromkeys(checkpoint.values(), origin))
    return checkpoint


def save(
    weights: Mapping[str, Item],
    path: str | os.PathLike[str],
    *,
    force: bool = False,
    layout: str | None = None,
) -> None:
    """Write packed weights, and any plain tensors among them, to the folder `path`.

    What came from `load` keeps its layout, shard and sources, and a `Checkpoint` its `tensors`.

    Args:
        force: replace the weights of an existing folder.
        layout: whether the other plain linear weights are [N, K] ("nk") or [K, N] ("kn"). The
            default is a `Checkpoint`'s own layout, or else Paddle's "kn".
    """
    write(weights, Path(path), force, layout, {})


def write(
    weights: Mapping[str, Item],
    folder: Path,
    force: bool,
    layout: str | None,
    files: Mapping[str, bytes],
) -> None:
    """Do what `save` does, and put these other `files` beside the weights."""
    if not isinstance(weights, Mapping):
        raise TypeError(f"weights must be a dict by name; got {type(weights).__name__}")
    if layout not in (None, *LAYOUTS):
        raise ValueError(f"layout must be one of {', '.join(LAYOUTS)}; got {layout!r}")
    loaded = weights if isinstance(weights, Checkpoint) else Checkpoint("kn")
    items = {**loaded.tensors, **weights}
    for name, item in items.items():
        if not isinstance(name, str) or not isinstance(item, Item):
            raise TypeError(
                "weights must map strings to packed weights, tensors or arrays; "
                f"got {name!r}: {type(item).__name__}"
            )
    origins = {_origins[w] for w in items.values() if isinstance(w, PackedWeight) and w in _origins}
    if force and loaded is not weights:
        _refuse_to_erase(origins, items, folder)

    manifest = _manifest(weights, items, layout, origins)
    with open_destination(folder, None, force, "force=True") as destination:
        waiting = list(reversed(items.items()))
        while waiting:
            packed: dict[str, tuple[Entry, dict[str, np.ndarray]]] = {}
            plain: dict[str, np.ndarray] = {}
            size = 0
            while waiting and size < _PART_BYTES and len(packed) + len(plain) < MAX_ITEMS:
                name, item = waiting.pop()
                if isinstance(item, PackedWeight):
                    arrays = {key: to_numpy(tensor) for key, tensor in item.tensors.items()}
                    packed[name] = _entry(name, item, loaded), arrays
                    size += sum(array.nbytes for array in arrays.values())
                else:
                    plain[name] = to_host(name, item)
                    size += plain[name].nbytes
            file = part_name(len(manifest.files))
            with destination.create(file) as scratch:
                write_part(scratch, packed, plain)
            manifest.files[file] = [0]
        for file, content in files.items():
            with destination.create(file) as scratch:
                scratch.write_bytes(content)
        destination.commit(manifest)


def _refuse_to_erase(origins: set[_Origin], items: Mapping[str, Item], folder: Path) -> None:
    for origin in origins:
        if origin.plain and origin.plain.isdisjoint(items) and origin.folder == folder.resolve():
            raise ValueError(
                f"these weights were loaded from {folder}, and saving them alone would erase "
                f"{some(origin.plain)} there; save the Checkpoint itself, or add its tensors"
            )


def _manifest(
    weights: Mapping[str, Item],
    items: Mapping[str, Item],
    layout: str | None,
    origins: set[_Origin],
) -> Manifest:
    plain = {name: item for name, item in items.items() if not isinstance(item, PackedWeight)}
    known = {name: getattr(item, _LAYOUT, None) for name, item in plain.items()}
    if isinstance(weights, Checkpoint):
        known |= {
            name: weights.layouts.get(name, weights.layout) for name in plain.keys() - weights
        }
        layout = layout or weights.layout
    elif layout is None:
        is_new = any(is_linear(name, item.ndim) and not known[name] for name, item in plain.items())
        earlier = [origin.layout for origin in origins] or known.values()
        layout = "nk" if "nk" in earlier and not is_new else "kn"
    others = {n: way for n, way in known.items() if way and way != layout and plain[n].ndim > 1}
    return Manifest(layout, layouts=others)


def _entry(name: str, weight: PackedWeight, loaded: Checkpoint) -> Entry:
    if entry := entries.get(weight):
        is_in_place = loaded.shards.get(name) is entry.shard
        return replace(entry, sources=loaded.sources.get(name, ())) if is_in_place else entry
    shard = loaded.shards.get(name)
    if shard and _describes(shard, weight):
        return Entry(weight.format, weight.shape, shard, loaded.sources.get(name, ()))
    return Entry(weight.format, weight.shape, Shard.whole(weight.shape))


def _describes(shard: Shard, weight: PackedWeight) -> bool:
    """A weight that took another's place has its ranges only if it has its shape and its zeros."""
    try:
        checked_shard(shard, weight)
    except ValueError:
        return False
    if not shard.is_padded(weight.shape):
        return True
    dense, padding = weight.dequantize(), channels_of(shard, weight.shape[-2]) == PADDING
    return not (dense[..., padding, :].any() or dense[..., len(shard.columns) :].any())
