"""Cutting, padding and joining a quantized weight do the same to the numbers that it stands for."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from paddle_qgemm import formats
from paddle_qgemm.formats import QuantizedWeight
from paddle_qgemm.formats.tiling import pad
from paddle_qgemm.formats.weight import cut_packed
from paddle_qgemm.storage.shards import PADDING, Shard
from support.numbers import FP32

pytestmark = pytest.mark.host

every_format = pytest.mark.parametrize("format", formats.NAMES)


def draw(rng, format, *shape):
    """Its groups lie off centre, so their zero points are not zero."""
    return QuantizedWeight.prune_and_quantize(format, rng.standard_normal(shape, FP32) + 1)


@every_format
@pytest.mark.parametrize("experts", [(), (2,)], ids=["dense", "experts"])
def test_cut_pad_and_join(rng, format, experts):
    weight = draw(rng, format, *experts, 300, 300)
    floats = weight.dequantize()
    part = weight.cut(range(128, 299), range(128, 300))
    assert_array_equal(part.dequantize(), floats[..., 128:299, 128:])
    padded = part.pad(256, 384)
    expected = pad(floats[..., 128:299, 128:], 256, 384)
    assert_array_equal(padded.dequantize(), expected)
    stored = QuantizedWeight.unpack(format, padded.pack(), padded.shape)
    assert_array_equal(stored.dequantize(), expected)
    joined = QuantizedWeight.join([weight.cut(range(128, 256)), weight])
    assert_array_equal(joined.dequantize(), np.concatenate([floats[..., 128:256, :], floats], -2))
    assert not weight.cut(columns=range(300, 300)).pad(300, 128).dequantize().any()


@every_format
def test_experts_keep_their_own_scales(rng, format):
    experts = [draw(rng, format, 5, 40) for _ in range(3)]
    stack = QuantizedWeight.stack(experts)
    assert_array_equal(stack.dequantize(), [expert.dequantize() for expert in experts])
    assert_array_equal(stack[2].dequantize(), experts[2].dequantize())


@every_format
@pytest.mark.parametrize("stop", [256, 300, 200])
def test_a_packed_weight_is_cut_to_the_same_numbers(rng, format, stop):
    weight, channels = draw(rng, format, 300, 300), range(128, stop)
    arrays = cut_packed(weight.format, weight.pack(), weight.shape, channels, channels)
    cut = QuantizedWeight.unpack(format, arrays, (len(channels),) * 2)
    assert_array_equal(cut.dequantize(), weight.dequantize()[128:stop, 128:stop])


@pytest.mark.parametrize(
    ("format", "rows", "columns"),
    [
        ("block_fp8", range(64, 128), None),
        ("block_fp8", range(0, 128, 2), None),
        ("w4a16_g64", None, range(32, 128)),
    ],
)
def test_a_cut_never_parts_weights_from_their_scale(rng, format, rows, columns):
    with pytest.raises(ValueError, match=f"among weights that share a scale in {format}"):
        draw(rng, format, 128, 128).cut(rows, columns)


@every_format
def test_a_format_takes_those_that_it_holds_and_no_other(rng, format):
    takers = {
        "sparse_fp8": {"fp8"},
        "fp8": {"sparse_fp8"},
        "w4a8": {"w4a16", "w4a16_g64", "w4a16_g32", "w8a16"},
        "w4a16": {"w4a16_g64", "w4a16_g32", "w8a16"},
        "w4a16_g64": {"w4a16_g32"},
    }.get(format, set()) | {format}
    weight = draw(rng, format, 2, 3, 300)
    for other in formats.NAMES:
        if other in takers:
            assert_array_equal(weight.to(other).dequantize(), weight.dequantize())
        else:
            with pytest.raises(ValueError, match=f"{other} cannot hold"):
                weight.to(other)


@pytest.mark.parametrize("group", [256, 300])
def test_coarse_groups_are_spread(rng, group):
    values = rng.integers(-128, 128, (4, 300), np.int8)
    scales = rng.standard_normal((4, -(-300 // group))).astype(np.float16)
    zeros = rng.integers(-128, 128, scales.shape, np.int8)
    own = np.arange(300) // group
    assert_array_equal(
        QuantizedWeight.of("w8a16", values, scales, zeros, group=group).dequantize(),
        (values.astype(FP32) - zeros[:, own]) * scales[:, own],
    )


def test_a_shard_finds_its_rows_among_the_padding():
    shard = Shard((600, 256), range(1), (range(256, 300), range(556, 600)), range(256))
    assert (shard.padded_shape(), shard.padded_shape(128)) == ((88, 256), (256, 256))
    assert shard.fits((256, 256))
    assert not shard.fits((128, 256))
    assert (shard.padding(88), shard.padding(256)) == (0, 84)
    zeros = [PADDING] * 84
    assert_array_equal(shard.channels(256), [*range(256, 300), *zeros, *range(556, 600), *zeros])
    assert Shard((600, 256), range(1), (range(0),) * 2, range(256)).padded_shape() == (256, 256)


def test_a_shard_of_down_names_the_gate_and_up_that_it_reads():
    down = Shard((8, 200, 300), range(4, 8), (range(200),), range(256, 300))
    halves = range(256, 300), range(556, 600)
    assert down.matching_gate_up() == Shard((8, 600, 200), range(4, 8), halves, range(200))
