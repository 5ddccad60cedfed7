"""The fields of layers that were pickled with 0.2.0, brought up to date.

Their `promote=False` was the default, and nobody's choice, so it gives way to today's default.
"""

from typing import Any

from ..storage.parts import Entry
from .state import mark_of

_RENAMED = {
    "_shard": "shard",
    "_group": "group",
    "_partial": "is_partial",
    "_experts_cut": "cuts_experts",
    "_width_cut": "cuts_width",
}


def renamed(fields: dict[str, Any]) -> dict[str, Any]:
    return {_RENAMED.get(key, key): value for key, value in fields.items()}


def packed_layer(fields: dict[str, Any]) -> dict[str, Any]:
    if "entry" in fields:
        return fields
    entry = Entry.whole(fields["_format"], fields["_shape"])
    mark = mark_of(entry, "bias" in fields["_buffers"])
    return renamed(fields) | {"entry": entry, "_awaited": {}, "_mark": mark}


def linear_options(fields: dict[str, Any]) -> dict[str, Any] | None:
    if "entry" in fields:
        return None
    return {key: True for key in ("promote", "batch_invariant") if fields[f"_{key}"]}


def moe_options(fields: dict[str, Any]) -> dict[str, Any] | None:
    if "_computation" not in fields:
        return None
    tuning = {key: True for key, value in fields.pop("_tuning").items() if value}
    return fields.pop("_computation") | tuning | {"max_sms": fields["_max_sms"]}
