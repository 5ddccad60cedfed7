"""The peers' signatures, options and error messages. The grids test their results at size."""

import inspect
import re
import subprocess
import sys
from functools import cache

import numpy as np
import paddle
import pytest

import paddle_qgemm as pq
from paddle_qgemm.compat import deep_gemm, fastdeploy, flashinfer, sglang
from paddle_qgemm.operators.arguments import transposed
from support.accuracy import assert_same_bits
from support.numbers import BF16, FP8, FP16, FP32, random_values
from support.tensors import download, left_part, upload

E, M, N, K = 2, 6, 128, 384
GRANULARITY = "scale_granularity_mnk=(1, 128, 128)"
OUTPUT = "out=None, out_dtype=None"
RECIPES = "recipe=None, recipe_a=None, recipe_b=None, compiled_dims='nk', disable_ue8m0_cast=False"
SIGNATURES = {
    fastdeploy.wfp8afp8_sparse_gemm: "input, sparse_idx, weight, tokens, weight_scale, ffn_out, "
    "token_padding_size, max_tokens, is_bfloat16",
    fastdeploy.wfp8afp8_gemm_sparse_idx_convert: "sparse_idx, batch, M, K",
    fastdeploy.cutlass_scaled_mm: "a, b, scale_a, scale_b, out_dtype, bias=None",
    sglang.fp8_scaled_mm: "mat_a, mat_b, scales_a, scales_b, out_dtype, bias=None",
    sglang.sgl_per_tensor_quant_fp8: "input, output_q, output_s, is_static=False",
    sglang.sgl_per_token_quant_fp8: "input, output_q, output_s",
    sglang.cutlass_w4a8_moe_mm: "d, a, b, a_scales, b_scales, experts_offsets, problem_sizes, "
    "a_strides, b_strides, d_strides, s_strides, chunk_size=128, topk=8",
    flashinfer.gemm_fp8_nt_groupwise: "a, b, a_scale, b_scale, scale_major_mode=None, mma_sm=1, "
    f"{GRANULARITY}, {OUTPUT}, backend='cutlass', batch_invariant=False",
    flashinfer.gemm_fp8_nt_blockscaled: "a, b, a_scale, b_scale, scale_major_mode='MN', "
    f"mma_sm=1, {OUTPUT}",
    flashinfer.group_gemm_fp8_nt_groupwise: f"a, b, a_scale, b_scale, m_indptr, {GRANULARITY}, "
    f"scale_major_mode='MN', mma_sm=1, {OUTPUT}, backend='trtllm', segment_alignment=1",
    flashinfer.group_deepgemm_fp8_nt_groupwise: "a, b, a_scale, b_scale, m_indices, "
    f"{GRANULARITY}, {OUTPUT}",
    flashinfer.batch_deepgemm_fp8_nt_groupwise: "a, b, a_scale, b_scale, masked_m, expected_m, "
    f"{GRANULARITY}, {OUTPUT}, backend='deepgemm'",
    deep_gemm.fp8_gemm_nt: f"a, w, out, c=None, {RECIPES}, alpha=None, epilogue=None, bias=None",
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous: f"a, w, out, m_indices, {RECIPES}, "
    "use_psum_layout=False, ensure_zero_padding=True, expected_m_for_psum_layout=None, "
    "epilogue=None",
    deep_gemm.m_grouped_fp8_gemm_nt_masked: f"a, w, out, masked_m, expected_m, {RECIPES}, "
    "epilogue=None",
}


