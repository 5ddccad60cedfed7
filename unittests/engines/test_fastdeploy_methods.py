"""The methods in bfloat16. With --gpu they replay in a CUDA graph.

They run inside FastDeploy's own layers, or without --fastdeploy inside those of `no_fastdeploy`.
On a plug-in device Paddle's own operators cannot be captured. So the router and DeepEP hand over
tensors that the test writes between replays, and all that is captured is the method's own work.
"""

import contextlib
from types import SimpleNamespace

import deep_ep_stand_in
import deployment
import no_fastdeploy
import numpy as np
import paddle
import pytest
import tiny_models
from layer_checks import MOE_ERROR, Expected, assert_close
from tiny_models import EXPERTS, HIDDEN, TOP_K

import paddle_qgemm as pq
from paddle_qgemm import formats
from support import reference
from support.accuracy import TENSOR_CORE, assert_same_bits
from support.layer_cases import as_operand, routing
from support.moe_problems import TOKEN_ERROR
from support.numbers import BF16, BLOCK, FP8, FP32
from support.tensors import captured, download, overwrite, upload

pytestmark = pytest.mark.usefixtures("configure", "in_bfloat16")

every_format = pytest.mark.parametrize("format", formats.NAMES)

SOURCE = tiny_models.qwen3_moe()
ATTENTION, MLP = "model.layers.0.self_attn", "model.layers.0.mlp"
MOE = "model.layers.1.mlp.experts"
TOKENS, REPLAYS = 24, 3


@pytest.fixture(scope="module")
def configure(request, tmp_path_factory):
    folder = SOURCE.save(tmp_path_factory.mktemp("methods") / "model")
    is_real = request.config.option.fastdeploy
    if is_real:
        request.getfixturevalue("fastdeploy")
    engine = deployment if is_real else no_fastdeploy
    with contextlib.nullcontext() if is_real else no_fastdeploy.installed():
        yield lambda format, **options: engine.configure(
            folder, tiny_models.flag(format), **options
        )


@pytest.fixture
def replayed(device):
    """Like `captured`. The CPU has no graphs, so there a replay calls again."""

    @contextlib.contextmanager
    def repeated(call):
        result = call()
        yield lambda: overwrite(result, download(call())), result

    return repeated if device == "cpu" else captured


def linear(fd_config, name):
    from fastdeploy.model_executor.layers import linear

    parent, _, last = name.rpartition(".")
    if last == "qkv_proj":
        layer, parts = linear.QKVParallelLinear(fd_config, name), ("q", "k", "v")
    elif last == "up_gate_proj":
        width, parts = 2 * tiny_models.DENSE_WIDTH, ("gate", "up")
        layer = linear.MergedColumnParallelLinear(fd_config, name, HIDDEN, width)
    else:
        width, parts = SOURCE.tensors[f"{name}.weight"].shape[1], (None,)
        layer = linear.RowParallelLinear(fd_config, name, width, HIDDEN, reduce_results=False)
    items = dict(fd_config.quant_config.folder(fd_config).items(()))
    for part in parts:  # as a model's `load_weights` does
        matrix = items[f"{parent}.{part}_proj.weight" if part else f"{name}.weight"]
        layer.weight.weight_loader(layer.weight, matrix, part)
    layer.quant_method.check(layer)
    layer.quant_method.pack(layer)
    return layer


def experts(fd_config):
    from fastdeploy.model_executor.layers.moe.moe import FusedMoE

    sizes = {"moe_intermediate_size": tiny_models.EXPERT_WIDTH, "num_experts": EXPERTS}
    layer = FusedMoE(fd_config, reduce_results=False, top_k=TOP_K, layer_idx=1, **sizes)
    layer.quant_method.check(layer)
    layer.quant_method.pack(layer)
    return layer


@pytest.fixture
def router(rng, monkeypatch):
    """Its `gate` is for the layer, and `reroute` writes and returns new ids and weights."""
    from fastdeploy.model_executor.ops import gpu

    def reroute():
        arrays = routing(rng, TOKENS, EXPERTS, TOP_K, np.int64)
        for tensor, array in zip(chosen, arrays, strict=True):
            overwrite(tensor, array)
        return arrays

    chosen = [upload(array) for array in routing(rng, TOKENS, EXPERTS, TOP_K, np.int64)]
    logits = upload(np.zeros((TOKENS, EXPERTS), FP32))
    monkeypatch.setattr(gpu, "moe_topk_select", lambda *_: chosen)
    return SimpleNamespace(gate=lambda x: logits, reroute=reroute, chosen=chosen)


