"""One rank of test_fastdeploy_ranks.py. Its arguments are FastDeploy's folder and a scratch one."""

import functools
import itertools
import json
import sys
import traceback
from pathlib import Path

import deployment
import model_classes
import numpy as np
import paddle
import paddle.distributed as dist
import tiny_models
from layer_checks import (
    MOE_ERROR,
    Expected,
    assert_close,
    check_each,
    check_forward,
    layers_of,
    router_of,
)

from paddle_qgemm import formats
from paddle_qgemm.storage.samples import read_samples
from support import reference
from support.layer_cases import as_operand, relative_error, through_fp8
from support.numbers import BF16, FP32
from support.tensors import download, upload

MODELS = "qwen3_moe", "ernie_moe"
KINDS = "float", "sharded", "unsharded"
# Every format by every route. The two models take turns.
EVERY = [
    (model, *case)
    for model, case in zip(itertools.cycle(MODELS), itertools.product(formats.NAMES, KINDS))
]
OTHERS = [
    *((model, "block_fp8", "as_it_is") for model in (*MODELS, "deepseek_v3")),
    ("deepseek_v3", "w4a8", "sharded"),
]
CASES = [
    *((parallel, "qwen3_moe", "fp8", "recording") for parallel in ("tensor", "expert")),
    *(("tensor", *case) for case in [*EVERY, *OTHERS, ("qwen2", "fp8", "float")]),
    *(("expert", *case) for case in [*EVERY, *OTHERS]),
    *(("expert", model, "mxfp4", kind) for model in ("gpt_oss", "ernie_vl") for kind in KINDS[:2]),
    *(("both", "ernie_moe", "w4a8", kind) for kind in KINDS),
]
OPTIONS = {
    "tensor": {"tensor_parallel_size": 2},
    "expert": {"data_parallel_size": 2, "enable_expert_parallel": True},
    "both": {"tensor_parallel_size": 2, "enable_expert_parallel": True},
}


def folder_of(scratch, parallel, model, format, kind):
    """Returns a case's checkpoint, and writes it if it is not there."""
    option = "--tensor-parallel" if parallel == "tensor" else "--expert-parallel"
    kind = "float" if kind == "recording" else kind
    options = (option, "2") if kind == "sharded" else ()
    folder = scratch / "_".join([model] if kind == "float" else [model, format, kind, *options])
    if folder.exists():
        return folder
    source = getattr(model_classes, model)()
    if kind == "float":
        return source.save(folder)
    if kind == "as_it_is":
        tensors, config = source.in_block_fp8()
        return source.save(folder, tensors, quantization_config=config)
    floats = folder_of(scratch, parallel, model, format, "float")
    return tiny_models.convert(floats, folder, format, *options)


def run(scratch, group, parallel, model, format, kind):
    if kind == "recording":
        return check_recording(scratch, group, parallel)
    folder, flag = folder_of(scratch, parallel, model, format, kind), tiny_models.flag(format)
    loaded = deployment.load(folder, flag, rank=group.rank, group=group, **OPTIONS[parallel])
    source = getattr(model_classes, model)()
    floats = [] if kind == "as_it_is" else [("kv_b_proj", None)]
    expect = functools.partial(Expected, source, format, kind != "float", floats)
    if parallel != "tensor":
        for name, layer in layers_of(loaded, source).items():
            if name.endswith(".experts"):
                check_phases(loaded, name, layer, expect(), group.rank)
    if parallel == "both":  # the ranks then share tokens in the MoE layers, and not channels
        whole = r"1\.self_attn\.o_proj|shared_experts"
        check_each(loaded, expect(rank=group.rank, ranks=2, whole=whole), skip=r"\.experts")
    elif parallel == "expert":
        check_each(loaded, expect(), skip=r"\.experts")
    elif model == "deepseek_v3":
        check_each(loaded, expect(rank=group.rank, ranks=2))
    else:
        logits = check_forward(loaded, expect(rank=group.rank, ranks=2))
        alone = deployment.logits(
            deployment.load(folder_of(scratch, parallel, model, format, "float"), flag),
            tiny_models.TOKENS,
        )
        # The layers were checked before their all-reduce, so this is for that alone. The median
        # passes over a token that the roundings send to another expert.
        assert np.median(list(map(relative_error, logits, alone))) < 0.15


