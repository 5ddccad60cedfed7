"""What the weight-only formats make of each stored number. The identity reads the weights back."""

import contextlib
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import paddle_qgemm as pq
from support import variants
from support.c_interface import Gemm
from support.calls import Call
from support.driver import Gpu
from support.numbers import BF16, FP4, FP8, FP16, FP32, NV_GROUP, random_values
from support.problems import WEIGHT_ONLY, WITH_ZERO_POINTS, Case, draw
from support.tensors import current_place, download, upload

every_x_dtype = pytest.mark.parametrize("x_dtype", [BF16, FP16], ids=str)
every_scale_dtype = pytest.mark.parametrize("scale_dtype", [BF16, FP16, FP32], ids="{}_s".format)
with_zero_points = pytest.mark.parametrize("format", WITH_ZERO_POINTS)
symmetric_or_not = pytest.mark.parametrize("symmetric", [True, False], ids=["symmetric", "mixed"])
K = 256


def read_back(rng, format, n, x_dtype, **options):
    case = Case(format, sizes=(K,), n=n, k=K, x_dtype=x_dtype, dtype=x_dtype, **options)
    problem = draw(rng, case)
    problem.a.values[0] = np.eye(K)
    return problem


def check_every_kernel(problem):
    """Through the operator, and on a GPU also with each kernel forced."""
    __tracebackhide__ = True
    problem.check(Call(problem).result())
    if not current_place().is_cpu_place():
        with contextlib.closing(Gpu()) as gpu:
            plans = [variants.plan(name) for name in variants.names(problem.case)]
            variants.run_each(Gemm(gpu, problem), plans)


