"""What users stored with release 0.1.0 still loads and runs."""

import pickle

import numpy as np
import paddle
import pytest
from frozen_0_1_0 import DATA, FIRST_EXPERT, FORMATS, INPUTS, SHAPES, Model

import paddle_qgemm as pq
from support.accuracy import assert_same_bits
from support.layer_cases import mixture, relative_error
from support.predictor import predict
from support.tensors import download, upload

every_format = pytest.mark.parametrize("format", FORMATS)

# A saved model runs the released operators. Its first GEMM is exact, so what may differ between
# devices is the second's 0.004 and the result's own rounding.
SAME_OPERATORS_ERROR = 0.006
# A layer may round its hidden values to FP8 in any way: 0.027 on average, and 0.004 for each GEMM.
HIDDEN_FP8_ERROR = 0.035


@pytest.fixture(autouse=True)
def operators():
    assert pq.matmul  # using any name registers them, as the release documented


def stored_arrays(format):
    with np.load(DATA / f"{format}.npz") as arrays:
        return dict(arrays)


def run(model, stored):
    return [download(y) for y in model(*(upload(stored[name]) for name in INPUTS))]


def assert_as_released(outputs, stored):
    linear, moe = outputs
    assert_same_bits(linear, stored["linear_output"])
    assert relative_error(moe, stored["moe_output"]) < SAME_OPERATORS_ERROR


@every_format
def test_a_saved_model_runs(format):
    stored = stored_arrays(format)
    assert_as_released(run(paddle.jit.load(str(DATA / format)), stored), stored)


@every_format
def test_a_saved_model_runs_in_the_predictor(device, format):
    stored = stored_arrays(format)
    inputs = {name: stored[name] for name in INPUTS}
    assert_as_released(predict(DATA / format, device, inputs), stored)


@every_format
def test_a_state_dict_restores_its_weights(rng, format):
    stored, model = stored_arrays(format), Model(rng, format)
    assert model.set_state_dict(paddle.load(str(DATA / f"{format}.pdparams"))) == ([], [])
    restored = model.dequantized()
    for name in SHAPES:
        np.testing.assert_array_equal(restored[name], stored[name])

    linear, moe = run(model, stored)
    assert_same_bits(linear, stored["linear_output"])
    operands = (stored[name] for name in ("tokens", "ids", "weights", "gate_up", "down"))
    assert relative_error(moe, mixture(*operands, first_expert=FIRST_EXPERT)) < HIDDEN_FP8_ERROR


@pytest.mark.host
def test_a_pickle_finds_its_classes():
    checkpoint = pickle.loads((DATA / "checkpoint.pickle").read_bytes())
    weight, shard = checkpoint["linear"], checkpoint.shards["linear"]
    assert isinstance(weight, pq.PackedWeight)
    np.testing.assert_array_equal(weight.dequantize(), stored_arrays("w4a8")["linear"])
    assert (shard.rows, shard.columns) == ((range(24),), range(136))
