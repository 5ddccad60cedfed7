"""gpt-oss, from its files to a block that runs.

data/gpt_oss is a seeded random model under the released files' names. gpt_oss_outputs.safetensors
holds what transformers 5.27.1 computes from it in float32: its block's `y`, and its `logits`.
"""

from dataclasses import replace

import numpy as np
import paddle
import pytest
from checkpoints import (
    BF16,
    DATA,
    EXPERTS,
    FP8,
    LAYER,
    assert_same_weights,
    convert,
    format_options,
    normal,
    read,
    reassemble,
    refusal,
    rounded,
    warnings_of,
    write_source,
)
from four_bits import DOWN, GATE_UP, gate_first, gpt_oss_parts
from paddle import nn
from safetensors.numpy import load_file

import paddle_qgemm as pq
from paddle_qgemm import formats
from paddle_qgemm.storage.formula import Formula

pytestmark = pytest.mark.usefixtures("many_slabs")

MXFP4 = "--format", "mxfp4"
FORMULA = Formula("swiglu_oai", 7.0, ("gate_up", "down"))
# Rounding the tokens and the activation to FP8 costs about 2.7% each.
TOLERANCE = 0.06


def formulas(x, ids, weights, tensors, dense, limit=7):
    """The published block, on its weights and biases as they lie in the source."""
    gate_up_bias, down_bias = (tensors[f"{name}_bias"].astype(float) for name in (GATE_UP, DOWN))
    y = np.einsum("tjnh,th->tjn", dense[GATE_UP][ids], x.astype(float)) + gate_up_bias[ids]
    gate, up = np.minimum(y[..., ::2], limit), np.clip(y[..., 1::2], -limit, limit)
    hidden = gate / (1 + np.exp(-1.702 * gate)) * (up + 1)
    out = np.einsum("tjhi,tji->tjh", dense[DOWN][ids], hidden) + down_bias[ids]
    return np.einsum("tjh,tj->th", out, weights)


def routed_tokens(rng, hidden=320, experts=3):
    x = rng.standard_normal((12, hidden), np.float32)
    ids = rng.random((12, experts)).argsort(axis=1)[:, :2].copy()
    return x, ids, rng.dirichlet([2, 2], 12).astype(np.float32)


def error(got, wanted):
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


def call(block, *inputs):
    return block(*map(paddle.to_tensor, inputs)).numpy()


class Experts(nn.Layer):
    """With the parameters of transformers' class."""

    def __init__(self, experts=3, hidden=320, inner=320):
        super().__init__()
        self.gate_up_proj = self.create_parameter([experts, hidden, 2 * inner])
        self.gate_up_proj_bias = self.create_parameter([experts, 2 * inner])
        self.down_proj = self.create_parameter([experts, inner, hidden])
        self.down_proj_bias = self.create_parameter([experts, hidden])


def loaded_block(folder, experts):
    model = layer = nn.LayerDict()
    for name in EXPERTS.split(".")[:-1]:
        layer[name] = nn.LayerDict()
        layer = layer[name]
    layer["experts"] = experts
    rest = pq.load(folder)
    pq.load_model(model, folder, exclude=[n for n in (*rest, *rest.tensors) if EXPERTS not in n])
    return layer["experts"]


