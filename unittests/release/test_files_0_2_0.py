"""What users stored with release 0.2.0 opens whole, and computes what it did."""

import json
import pickle

import numpy as np
import paddle
import pytest
from frozen_0_2_0 import (
    CHANNELS,
    DATA,
    HIDDEN,
    INPUTS,
    OPTIONS,
    OUTPUTS,
    RANKS,
    Model,
    arrays_of,
    biases,
    block,
    facts_of,
)

import paddle_qgemm as pq
from paddle_qgemm.storage.samples import read_samples
from support.accuracy import assert_same_bits
from support.command import report_of
from support.layer_cases import relative_error
from support.predictor import predict
from support.tensors import download, upload

every_format = pytest.mark.parametrize("format", OPTIONS)

# The release's CPU path rounded gate and up to bfloat16, where a GPU may not. A hidden value may
# then take the neighbouring FP8 code. A wrong activation, limit or bias costs 0.1 or more.
BLOCK_ERROR = 0.035
LONG_SUM_ERROR = 0.01


@pytest.fixture(autouse=True)
def operators():
    pq.register_operators()


def stored_arrays(name):
    with np.load(DATA / f"{name}.npz") as arrays:
        return dict(arrays)


def run(model, stored):
    return [download(y) for y in model(*(upload(stored[name]) for name in INPUTS))]


def assert_as_released(outputs, stored):
    linear, *blocks = outputs
    assert_same_bits(linear, stored["linear_output"])
    for output, name in zip(blocks, OUTPUTS[1:], strict=True):
        assert output.dtype == stored[name].dtype
        assert relative_error(output, stored[name]) < BLOCK_ERROR


def assert_same_arrays(actual, expected):
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(actual[name], array, name)


def assert_weights_restored(model, stored):
    weights = model.dequantized()
    assert_same_arrays(weights, {name: stored[name] for name in weights})


def assert_holds(actual, released):
    """A later release may add keys."""
    if isinstance(released, dict):
        for key, value in released.items():
            assert_holds(actual[key], value)
    elif isinstance(released, list):
        for each, value in zip(actual, released, strict=True):
            assert_holds(each, value)
    else:
        assert actual == released


@every_format
def test_a_static_model_runs(format):
    stored = stored_arrays(format)
    assert_as_released(run(paddle.jit.load(str(DATA / format)), stored), stored)


@every_format
def test_a_static_model_runs_in_the_predictor(device, format):
    stored = stored_arrays(format)
    inputs = {name: stored[name] for name in INPUTS}
    assert_as_released(predict(DATA / format, device, inputs), stored)


def test_a_static_model_of_the_operators_runs():
    stored, model = stored_arrays("grouped"), paddle.jit.load(str(DATA / "grouped"))
    y = model(upload(stored["x"]), upload(stored["offsets"]))
    assert_same_bits(download(y), stored["output"])


def test_a_static_model_that_left_promote_alone_sums_accurately():
    assert "promote=0" in (DATA / "long_sum.json").read_text()
    stored, model = stored_arrays("long_sum"), paddle.jit.load(str(DATA / "long_sum"))
    linear, moe = map(download, model(*(upload(stored[name]) for name in INPUTS[:3])))
    assert relative_error(linear, stored["sums"]) < LONG_SUM_ERROR
    assert relative_error(moe[:, :1], stored["products"]) < 2 * LONG_SUM_ERROR  # of two sums


@every_format
def test_a_state_dict_restores_its_weights_and_biases(rng, format):
    stored, model = stored_arrays(format), Model.draw(rng, format)
    assert model.set_state_dict(paddle.load(str(DATA / f"{format}.pdparams"))) == ([], [])
    assert_weights_restored(model, stored)
    assert_as_released(run(model, stored), stored)


def test_a_saved_block_brings_its_activation_limit_biases_and_experts(rng):
    stored = stored_arrays("mxfp4")
    model = Model(paddle.nn.Linear(HIDDEN, CHANNELS), block(rng, "fp8", **biases(rng)))
    pq.load_model(model, DATA / "saved_model")
    assert_weights_restored(model, stored)
    assert_as_released(run(model, stored), stored)


@pytest.mark.host
def test_a_pickle_finds_its_classes():
    checkpoint = pickle.loads((DATA / "checkpoint.pickle").read_bytes())
    loaded = pq.load(DATA / "saved_model")
    assert isinstance(checkpoint, pq.Checkpoint)
    assert facts_of(checkpoint) == facts_of(loaded)
    assert_same_arrays(arrays_of(checkpoint), arrays_of(loaded))


@pytest.mark.parametrize("rank", range(RANKS))
def test_each_rank_of_a_sharded_folder_loads(rank):
    checkpoint, prefix = pq.load(DATA / "sharded", rank=rank), f"{rank}:"
    assert facts_of(checkpoint) == json.loads((DATA / "sharded_ranks.json").read_text())[rank]
    stored = stored_arrays("sharded").items()
    own = {name.removeprefix(prefix): array for name, array in stored if name.startswith(prefix)}
    assert_same_arrays(arrays_of(checkpoint), own)


def test_a_calibrated_folder_loads():
    assert_same_arrays(arrays_of(pq.load(DATA / "calibrated")), stored_arrays("calibrated"))


@pytest.mark.host
@pytest.mark.parametrize("name", ["sharded", "saved_model", "calibrated"])
def test_inspect_verifies_a_folder_and_reports_what_it_did(name):
    released = json.loads((DATA / "reports.json").read_text())[name]
    assert released["checksums"]
    assert_holds(report_of("inspect", DATA / name), released)


@pytest.mark.host
def test_a_folders_checksums_still_find_a_changed_byte(tmp_path):
    for file in (DATA / "saved_model").iterdir():
        content = bytearray(file.read_bytes())
        content[-1] ^= file.suffix == ".safetensors"
        (tmp_path / file.name).write_bytes(content)
    with pytest.raises(ValueError, match="checksum"):
        pq.load(tmp_path)


@pytest.mark.host
def test_a_recording_holds_its_rows():
    stored, samples = stored_arrays("recording"), read_samples(DATA / "recording")
    assert samples.keys() == {"o_proj", "experts"}
    np.testing.assert_array_equal(samples["o_proj"].read("x").astype(np.float32), stored["x"])
    assert_same_arrays({key: samples["experts"].read(key).astype(float) for key in stored}, stored)


@pytest.mark.host
def test_a_recording_calibrates_as_well_as_it_did(tmp_path):
    options = "--format", "w4a8", "--calibration", DATA / "recording"
    report = report_of("convert", DATA / "recorded_model", tmp_path / "w4a8", *options)
    released = json.loads((DATA / "reports.json").read_text())["calibrated"]
    for weight, before in zip(report["weights"], released["weights"], strict=True):
        assert (weight["name"], weight["method"]) == (before["name"], "gptq")
        assert weight["output_error"] == pytest.approx(before["output_error"], rel=0.1)
