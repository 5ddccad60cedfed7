"""A checkpoint to convert: its linear weights, its other tensors and the files around them."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import ml_dtypes
import numpy as np

from ...storage.files import FileTensor, open_safetensors
from ...storage.manifest import MANIFEST, UNFINISHED, read_manifest
from ...storage.parts import is_part_name, read_part
from . import listing, schemes
from .config import Config
from .pdparams import open_pdparams


@dataclass
class Source:
    path: Path  # the folder or file that was named
    config: Config
    companions: list[Path]
    files: list[Path]
    weights: dict[str, schemes.Weight]  # in the orientation that the files have
    tensors: dict[str, FileTensor]  # all that are not part of a weight
    writer_layout: str | None  # what the program that wrote the files implies: "nk" or "kn"
    notes: list[str] = field(default_factory=list)


def open_source(name: str) -> Source:
    """Read the headers of a folder, a file of weights, an index or a model on the hub."""
    path = listing.locate(name)
    folder = path if path.is_dir() else path.parent
    config, companions = Config(folder), listing.companions(folder)
    if _is_converted(path):
        source = _open_converted(folder, config, companions)
    else:
        source = _open_foreign(path, config, companions)
    if path.is_dir() and (others := listing.other_weight_files(folder, source.files)):
        source.notes.append(f"not part of the model, and not read: {', '.join(map(str, others))}")
    if path.is_file() and listing.is_one_of_several(path):
        source.notes.append(f"{path} is one shard of several; for the whole model, name its folder")
    return source


def _is_converted(path: Path) -> bool:
    if path.is_dir():
        return (path / MANIFEST).exists() or (path / UNFINISHED).exists()
    return path.name == MANIFEST or is_part_name(path.name)


def _open_foreign(path: Path, config: Config, companions: list[Path]) -> Source:
    if path.is_dir():
        files, places = listing.weight_files(path)
    elif path.name.endswith(listing.INDEX_SUFFIX):
        files, places = listing.indexed_files(path)
    elif path.suffix in listing.WEIGHT_SUFFIXES:
        files, places = [path], {}
    else:
        raise ValueError(f"{path} must be a folder, or a .safetensors, .pdparams or index file")

    tensors, writer = _read_headers(files, places)
    weights = schemes.take_weights(tensors, config.quant_method)
    layout = {"pt": "nk", "pd": "kn", "paddle": "kn"}.get(writer)
    return Source(path, config, companions, files, weights, tensors, layout)


def _read_headers(files: list[Path], places: dict[str, Path]) -> tuple[dict[str, FileTensor], str]:
    tensors: dict[str, FileTensor] = {}
    for file in files:
        if file.suffix == ".pdparams":
            found, metadata = open_pdparams(file), {"format": "pd"}
        else:
            found, metadata = open_safetensors(file)
        for name, tensor in found.items():
            if places.get(name, file) != file:
                continue
            if name in tensors:
                raise ValueError(f"{name} is in both {tensors[name].path} and {file}")
            # Paddle stores bfloat16 as uint16.
            is_bfloat16 = tensor.dtype == np.uint16
            tensors[name] = (
                replace(tensor, dtype=np.dtype(ml_dtypes.bfloat16)) if is_bfloat16 else tensor
            )
    if missing := places.keys() - tensors.keys():
        raise ValueError(f"{places[min(missing)]} lacks {min(missing)}, which the index puts there")
    return tensors, metadata.get("format", "")


def _open_converted(folder: Path, config: Config, companions: list[Path]) -> Source:
    """Our own format is a source too, so that calibrated weights can be sharded later."""
    manifest = read_manifest(folder)
    files = [folder / name for name in manifest.files]
    weights: dict[str, schemes.Weight] = {}
    tensors: dict[str, FileTensor] = {}
    for part in map(read_part, files):
        tensors |= part.tensors
        for name, entry in part.entries.items():
            if manifest.ranks > 1 or not entry.shard.is_whole():
                raise ValueError(f"{folder} is sharded; convert the checkpoint that it came from")
            weights[name] = schemes.packed_weight(name, entry, part.arrays[name])
    weights |= schemes.take_weights(tensors, config.quant_method)
    return Source(folder, config, companions, files, weights, tensors, manifest.layout)
