"""qgemm_moe called directly, as a saved model calls it: with no Python check in front."""

import numpy as np
import paddle
import pytest

from paddle_qgemm.operators import native
from support.numbers import BF16, FP8, FP32, misshapen
from support.tensors import download, upload

E, TOKENS, H, INNER = 3, 6, 384, 256
WEIGHT_INPUTS = [
    f"{projection}{part}"
    for projection in ("gate_up", "down")
    for part in ("", "_meta", "_scale", "_bias")
]
INPUTS = ("x", "x_scale", "topk_ids", "topk_weights", "counts", *WEIGHT_INPUTS)
FORMATS = ("sparse_fp8", "fp8", "block_fp8", "w4a8", "w4a8_sglang", "mxfp4", "w4a16")

# Tokens of ones make every gate and up 24, and every result 24 * 24 * 16.
ROUTED = {
    "x": np.ones((TOKENS, H), BF16),
    "topk_ids": np.zeros((TOKENS, 4), np.int32),
    "topk_weights": np.full((TOKENS, 4), 0.25, FP32),
}
FORMS = {
    "routed": ROUTED,
    "fp8": ROUTED | {"x": np.ones((TOKENS, H), FP8), "x_scale": np.ones((TOKENS, 3), FP32)},
    "masked": {
        "x": np.ones((E, TOKENS, H), FP8),
        "x_scale": np.ones((E, TOKENS, 3), FP32),
        "counts": np.full(E, TOKENS, np.int32),
    },
}
RESULT = 24 * 24 * 16
MXFP4_ONES = np.repeat(np.uint8([0x22, 0x88]), [8192, 256])
W4A16_ONES = np.repeat(np.uint8([0x44, 0x33]), [8192, 64])


@pytest.fixture(autouse=True)
def _operators():
    native.load()


def sixteenths(name, format, n, k):
    """A weight of 1 / 16 everywhere; half of the sparse one is pruned and the rest doubled."""
    rows, columns = n // 128, k // 128
    data, scale_shape, scale_dtype = {
        "sparse_fp8": (np.full((E, n, k // 2), 2, FP8), (E, n), FP32),
        "fp8": (np.ones((E, n, k), FP8), (E, n), FP32),
        "block_fp8": (np.ones((E, n, k), FP8), (E, rows, columns), FP32),
        "w4a8": (np.full((E, rows, columns, 8192), 0x22, np.uint8), (E, rows, columns, 128), BF16),
        "w4a8_sglang": (np.full((E, n, k // 2), 0x11, np.int8), (E, columns, n), BF16),
        "mxfp4": (np.tile(MXFP4_ONES, (E, rows, columns, 1)), (E, n), FP32),
        "w4a16": (np.tile(W4A16_ONES, (E, rows, columns, 1)), (E, rows, columns, 128), BF16),
    }[format]
    meta = np.full((E, n, k // 32), 0x44444444, np.int32) if format == "sparse_fp8" else None
    return {
        name: data,
        f"{name}_meta": meta,
        f"{name}_scale": np.full(scale_shape, 1 / 16, scale_dtype),
        f"{name}_bias": np.zeros((E, n), FP32),
        f"{name}_format": format,
    }


def call_of(format="fp8", form="routed"):
    weights = sixteenths("gate_up", format, 2 * INNER, H) | sixteenths("down", format, H, INNER)
    return dict.fromkeys(INPUTS) | FORMS[form] | weights | {"hidden": H, "inner": INNER}


def moe(call):
    inputs = (call[name] for name in INPUTS)
    tensors = [upload(each) if isinstance(each, np.ndarray) else each for each in inputs]
    words = (f"{key}={value}" for key, value in call.items() if key not in INPUTS)
    return download(native.run("qgemm_moe", *tensors, " ".join(words))[0])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("format", FORMATS)
def test_every_tensor_is_needed_whole_and_in_its_dtype(format, form):
    call = call_of(format, form)
    assert (moe(call) == RESULT).all()
    for name in (name for name in INPUTS if call[name] is not None):
        for wrong in misshapen(call[name]):
            with pytest.raises(ValueError, match=r"\) .*must"):
                moe(call | {name: wrong})
        with pytest.raises(TypeError, match="got float64"):
            moe(call | {name: call[name].astype(np.float64)})
        if not name.endswith("bias"):
            with pytest.raises((TypeError, ValueError), match=r"needs|got None|must be given"):
                moe(call | {name: None})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"down_format": "int8"}, "down_format must be sparse_fp8 or .*, got 'int8'"),
        ({"hidden": 0}, "H must be from 1 to 1048576, got 0"),
        ({"inner": 2**19 + 1}, "I must be from 1 to 524288"),
        ({"inner": INNER - 1}, r"gate_up must have shape \[510, 384\]"),
        ({"first_expert": -1}, "first_expert must be from 0 to 65536"),
        ({"activation": "relu"}, "activation must be swiglu or .*, got 'relu'"),
        ({"limit": -1}, "limit must be positive and finite"),
        ({"limit": "nan"}, "limit must be positive and finite"),
        ({"limit": "7,5"}, "limit must be a number that float32 can hold, got '7,5'"),
        ({"limit": 1e-60}, "limit must be a number that float32 can hold"),
        ({"limit": ""}, "limit must be a number"),
        ({"max_sms": -1}, "max_sms must be from 0"),
        ({"out_dtype": "int8"}, "out_dtype must be bfloat16 or float16 or float32"),
        ({"top_k": 4}, "options has the key 'top_k', which this version"),
        ({"x": np.ones((), BF16)}, "x must have at least one axis"),
        ({"topk_ids": np.zeros((TOKENS, 0), np.int32)}, "topk_ids must have at least one id"),
        ({"counts": np.zeros(E, np.int32)}, "topk_ids and counts .* give only one"),
        (
            {key: value[:1] for key, value in call_of().items() if key in ("down", "down_scale")}
            | {"down_bias": None},
            "down must have the 3 experts of gate_up, got 1",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_call_is_refused_by_name(change, message):
    with pytest.raises(ValueError, match=message):
        moe(call_of() | change)


def test_a_masked_result_has_16_bits():
    with pytest.raises(ValueError, match="with counts, out_dtype must be bfloat16 or float16"):
        moe(call_of(form="masked") | {"out_dtype": "float32"})


@pytest.mark.parametrize("hint", [-(2**31), -1, 2**31 - 1])
@pytest.mark.parametrize("form", FORMS)
def test_any_hint_is_correct(form, hint):
    assert (
        moe(call_of(form=form) | {"expected_rows": hint, "total_experts": hint}) == RESULT
    ).all()


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["fp8", "masked"])
def test_one_tensor_left_on_the_cpu_is_refused(form):
    call = call_of("sparse_fp8", form)
    for name in (name for name in INPUTS if call[name] is not None):
        with pytest.raises(ValueError, match="must be on the same device as x"):
            moe(call | {name: upload(call[name])._copy_to(paddle.CPUPlace(), True)})
