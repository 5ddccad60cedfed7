"""This project's layer: one call of qgemm_linear, with the arguments that QuantLinear passes."""

import functools
import math
from typing import Any

import torch

from build_support.c_interface import Library, dtype_code, structure

from ..cases import WITH_FAST_SUM
from ..contender import Builder, Call
from ..launch import Launch, name_of, our_library, weight_members
from ..results import FAST_SUM, OURS
from ..weights import BF16
from .problem import LinearProblem


def calls(p: LinearProblem, library: Library, **options: Any) -> list[Call]:
    """The copies share one output and one workspace, as they would by a caching allocator."""
    (rows, k), n = p.x.shape, p.w.shape[1]
    # NaN shows what is left unwritten, where recycled memory could hold a right result.
    out = torch.full((rows, n), math.nan, dtype=BF16)
    members = {"rows": rows, "n": n, "k": k, "x": p.x.data_ptr(), "x_dtype": dtype_code(BF16)}
    members |= {"out": out.data_ptr(), **options}

    def arguments(packed: Any) -> Any:
        weight = structure("projection", **weight_members(p.w.format, packed))
        return structure("linear_args", **members, weight=weight)

    size = library.workspace_bytes("linear", arguments(p.w.packed))
    workspace = torch.full([size], 0xFF, dtype=torch.uint8)
    members |= {"workspace": workspace.data_ptr(), "workspace_bytes": size}

    def call(packed: Any) -> Call:
        launch = Launch(library, "linear", arguments(packed), (p, packed, workspace))
        return Call(launch, lambda _: out, out)

    return [call(p.w.copy_of_packed()) for _ in range(p.copies)]


def contenders(p: LinearProblem, other_builds: list[Library]) -> dict[str, Builder]:
    found: dict[str, Builder] = {OURS: functools.partial(calls, p, our_library())}
    if p.w.format in WITH_FAST_SUM:
        found[FAST_SUM] = functools.partial(calls, p, our_library(), fast_sum=True)
    return found | {name_of(other): functools.partial(calls, p, other) for other in other_builds}
