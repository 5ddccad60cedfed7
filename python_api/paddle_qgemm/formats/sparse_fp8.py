"""2:4-sparse FP8 weights with one scale per output channel, in FastDeploy's byte layout."""

from collections.abc import Mapping

import numpy as np

from . import e4m3, fp8, two_four
from .checks import check_packed, check_scales, check_weight, finite_rows
from .tiling import TILE, ArraySpec, Shape, bands, pad, round_up, row_chunks
from .traits import PER_CHANNEL, Format

# The kept positions of FastDeploy's codes 0 to 5, and the nibbles that sparse wgmma reads for them.
KEPT_POSITIONS = ((2, 3), (1, 3), (1, 2), (0, 3), (0, 2), (0, 1))
NIBBLE_OF_CODE = np.array([first + 4 * second for first, second in KEPT_POSITIONS], np.uint8)

# A quad with fewer than two non-zeros stores zeros in the first pair that covers them.
_PAIR_PATTERNS = np.array([1 << first | 1 << second for first, second in KEPT_POSITIONS])
_NIBBLE_OF_PATTERN = NIBBLE_OF_CODE[(np.arange(16)[:, None] & ~_PAIR_PATTERNS == 0).argmax(axis=1)]

_DENSE_WEIGHT = (
    "weight is not 2:4 sparse: more than two of the four values from {} are non-zero. "
    "Pruning costs quality, so ask for it with prune='magnitude' or mask="
)
_DENSE_MASK = "mask must keep at most two of every four weights along K; it keeps more from {}"
_DENSE_VALUES = "values are not 2:4 sparse: more than two of the four from {} are non-zero"

scale_shape = PER_CHANNEL.shape
dequantize = fp8.dequantize


