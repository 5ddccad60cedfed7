"""Small quantizations and GEMMs on the current device, compared with NumPy."""

import ml_dtypes
import numpy as np

from .. import formats
from ..formats import e4m3
from ..formats.tiling import TILE, pad, tiles
from ..operators.matmul import matmul
from ..operators.packing import pack_quantized
from ..operators.quantize import quantize
from ..operators.tensors import to_numpy, to_paddle

GROUPINGS = ("dense", "offsets", "masked", "expert_index")
GRANULARITIES = ("tensor", "token", "block")

_N, _K = 200, 600  # both end inside a tile
_GROUP_SIZES = ((3, 0, 9), (270, 0, 131))  # for a decode and a prefill kernel
# Every element is within |reference| / 128 + this share of the reference's root mean square.
_FP32_RMS_SHARE, _TENSOR_CORE_RMS_SHARE = 0.002, 0.06


def check_quantizer(granularity: str) -> None:
    """Raise ArithmeticError unless the codes and scales are NumPy's, bit for bit."""
    x = np.random.default_rng(0).standard_normal((37, _K)).astype(ml_dtypes.bfloat16)
    codes, scales, _ = _quantized(x.astype(np.float32), granularity)
    xq, xs = map(to_numpy, quantize(to_paddle(x), granularity))
    if xq.tobytes() != pad(codes, xq.shape[-1]).tobytes() or xs.tobytes() != scales.tobytes():
        raise ArithmeticError("the codes or scales differ from the reference")


def check_matmul(format: str, grouping: str) -> None:
    """Raise ArithmeticError unless the product is within the format's accuracy bound."""
    rng, traits = np.random.default_rng(0), formats.get(format)
    dense = rng.standard_normal((len(_GROUP_SIZES[0]), _N, _K), np.float32)
    values, w_scales = traits.prune_and_quantize(dense[0] if grouping == "dense" else dense)
    weight = pack_quantized(values, w_scales, format)
    w = traits.dequantize(values, w_scales).reshape(-1, _N, _K).astype(np.float64)
    bias = rng.standard_normal(_N, np.float32)
    rms_share = _FP32_RMS_SHARE if traits.sums_in_fp32 else _TENSOR_CORE_RMS_SHARE

    for sizes in _GROUP_SIZES:
        expert_of_row, groups = _groups(grouping, np.array(sizes))
        rows = expert_of_row.shape
        x = rng.standard_normal((*rows, _K), np.float32)
        codes, x_scales, x = _quantized(x, traits.x_granularity)
        out = to_paddle(np.full((*rows, _N), np.nan, ml_dtypes.bfloat16))
        on_device = {name: to_paddle(array.astype(np.int32)) for name, array in groups.items()}
        operands = to_paddle(codes), to_paddle(x_scales), weight
        matmul(*operands, bias=to_paddle(bias), out=out, **on_device)

        reference = np.full((*rows, _N), np.nan)
        for expert, expert_weight in enumerate(w):
            reference[expert_of_row == expert] = x[expert_of_row == expert] @ expert_weight.T + bias
        _compare(to_numpy(out).astype(np.float64), reference, rms_share)


def _quantized(x: np.ndarray, granularity: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the codes, their scales, and the float64 values that they stand for."""
    if granularity == "block":
        blocks = pad(np.abs(x), tiles(_K) * TILE).reshape(*x.shape[:-1], -1, TILE)
        scales = e4m3.scale_for(blocks.max(axis=-1))
        spread = scales.repeat(TILE, axis=-1)[..., :_K]
    else:
        axis = -1 if granularity == "token" else None
        spread = scales = e4m3.scale_for(np.abs(x).max(axis=axis, keepdims=True))
    codes = e4m3.encode(x / spread)
    return codes, scales, codes.astype(np.float64) * spread


def _groups(grouping: str, sizes: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Return each row's expert, or -1 for an unused row, and the argument that says so."""
    experts = np.arange(len(sizes))
    if grouping == "dense":
        return np.zeros(sizes.sum(), int), {}
    if grouping == "masked":
        used = np.arange(sizes.max() + 2) < sizes[:, None]
        return np.where(used, experts[:, None], -1), {"counts": sizes}
    expert_of_row = np.append(experts.repeat(sizes), [-1, -1])
    if grouping == "offsets":
        return expert_of_row, {"offsets": np.append(0, sizes.cumsum())}
    return expert_of_row, {"expert_index": expert_of_row}


def _compare(result: np.ndarray, reference: np.ndarray, rms_share: float) -> None:
    unused = np.isnan(reference)
    if not np.isnan(result[unused]).all():
        raise ArithmeticError("rows of no expert were written")
    result, reference = result[~unused], reference[~unused]
    bound = np.abs(reference) / 128 + rms_share * np.sqrt(np.mean(reference**2))
    if wrong := np.count_nonzero(~(np.abs(result - reference) <= bound)):
        raise ArithmeticError(f"{wrong} of {result.size} values are outside the accuracy bound")