def tokens(rng, *shape):
    return rng.standard_normal(shape, FP32).astype(BF16)


@every_format
@pytest.mark.parametrize(
    "name", [f"{ATTENTION}.qkv_proj", f"{MLP}.up_gate_proj", f"{MLP}.down_proj"]
)
def test_a_linear_layer_replays(rng, configure, replayed, format, name):
    layer = linear(configure(format), name)
    x = upload(tokens(rng, TOKENS, layer.input_size))
    with replayed(lambda: layer(x)) as (replay, y):
        for _ in range(REPLAYS):
            overwrite(x, values := tokens(rng, *x.shape))
            replay()
            product, _ = Expected(SOURCE, format).linear(name, values)
            assert_close(download(y), product, TENSOR_CORE.norm, name)
            assert_same_bits(download(y), download(layer(x)))


@every_format
def test_experts_replay_with_new_routing(rng, configure, replayed, router, format):
    layer, x = experts(configure(format)), upload(tokens(rng, TOKENS, HIDDEN))
    own = pq.QuantMoE(layer.packed.gate_up.weight, layer.packed.down.weight)
    with replayed(lambda: layer(x, router.gate)) as (replay, y):
        for _ in range(REPLAYS):
            overwrite(x, values := tokens(rng, *x.shape))
            chosen = router.reroute()
            replay()
            sums = Expected(SOURCE, format).experts(MOE, as_operand(values, format), *chosen)
            assert_close(download(y), sums, TOKEN_ERROR, MOE)
            assert_same_bits(download(y), download(own(x, *router.chosen)))


def first_of_two_ranks(configure, format, phase):
    group = SimpleNamespace(rank=0, world_size=2)
    fd_config = configure(format, data_parallel_size=2, enable_expert_parallel=True, group=group)
    fd_config.model_config.moe_phase.phase = phase
    return experts(fd_config)


