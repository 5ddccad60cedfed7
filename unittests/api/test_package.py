"""The package's layering and its public names, as docs/package.md describes them."""

import ast
import pkgutil
import re
import subprocess
import sys
from collections import Counter
from importlib.util import resolve_name
from pathlib import Path

import pytest

import paddle_qgemm as pq

pytestmark = pytest.mark.host

PACKAGE = Path(pq.__file__).parent
OFFLINE = ["formats", "storage", "sources", "calibration", "convert"]
RUN_TIME = ["operators", "layers", "models", "compat", "engines"]
FOLDERS = [*OFFLINE, *RUN_TIME, "evaluation", "cli"]


def imports_of(folder):
    """The full name of all that a folder imports, inside functions too."""
    for file in (PACKAGE / folder).rglob("*.py"):
        package = ".".join(file.parent.relative_to(PACKAGE.parent).parts)
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{module}.{alias.name}" for alias in node.names)


def run(script):
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


def test_every_folder_has_its_place():
    assert {file.parent.name for file in PACKAGE.glob("*/__init__.py")} == set(FOLDERS)


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_folder_imports_only_those_before_it(folder):
    allowed = {*FOLDERS[: FOLDERS.index(folder) + 1], "__version__", "_requirements"}
    if folder in RUN_TIME:
        allowed.remove("convert")
    own = {name.split(".")[1] for name in imports_of(folder) if name.startswith("paddle_qgemm.")}
    assert own and own <= allowed


@pytest.mark.parametrize("folder", OFFLINE)
def test_an_offline_folder_never_imports_paddle(folder):
    assert "paddle" not in {name.partition(".")[0] for name in imports_of(folder)}
    modules = pkgutil.walk_packages([str(PACKAGE / folder)], f"paddle_qgemm.{folder}.")
    names = ", ".join(module.name for module in modules)
    assert "paddle" not in run(f"import sys, {names}; print(*sys.modules)")


@pytest.mark.parametrize("folder", FOLDERS)
def test_only_evaluation_imports_the_extra_transformers(folder):
    libraries = {name.partition(".")[0] for name in imports_of(folder)}
    assert bool(libraries & {"greenlet", "torch", "transformers"}) == (folder == "evaluation")


def types_in(file):
    """The names of a module's classes and aliases. A type variable means nothing outside it."""
    for node in ast.parse(file.read_text()).body:
        if isinstance(node, ast.ClassDef):
            yield node.name.lstrip("_")
        elif alias := re.match(r"_?([A-Z][a-z]\w*)(: TypeAlias)? = (?!TypeVar)", ast.unparse(node)):
            yield alias[1]


def test_no_two_types_share_a_name():
    counts = Counter(name for file in PACKAGE.rglob("*.py") for name in types_in(file))
    assert counts["Shard"] == counts["Shape"] == 1
    assert [name for name, count in counts.items() if count > 1] == []


def test_the_benchmarks_method_needs_only_numpy():
    loaded = run("import sys, paddle_qgemm.cli.measure.method; print(*sys.modules)")
    assert not {"paddle", "typer", "rich", "safetensors", "scipy"} & set(loaded)


def test_an_editor_sees_each_public_name_where_it_is_defined():
    tree = ast.parse((PACKAGE / "__init__.pyi").read_text())
    declared = {
        alias.name: f"paddle_qgemm.{node.module}"
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and node.level
        for alias in node.names
        if node.module
    }
    assert declared == {name: getattr(pq, name).__module__ for name in pq.__all__}
    assert (PACKAGE / "py.typed").exists()


def test_the_build_runs_before_any_dependency_is_installed():
    script = "import build_support.environment, setup_ops"
    subprocess.run([sys.executable, "-S", "-E", "-c", script], cwd=PACKAGE.parents[1], check=True)


def test_registering_the_operators_is_enough_to_run_a_saved_model():
    model = Path(__file__).parents[1] / "release/data/0.1.0/fp8"
    script = f"""
import paddle, paddle_qgemm as pq
paddle.set_device("cpu")
pq.register_operators()
pq.register_operators()
ids = paddle.ones([3, 2], "int32")
x, tokens, weights = (paddle.ones([3, k]) for k in (136, 72, 2))
print(*(y.shape[1] for y in paddle.jit.load({str(model)!r})(x, tokens, ids, weights)))
"""
    assert run(script)[-2:] == ["24", "72"]