def quantize(
    weight: np.ndarray, *, prune: str | None = None, mask: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Keep what `prune` or `mask` selects; with neither, the weight must be 2:4 already."""
    check_weight(weight)
    check_pruning(prune, mask, weight.shape)
    values = np.empty(weight.shape, e4m3.DTYPE)
    scales = np.empty(scale_shape(weight.shape), np.float32)
    for rows in row_chunks(weight.shape):
        chunk = finite_rows(weight, rows)
        if prune is not None:
            keep = two_four.magnitude_mask(chunk)
        elif mask is not None:
            keep = mask[rows] != 0
            two_four.check_patterns(two_four.patterns(keep), rows, _DENSE_MASK)
        else:
            keep = chunk != 0
            two_four.check_patterns(two_four.patterns(keep), rows, _DENSE_WEIGHT)
        codes, scales[rows] = fp8.quantize_rows(chunk * keep)
        values[rows] = _without_negative_zeros(codes).view(e4m3.DTYPE)
    return values, scales


def check_pruning(prune: str | None, mask: np.ndarray | None, shape: Shape) -> None:
    if prune not in (None, "magnitude"):
        raise ValueError(f"prune must be 'magnitude' or None; got {prune!r}")
    if mask is None:
        return
    if prune is not None:
        raise ValueError("prune and mask both say what to keep; give one of them")
    if mask.shape != shape:
        raise ValueError(f"mask must have the weight's shape {list(shape)}; got {list(mask.shape)}")
    if mask.dtype != bool and not ((mask == 0) | (mask == 1)).all():
        raise ValueError("mask must hold only booleans, or only zeros and ones")


def _without_negative_zeros(values: np.ndarray) -> np.ndarray:
    codes = values.view(np.uint8)
    return codes * (codes != 0x80)


def layout(shape: Shape) -> dict[str, ArraySpec]:
    *experts, n, k = shape
    n, k = round_up(n, TILE), round_up(k, TILE)
    return {
        "data": ArraySpec((*experts, n, k // 2), (e4m3.DTYPE.name,)),
        "meta": ArraySpec((*experts, n, k // 32), ("int32",)),
        "scale": ArraySpec((*experts, n), ("float32",)),
    }


def pack(values: np.ndarray, scales: np.ndarray) -> dict[str, np.ndarray]:
    e4m3.check(values)
    check_scales(scales, scale_shape(values.shape))
    specs = layout(values.shape)
    data = np.empty(specs["data"].shape, np.uint8)
    meta = np.empty(specs["meta"].shape, np.int32)
    padded_k = 2 * data.shape[-1]
    for _, rows in bands(values.shape):
        codes = pad(_without_negative_zeros(values[rows]), TILE, padded_k)
        patterns = two_four.patterns(codes != 0)
        two_four.check_patterns(patterns, rows, _DENSE_VALUES)
        nibbles = _NIBBLE_OF_PATTERN.take(patterns)
        data[rows] = _tile_data(_compress(codes, nibbles)).reshape(TILE, -1)
        meta[rows] = tile_metadata(nibbles.reshape(TILE, -1, 32).swapaxes(0, 1)).reshape(TILE, -1)
    scale = _transpose_sixteens(pad(scales, data.shape[-2]), 2, 8)
    return {"data": data.view(e4m3.DTYPE), "meta": meta, "scale": scale}


def unpack(arrays: Mapping[str, np.ndarray], shape: Shape) -> tuple[np.ndarray, np.ndarray]:
    check_packed(arrays, layout(shape))
    n, k = shape[-2:]
    data = arrays["data"].view(np.uint8)
    values = np.empty(shape, np.uint8)
    for _, rows in bands(shape):
        codes = _expand(_untile_data(data[rows]), _untile_metadata(arrays["meta"][rows]))
        values[rows] = codes[: len(values[rows]), :k]
    return values.view(e4m3.DTYPE), _transpose_sixteens(arrays["scale"], 8, 2)[..., :n]


def _compress(codes: np.ndarray, nibbles: np.ndarray) -> np.ndarray:
    """[128, K] bytes -> [128, K/4] pairs of kept bytes."""
    quads = codes.view(np.uint32)
    first = (quads >> (nibbles & 3) * 8) & 0xFF
    second = quads >> (nibbles >> 2) * 8
    return (first | second << 8).astype(np.uint16)


def _expand(pairs: np.ndarray, nibbles: np.ndarray) -> np.ndarray:
    wide = pairs.astype(np.uint32)
    return ((wide & 0xFF) << (nibbles & 3) * 8 | (wide >> 8) << (nibbles >> 2) * 8).view(np.uint8)


def _tile_data(pairs: np.ndarray) -> np.ndarray:
    """Cut a band into tiles, in which each 128-byte line holds rows r and r + 64."""
    return pairs.view(np.uint8).reshape(2, 64, -1, 64).transpose(2, 1, 0, 3)


def _untile_data(band: np.ndarray) -> np.ndarray:
    return band.reshape(-1, 64, 2, 64).transpose(2, 1, 0, 3).reshape(TILE, -1).view(np.uint16)


def tile_metadata(nibbles: np.ndarray) -> np.ndarray:
    """[tiles, 128, 32] nibbles -> [tiles, 512] words, in the order that sparse wgmma wants."""
    words = np.ascontiguousarray(nibbles[..., ::2] | nibbles[..., 1::2] << 4).view(np.int32)
    # Row 16j + 8h + i, column 2s + t: [j, h, i, s, t] -> [s, j, i, t, h].
    return words.reshape(-1, 8, 2, 8, 2, 2).transpose(0, 4, 1, 3, 5, 2).reshape(-1, 512)


def _untile_metadata(band: np.ndarray) -> np.ndarray:
    """A band's words -> [128, K/4] nibbles."""
    words = band.reshape(-1, 2, 8, 8, 2, 2).transpose(2, 5, 3, 0, 1, 4).reshape(TILE, -1)
    pairs = words.view(np.uint8)
    return np.stack([pairs & 0xF, pairs >> 4], axis=-1).reshape(TILE, -1)


def _transpose_sixteens(scales: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """Reorder each 16 channels as 0, 8, 1, 9, ... (2 x 8), or back (8 x 2)."""
    return scales.reshape(-1, rows, columns).swapaxes(1, 2).reshape(scales.shape)


FORMAT = Format(
    name="sparse_fp8",
    value_type="e4m3",
    scale_block=PER_CHANNEL,
    sparse=True,
    bytes_per_weight=1 / 2 + 1 / 8,  # the kept values, and two bits for the position of each
    needs_x_scale=False,
    has_fast_sum=True,
    packs_on_gpu=True,
    quantize=quantize,
    dequantize=dequantize,
    layout=layout,
    pack=pack,
    unpack=unpack,
)
