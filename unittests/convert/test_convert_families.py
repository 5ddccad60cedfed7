"""For the layouts of real families, what is packed equals the source, whole and on two ranks."""

import numpy as np
import pytest
from checkpoints import assert_same_weights, convert, read, reassemble, rounded, write_source
from families import FAMILIES, build

from paddle_qgemm.storage.shards import Shard

pytestmark = pytest.mark.host


@pytest.mark.parametrize("format", ["fp8", "block_fp8"])
@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
def test_a_family(tmp_path, rng, family, format):
    model = build(family, rng)
    source = write_source(tmp_path / "source", model.tensors, model.config, 2, model.writer)
    expected = {name: rounded(weight, format) for name, weight in model.packed.items()}

    report = convert(source, tmp_path / "whole", "--format", format)
    weights, entries, copies = read(tmp_path / "whole")
    assert_same_weights(weights, expected)
    assert report["layout"] == model.layout
    used = [name for entry in entries.values() for name in entry.sources]
    assert sorted([*used, *copies]) == sorted(model.tensors)
    for name, copy in copies.items():
        np.testing.assert_array_equal(copy, model.tensors[name], name, strict=True)

    convert(source, tmp_path / "cut", "--format", format, "--tensor-parallel", 2)
    assert_same_weights(reassemble(tmp_path / "cut", 2), expected)
    for name, entry in read(tmp_path / "cut", 1)[1].items():
        whole = Shard.whole(expected[name].shape)
        wanted = model.second_rank.get(name, (whole.rows, whole.columns))
        assert (entry.shard.rows, entry.shard.columns) == wanted, name
