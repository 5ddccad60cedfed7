"""A checkpoint's manifest, and the format's version. Later versions must still read version 1."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from .files import read_json

VERSION = 1
MANIFEST = "qgemm.json"
UNFINISHED = "qgemm-unfinished"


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
        files = {name: [int(rank) for rank in ranks] for name, ranks in fields["files"].items()}
        parallel = int(fields["tensor_parallel"]), int(fields["expert_parallel"])
        manifest = Manifest(fields["layout"], *parallel, files)
    for name in files:
        if Path(name).name != name:
            raise ValueError(f"{path} points outside its folder, to {name}")
    return manifest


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
