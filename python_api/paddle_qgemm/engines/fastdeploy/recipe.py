"""Which format, or which of FastDeploy's own methods, `--quantization` gives each layer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ... import formats
from ...storage.selection import matches

NAME = "qgemm"
NAMES = (NAME, *(f"{NAME}_{format}" for format in formats.NAMES))
MIXED = "mix_quant"  # FastDeploy's name for a method for each kind of layer
# Its methods that quantize while loading, with no options of their own.
NATIVE_METHODS = ("wint8", "wint4", "block_wise_fp8", "wfp8afp8")

DENSE, EXPERTS, IMAGE_EXPERTS = KINDS = "dense_quant_type", "moe_quant_type", "image_moe_quant_type"
KEYS = (*KINDS, "layer_formats", "include", "exclude", "prune")


class Choice(NamedTuple):
    """What a layer is to run as.

    Attributes:
        method: a format, one of NATIVE_METHODS, or None for whatever the checkpoint has.
        is_named: whether a pattern chose it, which packs even what a checkpoint's author spared.
        is_implied: whether it only follows from the experts' format, so stored weights may differ.
    """

    method: str | None
    is_named: bool = False
    is_implied: bool = False


@dataclass(frozen=True)
class Recipe:
    format: str | None  # of the short flag
    kinds: dict[str, str | None]  # those of KINDS that were given
    layer_formats: dict[str, str | None]
    include: list[str]
    exclude: list[str]
    prune: str | None

    @classmethod
    def parse(cls, flag: Mapping[str, Any]) -> "Recipe":
        name, by_pattern = flag.get("quantization"), flag.get("layer_formats") or {}
        if name not in (*NAMES, MIXED):
            raise ValueError(
                f'--quantization, or the key "quantization" of its JSON, must be one of '
                f"{', '.join(NAMES)}; got {name!r}"
            )
        if not isinstance(by_pattern, Mapping):
            raise ValueError(f'"layer_formats" must map patterns to formats; got {by_pattern!r}')
        prefix = f"{NAME}_" if name == MIXED else ""  # there "w4a8" is FastDeploy's
        recipe = cls(
            None if name in (NAME, MIXED) else name.removeprefix(f"{NAME}_"),
            {key: _method(key, flag[key], prefix) for key in KINDS if key in flag},
            {pattern: _method(pattern, each, prefix) for pattern, each in by_pattern.items()},
            patterns_of(flag, "include"),
            patterns_of(flag, "exclude"),
            flag.get("prune"),
        )
        if recipe.prune not in (None, "magnitude"):
            raise ValueError(f'"prune" must be "magnitude" or null; got {recipe.prune!r}')
        if recipe.prune and recipe.methods.isdisjoint(formats.SPARSE_NAMES):
            raise ValueError(f'"prune" goes with {" or ".join(formats.SPARSE_NAMES)} only')
        return recipe

    @property
    def methods(self) -> set[str]:
        return set(filter(None, (self.format, *self.kinds.values(), *self.layer_formats.values())))

    @property
    def patterns(self) -> list[str]:
        return [*self.layer_formats, *self.include, *self.exclude]

    def choose(self, names: Sequence[str], kind: str, is_mixture: bool) -> Choice:
        """`names` are those of one weight, such as its own and that of its fused layer."""

        def is_matched(*patterns: str) -> bool:
            return any(matches(name, pattern) for name in names for pattern in patterns)

        if is_matched(*self.exclude) or (self.include and not is_matched(*self.include)):
            return Choice(None)
        for pattern, method in self.layer_formats.items():
            if is_matched(pattern):
                return Choice(method, is_named=True)
        if kind == IMAGE_EXPERTS and self.kinds.get(kind) is None:
            kind = EXPERTS
        if kind in self.kinds:
            return Choice(self.kinds[kind], is_named=bool(self.include))
        if self.format and kind == DENSE and is_mixture:
            safe = eight_bit(self.format)
            return Choice(safe, is_named=bool(self.include), is_implied=safe != self.format)
        return Choice(self.format, is_named=bool(self.include))


def eight_bit(format: str) -> str:
    """Return the dense 8-bit format that takes the same activations.

    Every token passes through attention and the shared experts, which are a small part of a
    mixture. Fewer bits there would cost much quality and save little.
    """
    activations = formats.get(format).x_granularity
    whole = (each for each in formats.ALL if each.bits == 8 and not each.sparse)
    return next(each.name for each in whole if each.x_granularity == activations)


def patterns_of(flag: Mapping[str, Any], key: str) -> list[str]:
    given = flag.get(key)
    patterns = [] if given is None else [given] if isinstance(given, str) else given
    if not (isinstance(patterns, list) and all(isinstance(each, str) for each in patterns)):
        raise ValueError(f'"{key}" must be a pattern or a list of them; got {given!r}')
    return patterns


def _method(key: str, value: Any, prefix: str) -> str | None:
    if value is None or value in NATIVE_METHODS:
        return value
    format = str(value).removeprefix(f"{NAME}_")
    if format not in formats.NAMES or not str(value).startswith(prefix):
        ours = ", ".join(prefix + name for name in formats.NAMES)
        raise ValueError(
            f'"{key}" must be {ours}, FastDeploy\'s {", ".join(NATIVE_METHODS)}, or null; '
            f"got {value!r}"
        )
    return format
