"""Checks and times a folder's own layers and blocks, whole: from 16-bit tokens to 16-bit tokens."""

import functools
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import paddle

from ... import formats
from ...calibration.expert import Expert
from ...formats import QuantizedWeight, e4m3
from ...formats.tiling import TILE
from ...layers.linear import QuantLinear
from ...layers.moe import QuantMoE
from ...operators.tensors import to_numpy, to_paddle
from ...operators.weight import PackedWeight
from ...storage.formula import ROLES, Formula
from . import method, timing
from .folder import Packed, TimedLayer

_DISTINCT_TOKENS, _CHECKED_TOKENS = 256, 64
# Of the relative error. The reference does not round down's input to FP8, which costs about 0.025.
_BOUND, _FP8_DOWN_BOUND = 0.01, 0.06


def measure(
    layer: TimedLayer, token_counts: Sequence[int], top_k: int, dtype: str
) -> Iterator[dict[str, Any]]:
    """Gives a checked result for each number of tokens."""
    rng, on_gpu = np.random.default_rng(0), timing.on_gpu()
    subject = _Mixture(layer, top_k, rng) if layer.is_block else _Linear(layer)
    nbytes = sum(array.nbytes for each in layer.weights for array in each.arrays.values())
    copies = [subject.upload() for _ in range(method.rotation(nbytes) if on_gpu else 1)]
    distinct = _exact_tokens(layer.weights[0].entry.shape[-1], rng).astype(dtype)
    for tokens in token_counts:
        x = distinct[rng.integers(len(distinct), size=tokens)]
        rows = np.unique(np.linspace(0, tokens - 1, _CHECKED_TOKENS).astype(int))
        result, reference = subject.trial(copies[0], x, rows)
        difference, norm = np.linalg.norm(result - reference), np.linalg.norm(reference)
        error = float(difference / norm if norm else difference)  # a rank may hold only zeros
        if not error < subject.bound:
            raise ArithmeticError(
                f"wrong result for {tokens} tokens in {layer.name}: relative error {error:.3g}, "
                f"above {subject.bound:.3g}"
            )
        calls, limit_us = subject.calls(copies, to_paddle(x))
        [us] = timing.median_us(calls)
        share = limit_us / us if on_gpu else None
        yield layer.describe() | {
            "tokens": tokens,
            "us": us,
            "share_of_limit": share,
            "error": error,
        }


def _exact_tokens(k: int, rng: np.random.Generator) -> np.ndarray:
    """Normal numbers that FP8 holds exactly, with a scale for each token or for each block."""
    normal = rng.standard_normal((_DISTINCT_TOKENS, k), np.float32)
    values = e4m3.decode(e4m3.encode((128 * normal).clip(-448, 448)))
    values[:, ::TILE] = 448
    return values / 128


def _upload(packed: Packed) -> PackedWeight:
    tensors = {key: to_paddle(array.read()) for key, array in packed.arrays.items()}
    return PackedWeight(packed.entry.format, packed.entry.shape, tensors)


def _floats(packed: Packed, expert: int | None = None) -> np.ndarray:
    entry, arrays = packed
    own = {key: (a if expert is None else a.expert(expert)).read() for key, a in arrays.items()}
    return QuantizedWeight.unpack(entry.format, own, entry.shape[-2:]).dequantize()


def _limit_us(packed: Packed, experts: int, rows: int, token_bytes: int) -> float:
    format, (n, k) = packed.entry.format, packed.entry.shape[-2:]
    moved = method.weight_bytes(format, experts, n, k) + token_bytes
    return method.limit_us(format, moved, 2 * rows * n * k)


