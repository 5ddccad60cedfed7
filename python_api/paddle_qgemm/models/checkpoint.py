"""Saving and loading packed weights, in the converter's format."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import paddle

from ..operators.tensors import to_numpy, to_paddle
from ..operators.weight import Loading, PackedWeight
from ..sources import listing
from ..storage.destination import open_destination
from ..storage.files import FileTensor
from ..storage.formula import ROLES, Formula, bias_names
from ..storage.manifest import LAYOUTS, MANIFEST, Manifest, is_converted, read_manifest
from ..storage.names import is_linear, layer_of, role_of, some
from ..storage.parts import MAX_ITEMS, Entry, part_name, read_parts, write_part
from ..storage.selection import as_patterns, check_patterns, matches
from ..storage.shards import PADDING, Shard
from .plain import to_device, to_host

_PART_BYTES = 1 << 30  # what `save` copies from the device before it writes a file
# The first numbers of a folder's smallest weights tell whether it holds the same model.
_COMPARED, _SAMPLE = 64, 1 << 20

Savable: TypeAlias = PackedWeight | paddle.Tensor | np.ndarray


class Checkpoint(dict[str, PackedWeight]):
    """One rank's packed weights by name. `copy` and `|` keep the attributes.

    Attributes:
        tensors: everything that is not packed, whole and as the source had it.
        layout: whether the linear weights in `tensors` are [N, K] ("nk") or [K, N] ("kn").
        layouts: the exceptions to that, by name: "nk", "kn" or "unknown".
        shards: which channels and experts of each packed weight this rank holds.
        sources: the source's names for each packed weight, expert by expert and gate before up.
        entries: what the folder said of each. A weight that takes another's place inherits it.
    """

    def __init__(self, layout: str) -> None:
        super().__init__()
        self.tensors: dict[str, paddle.Tensor] = {}
        self.layout = layout
        self.layouts: dict[str, str] = {}
        self.shards: dict[str, Shard] = {}
        self.sources: dict[str, tuple[str, ...]] = {}
        self.entries: dict[str, Entry] = {}
        self.loadings: set[Loading] = set()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(Checkpoint(state["layout"])) | state)  # earlier pickles lack some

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
        self.entries |= other.entries
        self.loadings |= other.loadings


# Attributes of the tensors that `load` returns, since `{**checkpoint.tensors}` must keep them.
_LAYOUT, _LOADING = "_qgemm_layout", "_qgemm_loading"


def load(
    path: str | os.PathLike[str],
    *,
    rank: int | None = None,
    include: str | Iterable[str] = "*",
    exclude: str | Iterable[str] = (),
    verify: bool = True,
) -> Checkpoint:
    """Load a converted checkpoint onto the current device.

    Args:
        path: the folder that `paddle-qgemm convert` or `save` wrote.
        rank: whose shards to load, `expert_rank * tensor_parallel + tensor_rank`.
        include, exclude: patterns for the names to load, and for those of them to leave out.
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
    wanted = _matching("include", include, names) - _matching("exclude", exclude, names)
    stored = {name: tensor for part in parts for name, tensor in part.tensors.items()}
    plain = frozenset(wanted & stored.keys())
    loading = Loading(manifest.layout, manifest.ranks, plain, frozenset(names - wanted))

    checkpoint = Checkpoint(manifest.layout)
    checkpoint.layouts = {name: way for name, way in manifest.layouts.items() if name in wanted}
    checkpoint.loadings.add(loading)
    for name in filter(wanted.__contains__, stored):
        checkpoint.tensors[name] = tensor = to_device(stored[name].read())
        setattr(tensor, _LAYOUT, manifest.layouts.get(name, manifest.layout))
        setattr(tensor, _LOADING, loading)
    for part in parts:
        for name, entry in part.entries.items():
            if name in wanted:
                tensors = {key: to_paddle(array.read()) for key, array in part.arrays[name].items()}
                bias = _bias_of(name, entry, stored)
                checkpoint[name] = PackedWeight(entry.format, entry.shape, tensors, entry, bias)
                checkpoint[name].loading = loading
                checkpoint.shards[name] = entry.shard
                checkpoint.sources[name] = entry.sources or (name,)
                checkpoint.entries[name] = entry
    return checkpoint


def _matching(argument: str, given: str | Iterable[str], names: set[str]) -> set[str]:
    patterns = as_patterns(argument, given)
    if names:
        check_patterns(patterns, names)
    return {name for name in names if any(matches(name, pattern) for pattern in patterns)}


def _bias_of(name: str, entry: Entry, stored: Mapping[str, FileTensor]) -> paddle.Tensor | None:
    """Return a stack's bias, [E, N], if the folder has all of it."""
    names = bias_names(name, entry.sources, stored) if len(entry.shape) == 3 else []
    if not names or not all(each in stored for each in names):
        return None
    parts = [stored[each].read() for each in names]
    if len({part.shape for part in parts}) > 1 or not parts[0].ndim:
        return None
    bias, (experts, n) = np.concatenate(parts, axis=-1), entry.shard.full_shape[:2]
    is_padded = entry.shard.is_whole() and bias.shape == entry.shape[:2]  # as a layer holds it
    return to_device(bias.reshape(experts, -1)) if is_padded or bias.size == experts * n else None


