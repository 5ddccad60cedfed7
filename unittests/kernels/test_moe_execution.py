"""A mixture of experts gives the same results again, in a CUDA graph, on streams and in threads."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import paddle
import pytest

from support.accuracy import assert_same_bits
from support.moe_problems import (
    CROWDED,
    FEW,
    LIMIT,
    MANY,
    ONE,
    SIZES,
    SOME,
    Block,
    Size,
    fp8_tokens,
)
from support.numbers import BF16, FP32
from support.problems import KINDS_OF_FORMAT, SUMS
from support.tensors import captured, download, overwrite, upload

every_format = pytest.mark.parametrize("format", KINDS_OF_FORMAT)
every_size = pytest.mark.parametrize("size", SIZES, ids=str)


def inexact_inputs(block):
    """Sums of these depend on their order."""
    x = block.rng.standard_normal((block.size.tokens, block.size.hidden)).astype(BF16)
    return x, *block.routing()


@every_format
@pytest.mark.parametrize("size", [*SIZES, Size(1, 8, 8, 2048, 128)], ids=str)
def test_repeated_calls_are_identical(rng, device, format, size):
    block = Block(rng, format, size)
    tensors = [upload(each) for each in inexact_inputs(block)]
    first, *others = [block.layer(*tensors) for _ in range(3 if device == "cpu" else 100)]
    first = download(first)
    assert np.isfinite(first.astype(FP32)).all()
    for out in others:
        assert_same_bits(download(out), first)


@pytest.mark.parametrize(("format", "promote"), SUMS)
@pytest.mark.parametrize(("hidden", "inner"), [(1024, 256), (200, 136)])
def test_a_batch_invariant_token_ignores_the_others(rng, format, promote, hidden, inner):
    size = Size(700, 2, 3, hidden, inner)
    block = Block(rng, format, size, biases=FP32, promote=promote, batch_invariant=True)
    block.run_and_check(*block.inputs())
    inputs = inexact_inputs(block)
    out = block(*inputs)
    for tokens in 1, 2, 9, 33, 150:
        some = slice(77, 77 + tokens)
        assert_same_bits(block(*(each[some] for each in inputs)), out[some], f"{tokens} tokens")


@pytest.mark.gpu
@every_format
@every_size
@pytest.mark.parametrize("scale_per", [None, "block"])
def test_a_graph_replays_with_new_routing(rng, format, size, scale_per):
    block = Block(rng, format, size, biases=FP32, limit=LIMIT)

    def draw():
        """Returns the call's arrays, and the tokens' values."""
        x, ids, weights = block.inputs()
        if scale_per is None:
            return {"x": x, "topk_ids": ids, "topk_weights": weights}, x
        codes, scales, x = fp8_tokens(rng, x.shape, scale_per)
        return {"x": codes, "topk_ids": ids, "topk_weights": weights, "x_scale": scales}, x

    tensors = {name: upload(array) for name, array in draw()[0].items()}
    with captured(lambda: block.layer(**tensors)) as (replay, out):
        for reroute in [lambda ids: ids, np.zeros_like, lambda ids: ids - 2, lambda ids: ids - 9]:
            arrays, x = draw()
            arrays["topk_ids"] = reroute(arrays["topk_ids"])
            for name, array in arrays.items():
                overwrite(tensors[name], array)
            replay()
            block.check(download(out), x, arrays["topk_ids"], arrays["topk_weights"])
            assert_same_bits(download(out), download(block.layer(**tensors)))


@pytest.mark.gpu
@every_format
@every_size
@pytest.mark.parametrize("scale_per", [None, "block"])
def test_a_graph_replays_with_new_counts(rng, format, size, scale_per):
    block = Block(rng, format, size)
    x, some = block.masked_inputs()
    given, scales, x = fp8_tokens(rng, x.shape, scale_per) if scale_per else (x, None, x)
    tensors = upload(given), upload(0 * some), upload(scales)
    with captured(lambda: block.layer.masked(*tensors, expected_rows=4)) as (replay, out):
        for counts in some, 0 * some, some[::-1], np.full_like(some, size.tokens):
            overwrite(tensors[1], counts)
            replay()
            block.check_masked(download(out), x, counts)


@pytest.mark.gpu
@every_format
@pytest.mark.parametrize("size", [ONE, FEW, MANY, CROWDED], ids=str)
def test_blocks_in_a_row_see_what_the_one_before_wrote(rng, format, size):
    """Only in a graph do the launches follow each other closely enough to overlap."""
    block = Block(rng, format, size, limit=LIMIT)
    x, ids, weights = map(upload, inexact_inputs(block))

    def chain(between):
        y = x
        for _ in range(4):
            y = block.layer(y, ids, weights)
            between()
        return y

    with captured(lambda: chain(lambda: None)) as (replay, out):
        for _ in range(3):
            for tensor, array in zip((x, ids, weights), inexact_inputs(block), strict=True):
                overwrite(tensor, array)
            replay()
            assert_same_bits(download(out), download(chain(paddle.device.synchronize)))


@pytest.mark.gpu
@every_format
def test_several_streams_at_once(rng, format):
    blocks = [Block(rng, format, size, max_sms=60) for size in (ONE, FEW, MANY)]
    inputs = [block.inputs() for block in blocks]
    lanes = [(paddle.device.Stream(), [upload(each) for each in arrays], []) for arrays in inputs]
    paddle.device.synchronize()
    for _ in range(20):
        for block, (stream, tensors, outs) in zip(blocks, lanes, strict=True):
            with paddle.device.stream_guard(stream):
                outs.append(block.layer(*tensors))
    paddle.device.synchronize()
    for block, arrays, (_, _, (first, *others)) in zip(blocks, inputs, lanes, strict=True):
        block.check(download(first), *arrays)
        for out in others:
            assert_same_bits(download(out), download(first))


def test_one_layer_called_from_several_threads(rng):
    block = Block(rng, "w4a8", SOME)
    batches = []
    for tokens in 1, 3, 40, 150:
        block.size = replace(SOME, tokens=tokens)
        batches.append(block.inputs())

    def work(tensors):
        return [block.layer(*tensors) for _ in range(10)][-1]

    with ThreadPoolExecutor(4) as pool:
        outs = list(pool.map(work, [[upload(each) for each in batch] for batch in batches]))
    for out, batch in zip(outs, batches, strict=True):
        block.check(download(out), *batch)
