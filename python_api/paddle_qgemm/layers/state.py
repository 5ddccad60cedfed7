"""How a state dict records what its tensors are.

It does so in their names, which `paddle.save` keeps. A further key would do it too, but Paddle
would then miss that key in every state dict of 0.1.0 and 0.2.0, whose names have no mark.
"""

import re
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

from paddle import nn

from ..operators.tensors import dtype_name
from ..storage.parts import Entry

KEYS = ("data", "scale", "meta", "bias")
_MARK = re.compile(r"^qgemm\.(.*?)__")
_REMEDY = "build the layer as the saved one was built, or use save_model and load_model"


def mark_of(entry: Entry, has_bias: bool) -> str:
    """Name all that the bytes depend on to give the right result: `w4a8.8x512x256.swiglu`."""
    words = [entry.format, "x".join(map(str, entry.shape)), *["bias"] * has_bias]
    if formula := entry.formula:
        words += [formula.activation or "swiglu", *[f"limit{formula.limit}"] * bool(formula.limit)]
    return ".".join(words)


def marked(name: str, mark: str) -> str:
    return f"qgemm.{mark}__{_MARK.sub('', name)}"


def check_mark(key: str, value: Any, mark: str) -> None:
    found = _MARK.match(getattr(value, "name", ""))
    if found and found[1] != mark:
        raise ValueError(
            f"{key} of the state dict is that of a {found[1]} layer, and this one is {mark}; "
            + _REMEDY
        )


def check_fit(
    key: str, value: Any, mark: str, shape: Sequence[int] | None, dtypes: Sequence[str]
) -> None:
    """An array has no mark, so its shape and dtype must tell. With no `shape`, it has no place."""
    check_mark(key, value, mark)
    found = list(value.shape() if callable(value.shape) else value.shape)
    if shape is None or found != list(shape):
        own = "none" if shape is None else list(shape)
        raise ValueError(
            f"{key} of the state dict is {found}, and this {mark} layer has {own}; {_REMEDY}"
        )
    dtype = dtype_name(getattr(value, "dtype", dtypes[0])).replace("uint16", "bfloat16")
    if dtype not in dtypes:
        raise ValueError(
            f"{key} of the state dict is {dtype}, and this {mark} layer takes "
            f"{' or '.join(dtypes)}; {_REMEDY}"
        )


def being_loaded() -> Mapping[str, Any]:
    """Return the argument of the `set_state_dict` that is running. Paddle shows it no sublayer."""
    for frame, _ in traceback.walk_stack(None):
        place = frame.f_globals.get("__name__"), frame.f_code.co_name
        if place == (nn.Layer.__module__, "set_state_dict"):
            return frame.f_locals["state_dict"]
    return {}
