"""The ctypes that are read from the C headers agree with what a C compiler makes of them."""

import ctypes
import subprocess

import pytest

from build_support import c_interface, libraries
from support.c_interface import library, needs_kernels

pytestmark = pytest.mark.host


def test_sizes_offsets_and_values_are_the_compilers():
    read = c_interface.declarations()
    facts = [f"{name} == {value}" for name, value in read.enumerators.items()]
    for name, members in read.members.items():
        kind = read.types[name]
        facts.append(f"sizeof({name}) == {ctypes.sizeof(kind)}")
        for member in members:
            facts.append(f"offsetof({name}, {member}) == {getattr(kind, member).offset}")
            facts.append(f"sizeof((({name}*)0)->{member}) == {getattr(kind, member).size}")
    assert "QGEMM_MAX_ROWS == 67108864" in facts and "qgemm_moe_plan" in read.members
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
    names = [name.removeprefix("qgemm_") for name in c_interface.declarations().prototypes]
    assert "moe_planned" in names
    assert all(map(library().function, names))


def test_a_misspelt_member_or_a_declaration_that_is_not_understood_is_an_error():
    with pytest.raises(AttributeError, match="split"):
        c_interface.structure("plan", split=2)
    with pytest.raises(SyntaxError, match="typedef int32_t qgemm_id"):
        c_interface.Declarations("typedef int32_t qgemm_id;")
