"""For the layouts of real families, what is packed equals the source, whole and on two ranks."""

import numpy as np
import pytest
from checkpoints import assert_same_weights, convert, read, reassemble, rounded, write_source
from families import FAMILIES, build, deepseek_v32, ernie4_5_moe_vl, naming_floats

from paddle_qgemm.storage.shards import Shard

pytestmark = pytest.mark.host


@pytest.mark.parametrize("format", ["fp8", "block_fp8"])
@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
def test_a_family(tmp_path, rng, family, format):
    model = build(family, rng)
    source = write_source(tmp_path / "source", model.tensors, model.config, 2, model.writer)
    expected = {name: rounded(weight, format) for name, weight in model.packed.items()}
    options = "--format", format, *naming_floats(expected, format)

    report = convert(source, tmp_path / "whole", *options)
    weights, entries, copies = read(tmp_path / "whole")
    assert_same_weights(weights, expected)
    assert report["layout"] == model.layout
    used = [name for entry in entries.values() for name in entry.sources]
    assert sorted([*used, *copies]) == sorted(model.tensors)
    for name, copy in copies.items():
        np.testing.assert_array_equal(copy, model.tensors[name], name, strict=True)

    convert(source, tmp_path / "cut", *options, "--tensor-parallel", 2)
    assert_same_weights(reassemble(tmp_path / "cut", 2), expected)
    for name, entry in read(tmp_path / "cut", 1)[1].items():
        whole = Shard.whole(expected[name].shape)
        wanted = model.second_rank.get(name, (whole.rows, whole.columns))
        assert (entry.shard.rows, entry.shard.columns) == wanted, name


@pytest.mark.parametrize("family", [deepseek_v32, ernie4_5_moe_vl])
def test_what_engines_run_in_floating_point_is_copied_unless_it_is_named(tmp_path, rng, family):
    model = build(family, rng)
    source = write_source(tmp_path / "source", model.tensors, model.config, 1, model.writer)
    convert(source, tmp_path / "out", "--format", "fp8")
    weights, _, copies = read(tmp_path / "out")
    spared = {name for name in model.packed if naming_floats([name])}
    assert spared and spared <= copies.keys() and weights.keys() == model.packed.keys() - spared
