"""What a source's config says of its quantization, where its tensors cannot show it."""

import re
from collections.abc import Iterable
from fnmatch import translate
from typing import Any, NamedTuple

from . import settings
from .config import Config

_FIRST_FORM = re.compile(r"(auto_round:)?(auto_)?gptq(:.*)?")
_SECOND_FORM = re.compile(r"gptq_v2|auto_round(:(gptqmodel|exllamav2|triton.*))?")
# Early releases of AutoGPTQ and AutoAWQ left config.json alone.
_OWN_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}


class Layers:
    """A publisher's list of layers: names, globs and `re:` expressions.

    A list may have thousands of names, so they are looked up and not searched.
    """

    def __init__(self, config: Config, key: str) -> None:
        entries = config.fields.get(key) or []
        if not isinstance(entries, list) or not all(isinstance(entry, str) for entry in entries):
            raise ValueError(f"{config.path}: {key} must be a list of names; got {entries!r}")
        self.origin = f"{key} in {config.path.name}"
        # Libraries disagree on whether a part's name begins with `model.`.
        self._names = {entry.strip(".").removeprefix("model.") for entry in entries}
        patterns = [entry[3:] for entry in entries if entry.startswith("re:")]
        patterns += [translate(e) for e in entries if "*" in e and not e.startswith("re:")]
        try:
            self._patterns = [re.compile(pattern) for pattern in patterns]
        except re.error as error:
            raise ValueError(f"{config.path}: {key} has a bad expression: {error}") from None

    def lists(self, layer: str) -> bool:
        parts = layer.split(".")
        runs = (".".join(parts[i:j]) for j in range(len(parts) + 1) for i in range(j))
        return not self._names.isdisjoint(runs) or any(p.match(layer) for p in self._patterns)


class Stated(NamedTuple):
    """What may be true of a layer. Its tensors choose among these sizes."""

    bits: frozenset[int]
    blocks: frozenset[tuple[int, int]]  # the rows and columns that share a scale
    symmetric: bool | None  # None if that is not said, or not the same for all
    in_activation_order: bool
    fp8_activations: bool

    @property
    def group_sizes(self) -> set[int]:
        return {columns for rows, columns in self.blocks if rows == 1}


class Quantization:
    """The `quantization_config`, or the file that stands in for it.

    Attributes:
        method: the `quant_method`, if there is one.
        zero_offset: how much less than its zero points GPTQ's layout stores, if that is said.
        borrows: whether that was taken from whole words, as GPTQModel does.
    """

    def __init__(self, config: Config, check: bool = True) -> None:
        own = config.of_text_model().section("quantization_config", "compression_config")
        own = _flattened(own)
        modelopt = _flattened(Config.read(config.path.with_name("hf_quant_config.json")))
        for file, method in _OWN_FILES.items():
            if not own.fields and (beside := Config.read(config.path.with_name(file))).fields:
                own = Config(beside.path, {"quant_method": method} | beside.fields)
        self.fields = modelopt.fields | own.fields
        self.method = _method(own.fields) if own.fields else "modelopt" if self.fields else None
        for section, method in ((own, str(self.method)), (modelopt, "modelopt")):
            if check and section.fields:
                settings.check(section, method)

        self.zero_offset = _zero_offset(self.fields, self.method)
        self.borrows = "gptqmodel:" in str(own.section("meta").fields.get("quantizer"))

        groups = _entries(own, "config_groups")
        self._of_targets = [(Layers(each, "targets"), each) for each in groups if len(groups) > 1]
        self._of_groups: dict[tuple[int, ...], Stated] = {}
        overrides = (_entries(own, key) for key in ("dynamic", "extra_config"))
        self._of_any = _stated_of_groups(groups) if groups else _stated(own, *overrides)
        lists = own, modelopt, *([] if groups else [own.section("sparsity_config")])
        self._exclusions = [
            Layers(section, key)
            for section in lists
            for key in settings.LISTS
            if section.fields.get(key)
        ]

    @property
    def has_sglang_int4(self) -> bool:
        """Whether a weight in int8 holds pairs of int4."""
        return self.method == "w4afp8" or self.fields.get("quant_algo") == "MIXED_PRECISION"

    def of(self, layer: str) -> Stated:
        """Where several config groups name it, or none does, any of them may be its own."""
        named = tuple(i for i, (targets, _) in enumerate(self._of_targets) if targets.lists(layer))
        if named and named not in self._of_groups:
            self._of_groups[named] = _stated_of_groups([self._of_targets[i][1] for i in named])
        return self._of_groups[named] if named else self._of_any

    def excluding(self, layer: str) -> str | None:
        """Say which list, if any, excludes this layer."""
        return next((each.origin for each in self._exclusions if each.lists(layer)), None)


