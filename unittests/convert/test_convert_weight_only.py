"""Folders in the formats for 16-bit activations."""

import numpy as np
import pytest
from checkpoints import (
    assert_same_weights,
    convert,
    moe_model,
    read,
    reassemble,
    refusal,
    write_source,
)

import paddle_qgemm as pq
from paddle_qgemm.convert import slabs
from support.tensors import download

pytestmark = pytest.mark.host


@pytest.mark.parametrize(
    ("first", "second"),
    [("w4a8", "w4a16"), ("w4a16", "w4a16_g32"), ("w4a16", "w8a16"), ("nvfp4", "nvfp4")],
)
def test_a_format_that_holds_a_folder_takes_it_as_it_is(tmp_path, rng, first, second):
    source = write_source(tmp_path / "source", *moe_model(rng, inner=200))
    convert(source, tmp_path / "first", "--format", first)
    convert(tmp_path / "first", tmp_path / "second", "--format", second, "--tensor-parallel", 2)
    assert_same_weights(reassemble(tmp_path / "second", 2), reassemble(tmp_path / "first", 1))
    before, after = (read(tmp_path / name)[1] for name in ("first", "second"))
    for name, entry in after.items():
        assert (entry.format, entry.error) == (second, before[name].error)


@pytest.mark.parametrize(("first", "second"), [("w4a16", "w4a8"), ("w4a16_g32", "w4a16_g64")])
def test_zero_points_and_fine_groups_are_not_lost_unasked(tmp_path, rng, first, second):
    convert(write_source(tmp_path / "s", *moe_model(rng)), tmp_path / "first", "--format", first)
    complaint = refusal("convert", tmp_path / "first", tmp_path / "second", "--format", second)
    assert "--requantize" in complaint


@pytest.mark.parametrize("format", ["w4a16", "w8a16"])
def test_slabs_whose_scales_differ_in_dtype_join_to_pack_weight_s_bytes(
    tmp_path, rng, monkeypatch, format
):
    monkeypatch.setattr(slabs, "SLAB_WEIGHTS", 1)
    weight = rng.standard_normal((300, 160)).astype(np.float16)
    weight[:128] = 0  # the scales of this slab alone are bfloat16 numbers too
    source = write_source(tmp_path / "source", {"fc.weight": weight})
    convert(source, tmp_path / "out", "--format", format, "--layout", "nk")
    loaded, expected = pq.load(tmp_path / "out")["fc.weight"], pq.pack_weight(weight, format)
    assert download(expected.tensors["scale"]).dtype == np.float16
    for key, tensor in expected.tensors.items():
        np.testing.assert_array_equal(download(loaded.tensors[key]), download(tensor), strict=True)
