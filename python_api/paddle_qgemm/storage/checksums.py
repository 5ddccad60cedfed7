"""The checksums that show a folder to be whole. They find accidents, not forgeries."""

from collections.abc import Iterable

import numpy as np


def checksum(chunks: Iterable[bytes | np.ndarray]) -> str:
    """Return the XXH3-128 of these bytes, and of these arrays' bytes in C order."""
    import xxhash  # here, so that only stored checkpoints need it

    digest = xxhash.xxh3_128()
    for chunk in chunks:
        digest.update(chunk if isinstance(chunk, bytes) else chunk.ravel().view(np.uint8).data)
    return digest.hexdigest()
