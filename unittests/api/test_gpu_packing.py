"""A GPU tensor is packed by the kernels, to NumPy's bytes and with NumPy's errors."""

import itertools
import platform

import numpy as np
import paddle
import pytest

import paddle_qgemm as pq
from paddle_qgemm import formats
from paddle_qgemm.formats import e2m1, w4a8
from paddle_qgemm.operators import devices, native
from support import c_packing
from support.accuracy import assert_same_bits
from support.driver import Gpu
from support.numbers import BF16, FP8, FP16, FP32, random_scales, random_values
from support.tensors import current_place, download, left_part, shifted, upload

gpu = pytest.mark.gpu
each_format = pytest.mark.parametrize("format", formats.NAMES)
# FP4 values come two in a byte, and have tests of their own.
each_bytewise_format = pytest.mark.parametrize(
    "format", [f.name for f in formats.ALL if f.value_type != "e2m1"]
)

SHAPES = [(1, 1), (3, 5), (128, 128), (70, 200), (257, 131), (3, 130, 270), (2, 9, 1040)]
DTYPES = [BF16, FP16, FP32, np.dtype(np.float64)]


def transposed(array):
    axes = [*range(array.ndim - 2), array.ndim - 1, array.ndim - 2]
    return upload(array.transpose(axes)).transpose(axes)


def pruning(format):
    return {"prune": "magnitude"} if formats.get(format).sparse else {}


@pytest.fixture
def launches(monkeypatch):
    """Whether each call of the operator packed, so that NumPy is not compared with itself."""
    calls, run = [], native.run

    def counted(name, *arguments):
        results = run(name, *arguments)
        if name == "qgemm_pack":
            calls.append(not download(results[-1]).any())
        return results

    monkeypatch.setattr(native, "run", counted)
    return calls


@pytest.fixture
def packs_alike(launches):
    def compare(pack, array, *arguments, place=upload, device_options=None, fits=True, **options):
        expected = pack(array, *arguments, **options)
        launches.clear()
        packed = pack(place(array), *arguments, **options | (device_options or {}))
        assert launches == [fits]
        assert (packed.format, packed.shape) == (expected.format, expected.shape)
        for key, tensor in expected.tensors.items():
            assert packed.tensors[key].place == current_place()
            assert_same_bits(download(packed.tensors[key]), download(tensor), f"{packed} {key}")

    return compare


def fails_alike(pack, array, *arguments, **options):
    with pytest.raises((ValueError, TypeError)) as expected:
        pack(array, *arguments, **options)
    on_device = {k: upload(v) if isinstance(v, np.ndarray) else v for k, v in options.items()}
    with pytest.raises(expected.type) as raised:
        pack(upload(array), *arguments, **on_device)
    assert str(raised.value) == str(expected.value)


@gpu
@each_format
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_any_shape_and_dtype(rng, packs_alike, format, dtype):
    for shape in SHAPES:
        weight = rng.standard_normal(shape).astype(dtype)
        packs_alike(pq.pack_weight, weight, format, **pruning(format))


@gpu
@each_format
@pytest.mark.parametrize("place", [transposed, left_part, shifted])
def test_views(rng, packs_alike, format, place):
    for shape, dtype in [((70, 200), BF16), ((2, 130, 131), np.float64)]:
        weight = rng.standard_normal(shape).astype(dtype)
        packs_alike(pq.pack_weight, weight, format, place=place, **pruning(format))


@gpu
@each_format
def test_ties_zeros_and_extremes(rng, packs_alike, format):
    shape = (128, 256)
    powers = np.exp2(np.linspace(-149, 124, shape[0]))[:, None]
    codes = np.sort(np.arange(0x7F, dtype=np.uint8).view(FP8).astype(FP32))
    halfway = rng.choice((codes[1:] + codes[:-1]) / 2, shape) * rng.choice([-1, 1], shape)
    halfway[:, ::128] = 448
    bands = [
        rng.integers(-2, 3, shape),  # equal magnitudes in a quad, and at both ends of a group
        rng.integers(-16, 15, shape) / 2,  # halfway between int4 values
        halfway,
        rng.integers(-28, 29, shape) / 4,  # halfway between e2m1 values, and where a scale doubles
        rng.standard_normal(shape) * np.exp2(rng.integers(-20, 0, (128, 8))).repeat(32, axis=1),
        rng.choice([0.0, -0.0], shape),
        rng.standard_normal(shape) * powers,
        rng.standard_normal(shape) * 1e-41,
        rng.standard_normal(shape) * np.exp2(rng.integers(-24, 0, shape)),  # many round to zero
        rng.choice([-1, 0.3, 1], shape) * np.finfo(FP32).max,
    ]
    packs_alike(pq.pack_weight, np.concatenate(bands).astype(FP32), format, **pruning(format))


