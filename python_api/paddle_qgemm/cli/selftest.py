"""Small quantizations, GEMMs and blocks on the current device, compared with NumPy."""

from collections.abc import Sequence

import ml_dtypes
import numpy as np
import paddle

from .. import formats
from ..formats import QuantizedWeight, e4m3
from ..formats.tiling import TILE, pad, tiles
from ..layers.linear import QuantLinear
from ..layers.moe import QuantMoE
from ..operators.matmul import matmul
from ..operators.packing import pack_weight
from ..operators.quantize import quantize
from ..operators.tensors import to_numpy, to_paddle
from ..operators.weight import upload

GROUPINGS = ("dense", "offsets", "masked", "expert_index")
GRANULARITIES = ("tensor", "token", "block")

_N, _K = 200, 600  # both end inside a tile
_GROUP_SIZES = ((3, 0, 9), (270, 0, 131))  # for a decode and a prefill kernel
# Every element is within |reference| / 128 + this share of the reference's root mean square.
_FP32_RMS_SHARE, _TENSOR_CORE_RMS_SHARE = 0.002, 0.06
_ROUNDED_WEIGHT_RMS_SHARE = 0.012  # seven deviations of what rounding weights to bfloat16 adds

_EXPERTS, _TOP_K, _INNER = 4, 2, 256
_TOKENS = (3, 300)  # for a block's decode and prefill paths
# Of a token's relative error. The reference does not round a block's hidden values to FP8, which
# costs about 0.025.
_LINEAR_BOUND, _BLOCK_BOUND = 0.01, 0.06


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
    quantized = QuantizedWeight.prune_and_quantize(
        traits, dense[0] if grouping == "dense" else dense
    )
    weight, w = upload(quantized), quantized.dequantize().reshape(-1, _N, _K).astype(np.float64)
    bias = rng.standard_normal(_N, np.float32)
    rms_share = _TENSOR_CORE_RMS_SHARE if traits.has_fast_sum else _FP32_RMS_SHARE
    if traits.weight_only:
        rms_share = _ROUNDED_WEIGHT_RMS_SHARE

    for sizes in _GROUP_SIZES:
        expert_of_row, groups = _groups(grouping, np.array(sizes))
        rows = expert_of_row.shape
        x = rng.standard_normal((*rows, _K), np.float32)
        tokens, x_scales, x = _operands(x, traits)
        out = to_paddle(np.full((*rows, _N), np.nan, ml_dtypes.bfloat16))
        on_device = {name: to_paddle(array.astype(np.int32)) for name, array in groups.items()}
        matmul(tokens, x_scales, weight, bias=to_paddle(bias), out=out, **on_device)

        reference = np.full((*rows, _N), np.nan)
        for expert, expert_weight in enumerate(w):
            reference[expert_of_row == expert] = x[expert_of_row == expert] @ expert_weight.T + bias
        _compare(to_numpy(out).astype(np.float64), reference, rms_share)


def check_packing(format: str) -> None:
    """Raise ArithmeticError unless a tensor on the device packs to the bytes of an array."""
    weight = np.random.default_rng(0).standard_normal((2, _N, _K)).astype(ml_dtypes.bfloat16)
    prune = "magnitude" if formats.get(format).sparse else None
    expected, packed = (pack_weight(w, format, prune=prune) for w in (weight, to_paddle(weight)))
    for key, tensor in packed.tensors.items():
        if to_numpy(tensor).tobytes() != to_numpy(expected.tensors[key]).tobytes():
            raise ArithmeticError(f"the packed {key} differs from the reference")


def check_block(format: str) -> None:
    """Raise ArithmeticError unless `QuantMoE` and `QuantLinear` are right for every token."""
    model = _Model(format)
    for tokens in _TOKENS:
        inputs = model.draw(tokens)
        model.compare(model(*map(to_paddle, inputs)), *inputs)


def check_static_graph() -> None:
    model = _Model(formats.NAMES[0])
    static = paddle.jit.to_static(model.forward, full_graph=True)
    inputs = model.draw(_TOKENS[0])
    model.compare(static(*map(to_paddle, inputs)), *inputs)


