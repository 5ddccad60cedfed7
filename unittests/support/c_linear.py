"""A linear layer as a call of the C interface. Nothing here imports Paddle."""

from dataclasses import replace

import numpy as np

from build_support.c_interface import dtype_code, structure

from .accuracy import assert_same_bits
from .c_interface import library, shifted, weight_members
from .numbers import BF16, FP16, FP32, bits, fp8_integers
from .problems import Case, draw
from .reference import unquantized


class Linear:
    """A problem on the device. `members` are those of qgemm_linear_args.

    The reference takes x as it is, so only an exact problem suits a plan that quantizes.
    """

    def __init__(
        self, gpu, rng, format, rows=19, n=136, k=272, dtype=BF16, misalign=0, exact=True, **members
    ):
        self.gpu, self.dtype = gpu, dtype
        case = Case(format, sizes=(rows,), n=n, k=k, bias="shared", exact=exact)
        case = replace(case, dtype=FP16 if dtype == FP16 else BF16)
        x = (fp8_integers(rng, rows, k) if exact else rng.standard_normal((rows, k))).astype(dtype)
        self.problem = replace(draw(rng, case), a=unquantized(x))
        self.args = structure(
            "linear_args",
            rows=rows,
            n=n,
            k=k,
            x=shifted(gpu, x, misalign),
            x_dtype=dtype_code(dtype),
            weight=structure("projection", **weight_members(gpu, self.problem)),
            **members,
        )
        self.args.out = self.out = gpu.blank((rows, n), dtype)
        size = self.args.workspace_bytes = library().workspace_bytes("linear", self.args)
        self.args.workspace = self._workspace = gpu.blank(size, np.uint8) if size else None

    def enqueue(self, stream=None, plan=None):
        if plan is None:
            library().call("linear", self.args, stream)
        else:
            library().call("linear_planned", self.args, plan, stream)

    def run_and_check(self, plan=None):
        __tracebackhide__ = True
        self.enqueue(plan=plan)
        out = self.out.read()
        self.args.out = self.out = self.gpu.blank(out.shape, self.dtype)
        if self._workspace:
            self._workspace.read()  # this checks its guards
        if self.dtype == FP32:
            wide, out = out, (bits(out) >> 16).astype(np.uint16).view(BF16)
            assert_same_bits(wide, out.astype(FP32), "an FP32 result holds bfloat16 numbers")
        self.problem.check(out)
