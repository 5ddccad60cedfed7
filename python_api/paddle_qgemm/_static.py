"""How the operators' Python side behaves under `paddle.jit.to_static`."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

from paddle.framework import core
from paddle.jit import marker

_Function = TypeVar("_Function", bound=Callable[..., Any])

# The tracer would otherwise start again in each frame of a function that it has agreed to skip.
core.eval_frame_skip_file_prefix((os.path.dirname(__file__) + os.sep,))


def untranslated(function: _Function) -> _Function:
    """Have `to_static` call this function as it is.

    With `full_graph=True` it then adds its operator to the graph. Otherwise it runs eagerly between
    two graphs: the bytecode tracer takes every tensor for contiguous, which would hide a strided
    `out` from the checks.
    """
    return marker.not_to_static(marker.force_dynamic(function))