@pytest.mark.parametrize("format", ["mxfp4", "block_fp8"])  # the second pads I, and so the bias
def test_a_loaded_block_follows_its_formulas(tmp_path, rng, format):
    tensors, config, dense = gpt_oss_parts(rng)
    source = write_source(tmp_path / "source", tensors, config)
    options = [] if format == "mxfp4" else ["--requantize"]
    assert not warnings_of(source, tmp_path / "out", "--format", format, *options)
    if options:
        halves = [rounded(dense[GATE_UP][:, parity::2], format) for parity in (0, 1)]
        dense = {
            GATE_UP: np.stack(halves, 2).reshape(3, -1, 320),
            DOWN: rounded(dense[DOWN], format),
        }
    inputs = routed_tokens(rng)
    y = call(loaded_block(tmp_path / "out", Experts()), *inputs)
    assert error(y, formulas(*inputs, tensors, dense)) < TOLERANCE
    loaded = pq.load(tmp_path / "out", include=[GATE_UP, DOWN])
    np.testing.assert_array_equal(call(pq.QuantMoE(loaded[GATE_UP], loaded[DOWN]), *inputs), y)

    # The tolerance is far below what any mistake would cost.
    assert error(y, formulas(*inputs, tensors, dense, limit=np.inf)) > 2 * TOLERANCE
    for name in (f"{GATE_UP}_bias", f"{DOWN}_bias"):
        shuffled = tensors | {name: gate_first(tensors[name])}
        assert error(y, formulas(*inputs, shuffled, dense)) > 2 * TOLERANCE


def test_a_loaded_block_gives_what_transformers_gives(tmp_path):
    convert(DATA / "gpt_oss", tmp_path, *MXFP4)
    theirs = load_file(DATA / "gpt_oss_outputs.safetensors")
    gate_up, down = (pq.pack_weight(np.ones((3, n, k)), "fp8") for n, k in [(192, 64), (64, 96)])
    block = loaded_block(tmp_path, pq.QuantMoE(gate_up, down))
    y = call(block, theirs["x"], theirs["topk_ids"], theirs["topk_weights"])
    assert error(y, theirs["y"]) < TOLERANCE


def test_the_ranks_blocks_add_up(tmp_path, rng):
    tensors, config, dense = gpt_oss_parts(rng)
    source = write_source(tmp_path / "source", tensors, config)
    convert(source, tmp_path / "out", *MXFP4, "--tensor-parallel", 2, "--expert-parallel", 2)
    inputs, total = routed_tokens(rng), 0
    for rank in range(4):
        own = pq.load(tmp_path / "out", rank=rank)
        shard = own.shards[GATE_UP]
        held = np.ix_(shard.experts, np.concatenate(shard.rows))
        gate_up_bias, down_bias = (
            own.tensors[f"{name}.bias"].astype("float32").numpy() for name in (GATE_UP, DOWN)
        )
        block = pq.QuantMoE(
            own[GATE_UP],
            own[DOWN],
            gate_up_bias=paddle.to_tensor(gate_up_bias[held]),
            down_bias=None if rank % 2 else paddle.to_tensor(down_bias[list(shard.experts)]),
            first_expert=shard.experts.start,
        )
        y = call(block, *inputs)
        unaided = pq.QuantMoE(own[GATE_UP], own[DOWN], first_expert=shard.experts.start)
        np.testing.assert_array_equal(call(unaided, *inputs), y)
        total += y
    assert error(total, formulas(*inputs, tensors, dense)) < TOLERANCE


def in_bfloat16(tensors, config, dense):
    """As transformers saves it once it is dequantized: [E, K, N]."""
    plain = {name: t for name, t in tensors.items() if not name.endswith(("_blocks", "_scales"))}
    plain |= {name: weight.astype(BF16).swapaxes(1, 2) for name, weight in dense.items()}
    return plain, config | {"quantization_config": None}


@pytest.mark.host
@pytest.mark.parametrize("format", formats.NAMES)
def test_unquantized_experts_are_parted_too(tmp_path, rng, format):
    tensors, config, dense = gpt_oss_parts(rng)
    source = write_source(tmp_path / "source", *in_bfloat16(tensors, config, dense))
    convert(source, tmp_path / "out", *format_options(format), "--tensor-parallel", 2)
    halves = [rounded(dense[GATE_UP][:, parity::2], format) for parity in (0, 1)]
    expected = {GATE_UP: np.concatenate(halves, axis=1), DOWN: rounded(dense[DOWN], format)}
    assert_same_weights(reassemble(tmp_path / "out", 2), expected)


