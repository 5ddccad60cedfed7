"""The safetensors files of a checkpoint, and what each says about its packed weights."""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from .. import formats
from ..formats.checks import check_packed
from .files import FileTensor, open_safetensors, write_safetensors
from .manifest import VERSION, check_version, reading
from .shards import Shard

_METADATA_KEY = "paddle_qgemm"


@dataclass(frozen=True)
class Entry:
    """What a file says about one packed weight. The last three fields are for reports only."""

    format: str
    shape: tuple[int, ...]
    shard: Shard
    sources: tuple[str, ...] = ()
    source_bytes: int | None = None
    error: float | None = None

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Entry":
        shard = fields["shard"]
        return cls(
            fields["format"],
            tuple(fields["shape"]),
            Shard(
                tuple(shard["full_shape"]),
                range(*shard["experts"]),
                tuple(range(*rows) for rows in shard["rows"]),
                range(*shard["columns"]),
            ),
            tuple(fields.get("sources", ())),
            fields.get("source_bytes"),
            fields.get("error"),
        )


@dataclass(frozen=True)
class Part:
    """One file of a checkpoint: its packed weights with their arrays, and its other tensors."""

    entries: dict[str, Entry]
    arrays: dict[str, dict[str, FileTensor]]
    tensors: dict[str, FileTensor]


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
    text = json.dumps({"version": VERSION, "weights": entries}, default=lambda r: [r.start, r.stop])
    write_safetensors(path, {**arrays, **tensors}, {_METADATA_KEY: text})


def read_part(path: Path) -> Part:
    tensors, metadata = open_safetensors(path)
    with reading(path):
        header = json.loads(metadata[_METADATA_KEY])
    check_version(path, header)
    entries, arrays = {}, {}
    with reading(path):
        for name, fields in header["weights"].items():
            entries[name] = entry = Entry.from_json(fields)
            layout = formats.get(entry.format).layout(entry.shape)
            arrays[name] = {key: tensors.pop(f"{name}:{key}") for key in layout}
            check_packed(arrays[name], layout)  # type: ignore[arg-type]  # shapes and dtypes only
    return Part(entries, arrays, tensors)