def groups_on_a_knife_edge(rng):
    """Shuffles of groups in which two candidates have the same error, up to how it is summed."""
    low, high = rng.standard_normal((2, 32, 128), FP32)
    low[:, 0] = high[:, 0] = 5  # so all along the way between them, the candidates are the same
    for _ in range(30):
        middle = (low + high) / 2
        same = (w4a8.choose_scales(middle) == w4a8.choose_scales(low))[:, None]
        low, high = np.where(same, middle, low), np.where(same, high, middle)
    return rng.permuted(low[:, None].repeat(16, axis=1), axis=-1)


@gpu
@pytest.mark.skipif(platform.machine() != "x86_64", reason="NumPy adds in another order")
def test_int4_scales_that_hang_on_the_order_of_a_sum(rng, packs_alike):
    groups = groups_on_a_knife_edge(rng)
    scales = w4a8.choose_scales(groups)
    assert np.count_nonzero(np.ptp(scales, axis=1)) > 4, "the order decides nothing here"
    packs_alike(pq.pack_weight, groups.reshape(len(groups), -1), "w4a8")


@pytest.mark.host
@pytest.mark.skipif(platform.machine() != "x86_64", reason="NumPy adds in another order")
def test_numpy_adds_squares_in_the_order_that_the_kernel_copies(rng):
    steps = rng.random((3, 500, 128), FP32)
    sums = np.zeros((3, 500, 4), FP32)
    for i in range(32):
        sums += np.square(steps.reshape(3, 500, 32, 4)[:, :, i ^ 3])
    a, b, c, d = np.moveaxis(sums, -1, 0)
    assert_same_bits(np.einsum("...k,...k->...", steps, steps), (a + b) + (c + d))


