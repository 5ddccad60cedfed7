"""The formula of the blocks in folders of 0.1.0 and 0.2.0, which record none."""

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .files import read_json
from .formula import ROLES, Formula, biased_roles, formula_of, may_be_gpt_oss
from .names import child_of, parent_of, role_of

if TYPE_CHECKING:
    from .parts import Entry, PartFile


def add_formulas(folder: Path, parts: list["PartFile"]) -> None:
    """Complete the entries that have none. Today a stack always has one, if only an empty one."""
    blocks: dict[str, dict[str, Entry]] = defaultdict(dict)
    for part in parts:
        for name, entry in part.entries.items():
            if len(entry.shape) == 3 and role_of(name) in ROLES and entry.formula is None:
                blocks[parent_of(name)][name] = entry
    tensors, path = {name for part in parts for name in part.tensors}, folder / "config.json"
    config = cache(lambda: read_json(path) if path.exists() else {})
    formulas: dict[str, Formula] = {}
    for block in blocks.values():
        formulas |= dict.fromkeys(block, _formula(block, tensors, config))
    for part in parts:
        for name in formulas.keys() & part.entries.keys():
            part.entries[name] = replace(part.entries[name], formula=formulas[name])


def _formula(
    block: dict[str, "Entry"], tensors: Collection[str], config: Callable[[], dict[str, Any]]
) -> Formula:
    biases = tuple(biased_roles({name: entry.sources for name, entry in block.items()}, tensors))
    for entry in block.values():
        if entry.options:  # from `save_model`, or from the converter for gpt-oss
            return Formula(entry.options["activation"], entry.options.get("limit"), biases)
    name = min(block)
    try:
        formula = formula_of(config(), name, biases)
    except ValueError as error:  # the weights are sound, and must still open
        return Formula(None, None, biases, {"activation": str(error)})
    # The converter renamed this bias wherever it knew gpt-oss, and parted its gate and up.
    if child_of(parent_of(name), "gate_up_proj_bias") in tensors and may_be_gpt_oss(config()):
        words = "its gate and up may alternate, as in gpt-oss; convert its source again"
        return replace(formula, unsupported=formula.unsupported | {"order": words})
    return formula