@cache
def valid_calls():
    """Arguments for each device-side call, as arrays. mat_b is transposed on its way."""
    rng = np.random.default_rng(0)

    def fp8(*shape):
        return random_values(rng, "integers", shape)

    def scales(*shape):
        return rng.choice(np.float32([0.5, 1, -2]), shape)

    def zeros(*shape, dtype=BF16):
        return np.zeros(shape, dtype)

    a, b, experts, out = fp8(M, K), fp8(N, K), fp8(E, N, K), zeros(M, N)
    a_scale, b_scale, expert_scales = scales(M, 3), scales(1, 3), scales(E, 1, 3)
    offsets, counts, index = np.int32([0, 2, M]), np.int32([3, 3]), np.int32([0, 0, 1, 1, 1, 1])
    masked = a.reshape(E, 3, K), experts, a_scale.reshape(E, 3, 3), expert_scales
    meta = np.full((E, N, K // 32), 0x48C9D444, np.int32)
    x, q = a.astype(BF16), zeros(M, K, dtype=FP8)
    spans = offsets[:-1], np.int32([[N, 2, K], [N, 4, K]])
    int4 = random_values(rng, "bytes", (E, N, K // 2)), scales(1), scales(E, 3, N).astype(BF16)
    positional = {
        fastdeploy.wfp8afp8_sparse_gemm: (
            *(a, meta, fp8(E, N, K // 2), offsets, scales(E, N), out, 0, 4, True),
        ),
        fastdeploy.cutlass_scaled_mm: (a, b, scales(M), scales(N), "bfloat16", zeros(N)),
        sglang.fp8_scaled_mm: (a, b, scales(M), scales(N), paddle.bfloat16, zeros(N)),
        sglang.sgl_per_tensor_quant_fp8: (x, q, scales(1), False),
        sglang.sgl_per_token_quant_fp8: (x, q, scales(M, 1)),
        sglang.cutlass_w4a8_moe_mm: (out, a, *int4, *spans, *[None] * 4),
        flashinfer.gemm_fp8_nt_groupwise: (a, b, a_scale, b_scale, "K", 1, (1, 128, 128), out),
        flashinfer.gemm_fp8_nt_blockscaled: (a, b, scales(3, 1), b_scale.T, "MN", 2, out),
        flashinfer.group_gemm_fp8_nt_groupwise: (
            *(a, experts, a_scale.T, expert_scales.swapaxes(1, 2), offsets),
        ),
        flashinfer.group_deepgemm_fp8_nt_groupwise: (a, experts, a_scale, expert_scales, index),
        flashinfer.batch_deepgemm_fp8_nt_groupwise: (*masked, counts, 128),
        deep_gemm.fp8_gemm_nt: ((a, a_scale), (b, b_scale), out),
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous: (
            *((a, a_scale), (experts, expert_scales), out, index),
        ),
        deep_gemm.m_grouped_fp8_gemm_nt_masked: (
            *(masked[::2], masked[1::2], out.reshape(E, 3, N), counts, 128),
        ),
    }
    return {f: inspect.signature(f).bind(*values).arguments for f, values in positional.items()}


def on_device(name, value):
    if name in ("a", "w") and isinstance(value, tuple):
        return tuple(on_device("", part) for part in value)
    if not isinstance(value, np.ndarray):
        return value
    return upload(value).T if name == "mat_b" else upload(value)


def arguments_of(function, **changes):
    arguments = valid_calls()[function] | changes
    return {name: on_device(name, value) for name, value in arguments.items()}


def result_of(function, **changes):
    return download(function(**arguments_of(function, **changes)))


every_call = pytest.mark.parametrize("function", valid_calls(), ids=lambda f: f.__name__)
OUTPUTS = {"out", "ffn_out", "d", "output_q", "output_s"}


@pytest.mark.host
def test_the_signatures_are_the_peers():
    modules = (deep_gemm, fastdeploy, flashinfer, sglang)
    assert {getattr(module, name) for module in modules for name in module.__all__} == {*SIGNATURES}
    for function, expected in SIGNATURES.items():
        parameters = inspect.signature(function).parameters.values()
        bare = [str(each.replace(annotation=each.empty)) for each in parameters]
        assert ", ".join(bare) == expected


@every_call
@pytest.mark.parametrize(
    "spoil, error",
    [
        (lambda array: array.astype(FP32).astype(np.int16), TypeError),
        (lambda array: array.astype(FP32).tolist(), TypeError),
        (lambda array: np.stack([array, array]), ValueError),
    ],
    ids=["dtype", "type", "shape"],
)
def test_a_wrong_tensor_is_refused_by_the_peers_name_for_it(function, spoil, error):
    for name, value in valid_calls()[function].items():
        if isinstance(value, np.ndarray):
            spoilt = {name: spoil(value)}
        elif name in ("a", "w"):
            spoilt, name = {name: (value[0], spoil(value[1]))}, f"{name}_scale"
        else:
            continue
        if (function, name, error) == (sglang.cutlass_w4a8_moe_mm, "a", ValueError):
            spoilt = {name: spoil(spoil(value))}  # it may have three axes
        if (name, error) in (("input", ValueError), ("bias", ValueError)):
            continue  # any shape suits a quantizer's input, and the operator's tests cover bias
        with pytest.raises(error, match=f"^{name} "):
            function(**arguments_of(function, **spoilt))


@every_call
@pytest.mark.gpu
def test_a_tensor_left_on_the_cpu_is_refused_by_name(function):
    arguments = arguments_of(function)
    for name, value in arguments.items():
        if isinstance(value, paddle.Tensor) and name != "mat_b":
            with pytest.raises(ValueError, match=rf"\b{name}\b.*Place"):
                function(**arguments | {name: value.cpu()})


@every_call
def test_strided_outputs_and_weights_are_refused(function):
    arguments = valid_calls()[function]
    for name in arguments.keys() & {*OUTPUTS, "weight", "sparse_idx", "b"}:
        if arguments[name].size > 1:
            with pytest.raises(ValueError, match=f"^{name} must be contiguous"):
                function(**arguments_of(function, **{name: left_part(arguments[name])}))


@every_call
@pytest.mark.cpu
def test_to_static_equals_eager(function):
    def call(tensors):
        result = function(**arguments | tensors)
        return [tensors[name] for name in sorted(OUTPUTS & tensors.keys())] or [result]

    results = []
    for run in (call, paddle.jit.to_static(call, full_graph=True)):
        arguments = arguments_of(function)
        tensors = {k: v for k, v in arguments.items() if isinstance(v, paddle.Tensor)}
        results.append([download(tensor) for tensor in run(tensors)])
    for eager, static in zip(*results, strict=True):
        assert eager.astype(FP32).any()
        assert_same_bits(static, eager)


@pytest.mark.parametrize(
    "function, changes, name",
    [
        (sglang.cutlass_w4a8_moe_mm, {"chunk_size": 64}, "chunk_size"),
        (sglang.cutlass_w4a8_moe_mm, {"b_scales": np.ones((E, 6, N), BF16)}, "b_scales"),
        (sglang.cutlass_w4a8_moe_mm, {"b": np.ones((E, N, 96), np.int8)}, "b"),
        (sglang.fp8_scaled_mm, {"out_dtype": paddle.float32}, "out_dtype"),
        (flashinfer.gemm_fp8_nt_groupwise, {"backend": "cudnn"}, "backend"),
        (flashinfer.gemm_fp8_nt_groupwise, {"scale_major_mode": "k"}, "scale_major_mode"),
        (flashinfer.gemm_fp8_nt_groupwise, {"scale_major_mode": "MN"}, "a_scale"),
        (flashinfer.group_gemm_fp8_nt_groupwise, {"scale_major_mode": None}, "scale_major_mode"),
        *[
            (function, {"scale_granularity_mnk": wrong}, "scale_granularity_mnk")
            for wrong in ((1, 64, 64), np.array([1, 64, 64]), 128)
            for function, signature in SIGNATURES.items()
            if GRANULARITY in signature
        ],
        (flashinfer.batch_deepgemm_fp8_nt_groupwise, {"expected_m": np.int32([3])}, "expected_m"),
        (deep_gemm.fp8_gemm_nt, {"a": np.ones((2, K), FP8)}, "a"),
        (flashinfer.batch_deepgemm_fp8_nt_groupwise, {"backend": "trtllm"}, "backend"),
        (deep_gemm.fp8_gemm_nt, {"alpha": 2.0}, "alpha"),
        (deep_gemm.m_grouped_fp8_gemm_nt_masked, {"epilogue": "swiglu"}, "epilogue"),
        (deep_gemm.fp8_gemm_nt, {"out": None}, "out"),
        (deep_gemm.fp8_gemm_nt, {"c": np.zeros((M, N), BF16)}, "c"),
        (deep_gemm.fp8_gemm_nt, {"recipe": (1, 1, 128)}, "recipe"),
        (deep_gemm.fp8_gemm_nt, {"recipe": (1, 128, 128), "recipe_a": (1, 128)}, "recipe"),
        (deep_gemm.fp8_gemm_nt, {"recipe_a": (1, 32), "recipe_b": (128, 128)}, "recipe_a"),
        (deep_gemm.fp8_gemm_nt, {"recipe_a": (1, 128)}, "recipe_b"),
        (deep_gemm.fp8_gemm_nt, {"d": np.zeros((M, N), BF16)}, "d"),
        (deep_gemm.m_grouped_fp8_gemm_nt_contiguous, {"use_psum_layout": True}, "use_psum_layout"),
        (flashinfer.group_gemm_fp8_nt_groupwise, {"backend": "cutlass"}, "backend"),
        (sglang.cutlass_w4a8_moe_mm, {"a": np.ones((3, 2, K), FP8)}, "a"),
        (sglang.cutlass_w4a8_moe_mm, {"a": np.ones((E, 3, K), FP8)}, "d"),
        (fastdeploy.wfp8afp8_sparse_gemm, {"is_bfloat16": False}, "ffn_out"),
        (fastdeploy.wfp8afp8_sparse_gemm, {"token_padding_size": 4}, "token_padding_size"),
        (fastdeploy.wfp8afp8_sparse_gemm, {"token_padding_size": -1}, "token_padding_size"),
        (fastdeploy.wfp8afp8_sparse_gemm, {"token_padding_size": 3}, "tokens"),
        (fastdeploy.wfp8afp8_sparse_gemm, {"weight": np.ones((E, 64, 192), FP8)}, "weight"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(function, changes, name):
    with pytest.raises((ValueError, TypeError), match=f"^{name} "):
        function(**arguments_of(function, **changes))


def test_a_row_major_mat_b_is_refused_and_not_copied():
    row_major = upload(np.ones((K, N), FP8))
    with pytest.raises(ValueError, match=r"^mat_b must be column-major"):
        result_of(sglang.fp8_scaled_mm, mat_b=row_major)


@pytest.mark.parametrize("a_shape", [(), (1,), (M, 1)], ids=str)
@pytest.mark.parametrize("b_shape", [(1, 1), (N, 1), (1, N)], ids=str)
def test_scaled_mm_takes_scales_of_any_usual_shape(rng, a_shape, b_shape):
    scale_a, scale_b = (np.asarray(rng.random(shape), FP32) for shape in (a_shape, b_shape))
    call = fastdeploy.cutlass_scaled_mm
    expected = result_of(call, scale_a=np.resize(scale_a, M), scale_b=np.resize(scale_b, N))
    assert_same_bits(result_of(call, scale_a=scale_a, scale_b=scale_b), expected)


def test_a_missing_mode_is_taken_from_the_shapes_unless_they_are_square():
    call = flashinfer.gemm_fp8_nt_groupwise
    given, expected = valid_calls()[call], result_of(call)
    swapped = {name: given[name].T for name in ("a_scale", "b_scale")}
    for changes in ({}, swapped, {"backend": "trtllm"}, {"backend": "cutile"}):
        assert_same_bits(result_of(call, scale_major_mode=None, **changes), expected)
    square, scale = upload(np.ones((256, 256), FP8)), upload(np.ones((2, 2), FP32))
    with pytest.raises(ValueError, match=r"^scale_major_mode .* square"):
        flashinfer.gemm_fp8_nt_blockscaled(square, square, scale, scale, None)


@pytest.mark.parametrize("n, k", [(256, 256), (256, 384), (128, 256), (256, 128)])
def test_trtllms_weight_scales_may_be_the_transposed_view_that_it_documents(rng, n, k):
    a, b = (random_values(rng, "integers", (rows, k)) for rows in (M, n))
    scales = np.exp2(np.arange(n * k // 128**2, dtype=FP32) - 3).reshape(n // 128, k // 128)
    expected = a.astype(FP32) @ (b.astype(FP32) * scales.repeat(128, 0).repeat(128, 1)).T
    operands = [upload(each) for each in (a, b, np.ones((M, k // 128), FP32))]
    for b_scale in upload(scales), transposed(upload(scales)):
        result = flashinfer.gemm_fp8_nt_groupwise(*operands, b_scale, backend="trtllm")
        assert_same_bits(download(result), expected.astype(BF16))


@pytest.mark.cpu
def test_a_static_graph_does_not_guess_which_way_trtllms_square_scales_lie():
    square, scales = upload(np.ones((256, 256), FP8)), upload(np.ones((256, 2), FP32))

    def multiply(b_scale):
        return flashinfer.gemm_fp8_nt_groupwise(square, square, scales, b_scale, backend="trtllm")

    with pytest.raises(ValueError, match="b_scale is square"):
        paddle.jit.to_static(multiply, full_graph=True)(upload(np.ones((2, 2), FP32)))


@pytest.mark.parametrize(
    "function, keywords",
    [
        *[
            (flashinfer.gemm_fp8_nt_groupwise, {"backend": backend})
            for backend in ("auto", "cute-dsl", "specialized")
        ],
        (flashinfer.gemm_fp8_nt_groupwise, {"backend": "auto", "scale_major_mode": None}),
        (flashinfer.group_gemm_fp8_nt_groupwise, {"segment_alignment": 128}),
        (flashinfer.batch_deepgemm_fp8_nt_groupwise, {"backend": "cake"}),
        (deep_gemm.m_grouped_fp8_gemm_nt_contiguous, {"ensure_zero_padding": False}),
    ],
)
def test_a_keyword_that_picks_among_the_peers_kernels_changes_nothing(function, keywords):
    assert_same_bits(result_of(function, **keywords), result_of(function))


def test_flashinfers_batch_invariance_is_ours(rng):
    """On a GPU, one row of so long a K would otherwise be split among SMs."""
    weight = pq.pack_weight(rng.standard_normal((256, 8192), FP32), "block_fp8")
    x = rng.standard_normal((300, 8192), FP32)

    def first_row(rows):
        a, a_scale = pq.quantize(upload(x[:rows]), "block")
        operands = a, weight.tensors["data"], a_scale, weight.tensors["scale"], "K"
        options = {"backend": "auto", "batch_invariant": True, "out_dtype": "float16"}
        return download(flashinfer.gemm_fp8_nt_groupwise(*operands, **options))[0]

    assert_same_bits(first_row(1), first_row(300))


def test_sglangs_tensor_scale_is_dynamic_by_default():
    arguments = arguments_of(sglang.sgl_per_tensor_quant_fp8)
    sglang.sgl_per_tensor_quant_fp8(*list(arguments.values())[:3])
    largest = abs(download(arguments["input"]).astype(FP32)).max()
    assert download(arguments["output_s"]) == largest / FP32.type(448)


@pytest.mark.parametrize("max_tokens", [-1, 0, 1, 1 << 40])
def test_padded_sparse_input_may_have_spare_rows(max_tokens):
    call = fastdeploy.wfp8afp8_sparse_gemm
    fp16 = {"ffn_out": np.zeros((M, N), FP16), "is_bfloat16": False}
    expected = result_of(call, tokens=np.int32([0, 2, 3]), **fp16)
    scale = valid_calls()[call]["weight_scale"][..., None]
    padded = {"tokens": np.int32([2, 1]), "token_padding_size": 2, "max_tokens": max_tokens}
    assert_same_bits(result_of(call, weight_scale=scale, **padded, **fp16), expected)
    assert expected[:3].any() and not expected[3:].any()


DEEP_GEMM = {
    "gemm_fp8_fp8_bf16_nt": deep_gemm.fp8_gemm_nt,
    "m_grouped_gemm_fp8_fp8_bf16_nt_contiguous": deep_gemm.m_grouped_fp8_gemm_nt_contiguous,
    "m_grouped_gemm_fp8_fp8_bf16_nt_masked": deep_gemm.m_grouped_fp8_gemm_nt_masked,
    "fp8_m_grouped_gemm_nt_masked": deep_gemm.m_grouped_fp8_gemm_nt_masked,
}
every_deep_gemm_call = pytest.mark.parametrize("other_name, function", DEEP_GEMM.items())


@every_deep_gemm_call
def test_deep_gemms_keywords_and_the_older_names(other_name, function):
    expected, call = result_of(function), getattr(deep_gemm, other_name)
    hints = {"recipe": (1, 128, 128), "compiled_dims": "mnk", "disable_ue8m0_cast": True}
    for keywords, options in [
        ({"w": "b", "out": "d", "m_indices": "grouped_layout"}, hints),
        ({"a": "lhs", "w": "rhs"}, {"recipe_a": [1, 128], "recipe_b": [128, 128]}),
    ]:
        given = {keywords.get(name, name): each for name, each in arguments_of(function).items()}
        assert_same_bits(download(call(**given, **options)), expected)
        weight = keywords["w"]
        with pytest.raises(TypeError, match=f"^{weight}_scale must be"):
            call(**given | {weight: (given[weight][0], None)})


@every_deep_gemm_call
def test_scales_may_keep_their_padding_rows(other_name, function):
    values, scales = valid_calls()[function]["a"]

    def padded(rows):
        """Column-major, as FastDeploy's quantizers leave them."""
        columns = np.full((*scales.shape[:-2], scales.shape[-1], rows), np.nan, FP32)
        columns[..., : scales.shape[-2]] = scales.swapaxes(-1, -2)
        axes = [*range(scales.ndim - 2), scales.ndim - 1, scales.ndim - 2]
        return values, upload(columns).transpose(axes)

    rows = -(-scales.shape[-2] // 4) * 4
    assert rows > scales.shape[-2]
    assert_same_bits(result_of(function, a=padded(rows)), result_of(function))
    with pytest.raises(ValueError, match=r"^a_scale must have shape"):
        result_of(function, a=padded(rows + 4))


def test_deep_gemm_takes_a_bias_and_scales_of_128_rows():
    call, (values, scales) = deep_gemm.fp8_gemm_nt, valid_calls()[deep_gemm.fp8_gemm_nt]["a"]
    (weight, weight_scales), bias = valid_calls()[call]["w"], np.arange(N).astype(BF16)
    x = values.astype(FP32) * scales[:1].repeat(128, axis=1)
    expected = x @ (weight.astype(FP32) * weight_scales.repeat(128, axis=1)).T + bias.astype(FP32)
    result = result_of(call, a=(values, scales[:1]), recipe=(128, 128, 128), bias=bias)
    assert_same_bits(result, expected.astype(BF16))


def test_flashinfers_grouped_backends():
    call = flashinfer.group_gemm_fp8_nt_groupwise
    given, expected = valid_calls()[call], result_of(call)
    k_major = {name: given[name].swapaxes(-1, -2) for name in ("a_scale", "b_scale")}
    for changes in (
        {"backend": "trtllm"},
        {"backend": "cutile", "scale_major_mode": None, **k_major},
    ):
        assert_same_bits(result_of(call, **changes), expected)


@pytest.mark.parametrize("static", [False, pytest.param(True, marks=pytest.mark.cpu)])
def test_sglangs_rows_may_come_by_expert(static):
    call, sizes = sglang.cutlass_w4a8_moe_mm, np.int32([[N, 2, K], [N, 3, K]])
    expected = result_of(call, experts_offsets=np.int32([0, 3]), problem_sizes=sizes)
    assert expected[3:].any() and not expected[2].any()
    by_expert = {name: valid_calls()[call][name].reshape(E, 3, -1) for name in "ad"}
    # SGLang reads no offset in this form, and its callers leave them uninitialized.
    arguments = arguments_of(
        call, **by_expert, problem_sizes=sizes, experts_offsets=np.int32([5, -7])
    )

    def multiply(a, d):
        return call(**arguments | {"a": a, "d": d})

    run = paddle.jit.to_static(multiply, full_graph=True) if static else multiply
    assert_same_bits(download(run(arguments["a"], arguments["d"])), expected.reshape(E, 3, N))


@pytest.mark.parametrize("call", [sglang.sgl_per_tensor_quant_fp8, sglang.sgl_per_token_quant_fp8])
def test_sglangs_quantizers_take_three_axes(call):
    given, flat = valid_calls()[call], arguments_of(call)
    stacked = {k: v.reshape(E, 3, -1) for k, v in given.items() if np.shape(v)[:1] == (M,)}
    stacked = arguments_of(call, **stacked)
    call(**flat), call(**stacked)
    for name in "output_q", "output_s":
        assert_same_bits(download(stacked[name]).ravel(), download(flat[name]).ravel())


@pytest.mark.gpu  # AMP leaves CPU tensors alone
@pytest.mark.parametrize(
    "level, use_promote", [("O1", True), ("O2", True), ("O2", False), ("OD", True)]
)
def test_amp_changes_no_dtype(level, use_promote):
    sparse, dense = fastdeploy.wfp8afp8_sparse_gemm, deep_gemm.fp8_gemm_nt
    values, scales = valid_calls()[dense]["a"]
    cases = [(function, {}) for function in valid_calls()] + [
        (sparse, {"tokens": np.int32([2, 1]), "token_padding_size": 2}),
        (dense, {"a": (values, np.pad(scales, [(0, 2), (0, 0)]))}),
    ]
    amp = {"level": level, "dtype": "float16", "use_promote": use_promote}
    for function, changes in cases:
        plain, cast = arguments_of(function, **changes), arguments_of(function, **changes)
        plain["result"] = function(**plain)
        with paddle.amp.auto_cast(**amp):
            cast["result"] = function(**cast)
        for name in plain.keys() & {*OUTPUTS, "result"}:
            if plain[name] is not None:
                assert_same_bits(download(cast[name]), download(plain[name]), function.__name__)

    for dtype in BF16, FP16, FP32:
        x = upload(values.astype(dtype))
        with paddle.amp.auto_cast(**amp):
            column_major, view = pq.quantize(x, "block", scale_order="column")[1], transposed(x)
        assert (view.dtype, view.data_ptr()) == (x.dtype, x.data_ptr())
        assert_same_bits(download(column_major), download(pq.quantize(x, "block")[1]))


def test_deep_gemm_takes_no_rows():
    a = upload(np.zeros((0, K), FP8)), upload(np.zeros((3, 0), FP32)).T
    out = np.zeros((0, N), BF16)
    assert result_of(deep_gemm.fp8_gemm_nt, a=a, out=out).shape == (0, N)
    grouped = deep_gemm.m_grouped_fp8_gemm_nt_contiguous
    assert result_of(grouped, a=a, out=out, m_indices=np.int32([])).shape == (0, N)


@pytest.mark.host
@pytest.mark.parametrize(
    "codes, sizes, message",
    [
        (np.full((128, 32), 6, np.uint8), (1, 128, 128), "sparse_idx must hold codes from 0 to 5"),
        (np.zeros((128, 32), np.int32), (1, 128, 128), "sparse_idx must be uint8"),
        (np.zeros((128, 32), np.uint8), (2, 128, 128), "sparse_idx must hold [2, 1, 1, 128, 32]"),
        (np.zeros((128, 32), np.uint8), (2, 64, 128), "M must be a positive multiple of 128"),
        (np.zeros((0, 32), np.uint8), (0, 128, 128), "batch must be a positive"),
    ],
)
def test_the_index_conversion_refuses(codes, sizes, message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        fastdeploy.wfp8afp8_gemm_sparse_idx_convert(upload(codes), *sizes)


def test_sglangs_quantizer_takes_empty_slices():
    buffers = arguments_of(sglang.sgl_per_token_quant_fp8)
    sglang.sgl_per_token_quant_fp8(*(buffer[:0] for buffer in buffers.values()))
    assert not download(buffers["output_q"]).astype(FP32).any()


@pytest.mark.host
def test_the_modules_are_reached_from_the_package():
    script = "import paddle_qgemm as pq; print(pq.compat.sglang.fp8_scaled_mm.__name__)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "fp8_scaled_mm\n"
