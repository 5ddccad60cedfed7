"""A model's folder, read as the converter reads it, under the names that FastDeploy looks for."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import paddle

from ...operators.tensors import to_paddle
from ...sources.arrangement import Arrangement
from ...sources.config import Config
from ...sources.experts import Stack, members_of
from ...sources.parts import TEXT
from ...sources.source import open_source
from ...sources.weight import Weight
from ...storage import names
from ...storage.files import FileTensor
from ...storage.formula import ROLES, bias_names
from ...storage.manifest import is_converted, read_manifest
from .errors import missing
from .matrix import Matrix

FolderItem: TypeAlias = Matrix | FileTensor | paddle.Tensor

_EXPERTS = re.compile(r"(?:^|\.)((?:layers|mtp_block)\.\d+)\.mlp\.experts\.")


@dataclass(frozen=True)
class StoredExperts:
    """The gate_up or the down of a layer's experts.

    Attributes:
        biases: the whole stack's, in one tensor or in one for each of its sources.
        experts: where this rank's experts lie in the whole stack.
        matrices: each one's, from its first row down.
    """

    stack: Stack
    biases: list[FileTensor]
    experts: range
    matrices: list[list[Matrix]]


class ModelFolder:
    """Opening it reads headers alone.

    Args:
        config: the main model's config.json, for a draft that has none.
        layout: how FastDeploy takes the linear weights to lie, "nk" or "kn".
        parallel: FastDeploy's parallel config.
    """

    def __init__(self, path: Path, config: dict[str, Any], layout: str, parallel: Any) -> None:
        self.path, self.layout = path, layout
        own = path / "config.json"
        self._source = open_source(
            str(path),
            rank=_rank_of(path, parallel),
            config=None if own.exists() else Config(own, config),
        )
        self._is_quantized = self._source.is_quantized
        self._arranged = Arrangement(self._source, layout)
        self._check_layout()
        self._blocks: dict[str, list[str]] = defaultdict(list)
        for name in self._arranged.groups:
            if block := _block_of(name):
                self._blocks[block].append(name)
        self._recent: dict[str, dict[str, np.ndarray]] = {}

    def spares(self, weight: Weight) -> bool:
        """Whether the converter, too, would leave this weight in floating point unasked."""
        return self._is_quantized or self._arranged.stays_in_floats(weight.name)

    def items(self, native_blocks: Collection[str]) -> Iterator[tuple[str, FolderItem]]:
        """Yield all but the experts, unread; of those only what FastDeploy's own methods run."""
        tensors = dict(self._source.tensors)
        for name, group in self._arranged.groups.items():
            members = members_of(group)
            if _block_of(name) or len(members) > 1 or len(members[0].shape) > 2:
                tensors |= {t.name: t for member in members for t in member.originals}
                continue
            matrix, order = self._matrix(members[0]), self._order_of(members[0])
            if order is None:
                yield name, matrix
                continue
            yield name, matrix.section(order)
            if bias := tensors.pop(f"{names.layer_of(name)}.bias", None):
                yield bias.name, to_paddle(bias.read()[order], "cpu")
        for name, tensor in tensors.items():
            if (block := _block_of(name)) is None:
                yield name, tensor
            elif block in native_blocks:  # a model takes a stack apart before any loader sees it
                yield name, self.tensor(tensor) if len(tensor.shape) > 2 else tensor

    def tensor(self, item: FolderItem) -> paddle.Tensor:
        """Read an item in floating point, laid out as FastDeploy expects it."""
        if isinstance(item, Matrix):
            item.weight.check()
            if item.weight.quantization or len(item.weight.originals) > 1 or not item.is_one_run:
                floats = item.whole().floats()
                floats = np.ascontiguousarray(floats if self.layout == "nk" else floats.T)
                return to_paddle(floats, "cpu")
            item = item.weight.originals[0]
        return to_paddle(item.read(), "cpu") if isinstance(item, FileTensor) else item

    def experts(self, block: str, ids: range) -> list[StoredExperts]:
        """Find gate_up and down. A block may have several of each, of different widths."""
        source, stacks = self._arranged.stack(self._blocks[block])
        found = {}
        for name, stack in stacks.items():
            _, first = names.list_of_experts(names.parent_of(name))
            own = range(ids.start - first, ids.stop - first)
            if len(stack.shape) == 3 and 0 <= own.start < own.stop <= stack.shape[0]:
                matrices = [self._expert(stack, expert) for expert in own]
                biases = _biases_of(stack, source.tensors)
                found[names.role_of(name)] = StoredExperts(stack, biases, own, matrices)
        for role in ROLES:
            if role not in found:
                raise missing(f"{block}.mlp.experts", f"{role} of experts {ids[0]} to {ids[-1]}")
        return [found[role] for role in ROLES]

    def _expert(self, stack: Stack, expert: int) -> list[Matrix]:
        weight = stack.members[0]
        if weight.entry is None:
            return list(map(Matrix.of, stack.experts[expert]))
        if expert not in (held := weight.entry.shard.experts):
            raise ValueError(
                f"FastDeploy gives this rank expert {expert} of {stack.name}, and its shard lacks "
                "it. Convert without --expert-parallel: such a folder serves any number of ranks"
            )
        index = held.index(expert)
        return [
            Matrix.packed(weight, lambda: {k: a[index] for k, a in self._arrays(weight).items()})
        ]

    def _matrix(self, weight: Weight) -> Matrix:
        if weight.entry is None:
            return Matrix.of(weight)
        return Matrix.packed(weight, lambda: self._arrays(weight))

    def _arrays(self, weight: Weight) -> dict[str, np.ndarray]:
        """Only a whole tensor has a checksum, so it is read once and kept for its parts."""
        if weight.name not in self._recent:
            self._recent.clear()
            self._recent[weight.name] = {key: part.read() for key, part in weight.parts.items()}
        return self._recent[weight.name]

    def _order_of(self, weight: Weight) -> np.ndarray | None:
        """Return the rows that make q, k and v of a weight that is fused by KV head."""
        identity = self._arranged.identities[weight.name]
        if not (identity.order and identity.order.value == names.KV_GROUPS):
            return None
        heads = identity.part.config.size("num_attention_heads")
        groups = identity.part.config.size("num_key_value_heads") or heads
        if not (heads and groups) or weight.shape[0] % (heads + 2 * groups):
            raise ValueError(f"{weight.name} is fused by KV head, but not of config.json's heads")
        rows = np.arange(weight.shape[0]).reshape(groups, heads // groups + 2, -1)
        return np.concatenate([rows[:, :-2], rows[:, -2], rows[:, -1]], axis=None)

    def _check_layout(self) -> None:
        """FastDeploy goes by config.json alone, and reshapes a weight that lies the other way."""
        for name, identity in self._arranged.identities.items():
            weight, layout = self._source.weights[name], identity.layout.value
            is_plain = len(weight.shape) == 2 and not weight.quantization
            is_known = (
                identity.role in ("head", *names.WRITES_HIDDEN) and identity.part.name == TEXT
            )
            if is_plain and is_known and layout not in (None, self.layout):
                ways = {"nk": "[N, K], as in PyTorch", "kn": "[K, N], as in Paddle"}
                raise ValueError(
                    f"{name} is {ways[layout]}, but by config.json FastDeploy takes it for "
                    f'{ways[self.layout]}. A model from PyTorch has the key "torch_dtype" there, '
                    'and one from Paddle "dtype"'
                )


def _biases_of(stack: Stack, tensors: dict[str, FileTensor]) -> list[FileTensor]:
    """Early writers of GPTQ give every layer a bias, even if it is all zeros."""
    entry = stack.members[0].entry
    sources = entry.sources if entry else [member.name for member in stack.members]
    keys = bias_names(stack.name, sources, tensors)
    if lacking := [key for key in keys if key not in tensors]:
        raise missing(stack.name, lacking[0])
    return [tensors[key] for key in keys]


def _block_of(name: str) -> str | None:
    """Name the decoder layer whose routed experts have this tensor, such as `layers.3`."""
    return match[1] if (match := _EXPERTS.search(name)) else None


def _rank_of(path: Path, parallel: Any) -> int:
    """Return which of a converted folder's ranks this one is."""
    if not is_converted(path) or (manifest := read_manifest(path)).ranks == 1:
        return 0
    # Under expert parallelism FastDeploy never cuts an expert, and it keeps some layers whole.
    if parallel.expert_parallel_size > 1:
        needed, rank = (1, parallel.expert_parallel_size), parallel.expert_parallel_rank
    else:
        needed, rank = (parallel.tensor_parallel_size, 1), parallel.tensor_parallel_rank
    found = manifest.tensor_parallel, manifest.expert_parallel
    if found != needed:
        options = "--tensor-parallel {} --expert-parallel {}".format
        raise ValueError(
            f"{path} was converted with {options(*found)}, but this deployment needs "
            f"{options(*needed)}. Convert again with those, or with neither: such a folder serves "
            "any number of ranks"
        )
    return rank
