"""The shapes that the peers' users run, through the peers' own calls.

A test takes all the points of its grid that share a weight shape, which keeps the largest weights
in one worker at a time. Without --full it takes a seeded sample of the points.
"""

import itertools
from types import SimpleNamespace

import numpy as np
import paddle
import pytest

from paddle_qgemm.compat import deep_gemm, fastdeploy, flashinfer, sglang
from support import accuracy, large
from support.accuracy import PROMOTED, TENSOR_CORE
from support.large import Noise
from support.numbers import BF16, BLOCK, FP16, FP32, random_scales
from support.reference import KEPT_POSITIONS, Operand, Product, experts_of_spans, sglang_scales
from support.tensors import borrow, download, paddle_dtype, upload

SLOW_WEIGHT = 400_000_000
SAMPLED_POINTS = 24
# The most multiply-adds in a sampled point, for the CPU path and for the GPU.
SAMPLED_WORK = {False: 1 << 29, True: 1 << 37}


def points(**axes):
    rows = itertools.product(*axes.values())
    return [SimpleNamespace(**dict(zip(axes, row, strict=True))) for row in rows]


def grid(all_points):
    return pytest.mark.grid(points=all_points)


def pytest_generate_tests(metafunc):
    options = metafunc.config.option
    chosen = metafunc.definition.get_closest_marker("grid").kwargs["points"]
    if not options.full:
        limit = SAMPLED_WORK[options.gpu]
        small = [p for p in chosen if max(p.m, 32) * p.n * p.k * p.e <= limit]
        order = np.random.default_rng(0).permutation(len(small))
        chosen = [small[index] for index in order[:SAMPLED_POINTS]]
    by_weight = {}
    for point in sorted(chosen, key=lambda p: -p.m):  # later points then fit in cached memory
        by_weight.setdefault((point.e, point.n, point.k), []).append(point)
    tests = [
        pytest.param(
            shape,
            by_weight[shape],
            id="x".join(map(str, shape)),
            marks=[pytest.mark.slow] if np.prod(shape) > SLOW_WEIGHT else [],
        )
        for shape in sorted(by_weight)
    ]
    metafunc.parametrize(("shape", "cases"), tests)


@pytest.fixture(autouse=True)
def _release_memory():
    yield
    large.release_memory()


def check(rng, out, product, bound, point):
    __tracebackhide__ = True
    assert np.prod(out.shape[:-1]) == len(product.expert_of_row), point
    assert out.shape[-1] == point.n, point
    assert out.dtype == paddle_dtype(getattr(point, "dtype", BF16)), point
    accuracy.assert_product(large.chunks(out), product, bound, point, sample_with=rng)


def int32(values):
    return upload(np.asarray(values, np.int32))


def one_expert(rows):
    return np.zeros(rows, np.int32)


