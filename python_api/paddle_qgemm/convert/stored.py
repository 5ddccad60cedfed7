"""The stored format, version 1. docs/convert.md specifies it; later versions must still read it."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from .. import formats
from ..formats.checks import check_packed
from .files import FileTensor, open_safetensors, read_json, write_safetensors

VERSION = 1
MANIFEST = "qgemm.json"
UNFINISHED = "qgemm-unfinished"
_METADATA_KEY = "paddle_qgemm"


@dataclass(frozen=True)
class Shard:
    """The part of a weight that one rank holds.

    The packed weight's N channels are the ranges of `rows`, one after the other: one range, or two
    for gate and up, or three for q, k and v. Where it is larger than its ranges, each has an
    equal share of it, filled up with zeros.
    """

    full_shape: tuple[int, ...]
    experts: range
    rows: tuple[range, ...]
    columns: range

    @classmethod
    def whole(cls, shape: tuple[int, ...]) -> "Shard":
        experts, n, k = (1, *shape)[-3:]
        return cls(shape, range(experts), (range(n),), range(k))

    def is_whole(self) -> bool:
        held = len(self.experts), sum(map(len, self.rows)), len(self.columns)
        return held == (1, *self.full_shape)[-3:]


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
class Manifest:
    layout: str  # of the linear weights that are not packed: "nk" or "kn"
    tensor_parallel: int = 1
    expert_parallel: int = 1
    files: dict[str, list[int]] = field(default_factory=dict)  # the ranks that read each

    @property
    def ranks(self) -> int:
        return self.tensor_parallel * self.expert_parallel

    def encode(self) -> bytes:
        return json.dumps({"version": VERSION, **asdict(self)}, indent=2).encode() + b"\n"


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
    with _reading(path):
        header = json.loads(metadata[_METADATA_KEY])
    _check_version(path, header)
    entries, arrays = {}, {}
    with _reading(path):
        for name, fields in header["weights"].items():
            entries[name] = entry = Entry.from_json(fields)
            layout = formats.get(entry.format).layout(entry.shape)
            arrays[name] = {key: tensors.pop(f"{name}:{key}") for key in layout}
            check_packed(arrays[name], layout)  # type: ignore[arg-type]  # shapes and dtypes only
    return Part(entries, arrays, tensors)


def read_manifest(folder: Path) -> Manifest:
    if not folder.exists():
        raise FileNotFoundError(f"{folder} does not exist")
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file; name the checkpoint's folder")
    path = folder / MANIFEST
    if not path.exists():
        if (folder / UNFINISHED).exists():
            raise ValueError(f"{folder} is unfinished; run what wrote it again to finish it")
        raise FileNotFoundError(f"{folder} is not a converted checkpoint: it has no {MANIFEST}")
    fields = read_json(path)
    _check_version(path, fields)
    with _reading(path):
        files = {name: [int(rank) for rank in ranks] for name, ranks in fields["files"].items()}
        parallel = int(fields["tensor_parallel"]), int(fields["expert_parallel"])
        manifest = Manifest(fields["layout"], *parallel, files)
    for name in files:
        if Path(name).name != name:
            raise ValueError(f"{path} points outside its folder, to {name}")
    return manifest


def _check_version(path: Path, fields: Any) -> None:
    version = fields.get("version") if isinstance(fields, dict) else None
    if version != VERSION:
        raise ValueError(
            f"{path} has format version {version!r}, but this paddle-qgemm reads version "
            f"{VERSION}; a newer version needs a newer paddle-qgemm"
        )


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise ValueError(f"{path} is damaged: it lacks {error}") from None
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