@with_zero_points
@every_x_dtype
@every_scale_dtype
def test_every_code_less_every_zero_point_is_exact(rng, format, x_dtype, scale_dtype):
    levels = 2 ** WITH_ZERO_POINTS[format][0]
    problem = read_back(rng, format, 256, x_dtype, scale_dtype=scale_dtype)
    channels, w = np.arange(256)[:, None], problem.w
    w.values[0] = (np.arange(K) + channels // 16) % levels - levels // 2
    w.zeros[0] = channels % levels - levels // 2
    w.scales[w.scales == 0] = 1
    check_every_kernel(problem)
    w.zeros[...], w.scales[...] = 0, w.scales.clip(-1, 1)
    check_every_kernel(problem)


@with_zero_points
@every_x_dtype
@pytest.mark.parametrize("scale_dtype", [None, FP32], ids=["own", "float32"])
@symmetric_or_not
def test_scales_over_the_range_of_the_dtype(rng, format, x_dtype, scale_dtype, symmetric):
    """In float16 from its smallest subnormal to the limit of 1,024, or until weights overflow."""
    width = WITH_ZERO_POINTS[format][0]
    lowest, highest = (-110, 119) if x_dtype == BF16 else (-24, 9 if width == 4 else 8)
    problem = read_back(rng, format, 256, x_dtype, scale_dtype=scale_dtype)
    problem.w.zeros *= not symmetric
    exponents = np.resize(np.arange(lowest, highest + 1), (256, 1))
    problem.w.scales[0] = np.ldexp(rng.choice([-1.0, 1.0], problem.w.scales.shape[1:]), exponents)
    check_every_kernel(problem)


@with_zero_points
def test_float16_scales_beside_float16_activations_have_no_limit(rng, format):
    problem = read_back(rng, format, 136, FP16)
    w = problem.w
    w.fill(rng.integers(-1, 2, w.values.shape))
    w.scales[...] = rng.uniform(1024, 65504, w.scales.shape).astype(FP16)
    check_every_kernel(problem)


@with_zero_points
@every_x_dtype
@every_scale_dtype
@symmetric_or_not
def test_a_weight_is_rounded_at_most_once(rng, format, x_dtype, scale_dtype, symmetric):
    problem = read_back(rng, format, 256, x_dtype, scale_dtype=scale_dtype)
    w = problem.w
    w.zeros *= not symmetric
    magnitudes = np.exp2(rng.uniform(-8, 1, w.scales.shape))
    w.scales[...] = (np.sign(w.scales) * magnitudes).astype(scale_dtype)
    exact = w.dequantize(0, np.arange(256)).T
    step = np.ldexp(float(ml_dtypes.finfo(x_dtype).eps), np.frexp(exact)[1] - 1)

    def check_near_ties(out):
        """Such a scale is the sum of two. Rounding it first would cost up to a whole step more."""
        assert (np.abs(out.astype(np.float64) - exact) / step).max() <= 1 / 2 + 1 / 64

    if scale_dtype != x_dtype:
        problem.check = check_near_ties
    check_every_kernel(problem)


@every_x_dtype
def test_every_e2m1_code_times_every_e4m3_scale_is_exact(rng, x_dtype):
    codes = np.setdiff1d(np.arange(256, dtype=np.uint8), [0x7F, 0xFF])
    problem = read_back(rng, "nvfp4", len(codes), x_dtype)
    channels, groups = np.arange(len(codes))[:, None], np.arange(K // NV_GROUP)
    values = np.arange(K) + groups.repeat(NV_GROUP)
    problem.w.fill((values % 16).astype(np.uint8).view(FP4))
    problem.w.scales[0] = codes[(channels + groups) % len(codes)].view(FP8)
    check_every_kernel(problem)


@every_x_dtype
def test_a_global_scale_is_not_rounded_and_may_be_beyond_float16(rng, x_dtype):
    problem = read_back(rng, "nvfp4", 256, x_dtype)
    problem.case = replace(problem.case, dtype=BF16)
    magnitudes = rng.integers(2**15, 2**16, (1, 256, 1))  # so that FP32 holds each product
    problem.w.global_scales[...] = np.ldexp(magnitudes, rng.integers(-60, 30, (1, 256, 1)))
    check_every_kernel(problem)


@pytest.mark.parametrize("format", WEIGHT_ONLY)
@every_x_dtype
def test_activations_keep_all_their_bits_and_their_range(rng, format, x_dtype):
    problem = read_back(rng, format, 136, x_dtype)
    lowest, highest = (-80, 100) if x_dtype == BF16 else (-22, 8)
    values = random_values(rng, f"normal_{x_dtype}", K).astype(FP32)
    problem.a.values[0] = np.diag(np.ldexp(values, rng.integers(lowest, highest, K)))
    check_every_kernel(problem)


@pytest.mark.parametrize("format", WEIGHT_ONLY)
def test_the_result_has_the_dtype_of_x_unless_another_is_asked_for(rng, format):
    for x_dtype, other in (BF16, FP16), (FP16, BF16):
        problem = draw(rng, Case(format, x_dtype=x_dtype, dtype=x_dtype))
        call = Call(problem)
        problem.check(download(pq.matmul(call.inputs["x"], None, call.weight)))
        out = pq.matmul(call.inputs["x"], None, call.weight, out_dtype=other.name)
        replace(problem, case=replace(problem.case, dtype=other)).check(download(out))


@pytest.mark.parametrize("format", WEIGHT_ONLY)
def test_a_wrong_dtype_is_an_error_that_names_the_argument(rng, format):
    problem = draw(rng, Case(format, x_scale="token", bias="shared"))
    call = Call(problem)
    for dtype in FP8, FP32, np.int8:
        with pytest.raises(TypeError, match=r"\bx must be bfloat16 or float16"):
            call(x=upload(problem.a.values[0].astype(FP32).astype(dtype)))
    with pytest.raises(TypeError, match="x_scale must be float32"):
        call(x_scale=upload(problem.a.scales[0].astype(BF16)))
    with pytest.raises(TypeError, match="bias must be"):
        call(bias=upload(problem.bias.astype(np.float64)))
    fp8 = Call(draw(rng, Case("fp8")))
    with pytest.raises(TypeError, match=r"\bx must be float8_e4m3fn"):
        fp8(x=call.inputs["x"])