@paddle.no_grad()
def check_recording(scratch, group, parallel):
    """The first rank writes its own tokens, with the ids of all the ranks' experts."""
    samples, source = scratch / f"samples_{parallel}", tiny_models.qwen3_moe()
    keys = {"quantization": "qgemm_fp8", "record": str(samples), "record_include": "*"}
    folder = folder_of(scratch, parallel, "qwen3_moe", "fp8", "float")
    flag = json.dumps(keys | {"record_tokens": 40})
    loaded = deployment.load(folder, flag, rank=group.rank, group=group, **OPTIONS[parallel])
    name, seen = "model.layers.1.mlp.experts", []
    layer = layers_of(loaded, source)[name]
    apply = layer.quant_method.apply

    def in_bfloat16(layer, x, *args, **options):
        """DeepEP takes nothing else, and Paddle's CPU wheel runs the rest only in float32."""
        seen.append(download(x).astype(BF16))
        return apply(layer, upload(seen[-1]), *args, **options).astype("float32")

    layer.quant_method.apply = in_bfloat16
    for phase in "prefill", "decode":
        layer.fd_config.model_config.moe_phase.phase = phase
        deployment.logits(
            loaded, np.arange(20) + 20 * len(seen) + (parallel == "expert") * group.rank
        )
    if group.rank == 0:
        recorded, x = read_samples(samples), np.concatenate(seen)
        np.testing.assert_array_equal(recorded[name].read("x"), x)
        ids, _ = Expected(source, "fp8").routing(name, x)
        np.testing.assert_array_equal(recorded[name].read("ids"), ids)
        assert recorded[name].origin.shape[0] == tiny_models.EXPERTS
        assert "model.layers.0.self_attn.qkv_proj" in recorded
        assert ("model.layers.0.self_attn.o_proj" in recorded) == (parallel == "expert")


@paddle.no_grad()
def check_phases(model, name, layer, expected, rank):
    assert layer.packed.down.weight.shape[0] == tiny_models.EXPERTS // 2
    # One token goes to two experts at most, so some rank or expert receives nothing.
    for phase, tokens in itertools.product(("prefill", "decode"), [(19, 7), (0, 1), (0, 0)]):
        layer.fd_config.model_config.moe_phase.phase = phase
        rng, hooked = np.random.default_rng(rank), []
        x = rng.standard_normal((tokens[rank], tiny_models.HIDDEN)).astype(BF16)
        y = layer.quant_method.apply(
            layer,
            upload(x),
            router_of(model, layer),
            lambda topk_ids, to=hooked: to.append(topk_ids),
        )
        ids, weights = expected.routing(name, x)
        np.testing.assert_array_equal(hooked[0].numpy(), ids)
        assert y.dtype == paddle.bfloat16
        rows = as_operand(x, expected.format) if phase == "prefill" else delivered(x, expected)
        sums = expected.experts(name, rows, ids, weights)
        assert_close(download(y), sums, MOE_ERROR, f"{phase} of {tokens}")


def delivered(x, expected):
    """Low-latency dispatch quantizes in blocks. Other formats then take one scale a token."""
    if formats.get(expected.format).weight_only:
        return x
    rows = through_fp8(x, "block_fp8")
    if expected.format == "block_fp8":
        return rows
    codes, scales = reference.quantize(rows.astype(FP32), "token", power_of_two=True)
    return codes.astype(np.float64) * scales


if __name__ == "__main__":
    paddle.set_device("cpu")
    dist.init_parallel_env()
    scratch, group = Path(sys.argv[2]), dist.new_group([0, 1])
    deployment.start(sys.argv[1], scratch)
    results = {}
    for case in CASES:
        try:
            run(scratch, group, *case)
            results["-".join(case)] = "passed"
        except Exception:
            results["-".join(case)] = traceback.format_exc()
            break  # the other rank may be waiting in a collective
        finally:
            (scratch / f"{group.rank}.json").write_text(json.dumps(results))
    else:
        dist.barrier()