@pytest.mark.host
def test_its_width_of_2880_on_eight_ranks(tmp_path, rng):
    tensors, config, dense = gpt_oss_parts(rng, hidden=64, inner=2880, experts=2)
    source = write_source(tmp_path / "source", tensors, config)
    convert(source, tmp_path / "out", *MXFP4, "--tensor-parallel", 8)
    expected = dense | {GATE_UP: gate_first(dense[GATE_UP])}
    assert_same_weights(reassemble(tmp_path / "out", 8), expected)
    assert read(tmp_path / "out", 7)[1][DOWN].shard.columns == range(2688, 2880)


@pytest.mark.host
def test_experts_that_were_left_out_are_parted_when_they_are_packed(tmp_path, rng):
    tensors, config, dense = gpt_oss_parts(rng)
    tensors[f"{LAYER}.self_attn.q_proj.weight"] = normal(rng, 64, 320)
    source = write_source(tmp_path / "source", tensors, config)
    convert(source, tmp_path / "first", "--format", "fp8", "--include", "self_attn")
    copies = read(tmp_path / "first")[2]
    assert_same_weights(copies, {n: t for n, t in tensors.items() if "self_attn" not in n})
    convert(tmp_path / "first", tmp_path / "second", *MXFP4)
    weights, entries, copies = read(tmp_path / "second")
    np.testing.assert_array_equal(weights[GATE_UP], gate_first(dense[GATE_UP]))
    np.testing.assert_array_equal(copies[f"{GATE_UP}.bias"], gate_first(tensors[f"{GATE_UP}_bias"]))
    assert entries[GATE_UP].formula == entries[DOWN].formula == FORMULA


@pytest.mark.host
def test_with_no_config_only_its_mxfp4_shows_the_model(tmp_path, rng):
    tensors, config, dense = gpt_oss_parts(rng)
    convert(write_source(tmp_path / "mxfp4", tensors), tmp_path / "out", *MXFP4)
    weights, entries, _ = read(tmp_path / "out")
    np.testing.assert_array_equal(weights[GATE_UP], gate_first(dense[GATE_UP]))
    assert entries[GATE_UP].formula == FORMULA
    source = write_source(tmp_path / "bf16", in_bfloat16(tensors, config, dense)[0])
    assert "named as in gpt-oss" in refusal("convert", source, tmp_path / "unsure", *MXFP4)


@pytest.mark.host
@pytest.mark.parametrize(
    ("names", "is_known"),
    [
        ({"model_type": "gpt_oss_puzzle"}, True),
        ({"model_type": "other", "architectures": ["GptOssForCausalLM"]}, True),
        ({"model_type": None, "architectures": ["GptOssForCausalLM"]}, True),
        ({"model_type": "other", "swiglu_limit": 7.0}, False),
        ({"model_type": None}, False),
    ],
)
def test_under_another_name_it_is_parted_or_refused(tmp_path, rng, names, is_known):
    tensors, config, dense = gpt_oss_parts(rng)
    tensors, config = in_bfloat16(tensors, config, dense)
    source = write_source(tmp_path / "source", tensors, config | {"architectures": None} | names)
    if not is_known:
        assert "interleaves gate and up" in refusal("convert", source, tmp_path / "out", *MXFP4)
        return
    convert(source, tmp_path / "out", *MXFP4)
    weights, entries, _ = read(tmp_path / "out")
    np.testing.assert_array_equal(weights[GATE_UP], rounded(gate_first(dense[GATE_UP]), "mxfp4"))
    assert entries[GATE_UP].formula == FORMULA


@pytest.mark.host
def test_its_config_may_change_the_limit(tmp_path, rng):
    tensors, usual, _ = gpt_oss_parts(rng)
    source = write_source(tmp_path / "source", tensors, usual | {"swiglu_limit": 5})
    convert(source, tmp_path / "out", *MXFP4)
    assert read(tmp_path / "out")[1][GATE_UP].formula == replace(FORMULA, limit=5)