class _Linear:
    bound = _BOUND

    def __init__(self, layer: TimedLayer) -> None:
        [self._packed] = layer.weights
        self._matrix = _floats(self._packed)

    def upload(self) -> QuantLinear:
        return QuantLinear(_upload(self._packed))

    def trial(self, linear: Any, x: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        result = to_numpy(linear(to_paddle(x)))[rows]
        return result.astype(np.float32), x[rows].astype(np.float32) @ self._matrix.T

    def calls(self, copies: Sequence[Any], x: paddle.Tensor) -> tuple[list[timing.Call], float]:
        tokens = x.shape[0]
        limit_us = _limit_us(self._packed, 1, tokens, 2 * tokens * sum(self._matrix.shape))
        return [functools.partial(linear, x) for linear in copies], limit_us


class _Mixture:
    """Tokens choose among all the model's experts uniformly, and this rank runs its own."""

    def __init__(self, layer: TimedLayer, top_k: int, rng: np.random.Generator) -> None:
        self._weights, self._rng = layer.weights, rng
        entry = layer.weights[1].entry
        self._own, self._total = entry.shard.experts, entry.shard.full_shape[0]
        if top_k > self._total:
            raise ValueError(f"{layer.name} has {self._total} experts, for a top-k of {top_k}")
        self._top_k, self._formula = top_k, entry.formula or Formula()
        self.bound = _BOUND if formats.get(entry.format).weight_only else _FP8_DOWN_BOUND
        self._biases = {
            role: rng.normal(0, 0.1, each.entry.shape[:2]).astype(np.float32)
            for role, each in zip(ROLES, layer.weights, strict=True)
            if role in self._formula.biases
        }
        self._activation = self._formula.activation or "swiglu"
        ends = dict.fromkeys((0, len(self._own) - 1)[:top_k])
        self._checked = {index: self._expert(index) for index in ends}

    def _expert(self, index: int) -> Expert:
        gate_up, down = (_floats(each, index) for each in self._weights)
        bias = self._biases["gate_up"][index] if "gate_up" in self._biases else None
        return Expert(gate_up, down, bias, self._activation, self._formula.limit)

    def upload(self) -> QuantMoE:
        biases = {f"{role}_bias": to_paddle(bias) for role, bias in self._biases.items()}
        return QuantMoE(
            *map(_upload, self._weights),
            **biases,
            activation=self._activation,
            limit=self._formula.limit,
            first_expert=self._own.start,
            total_experts=self._total,
        )

    def _draw(self, tokens: int) -> np.ndarray:
        order = self._rng.random((tokens, self._total), np.float32).argsort(axis=1)
        return order[:, : self._top_k].astype(np.int32)

    def trial(self, block: Any, x: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The checked tokens go to the first and last expert, so that few need unpacking."""
        ids = self._draw(len(x))
        ids[rows] = -1
        ids[rows, : len(self._checked)] = [self._own[index] for index in self._checked]
        weights = self._rng.uniform(0.5, 1, ids.shape).astype(np.float32)
        result = to_numpy(block(*map(to_paddle, (x, ids, weights))))[rows].astype(np.float32)
        reference = np.zeros_like(result)
        for slot, (index, expert) in enumerate(self._checked.items()):
            bias = self._biases["down"][index] if "down" in self._biases else 0
            reference += weights[rows, slot, None] * (expert(x[rows].astype(np.float32)) + bias)
        return result, reference

    def calls(self, copies: Sequence[Any], x: paddle.Tensor) -> tuple[list[timing.Call], float]:
        """Each call has its own routing, and its experts are the next in turn, so they are cold."""
        tokens, hidden = x.shape
        weights = to_paddle(np.full((tokens, self._top_k), 1 / self._top_k, np.float32))
        order, turn, limits = self._rng.permutation(self._total), 0, []
        calls: list[timing.Call] = []
        for _ in range(-(-self._total // (tokens * self._top_k)) if timing.on_gpu() else 1):
            chosen, places = np.unique(self._draw(tokens), return_inverse=True)
            ids = order[(turn + places.reshape(tokens, -1)) % self._total].astype(np.int32)
            turn += len(chosen)
            own = ids[(ids >= self._own.start) & (ids < self._own.stop)]
            used, token_bytes = len(np.unique(own)), 2 * tokens * hidden
            limits.append(sum(_limit_us(w, used, len(own), token_bytes) for w in self._weights))
            calls += [functools.partial(block, x, to_paddle(ids), weights) for block in copies]
        return calls, statistics.mean(limits)
