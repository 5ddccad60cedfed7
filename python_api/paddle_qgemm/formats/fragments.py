"""The order of a 16-bit wgmma's fragments, which the weight-only formats share.

The indices are those of docs/layouts.md. A band of 128 channels is moved in words of four or eight
bytes, since NumPy is slow at moving single bytes.
"""

import numpy as np

from .tiling import TILE

# [slab, warp, g, tile, run, word, q] -> [tile, slab, run, warp, g, q, word]. A thread's run is four
# words.
_ORDER = (3, 0, 4, 1, 2, 6, 5)


def split_h(band: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a band's rows with h = 0 and with h = 1, each as [slab and warp, g, column]."""
    halves = band.reshape(8, 2, 8, -1)
    return halves[:, 0], halves[:, 1]


def merge_h(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return np.stack([low.reshape(8, 8, -1), high.reshape(8, 8, -1)], axis=1).reshape(TILE, -1)


def split_j(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the first and the last eight bytes of each step along K."""
    eights = codes.view(np.uint64)
    return eights[..., ::2].copy().view(np.uint8), eights[..., 1::2].copy().view(np.uint8)


def merge_j(first: np.ndarray, last: np.ndarray) -> np.ndarray:
    eights = np.empty((*first.shape[:-1], first.shape[-1] // 4), np.uint64)
    eights[..., ::2], eights[..., 1::2] = first.view(np.uint64), last.view(np.uint64)
    return eights.view(np.uint8)


def to_tiles(halves: np.ndarray, count: int) -> np.ndarray:
    """Lay out `count` tiles from halves of words, uint16 with h and c already in their bits."""
    words = halves.view(np.uint32).reshape(2, 4, 8, count, -1, 4, 4)
    return words.transpose(_ORDER).reshape(count, -1).view(np.uint8)


def from_tiles(data: np.ndarray) -> np.ndarray:
    words = data.view(np.uint32).reshape(len(data), 2, -1, 4, 8, 4, 4)
    return words.transpose(np.argsort(_ORDER)).reshape(8, 8, -1).view(np.uint16)


def by_quad(groups: np.ndarray, count: int) -> np.ndarray:
    """Turn a band's [channel, group] into [tile, slab and warp, g, group, h]."""
    return groups.reshape(8, 2, 8, count, -1).transpose(3, 0, 2, 4, 1)


def by_channel(tiled: np.ndarray) -> np.ndarray:
    return tiled.reshape(len(tiled), 8, 8, -1, 2).transpose(1, 4, 2, 0, 3).reshape(TILE, -1)
