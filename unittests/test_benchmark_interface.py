"""The benchmarks' copy of the C interface agrees with the headers."""

import ctypes
import re
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from support.c_interface import enumerator, structure

pytestmark = pytest.mark.host

ROOT = Path(__file__).parents[1]


@pytest.fixture
def copy(monkeypatch):
    torch = SimpleNamespace(Tensor=None, bfloat16="bf16", float16="fp16", float32="fp32")
    monkeypatch.setitem(sys.modules, "torch", torch)
    return runpy.run_path(ROOT / "benchmarks/harness/c_interface.py")


def members(kind, prefix="", start=0):
    """Name, offset and type of each. A nested member is named as if it were spelt out."""
    for name, member in kind._fields_:
        offset = start + getattr(kind, name).offset
        if issubclass(member, ctypes.Structure):
            yield from members(member, f"{name}_", offset)
        else:
            yield (prefix + name).removesuffix("_data"), offset, member


@pytest.mark.parametrize(
    ("ours", "declared"), [("MatmulArgs", "matmul_args"), ("QuantizeArgs", "quantize_args")]
)
def test_the_structures(copy, ours, declared):
    assert list(members(copy[ours])) == list(members(type(structure(declared))))


def test_the_constants(copy):
    spelt = {
        "static": "static_tensor",
        "tensor": "per_tensor",
        "token": "per_token",
        "block": "per_block",
    }
    for name in ("DTYPES", "FORMATS", "GROUPINGS", "GRANULARITIES"):
        values = [enumerator(spelt.get(word, word)) for word in copy[name]]
        assert values == list(range(len(values))), name
    header = (ROOT / "gpu_kernels/qgemm_quantize.h").read_text()
    assert re.search(rf"QGEMM_QUANTIZE_WORKSPACE = {copy['QUANTIZE_WORKSPACE']}\b", header)
