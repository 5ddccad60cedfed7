"""Summaries of a plan and of a finished checkpoint, as the JSON that `--json` prints."""

from pathlib import Path
from typing import Any

from ..sources.listing import DRAFTS
from ..storage.balance import Holding, describe_balance
from ..storage.files import FileTensor
from ..storage.manifest import VERSION, Manifest, is_converted, read_manifest
from ..storage.names import natural_order, role_of
from ..storage.parts import read_parts
from .plan import Plan
from .targets import Target

Report = dict[str, Any]


def describe_plan(plan: Plan) -> Report:
    solvers = {n.targets[key].name: m for n in plan.calibrated for key, m in n.methods.items()}
    weights = [
        {
            "name": target.name,
            "format": target.format,
            "shape": target.stack.shape,
            "shards": [cut.shape for cut in target.cuts],
            "bytes_before": target.source_bytes,
            "bytes_after": target.packed_bytes,
            "method": solvers.get(target.name, target.method),
            "action": "calibrate" if target.name in solvers else target.action,
            "reason": _explain(target),
        }
        for target in plan.targets
    ]
    holdings = [
        Holding(target.name, cut.shard, target.bytes_of(cut), cut.ranks)
        for target in plan.targets
        for cut in target.cuts
    ]
    report = _report(plan.manifest, weights, plan.copies, holdings)
    for copy in report["copied"]:
        copy["reason"] = plan.reasons.get(copy["name"], "not a linear layer's weight")
    return report | {"drafts": {name: describe_plan(own) for name, own in plan.drafts.items()}}


def _explain(target: Target) -> str:
    """Say what the weight was taken for, and on what evidence."""
    identity = target.identity
    facts = [f"{identity.part.name} {role_of(target.name) or 'of unknown role'}"]
    facts.append(" ".join(map(str, identity.layout)))
    if identity.order and identity.order.value:
        facts.append(" ".join(map(str, identity.order)))
    if target.why_whole:
        facts.append(f"not cut: {target.why_whole}")
    return "; ".join(facts)


def describe_checkpoint(folder: Path, verify: bool = True) -> Report:
    """With `verify`, every byte is read and checked."""
    manifest = read_manifest(folder)
    weights: dict[str, dict[str, Any]] = {}
    copies: list[FileTensor] = []
    holdings = []
    parts = read_parts(folder, manifest, verify=verify)
    for part, ranks in zip(parts, manifest.files.values(), strict=True):
        for tensor in part.all_tensors():
            tensor.verify()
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
                    "method": entry.method,
                    "error": entry.error,
                },
            )
            calibrated = {"output_error": entry.output_error, "refused_error": entry.refused_error}
            weight |= {key: error for key, error in calibrated.items() if error is not None}
            if entry.rounded_groups:
                weight["rounded_groups"] = entry.rounded_groups
            weight["shards"].append(entry.shape)
            nbytes = sum(array.nbytes for array in part.arrays[name].values())
            weight["bytes_after"] += nbytes
            holdings.append(Holding(name, entry.shard, nbytes, ranks))
    report = _report(manifest, list(weights.values()), copies, holdings)
    subfolders = (folder / name for name in DRAFTS)
    drafts = {sub.name: describe_checkpoint(sub, verify) for sub in subfolders if is_converted(sub)}
    return report | {"checksums": bool(manifest.checksums), "drafts": drafts}


def _report(
    manifest: Manifest,
    weights: list[dict[str, Any]],
    copies: list[FileTensor],
    holdings: list[Holding],
) -> Report:
    copied = sum(tensor.nbytes for tensor in copies)
    before = [weight["bytes_before"] for weight in weights]
    return {
        "version": VERSION,
        "layout": manifest.layout,
        "layouts": manifest.layouts,
        "tensor_parallel": manifest.tensor_parallel,
        "expert_parallel": manifest.expert_parallel,
        "bytes_before": None if None in before else copied + sum(before),
        "bytes_after": copied + sum(weight["bytes_after"] for weight in weights),
        **describe_balance(holdings, copied, manifest.ranks),
        "weights": sorted(weights, key=lambda weight: natural_order(weight["name"])),
        "copied": [
            {"name": t.name, "dtype": t.dtype.name, "shape": t.shape, "bytes": t.nbytes}
            for t in sorted(copies, key=lambda tensor: natural_order(tensor.name))
        ],
    }
