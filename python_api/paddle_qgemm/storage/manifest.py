"""A checkpoint's manifest, and the format's version. Later versions must still read version 1."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from .checksums import checksum
from .files import read_json

VERSION = 1
MANIFEST = "qgemm.json"
UNFINISHED = "qgemm-unfinished"
STAGED, ASIDE = f"{UNFINISHED}/files", f"{UNFINISHED}/old"
# The manifest's own checksum covers these for ever, so that any reader can ignore later fields.
_CHECKED = (
    "version",
    "layout",
    "layouts",
    "tensor_parallel",
    "expert_parallel",
    "files",
    "checksums",
)
LAYOUTS = ("nk", "kn")
UNKNOWN = "unknown"


@dataclass(frozen=True)
class Manifest:
    layout: str  # of the linear weights that are not packed: "nk" or "kn"
    tensor_parallel: int = 1
    expert_parallel: int = 1
    files: dict[str, list[int]] = field(default_factory=dict)  # the ranks that read each
    checksums: dict[str, str] = field(default_factory=dict)  # of each file's header; 0.1.0 had none
    layouts: dict[str, str] = field(default_factory=dict)  # of the weights that differ, or UNKNOWN
    side_files: dict[str, str] | None = None  # the checksum of each other file, as it was written

    @property
    def ranks(self) -> int:
        return self.tensor_parallel * self.expert_parallel

    def encode(self) -> bytes:
        fields = {"version": VERSION, **asdict(self)}
        return json.dumps(fields | {"checksum": _checksum_of(fields)}, indent=2).encode() + b"\n"


def _checksum_of(fields: dict[str, Any]) -> str:
    """It is of the content, so that other line endings or indentation do no harm."""
    content = {key: fields[key] for key in _CHECKED}
    return checksum([json.dumps(content, sort_keys=True, separators=(",", ":")).encode()])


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
    check_version(path, fields)
    with reading(path):
        if fields.keys() & {"checksum", "checksums"} and fields["checksum"] != _checksum_of(fields):
            raise ValueError("it does not match its checksum")
        files = {name: [int(rank) for rank in ranks] for name, ranks in fields["files"].items()}
        parallel = int(fields["tensor_parallel"]), int(fields["expert_parallel"])
        checksums, layouts = (dict(fields.get(key, {})) for key in ("checksums", "layouts"))
        side_files = None if fields.get("side_files") is None else dict(fields["side_files"])
        manifest = Manifest(fields["layout"], *parallel, files, checksums, layouts, side_files)
    for name in files:
        if Path(name).name != name:
            raise ValueError(f"{path} points outside its folder, to {name}")
    return manifest


def is_converted(folder: Path) -> bool:
    """Whether this package wrote the folder, or began to."""
    return (folder / MANIFEST).exists() or (folder / UNFINISHED).exists()


def is_switching(folder: Path) -> bool:
    """Whether new weights are about to replace the folder's own, which may lie aside meanwhile."""
    return (folder / STAGED / MANIFEST).exists()


def path_of(folder: Path, file: str) -> Path:
    aside = folder / ASIDE / file
    return aside if is_switching(folder) and aside.exists() else folder / file


def check_version(path: Path, fields: Any) -> None:
    version = fields.get("version") if isinstance(fields, dict) else None
    if version != VERSION:
        raise ValueError(
            f"{path} has format version {version!r}, but this paddle-qgemm reads version "
            f"{VERSION}; a newer version needs a newer paddle-qgemm"
        )


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise ValueError(f"{path} is damaged: it lacks {error}") from None
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
