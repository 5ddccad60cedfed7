"""Loads the compiled operators into Paddle, and calls them."""

import ctypes
import json
import shlex
import sys
import threading
from collections.abc import Callable
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from .. import _requirements

_FOLDER = Path(__file__).parents[1] / "_lib"
KERNEL_LIBRARY = _FOLDER / "libqgemm.so"
_OPERATOR_LIBRARY = _FOLDER / "libqgemm_ops.so"

_loading = threading.Lock()
_run_custom_op: Callable[..., list[Any]] | None = None


def run(name: str, *arguments: Any) -> list[Any]:
    """Runs an operator on its inputs and then its attributes, eagerly or in a static graph."""
    results = (_run_custom_op or load())(name, *arguments)
    for result in results:
        if result is not None:  # or `to_static` of a model in training would ask for a gradient
            result.stop_gradient = True
    return results


def register_operators() -> None:
    """Register the `qgemm_*` operators with Paddle, as loading a saved static model needs.

    Calling it again does nothing. If the operators cannot be loaded, the ImportError says how to
    fix that.
    """
    load()


def load() -> Callable[..., list[Any]]:
    """Registers the operators, once. Raises ImportError with the command that would fix it."""
    global _run_custom_op
    with _loading:
        if _run_custom_op is None:
            _require_matching_paddle()
            import paddle
            from paddle.jit.marker import unified
            from paddle.utils.cpp_extension import load_op_meta_info_and_register_op

            load_op_meta_info_and_register_op(str(_OPERATOR_LIBRARY))
            unified(run)  # to_static must call it as it is, not translate it
            _run_custom_op = paddle._C_ops._run_custom_op
        return _run_custom_op


def eager_entry(name: str) -> Callable[[tuple[Any, ...]], Any]:
    """Returns the "matmul", "linear" or "moe" function of custom_ops/eager.cc."""
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)
    return prototype((f"qgemm_eager_{name}", ctypes.PyDLL(str(_OPERATOR_LIBRARY))))


def has_eager_entry() -> bool:
    """The build leaves eager.cc out if this Paddle lacks the functions that it calls."""
    load()
    return hasattr(ctypes.PyDLL(str(_OPERATOR_LIBRARY)), "qgemm_eager_matmul")


def build_info() -> dict[str, Any]:
    """What the libraries were built for: paddle, paddle_gpu, cuda and cutlass."""
    try:
        return json.loads((_FOLDER / "build.json").read_text())
    except FileNotFoundError:
        message = f"paddle-qgemm's operators are not built. Run:\n  {_rebuild_command()}"
        raise ImportError(message) from None


def _require_matching_paddle() -> None:
    """Paddle has no stable binary interface: under another, the library may crash."""
    if find_spec("paddle") is None:
        raise ImportError(_requirements.unusable_paddle(None))
    from paddle import version

    if problem := _requirements.unusable_paddle(version.full_version):
        raise ImportError(problem)
    info = build_info()
    built = info["paddle_gpu"], info["paddle"]
    found = version.cuda_version != "False", version.full_version
    if found != built:
        built_name, found_name = (_requirements.paddle_wheel(*each)[0] for each in (built, found))
        raise ImportError(
            f"paddle-qgemm was built for {built_name}, but {found_name} is installed. "
            f"Build it again:\n  {_rebuild_command()}\n"
            f"or go back to that Paddle:\n  {_requirements.replace_paddle(*built)}"
        )


def _rebuild_command() -> str:
    script = Path(__file__).parents[3] / "setup_ops.py"
    if script.exists():
        return shlex.join([sys.executable, str(script), "install"])
    return _requirements.pip(
        "install", "--force-reinstall", "--no-deps", "--no-cache-dir", _installed_source()
    )


def _installed_source() -> str:
    """The source that pip built this copy from. A wheel has none, so its user has to name one."""
    record = metadata.distribution("paddle-qgemm").read_text("direct_url.json")
    origin = json.loads(record or "{}")
    url = origin.get("url", "")
    if not url or url.endswith(".whl"):
        return "PATH_OF_THE_SOURCE"
    if "vcs_info" in origin:
        url = f"{origin['vcs_info']['vcs']}+{url}@{origin['vcs_info']['commit_id']}"
    return url
