"""One rank of test_parallel_layers.py. Its argument is the folder with that test's files."""

import logging
import sys
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist

import paddle_qgemm as pq


def linear(layer, checkpoint, name, **options):
    weight = f"{name}.weight"
    bias = checkpoint.tensors[f"{name}.bias"]
    return layer(checkpoint[weight], checkpoint.shards[weight], bias, **options)


def run(checkpoint, x, ids, weights):
    """Yields each layer's name and result. It runs just as well on one unsharded checkpoint."""
    for mlp in ("wide", "narrow"):
        up = linear(pq.ColumnParallelQuantLinear, checkpoint, f"{mlp}.up_proj")
        down = linear(pq.RowParallelQuantLinear, checkpoint, f"{mlp}.down_proj")
        yield mlp, down(up(x))
    yield "no_rows", down(up(x[:0]))
    for name in ("fused.gate_up_proj", "narrow.up_proj"):
        gathering = linear(pq.ColumnParallelQuantLinear, checkpoint, name, gather_output=True)
        yield name, gathering(x)
    yield "no_rows_gathered", gathering(x[:0])

    gate_up, down = "moe.experts.gate_up_proj.weight", "moe.experts.down_proj.weight"
    moe = pq.ParallelQuantMoE(checkpoint[gate_up], checkpoint[down], checkpoint.shards[down])
    yield "moe", moe(x, ids, weights)
    yield "no_tokens", moe(x[:0], ids[:0], weights[:0])
    yield "static_moe", paddle.jit.to_static(moe)(x, ids, weights)

    biases = {name: checkpoint.tensors[f"moe.{name}"] for name in ("gate_up_bias", "down_bias")}
    shard, options = checkpoint.shards[down], {"activation": "swiglu_oai", "limit": 1.3}
    moe = pq.ParallelQuantMoE(checkpoint[gate_up], checkpoint[down], shard, **biases, **options)
    yield "biased_moe", moe(x, ids, weights)
    xq, xs = pq.quantize(x, "block")
    yield "fp8_moe", moe(xq, ids, weights, x_scale=xs, out_dtype="float32")
    rows = paddle.stack([x.astype("float32")] * len(shard.experts))
    y = moe.masked(rows, paddle.full([len(rows)], len(x), "int32"))
    for expert, out in zip(shard.experts, y.astype("float32"), strict=True):
        yield f"masked_{expert}", out


def record(folder, name, rank=None):
    """Records an MLP and a mixture; and the mixture's masked call, or why that is refused."""
    x, ids, weights = map(paddle.to_tensor, np.load(folder / "inputs.npz").values())
    checkpoint = pq.load(folder / name, rank=rank)
    gate_up, down = "moe.experts.gate_up_proj.weight", "moe.experts.down_proj.weight"
    model = paddle.nn.LayerDict(
        {
            "up": linear(pq.ColumnParallelQuantLinear, checkpoint, "wide.up_proj"),
            "down": linear(pq.RowParallelQuantLinear, checkpoint, "wide.down_proj"),
            "moe": pq.ParallelQuantMoE(
                checkpoint[gate_up], checkpoint[down], checkpoint.shards[down]
            ),
        }
    )
    with pq.record(model, folder / f"samples_of_{name}_routed", tokens=30):
        for _ in range(3):
            model.down(model.up(x)), model.moe(x, ids, weights)
    rows = paddle.stack([x] * len(checkpoint.shards[down].experts))
    logging.getLogger("paddle_qgemm").addHandler(logging.FileHandler(folder / f"{name}_{rank}.txt"))
    with pq.record(model, folder / f"samples_of_{name}_masked", include="experts"):
        model.moe.masked(rows, paddle.full([len(rows)], 2, "int32"))


def results(folder, name, rank=None):
    x, ids, weights = map(paddle.to_tensor, np.load(folder / "inputs.npz").values())
    outputs = run(pq.load(folder / name, rank=rank), x.astype("bfloat16"), ids, weights)
    return {layer: y.astype("float32").numpy() for layer, y in outputs}


if __name__ == "__main__":
    paddle.set_device("cpu")
    dist.init_parallel_env()
    folder, rank = Path(sys.argv[1]), dist.get_rank()
    for sharded in sorted(folder.glob("*_parallel")):
        np.savez(f"{sharded}_{rank}.npz", **results(folder, sharded.name, rank))
    for split in "tensor", "expert":
        record(folder, f"fp8_{split}_parallel", rank)
    try:
        results(folder, "fp8_tensor_parallel", rank=0)
    except ValueError as error:
        (folder / f"same_shard_{rank}.txt").write_text(str(error))
    dist.barrier()
