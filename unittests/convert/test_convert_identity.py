"""What a weight is taken for: each part on its own, and weak evidence never above strong."""

import numpy as np
import pytest
from checkpoints import (
    EXPERTS,
    LAYER,
    assert_same_weights,
    convert,
    moe_model,
    normal,
    read,
    refusal,
    rounded,
    warnings_of,
    write_source,
)
from families import build, ernie4_5_moe_paddle, ernie4_5_moe_vl, llama4, ministral3, naming_floats
from hypothesis import given, settings
from hypothesis import strategies as st

import paddle_qgemm as pq

pytestmark = pytest.mark.host

FP8 = "--format", "fp8"


def assert_packs(folder, weights):
    assert_same_weights(read(folder)[0], {n: rounded(w, "fp8") for n, w in weights.items()})


@pytest.mark.parametrize("tower", ["vision_tower", "unheard_of"])
@pytest.mark.parametrize("described", [True, False])
def test_a_tower_is_not_judged_by_the_text_models_width(tmp_path, rng, tower, described):
    model = build(ministral3, rng)
    tensors, packed = (
        {name.replace("vision_tower", tower): array for name, array in arrays.items()}
        for arrays in (model.tensors, model.packed)
    )
    if not described:
        del model.config["vision_config"]
    source = write_source(tmp_path / "source", tensors, model.config)
    report = convert(source, tmp_path, *FP8, *naming_floats(packed), "--force")
    assert_packs(tmp_path, packed)
    assert (report["layout"], report["layouts"]) == ("nk", {})


def test_parts_may_lie_different_ways(tmp_path, rng):
    model = build(ministral3, rng)
    tensors = {n: t.T if n.startswith("vision") else t for n, t in model.tensors.items()}
    source = write_source(tmp_path / "source", tensors, model.config, writer=None)
    arguments = source, tmp_path / "out", *FP8, *naming_floats(model.packed)
    assert "multi_modal_projector" in refusal("convert", *arguments)
    convert(*arguments, "--layout", "nk")
    assert_packs(tmp_path / "out", model.packed)


@pytest.mark.parametrize("layout", ["nk", "kn"])
def test_the_flag_settles_only_what_is_ambiguous(tmp_path, rng, layout):
    model = build(llama4, rng)
    source = write_source(tmp_path / "source", model.tensors, model.config)
    said = warnings_of(
        source, tmp_path / "out", *FP8, "--layout", layout, *naming_floats(model.packed)
    )
    assert_packs(tmp_path / "out", model.packed)
    assert "--layout does not apply" in said


def test_a_name_does_not_overrule_the_files_format(tmp_path, rng):
    """An adapter's down_proj reads the hidden size, where an MLP's writes it."""
    shapes = {"mlp.up_proj": (96, 64), "adapter.down_proj": (8, 64), "adapter.up_proj": (64, 8)}
    tensors = {f"{LAYER}.{name}.weight": normal(rng, *shape) for name, shape in shapes.items()}
    source = write_source(tmp_path / "source", tensors, {"hidden_size": 64})
    line = refusal("convert", source, tmp_path / "out", *FP8)
    assert "adapter" in line and "contradicts" in line
    convert(source, tmp_path / "out", *FP8, "--layout", "nk")
    assert_packs(tmp_path / "out", tensors)


@pytest.mark.parametrize("writer", ["pt", "pd", None])
def test_an_input_of_another_size_lies_as_its_writer_has_it(tmp_path, rng, writer):
    """An EAGLE draft's attention reads the embedding and the hidden state side by side."""
    shapes = {"self_attn.q_proj": (64, 128), "self_attn.o_proj": (64, 64), "mlp.up_proj": (96, 64)}
    weights = {f"{LAYER}.{name}.weight": normal(rng, *shape) for name, shape in shapes.items()}
    tensors = {name: weight.T if writer == "pd" else weight for name, weight in weights.items()}
    config = {"hidden_size": 64} | ({} if writer == "pd" else {"transformers_version": "5.0.0"})
    convert(write_source(tmp_path / "s", tensors, config, 1, writer), tmp_path / "out", *FP8)
    assert_packs(tmp_path / "out", weights)


def test_a_whole_model_that_contradicts_its_writer_needs_the_flag(tmp_path, rng):
    tensors, config = moe_model(rng)
    turned = {name: tensor.T for name, tensor in tensors.items()}
    source = write_source(tmp_path / "source", turned, config | {"transformers_version": "5.0.0"})
    assert "contradicts" in refusal("convert", source, tmp_path / "out", *FP8)


