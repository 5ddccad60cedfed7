"""Saving and loading packed weights, in the converter's format."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import paddle

from ..operators.tensors import to_numpy, to_paddle
from ..operators.weight import PackedWeight
from ..storage.destination import open_destination
from ..storage.manifest import Manifest, read_manifest
from ..storage.parts import Entry, part_name, read_part, write_part
from ..storage.selection import as_patterns, check_patterns, matches
from ..storage.shards import Shard

_PART_BYTES = 1 << 30  # what `save` copies from the device before it writes a file


class Checkpoint(dict[str, PackedWeight]):
    """One rank's packed weights by name.

    Attributes:
        tensors: everything that is not packed, whole and as the source had it.
        layout: whether the linear weights in `tensors` are [N, K] ("nk") or [K, N] ("kn").
        shards: which channels and experts of each packed weight this rank holds.
        sources: the source's names for each packed weight, expert by expert and gate before up.
    """

    def __init__(self, layout: str) -> None:
        super().__init__()
        self.tensors: dict[str, paddle.Tensor] = {}
        self.layout = layout
        self.shards: dict[str, Shard] = {}
        self.sources: dict[str, tuple[str, ...]] = {}


def load(
    path: str | os.PathLike[str], *, rank: int | None = None, include: str | Iterable[str] = "*"
) -> Checkpoint:
    """Load a converted checkpoint onto the current device.

    Args:
        path: the folder that `paddle-qgemm convert` or `save` wrote.
        rank: whose shards to load, `expert_rank * tensor_parallel + tensor_rank`.
        include: load only the names that match one of these patterns.
    """
    folder = Path(path)
    manifest = read_manifest(folder)
    if rank is None and manifest.ranks == 1:
        rank = 0
    if rank not in range(manifest.ranks):
        raise ValueError(f"rank must be from 0 to {manifest.ranks - 1} for {folder}; got {rank!r}")
    files = [name for name, ranks in manifest.files.items() if rank in ranks]
    parts = [read_part(folder / name) for name in files]
    names = {name for part in parts for name in (*part.entries, *part.tensors)}
    patterns = as_patterns("include", include)
    if names:
        check_patterns(patterns, names)
    wanted = {name for name in names if any(matches(name, pattern) for pattern in patterns)}

    checkpoint = Checkpoint(manifest.layout)
    for part in parts:
        for name, entry in part.entries.items():
            if name in wanted:
                tensors = {key: to_paddle(array.read()) for key, array in part.arrays[name].items()}
                checkpoint[name] = PackedWeight(entry.format, entry.shape, tensors)
                checkpoint.shards[name] = entry.shard
                checkpoint.sources[name] = entry.sources or (name,)
        for name, tensor in part.tensors.items():
            if name in wanted:
                checkpoint.tensors[name] = to_paddle(tensor.read())
    return checkpoint


def save(
    weights: Mapping[str, PackedWeight | paddle.Tensor | np.ndarray],
    path: str | os.PathLike[str],
    *,
    force: bool = False,
) -> None:
    """Write packed weights, and any plain tensors among them, to the folder `path`.

    Plain linear weights are taken to be [K, N], as in Paddle. A `Checkpoint` keeps its own
    `tensors`, `layout`, `shards` and `sources`. `force` replaces the weights of an existing folder.
    """
    if not isinstance(weights, Mapping):
        raise TypeError(f"weights must be a dict by name; got {type(weights).__name__}")
    loaded = weights if isinstance(weights, Checkpoint) else Checkpoint("kn")
    items = {**loaded.tensors, **weights}
    for name, item in items.items():
        if not isinstance(name, str) or not isinstance(
            item, PackedWeight | paddle.Tensor | np.ndarray
        ):
            raise TypeError(
                "weights must map strings to packed weights, tensors or arrays; "
                f"got {name!r}: {type(item).__name__}"
            )

    manifest = Manifest(loaded.layout)
    with open_destination(Path(path), None, force, "force=True") as destination:
        while items:
            packed, plain, size = {}, {}, 0
            while items and size < _PART_BYTES:
                name = next(iter(items))
                item = items.pop(name)
                if isinstance(item, PackedWeight):
                    shard = loaded.shards.get(name) or Shard.whole(item.shape)
                    sources = loaded.sources.get(name, ())
                    arrays = {key: to_numpy(tensor) for key, tensor in item.tensors.items()}
                    packed[name] = Entry(item.format, item.shape, shard, sources), arrays
                    size += sum(array.nbytes for array in arrays.values())
                else:
                    plain[name] = item if isinstance(item, np.ndarray) else to_numpy(item)
                    size += plain[name].nbytes
            file = part_name(len(manifest.files))
            with destination.create(file) as scratch:
                write_part(scratch, packed, plain)
            manifest.files[file] = [0]
        destination.commit(manifest)