def check_cuda_graph() -> None:
    """A replay must follow the tokens and the routing that it finds, not those of its capture."""
    from paddle.device.cuda.graphs import CUDAGraph

    model, graph = _Model(formats.NAMES[0]), CUDAGraph()
    tensors = [to_paddle(array) for array in model.draw(_TOKENS[0])]
    model(*tensors)
    paddle.device.synchronize()
    graph.capture_begin()
    try:
        outputs = model(*tensors)
    finally:
        graph.capture_end()
    try:
        for _ in range(2):
            inputs = model.draw(_TOKENS[0])
            for tensor, array in zip(tensors, inputs, strict=True):
                tensor.copy_(to_paddle(array), True)
            paddle.device.synchronize()
            graph.replay()
            paddle.device.synchronize()
            model.compare(outputs, *inputs)
    finally:
        graph.reset()


class _Model(paddle.nn.Layer):
    """A mixture of experts beside a linear layer, and what they must give."""

    def __init__(self, format: str) -> None:
        super().__init__()
        self._rng, self._traits = np.random.default_rng(0), formats.get(format)
        shapes = (_EXPERTS, 2 * _INNER, _K), (_EXPERTS, _K, _INNER), (_N, _K)
        normal = [self._rng.standard_normal(shape) / np.sqrt(shape[-1]) for shape in shapes]
        quantized = [QuantizedWeight.prune_and_quantize(format, weight) for weight in normal]
        gate_up, down, dense = map(upload, quantized)
        self._weights = [each.dequantize() for each in quantized]
        self.moe, self.linear = QuantMoE(gate_up, down), QuantLinear(dense)

    def forward(
        self, x: paddle.Tensor, ids: paddle.Tensor, weights: paddle.Tensor
    ) -> tuple[paddle.Tensor, paddle.Tensor]:
        return self.moe(x, ids, weights), self.linear(x)

    def draw(self, tokens: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        x = self._rng.standard_normal((tokens, _K)).astype(ml_dtypes.bfloat16)
        ids = self._rng.random((tokens, _EXPERTS)).argsort(axis=1)[:, :_TOP_K].astype(np.int32)
        return x, ids, self._rng.uniform(0.5, 1, ids.shape).astype(np.float32)

    def compare(
        self, outputs: Sequence[paddle.Tensor], x: np.ndarray, ids: np.ndarray, weights: np.ndarray
    ) -> None:
        gate_up, down, dense = self._weights
        x = _operands(x.astype(np.float32), self._traits)[2]
        mixed = np.zeros_like(x)
        for expert in range(_EXPERTS):
            gate, up = np.split(x @ gate_up[expert].T, 2, axis=1)
            share = (weights * (ids == expert)).sum(axis=1, keepdims=True)
            mixed += share * (gate / (1 + np.exp(-gate)) * up) @ down[expert].T
        block_bound = _LINEAR_BOUND if self._traits.weight_only else _BLOCK_BOUND
        expected = {"QuantMoE": (mixed, block_bound), "QuantLinear": (x @ dense.T, _LINEAR_BOUND)}
        for output, (name, (reference, bound)) in zip(outputs, expected.items(), strict=True):
            errors = np.linalg.norm(to_numpy(output).astype(np.float64) - reference, axis=1)
            if wrong := np.count_nonzero(~(errors <= bound * np.linalg.norm(reference, axis=1))):
                raise ArithmeticError(f"{name} is wrong for {wrong} of {len(x)} tokens")


def _operands(
    x: np.ndarray, format: formats.Format
) -> tuple[paddle.Tensor, paddle.Tensor | None, np.ndarray]:
    """Return a GEMM's tokens and their scales, and the float64 values that they stand for."""
    if format.x_granularity is None:
        x = x.astype(ml_dtypes.bfloat16)
        return to_paddle(x), None, x.astype(np.float64)
    codes, scales, values = _quantized(x, format.x_granularity)
    return to_paddle(codes), to_paddle(scales), values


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
