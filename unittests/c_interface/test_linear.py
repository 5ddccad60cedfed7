"""qgemm_linear takes x as it comes, within the workspace that it asks for."""

import numpy as np
import pytest

from support.c_interface import needs_kernels
from support.c_linear import Linear
from support.driver import NoGpu
from support.numbers import BF16, FP16, FP32
from support.problems import FORMATS, FP8_FORMATS, WEIGHT_ONLY

pytestmark = needs_kernels
every_format = pytest.mark.parametrize("format", FORMATS)
every_dtype = pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)


@pytest.mark.gpu
@every_format
@every_dtype
@pytest.mark.parametrize("misalign", [0, 1], ids=["aligned", "unaligned"])
def test_any_shape_is_exact(gpu, rng, format, dtype, misalign):
    for shape in (1, 1, 1), (1, 264, 2312), (19, 131, 77), (17, 72, 132), (300, 136, 272):
        Linear(gpu, rng, format, *shape, dtype, misalign).run_and_check()


@pytest.mark.gpu
@every_format
@pytest.mark.parametrize("member", ["fast_sum", "batch_invariant", "max_sms"])
def test_its_options(gpu, rng, format, member):
    layer = Linear(gpu, rng, format, 70, 520, 1160, **{member: 1})
    layer.run_and_check()
    ctas, _ = max(gpu.grids(layer.enqueue), key=lambda launch: launch[1])  # the GEMM's
    assert (ctas == 1) == (member == "max_sms")


@pytest.mark.gpu
@pytest.mark.parametrize("format", WEIGHT_ONLY)
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_16_bit_rows_take_one_launch(gpu, rng, format, dtype):
    layer = Linear(gpu, rng, format, dtype=dtype)
    layer.run_and_check()
    assert len(gpu.grids(layer.enqueue)) == 1


def workspace_bytes(format, **options):
    """Less the room that it takes to align the arrays in it."""
    layer = Linear(NoGpu(), np.random.default_rng(0), format, 64, 256, **{"k": 512} | options)
    return layer.args.workspace_bytes // 256 * 256


@pytest.mark.host
@pytest.mark.parametrize("format", WEIGHT_ONLY)
def test_16_bit_rows_need_a_workspace_only_if_they_are_unaligned(format):
    assert workspace_bytes(format) == workspace_bytes(format, dtype=FP16) == 0
    assert workspace_bytes(format, misalign=1) == workspace_bytes(format, k=511) == 64 * 512 * 2
    assert workspace_bytes(format, dtype=FP32) == 64 * (512 + 256) * 2


@pytest.mark.host
@pytest.mark.parametrize("format", FP8_FORMATS)
def test_fp8_rows_need_room_for_codes_and_scales(format):
    operand = 64 * (512 + 4 * (4 if format == "block_fp8" else 1))
    assert workspace_bytes(format) == workspace_bytes(format, misalign=1) == operand
    assert workspace_bytes(format, dtype=FP32) == operand + 64 * 256 * 2
