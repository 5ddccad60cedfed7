"""How a state dict records what its tensors are.

It does so in their names, which `paddle.save` keeps. A further key would do it too, but Paddle
would then miss that key in every state dict of 0.1.0 and 0.2.0, whose names have no mark.
"""

import re
from typing import Any

from ..storage.parts import Entry

KEYS = ("data", "scale", "meta", "bias")
_MARK = re.compile(r"^qgemm\.(.*?)__")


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
            f"{key} of the state dict is that of a {found[1]} layer, and this one is {mark}; build "
            "the layer as the saved one was built, or use save_model and load_model"
        )
