"""The kernels' library through ctypes. The structures are read from its headers."""

import ctypes
import functools
import re
from pathlib import Path

from paddle_qgemm.operators.native import KERNEL_LIBRARY

from .problems import SGLANG

_FOLDER = Path(__file__).parents[2] / "gpu_kernels"
_HEADERS = ("qgemm.h", "qgemm_quantize.h", "qgemm_moe.h")
_GROUPINGS = {"expert_index": "row_index"}
_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}


@functools.cache
def _declarations():
    """Types and enumerators by name."""
    names = {"int32_t": ctypes.c_int32, "int64_t": ctypes.c_int64}
    headers = "".join((_FOLDER / header).read_text() for header in _HEADERS)
    pattern = r"typedef (enum|struct) \{(.*?)\} (\w+);"
    for kind, body, name in re.findall(pattern, re.sub(r"//.*", "", headers), re.DOTALL):
        if kind == "enum":
            names[name] = ctypes.c_int32
            names.update((word, value) for value, word in enumerate(re.findall(r"\w+", body)))
            continue
        fields = [
            (member, ctypes.c_void_p if pointer else names[type_name])
            for type_name, pointer, members in re.findall(
                r"(\w+)(\*?) ([\w, ]+);", body.replace("const ", "")
            )
            for member in members.split(", ")
        ]
        # Empty slots make a misspelt member an error.
        names[name] = type(name, (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})
    return names


def structure(name, **members):
    return _declarations()[f"qgemm_{name}"](**members)


def enumerator(name):
    return _declarations()[f"QGEMM_{name.upper()}"]


def dtype_code(dtype):
    return enumerator(_DTYPES[dtype.name])


@functools.cache
def library():
    return ctypes.CDLL(str(KERNEL_LIBRARY))


def call(name, args):
    """Enqueues `qgemm_<name>` on the default stream."""
    function = library()[f"qgemm_{name}"]
    function.restype = ctypes.c_char_p
    if message := function(ctypes.byref(args), None):
        raise RuntimeError(message.decode())


def matmul_args(case, **operands):
    grouping = "spans" if case.format == SGLANG else _GROUPINGS.get(case.grouping, case.grouping)
    return structure(
        "matmul_args",
        format=enumerator(case.format),
        grouping=enumerator(grouping),
        experts=case.experts,
        rows=case.rows,
        n=case.n,
        k=case.k,
        expected_rows=case.expected_rows or 0,
        a_scale_rows=1,
        out_dtype=dtype_code(case.dtype),
        promote=case.promote,
        batch_invariant=case.batch_invariant,
        **operands,
    )
