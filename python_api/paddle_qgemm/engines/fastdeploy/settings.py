"""What `--quantization` and the model's folder ask of the plug-in."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...sources.config import Config
from ...sources.source import open_source
from ...storage.manifest import is_converted
from . import recipe
from .recipe import MIXED, NAME, NAMES, Recipe

_CACHE_KEYS = ("kv_cache_quant_type", "is_channel_wise", "has_zero_point")  # as in mix_quant
_RECORD_KEYS = ("record", "record_tokens", "record_include")
_KEYS = ("quantization", *recipe.KEYS, *_RECORD_KEYS, *_CACHE_KEYS)


@dataclass(frozen=True)
class Record:
    folder: Path
    tokens: int | None
    include: list[str] | None


@dataclass(frozen=True)
class Settings:
    recipe: Recipe
    cache: dict[str, Any]  # for FastDeploy's own quantization of the KV cache
    record: Record | None

    @classmethod
    def parse(cls, flag: Mapping[str, Any]) -> "Settings":
        # FastDeploy adds is_quantized, and makes it true for floating-point files too.
        if unknown := flag.keys() - {*_KEYS, "is_quantized"}:
            raise ValueError(
                f"--quantization has the unknown key {min(unknown)!r}; "
                f"{NAME} takes {', '.join(_KEYS)}"
            )
        cache = {key: flag[key] for key in _CACHE_KEYS if key in flag}
        return cls(Recipe.parse(flag), cache, _record(flag))


def _record(flag: Mapping[str, Any]) -> Record | None:
    folder, tokens, include = map(flag.get, _RECORD_KEYS)
    if (folder, tokens, include) == (None, None, None):
        return None
    if not (folder and isinstance(folder, str)):
        raise ValueError(f'"record" must name the folder to write; got {folder!r}')
    if tokens is not None and (type(tokens) is not int or tokens < 1):
        raise ValueError(f'"record_tokens" must be a whole number above 0; got {tokens!r}')
    return Record(Path(folder), tokens, recipe.patterns_of(flag, "record_include") or None)


def resolve(flag: Any, folder: Path) -> dict[str, Any] | None:
    """Return the quantization config to serve with, or None if the plug-in is not asked for."""
    flag = dict(flag) if isinstance(flag, Mapping) else {}
    if not any(str(flag.get(key)).startswith(NAME) for key in ("quantization", *recipe.KINDS)):
        if not is_converted(folder):
            return None
        if flag.keys() - {"quantization", *_CACHE_KEYS} or flag.get("quantization", MIXED) != MIXED:
            raise ValueError(
                f"{folder} was written by paddle-qgemm convert, and only {NAME} can serve it; "
                f"leave out --quantization, or name {NAME} in it"
            )
        flag["quantization"] = NAME

    methods = Settings.parse(flag).recipe.methods
    if not is_converted(folder):
        # The engine's first process comes here, and its errors reach the terminal.
        source = open_source(str(folder))
        if not (methods or source.is_quantized):
            raise ValueError(
                f"{folder} is in floating point, so --quantization must name a format: "
                f"{', '.join(NAMES[1:])}"
            )
    if flag["quantization"] == MIXED:
        flag["quantization"] = NAME
    stored = Config.read(folder / "config.json").section("quantization_config").fields
    return {key: stored[key] for key in _CACHE_KEYS if key in stored} | flag