def save(
    weights: Mapping[str, Savable],
    path: str | os.PathLike[str],
    *,
    force: bool = False,
    layout: str | None = None,
) -> None:
    """Write packed weights, and any plain tensors among them, to the folder `path`.

    What came from `load` keeps its layout, entry and bias, and a `Checkpoint` its `tensors`.

    Args:
        force: replace the weights of an existing folder.
        layout: whether the other plain linear weights are [N, K] ("nk") or [K, N] ("kn"). The
            default is a `Checkpoint`'s own layout, or else Paddle's "kn".
    """
    write(weights, Path(path), force, layout, {})


def write(
    weights: Mapping[str, Savable],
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
        if not isinstance(name, str) or not isinstance(item, Savable):
            raise TypeError(
                "weights must map strings to packed weights, tensors or arrays; "
                f"got {name!r}: {type(item).__name__}"
            )
    loadings = loaded.loadings.union(filter(None, map(_loading_of, items.values())))
    if force and loadings and (folder / MANIFEST).exists():
        _refuse_to_erase(loadings, items, folder, is_checkpoint=loaded is weights)
    for name, item in list(items.items()):
        if not isinstance(item, PackedWeight) or item.bias is None:
            continue
        if not bias_names(name, item.sources, items):
            items[f"{layer_of(name)}.bias"] = item.bias

    manifest = _manifest(weights, items, layout)
    is_other = force and (folder / MANIFEST).exists() and _holds_another_model(folder, items)
    old_files = [path.name for path in listing.companions(folder)] if is_other else None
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
        for draft in listing.DRAFTS if is_other else ():
            if is_converted(folder / draft):
                destination.set_aside(folder / draft)
        destination.commit(manifest, old_files, preserve=is_other)


def _holds_another_model(folder: Path, items: Mapping[str, Savable]) -> bool:
    """Two models have no weight in common, but for trivial ones such as untrained norms."""
    try:
        pairs: list[tuple[FileTensor, Any]] = []
        for part in read_parts(folder, read_manifest(folder)):
            for name, item in items.items():
                if not isinstance(item, PackedWeight):
                    if name in part.tensors and name.endswith("weight"):
                        pairs.append((part.tensors[name], item))
                elif name in part.arrays:
                    pairs.append((part.arrays[name]["data"], item.tensors["data"]))
        for stored, item in sorted(pairs, key=lambda pair: pair[0].nbytes)[:_COMPARED]:
            arrays = stored.read(), to_host(stored.name, item)
            old, new = (array.flat[:_SAMPLE].astype(np.float32) for array in arrays)
            if np.array_equal(old, new) and len(np.unique(old)) > 2:
                return False
    except (OSError, ValueError):  # nothing says whose a damaged folder's files are
        pass
    return True


def _loading_of(item: Savable) -> Loading | None:
    return item.loading if isinstance(item, PackedWeight) else getattr(item, _LOADING, None)


def _refuse_to_erase(
    loadings: set[Loading], items: Mapping[str, Savable], folder: Path, is_checkpoint: bool
) -> None:
    """`force` replaces a folder's weights, but never by a part of them."""
    try:
        manifest = read_manifest(folder)
        parts = read_parts(folder, manifest)
    except (OSError, ValueError):  # a damaged folder may be replaced
        return
    if manifest.ranks > 1 and any(loading.ranks > 1 for loading in loadings):
        raise ValueError(
            f"{folder} holds {manifest.ranks} ranks, and saving one there would erase the others; "
            "save it to a folder of its own"
        )
    lost = {name for part in parts for name in (*part.entries, *part.tensors)} - items.keys()
    for loading in loadings:
        if skipped := lost & loading.skipped:
            raise ValueError(
                f"these weights are a part of a checkpoint, and saving them would erase "
                f"{some(skipped)} in {folder}; load all of it, or save to another folder"
            )
        if not is_checkpoint and loading.plain and loading.plain <= lost:
            raise ValueError(
                f"saving these weights alone would erase {some(loading.plain)} in {folder}; save "
                "the Checkpoint itself, or add its tensors"
            )


def _manifest(
    weights: Mapping[str, Savable], items: Mapping[str, Savable], layout: str | None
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
        packed = [item for item in items.values() if isinstance(item, PackedWeight)]
        earlier = [weight.loading.layout for weight in packed if weight.loading] or known.values()
        layout = "nk" if "nk" in earlier and not is_new else "kn"
    others = {n: way for n, way in known.items() if way and way != layout and plain[n].ndim > 1}
    return Manifest(layout, layouts=others)


def _entry(name: str, weight: PackedWeight, loaded: Checkpoint) -> Entry:
    entry, shard, sources = weight.entry, loaded.shards.get(name), loaded.sources.get(name, ())
    if shard is entry.shard or (shard and not weight.loading and _describes(shard, weight)):
        entry = replace(entry, shard=shard, sources=sources)
    if not weight.loading and (earlier := loaded.entries.get(name)):
        entry = replace(entry, order=entry.order or earlier.order)
        if entry.formula is None:
            entry = replace(entry, formula=earlier.formula, options=earlier.options)
    if len(entry.shape) == 3 and role_of(name) in ROLES and not entry.formula:
        return replace(entry, formula=Formula())  # or it would pass for an earlier release's
    return entry


def _describes(shard: Shard, weight: PackedWeight) -> bool:
    """A weight that took another's place has its ranges only if it has its shape and its zeros."""
    if not shard.fits(weight.shape):
        return False
    if weight.shape == shard.held[-len(weight.shape) :]:
        return True
    dense, padding = weight.dequantize(), shard.channels(weight.shape[-2]) == PADDING
    return not (dense[..., padding, :].any() or dense[..., len(shard.columns) :].any())
