"""A quantized checkpoint as a stream of named tensors and pieces."""

import glob
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import paddle
import safetensors

from ...formats import block_fp8, e4m3
from ...formats.checks import check_scales
from ...models.checkpoint import Checkpoint, load
from ...operators.weight import PackedWeight
from ...storage.manifest import read_manifest
from ...storage.names import KV_GROUPS
from ...storage.shards import Shard
from .packing import about
from .pieces import Packed, Piece, host_view

Weights = Iterator[tuple[str, paddle.Tensor | Piece]]

_LAYER = re.compile(r"\.(\d+)\.")
_STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def block_fp8_weights(tensors: Iterable[tuple[str, Any]], model_format: str) -> Weights:
    """Pair each FP8 weight with its scales, under Hugging Face's names or FastDeploy's."""
    waiting: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
    for name, tensor in tensors:
        layer, _, suffix = name.rpartition(".")
        if suffix in ("weight_scale_inv", "weight_scale"):
            waiting[layer]["scale"] = host_view(tensor).astype(np.float32)
        elif suffix == "quant_weight" or tensor.dtype == paddle.float8_e4m3fn:
            waiting[layer]["data"] = host_view(tensor).view(e4m3.DTYPE)
        else:
            yield name, tensor
            continue
        if len(waiting[layer]) < 2:
            continue
        arrays = waiting.pop(layer)
        if model_format != "torch":
            arrays = {key: array.T for key, array in arrays.items()}
        shape, name = arrays["data"].shape, f"{layer}.weight"
        with about(layer):
            check_scales(arrays["scale"], block_fp8.scale_shape(shape))
        yield name, Piece.whole(name, Packed(block_fp8.FORMAT.name, shape, arrays))
    for layer, arrays in waiting.items():
        lacks = "scales" if "data" in arrays else "FP8 weight"
        raise ValueError(f"the checkpoint lacks the {lacks} of {layer}; check that it is whole")


def rank_of(folder: Path, parallel: Any) -> int:
    """Return which of a converted folder's ranks this one is."""
    manifest = read_manifest(folder)
    if manifest.ranks == 1:
        return 0
    # Under expert parallelism FastDeploy never cuts an expert, and it keeps some layers whole.
    if parallel.expert_parallel_size > 1:
        needed, rank = (1, parallel.expert_parallel_size), parallel.expert_parallel_rank
    else:
        needed, rank = (parallel.tensor_parallel_size, 1), parallel.tensor_parallel_rank
    found = manifest.tensor_parallel, manifest.expert_parallel
    if found != needed:
        options = "--tensor-parallel {} --expert-parallel {}".format
        raise ValueError(
            f"{folder} was converted with {options(*found)}, but this deployment needs "
            f"{options(*needed)}. Convert again with those, or with neither: such a folder serves "
            "any number of ranks"
        )
    return rank


def converted_weights(folder: Path, rank: int) -> Weights:
    """Read a layer at a time to the host, since an unsharded model may fit no one device."""
    layers = defaultdict(list)
    for name in dict.fromkeys(key.partition(":")[0] for key in _keys(folder, rank)):
        layers[_layer_of(name)].append(name)
    for names in layers.values():
        with paddle.device.device_guard("cpu"):
            checkpoint = load(folder, rank=rank, include=list(map(glob.escape, names)))
        for name in names:
            if name in checkpoint:
                _check_plain(checkpoint, name)
                pieces = _pieces(name, checkpoint[name], checkpoint.shards[name])
                yield from ((piece.name, piece) for piece in pieces)
            else:
                yield name, checkpoint.tensors[name]


def packed_expert_layers(folder: Path) -> set[int]:
    """Return the numbers of the layers whose experts a converted folder has packed."""
    stacks = (key for key in _keys(folder, 0) if re.search(r"\.experts\..*:data$", key))
    return {layer for key in stacks if (layer := _layer_of(key)) is not None}


def _check_plain(checkpoint: Checkpoint, name: str) -> None:
    """FastDeploy's model says what its experts compute, and would ignore what the folder says."""
    entry = checkpoint[name].entry
    if entry.order == KV_GROUPS:
        raise ValueError(f"{name} is fused by KV head, but FastDeploy reads q, then k, then v")
    facts = entry.formula.differences() if entry.formula else []
    if first := (entry.options or {}).get("first_expert"):
        facts.append(f"first_expert={first}")
    if facts:
        raise ValueError(
            f"{name} has {' and '.join(facts)}, but the plug-in serves only plain SwiGLU experts; "
            "load this folder with paddle_qgemm.load_model"
        )


def _layer_of(name: str) -> int | None:
    return int(match[1]) if (match := _LAYER.search(name)) else None


def _keys(folder: Path, rank: int) -> Iterator[str]:
    for file, ranks in read_manifest(folder).files.items():
        if rank not in ranks:
            continue
        try:
            with safetensors.safe_open(folder / file, "numpy") as tensors:
                yield from tensors.keys()
        except safetensors.SafetensorError as error:
            raise ValueError(f"{folder / file} is damaged: {error}") from None


def _pieces(name: str, weight: PackedWeight, shard: Shard) -> Iterator[Piece]:
    """A stack of experts comes apart again, into the names that FastDeploy's models look for."""
    arrays = {key: host_view(tensor) for key, tensor in weight.tensors.items()}
    shape, (n, k) = weight.shape[-2:], shard.full_shape[-2:]
    rows, position = {}, 0
    is_padded = shape[0] > sum(map(len, shard.rows))
    for channels in shard.rows:
        rows[channels] = position
        position += shape[0] // len(shard.rows) if is_padded else len(channels)
    piece = Piece(name, Packed(weight.format, shape, arrays), (n, k), rows, shard.columns)
    if len(weight.shape) == 2:
        yield piece
        return

    experts, _, stack = name.removesuffix(".weight").rpartition(".")
    if stack not in _STACKS:
        raise ValueError(f"{name} is a stack of experts that FastDeploy's models have no name for")
    size = n // len(_STACKS[stack])
    for index, expert in enumerate(shard.experts):
        packed = Packed(weight.format, shape, {key: array[index] for key, array in arrays.items()})
        for section, projection in enumerate(_STACKS[stack]):
            shift = section * size
            own = {range(r.start - shift, r.stop - shift): at for r, at in rows.items()}
            name = f"{experts}.{expert}.{projection}.weight"
            yield replace(piece, name=name, weight=packed, shape=(size, k), rows=own)
