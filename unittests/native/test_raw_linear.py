"""qgemm_linear called directly, as a saved model calls it: with no Python check in front."""

import numpy as np
import paddle
import pytest

from paddle_qgemm.operators import native
from support.numbers import BF16, FP8, FP16, FP32, fp8_integers
from support.problems import FORMATS, Case, draw
from support.tensors import download, upload

ROWS, N, K = 6, 384, 384
INPUTS = ("x", "w", "w_meta", "w_scale", "bias")


def call_of(rng, format="fp8"):
    """The call, and its result before rounding."""
    problem, x = draw(rng, Case(format, n=N, k=K, bias="shared")), fp8_integers(rng, ROWS, K)
    packed = problem.packed()
    inputs = x.astype(BF16), packed["data"], packed.get("meta"), packed["scale"], problem.bias
    call = dict(zip(INPUTS, inputs, strict=True)) | {"format": format, "n": N, "k": K}
    return call, x @ problem.w.dequantize(0, np.arange(N)).T + problem.bias


def linear(call):
    inputs = (call[name] for name in INPUTS)
    tensors = [upload(each) if isinstance(each, np.ndarray) else each for each in inputs]
    words = (f"{key}={value}" for key, value in call.items() if key not in INPUTS)
    return download(native.run("qgemm_linear", *tensors, " ".join(words))[0])


@pytest.mark.parametrize("format", FORMATS)
def test_every_tensor_is_needed_whole_and_in_its_dtype(rng, format):
    call, expected = call_of(rng, format)
    np.testing.assert_array_equal(linear(call), expected.astype(FP32).astype(BF16))
    for name in (name for name in INPUTS if call[name] is not None):
        array = call[name]
        for axis in range(name == "x", array.ndim):
            with pytest.raises(ValueError, match=r"\) .*must"):
                linear(call | {name: np.delete(array, 0, axis)})
        with pytest.raises(TypeError, match=rf"\b{name} must be .*got float64"):
            linear(call | {name: array.astype(np.float64)})
        if name != "bias":
            with pytest.raises((TypeError, ValueError), match=r"needs|got None"):
                linear(call | {name: None})


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"format": "int8"}, ValueError, "format must be sparse_fp8 or .*, got 'int8'"),
        ({"n": -1}, ValueError, "N must be from 0 to 1048576, got -1"),
        ({"k": 0}, ValueError, "K must be from 1 to 1048576, got 0"),
        ({"max_sms": -1}, ValueError, "max_sms must be from 0"),
        ({"out_dtype": "float16"}, ValueError, "the key 'out_dtype', which this version"),
        ({"x": np.ones((), FP16)}, ValueError, "x must have at least one axis"),
        ({"x": np.ones((ROWS, K + 16), FP16)}, ValueError, r"x must have shape \[\.\.\., 384\]"),
        ({"x": np.ones((ROWS, K), FP8)}, TypeError, "x must be bfloat16"),
        (
            {"w": np.ones((2, N, K), FP8), "w_scale": np.ones((2, N), FP32), "bias": None},
            ValueError,
            "w must be one matrix|w_scale must",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_call_is_refused_by_name(rng, change, error, message):
    with pytest.raises(error, match=message):
        linear(call_of(rng)[0] | change)


@pytest.mark.gpu
@pytest.mark.parametrize("name", INPUTS)
def test_one_tensor_left_on_the_cpu_is_refused(rng, name):
    call, _ = call_of(rng, "sparse_fp8")
    with pytest.raises(ValueError, match="must be on the same device as x"):
        linear(call | {name: upload(call[name])._copy_to(paddle.CPUPlace(), True)})
