"""This project's block: one call of qgemm_moe, with the arguments that QuantMoE passes."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from build_support.c_interface import Library, describe, dtype_code, steps_of, structure

from ..launch import Launch, multiprocessors, name_of, our_library, scales, weight_members
from ..problem import BF16
from .problem import Masked, Routed


def arguments(b: Routed | Masked, x_scale: Tensor | None = None) -> Any:
    """The qgemm_moe_args of the first call, without its output and workspace."""
    experts, x = b.experts, b.calls[0][0]
    args = structure("moe_args", hidden=experts.h, inner=experts.i, experts=experts.e)
    args.x, args.x_pitch, args.out_dtype = x.data_ptr(), experts.h, dtype_code(BF16)
    args.gate_up, args.down = (
        structure("projection", **weight_members(experts.format, weight.packed))
        for weight in (experts.gate_up, experts.down)
    )
    if isinstance(b, Masked):
        args.tokens, args.expected_rows = experts.e * b.capacity, b.mean
        args.x_scale = scales(b.scales if x_scale is None else x_scale)
        args.counts = b.calls[0][1].data_ptr()
        return args
    _, ids, weights = b.calls[0]
    args.tokens, args.top_k, args.first_expert = b.tokens, experts.top_k, b.first_expert
    args.total_experts, args.x_dtype = b.total_experts, dtype_code(x.dtype)
    args.ids, args.id_bytes = ids.data_ptr(), ids.element_size()
    args.weights, args.weights_dtype = weights.data_ptr(), dtype_code(weights.dtype)
    return args


class OurBlock:
    """Its calls share one output and one workspace, as they would by a caching allocator."""

    def __init__(
        self, b: Routed | Masked, library: Library, plan: Any = None, x_scale: Tensor | None = None
    ) -> None:
        args = arguments(b, x_scale)
        args.workspace_bytes = library.moe_workspace_bytes(args)
        # NaN shows what is left unwritten, where recycled memory could hold a right result.
        workspace = torch.full((args.workspace_bytes,), 0xFF, dtype=torch.uint8)
        self.out = torch.full(b.calls[0][0].shape, math.nan, dtype=BF16)
        args.workspace, args.out = workspace.data_ptr(), self.out.data_ptr()
        self._inputs = ("x", "counts") if isinstance(b, Masked) else ("x", "ids", "weights")
        self._launch = Launch(library, "moe", args, (b, x_scale, workspace), plan)

    def __call__(self, *call: Tensor) -> Tensor:
        for member, tensor in zip(self._inputs, call, strict=True):
            setattr(self._launch.args, member, tensor.data_ptr())
        self._launch()
        return self.out

    def describe_plan(self) -> str:
        launch = self._launch
        if launch.library is not our_library():  # its qgemm_moe_plan may differ from our header's
            return "its own plan"
        plan = launch.plan or launch.library.complete_moe_plan(launch.args, multiprocessors())
        return describe(plan)


def contenders(
    b: Routed | Masked, other_builds: list[Library], plans: bool
) -> dict[str, Callable[[], OurBlock]]:
    """Ours, its other builds, and with `plans` each allowed combination of its choices."""
    library = our_library()
    found = {"ours": functools.partial(OurBlock, b, library)}
    for other in other_builds:
        found[name_of(other)] = functools.partial(OurBlock, b, other)
    for plan in library.moe_plans(arguments(b), multiprocessors()) if plans else ():
        found[f"ours {steps_of(plan)}"] = functools.partial(OurBlock, b, library, plan)
    return dict(found)
