"""`paddle-qgemm bench FOLDER`, and what the dry runs say of a folder's ranks."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import paddle_qgemm as pq
from paddle_qgemm import formats
from paddle_qgemm.cli.measure import layers, timing
from paddle_qgemm.cli.measure.folder import read_rank
from paddle_qgemm.operators.tensors import to_numpy, to_paddle
from paddle_qgemm.storage.manifest import read_manifest
from support.command import report_of, run

EXPERTS, HIDDEN, INNER = 6, 160, 384
BLOCK, LINEAR = "model.layers.*.mlp.experts", "model.layers.*.self_attn.o_proj"


def write_source(folder, **config):
    shapes = {"self_attn.o_proj": (HIDDEN, 96), "mlp.gate": (EXPERTS, HIDDEN)}
    for expert in range(EXPERTS):
        shapes |= {f"mlp.experts.{expert}.{role}_proj": (INNER, HIDDEN) for role in ("gate", "up")}
        shapes[f"mlp.experts.{expert}.down_proj"] = HIDDEN, INNER
    rng = np.random.default_rng(0)
    tensors = {
        f"model.layers.{layer}.{name}.weight": 0.1 * rng.standard_normal(shape, np.float32)
        for layer in range(2)
        for name, shape in shapes.items()
    }
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    fields = {"hidden_size": HIDDEN, "num_experts_per_tok": 2, "hidden_act": "silu"} | config
    (folder / "config.json").write_text(json.dumps(fields))
    return folder


def converted(tmp_path, *options, format="fp8", **config):
    source = write_source(tmp_path / "source", **config)
    pruning = ("--prune", "magnitude") if formats.get(format).sparse else ()
    report_of(
        "convert", source, tmp_path / "out", "--format", format, "--jobs=1", *pruning, *options
    )
    return tmp_path / "out"


@pytest.mark.parametrize("format", formats.NAMES)
def test_each_kind_of_layer_is_checked_and_timed(tmp_path, device, format):
    report = report_of("bench", converted(tmp_path, format=format), "--tokens=1", "--tokens=70")
    assert report["device"] == device
    assert [(r["name"], r["count"], r["shape"], r["tokens"]) for r in report["results"]] == [
        (name, 2, shape, tokens)
        for name, shape in ((BLOCK, [EXPERTS, HIDDEN, INNER]), (LINEAR, [HIDDEN, 96]))
        for tokens in (1, 70)
    ]
    for result in report["results"]:
        assert result["format"] == format and result["us"] > 0 and result["error"] > 0.001
        assert result["share_of_limit"] is None if device == "cpu" else result["share_of_limit"] > 0
    block, linear = (result["us"] for result in report["results"][1::2])
    assert report["totals"][1]["us"] == pytest.approx(2 * block + 2 * linear)


def test_a_rank_runs_its_own_experts_with_the_models_formula(tmp_path):
    ranks = "--tensor-parallel=2", "--expert-parallel=2"
    config = {"hidden_act": "gelu", "swiglu_limit": 0.5, "torch_dtype": "float16"}
    folder = converted(tmp_path, *ranks, "--layer-format=down_proj=w4a8", **config)
    block = report_of("bench", folder, "--rank=3", "--tokens=5")["results"][0]
    assert (block["format"], block["shape"]) == ("fp8+w4a8", [3, HIDDEN, 128])


@pytest.mark.host
def test_the_table_goes_from_1_to_4096_tokens(tmp_path):
    lines = run("bench", converted(tmp_path, "--include=o_proj")).stdout.splitlines()
    assert lines[3] == f"2 x {LINEAR}: fp8 linear layer of NxK = {HIDDEN}x96"
    assert [int(line.split()[0]) for line in lines[5:12]] == [1, 4, 16, 64, 256, 1024, 4096]


@pytest.mark.host
@pytest.mark.parametrize("kind, name", [(pq.QuantMoE, BLOCK), (pq.QuantLinear, LINEAR)])
def test_a_wrong_result_gets_no_time(tmp_path, monkeypatch, kind, name):
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", lambda *a: to_paddle(to_numpy(forward(*a))[::-1].copy()))
    result = run("bench", converted(tmp_path), "--tokens=3", "--json")
    assert (result.exit_code, result.stdout) == (1, "")
    assert f"wrong result for 3 tokens in {name}" in result.stderr


@pytest.mark.host
def test_a_blocks_calls_take_the_experts_in_turn(tmp_path, monkeypatch, rng):
    monkeypatch.setattr(timing, "on_gpu", lambda: True)
    folder = converted(tmp_path, "--expert-parallel=2")
    block = layers._Mixture(read_rank(folder, read_manifest(folder), 1).layers[0], 2, rng)
    calls, limit_us = block.calls([print], to_paddle(np.zeros((1, HIDDEN), np.float32)))
    assert sorted(np.ravel([to_numpy(call.args[1]) for call in calls])) == list(range(EXPERTS))
    assert limit_us == pytest.approx((3 * HIDDEN * INNER + 4 * HIDDEN) / 3.13e6)


@pytest.mark.host
@pytest.mark.parametrize(
    "ranks, share",
    [
        ("--tensor-parallel=2", 2 / 3 / (1 / 2)),
        ("--tensor-parallel=3", 1),
        ("--expert-parallel=4", 2 / 1.5),
    ],
)
def test_dry_runs_give_the_largest_rank_and_the_cost_of_uneven_shards(tmp_path, ranks, share):
    folder = converted(tmp_path, "--include=experts", ranks)
    files = read_manifest(folder).files
    size = sum((folder / file).stat().st_size for file in files if 0 in files[file])
    planning = "convert", tmp_path / "source", tmp_path / "new", "--format=fp8", "--include=experts"
    for command in ("bench", folder, "--dry-run"), (*planning, ranks, "--dry-run"):
        report = report_of(*command)
        assert report["largest_rank_bytes"] == pytest.approx(size, rel=0.02)
        assert report["uneven_cost"] == pytest.approx(share - 1, abs=1e-5)
        assert "results" not in report
        output = run(*command).output
        assert "Largest rank: " in output and ("uneven shards cost 33%" in output) == (share > 1)


@pytest.mark.host
@pytest.mark.parametrize(
    "config, options, message",
    [
        ({"num_experts_per_tok": None}, [], "pass --top-k"),
        ({}, ["--top-k=7"], "has 6 experts, for a top-k of 7"),
        ({}, ["--rank=1"], "--rank must be from 0 to 0"),
        ({}, ["--format=fp8"], "--format is for shapes"),
        ({}, ["--tokens=1000000"], "at most 131,072"),
        ({}, ["16x16"], "give one folder"),
        ({"hidden_act": "relu2"}, [], "not timed: model.layers.0.mlp.experts and 1 more: its hid"),
    ],
)
def test_bad_input_is_refused(tmp_path, config, options, message):
    result = run("bench", converted(tmp_path, "--include=experts", **config), *options)
    assert result.exit_code == 1 and message in result.stderr