@every_format
def test_the_decode_phase_replays_with_new_counts(
    rng, configure, replayed, router, monkeypatch, format
):
    layer, capacity = first_of_two_ranks(configure, format, "decode"), 32
    is_fp8 = not formats.get(format).weight_only
    codes = upload(np.zeros((2, capacity, HIDDEN), FP8 if is_fp8 else BF16))
    scales = upload(np.ones((2, HIDDEN // BLOCK, capacity), FP32))
    counts, x = upload(np.zeros(2, np.int32)), upload(tokens(rng, TOKENS, HIDDEN))
    rows = (codes, deep_ep_stand_in.column_major(scales)) if is_fp8 else codes
    received, buffer = {is_fp8: (rows, counts, None, None, None)}, deep_ep_stand_in.Buffer
    monkeypatch.setattr(buffer, "low_latency_dispatch", lambda *_, use_fp8, **__: received[use_fp8])
    monkeypatch.setattr(buffer, "low_latency_combine", lambda _, y, *__, **___: (y, None, None))

    with replayed(lambda: layer(x, router.gate)) as (replay, y):
        for sizes in (5, 17), (0, capacity), (9, 0):
            # With such scales the formats that take one scale a token lose nothing more.
            fp8, steps = reference.quantize(tokens(rng, *codes.shape), "block", power_of_two=True)
            values = fp8.astype(FP32) * steps.repeat(BLOCK, axis=-1)
            sent = fp8 if is_fp8 else values.astype(BF16)
            for tensor, array in (codes, sent), (scales, steps.swapaxes(1, 2)), (counts, sizes):
                overwrite(tensor, array)
            replay()
            eager = download(layer(x, router.gate))
            for expert, size in enumerate(sizes):
                chosen = np.full((size, 1), expert), np.ones((size, 1))
                rows = Expected(SOURCE, format).experts(MOE, values[expert, :size], *chosen)
                assert_close(download(y)[expert, :size], rows, TOKEN_ERROR, MOE)
                assert_same_bits(download(y)[expert, :size], eager[expert, :size])


@every_format
@pytest.mark.parametrize("worst_tokens", [0, 512])
def test_the_prefill_phase_sends_what_the_format_takes_and_takes_turns(
    rng, configure, router, monkeypatch, format, worst_tokens
):
    """It is never captured, as its sizes depend on the routing. Here all tokens stay at home."""
    layer, steps = first_of_two_ranks(configure, format, "prefill"), []
    layer.quant_method.ep_prefill_runner.num_worst_tokens = worst_tokens
    done = deep_ep_stand_in.event(lambda: steps.append("wait"))

    def dispatch(_, x, topk_idx, topk_weights, **__):
        steps.append("dispatch")
        if formats.get(format).weight_only:
            assert x.dtype == paddle.bfloat16
        else:
            assert (x[0].dtype, x[1].shape) == (paddle.float8_e4m3fn, [TOKENS, HIDDEN // BLOCK])
        return x, topk_idx, topk_weights, None, None, done

    def combine(_, x, **__):
        steps.append("combine")
        return x, None, done

    monkeypatch.setattr(deep_ep_stand_in.Buffer, "dispatch", dispatch)
    monkeypatch.setattr(deep_ep_stand_in.Buffer, "combine", combine)
    monkeypatch.setattr(layer.quant_method, "_take_turns", lambda: steps.append("yield"))
    x, (ids, weights) = tokens(rng, TOKENS, HIDDEN), router.reroute()
    y = layer(upload(x), router.gate)
    sums = Expected(SOURCE, format).experts(MOE, as_operand(x, format), ids, weights * (ids < 2))
    assert_close(download(y), sums, TOKEN_ERROR, MOE)
    order = "{} yield wait" if worst_tokens else "yield {} wait"
    assert " ".join(steps) == " ".join(map(order.format, ["dispatch", "combine"]))


def test_tokens_whose_width_fp8_cannot_carry_are_sent_in_bfloat16(
    rng, configure, router, monkeypatch
):
    monkeypatch.setattr("paddle_qgemm.engines.fastdeploy.moe.TILE", 3 * BLOCK)
    layer, counts = first_of_two_ranks(configure, "fp8", "decode"), upload(np.int32([4, 4]))
    rows, buffer = tokens(rng, 2, 4, HIDDEN), deep_ep_stand_in.Buffer
    received = {False: (upload(rows), counts, None, None, None)}
    monkeypatch.setattr(buffer, "low_latency_dispatch", lambda *_, use_fp8, **__: received[use_fp8])
    monkeypatch.setattr(buffer, "low_latency_combine", lambda _, y, *__, **___: (y, None, None))
    y = download(layer(upload(tokens(rng, TOKENS, HIDDEN)), router.gate))
    chosen = np.ones((4, 1), int), np.ones((4, 1))
    sums = Expected(SOURCE, "fp8").experts(MOE, as_operand(rows[1], "fp8"), *chosen)
    assert_close(y[1], sums, TOKEN_ERROR, MOE)


@pytest.mark.cpu
@pytest.mark.fastdeploy
@pytest.mark.parametrize("format", ["block_fp8", "w4a8"])
@pytest.mark.parametrize("rank", range(4))
def test_four_ranks_share_kv_heads_and_may_be_idle(rng, configure, router, format, rank):
    fd_config = configure(format, tensor_parallel_size=4, rank=rank)
    expected = Expected(SOURCE, format, rank=rank, ranks=4)
    for name in "qkv_proj", "o_proj", "up_gate_proj", "down_proj":
        name = f"{MLP if 'gate' in name or 'down' in name else ATTENTION}.{name}"
        layer = linear(fd_config, name)
        x = tokens(rng, TOKENS, layer.packed.weight.shape[1])
        assert_close(download(layer(upload(x))), *expected.linear(name, x), name)
    x, chosen = tokens(rng, TOKENS, HIDDEN), router.reroute()
    sums = expected.experts(MOE, as_operand(x, format), *chosen)
    assert_close(download(experts(fd_config)(upload(x), router.gate)), sums, MOE_ERROR, MOE)