@pytest.mark.host
@pytest.mark.parametrize(
    ("config", "changes", "complaint"),
    [
        ({"model_type": "other"}, {}, "cannot tell whether"),
        ({"swiglu_limit": -1}, {}, "swiglu_limit must be a positive number"),
        ({}, {f"{DOWN}_scales": None}, f"has no {DOWN}_scales"),
        ({}, {f"{DOWN}_blocks": None}, "values are missing"),
        ({}, {f"{DOWN}_blocks": np.ones((3, 320, 160), np.uint8)}, "[E, N, K / 32, 16]"),
        ({}, {f"{GATE_UP}_bias": np.ones((3, 320), BF16)}, f"{GATE_UP}_bias is [3, 320]"),
        ({}, {f"{GATE_UP}_bias": np.full((3, 640), np.nan, BF16)}, "NaN"),
        ({}, {f"mlp1_weight.{k}": np.ones(1, np.uint8) for k in ("blocks", "scales")}, "original/"),
    ],
)
def test_bad_input(tmp_path, rng, config, changes, complaint):
    tensors, usual, _ = gpt_oss_parts(rng)
    tensors = {name: t for name, t in (tensors | changes).items() if t is not None}
    source = write_source(tmp_path / "source", tensors, usual | config)
    assert complaint in refusal("convert", source, tmp_path / "out", *MXFP4)


@pytest.mark.host
@pytest.mark.parametrize(
    ("tensors", "complaint"),
    [
        ({f"{EXPERTS}.0.gate_up_proj.weight": np.ones((256, 128), BF16)}, "not stacked"),
        (
            {GATE_UP: np.ones((2, 256, 128), FP8), f"{GATE_UP}_scale_inv": np.ones((2, 2, 1))},
            "cannot be parted",
        ),
    ],
)
def test_other_programs_forms_of_its_fused_experts_are_refused(tmp_path, tensors, complaint):
    source = write_source(tmp_path / "s", tensors, {"model_type": "gpt_oss", "hidden_size": 128})
    assert complaint in refusal("convert", source, tmp_path / "out", "--format", "block_fp8")


@pytest.mark.parametrize("is_listed", [True, False])
def test_experts_with_gate_and_up_apart_load_with_their_biases(tmp_path, rng, is_listed):
    tensors, config, dense = gpt_oss_parts(rng)
    apart = {f"{LAYER}.mlp.router.weight": tensors[f"{LAYER}.mlp.router.weight"]}
    rows = {"gate": (GATE_UP, np.s_[::2]), "up": (GATE_UP, np.s_[1::2]), "down": (DOWN, np.s_[:])}
    for role, (name, own) in rows.items():
        values = tensors[f"{name}_blocks"].reshape(3, -1, 160)
        parts = {"weight_packed": values, "weight_scale": tensors[f"{name}_scales"]}
        for key, stack in (parts | {"bias": tensors[f"{name}_bias"]}).items():
            homes = {f"{EXPERTS}.{e}": e for e in range(3)} if is_listed else {EXPERTS: np.s_[:]}
            apart |= {f"{home}.{role}_proj.{key}": stack[e, own] for home, e in homes.items()}
    convert(write_source(tmp_path / "source", apart, config), tmp_path / "out", *MXFP4)
    inputs = routed_tokens(rng)
    y = call(loaded_block(tmp_path / "out", Experts()), *inputs)
    assert error(y, formulas(*inputs, tensors, dense)) < TOLERANCE


def test_a_checkpoint_without_the_models_biases_is_refused(tmp_path, rng):
    tensors, config, _ = gpt_oss_parts(rng)
    del tensors[f"{DOWN}_bias"]
    convert(write_source(tmp_path / "source", tensors, config), tmp_path / "out", *MXFP4)
    with pytest.raises(ValueError, match=f"lacks {DOWN}.bias"):
        loaded_block(tmp_path / "out", Experts())