def test_stacks_under_vllms_names_are_packed(tmp_path, rng):
    weights = {"w13_weight": normal(rng, 2, 96, 64), "w2_weight": normal(rng, 2, 64, 48)}
    weights = {f"{EXPERTS}.{name}": weight for name, weight in weights.items()}
    assert not warnings_of(write_source(tmp_path / "source", weights), tmp_path / "out", *FP8)
    assert_packs(tmp_path / "out", weights)
    biased = write_source(
        tmp_path / "biased", weights | {f"{EXPERTS}.w13_bias": normal(rng, 2, 96)}
    )
    assert "w13_bias beside" in refusal("convert", biased, tmp_path / "no", *FP8)


def test_copies_that_lie_the_other_way_are_recorded(tmp_path, rng):
    model = build(ernie4_5_moe_paddle, rng)
    o = f"{LAYER}.self_attn.o_proj.weight"
    source = write_source(tmp_path / "source", model.tensors | {o: model.packed[o]}, model.config)
    assert o in warnings_of(source, tmp_path / "out", *FP8, "--exclude", o)
    loaded = pq.load(tmp_path / "out")
    assert (loaded.layout, loaded.layouts) == ("kn", {o: "nk", "lm_head.weight": "nk"})


@settings(max_examples=40)
@given(
    stacked=st.booleans(),
    fused=st.booleans(),
    turned=st.booleans(),
    width=st.sampled_from([8, 16, 24]),
    names=st.sampled_from([("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")]),
)
def test_every_way_to_hold_experts_ends_as_quant_moe_takes_them(
    tmp_path_factory, stacked, fused, turned, width, names
):
    rng, folder = np.random.default_rng(width), tmp_path_factory.mktemp("experts")
    hidden = 32 if fused else 48  # so that a fused gate_up is square at one of the widths
    gate_up, down = normal(rng, 3, 2 * width, hidden), normal(rng, 3, hidden, width)
    held = {"gate_up_proj": gate_up, "down_proj": down}
    if not fused:
        held = dict(zip(names, [*np.split(gate_up, 2, axis=1), down], strict=True))
    held = {name: w.swapaxes(1, 2) if turned else w for name, w in held.items()}
    tensors = {f"{EXPERTS}.{name}": weight for name, weight in held.items()}
    if not stacked:
        tensors = {f"{EXPERTS}.{e}.{n}.weight": w[e] for n, w in held.items() for e in range(3)}
    source = write_source(folder / "source", tensors, {"hidden_size": hidden}, writer=None)
    convert(source, folder / "out", *FP8)
    suffix = "" if stacked and fused else ".weight"
    packed = {f"{EXPERTS}.gate_up_proj{suffix}": gate_up, f"{EXPERTS}.down_proj{suffix}": down}
    assert_packs(folder / "out", packed)
    pq.QuantMoE(*map(pq.load(folder / "out").get, packed))


def test_stacked_experts_need_no_config_but_half_of_them_does(tmp_path, rng):
    weights = {"gate_up_proj": normal(rng, 2, 32, 32), "down_proj": normal(rng, 2, 32, 16)}
    tensors = {f"experts.{name}": weight.swapaxes(1, 2) for name, weight in weights.items()}
    convert(write_source(tmp_path / "both", tensors), tmp_path / "out", *FP8)
    assert_packs(tmp_path / "out", {f"experts.{name}": w for name, w in weights.items()})
    del tensors["experts.down_proj"]
    half = write_source(tmp_path / "half", tensors)
    assert "--layout" in refusal("convert", half, tmp_path / "no", *FP8)


def test_experts_of_two_widths_are_two_stacks_that_a_pattern_finds(tmp_path, rng):
    model = build(ernie4_5_moe_vl, rng)
    source = write_source(tmp_path / "source", model.tensors, model.config)
    assert "several widths" in warnings_of(source, tmp_path / "out", *FP8, "--include", "experts")
    loaded = pq.load(tmp_path / "out")
    assert len(loaded) == 4
    for run in ("0-1", "2-3"):
        pq.QuantMoE(
            *(loaded[f"{EXPERTS}.{run}.{name}_proj.weight"] for name in ("gate_up", "down"))
        )


def test_experts_of_no_known_form_are_named(tmp_path, rng):
    tensors, config = moe_model(rng)
    odd = "model.layers.1.ffn.experts.mlp.v1"
    source = write_source(tmp_path / "source", tensors | {odd: normal(rng, 64, 160)}, config)
    assert f"and so copied: {odd}" in warnings_of(source, tmp_path / "out", *FP8)
