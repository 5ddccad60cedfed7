"""Errors that name the peer's argument, not the operator's."""

import functools
import re
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from ..operators.static import untranslated

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

# A message begins with the argument at fault, after Paddle's "(InvalidArgument)" if it has one.
_ARGUMENT = re.compile(r"^(?:\(\w+\) )?(\w+)|(?<=same device as )(x)")


def known_as(
    **names: str,
) -> Callable[[Callable[_Parameters, _Result]], Callable[_Parameters, _Result]]:
    """Decorate an adapter with the peer's name for each of the operator's arguments."""

    def rename(match: re.Match[str]) -> str:
        name = match[1] or match[2]
        return names.get(name, name)

    def decorate(adapter: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
        @untranslated
        @functools.wraps(adapter)
        def renaming(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
            try:
                return adapter(*args, **kwargs)
            except (ValueError, TypeError) as error:
                error.args = (_ARGUMENT.sub(rename, str(error)),)
                raise

        return renaming

    return decorate
