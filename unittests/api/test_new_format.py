"""A format is its module and its line in `formats/table.py`: no other code knows its name.

A format with a new kind of scales and a new layout is added to a copy of the package, as
docs/package.md says. All of Python must then take it. Only the operators need more, in C++.
"""

import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import paddle_qgemm
from paddle_qgemm import formats

pytestmark = pytest.mark.host

PACKAGE = Path(paddle_qgemm.__file__).parent


def test_no_code_compares_with_a_formats_name():
    """The adapters and the converter's schemes may say which format a foreign layout is."""
    naming = set()
    for file in PACKAGE.rglob("*.py"):
        nodes = ast.walk(ast.parse(file.read_text()))
        if any(isinstance(node, ast.Constant) and node.value in formats.NAMES for node in nodes):
            naming.add(file.relative_to(PACKAGE).as_posix())
    adapters = "formats/", "compat/", "sources/"
    assert "formats/fp8.py" in naming
    assert [file for file in naming if not file.startswith(adapters)] == []


@pytest.mark.slow
def test_a_new_format_works_everywhere(tmp_path):
    copy = tmp_path / "paddle_qgemm"
    shutil.copytree(PACKAGE, copy, ignore=shutil.ignore_patterns("_lib"))
    (copy / "_lib").symlink_to(PACKAGE / "_lib")
    registry = copy / "formats/table.py"
    shutil.copy(Path(__file__).with_name("blocked_int8.py"), copy / "formats")
    entry = "from . import blocked_int8\nALL += (blocked_int8.FORMAT,)\n"
    registry.write_text(registry.read_text().replace("\n_BY_NAME =", f"\n{entry}_BY_NAME ="))

    cases = Path(__file__).with_name("new_format_cases.py")
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", cases],
        env={**os.environ, "PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
