"""Checks that the installed FastDeploy has what the plug-in is about to use.

The builds of 2.6 differ and all bear one version, so each module asks only for what this model and
these options will call.
"""

import inspect
import pkgutil
from typing import Any

SUPPORTED = "FastDeploy 2.6"
EXECUTOR = "fastdeploy.model_executor"


def find(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise _unsupported(f"lacks {name}") from error


def require(name: str, leading: str, keywords: str = "", *, is_all: bool = False) -> None:
    """Check a function's first parameters, and that it takes these keywords and needs no others.

    With `is_all` it may not even have others: they would be passed on to the plug-in.
    """
    parameters = inspect.signature(find(name)).parameters
    first, named = leading.split(), keywords.split()
    others = [parameters[key] for key in parameters.keys() - {*first, *named}]
    needs_more = any(p.default is p.empty and p.kind != p.VAR_KEYWORD for p in others)
    differs = list(parameters)[: len(first)] != first or not parameters.keys() >= set(named)
    if differs or (others if is_all else needs_more):
        found, expected = ", ".join(parameters), ", ".join(first + named)
        raise _unsupported(f"has {name}({found}) where ({expected}) is expected")


def _unsupported(difference: str) -> RuntimeError:
    return RuntimeError(
        f"paddle-qgemm's plug-in supports {SUPPORTED}, but the installed one {difference}. "
        "Install another build, or serve without the plug-in"
    )
