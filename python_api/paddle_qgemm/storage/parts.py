"""The safetensors files of a checkpoint, and what each says about its packed weights."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from .. import formats
from ..formats.checks import check_packed
from .checksums import checksum
from .files import DTYPES, FileTensor, parse_header, read_header, write_safetensors
from .formula import Formula
from .manifest import MANIFEST, VERSION, Manifest, check_version, path_of, reading
from .migration import add_formulas
from .shards import Shard

_METADATA_KEY = "paddle_qgemm"
MAX_ITEMS = 10_000  # in one file, so that its header stays far below the limit of safetensors


@dataclass(frozen=True)
class Entry:
    """What a file says about one packed weight."""

    format: str
    shape: tuple[int, ...]
    shard: Shard
    sources: tuple[str, ...] = ()
    source_bytes: int | None = None
    error: float | None = None
    method: str | None = None  # how its values were chosen
    order: str | None = None  # of a fused q, k and v, if it is known
    options: dict[str, Any] | None = None  # the keywords of the layer that `save_model` saved
    output_error: float | None = None  # of its calibrated layer, on rows that were held out
    refused_error: float | None = None  # the same, if it was so large that the layer got 8 bits
    rounded_groups: int = 0  # of the source's MXFP4, whose scales lay too far below their channel's
    formula: Formula | None = None  # of its block, if it is a stack of experts

    @classmethod
    def whole(cls, format: str, shape: tuple[int, ...]) -> "Entry":
        return cls(format, shape, Shard.whole(shape))

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Entry":
        """A field that an earlier release lacks gets its default, and a later one's is ignored."""
        own = {key: fields[key] for key in fields.keys() & cls.__dataclass_fields__}
        shard, formula = fields["shard"], fields.get("formula")
        own["shard"] = Shard(
            tuple(shard["full_shape"]),
            range(*shard["experts"]),
            tuple(range(*rows) for rows in shard["rows"]),
            range(*shard["columns"]),
        )
        own["shape"], own["sources"] = tuple(fields["shape"]), tuple(fields.get("sources", ()))
        own["formula"] = Formula.from_json(formula) if formula else None
        return cls(**own)


@dataclass(frozen=True)
class PartFile:
    """One file of a checkpoint: its packed weights with their arrays, and its other tensors."""

    entries: dict[str, Entry]
    arrays: dict[str, dict[str, FileTensor]]
    tensors: dict[str, FileTensor]

    def all_tensors(self) -> Iterator[FileTensor]:
        yield from self.tensors.values()
        for arrays in self.arrays.values():
            yield from arrays.values()


def part_name(index: int) -> str:
    return f"qgemm-{index:05}.safetensors"


def is_part_name(name: str) -> bool:
    return re.fullmatch(r"qgemm-\d{5,}\.safetensors", name) is not None


def write_part(
    path: Path,
    weights: Mapping[str, tuple[Entry, Mapping[str, np.ndarray]]],
    tensors: Mapping[str, np.ndarray],
) -> None:
    arrays = {
        f"{name}:{key}": array
        for name, (_, packed) in weights.items()
        for key, array in packed.items()
    }
    if clashes := arrays.keys() & tensors.keys():
        raise ValueError(f"the name {min(clashes)!r} is taken by an array of a packed weight")
    entries = {name: asdict(entry) for name, (entry, _) in weights.items()}
    arrays |= tensors
    for name, array in arrays.items():
        if array.dtype not in DTYPES.values():
            raise TypeError(f"{name} has the dtype {array.dtype}, which safetensors cannot hold")
    checksums = {name: checksum([array]) for name, array in arrays.items()}
    header = {"version": VERSION, "weights": entries, "checksums": checksums}
    text = json.dumps(header, default=lambda r: [r.start, r.stop])
    write_safetensors(path, arrays, {_METADATA_KEY: text})


def read_parts(
    folder: Path, manifest: Manifest, rank: int | None = None, verify: bool = True
) -> list[PartFile]:
    """Open the files of one rank or of all, and refuse any that is not the manifest's own.

    With `verify`, reading a tensor checks it too.
    """
    parts = []
    homes: dict[str, list[str]] = {}
    for file, ranks in manifest.files.items():
        if rank is not None and rank not in ranks:
            continue
        part = _read_part(path_of(folder, file), manifest.checksums.get(file), verify)
        parts.append(part)
        # Where there are no checksums, this still shows one file copied over another.
        for name in () if manifest.checksums else (*part.entries, *part.tensors):
            for other in homes.setdefault(name, []):
                if not set(ranks).isdisjoint(manifest.files[other]):
                    raise ValueError(f"{folder} is mixed: {name} is in both {other} and {file}")
            homes[name].append(file)
    add_formulas(folder, parts)
    return parts


def _read_part(path: Path, expected: str | None, verify: bool) -> PartFile:
    raw, stamp = read_header(path)
    foreign = (
        f"{path} is not the file that {MANIFEST} describes: it is damaged, or one of the two is "
        "from another conversion or rank"
    )
    if expected is not None and checksum([raw]) != expected:
        raise ValueError(foreign)
    tensors, metadata = parse_header(path, raw, stamp)
    with reading(path):
        header = json.loads(metadata[_METADATA_KEY])
    check_version(path, header)
    if expected is None and "checksums" in header:
        raise ValueError(foreign)
    entries, arrays = {}, {}
    with reading(path):
        if expected is not None and verify:
            tensors = {n: replace(t, checksum=header["checksums"][n]) for n, t in tensors.items()}
        for name, fields in header["weights"].items():
            entries[name] = entry = Entry.from_json(fields)
            layout = formats.get(entry.format).layout(entry.shape)
            arrays[name] = {key: tensors.pop(f"{name}:{key}") for key in layout}
            check_packed(arrays[name], layout)  # type: ignore[arg-type]  # shapes and dtypes only
    return PartFile(entries, arrays, tensors)
