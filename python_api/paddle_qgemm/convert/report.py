"""Summaries of a plan and of a finished checkpoint, as the JSON that `--json` prints."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from .. import formats
from ..storage.files import FileTensor
from ..storage.manifest import VERSION, Manifest, read_manifest
from ..storage.parts import read_part
from .plan import Plan, Target, natural_order

Report = dict[str, Any]


def describe_plan(plan: Plan) -> Report:
    weights = [
        {
            "name": target.name,
            "format": target.format,
            "shape": target.stack.shape,
            "shards": [cut.shape for cut in target.cuts],
            "bytes_before": target.nbytes,
            "bytes_after": _packed_bytes(target),
            "action": target.action,
        }
        for target in plan.targets
    ]
    return _report(plan.manifest, weights, plan.copies)


def describe_checkpoint(folder: Path) -> Report:
    manifest = read_manifest(folder)
    weights: dict[str, dict[str, Any]] = {}
    copies: list[FileTensor] = []
    for file in manifest.files:
        part = read_part(folder / file)
        copies += part.tensors.values()
        for name, entry in part.entries.items():
            weight = weights.setdefault(
                name,
                {
                    "name": name,
                    "format": entry.format,
                    "shape": entry.shard.full_shape,
                    "shards": [],
                    "bytes_before": entry.source_bytes,
                    "bytes_after": 0,
                    "error": entry.error,
                },
            )
            weight["shards"].append(entry.shape)
            weight["bytes_after"] += sum(array.nbytes for array in part.arrays[name].values())
    return _report(manifest, list(weights.values()), copies)


def _packed_bytes(target: Target) -> int:
    layouts = (formats.get(target.format).layout(cut.shape) for cut in target.cuts)
    specs = (spec for layout in layouts for spec in layout.values())
    return sum(math.prod(spec.shape) * np.dtype(spec.dtypes[0]).itemsize for spec in specs)


def _report(manifest: Manifest, weights: list[dict[str, Any]], copies: list[FileTensor]) -> Report:
    copied = sum(tensor.nbytes for tensor in copies)
    before = [weight["bytes_before"] for weight in weights]
    return {
        "version": VERSION,
        "layout": manifest.layout,
        "tensor_parallel": manifest.tensor_parallel,
        "expert_parallel": manifest.expert_parallel,
        "bytes_before": None if None in before else copied + sum(before),
        "bytes_after": copied + sum(weight["bytes_after"] for weight in weights),
        "weights": sorted(weights, key=lambda weight: natural_order(weight["name"])),
        "copied": [
            {"name": t.name, "dtype": t.dtype.name, "shape": t.shape, "bytes": t.nbytes}
            for t in sorted(copies, key=lambda tensor: natural_order(tensor.name))
        ],
    }
