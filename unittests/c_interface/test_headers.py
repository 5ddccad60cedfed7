"""The ctypes that are read from the C headers agree with what a C compiler makes of them."""

import ctypes
import subprocess

import pytest

from build_support import c_interface, libraries
from support.c_interface import library, needs_kernels

pytestmark = pytest.mark.host


def declared(prefix):
    names = dir(c_interface.declarations().dlopen(None))
    return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]


def test_sizes_offsets_and_values_are_the_compilers():
    ffi = c_interface.declarations()
    facts = [f"QGEMM_{name} == {c_interface.enumerator(name)}" for name in declared("QGEMM_")]
    for name in (name for name in ffi.list_types()[0] if ffi.typeof(name).kind == "struct"):
        kind = type(c_interface.structure(name.removeprefix("qgemm_")))
        facts.append(f"sizeof({name}) == {ctypes.sizeof(kind)}")
        for member, _ in kind._fields_:
            facts.append(f"offsetof({name}, {member}) == {getattr(kind, member).offset}")
            facts.append(f"sizeof((({name}*)0)->{member}) == {getattr(kind, member).size}")
    assert {"QGEMM_MAX_ROWS == 67108864", "offsetof(qgemm_plan, variant) == 0"} <= set(facts)
    lines = [f"#include <{header}>" for header in ("stddef.h", *c_interface.headers())]
    lines += [f'_Static_assert({fact}, "{fact}");' for fact in facts]
    command = [
        *libraries.CXX.split(),
        "-xc",
        "-fsyntax-only",
        f"-I{libraries.ROOT}/gpu_kernels",
        "-",
    ]
    result = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@needs_kernels
def test_the_library_has_every_function():
    names = declared("qgemm_")
    assert "moe_planned" in names
    assert all(map(library().function, names))


def test_a_misspelt_member_is_an_error():
    with pytest.raises(AttributeError, match="split"):
        c_interface.structure("plan", split=2)