def two_of_four(rng, shape):
    """Every pattern that keeps at most two."""
    patterns = np.array([p for p in itertools.product([False, True], repeat=4) if sum(p) <= 2])
    quads = rng.choice(patterns, (*shape[:-1], -(-shape[-1] // 4)))
    return quads.reshape(*shape[:-1], -1)[..., : shape[-1]]


@gpu
def test_a_weight_that_is_sparse_already(rng, packs_alike):
    for shape in SHAPES:
        weight = rng.standard_normal(shape, FP32) * two_of_four(rng, shape)  # with -0.0
        packs_alike(pq.pack_weight, weight, "sparse_fp8")


@gpu
@pytest.mark.parametrize("place", [upload, transposed])
@pytest.mark.parametrize(
    "given",
    [upload, transposed, np.asarray, lambda mask: upload(mask.astype(FP32))],
    ids=["tensor", "transposed", "array", "floats"],
)
def test_masks(rng, packs_alike, place, given):
    weight, mask = rng.standard_normal((2, 70, 203)).astype(BF16), two_of_four(rng, (2, 70, 203))
    options = {"place": place, "mask": mask, "device_options": {"mask": given(mask)}}
    packs_alike(pq.pack_weight, weight, "sparse_fp8", **options)


def quantized(rng, format, shape):
    traits = formats.get(format)
    values = random_values(rng, "int4" if traits.value_type == "int4" else "normal", shape)
    if traits.value_type == "int8":
        values = rng.integers(-128, 128, shape, np.int8)
    if traits.sparse:
        values = (values.astype(FP32) * two_of_four(rng, shape)).astype(FP8)
    return values, random_scales(rng, traits.scale_shape(shape))


@gpu
@each_bytewise_format
@pytest.mark.parametrize("scale_dtype", [FP32, BF16, FP16], ids=str)
def test_quantized_values(rng, packs_alike, format, scale_dtype):
    ragged = [(shape, upload) for shape in SHAPES if shape[-1] % 16]  # others may be shared
    for shape, place in [*ragged, ((2, 128, 256), transposed)]:
        values, scales = quantized(rng, format, shape)
        options = {"place": place}
        if formats.get(format).zero_points:
            options["zero_points"] = quantized(rng, format, scales.shape)[0]
        packs_alike(pq.pack_quantized, values, scales.astype(scale_dtype), format, **options)


@gpu
@pytest.mark.parametrize("place", [upload, transposed])
def test_nvfp4_as_checkpoints_hold_it(rng, packs_alike, place):
    for shape in SHAPES:
        pairs = rng.integers(0, 256, shape, np.uint8)
        scales = random_values(rng, "normal", (*shape[:-1], -(-shape[-1] // 8)))  # of either sign
        options = {"place": place, "global_scale": random_scales(rng, shape[:-1])}
        packs_alike(pq.pack_quantized, pairs, scales, "nvfp4", **options)
    for bad in 1.01, 512, np.nan, np.inf:
        spoilt = scales.astype(FP32)
        spoilt[-1, -1, -1] = bad
        fails_alike(pq.pack_quantized, pairs, spoilt, "nvfp4", global_scale=1.0)


@gpu
@each_format
def test_float16_from_its_subnormals_to_its_largest(rng, packs_alike, format):
    weight = rng.uniform(-1, 1, (200, 256)) * np.geomspace(2**-25, 65504, 200)[:, None]
    packs_alike(pq.pack_weight, weight.astype(FP16), format, **pruning(format))


@gpu
@each_format
def test_refused_weights(format):
    sparse = np.ones((2, 130, 133), FP32) * (np.arange(133) % 4 == 0)
    positions = [(0, 0, 0), (1, 129, 132), (1, 7, 130)]
    for bad, dtype, position in zip(
        [np.nan, -np.inf, 1e39], [BF16, FP16, float], positions, strict=True
    ):
        weight = sparse.astype(dtype)
        weight[position] = bad
        fails_alike(pq.pack_weight, weight, format)
        fails_alike(pq.pack_weight, weight, format, **pruning(format))
    for weight in sparse.astype(np.int32), sparse.astype(FP8), sparse[0, 0], sparse[None]:
        fails_alike(pq.pack_weight, weight, format)


@gpu
def test_refused_sparsity():
    ones = np.ones((2, 130, 135), FP32)
    good = ones * (np.arange(135) % 2) > 0
    crowded, dropped_nan = good.copy(), ones.copy()
    crowded[1, 129, 132:], dropped_nan[1, 5, 0] = True, np.nan
    fails_alike(pq.pack_weight, ones * crowded, "sparse_fp8")
    fails_alike(pq.pack_weight, ones * crowded * FP32.type(1e-44), "sparse_fp8")
    fails_alike(pq.pack_weight, dropped_nan, "sparse_fp8")  # the earlier of two faults
    fails_alike(pq.pack_weight, dropped_nan, "sparse_fp8", mask=good)
    for mask in crowded, good[0], ones / 2:
        fails_alike(pq.pack_weight, ones * good, "sparse_fp8", mask=mask)
    fails_alike(pq.pack_weight, ones, "sparse_fp8", prune="wanda")
    fails_alike(pq.pack_weight, ones, "sparse_fp8", prune="magnitude", mask=good)


@gpu
@each_bytewise_format
def test_refused_values(rng, format):
    values, scales = quantized(rng, format, (2, 130, 135))
    wrong = {"int4": (8, -9, 127, -128), "int8": (), "e4m3": (np.nan, -np.nan)}
    for bad in wrong[formats.get(format).value_type]:
        spoilt = values.copy()
        spoilt[1, 129, 134] = bad
        fails_alike(pq.pack_quantized, spoilt, scales, format)
    fails_alike(pq.pack_quantized, values, scales[:, :0], format)
    fails_alike(pq.pack_quantized, values.astype(FP32), scales, format)
    if formats.get(format).sparse:
        values[1, 129, 132:] = 1
        fails_alike(pq.pack_quantized, values, scales, format)


def microscaled(rng, *shape):
    """Pairs of values and their exponents, with groups of zeros and of NaN at any exponent."""
    *rows, width = shape
    exponents = rng.integers(0, 15, (*rows, -(-width // 16))) + rng.integers(0, 240, (*rows, 1))
    kinds = rng.integers(0, 20, exponents.shape)
    exponents = np.select([kinds == 0, kinds == 1], [254, 255], exponents).astype(np.uint8)
    kept_bits = np.where(kinds == 0, 0x88, 0xFF).repeat(16, axis=-1)[..., :width]
    return (rng.integers(0, 256, shape) & kept_bits).astype(np.uint8), exponents


@gpu
@pytest.mark.parametrize("place", [upload, transposed])
def test_mxfp4_as_checkpoints_hold_it(rng, packs_alike, monkeypatch, place):
    def pack(pairs, scales):
        with monkeypatch.context() as patch:
            if isinstance(pairs, paddle.Tensor):  # NumPy would step in if the kernels refused
                patch.delattr(e2m1, "from_nibbles")
            return pq.pack_quantized(pairs, scales, "mxfp4")

    for shape in SHAPES:
        pairs, exponents = microscaled(rng, *shape)
        packs_alike(pack, pairs, exponents, place=place)
        factors = rng.choice(FP32.type([0, 1, 2, 4]), exponents.shape)
        packs_alike(pack, pairs, factors * random_scales(rng, (*shape[:-1], 1)), place=place)
    pairs, exponents = microscaled(rng, 2, 130, 48)
    packs_alike(pack, pairs.reshape(2, 130, 3, 16), exponents)


@gpu
def test_mxfp4_that_is_rounded_or_refused(packs_alike):
    pairs, scales = np.full((2, 130, 72), 0x77, np.uint8), np.ones((2, 130, 5), FP32)
    for bad in 3, -1, np.inf:
        scales[1, 129, 4] = bad
        fails_alike(pq.pack_quantized, pairs, scales, "mxfp4")
    fails_alike(pq.pack_quantized, pairs, scales[..., :4], "mxfp4")
    fails_alike(pq.pack_quantized, pairs.astype(FP32), scales, "mxfp4")
    scales[1, 129, 4] = 2**-15
    with pytest.warns(UserWarning, match="1 of 1300 groups") as warnings:
        packs_alike(pq.pack_quantized, pairs, scales, "mxfp4", fits=False)
    assert len(warnings) == 2


@gpu
def test_a_parameter_under_amp(rng, packs_alike):
    def parameter(array):
        tensor = upload(array.T)
        tensor.stop_gradient = False
        with paddle.amp.auto_cast(False):
            return tensor.T

    with paddle.amp.auto_cast(level="O2", dtype="float16", use_promote=False):
        packs_alike(pq.pack_weight, rng.standard_normal((24, 40), FP32), "fp8", place=parameter)


@gpu
def test_the_result_is_on_the_current_device(rng, device):
    array = rng.standard_normal((24, 40), FP32)
    weight = upload(array)
    paddle.set_device("cpu")
    try:
        packed, expected = pq.pack_weight(weight, "fp8"), pq.pack_weight(array, "fp8")
    finally:
        paddle.set_device(device)
    assert all(tensor.place.is_cpu_place() for tensor in packed.tensors.values())
    assert_same_bits(packed.dequantize(), expected.dequantize())


@gpu
def test_numpy_packs_where_the_kernels_do_not_run(rng, monkeypatch, launches):
    monkeypatch.setattr(devices, "obstacle", lambda place: "no Hopper")
    array = rng.standard_normal((24, 40), FP32)
    packed = pq.pack_weight(upload(array), "fp8")
    assert not launches
    assert_same_bits(packed.dequantize(), pq.pack_weight(array, "fp8").dequantize())


@gpu
@each_format
def test_the_c_interface_stays_inside_its_arrays(rng, format):
    memory = Gpu()
    try:
        for shape, is_transposed in [((2, 131, 133), False), ((1, 7, 257), True)]:
            weight = rng.standard_normal(shape).astype(BF16)
            c_packing.run_and_check(memory, weight, format, transposed=is_transposed, prune=True)
    finally:
        memory.close()


ONES = np.ones((4, 32), FP32)


@pytest.mark.parametrize(
    "weight, scales, mask, attributes, error, message",
    [
        (ONES[0], None, None, ("fp8",), ValueError, "weight must have two or three axes"),
        (ONES, None, None, ("int8",), ValueError, "format must be sparse_fp8 or"),
        (ONES, None, None, ("w4a8_sglang",), ValueError, "format must be one that pack_weight"),
        (ONES.astype(FP8), None, None, ("fp8",), TypeError, "weight must be bfloat16"),
        (ONES, ONES[:, 0], None, ("fp8",), TypeError, "weight must be float8_e4m3fn"),
        (ONES.astype(FP8), ONES[0], None, ("fp8",), ValueError, "scales must hold 4 values"),
        (ONES, None, ONES, ("sparse_fp8",), TypeError, "mask must be bool"),
        (ONES, None, ONES.T > 0, ("sparse_fp8",), ValueError, "mask must have the weight's shape"),
        (ONES, None, None, ("fp8", False, False, False, "bfloat16"), ValueError, "has no bfloat16"),
        (ONES.astype("i1"), ONES[:, 0], None, ("w4a16",), ValueError, "zeros_or_global_scales go"),
    ],
)
def test_the_operator_refuses(weight, scales, mask, attributes, error, message):
    attributes += (False, False, False, "float32")[len(attributes) - 1 :]
    with pytest.raises(error, match=message):
        native.run("qgemm_pack", *map(upload, (weight, scales, None, mask)), *attributes)


@pytest.mark.cpu
def test_the_operator_leaves_the_cpu_to_numpy():
    with pytest.raises(ValueError, match="weight must be on a GPU"):
        native.run(
            "qgemm_pack", upload(ONES), None, None, None, "fp8", False, False, False, "float32"
        )