def _flattened(section: Config) -> Config:
    """ModelOpt's settings may lie a level down, in its own file and where that was pasted."""
    fields = dict(section.fields)
    if isinstance(fields.get("quantization"), dict):
        inner = fields.pop("quantization")
        fields |= inner
    return Config(section.path, fields)


def _method(fields: dict[str, Any]) -> str:
    if (method := fields.get("quant_method")) is not None:
        # Engines' names for ModelOpt's formats, such as modelopt_fp4, are found in files too.
        name = str(method).lower()
        return "modelopt" if name.startswith("modelopt_") else name
    if "quant_algo" in fields:
        return "modelopt"
    return settings.FASTDEPLOY if "quantization" in fields else settings.UNNAMED


def _zero_offset(fields: dict[str, Any], method: str | None) -> int | None:
    """Before it had `packing_format`, AutoRound called that its `backend`."""
    older = ["backend"] if method == "intel/auto-round" else []
    layout = _first(fields, "checkpoint_format", "format", "packing_format", *older) or method
    layout = str(layout).lower()
    return 1 if _FIRST_FORM.fullmatch(layout) else 0 if _SECOND_FORM.fullmatch(layout) else None


def _first(fields: dict[str, Any], *keys: str) -> Any:
    return next((fields[key] for key in keys if fields.get(key)), None)


def _entries(section: Config, key: str) -> list[Config]:
    values = section.section(key).fields.values()
    return [Config(section.path, value) for value in values if isinstance(value, dict)]


def _stated(model: Config, *overrides: list[Config]) -> Stated:
    """Each library matches overrides to layers in its own way, so any may be of any layer."""
    fields = model.fields
    own = [Config(model.path, fields | each.fields) for group in overrides for each in group]
    sections = [model, *own]
    mode = fields.get("activation")
    mode = mode.get("mode", "w4afp8") if isinstance(mode, dict) else mode
    return Stated(
        frozenset(filter(None, (each.size("bits", "w_bit") for each in sections))),
        _blocks(sections),
        _agreed(each.fields.get("sym") for each in sections),
        all(each.fields.get("desc_act") for each in sections) and not _has_static_groups(model),
        mode == "w4afp8" or str(fields.get("act_data_type")).startswith("fp8"),
    )


def _has_static_groups(gptq: Config) -> bool:
    return any(each.fields.get("static_groups") for each in (gptq, gptq.section("meta")))


def _stated_of_groups(groups: list[Config]) -> Stated:
    weights = [each for group in groups if (each := group.section("weights")).fields]
    inputs = [group.section("input_activations").fields for group in groups]
    return Stated(
        frozenset(each.size("num_bits") or 8 for each in weights),
        _blocks(weights),
        _agreed(each.fields.get("symmetric", True) for each in weights),
        bool(
            _agreed(each.fields.get("actorder") in ("group", "dynamic", True) for each in weights)
        ),
        all((each.get("type"), each.get("num_bits")) == ("float", 8) for each in inputs),
    )


def _agreed(values: Iterable[Any]) -> bool | None:
    distinct = {None if value is None else bool(value) for value in values}
    return distinct.pop() if len(distinct) == 1 else None


def _blocks(sections: list[Config]) -> frozenset[tuple[int, int]]:
    blocks = set()
    for section in sections:
        for key in ("group_size", "q_group_size", "weight_block_size", "block_structure"):
            if (value := section.fields.get(key)) in (None, 0, -1):
                continue
            sizes = value if isinstance(value, list) and len(value) == 2 else [1, value]
            rows, columns = (Config(section.path, {key: size}).size(key) or 1 for size in sizes)
            blocks.add((rows, columns))
    return frozenset(blocks)