class SparseWeight:
    """Random tiles in FastDeploy's layout, and the rows that they stand for."""

    def __init__(self, rng, shape):
        experts, n, k = self.shape = shape
        tile_rows = n * k // BLOCK
        self.kept = Noise(rng, "normal", "weight", (experts, tile_rows, 64))
        self.codes = Noise(rng, "sparse_codes", "weight", (experts, tile_rows, 32))

    def __getitem__(self, index):
        expert, channels = index
        k_tiles = self.shape[2] // BLOCK
        tile, row = np.divmod(channels[:, None], BLOCK)
        first = (tile * k_tiles + np.arange(k_tiles)) * BLOCK
        kept = self.kept[expert, first + 2 * (row % 64) + row // 64].reshape(-1, 2)
        positions = KEPT_POSITIONS[self.codes[expert, first + row].ravel()]
        quads = np.zeros((len(kept), 4), kept.dtype)
        np.put_along_axis(quads, positions, kept, axis=1)
        return quads.reshape(len(channels), -1)


@grid(
    points(
        e=(1, 3, 8),
        n=(128, 384, 7168),
        k=(128, 384, 8192),
        m=(0, 1, 10, 191, 193, 257, 2048),
        padded=(False, True),
        dtype=(BF16, FP16),
    )
)
def test_sparse(rng, shape, cases):
    e, n, k = shape
    w = Operand(SparseWeight(rng, shape), random_scales(rng, (e, n, 1)))
    codes = borrow(w.values.codes.array().reshape(e, n // BLOCK, k // BLOCK, BLOCK, 32))
    meta = upload(download(fastdeploy.wfp8afp8_gemm_sparse_idx_convert(codes, e, n, k)))
    weight = w.values.kept.tensor(e, n, k // 2)
    interleaved = np.arange(16).reshape(2, 8).T.ravel()
    scale = upload(w.scales.reshape(-1, 16)[:, interleaved].reshape(e, n))
    for p in cases:
        padding = p.m + 7 if p.padded else 0
        starts = np.arange(e + 1) * (padding or p.m)
        rows = int(starts[-1])
        tokens = int32([p.m] * e if p.padded else starts)
        a = Operand(Noise(rng, "normal", "tokens", (1, rows, k)), np.ones((1, 1, 1), FP32))
        out = large.blank((rows, n), p.dtype)
        x, is_bfloat16 = a.values.tensor(rows, k), bool(p.dtype == BF16)
        result = fastdeploy.wfp8afp8_sparse_gemm(
            x, meta, weight, tokens, scale, out, padding, p.m, is_bfloat16
        )
        assert result is out
        product = Product(a, w, experts_of_spans(rows, starts[:-1], [p.m] * e))
        check(rng, out, product, TENSOR_CORE, p)


def scaled_points(**sizes):
    return points(e=(1,), **sizes, bias=(False, True), dtype=(BF16, FP16))


@grid(
    scaled_points(
        m=(1, 128, 512, 1024, 4096), n=(16, 128, 512, 1024, 4096), k=(512, 1024, 4096, 8192, 16384)
    )
    + scaled_points(
        m=(1, 8, 16, 17, 20, 32, 33, 48, 64, 65, 96, 128),
        n=(128, 1024, 1280, 4096, 8192),
        k=(2048, 4096, 8192),
    )
    + scaled_points(m=(189,), n=(4608,), k=(8192,))
    + scaled_points(m=(3330,), n=(256,), k=(8192,))
    + scaled_points(m=(17,), n=(9216,), k=(2048,))
)
def test_fp8_scaled_mm(rng, shape, cases):
    def operand(role, rows):
        scales = rng.standard_normal((1, rows, 1), FP32) * np.float32(0.001)
        return Operand(Noise(rng, "uniform", role, (1, rows, k)), scales)

    _, n, k = shape
    w = operand("weight", n)
    mat_b, scales_b = w.values.tensor(n, k).transpose([1, 0]), upload(w.scales.ravel())
    for p in cases:
        a = operand("tokens", p.m)
        bias = rng.standard_normal(n).astype(p.dtype) if p.bias else None
        mat_a, scales_a = a.values.tensor(p.m, k), upload(a.scales.ravel())
        out = sglang.fp8_scaled_mm(
            mat_a, mat_b, scales_a, scales_b, paddle_dtype(p.dtype), upload(bias)
        )
        check(rng, out, Product(a, w, one_expert(p.m), bias), TENSOR_CORE, p)


def block_operand(rng, role, shape, rows_per_scale):
    experts, rows, k = shape
    scales = random_scales(rng, (experts, rows // rows_per_scale, k // BLOCK))
    return Operand(Noise(rng, "normal", role, shape), scales, rows_per_scale)


def in_mode(mode, scales):
    return upload(scales.swapaxes(-1, -2) if mode == "MN" else scales)


SIZES = (128, 256, 512, 4096, 8192)
MODES = ("MN", "K")


@grid(
    points(e=(1,), m=SIZES, n=SIZES, k=SIZES, mode=MODES, call=("cutlass", "trtllm", "blockscaled"))
)
def test_groupwise_and_blockscaled(rng, shape, cases):
    _, n, k = shape
    w = block_operand(rng, "weight", shape, BLOCK)
    b = w.values.tensor(n, k)
    for p in cases:
        a = block_operand(rng, "tokens", (1, p.m, k), BLOCK if p.call == "blockscaled" else 1)
        b_scale = in_mode("K" if p.call == "trtllm" else p.mode, w.scales[0])
        operands = a.values.tensor(p.m, k), b, in_mode(p.mode, a.scales[0]), b_scale
        out = large.blank((p.m, n), BF16)
        if p.call == "blockscaled":
            flashinfer.gemm_fp8_nt_blockscaled(*operands, p.mode, out=out)
        else:
            flashinfer.gemm_fp8_nt_groupwise(*operands, p.mode, out=out, backend=p.call)
        check(rng, out, Product(a, w, one_expert(p.m)), PROMOTED, p)


@grid(points(e=(1, 2, 4, 8), m=(4, *SIZES), n=SIZES, k=SIZES, mode=MODES))
def test_group_gemm(rng, shape, cases):
    e, n, k = shape
    w = block_operand(rng, "weight", shape, BLOCK)
    b = w.values.tensor()
    for p in cases:
        a = block_operand(rng, "tokens", (1, e * p.m, k), 1)
        scales = in_mode(p.mode, a.scales[0]), in_mode(p.mode, w.scales)
        out = large.blank((e * p.m, n), BF16)
        offsets = int32(np.arange(e + 1) * p.m)
        flashinfer.group_gemm_fp8_nt_groupwise(
            a.values.tensor(e * p.m, k), b, *scales, offsets, scale_major_mode=p.mode, out=out
        )
        check(rng, out, Product(a, w, np.arange(e).repeat(p.m)), PROMOTED, p)


def cut_from_padded_columns(scales):
    """[..., M, K / 128] as FastDeploy passes it: a column-major view of a row-padded buffer."""
    *leading, rows, k_blocks = scales.shape
    buffer = np.full((*leading, k_blocks, rows + 4), np.nan, FP32)
    buffer[..., :rows] = scales.swapaxes(-1, -2)
    strides = [stride // FP32.itemsize for stride in buffer.swapaxes(-1, -2).strides]
    return paddle.as_strided(upload(buffer), list(scales.shape), strides)


@grid(
    [
        point
        for n, k in ((128, 512), (512, 128), (4096, 7168), (7168, 2048))
        for point in points(
            e=(1, 4, 8, 64, 128, 256),
            m=(128, 256, 512, 1024),
            n=(n,),
            k=(k,),
            masked=(False, True),
            module=("flashinfer", "deep_gemm"),
        )
    ]
)
def test_m_indices_and_masked(rng, shape, cases):
    e, n, k = shape
    w = block_operand(rng, "weight", shape, BLOCK)
    b, b_scale = w.values.tensor(), upload(w.scales)
    for p in cases:
        if p.masked:
            leading = (e, p.m)
            counts = rng.integers(0, p.m + 1, e)
            counts[-1] = p.m
            expert_of_row = experts_of_spans(e * p.m, np.arange(e) * p.m, counts)
            groups = int32(counts), 128
            by_flashinfer = flashinfer.batch_deepgemm_fp8_nt_groupwise
            by_deep_gemm = deep_gemm.m_grouped_fp8_gemm_nt_masked
        else:
            leading = (p.m,)
            experts = np.sort([*rng.integers(0, e, p.m // BLOCK - 1), e - 1])
            filled = np.where(np.diff(experts, append=e), rng.integers(1, 129, len(experts)), 128)
            expert_of_row = np.where(
                np.arange(BLOCK) < filled[:, None], experts[:, None], -1
            ).ravel()
            groups = (int32(expert_of_row),)
            by_flashinfer = flashinfer.group_deepgemm_fp8_nt_groupwise
            by_deep_gemm = deep_gemm.m_grouped_fp8_gemm_nt_contiguous

        a = block_operand(rng, "tokens", (1, len(expert_of_row), k), 1)
        x, x_scale = a.values.tensor(*leading, k), a.scales.reshape(*leading, -1)
        out = large.blank((*leading, n), BF16)
        if p.module == "flashinfer":
            by_flashinfer(x, b, upload(x_scale), b_scale, *groups, out=out)
        else:
            by_deep_gemm((x, cut_from_padded_columns(x_scale)), (b, b_scale), out, *groups)
        check(rng, out, Product(a, w, expert_of_row), PROMOTED, p)
        del x, out


class Int4Weight:
    """Random bytes in SGLang's layout, and the rows that they stand for."""

    def __init__(self, rng, shape):
        experts, n, k = self.shape = shape
        self.pairs = Noise(rng, "bytes", "weight", (experts, n, k // 2))

    def __getitem__(self, index):
        pairs = self.pairs[index]
        return np.stack([pairs << 4 >> 4, pairs >> 4], axis=-1).reshape(len(pairs), -1)


@grid(
    points(
        e=range(1, 9),
        m=range(1, 33),
        n=(256, 512, 1024, 2048),
        k=(512, 768, 1024, 2048, 4096, 7168),
    )
)
def test_w4a8(rng, shape, cases):
    e, n, k = shape
    scales = (rng.standard_normal((e, n, k // BLOCK), FP32) * 0.005).astype(BF16)
    w = Operand(Int4Weight(rng, shape), scales.astype(FP32))
    b_scales = upload(sglang_scales(scales))
    b = w.values.pairs.tensor()
    along_k, along_n = (upload(np.full((e, 3), size, np.int64)) for size in (k, n))
    for p in cases:
        a = Operand(Noise(rng, "normal", "tokens", (1, p.m, k)), random_scales(rng, (1, 1, 1)))
        expert_of_row = np.sort(rng.integers(0, e, p.m))
        counts = np.bincount(expert_of_row, minlength=e)
        operands = a.values.tensor(p.m, k), b, upload(a.scales.ravel()), b_scales
        groups = int32(counts.cumsum() - counts), int32([(n, count, k) for count in counts])
        out = large.blank((p.m, n), BF16)
        sglang.cutlass_w4a8_moe_mm(out, *operands, *groups, along_k, along_k, along_n, along_n)
        check(rng, out, Product(a, w, expert_of_row), PROMOTED, p)
