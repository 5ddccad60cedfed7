"""How far each of several checkpoints of a model is from the first."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ..storage.samples import LEAST_LIKENESS
from .streaming import Advance, StreamedModel

_PROBES = 4

Row = dict[str, Any]


def check_same_model(source: StreamedModel, other: StreamedModel) -> None:
    """The shapes agree already. A fine-tune passes for its base."""
    complaint = f"{other.stored.name} is of another model than {source.stored.name}"
    ours, theirs = (each.stored.source.config.fields.get("model_type") for each in (source, other))
    if theirs not in (None, ours):
        raise ValueError(f"{complaint}: its model_type is {theirs!r}, and not {ours!r}")
    if extra := set(other.matching.unused) - set(source.stored.tensors):
        raise ValueError(f"{complaint}: the source has no {min(extra)}")
    matrices = [(p.numel(), name) for name, p in source.model.named_parameters() if p.ndim == 2]
    small = [name for _, name in sorted(matrices)[: -(-len(matrices) // 2)]]
    for name in small[:: -(-len(small) // _PROBES)]:
        own, probe = (each.read(name).flatten().double() for each in (source, other))
        if own @ probe < LEAST_LIKENESS * own.norm() * probe.norm():
            raise ValueError(f"{complaint}: their weights differ, as in {name}")


def score(
    models: Sequence[StreamedModel], batches: Sequence[torch.Tensor], advance: Advance
) -> Iterator[Row]:
    """Every token but a window's first is predicted from those before it in the window."""
    source = models[0]
    with source.opened(), torch.no_grad():
        expected = list(source.run(batches, advance))
        totals = _Totals()
        for batch, output in zip(batches, expected, strict=True):
            logits = source.logits(batch, output)
            totals.add(batch, logits, logits)
            advance(batch.numel())
        yield totals.row(source)
        for other in models[1:]:
            totals = _Totals()
            with other.opened():
                outputs = other.run(batches, advance)
                for batch, ours, theirs in zip(batches, expected, outputs, strict=True):
                    totals.add(batch, source.logits(batch, ours), other.logits(batch, theirs))
                    advance(batch.numel())
            yield totals.row(other)


class _Totals:
    def __init__(self) -> None:
        self.count, self.surprise, self.kl, self.agreed = 0, 0.0, 0.0, 0

    def add(self, batch: torch.Tensor, expected: torch.Tensor, logits: torch.Tensor) -> None:
        for ids, ours, theirs in zip(batch.to(logits.device), expected, logits, strict=True):
            p, q = ours[:-1].log_softmax(-1), theirs[:-1].log_softmax(-1)
            self.count += len(q)
            self.surprise -= q.gather(-1, ids[1:, None]).double().sum().item()
            # A model may rule some tokens out, and those add nothing.
            terms = torch.where(p.isneginf(), 0, p.exp() * (p - q))
            self.kl += terms.sum(-1).double().sum().item()
            self.agreed += int((p.argmax(-1) == q.argmax(-1)).sum())

    def row(self, model: StreamedModel) -> Row:
        surprise = self.surprise / self.count
        if not (surprise < math.log(1e300) and math.isfinite(self.kl)):
            raise ValueError(f"{model.stored.name} gives NaN or infinity; check its weights")
        return {
            "name": model.stored.name,
            "formats": list(model.stored.formats),
            "bytes": model.stored.nbytes,
            "perplexity": math.exp(surprise),
            "kl": max(0.0, self.kl / self.count),
            "same_top_token": self.agreed / self.count,
            "predicted_tokens": self.count,
        }
