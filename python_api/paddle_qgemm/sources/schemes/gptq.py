"""The layouts of GPTQ and AWQ, which AutoRound writes too.

Both have `scales` [groups, N], and `qzeros` [groups, words] filled along N. GPTQ's `qweight` is
[words, N], filled along K, and AWQ's is [K, words], filled along N.
"""

from functools import partial

import numpy as np

from ...storage.files import FileTensor
from ...storage.names import child_of
from ..quantization import Quantization
from ..settings import WAY_OUT
from ..weight import Tensors, Weight
from .integers import Decoder, across_words, in_words, integer_weight, unpack
from .scales import Unreadable, describe

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # of eight channels in their word
_CACHED_WORDS = 16  # a cache line's worth along N, whose rows stay in the cache for eight passes
_GPTQ_BITS = (2, 3, 4, 8)  # its writers disagree on how the others lie


def recognise(layer: str, tensors: Tensors, quantization: Quantization) -> Weight:
    """Its tensors decide and not its config, in which rules may give each layer other bits."""
    values, stated = tensors[child_of(layer, "qweight")], quantization.of(layer)
    scale, zeros, order = (tensors.get(child_of(layer, k)) for k in ("scales", "qzeros", "g_idx"))
    if not scale or not zeros or any(len(t.shape) != 2 for t in (values, scale, zeros)):
        raise Unreadable(
            f"{values.name} belongs to an unsupported quantization scheme: GPTQ's and AWQ's are "
            "matrices with scales and qzeros beside them"
        )
    (groups, n), word = scale.shape, 8 * values.dtype.itemsize
    is_awq = word == 32 and n == 8 * values.shape[1]
    widths = [b for b in ((4,) if is_awq else _GPTQ_BITS) if zeros.shape[1] == -(-n * b // word)]
    exact = [b for b in widths if n * b % word == 0]  # only a very narrow layer leaves a choice
    widths = [b for b in widths if b in stated.bits] or exact or widths
    fits = values.dtype.kind == "i" and zeros.dtype == values.dtype and zeros.shape[0] == groups
    if not fits or len(widths) != 1 or not (is_awq or values.shape[1] == n) or not zeros.nbytes:
        raise Unreadable(
            f"{describe(values)}, {describe(scale)} and {describe(zeros)}, which is neither GPTQ's "
            "layout in 2, 3, 4 or 8 bits nor AWQ's in 4"
        )
    bits, rows = widths[0], values.shape[0]
    k = rows if is_awq else rows * word // bits
    if order and len(order.shape) == 1 and -(-order.shape[0] * bits // word) == rows:
        k = k if is_awq else order.shape[0]  # the last word may be short

    decode: Decoder | None
    if is_awq:
        is_symmetric = not unpack(zeros.read(), bits, n).any()
        decode = None if is_symmetric else partial(_in_awq_words, "zeros")
    else:
        decode = _gptq_zeros(zeros, bits, n, quantization, stated.symmetric)
    parts = {"codes": values, "scale": scale, "zeros": zeros}
    parts = {key: part.transposed() for key, part in parts.items()}
    return integer_weight(
        child_of(layer, "weight"),
        (n, k),
        parts | ({"order": order} if order else {}),
        (values, scale, zeros, order),
        stated,
        bits,
        partial(_in_awq_words, "codes") if is_awq else in_words,
        decode,
    )


def _gptq_zeros(
    zeros: FileTensor, bits: int, n: int, quantization: Quantization, symmetric: bool | None
) -> Decoder | None:
    """The first form stores each zero point less one, and only the config tells the two apart."""
    stored, offset = unpack(zeros.read(), bits, n), quantization.zero_offset
    if (stored == -(1 if offset is None else offset)).all():
        return None
    if offset is None:
        advice = WAY_OUT if quantization.method else "put the model's config.json beside it"
        raise Unreadable(
            f"{zeros.name} holds zero points, and no config says which of GPTQ's two forms they "
            f"have; {advice}"
        )
    if symmetric:
        raise Unreadable(
            f"{zeros.name} is not the middle of the range, although the config says sym: its "
            f"checkpoint_format or packing_format may name the wrong form; {WAY_OUT}"
        )
    has_wrapped = offset and (stored == (1 << bits - 1) - 1).any()
    if has_wrapped and not (quantization.borrows and 8 % bits == 0):
        raise Unreadable(
            f"{zeros.name} has a zero point of 0, which in GPTQ's first form overwrites its "
            f"neighbours unless GPTQModel wrote it; {WAY_OUT}"
        )
    return partial(_read_gptq_zeros, offset)


def _read_gptq_zeros(offset: int, weight: Weight, bits: int, rows: range) -> np.ndarray:
    words = across_words(weight.parts["zeros"], bits, rows)
    if offset and 8 % bits == 0:  # adding to whole words gives back what a zero point of 0 borrowed
        size = words.dtype.itemsize
        ones = ((1 << 8 * size) - 1) // ((1 << bits) - 1)
        words, offset = words.view(f"u{size}") + np.array(ones, f"u{size}"), 0
    return unpack(words, bits, len(rows)).T + np.int8(offset)


def _in_awq_words(part: str, weight: Weight, bits: int, rows: range) -> np.ndarray:
    stored = weight.parts[part].read_rows(range(rows.start // 8, rows.stop // 8))
    values = np.empty((len(stored), 8, stored.shape[1]), np.int8)
    for start in range(0, len(stored), _CACHED_WORDS):
        # Turning the words moves an eighth as many elements as turning the values would.
        words = np.ascontiguousarray(stored[start : start + _CACHED_WORDS])
        band = values[start : start + _CACHED_WORDS]
        for channel, place in enumerate(_AWQ_PLACES):
            band[:, channel] = words >> 4 * place
        band &= 15
        band -= 8
    return values.reshape(len(rows), -1)
