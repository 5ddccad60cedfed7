"""Telling [N, K] (PyTorch) from [K, N] (Paddle)."""

from collections.abc import Collection

from ...storage.names import READS_HIDDEN, WRITES_HIDDEN, layer_of, role_of
from ..sources.schemes import Weight
from ..sources.source import Source

LAYOUTS = ("nk", "kn")


def orient(
    source: Source, names: Collection[str], layout: str | None
) -> tuple[dict[str, Weight], str]:
    """Return all weights as [N, K], and the layout of the unquantized 2-D ones.

    Only for `names` must it be certain. A given `layout` overrides all evidence.
    """
    if layout not in (None, *LAYOUTS):
        raise ValueError(f"layout must be one of {', '.join(LAYOUTS)}; got {layout!r}")
    hidden = _hidden_size(source)
    shown = {name: _shown_layout(weight, hidden, source) for name, weight in source.weights.items()}
    oriented = dict(source.weights)
    layouts: dict[int, str | None] = {}
    # Stacked experts are judged apart: some PyTorch models hold them as [E, K, N].
    for rank in (2, 3):
        dense = [w for w in source.weights.values() if w.format is None and len(w.shape) == rank]
        evidence = {shown[weight.name] for weight in dense} - {None}
        evidence = evidence or {layouts.get(2) or _writer_layout(source)}
        layouts[rank] = layout or (evidence.pop() if len(evidence) == 1 else None)
        for weight in dense:
            if layouts[rank] is None and weight.name in names:
                raise ValueError(
                    f"cannot tell whether {weight.name} {list(weight.shape)} is [N, K], as in "
                    "PyTorch, or [K, N], as in Paddle; pass --layout nk or --layout kn"
                )
            if layouts[rank] == "kn":
                oriented[weight.name] = weight.transposed()
    for name in names:
        if source.weights[name].format and shown[name] == "kn" and layout != "nk":
            raise ValueError(f"{name} seems to be [K, N], which is unsupported once quantized")
    return oriented, layouts[2] or "nk"


def _hidden_size(source: Source) -> int | None:
    norms = (t for name, t in source.tensors.items() if name.endswith("input_layernorm.weight"))
    sizes = {tensor.shape[0] for tensor in norms if len(tensor.shape) == 1}
    return source.config.size("hidden_size") or (sizes.pop() if len(sizes) == 1 else None)


def _shown_layout(weight: Weight, hidden: int | None, source: Source) -> str | None:
    """What the weight's own shape shows, beside its bias or the model's hidden size."""
    rows, columns = weight.shape[-2:]
    if rows == columns:
        return None
    bias, role = source.tensors.get(f"{layer_of(weight.name)}.bias"), role_of(weight.name)
    if bias and bias.shape:
        return {rows: "nk", columns: "kn"}.get(bias.shape[-1])
    if hidden and role in WRITES_HIDDEN:
        return {rows: "nk", columns: "kn"}.get(hidden)
    if hidden and role in READS_HIDDEN:
        return {columns: "nk", rows: "kn"}.get(hidden)
    return None


def _writer_layout(source: Source) -> str | None:
    if source.writer_layout:
        return source.writer_layout
    keys = source.config.fields.keys()
    if keys & {"paddlenlp_version", "paddleformers_version"}:
        return None  # these write both layouts
    return "nk" if "transformers_version" in keys else None
