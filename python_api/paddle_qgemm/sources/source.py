"""A checkpoint to convert: its linear weights, its other tensors and the files around them."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import ml_dtypes
import numpy as np

from ..storage.files import Stamp, open_safetensors
from ..storage.manifest import MANIFEST, Manifest, is_converted, read_manifest
from ..storage.names import some
from ..storage.parts import is_part_name, read_parts
from . import listing
from .config import Config
from .pdparams import open_pdparams
from .quantization import Quantization
from .schemes import recognition
from .weight import Tensors, Weight

MAX_TENSORS = 1_000_000  # an int4 model of 61 layers with 384 experts has 210,000


@dataclass
class Source:
    path: Path  # the folder or file that was named
    config: Config
    quantization: Quantization
    companions: dict[Path, Stamp]
    files: list[Path] = field(default_factory=list)
    weights: dict[str, Weight] = field(default_factory=dict)  # as they lie in the files
    tensors: Tensors = field(default_factory=dict)  # all that are not part of a weight
    writer: str | None = None  # the `format` that all its files state, such as "pt"
    manifest: Manifest | None = None  # if we wrote it
    drafts: list[Path] = field(default_factory=list)  # subfolders, each a checkpoint of its own
    notes: list[str] = field(default_factory=list)

    @property
    def is_one_shard(self) -> bool:
        return self.path.is_file() and listing.is_one_of_several(self.path)

    @property
    def is_quantized(self) -> bool:
        return any(weight.quantization for weight in self.weights.values())

    @property
    def is_draft(self) -> bool:
        return listing.is_draft(self.path if self.path.is_dir() else self.path.parent)

    def stamps(self) -> dict[Path, Stamp]:
        """What its files were like when they were opened."""
        originals = (tensor for weight in self.weights.values() for tensor in weight.originals)
        return {t.path: t.stamp for t in (*originals, *self.tensors.values())} | self.companions


def open_source(name: str, *, rank: int | None = None, config: Config | None = None) -> Source:
    """Read the headers of a folder, a file of weights, an index or a model on the hub.

    Args:
        rank: whose shards to take, from a folder of ours. Without it, shards are refused.
        config: stands in for the folder's own. A draft model with none gets its parent's.
    """
    path = listing.locate(name)
    folder = path if path.is_dir() else path.parent
    companions = {file: Stamp.of(file) for file in listing.companions(folder)}
    config = config or Config.read(listing.config_file(folder))
    is_ours = _is_ours(path)  # then its config describes the checkpoint that it was made from
    source = Source(path, config, Quantization(config, check=not is_ours), companions)
    if is_ours:
        source.path = folder
        _read_converted(source, rank)
    else:
        _read_foreign(source)
    source.weights |= recognition.take_weights(source.tensors, source.quantization)
    recognition.account_for_the_rest(source.weights, source.tensors)

    if path.is_dir() and (others := listing.other_weight_files(folder, source.files)):
        source.notes.append(f"not part of the model, and not read: {', '.join(map(str, others))}")
    is_whole_folder = path.is_dir() or path.name.endswith(listing.INDEX_SUFFIX)
    source.drafts = listing.drafts(folder) if is_whole_folder else []
    taken = [*companions, *source.drafts, folder / MANIFEST]
    if is_whole_folder and (left := listing.left_behind(folder, taken)):
        source.notes.append(f"not copied from {folder}: {', '.join(left)}")
    if source.is_one_shard:
        source.notes.append(f"{path} is one shard of several; for the whole model, name its folder")
    return source


def _is_ours(path: Path) -> bool:
    if path.is_dir():
        return is_converted(path)
    return path.name == MANIFEST or is_part_name(path.name)


def _read_foreign(source: Source) -> None:
    path, tensors = source.path, source.tensors
    if path.is_dir():
        source.files, places = listing.weight_files(path)
    elif path.name.endswith(listing.INDEX_SUFFIX):
        source.files, places = listing.indexed_files(path)
    elif path.suffix in listing.WEIGHT_SUFFIXES:
        source.files, places = [path], {}
    else:
        raise ValueError(f"{path} must be a folder, or a .safetensors, .pdparams or index file")

    writers, stale = set(), []
    for file in source.files:
        if file.suffix == ".pdparams":
            found, metadata = open_pdparams(file), {"format": "pd"}
        else:
            found, metadata = open_safetensors(file)
        writers.add(str(metadata.get("format", "")))
        for name, tensor in found.items():
            if places.get(name, file) != file:
                stale.append(f"{name} in {file}")
            elif name in tensors:
                raise ValueError(f"{name} is in both {tensors[name].path} and {file}")
            elif tensor.dtype == np.uint16:  # that is how Paddle stores bfloat16
                tensors[name] = replace(tensor, dtype=np.dtype(ml_dtypes.bfloat16))
            else:
                tensors[name] = tensor
        if max(len(tensors), len(places)) > MAX_TENSORS:
            raise ValueError(f"{path} has more than {MAX_TENSORS:,} tensors, which is the limit")
    if missing := places.keys() - tensors.keys():
        raise ValueError(f"{places[min(missing)]} lacks {min(missing)}, which the index puts there")
    if stale:
        source.notes.append(f"not read, since the index puts it in another file: {some(stale)}")
    stated = writers - {""}
    source.writer = stated.pop() if len(stated) == 1 else None


def _read_converted(source: Source, rank: int | None) -> None:
    """Our own format is a source too, so that calibrated weights can be sharded later."""
    folder = source.path
    source.manifest = manifest = read_manifest(folder)
    source.files = [folder / name for name in manifest.files]
    for part in read_parts(folder, manifest, rank):
        source.tensors |= part.tensors
        for name, entry in part.entries.items():
            if rank is None and (manifest.ranks > 1 or not entry.shard.is_whole()):
                raise ValueError(f"{folder} is sharded; convert the checkpoint that it came from")
            source.weights[name] = Weight.packed(name, entry, part.arrays[name])
