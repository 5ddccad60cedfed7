"""A draft model's subfolder goes with its parent."""

import json

import paddle
import pytest
from checkpoints import (
    assert_same_weights,
    convert,
    moe_model,
    normal,
    read,
    reassemble,
    refusal,
    rounded,
    warnings_of,
    write_source,
)
from four_bits import GPTQ, gptq_layer

import paddle_qgemm as pq
from support.command import run

pytestmark = pytest.mark.host

FP8 = "--format", "fp8"
MLP = "ernie.mtp_block.0.mlp"


@pytest.fixture
def draft(rng):
    shapes = {"up_proj": (256, 160), "down_proj": (160, 256)}
    return {f"{MLP}.{name}.weight": normal(rng, *shape) for name, shape in shapes.items()}


@pytest.fixture
def source(tmp_path, rng, draft):
    tensors, config = moe_model(rng)
    folder = write_source(tmp_path / "source", tensors, config | {"num_hidden_layers": 1})
    # Only its parent's config shows that these lie as in Paddle.
    write_source(folder / "mtp", {name: weight.T for name, weight in draft.items()}, writer=None)
    return folder


def test_it_gets_its_parents_format_config_and_ranks(tmp_path, source, draft):
    ranks = "--tensor-parallel", 2, "--expert-parallel", 2
    assert "not copied" not in warnings_of(source, tmp_path / "out", *FP8, *ranks)
    expected = {name: rounded(weight, "fp8") for name, weight in draft.items()}
    assert_same_weights(reassemble(tmp_path / "out" / "mtp", 4), expected)


def test_it_is_in_every_report(tmp_path, source, draft):
    dest = tmp_path / "out"
    for command in ("convert", source, dest, *FP8, "--dry-run"), ("inspect", dest):
        if command[0] == "inspect":
            assert convert(source, dest, *FP8)["drafts"].keys() == {"mtp"}
        report = json.loads(run(*command, "--json").stdout)["drafts"]["mtp"]
        assert {weight["name"] for weight in report["weights"]} == draft.keys()
        assert "mtp_block" in run(*command).stdout.partition("The draft model in mtp/:")[2]


def test_a_pattern_may_match_in_the_draft_alone(tmp_path, source, draft):
    convert(source, tmp_path / "out", *FP8, "--exclude", "mtp_block")
    weights, _, copies = read(tmp_path / "out" / "mtp")
    assert not weights and copies.keys() == draft.keys()


def test_an_unquantized_draft_of_a_quantized_model_is_copied(tmp_path, rng, draft):
    config = {"quantization_config": GPTQ}
    source = write_source(tmp_path / "source", gptq_layer(rng, "fc", 32, 128)[0], config)
    write_source(source / "mtp", draft)
    convert(source, tmp_path / "out")
    assert_same_weights(read(tmp_path / "out" / "mtp")[2], draft)


def test_a_damaged_draft_can_be_left_out_and_an_earlier_one_does_not_stay(tmp_path, source):
    convert(source, dest := tmp_path / "out", *FP8)
    (source / "mtp" / "model.safetensors").write_bytes(b"cut")
    assert "--exclude mtp" in refusal("convert", source, dest, *FP8, "--force")
    convert(source, dest, *FP8, "--force", "--exclude", "mtp")
    assert not (dest / "mtp").exists() and read(dest / "qgemm-replaced" / "1" / "mtp")[0]


def test_it_has_no_samples_and_so_stays_in_fp8(tmp_path, rng, draft):
    weight = normal(rng, 16, 128)
    source = write_source(tmp_path / "source", {"fc.weight": weight}, {})
    write_source(source / "mtp", draft)
    model = paddle.nn.LayerDict({"fc": pq.QuantLinear(pq.pack_weight(weight, "fp8"))})
    with pq.record(model, tmp_path / "samples"):
        model.fc(paddle.to_tensor(rng.standard_normal((512, 128), "float32")))
    options = "--format", "w4a8", "--calibration", tmp_path / "samples"
    assert "mtp/: a draft has no samples" in warnings_of(source, tmp_path / "out", *options)
    expected = {name: rounded(weight, "fp8") for name, weight in draft.items()}
    assert_same_weights(read(tmp_path / "out" / "mtp")[0], expected)
