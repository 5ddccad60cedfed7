"""A source's linear weights as the kernels want them: [N, K], with experts stacked, gate first."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace

from ..storage.formula import ROLES, biased_roles, formula_of
from ..storage.names import parent_of, role_of
from . import experts, gpt_oss
from .experts import Stack
from .identity import identify
from .parts import KINDS, Parts
from .source import Source

# Latent attention folds kv_b_proj into its other weights. The rest are small, and never cut.
_IN_FLOATS = re.compile(r"\b(kv_b_proj|eh_proj|mtp_linear_proj|indexer\.weights_proj)\b")


class Arrangement:
    """`layout` and `qkv_order` are the caller's word, for what the source does not show.

    Attributes:
        identities: of each weight, by its name in the source.
        groups: the source's weights that make up each of ours, by our name for it.
    """

    def __init__(self, source: Source, layout: str | None = None, qkv_order: str | None = None):
        self.parts = Parts(source)
        self.identities = identify(source, self.parts, layout, qkv_order)
        self.groups = experts.group(
            {
                name: weight.transposed() if self.identities[name].layout.value == "kn" else weight
                for name, weight in source.weights.items()
            }
        )
        self._source = source

    def stays_in_floats(self, name: str) -> bool:
        """Whether engines run this weight of the source in floating point, whatever it is."""
        is_beside_text = self.identities[name].part.name in KINDS and bool(self.parts.unnamed)
        return is_beside_text or _IN_FLOATS.search(name) is not None

    def stack(self, names: Collection[str]) -> tuple[Source, dict[str, Stack]]:
        """Return these groups as stacks, and the source with their biases arranged to match.

        Only they have to be readable, so a layer that is left out blocks no other.
        """
        groups = {name: self.groups[name] for name in names}
        for member in (m for group in groups.values() for m in experts.members_of(group)):
            member.check()
            layout, reason = self.identities[member.name].layout
            if layout is None:
                raise ValueError(
                    f"cannot tell whether {member.name} {list(member.shape)} is [N, K], as in "
                    f"PyTorch, or [K, N], as in Paddle: {reason}; pass --layout nk or --layout kn"
                )
        source, rearranged = gpt_oss.rearrange(self._source, groups)
        stacks = {name: experts.stack(name, g) for name, g in (groups | rearranged).items()}
        return source, stacks | dict(_with_formulas(source, stacks))


def _with_formulas(source: Source, stacks: dict[str, Stack]) -> Iterator[tuple[str, Stack]]:
    config = source.config.fields
    if gpt_oss.is_gpt_oss(source):
        config = config | {"model_type": "gpt_oss"}
    blocks: dict[str, dict[str, Stack]] = defaultdict(dict)
    for name, stack in stacks.items():
        if len(stack.shape) == 3 and role_of(name) in ROLES:
            blocks[parent_of(name)][name] = stack
    for block in blocks.values():
        sources = {name: [member.name for member in stack.members] for name, stack in block.items()}
        for name, stack in block.items():
            entry = stack.members[0].entry
            formula = (entry and entry.formula) or formula_of(
                config, name, biased_roles(sources, source.tensors)
            )
            yield name, replace(stack, formula=formula)
