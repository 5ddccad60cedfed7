"""What both commands open and check before any work."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

from ..storage.names import some
from . import architecture, text
from .stored import open_model
from .streaming import StreamedModel, batches_of


@dataclass(frozen=True)
class RunOptions:
    tokens: int | None  # None takes the command's usual number, or all that the text has
    window: int | None
    device: str
    trust_remote_code: bool
    layout: str | None
    qkv_order: str | None


class Workload:
    """A model and a text. With `mixed`, the windows are drawn from all over the text.

    Attributes:
        source: the model, whose config and tokenizer also serve those that `open` returns.
        notes: what the user should be warned of.
    """

    def __init__(
        self, source: str, path: Path, options: RunOptions, usual_tokens: int, mixed: bool
    ) -> None:
        transformers.logging.set_verbosity_error()
        self._options, self._device = options, architecture.find_device(options.device)
        path.stat()  # before a download that may take hours
        stored = open_model(source, options.layout, options.qkv_order)
        self._empty = architecture.empty_model(stored.folder, options.trust_remote_code)
        tokenizer = architecture.load_tokenizer(stored.folder, options.trust_remote_code)
        self.notes: list[str] = []
        windows = self._read(path, tokenizer, usual_tokens, mixed)
        self.tokens, self.batches = sum(map(len, windows)), batches_of(windows)
        self.source = StreamedModel(self._empty, stored, self._device)
        if unused := self.source.matching.unused:
            self.notes.append(f"not used by {type(self._empty).__name__}: {some(unused)}")

    def open(self, name: str) -> StreamedModel:
        stored = open_model(name, self._options.layout, self._options.qkv_order)
        return StreamedModel(self._empty, stored, self._device)

    def _read(self, path: Path, tokenizer: Any, usual: int, mixed: bool) -> list[text.Window]:
        options, config = self._options, self._empty.config.get_text_config()
        positions = getattr(config, "max_position_embeddings", None)
        window = options.window or min(text.WINDOW, positions or text.WINDOW)
        if positions and window > positions:
            raise ValueError(f"--window is {window}, but the model has {positions} positions")
        wanted = options.tokens or usual
        windows = text.read_windows(path, tokenizer, wanted, window, mixed)
        found = sum(map(len, windows))
        if found < (least := min(window, wanted - 1)):
            raise ValueError(f"{path} is too short: it has {found} tokens, and needs {least}")
        if found < wanted - 1:  # a last token on its own is no window
            if options.tokens:
                raise ValueError(
                    f"{path} is too short: it has {found} tokens for --tokens {wanted}"
                )
            self.notes.append(f"{path} has only {found:,} tokens, of the usual {usual:,}")
        if (last := max(map(max, windows))) >= self._empty.get_input_embeddings().weight.shape[0]:
            raise ValueError(f"the tokenizer gives the token {last}, which the model does not have")
        return windows
