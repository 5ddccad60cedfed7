"""A program written against the manual of release 0.2.0: every name, keyword and flag it shows.

A failure here is a broken promise. Mend the package, and leave these calls as they are.
"""

import json

import numpy as np
import paddle
import pytest
from safetensors.numpy import save_file

import paddle_qgemm as pq
from paddle_qgemm.compat import deep_gemm, fastdeploy, flashinfer, sglang
from support.command import succeed
from support.layer_cases import integer_input, mixture, relative_error, routing
from support.numbers import BF16, FP8, FP16, FP32
from support.tensors import download, upload

# Small integers, so that every product is exact in bfloat16. The weights are 2:4 sparse.
E, M, N, K = 2, 4, 128, 128
_rng = np.random.default_rng(0)
X = _rng.integers(-1, 2, (M, K)).astype(FP32)
W = (_rng.integers(-1, 2, (E, N, K)) * (np.arange(K) % 4 < 2)).astype(FP32)
DENSE = X @ W[0].T
GROUPED = np.concatenate([X[:2] @ W[0].T, X[2:] @ W[1].T])
OFFSETS, COUNTS, INDEX = np.int32([0, 2, 4]), np.int32([2, 2]), np.int32([0, 0, 1, 1])


def fp8(array):
    return upload(array.astype(FP8))


def ones(*shape, dtype=FP32):
    return upload(np.ones(shape, dtype))


def blank(*shape):
    return upload(np.full(shape or (M, N), np.nan, BF16))


def assert_equal(tensor, expected):
    np.testing.assert_array_equal(download(tensor).astype(FP32).reshape(expected.shape), expected)


def packed(values, format="fp8"):
    return pq.pack_quantized(values=values.astype(FP8), scales=1.0, format=format)


def test_packing():
    for pruning in {"prune": "magnitude"}, {"mask": W != 0}:
        weight = pq.pack_weight(weight=W * 448, format="sparse_fp8", **pruning)
        again = pq.PackedWeight(format=weight.format, shape=weight.shape, tensors=weight.tensors)
        np.testing.assert_array_equal(again.dequantize(), W * 448)


