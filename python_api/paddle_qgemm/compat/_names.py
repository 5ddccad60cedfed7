"""Errors that name the peer's argument, not the operator's."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import ParamSpec, TypeVar

from ..operators.static import untranslated

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

# A message begins with the argument at fault, after Paddle's "(InvalidArgument)" if it has one.
_ARGUMENT = re.compile(r"^(?:\(\w+\) )?(\w+)|(?<=same device as )(x)")


def known_as(
    also: Mapping[str, str] | None = None, **names: str
) -> Callable[[Callable[_Parameters, _Result]], Callable[_Parameters, _Result]]:
    """Decorate an adapter with the peer's name for each of the operator's arguments.

    `also` maps other keywords to the adapter's parameters. An error uses the one that was given.
    """
    other_keywords = also or {}

    def reworded(message: str, given: Mapping[str, str]) -> str:
        def rename(match: re.Match[str]) -> str:
            name = match[1] or match[2]
            name = names.get(name, name)
            stem, scale, _ = name.partition("_scale")
            return given[stem] + scale if stem in given else name

        return _ARGUMENT.sub(rename, message)

    def decorate(adapter: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
        @untranslated
        @functools.wraps(adapter)
        def renaming(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
            given = {}
            for other in other_keywords.keys() & kwargs.keys() if kwargs else ():
                name = other_keywords[other]
                if name in kwargs:
                    raise TypeError(f"{other} is another name for {name}; give one of them")
                kwargs[name], given[name] = kwargs.pop(other), other
            try:
                return adapter(*args, **kwargs)
            except (ValueError, TypeError) as error:
                error.args = (reworded(str(error), given),)
                raise

        return renaming

    return decorate
