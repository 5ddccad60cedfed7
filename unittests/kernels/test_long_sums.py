"""No way into the GEMM loses more than 1% of terms of one sign, unless it asks for the fast sum."""

import numpy as np
import pytest

import paddle_qgemm as pq
from paddle_qgemm.compat import deep_gemm, fastdeploy, flashinfer, sglang
from paddle_qgemm.operators import native
from support.calls import arrays, blank
from support.layer_cases import as_operand
from support.long_sums import LongExperts, assert_within_bound, draw_long_sum, fp8_magnitudes
from support.numbers import BF16, FP16, FP32
from support.problems import FORMATS, GROUPINGS, WITH_FAST_SUM, Case
from support.tensors import download, upload

every_format = pytest.mark.parametrize("format", FORMATS)
K = 16384


def weight_of(problem):
    case, tensors = problem.case, {name: upload(array) for name, array in problem.packed().items()}
    return pq.PackedWeight(case.format, case.weight_shape, tensors)


def inputs_of(problem):
    return {name: upload(array) for name, array in arrays(problem).items()}


def too_large_to_split(rng, device, format, grouping="dense", **options):
    """For calls with no max_sms: a K that is split among SMs loses less."""
    rows, n = (5, 128) if device == "cpu" else (1024, 2560)
    sizes = (rows,) if grouping == "dense" else (rows - 2, 2)
    return draw_long_sum(rng, Case(format, grouping, sizes, n, 7168, spare=0, **options))


@every_format
@pytest.mark.parametrize("grouping", GROUPINGS)
def test_matmul(rng, format, grouping):
    problem = draw_long_sum(rng, Case(format, grouping, (20, 3), k=K))
    out = pq.matmul(**inputs_of(problem), weight=weight_of(problem), out_dtype="float16", max_sms=1)
    problem.check(download(out))


def check_linear_layer(rng, device, format, **options):
    problem = too_large_to_split(rng, device, format)
    x = problem.period.a.dequantize(0, np.arange(problem.case.rows)).astype(FP16)
    layer = pq.QuantLinear(weight_of(problem), **options)
    y = download(layer(upload(np.tile(x, problem.repeats))))
    assert_within_bound(y, problem.times(as_operand(x, format), 0))


@every_format
def test_a_linear_layer(rng, device, format):
    check_linear_layer(rng, device, format)


@pytest.mark.gpu
@pytest.mark.parametrize("format", WITH_FAST_SUM)
def test_promote_false_reaches_the_kernels(rng, device, format):
    with pytest.raises(AssertionError, match="off by up to"):
        check_linear_layer(rng, device, format, promote=False)
    problem = draw_long_sum(rng, Case(format, sizes=(200,), k=K))
    options = {"out_dtype": "float16", "max_sms": 1, "promote": False}
    out = pq.matmul(**inputs_of(problem), weight=weight_of(problem), **options)
    with pytest.raises(AssertionError, match="off by up to"):
        problem.check(download(out))


@every_format
@pytest.mark.parametrize("long", ["gate_up", "down"])
def test_a_mixture_of_experts(rng, format, long):
    experts = LongExperts(rng, Case(format), long, 7168)
    weights, bias = map(weight_of, (experts.gate_up, experts.down)), upload(experts.gate_up.bias)
    layer = pq.QuantMoE(*weights, gate_up_bias=bias, max_sms=2)
    for tokens in 16, 160:
        x, ids = fp8_magnitudes(rng, tokens, experts.hidden), np.arange(2).repeat(tokens // 2)
        routing = upload(ids[:, None]), upload(np.ones((tokens, 1), FP32))
        experts.check(download(layer(upload(x.astype(BF16)), *routing)), x, ids, tokens)
        by_expert = upload(x.astype(BF16).reshape(2, tokens // 2, -1))
        out = download(layer.masked(by_expert, upload(np.full(2, tokens // 2, np.int32))))
        experts.check(out.reshape(x.shape), x, ids, f"{tokens}, masked")


@pytest.mark.parametrize("grouping", ["offsets", "masked"])
def test_fastdeploys_sparse_gemm(rng, device, grouping):
    problem = too_large_to_split(rng, device, "sparse_fp8", grouping, x_scale="none")
    case, packed = problem.case, problem.packed()
    out = fastdeploy.wfp8afp8_sparse_gemm(
        upload(problem.a.values[0]),
        upload(packed["meta"]),
        upload(packed["data"]),
        upload(problem.groups),
        upload(packed["scale"]),
        blank((case.rows, case.n), FP16),
        max(case.sizes) if grouping == "masked" else 0,
        max(case.sizes),
        False,
    )
    problem.check(download(out))


def test_the_peers_scaled_gemms(rng, device):
    problem = too_large_to_split(rng, device, "fp8")
    (x, x_scale), (w, w_scale) = inputs_of(problem).values(), weight_of(problem).tensors.values()
    problem.check(download(fastdeploy.cutlass_scaled_mm(x, w, x_scale, w_scale, "float16")))
    out = sglang.fp8_scaled_mm(x, w.transpose([1, 0]), x_scale, w_scale, "float16")
    problem.check(download(out))


def test_the_peers_block_gemms(rng, device):
    problem = too_large_to_split(rng, device, "block_fp8")
    (x, x_scale), (w, w_scale) = inputs_of(problem).values(), weight_of(problem).tensors.values()
    by_deep_gemm, by_flashinfer = (blank((x.shape[0], w.shape[0]), FP16) for _ in range(2))
    deep_gemm.fp8_gemm_nt((x, x_scale), (w, w_scale), by_deep_gemm)
    flashinfer.gemm_fp8_nt_groupwise(x, w, x_scale, w_scale, "K", out=by_flashinfer)
    for out in by_deep_gemm, by_flashinfer:
        problem.check(download(out))


@pytest.mark.parametrize("format", WITH_FAST_SUM)
def test_what_saved_models_hold_never_asks_for_the_fast_sum(rng, format):
    problem = draw_long_sum(rng, Case(format, sizes=(200,), k=K))
    (x, x_scale), weight = inputs_of(problem).values(), weight_of(problem).tensors
    tensors = x, x_scale, weight["data"], weight.get("meta"), weight["scale"], None, None, None
    named = f"format={format} n=136 k={K} out_dtype=float16 x_scale_axes=rk w_scale_axes=r"
    by_position = f"{format} dense 136 {K} float16 rk 1 r 0 0 0"
    for options in f"{named} max_sms=1", f"{named} promote=0 max_sms=1", by_position:
        problem.check(download(native.run("qgemm_matmul", *tensors, options)[0]))
