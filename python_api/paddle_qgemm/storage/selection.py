"""Which layers are packed, and in which format."""

import re
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase

from .. import formats
from .names import kept_parts

OWN = "its own"  # in place of a format: each layer keeps the one that its source gave it

# Granite's experts do not have the word in their names, but users will ask for them by it.
_UNNAMED_EXPERTS = re.compile(r"(?<=moe\.)(?=(in|out)put_linear)")


def matches(name: str, pattern: str) -> bool:
    """Match a glob against any run of whole parts: `q_proj`, `layers.1` or `*attn.?_proj`."""
    spellings = name, _UNNAMED_EXPERTS.sub("experts.", name)
    return any(fnmatchcase(f".{text}.", f"*.{pattern.strip('.')}.*") for text in spellings)


def as_patterns(name: str, patterns: str | Iterable[str]) -> tuple[str, ...]:
    several = isinstance(patterns, Iterable) and not isinstance(patterns, str)
    given = tuple(patterns) if several else (patterns,)
    if not all(isinstance(pattern, str) for pattern in given):
        raise TypeError(f"{name} must name layers by strings, such as 'q_proj'; got {patterns!r}")
    return tuple(map(str, given))


def check_patterns(patterns: Iterable[str], names: Collection[str]) -> None:
    """Refuse a pattern that matches nothing: it is nearly always a typing error."""
    for pattern in patterns:
        if not any(matches(name, pattern) for name in names):
            example = f"; a name looks like {max(names)}" if names else ""
            raise ValueError(f"the pattern {pattern!r} matches no layer{example}")


class Selection:
    """Gives each linear layer a format, or None to leave it as it is.

    `exclude` always wins. If there is an `include`, only its matches are packed. The first match
    in `layer_formats` replaces `format`. An embedding, norm, router or output head is packed only
    if a pattern spells out its name, as `lm_head` does and `*` does not.
    """

    def __init__(
        self,
        format: str,
        include: str | Iterable[str] = (),
        exclude: str | Iterable[str] = (),
        layer_formats: Mapping[str, str] | None = None,
    ) -> None:
        self.format = format
        self.include = as_patterns("include", include)
        self.exclude = as_patterns("exclude", exclude)
        if not isinstance(layer_formats, Mapping | None):
            raise TypeError(
                f"layer_formats must be a dict like {{'experts': 'w4a8'}}; got {layer_formats!r}"
            )
        self.layer_formats = dict(layer_formats or {})
        as_patterns("layer_formats", list(self.layer_formats))
        for name in (*([] if format == OWN else [format]), *self.layer_formats.values()):
            formats.get(name)

    def check(self, names: Collection[str]) -> None:
        check_patterns((*self.include, *self.exclude, *self.layer_formats), names)

    def leaves_out(self, name: str) -> bool:
        """Whether the patterns do, whatever its role."""
        is_included = not self.include or any(matches(name, pattern) for pattern in self.include)
        return not is_included or any(matches(name, pattern) for pattern in self.exclude)

    def format_of(self, name: str) -> str | None:
        if self.leaves_out(name):
            return None
        asking = [pattern for pattern in self.layer_formats if matches(name, pattern)]
        including = [pattern for pattern in self.include if matches(name, pattern)]
        kept = kept_parts(name).keys()
        spelled = {part.strip("*") for pattern in asking + including for part in pattern.split(".")}
        if kept and not kept & spelled:
            return None
        return self.layer_formats[asking[0]] if asking else self.format

    def asks_for(self, name: str) -> bool:
        """Whether a pattern that is more than `*` chooses this layer."""
        patterns = *self.include, *self.layer_formats
        return any(pattern.strip("*.") and matches(name, pattern) for pattern in patterns)
