"""Small source checkpoints, the command, and a NumPy view of what it wrote."""

import hashlib
import json
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from paddle_qgemm import formats
from paddle_qgemm.storage.manifest import read_manifest
from paddle_qgemm.storage.parts import read_parts
from support.command import report_of, run, succeed

DATA = Path(__file__).parent / "data"
COMMAND = [sys.executable, "-m", "paddle_qgemm.cli"]
BF16, FP8 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn
ASIDES = "warning: ", "progress: "
LAYER = "model.layers.0"
EXPERTS = f"{LAYER}.mlp.experts"


def normal(rng, *shape):
    return (rng.standard_normal(shape, np.float32) * 0.02).astype(BF16)


def moe_model(rng, hidden=160, inner=192, experts=3, heads=6, kv_heads=3, head=64):
    """The tensors and config of a one-layer model, named as Qwen and DeepSeek name them."""
    shapes = {
        "model.embed_tokens.weight": (50, hidden),
        "lm_head.weight": (50, hidden),
        f"{LAYER}.input_layernorm.weight": (hidden,),
        f"{LAYER}.self_attn.q_proj.weight": (heads * head, hidden),
        f"{LAYER}.self_attn.k_proj.weight": (kv_heads * head, hidden),
        f"{LAYER}.self_attn.v_proj.weight": (kv_heads * head, hidden),
        f"{LAYER}.self_attn.o_proj.weight": (hidden, heads * head),
        f"{LAYER}.mlp.gate.weight": (experts, hidden),
    }
    for expert in range(experts):
        shapes[f"{EXPERTS}.{expert}.gate_proj.weight"] = inner, hidden
        shapes[f"{EXPERTS}.{expert}.up_proj.weight"] = inner, hidden
        shapes[f"{EXPERTS}.{expert}.down_proj.weight"] = hidden, inner
    config = {
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head,
    }
    return {name: normal(rng, *shape) for name, shape in shapes.items()}, config


def stacked(tensors, *projections):
    """[E, N, K] from each expert's `projections`, one below the other."""
    count = sum(name.endswith(f".{projections[0]}.weight") for name in tensors)
    rows = [[tensors[f"{EXPERTS}.{e}.{p}.weight"] for p in projections] for e in range(count)]
    return np.stack([np.concatenate(expert) for expert in rows])


def write_source(folder, tensors, config=None, shards=1, writer="pt"):
    folder.mkdir()
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config, indent=2))
    files = [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)]
    files = files if shards > 1 else ["model.safetensors"]
    places = {name: files[index % shards] for index, name in enumerate(tensors)}
    for file in files:
        own = {
            name: np.asarray(t, order="C") for name, t in tensors.items() if places[name] == file
        }
        save_file(own, folder / file, {"format": writer} if writer else None)
    if shards > 1:
        index = json.dumps({"weight_map": places}, indent=2)
        (folder / "model.safetensors.index.json").write_text(index)
    return folder


def format_options(format):
    return ["--format", format, *(["--prune", "magnitude"] if format == "sparse_fp8" else [])]


def convert(source, dest, *options):
    """Returns the report."""
    return report_of("convert", source, dest, *options)


def warnings_of(source, dest, *options):
    """Returns what a conversion that succeeds warns of."""
    result = succeed("convert", source, dest, *options)
    return "\n".join(line for line in result.stderr.splitlines() if line.startswith("warning: "))


def refusal(*arguments):
    """Returns the one line with which the command fails."""
    result = run(*arguments)
    assert (result.exit_code, result.stdout) == (1, "")
    (line,) = (line for line in result.stderr.splitlines() if not line.startswith(ASIDES))
    assert line.startswith("error: ")
    return line


def read(folder, rank=0):
    """One rank's dequantized weights, their entries, and the other tensors."""
    weights, entries, tensors = {}, {}, {}
    for part in read_parts(folder, read_manifest(folder), rank):
        entries |= part.entries
        tensors |= {name: tensor.read() for name, tensor in part.tensors.items()}
        for name, entry in part.entries.items():
            format = formats.get(entry.format)
            arrays = {key: array.read() for key, array in part.arrays[name].items()}
            weights[name] = format.dequantize(*format.unpack(arrays, entry.shape))
    return weights, entries, tensors


def reassemble(folder, ranks):
    """Follows only what docs/folders.md says of shards. What no rank holds stays NaN."""
    whole = {}
    for rank in range(ranks):
        weights, entries, _ = read(folder, rank)
        for name, weight in weights.items():
            shard = entries[name].shard
            full = whole.setdefault(name, np.full(shard.full_shape, np.nan, np.float32))
            full, weight = (a.reshape(-1, *a.shape[-2:]) for a in (full, weight))
            held = sum(map(len, shard.rows))
            padding = (weight.shape[1] - held) // len(shard.rows)
            start = 0
            for rows in shard.rows:
                piece = weight[:, start : start + len(rows), : len(shard.columns)]
                full[np.ix_(shard.experts, rows, shard.columns)] = piece
                piece[:] = 0
                start += len(rows) + padding
            assert not weight.any(), "padding must be zeros"
    return whole


def rounded(weight, format):
    """What quantizing the whole weight in one piece gives."""
    options = {"prune": "magnitude"} if format == "sparse_fp8" else {}
    return formats.get(format).dequantize(*formats.get(format).quantize(weight, **options))


def digest(weight):
    """Of float32 numbers, with no negative zeros."""
    return hashlib.sha256((weight + np.float32(0)).tobytes()).hexdigest()


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def assert_same_weights(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_array_equal(actual[name], expected[name], name, strict=True)
