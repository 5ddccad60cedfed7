"""Shards put back together equal the unsharded result."""

import pytest
from checkpoints import (
    EXPERTS,
    LAYER,
    assert_same_weights,
    convert,
    format_options,
    moe_model,
    normal,
    read,
    reassemble,
    refusal,
    warnings_of,
    write_source,
)
from hypothesis import given
from hypothesis import strategies as st

from paddle_qgemm import formats
from paddle_qgemm.convert import slabs
from paddle_qgemm.storage.shards import deal
from support.command import run

pytestmark = pytest.mark.host


def assert_shards_make_the_whole(tmp_path, source, format, tensor, expert=1, options=()):
    convert(source, tmp_path / "whole", *format_options(format), *options)
    sharding = "--tensor-parallel", tensor, "--expert-parallel", expert
    convert(source, tmp_path / "cut", *format_options(format), *sharding, *options)
    ranks = tensor * expert
    assert_same_weights(reassemble(tmp_path / "cut", ranks), reassemble(tmp_path / "whole", 1))
    return [read(tmp_path / "cut", rank)[1] for rank in range(ranks)]


@pytest.mark.parametrize(
    ("inner", "tensor", "expert"),
    [(192, 2, 1), (448, 2, 2), (448, 3, 1), (96, 2, 3), (768, 4, 1), (768, 8, 1), (200, 1, 2)],
)
@pytest.mark.parametrize("format", formats.NAMES)
def test_experts_and_attention(tmp_path, rng, monkeypatch, format, inner, tensor, expert):
    monkeypatch.setattr(slabs, "SLAB_WEIGHTS", 256 * 160)
    source = write_source(tmp_path / "source", *moe_model(rng, inner=inner))
    ranks = assert_shards_make_the_whole(tmp_path, source, format, tensor, expert)
    held = 0
    for entries in ranks:
        gate_up, down = (entries[f"{EXPERTS}.{name}_proj.weight"] for name in ("gate_up", "down"))
        assert gate_up.shape == (down.shape[0], 2 * down.shape[2], down.shape[1])
        assert gate_up.shard.experts == down.shard.experts
        channels = [row for rows in gate_up.shard.rows for row in rows]
        assert channels == [*down.shard.columns, *(inner + k for k in down.shard.columns)]
        held += len(down.shard.experts) * len(down.shard.columns)
    assert held == 3 * inner


def test_ranks_count_through_the_tensor_shards_first(tmp_path, rng):
    source = write_source(tmp_path / "source", *moe_model(rng, inner=448))
    ranks = assert_shards_make_the_whole(tmp_path, source, "fp8", tensor=2, expert=2)
    shards = [entries[f"{EXPERTS}.down_proj.weight"].shard for entries in ranks]
    assert [(shard.experts, shard.columns) for shard in shards] == [
        (range(2), range(256)),
        (range(2), range(256, 448)),
        (range(2, 3), range(256)),
        (range(2, 3), range(256, 448)),
    ]


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head", "queries", "keys"),
    [
        (9, 3, 64, [(0, 6), (6, 9)], [(0, 2), (2, 3)]),
        (8, 8, 96, [(0, 4), (4, 8), (8, 8)], [(0, 4), (4, 8), (8, 8)]),
        (4, 2, 128, [(0, 1), (1, 2), (2, 3), (3, 4)], [(0, 1), (0, 1), (1, 2), (1, 2)]),
    ],
)
def test_attention_is_cut_between_kv_heads(tmp_path, rng, heads, kv_heads, head, queries, keys):
    model = moe_model(rng, experts=1, heads=heads, kv_heads=kv_heads, head=head)
    source = write_source(tmp_path / "source", *model)
    ranks = assert_shards_make_the_whole(tmp_path, source, "block_fp8", len(queries))
    for entries, *own_heads in zip(ranks, queries, keys, strict=True):
        q, k, v, o = (entries[f"{LAYER}.self_attn.{name}_proj.weight"].shard for name in "qkvo")
        own_queries, own_keys = (range(a * head, b * head) for a, b in own_heads)
        assert q.rows == (o.columns,) == (own_queries,)
        assert k.rows == v.rows == (own_keys,)


