"""The parallel layers in two real processes, over gloo on the loopback address."""

from dataclasses import replace

import numpy as np
import parallel_rank
import pytest
from safetensors.numpy import save_file

import paddle_qgemm as pq
from paddle_qgemm.convert.plan import Options
from paddle_qgemm.convert.run import convert
from paddle_qgemm.storage.samples import read_samples
from paddle_qgemm.storage.selection import Selection
from support.layer_cases import relative_error, routing
from support.moe_problems import Block
from support.numbers import FP32
from support.problems import FORMATS, WEIGHT_ONLY
from support.ranks import run_two_ranks

pytestmark = [pytest.mark.host, pytest.mark.cpu]

HIDDEN, EXPERTS = 200, 5
SPLITS = ("tensor_parallel", "expert_parallel")

# Each rank rounds its part of a sum to bfloat16, and the sum is rounded again.
ROUNDING_ERROR = 0.005
# Cutting K gives a token a scale on each rank: two independent roundings to FP8, of 0.027 each.
REQUANTIZATION_ERROR = 0.05


def write_source(rng, path):
    """Widths of 2.5 blocks, which two ranks share unevenly, and of 0.75, which leaves one idle."""
    shapes = {"fused.gate_up_proj": (768, HIDDEN), "fused.down_proj": (HIDDEN, 384)}
    for mlp, width in ("wide", 320), ("narrow", 96):
        shapes |= {f"{mlp}.up_proj": (width, HIDDEN), f"{mlp}.down_proj": (HIDDEN, width)}
    tensors = {f"{name}.bias": rng.standard_normal(n, FP32) for name, (n, _) in shapes.items()}
    for name, n in ("gate_up_bias", 640), ("down_bias", HIDDEN):
        tensors[f"moe.{name}"] = rng.standard_normal((EXPERTS, n), FP32)
    for expert in range(EXPERTS):
        for name in "gate", "up", "down":
            shape = (HIDDEN, 320) if name == "down" else (320, HIDDEN)
            shapes[f"moe.experts.{expert}.{name}_proj"] = shape
    for name, shape in shapes.items():
        tensors[f"{name}.weight"] = rng.standard_normal(shape, FP32) / 16
    save_file(tensors, path, {"format": "pt"})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("ranks"), np.random.default_rng(0)
    source = folder / "model.safetensors"
    write_source(rng, source)
    x = rng.standard_normal((23, HIDDEN), FP32)
    np.savez(folder / "inputs.npz", x, *routing(rng, 23, EXPERTS, 2))
    for format in FORMATS:
        options = Selection(format), "magnitude" if format == "sparse_fp8" else None
        convert(source, folder / format, Options(*options))
        for split in SPLITS:
            convert(source, folder / f"{format}_{split}", Options(*options, **{split: 2}))
    run_two_ranks(parallel_rank.__file__, folder)
    return folder


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("format", FORMATS)
def test_two_ranks_agree_with_one_process(folder, format, split):
    expected = parallel_rank.results(folder, format)
    first, second = (np.load(folder / f"{format}_{split}_{rank}.npz") for rank in (0, 1))
    for name in first.keys() & second.keys():
        np.testing.assert_array_equal(first[name], second[name], name)
    ranks = {**first, **second}  # a masked call gives a rank its own experts alone
    assert ranks.keys() == expected.keys()
    np.testing.assert_array_equal(ranks["static_moe"], ranks["moe"])

    summed = {"wide", "moe", "static_moe", "biased_moe", "fp8_moe"}
    if split == "tensor_parallel":
        summed |= {f"masked_{expert}" for expert in range(EXPERTS)}
    for name in expected.keys() - summed:
        np.testing.assert_array_equal(ranks[name], expected[name], name, strict=True)
    same_scales = split == "expert_parallel" or format in ("block_fp8", *WEIGHT_ONLY)
    for name in summed:
        bound = ROUNDING_ERROR if same_scales else REQUANTIZATION_ERROR
        assert relative_error(ranks[name], expected[name]) < bound, name


def test_two_ranks_record_what_one_process_does(folder):
    parallel_rank.record(folder, "fp8")
    for split, call in (SPLITS[0], "routed"), (SPLITS[1], "routed"), (SPLITS[0], "masked"):
        got, wanted = (
            read_samples(folder / f"samples_of_{name}_{call}") for name in (f"fp8_{split}", "fp8")
        )
        assert got.keys() == wanted.keys() >= {"moe"}
        for name, samples in wanted.items():
            assert got[name].origin.shape == samples.origin.shape
            np.testing.assert_array_equal(got[name].origin.probe, samples.origin.probe)
            for key in samples.chunks:
                np.testing.assert_array_equal(got[name].read(key), samples.read(key))
    assert "`masked` cannot be recorded" in (folder / "fp8_expert_parallel_0.txt").read_text()
    assert not (folder / "samples_of_fp8_expert_parallel_masked").exists()


def test_masked_refuses_a_group_that_cuts_both_ways(rng, monkeypatch):
    """Four ranks are stood in for by the answers that they would give."""
    halves = [(e, c) for e in (range(5), range(5, 10)) for c in (range(136), range(136, 272))]
    monkeypatch.setattr("paddle_qgemm.layers.shards.from_every_rank", lambda *_: halves)
    block = Block(rng, "fp8")
    shard = replace(pq.Shard.whole((10, 200, 272)), experts=range(5), columns=range(136))
    block.layer = pq.ParallelQuantMoE(*block.weights, shard)
    with pytest.raises(ValueError, match="cuts the experts or their width, not both"):
        block.masked(*block.masked_inputs())


def test_ranks_that_load_the_same_shard_are_refused(folder):
    for rank in 0, 1:
        assert "group must hold each part" in (folder / f"same_shard_{rank}.txt").read_text()


def test_a_shard_in_the_wrong_place_is_refused(folder):
    checkpoint = pq.load(folder / "fp8_tensor_parallel", rank=0)
    up, down = (
        (checkpoint[name], checkpoint.shards[name])
        for name in ("wide.up_proj.weight", "wide.down_proj.weight")
    )
    with pytest.raises(ValueError, match="use ColumnParallelQuantLinear"):
        pq.RowParallelQuantLinear(*up)
    with pytest.raises(ValueError, match="use RowParallelQuantLinear"):
        pq.ColumnParallelQuantLinear(*down)
    with pytest.raises(ValueError, match="shard must describe a weight of shape"):
        pq.RowParallelQuantLinear(down[0], up[1])
    with pytest.raises(ValueError, match="group must hold each part"):
        pq.RowParallelQuantLinear(*down)
    with pytest.raises(ValueError, match="group must hold all 320 channels"):
        pq.ColumnParallelQuantLinear(*up, gather_output=True)
