"""Checks the functions of Paddle that custom_ops/eager.cc declares by hand.

A linker does not see a return type, so a changed one would link and then crash. Paddle's header
cannot be included, as it needs Python's. So its declarations are cut out and compiled beside ours.
"""

import re
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

HEADER = "paddle/utils/pybind.h"
# No header has this one, so it is only linked. Its result is not used.
_UNDECLARED = ("ThrowExceptionToPython",)

_PRELUDE = """
#include <sys/types.h>
#include <exception>
using Py_ssize_t = ssize_t;
using PyObject = struct _object;
namespace paddle { class Tensor; }
"""


def difference(source: str, headers: Path, libraries: Sequence[Path], compiler: str) -> str | None:
    """Says how this Paddle differs from what `source` declares, or None if it does not."""
    [ours] = re.findall(r"(?ms)^namespace paddle::pybind \{\n(.*?)^\}", source)
    header = (headers / HEADER).read_text() if (headers / HEADER).exists() else ""
    lines = [ours]
    for name in re.findall(r"(\w+)\(", ours):
        # An overload that takes no PyObject or Tensor first is none of ours.
        pattern = rf"(?m)^\w[\w:<>&* ]*\b{name}\((?:PyObject|const (?:paddle::)?Tensor)\b[^;{{]*;"
        theirs = re.findall(pattern, header)
        if not theirs and name not in _UNDECLARED:
            return f"{HEADER} does not declare {name}"
        # The address is ambiguous if the parameters differ, and undefined if nothing exports it.
        lines += [*theirs, f"auto* address_of_{name} = &{name};"]

    program = "\n".join([_PRELUDE, "namespace paddle::pybind {", *lines, "}"])
    with tempfile.TemporaryDirectory() as folder:
        command = [*shlex.split(compiler), "-std=c++17", "-shared", "-fPIC", "-xc++", "-"]
        command += ["-xnone", *map(str, libraries), "-Wl,--no-undefined", "-o", f"{folder}/probe"]
        result = subprocess.run(command, input=program, capture_output=True, text=True)
    return (
        f"Paddle's functions are not as declared:\n{result.stderr}" if result.returncode else None
    )