def test_latent_attention_is_cut_between_heads(tmp_path, rng):
    shapes = {"q_a": (48, 64), "q_b": (4 * 192, 48), "kv_b": (4 * 256, 32), "o": (64, 4 * 128)}
    tensors = {f"attn.{name}_proj.weight": normal(rng, *shape) for name, shape in shapes.items()}
    config = {"hidden_size": 64, "num_attention_heads": 4, "kv_lora_rank": 32}
    source = write_source(tmp_path / "source", tensors, config)
    _, last = assert_shards_make_the_whole(tmp_path, source, "w4a8", 2, 1, ["--include", "attn"])
    held = [last[name].shape for name in tensors]
    assert held == [(48, 64), (2 * 192, 48), (2 * 256, 32), (64, 2 * 128)]


@pytest.mark.parametrize("format", formats.NAMES)
def test_weights_that_come_fused(tmp_path, rng, format):
    tensors = {
        "attn.qkv_proj.weight": normal(rng, 512 + 2 * 256, 64),
        "mlp.up_gate_proj.weight": normal(rng, 2 * 384, 64),
        "moe.input_linear.weight": normal(rng, 2, 2 * 192, 64),
    }
    ends = {
        "attn.o_proj.weight": normal(rng, 64, 512),
        "mlp.down_proj.weight": normal(rng, 64, 384),
        "moe.output_linear.weight": normal(rng, 2, 64, 192),
    }
    config = {"hidden_size": 64, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 64}
    source = write_source(tmp_path / "source", tensors | ends, config | {"model_type": "phi3"})
    _, last = assert_shards_make_the_whole(tmp_path, source, format, 2)
    assert [last[name].shard.rows for name in tensors] == [
        (range(256, 512), range(640, 768), range(896, 1024)),
        (range(256, 384), range(640, 768)),
        (range(128, 192), range(320, 384)),
    ]


def test_fused_parts_that_share_a_block_scale_are_not_cut(tmp_path, rng):
    shapes = {"mlp.gate_up_proj.weight": (384, 64), "mlp.down_proj.weight": (64, 192)}
    source = write_source(tmp_path / "source", {n: normal(rng, *s) for n, s in shapes.items()})
    options = "--format", "block_fp8", "--tensor-parallel", 2
    assert "mlp.gate_up_proj.weight" in refusal("convert", source, tmp_path / "out", *options)


@pytest.mark.parametrize("config", [{}, {"num_attention_heads": 5, "head_dim": 64}])
def test_attention_with_unknown_heads_stays_whole_and_says_so(tmp_path, rng, config):
    source = write_source(tmp_path / "source", moe_model(rng)[0], config)
    result = run("convert", source, tmp_path / "out", "--format", "fp8", "--tensor-parallel", 2)
    assert "whole on every tensor-parallel rank: 4 of 6" in result.stderr
    assert read(tmp_path / "out", 1)[1][f"{LAYER}.self_attn.q_proj.weight"].shape == (384, 160)


def test_an_mlp_whose_widths_disagree_stays_whole(tmp_path, rng):
    tensors = {"mlp.fc1.weight": normal(rng, 512, 64), "mlp.fc2.weight": normal(rng, 64, 256)}
    _, last = assert_shards_make_the_whole(
        tmp_path, write_source(tmp_path / "s", tensors), "fp8", 2
    )
    assert [last[name].shape for name in tensors] == [(512, 64), (64, 256)]


PADDLEFORMERS = {"model_type": "ernie4_5", "paddleformers_version": "1.2.0"}
BY_GROUP = ["q0", "q1", "k0", "v0", "q2", "q3", "k1", "v1"]
IN_SECTIONS = ["q0", "q1", "q2", "q3", "k0", "k1", "v0", "v1"]


