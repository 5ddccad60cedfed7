"""A text file as windows of tokens."""

import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2

WINDOW = 512
MAX_BYTES = 1 << 30
_CHARACTERS_A_TOKEN = 32  # far above any language's, so that an excerpt never runs short
_EXCERPTS, _LEAST_EXCERPT = 256, 4096  # their number, unless they would have fewer characters

Window = list[int]


def read_windows(path: Path, tokenizer: Any, tokens: int, window: int, mixed: bool) -> list[Window]:
    """Return up to `tokens` tokens, in windows that each lie within one document.

    They are the first ones, or with `mixed` a seeded draw from all over the text.
    """
    text, draw = _read(path), random.Random(0)
    records = _records(path, text)
    if records is None:
        records = [(1, {"text": text})]
    elif mixed:
        draw.shuffle(records)
    windows = []
    for line, record in records:
        if isinstance(whole := record.get("text"), str):
            enough = max(tokens, window) * _CHARACTERS_A_TOKEN
            record["text"] = _excerpts(whole, enough, _EXCERPTS if mixed else 1)
        own = list(_cut(*_encode(record, tokenizer, f"{path}, line {line}"), window))
        if mixed:
            draw.shuffle(own)
        for ids in own:
            if len(ids := ids[:tokens]) > 1:
                windows.append(ids)
            if (tokens := tokens - len(ids)) == 0:
                return windows
    return windows


def _read(path: Path) -> str:
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise ValueError(f"{path} is larger than 1 GiB, which is the limit; give a part of it")
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: see byte {error.start}") from None
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text: it holds NUL characters, as UTF-16 does")
    return text.replace("\r\n", "\n")


def _records(path: Path, text: str) -> list[tuple[int, Any]] | None:
    """Return the records of JSON Lines with their line numbers, or None for plain text."""
    first_line = text.lstrip().partition("\n")[0]
    if path.suffix.lower() not in (".jsonl", ".ndjson", ".json") and not _is_object(first_line):
        return None
    records = []
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path}, line {number}, is not JSON Lines: {error}") from None
        fields = record if isinstance(record, dict) else {}
        if not isinstance(fields.get("messages"), list) and not isinstance(fields.get("text"), str):
            raise ValueError(
                f'{path}, line {number}, must be an object with a string "text" or a list '
                '"messages"'
            )
        records.append((number, record))
    return records


def _is_object(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False


def _excerpts(text: str, characters: int, count: int) -> str:
    """Tokenizing takes a hundred times a text's memory, so a long one is thinned first."""
    if len(text) <= characters:
        return text
    count = min(count, -(-characters // _LEAST_EXCERPT))
    starts = (index * len(text) // count for index in range(count))
    return "\n".join(text[start : start + -(-characters // count)] for start in starts)


def _encode(record: dict[str, Any], tokenizer: Any, place: str) -> tuple[Window, Window]:
    """Return the token that begins a sequence, if the model has one, and the tokens after it."""
    if not isinstance(record.get("messages"), list):
        ids = tokenizer(record["text"], verbose=False)["input_ids"]
    elif not tokenizer.chat_template:
        raise ValueError(f"{place}, has messages, but the model has no chat template")
    else:
        try:
            chat = tokenizer.apply_chat_template(
                _checked(record["messages"]), tools=record.get("tools"), tokenize=False
            )
        except (jinja2.TemplateError, LookupError, TypeError, ValueError) as error:
            raise ValueError(f"{place}, does not fit the chat template: {error}") from None
        ids = tokenizer(chat, add_special_tokens=False, verbose=False)["input_ids"]
    start = int(ids[:1] == [tokenizer.bos_token_id])
    return ids[:start], ids[start:]


def _checked(messages: list[Any]) -> list[Any]:
    """A template would print nothing in the place of what is missing."""
    for message in messages:
        keys = message.keys() if isinstance(message, dict) else set()
        if "role" not in keys or not keys & {"content", "tool_calls"}:
            raise ValueError('each message needs a "role" and a "content"')
    return messages


def _cut(beginning: Window, ids: Window, window: int) -> Iterator[Window]:
    """Every window gets the beginning: some models predict badly without it."""
    step = window - len(beginning)
    windows = (beginning + ids[start : start + step] for start in range(0, len(ids), step))
    return (each for each in windows if len(each) > 1)
