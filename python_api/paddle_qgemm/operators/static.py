"""How the operators' Python side behaves under `paddle.jit.to_static`."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import paddle
from paddle.framework import core
from paddle.jit import marker

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Paddle's bytecode tracer corrupts memory when told to skip a folder whose path is not ASCII.
# Merely importing it tells it to skip Paddle's and Python's own.
_TRACER_IS_SAFE = (paddle.__file__ + os.__file__).isascii()

# The tracer would otherwise start again in each frame of a function that it has agreed to skip.
if __file__.isascii():
    core.eval_frame_skip_file_prefix((str(Path(__file__).parents[1]) + os.sep,))


def untranslated(function: _Function) -> _Function:
    """Have `to_static` call this function as it is.

    With `full_graph=True` it then adds its operator to the graph. Otherwise it runs eagerly between
    two graphs: the bytecode tracer takes every tensor for contiguous, which would hide a strided
    `out` from the checks.
    """
    return marker.not_to_static(marker.force_dynamic(function) if _TRACER_IS_SAFE else function)