@pytest.mark.parametrize(
    ("config", "options", "order"),
    [
        (PADDLEFORMERS, [], BY_GROUP),
        ({"fuse_attention_qkv": True}, [], BY_GROUP),
        ({"model_type": "phi3"}, [], IN_SECTIONS),
        ({}, ["--qkv-order", "kv_groups"], BY_GROUP),
        ({"model_type": "ernie4_5"}, ["--qkv-order", "sections"], IN_SECTIONS),
        ({"model_type": "ernie4_5"}, [], None),
        (PADDLEFORMERS | {"model_type": "phi3"}, [], None),
        (PADDLEFORMERS | {"paddleformers_version": "0.3.0"}, [], None),
    ],
)
@pytest.mark.parametrize("ranks", [2, 4])
def test_a_fused_qkv_is_cut_in_its_own_order_or_not_at_all(
    tmp_path, rng, config, options, order, ranks
):
    qkv, o = "attn.qkv_proj.weight", "attn.o_proj.weight"
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128}
    tensors = {qkv: normal(rng, 1024, 64), o: normal(rng, 64, 512)}
    source = write_source(tmp_path / "source", tensors, sizes | config)
    # The order is recorded, so the second conversion needs no option.
    convert(source, tmp_path / "whole", "--format", "block_fp8", *options)
    cutting = "--format", "block_fp8", "--tensor-parallel", ranks
    said = warnings_of(tmp_path / "whole", tmp_path / "cut", *cutting)
    assert ("--qkv-order" in said) == (order is None)
    assert_same_weights(reassemble(tmp_path / "cut", ranks), read(tmp_path / "whole")[0])
    for rank in range(ranks):
        entries = read(tmp_path / "cut", rank)[1]
        if order is None:
            assert all(entry.shard.is_whole() for entry in entries.values())
            continue
        queries, group = [c // 128 for c in entries[o].shard.columns[::128]], rank * 2 // ranks
        held = [order[row // 128] for rows in entries[qkv].shard.rows for row in rows[::128]]
        assert queries == list(range(rank * 4 // ranks, (rank + 1) * 4 // ranks))
        assert held == [*(f"q{head}" for head in queries), f"k{group}", f"v{group}"]


ATTENTION = {"q_proj": (512, 64), "k_proj": (512, 64), "v_proj": (512, 64), "o_proj": (64, 512)}


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ({"in_proj_qkvz": (1536, 64), "out_proj": (64, 512)}, []),
        ({"gate_up_proj": (1024, 64)}, []),
        ({"up_proj": (512, 64), "down_proj": (64, 512), "mixer": (512, 512)}, []),
        ({"down_proj": (16, 64), "up_proj": (64, 16)}, ["--layout", "nk"]),
        (ATTENTION | {"gate_proj": (512, 64)}, []),
        (ATTENTION, ["--exclude", "o_proj"]),
        (ATTENTION, ["--include", "o_proj"]),
    ],
    ids=["linear attention", "one end", "a third layer", "adapter", "gated", "no o", "only o"],
)
def test_a_block_is_cut_at_both_ends_or_at_neither(tmp_path, rng, shapes, options):
    tensors = {
        f"{LAYER}.block.{name}.weight": normal(rng, *shape) for name, shape in shapes.items()
    }
    config = {"hidden_size": 64, "num_attention_heads": 4, "head_dim": 128}
    source = write_source(tmp_path / "source", tensors, config)
    options = "--format", "fp8", "--tensor-parallel", 2, *options
    assert "not cut" in warnings_of(source, tmp_path / "out", *options)
    weights = read(tmp_path / "out", 1)[0]
    assert weights and all(weight.shape == tensors[name].shape for name, weight in weights.items())


def test_a_copied_weight_inside_a_cut_block_is_named(tmp_path, rng):
    source = write_source(tmp_path / "source", *moe_model(rng))
    options = "--format", "fp8", "--tensor-parallel", 2, "--exclude", "k_proj"
    said = warnings_of(source, tmp_path / "out", *options)
    assert f"slice it when loading: {LAYER}.self_attn.k_proj.weight" in said


@pytest.mark.parametrize("ranks", [4, 8])
def test_ranks_that_get_only_zeros_are_a_warning(tmp_path, rng, ranks):
    tensors = {"mlp.fc1.weight": normal(rng, 512, 64), "mlp.fc2.weight": normal(rng, 64, 512)}
    source = write_source(tmp_path / "source", tensors)
    said = warnings_of(source, tmp_path / "out", "--format", "fp8", "--tensor-parallel", ranks)
    assert "4 ranks get only zeros" in said if ranks == 8 else not said


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--expert-parallel", 4], "3 experts for 4 ranks"),
        (["--expert-parallel", 2, "--exclude", "experts"], "is for experts"),
        (["--tensor-parallel", 10**9], "4096 ranks"),
    ],
)
def test_impossible_sharding(tmp_path, rng, options, complaint):
    source = write_source(tmp_path / "source", *moe_model(rng))
    assert complaint in refusal("convert", source, tmp_path / "out", "--format", "fp8", *options)


@given(st.integers(1, 5000), st.sampled_from([1, 128, 384]), st.integers(1, 16))
def test_deal_covers_everything_once_and_evenly(size, unit, ranks):
    shares = deal(size, unit, ranks)
    assert [index for share in shares for index in share] == list(range(size))
    assert all(share.start % unit == 0 for share in shares if share)
    units = [-(-len(share) // unit) for share in shares]
    assert len(units) == ranks and max(units) - min(units) <= 1
