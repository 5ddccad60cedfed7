"""A format is its module and its line in `formats/table.py`: no other code knows its name.

Each format is added a second time, under a new name, to a copy of the package. The twin must then
behave as the original does. Only the operators, whose table is in C++, are given the old name.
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
    adapters = "formats/", "compat/", "sources/", "engines/fastdeploy/settings.py"
    assert "formats/fp8.py" in naming
    assert [file for file in naming if not file.startswith(adapters)] == []


@pytest.mark.slow
def test_a_new_format_works_everywhere(tmp_path):
    copy = tmp_path / "paddle_qgemm"
    shutil.copytree(PACKAGE, copy, ignore=shutil.ignore_patterns("_lib"))
    (copy / "_lib").symlink_to(PACKAGE / "_lib")
    registry = copy / "formats/table.py"
    for name in formats.NAMES:
        module = (copy / f"formats/{name}.py").read_text()
        (copy / f"formats/twin_{name}.py").write_text(module.replace(f'"{name}"', f'"twin_{name}"'))
        entry = f"from . import twin_{name}\nALL += (twin_{name}.FORMAT,)\n"
        registry.write_text(registry.read_text().replace("\n_BY_NAME =", f"{entry}\n_BY_NAME ="))

    cases = Path(__file__).with_name("twin_format_cases.py")
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", cases],
        env={**os.environ, "PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
