"""The kernels' C interface, read from its headers. The tests and benchmarks share it.

cffi parses the headers. The calls go through ctypes, which takes a number or None for an address on
the device. Names leave out the `qgemm_` that they have in C.
"""

import ctypes
import functools
import graphlib
import itertools
import re
from pathlib import Path
from typing import Any

import cffi

from .libraries import IN_TREE, ROOT, last_build

BUILT = IN_TREE / "libqgemm.so"
MAX_PLANS = 1024  # far more than any problem has

_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
_SCALARS = {
    "int32_t": ctypes.c_int32,
    "int64_t": ctypes.c_int64,
    "float": ctypes.c_float,
    "double": ctypes.c_double,
    "char *": ctypes.c_char_p,
    "void *": ctypes.c_void_p,
}


class Refusal(ValueError):
    """The message that a C function returned."""


def headers() -> dict[str, str]:
    """The text of each public header, after those that it includes."""
    texts = {path.name: path.read_text() for path in sorted(ROOT.glob("gpu_kernels/qgemm*.h"))}
    includes = {name: re.findall(r'#include "(.+)"', text) for name, text in texts.items()}
    return {name: texts[name] for name in graphlib.TopologicalSorter(includes).static_order()}


@functools.cache
def declarations() -> cffi.FFI:
    ffi, source = cffi.FFI(), "".join(headers().values())
    # cffi has no preprocessor.
    ffi.cdef(re.sub(r"(?s:#ifdef __cplusplus.*?#endif)|#.*", "", source))
    return ffi


@functools.cache
def ctype(declared: Any) -> Any:
    """The ctypes type for one of cffi's."""
    if declared.cname in _SCALARS:
        return _SCALARS[declared.cname]
    if declared.kind == "enum":
        return ctypes.c_int32
    if declared.kind == "pointer":
        return ctypes.POINTER(ctype(declared.item))
    fields = [
        # A member that points to numbers takes an address on the device.
        (name, _SCALARS.get(field.type.cname, ctypes.c_void_p))
        if field.type.kind == "pointer"
        else (name, ctype(field.type))
        for name, field in declared.fields
    ]
    # Empty slots make a misspelt member an error.
    return type(declared.cname, (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})


def structure(name: str, /, **members: Any) -> Any:
    return ctype(declarations().typeof(f"qgemm_{name}"))(**members)


def members(name: str, of_type: str) -> list[str]:
    """The names of a structure's members that have one C type, such as "qgemm_choice"."""
    fields = declarations().typeof(f"qgemm_{name}").fields
    return [member for member, field in fields if field.type.cname == of_type]


@functools.cache
def enumerator(name: str) -> int:
    return getattr(declarations().dlopen(None), f"QGEMM_{name.upper()}")


def dtype_code(dtype: object) -> int:
    """The qgemm_dtype of a NumPy or PyTorch dtype."""
    return enumerator(_DTYPES[str(dtype).removeprefix("torch.")])


def describe(plan: Any) -> str:
    """A qgemm_plan or a qgemm_moe_plan in words."""
    if hasattr(plan, "variant"):
        name = (plan.variant or b"any variant").decode()
        return f"{name}, spacing {plan.row_spacing}, K split {plan.splits}"
    gemms = [
        f"{gemm}: {describe(getattr(plan, gemm))}" for gemm in members("moe_plan", "qgemm_plan")
    ]
    return "; ".join([steps_of(plan), *gemms])


def steps_of(plan: Any) -> str:
    """The choices that a qgemm_moe_plan turns on."""
    choices = members("moe_plan", "qgemm_choice")
    return "+".join(c for c in choices if getattr(plan, c) == enumerator("always")) or "plain"


def combinations_of_choices() -> list[dict[str, int]]:
    """Every way to turn the choices of a qgemm_moe_plan on or off."""
    choices = members("moe_plan", "qgemm_choice")
    each = itertools.product(map(enumerator, ("never", "always")), repeat=len(choices))
    return [dict(zip(choices, values, strict=True)) for values in each]


def built_every_tile() -> bool:
    """Whether the tree was built with CUDA 13 or later. CUDA 12 gets fewer and smaller tiles."""
    cuda = last_build().get("cuda")
    return cuda is not None and not cuda.startswith("12.")


class Library:
    """One build of libqgemm.so. Several may be loaded."""

    def __init__(self, path: Path = BUILT) -> None:
        self.path = path
        self._loaded = ctypes.CDLL(str(path.resolve()))
        self._declared = declarations().dlopen(str(path.resolve()))

    def function(self, name: str) -> Any:
        function = getattr(self._loaded, f"qgemm_{name}")
        if function.argtypes is None:
            declared = declarations().typeof(getattr(self._declared, f"qgemm_{name}"))
            function.restype, *function.argtypes = map(ctype, (declared.result, *declared.args))
        return function

    def call(self, name: str, *arguments: Any) -> None:
        """Calls a function that returns a message, and raises the message as a Refusal."""
        if message := self.function(name)(*arguments):
            raise Refusal(message.decode())

    @functools.cached_property
    def variant_names(self) -> list[str]:
        names = map(self.function("variant_name"), itertools.count())
        return [name.decode() for name in itertools.takewhile(bool, names)]

    def list_plans(self, args: Any, multiprocessors: int, as_layer: bool = False) -> list[Any]:
        plans = (type(structure("plan")) * MAX_PLANS)()
        count = ctypes.c_int32(MAX_PLANS)
        self.call("list_plans", args, as_layer, multiprocessors, plans, count)
        return plans[: count.value]

    def workspace_bytes(self, function: str, args: Any) -> int:
        size = ctypes.c_int64()
        self.call(f"{function}_workspace_bytes", args, size)
        return size.value

    def moe_workspace_bytes(self, args: Any) -> int:
        return self.workspace_bytes("moe", args)

    def complete_moe_plan(self, args: Any, multiprocessors: int, **given: Any) -> Any:
        plan = structure("moe_plan", **given)
        self.call("moe_complete_plan", args, multiprocessors, plan)
        return plan

    def moe_plans(self, args: Any, multiprocessors: int) -> list[Any]:
        """A complete plan for each combination of choices that this block allows."""
        self.complete_moe_plan(args, multiprocessors)  # bad arguments must not pass for no plans
        plans = []
        for given in combinations_of_choices():
            try:
                plans.append(self.complete_moe_plan(args, multiprocessors, **given))
            except Refusal:
                continue
        return plans
