"""Run by test_new_format.py, on a copy of the package that also has blocked_int8.py."""

import numpy as np
import paddle
import pytest
from safetensors.numpy import save_file
from typer.testing import CliRunner

import paddle_qgemm as pq
from paddle_qgemm.cli.main import app
from paddle_qgemm.formats import blocked_int8
from support.numbers import FP32

NAME = blocked_int8.FORMAT.name


def rounded(weight):
    return blocked_int8.dequantize(*blocked_int8.quantize(weight))


def convert(*arguments):
    line = ["convert", *map(str, arguments), "--format", NAME, "--jobs", "1"]
    result = CliRunner().invoke(app, line, catch_exceptions=False)
    assert result.exit_code == 0, result.output


def test_packing_joining_and_storing(rng, tmp_path):
    floats = rng.standard_normal((2, 64, 200), FP32)
    parts = [pq.pack_weight(each, NAME) for each in floats]
    pq.save({"joined": pq.join_weights(parts), "stacked": pq.stack_experts(parts)}, tmp_path)
    loaded = pq.load(tmp_path)
    np.testing.assert_array_equal(loaded["stacked"].dequantize(), rounded(floats))
    np.testing.assert_array_equal(loaded["joined"].dequantize(), rounded(floats).reshape(128, 200))
    assert abs(rounded(floats) - floats).max() < 0.02
    with pytest.raises(ValueError, match="64 channels share a scale"):
        pq.join_weights([pq.pack_weight(floats[0, :40], NAME)] * 2)


def test_converting_for_two_ranks_from_floats_and_from_itself(rng, tmp_path):
    (gate, up), down = (rng.standard_normal(s, FP32) for s in [(2, 2, 192, 160), (2, 160, 192)])
    stacks = {"gate": gate, "up": up, "down": down}
    tensors = {f"experts.{e}.{p}_proj.weight": w[e] for p, w in stacks.items() for e in range(2)}
    save_file(tensors, source := tmp_path / "model.safetensors", {"format": "pt"})
    convert(source, tmp_path / "cut", "--tensor-parallel", 2)
    convert(source, tmp_path / "whole")
    convert(tmp_path / "whole", tmp_path / "repacked", "--tensor-parallel", 2)

    for folder in "cut", "repacked":
        for rank, part in enumerate([slice(128), slice(128, None)]):
            loaded = pq.load(tmp_path / folder, rank=rank)
            gate_up = np.concatenate([rounded(gate)[:, part], rounded(up)[:, part]], axis=1)
            for name, expected in ("gate_up", gate_up), ("down", rounded(down)[..., part]):
                weight = loaded[f"experts.{name}_proj.weight"]
                np.testing.assert_array_equal(weight.dequantize(), expected)


def test_a_model_takes_it_and_only_the_operator_lacks_it(tmp_path):
    model, fresh = (paddle.nn.Sequential(paddle.nn.Linear(136, 24)) for _ in range(2))
    floats = model[0].weight.numpy().T
    pq.quantize_model(model, NAME)
    pq.save_model(model, tmp_path)
    pq.load_model(fresh, tmp_path)
    np.testing.assert_array_equal(fresh[0].weight.dequantize(), rounded(floats))
    with pytest.raises(ValueError, match=NAME):
        fresh(paddle.ones([1, 136]))
