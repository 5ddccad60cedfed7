"""This project's block: one call of qgemm_moe, with the arguments that QuantMoE passes."""

import argparse
import functools
import math
from typing import Any

import torch
from torch import Tensor

from build_support.c_interface import Library, describe, dtype_code, steps_of, structure

from ..cases import WITH_FAST_SUM
from ..contender import Builder, Call
from ..launch import Launch, multiprocessors, name_of, our_library, scales, weight_members
from ..results import FAST_SUM, OURS
from ..weights import BF16
from .problem import Masked, Routed


def arguments(b: Routed | Masked, call: tuple[Tensor, ...], **options: Any) -> Any:
    """A call's qgemm_moe_args. `options` are more members, or replace some."""
    experts, x = b.experts, call[0]
    members: dict[str, Any] = {"hidden": experts.h, "inner": experts.i, "experts": experts.e}
    members |= {"x": x.data_ptr(), "x_pitch": experts.h, "out_dtype": dtype_code(BF16)}
    for name, weight in ("gate_up", experts.gate_up), ("down", experts.down):
        members[name] = structure("projection", **weight_members(experts.format, weight.packed))
    if isinstance(b, Masked):
        members |= {"tokens": experts.e * b.capacity, "expected_rows": b.mean}
        members |= {"x_scale": scales(b.scales)} if b.is_fp8 else {"x_dtype": dtype_code(x.dtype)}
        members["counts"] = call[1].data_ptr()
    else:
        _, ids, weights = call
        members |= {"tokens": b.tokens, "top_k": experts.top_k, "x_dtype": dtype_code(x.dtype)}
        members |= {"first_expert": b.first_expert, "total_experts": b.total_experts}
        members |= {"ids": ids.data_ptr(), "id_bytes": ids.element_size()}
        members |= {"weights": weights.data_ptr(), "weights_dtype": dtype_code(weights.dtype)}
    return structure("moe_args", **members | options)


def calls(b: Routed | Masked, library: Library, plan: Any = None, **options: Any) -> list[Call]:
    """They share one output and one workspace, as they would by a caching allocator."""
    sizes = arguments(b, b.calls[0], **options)
    size = library.workspace_bytes("moe", sizes)
    # NaN shows what is left unwritten, where recycled memory could hold a right result.
    workspace = torch.full([size], 0xFF, dtype=torch.uint8)
    out = torch.full(b.calls[0][0].shape, math.nan, dtype=BF16)
    options |= {"workspace": workspace.data_ptr(), "workspace_bytes": size, "out": out.data_ptr()}
    chosen = "its own plan"  # another build's qgemm_moe_plan may differ from our header's
    if library is our_library():
        chosen = describe(plan or library.complete_moe_plan(sizes, multiprocessors()))
    each = (arguments(b, call, **options) for call in b.calls)
    launches = (Launch(library, "moe", args, (b, workspace), plan) for args in each)
    return [Call(launch, lambda _: out, out, chosen) for launch in launches]


def contenders(b: Routed | Masked, other_builds: list[Library], plans: bool) -> dict[str, Builder]:
    """Ours, its other builds, and with `plans` each allowed combination of its choices."""
    library = our_library()
    found: dict[str, Builder] = {OURS: functools.partial(calls, b, library)}
    if b.experts.format in WITH_FAST_SUM:
        found[FAST_SUM] = functools.partial(calls, b, library, fast_sum=True)
    found |= {name_of(other): functools.partial(calls, b, other) for other in other_builds}
    for plan in library.moe_plans(arguments(b, b.calls[0]), multiprocessors()) if plans else ():
        found[f"{OURS} {steps_of(plan)}"] = functools.partial(calls, b, library, plan)
    return found


def add_plans_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--plans", action="store_true", help="also time ours under each combination of choices"
    )