def test_joining_and_mxfp4():
    codes = np.uint8([0, 2, 10])[W.astype(int)]  # e2m1's 0, 1 and -1
    exponents = np.full((N, K // 32), 127, np.uint8)
    first, second = (
        pq.pack_quantized(
            values=each[:, ::2] | each[:, 1::2] << 4, scales=exponents, format="mxfp4"
        )
        for each in codes
    )
    joined = pq.join_weights(weights=[first, second])
    np.testing.assert_array_equal(joined.dequantize(), W.reshape(-1, K))
    stacked = pq.stack_experts(weights=[first, second])
    y = pq.matmul(fp8(X), ones(1), stacked, offsets=upload(OFFSETS), promote=False, max_sms=8)
    assert_equal(y, GROUPED)


def test_quantize():
    x = upload(X * 448)
    xq, xs = pq.quantize(x=x, granularity="block", scale_order="column", power_of_two=True)
    assert_equal(xq, X * 448)
    assert_equal(xs, np.ones((M, 1)))
    xq, _ = pq.quantize(upload(X.reshape(E, 2, K)), "tensor", scale=ones(1), counts=upload(COUNTS))
    assert_equal(xq, X)


def test_matmul():
    out = upload(np.zeros((M, N), FP16))
    pq.matmul(
        x=fp8(X),
        x_scale=ones(M, 1),
        weight=packed(W),
        offsets=upload(OFFSETS),
        bias=ones(N),
        out=out,
        out_dtype="float16",
        promote=True,
        batch_invariant=True,
        expected_rows=2,
    )
    assert_equal(out, GROUPED + 1)
    sparse = packed(W, "sparse_fp8")
    assert_equal(pq.matmul(fp8(X.reshape(E, 2, K)), None, sparse, counts=upload(COUNTS)), GROUPED)
    assert_equal(pq.matmul(fp8(X), None, sparse, expert_index=upload(INDEX)), GROUPED)


def moe_case(rng):
    """The two weights, a call's arguments, and its result if the first expert has the id 0."""
    gate_up, down = W / 16, W[..., :64]
    x, (ids, weights) = integer_input(rng, 16, K, dtype=FP32), routing(rng, 16, E, 2)
    call = {"x": upload(x), "topk_ids": upload(ids), "topk_weights": upload(weights)}
    expected = mixture(x, ids, weights, gate_up, down)
    return {"gate_up": packed(gate_up), "down": packed(down)}, call, expected


def test_layers(rng):
    options = {"promote": True, "batch_invariant": True}
    linear = pq.QuantLinear(weight=packed(W[0]), bias=ones(N), **options)
    assert_equal(linear(x=upload(X)), DENSE + 1)
    np.testing.assert_array_equal(linear.weight.dequantize(), W[0])

    weights, call, expected = moe_case(rng)
    moe = pq.QuantMoE(**weights, first_expert=0, total_experts=4, **options)
    assert relative_error(download(moe(**call)), expected) < 0.035


def test_the_blocks_options_and_other_inputs(rng):
    weights, call, expected = moe_case(rng)
    biases = {"gate_up_bias": upload(np.zeros((E, N), FP32)), "down_bias": ones(E, K)}
    moe = pq.QuantMoE(**weights, **biases, activation="swiglu", limit=1e4, max_sms=112)
    assert moe.max_sms == 112
    moe.max_sms = None
    expected += download(call["topk_weights"]).sum(1, keepdims=True)
    xq, xs = pq.quantize(call["x"], "token")
    y = moe(**call | {"x": xq}, x_scale=xs, out_dtype="float32")
    assert relative_error(download(y), expected) < 0.035
    np.testing.assert_array_equal(download(moe.down.bias), np.ones((E, K)))

    x, counts = download(call["x"]), upload(np.int32([8, 8]))
    y = moe.masked(upload(x.reshape(E, 8, K)), counts, None, expected_rows=8, out_dtype="float16")
    ids = np.arange(16)[:, None] // 8
    expected = 1 + mixture(x, ids, np.ones(ids.shape), W / 16, W[..., :64])
    assert relative_error(download(y).reshape(16, K), expected) < 0.035


@pytest.mark.host
@pytest.mark.cpu
def test_checkpoints_and_parallel_layers(rng, tmp_path):
    weights, call, expected = moe_case(rng)
    pq.save(weights={**weights, "w": packed(W[0]), "norm": ones(K)}, path=tmp_path, layout="kn")
    pq.save(pq.load(tmp_path).copy() | {}, tmp_path, force=True)
    loaded = pq.load(path=tmp_path, rank=0, include="*", verify=True)
    assert loaded.layouts == {}
    assert (loaded.layout, list(loaded.tensors), loaded.sources["w"]) == ("kn", ["norm"], ("w",))
    shard = loaded.shards["w"]
    assert (shard.full_shape, shard.experts) == ((N, K), range(1))
    assert (shard.rows, shard.columns) == ((range(N),), range(K))

    options = {"group": None, "promote": True, "batch_invariant": True}
    linear = {"weight": loaded["w"], "shard": shard, "bias": ones(N), **options}
    column = pq.ColumnParallelQuantLinear(**linear, gather_output=True)
    for layer in column, pq.RowParallelQuantLinear(**linear):
        assert_equal(layer(x=upload(X)), DENSE + 1)
    moe = pq.ParallelQuantMoE(**weights, shard=loaded.shards["down"], **options)
    assert relative_error(download(moe(**call)), expected) < 0.035


@pytest.mark.host
def test_models(rng, tmp_path):
    def build():
        return paddle.nn.Sequential(*(paddle.nn.Linear(16, 16) for _ in range(3)))

    model, fresh, x = build(), build(), upload(rng.standard_normal((64, 16), FP32))
    report = pq.quantize_model(
        model=model,
        format="w4a8",
        include="*",
        exclude="2",
        layer_formats={"1": "sparse_fp8"},
        prune="wanda",
        calibration=[x],
        steps=0,
    )
    assert {name: (r.format, r.method, r.note) for name, r in report.items()} == {
        "0": ("w4a8", "gptq", ""),
        "1": ("sparse_fp8", "wanda", ""),
    }
    pq.save_model(model=model, path=tmp_path, force=True)
    pq.load_model(model=fresh, path=tmp_path)
    assert_equal(fresh(x), download(model(x)))


def test_fastdeploys_calls():
    codes = upload(np.full((E, 1, 1, 128, 32), 5, np.uint8))  # each four keep their first two
    meta = fastdeploy.wfp8afp8_gemm_sparse_idx_convert(sparse_idx=codes, batch=E, M=N, K=K)
    kept = W.reshape(E, 2, 64, -1, 4)[..., :2].swapaxes(1, 2).reshape(E, N, K // 2)
    y = fastdeploy.wfp8afp8_sparse_gemm(
        input=fp8(X),
        sparse_idx=meta,
        weight=fp8(kept),
        tokens=upload(OFFSETS),
        weight_scale=ones(E, N),
        ffn_out=blank(),
        token_padding_size=0,
        max_tokens=2,
        is_bfloat16=True,
    )
    assert_equal(y, GROUPED)
    y = fastdeploy.cutlass_scaled_mm(
        a=fp8(X), b=fp8(W[0]), scale_a=ones(M), scale_b=ones(N), out_dtype="float16", bias=ones(N)
    )
    assert_equal(y, DENSE + 1)


def test_sglangs_calls():
    y = sglang.fp8_scaled_mm(
        mat_a=fp8(X),
        mat_b=fp8(W[0]).T,
        scales_a=ones(M),
        scales_b=ones(N),
        out_dtype=paddle.bfloat16,
        bias=ones(N),
    )
    assert_equal(y, DENSE + 1)

    per_tensor, per_token = fp8(0 * X), fp8(0 * X)
    x = upload(X)
    sglang.sgl_per_tensor_quant_fp8(input=x, output_q=per_tensor, output_s=ones(1), is_static=True)
    sglang.sgl_per_token_quant_fp8(input=x, output_q=per_token, output_s=ones(M, 1))
    assert_equal(per_tensor, X)
    assert_equal(per_token, X * 448)

    nibbles = W.astype(np.int8)
    y = sglang.cutlass_w4a8_moe_mm(
        d=blank(),
        a=fp8(X),
        b=upload(nibbles[..., ::2] & 0xF | nibbles[..., 1::2] << 4),
        a_scales=ones(1),
        b_scales=ones(E, 1, N, dtype=BF16),
        experts_offsets=upload(OFFSETS[:-1]),
        problem_sizes=upload(np.int32([[N, 2, K]] * E)),
        a_strides=None,
        b_strides=None,
        d_strides=None,
        s_strides=None,
        chunk_size=128,
        topk=8,
    )
    assert_equal(y, GROUPED)


def test_flashinfers_calls():
    def operands(x, w):
        scales = {"a_scale": ones(*x.shape[:-1], 1), "b_scale": ones(*w.shape[:-2], 1, 1)}
        output = {"out": blank(*x.shape[:-1], N), "out_dtype": "bfloat16"}
        return {"a": fp8(x), "b": fp8(w), **scales, **output}

    mode, by_row = {"scale_major_mode": "K", "mma_sm": 1}, {"scale_granularity_mnk": (1, 128, 128)}
    y = flashinfer.gemm_fp8_nt_groupwise(**operands(X, W[0]), **mode, **by_row, backend="cutlass")
    assert_equal(y, DENSE)
    y = flashinfer.gemm_fp8_nt_blockscaled(**operands(X, W[0]) | {"a_scale": ones(1, 1)}, **mode)
    assert_equal(y, DENSE)
    offsets, index, counts = map(upload, (OFFSETS, INDEX, COUNTS))
    y = flashinfer.group_gemm_fp8_nt_groupwise(**operands(X, W), m_indptr=offsets, **mode, **by_row)
    assert_equal(y, GROUPED)
    y = flashinfer.group_deepgemm_fp8_nt_groupwise(**operands(X, W), m_indices=index, **by_row)
    assert_equal(y, GROUPED)
    y = flashinfer.batch_deepgemm_fp8_nt_groupwise(
        **operands(X.reshape(E, 2, K), W), masked_m=counts, expected_m=2, **by_row
    )
    assert_equal(y, GROUPED)


def test_deep_gemms_calls():
    a, w = (fp8(X), ones(M, 1)), (fp8(W), ones(E, 1, 1))
    assert_equal(deep_gemm.fp8_gemm_nt(a=a, w=(fp8(W[0]), ones(1, 1)), out=blank()), DENSE)
    y = deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a=a, w=w, out=blank(), m_indices=upload(INDEX))
    assert_equal(y, GROUPED)
    a = fp8(X.reshape(E, 2, K)), ones(E, 2, 1)
    y = deep_gemm.m_grouped_fp8_gemm_nt_masked(
        a=a, w=w, out=blank(E, 2, N), masked_m=upload(COUNTS), expected_m=2
    )
    assert_equal(y, GROUPED)


def command(*arguments):
    return succeed(*arguments).stdout


@pytest.mark.host
def test_the_converters_commands(tmp_path):
    source, dest = tmp_path / "model.safetensors", tmp_path / "packed"
    names = "experts.0.down_proj", "experts.1.down_proj", "mlp.up_proj", "mlp.other"
    save_file({f"{name}.weight": W[0] for name in names}, source)
    flags = (
        "--format w4a8 --include *_proj --exclude other --layer-format experts=sparse_fp8 "
        "--prune magnitude --requantize --layout nk --tensor-parallel 1 --expert-parallel 2 "
        "--qkv-order sections --jobs 1 --force --json"
    )
    convert = "convert", source, dest, *flags.split()
    for arguments in (*convert, "--dry-run"), convert, ("inspect", dest, "--json"):
        report = json.loads(command(*arguments))
        assert [(w["name"], w["format"], w["shape"]) for w in report["weights"]] == [
            ("experts.down_proj.weight", "sparse_fp8", [E, N, K]),
            ("mlp.up_proj.weight", "w4a8", [N, K]),
        ]
        assert [tensor["name"] for tensor in report["copied"]] == ["mlp.other.weight"]
        assert (report["version"], report["layout"], report["expert_parallel"]) == (1, "nk", 2)


@pytest.mark.host
def test_recording_and_calibrated_conversion(rng, tmp_path):
    weights, _, _ = moe_case(rng)
    model = paddle.nn.LayerDict({"experts": pq.QuantMoE(**weights)})
    source, samples = tmp_path / "fp8", tmp_path / "samples"
    pq.save_model(model, source)
    with pq.record(model=model, folder=samples, tokens=256, include="experts", exclude=()):
        model.experts(*map(upload, (rng.standard_normal((300, K), FP32), *routing(rng, 300, E, 2))))
    flags = "--format sparse_fp8 --prune calibrated --steps 2 --max-error 0.9 --device cpu --json"
    dest = tmp_path / "pruned"
    report = json.loads(command("convert", source, dest, "--calibration", samples, *flags.split()))
    assert [w["format"] for w in report["weights"]] == ["sparse_fp8"] * 2
    assert all(0 <= w["output_error"] < 0.9 for w in report["weights"])
    assert "experts.down_proj.weight" in command("inspect", dest, "--all", "--no-verify")


@pytest.mark.host
def test_the_other_commands(device):
    assert command("--version") == f"paddle-qgemm {pq.__version__}\n"
    assert "checks passed" in command("check", "--device", device)
    report = json.loads(command("bench", "2x128x128", "--rows", 3, "--format", "fp8", "--json"))
    [result] = report["results"]
    assert (result["format"], result["shape"], result["rows"]) == ("fp8", [2, 128, 128], 3)
    assert result.keys() >= {"us", "share_of_limit", "host_us", "error"}
