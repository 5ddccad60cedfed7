"""The checksums that show a folder to be whole. They find accidents, not forgeries."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np


def checksum(chunks: Iterable[bytes | np.ndarray]) -> str:
    """Return the XXH3-128 of these bytes, and of these arrays' bytes in C order."""
    import xxhash  # here, so that only stored checkpoints need it

    digest = xxhash.xxh3_128()
    for chunk in chunks:
        digest.update(chunk if isinstance(chunk, bytes) else chunk.ravel().view(np.uint8).data)
    return digest.hexdigest()


def file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return checksum(iter(lambda: file.read(1 << 20), b""))
