"""The operators called directly, as a saved model calls them: with no Python check in front."""

import numpy as np
import paddle
import pytest

from paddle_qgemm.operators import native as _native
from support.numbers import BF16, FP8, bits, misshapen
from support.tensors import download, upload

E, ROWS, N, K = 2, 6, 256, 384
INPUTS = ("x", "x_scale", "w", "w_meta", "w_scale", "groups", "span_sizes", "bias")
FP8_CALL = {
    "x": np.ones((ROWS, K), FP8),
    "x_scale": np.ones(ROWS, np.float32),
    "w": np.ones((E, N, K), FP8),
    "w_meta": None,
    "w_scale": np.ones((E, N), np.float32),
    "groups": np.array([0, 2, ROWS], np.int32),
    "span_sizes": None,
    "bias": np.zeros((E, N), np.float32),
    "format": "fp8",
    "grouping": "offsets",
    "n": N,
    "k": K,
    "out_dtype": "bfloat16",
    "x_scale_axes": "r",
    "x_scale_rows": 1,
    "w_scale_axes": "er",
    "promote": 0,
    "batch_invariant": 0,
    "expected_rows": 0,
}
# Each makes every weight 1; half of the sparse ones are pruned and the rest doubled.
WEIGHTS = {
    "fp8": {},
    "block_fp8": {"w_scale": np.ones((E, 2, 3), np.float32), "w_scale_axes": "erk"},
    "sparse_fp8": {
        "w": np.full((E, N, K // 2), 2, FP8),
        "w_meta": np.full((E, N, K // 32), 0x44444444, np.int32),
    },
    "w4a8": {
        "w": np.full((E, 2, 3, 8192), 0x22, np.uint8),
        "w_scale": np.ones((E, 2, 3, 128), BF16),
    },
    "mxfp4": {"w": np.tile(np.repeat(np.uint8([0x22, 0x88]), [8192, 256]), (E, 2, 3, 1))},
    "w4a8_sglang": {
        "w": np.full((E, N, K // 2), 0x11, np.int8),
        "w_scale": np.ones((E, 3, N), BF16),
    },
    "w4a16_g64": {
        "x": np.ones((ROWS, K), BF16),
        "w": np.tile(np.repeat(np.uint8([0x44, 0x33]), [8192, 128]), (E, 2, 3, 1)),
        "w_scale": np.ones((E, 2, 3, 256), np.float16),
    },
    "w8a16": {
        "x": np.ones((ROWS, K), np.float16),
        "w": np.tile(np.repeat(np.uint8([200, 199]), [16384, 128]), (E, 2, 3, 1)),
        "w_scale": np.ones((E, 2, 3, 128), np.float32),
    },
    "nvfp4": {
        "x": np.ones((ROWS, K), BF16),
        "w": np.tile(np.repeat(np.uint16([0o2222, 0x3838]), [4096, 512]).view("u1"), (E, 2, 3, 1)),
    },
}
GROUPS = {
    "offsets": {},
    "masked": {"groups": np.array([3, 3], np.int32)},
    "spans": {
        "groups": np.array([0, 2], np.int32),
        "span_sizes": np.array([[N, 2, K], [N, 4, K]], np.int32),
    },
    "row_index": {"groups": np.array([0, 0, 1, 1, 1, 1], np.int32)},
}


@pytest.fixture(autouse=True)
def _operators():
    _native.load()


def named(call):
    return " ".join(f"{key}={value}" for key, value in call.items() if key not in INPUTS)


def positional(call):
    """As release 0.1.0 wrote them."""
    return " ".join(str(value) for key, value in call.items() if key not in INPUTS)


def matmul(call, out=None, options=named):
    inputs = [call[name] for name in INPUTS]
    values = [upload(each) if isinstance(each, np.ndarray) else each for each in inputs]
    values.append(options if isinstance(options, str) else options(call))
    if out is None:
        return download(_native.run("qgemm_matmul", *values)[0])
    values.insert(len(INPUTS), upload(out))
    return download(_native.run("qgemm_matmul_out", *values)[0])


@pytest.mark.parametrize("grouping", GROUPS)
@pytest.mark.parametrize("format", WEIGHTS)
def test_every_tensor_is_needed_whole_and_in_its_dtype(format, grouping):
    call = FP8_CALL | WEIGHTS[format] | GROUPS[grouping] | {"format": format, "grouping": grouping}
    assert (matmul(call) == K).all()
    for name in (name for name in INPUTS if call[name] is not None):
        for wrong in misshapen(call[name]):
            with pytest.raises(ValueError, match=r"\) .*must"):
                matmul(call | {name: wrong})
        with pytest.raises(TypeError, match="got float64"):
            matmul(call | {name: call[name].astype(np.float64)})
        if name not in ("x_scale", "bias"):
            with pytest.raises((TypeError, ValueError), match=r"needs|got None"):
                matmul(call | {name: None})


@pytest.mark.parametrize(
    "change, message",
    [
        ({"format": "int8"}, "format must be sparse_fp8 or .*, got 'int8'"),
        ({"grouping": "any"}, "grouping must be dense or .*, got 'any'"),
        ({"grouping": "dense"}, "a weight of 2 experts needs offsets"),
        ({"out_dtype": "float32"}, "out_dtype must be bfloat16 or float16, got 'float32'"),
        ({"n": -1}, "N must be from 0 to 1048576, got -1"),
        ({"n": N + 1}, r"w must have shape \[257, 384\]"),
        ({"k": 0}, "K must be from 1 to 1048576, got 0"),
        ({"k": 2**20 + 1}, "K must be from 1 to 1048576"),
        ({"w": np.ones((0, N, K), FP8)}, "experts must be from 1 to 65536, got 0"),
        ({"x": np.ones((), FP8)}, "x must have at least one axis"),
        ({"x_scale_rows": 0}, "x_scale_rows must be 1"),
        ({"x_scale_rows": 128}, "x_scale_rows must be 1"),
        ({"x_scale_axes": "rr"}, "x_scale's axes must be distinct letters"),
        ({"x_scale_axes": "m"}, "x_scale's axes must be distinct letters"),
        ({"x_scale_axes": "rk"}, "x_scale must have 2 axes"),
        ({"x_scale_axes": ""}, "x_scale must hold 1 values"),
        ({"x_scale": np.ones(0, np.float32)}, "x_scale must cover 6 rows, got 0"),
        ({"bias": np.ones(0, np.float32)}, r"bias must have shape \[256\] or"),
        ({"n": 2**32 + N}, "n must be a 32-bit integer"),
        ({"max_sms": -1}, "max_sms must be from 0"),
        ({"a_later_option": 1}, "the key 'a_later_option', which this version .* does not know"),
    ],
)
def test_a_bad_matmul_is_refused_by_name(change, message):
    with pytest.raises(ValueError, match=message):
        matmul(FP8_CALL | change)


@pytest.mark.parametrize("format", WEIGHTS)
def test_options_may_be_positional_with_empty_words(format):
    call = FP8_CALL | WEIGHTS[format] | {"format": format, "out_dtype": "float16"}
    call |= {"x_scale": np.full(1, 2, np.float32), "x_scale_axes": ""}
    out = matmul(call, options=positional)
    assert out.dtype == np.float16
    assert (out == 2 * K).all()


def test_named_options_have_defaults_and_any_order():
    one_expert = {name: FP8_CALL[name][0] for name in ("w", "bias")}
    call = FP8_CALL | one_expert | {"x_scale": None, "w_scale": np.full(1, 2, np.float32)}
    out = matmul(call, options=f"k={K} n={N} format=fp8")
    assert out.dtype == BF16
    assert (out == 2 * K).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (named(FP8_CALL) + " n=256", "options has the key 'n' twice"),
        (named(FP8_CALL) + " promote", "options must be key=value words, got 'promote'"),
        (named(FP8_CALL) + " =1", "options has the key ''"),
        ("format=fp8 n=256", "options needs the key 'k'"),
        ("format=fp8 n=256 k=", "k must be a 32-bit integer, got ''"),
        (positional(FP8_CALL) + " 1", "options has more words"),
        (positional(FP8_CALL)[:-2], "expected_rows must be a 32-bit integer, got ''"),
        ("", "n must be a 32-bit integer"),
    ],
    ids=range(8),
)
def test_bad_options_are_refused_by_key(options, message):
    with pytest.raises(ValueError, match=message):
        matmul(FP8_CALL, options=options)


def test_out_must_fit():
    assert (matmul(FP8_CALL, np.zeros((ROWS, N), BF16)) == K).all()
    for shape in [(ROWS - 1, N), (ROWS, N - 1), (N, ROWS), (0, N)]:
        with pytest.raises(ValueError, match="out must have 6 rows of N = 256"):
            matmul(FP8_CALL, np.zeros(shape, BF16))
    with pytest.raises(TypeError, match="out must be bfloat16, got float16"):
        matmul(FP8_CALL, np.zeros((ROWS, N), np.float16))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["x", "x_scale", "w", "w_scale", "groups", "bias"])
def test_one_tensor_left_on_the_cpu_is_refused(name):
    with pytest.raises(ValueError, match="must be on the same device as x"):
        matmul(FP8_CALL | {name: upload(FP8_CALL[name])._copy_to(paddle.CPUPlace(), True)})


@pytest.mark.cpu
def test_spans_that_overlap_are_refused():
    call = FP8_CALL | GROUPS["spans"] | {"grouping": "spans", "groups": np.array([1, 2], np.int32)}
    with pytest.raises(ValueError, match="row 2 got 0 and 1"):
        matmul(call)


@pytest.mark.parametrize("dtype", [BF16, np.dtype(np.float16)])
def test_the_output_rounds_to_nearest_even_over_its_whole_range(dtype):
    with np.errstate(invalid="ignore", over="ignore"):
        exact = np.arange(1, 0x7FFF, dtype=np.uint16).view(dtype).astype(np.float32)
        exact = exact[np.isfinite(exact) & (exact > 1e-37)]
        ties = exact + np.diff(exact, append=2.0 * float(exact[-1]) - float(exact[-2])) / 2
        ties = ties.astype(np.float32)
        bias = np.concatenate([exact, -ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
        expected = bias.astype(dtype)
    call = FP8_CALL | {
        "x": np.zeros((1, 16), FP8),
        "x_scale": None,
        "w": np.zeros((bias.size, 16), FP8),
        "w_scale": np.ones(1, np.float32),
        "w_scale_axes": "",
        "bias": bias,
        "grouping": "dense",
        "n": bias.size,
        "k": 16,
        "out_dtype": dtype.name,
    }
    np.testing.assert_array_equal(bits(matmul(call)[0]), bits(expected))


QUANTIZE_CALL = {
    "x": np.ones((E, 3, K), BF16),
    "counts": np.array([3, 1], np.int32),
    "q": np.zeros((E, 3, K), FP8),
    "scale": np.zeros((E, 3, 3), np.float32),
}


def quantize_out(call, granularity="block"):
    tensors = map(upload, call.values())
    return _native.run("qgemm_quantize_out", *tensors, granularity, False, False)


@pytest.mark.parametrize("name", QUANTIZE_CALL)
def test_every_tensor_of_the_quantizer_must_fit(name):
    assert (download(quantize_out(QUANTIZE_CALL)[0])[0] == 448).all()
    array = QUANTIZE_CALL[name]
    # A shorter x is fine: q may be wider than K.
    for wrong in list(misshapen(array))[: 2 if name == "x" else None]:
        with pytest.raises(ValueError, match=r"\) .*must"):
            quantize_out(QUANTIZE_CALL | {name: wrong})
    with pytest.raises(TypeError, match=f"{name} must be .*, got float64"):
        quantize_out(QUANTIZE_CALL | {name: array.astype(np.float64)})


def test_a_static_scale_goes_with_its_granularity():
    x, scale = upload(QUANTIZE_CALL["x"]), upload(np.ones(1, np.float32))
    for given, granularity in [(None, "static"), (scale, "token")]:
        with pytest.raises(ValueError, match="static_scale goes with granularity 'static'"):
            _native.run("qgemm_quantize", x, given, None, granularity, False, False)
