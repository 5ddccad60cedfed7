"""The parts of a model, such as its text model and a vision tower. Each has sizes of its own."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass

from ..storage.names import layer_of
from .config import Config
from .source import Source

TEXT = "text"
# By the words in a name before its first number. A tower may hold a projector, so those go first.
KINDS = {
    "projector": re.compile(r"projector|merger|resampler|aligner|connector|adapter|mlp_AR"),
    "vision": re.compile(r"vision|visual|image|siglip|\bvit\b"),
    "audio": re.compile(r"audio|speech"),
}
_IN_LAYER = re.compile(r"(?:(.*?)\.)??(\d+)\.(.*)")
_LAYER_NORM = re.compile(
    r"(input_layernorm|post_attention_layernorm|(attention|attn|ffn)_norm|(layer_)?norm1|ln_1)"
    r"\.weight"
)


@dataclass(frozen=True, eq=False)
class Part:
    name: str
    config: Config  # empty if no section of config.json is known to describe it
    hidden: int | None


def layer_place(name: str) -> tuple[str, int, str] | None:
    """`model.layers.3.mlp.w1.weight` -> (`model.layers`, 3, `mlp.w1.weight`); None outside."""
    match = _IN_LAYER.fullmatch(name)
    if match is None or (match[1] or "").endswith("experts"):
        return None
    return match[1] or "", int(match[2]), match[3]


class Parts:
    """Each list of layers is a part. The largest that is not named as another is the text model."""

    def __init__(self, source: Source) -> None:
        sizes: Counter[str] = Counter()
        self.layers: dict[str, set[int]] = defaultdict(set)
        norms: dict[str, set[int]] = defaultdict(set)
        for items in (source.weights, source.tensors):
            for name, item in items.items():
                if place := layer_place(name):
                    stack, number, rest = place
                    sizes[stack] += item.nbytes
                    self.layers[stack].add(number)
                    if len(item.shape) == 1 and _LAYER_NORM.fullmatch(rest):
                        norms[stack].add(item.shape[0])
        self.unnamed = [stack for stack, _ in sizes.most_common() if not _kind(stack)]
        main = next((stack for stack in self.unnamed if "mtp" not in stack), "")

        def part(name: str, config: Config, stack: str, *keys: str) -> Part:
            stated, shown = config.size(*keys), norms.get(stack, set())
            return Part(name, config, min(shown) if len(shown) == 1 else stated)

        empty = Config(source.config.path)
        self.text = part(TEXT, source.config.of_text_model(), main, "hidden_size")
        self._outside = {kind: Part(kind, empty, None) for kind in KINDS}
        self._of_stack = {}
        for stack in sizes:
            kind = _kind(stack)
            if kind == "projector":
                self._of_stack[stack] = self._outside[kind]
            elif kind:
                config = source.config.section(f"{kind}_config")
                self._of_stack[stack] = part(kind, config, stack, "embed_dim", "hidden_size")
            elif stack == main or "mtp" in stack:  # layers that predict further tokens
                self._of_stack[stack] = self.text
            else:
                self._of_stack[stack] = part(stack, empty, stack)

    def of(self, name: str) -> Part:
        if (place := layer_place(name)) and place[0] in self._of_stack:
            return self._of_stack[place[0]]
        kind = _kind(layer_of(name))
        return self._outside[kind] if kind else self.text


def _kind(prefix: str) -> str | None:
    return next((kind for kind, words in KINDS.items() if words.search(prefix)), None)
